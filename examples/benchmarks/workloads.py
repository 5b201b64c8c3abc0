"""The training jobs that contenders are compared on. Each builds the plain `Trainer` that a user would write."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
import torch
from datasets import Dataset, load_dataset
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
    set_seed,
)

import run_image_classification

from .harness import RECIPES_DIRECTORY, build_flags

ENCODER, TINY_ENCODER = "sentence-transformers/all-MiniLM-L6-v2", "google/bert_uncased_L-2_H-128_A-2"
SOURCES = {
    "fashion_mnist": "zalando-datasets/fashion_mnist",
    "cifar10": "uoft-cs/cifar10",
    "banking77": "legacy-datasets/banking77",
    "clinc150": "clinc150",
    "gsm8k": "gsm8k",
    "bible": "kjv.txt",
    "babi_dir": "en-10k",
}
SOURCE_HELP = {
    "bible": "The output of `bible -f gen1:1-rev22:21`.",
    "babi_dir": "The unpacked bAbI tasks.",
    "clinc150": "A dataset with the columns text, label and domain.",
    "gsm8k": "A dataset with the columns prompt and completion.",
}


def add_sources(parser: argparse.ArgumentParser, *names: str) -> None:
    """Add a flag for the location of each named data source."""
    for name in names:
        help_text = SOURCE_HELP.get(name, "A Hub name or a local directory.")
        parser.add_argument(f"--{name}", default=SOURCES[name], help=help_text)


@dataclass(frozen=True)
class Workload:
    """A data source, a model and the arguments of `TrainingArguments`.

    Attributes:
        row_count: If set, only this many random training rows are used, and at most as many evaluation rows.
        noise_rate: The fraction of training rows with a wrong label, the same rows at every seed.
        imbalance: Training rows are dropped so that the first class is this many times as large as the last.
    """

    title: str
    builder: Callable[..., Trainer]
    source: str
    model: str
    learning_rate: float
    epochs: float = 3
    batch_size: int = 32
    label_column: str = "label"
    row_count: int | None = None
    noise_rate: float = 0.0
    imbalance: float = 1.0
    options: dict = field(default_factory=dict)

    def build_trainer(self, path: str, split: str, seed: int, output_directory: str, **arguments) -> Trainer:
        """Return the plain `Trainer`. With `split="validation"`, a tenth of the training rows is held out."""
        set_seed(seed)
        defaults = {
            "output_dir": output_directory,
            "seed": seed,
            "learning_rate": self.learning_rate,
            "num_train_epochs": self.epochs,
            "per_device_train_batch_size": self.batch_size,
            "per_device_eval_batch_size": self.batch_size,
            "save_strategy": "no",
            "disable_tqdm": True,
            "use_cpu": not torch.cuda.is_available(),
            "bf16": torch.cuda.is_available(),
        }
        return self.builder(self, path, split, defaults | arguments)

    def load_splits(self, path: str, split: str) -> tuple[Dataset, Dataset]:
        splits = load_dataset(path)
        if split == "validation":
            splits = splits["train"].train_test_split(0.1, seed=0)
        return tuple(
            rows.shuffle(0).take(min(self.row_count or len(rows), len(rows)))
            for rows in (splits["train"], splits["test"])
        )

    def add_noise(self, labels: np.ndarray, class_count: int) -> np.ndarray:
        rng = np.random.default_rng(0)
        is_wrong = rng.permutation(len(labels)) < self.noise_rate * len(labels)
        return (labels + is_wrong * rng.integers(1, class_count, len(labels))) % class_count


def compute_accuracies(prediction) -> dict[str, float]:
    labels = prediction.label_ids
    is_correct = prediction.predictions.argmax(-1) == labels
    worst = min(is_correct[labels == label].mean() for label in np.unique(labels))
    return {"accuracy": float(is_correct.mean()), "worst_class_accuracy": float(worst)}


def build_text_trainer(workload: Workload, path: str, split: str, arguments: dict) -> Trainer:
    tokenizer, (train, test) = AutoTokenizer.from_pretrained(workload.model), workload.load_splits(path, split)
    classes = np.unique(train[workload.label_column][:])
    ranks = np.searchsorted(classes, train[workload.label_column][:]) / (len(classes) - 1)
    train = train.select(np.flatnonzero(np.random.default_rng(0).random(len(train)) < workload.imbalance**-ranks))
    train_labels, test_labels = (np.searchsorted(classes, rows[workload.label_column][:]) for rows in (train, test))
    train, test = (
        Dataset.from_dict({**tokenizer(rows["text"][:], truncation=True, **workload.options), "labels": labels})
        for rows, labels in ((train, workload.add_noise(train_labels, len(classes))), (test, test_labels))
    )
    model = AutoModelForSequenceClassification.from_pretrained(workload.model, num_labels=len(classes), dtype="float32")
    args = TrainingArguments(warmup_steps=0.1, **arguments)
    return Trainer(model, args, None, train, test, tokenizer, compute_metrics=compute_accuracies)


def build_completion_trainer(workload: Workload, path: str, split: str, arguments: dict) -> Trainer:
    tokenizer = AutoTokenizer.from_pretrained(workload.model)
    tokenizer.pad_token = tokenizer.eos_token

    def tokenize_row(row):
        prompt, completion = tokenizer([f"{row['prompt']}\n", row["completion"] + tokenizer.eos_token])["input_ids"]
        return {"input_ids": prompt + completion, "labels": [-100] * len(prompt) + completion}

    train, test = (
        rows.map(tokenize_row, remove_columns=rows.column_names) for rows in workload.load_splits(path, split)
    )
    model = AutoModelForCausalLM.from_pretrained(workload.model, dtype="float32")
    args = TrainingArguments(warmup_steps=0.1, **arguments)
    return Trainer(model, args, DataCollatorForSeq2Seq(tokenizer), train, test, tokenizer)


@cache
def decode_images(workload_title: str, path: str, split: str) -> list[list[dict]]:
    workload = next(each for each in WORKLOADS.values() if each.title == workload_title)
    return [
        [{"pixel_values": np.asarray(row["img"]), "labels": row["label"]} for row in rows]
        for rows in workload.load_splits(path, split)
    ]


def build_pretrained_image_trainer(workload: Workload, path: str, split: str, arguments: dict) -> Trainer:
    """Images stay 32 x 32 bytes until they are on the device, so that the loader is never what is measured."""

    def prepare_images(model, args, kwargs):
        images = (kwargs["pixel_values"].permute(0, 3, 1, 2) / 255 - 0.45) / 0.226
        images = torch.nn.functional.interpolate(images, workload.options["image_size"], mode="bilinear")
        return args, kwargs | {"pixel_values": images}

    model = AutoModelForImageClassification.from_pretrained(
        workload.model, num_labels=10, ignore_mismatched_sizes=True, dtype="float32"
    )
    model.register_forward_pre_hook(prepare_images, with_kwargs=True)
    args = TrainingArguments(warmup_steps=0.1, **arguments)
    return Trainer(model, args, None, *decode_images(workload.title, path, split), compute_metrics=compute_accuracies)


def build_scratch_image_trainer(workload: Workload, path: str, split: str, arguments: dict) -> Trainer:
    flags = build_flags(plain=True, dataset_name=path, model_name_or_path=workload.model, **arguments)
    flags += build_flags(train_val_split=0.1) if split == "validation" else []
    return run_image_classification.prepare_trainer([str(RECIPES_DIRECTORY / "small_images.json"), *flags])[0]


BANKING = Workload("Banking77", build_text_trainer, "banking77", ENCODER, 3e-4, label_column="category")
DOMAINS = Workload("CLINC150 domains", build_text_trainer, "clinc150", ENCODER, 2e-4, label_column="domain")
DINO = Workload(
    "CIFAR-10, DINOv2",
    build_pretrained_image_trainer,
    "cifar10",
    "facebook/dinov2-small",
    2e-5,
    batch_size=128,
    options={"image_size": 224},
)
GSM8K = Workload("GSM8K", build_completion_trainer, "gsm8k", "distilbert/distilgpt2", 5e-4, batch_size=16)
# Versions of the two above that one CPU core can run.
RESNET = replace(
    DINO,
    title="CIFAR-10 (10,000 rows), ResNet-18",
    model="timm/resnet18.a1_in1k",
    learning_rate=8e-3,
    row_count=10_000,
    options={"image_size": 32},
)
SHORT_GSM8K = replace(GSM8K, title="GSM8K (128 rows), DistilGPT2", row_count=128)
TINY = replace(DOMAINS, title="CLINC150 domains, BERT-tiny", model=TINY_ENCODER, learning_rate=1e-3)

WORKLOADS = {
    "banking77": BANKING,
    "intents": Workload("CLINC150 intents", build_text_trainer, "clinc150", ENCODER, 3e-4),
    "domains": DOMAINS,
    "cifar10": DINO,
    "cifar10_small": RESNET,
    "fashion": Workload("Fashion-MNIST", build_scratch_image_trainer, "fashion_mnist", "dihcl_convnet", 0.1, 16, 128),
    "gsm8k": GSM8K,
    "gsm8k_small": SHORT_GSM8K,
    "domains_padded": replace(
        DOMAINS, title="CLINC150 domains, padded to 128", options={"padding": "max_length", "max_length": 128}
    ),
    "domains_one_epoch": replace(DOMAINS, title="CLINC150 domains, one epoch", epochs=1),
    "cifar10_small_one_epoch": replace(RESNET, title=f"{RESNET.title}, one epoch", epochs=1),
    "domains_tiny": TINY,
    "noisy": replace(TINY, title="20% wrong labels", row_count=5000, noise_rate=0.2),
    "long_tail": replace(TINY, title="A long tail", imbalance=30),
    "underfit": replace(BANKING, title="An underfit model", model=TINY_ENCODER, learning_rate=1e-3),
    "memorized": replace(TINY, title="Memorized rows", row_count=1000, epochs=15),
}
