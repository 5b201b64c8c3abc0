"""Padding is removed only where the gradient stays the same."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn.functional import cross_entropy, pad

from hf_dihcl import DIHCLConfig, DIHCLTrainer
from hf_dihcl.sampling import cost_model
from hf_dihcl.trainers.padding import Trimming
from hf_dihcl.trainers.padding_check import check_trimming, preserve_attributes
from toys import FROZEN_SETTINGS, GradientRecorder, build_arguments, flatten_weights
from zoo import MODELS, build_bert, build_gpt2, build_llama, collate_rows

WIDTH = 32


@pytest.fixture(autouse=True)
def remove_fixed_costs(monkeypatch):
    """Make length groups worthwhile for the tiny models of these tests."""
    monkeypatch.setattr(cost_model, "CPU_OVERHEADS", cost_model.DeviceOverheads(1, 0, 0, 1))


def collate_to_fixed_width(rows, side="right", keys=("input_ids", "attention_mask")):
    batches = [collate_rows([row]) for row in rows]
    batch = collate_rows(rows)
    for key in keys:
        amounts = [WIDTH - each[key].shape[1] for each in batches]
        amounts = [(0, amount) if side == "right" else (amount, 0) for amount in amounts]
        value = -100 if key == "labels" else 0
        batch[key] = torch.cat(
            [pad(each[key], amount, value=value) for each, amount in zip(batches, amounts, strict=True)]
        )
    return batch


def collate_tokens(rows, side="right"):
    return collate_to_fixed_width(rows, side, ("input_ids", "attention_mask", "labels"))


def compare_with_trainer(tmp_path, build_case, collator, trainer_kwargs=None, **settings):
    """Assert equal gradients and logged losses in every step, and return the input shapes of the last step."""
    results = []
    for trainer_class in (transformers.Trainer, DIHCLTrainer):
        torch.manual_seed(0)
        (model, rows, _), recorder, shapes = build_case(), GradientRecorder(), []
        args = build_arguments(tmp_path, num_train_epochs=1, logging_steps=1, **FROZEN_SETTINGS | settings)
        trainer = trainer_class(model, args, collator, rows * 4, callbacks=[recorder], **trainer_kwargs or {})

        def record_shape(module, args, kwargs, trainer=trainer, shapes=shapes):
            if trainer.state.global_step == trainer.state.max_steps - 1:
                shapes.append(tuple(kwargs["input_ids"].shape))

        model.register_forward_pre_hook(record_shape, with_kwargs=True)
        trainer.train()
        results.append((recorder.steps, [log["loss"] for log in trainer.state.log_history[:-1]]))
    torch.testing.assert_close(*results, rtol=1e-3, atol=2e-5)
    return shapes


@pytest.mark.parametrize("accumulation_steps", [1, 2])
@pytest.mark.parametrize(
    ("name", "collator"),
    [
        ("single label", collate_to_fixed_width),
        ("multi-label", collate_to_fixed_width),
        ("encoder-decoder", collate_to_fixed_width),
        ("token classification", collate_tokens),
        ("causal language model", collate_tokens),
    ],
)
def test_length_groups_give_trainers_gradient(tmp_path, name, collator, accumulation_steps):
    shapes = compare_with_trainer(tmp_path, MODELS[name], collator, gradient_accumulation_steps=accumulation_steps)
    assert len(shapes) > accumulation_steps and max(width for _, width in shapes) <= 8


def test_group_of_the_longest_rows_may_have_no_targets(tmp_path):
    def build_case():
        model, rows, _ = MODELS["token classification"]()
        long_rows = [{"input_ids": [5] * 20, "labels": [-100] * 20}] * 2
        return model, [*rows, *rows, *long_rows, *rows[:2]], None

    def compute_mean(outputs, labels, num_items_in_batch=None):
        return cross_entropy(outputs.logits.mT, labels)

    shapes = compare_with_trainer(tmp_path, build_case, collate_tokens, {"compute_loss_func": compute_mean})
    assert shapes[0] == (2, 20) and len(shapes) == 2


def test_length_groups_give_the_gradient_of_a_class_weighted_mean(tmp_path):
    def compute_weighted_loss(outputs, labels, num_items_in_batch=None):
        return cross_entropy(outputs.logits, labels, torch.tensor([0.0, 1.0, 5.0]) + 0.1)

    trainer_kwargs = {"compute_loss_func": compute_weighted_loss}
    assert len(compare_with_trainer(tmp_path, MODELS["single label"], collate_to_fixed_width, trainer_kwargs)) > 1


@pytest.mark.parametrize(("build_model", "is_trimmed"), [(build_llama, True), (build_gpt2, False)])
def test_left_padding_is_removed_only_under_relative_positions(tmp_path, build_model, is_trimmed):
    def build_case():
        return build_model(), MODELS["causal language model"]()[1], None

    shapes = compare_with_trainer(tmp_path, build_case, lambda rows: collate_tokens(rows, "left"))
    assert (shapes != [(4, WIDTH)]) == is_trimmed


class PooledClassifier(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.variant, self.embedding, self.layer = variant, nn.Embedding(20, 8), nn.Linear(8, 8)
        self.norm = nn.BatchNorm1d(8) if variant == "batch norm" else nn.Identity()

    def forward(self, input_ids, attention_mask, labels):
        mask = torch.ones_like(attention_mask) if self.variant == "sees padding" else attention_mask
        logits = self.norm((self.layer(self.embedding(input_ids)) * mask[..., None]).sum(1) / mask.sum(1, True))
        if self.variant == "in-batch negatives":
            logits, labels = logits @ logits.roll(1, 1).T, torch.arange(len(logits))
        return {"loss": cross_entropy(logits, labels), "logits": logits}


@pytest.mark.parametrize("variant", ["sees padding", "batch norm", "in-batch negatives"])
def test_rows_are_not_split_where_that_changes_the_gradient(tmp_path, variant):
    def build_case():
        return PooledClassifier(variant), MODELS["single label"]()[1], None

    ((row_count, width),) = compare_with_trainer(tmp_path, build_case, collate_to_fixed_width)
    assert row_count == 4 and (width == WIDTH) == (variant != "in-batch negatives")


def test_mean_with_a_batch_dependent_denominator_is_not_split_into_groups(tmp_path):
    def compute_weighted_mean(outputs, labels, num_items_in_batch=None):
        weights = torch.tensor([0.1, 1.0, 5.0])[labels]
        return (cross_entropy(outputs.logits, labels, reduction="none") * weights).sum() / weights.sum()

    extra = {"compute_loss_func": compute_weighted_mean}
    assert compare_with_trainer(tmp_path, MODELS["single label"], collate_to_fixed_width, extra) == [(4, 8)]


def test_trimmed_run_with_dropout_resumes_exactly_and_reports_its_saving(tmp_path):
    def run(checkpoint=None):
        torch.manual_seed(0)
        model = build_bert(transformers.BertForSequenceClassification, num_labels=3, classifier_dropout=0.3)
        args = build_arguments(tmp_path, save_strategy="steps", save_steps=1, num_train_epochs=3)
        rows, config = MODELS["single label"]()[1] * 3, DIHCLConfig(budget=0.7)
        trainer = DIHCLTrainer(model, args, collate_to_fixed_width, rows, dihcl_config=config)
        metrics = trainer.train(checkpoint and str(tmp_path / checkpoint)).metrics
        assert metrics["dihcl/trimmed_padding_share"] > 0.5 and metrics["dihcl/skipped_token_share"] > 0.2
        return flatten_weights(model)

    expected = run()
    for step in (1, 2, 9):
        assert torch.equal(run(f"checkpoint-{step}"), expected)


def test_check_restores_a_trainers_metrics_without_copying_its_rows():
    rows = [{"input_ids": [1, 2]}]
    trainer = SimpleNamespace(train_dataset=rows, metrics={"loss": [1.0]})
    with preserve_attributes(trainer):
        trainer.metrics["loss"].append(2.0)
        assert trainer.train_dataset is rows
    assert trainer.metrics == {"loss": [1.0]}


@pytest.mark.parametrize(("is_rounding", "expected"), [(True, Trimming.ONE_GROUP), (False, Trimming.NONE)])
def test_gradient_may_differ_by_its_own_rounding_error_only(is_rounding, expected):
    model = build_llama()

    def compute_loss(group):
        embeddings = model.get_input_embeddings()(torch.arange(20))
        # Like rounding, this error depends on the shape and on the last bits of the values. The loss is unchanged.
        seed = group.size + is_rounding * hash(embeddings.sum().item()) % 1000
        error = 0.1 * torch.randn(embeddings.shape, generator=torch.Generator().manual_seed(seed))
        return 1 + ((embeddings - embeddings.detach()) * (1 + error)).sum(), torch.tensor(1)

    assert check_trimming(compute_loss, model, np.array([[0, 4]]), 8, 1e-3).trimming == expected


def test_hook_on_the_token_embeddings_gets_a_dense_gradient(tmp_path):
    def build_case():
        model, rows, _ = MODELS["single label"]()
        model.get_input_embeddings().weight.register_hook(lambda x: x.index_fill(0, torch.arange(10), 0))
        return model, rows, None

    assert len(compare_with_trainer(tmp_path, build_case, collate_to_fixed_width)) > 1


class OutputReadingTrainer(DIHCLTrainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss, _ = self.compute_loss(model, inputs, return_outputs=True)
        loss.backward()
        return loss.detach()


@pytest.mark.parametrize(
    ("change", "expected_reason"),
    [
        ("none", None),
        ("no padding", None),
        ("setting", "trim_padding=False asks for it"),
        ("budget", "budget=1 asks for Trainer's own batches"),
        ("batch norm", "BatchNorm's statistics include it"),
        ("reentrant checkpointing", "a check could not confirm the same loss and gradient without it"),
        ("slow dispatch", "removing it was estimated to save no time on this device"),
        ("short run", "the checks that must precede its removal were not finished"),
        ("outputs", "training_step asks for the model's outputs"),
    ],
)
def test_summary_says_why_padding_was_kept(tmp_path, caplog, monkeypatch, change, expected_reason):
    (model, rows, _), collator = MODELS["single label"](), collate_to_fixed_width
    config = DIHCLConfig(trim_padding=change != "setting", budget=1 if change == "budget" else None)
    if change == "no padding":
        rows, collator = rows[:1] * len(rows), collate_rows
    elif change == "batch norm":
        model.classifier = nn.Sequential(model.classifier, nn.BatchNorm1d(model.num_labels))
    elif change == "reentrant checkpointing":
        model.activation_checkpointing_enable({"use_reentrant": True})
    elif change == "slow dispatch":
        monkeypatch.setattr(cost_model, "CPU_OVERHEADS", cost_model.ACCELERATOR_OVERHEADS)
    args = build_arguments(tmp_path, num_train_epochs=1, max_steps=3 if change == "short run" else -1)
    trainer_class = OutputReadingTrainer if change == "outputs" else DIHCLTrainer
    trainer_class(model, args, collator, rows * 4, dihcl_config=config).train()
    reasons = re.findall(r"Padding was kept, because (.*)\.", caplog.text)
    assert reasons == ([expected_reason] if expected_reason else [])
    assert ("Removing padding made" in caplog.text) == (change == "none")


def test_features_that_cannot_be_cut_run_in_one_pass_and_count_as_no_saving(tmp_path, caplog):
    sizes = {f"{part}coder_{name}": 2 for part in ("en", "de") for name in ("layers", "attention_heads", "ffn_dim")}
    config = transformers.WhisperConfig(num_mel_bins=4, d_model=8, max_source_positions=20, **sizes)
    rows = [
        {"input_features": torch.randn(4, 40), "attention_mask": torch.arange(40) < 2 * i + 2, "labels": [3, 4]}
        for i in range(16)
    ]
    model, shapes = transformers.WhisperForConditionalGeneration(config), []
    model.model.encoder.conv1.register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape)))
    args = build_arguments(tmp_path, num_train_epochs=1, per_device_train_batch_size=4)
    metrics = DIHCLTrainer(model, args, train_dataset=rows * 2).train().metrics
    assert shapes == [(4, 4, 40)] * 8 and metrics["dihcl/trimmed_padding_share"] == 0
    assert "do not have the shape of the collator's attention mask" in caplog.text
