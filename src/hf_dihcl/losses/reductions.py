"""Assign the terms of traced reductions to the rows of a batch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_dihcl.losses.forward_pass import ForwardPass
from hf_dihcl.losses.layout import BatchLayout
from hf_dihcl.losses.tracing import Reduction


@dataclass
class RowReduction:
    """A reduction whose terms belong to rows. It adds `coefficient * totals.sum()` to the loss.

    Attributes:
        totals: Each row's summed terms, of shape `(row_count,)`.
        counts: Each row's number of terms, or their class weights, of shape `(row_count,)`.
        coefficient: The derivative of the loss by any one term.
    """

    reduction: Reduction
    layout: BatchLayout
    totals: Tensor
    counts: Tensor
    coefficient: Tensor


def find_row_reductions(forward_pass: ForwardPass) -> list[RowReduction]:
    """Return the traced reductions that the loss depends on, and whose terms can be assigned to rows.

    If there are others that it depends on, `forward_pass.has_batch_terms` is set.
    """
    loss, reductions = forward_pass.loss, forward_pass.tracer.reductions if forward_pass.tracer else []
    if not (reductions and loss.requires_grad):
        return []
    with torch.enable_grad():
        edges = [reduction.edge for reduction in reductions]
        derivatives = torch.autograd.grad(loss.mean(), edges, retain_graph=True, allow_unused=True)
    row_reductions = []
    for reduction, derivative in zip(reductions, derivatives, strict=True):
        if derivative is None:
            continue
        terms, term_counts = reduction.compute_terms()
        if reduction.rows is not None and len(terms) == forward_pass.layout.row_count:
            terms = torch.zeros_like(terms).index_add(0, reduction.rows, terms)
        if aligned := next(_align_terms(forward_pass, reduction.mask, terms, term_counts), None):
            layout, terms, term_counts = aligned
            counts = layout.sum_rows(term_counts)
            coefficient = derivative.float() / counts.sum() if reduction.is_mean else derivative.float()
            row_reductions.append(RowReduction(reduction, layout, layout.sum_rows(terms), counts, coefficient))
    # A sum over all terms may mask some of them first, so a mean is the better source of counts.
    row_reductions.sort(key=lambda each: not each.reduction.is_mean)
    row_reductions = [each for each in row_reductions if each.layout.row_count == row_reductions[0].layout.row_count]
    forward_pass.has_batch_terms = len(row_reductions) < sum(derivative is not None for derivative in derivatives)
    return row_reductions


def sum_contributions(reductions: list[RowReduction]) -> Tensor:
    """Return each row's part of the loss, of shape `(row_count,)`."""
    return torch.stack([each.coefficient.nan_to_num(0.0, 0.0, 0.0) * each.totals for each in reductions]).sum(0)


def _align_terms(
    forward_pass: ForwardPass, mask: Tensor | None, terms: Tensor, counts: Tensor
) -> Iterator[tuple[BatchLayout, Tensor, Tensor]]:
    """Yield each layout that the terms fit, with the terms and their counts reshaped to it."""
    layout = forward_pass.layout
    if terms.ndim == 0:
        return
    if mask is not None and len(terms) == int(mask.sum()) < mask.numel():
        shape = (*mask.shape, *terms.shape[1:])
        unmasked = [values.new_zeros(shape).index_put((mask,), values) for values in (terms, counts)]
        yield from _align_terms(forward_pass, None, *unmasked)
    if layout.token_rows is not None:
        sequence = terms[None] if terms.ndim == 1 else terms.reshape(*terms.shape[:2], -1).sum(2)
        if layout.fits(sequence):
            yield layout, sequence, counts.reshape(*sequence.shape, -1).sum(2)
    if row_layout := layout.match_length(len(terms)):
        yield row_layout, terms, counts
    if len(terms) % layout.row_count == 0 and len(terms) // layout.row_count in _list_row_sizes(forward_pass):
        yield layout, terms.reshape(layout.row_count, -1), counts.reshape(layout.row_count, -1)


def _list_row_sizes(forward_pass: ForwardPass) -> set[int]:
    """Return the numbers of terms that a row can have in a flattened tensor, with or without a shift by one token."""
    tensors = [x for x in (*forward_pass.inputs.values(), *forward_pass.outputs.values()) if isinstance(x, Tensor)]
    shapes = [x.shape for x in tensors if x.ndim > 1 and len(x) == forward_pass.layout.row_count]
    return {size for shape in shapes for size in (shape[1], shape[1] - 1, math.prod(shape[1:]))}
