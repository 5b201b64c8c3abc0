"""Every score belongs to the row that the user passed in."""

import numpy as np
import pytest
import torch
from datasets import Dataset
from torch import nn
from torch.nn.functional import cross_entropy, one_hot
from transformers import DataCollatorWithFlattening, Trainer, TrainerCallback, default_data_collator
from trl import SFTConfig, SFTTrainer

from hf_dihcl import DIHCLMixin, load_hardness_table
from hf_dihcl.report import build_report
from toys import Net, assert_same_table, build_arguments, build_dataset, generate_tensors, train_trainer
from zoo import build_llama, build_text_rows, build_tokenizer, collate_rows


def compute_expected_losses(row_count=40):
    x, labels = generate_tensors(row_count)
    return cross_entropy(Net()(x)["logits"], labels, reduction="none").detach().numpy()


def get_column(trainer, name):
    return np.array(trainer.hardness_table()[name][:], float)


def collate_with_noise(rows):
    batch = default_data_collator(rows)
    batch["x"][:, 0] += torch.rand(len(rows))
    return batch


COLLATORS = {
    "reverses": lambda rows: default_data_collator(rows[::-1]),
    "sorts in place": lambda rows: rows.sort(key=lambda row: row["x"][1]) or default_data_collator(rows),
    "repeats one": lambda rows: default_data_collator(rows + [row for row in rows if row["x"][0] == 7]),
    "repeats all": lambda rows: default_data_collator(rows + rows),
    "adds noise": collate_with_noise,
}


@pytest.mark.parametrize("budget", [None, 0.5])
@pytest.mark.parametrize("name", COLLATORS)
def test_losses_follow_their_rows_through_a_collator(tmp_path, name, budget):
    trainer = train_trainer(
        tmp_path, {"budget": budget}, trainer_kwargs={"data_collator": COLLATORS[name]}, learning_rate=0.0
    )
    assert get_column(trainer, "last_loss") == pytest.approx(compute_expected_losses(), rel=1e-5)
    assert get_column(trainer, "visits").tolist() == np.bincount(sum(trainer.model.batch_indices, [])).tolist()


def test_rows_that_a_collator_drops_have_no_score(tmp_path):
    def drop_rows(rows):
        return default_data_collator([row for row in rows if row["x"][0] not in (3, 17)])

    trainer = train_trainer(
        tmp_path, trainer_kwargs={"data_collator": drop_rows}, learning_rate=0.0, per_device_train_batch_size=8
    )
    expected = compute_expected_losses()
    expected[[3, 17]] = np.nan
    assert get_column(trainer, "last_loss") == pytest.approx(expected, rel=1e-5, nan_ok=True)


@pytest.mark.parametrize("collate", [collate_rows, DataCollatorWithFlattening()], ids=["padded", "padding-free"])
def test_losses_follow_rows_that_are_sorted_by_length(tmp_path, collate):
    model, rows = build_llama(), build_text_rows(lambda ids: ids, 24)
    trainer_kwargs = {"data_collator": lambda rows: collate(sorted(rows, key=lambda row: -len(row["input_ids"])))}
    trainer = train_trainer(tmp_path, {}, model, rows, trainer_kwargs=trainer_kwargs, learning_rate=0.0)
    expected = [model(**collate_rows([row])).loss.item() for row in rows]
    assert get_column(trainer, "last_loss") == pytest.approx(expected, rel=1e-4)


class SimilarityNet(Net):
    def forward(self, x, labels):
        embeddings = self.body(x[:, 1:])
        logits = embeddings @ embeddings.roll(1, 1).T
        return {"loss": cross_entropy(logits, torch.arange(len(x))), "logits": logits}


def collate_with_mixup(rows):
    batch = default_data_collator(rows)
    batch["labels"] = one_hot(batch["labels"], 3).float()
    return {name: 0.7 * values + 0.3 * values.roll(1, 0) for name, values in batch.items()}


@pytest.mark.parametrize(("model_class", "collator"), [(SimilarityNet, None), (Net, collate_with_mixup)])
def test_interacting_rows_are_not_skipped_and_have_no_class(tmp_path, caplog, model_class, collator):
    trainer = train_trainer(
        tmp_path, {"budget": None}, model_class(), trainer_kwargs={"data_collator": collator}, num_train_epochs=8
    )
    assert set(get_column(trainer, "visits")) == {8} and "label" not in trainer.hardness_table().column_names
    assert "depends on the other rows" in caplog.text


@pytest.mark.parametrize("batch_size", [4, 8], ids=["square batch", "tall batch"])
@pytest.mark.parametrize("bias", [True, False])
def test_layer_that_keeps_the_shape_of_its_input_does_not_hide_in_batch_negatives(tmp_path, batch_size, bias):
    class TwoTowers(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.tower = torch.nn.Linear(4, 4, bias=bias)

        def forward(self, query, answer, labels):
            logits = self.tower(query) @ self.tower(answer).T
            return {"loss": cross_entropy(logits, labels), "logits": logits}

    def collate_with_batch_indices(rows):
        return {**default_data_collator(rows), "labels": torch.arange(len(rows))}

    points = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))
    rows = [{"query": point, "answer": point + 0.1} for point in points]
    trainer_kwargs = {"data_collator": collate_with_batch_indices}
    trainer = train_trainer(
        tmp_path, {}, TwoTowers(), rows, trainer_kwargs=trainer_kwargs, per_device_train_batch_size=batch_size
    )
    assert "label" not in trainer.hardness_table().column_names


class FilteringTrainer(Trainer):
    def __init__(self, model, args, train_dataset):
        if isinstance(train_dataset, Dataset):
            train_dataset = train_dataset.filter(lambda row: row["x"][0] % 5).shuffle(seed=0)
        else:
            train_dataset = [row for row in train_dataset[::-1] if row["x"][0] % 5]
        super().__init__(model, args, train_dataset=train_dataset)


@pytest.mark.parametrize("convert", [lambda rows: rows, list], ids=["arrow", "list"])
def test_table_refers_to_the_dataset_before_the_trainer_filtered_and_shuffled_it(tmp_path, convert):
    rows, trainer_class = convert(build_dataset()), type("T", (DIHCLMixin, FilteringTrainer), {})
    trainer = trainer_class(Net(), build_arguments(tmp_path, learning_rate=0.0), train_dataset=rows)
    trainer.train()
    expected = np.where(np.arange(40) % 5, compute_expected_losses(), np.nan)
    assert get_column(trainer, "last_loss") == pytest.approx(expected, rel=1e-5, nan_ok=True)
    assert set(trainer.train_dataset[0]) == set(rows[0]) and not get_column(trainer, "visits")[::5].any()
    assert_same_table(load_hardness_table(tmp_path), trainer.hardness_table())
    assert f"row {np.nanargmax(get_column(trainer, 'dih'))}</q>" in build_report(tmp_path, rows).html


def train_sft(tmp_path, model, rows, **settings):
    args = build_arguments(tmp_path, SFTConfig, bf16=False, num_train_epochs=1, learning_rate=0.0, **settings)
    trainer_class = type("T", (DIHCLMixin, SFTTrainer), {})
    trainer = trainer_class(
        model=model, args=args, train_dataset=Dataset.from_list(rows), processing_class=build_tokenizer()
    )
    trainer.train()
    return trainer


def test_sft_trainer_keeps_indices_when_it_drops_and_shuffles_rows(tmp_path):
    model, rows = build_llama(), build_text_rows(lambda ids: ids, 12)
    rows[2]["labels"] = [-100] * len(rows[2]["labels"])
    trainer = train_sft(tmp_path, model, rows, shuffle_dataset=True)
    expected = [model(**collate_rows([row])).loss.item() for row in rows]
    assert get_column(trainer, "last_loss") == pytest.approx(expected, rel=1e-4, nan_ok=True)


def test_table_of_packed_rows_says_so(tmp_path):
    trainer = train_sft(tmp_path, build_llama(), build_text_rows(lambda ids: ids, 12), packing=True, max_length=16)
    assert list(load_hardness_table(tmp_path)["unit"]) == ["pack"] * len(trainer.train_dataset)
    assert "training packs" in build_report(tmp_path).html


@pytest.mark.parametrize("new_order", [range(39, -1, -1), range(60), range(24)], ids=["reversed", "grown", "shrunk"])
def test_scores_follow_a_list_that_changes_between_epochs(tmp_path, new_order):
    all_rows, new_order = list(build_dataset(60)), list(new_order)
    rows = all_rows[:40]

    class ChangeRows(TrainerCallback):
        def on_epoch_end(self, *args, **kwargs):
            rows[:] = [all_rows[index] for index in new_order]

    losses = get_column(
        train_trainer(tmp_path, data=rows, trainer_kwargs={"callbacks": [ChangeRows]}, learning_rate=0.0), "last_loss"
    )
    is_scored = np.isfinite(losses)
    assert losses[is_scored] == pytest.approx(compute_expected_losses(60)[new_order][is_scored], rel=1e-5)
    assert is_scored.mean() > 0.6


def test_worst_token_decides_the_label_issue_score_and_unlabelled_rows_have_none(tmp_path):
    class Tagger(nn.Embedding):
        def forward(self, input_ids, labels):
            logits = super().forward(input_ids)
            return {"loss": cross_entropy(logits.mT, labels), "logits": logits}

    model, tokens, tags = Tagger(9, 3), torch.randint(9, (8, 6)), torch.randint(3, (8, 6))
    tags[0] = -100
    rows = [{"input_ids": ids, "labels": labels} for ids, labels in zip(tokens, tags, strict=True)]
    scores = get_column(train_trainer(tmp_path, {}, model, rows, learning_rate=0.0), "label_issue_score")
    expected = cross_entropy(model.weight[tokens].mT, tags, reduction="none").amax(1)
    assert np.isnan(scores[0]) and scores[1:] == pytest.approx(expected[1:].tolist(), rel=1e-5)
