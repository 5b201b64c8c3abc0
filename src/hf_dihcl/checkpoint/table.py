"""The hardness table: the scores of each row of the user's dataset."""

import logging
import os
import uuid
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
lazy from datasets import Dataset, DatasetInfo

from hf_dihcl.checkpoint.directory import load_run
from hf_dihcl.checkpoint.fingerprint import Fingerprint
from hf_dihcl.checkpoint.row_digests import LABEL_COLUMNS, RowDigests
from hf_dihcl.checkpoint.storage import RunState
from hf_dihcl.scores.duplicates import count_distinct, find_duplicates
from hf_dihcl.scores.hardness import HardnessState
from hf_dihcl.scores.label_issues import ISSUE_NAMES, IssueType, LabelIssues, find_label_issues
from hf_dihcl.scores.run_scores import RunScores
from hf_dihcl.utils.state import StateDict

logger = logging.getLogger("hf_dihcl")

MIN_DISTINCT_FRACTION = 0.25
# These columns are 0 for a row without scores, and combine the values of a row that has several.
ACCUMULATORS = frozendict(visits=np.add, flips=np.add, issue_type=np.maximum, has_label_conflict=np.maximum)
NO_ROWS_MESSAGE = (
    "The run trained on a stream without ids, so it has no scores for single rows, and its table is empty. Set "
    "`DIHCLConfig.id_column` to the column that identifies a row, and train again."
)


@dataclass
class SourceRows:
    """How the trainer's rows relate to the dataset that the user passed.

    Attributes:
        unit: "row" if each one is a row of that dataset. Otherwise the table describes the trainer's own rows.
        indices: The index in that dataset of each of the trainer's rows, or None if they are the same.
        fingerprint: The fingerprint of that dataset, if `indices` is given.
        row_ids: The int64 or string identifier of each row of the table, in its order, or None.
        row_digests: The digests of the table's rows, or None.
    """

    unit: str = "row"
    indices: np.ndarray | None = None
    fingerprint: Fingerprint | None = None
    row_ids: pa.Array | None = None
    row_digests: RowDigests | None = None

    def state_dict(self) -> StateDict:
        fingerprint = self.fingerprint and self.fingerprint.state_dict()
        row_ids = None if self.row_ids is None else _encode_row_ids(self.row_ids)
        row_digests = self.row_digests and dict(vars(self.row_digests))
        return {**vars(self), "fingerprint": fingerprint, "row_ids": row_ids, "row_digests": row_digests}

    @classmethod
    def from_state_dict(cls, state_dict: Mapping[str, Any]) -> Self:
        fingerprint, row_ids, row_digests = map(state_dict.get, ("fingerprint", "row_ids", "row_digests"))
        return cls(
            state_dict["unit"],
            state_dict["indices"],
            Fingerprint(**fingerprint) if fingerprint else None,
            _decode_row_ids(**row_ids) if row_ids else None,
            RowDigests(**row_digests) if row_digests else None,
        )


def _encode_row_ids(row_ids: pa.Array) -> dict[str, np.ndarray]:
    """Return integers as they are, and strings as their UTF-8 bytes with the offset of each."""
    if pa.types.is_integer(row_ids.type):
        return {"values": row_ids.cast(pa.int64()).to_numpy()}
    # Concatenating copies a slice to the start of new buffers.
    _, offsets, values = pa.concat_arrays([row_ids.cast(pa.large_string())]).buffers()
    return {"values": np.frombuffer(values, np.uint8), "offsets": np.frombuffer(offsets, np.int64, len(row_ids) + 1)}


def _decode_row_ids(values: np.ndarray, offsets: np.ndarray | None = None) -> pa.Array:
    if offsets is None:
        return pa.array(values)
    strings = pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(values))
    return strings.cast(pa.string()) if len(values) < 2**31 else strings


@dataclass
class HardnessTable:
    """The table as arrays, with what relates it to the user's data.

    Attributes:
        columns: The numeric columns, each of shape `(row_count,)`. `issue_type` holds values of `IssueType`. A row
            that the trainer dropped has no visits, and NaN or -1 elsewhere.
        source: The origin of the rows.
        class_names: The class names in order of ID. Empty if they are unknown.
        abstention_reason: Why no row could be flagged `label`, as a clause. Empty if rows could be.
    """

    columns: dict[str, np.ndarray]
    source: SourceRows
    class_names: list[str]
    abstention_reason: str

    @classmethod
    def from_scores(cls, scores: RunScores, source: SourceRows, class_names: Sequence[str] = ()) -> Self:
        """Build the table from scores that have no pending visits."""
        issues = find_label_issues(scores.tracker.state)
        columns = _build_columns(scores.tracker.state, issues)
        if source.indices is not None and source.fingerprint is not None:
            row_count = source.fingerprint.row_count or 0
            columns = {name: _scatter_column(name, x, source.indices, row_count) for name, x in columns.items()}
        if source.row_digests and not (source.unit == "row" and source.row_digests.fits_row_count(len(columns["dih"]))):
            source = replace(source, row_digests=None)  # they describe other rows
        # transformers names the classes LABEL_0 and LABEL_1 by default, in models without classes too.
        has_names = any(name != f"LABEL_{index}" for index, name in enumerate(class_names))
        table = cls(
            {"index": np.arange(len(columns["dih"])), **columns},
            source,
            list(class_names) if has_names else [],
            issues.abstention_reason,
        )
        if digests := source.row_digests:
            table.mark_duplicates(digests, digests.input_columns)
        return table

    @property
    def row_count(self) -> int:
        return len(self.columns["index"])

    def get_class_name(self, label: int) -> str:
        """Return the name of class `label`, or its ID if it has none."""
        return self.class_names[label] if 0 <= label < len(self.class_names) else str(label)

    def mark_duplicates(self, digests: RowDigests, input_columns: Collection[str]) -> None:
        """Flag the rows whose `input_columns` equal another row's, and add the columns that describe them."""
        inputs, label_columns = digests.combine_columns(input_columns), LABEL_COLUMNS.intersection(digests.columns)
        labels = digests.combine_columns(sorted(label_columns))
        labels = digests.select_rows(self.columns["label"]) if "label" in self.columns else labels
        # Columns with few distinct values, such as a language, are not what the model reads.
        if not input_columns or count_distinct(inputs) <= MIN_DISTINCT_FRACTION * len(inputs):
            return
        duplicate_of, has_conflict = find_duplicates(inputs, labels)
        if (indices := digests.indices) is not None:
            duplicate_of = np.where(duplicate_of >= 0, indices[duplicate_of], -1)
            duplicate_of = _scatter_column("duplicate_of", duplicate_of, indices, self.row_count)
            has_conflict = _scatter_column("has_label_conflict", has_conflict, indices, self.row_count)
        issue_types = np.maximum(self.columns["issue_type"], (duplicate_of >= 0) * np.int8(IssueType.DUPLICATE))
        self.columns |= {"issue_type": issue_types, "duplicate_of": duplicate_of, "has_label_conflict": has_conflict}

    def to_arrow(self) -> pa.Table:
        """Return the table as users see it."""
        columns: dict[str, Any] = dict(self.columns)
        if self.source.row_ids is not None:
            columns = {"index": columns["index"], "row_id": self.source.row_ids} | columns
        columns["issue_type"] = pa.array(ISSUE_NAMES).take(columns["issue_type"])
        for name in ("label", "preferred_label", "worst_class"):
            if self.class_names and name in columns:
                names = pa.array(map(self.get_class_name, range(columns[name].max() + 1)), pa.string())
                columns[f"{name}_name"] = names.take(pa.array(columns[name], mask=columns[name] < 0))
        if self.source.unit != "row":
            columns["unit"] = pa.repeat(self.source.unit, self.row_count)
        return pa.table(columns)

    def to_dataset(self) -> Dataset:
        unit, description = self.source.unit, ""
        if not self.row_count:
            description = NO_ROWS_MESSAGE
        elif unit != "row":
            description = f"Each entry describes a {unit}, and `index` is its position in `trainer.train_dataset`."
        elif self.abstention_reason:
            description = f"No row is flagged `label`, because {self.abstention_reason}."
        return Dataset(self.to_arrow(), DatasetInfo(description), fingerprint=uuid.uuid4().hex)  # hashing would copy it


def _build_columns(state: HardnessState, issues: LabelIssues) -> dict[str, np.ndarray]:
    columns = {"dih": state.dih, "visits": state.visits, "last_loss": state.last_loss}
    columns |= {"flips": state.flips.astype(np.float32), "label_issue_score": issues.scores}
    if (state.label >= 0).any():
        # Early visits do not outvote a later one that accepted the label, unless that was a wrong label memorised.
        is_disputed = (state.mean_label_error > 0) & (state.last_accuracy == 0)
        is_disputed |= issues.issue_types == IssueType.LABEL
        columns["label"] = state.label.astype(np.int64)
        columns["preferred_label"] = np.where(is_disputed, state.top_other_class, columns["label"])
    columns["issue_type"] = issues.issue_types
    columns |= {"confidence": state.confidence.astype(np.float32), "variability": state.variability.astype(np.float32)}
    if (state.worst_position >= 0).any():
        columns["worst_position"] = state.worst_position.astype(np.int64)
        if (state.top_other_class >= 0).any():
            columns["worst_class"] = state.top_other_class.astype(np.int64)
    return columns


def _scatter_column(name: str, values: np.ndarray, indices: np.ndarray, row_count: int) -> np.ndarray:
    """Move `values` to `indices`, which may repeat, in a column of `row_count` rows."""
    if accumulate := ACCUMULATORS.get(name):
        accumulate.at(column := np.zeros(row_count, values.dtype), indices, values)
    else:
        column = np.full(row_count, np.nan if values.dtype.kind == "f" else -1, values.dtype)
        column[indices] = values
    return column


def build_table(scores: RunScores, source: SourceRows, class_names: Sequence[str] = ()) -> Dataset:
    """Return the hardness table, with the visits that `scores` has not applied yet."""
    table = HardnessTable.from_scores(scores.get_snapshot(), source, class_names)
    if not table.row_count:
        logger.warning(NO_ROWS_MESSAGE)
    return table.to_dataset()


def load_hardness_state(path: str | os.PathLike) -> RunState:
    """Return `load_run(path)`, or raise `ValueError` if it is not a run of `DIHCLTrainer`."""
    run = load_run(path)
    if run.trainer != "DIHCLTrainer":
        raise ValueError(f"path={str(path)!r} contains a run of {run.trainer}, which keeps no hardness.")
    return run


def load_hardness_table(path: str | os.PathLike) -> Dataset:
    """Read `trainer.hardness_table()` without loading the model.

    Args:
        path: An output directory, whose latest run is read, or a checkpoint.

    Returns:
        One row for each row of the training dataset, in the same order.

    Raises:
        FileNotFoundError: `path` contains no run.
        ValueError: The run is damaged, or is not one of `DIHCLTrainer`.
    """
    state_dict = load_hardness_state(path).decode_state_dict()
    scores, source = RunScores.from_state_dict(state_dict["scores"]), SourceRows.from_state_dict(state_dict["source"])
    return build_table(scores, source, state_dict.get("class_names", ()))
