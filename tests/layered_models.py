"""Tiny transformers of any architecture, and a comparison of their gradients under both trainers."""

from functools import partial

import torch
import transformers as hf
from torch import nn

from hf_dihcl import DIHCLTrainer
from toys import FROZEN_SETTINGS, GradientRecorder, build_arguments
from zoo import SMALL_SIZES, collate_rows

LENGTHS = [3, 14, 4, 6, 2, 5, 7, 3]
PADDED_SIZE = len(LENGTHS) * max(LENGTHS)


def build_model(model_type="bert", auto_class=hf.AutoModelForSequenceClassification, attention=None, **settings):
    tokens = {"vocab_size": 20, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    sizes = SMALL_SIZES | {"num_hidden_layers": 2, "num_labels": 3, "initializer_range": 0.3}
    config = hf.AutoConfig.for_model(model_type, **sizes | tokens | settings)
    for name, value in config.to_dict().items():
        if "drop" in name and isinstance(value, float) and name not in settings:
            setattr(config, name, 0.0)
    return auto_class.from_config(config, attn_implementation=attention)


def build_rows(has_token_labels=False):
    generator = torch.Generator().manual_seed(0)
    texts = [torch.randint(3, 20, (length,), generator=generator).tolist() for length in LENGTHS * 4]
    return [{"input_ids": ids, "labels": ids if has_token_labels else ids[0] % 3} for ids in texts]


class LinearInputRecorder(hf.TrainerCallback):
    """Lists the number of positions in each call of the layers' linear modules in the latest step, without hooks."""

    def on_train_begin(self, args, state, control, model, **kwargs):
        stack = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
        for module in stack.modules():
            if isinstance(module, nn.Linear | hf.pytorch_utils.Conv1D):
                module.forward = partial(self.run_module, module.forward)

    def on_step_begin(self, args, state, control, **kwargs):
        self.sizes = []

    def run_module(self, forward, states):
        self.sizes.append(states.shape[:-1].numel())
        return forward(states)


def compare_with_trainer(tmp_path, build, rows=None, collator=collate_rows, loss_func=None, **settings):
    """Assert equal gradients and losses in every step, and return the `LinearInputRecorder.sizes` of the last."""
    results, rows = [], rows or build_rows()
    for trainer_class in (hf.Trainer, DIHCLTrainer):
        torch.manual_seed(0)
        model, recorder = build(), GradientRecorder()
        settings = FROZEN_SETTINGS | {"per_device_train_batch_size": len(LENGTHS), "logging_steps": 1} | settings
        args = build_arguments(tmp_path, num_train_epochs=1, **settings)
        trainer = trainer_class(model, args, collator, rows, callbacks=[recorder], compute_loss_func=loss_func)

        trainer.add_callback(counter := LinearInputRecorder())
        trainer.train()
        results.append((recorder.steps, [log["loss"] for log in trainer.state.log_history[:-1]]))
    torch.testing.assert_close(*results, rtol=1e-3, atol=5e-5)
    return counter.sizes
