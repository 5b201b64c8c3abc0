"""Tasks as users have them: in several formats, with other columns, and with rows that TRL drops."""

import pytest
import trl
from datasets import ClassLabel, Dataset

from digit_tasks import build_named_rows, train_syllabus
from hf_dihcl import DIHCLMixin, DIHCLTrainer, SyllabusConfig, SyllabusMixin
from toys import build_arguments, build_tasks, build_trainer
from zoo import build_llama, build_tokenizer

COMBINED_CLASS = type("Combined", (SyllabusMixin, DIHCLTrainer), {})
TEXTS = Dataset.from_dict({"text": ["3 4 5 6"] * 16})
ANSWERS = Dataset.from_dict({"prompt": ["7 7"] * 16, "completion": [" 9 8"] * 16})


def build_sft_trainer(tmp_path, mixins=(), settings=None, **kwargs):
    args = build_arguments(tmp_path, trl.SFTConfig, bf16=False, max_length=10, **settings or {})
    trainer_class = type("Mixed", (SyllabusMixin, *mixins, trl.SFTTrainer), {})
    return trainer_class(model=build_llama(), args=args, processing_class=build_tokenizer(), **kwargs)


def test_evaluation_sets_are_prepared_in_their_own_format_whatever_their_names(tmp_path):
    tasks = {"text": TEXTS, "answers": ANSWERS}
    trainer = build_sft_trainer(tmp_path, train_dataset=tasks, eval_dataset={"train": ANSWERS.take(3)})
    assert trainer.eval_dataset["train"]["labels"][:] == trainer.train_dataset["answers"]["labels"][:3]
    assert trainer.eval_dataset["train"][0]["labels"][0] == -100


@pytest.mark.parametrize("has_column", [False, True])
def test_table_keeps_the_users_indices_when_trl_drops_and_shuffles_rows(tmp_path, has_column):
    prompts, names = ["7 " * 12 if index == 2 else "7 7" for index in range(32)], ["a", "b"] * 16
    rows = Dataset.from_dict({"prompt": prompts, "completion": [" 9 8", " 5 5 5 5 5"] * 16, "source": names})
    tasks = {"a": rows.take(16).add_column("id", range(16)), "b": rows.skip(16).add_column("id", ["x"] * 16)}
    trainer = build_sft_trainer(
        tmp_path,
        [DIHCLMixin],
        {"shuffle_dataset": True, "learning_rate": 0.0},
        train_dataset=rows if has_column else tasks,
        syllabus_config=SyllabusConfig(task_column="source" if has_column else None, signal="fixed"),
    )
    trainer.train()
    table = trainer.hardness_table().to_pandas()
    assert table["task"].tolist() == (names if has_column else sorted(names))
    assert table.index[table["visits"] == 0].tolist() == [2]
    losses = table.drop(index=2).groupby(lambda index: index % 2)["last_loss"]
    assert losses.std().max() < 1e-5 < abs(losses.mean().diff().iloc[1])


def test_model_input_that_a_task_lacks_is_refused_with_hardness(tmp_path):
    tasks = build_tasks()
    tasks["b"] = tasks["b"].rename_column("labels", "label")
    with pytest.raises(ValueError, match=r"same model inputs.*'b': \['label', 'x'\]"):
        build_trainer(tmp_path, data=tasks, trainer_class=COMBINED_CLASS)


def test_unused_column_may_have_another_type_in_each_task(tmp_path):
    tasks = {name: x.add_column("id", [name if name == "a" else 1] * len(x)) for name, x in build_tasks().items()}
    trainer = build_trainer(tmp_path, data=tasks, trainer_class=COMBINED_CLASS)
    trainer.train()
    assert set(trainer.hardness_table().filter(lambda row: row["visits"] > 0)["task"]) == {"a", "b", "c"}


def test_empty_task_is_named_before_trl_reads_it(tmp_path):
    with pytest.raises(ValueError, match="Task 'b' has no rows"):
        build_sft_trainer(tmp_path, train_dataset={"a": TEXTS, "b": TEXTS.select([])})


@pytest.mark.parametrize("values", [["a", ""], [1.0, float("nan")], [0, -1], [["a"], ["b"]]])
def test_row_without_one_task_name_is_refused(tmp_path, values):
    rows = build_tasks()["a"].take(2).add_column("source", values)
    rows = rows.cast_column("source", ClassLabel(names=["a"])) if values == [0, -1] else rows
    with pytest.raises(ValueError, match="task_column"):
        train_syllabus(tmp_path, {"task_column": "source"}, data=rows)


def test_streams_task_that_the_prior_lacks_is_refused(tmp_path):
    config = {"task_column": "source", "task_prior": {"a": 1}}
    with pytest.raises(ValueError, match="has the task 'b'"):
        train_syllabus(tmp_path, config, data=build_named_rows().to_iterable_dataset())


def test_prior_takes_an_integer_columns_values_and_refuses_what_it_would_ignore():
    assert SyllabusConfig(task_prior={0: 1, 1: 2}).task_prior == {"0": 1, "1": 2}
    for settings in ({"prior_temperature": 2}, {"task_prior": "proportinal"}, {"task_prior": "{a: 1}"}):
        with pytest.raises(ValueError, match="task_prior"):
            SyllabusConfig(**settings)
