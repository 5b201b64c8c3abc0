"""Write tables in which the user's text stays text, and never over the user's data."""

import csv
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
lazy import openpyxl
lazy from openpyxl.cell import WriteOnlyCell

from hf_dihcl.checkpoint.directory import CHECKPOINT_PATTERN
from hf_dihcl.checkpoint.marks import identify_private_file

MAX_WORKBOOK_ROWS = 2**20
# A spreadsheet evaluates a CSV cell that starts like this, unless it is a plain number.
FORMULA_PATTERN = re.compile(r"(?![-+]?\d+(\.\d+)?\Z)\s*[-+=@\t\r＋－＝＠]")
XML_INVALID_PATTERN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def select_by_suffix[T](choices: Mapping[str, T], output: Path) -> T:
    """Return the entry of `choices` for the suffix of `output`, or raise `ValueError`."""
    if output.suffix.lower() not in choices:
        raise ValueError(f"--output must end in {' or '.join(choices)} for this data, but is {output.name}.")
    return choices[output.suffix.lower()]


def validate_output(output: Path, inputs: Iterable[str | os.PathLike | None]) -> None:
    """Raise `ValueError` if `output` is one of the files `inputs`, or an existing file in one of the directories."""
    for path in (Path(each).expanduser() for each in inputs if each and output.exists()):
        if path.exists() and (output.samefile(path) or output.resolve().is_relative_to(path.resolve())):
            raise ValueError(f"--output {output} would overwrite the input {path}. Choose another file.")


def write_private_file(write: Callable[[Path], object], output: Path, run_dir: Path) -> None:
    """Call `write` with a temporary path, and move the result to `output`.

    Raises:
        ValueError: `output` is in the run's output directory, and an upload of that would include it.
    """
    directory = run_dir.resolve()
    directory = directory.parent if CHECKPOINT_PATTERN.fullmatch(directory.name) else directory
    path = output.parent.resolve() / output.name
    # Trainer excludes top-level names that start with an underscore from its uploads.
    is_exposed = path.is_relative_to(directory) and not path.relative_to(directory).parts[0].startswith("_")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f"_{os.getpid()}.partial{path.suffix}")
    try:
        write(partial_path)
        if is_exposed and identify_private_file(partial_path) is None:
            raise ValueError(
                f"--output {output} holds your rows, and `push_to_hub` would upload it with the run. Write it outside "
                f"{directory}, or as {directory / f'_{output.name}'}."
            )
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def write_csv(table: pa.Table, path: Path) -> None:
    """Write UTF-8 with the byte-order mark that Excel needs. Text that looks like a formula gets an apostrophe."""
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, quoting=csv.QUOTE_STRINGS).writerows(
            [f"'{cell}" if isinstance(cell, str) and FORMULA_PATTERN.match(cell) else cell for cell in row]
            for row in _iterate_rows(table)
        )


def write_workbook(table: pa.Table, path: Path) -> None:
    if len(table) >= MAX_WORKBOOK_ROWS:
        raise ValueError(f"A sheet holds {MAX_WORKBOOK_ROWS - 1:,} rows, not {len(table):,}. Write .csv or .parquet.")
    write_workbook_rows(_iterate_rows(table), path)


def write_workbook_rows(rows: Iterable[Sequence[Any]], path: Path) -> None:
    """Write one sheet, in which every string is a text cell."""
    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet()

    def build_text_cell(text: str) -> Any:
        cell = WriteOnlyCell(sheet, XML_INVALID_PATTERN.sub("\N{REPLACEMENT CHARACTER}", text))
        cell.data_type = "s"
        return cell

    for row in rows:
        sheet.append([build_text_cell(cell) if isinstance(cell, str) else cell for cell in row])
    workbook.save(path)


def write_parquet(table: pa.Table, path: Path) -> None:
    with path.open("wb") as file:
        pq.write_table(table, file)


def _iterate_rows(table: pa.Table) -> Iterable[Sequence[Any]]:
    """Return the header and then each row, with None for NaN, and the shortest decimal of each float32."""

    def convert_column(column: pa.Array) -> list[Any]:
        if column.type != pa.float32():
            return column.to_pylist()
        return [x if x == x else None for x in column.cast(pa.string()).cast(pa.float64()).to_pylist()]

    batches = (zip(*map(convert_column, batch.columns), strict=True) for batch in table.to_batches(2**14))
    return chain([table.column_names], chain.from_iterable(batches))


TABLE_WRITERS = frozendict({".csv": write_csv, ".xlsx": write_workbook, ".parquet": write_parquet})
