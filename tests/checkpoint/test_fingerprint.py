import datetime

import pytest
from datasets import Array2D, Dataset, concatenate_datasets, load_from_disk

from hf_dihcl.checkpoint import arrow_digests
from hf_dihcl.checkpoint.fingerprint import Fingerprint, compute_fingerprint, describe_difference, have_disjoint_columns

ROW_COUNT = 300
EDITS = {
    "label": 9,
    "text": "row 1 ",
    "tokens": [1, None],
    "nested": {"score": None, "flags": [True]},
    "image": {"bytes": None, "path": "/data/other.png"},
    "grid": [[1.0, 0.5]],
    "date": datetime.date(2000, 1, 1),
}


def build_dataset(directory="/data", **edits):
    rows = [
        {
            "label": index % 3 or None,
            "text": f"row {index}",
            "tokens": [index] * (index % 4),
            "nested": {"score": index / 2, "flags": [True]},
            "image": {"bytes": b"png" if index % 2 == 0 else None, "path": f"{directory}/{index}.png"},
            "grid": [[float(index), 0.0]],
            "date": datetime.date(2020, 1, 1 + index % 28),
        }
        for index in range(ROW_COUNT)
    ]
    rows[1] |= edits  # not one of the sampled rows
    return Dataset.from_list(rows).cast_column("grid", Array2D((1, 2), "float32"))


@pytest.mark.parametrize("column", EDITS)
def test_edit_to_one_value_is_detected(column):
    stored, actual = compute_fingerprint(build_dataset()), compute_fingerprint(build_dataset(**{column: EDITS[column]}))
    assert stored.sample_digests == actual.sample_digests
    assert describe_difference(stored, actual) == f"other values in {[column]}"


@pytest.mark.parametrize("max_copied_bytes", [0, 2**28])
def test_fingerprint_is_independent_of_the_storage_layout(tmp_path, monkeypatch, max_copied_bytes):
    dataset, reversed_indices = build_dataset(), list(range(ROW_COUNT))[::-1]
    expected = compute_fingerprint(dataset)
    monkeypatch.setattr(arrow_digests, "BATCH_BYTES", 5000)
    monkeypatch.setattr(arrow_digests, "MAX_COPIED_BYTES", max_copied_bytes)
    dataset.save_to_disk(tmp_path, num_shards=3)
    for variant in (
        load_from_disk(tmp_path),
        concatenate_datasets([dataset.select(range(7)), dataset.select(range(7, ROW_COUNT))]),
        dataset.select(reversed_indices).flatten_indices().select(reversed_indices),
        dataset.with_transform(lambda batch: {}),
        build_dataset("/elsewhere"),
    ):
        assert compute_fingerprint(variant) == expected


def test_fingerprint_of_an_old_format_is_compared_by_its_sample():
    stored = Fingerprint(ROW_COUNT, compute_fingerprint(build_dataset()).sample_digests)
    assert describe_difference(stored, compute_fingerprint(build_dataset())) is None
    assert "other values" in describe_difference(stored, compute_fingerprint(build_dataset().shuffle(seed=0)))


def test_unrelated_columns_differ_from_renamed_ones():
    stored = compute_fingerprint([{"label": 1}])
    assert have_disjoint_columns(stored, compute_fingerprint([{"text": "a"}]))
    assert not have_disjoint_columns(stored, compute_fingerprint([{"labels": 1}]))
