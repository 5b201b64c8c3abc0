"""Give each row of a stream the same index in every pass, by its id."""

from typing import Any

import numpy as np

from hf_dihcl.checkpoint.row_id_index import RowIdIndex
from hf_dihcl.trainers.initial_scores import InitialScores
from hf_dihcl.trainers.row_identities import RowIdentities, check_distinct_ids, check_same_id_type


class StreamIdentities:
    """Numbers rows in the order of their first occurrence, and refuses an id that occurs twice in a pass."""

    def __init__(self, id_column: str, initial_scores: InitialScores | None) -> None:
        self.id_column, self.initial_scores, self.index = id_column, initial_scores, RowIdIndex()
        self._first_rows: RowIdentities | None = None
        self._checksums = bytearray()
        self.start_pass()

    def start_pass(self) -> None:
        self._read_bits, self._read_count = bytearray(), 0  # one bit for each index

    def find_indices(self, rows: list[Any]) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the index of each of the next `rows`, and its initial score if there are any."""
        # The same object occurs again where the last batches are filled.
        _, first_positions, positions = np.unique(list(map(id, rows)), return_index=True, return_inverse=True)
        order = np.argsort(first_positions)
        columns = self._first_rows.columns if self._first_rows else None
        rows, positions = [rows[each] for each in first_positions[order]], np.argsort(order)[positions]
        identities = RowIdentities.from_rows(rows, self.id_column, self._read_count, columns)
        self._first_rows = self._first_rows or identities
        check_same_id_type(identities.ids, self._first_rows.ids, self.id_column)

        indices = self.index.find_indices(identities.ids)
        is_new = indices < 0
        indices[is_new] = self.index.row_count + np.arange(is_new.sum())
        check_distinct_ids(identities.ids, self.id_column, self._mark_as_read(indices))
        self.index.add_ids(identities.ids.filter(is_new))
        self._checksums += identities.checksums[is_new].tobytes()
        scores = self.initial_scores.match_by_id(identities)[positions] if self.initial_scores else None
        return indices[positions], scores

    def get_identities(self) -> RowIdentities:
        """Return those of all rows so far, by index."""
        columns = self._first_rows.columns if self._first_rows else []
        checksums = np.array(self._checksums, np.uint8).reshape(self.index.row_count, len(columns))
        return RowIdentities(self.index.get_ids(), columns, checksums)

    def load_identities(self, identities: RowIdentities) -> None:
        self.index, self._checksums = RowIdIndex(identities.ids), bytearray(identities.checksums)
        self._first_rows = RowIdentities(identities.ids.take([0]), identities.columns, identities.checksums[:1].copy())

    def _mark_as_read(self, indices: np.ndarray) -> np.ndarray:
        """Return which of `indices` had been read in this pass already."""
        self._read_bits += bytes(max(int(indices.max()) // 8 + 1 - len(self._read_bits), 0))
        bits, masks = np.frombuffer(self._read_bits, np.uint8), (1 << indices % 8).astype(np.uint8)
        was_read = bits[indices // 8] & masks > 0
        np.bitwise_or.at(bits, indices // 8, masks)
        self._read_count += len(indices)
        return was_read
