"""How well a run finds wrong labels, beside AUM and cleanlab on the same model, and what cleaning recovers.

The rivals run from their own packages: `pip install aum cleanlab`.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import datasets
import numpy as np
import timm
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import average_precision_score, f1_score
from sklearn.model_selection import StratifiedKFold
from torch.nn.functional import cross_entropy, pad
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PrinterCallback,
    Trainer,
    TrainingArguments,
    set_seed,
)
lazy from aum import AUMCalculator
lazy from cleanlab.filter import find_label_issues
lazy from cleanlab.rank import get_label_quality_scores

import hf_dihcl.models  # noqa: F401  (registers the networks with timm)
from hf_dihcl import DIHCLTrainer

from .harness import ResultStore, freeze_imported_objects, print_table

ENCODER = "google/bert_uncased_L-2_H-128_A-2"
NOISE_SETTINGS = [(noise_type, noise_rate) for noise_type in ("uniform", "similar") for noise_rate in (0.05, 0.1, 0.2)]
# Less noise costs about as much accuracy as a change of seed does.
MIN_RETRAINED_NOISE_RATE = 0.2


@dataclass
class Task:
    """A training job. `inputs` and `labels` have the keys "train" and "test"."""

    inputs: dict[str, list[torch.Tensor]]
    labels: dict[str, np.ndarray]
    class_centroids: np.ndarray  # (class_count, feature_count), of the raw inputs
    create_model: Callable[[], torch.nn.Module]
    collate_inputs: Callable[[list[torch.Tensor]], dict[str, torch.Tensor]]
    settings: dict


class AugmentedClassifier(torch.nn.Module):
    """`dihcl_convnet_tiny`, which in training shifts each batch by up to a pixel and mirrors half of its images."""

    def __init__(self, class_count):
        super().__init__()
        self.network = timm.create_model("dihcl_convnet_tiny", num_classes=class_count, in_chans=1)
        self.to(memory_format=torch.channels_last)

    def forward(self, pixel_values, labels):
        if self.training:
            top, left = torch.randint(3, (2,)).tolist()
            images = pad(pixel_values, (1, 1, 1, 1))[..., top : top + 28, left : left + 28]
            pixel_values = torch.where(torch.rand(len(images), 1, 1, 1) < 0.5, images.flip(3), images)
        logits = self.network(pixel_values)
        return {"loss": cross_entropy(logits, labels), "logits": logits}


def load_image_task(source):
    """Train from scratch on 10,000 images, and test on 5,000."""
    splits = datasets.load_dataset(source).with_format("numpy")
    columns = {"train": splits["train"][:10_000], "test": splits["test"][:5_000]}
    images = {name: torch.from_numpy(split["image"])[:, None] / 255 for name, split in columns.items()}
    labels = {name: split["label"] for name, split in columns.items()}
    settings = {"num_train_epochs": 10, "per_device_train_batch_size": 128, "learning_rate": 0.1, "weight_decay": 5e-4}
    settings |= {"optim": "sgd", "optim_args": "momentum=0.9,nesterov=true", "warmup_steps": 0.2, "max_grad_norm": 0}
    return Task(
        {name: list(values) for name, values in images.items()},
        labels,
        compute_centroids(images["train"].flatten(1).numpy(), labels["train"]),
        partial(AugmentedClassifier, labels["train"].max() + 1),
        lambda inputs: {"pixel_values": torch.stack(inputs)},
        settings,
    )


def load_text_task(source, label_column, class_step):
    """Fine-tune all layers of `ENCODER` on one class in `class_step`, with all rows of those classes."""
    splits = {name: split.to_pandas() for name, split in datasets.load_dataset(source).items()}
    classes = np.unique(splits["train"][label_column])[::class_step]
    splits = {name: splits[name][splits[name][label_column].isin(classes)] for name in ("train", "test")}
    labels = {name: np.searchsorted(classes, split[label_column]) for name, split in splits.items()}
    tokenizer = AutoTokenizer.from_pretrained(ENCODER)
    tokens = {name: tokenizer(list(split["text"]))["input_ids"] for name, split in splits.items()}
    # Embeddings of tokens that never occur have no effect, and would take most of the optimizer's time.
    vocabulary = np.unique(np.concatenate([[tokenizer.pad_token_id], *tokens["train"], *tokens["test"]]))

    def create_model():
        model = AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=len(classes))
        embeddings = model.get_input_embeddings().weight[vocabulary].detach()
        model.set_input_embeddings(torch.nn.Embedding.from_pretrained(embeddings, freeze=False, padding_idx=0))
        return model

    def collate_inputs(inputs):
        input_ids = pad_sequence(inputs, batch_first=True)
        return {"input_ids": input_ids, "attention_mask": (input_ids > 0).long()}

    settings = {"num_train_epochs": 3, "per_device_train_batch_size": 32, "learning_rate": 1e-3, "warmup_steps": 0.1}
    return Task(
        {name: [torch.from_numpy(np.searchsorted(vocabulary, ids)) for ids in rows] for name, rows in tokens.items()},
        labels,
        compute_centroids(TfidfVectorizer().fit_transform(splits["train"]["text"]).toarray(), labels["train"]),
        create_model,
        collate_inputs,
        settings | {"train_sampling_strategy": "group_by_length"},
    )


TASKS = {
    "fashion_mnist": load_image_task,
    "banking77": partial(load_text_task, label_column="category", class_step=4),
    "clinc150": partial(load_text_task, label_column="label", class_step=7),
}


def compute_centroids(features, labels):
    return np.stack([features[labels == label].mean(0) for label in range(labels.max() + 1)])


def corrupt_labels(task, noise_type, noise_rate, seed):
    """Move a fraction `noise_rate` of the labels to another class: a random one, or that of the nearest centroid."""
    rng, labels, centroids = np.random.default_rng(seed), task.labels["train"], torch.from_numpy(task.class_centroids)
    if noise_type == "uniform":
        wrong_labels = (labels + rng.integers(1, len(centroids), len(labels))) % len(centroids)
    else:
        wrong_labels = torch.cdist(centroids, centroids).fill_diagonal_(torch.inf).argmin(1).numpy()[labels]
    return np.where(rng.permutation(len(labels)) < noise_rate * len(labels), wrong_labels, labels)


def build_rows(inputs, labels, indices):
    return [{"input_ids": inputs[index], "labels": int(labels[index]), "index": index} for index in indices]


def train_model(task, labels, indices, seed, trainer_class=Trainer, on_batch=None):
    """Train on the rows at `indices`. `on_batch` gets the logits, labels and row indices of each training batch."""
    set_seed(seed)
    model, batches = task.create_model(), []

    def collate_rows(rows):
        batch_labels = torch.tensor([row["labels"] for row in rows])
        if on_batch:
            batches.append((batch_labels, [row["index"] for row in rows]))
        return {**task.collate_inputs([row["input_ids"] for row in rows]), "labels": batch_labels}

    def report_batch(module, args, outputs):
        if on_batch and module.training:
            on_batch(outputs["logits"].detach(), *batches.pop(0))

    model.register_forward_hook(report_batch)
    with tempfile.TemporaryDirectory() as output_directory:
        settings = {"remove_unused_columns": False, "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
        args = TrainingArguments(
            output_directory, seed=seed, per_device_eval_batch_size=64, **settings, **task.settings
        )
        rows = build_rows(task.inputs["train"], labels, indices)
        trainer = trainer_class(model=model, args=args, train_dataset=rows, data_collator=collate_rows)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return trainer


def predict_logits(trainer, inputs, indices):
    """Return the logits of the rows at `indices`, which run in order of length."""
    trainer.args.train_sampling_strategy, order = "random", np.argsort([len(inputs[index]) for index in indices])
    logits = trainer.predict(build_rows(inputs, np.zeros(len(inputs)), indices[order])).predictions
    return logits[np.argsort(order)]


def measure_accuracy(task, trainer):
    logits = predict_logits(trainer, task.inputs["test"], np.arange(len(task.labels["test"])))
    return float((logits.argmax(1) == task.labels["test"]).mean())


@dataclass
class Detection:
    """The candidate rankings, of which the best is reported, and the flags. Each has shape `(row_count,)`."""

    scores: list[np.ndarray]
    is_flagged: np.ndarray
    visits: int
    trainer: Trainer | None = None


def detect_with_dihcl(task, labels, seed):
    """One run of `DIHCLTrainer` with its defaults."""
    table = train_model(task, labels, range(len(labels)), seed, DIHCLTrainer).hardness_table().to_pandas()
    scores = table["label_issue_score"].fillna(table["label_issue_score"].min())
    return Detection([scores], (table["issue_type"] == "label").to_numpy(), int(table["visits"].sum()))


def detect_with_aum(task, labels, seed):
    """One run of `Trainer`. AUM's own threshold needs two more runs, so rows with a negative area are flagged."""
    calculator = AUMCalculator(tempfile.gettempdir())
    trainer = train_model(task, labels, range(len(labels)), seed, on_batch=calculator.update)
    areas = np.array([calculator.sums[index] / calculator.counts[index] for index in range(len(labels))])
    return Detection([-areas], areas < 0, sum(calculator.counts.values()), trainer)


def detect_with_cleanlab(task, labels, seed):
    """Five folds of `Trainer`, both of cleanlab's main scores, and `find_label_issues` with its defaults."""
    probabilities = np.zeros((len(labels), len(task.class_centroids)))
    for train_indices, test_indices in StratifiedKFold(5, shuffle=True, random_state=seed).split(labels, labels):
        logits = predict_logits(train_model(task, labels, train_indices, seed), task.inputs["train"], test_indices)
        probabilities[test_indices] = torch.from_numpy(logits).softmax(1)
    methods = ("self_confidence", "normalized_margin")
    scores = [-get_label_quality_scores(labels, probabilities, method=method) for method in methods]
    visits = 4 * len(labels) * task.settings["num_train_epochs"]
    return Detection(scores, find_label_issues(labels, probabilities, n_jobs=1), visits)


DETECTORS = {"hf-dihcl": detect_with_dihcl, "AUM": detect_with_aum, "cleanlab": detect_with_cleanlab}


def measure_detection(load_task, finder, noise_type, noise_rate, seed):
    """Return the finder's figures. AUM's run also gives the accuracy of `Trainer` on the labels as they are."""
    task = load_task()
    labels = corrupt_labels(task, noise_type, noise_rate, seed)
    is_wrong, start = labels != task.labels["train"], time.process_time()
    detection = DETECTORS[finder](task, labels, seed)
    result = {"visits": detection.visits, "cpu_seconds": round(time.process_time() - start, 2)}
    result["flagged_fraction"] = float(detection.is_flagged.mean())
    result["max_class_flagged_fraction"] = (np.bincount(labels, detection.is_flagged) / np.bincount(labels)).max()
    if noise_rate:
        result["average_precision"] = max(average_precision_score(is_wrong, score) for score in detection.scores)
        result["f1"] = f1_score(is_wrong, detection.is_flagged)
    if detection.trainer:
        result["accuracy"] = measure_accuracy(task, detection.trainer)
    if finder == "hf-dihcl" and noise_rate >= MIN_RETRAINED_NOISE_RATE:
        trainer = train_model(task, labels, np.flatnonzero(~detection.is_flagged), seed)
        result["cleaned_accuracy"] = measure_accuracy(task, trainer)
    return result


def format_noisy_row(results, clean_accuracy):
    """Return one table row from the results of all finders on one noise setting."""
    ours, noisy_accuracy = results["hf-dihcl"], results["AUM"]["accuracy"]
    accuracies = (clean_accuracy, noisy_accuracy, ours["cleaned_accuracy"]) if "cleaned_accuracy" in ours else ()
    return [
        *(" / ".join(f"{result[name]:.3f}" for result in results.values()) for name in ("average_precision", "f1")),
        " / ".join(f"{ours[name] / results['cleanlab'][name]:.2f}" for name in ("visits", "cpu_seconds")),
        " / ".join(f"{100 * value:.1f}" for value in accuracies),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=list(TASKS))
    parser.add_argument("dataset", help="Its Hub name or local directory.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--finders", nargs="+", default=list(DETECTORS), choices=list(DETECTORS))
    args = parser.parse_args()
    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    freeze_imported_objects()
    load_task, store = cache(partial(TASKS[args.name], args.dataset)), ResultStore("label_issues")

    def get_results(finders, noise_type, noise_rate):
        key = {"dataset": args.name, "noise_type": noise_type, "noise_rate": noise_rate, "seed": args.seed}
        measure = partial(measure_detection, load_task, noise_type=noise_type, noise_rate=noise_rate, seed=args.seed)
        return {finder: store.get_or_measure(partial(measure, finder), **key, finder=finder) for finder in finders}

    clean = get_results([finder for finder in args.finders if finder != "cleanlab"], "uniform", 0)
    noisy = {setting: get_results(args.finders, *setting) for setting in NOISE_SETTINGS}
    if args.finders == list(DETECTORS):
        ours = clean["hf-dihcl"]
        print(f"Unmodified: {ours['flagged_fraction']:.2%} flagged, at most", end=" ")
        print(f"{ours['max_class_flagged_fraction']:.1%} of a class. Columns: {' / '.join(DETECTORS)}.")
        header = ["Wrong labels", "Average precision", "F1", "Visits / CPU time", "Accuracy: clean / noisy / cleaned"]
        rows = [
            [f"{noise_rate:.0%} {noise_type}", *format_noisy_row(results, clean["AUM"]["accuracy"])]
            for (noise_type, noise_rate), results in noisy.items()
        ]
        print_table(header, rows)


if __name__ == "__main__":
    main()
