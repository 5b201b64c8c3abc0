"""`DIHCLMixin` on the trainers of TRL and sentence-transformers, with no `row_loss_func`."""

import numpy as np
import peft
import pytest
import sentence_transformers as st
import torch
import transformers as hf
import trl
from datasets import Dataset
from sentence_transformers.sentence_transformer import losses as embedding_losses
from sentence_transformers.sentence_transformer.modules import StaticEmbedding

from hf_dihcl import DIHCLConfig, DIHCLMixin
from hf_dihcl.sampling import cost_model
from toys import FROZEN_SETTINGS, GradientRecorder, build_arguments, flatten_weights
from weighted_steps import FIRST_ROWS_CONFIG, WEIGHTS
from zoo import SMALL_SIZES, build_llama, build_tokenizer

CHAT_TEMPLATE = (
    "{% for message in messages %}{% if message.role == 'assistant' %}{% generation %}{{ message.content }} 2 "
    "{% endgeneration %}{% else %}{{ message.content }} {% endif %}{% endfor %}"
)
CASES = {
    "sft": ("SFT", {}),  # its default loss is the chunked one
    "dft": ("SFT", {"loss_type": "dft"}),
    "padding-free": ("SFT", {"padding_free": True, "max_length": None}),
    "assistant-only": ("SFT", {"assistant_only_loss": True}),
    "lora": ("SFT", {}),
    "dpo": ("DPO", {}),
    "dpo with stored references": ("DPO", {"precompute_ref_log_probs": True}),
    "length-desensitized dpo": ("DPO", {"ld_alpha": 0.3}),
    "reward": ("Reward", {"center_rewards_coefficient": 0.1}),
    "unpaired apo": ("KTO", {"loss_type": "apo_zero_unpaired"}),
    "kto": ("KTO", {}),
    "sorted dpo": ("DPO", {"loss_type": "aot"}),
}
SEPARABLE_CASES = list(CASES)[:-2]


def generate_texts(row_count, seed):
    rng = np.random.default_rng(seed)
    return ["".join(f" {token}" for token in rng.integers(3, 20, rng.integers(2, 16))) for _ in range(row_count)]


def build_rows(name, row_count):
    prompts, first, second = (generate_texts(row_count, seed) for seed in range(3))
    chats = [
        [{"role": "user", "content": x}, {"role": "assistant", "content": y}]
        for x, y in zip(prompts, first, strict=True)
    ]
    columns = {
        "SFT": {"messages": chats} if name == "assistant-only" else {"text": first},
        "KTO": {"prompt": prompts, "completion": first, "label": [row % 3 == 1 for row in range(row_count)]},
    }
    return Dataset.from_dict(columns.get(CASES[name][0], {"prompt": prompts, "chosen": first, "rejected": second}))


def train_case(tmp_path, name, config=None, row_count=8, **settings):
    """Return the trainer, which is TRL's own if `config` is None, and the gradient of each step."""
    kind, case_settings = CASES[name]
    trainer_class, recorder, tokenizer = getattr(trl, f"{kind}Trainer"), GradientRecorder(), build_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE
    torch.manual_seed(0)
    kwargs = {"model": build_llama()} | ({"ref_model": build_llama()} if kind in ("DPO", "KTO") else {})
    if kind == "Reward":
        model_config = hf.LlamaConfig(vocab_size=20, num_labels=1, initializer_range=0.3, **SMALL_SIZES)
        kwargs["model"] = hf.LlamaForSequenceClassification(model_config)
    if name == "lora":
        kwargs["peft_config"] = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    if config is not None:
        trainer_class, kwargs["dihcl_config"] = type("Mixed", (DIHCLMixin, trainer_class), {}), DIHCLConfig(**config)
    settings = FROZEN_SETTINGS | {"bf16": False, "logging_steps": 1, "num_train_epochs": 1} | case_settings | settings
    args = build_arguments(tmp_path, getattr(trl, f"{kind}Config"), **settings)
    rows = build_rows(name, row_count)
    trainer = trainer_class(args=args, train_dataset=rows, processing_class=tokenizer, callbacks=[recorder], **kwargs)
    trainer.train()
    return trainer, torch.stack(recorder.steps)


def get_logs(trainer):
    return [log for log in trainer.state.log_history if "loss" in log]


@pytest.mark.parametrize("name", CASES)
def test_full_budget_gives_the_plain_trainers_weights_and_logs(tmp_path, name):
    plain, mixed = (train_case(tmp_path, name, config, learning_rate=0.1)[0] for config in (None, {"budget": 1}))
    assert torch.equal(flatten_weights(mixed.model), flatten_weights(plain.model))
    for actual, expected in zip(get_logs(mixed), get_logs(plain), strict=True):
        assert {key: actual[key] for key in expected} == expected
    assert mixed.hardness_table()["visits"][:] == [1] * 8


@pytest.mark.parametrize("name", SEPARABLE_CASES)
def test_row_loss_and_weighted_gradient_equal_those_of_single_rows(tmp_path, name):
    single, gradients = train_case(tmp_path, name, per_device_train_batch_size=1)
    mixed, mixed_gradients = train_case(tmp_path, name, FIRST_ROWS_CONFIG, num_train_epochs=2)
    expected_losses = [log["loss"] for log in get_logs(single)]
    if CASES[name][0] == "KTO":  # it shuffles its dataset, and the table has the user's order
        loss_by_prompt = dict(zip(single.train_dataset["prompt"], expected_losses, strict=True))
        expected_losses = [loss_by_prompt[prompt] for prompt in build_rows(name, 8)["prompt"]]
    assert mixed.hardness_table()["last_loss"][:] == pytest.approx(expected_losses, rel=1e-3, abs=1e-5)
    counts = torch.ones(4)
    if CASES[name][0] == "SFT":
        labels = [single.data_collator([single.train_dataset[row]])["labels"] for row in range(4)]
        counts = torch.stack([each[0, 1:].ne(-100).sum() for each in labels])
    expected = (WEIGHTS * counts) @ gradients[:4] / counts.sum()
    torch.testing.assert_close(mixed_gradients[-1], expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", [name for name in SEPARABLE_CASES if name != "padding-free"])
def test_length_groups_keep_the_gradient_and_the_logged_metrics(tmp_path, monkeypatch, name):
    monkeypatch.setattr(cost_model, "CPU_OVERHEADS", cost_model.DeviceOverheads(1, 0, 0, 1))
    (plain, expected_gradients), (mixed, gradients) = (
        train_case(tmp_path, name, config, 48, per_device_train_batch_size=8) for config in (None, {"min_share": 1})
    )
    assert mixed.state.log_history[-1]["dihcl/trimmed_padding_share"] > 0.05
    torch.testing.assert_close(gradients, expected_gradients, rtol=1e-3, atol=1e-5)
    for actual, expected in zip(get_logs(mixed), get_logs(plain), strict=True):
        assert {key: actual[key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)


def test_logged_accuracy_is_not_that_of_the_hard_rows(tmp_path):
    settings = {"row_count": 512, "num_train_epochs": 3, "per_device_train_batch_size": 64, "logging_strategy": "epoch"}
    expected = get_logs(train_case(tmp_path, "reward", **settings | {"num_train_epochs": 1})[0])[0]
    logs = get_logs(train_case(tmp_path, "reward", {"budget": 0.55, "warm_epochs": 1}, **settings)[0])[1:]
    assert np.mean([log["accuracy"] for log in logs]) == pytest.approx(expected["accuracy"], abs=0.06)
    assert np.mean([log["margin"] for log in logs]) == pytest.approx(expected["margin"], abs=0.15)


@pytest.mark.parametrize("name", ["kto", "sorted dpo"])
def test_batches_are_kept_where_a_rows_loss_depends_on_the_batch(tmp_path, caplog, name):
    mixed, _ = train_case(tmp_path, name, {}, 16, num_train_epochs=3)
    assert mixed.hardness_table()["visits"][:] == [3] * 16
    assert "the loss depends on the other rows of each batch" in caplog.text


def train_embedding_model(tmp_path, loss_name, is_mixed):
    torch.manual_seed(0)
    model = st.SentenceTransformer(modules=[StaticEmbedding(build_tokenizer(), embedding_dim=6)], device="cpu")
    columns = {"first": generate_texts(16, 0), "second": generate_texts(16, 1)}
    columns |= {} if "Negatives" in loss_name else {"score": np.linspace(0, 1, 16)}
    trainer_class = st.SentenceTransformerTrainer
    trainer = (type("Mixed", (DIHCLMixin, trainer_class), {}) if is_mixed else trainer_class)(
        model=model,
        args=build_arguments(tmp_path, st.SentenceTransformerTrainingArguments, num_train_epochs=3, learning_rate=1e-3),
        train_dataset=Dataset.from_dict(columns),
        loss=getattr(embedding_losses, loss_name)(model),
    )
    trainer.train()
    return trainer


@pytest.mark.parametrize("loss_name", ["MultipleNegativesRankingLoss", "CoSENTLoss"])
def test_in_batch_negatives_keep_the_users_batches(tmp_path, caplog, loss_name):
    plain, mixed = (train_embedding_model(tmp_path, loss_name, is_mixed) for is_mixed in (False, True))
    assert torch.equal(flatten_weights(mixed.model), flatten_weights(plain.model))
    assert mixed.hardness_table()["visits"][:] == [3] * 16
    assert "the loss depends on the other rows of each batch" in caplog.text


def test_similarity_loss_is_split_into_pairs(tmp_path):
    trainer = train_embedding_model(tmp_path, "CosineSimilarityLoss", is_mixed=True)
    first, second = (trainer.model.encode(generate_texts(16, seed), normalize_embeddings=True) for seed in (0, 1))
    expected = ((first * second).sum(1) - np.linspace(0, 1, 16)) ** 2
    assert trainer.hardness_table()["last_loss"][:] == pytest.approx(expected, abs=0.02)
