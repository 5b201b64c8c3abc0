import pytest

from hf_dihcl.data.arguments import Task
from hf_dihcl.data.labels import encode_class_sets, encode_classes, encode_numbers, infer_label_task

SCORES = [f"{0.05 + 0.12 * index:.2f}" for index in range(40)]


@pytest.mark.parametrize(
    ("cells", "class_names", "ids"),
    [
        (["1.10", "1.1", "1.2"], ["1.1", "1.10", "1.2"], [1, 0, 2]),
        (["1", "01", "2"], ["01", "1", "2"], [1, 0, 2]),
        (["10", "2.0", 2, 10.0], ["2", "10"], [1, 0, 0, 1]),
        (["Top up", "top\u00a0up ", "top  up", "x"], ["top up", "x"], [0, 0, 0, 1]),
        (["cafe\u0301", "caf\u00e9", "NA", "None"], ["NA", "None", "caf\u00e9"], [2, 2, 0, 1]),
        (["a", "", " ", "NaN", None, float("nan"), "#N/A"], ["a"], [0] + [None] * 6),
        (["0", "2", "-1"], ["0", "2"], [0, 1, None]),
        (["0", "1", "-1"], ["-1", "0", "1"], [1, 2, 0]),
        (["2", "-2", "-1"], ["-2", "-1", "2"], [2, 0, 1]),
    ],
)
def test_classes_are_labels_as_written(cells, class_names, ids):
    labels = encode_classes(cells)
    assert (labels.class_names, labels.values) == (class_names, ids)


def test_case_can_be_kept():
    assert encode_classes(["a", "A"], keep_case=True).class_names == ["A", "a"]


@pytest.mark.parametrize(
    ("cells", "task"),
    [
        (["1.1", "1.10", "1.2", "1.20"] * 10, Task.TEXT_CLASSIFICATION),
        ([str(index % 77) for index in range(1000)], Task.TEXT_CLASSIFICATION),
        (["Smith, J", "Jones, K", "[other]"], Task.TEXT_CLASSIFICATION),
        (SCORES[:6], Task.REGRESSION),
        (SCORES * 20, Task.REGRESSION),
        ([*SCORES, "about 3"], Task.REGRESSION),
        ([1000 + 7 * index for index in range(40)], Task.REGRESSION),
        ([["a"], None], Task.MULTI_LABEL),
        (["['a', 'b']", "[]"], Task.MULTI_LABEL),
        (["a; b", "a", "b"], Task.MULTI_LABEL),
    ],
)
def test_task_follows_from_the_labels(cells, task):
    assert infer_label_task(cells) == task


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ([f"1.{index}" for index in range(1, 30)] * 5, "codes or numbers"),
        ([f"a{i}" for i in range(30)], "30 different"),
    ],
)
def test_ambiguous_labels_are_refused(cells, cause):
    with pytest.raises(ValueError, match=cause):
        infer_label_task(cells)


@pytest.mark.parametrize(
    "cells",
    [
        [["0", "2"], [], None, ["1"]],
        [[1, 0, 1], [0, 0, 0], None, [0, 1, 0]],
        ["['0' '2']", "[]", "", '["1"]'],
        ["0, 2", "[]", "NaN", "1"],
    ],
)
def test_label_sets_are_read_in_every_notation(cells):
    labels = encode_class_sets(cells)
    assert (labels.class_names, labels.values) == (["0", "1", "2"], [[0, 2], [], None, [1]])


def test_numbers_are_read_unless_ambiguous():
    assert encode_numbers(["1,5", "2,250", "n/a", "inf", "３"], str).values == [1.5, 2.25, None, None, 3]
    for cells in (["2", "1,250"], ["2.5", "1,5"], ["2", "about 3"]):
        with pytest.raises(ValueError, match=f"1 has the label '{cells[1]}'"):
            encode_numbers(cells, str)
