import json
import os
import re
from html import unescape
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from datasets import ClassLabel, Dataset
from PIL import Image
from transformers import PreTrainedConfig

from hf_dihcl import load_hardness_table
from hf_dihcl.report import (
    build_report,
    plot_classes,
    plot_data_map,
    plot_groups,
    plot_schedule,
    plot_stability,
    plot_syllabus,
)
from hf_dihcl.report.run import read_run
from toys import Net, build_dataset, generate_tensors, train_trainer
from zoo import MODELS, build_tokenizer, collate_rows

CLASS_NAMES = ["<script>document.title='run'</script>", "$x^$ & café", "猫"]
MISLABELLED_INDICES = list(range(0, 300, 25))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Twelve rows far from the class boundaries have the wrong label."""
    x = generate_tensors(300)[0]
    true_labels = x[:, 1:4].argmax(1)
    x[MISLABELLED_INDICES, 1 + true_labels[MISLABELLED_INDICES]] += 2
    labels = true_labels.clone()
    labels[MISLABELLED_INDICES] = (true_labels[MISLABELLED_INDICES] + 1) % 3
    rows = {"x": x.tolist(), "labels": labels.tolist(), "text": [f"<img src=x onerror=alert({i})>" for i in range(300)]}
    data = Dataset.from_dict({**rows, "image": [Image.new("L", (200, 100), i % 256) for i in range(300)]})
    model, output_directory = Net(), tmp_path_factory.mktemp("run")
    model.config = PreTrainedConfig(id2label=dict(enumerate(CLASS_NAMES)))
    train_trainer(
        output_directory,
        {"budget": 0.5},
        model,
        data,
        num_train_epochs=8,
        per_device_train_batch_size=10,
        save_strategy="epoch",
    )
    return SimpleNamespace(output_directory=output_directory, dataset=data, true_labels=true_labels)


def test_mislabelled_rows_rank_above_hard_rows_at_reduced_budget(run):
    actual = load_hardness_table(run.output_directory)
    assert sorted(actual.sort("label_issue_score", reverse=True)["index"][:12]) == MISLABELLED_INDICES
    assert actual.select(MISLABELLED_INDICES)["preferred_label"][:] == run.true_labels[MISLABELLED_INDICES].tolist()
    assert min(actual["visits"]) < 4
    assert actual.to_pandas()["index"].tolist() == list(range(300))


def test_figures_plot_the_stored_values(run):
    actual = (
        load_hardness_table(run.output_directory)
        .to_pandas()
        .groupby("label")[["dih", "visits"]]
        .mean()
        .sort_values("dih")
    )
    dih, visits = plot_classes(run.output_directory).axes
    assert [bar.get_width() for bar in visits.patches] == pytest.approx(actual["visits"].tolist())
    assert [label.get_text()[:8] for label in dih.get_yticklabels()] == [
        CLASS_NAMES[label][:8] for label in actual.index
    ]
    sizes, rates = plot_schedule(run.output_directory).axes
    assert sizes.patches[0].get_data().values.sum() == 1200
    assert rates.lines[0].get_ydata() == pytest.approx(0.05 * (1 - np.arange(240) / 240))
    table, axis = load_hardness_table(run.output_directory), plot_data_map(run.output_directory).axes[0]
    points = np.concatenate([collection.get_offsets() for collection in axis.collections]).tolist()
    assert sorted(map(tuple, points)) == sorted(zip(table["variability"], table["confidence"], strict=True))
    hard, _, easy = (line.get_ydata()[-1] for line in plot_groups(run.output_directory).axes[0].lines[:3])
    assert hard > easy
    assert plot_stability(run.output_directory).axes[0].images[0].get_array().diagonal().tolist() == [1] * 8


@pytest.mark.parametrize(("is_stable", "expected"), [(True, "Yes."), (False, "No.")])
def test_page_states_whether_early_hardness_predicts_late_hardness(run, monkeypatch, is_stable, expected):
    hardness_run = read_run(run.output_directory)
    shape = hardness_run.snapshots["dih"].shape
    hardness_run.snapshots["last_loss"] = np.random.default_rng(0).random(shape) + is_stable * np.arange(shape[1])
    monkeypatch.setattr("hf_dihcl.report.page.read_run", lambda path: hardness_run)
    assert f"<b>{expected}</b>" in build_report(run.output_directory).html


def test_running_mean_does_not_make_unrelated_losses_look_stable(run):
    hardness_run, rng = read_run(run.output_directory), np.random.default_rng(0)
    losses = rng.random((8, 2000))
    # Half of the rows are never visited again, and keep their loss.
    visits = np.minimum(np.arange(1, 9)[:, None], np.tile([1, 8], 1000))
    hardness_run.snapshots = {"last_loss": np.take_along_axis(losses, visits - 1, 0), "visits": visits}
    assert hardness_run.compute_overlap(1, 7, hard=True) == pytest.approx(0.2, abs=0.07)


def test_page_opens_with_the_latest_evaluation_of_this_run(tmp_path):
    (tmp_path / "all_results.json").write_text(json.dumps({"eval_accuracy": 0.99}))
    os.utime(tmp_path / "all_results.json", (0, 0))
    trainer_kwargs = {"eval_dataset": build_dataset(8), "compute_metrics": lambda _: {"recall": 0.75}}
    trainer = train_trainer(tmp_path, trainer_kwargs=trainer_kwargs, eval_strategy="epoch", save_strategy="epoch")
    assert "<b>0.75</b>recall in the evaluation at step 40" in build_report(tmp_path).html
    trainer.save_metrics("eval", {"eval_loss": 1.5, "eval_runtime": 2.0, "eval_accuracy": 0.8125})
    assert read_run(tmp_path).evaluation.metrics == {"accuracy": 0.8125, "loss": 1.5}


def test_stream_without_ids_reports_its_savings_and_names_id_column(tmp_path):
    train_trainer(tmp_path, data=build_dataset().to_iterable_dataset(), max_steps=20)
    page = build_report(tmp_path).html
    assert "its table is empty. Set DIHCLConfig.id_column" in page and "row visits skipped" in page


def test_notebook_repr_embeds_the_page_in_an_iframe(run):
    report = build_report(run.output_directory)
    assert unescape(re.search('srcdoc="([^"]*)"', report._repr_html_())[1]) == report.html


def test_token_ids_are_decoded_and_a_run_without_classes_reports(tmp_path):
    model, rows, _ = MODELS["causal language model"]()
    train_trainer(
        tmp_path, {"budget": 1}, model, rows, trainer_kwargs={"data_collator": collate_rows}, num_train_epochs=1
    )
    page = build_report(tmp_path, rows, tokenizer=build_tokenizer()).html
    assert f"<q>{' '.join(map(str, rows[3]['input_ids']))}</q>" in page
    position = load_hardness_table(tmp_path)["worst_position"][3]
    assert f"position {position}, “{rows[3]['input_ids'][position]}”" in page
    assert "too short to tell" in page and "<h2>Classes" not in page


def test_image_tensors_are_shown(run):
    rows = [(torch.ones(1, 4, 4), label) for label in run.dataset["labels"]]
    assert build_report(run.output_directory, rows).html.count("data:image/jpeg") - 300 == 32


def test_different_dataset_is_rejected(run):
    with pytest.raises(ValueError, match="Pass the same rows"):
        build_report(run.output_directory, build_dataset())


def test_shuffled_dataset_shows_the_same_rows(run):
    expected, actual = (
        re.findall("<q>(.*?)</q>", build_report(run.output_directory, dataset).html)
        for dataset in (run.dataset, run.dataset.shuffle(seed=0))
    )
    assert actual == expected != []


@pytest.mark.parametrize("label_column", ["labels", "label"])
def test_raw_dataset_that_shares_only_the_labels_is_quoted(run, label_column):
    raw = Dataset.from_dict({"sentence": ["raw text"] * 300, label_column: run.dataset["labels"][:]})
    assert build_report(run.output_directory, raw).html.count("<q>raw text</q>") == 32


def test_raw_dataset_with_a_renamed_class_label_column_is_quoted(run):
    raw = Dataset.from_dict({"sentence": ["raw text"] * 300, "label": run.dataset["labels"][:]})
    raw = raw.cast_column("label", ClassLabel(names=["a", "b", "c"]))
    assert build_report(run.output_directory, raw).html.count("<q>raw text</q>") == 32


@pytest.mark.parametrize("label_column", ["labels", "label"])
def test_dataset_with_one_changed_label_outside_the_sample_is_rejected(run, label_column):
    labels = run.dataset["labels"][:]
    labels[1] = (labels[1] + 1) % 3
    with pytest.raises(ValueError, match=r"other values in \['labels'\]"):
        build_report(run.output_directory, run.dataset.remove_columns("labels").add_column(label_column, labels))


@pytest.mark.parametrize("raw_classes", [["b", "c", "a"], [7, 3, 5]], ids=["names", "other IDs"])
def test_raw_dataset_is_matched_by_labels_that_were_encoded_for_training(run, raw_classes):
    categories = [raw_classes[label] for label in run.dataset["labels"][:]]
    columns = {"sentence": ["raw text"] * 300, "tags": [[1]] * 300, "id": range(300), "category": categories}
    assert build_report(run.output_directory, Dataset.from_dict(columns)).html.count("<q>raw text") == 32
    categories[1] = next(value for value in raw_classes if value != categories[1])
    with pytest.raises(ValueError, match="None of the columns"):
        build_report(run.output_directory, Dataset.from_dict(columns))


def test_dataset_without_a_matching_column_is_rejected(run):
    unrelated = Dataset.from_dict({"sentence": ["unrelated text"] * 300})
    reordered = unrelated.add_column("label", run.dataset["labels"][::-1])
    for dataset in (unrelated, reordered, [("unrelated text", 0)] * 300):
        with pytest.raises(ValueError, match=r"None of the columns of `dataset`.*'labels'"):
            build_report(run.output_directory, dataset)


def test_plot_rejects_a_run_of_the_other_trainer(run):
    with pytest.raises(ValueError, match="is a run of DIHCLTrainer"):
        plot_syllabus(run.output_directory)
