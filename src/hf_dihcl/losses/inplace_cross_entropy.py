"""A cross-entropy over a vocabulary whose backward pass allocates no tensor of the logits' size, instead of two."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# With fewer logits, the additional small operations cost more than is saved.
MIN_LOGIT_COUNT = 2**20
CROSS_ENTROPY_SIGNATURE = inspect.signature(functional.cross_entropy)


class InplaceCrossEntropy(torch.autograd.Function):
    """Turns the saved log-probabilities into the gradient of the logits."""

    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor, ignore_index: int, reduction: str) -> Tensor:
        log_probs = logits.log_softmax(1)
        context.save_for_backward(log_probs, targets)
        context.ignore_index, context.is_mean = ignore_index, reduction == "mean"
        return functional.nll_loss(log_probs, targets, ignore_index=ignore_index, reduction=reduction)

    @staticmethod
    @once_differentiable
    def backward(context: Any, loss_gradient: Tensor) -> tuple[Tensor, None, None, None]:
        log_probs, targets = context.saved_tensors
        is_valid = (targets != context.ignore_index)[:, None]
        scales = is_valid * (loss_gradient / is_valid.sum().clamp(min=1) if context.is_mean else loss_gradient)
        is_graph_retained = torch._C._autograd._get_current_graph_task_keep_graph()
        gradient = (log_probs.exp() if is_graph_retained else log_probs.exp_()).mul_(scales)
        return gradient.scatter_add_(1, targets[:, None] * is_valid, -scales), None, None, None


class _CrossEntropyMode(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is functional.cross_entropy and (arguments := _select_plain_arguments(args, kwargs)):
            return InplaceCrossEntropy.apply(*arguments)
        return function(*args, **kwargs)


def _select_plain_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, Tensor, int, str] | None:
    """Return the arguments of `InplaceCrossEntropy` for a call of `cross_entropy`, or None if it needs more."""
    call = CROSS_ENTROPY_SIGNATURE.bind(*args, **kwargs)
    call.apply_defaults()
    logits, targets, ignore_index, reduction = map(call.arguments.pop, ("input", "target", "ignore_index", "reduction"))
    has_options = any(isinstance(value, Tensor | bool) or value for value in call.arguments.values())
    is_plain = (type(logits), logits.dtype, logits.ndim, targets.dtype) == (Tensor, torch.float32, 2, torch.long)
    # A checkpoint, which has these hooks, would recompute torch's own loss, and so find other tensors saved.
    has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    if has_options or has_hooks or not is_plain or reduction == "none" or logits.numel() < MIN_LOGIT_COUNT:
        return None
    return logits, targets, ignore_index, reduction


def find_output_layer(model: Any) -> nn.Module | None:
    """Return the vocabulary's layer of a model with transformers' own loss, which takes no second derivative."""
    with suppress(AttributeError, NotImplementedError):
        has_own_loss_function = hasattr(model, "_loss_function")
        if inspect.unwrap(model.forward).__module__.startswith("transformers.") and not has_own_loss_function:
            return model.get_output_embeddings()
    return None


@contextmanager
def use_inplace_cross_entropy(output_layer: nn.Module) -> Iterator[None]:
    """Within the context, replace each plain cross-entropy that follows a call of `output_layer`.

    Only then does the mode start, because it slows every operation.
    """

    def enter_mode(*_: Any) -> None:
        handle.remove()
        mode.enter_context(_CrossEntropyMode())

    with ExitStack() as mode, output_layer.register_forward_hook(enter_mode) as handle:
        yield
