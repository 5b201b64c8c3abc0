import shutil
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from transformers import Trainer, TrainerCallback

from hf_dihcl import DIHCLConfig, load_hardness_table
from hf_dihcl.checkpoint.storage import STATE_FILE
from hf_dihcl.report import build_report
from jobs import preload_fork_server
from toys import Net, assert_same_table, build_arguments, build_dataset, build_trainer, flatten_weights, train_trainer

SAVE_EVERY_STEP = {"save_strategy": "steps", "save_steps": 1}


def resume_training(output_directory, checkpoint, *args, **kwargs):
    trainer = build_trainer(output_directory, *args, **kwargs)
    trainer.train(resume_from_checkpoint=str(checkpoint))
    return trainer


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ({}, {}),
        ({"budget": None, "merge_steps": False}, {}),
        ({"budget": None, "trust_labels": False}, {"num_train_epochs": 3, "dataloader_num_workers": 1}),
        ({}, {"gradient_accumulation_steps": 3, "num_train_epochs": 5}),
        (DIHCLConfig.paper("exp", "loss_change", warm_epochs=1), {"num_train_epochs": 2.5}),
        ({"diversity": True}, {"max_steps": 17}),
        (DIHCLConfig.paper("mcl", warm_epochs=1, episodes=[1, 3, 4], episode_final_learning_rate=0.001), {}),
    ],
)
def test_resume_from_every_step_is_exact(tmp_path, config, settings):
    preload_fork_server()
    uninterrupted = train_trainer(
        tmp_path / "uninterrupted", config, Net(dropout=0.3), build_dataset(42), **settings, **SAVE_EVERY_STEP
    )
    for step in range(1, uninterrupted.state.global_step + 1):
        checkpoint = tmp_path / "uninterrupted" / f"checkpoint-{step}"
        resumed = resume_training(
            tmp_path / "resumed", checkpoint, config, Net(dropout=0.3, seed=9), build_dataset(42), **settings
        )
        assert torch.equal(flatten_weights(resumed.model), flatten_weights(uninterrupted.model)), step
        assert resumed.state.global_step == uninterrupted.state.global_step
        assert_same_table(resumed.hardness_table(), uninterrupted.hardness_table())


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("run")
    train_trainer(output_directory, {"selection": "rand"}, **SAVE_EVERY_STEP)
    return output_directory


def test_checkpoint_table_counts_visits_up_to_its_step(run_directory):
    assert [sum(load_hardness_table(run_directory / f"checkpoint-{step}")["visits"]) for step in (3, 10, 13)] == [
        12,
        40,
        52,
    ]


def test_throughput_counts_only_steps_after_resume(run_directory, tmp_path):
    metrics = build_trainer(tmp_path, {"selection": "rand"}).train(str(run_directory / "checkpoint-13")).metrics
    assert metrics["train_samples_per_second"] * metrics["train_runtime"] == pytest.approx(96 - 52, rel=1e-3)
    assert metrics["dihcl/visits"] == 96


@pytest.mark.parametrize("step", [3, 10, 13, 22])
@pytest.mark.parametrize("settings", [{"per_device_train_batch_size": 2}, {"num_train_epochs": 6}, {"max_steps": 31}])
@pytest.mark.parametrize("config", [{"selection": "rand"}, {}], ids=["subsets", "default"])
def test_changed_settings_preserve_hardness_and_replan_remaining_steps(run_directory, tmp_path, step, settings, config):
    trainer = resume_training(tmp_path, run_directory / f"checkpoint-{step}", config, **settings, **SAVE_EVERY_STEP)
    assert trainer.state.global_step == trainer.state.max_steps
    assert not config or trainer.state.global_step == step + len(trainer.model.batch_indices)
    assert trainer.state.global_step == settings.get("max_steps", trainer.state.global_step)
    assert trainer.model.batch_indices and trainer.lr_scheduler.get_last_lr()[0] == 0
    assert sum(trainer.hardness_table()["visits"]) == 4 * step + sum(map(len, trainer.model.batch_indices))
    resumed = resume_training(tmp_path / "resumed", tmp_path / f"checkpoint-{step + 1}", config, **settings)
    assert torch.equal(flatten_weights(resumed.model), flatten_weights(trainer.model))


@pytest.mark.parametrize("event_name", ["on_step_begin", "on_pre_optimizer_step", "on_step_end"])
def test_just_in_time_checkpoint_counts_each_step_once(tmp_path, event_name):
    trainer = build_trainer(tmp_path)

    def save_checkpoint(self, args, state, control, **kwargs):
        if state.global_step == 12:
            trainer._save_checkpoint(trainer.model, None)

    trainer.add_callback(type("SaveCallback", (TrainerCallback,), {event_name: save_checkpoint})())
    trainer.train()
    assert_same_table(
        resume_training(tmp_path / "resumed", tmp_path / "checkpoint-12").hardness_table(), trainer.hardness_table()
    )


def test_epoch_stopped_by_callback_is_not_continued_on_resume(tmp_path):
    class StopEpochCallback(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_epoch_stop = state.global_step == 12

    uninterrupted = train_trainer(tmp_path, trainer_kwargs={"callbacks": [StopEpochCallback()]}, save_strategy="epoch")
    assert torch.equal(
        flatten_weights(resume_training(tmp_path / "resumed", tmp_path / "checkpoint-12").model),
        flatten_weights(uninterrupted.model),
    )


@pytest.mark.parametrize(
    "build_rows",
    [
        lambda: build_dataset(44),
        lambda: build_dataset().shuffle(seed=0),
        lambda: build_dataset().map(lambda row: {"labels": 0}),
    ],
)
def test_resume_rejects_a_different_dataset(run_directory, tmp_path, build_rows):
    with pytest.raises(ValueError, match="wrong rows"):
        resume_training(tmp_path, run_directory / "checkpoint-13", data=build_rows())


class RandomlyTransformedRows(list):
    def __getitem__(self, index):
        row = super().__getitem__(index)
        return {**row, "x": torch.tensor(row["x"]) + torch.rand(5) / 10}


def test_resume_accepts_random_transforms_and_rejects_reordered_rows(tmp_path):
    train_trainer(tmp_path, data=RandomlyTransformedRows(build_dataset()), save_strategy="epoch")
    assert (
        resume_training(
            tmp_path / "resumed", tmp_path / "checkpoint-10", data=RandomlyTransformedRows(build_dataset())
        ).state.global_step
        == 40
    )
    with pytest.raises(ValueError, match="wrong rows"):
        resume_training(
            tmp_path / "resumed", tmp_path / "checkpoint-10", data=RandomlyTransformedRows(list(build_dataset())[::-1])
        )


def truncate_state_file(checkpoint):
    (checkpoint / STATE_FILE).write_bytes((checkpoint / STATE_FILE).read_bytes()[:-9])


def flip_state_file_bit(checkpoint):
    content = bytearray((checkpoint / STATE_FILE).read_bytes())
    content[-3] ^= 1
    (checkpoint / STATE_FILE).write_bytes(content)


def set_unsupported_format(checkpoint):
    with safe_open(checkpoint / STATE_FILE, "numpy") as file:
        metadata = file.metadata()
    save_file(load_file(checkpoint / STATE_FILE), checkpoint / STATE_FILE, {**metadata, "format": "99"})


@pytest.mark.parametrize(
    ("corrupt_checkpoint", "message"),
    [
        (truncate_state_file, "cut short or damaged.*last good checkpoint is .*checkpoint-12"),
        (flip_state_file_bit, "checksum.*checkpoint-12"),
        (set_unsupported_format, "has format 99"),
        (lambda checkpoint: (checkpoint / "trainer_state.json").unlink(), "checkpoint-13 is incomplete.*checkpoint-12"),
        (lambda checkpoint: (checkpoint / "scheduler.pt").unlink(), "save_only_model"),
    ],
)
def test_corrupt_checkpoint_raises_a_specific_error(run_directory, tmp_path, corrupt_checkpoint, message):
    for name in ("checkpoint-12", "checkpoint-13"):
        shutil.copytree(run_directory / name, tmp_path / name)
    corrupt_checkpoint(tmp_path / "checkpoint-13")
    with pytest.raises(ValueError, match=message):
        build_trainer(tmp_path).train(resume_from_checkpoint=str(tmp_path / "checkpoint-13"))


def test_plain_trainer_checkpoint_error_suggests_from_pretrained(tmp_path):
    Trainer(model=Net(), args=build_arguments(tmp_path, save_strategy="epoch"), train_dataset=build_dataset()).train()
    with pytest.raises(ValueError, match="plain Trainer.*from_pretrained"):
        build_trainer(tmp_path).train(resume_from_checkpoint=True)


def test_resume_rejects_a_different_hardness_measure(run_directory, tmp_path):
    with pytest.raises(ValueError, match="hardness='learnable'"):
        resume_training(tmp_path, run_directory / "checkpoint-13", {"hardness": "flip"})


@pytest.mark.parametrize("version", [1, 2])
def test_older_format_checkpoint_loads_and_resumes(tmp_path, version):
    checkpoint = Path(__file__).parents[1] / "fixtures" / f"format-{version}" / "checkpoint-13"
    arrays, table = load_file(checkpoint / STATE_FILE), load_hardness_table(checkpoint)
    dih, visited = arrays["tracker.dih"], arrays["visited.ids"]
    dih[visited] = 0.3 * dih[visited] + 0.7 * arrays["visited.values"][:, 1]
    assert list(table["dih"]) == pytest.approx(dih.tolist()) and sum(table["visits"]) == 52
    trainer = resume_training(tmp_path, checkpoint)
    remaining_indices = set(arrays["subset.indices"]) - set(visited)
    assert set(sum(trainer.model.batch_indices, [])[: len(remaining_indices)]) == remaining_indices
    assert sum(trainer.hardness_table()["visits"]) == 96


@pytest.mark.parametrize("version", [3, 4, 5, 6, 7])
def test_default_engines_checkpoint_loads_and_resumes(tmp_path, version):
    checkpoint = Path(__file__).parents[1] / "fixtures" / f"format-{version}" / "checkpoint-23"
    arrays, table = load_file(checkpoint / STATE_FILE), load_hardness_table(checkpoint)
    dih, visited = arrays["tracker.dih"], arrays["visited.ids"]
    dih[visited] = 0.3 * dih[visited] + 0.7 * arrays["visited.values"][:, 8]
    assert len(visited) and list(table["dih"]) == pytest.approx(dih.tolist())
    trainer = resume_training(tmp_path, checkpoint)
    assert (
        sum(trainer.model.batch_indices, [])[: len(arrays["drawn.indices"])] == arrays["drawn.indices"].tolist() != []
    )
    assert sum(trainer.hardness_table()["visits"]) == 96


@pytest.mark.parametrize("version", [4, 5])
def test_checkpoint_of_a_stream_loads_and_resumes(tmp_path, version):
    checkpoint = Path(__file__).parents[1] / "fixtures" / f"format-{version}" / "stream-checkpoint-7"
    table = load_hardness_table(checkpoint)
    assert list(table["row_id"]) == [f"row {index}" for index in range(40)] and sum(table["visits"]) == 28
    stream, config = build_dataset().to_iterable_dataset(), {"budget": 1, "id_column": "note"}
    trainer = resume_training(tmp_path, checkpoint, config, data=stream, max_steps=10)
    assert sum(trainer.model.batch_indices, []) == list(range(28, 40))


@pytest.mark.parametrize("config", [{}, {"selection": "rand"}], ids=["default", "subsets"])
def test_default_run_resumes_with_another_batch_size_or_selection(tmp_path, config):
    train_trainer(tmp_path, **SAVE_EVERY_STEP)
    stored_visits = sum(load_hardness_table(tmp_path / "checkpoint-13")["visits"])
    trainer = resume_training(tmp_path / "resumed", tmp_path / "checkpoint-13", config, per_device_train_batch_size=2)
    assert trainer.state.global_step == trainer.state.max_steps and trainer.state.epoch == 4
    assert sum(trainer.hardness_table()["visits"]) == stored_visits + sum(map(len, trainer.model.batch_indices))


class LazyRows(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


@pytest.mark.parametrize("build_rows", [Dataset.from_list, list, LazyRows])
def test_resume_and_report_reject_one_edited_label(tmp_path, build_rows):
    rows, settings = list(build_dataset(300)), {"num_train_epochs": 2, "per_device_train_batch_size": 50}
    train_trainer(tmp_path, {"budget": 1}, data=build_rows(rows), save_strategy="epoch", **settings)
    rows[7] = {**rows[7], "labels": (rows[7]["labels"] + 1) % 3}
    with pytest.raises(ValueError, match="wrong rows"):
        resume_training(
            tmp_path / "resumed", tmp_path / "checkpoint-6", {"budget": 1}, data=build_rows(rows), **settings
        )
    with pytest.raises(ValueError, match="differs"):
        build_report(tmp_path, build_rows(rows))


def test_resume_after_interrupt_during_evaluation_is_exact(tmp_path):
    class InterruptCallback(TrainerCallback):
        def on_prediction_step(self, *args, **kwargs):
            raise KeyboardInterrupt

    def build_evaluating_trainer(output_directory):
        settings = {"save_strategy": "steps", "save_steps": 5, "eval_strategy": "epoch"}
        return build_trainer(
            output_directory, model=Net(dropout=0.3), trainer_kwargs={"eval_dataset": build_dataset(4)}, **settings
        )

    (uninterrupted := build_evaluating_trainer(tmp_path / "uninterrupted")).train()
    (interrupted := build_evaluating_trainer(tmp_path / "interrupted")).add_callback(InterruptCallback)
    with pytest.raises(KeyboardInterrupt):
        interrupted.train()
    (resumed := build_evaluating_trainer(tmp_path / "interrupted")).train(resume_from_checkpoint=True)
    assert interrupted.state.global_step == 10 and (tmp_path / "interrupted" / "checkpoint-10").is_dir()
    assert torch.equal(flatten_weights(resumed.model), flatten_weights(uninterrupted.model))
    assert sum("eval_loss" in log for log in resumed.state.log_history) == 4
