from pathlib import Path

import pytest
import torch
from datasets import DatasetDict
from huggingface_hub import ModelCard
from transformers import EarlyStoppingCallback, HfArgumentParser, PreTrainedConfig

from hf_dihcl import SyllabusConfig, load_hardness_table
from hf_dihcl.cli.main import main
from hf_dihcl.report import plot_syllabus
from hf_dihcl.trainers.syllabus_trainer import get_padded_length
from jobs import collate_with_noise, preload_fork_server
from toys import Net, build_dataset, build_syllabus_trainer, build_tasks, build_trainer, flatten_weights


def build_streaming_tasks():
    return {**build_tasks(), "b": build_tasks()["b"].to_iterable_dataset(num_shards=2).shuffle(seed=0, buffer_size=4)}


def test_each_step_trains_on_one_task_and_each_task_is_read_in_whole_passes(tmp_path):
    trainer = build_syllabus_trainer(
        tmp_path, {"signal": "uniform"}, data=build_streaming_tasks(), max_steps=60, gradient_accumulation_steps=2
    )
    trainer.train()
    batch_indices = trainer.model.batch_indices
    steps = [first + second for first, second in zip(batch_indices[::2], batch_indices[1::2], strict=True)]
    assert len(steps) == 60 and all(len({row // 100 for row in step}) == 1 for step in steps)
    for task_index, size in enumerate([30, 17, 3]):
        rows = [row % 100 for step in steps for row in step if row // 100 == task_index]
        assert sorted(rows[:size]) == sorted(rows[size : 2 * size]) == list(range(size))
        assert size == 3 or rows[:size] != rows[size : 2 * size]
        assert len(rows) == 8 * trainer.task_scheduler.state.step_counts[task_index]


def test_an_epoch_is_as_many_rows_as_the_tasks_hold(tmp_path):
    trainer = build_syllabus_trainer(tmp_path, data=DatasetDict(build_tasks()), max_steps=-1, num_train_epochs=2)
    trainer.train()
    assert (trainer.state.global_step, trainer.state.epoch, trainer.lr_scheduler.get_last_lr()[0]) == (26, 2, 0)


def test_the_default_learns_to_leave_a_task_that_harms_the_target(tmp_path):
    harmful = build_dataset(200).map(lambda row: {"labels": (row["labels"] + 1) % 3})
    data = {"target": build_dataset(200), "harmful": harmful}
    trainer = build_syllabus_trainer(
        tmp_path,
        {"target_task": "target"},
        data=data,
        max_steps=500,
        learning_rate=0.01,
        optim="sgd",
        logging_steps=500,
    )
    assert trainer.syllabus() == {"target": 0.5, "harmful": 0.5}
    trainer.train()
    assert trainer.state.log_history[0]["syllabus/target"] == trainer.syllabus()["target"]
    assert trainer.task_scheduler.state.step_counts[0] > 400


def test_the_target_baseline_and_a_single_task(tmp_path):
    for config, data in [({"signal": "target", "target_task": "b"}, build_tasks()), ({}, {"b": build_tasks()["b"]})]:
        trainer = build_syllabus_trainer(tmp_path, config, data=data)
        trainer.train()
        assert {row // 100 for batch in trainer.model.batch_indices for row in batch} == {1}
        assert trainer.syllabus()["b"] == 1


@pytest.mark.parametrize("target", [None, "b"])
def test_evaluation_is_per_task_with_one_metric_for_early_stopping(tmp_path, target):
    trainer_kwargs = {"eval_dataset": build_tasks(), "callbacks": [EarlyStoppingCallback(1, 100)]}
    settings = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}
    trainer = build_syllabus_trainer(tmp_path, {"target_task": target}, trainer_kwargs=trainer_kwargs, **settings)
    trainer.train()
    actual = trainer.evaluate()
    losses = [actual[f"eval_{name}_loss"] for name in target or "abc"]
    assert actual["eval_loss"] == pytest.approx(sum(losses) / len(losses))
    assert trainer.state.global_step == 4


@pytest.mark.parametrize(
    ("signal", "data", "settings"),
    [
        ("mpg", build_streaming_tasks, {"gradient_accumulation_steps": 2}),
        ("vcg", build_tasks, {"max_steps": -1, "num_train_epochs": 2, "per_device_train_batch_size": 10}),
        ("spg", build_streaming_tasks, {"dataloader_num_workers": 6, "max_steps": 5}),
        ("l2g", build_tasks, {"bf16": True}),
        ("held_out", build_streaming_tasks, {"gradient_accumulation_steps": 2}),
        ("held_out", build_streaming_tasks, {"dataloader_num_workers": 1, "max_steps": 4}),
        ("alignment", build_tasks, {}),
    ],
)
def test_resume_from_every_step_is_exact(tmp_path, signal, data, settings):
    preload_fork_server()

    def train_run(name, seed, checkpoint=None, **saving):
        config, trainer_kwargs = {"signal": signal, "score_every": 2}, {"data_collator": collate_with_noise}
        config |= {"held_out": {"mix_tasks": True}, "alignment": {"target_task": "a"}}.get(signal, {})
        trainer = build_syllabus_trainer(
            tmp_path / name, config, Net(0.3, seed), data(), trainer_kwargs, **settings, **saving
        )
        trainer.train(checkpoint)
        return trainer

    uninterrupted = train_run("uninterrupted", 0, save_strategy="steps", save_steps=1)
    scheduler = uninterrupted.task_scheduler
    assert scheduler.held_out or scheduler.bandit.state.round_count == uninterrupted.state.global_step // 2
    for step in range(1, uninterrupted.state.global_step + 1):
        resumed = train_run("resumed", 9, str(tmp_path / "uninterrupted" / f"checkpoint-{step}"))
        assert torch.equal(flatten_weights(resumed.model), flatten_weights(uninterrupted.model)), step
        assert resumed.syllabus() == uninterrupted.syllabus()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda output_directory: build_syllabus_trainer(output_directory, data={"a": build_tasks()["a"]}),
            "trained on the tasks",
        ),
        (
            lambda output_directory: build_syllabus_trainer(
                output_directory, data={**build_tasks(), "a": build_tasks()["a"].shuffle(seed=0)}
            ),
            "a had other values",
        ),
        (
            lambda output_directory: build_syllabus_trainer(output_directory, data=build_streaming_tasks()),
            "b had 17 rows, not a stream",
        ),
        (lambda output_directory: build_syllabus_trainer(output_directory, {"signal": "pg"}), "signal='held_out'"),
        (build_trainer, "comes from SyllabusTrainer"),
    ],
)
def test_resuming_as_another_run_is_refused(tmp_path, change, message):
    build_syllabus_trainer(tmp_path, save_strategy="steps", save_steps=5).train()
    with pytest.raises(ValueError, match=message):
        change(tmp_path).train(resume_from_checkpoint=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"data": {"a": build_dataset(), "b": []}}, "'b' has no rows"),
        (lambda: {"data": {"a": build_dataset().to_iterable_dataset().take(0)}}, "'a' has no rows"),
        (lambda: {"data": {"a": iter(build_dataset())}}, "only once"),
        (lambda: {"data": build_dataset()}, "dict of named tasks"),
        (lambda: {"data": build_streaming_tasks(), "max_steps": -1}, "Set max_steps"),
        (lambda: {"config": {"target_task": "z"}}, "none of the tasks"),
        (lambda: {"config": {"signal": "tpg"}}, "needs a target_task"),
        (lambda: {"config": {"signal": "vpg"}}, "signal must be one of"),
        (lambda: {"config": {"task_prior": {"a": 1}}}, "a weight for each of the tasks"),
        (lambda: {"config": {"task_prior": {"a": 1, "b": -1, "c": 1}}}, "weights of 0 or more"),
        (lambda: {"config": {"task_prior": "proportionate"}}, "is not the task_mixture.json"),
        (lambda: {"config": {"task_prior": "proportional"}, "data": build_streaming_tasks()}, "a stream has none"),
        (lambda: {"config": {"min_task_probability": 0.4}}, "above 1 / 3"),
        (lambda: {"config": {"task_column": "source"}, "data": build_dataset()}, "none of the dataset's columns"),
        (lambda: {"config": {"signal": "pg", "mix_tasks": True}}, "one task in each step"),
        (lambda: {"config": {"score_every": 0}}, "score_every must be"),
    ],
)
def test_bad_input_is_refused_before_training(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        build_syllabus_trainer(tmp_path, **options())


def test_settings_parse_and_the_preset_holds_the_papers_constants():
    (parsed,) = HfArgumentParser(SyllabusConfig).parse_args_into_dataclasses(
        ["--signal", "gvcg", "--score_every", "1", "--step_size", "0.001"]
    )
    assert parsed == SyllabusConfig.paper("gvcg")
    assert (parsed.exploration, parsed.bonus, parsed.l2_strength) == (0.05, 0, 1e-4)


def test_cost_is_the_padded_length():
    assert get_padded_length({"input_ids": torch.zeros(3, 7)}) == 7
    assert get_padded_length({"pixel_values": torch.zeros(2, 3, 8, 8)}) == 1


def test_the_card_and_the_report_show_the_syllabus_with_names_as_text(tmp_path):
    name, model = "<b>`$x^$`</b>\n## café", Net()
    model.config = PreTrainedConfig()
    trainer = build_syllabus_trainer(
        tmp_path, {"signal": "target", "target_task": name}, model, {name: build_dataset(), "other": build_dataset()}
    )
    trainer.train()
    trainer.create_model_card()
    card = ModelCard.load(tmp_path / "README.md")
    assert "hf-dihcl" in card.data.tags and "- `<b>'$x^$'</b>\\n## café`: `12`\n- `other`: `0`" in card.text
    assert plot_syllabus(tmp_path).axes[0].collections[0].get_array().tolist() == [[1] * 12, [0] * 12]
    main(["report", str(tmp_path)])
    assert "<td>&lt;b&gt;`$x^$`" in (tmp_path / "_dihcl_report.html").read_text(encoding="utf-8")
    with pytest.raises(ValueError, match="keeps no hardness"):
        load_hardness_table(tmp_path)


@pytest.mark.parametrize("version", [1, 2, 3, 4, 5, 6, 7])
def test_a_checkpoint_of_every_format_opens_and_resumes(tmp_path, version):
    stored = Path(__file__).parents[1] / "fixtures" / f"format-{version}" / "syllabus-checkpoint-7"
    resumed, uninterrupted = (build_syllabus_trainer(tmp_path, {"signal": "vcg", "score_every": 2}) for _ in range(2))
    resumed.train(str(stored))
    uninterrupted.train()
    assert resumed.model.batch_indices == uninterrupted.model.batch_indices[7:]
    assert resumed.syllabus() == pytest.approx(uninterrupted.syllabus(), abs=1e-3)


def test_task_name_with_an_undecodable_byte_trains(tmp_path):
    tasks = dict(zip(["caf\udce9", "b", "c"], build_tasks().values(), strict=True))
    trainer = build_syllabus_trainer(tmp_path, data=tasks, save_strategy="steps", save_steps=6)
    trainer.train()
    assert list(trainer.task_scheduler.tasks) == list(tasks) and trainer.state.global_step == 12


def test_scored_rows_are_still_trained_on(tmp_path):
    trainer = build_syllabus_trainer(tmp_path, {"signal": "spg", "score_every": 1}, max_steps=60)
    trainer.train()
    assert sorted([row for batch in trainer.model.batch_indices for row in batch if row < 100][:30]) == list(range(30))


def test_resumed_run_keeps_its_checkpoints_signal_if_none_is_set(tmp_path, caplog):
    stored = Path(__file__).parents[1] / "fixtures" / "format-2" / "syllabus-checkpoint-7"
    trainer = build_syllabus_trainer(tmp_path)
    assert trainer.train(str(stored)).global_step == 12
    assert trainer.task_scheduler.settings.signal_name == "vcg" and caplog.text.count("checkpoint's signal='vcg'") == 1
