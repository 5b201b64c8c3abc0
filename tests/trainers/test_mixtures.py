"""The default syllabus: its priors, its sources of tasks, its targets, and other trainers as its base."""

import json
from collections import Counter
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
import trl
from datasets import Dataset
from safetensors.numpy import load_file
from sklearn.datasets import load_digits

from digit_tasks import build_digit_rows, build_named_rows, train_digits, train_syllabus
from hf_dihcl import DIHCLConfig, DIHCLMixin, DIHCLTrainer, SyllabusConfig, SyllabusMixin, SyllabusTrainer
from hf_dihcl.report import build_report, plot_task_losses
from jobs import preload_fork_server
from toys import (
    Net,
    assert_same_table,
    build_arguments,
    build_dataset,
    build_syllabus_trainer,
    build_tasks,
    build_trainer,
    flatten_weights,
)
from zoo import build_llama, build_t5, build_text_rows, build_tokenizer, collate_rows


def count_task_rows(trainer):
    return Counter("abc"[row // 100] for row in chain.from_iterable(trainer.model.batch_indices))


@pytest.mark.parametrize("target_task", [None, "digits"])
def test_noise_and_shuffled_labels_fall_to_their_floor(tmp_path, target_task):
    (pixels, labels), rng = load_digits(return_X_y=True), np.random.default_rng(1)
    tasks = {
        "noise": build_digit_rows(rng.random(pixels.shape) * 16, rng.integers(10, size=len(labels))),
        "shuffled": build_digit_rows(pixels, rng.permutation(labels)),
        "digits": build_digit_rows(pixels, labels),
    }
    trainer = train_digits(tmp_path, tasks, {"target_task": target_task, "min_task_probability": 0.03})
    assert trainer.syllabus() == pytest.approx({"noise": 0.03, "shuffled": 0.03, "digits": 0.94}, abs=0.01)
    assert trainer.task_scheduler.get_mean_policy()["digits"] > 0.5


def test_target_dataset_selects_the_task_like_it_and_is_never_trained_on(tmp_path):
    pixels, labels = load_digits(return_X_y=True)
    rows = build_digit_rows(pixels, labels)
    tasks = {"consistent": rows[:800], "relabelled": build_digit_rows(pixels[800:1600], (labels[800:1600] + 1) % 10)}
    trainer = train_digits(tmp_path, tasks, None, {"target_dataset": rows[1600:]}, max_steps=200)
    assert trainer.task_scheduler.get_mean_policy()["consistent"] > 0.75
    tasks = build_tasks()
    trainer = train_syllabus(tmp_path, None, None, tasks, {"target_dataset": tasks.pop("b")}, max_steps=40)
    assert count_task_rows(trainer).keys() == {"a", "c"}


def test_small_task_is_not_repeated_more_than_a_few_times_and_epochs_are_logged(tmp_path):
    rows = build_dataset(320)
    tasks = {"a": rows.select(range(100)), "b": rows.select(range(100, 108)), "c": rows.select(range(200, 300))}
    trainer = train_syllabus(tmp_path, data=tasks, max_steps=104, logging_steps=104)
    counts, log = count_task_rows(trainer), trainer.state.log_history[0]
    assert counts["b"] <= 0.17 * counts.total()
    assert {name: log[f"syllabus_epochs/{name}"] for name in tasks} == {x: counts[x] / len(tasks[x]) for x in tasks}


@pytest.mark.parametrize("is_streamed", [False, True])
def test_held_out_rows_are_trained_on_after_the_last_measurement(tmp_path, is_streamed):
    rows = build_dataset(200)
    tasks = {"a": rows.select(range(80)), "b": rows.select(range(100, 180))}
    tasks = {name: each.to_iterable_dataset() if is_streamed else each for name, each in tasks.items()}
    batches = train_syllabus(tmp_path, {"mix_tasks": True}, data=tasks, max_steps=100).model.batch_indices
    assert len(set(chain(*batches[:80]))) == 160 - 2 * 8 and len(set(chain(*batches))) == 160


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"task_prior": "proportional"}, [120, 68, 12]),
        ({"task_prior": "uniform"}, [200 / 3] * 3),
        ({"task_prior": {"c": 1, "b": 0, "a": 9}, "prior_temperature": 2}, [150, 0, 50]),
        ({"task_prior": '{"a": 3, "b": 0, "c": 1}', "min_task_probability": 0.2}, [120, 40, 40]),
    ],
)
def test_fixed_mixture_follows_its_prior_to_within_a_row(tmp_path, config, expected):
    trainer = train_syllabus(tmp_path, {"signal": "fixed", "mix_tasks": True, **config}, max_steps=50)
    assert [count_task_rows(trainer)[name] for name in "abc"] == pytest.approx(expected, abs=1)


def test_mean_mixture_is_saved_and_starts_another_run(tmp_path):
    first = train_syllabus(tmp_path / "first", max_steps=40, logging_steps=1)
    saved = json.loads((tmp_path / "first" / "task_mixture.json").read_text())["weights"]
    logs = first.state.log_history[:-1]
    assert saved == pytest.approx({x: np.mean([log[f"syllabus/{x}"] for log in logs]) for x in "abc"})
    assert build_syllabus_trainer(tmp_path, {"task_prior": tmp_path / "first"}).syllabus() == pytest.approx(saved)


@pytest.mark.parametrize("kind", ["strings", "class labels", "stream"])
def test_column_names_the_tasks_and_batches_are_mixed(tmp_path, kind):
    rows = build_named_rows()
    rows = {"class labels": rows.class_encode_column("source"), "stream": rows.to_iterable_dataset()}.get(kind, rows)
    trainer = train_syllabus(
        tmp_path, {"task_column": "source", "signal": "fixed", "task_prior": {"a": 3, "b": 1}}, data=rows
    )
    assert [sum(row < 100 for row in batch) for batch in trainer.model.batch_indices] == [3] * 12


@pytest.mark.parametrize("worker_count", [0, 1])
def test_new_weights_reach_streams_in_the_same_step(tmp_path, worker_count):
    preload_fork_server()
    rows = build_named_rows()
    tasks = {"a": rows.filter(lambda row: row["source"] == "a").to_iterable_dataset(), "b": build_tasks()["b"]}
    settings = {"max_steps": 6, "dataloader_num_workers": worker_count}
    trainer = build_syllabus_trainer(tmp_path, {"mix_tasks": True, "exploration": 1e-9}, data=tasks, **settings)

    class SwitchCallback(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            trainer.task_scheduler.held_out.state.weights = np.eye(2)[state.global_step % 2]

    trainer.add_callback(SwitchCallback())
    trainer.train()
    assert {row // 100 for row in trainer.model.batch_indices[5]} == {1}


def test_tasks_share_batches_only_if_no_code_of_the_users_could_mind(tmp_path):
    tasks = {name: build_text_rows(lambda ids: ids, 16) for name in "ab"}
    for collator, expected in ((hf.DataCollatorForSeq2Seq(build_tokenizer()), True), (collate_rows, False)):
        trainer = train_syllabus(tmp_path, None, build_llama(), tasks, {"data_collator": collator}, max_steps=1)
        assert (trainer.task_scheduler.state.step_counts.max() < 1) == expected


@pytest.mark.parametrize("signal", [None, "pg"])
@pytest.mark.parametrize("strategy", ["random", "sequential", "group_by_length", "batch_rebalance"])
def test_every_sampling_strategy_trains(tmp_path, signal, strategy):
    tasks = {name: build_text_rows(lambda ids: ids, 16) for name in "ab"}
    settings = {"train_sampling_strategy": strategy, "gradient_accumulation_steps": 2, "logging_steps": 1}
    trainer = train_syllabus(
        tmp_path, {"signal": signal}, build_llama(), tasks, {"data_collator": collate_rows}, **settings
    )
    assert trainer.state.log_history[-2]["loss"] < trainer.state.log_history[0]["loss"]


def test_changed_stream_is_noticed_on_resuming(tmp_path):
    def build_streams(seed):
        rows = build_dataset(400)
        order = [*range(70), *np.random.default_rng(seed).permutation(np.arange(70, 400))]
        return {"a": rows.select(order).to_iterable_dataset()}

    train_syllabus(tmp_path, data=build_streams(0), max_steps=30, save_strategy="steps", save_steps=25)
    with pytest.raises(ValueError, match="another row at position 100"):
        build_syllabus_trainer(tmp_path, data=build_streams(1), max_steps=30).train(tmp_path / "checkpoint-25")


def test_seq2seq_trainer_generates_for_each_task(tmp_path):
    tasks = {name: build_text_rows(lambda ids: ids[:3], 16) for name in "ab"}
    trainer = type("Mixed", (SyllabusMixin, hf.Seq2SeqTrainer), {})(
        build_t5(),
        build_arguments(tmp_path, hf.Seq2SeqTrainingArguments, predict_with_generate=True),
        collate_rows,
        tasks,
        tasks,
        compute_metrics=lambda prediction: {"is_generated": prediction.predictions.dtype.kind == "i"},
    )
    trainer.train()
    metrics = trainer.evaluate()
    assert metrics["eval_a_is_generated"] and metrics["eval_b_is_generated"] and "eval_loss" in metrics


@pytest.mark.parametrize("mixins", [(SyllabusMixin,), (SyllabusMixin, DIHCLMixin), (DIHCLMixin, SyllabusMixin)])
@pytest.mark.parametrize("packing", [False, True])
def test_sft_trainer_prepares_each_task_in_its_own_format(tmp_path, mixins, packing):
    tasks = {
        "text": Dataset.from_dict({"text": ["3 4 5 6"] * 32}),
        "answers": Dataset.from_dict({"prompt": ["7 7"] * 32, "completion": [" 9 8"] * 32}),
    }
    model, labels = build_llama(), []
    settings = {"bf16": False, "packing": packing, "max_length": 10, "logging_steps": 1}
    trainer = type("Mixed", (*mixins, trl.SFTTrainer), {})(
        model=model,
        args=build_arguments(tmp_path, trl.SFTConfig, **settings),
        train_dataset=tasks,
        target_dataset=tasks["answers"].take(4),
        processing_class=build_tokenizer(),
    )
    model.register_forward_pre_hook(lambda _, args, kwargs: labels.append(kwargs["labels"].flatten()), with_kwargs=True)
    trainer.train()
    assert set(torch.cat(labels).tolist()) - {-100, 3} >= {4, 5, 6, 8, 9} and 7 not in torch.cat(labels)
    assert trainer.task_scheduler.get_mean_policy()["answers"] > 0.5 and not trainer._metrics["eval"]
    assert {"mean_token_accuracy", "syllabus/text"} <= trainer.state.log_history[0].keys()


@pytest.mark.parametrize(
    "bases", [(SyllabusMixin, DIHCLMixin, hf.Trainer), (SyllabusMixin, DIHCLTrainer), (DIHCLMixin, SyllabusTrainer)]
)
def test_syllabus_chooses_the_tasks_and_hardness_the_rows(tmp_path, bases):
    def train_combined(name, checkpoint=None, **saving):
        trainer = type("Mixed", bases, {})(
            model=Net(dropout=0.2),
            args=build_arguments(tmp_path / name, per_device_train_batch_size=8, **saving),
            train_dataset=build_named_rows(),
            syllabus_config=SyllabusConfig(task_column="source", task_prior={"a": 4, "b": 1}),
            dihcl_config=DIHCLConfig(budget=0.6),
        )
        trainer.train(checkpoint)
        return trainer

    trainer = train_combined("run", save_strategy="steps", save_steps=15)
    table, counts = trainer.hardness_table(), Counter(chain(*trainer.model.batch_indices))
    assert table["visits"][:] == [counts[int(x[0])] for x in build_named_rows()["x"]]
    assert table["task"][:] == build_named_rows()["source"][:]
    assert counts.total() == pytest.approx(0.6 * 800, abs=8)
    assert 0.65 < count_task_rows(trainer)["a"] / counts.total() < 0.9
    for step in (15, 45, 75):
        resumed = train_combined("resumed", tmp_path / "run" / f"checkpoint-{step}")
        assert torch.equal(flatten_weights(resumed.model), flatten_weights(trainer.model))
        assert_same_table(resumed.hardness_table(), table)
    if bases[1] is DIHCLTrainer:
        page, lines = build_report(tmp_path / "run").html, plot_task_losses(tmp_path / "run").axes[0].lines
        assert "Hardness report" in page and "Each task's loss" in page
        np.testing.assert_equal([line.get_ydata() for line in lines], trainer.task_scheduler.held_out.losses.T)


@pytest.mark.parametrize("name", ["mixture-checkpoint-7", "combined-checkpoint-23"])
def test_stored_checkpoint_resumes_with_its_held_out_losses(tmp_path, name):
    checkpoint = Path(__file__).parents[1] / "fixtures" / "format-5" / name
    stored = {key.removeprefix("syllabus."): x for key, x in load_file(checkpoint / "_dihcl_state.safetensors").items()}
    if name.startswith("mixture"):
        trainer = build_syllabus_trainer(tmp_path, {"target_task": "a", "mix_tasks": True})
    else:
        combined_class = type("Mixed", (SyllabusMixin, DIHCLTrainer), {})
        trainer = build_trainer(tmp_path, data=build_tasks(), trainer_class=combined_class)
    trainer.train(checkpoint)
    state, stored_step = trainer.task_scheduler.held_out.state, int(name.split("-")[-1])
    assert 0 < len(trainer.model.batch_indices) <= trainer.state.max_steps - stored_step
    assert trainer.state.global_step == trainer.state.max_steps and len(state.steps) > len(stored["held_out.steps"])
    np.testing.assert_equal(state.losses[: len(stored["held_out.losses"])], stored["held_out.losses"])
