"""Training on iterable datasets."""

import random

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import DataCollatorForSeq2Seq, Trainer

from hf_dihcl import DIHCLTrainer, load_hardness_table
from hf_dihcl.checkpoint.storage import STATE_FILE
from jobs import preload_fork_server
from topics import TopicNet, build_topic_dataset, build_topic_rows, build_topic_trainer, get_final_metric, train_topics
from toys import FROZEN_SETTINGS, assert_same_table, build_arguments, flatten_weights
from zoo import MODELS, build_tokenizer, collate_rows


class ListStream(torch.utils.data.IterableDataset):
    def __init__(self, rows, is_shuffled=False):
        self.rows, self.is_shuffled = rows, is_shuffled

    def __iter__(self):
        return iter(random.sample(self.rows, len(self.rows)) if self.is_shuffled else self.rows)


class SizedStream(ListStream):
    def __len__(self):
        return len(self.rows)


def build_shuffled_stream(row_count=200):
    return build_topic_dataset(row_count).to_iterable_dataset(num_shards=4).shuffle(seed=3, buffer_size=50)


@pytest.mark.parametrize(
    ("build_stream", "settings"),
    [
        (build_shuffled_stream, {"max_steps": 30}),
        (build_shuffled_stream, {"max_steps": 12, "gradient_accumulation_steps": 3}),
        (build_shuffled_stream, {"max_steps": 20, "dataloader_num_workers": 2}),
        (lambda: SizedStream(build_topic_rows(300)), {"num_train_epochs": 2.5}),
    ],
)
def test_full_budget_gives_the_weights_of_trainer(tmp_path, build_stream, settings):
    preload_fork_server()
    trainer = train_topics(tmp_path, build_stream(), TopicNet(0.2), config={"budget": 1}, **settings)
    plain = Trainer(TopicNet(0.2), trainer.args, collate_rows, build_stream())
    plain.train()
    assert trainer.model.trained_numbers == plain.model.trained_numbers
    assert torch.equal(flatten_weights(trainer.model), flatten_weights(plain.model))


def test_stream_that_cannot_restart_loses_no_row(tmp_path):
    stream = ListStream(iter(build_topic_rows(100)))
    trainer = train_topics(tmp_path, stream, config={"budget": 1}, max_steps=7)
    assert trainer.model.trained_numbers == list(range(100))


def test_single_pass_skips_easy_rows_and_keeps_hard_ones(tmp_path):
    trainer = train_topics(tmp_path, ListStream(build_topic_rows(3200)), max_steps=200)
    is_trained = np.isin(np.arange(1600, 3200), trainer.model.trained_numbers)
    rows = build_topic_rows(3200)[1600:]
    is_wrong = np.array([(row["input_ids"][0] - 1) // 10 != row["labels"] for row in rows])
    assert is_trained[is_wrong].mean() > 0.95
    assert is_trained[~is_wrong].mean() < 0.6
    assert get_final_metric(trainer, "visits") == len(trainer.model.trained_numbers)


@pytest.mark.parametrize("id_column", [None, "uid"])
def test_budget_is_met(tmp_path, id_column):
    config = {"budget": 0.5, "id_column": id_column}
    trainer = train_topics(tmp_path, ListStream(build_topic_rows()), config=config, max_steps=100)
    assert len(trainer.model.trained_numbers) == pytest.approx(800, abs=16)


def test_state_without_ids_does_not_grow_with_the_stream(tmp_path):
    sizes = []
    for step_count in (32, 320):
        trainer = train_topics(tmp_path, ListStream(build_topic_rows(16 * step_count)), max_steps=step_count)
        assert len(trainer.hardness_table()) == len(load_hardness_table(tmp_path)) == 0
        sizes.append((tmp_path / STATE_FILE).stat().st_size)
    assert sizes[1] - sizes[0] < 16 * 256  # the learning rate history, at most


def collate_in_reverse(rows):
    return collate_rows(rows[::-1])


@pytest.mark.parametrize("collator", [collate_rows, collate_in_reverse])
@pytest.mark.parametrize("id_column", ["uid", "number"])
def test_rows_keep_their_own_scores_across_passes(tmp_path, id_column, collator):
    rows, config = build_topic_rows(300), {"id_column": id_column, "budget": 1}
    stream = ListStream(rows, is_shuffled=True)
    train_topics(tmp_path, stream, collator=collator, config=config, max_steps=3 * 19, **FROZEN_SETTINGS)
    table = {row["row_id"]: row for row in load_hardness_table(tmp_path)}
    batch = collate_rows([{key: row[key] for key in row.keys() - {"uid"}} for row in rows])
    expected = cross_entropy(TopicNet()(**batch)["logits"], batch["labels"], reduction="none")
    assert [table[row[id_column]]["last_loss"] for row in rows] == pytest.approx(expected.tolist(), abs=1e-5)
    assert [row["visits"] for row in table.values()] == [3] * 300


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ({}, {}),
        ({"id_column": "uid", "merge_steps": False}, {}),
        ({"id_column": "number", "budget": 0.6}, {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 8}),
    ],
)
def test_resume_is_exact_with_a_shuffle_from_the_global_generator(tmp_path, config, settings):
    def build(name, seed, **overrides):
        stream, model = ListStream(build_topic_rows(580), is_shuffled=True), TopicNet(0.2, seed)
        return build_topic_trainer(tmp_path / name, stream, model, config=config, max_steps=80, **settings | overrides)

    uninterrupted = build("first", 0, save_strategy="steps", save_steps=1)
    uninterrupted.train()
    assert get_final_metric(uninterrupted, "visits_saved") > 0
    for step in (1, 16, 23, 36, 37, 38, 53, 79):
        resumed = build("second", 9)
        resumed.train(tmp_path / "first" / f"checkpoint-{step}")
        assert torch.equal(flatten_weights(resumed.model), flatten_weights(uninterrupted.model)), step
        assert_same_table(resumed.hardness_table(), uninterrupted.hardness_table())


def test_finished_run_can_be_extended(tmp_path):
    rows, config = build_topic_rows(), {"id_column": "uid", "budget": 1}
    train_topics(tmp_path, ListStream(rows), config=config, max_steps=20, save_strategy="steps")
    extended = build_topic_trainer(tmp_path, ListStream(rows), config=config, max_steps=40)
    extended.train(True)
    assert extended.model.trained_numbers == list(range(320, 640))


def test_resume_refuses_other_rows_or_another_batch_size(tmp_path):
    rows, settings = build_topic_rows(), {"config": {"id_column": "uid"}, "max_steps": 30}
    train_topics(tmp_path, ListStream(rows), save_strategy="steps", save_steps=20, **settings)
    with pytest.raises(ValueError, match="gave other rows at step 16"):
        build_topic_trainer(tmp_path, ListStream(rows[::-1]), **settings).train(tmp_path / "checkpoint-20")
    trainer = build_topic_trainer(tmp_path, ListStream(rows), per_device_train_batch_size=8, **settings)
    with pytest.raises(ValueError, match=r"\[16, 1, 1\], but they are now \[8, 1, 1\]"):
        trainer.train(tmp_path / "checkpoint-20")


@pytest.mark.parametrize("position", [5, 400])
def test_id_that_repeats_within_a_pass_is_named(tmp_path, position):
    rows = build_topic_rows()
    rows[position]["uid"] = "row-2"
    with pytest.raises(ValueError, match="'row-2' in more than one row"):
        train_topics(tmp_path, ListStream(rows), config={"id_column": "uid"}, max_steps=40)


def test_language_model_on_a_stream_logs_the_losses_of_trainer(tmp_path):
    losses = []
    for trainer_class in (Trainer, DIHCLTrainer):
        torch.manual_seed(0)
        model, rows, _ = MODELS["causal language model"]()
        args = build_arguments(tmp_path, max_steps=20, logging_steps=1, learning_rate=1e-3)
        trainer = trainer_class(model, args, DataCollatorForSeq2Seq(build_tokenizer()), ListStream(rows * 10))
        trainer.train()
        losses.append([log["loss"] for log in trainer.state.log_history[:-1]])
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)
