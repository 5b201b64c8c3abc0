"""Train one weighted step with frozen parameters, and compare it with a reference."""

import torch

from hf_dihcl import DIHCLTrainer
from toys import FROZEN_SETTINGS, GradientRecorder, flatten_gradients, select_first_rows, train_trainer
from zoo import collate_rows

WEIGHTS = torch.linspace(0.2, 1.8, 4)
FIRST_ROWS_CONFIG = {"selection": select_first_rows, "budget": 0.75}


def train_frozen(tmp_path, model, rows, collator=collate_rows, trainer_kwargs=None, **settings):
    """Train one epoch on eight rows and a weighted step on the first four. Return row losses and its gradient."""
    recorder, trainer_kwargs = GradientRecorder(), trainer_kwargs or {}
    trainer_kwargs = {"data_collator": collator, "callbacks": [recorder], **trainer_kwargs}
    trainer_class = trainer_kwargs.pop("trainer_class", DIHCLTrainer)
    trainer = train_trainer(
        tmp_path,
        FIRST_ROWS_CONFIG,
        model,
        rows,
        trainer_class,
        trainer_kwargs,
        num_train_epochs=2,
        **FROZEN_SETTINGS | settings,
    )
    return torch.tensor(trainer.hardness_table()["last_loss"][:]), recorder.steps[-1]


def assert_weighted_step(result, model, expected_losses, term_counts=None, extra_loss=0.0):
    term_counts = torch.ones(4) if term_counts is None else torch.tensor(term_counts[:4])
    torch.testing.assert_close(result[0], torch.stack(expected_losses).detach(), rtol=1e-4, atol=1e-6)
    model.zero_grad()
    ((torch.stack(expected_losses[:4]) * WEIGHTS * term_counts).sum() / term_counts.sum() + extra_loss).backward()
    torch.testing.assert_close(result[1], flatten_gradients(model), rtol=1e-3, atol=1e-5)
