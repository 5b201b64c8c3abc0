"""Run the Python blocks of a page of the manual, in order, in the working directory."""

import re
import sys
from pathlib import Path

from datasets import Dataset
from transformers import Trainer, TrainingArguments

from zoo import MODELS, build_llama, build_tokenizer

LANGUAGE_MODEL_NAME = "distilbert/distilgpt2"


def read_code_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", Path(page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def run_page(page):
    """Run the code blocks with `model`, `args` and `train` predefined, and return their namespace."""
    rows = {"input_ids": [[2 + i % 7, 2 + i % 5, 3] for i in range(64)], "labels": [i % 7 % 3 for i in range(64)]}
    args = TrainingArguments("out", num_train_epochs=4, use_cpu=True, disable_tqdm=True, save_strategy="epoch")
    namespace = {
        "model": MODELS["single label"]()[0],
        "args": args,
        "train": Dataset.from_dict(rows),
        "Trainer": Trainer,
    }
    build_llama().save_pretrained(LANGUAGE_MODEL_NAME)  # a directory of that name takes the place of the Hub's model
    build_tokenizer().save_pretrained(LANGUAGE_MODEL_NAME)
    for block in read_code_blocks(page):
        exec(block, namespace)
    return namespace


if __name__ == "__main__":
    run_page(sys.argv[1])
