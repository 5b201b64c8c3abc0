"""Small tasks for the tests of mixtures."""

import numpy as np
import torch

from toys import build_dataset, build_syllabus_trainer


class DigitClassifier(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))

    def forward(self, x, labels):
        return {"loss": torch.nn.functional.cross_entropy(logits := super().forward(x), labels), "logits": logits}


def build_digit_rows(pixels, labels):
    return [{"x": x, "labels": y} for x, y in zip(np.float32(pixels / 16), labels.tolist(), strict=True)]


def train_digits(tmp_path, tasks, config=None, trainer_kwargs=None, **settings):
    torch.manual_seed(0)
    settings = {"max_steps": 600, "per_device_train_batch_size": 32, "learning_rate": 0.005} | settings
    trainer = build_syllabus_trainer(tmp_path, config, DigitClassifier(), tasks, trainer_kwargs, **settings)
    trainer.train()
    return trainer


def train_syllabus(*args, **kwargs):
    trainer = build_syllabus_trainer(*args, **kwargs)
    trainer.train()
    return trainer


def build_named_rows():
    return build_dataset(200).map(lambda row: {"source": "ab"[int(row["x"][0]) // 100]}).shuffle(seed=0)
