"""No activation outlives its step, even if the garbage collector never runs."""

import gc

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import TrainerCallback

from hf_dihcl import DIHCLConfig, DIHCLTrainer
from hf_dihcl.sampling import cost_model
from toys import build_arguments
from zoo import MODELS, collate_rows


class ActivationCounter(TrainerCallback):
    """Counts the outputs of linear modules and convolutions that are still allocated at the end of each step."""

    def __init__(self, model):
        self.storages, self.counts = [], []
        for module in model.modules():
            if isinstance(module, torch.nn.Linear | torch.nn.Conv2d):
                # A hook would keep the last layer from being trimmed.
                module.forward = lambda x, forward=module.forward: self.record_output(forward(x))

    def record_output(self, output):
        self.storages.append(StorageWeakRef(output.untyped_storage()))
        return output

    def on_step_end(self, *args, **kwargs):
        self.counts.append(sum(not storage.expired() for storage in self.storages))


@pytest.fixture(autouse=True)
def disable_garbage_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(
    "name", ["single label", "token classification", "causal language model", "encoder-decoder", "image classification"]
)
def test_no_activation_outlives_its_step(tmp_path, monkeypatch, name):
    monkeypatch.setattr(cost_model, "CPU_OVERHEADS", cost_model.DeviceOverheads(1, 0, 0, 1))
    monkeypatch.setattr("hf_dihcl.losses.inplace_cross_entropy.MIN_LOGIT_COUNT", 0)
    model, rows, _ = MODELS[name]()
    counter, args = ActivationCounter(model), build_arguments(tmp_path, num_train_epochs=2)
    config = DIHCLConfig(budget=0.8)
    DIHCLTrainer(model, args, collate_rows, rows * 4, callbacks=[counter], dihcl_config=config).train()
    assert counter.storages and set(counter.counts) == {0}
