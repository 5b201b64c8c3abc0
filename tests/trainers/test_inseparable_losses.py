"""A loss that is not a sum over rows is never sampled by row, and one that is raises no false alarm."""

import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy, one_hot

from toys import FROZEN_SETTINGS, Net, build_dataset, train_trainer
from zoo import MODELS, build_llama, build_text_rows, collate_rows


class CustomLossNet(Net):
    def __init__(self, compute_loss):
        super().__init__()
        self.compute_loss = compute_loss
        self.head.weight.data *= 8
        self.register_buffer("initial_weight", self.body[0].weight.detach().clone())

    def forward(self, x, labels):
        logits = super().forward(x)["logits"]
        return {"loss": self.compute_loss(self, logits, labels), "logits": logits}


def compute_multi_task_loss(model, logits, labels):
    is_first_task = torch.arange(len(labels)) % 2 == 0
    first_loss = cross_entropy(logits, labels.where(is_first_task, -100))
    return first_loss + cross_entropy(-logits, labels.where(~is_first_task, -100))


def compute_normalized_weighted_loss(model, logits, labels):
    weights = 1.0 + 3 * labels
    return (cross_entropy(logits, labels, reduction="none") * weights).sum() / weights.sum()


def compute_dice_loss(model, logits, labels):
    probabilities, targets = logits.sigmoid(), one_hot(labels, 3)
    return 1 - 2 * (probabilities * targets).sum() / (probabilities.sum() + targets.sum())


def compute_penalized_loss(model, logits, labels):
    penalty = (model.body[0].weight - model.initial_weight).square().sum() + model.head.weight[:, 0].square().sum()
    return torch.stack([cross_entropy(logits, labels), penalty]).sum()


INSEPARABLE_LOSSES = {
    "multi-task": compute_multi_task_loss,
    "normalized weights": compute_normalized_weighted_loss,
    "dice": compute_dice_loss,
    "hard negatives": lambda _, z, y: cross_entropy(z @ torch.cat([z, -z]).T, torch.arange(len(y))),
    "mixup": lambda _, z, y: cross_entropy(0.7 * z + 0.3 * z.roll(1, 0), y),
    "class balance": lambda _, z, y: cross_entropy(z, y) + z.softmax(1).mean(0).square().sum(),
}
SEPARABLE_LOSSES = {
    "penalties": compute_penalized_loss,
    "sum over length": lambda _, z, y: cross_entropy(z, y, reduction="sum") / len(y),
    "masked": lambda _, z, y: cross_entropy(z[y < 2], y[y < 2]),
}


def get_rows_interact(trainer):
    return trainer._dihcl_run.curriculum.constraints.rows_interact


@pytest.mark.parametrize("name", INSEPARABLE_LOSSES | SEPARABLE_LOSSES)
def test_rows_are_skipped_only_under_a_separable_loss(tmp_path, name):
    model = CustomLossNet((INSEPARABLE_LOSSES | SEPARABLE_LOSSES)[name])
    trainer = train_trainer(tmp_path, {"budget": None}, model, build_dataset(256), per_device_train_batch_size=8)
    assert get_rows_interact(trainer) == (name in INSEPARABLE_LOSSES)
    assert name in SEPARABLE_LOSSES or sum(trainer.hardness_table()["visits"]) == 4 * 256


def test_budget_under_an_inseparable_loss_keeps_the_plain_batches(tmp_path):
    model = CustomLossNet(compute_dice_loss)
    train_trainer(tmp_path, {"budget": 0.5}, model, build_dataset(64), **FROZEN_SETTINGS)
    assert len(model.batch_indices) == 32
    assert all(batch == list(range(batch[0], batch[0] + 4)) and batch[0] % 4 == 0 for batch in model.batch_indices)


@pytest.mark.parametrize("batch_size", [2, 4, 8])
@pytest.mark.parametrize("name", MODELS)
def test_standard_models_raise_no_false_alarm(tmp_path, name, batch_size):
    model, rows, _ = MODELS[name]()
    settings = {"trainer_kwargs": {"data_collator": collate_rows}, "per_device_train_batch_size": batch_size}
    assert not get_rows_interact(train_trainer(tmp_path, {"budget": None}, model, rows, num_train_epochs=1, **settings))


def test_label_smoothing_collator_raises_no_false_alarm(tmp_path):
    def collate_with_smoothing(rows):
        batch = transformers.default_data_collator(rows)
        return {**batch, "labels": 0.9 * one_hot(batch["labels"], 3) + 0.1 / 3}

    assert not get_rows_interact(train_trainer(tmp_path, trainer_kwargs={"data_collator": collate_with_smoothing}))


def test_unvisited_rows_with_unequal_target_counts_keep_trainers_logged_loss(tmp_path):
    def get_losses(budget):
        torch.manual_seed(0)
        settings = {
            "trainer_kwargs": {"data_collator": collate_rows},
            "gradient_accumulation_steps": 2,
            "logging_steps": 1,
        }
        rows = build_text_rows(lambda ids: ids, 128)
        trainer = train_trainer(
            tmp_path, {"budget": budget}, build_llama(), rows, num_train_epochs=1, **FROZEN_SETTINGS | settings
        )
        return np.array([log["loss"] for log in trainer.state.log_history[:-1]])

    assert np.isclose(get_losses(0.5)[:, None], get_losses(1), rtol=1e-6).any(1).all()
