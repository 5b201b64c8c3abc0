"""A digest of each cell of an Arrow dataset, by which its rows are found again after a split or a shuffle."""

import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest
lazy from datasets import Dataset

LABEL_COLUMNS = frozenset(["label", "labels"])
# These follow from `input_ids`.
DERIVED_COLUMNS = frozenset(["attention_mask", "token_type_ids", "position_ids", "special_tokens_mask"])
# Rows are read in batches of about this many bytes, within limits on their number.
BATCH_BYTES, MIN_BATCH_SIZE, MAX_BATCH_SIZE = 2**22, 16, 2**14


@dataclass(frozen=True)
class RowDigests:
    """The digests of a dataset's texts, images, sequences and labels.

    Attributes:
        columns: The names of those columns.
        input_columns: Those that the model reads: the images and sequences, or without any, the texts.
        values: A uint64 array of shape `(column_count, row_count)`.
        indices: The dataset index of each of those rows, in ascending order, or None if they are all of its rows.
    """

    columns: list[str]
    input_columns: list[str]
    values: np.ndarray
    indices: np.ndarray | None = None

    @classmethod
    def from_dataset(cls, dataset: Any, indices: np.ndarray | None = None) -> Self | None:
        """Return the digests of a `datasets.Dataset`, without applying its transform, or None for any other object."""
        if not isinstance(dataset, Dataset):
            return None
        types = {field.name: field.type for field in dataset.data.schema if field.name not in DERIVED_COLUMNS}
        columns = [
            name
            for name, dtype in types.items()
            if (name in LABEL_COLUMNS or not pa.types.is_primitive(dtype)) and _hash_cells(pa.array([], dtype)) == []
        ]
        inputs = [name for name in columns if name not in LABEL_COLUMNS]
        input_columns = [name for name in inputs if not is_text(types[name])] or inputs
        return cls(columns, input_columns, _hash_rows(dataset, columns, indices), indices)

    def add_rows(self, dataset: Any, indices: np.ndarray) -> Self:
        """Return these digests of some rows of `dataset`, with those at `indices`. Only new rows are read."""
        assert self.indices is not None
        new_indices = np.setdiff1d(indices, self.indices, assume_unique=True)
        order = np.argsort(indices := np.concatenate([self.indices, new_indices]), kind="stable")
        values = np.hstack([self.values, _hash_rows(dataset, self.columns, new_indices)])
        return replace(self, values=values[:, order], indices=indices[order])

    def find_changed_row(self, dataset: Any) -> int | None:
        """Return the first of `indices` at which a column that `dataset` shares has another value, if there is one."""
        if self.indices is None or (actual := RowDigests.from_dataset(dataset, self.indices)) is None:
            return None
        is_changed = np.zeros(len(self.indices), bool)
        for name in set(self.columns).intersection(actual.columns):
            is_different = self.get_column(name) != actual.get_column(name)
            # Files count by their absolute paths, which all change if their directory is moved.
            if not (is_different.all() and pa.types.is_struct(dataset.data.schema.field(name).type)):
                is_changed |= is_different
        return int(self.indices[is_changed.argmax()]) if is_changed.any() else None

    def fits_row_count(self, row_count: int) -> bool:
        """Return whether these can be the digests of a dataset of `row_count` rows."""
        return self.values.shape[1] == row_count if self.indices is None else bool((self.indices < row_count).all())

    def select_rows(self, values: np.ndarray) -> np.ndarray:
        """Return the entries of `values`, which has one for each row of the dataset, whose rows have digests."""
        return values if self.indices is None else values[self.indices]

    def get_column(self, name: str) -> np.ndarray:
        return self.values[self.columns.index(name)]

    def combine_columns(self, names: Collection[str]) -> np.ndarray:
        """Return one digest for each row, over the columns `names`."""
        return combine_digests(map(self.get_column, names), self.values.shape[1])


def combine_digests(columns: Iterable[np.ndarray], row_count: int) -> np.ndarray:
    """Return one uint64 for each row, which depends on its value in each of the integer `columns`."""
    combined = np.zeros(row_count, np.uint64)
    for column in columns:
        combined = combined * np.uint64(0x9E3779B97F4A7C15) + column.astype(np.uint64)
    return combined


def is_text(dtype: pa.DataType) -> bool:
    return dtype in (pa.string(), pa.large_string(), pa.string_view())


def _hash_rows(dataset: Any, columns: list[str], indices: np.ndarray | None) -> np.ndarray:
    """Return the digests of the rows at `indices`, or of all. Each stored row is read once, in the stored order."""
    positions, inverse = np.arange(len(dataset)) if indices is None else indices, None
    if (mapping := dataset._indices) is not None and len(positions):
        positions, inverse = np.unique(
            mapping.column(0).take(positions).to_numpy().astype(np.int64), return_inverse=True
        )
    values, start = np.zeros((len(columns), len(positions)), np.uint64), 0
    for rows in _read_stored_rows(dataset.data.table.select(columns), positions) if values.size else []:
        values[:, start : start + len(rows)] = np.array([_hash_cells(rows[name]) for name in columns], np.uint64)
        start += len(rows)
    return values if inverse is None else values[:, inverse]


def _read_stored_rows(table: pa.Table, positions: np.ndarray) -> Iterator[pa.RecordBatch]:
    """Yield the rows at the ascending `positions`. `Table.take` would first copy all chunks into one."""
    batches = table.to_batches()
    offsets, row_bytes = np.cumsum([0, *map(len, batches)]), table.nbytes // len(table) + 1
    size = min(max(BATCH_BYTES // row_bytes, MIN_BATCH_SIZE), MAX_BATCH_SIZE)
    for start in range(0, len(positions), size):
        selected, parts = positions[start : start + size], []
        batch_indices, starts = np.unique(offsets.searchsorted(selected, "right") - 1, return_index=True)
        for index, rows in zip(batch_indices, np.split(selected, starts[1:]), strict=True):
            span = batches[index].slice(rows[0] - offsets[index], rows[-1] - rows[0] + 1)
            parts.append(span if len(span) == len(rows) else span.take(rows - rows[0]))
        yield pa.concat_batches(parts) if len(parts) > 1 else parts[0]


def _hash_cells(array: pa.Array) -> list[int] | None:
    """Return None for an unsupported type. Stored digests are compared with this result, so it must never change."""
    if isinstance(array, pa.StructArray) and set(array.type.names) == {"bytes", "path"}:
        cells = (cell or {} for cell in array.to_pylist())
        return [xxh3_64_intdigest(x.get("bytes") or os.fsencode(os.path.abspath(x.get("path") or ""))) for x in cells]
    offsets = np.arange(len(array) + 1)
    while isinstance(array, pa.ExtensionArray | pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        else:
            offsets = np.append(0, pc.list_value_length(array).fill_null(0).to_numpy().cumsum())[offsets]
            array = array.flatten()
    if is_text(array.type) or array.type in (pa.binary(), pa.large_binary()):
        items = array.cast(pa.large_binary()).fill_null(b"").to_pylist()
        return [xxh3_64_intdigest(b"\0".join(items[start:stop])) for start, stop in pairwise(offsets.tolist())]
    if not isinstance(array, pa.IntegerArray | pa.BooleanArray | pa.FloatingPointArray):
        return None
    dtype = pa.float32() if isinstance(array, pa.FloatingPointArray) else pa.int64()
    numbers = array.cast(dtype, safe=False).fill_null(0).to_numpy()
    sizes, content = np.diff(offsets) * numbers.itemsize, numbers.tobytes()
    if len(sizes) and 0 < sizes.min() == sizes.max():
        return list(map(xxh3_64_intdigest, np.frombuffer(content, f"V{sizes[0]}").tolist()))
    return [xxh3_64_intdigest(content[start:stop]) for start, stop in pairwise((offsets * numbers.itemsize).tolist())]
