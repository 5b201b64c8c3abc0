"""Keep a causal language model from computing the logits of a prompt that has no labels."""

import inspect
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from hf_dihcl.trainers.adapter import has_batch_overrides
from hf_dihcl.trainers.padding_check import MODEL_ERRORS

SUPPORTED_INPUTS = frozenset(["input_ids", "attention_mask", "labels", "position_ids", "token_type_ids"])


def trim_logits(inputs: Mapping[str, Any], start: int) -> dict[str, Any]:
    """Return the inputs with which the model computes the logits and the loss from column `start` on."""
    labels = inputs["labels"][:, start:].contiguous()
    return {**inputs, "labels": labels, "logits_to_keep": labels.shape[1]}


@dataclass
class LogitTrimmer:
    """Trims the logits of each pass, once a check on one row has shown that the loss does not read them.

    Attributes:
        model: The model, without the wrappers for several processes.
        output_layer: Its module that computes the logits.
        tolerance: The largest relative error of the loss.
        is_exact: The result of the check. Each call of `train` repeats it.
    """

    model: nn.Module
    output_layer: nn.Module
    tolerance: float
    is_exact: bool | None = None

    @classmethod
    def from_trainer(cls, trainer: Any, base_model: Any, tolerance: float) -> Self | None:
        """Return None unless `base_model` takes `logits_to_keep`, and the batches pass through no user's code."""
        if has_batch_overrides(trainer) or trainer.compute_loss_func or trainer.label_smoother or trainer.row_loss_func:
            return None
        if "logits_to_keep" not in inspect.signature(base_model.forward).parameters:
            return None
        output_layer = base_model.get_output_embeddings()
        return None if output_layer is None else cls(trainer.model, output_layer, tolerance)

    def trim(self, inputs: Any, starts: list[int], isolation: AbstractContextManager[None]) -> Any:
        """Return `inputs`, with the logits trimmed if possible.

        Args:
            inputs: The inputs of one pass.
            starts: For each row, the first column that predicts a label, or at least the width if there is none.
            isolation: The `isolate_check` to run a check in.
        """
        if self.is_exact is False or not SUPPORTED_INPUTS.issuperset(inputs):
            return inputs
        shape, start = inputs["labels"].shape, min(starts)
        if not 0 < start < shape[1] or any(getattr(x, "shape", None) != shape for x in inputs.values()):
            return inputs
        if self.is_exact is None:
            row = starts.index(start)
            with isolation, torch.enable_grad():
                self.is_exact = self._check({key: value[row : row + 1] for key, value in inputs.items()}, start)
        return trim_logits(inputs, start) if self.is_exact else inputs

    def _check(self, inputs: Mapping[str, Tensor], start: int) -> bool:
        logits: list[Tensor] = []

        def detach_logits(module: nn.Module, args: Any, output: Tensor) -> Tensor:
            logits.append(output.detach().requires_grad_())
            return logits[-1]

        try:
            with self.output_layer.register_forward_hook(detach_logits):
                expected = self.model(**inputs)["loss"]
            (gradient,) = torch.autograd.grad(expected, logits)
            with torch.no_grad():
                actual = self.model(**trim_logits(inputs, start))["loss"]
        except MODEL_ERRORS:
            return False
        is_unread = gradient.shape[:2] == inputs["labels"].shape and not gradient[:, :start].any()
        return is_unread and torch.allclose(actual, expected, rtol=self.tolerance, atol=self.tolerance)
