"""A causal model computes no logits for a prompt without labels, where that gives the same gradient."""

import peft
import pytest
import torch
import transformers

from hf_dihcl import DIHCLConfig, DIHCLTrainer
from hf_dihcl.sampling import cost_model
from toys import FROZEN_SETTINGS, GradientRecorder, build_arguments, flatten_weights
from zoo import build_gpt2, build_llama, build_text_rows, collate_rows

PROMPT_LENGTH = 3


def build_completion_rows():
    rows = build_text_rows(lambda ids: [-100] * PROMPT_LENGTH + ids[PROMPT_LENGTH:], 16)
    rows[5]["labels"] = [-100] * len(rows[5]["labels"])
    return rows


def build_lora_model():
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False)
    return peft.get_peft_model(build_llama(), config)


def build_prompt_tuned_model():
    return peft.get_peft_model(build_llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))


def build_model_with_logit_penalty():
    def compute_penalized_loss(logits, **kwargs):
        return transformers.loss.loss_utils.ForCausalLMLoss(logits, **kwargs) + 1e-6 * logits.square().mean()

    model = build_llama()
    model.loss_function = compute_penalized_loss
    return model


class LogitReadingTrainer(DIHCLTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs, num_items_in_batch=num_items_in_batch)
        assert outputs.logits.shape[:2] == inputs["input_ids"].shape
        return outputs.loss


def train_frozen(tmp_path, trainer_class, build_model, trainer_kwargs=None, **settings):
    """Return the trainer, its gradients, and the number of columns without logits in its last pass."""
    torch.manual_seed(0)
    model, recorder, widths = build_model(), GradientRecorder(), {}
    for name, layer in {"input": model.get_input_embeddings(), "output": model.get_output_embeddings()}.items():
        layer.register_forward_hook(lambda module, args, output, name=name: widths.update({name: output.shape[1]}))
    args = build_arguments(tmp_path, num_train_epochs=1, **FROZEN_SETTINGS | settings)
    rows = build_completion_rows()
    trainer = trainer_class(model, args, collate_rows, rows, callbacks=[recorder], **trainer_kwargs or {})
    trainer.train()
    return trainer, recorder.steps, widths["input"] - widths["output"]


@pytest.mark.parametrize("has_groups", [False, True])
@pytest.mark.parametrize(
    ("build_model", "settings", "is_trimmed"),
    [
        (build_llama, {}, True),
        (build_llama, {"gradient_accumulation_steps": 2}, True),
        (build_llama, {"per_device_train_batch_size": 1}, True),
        (build_llama, {"activation_checkpointing": True}, True),
        (build_gpt2, {}, True),
        (build_lora_model, {}, True),
        (build_prompt_tuned_model, {}, False),
        (build_model_with_logit_penalty, {}, False),
        (build_llama, {"label_smoothing_factor": 0.1}, False),
    ],
)
def test_gradient_is_trainers(tmp_path, monkeypatch, build_model, settings, is_trimmed, has_groups):
    if has_groups:
        monkeypatch.setattr(cost_model, "CPU_OVERHEADS", cost_model.DeviceOverheads(1, 0, 0, 1))
    _, expected, _ = train_frozen(tmp_path, transformers.Trainer, build_model, **settings)
    _, actual, trimmed_count = train_frozen(tmp_path, DIHCLTrainer, build_model, **settings)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-5, equal_nan=True)
    assert (trimmed_count == PROMPT_LENGTH - 1) == is_trimmed


def test_overridden_loss_gets_every_logit(tmp_path):
    assert train_frozen(tmp_path, LogitReadingTrainer, build_llama)[2] == 0


def test_table_is_that_of_the_whole_logits(tmp_path):
    tables = []
    for config in (DIHCLConfig(), DIHCLConfig(trim_padding=False)):
        trainer, _, trimmed_count = train_frozen(tmp_path, DIHCLTrainer, build_llama, {"dihcl_config": config})
        assert bool(trimmed_count) == config.trim_padding
        tables.append(trainer.hardness_table().select_columns(["last_loss", "dih", "worst_position"]).to_dict())
    for name, expected in tables[1].items():
        assert tables[0][name] == pytest.approx(expected, rel=1e-4)


def test_run_resumes_exactly(tmp_path):
    def run(checkpoint=None):
        torch.manual_seed(0)
        model, args = build_llama(), build_arguments(tmp_path, save_strategy="steps", save_steps=1, num_train_epochs=3)
        config = DIHCLConfig(budget=0.7)
        DIHCLTrainer(model, args, collate_rows, build_completion_rows(), dihcl_config=config).train(checkpoint)
        return flatten_weights(model)

    expected = run()
    for step in (1, 7):
        assert torch.equal(run(tmp_path / f"checkpoint-{step}"), expected)
