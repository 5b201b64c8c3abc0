"""Match the scores of an earlier run to the rows of the present one."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from hf_dihcl.checkpoint.directory import load_run
from hf_dihcl.checkpoint.fingerprint import Fingerprint, describe_difference
from hf_dihcl.checkpoint.row_digests import DERIVED_COLUMNS
from hf_dihcl.checkpoint.row_id_index import RowIdIndex
from hf_dihcl.checkpoint.table import SourceRows
from hf_dihcl.scores.run_scores import RunScores
from hf_dihcl.trainers.row_identities import RowIdentities

# Another model's tokenizer or processor gives other values in these columns.
ENCODED_COLUMNS = ("input_ids", "pixel_values", "input_values", "input_features", "length", *DERIVED_COLUMNS)


@dataclass
class InitialScores:
    """The `dih` column of an earlier run's table, and what identifies its rows."""

    scores: np.ndarray
    fingerprint: Fingerprint
    identities: RowIdentities | None

    @classmethod
    def load(cls, path: str | os.PathLike) -> Self:
        """Read the latest run in an output directory, or a checkpoint."""
        run = load_run(path)
        if run.trainer != "DIHCLTrainer":
            raise ValueError(f"initial_scores_path={str(path)!r} contains a run of {run.trainer}, without hardness.")
        return cls.from_state_dict(run.decode_state_dict(), run.fingerprints["train_dataset"])

    @classmethod
    def from_state_dict(cls, state_dict: Mapping[str, Any], fingerprint: Fingerprint) -> Self:
        """Read the state of a run, whose `train_dataset` had `fingerprint`."""
        source, content = SourceRows.from_state_dict(state_dict["source"]), state_dict.get("content")
        scores = RunScores.from_state_dict(state_dict["scores"]).get_snapshot().tracker.state.dih
        if source.indices is not None and source.fingerprint is not None:
            scores, trained_scores = np.full(source.fingerprint.row_count or 0, np.nan, np.float32), scores
            scores[source.indices] = trained_scores
        identities = RowIdentities(source.row_ids, **content) if content else None
        return cls(scores, source.fingerprint or fingerprint, identities)

    def match_by_id(self, rows: RowIdentities) -> np.ndarray:
        """Return the score of each of `rows`, or NaN for one that is new or edited."""
        assert self.identities is not None
        indices = self._index.find_indices(rows.ids)
        is_known = indices >= 0
        is_unchanged = is_known.copy()
        for name in set(rows.columns) & set(self.identities.columns):
            earlier_checksums = self.identities.checksums[indices[is_known], self.identities.columns.index(name)]
            is_equal = rows.checksums[is_known, rows.columns.index(name)] == earlier_checksums
            # A column that differs in most rows has another encoding, or a random transform.
            if 2 * is_equal.sum() >= len(is_equal):
                is_unchanged[is_known] &= is_equal
        return np.where(is_unchanged, self.scores[indices], np.float32(np.nan))

    def match_by_position(self, fingerprint: Fingerprint) -> np.ndarray:
        """Return the scores, if the dataset of `fingerprint` has the same rows in the same order."""
        advice = "To match rows by id instead, set id_column in both runs."
        earlier = self.fingerprint
        present = fingerprint if earlier.column_digests else fingerprint.remove_column_digests()
        if _remove_encoded_columns(earlier).sample_digests.keys() & present.sample_digests.keys() - {"label", "labels"}:
            earlier, present = _remove_encoded_columns(earlier), _remove_encoded_columns(present)
        difference = describe_difference(earlier, present)
        if earlier != present and not (difference or earlier.sample_digests.keys() & present.sample_digests.keys()):
            difference = "none of the same columns"
        if difference:
            raise ValueError(f"The data of the run in initial_scores_path had {difference}. {advice}")
        return self.scores

    @cached_property
    def _index(self) -> RowIdIndex:
        return RowIdIndex(self.identities and self.identities.ids)


def _remove_encoded_columns(fingerprint: Fingerprint) -> Fingerprint:
    """Keep the columns that no model changes. `labels` is encoded too if it has one entry per token."""
    digests = fingerprint.sample_digests, fingerprint.column_digests
    names = set(fingerprint.sample_digests) - {*ENCODED_COLUMNS, "labels"}
    return Fingerprint(fingerprint.row_count, *({k: v for k, v in each.items() if k in names} for each in digests))
