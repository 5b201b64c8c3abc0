"""Sampling a loaded batch again, by a forward pass without gradient."""

import pytest
import torch
from torch import nn
from transformers import Trainer

from hf_dihcl.sampling import cost_model
from topics import TopicNet, build_topic_dataset, build_topic_trainer, get_final_metric
from toys import FROZEN_SETTINGS, GradientRecorder, assert_same_table, flatten_weights
from zoo import collate_rows


@pytest.fixture(autouse=True)
def remove_fixed_costs(monkeypatch):
    """Make scoring passes worthwhile for the tiny models of these tests."""
    monkeypatch.setattr(cost_model, "CPU_OVERHEADS", cost_model.DeviceOverheads(1, 0, 0, 1))


class FittedNet(TopicNet):
    """Sure of each row's topic. Its tokens have another name, so only a forward pass can tell the hard rows."""

    def __init__(self, dropout=0.0, seed=0):
        super().__init__(dropout, seed)
        with torch.no_grad():
            self.embedding.weight[1:] = nn.functional.one_hot(torch.arange(40) // 10, 16)
            self.head.weight.copy_(4 * torch.eye(4, 16))

    def forward(self, words, number, labels):
        return super().forward(words, words > 0, number, labels)


class StepNormalizedNet(FittedNet):
    def forward(self, words, number, labels, **kwargs):
        outputs = super().forward(words, number, labels)
        return outputs | {"loss": outputs["loss"] * len(labels) / kwargs.get("num_items_in_batch", len(labels))}


class UndividedNet(FittedNet):
    def forward(self, words, number, labels):
        outputs = super().forward(words, number, labels)
        return outputs | {"loss": outputs["loss"] * len(labels)}


def build_scoring_trainer(tmp_path, model, **settings):
    data = build_topic_dataset(1280).rename_column("input_ids", "words")
    return build_topic_trainer(tmp_path, data, model, per_device_train_batch_size=32, **settings)


def test_scored_and_trained_rows_are_counted_in_the_cost(tmp_path):
    trainer = build_scoring_trainer(tmp_path, model := FittedNet(), **FROZEN_SETTINGS)
    trainer.train()
    trained_count, scored_count = len(model.trained_numbers), len(model.scored_numbers)
    assert (get_final_metric(trainer, "visits"), get_final_metric(trainer, "scoring_visits")) == (
        trained_count,
        scored_count,
    )
    assert get_final_metric(trainer, "cost") == pytest.approx((trained_count + scored_count / 3) / 1280, abs=1e-4)
    assert get_final_metric(trainer, "cost") < 0.8
    assert list(trainer.hardness_table()["visits"]) == [1] * 1280


@pytest.mark.parametrize(
    ("model_class", "accumulation_steps"), [(FittedNet, 1), (StepNormalizedNet, 1), (StepNormalizedNet, 2)]
)
def test_expected_gradient_is_that_of_trainer(tmp_path, model_class, accumulation_steps):
    def compute_total_gradient(trainer):
        trainer.add_callback(recorder := GradientRecorder())
        trainer.train()
        return torch.stack(recorder.steps).sum(0)

    settings = {"config": {"merge_steps": False}, "gradient_accumulation_steps": accumulation_steps, **FROZEN_SETTINGS}
    trainers = [build_scoring_trainer(tmp_path, model_class(), seed=seed, **settings) for seed in range(6)]
    totals = torch.stack(list(map(compute_total_gradient, trainers)))
    expected = compute_total_gradient(Trainer(model_class(), trainers[0].args, collate_rows, trainers[0].train_dataset))
    assert all(trainer.model.scored_numbers for trainer in trainers)
    standard_error = (totals.var(0).sum() / len(totals)).sqrt()
    assert torch.dist(totals.mean(0), expected) < 2.5 * standard_error < 0.25 * expected.norm()


@pytest.mark.parametrize("case", ["unfitted", "frozen", "budget", "min_share", "fixed costs", "undivided"])
def test_no_scoring_pass_runs_where_it_cannot_pay(tmp_path, monkeypatch, case):
    model = UndividedNet() if case == "undivided" else FittedNet()
    config = {"budget": {"budget": 0.5}, "min_share": {"min_share": 1.0}}.get(case)
    if case == "unfitted":
        nn.init.zeros_(model.head.weight)
    elif case == "frozen":
        model.head.weight.requires_grad = False
    elif case == "fixed costs":
        monkeypatch.setattr(cost_model, "CPU_OVERHEADS", cost_model.ACCELERATOR_OVERHEADS)
    build_scoring_trainer(tmp_path, model, config=config, **FROZEN_SETTINGS).train()
    assert model.trained_numbers and not model.scored_numbers


def test_resume_between_scoring_passes_is_exact(tmp_path):
    settings = {"learning_rate": 0.01, "num_train_epochs": 2}
    first = build_scoring_trainer(tmp_path, FittedNet(0.05), save_strategy="steps", save_steps=1, **settings)
    first.train()
    assert get_final_metric(first, "scoring_visits") > 500
    for step in (3, 12, 15, 40, 57):
        resumed = build_scoring_trainer(tmp_path / "resumed", FittedNet(0.05, seed=1), **settings)
        resumed.train(tmp_path / f"checkpoint-{step}")
        assert torch.equal(flatten_weights(resumed.model), flatten_weights(first.model)), step
        assert_same_table(resumed.hardness_table(), first.hardness_table())
