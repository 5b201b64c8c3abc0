import csv
import io

import openpyxl
import pytest

from hf_dihcl.data import tables
from hf_dihcl.data.tables import read_table

ROWS = [['déjà vu, "again"', "01"], ["two\nlines; here", "1.10"], ["NA", "1"]]


def write_workbook(path, sheets):
    workbook = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


@pytest.mark.parametrize(
    ("delimiter", "line_terminator", "encoding"),
    [(",", "\n", "utf-8"), (";", "\r\n", "utf-8-sig"), ("\t", "\n", "utf-8")],
)
def test_csv_is_read_as_written_and_can_be_written_back(tmp_path, delimiter, line_terminator, encoding):
    def encode_rows(rows, encoding, **dialect):
        csv.writer(buffer := io.StringIO(newline=""), **dialect).writerows(rows)
        return buffer.getvalue().encode(encoding)

    rows = [["Title"], [], ["text", "label"], ROWS[0], [], *ROWS[1:]]
    content = encode_rows(rows, encoding, delimiter=delimiter, lineterminator=line_terminator)
    (tmp_path / "a [1].CSV").write_bytes(content)
    table = read_table(tmp_path / "a [1].CSV")
    assert dict(zip(table.row_numbers, table.get_column("label"), strict=True)) == {4: "01", 5: None, 6: "1.10", 7: "1"}
    file_format, rows = table.file_format, [*table.preamble, table.column_names, *table.rows]
    dialect = {"lineterminator": file_format.line_terminator, **file_format.dialect}
    assert encode_rows(rows, file_format.encoding, **dialect) == content


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ('text\tlabel\n"no" he said\ta\n5" disk\tb\n', ['"no" he said', '5" disk']),
        (",text,label\n0,one,a\n1,two,b\n", ["one", "two"]),
        ('label, text\na, "one, two"\n', ["one, two"]),
        ("text,label\r\n#one,a\ntwo,b\r\n", ["#one", "two"]),
        ("text,label\n" + "one,a\n" * 3000 + '"two, three",b\n', ["one"] * 3000 + ["two, three"]),
    ],
    ids=["unquoted TSV", "unnamed index", "space after delimiter", "mixed line ends", "late quoting"],
)
def test_csv_dialects_keep_the_texts(tmp_path, content, texts):
    (tmp_path / "rows.csv").write_bytes(content.encode())
    assert read_table(tmp_path / "rows.csv").get_column("text") == texts


def test_workbook_rows_have_the_numbers_that_a_spreadsheet_shows(tmp_path):
    sheets = {"Notes": [["Read me"]] * 9, "Data": [[], [None, "text", "label"], [None, "one", 7], [None, "two", "07"]]}
    table = read_table(write_workbook(tmp_path / "rows.xlsx", sheets))
    assert (table.file_format.sheet, list(table.row_numbers)) == ("Data", [3, 4])
    assert list(map(tables.format_cell, table.get_column("label"))) == ["7", "07"]


def test_workbook_with_two_tables_requires_a_sheet(tmp_path):
    path = write_workbook(tmp_path / "rows.xlsx", {name: [["text", "label"], [name, "a"]] for name in ("old", "new")})
    with pytest.raises(ValueError, match="old.*new.*--sheet_name"):
        read_table(path)
    assert read_table(path, "new").get_column("text") == ["new"]


def test_json_lines_are_numbered_by_line(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"text": "a\u2028b"}\n\n{"text": "c", "label": 1}\n', encoding="utf-8")
    table = read_table(tmp_path / "rows.jsonl")
    assert table.row_numbers == [1, 3] and table.get_column("label") == [None, 1]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("rows.csv", "text,label\ncafé,a\n".encode("cp1252"), "line 2 is not UTF-8"),
        ("rows.csv", b"", "empty"),
        ("rows.csv", b"text,label\none,a\ntwo, three,b\nfour,a\n", "row 3 has 3 cells"),
        ("rows.csv", b'text,label\none,a\n"two,b\nthree,a\n', "row 3 has an unmatched quotation mark"),
        ("rows.csv", b"text,label\n" + b"x" * 101 + b",a\n", r"row 2 .*\(100\)"),
        ("rows.jsonl", b'{"text": "a"}\n{"text": \n', "line 2 is not valid JSON"),
        ("rows.jsonl", b'"text"\n', "row 1 must be a JSON object"),
        ("rows.xlsx", b"text,label\n", "not a readable workbook"),
        ("rows.parquet", b"text,label\n", "(?i)parquet"),
        ("rows.pdf", b"", "must end in"),
    ],
)
def test_error_names_file_and_cause(tmp_path, monkeypatch, name, content, cause):
    monkeypatch.setattr(tables, "MAX_CELL_CHARACTERS", 100)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=cause) as error:
        read_table(tmp_path / name)
    assert name in str(error.value)
