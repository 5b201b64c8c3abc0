"""Fine-tune a pretrained encoder with Trainer, then with DIHCLTrainer and nothing else changed.

The task is to tell which package of Python's standard library a docstring's first paragraph is from, so only the
model is downloaded.
"""

import argparse
import ast
import random
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import torch
import transformers
from datasets import Dataset, disable_progress_bars
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

from hf_dihcl import DIHCLTrainer

PACKAGES = ["asyncio", "email", "logging", "unittest"]
TEST_FRACTION = 0.25


def read_docstrings() -> Dataset:
    """Return the first paragraph of each distinct docstring in `PACKAGES`, labelled with its package."""
    label_by_text = {}
    for label, package in enumerate(PACKAGES):
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) and (
                    text := ast.get_docstring(node)
                ):
                    label_by_text[" ".join(text.split("\n\n")[0].split())] = label
    rows = [{"text": text, "labels": label} for text, label in label_by_text.items()]
    random.Random(0).shuffle(rows)
    return Dataset.from_list(rows)


def fine_tune(trainer_class, model_name: str, tokenizer, splits, seed: int) -> str:
    """Train for three epochs, and return a row of the table."""
    transformers.set_seed(seed)
    model = AutoModelForSequenceClassification.from_pretrained(model_name, num_labels=len(PACKAGES))
    with tempfile.TemporaryDirectory() as output_directory:
        args = TrainingArguments(
            output_directory,
            num_train_epochs=3,
            learning_rate=2e-4,
            warmup_steps=0.1,
            per_device_train_batch_size=32,
            seed=seed,
            save_strategy="no",
            use_cpu=True,
            disable_tqdm=False,
        )
        trainer = trainer_class(model, args, train_dataset=splits["train"], processing_class=tokenizer)
        start_time = time.process_time()
        trainer.train()
        seconds = time.process_time() - start_time
        prediction = trainer.predict(splits["test"])
    accuracy = 100 * (prediction.predictions.argmax(1) == prediction.label_ids).mean()
    return f"{trainer_class.__name__:14}{seconds:12.0f}{accuracy:10.1f}{prediction.metrics['test_loss']:15.3f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model_name_or_path", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    disable_progress_bars()
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model_name_or_path)
        AutoModelForSequenceClassification.from_pretrained(args.model_name_or_path)
    except OSError as error:
        sys.exit(
            f"The demo could not download {args.model_name_or_path}. Check the connection to huggingface.co.\n{error}"
        )
    rows = read_docstrings().map(lambda batch: tokenizer(batch["text"], truncation=True, max_length=48), batched=True)
    splits = rows.train_test_split(TEST_FRACTION, shuffle=False)
    lines = [fine_tune(each, args.model_name_or_path, tokenizer, splits, args.seed) for each in (Trainer, DIHCLTrainer)]
    print(
        f"\n{len(splits['train']):,} training rows, {len(splits['test'])} test rows, one CPU thread, seed {args.seed}"
    )
    print(f"{'':14}{'CPU seconds':>12}{'accuracy':>10}{'held-out loss':>15}", *lines, sep="\n")


if __name__ == "__main__":
    main()
