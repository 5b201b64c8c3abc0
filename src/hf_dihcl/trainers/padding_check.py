"""Compare the loss and gradient of a few rows with and without their padding."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_iter

from hf_dihcl.sampling.packing import pack_sequences
from hf_dihcl.trainers.embedding_gradients import find_token_embedding
from hf_dihcl.trainers.padding import LengthGroup, Trimming, build_group
from hf_dihcl.utils.attributes import override_attributes
from hf_dihcl.utils.random_state import preserve_random_state

# Each parameter's gradient is compared at up to about this many evenly spaced elements.
GRADIENT_SAMPLE_SIZE = 4096
# What a model may raise for inputs of another shape than it was written for.
MODEL_ERRORS = (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError)

# Returns the loss of a group's rows, and their target count.
type GroupLossFunc = Callable[[LengthGroup], tuple[Tensor, Tensor]]


class CheckResult(NamedTuple):
    trimming: Trimming
    can_pack: bool = False


def get_tolerance(model: nn.Module, is_mixed_precision: bool, device: torch.device) -> float:
    """Return the relative error within which two results of `model` count as equal."""
    is_half = is_mixed_precision or any(x.element_size() < 4 for x in model.parameters())
    return 0.05 if is_half else 1e-3 if device.type == "cpu" else 1e-2  # a GPU may use TensorFloat-32


def combine_losses(results: list[tuple[Tensor, Tensor]], trimming: str) -> Tensor:
    """Return the loss of a batch from the loss and the target count of each of its groups."""
    if trimming == Trimming.AVERAGED_GROUPS:
        # The mean loss of a group without targets is NaN.
        counts = torch.stack([count for _, count in results]).tolist()
        results = [result for result, count in zip(results, counts, strict=True) if count > 0] or results[:1]
        total_count = sum(count for _, count in results)
        results = [(loss * (count / total_count).to(loss.device), count) for loss, count in results]
    return torch.stack([loss.mean() for loss, _ in results]).sum()


def check_trimming(
    compute_loss: GroupLossFunc,
    model: nn.Module,
    spans: np.ndarray,
    width: int,
    tolerance: float,
    *,
    can_split: bool = False,
    can_pack: bool = False,
    sequences_per_row: int = 1,
) -> CheckResult:
    """Return the ways to run a batch that give the padded loss and gradient.

    Args:
        compute_loss: Runs some rows and columns of the batch.
        model: The model behind `compute_loss`. Its gradients are left unchanged.
        spans: See `BatchInfo`.
        width: The padded width of the batch.
        tolerance: The largest relative error, beyond twice the gradient's own rounding error.
        can_split: Whether to try groups. If so, four rows are used, and otherwise all.
        can_pack: Whether to try packing.
        sequences_per_row: See `BatchInfo`.
    """
    order = np.argsort(spans[:, 1] - spans[:, 0], kind="stable")
    # The shortest rows have the most padding, and groups of unequal length tell a sum from a mean.
    shortest, others = order[:2], order[len(order) // 2 :][:2]
    can_split &= len(order) >= 4
    positions = np.sort(np.concatenate([shortest, others]) if can_split else order)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def summarize(loss: Tensor) -> tuple[Tensor, Tensor]:
        gradients = torch.autograd.grad(loss.mean(), parameters, materialize_grads=True)
        samples = [x.flatten()[:: 1 + x.numel() // GRADIENT_SAMPLE_SIZE].float().cpu() for x in gradients]
        return loss.detach().mean().float().cpu(), torch.cat(samples)

    padded_group = LengthGroup(positions, slice(0, width))
    expected_loss, expected_gradient = summarize(compute_loss(padded_group)[0])

    @cache
    def measure_rounding_error() -> float:
        """Return the change in the padded gradient if the embeddings are scaled by far less than `tolerance`."""
        if (embedding := find_token_embedding(model)) is None:
            return 0.0
        with embedding.register_forward_hook(lambda module, args, output: output * (1 + tolerance / 16)):
            return float(torch.dist(summarize(compute_loss(padded_group)[0])[1], expected_gradient))

    def is_equivalent(loss: Tensor) -> bool:
        loss, gradient = summarize(loss)
        if not (loss - expected_loss).abs() <= tolerance * expected_loss.abs():
            return False
        excess = float(torch.dist(gradient, expected_gradient) - tolerance * expected_gradient.norm())
        return excess <= 0 or excess <= 2 * measure_rounding_error()

    group = build_group(positions, spans, width)
    is_trimmable = is_equivalent(compute_loss(group)[0])
    is_packable, sequence_spans = False, group.get_sequence_spans(spans, sequences_per_row)
    if can_pack and is_trimmable and len(sequence_spans) > 1:
        # At this width two sequences share a row, and a tensor that has the padded width no longer fits.
        packed_width = max(group.width + 1, int(np.sort(np.diff(sequence_spans), None)[:2].sum()))
        with suppress(AttributeError, *MODEL_ERRORS):
            packed_group = replace(group, packing=pack_sequences(sequence_spans, packed_width))
            is_packable = is_equivalent(compute_loss(packed_group)[0])
    if can_split:
        results = [compute_loss(build_group(each, spans, width)) for each in (shortest, others)]
        losses = {mode: combine_losses(results, mode) for mode in (Trimming.SUMMED_GROUPS, Trimming.AVERAGED_GROUPS)}
        trimming = min(losses, key=lambda mode: abs(losses[mode].item() - expected_loss.item()))
        if is_trimmable and is_equivalent(losses[trimming]):
            return CheckResult(trimming, is_packable)
    # Trimming is only shown to be safe if it removed a column.
    if is_trimmable and group.width < width:
        return CheckResult(Trimming.ONE_GROUP, is_packable)
    return CheckResult(Trimming.UNKNOWN if is_trimmable and can_pack else Trimming.NONE, is_packable)


@contextmanager
def isolate_check(trainer: Any, model: nn.Module, device: torch.device) -> Iterator[None]:
    """Turn dropout off, and afterwards restore the random state and the attributes that `compute_loss` changed."""
    # The outermost flag selects the training branch of a loss.
    with (
        disable_dropout(model),
        override_attributes(model, training=True),
        preserve_attributes(trainer),
        preserve_random_state(device),
    ):
        yield


@contextmanager
def disable_dropout(model: nn.Module) -> Iterator[None]:
    """Put the modules in evaluation mode, except those that need training mode for a backward pass."""
    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, nn.RNNBase):  # cuDNN has no backward pass in evaluation mode
                stack.enter_context(override_attributes(module, training=True, dropout=0.0))
            else:
                is_checkpointed = getattr(module, "gradient_checkpointing", False) is True
                stack.callback(setattr, module, "training", module.training)
                module.training = is_checkpointed
        yield


@contextmanager
def preserve_attributes(trainer: Any) -> Iterator[None]:
    """Restore the attributes that `compute_loss` changes within the context, such as a trainer's own metrics."""
    attributes = dict(vars(trainer))
    for name, value in attributes.items():
        is_data = name.endswith(("dataset", "tasks"))  # rows of numbers would be copied for every measurement
        if isinstance(value, dict | list) and not is_data and all(map(_is_scalar, tree_iter(value))):
            vars(trainer)[name] = deepcopy(value)
    try:
        yield
    finally:
        vars(trainer).clear()
        vars(trainer).update(attributes)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.ndim == 0 and not value.requires_grad)
