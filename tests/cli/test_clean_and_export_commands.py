import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import openpyxl
import pandas as pd
import pytest
from datasets import Dataset
from PIL import Image

from hf_dihcl import clean_dataset
from hf_dihcl.checkpoint.marks import identify_private_file
from hf_dihcl.cli.main import main
from hf_dihcl.data.images import list_images
from hf_dihcl.data.source_record import (
    Source,
    SourceRecord,
    compute_file_digest,
    compute_images_digest,
    save_source_record,
)
from hf_dihcl.report import build_report
from simulated_runs import CLASS_NAMES, build_decisions, build_labels, save_simulated_run

TRUE_LABELS, LABELS = build_labels(70)
TEXTS = ["=1+1", '@a, "b";\nc', "-5", "café 猫", *(f"text {i}" for i in range(4, 70))]
TOPICS = [CLASS_NAMES[label] for label in LABELS]
TOPICS[6], TOPICS[69] = " Billing", ""
FRAME = pd.DataFrame({"code": [f"{i:03}" for i in range(70)], "text": TEXTS, "topic": TOPICS})
# The run shuffled the rows, and held out the last ten, of which row 63 has a wrong label.
TRAINED = np.random.default_rng(0).permutation(60)
FLAGGED = [3, 13, 23, 33, 43, 53]


def save_recorded_run(directory, source, row_numbers, columns, labels=(TRUE_LABELS, LABELS), image_paths=None):
    trained = Dataset.from_dict({"labels": labels[1][TRAINED]})
    save_simulated_run(directory, labels[0][TRAINED], labels[1][TRAINED], trained)
    numbers = row_numbers.tolist()
    save_source_record(
        SourceRecord("", columns, CLASS_NAMES, [source], [0] * 60, numbers, None, image_paths), directory
    )
    return str(directory)


def save_file_run(path, first_row_number):
    source, columns = Source("table", str(path), compute_file_digest(path)), {"text": "text", "label": "topic"}
    return save_recorded_run(path.parent / "run", source, TRAINED + first_row_number, columns)


def save_decisions(directory, *decisions):
    """Write `decisions`, whose indices are positions in the file."""
    content = build_decisions(*((TRAINED.tolist().index(position), *rest) for position, *rest in decisions))
    (directory / "decisions.json").write_text(json.dumps(content))
    return ["--decisions", str(directory / "decisions.json")]


def write_workbook(frame, path):
    workbook = openpyxl.Workbook()
    for row in [list(frame), *frame.to_numpy().tolist()]:
        workbook.active.append(row)
    workbook.active["B2"].data_type = "s"
    workbook.active["B7"].font = openpyxl.styles.Font(bold=True)
    workbook.create_sheet("notes")["A1"] = "a note"
    workbook.save(path)


TEXT_OPTIONS = {"dtype": str, "keep_default_na": False}
FORMATS = {
    "csv": (2, lambda x, path: x.to_csv(path, index=False), lambda path: pd.read_csv(path, **TEXT_OPTIONS)),
    "xlsx": (2, write_workbook, lambda path: pd.read_excel(path, engine="openpyxl", **TEXT_OPTIONS)),
    "parquet": (1, pd.DataFrame.to_parquet, pd.read_parquet),
    "json": (1, lambda x, path: x.to_json(path, orient="records"), lambda path: pd.read_json(path, dtype=False)),
    "jsonl": (
        1,
        lambda x, path: x.to_json(path, orient="records", lines=True),
        lambda path: pd.read_json(path, lines=True, dtype=False),
    ),
}


@pytest.fixture
def csv_run(tmp_path):
    FRAME.to_csv(tmp_path / "data.csv", index=False)
    return save_file_run(tmp_path / "data.csv", 2)


@pytest.mark.parametrize("suffix", FORMATS)
def test_clean_keeps_the_format_the_columns_the_order_and_the_rows_that_were_not_trained_on(tmp_path, suffix, capsys):
    (first_row_number, write, read), path = FORMATS[suffix], tmp_path / f"data.{suffix}"
    write(FRAME, path)
    original, output = path.read_bytes(), tmp_path / f"clean.{suffix}"
    decisions = save_decisions(tmp_path, (3, "relabel", 0), (13, "keep"), (4, "drop"))
    main(["clean", save_file_run(path, first_row_number), "--output", str(output), *decisions])
    expected = FRAME.drop([4, *FLAGGED[2:]])
    expected.loc[3, "topic"] = "billing"
    assert read(output).to_dict("list") == expected.to_dict("list") and path.read_bytes() == original
    assert "Of 70 rows, removed 5 and relabelled 1.\nThe run never trained on 10" in capsys.readouterr().out
    if suffix == "xlsx":
        workbook = openpyxl.load_workbook(output)
        assert workbook["notes"]["A1"].value == "a note"
        assert workbook.active["B2"].data_type == "s" and workbook.active["B6"].font.bold


def test_clean_keeps_the_bytes_of_every_other_record(tmp_path):
    def encode_rows(frame):
        body = frame.to_csv(index=False, sep=";", quoting=csv.QUOTE_ALL, lineterminator="\r\n")
        return f"Export of May\r\n{body}\r\n".encode("utf-8-sig")

    (tmp_path / "data.csv").write_bytes(encode_rows(FRAME))
    main(["clean", save_file_run(tmp_path / "data.csv", 3), "--output", str(tmp_path / "clean.csv")])
    assert (tmp_path / "clean.csv").read_bytes() == encode_rows(FRAME.drop(FLAGGED))


@pytest.mark.parametrize(
    ("command", "name", "message"),
    [
        *((command, "data.csv", "would overwrite the input") for command in ("clean", "export", "report")),
        ("clean", "link.csv", "would overwrite the input"),
        ("clean", "clean.xlsx", "must end in .csv"),
        ("export", "table.txt", "must end in .csv or .xlsx or .parquet"),
        ("clean", "run/clean.csv", "would upload it"),
        ("export", "run/table.xlsx", "would upload it"),
    ],
)
def test_unsafe_output_is_refused_and_nothing_changes(tmp_path, csv_run, capsys, command, name, message):
    (tmp_path / "link.csv").symlink_to(tmp_path / "data.csv")
    original = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(SystemExit):
        main([command, csv_run, "--output", str(tmp_path / name)])
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == original


def test_changed_file_is_refused_and_a_copy_of_the_original_is_accepted(tmp_path, csv_run, capsys):
    shutil.copy(tmp_path / "data.csv", tmp_path / "copy.csv")
    FRAME[1:].to_csv(tmp_path / "data.csv", index=False)
    with pytest.raises(SystemExit):
        main(["clean", csv_run, "--output", str(tmp_path / "clean.csv")])
    assert "has changed since the run" in capsys.readouterr().err
    assert "has changed since the run" in build_report(csv_run).html
    main(["clean", csv_run, "--dataset", str(tmp_path / "copy.csv"), "--output", str(tmp_path / "clean.csv")])
    assert len(pd.read_csv(tmp_path / "clean.csv")) == 64


def test_frame_of_the_recorded_file_is_matched_in_any_order(csv_run):
    assert sorted(clean_dataset(FRAME[::-1], csv_run).index) == FRAME.drop(FLAGGED).index.tolist()


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_export_puts_each_text_beside_its_scores_as_text(tmp_path, csv_run, suffix):
    output = tmp_path / f"table.{suffix}"
    main(["export", csv_run, "--output", str(output)])
    table = FORMATS[suffix][2](output).astype({"row_number": int}).set_index("row_number").sort_index()
    expected = ["'=1+1", f"'{TEXTS[1]}", *TEXTS[2:60]] if suffix == "csv" else TEXTS[:60]
    assert table["text"].tolist() == expected
    assert table.index[table["issue_type"] == "label"].tolist() == [position + 2 for position in FLAGGED]
    assert table.loc[5, ["label_name", "preferred_label_name"]].tolist() == ["delivery", "billing"]
    if suffix == "xlsx":
        assert all(cell.data_type != "f" for row in openpyxl.load_workbook(output).active for cell in row)
    else:
        assert identify_private_file(output) is not None


def test_images_are_listed_exported_and_shown_by_path(tmp_path):
    directory = tmp_path / "photos [2024]"
    for index, label in enumerate(LABELS):
        (directory / CLASS_NAMES[label]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), index).save(directory / CLASS_NAMES[label] / f"{index:02}.png")
    paths = list_images(directory)
    trained_paths = [f"{CLASS_NAMES[LABELS[index]]}/{index:02}.png" for index in TRAINED]
    source = Source("images", str(directory), compute_images_digest(directory, paths))
    row_numbers = np.array([paths.index(path) + 1 for path in trained_paths])
    run = save_recorded_run(tmp_path / "run", source, row_numbers, {}, image_paths=trained_paths)

    main(["clean", run, "--output", str(tmp_path / "kept.txt")])
    expected = [str(directory / path) for path in paths if int(path[-6:-4]) not in FLAGGED]
    assert (tmp_path / "kept.txt").read_text().splitlines() == expected
    main(["clean", run, "--output", str(tmp_path / "kept.csv"), *save_decisions(tmp_path, (3, "relabel", 0))])
    assert (
        pd.read_csv(tmp_path / "kept.csv", index_col="path")["label"][str(directory / "delivery/03.png")] == "billing"
    )
    main(["export", run, "--output", str(tmp_path / "table.csv")])
    assert pd.read_csv(tmp_path / "table.csv")["image_path"].tolist() == [str(directory / x) for x in trained_paths]
    page = build_report(run, shutil.copytree(directory, tmp_path / "moved")).html
    assert page.count("data:image/jpeg") == 60 + 32 and '"origin":"delivery/03.png"' in page


def test_report_on_a_file_shows_its_texts_without_importing_torch(tmp_path, csv_run):
    code = (
        f"import sys; from hf_dihcl.cli.main import main; main(['report', {csv_run!r}]); print('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.endswith("\nFalse\n")
    assert '"origin":"row 5"' in (page := (tmp_path / "run" / "_dihcl_report.html").read_text("utf-8"))
    assert '"text":"café 猫"' in page
