"""Clip and update on a CPU without the work that only other devices need. The weights stay those of `Trainer`."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_dihcl.utils.attributes import override_attributes

NORM_EPSILON = 1e-6  # that of `clip_grad_norm_`


@contextmanager
def streamline_cpu_update(accelerator: Any, optimizer: Any) -> Iterator[None]:
    """Within the context, a small model's update saves about as much time as tracking its rows takes.

    Both overrides replace a private method, and have no effect if its library has renamed it.
    """
    clip = partial(_clip_gradients, getattr(accelerator, "_clip_grad_norm_dtensor_aware", None))
    with (
        override_attributes(accelerator, _clip_grad_norm_dtensor_aware=clip),
        # Adam's check for graph capture searches the file system for a GPU's driver in every step.
        override_attributes(getattr(optimizer, "optimizer", optimizer), _accelerator_graph_capture_health_check=bool),
    ):
        yield


@torch.no_grad()
def _clip_gradients(
    fallback: Callable[..., Tensor] | Any, parameters: list[nn.Parameter], max_norm: float, **options: Any
) -> Tensor:
    """Return the norm, and multiply the gradients only if it is too large. On a GPU that test would wait."""
    gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
    is_plain = {(type(x), x.dtype, x.is_cpu) for x in gradients} == {(Tensor, torch.float32, True)}
    if not is_plain or options != {"norm_type": 2}:
        return fallback(parameters, max_norm, **options)
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    if max_norm != math.inf and not (factor := float(max_norm) / (norm + NORM_EPSILON)) >= 1:
        torch._foreach_mul_(gradients, factor)
    return norm
