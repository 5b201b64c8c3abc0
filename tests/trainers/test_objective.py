"""The default engine keeps Trainer's expected gradient, logged loss and clock."""

import numpy as np
import pytest
import torch
from datasets import Dataset
from torch import nn
from torch.nn.functional import cross_entropy
from transformers import Trainer, TrainerCallback, get_linear_schedule_with_warmup

from hf_dihcl import DIHCLConfig, DIHCLMixin, DIHCLTrainer
from toys import FROZEN_SETTINGS, Net, build_arguments, build_dataset, build_trainer, flatten_weights, train_trainer
from zoo import build_gpt2, build_text_rows, collate_rows

CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 4.0])


class UpdateRecorder(TrainerCallback):
    """Sums each epoch's SGD updates and then undoes them, so that every step starts from the same parameters."""

    def __init__(self):
        self.epoch_sums = []

    def on_epoch_begin(self, args, state, control, model, **kwargs):
        self.initial_weights = flatten_weights(model)
        self.epoch_sums.append(0)

    def on_optimizer_step(self, args, state, control, model, **kwargs):
        self.epoch_sums[-1] += flatten_weights(model) - self.initial_weights
        nn.utils.vector_to_parameters(self.initial_weights.clone(), model.parameters())


class TwoHeads(Net):
    """Has an auxiliary head that is not among its outputs, and a penalty that belongs to no row."""

    def __init__(self):
        super().__init__()
        self.auxiliary_head = nn.Linear(4, 3)

    def forward(self, x, labels):
        outputs = super().forward(x, labels)
        loss = outputs["loss"] + cross_entropy(self.auxiliary_head(x[:, 1:]), labels) + self.head.weight.square().sum()
        return {**outputs, "loss": loss}


def compute_class_weighted_loss(outputs, labels, num_items_in_batch=None):
    return cross_entropy(outputs["logits"], labels, CLASS_WEIGHTS)


def compute_summed_loss(outputs, labels, num_items_in_batch=None):
    return cross_entropy(outputs["logits"], labels, reduction="sum")


def build_confident_net(model_class=Net):
    model = model_class()
    model.head.weight.data *= 8
    return model


LOSS_CASES = {
    "classes": lambda: (build_confident_net(), build_dataset(96), {}),
    "two heads": lambda: (build_confident_net(TwoHeads), build_dataset(96), {}),
    "class weights": lambda: (
        build_confident_net(),
        build_dataset(96),
        {"compute_loss_func": compute_class_weighted_loss},
    ),
    "sum": lambda: (build_confident_net(), build_dataset(96), {"compute_loss_func": compute_summed_loss}),
    "tokens": lambda: (build_gpt2(), build_text_rows(lambda ids: ids, 96), {"data_collator": collate_rows}),
}


@pytest.mark.parametrize("merge_steps", [False, True])
@pytest.mark.parametrize("name", LOSS_CASES)
def test_mean_update_and_logged_loss_equal_trainers(tmp_path, name, merge_steps):
    def run_epochs(trainer_class, epoch_count, **kwargs):
        torch.manual_seed(0)
        (model, rows, extra), recorder = LOSS_CASES[name](), UpdateRecorder()
        settings = FROZEN_SETTINGS | {
            "learning_rate": 0.1,
            "lr_scheduler_type": "constant",
            "logging_strategy": "epoch",
        }
        settings |= {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 2}
        args = build_arguments(tmp_path, num_train_epochs=epoch_count, **settings)
        trainer = trainer_class(model, args, train_dataset=rows, callbacks=[recorder], **extra, **kwargs)
        trainer.train()
        return torch.stack(recorder.epoch_sums), [log["loss"] for log in trainer.state.log_history[:-1]]

    (expected_update,), (expected_loss,) = run_epochs(Trainer, 1)
    updates, losses = run_epochs(DIHCLTrainer, 60, dihcl_config=DIHCLConfig(budget=0.5, merge_steps=merge_steps))
    updates, losses = updates[1:], np.array(losses[1:])
    standard_error = updates.std(0).norm() / len(updates) ** 0.5
    assert 0 < torch.dist(updates.mean(0), expected_update) < 2.5 * standard_error < 0.25 * expected_update.norm()
    assert losses.mean() == pytest.approx(expected_loss, abs=3.5 * losses.std() / len(losses) ** 0.5)


@pytest.mark.parametrize("accumulation_steps", [1, 3])
def test_logged_loss_equals_trainers_at_full_budget(tmp_path, accumulation_steps):
    settings = {"gradient_accumulation_steps": accumulation_steps, "logging_steps": 1}
    expected = Trainer(Net(), build_arguments(tmp_path, **settings), train_dataset=build_dataset(42))
    expected.train()
    actual = train_trainer(tmp_path, {"budget": 1}, data=build_dataset(42), **settings)
    assert [x.get("loss") for x in actual.state.log_history] == [x.get("loss") for x in expected.state.log_history]


@pytest.mark.parametrize("budget", [None, 0.4])
def test_base_rate_of_an_unpredictable_rare_class_is_kept(tmp_path, budget):
    features, labels = torch.randn(3000, 5, generator=torch.Generator().manual_seed(0)), np.arange(3000) % 10 == 0
    rows = Dataset.from_dict({"x": features, "labels": labels.astype(int)})
    trainer = train_trainer(tmp_path, {"budget": budget}, data=rows, per_device_train_batch_size=100, max_grad_norm=0)
    assert trainer.model(features)["logits"].softmax(1)[:, 1].mean().item() == pytest.approx(0.1, abs=0.015)
    assert sum(trainer.hardness_table()["visits"]) <= 12_000 * (budget or 1)


@pytest.mark.parametrize("strategy", ["group_by_length", "batch_rebalance", "weighted"])
def test_every_sampler_gives_trainers_weights_at_full_budget_and_resumes_exactly(tmp_path, strategy):
    class SamplerTrainer(Trainer):
        def _get_train_sampler(self, train_dataset=None):
            if strategy == "weighted":
                return torch.utils.data.WeightedRandomSampler(torch.arange(1.0, 41.0), 48)
            return super()._get_train_sampler(train_dataset)

    def run(trainer_class, checkpoint=None, **kwargs):
        torch.manual_seed(0)
        settings = {"train_sampling_strategy": strategy.replace("weighted", "random"), "gradient_accumulation_steps": 2}
        args = build_arguments(tmp_path, save_strategy="steps", save_steps=13, **settings)
        trainer = trainer_class(build_gpt2(), args, collate_rows, build_text_rows(lambda ids: ids, 40), **kwargs)
        trainer.train(checkpoint)
        return flatten_weights(trainer.model)

    trainer_class, half = type("T", (DIHCLMixin, SamplerTrainer), {}), {"dihcl_config": DIHCLConfig(budget=0.5)}
    assert torch.equal(run(trainer_class, dihcl_config=DIHCLConfig(budget=1)), run(SamplerTrainer))
    assert torch.equal(run(trainer_class, **half), run(trainer_class, str(tmp_path / "checkpoint-13"), **half))


def test_weighted_sampler_keeps_its_distribution(tmp_path):
    class RareRowTrainer(DIHCLTrainer):
        def _get_train_sampler(self, train_dataset=None):
            return torch.utils.data.WeightedRandomSampler([9.0] * 100 + [1.0] * 900, 1000)

    rows = Dataset.from_dict({"x": torch.zeros(1000, 5), "labels": [1] * 100 + [0] * 900})
    settings = {"per_device_train_batch_size": 50, "num_train_epochs": 8, "max_grad_norm": 0}
    trainer = train_trainer(tmp_path, {"budget": 0.5}, data=rows, trainer_class=RareRowTrainer, **settings)
    assert trainer.model(torch.zeros(1, 5))["logits"].softmax(1)[0, 1].item() == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("merge_steps", [False, True])
def test_schedule_and_intervals_follow_the_plain_run(tmp_path, merge_steps):
    settings = {
        "eval_strategy": "steps",
        "eval_steps": 7,
        "save_strategy": "steps",
        "save_steps": 0.5,
        "logging_steps": 1,
    }
    trainer = train_trainer(
        tmp_path, {"merge_steps": merge_steps}, trainer_kwargs={"eval_dataset": build_dataset(8)}, **settings
    )
    history = trainer.state.log_history
    rates = [log["learning_rate"] for log in history if "loss" in log]
    assert rates == pytest.approx([0.05 * (1 - step / 40) for step in range(40)])
    assert [log["step"] for log in history if "eval_loss" in log] == [7, 14, 21, 28, 35, 40]
    assert {path.name for path in tmp_path.glob("checkpoint-*")} == {"checkpoint-20", "checkpoint-40"}
    assert len(trainer.model.batch_indices) == 24 if merge_steps else len(trainer.model.batch_indices) == 40
    assert sum(map(len, trainer.model.batch_indices)) == pytest.approx(96, abs=1)


@pytest.mark.parametrize("selection", ["importance", "rand"])
@pytest.mark.parametrize("source", ["optimizers", "lr_scheduler_kwargs"])
def test_schedule_that_is_sized_for_the_plain_run_ends_at_zero(tmp_path, selection, source):
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    settings = {"trainer_kwargs": {"optimizers": (optimizer, get_linear_schedule_with_warmup(optimizer, 0, 40))}}
    if source == "lr_scheduler_kwargs":
        steps = {"num_stable_steps": 30, "num_decay_steps": 10}
        settings = {"lr_scheduler_type": "warmup_stable_decay", "lr_scheduler_kwargs": steps}
    scheduler = train_trainer(tmp_path, {"selection": selection}, model, **settings).lr_scheduler
    assert (scheduler.last_epoch, scheduler.get_last_lr()[0]) == (40, 0)


def test_one_epoch_meets_its_budget_and_by_default_trains_as_trainer(tmp_path):
    expected = Trainer(Net(), build_arguments(tmp_path, num_train_epochs=1), train_dataset=build_dataset())
    expected.train()
    actual = train_trainer(tmp_path, DIHCLConfig(), num_train_epochs=1)
    assert torch.equal(flatten_weights(actual.model), flatten_weights(expected.model))
    assert build_trainer(tmp_path, {"budget": 0.5}, num_train_epochs=1).train().metrics["dihcl/visits"] == 20


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_wrong_labels_are_set_aside_only_if_labels_are_not_trusted(tmp_path, smoothing):
    rng = np.random.default_rng(0)
    true_labels, is_wrong = rng.integers(6, size=3000), np.arange(3000) < 600
    x = np.c_[np.arange(3000), 3 * np.r_[np.eye(4), -np.eye(4)][true_labels] + 0.6 * rng.normal(size=(3000, 4))]
    rows = Dataset.from_dict({"x": x, "labels": (true_labels + is_wrong * rng.integers(1, 6, 3000)) % 6})

    def run(dataset, **config):
        model = Net()
        model.head, model.config = nn.Linear(8, 6), None
        settings = {"per_device_train_batch_size": 50, "logging_strategy": "epoch", "label_smoothing_factor": smoothing}
        trainer = train_trainer(tmp_path, {"budget": 0.5, **config}, model, dataset, **settings)
        probabilities = model(torch.tensor(x).float())["logits"].softmax(1)[range(3000), true_labels]
        return probabilities.mean().item() + 5 / 6 * smoothing, trainer.state.log_history[1]["dihcl/wrong_label_share"]

    true_class_probability, noise_rate = run(rows, trust_labels=False)
    assert true_class_probability > 0.92 and noise_rate == pytest.approx(0.2, abs=0.05)
    assert run(rows)[0] == pytest.approx(0.8, abs=0.04)
    assert run(Dataset.from_dict({"x": x, "labels": true_labels}))[1] == 0
