"""Resuming in output directories that hold broken checkpoints or earlier runs."""

import os
import shutil

import pytest
import torch
from transformers import TrainerCallback

from hf_dihcl.checkpoint.directory import load_run
from hf_dihcl.checkpoint.storage import STATE_FILE
from toys import build_dataset, build_syllabus_trainer, flatten_weights

SAVE_SETTINGS = {"save_strategy": "steps", "save_steps": 4}


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    trainer = build_syllabus_trainer(tmp_path_factory.mktemp("run"), **SAVE_SETTINGS)
    trainer.train()
    return trainer


@pytest.fixture
def output_directory(finished_run, tmp_path):
    """A copy of the finished run, with checkpoints 4, 8 and 12."""
    return shutil.copytree(finished_run.args.output_dir, tmp_path / "run")


def get_log_lines(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "hf_dihcl"]


def get_checkpoint_names(output_directory):
    return {path.name for path in output_directory.glob("*checkpoint-*")}


class SaveAndStopCallback(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            control.should_training_stop = control.should_save = True


@pytest.mark.parametrize(
    "name", ["trainer_state.json", STATE_FILE, "model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state.pth"]
)
def test_truncated_checkpoint_is_skipped_unless_it_is_named(finished_run, output_directory, caplog, name):
    path = output_directory / "checkpoint-12" / name
    os.truncate(path, path.stat().st_size - 30)
    trainer = build_syllabus_trainer(output_directory)
    with pytest.raises(ValueError, match=f"{name}.*last good checkpoint is .*checkpoint-8"):
        trainer.train(path.parent)
    trainer.train(resume_from_checkpoint=True)
    assert len(trainer.model.batch_indices) == 4 and torch.equal(
        flatten_weights(trainer.model), flatten_weights(finished_run.model)
    )
    (line,) = get_log_lines(caplog)
    assert "checkpoint-8, and skipping checkpoint-12" in line


@pytest.mark.parametrize("is_empty", [False, True])
def test_unfinished_first_save_restarts_from_step_zero(finished_run, output_directory, caplog, is_empty):
    for name in ("checkpoint-8", "checkpoint-12"):
        shutil.rmtree(output_directory / name)
    for path in (output_directory / "checkpoint-4").glob("*" if is_empty else "trainer_state.json"):
        path.unlink()
    (trainer := build_syllabus_trainer(output_directory)).train(resume_from_checkpoint=True)
    assert trainer.model.batch_indices == finished_run.model.batch_indices
    (line,) = get_log_lines(caplog)
    assert "Starting from step 0" in line


def test_run_whose_checkpoints_are_all_damaged_is_not_restarted(output_directory):
    for path in output_directory.glob("checkpoint-*/optimizer.pt"):
        os.truncate(path, 10)
    with pytest.raises(ValueError, match="checkpoint-12.optimizer.pt.*no good checkpoint"):
        build_syllabus_trainer(output_directory).train(resume_from_checkpoint=True)


def test_backup_of_an_overwritten_checkpoint_is_restored(output_directory):
    shutil.copytree(output_directory / "checkpoint-12", output_directory / "_replaced-checkpoint-12")
    (output_directory / "checkpoint-12" / "trainer_state.json").write_text("")
    (trainer := build_syllabus_trainer(output_directory)).train(resume_from_checkpoint=True)
    assert trainer.state.global_step == 12 and not trainer.model.batch_indices
    assert get_checkpoint_names(output_directory) == {"checkpoint-4", "checkpoint-8", "checkpoint-12"}


@pytest.mark.parametrize("name", ["trainer_state.json", "optimizer.pt"])
def test_rotation_deletes_the_broken_checkpoint_first(output_directory, name):
    os.truncate(output_directory / "checkpoint-12" / name, 10)
    settings = {**SAVE_SETTINGS, "save_total_limit": 2}
    build_syllabus_trainer(output_directory, trainer_kwargs={"callbacks": [SaveAndStopCallback(9)]}, **settings).train(
        resume_from_checkpoint=True
    )
    assert get_checkpoint_names(output_directory) == {"checkpoint-8", "checkpoint-9"}


def test_latest_run_is_resumed_and_keeps_its_id(output_directory):
    old_run_id = load_run(output_directory).run_id
    settings = {"save_strategy": "steps", "save_steps": 3, "save_total_limit": 2}
    build_syllabus_trainer(output_directory, trainer_kwargs={"callbacks": [SaveAndStopCallback(3)]}, **settings).train()
    new_run_id = load_run(output_directory).run_id
    assert get_checkpoint_names(output_directory) == {"checkpoint-3", "checkpoint-12"}
    (trainer := build_syllabus_trainer(output_directory)).train(resume_from_checkpoint=True)
    assert len(trainer.model.batch_indices) == 9
    assert load_run(output_directory).run_id == new_run_id != old_run_id


def test_failed_write_of_the_final_state_is_a_warning(tmp_path, caplog):
    (tmp_path / STATE_FILE).mkdir()
    assert build_syllabus_trainer(tmp_path).train().global_step == 12
    (line,) = get_log_lines(caplog)
    assert "final state was not saved" in line


class LazyRows(list):
    def __getitem__(self, index):
        return super().__getitem__(index)


@pytest.mark.parametrize("convert", [lambda dataset: dataset, list, LazyRows], ids=["arrow", "list", "lazy"])
def test_one_edited_label_is_refused(tmp_path, convert):
    settings = {"per_device_train_batch_size": 100, "max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    build_syllabus_trainer(tmp_path, data={"a": convert(build_dataset(200))}, **settings).train()
    edited = build_dataset(200).map(lambda row: {"labels": (row["labels"] + (row["x"][0] == 1)) % 3})
    with pytest.raises(ValueError, match="wrong rows"):
        build_syllabus_trainer(tmp_path, data={"a": convert(edited)}, **settings).train(tmp_path / "checkpoint-2")
    resumed = build_syllabus_trainer(tmp_path, data={"a": convert(build_dataset(200))}, **settings)
    assert resumed.train(tmp_path / "checkpoint-2").global_step == 4
