"""Small models, data and arguments for the trainer tests."""

import numpy as np
import torch
from datasets import Dataset
from torch import nn
from transformers import TrainerCallback, TrainingArguments

from hf_dihcl import DIHCLConfig, DIHCLTrainer, Subset, SyllabusConfig, SyllabusTrainer


class Net(nn.Module):
    """A two-layer classifier. `batch_indices` records each training batch's row indices, read from `x[:, 0]`."""

    def __init__(self, dropout=0.0, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.body = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(dropout))
        self.head = nn.Linear(8, 3)
        self.batch_indices = []

    def forward(self, x, labels=None):
        if self.training:
            self.batch_indices.append(x[:, 0].long().tolist())
        logits = self.head(self.body(x[:, 1:]))
        if labels is None:
            return {"logits": logits}
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def generate_tensors(row_count=40):
    """Return features whose first column is the row index, and labels that are a noisy function of the others."""
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(row_count, 4, generator=generator)
    labels = (x[:, :3] + 0.5 * torch.randn(row_count, 3, generator=generator)).argmax(1)
    return torch.cat([torch.arange(row_count)[:, None], x], 1), labels


def build_dataset(row_count=40):
    x, labels = generate_tensors(row_count)
    return Dataset.from_dict(
        {"x": x.tolist(), "labels": labels.tolist(), "note": [f"row {i}" for i in range(row_count)]}
    )


def build_arguments(output_directory, arguments_class=TrainingArguments, **overrides):
    settings = {
        "per_device_train_batch_size": 4,
        "num_train_epochs": 4,
        "learning_rate": 0.05,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": True,
        "report_to": "none",
    }
    return arguments_class(output_dir=str(output_directory), **{**settings, **overrides})


def build_trainer(
    output_directory, config=None, model=None, data=None, trainer_class=DIHCLTrainer, trainer_kwargs=None, **overrides
):
    """Build a trainer. `config` is a `DIHCLConfig` or a dict of its fields. `overrides` go to `TrainingArguments`."""
    config = config if isinstance(config, DIHCLConfig) else DIHCLConfig(**{"budget": 0.6, **(config or {})})
    model, data = Net() if model is None else model, build_dataset() if data is None else data
    return trainer_class(
        model=model,
        args=build_arguments(output_directory, **overrides),
        train_dataset=data,
        dihcl_config=config,
        **trainer_kwargs or {},
    )


def train_trainer(*args, **kwargs):
    trainer = build_trainer(*args, **kwargs)
    trainer.train()
    return trainer


def build_tasks():
    """Return three task datasets, whose row indices start at 0, 100 and 200."""
    rows = build_dataset(203)
    return {"a": rows.select(range(30)), "b": rows.select(range(100, 117)), "c": rows.select(range(200, 203))}


def build_syllabus_trainer(output_directory, config=None, model=None, data=None, trainer_kwargs=None, **overrides):
    """Build a `SyllabusTrainer`. `config` is a dict of `SyllabusConfig` fields. See `build_trainer` for the rest."""
    return SyllabusTrainer(
        model=Net() if model is None else model,
        args=build_arguments(output_directory, **{"max_steps": 12, **overrides}),
        train_dataset=build_tasks() if data is None else data,
        syllabus_config=SyllabusConfig(**config or {}),
        **trainer_kwargs or {},
    )


def flatten_weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def assert_same_table(actual, expected):
    np.testing.assert_equal(actual.to_dict(), expected.to_dict())


def select_first_rows(candidates, subset_size, rng):
    """Select the first `subset_size` rows, with weights that increase linearly from 0.2 to 1.8."""
    return Subset(np.arange(subset_size), weights=np.linspace(0.2, 1.8, subset_size))


class GradientRecorder(TrainerCallback):
    """Records the flattened gradient of each optimizer step in `steps`."""

    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.steps.append(flatten_gradients(model))


def flatten_gradients(model):
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten().cpu() for p in parameters])


# Training arguments that keep the parameters constant, so that every step can be recomputed after training.
FROZEN_SETTINGS = {"learning_rate": 0.0, "optim": "sgd", "max_grad_norm": 0, "train_sampling_strategy": "sequential"}
