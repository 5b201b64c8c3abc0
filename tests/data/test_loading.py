import csv
from collections import Counter

import pytest
from datasets import ClassLabel, Dataset, Features, Value

from hf_dihcl.data.arguments import DataArguments, Task
from hf_dihcl.data.loading import load_training_data


def write_csv(path, header, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header.split(","), *rows])
    return str(path)


def load_columns(tmp_path, header, **flags):
    rows = [[f"{name} {index % 2}" for name in header.split(",")] for index in range(4)]
    return load_training_data(DataArguments(write_csv(tmp_path / "rows.csv", header, rows), **flags))


@pytest.mark.parametrize(
    ("header", "flags", "columns"),
    [
        ("Text ,LABEL,topic", {}, {"text": "Text ", "label": "LABEL"}),
        ("text,topic,labels", {"label_column_name": "Topic"}, {"text": "text", "label": "topic"}),
        ("review,sentiment", {}, {"text": "review", "label": "sentiment"}),
        ("premise,hypothesis,label", {}, {"text": "premise", "text_pair": "hypothesis", "label": "label"}),
        ("text,text_pair,label", {"text_column_name": "text_pair"}, {"text": "text_pair", "label": "label"}),
        ("question,answer", {}, {"prompt": "question", "completion": "answer"}),
        ("prompt,completion,topic,score", {}, {"prompt": "prompt", "completion": "completion"}),
        ("a,b,label", {"prompt_column_name": "a", "completion_column_name": "b"}, {"prompt": "a", "completion": "b"}),
        ("id,text", {}, {"text": "text"}),
        ("text,label", {"task": "causal-lm"}, {"text": "text"}),
    ],
)
def test_columns_follow_from_names_and_flags(tmp_path, header, flags, columns):
    assert load_columns(tmp_path, header, **flags).columns == columns


@pytest.mark.parametrize(
    ("header", "flags", "message"),
    [
        ("text,team", {}, "--label_column_name .*team.*--task causal-lm"),
        ("text,topic,sentiment", {}, "--label_column_name"),
        ("label", {}, "--text_column_name"),
        ("text,label", {"label_column_name": "topic"}, "not 'topic'"),
        ("text,label,label", {}, "several columns called 'label'"),
        ("text,label", {"task": "image-classification"}, "columns of images"),
        ("text,label", {"task": "regression"}, "row 2 has the label 'label 0'"),
    ],
)
def test_missing_or_ambiguous_column_is_refused(tmp_path, header, flags, message):
    with pytest.raises(ValueError, match=message):
        load_columns(tmp_path, header, **flags)


def test_unusable_rows_are_left_out_with_their_reasons(tmp_path):
    rows = [["007", "a"], [], ["x", ""], ["text", "label"], [" cafe\u0301 ", "b"], ["", "Total"], ["", ""]]
    data = load_training_data(DataArguments(write_csv(tmp_path / "rows.csv", "text,label", rows)))
    assert (data.splits["train"]["text"], data.class_names) == (["007", "caf\u00e9"], ["a", "b"])
    assert [line for heading, line in data.summarize() if heading == "Left out"] == [
        "1 row, because it repeats the header: row 5",
        "1 row, because the column 'text' is empty: row 7",
        "1 row, because there is no label: row 4",
    ]


def test_total_of_a_numeric_column_is_left_out(tmp_path):
    rows = [*([f"note {index}", index + 0.5] for index in range(12)), ["Total", 72]]
    data = load_training_data(DataArguments(write_csv(tmp_path / "rows.csv", "text,score", rows)))
    assert (data.task, max(data.splits["train"]["label"])) == (Task.REGRESSION, 11.5)


def test_held_out_rows_are_stratified_and_the_record_leads_back_to_the_rest(tmp_path):
    labels = ["a"] * 60 + [""] * 5 + ["b"] * 20 + ["rare"]
    path = write_csv(tmp_path / "rows.csv", "text,label", [[f"row {i}", label] for i, label in enumerate(labels, 2)])
    data = load_training_data(args := DataArguments(path, train_val_split=0.25, max_train_samples=50))
    data.hold_out(args, needs_validation=False)
    assert Counter(data.splits["validation"]["label"]) == {0: 15, 1: 5}
    record, texts = data.build_source_record(), data.splits["train"]["text"]
    assert [f"row {number}" for number in record.row_numbers] == texts and len(texts) == 50
    assert record.sources[0].location == path and not set(texts) & set(data.splits["validation"]["text"])


@pytest.mark.parametrize(
    ("fraction", "needs_validation", "row_counts"),
    [
        (None, False, {"train": 20, "test": 20}),
        (None, True, {"train": 17, "validation": 3, "test": 20}),
        (0, False, {"train": 20, "test": 20}),
    ],
)
def test_test_split_never_stands_in_for_validation(tmp_path, fraction, needs_validation, row_counts):
    for name in ("train", "test"):
        write_csv(tmp_path / f"{name}.csv", "text,label", [[name, index % 2] for index in range(20)])
    data = load_training_data(args := DataArguments(str(tmp_path), train_val_split=fraction))
    data.hold_out(args, needs_validation)
    assert {name: data.count_rows(name) for name in data.splits} == row_counts
    assert "test" not in data.splits.get("validation", {}).get("text", [])


def test_tables_in_a_directory_are_read_as_written_or_refused(tmp_path):
    write_csv(tmp_path / "tickets.csv", "text,label", [["a", "1.1"], ["b", "1.10"]] * 4)
    assert load_training_data(DataArguments(str(tmp_path))).class_names == ["1.1", "1.10"]
    write_csv(tmp_path / "more.csv", "text,label", [["c", "1.1"]])
    with pytest.raises(ValueError, match="more.csv.*tickets.csv"):
        load_training_data(DataArguments(str(tmp_path)))


def test_directory_of_text_files_keeps_its_blank_lines(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(f"{name}\n\nend\n")
    data = load_training_data(DataArguments(str(tmp_path)))
    assert (data.task, data.splits["train"]["text"]) == (Task.CAUSAL_LM, ["a", "", "end", "b", "", "end"])


def test_unlabelled_test_split_adds_no_class(tmp_path):
    write_csv(tmp_path / "train.csv", "text,label", [["a", 0], ["b", 1]])
    write_csv(tmp_path / "test.csv", "text,label", [["c", -1]])
    data = load_training_data(DataArguments(str(tmp_path)))
    assert (data.class_names, list(data.splits)) == (["0", "1"], ["train"])


@pytest.mark.parametrize("name", ["", "train.parquet"], ids=["directory", "file"])
def test_declared_classes_keep_their_ids(tmp_path, name):
    features = Features({"text": Value("string"), "kind": ClassLabel(names=["z", "unused", "a"])})
    Dataset.from_dict({"text": ["x", "y", "w"], "kind": [2, -1, 0]}, features).to_parquet(tmp_path / "train.parquet")
    data = load_training_data(DataArguments(str(tmp_path / name)))
    assert data.class_names == ["z", "unused", "a"]
    assert (data.splits["train"]["label"], data.splits["train"]["row_number"]) == ([2, 0], [1, 3])


@pytest.mark.parametrize(
    ("directories", "class_names", "labels"),
    [
        (["red/day", "red/night", "blue/day"], ["blue", "red"], {"train": [0, 1, 1]}),
        (["train", "val", "test"], ["test", "train", "val"], {"train": [0, 1, 2]}),
        (["train/a", "train/b", "val/b"], ["a", "b"], {"train": [0, 1], "validation": [1]}),
        (["train/steam", "car"], ["car", "train"], {"train": [0, 1]}),
        (["10", "2", "."], ["2", "10"], {"train": [1, 0]}),
    ],
)
def test_image_classes_are_the_top_directories(tmp_path, directories, class_names, labels):
    for name in directories:
        (directory := tmp_path / "photos [1]" / name).mkdir(parents=True, exist_ok=True)
        (directory / "a.png").touch()
    data = load_training_data(DataArguments(str(tmp_path / "photos [1]")))
    assert (data.class_names, {name: rows["label"] for name, rows in data.splits.items()}) == (class_names, labels)


def test_no_held_out_text_is_trained_on(tmp_path):
    lines = [f"text {row if row % 2 else row % 10},{'ab'[row % 2]}" for row in range(200)]
    (tmp_path / "rows.csv").write_text("\n".join(["text,label", *lines]))
    data = load_training_data(args := DataArguments(str(tmp_path / "rows.csv")))
    data.hold_out(args, needs_validation=True)
    assert set(data.splits["validation"]["text"]).isdisjoint(data.splits["train"]["text"])
    assert (data.count_rows("validation"), data.count_rows("train")) == (15, 185)
