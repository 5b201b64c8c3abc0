import pickle
import random
from copy import deepcopy

import numpy as np
import pytest
import torch
from transformers import default_data_collator

from hf_dihcl.checkpoint.row_checksums import RowChecksums
from hf_dihcl.checkpoint.row_hasher import RowHasher, hash_value
from hf_dihcl.trainers.collation import TrackingCollator
from hf_dihcl.trainers.row_matching import CollatorBehavior

ROW_COUNT = 500


def build_rows():
    return [{"x": torch.tensor([index, 0.5]), "labels": index % 3} for index in range(ROW_COUNT)]


class LazyRows:
    """A dataset that is not a list, so its rows are checked only as they are read."""

    def __init__(self, transform=lambda row, epoch: row):
        self.rows, self.transform, self.epoch = build_rows(), transform, 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.transform(self.rows[index], self.epoch)


def read_epoch(checksums):
    """Return the changes of each batch."""
    dataset = checksums.dataset
    batches = np.array_split(np.random.default_rng(0).permutation(len(dataset)), 20)
    return [checksums.update(batch, checksums.hasher([dataset[index] for index in batch])) for batch in batches]


def resume(checksums, dataset):
    resumed = RowChecksums(dataset)
    resumed.load_state_dict(deepcopy(checksums.state_dict()))
    return resumed


def test_hasher_gives_equal_checksums_for_rows_and_batched_columns():
    hasher, rows = pickle.loads(pickle.dumps(RowHasher(["labels", "x"]))), build_rows()[:5]
    expected = hasher(rows)
    assert expected.dtype == np.uint32 and len(set(expected)) == 5
    assert hasher(torch.utils.data.default_collate(rows)).tolist() == expected.tolist()


def test_hasher_accepts_rows_of_any_type():
    rows = [None, "a", 3, (1, 2), [torch.ones(2, dtype=torch.bfloat16)], np.ones(3), object(), {"0": {"k": [1.5]}}]
    assert len(set(RowHasher(["0", "1"])(rows))) == len(rows)


@pytest.mark.parametrize("edit", [{"labels": 2}, {"x": torch.zeros(2)}])
def test_edited_list_is_refused_on_loading(edit):
    rows = build_rows()
    rows[1] |= edit
    with pytest.raises(ValueError, match="Row 1 of train_dataset"):
        resume(RowChecksums(build_rows()), rows)


@pytest.mark.parametrize("transform", [lambda row, _: row, lambda row, _: row | {"x": torch.rand(2)}])
def test_edited_row_is_refused_when_it_is_read(transform):
    read_epoch(checksums := RowChecksums(LazyRows(transform)))
    dataset = LazyRows(transform)
    dataset.rows[1]["labels"] = 2
    resumed = resume(checksums, dataset)
    resumed.verify([0, 2])
    with pytest.raises(ValueError, match="Row 1 of"):
        resumed.verify([1])
    with pytest.raises(ValueError, match="Row 1 of"):
        read_epoch(resumed)


@pytest.mark.parametrize("is_list", [True, False])
def test_changes_during_a_run_are_returned(is_list):
    dataset = build_rows() if is_list else LazyRows()
    rows = dataset if is_list else dataset.rows
    read_epoch(checksums := RowChecksums(dataset))
    rows[1]["labels"] = 2
    assert [(each.indices.tolist(), each.have_moved) for each in read_epoch(checksums) if len(each.indices)] == [
        ([1], False)
    ]
    rows.reverse()
    changes = read_epoch(checksums)
    assert changes[0].have_moved and sum(len(each.indices) for each in changes) == ROW_COUNT


@pytest.mark.parametrize(
    "transform",
    [
        lambda row, _: row | {"labels": -1} if random.random() < 0.003 else row,
        lambda row, epoch: row | {"x": row["x"] + epoch},
    ],
    ids=["rarely_random", "epoch_dependent"],
)
@pytest.mark.parametrize("saved_epoch_count", [1, 2])
@pytest.mark.parametrize("seed", range(3))
def test_varying_transforms_are_not_refused(transform, saved_epoch_count, seed):
    random.seed(seed)
    checksums = RowChecksums(LazyRows(transform))
    for epoch in range(4):
        if epoch == saved_epoch_count:
            checksums = resume(checksums, LazyRows(transform))
        checksums.dataset.epoch = epoch
        assert not any(len(each.indices) for each in read_epoch(checksums))


def test_resize_keeps_the_checksums_of_remaining_rows():
    checksums = RowChecksums(rows := build_rows())
    for row_count in (10, 20):
        rows[:] = build_rows()[:row_count]
        checksums.resize(row_count)
    rows[3]["labels"] = rows[15]["labels"] = 7
    assert checksums.update(np.arange(20), checksums.hasher(rows)).indices.tolist() == [3]


@pytest.mark.parametrize(
    "values",
    [
        [1, 2.5, "a", None, [1, [2]]],
        [[1], [torch.ones(2)]],
        list(torch.arange(12.0).view(2, 2, 3)),
        list(torch.arange(12).view(2, 2, 3).mT),
        list(torch.arange(24.0).view(2, 1, 3, 2, 2).movedim(2, -1).contiguous().movedim(-1, 2)[:, 0]),
        list(torch.tensor([0.1, 7])),
        [torch.ones(2), torch.ones(3)],
        [torch.ones(2), torch.ones(2, dtype=torch.long)],
        [torch.ones(2, dtype=torch.bfloat16)],
        [torch.ones(2, requires_grad=True)],
        [torch.ones(2).to_sparse()],
        [torch.ones(0)],
    ],
)
def test_checksum_of_a_row_is_the_stored_hash_whatever_its_batch(values):
    expected = [hash_value(value, hash_value(index)) % 2**32 for index, value in enumerate(values)]
    assert RowHasher(["a", "b"])([{"a": index, "b": value} for index, value in enumerate(values)]).tolist() == expected


@pytest.mark.parametrize(
    "column",
    [
        torch.arange(3),
        torch.arange(3) / 7,
        torch.arange(36, dtype=torch.uint8).view(3, 2, 2, 3).movedim(-1, 1),
        torch.eye(3, dtype=torch.bfloat16),
        torch.eye(3, requires_grad=True),
    ],
)
def test_checksums_of_a_batched_tensor_are_the_stored_hashes_of_its_rows(column):
    expected = [hash_value(value, hash_value(index)) % 2**32 for index, value in enumerate(column)]
    assert RowHasher(["a", "b"])({"a": torch.arange(3), "b": column}).tolist() == expected


def test_checksums_from_the_default_collators_batch_are_those_of_its_rows():
    rows = [{"label": i, "labels": torch.tensor(0.5), "x": x} for i, x in enumerate(torch.rand(3, 2, 4).mT)]
    expected = [hash_value(x["x"], hash_value(0.5, hash_value(x["label"]))) % 2**32 for x in rows]
    collator = TrackingCollator(default_data_collator, CollatorBehavior(), RowHasher(["label", "labels", "x"]))
    assert collator(rows)[1].checksums.tolist() == expected
