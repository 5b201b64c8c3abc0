"""Saved state reaches the disk, and a resumed run sees the rows and the random draws of the uninterrupted one."""

import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch

from hf_dihcl.checkpoint.row_checksums import RowChecksums
from hf_dihcl.pipelines.image_inputs import DecodedImages
from toys import Net, build_dataset, build_trainer, flatten_weights, train_trainer


def augment_rows(rows):
    shift = random.random() + np.random.rand() + torch.rand(len(rows["x"]), 5) / 10
    return {"x": torch.tensor(rows["x"]) + shift * torch.arange(5).clamp(max=1), "labels": rows["labels"]}


@pytest.mark.parametrize("config", [{"budget": None}, {"budget": 0.6}, {"selection": "rand"}])
def test_random_transforms_resume_exactly_in_the_middle_of_an_epoch(tmp_path, config):
    rows, settings = build_dataset().with_transform(augment_rows), {"remove_unused_columns": False}
    expected = train_trainer(tmp_path, config, Net(0.2), rows, save_strategy="steps", save_steps=7, **settings)
    for step in (7, 14):
        trainer = build_trainer(tmp_path / "resumed", config, Net(0.2), rows, **settings)
        trainer.train(tmp_path / f"checkpoint-{step}")
        assert torch.equal(flatten_weights(trainer.model), flatten_weights(expected.model))


def test_stream_without_ids_that_changes_its_order_is_noticed(tmp_path):
    first, second = (build_dataset(200).shuffle(seed=seed).to_iterable_dataset() for seed in (0, 1))
    train_trainer(tmp_path, data=first, max_steps=30, save_strategy="steps", save_steps=20)
    with pytest.raises(ValueError, match="gave other rows"):
        build_trainer(tmp_path, data=second, max_steps=30).train(tmp_path / "checkpoint-20")


def test_every_file_of_a_checkpoint_is_synced_before_the_previous_one_is_deleted(tmp_path, monkeypatch):
    synced_inodes = set()

    def record_sync(descriptor):
        if (tmp_path / "checkpoint-20").exists():
            synced_inodes.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", record_sync)
    train_trainer(tmp_path, save_strategy="steps", save_steps=20, save_total_limit=1)
    checkpoint = Path(tmp_path, "checkpoint-40")
    assert {path.stat().st_ino for path in [checkpoint, *checkpoint.iterdir()]} <= synced_inodes
    assert not (tmp_path / "checkpoint-20").exists()


def test_stream_that_is_resumed_from_its_last_step_ends(tmp_path):
    stream = build_dataset().to_iterable_dataset()
    train_trainer(tmp_path, data=stream, max_steps=6, save_strategy="steps", save_steps=6)
    trainer = build_trainer(tmp_path, data=stream, max_steps=6)
    assert trainer.train(resume_from_checkpoint=True).global_step == 6 and not trainer.model.batch_indices


def test_first_checkpoint_with_only_a_second_random_state_restarts_the_run(tmp_path):
    (tmp_path / "checkpoint-3").mkdir()
    (tmp_path / "checkpoint-3" / "rng_state_1.pth").touch()
    assert build_trainer(tmp_path).train(resume_from_checkpoint=True).global_step == 40


def test_stream_with_other_labels_is_noticed(tmp_path):
    first = build_dataset(200).to_iterable_dataset()
    train_trainer(tmp_path, data=first, max_steps=30, save_strategy="steps", save_steps=20)
    second = first.map(lambda row: {"labels": (row["labels"] + 1) % 3})
    with pytest.raises(ValueError, match="gave other rows"):
        build_trainer(tmp_path, data=second, max_steps=30).train(tmp_path / "checkpoint-20")


def test_decoded_images_are_hashed_before_training_and_an_edit_is_refused():
    images, labels = [bytes([index]) * 12 for index in range(200)], [0, 1] * 100
    checksums = RowChecksums(DecodedImages(images, labels, 2))
    assert len(set(checksums.state.checksums)) == 200 and not len(checksums.update_replaced_rows().indices)
    images[101] = images[0]
    with pytest.raises(ValueError, match="101"):
        RowChecksums(DecodedImages(images, labels, 2)).load_state_dict(checksums.state_dict())
