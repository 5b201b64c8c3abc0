import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from datasets import Array2D, ClassLabel, Dataset, DatasetDict, Features, Image, List, Value

from hf_dihcl import clean_dataset, load_hardness_table
from hf_dihcl.checkpoint.row_digests import RowDigests
from simulated_runs import CLASS_NAMES, build_decisions, build_labels, save_simulated_run

TRUE_LABELS, LABELS = build_labels(120)
RAW = Dataset.from_dict(
    {"id": range(500, 620), "text": [f"text {i}" for i in range(120)], "topic": [CLASS_NAMES[x] for x in LABELS]}
)
CLEAN_IDS = [500 + i for i in range(120) if i % 10 != 3]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return save_simulated_run(tmp_path_factory.mktemp("run"), TRUE_LABELS, LABELS, RAW.add_column("labels", LABELS))


@pytest.mark.parametrize(
    ("convert", "read_ids"),
    [
        (lambda rows: rows, lambda rows: rows["id"][:]),
        (lambda rows: rows.to_pandas().astype({"topic": "category"}), lambda frame: frame["id"].tolist()),
        (lambda rows: rows.to_list(), lambda rows: [row["id"] for row in rows]),
    ],
    ids=["Dataset", "DataFrame", "list"],
)
def test_flagged_rows_are_removed_or_decided_in_the_type_that_was_passed(run, convert, read_ids):
    data = convert(RAW)
    assert read_ids(cleaned := clean_dataset(data, run)) == CLEAN_IDS and type(cleaned) is type(data)
    cleaned = clean_dataset(data, run, build_decisions((0, "drop"), (3, "relabel", 0), (13, "keep")))
    assert read_ids(cleaned) == sorted([*CLEAN_IDS[1:], 503, 513])
    topics = dict(zip(read_ids(cleaned), pd.DataFrame(cleaned)["topic"], strict=True))
    assert (topics[503], topics[513]) == ("billing", "refund")
    assert pd.DataFrame(data)["topic"].tolist() == RAW["topic"][:]


def test_relabelling_keeps_the_features_and_changes_every_label_column(run):
    data = RAW.add_column("labels", LABELS).cast_column("labels", ClassLabel(names=CLASS_NAMES)).with_format("numpy")
    cleaned = clean_dataset(data, run, build_decisions((3, "relabel", 0)))
    assert cleaned.features == data.features and cleaned.format["type"] == "numpy"
    assert (cleaned[3]["topic"], cleaned[3]["labels"]) == ("billing", 0)


def test_torch_dataset_gives_a_view(tmp_path):
    data = torch.utils.data.TensorDataset(torch.arange(500, 620), torch.from_numpy(LABELS))
    cleaned = clean_dataset(data, save_simulated_run(tmp_path, TRUE_LABELS, LABELS, data))
    assert [int(row[0]) for row in torch.utils.data.DataLoader(cleaned)] == CLEAN_IDS


def test_rows_are_found_by_content_in_the_data_from_before_a_split(tmp_path):
    # Rows 0 and 3 have the same text, and only the second has a wrong label.
    raw = RAW.map(lambda row: {"text": "text 3" if row["id"] == 500 else row["text"]}).remove_columns("id")
    indices = np.random.default_rng(0).permutation(np.arange(100))
    trained = raw.select(indices).remove_columns("topic").add_column("labels", LABELS[indices])
    save_simulated_run(tmp_path, TRUE_LABELS[indices], LABELS[indices], trained)
    renamed = raw.rename_column("text", "sentence").add_column("id", range(500, 620)).shuffle(seed=1)
    assert sorted(clean_dataset(renamed, tmp_path)["id"]) == sorted([*CLEAN_IDS, 603, 613])
    table = load_hardness_table(tmp_path).to_pandas().set_index(indices).loc[[0, 3, 4]]
    assert table["issue_type"].tolist() == ["duplicate", "label", ""]
    assert table["has_label_conflict"].tolist() == [True, True, False]
    assert table.loc[3, ["label_name", "preferred_label_name"]].tolist() == ["delivery", "billing"]


@pytest.mark.parametrize("row_ids", [pa.array(range(500, 620)), pa.array(map(str, range(500, 620)))])
def test_rows_are_found_by_id_in_a_dataset_and_in_a_stream(tmp_path, row_ids):
    save_simulated_run(tmp_path, TRUE_LABELS, LABELS, row_ids=row_ids)
    data = RAW.shuffle(seed=0).add_column("number", range(500, 620)).select_columns(["number", "id", "topic"])
    assert sorted(clean_dataset(data, tmp_path)["id"]) == CLEAN_IDS
    stream = clean_dataset(data.to_iterable_dataset(), tmp_path, build_decisions((3, "relabel", 0)))
    topics = {row["id"]: row["topic"] for row in stream}
    assert sorted(topics) == sorted([*CLEAN_IDS, 503]) and topics[503] == "billing"
    for other in (data.remove_columns("id"), data.remove_columns("id").to_iterable_dataset()):
        with pytest.raises(ValueError, match="No column of `dataset`"):
            clean_dataset(other, tmp_path)


@pytest.mark.parametrize(
    "data",
    [
        RAW.select(range(100)),
        RAW.map(lambda row: {"text": row["text"].upper()}),
        RAW.map(lambda row: {"topic": "refund" if row["id"] == 501 else row["topic"]}).shuffle(seed=0),
        DatasetDict(train=RAW),
    ],
    ids=["rows missing", "other texts", "one other label", "all splits"],
)
def test_data_that_is_not_the_runs_is_refused(run, data):
    with pytest.raises(ValueError, match="`dataset`"):
        clean_dataset(data, run)


@pytest.mark.parametrize(
    ("decisions", "message"),
    [
        (build_decisions(run_id="other"), "is about the run other"),
        ({"format": 2}, "has format 2"),
        ({"decisions": []}, "is not a file of decisions"),
        (build_decisions((120, "drop")), "`index` below 120"),
        (build_decisions((-1, "drop")), "`index` below 120"),
        (build_decisions((1, "delete")), "one of"),
        (build_decisions((1, "relabel", 3)), "class ID below 3"),
    ],
)
def test_invalid_decisions_are_refused(run, decisions, message):
    with pytest.raises(ValueError, match=message):
        clean_dataset(RAW, run, decisions)


def test_stream_without_ids_has_an_empty_table_and_nothing_to_clean(tmp_path, caplog):
    save_simulated_run(tmp_path, np.zeros(0, int), np.zeros(0, int))
    assert len(load_hardness_table(tmp_path)) == 0 and "id_column" in caplog.text
    with pytest.raises(ValueError, match="table is empty.*id_column"):
        clean_dataset(RAW, tmp_path)


def test_digests_are_equal_exactly_where_cells_are_however_rows_are_stored():
    cells = {"text": ["a", "b", "a", None], "ids": [[[1], [2]], [], [[1], [2]], [[2]]], "labels": [0.5, 1, 0.5, 2]}
    dataset = Dataset.from_dict(cells)
    digests = RowDigests.from_dataset(dataset)
    assert digests.input_columns == ["ids"]
    assert all(len(set(column)) == 3 and column[0] == column[2] for column in digests.values)
    np.testing.assert_array_equal(RowDigests.from_dataset(dataset.select([3, 1])).values, digests.values[:, [3, 1]])


def test_digests_cover_arrays_and_images_and_omit_other_columns():
    features = Features(pixels=Array2D((1, 2), "float32"), image=Image(), spans=List({"start": Value("int64")}))
    images = [{"bytes": content, "path": None} for content in (b"a", b"b")]
    cells = {"pixels": [[[1, 2]], [[1, 2]]], "image": images, "spans": [[{"start": 1}], []]}
    digests = RowDigests.from_dataset(Dataset.from_dict(cells, features).with_transform(lambda rows: 1 / 0))
    assert digests.columns == ["pixels", "image"] and [len(set(column)) for column in digests.values] == [1, 2]


def test_cleaning_needs_no_plotting_library(run):
    code = (
        "import sys, pandas, hf_dihcl; sys.modules.update(matplotlib=None, jinja2=None, openpyxl=None);"
        f"print(len(hf_dihcl.clean_dataset(pandas.DataFrame({RAW.to_dict()}), {str(run)!r})))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "108\n"
