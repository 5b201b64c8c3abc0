"""A text task whose rows are mostly easy, and a model that learns it within a few hundred rows."""

import numpy as np
import torch
from datasets import Dataset
from torch import nn

from hf_dihcl import DIHCLConfig
from toys import build_trainer
from zoo import collate_rows

CLASS_COUNT, TOKENS_PER_CLASS = 4, 10


def build_topic_rows(row_count=640):
    """Return rows whose tokens belong to their class, except in every tenth, whose label is random."""
    rng, rows = np.random.default_rng(0), []
    for number in range(row_count):
        topic, random_label = rng.integers(CLASS_COUNT, size=2).tolist()
        tokens = 1 + topic * TOKENS_PER_CLASS + rng.integers(TOKENS_PER_CLASS, size=rng.integers(3, 9))
        label = random_label if number % 10 == 0 else topic
        rows.append({"input_ids": tokens.tolist(), "labels": label, "number": number, "uid": f"row-{number}"})
    return rows


def build_topic_dataset(row_count=640):
    return Dataset.from_list(build_topic_rows(row_count))


class TopicNet(nn.Module):
    """`trained_numbers` and `scored_numbers` record the rows of the passes with and without gradient."""

    def __init__(self, dropout=0.0, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(1 + CLASS_COUNT * TOKENS_PER_CLASS, 16, padding_idx=0)
        self.dropout, self.head = nn.Dropout(dropout), nn.Linear(16, CLASS_COUNT)
        self.trained_numbers, self.scored_numbers = [], []

    def forward(self, input_ids, attention_mask, number, labels):
        (self.trained_numbers if torch.is_grad_enabled() else self.scored_numbers).extend(number.tolist())
        logits = self.head(self.dropout(self.embedding(input_ids).sum(1) / attention_mask.sum(1, keepdim=True)))
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def build_topic_trainer(output_directory, data=None, model=None, collator=collate_rows, config=None, **overrides):
    """`config` is a dict of `DIHCLConfig` fields, and `overrides` go to `TrainingArguments`."""
    settings = {"per_device_train_batch_size": 16, "num_train_epochs": 1, "learning_rate": 0.2} | overrides
    config = DIHCLConfig(**{"trim_padding": False, **(config or {})})
    data, model = build_topic_dataset() if data is None else data, model or TopicNet()
    return build_trainer(output_directory, config, model, data, trainer_kwargs={"data_collator": collator}, **settings)


def train_topics(*args, **kwargs):
    trainer = build_topic_trainer(*args, **kwargs)
    trainer.train()
    return trainer


def get_final_metric(trainer, name):
    return trainer.state.log_history[-1].get(f"dihcl/{name}", 0)
