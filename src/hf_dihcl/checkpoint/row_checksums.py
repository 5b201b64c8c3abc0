"""Detect changed rows in a dataset that cannot be hashed whole, as its rows are read."""

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np
lazy from datasets import Dataset

from hf_dihcl.checkpoint.fingerprint import get_sample_indices, is_run_short, is_stream
from hf_dihcl.checkpoint.row_hasher import RowHasher, fetch_rows, get_row_columns, hash_value, split_rows
from hf_dihcl.utils.state import Stateful
lazy from hf_dihcl.utils.random_state import hash_random_state, preserve_random_state

BATCH_SIZE = 1024
MOVE_SAMPLE_SIZE = 8
# A row is refused only if this many further reads all agree, which rules out a transform that is rarely random.
REFUSAL_READ_COUNT = 1024


class RowStatus(IntEnum):
    UNREAD = 0
    READ_ONCE = 1
    CONFIRMED = 2  # two reads agreed
    MODIFIED = 3  # the run itself changed the row, so a resumed run may start from another value


@dataclass
class RowChecksumState:
    checksums: np.ndarray  # uint32, of shape (row_count,)
    statuses: np.ndarray  # uint8 values of RowStatus, of shape (row_count,)
    columns: list[str]  # the columns that the checksums cover
    is_volatile: bool = False  # the rows depend on the epoch, so a difference is no evidence of other data


@dataclass(frozen=True)
class RowChanges:
    """The rows that changed during the run, and whether they hold the former content of other rows."""

    indices: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    have_moved: bool = False


class ImmutableRows:
    """Marks an in-memory dataset whose rows never change, so that they are hashed once and not at every visit."""


def needs_row_checksums(dataset: Any) -> bool:
    """Return whether `dataset` has indices, and is not covered whole by its fingerprint."""
    return not isinstance(dataset, Dataset) and not is_stream(dataset)


class RowChecksums(Stateful[RowChecksumState]):
    """The checksum of each row that has been read. The rows of an in-memory list are all read at once.

    Construct it before training starts, and call `load_state_dict` before the loader's workers copy `hasher`.

    Args:
        dataset: A map-style dataset. Rows whose checksums differ are read from it again.
        name: The name of the dataset in error messages.
        visit_count: The visits that the run plans. If they are few, a list is treated like any other dataset.

    Attributes:
        hasher: Computes the checksums that `update` takes, from rows that the collator has not yet seen.
    """

    def __init__(self, dataset: Any, name: str = "train_dataset", visit_count: float = math.inf) -> None:
        self.dataset, self.name, self.visit_count = dataset, name, visit_count
        self._is_list = getattr(type(dataset), "__getitem__", None) in (list.__getitem__, tuple.__getitem__)
        self._is_list &= not is_run_short(len(dataset), visit_count)
        self.is_in_memory = self._is_list or isinstance(dataset, ImmutableRows)
        row_count = len(dataset)
        self._sample_indices = np.array(get_sample_indices(row_count), np.int64)
        self.hasher = RowHasher(self._find_stable_columns())
        self.state = RowChecksumState(
            np.zeros(row_count, np.uint32), np.zeros(row_count, np.uint8), self.hasher.columns
        )
        self._is_from_checkpoint = np.zeros(row_count, bool)
        self._sample_checksums = self._read_checksums(self._sample_indices)
        self._depends_on_epoch = False
        self._moved_checksums: np.ndarray | None = None  # sorted, as recorded when rows were first found to have moved
        if self.is_in_memory:
            self.state.checksums = self._read_checksums(np.arange(row_count))
            self.state.statuses[:] = RowStatus.CONFIRMED
        self._row_objects = list(dataset) if self._is_list else []

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a checkpoint's checksums. They are dropped if one of their columns is now random or absent.

        Raises:
            ValueError: The dataset is an in-memory list, and one of its rows differs.
        """
        if not set(state_dict["columns"]) <= set(self.hasher.columns):
            return
        actual_checksums = self.state.checksums if state_dict["columns"] == self.hasher.columns else None
        super().load_state_dict(state_dict)
        self.state.checksums, self.state.statuses = self.state.checksums.copy(), self.state.statuses.copy()
        self.hasher.columns = self.state.columns
        self._is_from_checkpoint = self.state.statuses != RowStatus.UNREAD
        self.resize(len(self.dataset))
        self._sample_checksums = self._read_checksums(self._sample_indices)
        if self.is_in_memory:
            indices = np.arange(len(self.dataset))
            self.update(indices, self._read_checksums(indices) if actual_checksums is None else actual_checksums)

    def resize(self, row_count: int) -> None:
        """Drop the rows from `row_count` on, or append unread rows."""

        def resize_array(array: np.ndarray) -> np.ndarray:
            return np.pad(array[:row_count], (0, max(row_count - len(array), 0)))

        self.state.checksums, self.state.statuses = map(resize_array, (self.state.checksums, self.state.statuses))
        self._is_from_checkpoint = resize_array(self._is_from_checkpoint)
        is_kept = self._sample_indices < row_count
        self._sample_indices, self._sample_checksums = self._sample_indices[is_kept], self._sample_checksums[is_kept]

    def update_replaced_rows(self) -> RowChanges:
        """Call `update` for the entries of an in-memory list that hold another object than at the last call.

        That is much cheaper than hashing every row each time it is read.
        """
        if not self._is_list:
            return RowChanges()
        indices = np.flatnonzero(np.fromiter(map(operator.is_not, self._row_objects, self.dataset, strict=False), bool))
        indices = np.concatenate([indices, np.arange(len(self._row_objects), len(self.dataset))])
        self._row_objects = list(self.dataset)
        return self.update(indices, self._read_checksums(indices))

    def verify(self, indices: Any) -> None:
        """Read the rows at `indices`, and raise `ValueError` if one differs from the loaded checkpoint's."""
        indices = np.asarray(indices, np.int64)
        self.update(indices, self._read_checksums(indices))

    def update(self, indices: Any, checksums: Any) -> RowChanges:
        """Record the checksums of rows that were read.

        Args:
            indices: Dataset indices, of shape `(row_count,)`. They may repeat.
            checksums: The result of `hasher` for those rows, of shape `(row_count,)`.

        Returns:
            The rows whose content changed since this run last read them.

        Raises:
            ValueError: A row differs from what the loaded checkpoint recorded.
        """
        indices, checksums = np.asarray(indices, np.int64), np.asarray(checksums).astype(np.uint32, copy=False)
        if self._depends_on_epoch or len(indices) != len(checksums):
            return RowChanges()
        state = self.state
        statuses = state.statuses[indices]
        is_different = (state.checksums[indices] != checksums) & (statuses != RowStatus.UNREAD)
        changes = RowChanges()
        if is_different.any():
            different_indices, positions = np.unique(indices[is_different], return_index=True)
            changes = self._resolve_differences(different_indices, checksums[is_different][positions])
            is_equal = ~np.isin(indices, different_indices)
            indices, checksums, statuses = indices[is_equal], checksums[is_equal], statuses[is_equal]
        state.checksums[indices] = checksums
        state.statuses[indices] = statuses + (statuses < RowStatus.CONFIRMED)
        self._is_from_checkpoint[indices] = False
        return changes

    def _resolve_differences(self, indices: np.ndarray, checksums: np.ndarray) -> RowChanges:
        state = self.state
        if not self.is_in_memory:
            is_repeatable = self._read_checksums(indices) == checksums
            indices, checksums = indices[is_repeatable], checksums[is_repeatable]
            if self._may_be_rarely_random:
                # A single read may have recorded the transform's rare outcome.
                is_confirmed = state.statuses[indices] >= RowStatus.CONFIRMED
                state.checksums[indices[~is_confirmed]] = checksums[~is_confirmed]
                indices, checksums = indices[is_confirmed], checksums[is_confirmed]
            if not len(indices):
                return RowChanges()
        is_from_checkpoint = self._is_from_checkpoint[indices]
        have_moved = self._have_moved(checksums[~is_from_checkpoint])
        if not self.is_in_memory and not have_moved:
            sample_checksums = self._read_checksums(self._sample_indices)
            is_changed = sample_checksums != self._sample_checksums
            if is_changed.sum() > max(len(is_changed) // 4, 1):
                have_moved = self._have_moved(sample_checksums[is_changed])
                if not have_moved:
                    state.is_volatile = self._depends_on_epoch = True
                    return RowChanges()
                # The run itself reordered the rows, since they were in order when it started.
                self._is_from_checkpoint[:] = is_from_checkpoint[:] = False
        for index, checksum in zip(indices[is_from_checkpoint], checksums[is_from_checkpoint], strict=True):
            if not state.is_volatile and state.statuses[index] != RowStatus.MODIFIED:
                self._refuse_unless_random(int(index), checksum)
        changed_indices = indices[~is_from_checkpoint]
        state.checksums[indices], self._is_from_checkpoint[indices] = checksums, False
        if not have_moved and len(changed_indices):
            state.statuses[changed_indices] = RowStatus.MODIFIED
            state.is_volatile |= not self.is_in_memory and hasattr(self.dataset, "set_epoch")
        return RowChanges(changed_indices, have_moved)

    def _have_moved(self, checksums: np.ndarray) -> bool:
        """Return whether most of `checksums` were recorded for other rows, which no longer have them."""
        state, checksums = self.state, checksums[:MOVE_SAMPLE_SIZE]
        if not len(checksums):
            return False
        if (known := self._moved_checksums) is not None:
            is_known = known[known.searchsorted(checksums) % len(known)] == checksums
            if is_known.mean() >= 0.5:
                return True
        is_read, moved_count = state.statuses != RowStatus.UNREAD, 0
        for checksum in checksums:
            sources = np.flatnonzero((state.checksums == checksum) & is_read)[:MOVE_SAMPLE_SIZE]
            moved_count += bool((self._read_checksums(sources[sources < len(self.dataset)]) != checksum).any())
        if 2 * moved_count < len(checksums):
            return False
        self._moved_checksums = np.sort(state.checksums[is_read])
        return True

    def _refuse_unless_random(self, index: int, checksum: int) -> None:
        if not self.is_in_memory:
            with preserve_random_state():
                for _ in range(REFUSAL_READ_COUNT):
                    if self.hasher(fetch_rows(self.dataset, [index]))[0] != checksum:
                        return
        raise ValueError(
            f"Row {index} of {self.name} differs from the row that the run was trained on, so the stored state would "
            "belong to the wrong rows. Pass the same rows, in the same order."
        )

    def _read_checksums(self, indices: np.ndarray) -> np.ndarray:
        checksums = np.zeros(len(indices), np.uint32)
        with preserve_random_state():
            for start in range(0, len(indices), BATCH_SIZE):
                batch = indices[start : start + BATCH_SIZE].tolist()
                if len(values := self.hasher(fetch_rows(self.dataset, batch))) == len(batch):
                    checksums[start : start + BATCH_SIZE] = values
        return checksums

    def _find_stable_columns(self) -> list[str]:
        """Return the columns whose sampled values are equal in two reads."""

        def hash_columns() -> dict[str, int]:
            rows = [get_row_columns(row) for row in split_rows(fetch_rows(self.dataset, self._sample_indices.tolist()))]
            names = {name for row in rows for name in row if isinstance(name, str)}
            return {name: hash_value([hash_value(row.get(name)) for row in rows]) for name in names}

        with preserve_random_state():
            initial_random_state = hash_random_state()
            first, second = hash_columns(), hash_columns()
            # The dataset draws random numbers, and no column shows their effect.
            self._may_be_rarely_random = first == second and hash_random_state() != initial_random_state
        return sorted(name for name in first if first[name] == second.get(name))
