"""The sets of tasks that syllabi are compared on. Each builder returns the arguments of a `SyllabusTrainer`."""

import random
from collections import Counter
from dataclasses import dataclass
from functools import cache, partial
from itertools import batched, chain
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from datasets import load_dataset
from sklearn.datasets import load_digits

import run_babi
import run_repeat_copy

from .harness import Perceptron, build_flags
from .workloads import TINY_ENCODER

# The encoder keeps only the tokens that are most frequent in the tasks, which makes a CPU step several times faster.
VOCABULARY_SIZE = 3000
BLOCK_SIZE, EVALUATED_BLOCK_COUNT = 32, 48


@dataclass(frozen=True)
class Mixture:
    """A benchmark. `metric` is averaged over the evaluated tasks. With a `goal`, a run stops when it is reached."""

    title: str
    build_arguments: object  # (paths, split, seed) -> the trainer's keyword arguments, without `args`
    step_count: int
    learning_rate: float
    batch_size: int = 32
    target_task: str | None = None
    metric: str = "loss"
    goal: float | None = None
    evaluation_count: int = 10


def select_half(rows, split: str):
    return rows[split == "test" :: 2]


def shrink_vocabulary(model, token_lists) -> dict[int, int]:
    """Keep the embeddings of BERT's special tokens and of the most frequent ones, and return their new ids."""
    frequent = [token for token, _ in Counter(chain.from_iterable(token_lists)).most_common(VOCABULARY_SIZE)]
    tokens = list(dict.fromkeys([0, 100, 101, 102, 103, *frequent]))
    with torch.no_grad():
        for parameter in model.parameters():
            if len(parameter) == model.config.vocab_size:
                parameter[: len(tokens)] = parameter[tokens]
    model.resize_token_embeddings(len(tokens))
    return {token: index for index, token in enumerate(tokens)}


def build_noise_arguments(paths, split: str, seed: int) -> dict:
    """The digits of scikit-learn, two tasks of random inputs and labels, and digits with shuffled labels."""
    (pixels, labels), rng = load_digits(return_X_y=True), np.random.default_rng(0)

    def build_rows(pixels, labels):
        return [{"pixel_values": x, "labels": y} for x, y in zip(np.float32(pixels), labels.tolist(), strict=True)]

    rows = build_rows(pixels / 16, labels)
    tasks = {f"random {x}": build_rows(rng.random((1200, 64)), rng.integers(10, size=1200)) for x in (1, 2)}
    tasks |= {"shuffled": build_rows(pixels[:1200] / 16, rng.permutation(labels[:1200])), "digits": rows[:1200]}
    model = Perceptron(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
    return {"model": model, "train_dataset": tasks, "eval_dataset": {"digits": select_half(rows[1200:], split)}}


def build_copy_arguments(paths, split: str, seed: int) -> dict:
    trainer, _ = run_repeat_copy.prepare_trainer(build_flags(seed=seed, output_dir=paths.scratch_directory))
    names = ("model", "train_dataset", "eval_dataset", "data_collator", "compute_metrics")
    return {name: getattr(trainer, name) for name in names}


@cache
def tokenize_sources(bible: str, banking77: str, clinc150: str, gsm8k: str, babi_dir: str) -> dict[str, list[int]]:
    verses = [line.split(" ", 1) for line in Path(bible).read_text().splitlines()]
    rng, tokenizer = random.Random(0), hf.AutoTokenizer.from_pretrained(TINY_ENCODER)

    def get_verses(*names):
        return [text for reference, text in verses if reference.split(":")[0].rstrip("0123456789") in names]

    def read_column(path, name, row_count):
        return load_dataset(path, split="train").shuffle(seed=0)[name][:row_count]

    sources = {
        "Mark": get_verses("Mark"),
        "Luke and Acts": get_verses("Luke", "Acts"),
        "bank queries": read_column(banking77, "text", 10_000),
        "assistant queries": read_column(clinc150, "text", 800),
        "word problems": read_column(gsm8k, "prompt", 3000),
        "bAbI stories": next(Path(babi_dir).glob("qa2_*train.txt")).read_text().splitlines()[:20_000],
        "numbers": [" ".join(map(str, rng.choices(range(100), k=20))) for _ in range(3000)],
        "one line, repeated": ["All rights reserved. Click here to subscribe."] * 8000,
    }
    return {
        name: list(chain.from_iterable(tokenizer(texts, add_special_tokens=False)["input_ids"]))
        for name, texts in sources.items()
    }


def build_source_arguments(paths, split: str, seed: int, evaluated_tasks: tuple[str, ...] = ()) -> dict:
    """Masked language modelling on eight sources of unequal size, whose ends are held out."""
    sources = tokenize_sources(paths.bible, paths.banking77, paths.clinc150, paths.gsm8k, paths.babi_dir)
    model, rng = hf.AutoModelForMaskedLM.from_pretrained(TINY_ENCODER), np.random.default_rng(0)
    new_ids, tasks, evaluated = shrink_vocabulary(model, sources.values()), {}, {}
    for name, tokens in sources.items():
        blocks = np.array(list(batched((new_ids.get(x, 1) for x in tokens), BLOCK_SIZE, strict=False))[:-1])
        is_masked = rng.random(blocks.shape) < 0.15
        is_masked[:, 7] = True
        pairs = zip(np.where(is_masked, new_ids[103], blocks), np.where(is_masked, blocks, -100), strict=True)
        rows = [{"input_ids": inputs, "labels": labels} for inputs, labels in pairs]
        tasks[name] = rows[: -2 * EVALUATED_BLOCK_COUNT]
        if name in (evaluated_tasks or sources):
            evaluated[name] = select_half(rows[-2 * EVALUATED_BLOCK_COUNT :], split)
    return {"model": model, "train_dataset": tasks, "eval_dataset": evaluated}


def build_classifier_arguments(tasks: dict, evaluated: dict) -> dict:
    """Both dicts hold pairs of a text and its class. A text keeps its last 64 tokens."""
    tokenizer = hf.AutoTokenizer.from_pretrained(TINY_ENCODER, truncation_side="left")
    classes = sorted({label for splits in (tasks, evaluated) for rows in splits.values() for _, label in rows})
    model = hf.AutoModelForSequenceClassification.from_pretrained(TINY_ENCODER, num_labels=len(classes))
    tokens = [
        {
            name: tokenizer([x for x, _ in rows], truncation=True, max_length=64)["input_ids"]
            for name, rows in each.items()
        }
        for each in (tasks, evaluated)
    ]
    new_ids = shrink_vocabulary(model, chain.from_iterable(tokens[0].values()))
    train_dataset, eval_dataset = (
        {
            name: [
                {"input_ids": [new_ids.get(token, 1) for token in ids], "labels": classes.index(label)}
                for ids, (_, label) in zip(each_tokens[name], rows, strict=True)
            ]
            for name, rows in each.items()
        }
        for each, each_tokens in zip((tasks, evaluated), tokens, strict=True)
    )
    return {
        "model": model,
        "train_dataset": train_dataset,
        "eval_dataset": eval_dataset,
        "data_collator": hf.DataCollatorWithPadding(tokenizer),
        "compute_metrics": run_babi.compute_error_rate,
    }


def build_domain_arguments(paths, split: str, seed: int) -> dict:
    """The 150 intents of CLINC150. Its ten domains are the tasks, cut to between 150 and 1,500 rows."""
    splits, tasks, evaluated = load_dataset(paths.clinc150).shuffle(seed=0), {}, {}
    for rows, groups in ((splits["train"], tasks), (splits[split], evaluated)):
        for text, label, domain in zip(*(rows[name][:] for name in ("text", "label", "domain")), strict=True):
            groups.setdefault(str(domain), []).append((text, label))
    sizes = np.geomspace(1500, 150, len(tasks)).astype(int)
    tasks = {name: rows[:size] for (name, rows), size in zip(tasks.items(), sizes, strict=True)}
    return build_classifier_arguments(tasks, {name: rows[:90] for name, rows in evaluated.items()})


def build_babi_arguments(paths, split: str, seed: int) -> dict:
    tasks, evaluated = (
        {
            path.name.split("_")[0]: [(" ".join(x), answer) for x, answer in run_babi.read_questions(path, 40)]
            for path in sorted(Path(paths.babi_dir).glob(f"qa*_{name}.txt"))
        }
        for name in ("train", "test")
    )
    return build_classifier_arguments(tasks, {name: select_half(rows, split)[:200] for name, rows in evaluated.items()})


MIXTURES = {
    "noise": Mixture("Digits beside three tasks of noise", build_noise_arguments, 600, 1e-3),
    "noise_target": Mixture("Digits beside noise, as target", build_noise_arguments, 600, 1e-3, 32, "digits"),
    "sources": Mixture("Eight sources of text", build_source_arguments, 300, 5e-4, 16),
    "sources_target": Mixture(
        "Eight sources, with Mark as target",
        partial(build_source_arguments, evaluated_tasks=("Mark",)),
        300,
        5e-4,
        16,
        "Mark",
    ),
    "domains": Mixture("CLINC150's domains", build_domain_arguments, 400, 1e-3),
    "repeat_copy": Mixture("Repeat copy, 4 x 4", build_copy_arguments, 3000, 1e-2, 32, "4 x 4", "bit_error", 0.01, 60),
    "babi": Mixture("bAbI", build_babi_arguments, 3000, 5e-4, metric="error", evaluation_count=3),
}
