"""Open the user's data, in whichever form they have it, as a `datasets.Dataset` whose rows keep their positions."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
lazy import datasets
lazy import pandas as pd

from hf_dihcl.data.source_record import Source, compute_file_digest, compute_images_digest
from hf_dihcl.data.tables import READERS, Table, format_cell, read_table
lazy from hf_dihcl.data.images import list_images


@dataclass
class UserData:
    """Rows that a run may have trained on.

    Attributes:
        rows: A `datasets.Dataset`, or any other map-style dataset as it was passed.
        source: Where they were read from, or None if they were passed as an object.
        table: The content of a file other than parquet.
    """

    rows: Any
    source: Source | None = None
    table: Table | None = None

    @property
    def row_numbers(self) -> np.ndarray:
        """The number of each row in its source, as `SourceRecord.row_numbers` counts them."""
        return np.arange(1, len(self.rows) + 1) if self.table is None else np.asarray(self.table.row_numbers)


def open_data(data: Any, split: str = "train", sheet: str | None = None) -> UserData:
    """Open a file, a directory of images, a dataset's directory or Hub name, a DataFrame or a map-style dataset.

    Raises:
        FileNotFoundError: `data` is a path that does not exist.
        ValueError: It cannot be read, or has no rows by index.
    """
    if isinstance(data, str | os.PathLike):
        return open_source(_identify_source(data, split, sheet))
    if isinstance(data, pd.DataFrame):
        return UserData(build_dataset({str(name): values for name, values in data.items()}))
    if isinstance(data, Mapping) or not hasattr(data, "__len__"):
        raise ValueError(f"`dataset` must have rows by index, as one split does, but is a {type(data).__name__}.")
    return UserData(data)


def open_source(source: Source) -> UserData:
    """Read `source`. The result's `source` has the digest of what was read."""
    location, table = source.location, None
    if source.kind == "images":
        paths = list_images(location)
        columns = {
            "image": [{"bytes": None, "path": os.path.join(location, path)} for path in paths],
            "label": [path.partition("/")[0] if "/" in path else None for path in paths],
        }
        rows, digest = build_dataset(columns), compute_images_digest(location, paths)
    elif source.kind == "dataset":
        rows = datasets.load_dataset(location, source.config_name, split=source.split, revision=source.revision)
        digest = rows._fingerprint
    elif location.lower().endswith(".parquet"):
        digest = compute_file_digest(location)
        rows = datasets.Dataset(pq.ParquetFile(location).read(), fingerprint=digest)
    else:
        table, digest = read_table(location, source.sheet), compute_file_digest(location)
        rows = build_dataset({name: table.get_column(name) for name in table.column_names})
    return UserData(rows, replace(source, digest=digest), table)


def build_dataset(columns: Mapping[str, Any]) -> Any:
    """Return a `datasets.Dataset` of `columns`. A column whose cells have no common type becomes text."""

    def convert_column(cells: Any) -> pa.Array:
        try:
            array = pa.array(cells, from_pandas=True)
            return array.dictionary_decode() if isinstance(array, pa.DictionaryArray) else array
        except pa.ArrowException, OverflowError, UnicodeEncodeError:
            return pa.array([format_cell(cell).encode(errors="replace") for cell in cells], pa.large_string())

    table = pa.table({name: convert_column(cells) for name, cells in columns.items()})
    return datasets.Dataset(table, fingerprint=os.urandom(8).hex())


def extract_columns(rows: Any) -> Any:
    """Return `rows` if it is a `datasets.Dataset`, the texts and numbers of a list of dicts as one, or else None."""
    if isinstance(rows, datasets.Dataset):
        return rows
    if not (isinstance(rows, Sequence) and rows and isinstance(rows[0], Mapping)):
        return None
    names = [name for name, value in rows[0].items() if isinstance(value, str | int | float)]
    return build_dataset({name: [row.get(name) for row in rows] for name in names}) if names else None


def read_column(rows: Any, name: str) -> pa.ChunkedArray:
    """Return a column of a `datasets.Dataset` as it is stored."""
    return rows.with_format("arrow", columns=[name])[:][name]


def _identify_source(location: str | os.PathLike, split: str, sheet: str | None) -> Source:
    path = Path(location).expanduser().resolve()
    if path.is_file():
        return Source("table", str(path), "", sheet)
    if not path.is_dir():
        if not isinstance(location, str) or path.suffix.lower() in READERS or location.startswith((".", "/", "~")):
            raise FileNotFoundError(f"{location} does not exist.")
        return Source("dataset", location, "", split=split)
    directory = path / split if any((path / split).glob("*/")) else path
    if any(directory.rglob("*.parquet")) or any(directory.rglob("metadata.*")) or not list_images(directory):
        return Source("dataset", str(path), "", split=split)
    return Source("images", str(directory), "")
