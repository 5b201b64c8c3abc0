"""One call of a trainer's `compute_loss`, with the model outputs and reductions behind it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from copy import copy
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from hf_dihcl.losses.heads import Batch
from hf_dihcl.losses.layout import BatchLayout
from hf_dihcl.losses.tracing import LossTracer


class TraceScope(Enum):
    """The code in which `LossTracer` records reductions."""

    NONE = auto()
    OUTSIDE_MODEL = auto()
    EVERYWHERE = auto()


@dataclass
class ForwardPass:
    """The result of `compute_loss`, and what is needed to split it into rows.

    Attributes:
        result: The return value of `compute_loss`: the loss, or the loss and the outputs.
        raw_outputs: The return value of the model's first call.
        item_count: The argument `num_items_in_batch`.
        has_batch_terms: Whether part of the loss depends on the data, but belongs to no row.
    """

    result: Any
    raw_outputs: Any
    inputs: Batch
    layout: BatchLayout
    item_count: Tensor | float | None
    tracer: LossTracer | None
    has_batch_terms: bool = False

    @classmethod
    def run(
        cls,
        compute_loss: Callable[[Batch], Any],
        model: nn.Module,
        inputs: Batch,
        layout: BatchLayout,
        item_count: Tensor | float | None,
        scope: TraceScope,
        untraced_modules: Sequence[nn.Module] | None = None,
        reshaped_modules: Sequence[nn.Module] = (),
    ) -> Self:
        """Call `compute_loss` exactly once, on a copy of `inputs` that it may change.

        The last two arguments are those of `LossTracer.trace` under `TraceScope.EVERYWHERE`.
        """
        model_outputs: list[Any] = []
        is_grad_enabled = torch.is_grad_enabled()

        def record_outputs(module: nn.Module, args: Any, outputs: Any) -> None:
            # Passes without gradient, such as a teacher's, are not part of the loss.
            if torch.is_grad_enabled() == is_grad_enabled:
                model_outputs.append(outputs)

        # DistributedDataParallel and DeepSpeed's hooks may return copies of the outputs.
        is_engine = type(model).__name__ == "DeepSpeedEngine"
        module: Any = model.module if is_engine or isinstance(model, DistributedDataParallel) else model
        tracer = None if scope is TraceScope.NONE else LossTracer(layout.row_count, item_count)
        if scope is not TraceScope.EVERYWHERE:
            untraced_modules, reshaped_modules = [model], ()
        tracing = tracer.trace(model, untraced_modules, reshaped_modules) if tracer else nullcontext()
        with module.register_forward_hook(record_outputs, prepend=is_engine), tracing:
            result = compute_loss(copy(inputs))
        return cls(result, model_outputs[0] if model_outputs else None, inputs, layout, item_count, tracer)

    @property
    def loss(self) -> Tensor:
        return self.result[0] if isinstance(self.result, tuple) else self.result

    @cached_property
    def outputs(self) -> Batch:
        """The model's outputs by name, whether it returned a mapping, a tuple or a tensor."""
        raw = self.raw_outputs
        if isinstance(raw, Mapping):
            return {name: value for name, value in raw.items() if value is not None}
        if hasattr(raw, "logits"):
            return {name: getattr(raw, name) for name in ("loss", "logits") if getattr(raw, name, None) is not None}
        tensors = [value for value in (raw if isinstance(raw, tuple | list) else [raw]) if isinstance(value, Tensor)]
        names = ["start_logits", "end_logits"] if "start_positions" in self.inputs else ["logits"]
        return dict(zip(["loss", *names] if tensors and tensors[0].ndim == 0 else names, tensors, strict=False))
