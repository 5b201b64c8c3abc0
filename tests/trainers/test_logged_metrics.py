"""Logged losses, throughput and FLOP counts."""

import numpy as np
import pytest

from toys import (
    Net,
    build_dataset,
    build_trainer,
    generate_tensors,
    train_trainer,
)


@pytest.mark.parametrize("accumulation_steps", [1, 3])
def test_schedule_epochs_evaluation_and_throughput(tmp_path, accumulation_steps):
    trainer = build_trainer(
        tmp_path,
        {"selection": "rand"},
        data=build_dataset(120),
        trainer_kwargs={"eval_dataset": build_dataset(8)},
        gradient_accumulation_steps=accumulation_steps,
        eval_strategy="epoch",
        save_strategy="steps",
        save_steps=0.5,
        logging_steps=1,
    )
    metrics = trainer.train().metrics
    steps, history = 72 // accumulation_steps, trainer.state.log_history
    assert trainer.state.global_step == trainer.state.max_steps == steps
    learning_rates = [log["learning_rate"] for log in history if "loss" in log]
    assert learning_rates == pytest.approx([0.05 * (1 - step / steps) for step in range(steps)])
    assert [log["epoch"] for log in history if "eval_loss" in log] == [1, 2, 3, 4]
    assert {path.name for path in tmp_path.glob("checkpoint-*")} == {f"checkpoint-{steps // 2}", f"checkpoint-{steps}"}
    assert metrics["train_samples_per_second"] * metrics["train_runtime"] == pytest.approx(288, rel=1e-3)
    assert (metrics["dihcl/visits"], metrics["dihcl/visits_saved"]) == (288, 192)
    assert history[-1]["dihcl/visits"] == 288
    sizes = [log["dihcl/subset_size"] for log in history if "loss" in log]
    assert sizes[0] == 120 and sizes == sorted(sizes, reverse=True)
    hardness_logs = [log for log in history if "dihcl/hardness" in log]
    assert (
        sum(log["dihcl/subset_hardness"] for log in hardness_logs)
        > sum(log["dihcl/hardness"] for log in hardness_logs)
        > 0
    )


def test_logged_loss_estimates_the_full_dataset_loss(tmp_path):
    x, labels = generate_tensors(2000)
    model = Net()
    model.head.weight.data *= 8
    full_dataset_loss = model(x, labels)["loss"].item()
    settings = {"learning_rate": 0.0, "logging_strategy": "epoch", "per_device_train_batch_size": 100}
    rows = build_dataset(2000)
    runs = [train_trainer(tmp_path, {"hardness": "loss"}, model, rows, seed=seed, **settings) for seed in range(40, 50)]
    losses = np.mean([[log["loss"] for log in run.state.log_history[:4]] for run in runs], axis=0)
    assert losses == pytest.approx([full_dataset_loss] * 4, rel=0.04)


@pytest.mark.parametrize("accumulation_steps", [1, 2])
def test_interval_logged_loss_is_the_mean_of_step_losses(tmp_path, accumulation_steps):
    every_step_logs, interval_logs = (
        train_trainer(tmp_path, logging_steps=steps, gradient_accumulation_steps=accumulation_steps).state.log_history
        for steps in (1, 7)
    )
    losses = [log["loss"] for log in every_step_logs[:-1]]
    assert [log["loss"] for log in interval_logs[:-1]] == pytest.approx(
        [np.mean(losses[end - 7 : end]) for end in range(7, len(losses) + 1, 7)], rel=1e-5
    )
    assert interval_logs[-1]["train_loss"] == pytest.approx(np.mean(losses), rel=1e-5)


def test_flops_match_trainer_and_parameters_are_counted_once_per_epoch(tmp_path):
    class ParameterCountingNet(Net):
        main_input_name, call_count = "x", 0

        def num_parameters(self, exclude_embeddings):
            self.call_count += 1
            return 67

    trainer = train_trainer(tmp_path, model=ParameterCountingNet())
    assert (trainer.state.total_flos, trainer.model.call_count) == (6 * 96 * 5 * 67, 4)
