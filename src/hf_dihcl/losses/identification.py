"""Choose the reader for a run from its first forward pass."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from hf_dihcl.losses.forward_pass import ForwardPass, TraceScope
from hf_dihcl.losses.gradient_hooks import reaches_sources
from hf_dihcl.losses.heads import Head, LossTerms, compute_single_label_loss, list_candidate_heads
from hf_dihcl.losses.readers import (
    MAX_DEFERRED_LOGIT_COUNT,
    ROW_LOSS_FUNC_HELP,
    BatchReader,
    FunctionReader,
    HeadReader,
    RowLossFunc,
    RowLossReader,
    SmallClassifierReader,
    TracedReader,
    get_target_counts,
)
from hf_dihcl.losses.reductions import RowReduction, find_row_reductions, sum_contributions
from hf_dihcl.losses.row_losses import RowLosses
from hf_dihcl.scores.measurements import Normalization


@dataclass(frozen=True)
class LossContext:
    """What the trainer knows about its loss before the first pass.

    Attributes:
        model_config: The `config` of the model, if it has one.
        is_causal: Whether the model is expected to shift its labels by one token.
        is_opaque: Whether the model's `forward` cannot be traced: it is compiled, or it is sharded, so that a
            derivative through its outputs would start a backward pass's collectives.
        is_mixed_precision: Whether the loss is only accurate to half precision.
        process_count: The number of data-parallel processes or devices.
    """

    model_config: Any = None
    is_causal: bool = False
    is_opaque: bool = False
    is_mixed_precision: bool = False
    process_count: int = 1
    label_name: str = "labels"
    row_loss_func: RowLossFunc | None = None

    @property
    def initial_scope(self) -> TraceScope:
        """The scope that `identify_reader` needs."""
        return TraceScope.OUTSIDE_MODEL if self.is_opaque else TraceScope.EVERYWHERE


@dataclass
class _Candidate:
    head: Head
    terms: LossTerms
    losses: RowLosses


@torch.no_grad()
def identify_reader(forward_pass: ForwardPass, context: LossContext) -> RowLossReader | None:
    """Return the fastest reader that explains the loss of `forward_pass`.

    Returns:
        The reader, or None if the loss is zero, constant or not finite, and so fits any reader.

    Raises:
        ValueError: If no reader can split the loss into rows.
    """
    has_row_pairs = forward_pass.tracer is not None and forward_pass.tracer.has_row_pairs
    candidates = [] if has_row_pairs else _list_candidates(forward_pass, context)
    if context.row_loss_func is not None:
        head = next((each.head for each in candidates if each.head is compute_single_label_loss), None)
        return FunctionReader(head=head, label_name=context.label_name, row_loss_func=context.row_loss_func)
    loss = forward_pass.loss
    if not (loss.requires_grad and loss.isfinite().all() and loss.count_nonzero()):
        return None
    if reductions := find_row_reductions(forward_pass):
        return _identify_from_reductions(forward_pass, context, candidates, reductions)
    if has_row_pairs:
        return BatchReader(head=None, label_name=context.label_name)
    return _identify_from_value(forward_pass, context, candidates)


def build_fallback_reader(forward_pass: ForwardPass, context: LossContext) -> RowLossReader:
    """Return a reader for a single pass for which `identify_reader` returned None."""
    if (candidates := _list_candidates(forward_pass, context)) and not find_row_reductions(forward_pass):
        return HeadReader(head=candidates[0].head, label_name=context.label_name, scale=1, uses_hooks=False)
    return TracedReader(head=candidates[0].head if candidates else None, label_name=context.label_name)


@torch.no_grad()
def has_row_interactions(forward_pass: ForwardPass, context: LossContext) -> bool:
    """Return whether the loss is not a sum over rows, as with in-batch negatives or a router's loss."""
    # The user's function may assign terms to rows where the trace cannot.
    if context.row_loss_func is None and (reductions := find_row_reductions(forward_pass)):
        # A mean times its own count cannot be told from a mean times a constant, and the two need other weights.
        first, count = reductions[0], float(reductions[0].counts.sum())
        is_undivided = first.reduction.is_mean and math.isclose(float(first.coefficient), 1, rel_tol=1e-3)
        if forward_pass.has_batch_terms or (is_undivided and count > 1 and count != context.process_count):
            return True
    has_router_loss = forward_pass.outputs.get("aux_loss") is not None
    return has_router_loss or (forward_pass.tracer is not None and forward_pass.tracer.has_row_pairs)


def _list_candidates(forward_pass: ForwardPass, context: LossContext) -> list[_Candidate]:
    inputs = {"labels": forward_pass.inputs.get(context.label_name), **forward_pass.inputs}
    candidates = []
    for head in list_candidate_heads(forward_pass.outputs, inputs, context.model_config, context.is_causal):
        terms = head(forward_pass.outputs, inputs)
        if forward_pass.layout.fits(terms.loss):
            candidates.append(_Candidate(head, terms, RowLosses.from_terms(terms, forward_pass.layout)))
    return candidates


def _identify_from_reductions(
    forward_pass: ForwardPass, context: LossContext, candidates: list[_Candidate], reductions: list[RowReduction]
) -> RowLossReader:
    first = reductions[0]
    contributions = sum_contributions(reductions)
    candidates = [each for each in candidates if len(each.losses.totals) == len(contributions)]
    tolerance = _get_tolerance(forward_pass, context)
    totals = sum(each.totals for each in reductions)
    exact = next((each for each in candidates if _compute_error(each.losses.totals, totals) <= tolerance), None)
    # A custom loss is measured with the standard loss that ranks the rows most like it. Ties keep the order given.
    candidate = exact or min(
        candidates,
        key=lambda each: round(_compute_error(_normalize(each.losses.totals), _normalize(contributions)), 1),
        default=None,
    )

    counts = get_target_counts(first, candidate.terms if candidate else None, forward_pass.layout)
    normalization = _identify_normalization(forward_pass, context, first, counts)
    reader = TracedReader(
        head=candidate.head if candidate else None, label_name=context.label_name, normalization=normalization
    )
    denominator = reader.get_denominator(forward_pass, counts.sum())
    is_multiplied = math.isclose(float(first.coefficient * denominator), context.process_count, rel_tol=tolerance)
    if normalization is Normalization.STEP or (is_multiplied and forward_pass.item_count is not None):
        reader.process_factor = context.process_count

    if exact and all(each.reduction.is_standard for each in reductions):
        candidate = exact
        denominator = reader.get_denominator(forward_pass, candidate.losses.counts.sum())
        # Rounded, so that a resumed run, which starts from another batch, finds the same scale.
        scale = float(contributions.sum() / candidate.losses.totals.sum() * denominator) / reader.process_factor
        scale = 1.0 if math.isclose(scale, 1, rel_tol=tolerance) else float(f"{scale:.4g}")
        return _build_head_reader(forward_pass, context, candidate, normalization, reader.process_factor, scale)
    is_in_model = any(each.reduction.is_in_model for each in reductions)
    reader.scope = TraceScope.EVERYWHERE if is_in_model else TraceScope.OUTSIDE_MODEL
    assert forward_pass.tracer is not None
    reader.untraced_modules = forward_pass.tracer.untraced_modules
    return reader


def _identify_normalization(
    forward_pass: ForwardPass, context: LossContext, reduction: RowReduction, counts: Tensor
) -> Normalization:
    coefficients = _list_coefficients(forward_pass, context, counts)
    coefficient = max(abs(float(reduction.coefficient)), 1e-30)
    errors = {key: round(abs(math.log(value / coefficient)), 3) for key, value in coefficients.items()}
    if not reduction.reduction.is_mean:
        return min(errors, key=errors.__getitem__)
    # A mean may have been multiplied by its count again, and then divided by that of the step.
    assert forward_pass.tracer is not None
    is_step = forward_pass.tracer.divides_by_item_count and errors[Normalization.STEP] < 0.01
    return Normalization.STEP if is_step else Normalization.BATCH


def _identify_from_value(forward_pass: ForwardPass, context: LossContext, candidates: list[_Candidate]) -> HeadReader:
    """Match the value of a loss that could not be traced, because it was compiled, fused or run in other threads."""
    loss, tolerance = float(forward_pass.loss.mean()), _get_tolerance(forward_pass, context)
    router_loss, router_term = forward_pass.outputs.get("aux_loss"), 0.0
    if isinstance(router_loss, Tensor):
        router_term = float(router_loss.mean()) * getattr(context.model_config, "router_aux_loss_coef", 0)
    # DataParallel returns one loss for each replica, and `Trainer` takes their mean.
    replica_count, process_count = forward_pass.loss.numel(), context.process_count
    device_count = process_count if forward_pass.loss.ndim else 1
    for candidate in candidates:
        losses = candidate.losses
        for normalization, coefficient in _list_coefficients(forward_pass, context, losses.counts).items():
            is_step, is_batch = normalization is Normalization.STEP, normalization is Normalization.BATCH
            value = coefficient * float(losses.totals.sum()) / replica_count / (process_count if is_step else 1)
            if is_batch:
                chunks = (each.chunk(replica_count) for each in (losses.totals, losses.counts))
                value = fmean(float(x.sum() / y.sum()) for x, y in zip(*chunks, strict=True))
            for factor in (process_count,) if is_step and device_count == 1 else (1, process_count):
                expected_losses = (factor * value + x * router_term for x in (0, 1, factor))
                if any(math.isclose(expected, loss, rel_tol=tolerance) for expected in expected_losses):
                    process_factor = factor / (1 if is_batch else device_count)
                    reader = _build_head_reader(forward_pass, context, candidate, normalization, process_factor, 1.0)
                    reader.device_count = device_count
                    return reader
    raise ValueError(
        f"Cannot determine each row's loss from the outputs {list(forward_pass.outputs)} and the inputs "
        f"{list(forward_pass.inputs)}. {ROW_LOSS_FUNC_HELP}"
    )


def _build_head_reader(
    forward_pass: ForwardPass,
    context: LossContext,
    candidate: _Candidate,
    normalization: Normalization,
    process_factor: float,
    scale: float,
) -> HeadReader:
    sources = candidate.terms.sources
    uses_hooks = reaches_sources(forward_pass.loss, sources)
    is_small = candidate.head is compute_single_label_loss and sources[0].numel() <= MAX_DEFERRED_LOGIT_COUNT
    return (SmallClassifierReader if is_small and uses_hooks else HeadReader)(
        head=candidate.head,
        label_name="labels" if "labels" in forward_pass.inputs else context.label_name,
        normalization=normalization,
        process_factor=process_factor,
        scale=scale,
        uses_hooks=uses_hooks,
    )


def _list_coefficients(forward_pass: ForwardPass, context: LossContext, counts: Tensor) -> dict[Normalization, float]:
    """Return the factor that each normalization applies to the summed loss, the most probable first."""
    coefficients = {Normalization.BATCH: 1 / max(float(counts.sum()), 1e-30), Normalization.NONE: 1.0}
    if forward_pass.item_count is None:
        return coefficients
    item_count = max(float(torch.as_tensor(forward_pass.item_count).max()), 1)
    return {Normalization.STEP: context.process_count / item_count} | coefficients


def _get_tolerance(forward_pass: ForwardPass, context: LossContext) -> float:
    if forward_pass.loss.ndim:  # under DataParallel, Trainer rounds each device's share of the target count down
        return 0.1
    is_half = context.is_mixed_precision or forward_pass.loss.dtype in (torch.float16, torch.bfloat16)
    return 1e-2 if is_half else 1e-4


def _normalize(values: Tensor) -> Tensor:
    return values / values.norm()


def _compute_error(actual: Tensor, expected: Any) -> float:
    """Return the relative distance between two vectors."""
    error = float(torch.dist(actual, expected.to(actual.device)) / expected.norm())
    return error if math.isfinite(error) else math.inf
