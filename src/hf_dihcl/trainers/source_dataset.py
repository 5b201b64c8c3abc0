"""The map-style dataset that the user passed, whose rows are those of the hardness table."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from datasets import Dataset

from hf_dihcl.checkpoint.fingerprint import Fingerprint, is_run_short
from hf_dihcl.checkpoint.integrity import RESTART_ADVICE
from hf_dihcl.checkpoint.row_digests import RowDigests
from hf_dihcl.checkpoint.table import SourceRows
from hf_dihcl.trainers.initial_scores import InitialScores
from hf_dihcl.trainers.row_identities import RowIdentities

logger = logging.getLogger("hf_dihcl")


@dataclass
class SourceDataset:
    """`rows` relates `dataset` to the trainer's own, which has `trained_fingerprint`."""

    dataset: Any
    rows: SourceRows
    trained_fingerprint: Fingerprint
    id_column: str | None
    _identities: RowIdentities | None = None
    _visited_digests: RowDigests | None = None

    def get_identities(self) -> RowIdentities | None:
        """Return the ids of the rows, which are read on the first call, or None without `id_column`."""
        if self.id_column is not None and self.rows.unit != "row":
            raise ValueError(
                f"id_column={self.id_column!r} names rows, but the trainer rebuilt its dataset, and scores each "
                f"{self.rows.unit}. Leave id_column unset."
            )
        if self.id_column is not None and self._identities is None:
            self._identities = RowIdentities.from_dataset(self.dataset, self.id_column)
        return self._identities

    def can_leave_rows_unread(self, plain_visits: float) -> bool:
        """Return whether a run whose plain counterpart has made `plain_visits` has reached few of the rows."""
        has_digests = isinstance(self.dataset, Dataset) and self.rows.unit == "row"
        return has_digests and is_run_short(self.trained_fingerprint.row_count or 0, plain_visits)

    def describe_rows(self, visited_indices: np.ndarray | None) -> SourceRows:
        """Return `rows` with digests: of the trainer's rows at `visited_indices`, or else of all rows."""
        rows = self.rows
        if visited_indices is None:
            return replace(rows, row_digests=self._all_digests)
        indices = visited_indices if rows.indices is None else np.unique(rows.indices[visited_indices])
        known = self._visited_digests
        digests = known.add_rows(self.dataset, indices) if known else RowDigests.from_dataset(self.dataset, indices)
        self._visited_digests = digests
        fingerprint = rows.fingerprint and rows.fingerprint.remove_column_digests()
        return replace(rows, fingerprint=fingerprint, row_digests=digests)

    def verify_rows(self, stored: SourceRows) -> None:
        """Raise `ValueError` if a checkpoint has the digests of only some rows, and one of those rows differs."""
        digests = stored.row_digests
        if digests is None or not (isinstance(self.dataset, Dataset) and digests.fits_row_count(len(self.dataset))):
            return
        if (index := digests.find_changed_row(self.dataset)) is not None:
            raise ValueError(
                f"Row {index} of train_dataset differs from the row that the checkpoint was trained on, so its state "
                f"would belong to the wrong rows. Resume with the same rows in the same order, or {RESTART_ADVICE}"
            )

    @cached_property
    def _all_digests(self) -> RowDigests | None:
        """Only an Arrow dataset has these, and it cannot change."""
        return RowDigests.from_dataset(self.dataset) if self.rows.unit == "row" else None

    def discard_identities(self) -> None:
        """Have the ids read again, because rows have changed."""
        self._identities = None

    def match_scores(self, initial_scores: InitialScores) -> np.ndarray:
        """Return the initial score of each of the trainer's rows."""
        if initial_scores.identities is not None and (identities := self.get_identities()) is not None:
            scores = initial_scores.match_by_id(identities)
        else:
            scores = initial_scores.match_by_position(self.rows.fingerprint or self.trained_fingerprint)
        if np.isnan(scores).all():
            logger.warning("No row of train_dataset has a score in initial_scores_path, so all count as unseen.")
        return scores if self.rows.indices is None else scores[self.rows.indices]
