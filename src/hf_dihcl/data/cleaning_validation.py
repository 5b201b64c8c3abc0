"""Check that the user's data has the rows and the labels that a run trained on."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from hf_dihcl.checkpoint.fingerprint import Fingerprint, compute_fingerprint, describe_difference
from hf_dihcl.checkpoint.row_checksums import RowChecksums
from hf_dihcl.checkpoint.row_digests import is_text
from hf_dihcl.data.cleaning_sources import read_column


def validate_same_rows(
    dataset: Any, expected: Fingerprint, row_checksums: Mapping[str, Any] | None, has_labels: bool
) -> None:
    """Check that `dataset` has the run's rows in the run's order. Columns may be added, removed or renamed.

    Args:
        dataset: The dataset that the user passed.
        expected: The fingerprint of the run's training data.
        row_checksums: The run's checksums, if its data was not hashed whole. Every row is then read.
        has_labels: Whether a column of `dataset` has the class of every row, which suffices if no column is shared.

    Raises:
        ValueError: The row count or a shared column differs, or no column has the values of one of the run's.
    """
    actual = compute_fingerprint(dataset)
    shared = _extract_shared_columns(expected, actual)
    if difference := describe_difference(expected, shared):
        raise ValueError(f"`dataset` differs: the run's data had {difference}. Pass the same rows, in the same order.")
    if not shared.sample_digests:
        if has_labels:
            return
        raise ValueError(
            f"None of the columns of `dataset`, {sorted(actual.sample_digests)}, has the values of a column of the "
            f"run's training data, {sorted(expected.sample_digests)}. Pass the same rows, in the same order, with "
            "at least one of those columns, such as the labels."
        )
    if row_checksums:
        checksums = RowChecksums(dataset, "`dataset`")
        checksums.load_state_dict(row_checksums)
        if not checksums.is_in_memory:  # a list is verified as it is loaded
            checksums.verify(np.arange(len(dataset)))


def find_label_columns(dataset: Any, positions: np.ndarray, labels: np.ndarray, recorded_name: str | None) -> list[str]:
    """Return the columns whose values map one-to-one to the run's classes, as raw labels do to encoded ones.

    Args:
        dataset: A `datasets.Dataset`.
        positions: The position in it of each of the run's rows, of shape `(row_count,)`.
        labels: The class of each of those rows as the model saw it, or -1.
        recorded_name: The column that the run read its labels from, if that is known. It may spell a class in several
            ways.
    """
    positions, labels, names = positions[labels >= 0], labels[labels >= 0], []
    class_count = len(np.unique(labels))
    for field in dataset.data.schema:
        if pa.types.is_primitive(field.type) or is_text(field.type):
            codes = encode_column(read_column(dataset, field.name))[positions]
            pair_count, value_count = (
                len(np.unique(codes * (labels.max(initial=0) + 1) + labels)),
                len(np.unique(codes)),
            )
            if pair_count == value_count and (field.name == recorded_name or 1 < class_count == value_count):
                names.append(field.name)
    return names


def encode_column(column: pa.ChunkedArray) -> np.ndarray:
    """Return a non-negative integer for each cell, which is equal where the cells are."""
    return column.combine_chunks().dictionary_encode("encode").indices.to_numpy().astype(np.int64)


def _extract_shared_columns(expected: Fingerprint, actual: Fingerprint) -> Fingerprint:
    """Return `actual` with only the columns that correspond to one of `expected`, under their names in `expected`."""
    sample_digests, column_digests = {}, {}
    for name in expected.sample_digests:
        actual_name = name if name in actual.sample_digests else _find_renamed_column(name, expected, actual)
        if actual_name is not None:
            sample_digests[name] = actual.sample_digests[actual_name]
            if name in expected.column_digests and actual_name in actual.column_digests:
                column_digests[name] = actual.column_digests[actual_name]
    return Fingerprint(actual.row_count, sample_digests, column_digests)


def _find_renamed_column(name: str, expected: Fingerprint, actual: Fingerprint) -> str | None:
    """Return a new column of `actual` with the sampled values of `name`, preferring one that is equal in every row."""
    candidates = [
        candidate
        for candidate, digest in actual.sample_digests.items()
        if digest == expected.sample_digests[name] and candidate not in expected.sample_digests
    ]
    if full_digest := expected.column_digests.get(name):
        candidates.sort(key=lambda candidate: actual.column_digests.get(candidate) != full_digest)
    return next(iter(candidates), None)
