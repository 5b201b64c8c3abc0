"""Run the user's collator, and record which dataset row lies where in its batch."""

from collections.abc import Mapping, MutableMapping
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import default_data_collator
from transformers.trainer_utils import RemoveColumnsCollator

from hf_dihcl.checkpoint.row_hasher import RowHasher
from hf_dihcl.losses.heads import IGNORE_INDEX
from hf_dihcl.trainers.row_matching import Collator, CollatorBehavior, match_rows


@dataclass(slots=True)
class BatchInfo:
    """What is known about a batch before it leaves the CPU. A field is None where it does not apply.

    Attributes:
        row_count: The number of rows in the batch, if it is not that of the dataset rows.
        source_positions: See `BatchLayout`.
        token_rows: See `BatchLayout`.
        token_counts: Each row's number of tokens, without padding. Shape `(row_count,)`.
        spans: Each row's first column that is attended to or labelled, and the end of the last. Shape `(row_count, 2)`.
        target_starts: For a causal model, each row's first column that predicts a label, or else `width`.
        width: The padded number of columns.
        checksums: Those of the dataset rows, of shape `(source_count,)`.
        mixes_rows: Whether the labels are a mixture that the collator made.
        sequences_per_row: 2 for preference pairs, whose chosen sequences precede all rejected ones.
    """

    row_count: int | None = None
    source_positions: np.ndarray | None = None
    token_rows: Tensor | None = None
    token_counts: np.ndarray | None = None
    spans: np.ndarray | None = None
    target_starts: np.ndarray | None = None
    width: int = 0
    checksums: np.ndarray | None = None
    mixes_rows: bool = False
    sequences_per_row: int = 1

    @property
    def has_padding(self) -> bool:
        return self.token_counts is not None and bool(self.token_counts.min() < self.width * self.sequences_per_row)


@dataclass
class TrackingCollator:
    """Returns the batch of `collator`, unchanged, with its `BatchInfo`."""

    collator: Collator
    behavior: CollatorBehavior
    hasher: RowHasher | None = None

    def __call__(self, rows: Any) -> tuple[Any, BatchInfo]:
        # The default collator leaves its rows unchanged, and stacks their tensors as the hasher would.
        collator: Any = self.collator
        is_default = (
            collator.data_collator if type(collator) is RemoveColumnsCollator else collator
        ) is default_data_collator
        info = BatchInfo(checksums=self.hasher(rows) if self.hasher and not is_default else None)
        # A dataset's `__getitems__` may return a whole batch. A collator may sort the list, or change the rows.
        source_rows = list(rows) if isinstance(rows, list) else None
        if source_rows and self.behavior.row_keys is not None:
            source_rows = [copy(row) if isinstance(row, Mapping) else row for row in source_rows]
        batch = self._collate(rows)
        if not isinstance(batch, MutableMapping):
            raise TypeError(f"data_collator must return a dict of tensors, not a {type(batch).__name__}.")
        if self.hasher and is_default:
            info.checksums = self.hasher(rows, {name: x for name, x in batch.items() if name != "labels"})
        if source_rows:
            self._locate_rows(source_rows, batch, info)
            info.mixes_rows = _has_mixed_labels(source_rows[0], batch.get("labels"))
        _measure_padding(batch, info)
        return batch, info

    def _collate(self, rows: Any) -> Any:
        """Call `collator`, without Trainer's slow search of each row if no row has a column to remove."""
        collator: Any = self.collator
        is_filter = type(collator) is RemoveColumnsCollator and set(map(type, rows)) == {dict}
        if is_filter and set().union(*rows).issubset(collator.signature_columns):
            return collator.data_collator(list(map(dict.copy, rows)))
        return collator(rows)

    def _locate_rows(self, rows: list[Any], batch: Mapping[str, Any], info: BatchInfo) -> None:
        tokens = batch.get("input_ids")
        if isinstance(tokens, Tensor) and tokens.ndim == 2 and len(tokens) == 1 < len(rows):
            info.token_rows = _find_token_rows(batch, rows)
            if info.token_rows is not None:
                return
        has_two_sequences = isinstance(tokens, Tensor) and tokens.shape[:1] == (2 * len(rows),)
        if has_two_sequences and isinstance(rows[0], Mapping) and {"chosen_ids", "rejected_ids"} <= rows[0].keys():
            info.sequences_per_row = 2
            return
        lengths = [x.shape[0] for x in (batch.get("labels"), *batch.values()) if isinstance(x, Tensor) and x.ndim]
        row_count = len(rows) if len(rows) in lengths or not lengths else lengths[0]
        if row_count != len(rows) or self.behavior.reorders:
            info.source_positions = match_rows(self.collator, rows, batch, row_count, self.behavior.row_keys)
            info.row_count = None if info.source_positions is None else row_count


def _has_mixed_labels(row: Any, labels: Any) -> bool:
    """Return whether a row has one class, but the batch has mixtures of classes."""
    if not (isinstance(labels, Tensor) and labels.ndim == 2 and labels.is_floating_point()):
        return False
    label = (
        row.get("labels", row.get("label")) if isinstance(row, Mapping) else row[-1] if isinstance(row, tuple) else None
    )
    is_class = isinstance(label, int | np.integer) or getattr(label, "ndim", None) == 0
    if not is_class or labels.shape[1] < 2:
        return False
    # Label smoothing gives every row the same values, and all classes but one the same value.
    values = labels.sort(1).values
    return bool((values != values[0]).any() or values[0, -2] != values[0, 0])


def _measure_padding(batch: Mapping[str, Any], info: BatchInfo) -> None:
    mask, labels = batch.get("attention_mask"), batch.get("labels")
    if info.token_rows is not None:
        info.token_counts = np.bincount(info.token_rows[0].numpy())
    elif isinstance(mask, Tensor) and mask.ndim == 2 and mask.numel():
        is_used = mask.cpu().ne(0).numpy()
        info.token_counts, info.width = is_used.sum(1), mask.shape[1]
        if isinstance(labels, Tensor) and labels.shape == mask.shape and not labels.is_floating_point():
            # A causal model predicts each label from the column before it.
            is_labelled = labels.cpu().numpy() != IGNORE_INDEX
            is_used = is_used | is_labelled
            is_used[:, :-1] |= is_labelled[:, 1:]
            info.target_starts = np.where(is_labelled.any(1), is_labelled.argmax(1) - 1, info.width)
        if (count := info.sequences_per_row) > 1:
            info.token_counts = is_used.reshape(count, -1, info.width).sum((0, 2))
            is_used = is_used.reshape(count, -1, info.width).any(0)
        info.spans = np.stack([is_used.argmax(1), info.width - is_used[:, ::-1].argmax(1)], 1)


def _find_token_rows(batch: Mapping[str, Any], rows: list[Any]) -> Tensor | None:
    """Return the row of each token in a padding-free batch, or None if the collator dropped all rows but one."""
    tokens, positions = batch["input_ids"][0], batch.get("position_ids")
    is_start = positions.reshape(-1, len(tokens))[0] == positions.min() if isinstance(positions, Tensor) else None
    has_tokens = all(isinstance(row, Mapping) and "input_ids" in row for row in rows)
    sequences = [np.asarray(row["input_ids"]) for row in rows] if has_tokens else []
    if sequences and (token_rows := _find_sequences(tokens.cpu().numpy(), sequences)) is not None:
        return torch.from_numpy(token_rows)[None]
    # A row may itself be a pack of several sequences, so the positions decide only if the tokens were changed.
    if is_start is not None and is_start.sum() == len(rows):
        return is_start.cumsum(0).cpu()[None] - 1
    if sum(map(len, sequences)) == len(tokens):
        return torch.arange(len(rows)).repeat_interleave(torch.tensor(list(map(len, sequences))))[None]
    if is_start is None and len(tokens) <= max(map(len, sequences), default=len(tokens)):
        return None
    raise ValueError(
        f"data_collator joined {len(rows)} rows into one sequence, and neither their tokens nor position_ids show "
        "where each row starts. Have it return position_ids that restart with each row."
    )


def _find_sequences(tokens: np.ndarray, sequences: list[np.ndarray]) -> np.ndarray | None:
    """Return the sequence of each token, if `tokens` is all `sequences` in any order, followed by any padding."""
    token_rows, start = np.zeros(len(tokens), np.int64), 0
    remaining = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
    while remaining:
        matches = (i for i in remaining if np.array_equal(tokens[start : start + len(sequences[i])], sequences[i]))
        if (index := next(matches, None)) is None:
            return None
        remaining.remove(index)
        token_rows[start:], start = index, start + len(sequences[index])
    return token_rows
