"""Write the user's own file again, with corrections."""

import csv
import io
import json
import os
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
lazy import openpyxl

from hf_dihcl.data.cleaning import Corrections
from hf_dihcl.data.cleaning_sources import UserData, read_column
from hf_dihcl.data.export_writers import TABLE_WRITERS, select_by_suffix, write_workbook_rows
from hf_dihcl.data.tables import MAX_CELL_CHARACTERS, Table

# openpyxl edits these formats. Other workbooks are written as .xlsx.
EDITABLE_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")


def choose_file_writer(data: UserData, corrections: Corrections, output: Path) -> Callable[[Path], object]:
    """Return a function that writes the corrected `data` to a path, in the format that `output` must have.

    Raises:
        ValueError: The suffix of `output` names another format.
    """
    source, table = data.source, data.table
    if source is not None and source.kind == "images":
        return _choose_image_list_writer(data, corrections, output)
    if source is None or source.kind == "dataset":
        rows = corrections.apply_to_dataset(data.rows)
        return select_by_suffix({".parquet": rows.to_parquet, ".jsonl": rows.to_json, ".csv": rows.to_csv}, output)
    path = Path(source.location)
    suffix, kind = path.suffix.lower(), table and table.file_format.kind
    if table is None:
        return select_by_suffix({suffix: lambda target: _write_parquet(path, corrections, target)}, output)
    if kind == "workbook" and suffix not in EDITABLE_WORKBOOK_SUFFIXES:
        rows = [*table.preamble, table.column_names, *_correct_rows(table, corrections)]
        return select_by_suffix({".xlsx": lambda target: write_workbook_rows(rows, target)}, output)
    write = _write_workbook if kind == "workbook" else _write_json if kind == "json" else _write_lines
    return select_by_suffix({suffix: lambda target: write(path, table, corrections, target)}, output)


def _correct_rows(table: Table, corrections: Corrections) -> list:
    indices = [table.column_names.index(name) for name in corrections.label_columns]
    return corrections.apply_to_list(table.rows, None if table.file_format.kind.startswith("json") else indices)


def _write_lines(path: Path, table: Table, corrections: Corrections, target: Path) -> None:
    """Copy a CSV, JSON Lines or text file. Every record that is not edited keeps its bytes."""
    file_format = table.file_format
    with path.open(encoding=file_format.encoding, newline="") as file:
        records = file.readlines()
    if file_format.kind == "csv":  # a record may span lines
        reader, previous_limit = csv.reader(records, **file_format.dialect), csv.field_size_limit(MAX_CELL_CHARACTERS)
        try:
            boundaries = [0, *(reader.line_num for _ in reader)]
        finally:
            csv.field_size_limit(previous_limit)
        records = ["".join(records[start:stop]) for start, stop in pairwise(boundaries)]
    for position, row in zip(corrections.kept_positions.tolist(), _correct_rows(table, corrections), strict=True):
        if position in corrections.label_sources:
            buffer, index = io.StringIO(), table.row_numbers[position] - 1
            if file_format.kind == "csv":
                csv.writer(buffer, **file_format.dialect).writerow(row)
            else:
                json.dump(row, buffer, ensure_ascii=False)
            records[index] = buffer.getvalue().removesuffix("\r\n") + file_format.line_terminator
    for number in np.delete(table.row_numbers, corrections.kept_positions):
        records[number - 1] = ""
    # JSON may escape a lone surrogate, and this handler writes it the same way.
    target.write_text("".join(records), file_format.encoding, errors="backslashreplace", newline="")


def _write_json(path: Path, table: Table, corrections: Corrections, target: Path) -> None:
    text = json.dumps(_correct_rows(table, corrections), ensure_ascii=False, indent=2)
    target.write_text(text, table.file_format.encoding, errors="backslashreplace")


def _write_parquet(path: Path, corrections: Corrections, target: Path) -> None:
    table = pq.ParquetFile(path).read()
    for name in corrections.label_columns:
        labels = table[name].take(corrections.get_label_positions(len(table)))
        table = table.set_column(table.column_names.index(name), table.field(name), labels)
    with target.open("wb") as file:
        pq.write_table(table.take(corrections.kept_positions), file)


def _write_workbook(path: Path, table: Table, corrections: Corrections, target: Path) -> None:
    """Copy a workbook with its other sheets and its styles. Formulas become their values, because rows move."""
    workbook = openpyxl.load_workbook(path, data_only=True, keep_vba=path.suffix.lower() == ".xlsm")
    sheet, numbers = workbook[table.file_format.sheet], table.row_numbers
    for index in map(table.column_names.index, corrections.label_columns):
        for position, source in corrections.label_sources.items():
            cell = sheet.cell(numbers[position], index + 1, value := table.rows[source][index])
            cell.data_type = "s" if isinstance(value, str) else cell.data_type
    last_column = openpyxl.utils.get_column_letter(sheet.max_column)
    for number, position in enumerate(corrections.kept_positions.tolist(), numbers[0]):
        sheet.move_range(f"A{numbers[position]}:{last_column}{numbers[position]}", rows=number - numbers[position])
    sheet.delete_rows(numbers[0] + len(corrections.kept_positions), len(numbers) - len(corrections.kept_positions))
    for row in sheet.iter_rows():
        for cell in row:
            if cell.hyperlink:
                cell.hyperlink.ref = cell.coordinate
    workbook.save(target)


def _choose_image_list_writer(data: UserData, corrections: Corrections, output: Path) -> Callable[[Path], object]:
    rows = corrections.apply_to_dataset(data.rows)
    paths = pc.struct_field(read_column(rows, "image"), "path")
    if output.suffix.lower() == ".txt" and not corrections.label_sources:  # it could not hold a new label
        return lambda target: target.write_bytes(b"".join(os.fsencode(f"{path}\n") for path in paths.to_pylist()))
    write = select_by_suffix(TABLE_WRITERS, output)
    return lambda target: write(pa.table({"path": paths, "label": read_column(rows, "label")}), target)
