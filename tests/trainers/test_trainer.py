"""The training loop: equivalence with `Trainer`, budgets, step counts and weighted gradients."""

import logging

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import Trainer

from hf_dihcl import DIHCLConfig, DIHCLTrainer
from hf_dihcl.sampling.selection import SELECTION_POLICIES
from toys import (
    FROZEN_SETTINGS,
    GradientRecorder,
    Net,
    build_arguments,
    build_dataset,
    build_trainer,
    flatten_gradients,
    flatten_weights,
    generate_tensors,
    select_first_rows,
    train_trainer,
)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"gradient_accumulation_steps": 3},
        {"num_train_epochs": 2.5},
        {"max_steps": 23},
        {"data_seed": 7, "dataloader_drop_last": True},
        {"train_sampling_strategy": "sequential", "label_smoothing_factor": 0.1, "bf16": True},
    ],
)
def test_full_budget_is_bitwise_equal_to_trainer(tmp_path, settings):
    def build_model():
        net = Net(dropout=0.3)
        net.config = type("Config", (), {"problem_type": None})()
        return net

    reference_trainer = Trainer(
        model=build_model(), args=build_arguments(tmp_path, **settings), train_dataset=build_dataset(42)
    )
    reference_trainer.train()
    trainer = train_trainer(tmp_path, {"budget": 1.0}, build_model(), build_dataset(42), **settings)
    assert torch.equal(flatten_weights(trainer.model), flatten_weights(reference_trainer.model))
    assert (trainer.state.global_step, trainer.state.epoch) == (
        reference_trainer.state.global_step,
        reference_trainer.state.epoch,
    )


def test_single_epoch_matches_trainer_and_logs_a_warning(tmp_path, caplog):
    reference_trainer = Trainer(
        model=Net(), args=build_arguments(tmp_path, num_train_epochs=1), train_dataset=build_dataset()
    )
    reference_trainer.train()
    with caplog.at_level(logging.WARNING, "hf_dihcl"):
        trainer = train_trainer(tmp_path, {"selection": "rand"}, num_train_epochs=1)
    assert torch.equal(flatten_weights(trainer.model), flatten_weights(reference_trainer.model))
    assert "trains as Trainer does" in caplog.text


@pytest.mark.parametrize("selection", SELECTION_POLICIES)
@pytest.mark.parametrize("hardness", ["learnable", "loss_change", "flip"])
def test_visits_match_the_budget_and_the_trained_rows(tmp_path, selection, hardness):
    trainer = train_trainer(tmp_path, {"selection": selection, "hardness": hardness})
    actual_visits = np.bincount(sum(trainer.model.batch_indices, []), minlength=40)
    assert actual_visits.sum() == 0.6 * 4 * 40
    assert actual_visits.max() <= 4
    assert list(trainer.hardness_table()["visits"]) == actual_visits.tolist()


def test_max_steps_is_preserved_and_epoch_count_increases(tmp_path):
    trainer = train_trainer(tmp_path, {"budget": 0.5, "selection": "rand"}, max_steps=30)
    assert (trainer.state.global_step, len(trainer.model.batch_indices), trainer.state.epoch) == (30, 30, 6)


def test_fractional_epochs_end_at_the_fraction(tmp_path):
    trainer = train_trainer(tmp_path, data=build_dataset(400), num_train_epochs=3.5)
    assert trainer.state.epoch == pytest.approx(3.5, abs=0.02)
    assert sum(map(len, trainer.model.batch_indices)) == pytest.approx(0.6 * 3.5 * 400, abs=4)


@pytest.mark.parametrize(
    "settings",
    [{}, {"gradient_accumulation_steps": 2}, {"bf16": True}, {"torch_compile_backend": "aot_eager"}],
)
def test_gradient_and_logged_loss_equal_the_weighted_reference(tmp_path, settings):
    class StatelessNet(Net):
        def forward(self, x, labels):
            logits = self.head(self.body(x[:, 1:]))
            return {"loss": cross_entropy(logits, labels), "logits": logits}

    recorder = GradientRecorder()
    trainer = train_trainer(
        tmp_path,
        {"selection": select_first_rows, "budget": 0.7},
        StatelessNet(),
        trainer_kwargs={"callbacks": [recorder]},
        num_train_epochs=2,
        logging_steps=1,
        **FROZEN_SETTINGS | settings,
    )
    rows_per_step = 4 * settings.get("gradient_accumulation_steps", 1)
    (x, labels), reference = generate_tensors(), Net()
    losses = cross_entropy(reference(x[:rows_per_step])["logits"], labels[:rows_per_step], reduction="none")
    loss = (losses * torch.linspace(0.2, 1.8, 16)[:rows_per_step]).mean()
    loss.backward()
    tolerance = 5e-3 if "bf16" in settings else 1e-6
    torch.testing.assert_close(
        recorder.steps[40 // rows_per_step], flatten_gradients(reference), atol=tolerance, rtol=0
    )
    assert trainer.state.log_history[40 // rows_per_step]["loss"] == pytest.approx(loss.item(), abs=tolerance)


def test_steps_add_no_device_to_host_reads(tmp_path, monkeypatch):
    reads = []
    for name in ("item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__"):
        original = getattr(torch.Tensor, name)
        monkeypatch.setattr(
            torch.Tensor, name, lambda *args, original=original, **kwargs: reads.append(1) or original(*args, **kwargs)
        )

    def count_reads_and_steps(trainer_class, row_count, **kwargs):
        args = build_arguments(tmp_path, optim="sgd", per_device_train_batch_size=1, logging_strategy="no")
        trainer = trainer_class(model=Net(), args=args, train_dataset=build_dataset(row_count), **kwargs)
        reads.clear()
        trainer.train()
        return len(reads), trainer.state.global_step

    def compute_reads_per_step(trainer_class, **kwargs):
        (short_run_reads, short_run_steps), (long_run_reads, long_run_steps) = (
            count_reads_and_steps(trainer_class, 70, **kwargs),
            count_reads_and_steps(trainer_class, 140, **kwargs),
        )
        return (long_run_reads - short_run_reads) / (long_run_steps - short_run_steps)

    assert compute_reads_per_step(DIHCLTrainer, dihcl_config=DIHCLConfig(selection="rand")) <= compute_reads_per_step(
        Trainer
    )


def test_dataset_set_epoch_is_called_every_epoch(tmp_path):
    class EpochRecordingDataset(list):
        epochs = set()

        def set_epoch(self, epoch):
            self.epochs.add(epoch)

    train_trainer(tmp_path, data=EpochRecordingDataset(build_dataset()))
    assert EpochRecordingDataset.epochs == {0, 1, 2, 3}


def test_compute_loss_accepts_a_dataloader_batch_outside_training(tmp_path):
    trainer = build_trainer(tmp_path)
    batch = next(iter(trainer.get_train_dataloader()))
    assert trainer.compute_loss(trainer.model, batch) == trainer.model(batch["x"], batch["labels"])["loss"]


@pytest.mark.parametrize("row_count", [1, 3])
def test_dataset_smaller_than_a_batch_trains_on_all_rows(tmp_path, row_count):
    assert (
        list(train_trainer(tmp_path, DIHCLConfig(), data=build_dataset(row_count)).hardness_table()["visits"])
        == [4] * row_count
    )


def test_batchnorm_raises_on_single_row_batch_and_drop_last_visits_every_row(tmp_path):
    model = Net()
    model.body.insert(1, torch.nn.BatchNorm1d(8))
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        train_trainer(tmp_path, model=model, data=build_dataset(41))
    table = train_trainer(tmp_path, model=model, data=build_dataset(41), dataloader_drop_last=True).hardness_table()
    assert min(table["visits"]) >= 1
