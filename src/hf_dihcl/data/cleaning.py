"""Remove or relabel the rows of the user's data that a run or its reviewer found wrong."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
lazy import pandas as pd
lazy from datasets import Dataset, IterableDataset

from hf_dihcl.data.cleaning_matching import RowMatch, StoredRows, find_ids
from hf_dihcl.data.cleaning_sources import UserData, extract_columns, read_column
from hf_dihcl.data.cleaning_validation import encode_column, find_label_columns
from hf_dihcl.data.decisions import DecisionSource, Edits, plan_edits

logger = logging.getLogger("hf_dihcl")

# A stream is recognised by this many of its first rows.
STREAM_SAMPLE_SIZE = 10_000


@dataclass(frozen=True)
class Corrections:
    """Edits by position in the user's data.

    Attributes:
        kept_positions: The rows that remain, in ascending order.
        label_sources: For each relabelled row, a row of its new class, with that class's usual spelling.
        label_columns: The columns whose cells are copied from that row.
    """

    kept_positions: np.ndarray
    label_sources: dict[int, int]
    label_columns: list[str]

    @classmethod
    def from_edits(cls, edits: Edits, rows: StoredRows, match: RowMatch) -> Self:
        """Raise `ValueError` if the table's entries are not rows of the data, or a new label cannot be written."""
        if rows.record and rows.record.end_row_numbers:
            raise ValueError("The run scored blocks of tokens, not the rows of its data, so there are none to remove.")
        edited_indices = np.append(np.flatnonzero(edits.is_dropped), np.fromiter(edits.new_labels, np.int64))
        if len(missing := edited_indices[match.positions[edited_indices] < 0]):
            raise ValueError(
                f"A decision names index {missing[0]}, which the run never visited, and so cannot find in reordered "
                "data. Pass the same rows, in the same order."
            )
        is_kept = np.ones(len(match.data.rows), bool)
        is_kept[match.positions[edits.is_dropped]] = False
        examples = _find_class_examples(match, rows.labels, set(edits.new_labels.values()))
        sources = {int(match.positions[index]): examples[label] for index, label in edits.new_labels.items()}
        return cls(np.flatnonzero(is_kept), sources, match.label_columns if sources else [])

    def get_label_positions(self, row_count: int) -> np.ndarray:
        """Return, for each of `row_count` rows, the position of the row that supplies its label."""
        positions = np.arange(row_count)
        positions[list(self.label_sources)] = list(self.label_sources.values())
        return positions

    def apply_to_dataset(self, dataset: Dataset) -> Dataset:
        names, features, sources = dataset.column_names, dataset.features, self.get_label_positions(len(dataset))
        for name in self.label_columns:
            labels = read_column(dataset, name).take(sources).combine_chunks()
            dataset = dataset.remove_columns(name).add_column(name, labels, feature=features[name])
        return dataset.select_columns(names).select(self.kept_positions)

    def apply_to_frame(self, frame: pd.DataFrame) -> pd.DataFrame:
        frame, sources = frame.copy(), self.get_label_positions(len(frame))
        for name in frame.columns[frame.columns.map(str).isin(self.label_columns)]:
            frame[name] = frame[name].array.take(sources)
        return frame.iloc[self.kept_positions]

    def apply_to_list(self, rows: Sequence[Any], keys: Sequence[Any] | None = None) -> list[Any]:
        """Return the kept rows. Each is a mapping, or a list in which `keys` are the indices of `label_columns`."""

        def get_row(position: int) -> Any:
            if (source := self.label_sources.get(position)) is None:
                return rows[position]
            row: Any = dict(rows[position]) if isinstance(rows[position], Mapping) else list(rows[position])
            for key in self.label_columns if keys is None else keys:
                row[key] = rows[source][key]
            return row

        return list(map(get_row, self.kept_positions.tolist()))


@dataclass(frozen=True)
class RowSubset:
    """The rows of a map-style `dataset` at `indices`."""

    dataset: Any
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[int(self.indices[index])]


def clean_dataset(dataset: Any, run_dir: str | os.PathLike, decisions: DecisionSource = None) -> Any:
    """Return `dataset` without the rows that a run flagged `label`, or as a reviewer decided. It is not modified.

    Args:
        dataset: The data that the run trained on: a `datasets.Dataset`, a DataFrame, a list or any other map-style
            dataset, or a `datasets.IterableDataset` if the run had an `id_column`. Rows are found by `row_id`, by
            content or by position. Rows that the run never saw, such as held-out ones, are kept.
        run_dir: An output directory or a checkpoint.
        decisions: The path of the file that the report downloads, or its parsed content. A decision overrides its
            row's flag, and flagged rows without one are still removed.

    Returns:
        The remaining rows in their order, as the same type. A torch dataset gives a view that reads its rows on demand.

    Raises:
        FileNotFoundError: `run_dir` contains no run.
        ValueError: `dataset` or `decisions` is not the run's, or the run has no scores for single rows.
    """
    rows = StoredRows.load(run_dir)
    edits = plan_edits(rows.table, rows.run_id, decisions)
    if rows.table.abstention_reason:
        logger.warning(f"No row is flagged `label`, because {rows.table.abstention_reason}.")
    if isinstance(dataset, IterableDataset):
        return _clean_stream(dataset, rows, edits)
    match = rows.locate_rows(dataset)
    corrections = Corrections.from_edits(edits, rows, match)
    if isinstance(dataset, pd.DataFrame):
        return corrections.apply_to_frame(dataset)
    if isinstance(match.data.rows, Dataset):
        return corrections.apply_to_dataset(match.data.rows)
    if isinstance(dataset, Sequence):
        return corrections.apply_to_list(dataset)
    return RowSubset(dataset, corrections.kept_positions)


def _find_class_examples(match: RowMatch, labels: np.ndarray | None, classes: set[int]) -> dict[int, int]:
    """Return the position of a row of each of `classes`, with the class's commonest spelling."""
    if not classes:
        return {}
    if not match.label_columns or labels is None:
        raise ValueError("The decisions relabel rows, but `dataset` has no column with the run's labels to change.")
    codes, examples = encode_column(read_column(extract_columns(match.data.rows), match.label_columns[0])), {}
    for label in classes:
        if not len(positions := match.positions[labels == label]):
            raise ValueError(f"A decision gives a row the class {label}, but no row shows how that label is written.")
        examples[label] = int(positions[np.argmax(codes[positions] == np.bincount(codes[positions]).argmax())])
    return examples


def _clean_stream(stream: IterableDataset, rows: StoredRows, edits: Edits) -> IterableDataset:
    """Edit `stream` lazily, by the column of its first rows that has the run's ids beside the run's labels."""
    row_ids, sample = rows.table.source.row_ids, list(stream.take(STREAM_SAMPLE_SIZE))
    if row_ids is None or (columns := extract_columns(sample)) is None:
        raise ValueError("A stream's rows are found by id. Train with `DIHCLConfig.id_column`, and keep that column.")
    for name in columns.column_names:
        positions = find_ids(row_ids, read_column(columns, name))
        labels = None if rows.labels is None else np.where(positions >= 0, rows.labels, -1)
        label_columns = [] if labels is None else find_label_columns(columns, positions, labels, None)
        if 2 * (positions >= 0).sum() > min(len(sample), len(row_ids)) and (labels is None or label_columns):
            break
    else:
        raise ValueError("No column of `dataset` has the run's `row_id` values, beside the labels that they had.")
    match = RowMatch(UserData(columns), positions, label_columns)
    examples = _find_class_examples(match, labels, set(edits.new_labels.values()))
    dropped_ids = set(map(str, row_ids.filter(edits.is_dropped).to_pylist()))
    new_cells = {
        str(row_ids[index].as_py()): {column: sample[examples[label]][column] for column in label_columns}
        for index, label in edits.new_labels.items()
    }
    stream = stream.filter(lambda row: str(row[name]) not in dropped_ids)
    return stream.map(lambda row: new_cells.get(str(row[name]), {}), features=stream.features) if new_cells else stream
