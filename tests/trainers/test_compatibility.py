"""Compatibility with `Trainer` subclasses, PEFT and built-in `Trainer` features."""

import numpy as np
import optuna
import peft
import pytest
import torch
import transformers as hf
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from hf_dihcl import DIHCLConfig, DIHCLMixin, DIHCLTrainer, load_hardness_table
from toys import (
    FROZEN_SETTINGS,
    GradientRecorder,
    Net,
    assert_same_table,
    build_arguments,
    build_dataset,
    build_trainer,
    flatten_weights,
    train_trainer,
)
from weighted_steps import FIRST_ROWS_CONFIG, assert_weighted_step, train_frozen
from zoo import (
    MODELS,
    build_gpt2,
    build_llama,
    build_t5,
    build_text_rows,
    build_tokenizer,
    collate_rows,
    count_shifted_labels,
)


def test_seq2seq_trainer_generates_during_evaluation(tmp_path):
    class DIHCLSeq2SeqTrainer(DIHCLMixin, hf.Seq2SeqTrainer):
        pass

    settings = {"predict_with_generate": True, "eval_strategy": "epoch"}
    rows = build_text_rows(lambda ids: ids[:5], 40)
    trainer = DIHCLSeq2SeqTrainer(
        model=build_t5(),
        args=build_arguments(tmp_path, hf.Seq2SeqTrainingArguments, **settings),
        train_dataset=rows,
        eval_dataset=rows[:4],
        data_collator=collate_rows,
        compute_metrics=lambda eval_prediction: {"generated": eval_prediction.predictions.dtype.kind == "i"},
        dihcl_config=DIHCLConfig(budget=0.6),
    )
    trainer.train()
    assert [log["eval_generated"] for log in trainer.state.log_history if "eval_loss" in log] == [True] * 4
    assert sum(trainer.hardness_table()["visits"]) == 96


class DIHCLSFTTrainer(DIHCLMixin, SFTTrainer):
    pass


def train_sft_trainer(tmp_path, model, rows, config, **settings):
    recorder = GradientRecorder()
    trainer = DIHCLSFTTrainer(
        model=model,
        args=build_arguments(tmp_path, SFTConfig, bf16=False, num_train_epochs=2, **FROZEN_SETTINGS | settings),
        train_dataset=Dataset.from_list(rows).remove_columns("labels"),
        processing_class=build_tokenizer(),
        callbacks=[recorder],
        dihcl_config=DIHCLConfig(**config),
    )
    trainer.train()
    return trainer, (torch.tensor(trainer.hardness_table()["last_loss"][:]), recorder.steps[-1])


@pytest.mark.parametrize("settings", [{}, {"padding_free": True, "max_length": None}])
def test_sft_trainer(tmp_path, settings):
    model, rows = build_llama(), build_text_rows(lambda ids: ids)
    trainer, result = train_sft_trainer(tmp_path, model, rows, FIRST_ROWS_CONFIG, logging_steps=1, **settings)
    assert_weighted_step(
        result, model, [model(**collate_rows([row])).loss for row in rows], [count_shifted_labels(row) for row in rows]
    )
    assert {"mean_token_accuracy", "dihcl/subset_size"} <= trainer.state.log_history[0].keys()


def test_sft_trainer_with_packing_scores_each_pack(tmp_path):
    model = build_llama()
    trainer, (losses, _) = train_sft_trainer(
        tmp_path, model, build_text_rows(lambda ids: ids, 24), {"budget": 1}, packing=True, max_length=16
    )
    for pack, loss in zip(trainer.train_dataset, losses, strict=True):
        sequences = torch.tensor(pack["input_ids"]).split(pack["seq_lengths"])
        loss_sum = sum(
            model(sequence[None], labels=sequence[None]).loss * (len(sequence) - 1) for sequence in sequences
        )
        assert loss == pytest.approx(loss_sum.item() / (len(pack["input_ids"]) - len(sequences)), rel=1e-4)


@pytest.mark.parametrize(
    "adapter",
    [
        peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
    ids=["lora", "prompt tuning"],
)
def test_peft(tmp_path, adapter):
    model, rows = peft.get_peft_model(build_llama(), adapter), build_text_rows(lambda ids: ids)
    result = train_frozen(tmp_path, model, rows)
    # With prompt tuning, the first token also has a loss term, which `num_items_in_batch` does not count.
    term_counts = [count_shifted_labels(row) + adapter.is_prompt_learning for row in rows]
    scale = sum(term_counts[:4]) / sum(map(count_shifted_labels, rows[:4]))
    assert_weighted_step(
        (result[0], result[1] / scale), model, [model(**collate_rows([row])).loss for row in rows], term_counts
    )


def test_gradient_checkpointing(tmp_path):
    model, rows, count_terms = MODELS["causal language model"]()
    result = train_frozen(tmp_path, model, rows, activation_checkpointing=True)
    assert model.is_activation_checkpointing
    assert_weighted_step(
        result, model, [model(**collate_rows([row])).loss for row in rows], [count_terms(row) for row in rows]
    )


def test_torch_compile(tmp_path):
    model, rows = (
        build_gpt2(),
        [{"input_ids": ids, "labels": [-100, *ids[1:]]} for ids in torch.randint(1, 20, (8, 6)).tolist()],
    )
    result = train_frozen(tmp_path, model, rows, torch_compile_backend="aot_eager")
    assert_weighted_step(result, model, [model(**collate_rows([row])).loss for row in rows])


def test_group_by_length_groups_the_subset(tmp_path):
    batch_lengths = []

    def collate_and_record_lengths(rows):
        batch_lengths.append([len(row["input_ids"]) for row in rows])
        return collate_rows(rows)

    rows = build_text_rows(lambda ids: ids, 200)
    trainer = train_trainer(
        tmp_path,
        {},
        build_gpt2(),
        rows,
        trainer_kwargs={"data_collator": collate_and_record_lengths},
        train_sampling_strategy="group_by_length",
    )
    batch_lengths = batch_lengths[-120:]  # the earlier calls probe the collator
    assert sum(trainer.hardness_table()["visits"]) == sum(map(len, batch_lengths)) == 480
    assert np.mean([np.ptp(lengths) for lengths in batch_lengths[50:]]) < 1.2  # random batches give about 2.9


def test_early_stopping_and_load_best_model_at_end(tmp_path):
    losses = iter([3, 1, 2, 2, 2, 2])
    trainer_kwargs = {"eval_dataset": build_dataset(8), "callbacks": [hf.EarlyStoppingCallback(2)]}
    trainer = train_trainer(
        tmp_path,
        trainer_kwargs=trainer_kwargs | {"compute_metrics": lambda eval_prediction: {"scripted_loss": next(losses)}},
        num_train_epochs=6,
        eval_strategy="epoch",
        save_strategy="epoch",
        load_best_model_at_end=True,
        metric_for_best_model="scripted_loss",
    )
    assert trainer.state.epoch == 4
    best_trainer = build_trainer(tmp_path / "best", model=Net(seed=5))
    best_trainer._load_from_checkpoint(trainer.state.best_model_checkpoint)
    assert torch.equal(flatten_weights(trainer.model), flatten_weights(best_trainer.model))
    assert max(load_hardness_table(trainer.state.best_model_checkpoint)["visits"]) == 2
    assert sum(trainer.hardness_table()["visits"]) == sum(map(len, trainer.model.batch_indices))


def test_auto_find_batch_size_rebuilds_the_plan(tmp_path):
    class MemoryLimitedNet(Net):
        def forward(self, x, labels):
            if len(x) > 8:
                raise RuntimeError("CUDA out of memory.")
            return super().forward(x, labels)

    trainer = train_trainer(
        tmp_path, model=MemoryLimitedNet(), per_device_train_batch_size=10, auto_find_batch_size=True
    )
    assert trainer.state.global_step == trainer.state.max_steps == 20
    assert sum(trainer.hardness_table()["visits"]) == pytest.approx(96, abs=4)  # merged steps have whole batches of 8


def test_train_twice_starts_a_new_curriculum(tmp_path):
    trainer = train_trainer(tmp_path, learning_rate=0.0)
    first_table = trainer.hardness_table()
    trainer.train()
    assert_same_table(trainer.hardness_table(), first_table)
    assert sum(map(len, trainer.model.batch_indices)) == 2 * 96


def test_hyperparameter_search_over_the_budget(tmp_path):
    trainer = DIHCLTrainer(
        model_init=lambda: Net(),
        args=build_arguments(tmp_path),
        train_dataset=build_dataset(),
        eval_dataset=build_dataset(8),
    )
    grid = {"budget": [0.5, 0.8], "learning_rate": [0.01]}
    visits = {}

    def compute_objective(metrics):
        visits[trainer.dihcl_config.budget] = sum(trainer.hardness_table()["visits"])
        return visits[trainer.dihcl_config.budget]

    best_run = trainer.hyperparameter_search(
        lambda trial: {name: trial.suggest_categorical(name, values) for name, values in grid.items()},
        compute_objective,
        n_trials=2,
        backend="optuna",
        sampler=optuna.samplers.GridSampler(grid),
    )
    assert visits == {0.5: 80, 0.8: 128}
    assert best_run.hyperparameters == {"budget": 0.5, "learning_rate": 0.01}
    assert trainer.args.learning_rate == 0.01 and not hasattr(trainer.args, "budget")
