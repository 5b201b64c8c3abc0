"""Read and check the values of `id_column`, with a checksum of each row's other columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any, Self

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hf_dihcl.checkpoint.row_digests import DERIVED_COLUMNS
from hf_dihcl.checkpoint.row_hasher import fetch_rows, get_row_columns, hash_value, split_rows
from hf_dihcl.utils.random_state import preserve_random_state

BATCH_SIZE = 256


@dataclass
class RowIdentities:
    """What lets a later run recognize rows, and notice those that were edited.

    Attributes:
        ids: Distinct int64 or string values, of shape `(row_count,)`.
        columns: The columns that have checksums.
        checksums: Of shape `(row_count, len(columns))`. One byte is enough, since a stale score only costs time.
    """

    ids: pa.Array
    columns: list[str]
    checksums: np.ndarray

    @classmethod
    def from_rows(cls, rows: Sequence[Any], id_column: str, start: int, columns: list[str] | None = None) -> Self:
        """Read `rows`, the first of which is row `start` of its dataset. `columns` defaults to those of that row."""
        rows = [get_row_columns(row) for row in rows]
        if id_column not in rows[0] and not start:
            raise ValueError(f"id_column={id_column!r} is not among the columns of train_dataset: {list(rows[0])}.")
        if columns is None:
            columns = [name for name in rows[0] if name not in (id_column, *DERIVED_COLUMNS)]
        checksums = np.array([[hash_value(row.get(name)) & 0xFF for name in columns] for row in rows], np.uint8)
        return cls(_convert_ids([row.get(id_column) for row in rows], id_column, start), columns, checksums)

    @classmethod
    def from_dataset(cls, dataset: Any, id_column: str) -> Self:
        """Read every row of a map-style dataset.

        Raises:
            ValueError: An id is missing or repeated, or is neither an integer nor a string.
        """
        parts: list[RowIdentities] = []
        with preserve_random_state():
            for rows in _iterate_row_batches(dataset):
                parts.append(
                    cls.from_rows(rows, id_column, len(parts) * BATCH_SIZE, parts[0].columns if parts else None)
                )
                check_same_id_type(parts[-1].ids, parts[0].ids, id_column)
        ids = pa.concat_arrays([part.ids for part in parts])
        check_distinct_ids(ids, id_column)
        return cls(ids, parts[0].columns, np.concatenate([part.checksums for part in parts]))


def check_distinct_ids(ids: pa.Array, id_column: str, is_repeated: np.ndarray | None = None) -> None:
    """Raise `ValueError` if an id occurs twice in `ids`, or is marked in the mask `is_repeated`."""
    counts = pc.value_counts(ids)
    repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
    if not len(repeated) and is_repeated is not None:
        repeated = ids.filter(is_repeated)
    if len(repeated):
        raise ValueError(
            f"id_column={id_column!r} has the value {repeated[0].as_py()!r} in more than one row. Each row needs an id "
            "of its own, once in a pass over the data."
        )


def check_same_id_type(ids: pa.Array, earlier_ids: pa.Array, id_column: str) -> None:
    """Raise `ValueError` if one of the arrays holds integers and the other strings."""
    if ids.type != earlier_ids.type:
        raise ValueError(
            f"id_column={id_column!r} mixes integers and strings: {earlier_ids[0].as_py()!r} and {ids[0].as_py()!r}."
        )


def _convert_ids(values: list[Any], id_column: str, start: int) -> pa.Array:
    values = [value.item() if getattr(value, "ndim", None) == 0 else value for value in values]
    is_text = isinstance(values[0], str)
    for index, value in enumerate(values, start):
        if value is None or value == "" or value != value:
            raise ValueError(f"id_column={id_column!r} has no value in row {index} of train_dataset.")
        if not (isinstance(value, str) if is_text else type(value) is int and -(2**63) <= value < 2**63):
            raise ValueError(
                f"id_column={id_column!r} must hold only strings or only int64 values, but row {index} has {value!r}."
            )
    return pa.array(values, pa.string() if is_text else pa.int64())


def _iterate_row_batches(dataset: Any) -> Iterator[Sequence[Any]]:
    if isinstance(dataset, datasets.Dataset):  # without its transform, and without decoding its images
        tables = dataset.remove_columns([x for x in DERIVED_COLUMNS if x in dataset.column_names]).with_format("arrow")
        yield from (table.to_pylist() for table in tables.iter(BATCH_SIZE))
    else:
        for indices in batched(range(len(dataset)), BATCH_SIZE, strict=False):
            yield split_rows(fetch_rows(dataset, list(indices)))
