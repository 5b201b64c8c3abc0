"""Contents and persistence of the hardness table."""

import math

import numpy as np
import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from transformers import TrainerCallback, default_data_collator

from hf_dihcl import load_hardness_table
from hf_dihcl.losses.heads import LossTerms
from hf_dihcl.losses.layout import BatchLayout
from hf_dihcl.losses.readers import HeadReader, SmallClassifierReader
from hf_dihcl.losses.row_losses import RowLosses, build_measurements
from hf_dihcl.scores.measurements import unpack_measurements
from jobs import preload_fork_server
from toys import (
    Net,
    assert_same_table,
    build_dataset,
    build_trainer,
    generate_tensors,
    train_trainer,
)
from zoo import MODELS, collate_rows


def rename_features(rows):
    return {"x": rows["features"], "labels": rows["labels"]}


def collate_pairs(rows):
    return {"x": torch.stack([x for x, _ in rows]), "labels": torch.stack([label for _, label in rows])}


def collate_to_new_dict(rows):
    return dict(default_data_collator(rows).items())


DATASET_CASES = {
    "unused column": lambda: (build_dataset(), None, {}),
    "transform": lambda: (
        build_dataset().rename_column("x", "features").with_transform(rename_features),
        None,
        {"remove_unused_columns": False},
    ),
    "format": lambda: (build_dataset().with_format("torch", columns=["x", "labels"]), collate_to_new_dict, {}),
    "list of dicts": lambda: (list(build_dataset()), None, {}),
    "torch tuples": lambda: (torch.utils.data.TensorDataset(*generate_tensors()), collate_pairs, {}),
    "workers": lambda: (build_dataset(), collate_to_new_dict, {"dataloader_num_workers": 2}),
    "persistent workers": lambda: (
        build_dataset(),
        None,
        {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
    ),
}


@pytest.mark.parametrize("case_name", DATASET_CASES)
def test_each_loss_is_attributed_to_its_row(tmp_path, case_name):
    preload_fork_server()
    data, collator, settings = DATASET_CASES[case_name]()
    original_repr = repr(data)
    trainer = build_trainer(
        tmp_path, data=data, trainer_kwargs={"data_collator": collator}, learning_rate=0.0, **settings
    )
    original_collator = trainer.data_collator
    trainer.train()
    x, labels = generate_tensors()
    expected = cross_entropy(Net()(x)["logits"], labels, reduction="none")
    table = trainer.hardness_table()
    assert list(table["last_loss"]) == pytest.approx(expected.tolist(), rel=1e-5)
    logits = Net()(x)["logits"]
    (gradients,) = torch.autograd.grad(cross_entropy(logits, labels, reduction="sum"), logits)
    assert list(table["dih"]) == pytest.approx(gradients.norm(dim=1).tolist(), rel=1e-4)
    assert list(table["visits"]) == np.bincount(sum(trainer.model.batch_indices, [])).tolist()
    assert trainer.train_dataset is data and repr(data) == original_repr and trainer.data_collator is original_collator


def test_learnable_hardness_compares_the_label_with_the_top_other_class(tmp_path):
    table = train_trainer(tmp_path, {"hardness": "learnable"}, learning_rate=0.0).hardness_table()
    x, labels = generate_tensors()
    probabilities = Net()(x)["logits"].softmax(1)
    label_probabilities = probabilities[range(40), labels]
    q = label_probabilities / (label_probabilities + probabilities.scatter(1, labels[:, None], 0).amax(1))
    assert list(table["dih"]) == pytest.approx(((1 - q) * q.sqrt()).tolist(), rel=1e-4)


def test_table_is_saved_and_loads_without_the_model(tmp_path):
    trainer = train_trainer(tmp_path / "run")
    trainer.save_model(tmp_path / "saved_model")
    expected = trainer.hardness_table()
    assert expected.column_names[:6] == ["index", "dih", "visits", "last_loss", "flips", "label_issue_score"]
    assert list(expected["label"]) == generate_tensors()[1].tolist()
    assert_same_table(load_hardness_table(tmp_path / "run"), expected)
    assert_same_table(load_hardness_table(tmp_path / "saved_model"), expected)


def test_reading_the_table_during_training_has_no_side_effects(tmp_path):
    trainer = build_trainer(tmp_path)
    visits, expected = [], []

    class TableReaderCallback(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            visits.append(sum(trainer.hardness_table()["visits"]))
            expected.append(sum(map(len, trainer.model.batch_indices)))

    trainer.add_callback(TableReaderCallback())
    trainer.train()
    assert visits == expected and visits[-1] == 96
    assert_same_table(trainer.hardness_table(), train_trainer(tmp_path).hardness_table())


def test_non_finite_losses_leave_scores_finite(tmp_path):
    rows = list(build_dataset())
    rows[5] = {**rows[5], "x": [5.0, math.nan, 0.0, 0.0, 0.0]}

    class ZeroNanGradientsCallback(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            for parameter in model.parameters():
                parameter.grad.nan_to_num_(0.0)

    table = train_trainer(
        tmp_path, data=rows, trainer_kwargs={"callbacks": [ZeroNanGradientsCallback()]}, max_grad_norm=0
    ).hardness_table()
    assert np.flatnonzero(~np.isfinite(table["dih"][:])).tolist() == [5]
    assert sum(table["visits"]) == 96


def test_skipped_fp16_step_counts_visits_and_scores_stay_finite(tmp_path):
    model = Net()
    model.register_forward_hook(lambda module, args, outputs: {**outputs, "loss": 100 * outputs["loss"]})
    trainer = build_trainer(
        tmp_path,
        model=model,
        max_grad_norm=0,
        trainer_kwargs={
            "row_loss_func": lambda outputs, inputs: cross_entropy(
                outputs["logits"], inputs["labels"], reduction="none"
            )
        },
    )
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
    trainer.train()
    assert trainer.accelerator.scaler.get_scale() < 2.0**125 and trainer.state.global_step == 40
    assert np.isfinite(trainer.hardness_table()["dih"][:]).all() and sum(trainer.hardness_table()["visits"]) == 96


def test_deferred_measurement_equals_per_batch_measurement(tmp_path, monkeypatch):
    class IgnoreIndexNet(Net):
        config = None

        def forward(self, x, labels=None):
            logits = super().forward(x)["logits"]
            return (
                {"logits": logits}
                if labels is None
                else {"loss": cross_entropy(logits, labels, ignore_index=-1), "logits": logits}
            )

    rows = build_dataset().map(lambda row: {"labels": -1 if row["x"][0] == 7 else row["labels"]})
    deferred_trainer = train_trainer(tmp_path, model=IgnoreIndexNet(), data=rows)
    monkeypatch.setattr("hf_dihcl.losses.identification.MAX_DEFERRED_LOGIT_COUNT", 0)
    immediate_trainer = train_trainer(tmp_path, model=IgnoreIndexNet(), data=rows)
    assert [type(trainer._dihcl_run.loss_runner.reader) for trainer in (deferred_trainer, immediate_trainer)] == [
        SmallClassifierReader,
        HeadReader,
    ]
    assert_same_table(deferred_trainer.hardness_table(), immediate_trainer.hardness_table())
    assert deferred_trainer.state.log_history[-1]["train_loss"] == pytest.approx(
        immediate_trainer.state.log_history[-1]["train_loss"]
    )


def compute_target_losses(name, model, row):
    """Return the loss of each target of `row` alone, by its position."""
    inputs = collate_rows([row])
    logits, labels = model.eval()(**inputs).logits[0].detach(), inputs["labels"][0]
    if name == "multi-label":
        return binary_cross_entropy_with_logits(logits, labels, reduction="none")
    shift = int(name == "causal language model")
    losses = cross_entropy(logits[: len(logits) - shift], labels[shift:], reduction="none")
    return torch.cat([torch.zeros(shift), losses])


def collate_with_left_padding(rows):
    batch = collate_rows(rows)
    shifts = (batch["attention_mask"] == 0).sum(1).tolist()
    batch = {
        name: torch.stack([row.roll(shift) for row, shift in zip(x, shifts, strict=True)]) for name, x in batch.items()
    }
    return batch | {"position_ids": (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)}


@pytest.mark.parametrize(
    ("name", "collator"),
    [
        ("multi-label", collate_rows),
        ("token classification", collate_rows),
        ("token classification", collate_with_left_padding),
        ("causal language model", collate_rows),
    ],
)
def test_worst_target_and_its_position_are_those_of_the_row_alone(tmp_path, name, collator):
    model, rows, _ = MODELS[name]()
    settings = {"trainer_kwargs": {"data_collator": collator}, "learning_rate": 0.0, "num_train_epochs": 1}
    table = train_trainer(tmp_path, {"budget": 1}, model, rows, **settings).hardness_table()
    losses = [compute_target_losses(name, model, row) for row in rows]
    assert table["worst_position"][:] == [int(each.argmax()) for each in losses]
    classes = [
        x if name == "multi-label" else row["labels"][x] for row, x in zip(rows, table["worst_position"], strict=True)
    ]
    assert table["worst_class"][:] == classes
    assert table["label_issue_score"][:] == pytest.approx([float(each.max()) for each in losses], rel=1e-4)


def test_worst_position_in_a_padding_free_batch_counts_from_the_rows_start():
    losses, token_rows = torch.tensor([[1.0, 3, 2, 9, 0, 4, 4, 7]]), torch.tensor([[0, 0, 0, 1, 1, 2, 2, 2]])
    terms, layout = (
        LossTerms(losses, (), losses, is_valid=losses != 9, target_classes=losses + 1),
        BatchLayout(3, 3, token_rows=token_rows),
    )
    measurements = unpack_measurements(build_measurements(RowLosses.from_terms(terms, layout), terms, layout).numpy())
    assert measurements.top_other_class.tolist() == [4, 1, 8]
    assert measurements.worst_position.tolist() == [1, 1, 2] and measurements.label_error.tolist() == [3, 0, 7]


def test_confidence_is_the_probability_of_the_label(tmp_path):
    table, (x, labels) = train_trainer(tmp_path, learning_rate=0.0).hardness_table(), generate_tensors()
    is_visited = np.array(table["visits"]) > 0
    expected = Net()(x)["logits"].softmax(1)[range(40), labels].detach().numpy()
    assert np.array(table["confidence"])[is_visited] == pytest.approx(expected[is_visited], abs=1e-3)
    assert np.nanmax(table["variability"]) < 1e-3
