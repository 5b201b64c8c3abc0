"""A transformer's layers run on packed sequences only where the gradient stays the same."""

import weakref
from functools import partial

import numpy as np
import peft
import pytest
import torch
import transformers as hf
from scipy.stats import ks_2samp
from torch import nn
from torch.nn.functional import cross_entropy, pad

from hf_dihcl import DIHCLConfig, DIHCLTrainer
from hf_dihcl.sampling import cost_model
from hf_dihcl.sampling.packing import pack_sequences
from hf_dihcl.trainers.packed_layout import PackedLayout
from layered_models import LENGTHS, PADDED_SIZE, LinearInputRecorder, build_model, build_rows, compare_with_trainer
from toys import build_arguments, flatten_weights
from zoo import collate_rows


@pytest.fixture(autouse=True)
def forbid_length_groups(monkeypatch):
    """Make packing worthwhile for the tiny models of these tests, in one pass."""
    monkeypatch.setattr(cost_model, "CPU_OVERHEADS", cost_model.DeviceOverheads(1, 0, 0, 1))
    monkeypatch.setattr("hf_dihcl.trainers.padding_trimmer.MAX_GROUP_COUNT", 1)


def is_packed(size):
    return sum(LENGTHS) <= size < 1.2 * sum(LENGTHS)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("bert", {}),
        ("bert", {"attention": "eager"}),
        ("roberta", {}),
        ("distilbert", {"hidden_dim": 16}),
        ("albert", {"embedding_size": 8}),
        ("mpnet", {}),
        ("deberta-v2", {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "pooler_hidden_size": 16}),
        ("modernbert", {"local_attention": 4}),
        ("llama", {}),
    ],
)
def test_packed_classifier_gives_trainers_gradient(tmp_path, model_type, settings):
    assert is_packed(compare_with_trainer(tmp_path, lambda: build_model(model_type, **settings))[0])


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("gpt2", {}), ("gpt_neox", {}), ("mistral", {"sliding_window": 3, "num_key_value_heads": 1})],
)
def test_packed_language_model_gives_trainers_gradient(tmp_path, model_type, settings):
    sizes = compare_with_trainer(
        tmp_path, lambda: build_model(model_type, hf.AutoModelForCausalLM, **settings), build_rows(True)
    )
    assert is_packed(sizes[0])


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_packing_survives_activation_checkpointing(tmp_path, is_reentrant):
    settings = {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": is_reentrant}}
    sizes = compare_with_trainer(tmp_path, build_model, **settings)
    assert len(sizes) > 12 and all(map(is_packed, sizes)) != is_reentrant  # the check needs torch.autograd.grad


def test_reused_embedding_gradient_is_trainers_with_accumulation(tmp_path, monkeypatch):
    monkeypatch.setattr("hf_dihcl.trainers.embedding_gradients.MIN_REUSED_BYTES", 0)
    assert is_packed(compare_with_trainer(tmp_path, build_model, gradient_accumulation_steps=2)[-12])


def test_adapter_is_packed(tmp_path):
    config = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
    assert is_packed(compare_with_trainer(tmp_path, lambda: peft.get_peft_model(build_model(), config))[0])


def test_loss_over_all_rows_and_hidden_states_is_packed(tmp_path):
    def compute_contrastive_loss(outputs, labels, num_items_in_batch=None):
        states = sum(each[:, 0] for each in outputs.hidden_states)
        return cross_entropy(states @ states.roll(1, 1).T / 16, torch.arange(len(states)))

    sizes = compare_with_trainer(
        tmp_path, lambda: build_model(output_hidden_states=True), loss_func=compute_contrastive_loss
    )
    assert is_packed(sizes[0])


class TwoTextClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.classifier = build_model()

    def forward(self, input_ids, attention_mask, labels):
        logits = self.classifier(input_ids, attention_mask).logits
        logits = logits + self.classifier(input_ids.roll(1, 0), attention_mask.roll(1, 0)).logits.roll(-1, 0)
        return {"loss": cross_entropy(logits, labels), "logits": logits}


def test_second_input_of_the_same_shape_keeps_its_own_mask(tmp_path):
    sizes = compare_with_trainer(tmp_path, TwoTextClassifier)
    assert is_packed(sizes[0]) and sizes[12] == PADDED_SIZE


def test_layer_that_mixes_neighbouring_positions_is_not_packed(tmp_path):
    def build():
        model = build_model("llama")
        mlp = model.model.layers[0].mlp
        mlp.register_forward_hook(lambda module, args, output: output + pad(output, (0, 0, 1, -1)))
        return model

    assert set(compare_with_trainer(tmp_path, build)) == {PADDED_SIZE}


def test_router_loss_is_not_packed(tmp_path):
    settings = {"num_local_experts": 3, "num_key_value_heads": 1, "output_router_logits": True}
    sizes = compare_with_trainer(
        tmp_path, lambda: build_model("mixtral", hf.AutoModelForCausalLM, **settings), build_rows(True)
    )
    assert set(sizes) == {PADDED_SIZE}


def test_packing_does_not_vouch_for_the_removal_of_columns(tmp_path):
    def collate_on_the_left(rows):
        batch = collate_rows([row | {"input_ids": row["input_ids"][::-1]} for row in rows])
        # Only the last batch has columns that no row uses, and the model has absolute positions.
        extra_width = 3 * (rows[-1]["input_ids"] == last_ids)
        return {key: pad(x, (0, extra_width)).flip(1) if x.ndim == 2 else x for key, x in batch.items()}

    def compute_batch_loss(outputs, labels, num_items_in_batch=None):
        return cross_entropy(outputs.logits @ outputs.logits.T, torch.arange(len(labels)).roll(1))

    last_ids = build_rows()[-1]["input_ids"]
    sizes = compare_with_trainer(tmp_path, lambda: build_model("gpt2"), None, collate_on_the_left, compute_batch_loss)
    assert is_packed(sizes[0])


def test_packed_run_with_dropout_resumes_exactly_and_reports_its_saving(tmp_path):
    def run(checkpoint=None):
        torch.manual_seed(0)
        model = build_model(hidden_dropout_prob=0.2)
        settings = {"save_strategy": "steps", "save_steps": 1, "per_device_train_batch_size": len(LENGTHS)}
        trainer = DIHCLTrainer(model, build_arguments(tmp_path, **settings), collate_rows, build_rows())
        assert trainer.train(checkpoint and str(tmp_path / checkpoint)).metrics["dihcl/trimmed_padding_share"] > 0.3
        assert all("forward" not in vars(module) for module in model.modules())
        return flatten_weights(model)

    expected = run()
    for step in (1, 2, 9):
        assert torch.equal(run(f"checkpoint-{step}"), expected)


@pytest.mark.parametrize("dropout_name", ["hidden_dropout_prob", "attention_probs_dropout_prob"])
def test_packed_run_has_trainers_distribution_of_dropout_noise(tmp_path, dropout_name):
    samples, rows = [], build_rows()[: len(LENGTHS)]
    settings = {"per_device_train_batch_size": len(rows), "num_train_epochs": 150, "logging_steps": 1}
    for trainer_class in (hf.Trainer, partial(DIHCLTrainer, dihcl_config=DIHCLConfig(min_share=1))):
        torch.manual_seed(0)
        args = build_arguments(tmp_path, learning_rate=0.0, **settings)
        trainer = trainer_class(build_model(**{dropout_name: 0.3}), args, collate_rows, rows)
        trainer.add_callback(recorder := LinearInputRecorder())
        trainer.train()
        samples.append([[log["loss"], log["grad_norm"]] for log in trainer.state.log_history[:-1]])
    assert is_packed(recorder.sizes[0])
    assert (ks_2samp(*samples).pvalue > 0.01).all()


class PenalizedClassifier(TwoTextClassifier):
    """Adds a small term for each row, which is reduced within a layer."""

    def __init__(self):
        super().__init__()
        self.classifier.bert.encoder.layer[0].output.register_forward_hook(self.record_penalty)

    def record_penalty(self, module, args, output):
        self.penalty = output[:, 0, 0].square().mean()

    def forward(self, input_ids, attention_mask, labels):
        logits = self.classifier(input_ids, attention_mask).logits
        return {"loss": cross_entropy(logits, labels) + 1e-5 * self.penalty, "logits": logits}


def test_layer_that_computes_a_term_of_the_loss_is_not_packed(tmp_path):
    assert set(compare_with_trainer(tmp_path, PenalizedClassifier)) == {PADDED_SIZE}


def test_layout_frees_its_activations_without_a_garbage_collection():
    layout = PackedLayout(pack_sequences(np.array([[0, 1], [0, 2]]), 3), 2, torch.device("cpu"))
    reference = weakref.ref(layout.unpack_states(torch.ones(1, 3, 4)))
    assert reference() is not None
    del layout
    assert reference() is None
