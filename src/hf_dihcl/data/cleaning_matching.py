"""Find each row of a run in the user's data: by its recorded source, its id, its content, or its position."""

import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy from datasets import Dataset, concatenate_datasets

from hf_dihcl.checkpoint.fingerprint import Fingerprint
from hf_dihcl.checkpoint.row_digests import RowDigests, combine_digests, is_text
from hf_dihcl.checkpoint.storage import RunState
from hf_dihcl.checkpoint.table import NO_ROWS_MESSAGE, HardnessTable, SourceRows, load_hardness_state
from hf_dihcl.data.cleaning_sources import UserData, extract_columns, open_data, open_source, read_column
from hf_dihcl.data.cleaning_validation import encode_column, find_label_columns, validate_same_rows
from hf_dihcl.data.source_record import SourceRecord, load_source_record
from hf_dihcl.scores.duplicates import count_distinct
from hf_dihcl.scores.run_scores import RunScores

INPUT_ROLES = ("text", "text_pair", "prompt", "image")


@dataclass
class RowMatch:
    """Where the rows of a run's table are in the user's data.

    Attributes:
        data: That data.
        positions: The position in it of each row of the table, of shape `(row_count,)`. It is -1 for an unvisited
            row that a short run knows nothing about, if the data has been reordered.
        label_columns: Its columns that hold the rows' classes, in any encoding.
    """

    data: UserData
    positions: np.ndarray
    label_columns: list[str] = field(default_factory=list)


@dataclass
class StoredRows:
    """What a stored run knows about its rows.

    Attributes:
        run_id: Identifies the run.
        table: Its hardness table.
        fingerprint: The fingerprint of the dataset that the table describes.
        row_checksums: The state of that dataset's `RowChecksums`, if the fingerprint does not cover every row.
        record: The source of each row, if the run was started from a file or a dataset's name.
    """

    run_id: str
    table: HardnessTable
    fingerprint: Fingerprint
    row_checksums: dict[str, Any] | None
    record: SourceRecord | None

    @classmethod
    def load(cls, run_dir: str | os.PathLike) -> Self:
        """Read an output directory or a checkpoint, which must have scores for single rows."""
        state = load_hardness_state(run_dir)
        rows = cls.from_state(state, RunScores.from_state_dict(state.decode_state_dict()["scores"]), run_dir)
        if not rows.table.row_count:
            raise ValueError(NO_ROWS_MESSAGE)
        return rows

    @classmethod
    def from_state(cls, state: RunState, scores: RunScores, run_dir: str | os.PathLike) -> Self:
        """Build it from `state`, which was read from `run_dir` and holds `scores`."""
        state_dict, record = state.decode_state_dict(), load_source_record(run_dir)
        source = SourceRows.from_state_dict(state_dict["source"])
        table = HardnessTable.from_scores(scores.get_snapshot(), source, state_dict["class_names"])
        if record and len(record.row_numbers) != table.row_count:  # an earlier run in the directory left it
            record = None
        row_checksums = None if source.fingerprint else state_dict.get("row_checksums")
        return cls(
            state.run_id, table, source.fingerprint or state.fingerprints["train_dataset"], row_checksums, record
        )

    @property
    def labels(self) -> np.ndarray | None:
        return self.table.columns.get("label")

    def locate_rows(self, data: Any = None, split: str = "train") -> RowMatch:
        """Find the table's rows.

        Args:
            data: Anything that `open_data` takes. It may have other rows too. None stands for the recorded source.
            split: The split to open, if `data` names a dataset that has several.

        Raises:
            FileNotFoundError: The data does not exist.
            ValueError: It lacks one of the run's rows, or gives one another label.
        """
        if not self.table.row_count:
            raise ValueError(NO_ROWS_MESSAGE)
        if data is None or self._contains_recorded_source(data):
            return self._locate_recorded_rows()
        opened = open_data(data, split, self.record.sources[0].sheet if self.record else None)
        if self.record and opened.source and [opened.source.digest] == [x.digest for x in self.record.sources]:
            return self._locate_recorded_rows([opened])
        columns = extract_columns(opened.rows)
        if columns is not None and (positions := self._match_rows(columns)) is not None:
            if (label_columns := self._find_label_columns(columns, positions)) or self.labels is None:
                return RowMatch(opened, positions, label_columns)
            if not np.array_equal(positions, np.arange(len(columns))):
                raise ValueError("`dataset` has the run's rows, but no column with the labels that they had.")
        if self.fingerprint.row_count is None:
            raise ValueError("No column of `dataset` has every `row_id` of the run, beside the labels that they had.")
        positions = np.arange(len(opened.rows))
        has_same_length = columns is not None and len(positions) == self.table.row_count
        label_columns = self._find_label_columns(columns, positions) if has_same_length else []
        has_labels = bool(label_columns) and isinstance(opened.rows, Dataset)
        validate_same_rows(opened.rows, self.fingerprint, self.row_checksums, has_labels)
        if (digests := self.table.source.row_digests) and (index := digests.find_changed_row(columns)) is not None:
            raise ValueError(f"Row {index} of `dataset` differs from the run's. Pass the same rows, in the same order.")
        return RowMatch(opened, positions, label_columns)

    def mark_duplicates(self, match: RowMatch) -> None:
        """Flag the rows of `table` whose inputs are equal in the user's data, unless the run's own digests did."""
        is_block = self.record is not None and self.record.end_row_numbers is not None
        is_partial = (stored := self.table.source.row_digests) is not None and stored.indices is not None
        if (
            ("duplicate_of" in self.table.columns and not is_partial)
            or is_block
            or not (digests := _compute_digests(match))
        ):
            return
        roles = self.record.columns if self.record else {}
        names = [roles[role] for role in INPUT_ROLES if roles.get(role) in digests.columns] or digests.input_columns
        self.table.mark_duplicates(digests, [name for name in names if name not in match.label_columns])

    def _contains_recorded_source(self, data: Any) -> bool:
        if not (self.record and isinstance(data, str | os.PathLike)):
            return False
        location = self.record.sources[0].location
        return data == location or Path(location).is_relative_to(Path(data).expanduser().resolve())

    def _locate_recorded_rows(self, parts: list[UserData] | None = None) -> RowMatch:
        if (record := self.record) is None:
            raise ValueError("The run did not record where its data is. Pass the data with --dataset.")
        parts = parts or [open_source(source) for source in record.sources]
        source_indices, row_numbers = np.array(record.source_indices), np.array(record.row_numbers)
        positions, offset = np.zeros(len(row_numbers), np.int64), 0
        for index, (part, source) in enumerate(zip(parts, record.sources, strict=True)):
            if part.source and part.source.digest != source.digest:
                raise ValueError(f"{source.location} has changed since the run. Pass a copy of it as it was then.")
            is_in_part = source_indices == index
            positions[is_in_part] = offset + np.searchsorted(part.row_numbers, row_numbers[is_in_part])
            offset += len(part.rows)
        data = parts[0] if len(parts) == 1 else UserData(concatenate_datasets([part.rows for part in parts]))
        label_columns = self._find_label_columns(data.rows, positions)
        if self.labels is not None and not label_columns:
            raise ValueError(f"{record.sources[0].location} does not have the run's labels. Pass the run's own data.")
        return RowMatch(data, positions, label_columns)

    def _find_label_columns(self, columns: Any, positions: np.ndarray, labels: np.ndarray | None = None) -> list[str]:
        labels = self.labels if labels is None else labels
        recorded_name = self.record.columns.get("label", "label") if self.record else None
        return [] if labels is None else find_label_columns(columns, positions, labels, recorded_name)

    def _match_rows(self, columns: Any) -> np.ndarray | None:
        """Return the match by id, or else the match by content, if there is one."""
        expected, row_ids = self.table.source.row_digests, self.table.source.row_ids
        if self.record and not self.record.end_row_numbers:
            with suppress(OSError, ValueError):  # if the recorded source is gone, the run's own digests remain
                expected = _compute_digests(self._locate_recorded_rows())
        actual = RowDigests.from_dataset(columns) if expected else None
        for name in [] if row_ids is None else columns.column_names:
            positions = find_ids(row_ids, read_column(columns, name))
            if (positions < 0).any() or (expected and actual and _have_other_inputs(expected, actual, positions)):
                continue
            # Another column, such as a row number, may have the same values as the ids.
            if self.labels is None or self._find_label_columns(columns, positions):
                return positions
        return self._match_content(columns, expected, actual) if expected and actual else None

    def _match_content(self, columns: Any, expected: RowDigests, actual: RowDigests) -> np.ndarray | None:
        row_count = self.table.row_count
        is_comparable = bool(expected.columns) and expected.columns == actual.columns and len(columns) == row_count
        if is_comparable and np.array_equal(expected.values.T, expected.select_rows(actual.values.T)):
            return np.arange(row_count)
        shared = _find_shared_columns(expected, actual)
        keys = [expected.combine_columns(shared.keys()), actual.combine_columns(list(shared.values()))]
        if 2 * count_distinct(keys[0]) <= count_distinct(expected.combine_columns(expected.columns)):
            return None
        positions = self._match_keys_and_labels(
            columns, keys, None if self.labels is None else expected.select_rows(self.labels)
        )
        if (positions < 0).any():
            return None
        if expected.indices is None:
            return positions
        if len(columns) == row_count and np.array_equal(keys[0], keys[1][expected.indices]):
            return np.arange(row_count)
        all_positions = np.full(row_count, -1)
        all_positions[expected.indices] = positions
        return all_positions

    def _match_keys_and_labels(self, columns: Any, keys: list[np.ndarray], labels: np.ndarray | None) -> np.ndarray:
        """Return `_match_keys(*keys)`. Equal inputs are told apart by `labels`, whose encoding the others reveal."""
        positions = _match_keys(*keys)
        if labels is None:
            return positions
        unique_keys, counts = np.unique(keys[1], return_counts=True)
        unique_labels = np.where(np.isin(keys[0], unique_keys[counts == 1]), labels, -1)
        for name in self._find_label_columns(columns, positions, unique_labels)[:1]:
            codes = encode_column(read_column(columns, name))
            class_by_code = np.full(codes.max() + 1, -1)
            class_by_code[codes[positions[unique_labels >= 0]]] = unique_labels[unique_labels >= 0]
            classes = labels, class_by_code[codes]
            refined = _match_keys(*(combine_digests(x, len(x[0])) for x in zip(keys, classes, strict=True)))
            positions = np.where(refined >= 0, refined, positions)
        return positions


def find_ids(ids: pa.Array, column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return the position in `column` of each of `ids`, or -1. A file's text "7" is the id 7."""
    if not (is_text(column.type) or pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
        return np.full(len(ids), -1)
    return np.asarray(pc.index_in(ids.cast(pa.large_string()), column.cast(pa.large_string())).fill_null(-1), np.int64)


def _compute_digests(match: RowMatch) -> RowDigests | None:
    """Return the digests of the matched rows, in the table's order."""
    digests = RowDigests.from_dataset(extract_columns(match.data.rows))
    indices = None if (is_found := match.positions >= 0).all() else np.flatnonzero(is_found)
    return digests and replace(digests, values=digests.values[:, match.positions[is_found]], indices=indices)


def _have_other_inputs(expected: RowDigests, actual: RowDigests, positions: np.ndarray) -> bool:
    """Return whether a column that both have differs in most rows. An id lets a few rows be edited."""
    names, positions = set(expected.input_columns).intersection(actual.columns), expected.select_rows(positions)
    return any((expected.get_column(name) != actual.get_column(name)[positions]).mean() > 0.5 for name in names)


def _find_shared_columns(expected: RowDigests, actual: RowDigests) -> dict[str, str]:
    """Map each column of `expected` to one of `actual` that has all its values, preferably under the same name."""
    shared = {}
    for name in expected.columns:
        for candidate in [name] if name in actual.columns else actual.columns:
            if np.isin(expected.get_column(name), actual.get_column(candidate)).all():
                shared[name] = candidate
                break
    return shared


def _match_keys(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Return the position in `actual` of each key of `expected`, or -1. Repeated keys are paired in order."""
    expected_order, actual_order = np.argsort(expected, kind="stable"), np.argsort(actual, kind="stable")
    expected, actual = expected[expected_order], actual[actual_order]
    starts, stops = np.searchsorted(actual, expected), np.searchsorted(actual, expected, "right")
    occurrences = np.arange(len(expected)) - np.searchsorted(expected, expected)
    positions = np.empty(len(expected), np.int64)
    positions[expected_order] = np.where(starts < stops, actual_order[np.minimum(starts + occurrences, stops - 1)], -1)
    return positions
