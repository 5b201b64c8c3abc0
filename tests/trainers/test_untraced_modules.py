"""A loss that a model computes itself is traced, but its backbone runs at full speed."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.overrides import _get_current_function_mode_stack

from hf_dihcl import DIHCLTrainer
from hf_dihcl.losses.tracing import LossTracer
from toys import FROZEN_SETTINGS, build_arguments


def compute_focal_losses(logits, labels):
    losses = cross_entropy(logits, labels, reduction="none")
    return (1 - (-losses).exp()) ** 2 * losses


class TracerProbe(nn.Module):
    def forward(self, x):
        self.is_traced = any(isinstance(mode, LossTracer) for mode in _get_current_function_mode_stack())
        return x


class FocalHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, features, labels):
        logits = self.layer(features)
        return {"loss": compute_focal_losses(logits, labels).mean(), "logits": logits}


class FocalClassifier(nn.Module):
    def __init__(self, has_device_context):
        super().__init__()
        self.backbone, self.head = nn.Sequential(nn.Linear(5, 4), TracerProbe()), FocalHead()
        self.has_device_context = has_device_context

    def forward(self, x, labels):
        if not self.has_device_context:
            return self.head(self.backbone(x), labels)
        with torch.device("cpu"):
            return self.head(self.backbone(x), labels)


@pytest.mark.parametrize("has_device_context", [False, True])
def test_rows_are_measured_without_tracing_the_backbone(tmp_path, has_device_context):
    torch.manual_seed(0)
    model, x, labels = FocalClassifier(has_device_context), torch.randn(16, 5), torch.arange(16) % 3
    rows = [{"x": features, "labels": label} for features, label in zip(x, labels, strict=True)]
    trainer = DIHCLTrainer(model, build_arguments(tmp_path, num_train_epochs=1, **FROZEN_SETTINGS), train_dataset=rows)
    trainer.train()
    assert has_device_context or not model.backbone[1].is_traced
    assert not _get_current_function_mode_stack()
    expected = compute_focal_losses(model(x, labels)["logits"], labels)
    assert trainer.hardness_table()["last_loss"][:] == pytest.approx(expected.tolist(), abs=1e-5)
