"""Find rows by the values of `id_column`."""

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

# Sorted runs are merged up to this length, which bounds the temporary memory of a merge.
MAX_RUN_LENGTH = 2**21


class RowIdIndex:
    """Numbers distinct ids in the order that they are added, in 12 bytes a row plus the text of string ids."""

    def __init__(self, ids: pa.Array | None = None) -> None:
        self.row_count = 0
        self._runs: list[tuple[np.ndarray, np.ndarray]] = []  # sorted keys, and their rows' indices
        self._strings: list[pa.Array] = []
        if ids is not None:
            self.add_ids(ids)

    def find_indices(self, ids: pa.Array) -> np.ndarray:
        """Return the index of each of `ids`, or -1 where it has not been added."""
        keys, indices = _compute_keys(ids), np.full(len(ids), -1, np.int64)
        for run_keys, run_indices in self._runs:
            positions = run_keys.searchsorted(keys) % len(run_keys)
            is_found = run_keys[positions] == keys
            indices[is_found] = run_indices[positions[is_found]]
        return indices

    def add_ids(self, ids: pa.Array) -> None:
        """Give the next indices to `ids`, which are distinct, new, and of the same type as the earlier ones."""
        if not len(ids):
            return
        keys, indices = _compute_keys(ids), np.arange(self.row_count, self.row_count + len(ids), dtype=np.uint32)
        while self._runs and len(self._runs[-1][0]) <= len(keys) < MAX_RUN_LENGTH:
            keys, indices = map(np.concatenate, zip(self._runs.pop(), (keys, indices), strict=True))
        order = np.argsort(keys, kind="stable")
        self._runs.append((keys[order], indices[order]))
        self.row_count += len(ids)
        if not pa.types.is_integer(ids.type):
            self._strings.append(ids)

    def get_ids(self) -> pa.Array:
        """Return all ids, by index."""
        if self._strings:
            self._strings = [pa.concat_arrays(self._strings)]
            return self._strings[0]
        ids = np.empty(self.row_count, np.int64)
        for keys, indices in self._runs:
            ids[indices] = keys
        return pa.array(ids)


def _compute_keys(ids: pa.Array) -> np.ndarray:
    if pa.types.is_integer(ids.type):
        return ids.to_numpy()
    return np.array([xxh3_64_intdigest(value.encode()) for value in ids.to_pylist()], np.uint64).view(np.int64)
