"""Read a table file with every row and cell as written, and with what is needed to write it again."""

import codecs
import csv
import io
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from statistics import median_high
from typing import Any

lazy import duckdb
lazy import pyarrow.parquet as pq
lazy import python_calamine

MAX_CELL_CHARACTERS = 20_000_000
HEADER_SEARCH_ROW_COUNT = 50


@dataclass(frozen=True)
class FileFormat:
    """How a table file is stored. Fields that do not apply to its `kind` keep their defaults.

    Attributes:
        kind: `csv` (with any delimiter), `workbook`, `jsonl`, `json` (one array), `parquet` or `text`.
        encoding: `utf-8`, or `utf-8-sig` with a byte-order mark.
        line_terminator: The end of the first line.
        dialect: Keyword arguments of `csv.reader` and `csv.writer`.
        sheet: The name of the workbook's sheet.
    """

    kind: str
    encoding: str = "utf-8"
    line_terminator: str = "\n"
    dialect: dict[str, Any] = field(default_factory=dict)
    sheet: str | None = None


@dataclass(frozen=True)
class Table:
    """The content of a table file.

    Attributes:
        file_format: How the file is stored.
        column_names: The header as written, so names may be empty or repeated. A text file has the column `text`.
        rows: Each row below the header, including empty ones: a dict in JSON and parquet, else a list of cells, which
            may be shorter than the header. Cells of CSV and text files are strings.
        row_numbers: The number of each row, from 1: the row that a spreadsheet shows for CSV and workbooks, the line in
            JSON Lines (where blank lines are not rows) and text files, and otherwise the position.
        preamble: The rows above the header, such as a title.
    """

    file_format: FileFormat
    column_names: list[str]
    rows: list[Any]
    row_numbers: Sequence[int]
    preamble: list[list[Any]] = field(default_factory=list)

    def get_column(self, name: str) -> list[Any]:
        """Return each row's cell in the column `name`, or None where a row has none."""
        index = self.column_names.index(name)
        if self.rows and isinstance(self.rows[0], dict):
            return [row.get(name) for row in self.rows]
        return [row[index] if index < len(row) else None for row in self.rows]


def read_table(path: str | os.PathLike, sheet: str | None = None) -> Table:
    """Read a file whose extension is in `READERS`.

    Args:
        path: The file.
        sheet: The sheet of a workbook. Required if several hold a table.

    Raises:
        OSError: The file cannot be opened.
        ValueError: The file is malformed, or a cell exceeds `MAX_CELL_CHARACTERS`. The message names the file.
    """
    reader = READERS.get(Path(path).suffix.lower())
    if reader is None:
        raise ValueError(f"{path} must end in one of {', '.join(READERS)}.")
    try:
        return reader(Path(path), sheet)
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}: line {line_number} is not UTF-8. Save the file as UTF-8 (in Excel, as CSV UTF-8)."
        ) from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def format_cell(value: Any) -> str:
    """Return a cell as text. A workbook stores the integer 7 as 7.0, which gives "7"."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value)


def _read_text(path: Path, kind: str) -> tuple[str, FileFormat]:
    content = path.read_bytes()
    encoding = "utf-8-sig" if content.startswith(codecs.BOM_UTF8) else "utf-8"
    text = content.decode(encoding)
    first_line = io.StringIO(text[: 2**20], newline="").readline()
    return text, FileFormat(kind, encoding, first_line[len(first_line.rstrip("\r\n")) :] or "\n")


def _sniff_dialect(text: str) -> dict[str, Any]:
    """Return the dialect that DuckDB finds in the first lines. It cannot read the rest, as it drops empty rows."""
    lines = [line for line in islice(io.StringIO(text[: 2**20], newline=None), 2000) if line.strip()]
    if not lines:
        raise ValueError("the file is empty.")
    with tempfile.TemporaryDirectory() as directory, duckdb.connect(config={"threads": 1}) as connection:
        (sample_path := Path(directory, "sample.csv")).write_text("".join(lines), encoding="utf-8")
        options = "all_varchar = true, null_padding = true, ignore_errors = true, comment = ''"
        query = f"SELECT Delimiter, Quote FROM sniff_csv(?, {options})"
        try:
            [(delimiter, quote)] = connection.execute(query, [str(sample_path)]).fetchall()
        except duckdb.Error as error:
            raise ValueError("no delimiter gives its rows the same number of cells.") from error
    # Tab-separated files are often written without quoting, and their quotation marks are then part of the text.
    is_unquoted = delimiter == "\t" and quote != '"' and any('"' in line for line in lines)
    return {
        "delimiter": delimiter,
        "quoting": csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
        "quotechar": None if is_unquoted else '"',
        "skipinitialspace": lines[0].count(f"{delimiter} ") == lines[0].count(delimiter) > 0,
    }


def _read_csv(path: Path, sheet: str | None) -> Table:
    text, file_format = _read_text(path, "csv")
    dialect, rows = _sniff_dialect(text), list[list[str]]()
    previous_limit = csv.field_size_limit(MAX_CELL_CHARACTERS)
    try:
        rows.extend(csv.reader(io.StringIO(text, newline=""), strict=True, **dialect))
    except csv.Error as error:
        raise ValueError(f"row {len(rows) + 1} has an unmatched quotation mark or too long a cell: {error}.") from error
    finally:
        csv.field_size_limit(previous_limit)
    table = _split_header(replace(file_format, dialect=dialect), rows)
    width = len(table.column_names)
    for number, row in zip(table.row_numbers, table.rows, strict=True):
        if len(row) > width and _count_values(row[width:]):
            raise ValueError(
                f"row {number} has {len(row)} cells, but the header has {width}. Put quotation marks around each "
                f"text that contains {dialect['delimiter']!r}."
            )
    return table


def _read_workbook(path: Path, sheet: str | None) -> Table:
    try:
        with path.open("rb") as file:
            workbook = python_calamine.CalamineWorkbook.from_filelike(file)
        if sheet is not None and sheet not in workbook.sheet_names:
            raise ValueError(f"--sheet_name must be one of {workbook.sheet_names}, not {sheet!r}.")
        names = [sheet] if sheet else workbook.sheet_names
        sheets = [workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names]
    except python_calamine.CalamineError as error:
        raise ValueError(f"not a readable workbook: {error}") from error
    if len(names := [each.name for each in sheets if each.width > 1 and each.height > 1]) > 1:
        raise ValueError(f"the sheets {names} each hold a table. Choose one with --sheet_name.")
    selected = max(sheets, key=lambda each: (each.name in names, each.height))
    return _split_header(FileFormat("workbook", sheet=selected.name), selected.to_python(skip_empty_area=False))


def _count_values(cells: Iterable[Any]) -> int:
    return sum(bool(format_cell(cell).strip()) for cell in cells)


def _split_header(file_format: FileFormat, rows: list[list[Any]]) -> Table:
    """Take the first row that is as full as a typical one for the header. One column, an index, may lack a name."""
    counts = [_count_values(row) for row in rows[:HEADER_SEARCH_ROW_COUNT]]
    if not any(counts):
        raise ValueError(f"its first {HEADER_SEARCH_ROW_COUNT} rows are empty.")
    typical_count = median_high(filter(None, counts))
    index = next(index for index, count in enumerate(counts) if count >= typical_count - (typical_count > 2))
    column_names = [format_cell(cell) for cell in rows[index]]
    return Table(file_format, column_names, rows[index + 1 :], range(index + 2, len(rows) + 1), rows[:index])


def _read_json(path: Path, sheet: str | None) -> Table:
    text, file_format = _read_text(path, "jsonl")
    number, rows = 1, {}
    try:
        if text.lstrip().startswith("["):
            file_format, rows = replace(file_format, kind="json"), dict(enumerate(json.loads(text), 1))
        else:
            for number, line in enumerate(io.StringIO(text, newline=None), 1):
                if line.strip():
                    rows[number] = json.loads(line.rstrip())
    except json.JSONDecodeError as error:
        raise ValueError(f"line {number + error.lineno - 1} is not valid JSON: {error.msg}.") from error
    for number, row in rows.items():
        if not isinstance(row, dict):
            raise ValueError(f"row {number} must be a JSON object, not {json.dumps(row)[:40]}.")
    column_names = list({name: None for row in rows.values() for name in row})
    return Table(file_format, column_names, list(rows.values()), list(rows))


def _read_parquet(path: Path, sheet: str | None) -> Table:
    with path.open("rb") as file:
        table = pq.read_table(file)
    return Table(FileFormat("parquet"), table.column_names, table.to_pylist(), range(1, len(table) + 1))


def _read_lines(path: Path, sheet: str | None) -> Table:
    text, file_format = _read_text(path, "text")
    rows = [[line.removesuffix("\n")] for line in io.StringIO(text, newline=None)]
    return Table(file_format, ["text"], rows, range(1, len(rows) + 1))


READERS: dict[str, Callable[[Path, str | None], Table]] = {
    **dict.fromkeys([".csv", ".tsv"], _read_csv),
    **dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods"], _read_workbook),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], _read_json),
    ".parquet": _read_parquet,
    **dict.fromkeys([".txt", ".md"], _read_lines),
}
