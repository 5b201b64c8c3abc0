"""Row ids, and starting from the scores of an earlier run."""

import numpy as np
import pytest
from datasets import Dataset
from transformers import PreTrainedConfig

from hf_dihcl import DIHCLConfig, DIHCLTrainer, load_hardness_table
from hf_dihcl.checkpoint.storage import load_state
from topics import TopicNet, build_topic_dataset, build_topic_rows, build_topic_trainer, get_final_metric, train_topics
from toys import FROZEN_SETTINGS, Net, build_arguments, build_dataset, flatten_weights, train_trainer

EVERY_ROW = {"budget": 1}


def load_initial_scores(output_directory):
    return load_state(output_directory).arrays["initial_scores"]


@pytest.fixture(scope="module")
def earlier_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("earlier")
    train_topics(directory, config=EVERY_ROW | {"id_column": "uid"}, num_train_epochs=2)
    return directory


@pytest.mark.parametrize("convert", [Dataset.from_list, list])
def test_table_has_the_ids_in_the_order_of_the_dataset(tmp_path, convert):
    trainer = train_topics(tmp_path, convert(build_topic_rows(50)[::-1]), config={"id_column": "uid"})
    expected = [f"row-{number}" for number in reversed(range(50))]
    assert list(trainer.hardness_table()["row_id"]) == list(load_hardness_table(tmp_path)["row_id"]) == expected


@pytest.mark.parametrize(
    ("id_column", "value", "message"),
    [
        ("uid", "row-3", "'row-3' in more than one row"),
        ("uid", None, "no value in row 300"),
        ("uid", "", "no value in row 300"),
        ("uid", 7, "row 300 has 7"),
        ("number", 1.5, "row 300 has 1.5"),
        ("id", None, r"'id' is not among the columns.*'uid'"),
    ],
)
def test_invalid_id_is_named_before_training(tmp_path, id_column, value, message):
    rows, model = build_topic_rows(), TopicNet()
    rows[300][id_column] = value
    with pytest.raises(ValueError, match=message):
        train_topics(tmp_path, rows, model, config={"id_column": id_column})
    assert not model.trained_numbers


@pytest.mark.parametrize("is_streamed", [False, True])
def test_rows_match_by_id_and_new_or_edited_rows_are_unseen(tmp_path, earlier_run, is_streamed):
    rows = build_topic_rows(660)[::-1]
    for row in rows:  # another tokenizer
        row["input_ids"] = row["input_ids"][::-1] + [1]
    rows[100]["labels"] = (rows[100]["labels"] + 1) % 4
    data = Dataset.from_list(rows)
    config = {"id_column": "uid", "initial_scores_path": earlier_run}
    train_topics(tmp_path, data.to_iterable_dataset() if is_streamed else data, config=config, max_steps=42)
    expected = np.append(np.full(20, np.nan), load_hardness_table(earlier_run)["dih"][::-1])
    expected[100] = np.nan
    np.testing.assert_allclose(load_initial_scores(tmp_path), expected)


def test_without_ids_the_data_must_be_the_same(tmp_path, earlier_run):
    config, data = {"initial_scores_path": earlier_run}, build_topic_dataset()
    train_topics(tmp_path, data.map(lambda row: {"input_ids": row["input_ids"] + [1]}), config=config)
    np.testing.assert_allclose(load_initial_scores(tmp_path), load_hardness_table(earlier_run)["dih"][:])
    for other, message in [
        (data.shuffle(0), r"other values in \['number', 'uid'\]"),
        (data.take(600), "640 rows, not 600 rows"),
        (data.to_iterable_dataset(), "only by id"),
    ]:
        with pytest.raises(ValueError, match=message):
            train_topics(tmp_path, other, config=config, max_steps=5)


def test_initial_scores_save_work_in_the_first_epoch_and_stale_ones_do_not_skip(tmp_path):
    data, settings = build_dataset(4000), {"per_device_train_batch_size": 32, "num_train_epochs": 1}
    train_trainer(tmp_path / "fitted", EVERY_ROW, data=data, **settings | {"num_train_epochs": 2})
    train_trainer(tmp_path / "stale", EVERY_ROW, Net(seed=5), data, **settings | FROZEN_SETTINGS)
    costs = {}
    for name in ("fitted", "stale"):
        config = {"budget": None, "initial_scores_path": tmp_path / name}
        costs[name] = get_final_metric(train_trainer(tmp_path / "out", config, data=data, **settings), "cost")
    assert costs["fitted"] < 0.8 and costs["stale"] > 0.95


def test_resume_does_not_need_the_earlier_run(tmp_path, earlier_run):
    first = train_topics(tmp_path, config={"initial_scores_path": earlier_run}, save_strategy="steps", save_steps=13)
    resumed = build_topic_trainer(tmp_path / "resumed", config={"initial_scores_path": tmp_path / "deleted"})
    resumed.train(tmp_path / "checkpoint-13")
    assert flatten_weights(resumed.model).equal(flatten_weights(first.model))


def test_run_of_the_python_api_finds_duplicates(tmp_path):
    rows = build_topic_rows(40)
    rows[30]["input_ids"] = rows[7]["input_ids"]
    table = train_topics(tmp_path, Dataset.from_list(rows), config=EVERY_ROW).hardness_table()
    assert table[30]["duplicate_of"] == 7 and table[8]["duplicate_of"] == -1


def test_model_card_does_not_reveal_the_path(tmp_path, earlier_run):
    trainer = train_topics(tmp_path, config={"initial_scores_path": earlier_run})
    trainer.model.config = PreTrainedConfig()
    trainer.create_model_card()
    card = (tmp_path / "README.md").read_text()
    assert "initial_scores_path" in card and earlier_run.name not in card


@pytest.mark.parametrize("is_shared", [True, False])
def test_later_trials_of_a_search_start_from_earlier_scores(tmp_path, is_shared):
    args = build_arguments(tmp_path, per_device_train_batch_size=32, num_train_epochs=1)
    data, costs = build_dataset(4000), []
    trainer = DIHCLTrainer(
        args=args,
        model_init=lambda: Net(),
        train_dataset=data,
        eval_dataset=data.take(8),
        dihcl_config=DIHCLConfig(share_trial_scores=is_shared),
    )

    def record_cost(metrics):
        costs.append(next(log["dihcl/cost"] for log in trainer.state.log_history if "dihcl/cost" in log))
        return metrics["eval_loss"]

    trainer.hyperparameter_search(lambda trial: {"learning_rate": 0.05}, record_cost, n_trials=2)
    assert costs[0] == 1 and (costs[1] < 0.85) == is_shared
    trainer.train()
    assert get_final_metric(trainer, "cost") == 1
