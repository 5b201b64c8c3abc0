"""Errors for unsupported datasets, samplers and `Trainer` internals."""

import pytest
import torch
from transformers import Trainer

from hf_dihcl import DIHCLMixin, DIHCLTrainer
from toys import Net, build_dataset, build_trainer, train_trainer


class CustomSamplerTrainer(DIHCLTrainer):
    def _get_train_sampler(self, train_dataset=None):
        return torch.utils.data.RandomSampler(self.train_dataset)


class CustomLoaderTrainer(DIHCLTrainer):
    def get_train_dataloader(self):
        return torch.utils.data.DataLoader(self.train_dataset, 4)


class WeightedSamplerTrainer(Trainer):
    def _get_train_sampler(self, train_dataset=None):
        return torch.utils.data.WeightedRandomSampler([1.0] * 40, 40)


@pytest.mark.parametrize(
    ("build_settings", "message"),
    [
        (
            lambda: {"data": build_dataset().to_iterable_dataset(), "max_steps": 5, "config": {"selection": "rand"}},
            "streaming=True",
        ),
        (lambda: {"data": []}, "no rows"),
        (lambda: {"config": {"budget": 0.2, "warm_epochs": 1}}, r"smallest possible for this run is 0\.325"),
        (lambda: {"data": build_dataset(3), "dataloader_drop_last": True}, "turn off dataloader_drop_last"),
        (
            lambda: {"trainer_class": CustomSamplerTrainer, "config": {"selection": "rand"}},
            "its own training loader or sampler",
        ),
        (
            lambda: {"trainer_class": CustomLoaderTrainer, "config": {"selection": "rand"}},
            "its own training loader or sampler",
        ),
        (
            lambda: {
                "trainer_class": type("CombinedTrainer", (DIHCLMixin, WeightedSamplerTrainer), {}),
                "config": {"selection": "rand"},
            },
            "can't honour a WeightedRandomSampler",
        ),
    ],
)
def test_unsupported_input_is_rejected_before_the_first_step(tmp_path, build_settings, message):
    model = Net()
    with pytest.raises(ValueError, match=message):
        train_trainer(tmp_path, model=model, **build_settings())
    assert not model.batch_indices


def test_incompatible_private_hook_error_names_the_hook(tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "_run_epoch", lambda self, model, loader: None)
    with pytest.raises(RuntimeError, match="Trainer._run_epoch has changed"):
        build_trainer(tmp_path)


def test_incompatible_set_initial_training_values_raises(tmp_path, monkeypatch):
    original_method = Trainer.set_initial_training_values
    monkeypatch.setattr(
        Trainer,
        "set_initial_training_values",
        lambda self, args, dataloader: original_method(self, args, dataloader)[::-1],
    )
    with pytest.raises(RuntimeError, match="Trainer.set_initial_training_values has changed"):
        train_trainer(tmp_path)
