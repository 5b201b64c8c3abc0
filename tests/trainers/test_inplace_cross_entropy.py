"""The in-place cross-entropy has torch's value and gradient, and is used only where that is certain."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy
from torch.overrides import _get_current_function_mode
from torch.utils.checkpoint import checkpoint

from hf_dihcl import DIHCLConfig, DIHCLTrainer
from hf_dihcl.losses import inplace_cross_entropy
from hf_dihcl.losses.inplace_cross_entropy import InplaceCrossEntropy, find_output_layer, use_inplace_cross_entropy
from hf_dihcl.losses.saved_log_probs import find_saved_log_probs
from toys import FROZEN_SETTINGS, GradientRecorder, Net, build_arguments
from zoo import MODELS, build_llama, collate_rows

NODE_NAME = "InplaceCrossEntropyBackward"


@pytest.fixture(autouse=True)
def accept_small_logits(monkeypatch):
    monkeypatch.setattr(inplace_cross_entropy, "MIN_LOGIT_COUNT", 0)


def compute_replaced_loss(logits, targets, **options):
    with use_inplace_cross_entropy(layer := torch.nn.Identity()):
        return cross_entropy(layer(logits), targets, **options)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("ignore_index", [-100, 0, 3])
@pytest.mark.parametrize("ignored_count", [0, 4, 9])
def test_loss_and_gradient_equal_those_of_torch(reduction, ignore_index, ignored_count):
    torch.manual_seed(ignored_count)
    logits, targets = (5 * torch.randn(9, 6)).requires_grad_(), torch.randint(6, (9,))
    targets[:ignored_count] = ignore_index
    options = {"ignore_index": ignore_index, "reduction": reduction}
    actual, expected = compute_replaced_loss(logits, targets, **options), cross_entropy(logits, targets, **options)
    assert actual.grad_fn.name() == NODE_NAME
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    expected_gradient = torch.autograd.grad(0.3 * expected, logits)
    for retain_graph in True, False:
        gradient = torch.autograd.grad(0.3 * actual, logits, retain_graph=retain_graph)
        torch.testing.assert_close(gradient, expected_gradient, rtol=1e-5, atol=1e-7)


def test_gradient_reuses_the_memory_of_the_log_probabilities():
    logits = torch.randn(2, 3, 5, requires_grad=True) * 1
    loss = compute_replaced_loss(logits.view(6, 5), torch.zeros(6, dtype=torch.long))
    log_probs = find_saved_log_probs(loss / 2, logits)
    torch.testing.assert_close(log_probs, logits.log_softmax(-1).view(6, 5))
    assert torch.autograd.grad(loss, logits)[0].data_ptr() == log_probs.data_ptr()


def test_checkpointed_loss_can_be_recomputed():
    logits, targets = torch.eye(3, requires_grad=True), torch.arange(3)
    with use_inplace_cross_entropy(layer := torch.nn.Identity()):
        loss = checkpoint(cross_entropy, layer(logits), targets, use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(loss, logits)[0], (logits.softmax(1) - torch.eye(3)) / 3)


@pytest.mark.parametrize(
    "arguments",
    [
        {"weight": torch.arange(3.0)},
        {"label_smoothing": 0.1},
        {"reduction": "none"},
        {"targets": torch.eye(3)},
        {"logits": torch.eye(3, dtype=torch.bfloat16)},
        {"logits": torch.ones(1, 3, 3), "targets": torch.arange(3)[None]},
    ],
)
def test_other_calls_are_unchanged(arguments):
    options = {"logits": torch.eye(3), "targets": torch.arange(3)} | arguments
    logits, targets = options.pop("logits").requires_grad_(), options.pop("targets")
    actual = compute_replaced_loss(logits, targets, **options)
    assert actual.grad_fn.name() != NODE_NAME and torch.equal(actual, cross_entropy(logits, targets, **options))


def test_mode_lasts_from_the_output_layer_to_the_end_of_the_context():
    with pytest.raises(IndexError), use_inplace_cross_entropy(layer := torch.nn.Identity()):
        assert _get_current_function_mode() is None
        cross_entropy(layer(layer(torch.eye(2))), torch.tensor([0, 7]))
    assert _get_current_function_mode() is None and not layer._forward_hooks


def test_only_the_forward_pass_of_transformers_is_trusted():
    class PenalizedLlama(transformers.LlamaForCausalLM):
        def forward(self, **inputs):
            return super().forward(**inputs)

    model = build_llama()
    assert find_output_layer(model) is model.lm_head
    assert find_output_layer(PenalizedLlama(model.config)) is None and find_output_layer(Net()) is None
    model.loss_function = cross_entropy
    assert find_output_layer(model) is None


def train_recorded(tmp_path, name, config, **settings):
    """Return the gradients, the trainer and the number of in-place passes. A `config` of None selects `Trainer`."""
    torch.manual_seed(0)
    (model, rows, _), recorder = MODELS[name](), GradientRecorder()
    args = build_arguments(tmp_path, **{"num_train_epochs": 2} | FROZEN_SETTINGS | settings)
    trainer_class, options = (DIHCLTrainer, {"dihcl_config": config}) if config else (transformers.Trainer, {})
    trainer = trainer_class(model, args, collate_rows, rows * 4, callbacks=[recorder], **options)
    with patch.object(InplaceCrossEntropy, "apply", side_effect=InplaceCrossEntropy.apply) as apply:
        trainer.train()
    return recorder.steps, trainer, apply.call_count


@pytest.mark.parametrize("name", ["causal language model", "masked language model", "encoder-decoder"])
def test_language_models_have_trainers_gradient(tmp_path, name):
    expected, _, _ = train_recorded(tmp_path, name, None, gradient_accumulation_steps=2)
    actual, _, pass_count = train_recorded(tmp_path, name, DIHCLConfig(min_share=1), gradient_accumulation_steps=2)
    assert pass_count >= len(actual)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("has_autocast", [False, True])
def test_weighted_gradients_and_scores_are_those_of_the_plain_loss(tmp_path, monkeypatch, has_autocast):
    arguments = tmp_path, "causal language model", DIHCLConfig(budget=0.6)
    actual, trainer, pass_count = train_recorded(*arguments, bf16=has_autocast, num_train_epochs=4)
    monkeypatch.setattr(inplace_cross_entropy, "MIN_LOGIT_COUNT", np.inf)
    expected, plain_trainer, plain_count = train_recorded(*arguments, bf16=has_autocast, num_train_epochs=4)
    assert pass_count > plain_count == 0
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-2 if has_autocast else 2e-5)
    np.testing.assert_equal(trainer.hardness_table()["dih"][:], plain_trainer.hardness_table()["dih"][:])


@pytest.mark.parametrize("settings", [{"budget": 1}, {"trim_padding": False}])
def test_settings_that_keep_trainers_pass_keep_its_loss(tmp_path, settings):
    assert train_recorded(tmp_path, "causal language model", DIHCLConfig(**settings))[2] == 0
