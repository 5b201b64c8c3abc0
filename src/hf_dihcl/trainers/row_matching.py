"""Find out which dataset row each row of a collated batch came from, by collating the rows one at a time."""

import random
from collections.abc import Callable, Collection, Mapping
from copy import copy, deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_dihcl.utils.random_state import preserve_random_state

# At most about this many elements of each row are compared.
MAX_COMPARED_ELEMENTS = 1024
STATE_TYPES = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)

type Collator = Callable[[Any], Any]


@dataclass(frozen=True)
class CollatorBehavior:
    """What a collator does to its rows.

    Attributes:
        reorders: Whether the rows of a batch can be in another order than the one given.
        mixes_rows: Whether a row's inputs or labels depend on the other rows, as with mixup.
        row_keys: The tensors of a batch that identify a row. None if the collator was not probed.
    """

    reorders: bool = False
    mixes_rows: bool = False
    row_keys: frozenset[str] | None = None


def probe_collator(collator: Collator, rows: list[Any]) -> CollatorBehavior:
    """Collate `rows` together, in both directions, and compare the results with those for each row alone."""
    collator = _copy_collator(collator)
    with preserve_random_state():
        singles, repeats = ([_try_collate(collator, [row]) for row in rows] for _ in range(2))
        batches = [_try_collate(collator, rows), _try_collate(collator, rows[::-1])]
    pairs = [(first, second) for first, second in zip(singles, repeats, strict=True) if first and second]
    if not (pairs and all(batches)):
        return CollatorBehavior()
    # Keys with random values, such as masked tokens, identify nothing.
    keys = {key for key in pairs[0][0] if all(_is_equal(first.get(key), second.get(key)) for first, second in pairs)}
    keys = {key for key in keys if key in batches[0] and len(batches[0][key]) >= 2}
    row_count = max((len(batches[0][key]) for key in keys & {"labels", "input_ids"}), default=len(pairs))
    keys = {key for key in keys if len(batches[0][key]) == row_count}
    row_keys = frozenset(key for key in keys if (_compare_rows(batches[0][key], singles, key)[1] == 0).any(1).all())
    mixes_rows = any(key == "labels" or batches[0][key].is_floating_point() for key in keys - row_keys)
    reorders = False
    for batch, ordered_singles in zip(batches, (singles, singles[::-1]), strict=True):
        if row_keys and (positions := _assign_rows(batch, row_count, ordered_singles, row_keys)) is not None:
            reorders |= bool((np.diff(positions) < 0).any())
    return CollatorBehavior(reorders and not mixes_rows, mixes_rows, row_keys)


def match_rows(
    collator: Collator, rows: list[Any], batch: Mapping[str, Any], row_count: int, keys: Collection[str] | None
) -> np.ndarray | None:
    """Return the position in `rows` of each of the batch's `row_count` rows, or None if nothing identifies them."""
    collator = _copy_collator(collator)
    with preserve_random_state():
        singles = [_try_collate(collator, [row]) for row in rows]
    return _assign_rows(batch, row_count, singles, keys or list(batch))


def _assign_rows(
    batch: Mapping[str, Any], row_count: int, singles: list[dict[str, Tensor]], keys: Collection[str]
) -> np.ndarray | None:
    keys = [key for key in keys if isinstance(batch.get(key), Tensor) and batch[key].shape[:1] == (row_count,)]
    scores = np.zeros((row_count, len(singles)))
    for key in keys:
        equal_counts, unequal_counts = _compare_rows(batch[key], singles, key)
        # One difference outweighs any number of equal elements. Among exact matches, the longest wins.
        scores += equal_counts - 4 * MAX_COMPARED_ELEMENTS * unequal_counts
    if not keys or not np.isfinite(scores.max(1)).all():
        return None
    positions, use_counts = np.zeros(row_count, np.int64), np.zeros(len(singles))
    for index, row_scores in enumerate(scores):
        # Rows that cannot be told apart are assumed to keep their order.
        candidates = np.flatnonzero(row_scores == row_scores.max())
        positions[index] = candidates[use_counts[candidates].argmin()]
        use_counts[positions[index]] += 1
    return positions


def _compare_rows(values: Tensor, singles: list[dict[str, Tensor]], key: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers of equal and unequal elements, each of shape `(len(values), len(singles))`."""
    equal_counts, unequal_counts = np.zeros((len(values), len(singles))), np.full((len(values), len(singles)), np.inf)
    for position, single in enumerate(singles):
        if key not in single or single[key].ndim != values.ndim:
            continue
        sizes = [min(pair) for pair in zip(values.shape[1:], single[key].shape[1:], strict=True)]
        right_padded = [slice(size) for size in sizes]
        # The batch may be padded on either side, and a row may have been collated into several.
        for crop in [right_padded, *([[*right_padded[:-1], slice(-sizes[-1], None)]] if sizes else [])]:
            first, second = (x[:, *crop].reshape(len(x), -1) for x in (values, single[key]))
            stride = 1 + first.shape[1] // MAX_COMPARED_ELEMENTS
            first, second = first[:, None, ::stride].double(), second[None, :, ::stride].double()
            unequal = (~torch.isclose(first, second, equal_nan=True)).sum(2).amin(1).cpu().numpy()
            unequal_counts[:, position] = np.minimum(unequal_counts[:, position], unequal)
            equal_counts[:, position] = first.shape[2] - unequal_counts[:, position].clip(max=first.shape[2])
    return equal_counts, unequal_counts


def _try_collate(collator: Collator, rows: list[Any]) -> dict[str, Tensor]:
    """Return the tensors of the batch, or none if the collator drops or rejects these rows."""
    try:
        batch = collator([copy(row) if isinstance(row, Mapping) else row for row in rows])
        return {key: value for key, value in batch.items() if isinstance(value, Tensor) and value.ndim and len(value)}
    except Exception:  # any error that matters is raised again by the real batches
        return {}


def _is_equal(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None or first.shape != second.shape:
        return False
    return torch.allclose(first.double(), second.double(), equal_nan=True)


def _copy_collator(collator: Collator) -> Collator:
    """Return a collator whose calls leave the counters and generators of `collator` as they are."""
    clone = copy(collator)
    for name, value in list(getattr(clone, "__dict__", {}).items()) if clone is not collator else ():
        if isinstance(value, STATE_TYPES):
            vars(clone)[name] = deepcopy(value)
        elif name == "data_collator":  # Trainer's wrapper that removes unused columns
            vars(clone)[name] = _copy_collator(value)
    return clone
