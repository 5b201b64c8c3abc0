"""Call the optimizer without Accelerate's wrapper, where that adds nothing but its own time."""

from collections.abc import Callable
from inspect import unwrap
from typing import Any

from accelerate import DistributedType
from accelerate.optimizer import AcceleratedOptimizer


def find_direct_step(optimizer: Any) -> Callable[..., Any] | None:
    """Return a replacement for `optimizer.step`, or None if the wrapper has work to do.

    The wrapper searches the file system for a package twice in every step, which takes a small model longer than
    tracking its rows does.
    """
    step = unwrap(optimizer.step)
    is_plain = type(optimizer) is AcceleratedOptimizer and getattr(step, "__func__", step) is AcceleratedOptimizer.step
    if not is_plain or optimizer.scaler is not None or "lomo" in type(optimizer.optimizer).__module__:
        return None
    if optimizer.accelerator_state.distributed_type == DistributedType.XLA:
        return None
    return lambda closure=None: optimizer.optimizer.step(closure)
