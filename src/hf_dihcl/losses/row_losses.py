"""Reduce the terms of a loss to measurements for each row."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from hf_dihcl.losses.heads import LossTerms, compute_single_label_loss
from hf_dihcl.losses.layout import BatchLayout
from hf_dihcl.scores.measurements import Measurements

LABEL_FIELDS = ("label", "top_other_class", "confidence", "label_rank")


@dataclass
class RowLosses:
    """Each row's summed loss, and its contribution to the denominator. Both have shape `(row_count,)`."""

    totals: Tensor
    counts: Tensor

    @classmethod
    def from_terms(cls, terms: LossTerms, layout: BatchLayout) -> Self:
        return cls(_sum_valid(terms.loss, terms, layout), _sum_valid(torch.ones_like(terms.loss), terms, layout))


@dataclass(slots=True)
class LazyMeasurements:
    """Tensors with the batch first, from which `build` computes a table of measurements.

    The tensors of many batches can be concatenated first, which is much faster for small models.
    """

    tensors: tuple[Tensor, ...]
    build: Callable[..., Tensor] = torch.as_tensor


@dataclass(frozen=True)
class SingleLabelMeasurer:
    """The `LazyMeasurements.build` of a classifier.

    Its loss is `scale` times the cross-entropy, unless the fields of `RowLosses` follow the labels.
    """

    scale: float = 1.0

    def __call__(self, logits: Tensor, labels: Tensor, *custom_losses: Tensor) -> Tensor:
        terms = compute_single_label_loss({"logits": logits}, {"labels": labels})
        layout = BatchLayout(len(logits), len(logits))
        losses = RowLosses(*custom_losses) if custom_losses else RowLosses.from_terms(terms, layout)
        return build_measurements(RowLosses(self.scale * losses.totals, losses.counts), terms, layout)


@torch.no_grad()
def build_measurements(losses: RowLosses, terms: LossTerms | None, layout: BatchLayout) -> Tensor:
    """Return the `Measurements` of a batch, of shape `(row_count, MEASUREMENT_COUNT)`.

    Args:
        losses: The loss that is trained on. A row without targets has a loss of 0, and no label.
        terms: The standard loss that fits the outputs, if any. It supplies accuracies and margins.
        layout: The layout of `terms`.
    """
    has_targets = losses.counts > 0
    divisors = losses.counts.where(has_targets, 1)
    loss = losses.totals / divisors
    columns = {"loss": loss, "label_error": loss, "gradient_norm": loss.abs().sqrt(), "target_count": losses.counts}
    if terms is not None:
        standard = RowLosses.from_terms(terms, layout)
        term_counts = standard.counts.clamp(min=1)
        # A custom loss, such as a weighted one, is assumed to scale the gradient as it scales the loss.
        scales = (losses.totals / standard.totals).abs().nan_to_num(0.0, 0.0, 0.0)
        squared_norms = _sum_valid(terms.gradient_norm.square(), terms, layout)
        columns["gradient_norm"] = scales * (squared_norms / divisors).sqrt()
        if terms.margin is None:
            columns |= _find_worst_targets(terms, layout)
        if terms.probability is not None:
            columns["probability"] = _sum_valid(terms.probability, terms, layout) / standard.counts
        # Among many classes even an easy row starts with a tiny probability, so two classes are compared.
        # The rounding of sigmoid() depends on the position in the batch, which would break exact resuming.
        probability = terms.probability if terms.margin is None else 1 / (1 + (-terms.margin).exp())
        if probability is not None:
            columns["learnable"] = _sum_valid((1 - probability) * probability.sqrt(), terms, layout) / term_counts
        if terms.is_correct is not None:
            columns["accuracy"] = _sum_valid(terms.is_correct, terms, layout) / term_counts
        if terms.margin is not None:
            has_targets = standard.counts > 0
            columns["label_error"] = -terms.margin
            columns |= {name: getattr(terms, name) for name in LABEL_FIELDS}
    for name in columns.keys() & {"label_error", "worst_position", *LABEL_FIELDS}:
        columns[name] = columns[name].float().where(has_targets, torch.nan)
    missing = torch.full_like(loss, torch.nan)
    return torch.stack([columns.get(name, missing).float() for name in Measurements._fields], 1)


def _find_worst_targets(terms: LossTerms, layout: BatchLayout) -> dict[str, Tensor]:
    """Return each row's largest loss as `label_error` and, if its targets form a sequence, that target's fields."""
    if terms.loss.shape[1:] in ((), (1,)) or terms.loss.ndim > 2:
        return {"label_error": layout.max_rows(_mask_invalid(terms.loss, terms))}
    losses = _mask_invalid(terms.loss, terms, -1)
    if layout.token_rows is None:
        worst_losses, positions = losses.max(1)
        indices = positions[:, None]
    else:
        # Counted from the end of the batch, a row's first token has its largest index.
        reversed_indices = torch.arange(losses.shape[1], 0, -1, device=losses.device)[None]
        worst_losses = layout.max_rows(losses)
        is_worst = losses == layout.broadcast_row_values(worst_losses, losses)
        reversed_worst = layout.max_rows(reversed_indices * is_worst).clamp(min=1)
        positions, indices = layout.max_rows(reversed_indices) - reversed_worst, losses.shape[1] - reversed_worst[None]
    columns = {"label_error": worst_losses, "worst_position": positions + terms.first_position}
    if terms.target_classes is not None:
        columns["top_other_class"] = terms.target_classes.gather(1, indices).flatten()
    return columns


def _mask_invalid(values: Tensor, terms: LossTerms, fill_value: float = 0) -> Tensor:
    return values.float() if terms.is_valid is None else values.float().where(terms.is_valid, fill_value)


def _sum_valid(values: Tensor, terms: LossTerms, layout: BatchLayout) -> Tensor:
    return layout.sum_rows(_mask_invalid(values, terms))
