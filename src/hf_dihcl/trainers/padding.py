"""Run a batch without most of its padding, where a check shows that the loss and the gradient stay the same."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_dihcl.sampling.packing import Packing


class Trimming(StrEnum):
    """How a batch may be run. The groups' losses are added, or averaged by their target counts."""

    UNKNOWN = auto()  # no check has removed a column
    NONE = auto()
    ONE_GROUP = auto()
    SUMMED_GROUPS = auto()
    AVERAGED_GROUPS = auto()


@dataclass
class PaddingState:
    """The result of the checks, and what it saved on the process that stores it."""

    trimming: str = Trimming.UNKNOWN
    can_pack: bool = True  # until a check fails
    check_count: int = 0  # checks that passed
    attempt_count: int = 0  # batches on which all processes considered a check
    sequence_keys: list[str] = field(default_factory=list)  # the inputs that have one column per token
    flops_per_row: float | None = None  # of the first batch, forward and backward
    flops_per_position: float = 0.0
    collated_positions: int = 0
    computed_positions: int = 0


@dataclass(frozen=True)
class LengthGroup:
    """Rows of a batch, by position, the columns that any of them uses, and any layout of them in the model's layers."""

    positions: np.ndarray
    columns: slice
    packing: Packing | None = None

    @property
    def width(self) -> int:
        return int(self.columns.stop - self.columns.start)

    @property
    def size(self) -> int:
        return len(self.positions) * self.width

    def get_sequence_spans(self, spans: np.ndarray, sequences_per_row: int) -> np.ndarray:
        """Return the spans of the group's sequences within its columns. The arguments are those of `BatchInfo`."""
        return np.tile(spans[self.positions] - self.columns.start, (sequences_per_row, 1))


def build_group(positions: np.ndarray, spans: np.ndarray, width: int, width_multiple: int = 1) -> LengthGroup:
    """Return the group of the rows at `positions`. `spans` and `width` are those of `BatchInfo`."""
    start, stop = int(spans[positions, 0].min()), int(spans[positions, 1].max())
    length = min(stop - start + (start - stop) % width_multiple, width)
    stop = min(start + length, width)
    return LengthGroup(np.sort(positions), slice(stop - length, stop))


def find_sequence_keys(inputs: Mapping[str, Any], is_encoder_decoder: bool) -> list[str]:
    """Return the inputs whose first two axes are those of the attention mask."""
    keys = [key for key, x in inputs.items() if isinstance(x, Tensor) and x.shape[:2] == inputs["attention_mask"].shape]
    return [key for key in keys if not (is_encoder_decoder and key.startswith(("labels", "decoder_")))]


def can_select_rows(inputs: Mapping[str, Any], row_count: int, sequences_per_row: int = 1) -> bool:
    """Return whether every input has one entry per row or per sequence, or is a scalar that all rows share."""
    collections = (x for x in inputs.values() if isinstance(x, Tensor | np.ndarray | list | tuple | Mapping))
    lengths = row_count, row_count * sequences_per_row
    return all(getattr(x, "ndim", 1) == 0 or (len(x) in lengths and not isinstance(x, Mapping)) for x in collections)


def select_group(inputs: Any, group: LengthGroup, row_count: int, sequence_keys: list[str]) -> Any:
    """Return a copy of the batch `inputs`, of `row_count` rows, with only the rows and columns of `group`."""
    selected = copy(inputs) if len(group.positions) == row_count else select_rows(inputs, group.positions, row_count)
    for key in sequence_keys:
        selected[key] = selected[key][:, group.columns].contiguous()
    return selected


def select_rows(inputs: Any, positions: np.ndarray, row_count: int) -> Any:
    """Return a copy of the batch `inputs`, which `can_select_rows` accepts, with only the rows at `positions`."""
    selected, index = copy(inputs), torch.from_numpy(positions)
    for key, value in inputs.items():
        if isinstance(value, Tensor) and value.ndim:
            index = index.to(value.device, non_blocking=not value.is_cpu)
            selected[key] = value.unflatten(0, (len(value) // row_count, -1)).index_select(1, index).flatten(0, 1)
        elif isinstance(value, list | tuple | np.ndarray):
            entries = np.arange(len(value)).reshape(-1, row_count)[:, positions].ravel()
            selected[key] = value[entries] if isinstance(value, np.ndarray) else [value[i] for i in entries]
    return selected
