"""The ways to read each row's loss from a forward pass, and to weight it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from hf_dihcl.losses.forward_pass import ForwardPass, TraceScope
from hf_dihcl.losses.gradient_hooks import scale_row_gradients
from hf_dihcl.losses.heads import Batch, Head, LossTerms, compute_single_label_loss
from hf_dihcl.losses.layout import BatchLayout
from hf_dihcl.losses.reductions import RowReduction, find_row_reductions, sum_contributions
from hf_dihcl.losses.row_losses import LazyMeasurements, RowLosses, SingleLabelMeasurer, build_measurements
from hf_dihcl.losses.saved_log_probs import find_saved_log_probs
from hf_dihcl.scores.measurements import Normalization

type RowLossFunc = Callable[[object, Batch], Tensor]

# A classifier with at most this many logits in a batch has its measurements deferred.
MAX_DEFERRED_LOGIT_COUNT = 2**14
DENOMINATOR_TOLERANCE = 0.02  # above the rounding error of half precision
ROW_LOSS_FUNC_HELP = """Pass the trainer a function that returns one loss for each row of the batch:

    def row_losses(outputs, inputs):
        return cross_entropy(outputs.logits, inputs["labels"], reduction="none")  # your loss, not reduced

    DIHCLTrainer(..., row_loss_func=row_losses)"""


@dataclass(slots=True)
class Reading:
    """What a reader found in one pass. Per-row tensors are in the order of `layout`.

    Attributes:
        get_target_count: Returns the rows' total target count.
        contributions: Each row's part of the loss, of shape `(row_count,)`, if `needs_weights` was set.
        actual_contributions: Replaces `contributions` as the parts that the loss holds, if it averages rows otherwise.
        sources: If given, `contributions` has no gradient, and the gradient is weighted at these outputs instead.
    """

    layout: BatchLayout
    measurements: LazyMeasurements
    get_target_count: Callable[[], Tensor]
    contributions: Tensor | None = None
    actual_contributions: Tensor | None = None
    sources: tuple[Tensor, ...] = ()

    def apply_weights(self, loss: Tensor, weights: Tensor, value_weights: Tensor | None = None) -> Tensor:
        """Return `loss` with each row's part multiplied by its weight. Terms that belong to no row are unchanged.

        Args:
            loss: The loss of the pass.
            weights: Shape `(row_count,)`.
            value_weights: Weights that replace `weights` in the value of the loss, but not in its gradient.
        """
        assert self.contributions is not None
        scale_row_gradients(self.sources, self.layout, weights)
        contributions = self.contributions.to(weights.device)
        change = ((weights - 1) * contributions).sum()
        if self.actual_contributions is not None:
            change = change + (contributions - self.actual_contributions.to(weights.device)).sum()
        if value_weights is not None:
            change = change + ((value_weights - weights) * contributions.detach()).sum()
        return loss + change.to(loss.device)


@dataclass(kw_only=True)
class RowLossReader(ABC):
    """Reads the passes of one run.

    Attributes:
        head: The standard loss that fits the model's outputs, if any.
        label_name: The input that the head takes as labels.
        normalization: What the summed loss is divided by.
        process_factor: The factor by which `Trainer` multiplies the loss to undo the mean over processes.
        scope: What must be traced for `read`.
        untraced_modules: The parts of the model that `TraceScope.EVERYWHERE` can leave out.
        is_inseparable: Whether a pass has shown that the loss is not a sum over rows. It may be a tensor on the device.
    """

    head: Head | None
    label_name: str
    normalization: Normalization = Normalization.BATCH
    process_factor: float = 1.0
    scope: TraceScope = TraceScope.NONE
    untraced_modules: Sequence[nn.Module] = ()
    is_inseparable: Tensor | bool = False

    @abstractmethod
    def read(self, forward_pass: ForwardPass, needs_weights: bool) -> Reading:
        """Measure the rows of the pass. With `needs_weights`, the result supports `apply_weights`."""

    def traces_any(self, modules: Sequence[nn.Module]) -> bool:
        """Return whether `read` needs the operations within one of `modules`."""
        untraced = {each for module in self.untraced_modules for each in module.modules()}
        return self.scope is TraceScope.EVERYWHERE and not untraced.issuperset(modules)

    def compute_terms(self, forward_pass: ForwardPass) -> LossTerms | None:
        """Return the terms of `head`."""
        inputs = {"labels": forward_pass.inputs.get(self.label_name), **forward_pass.inputs}
        outputs, logits = forward_pass.outputs, forward_pass.outputs.get("logits")
        if not torch.is_grad_enabled() and isinstance(logits, Tensor) and logits.ndim == 3:
            outputs = {**outputs, "saved_log_probs": find_saved_log_probs(forward_pass.loss, logits)}
        return self.head and self.head(outputs, inputs)

    def copy_logits_and_labels(self, forward_pass: ForwardPass) -> tuple[Tensor, Tensor]:
        """Copy those of a classifier, since a collator or a CUDA graph may write the next batch into their memory."""
        logits = forward_pass.outputs["logits"].detach().to(torch.float32, copy=True)
        labels = forward_pass.inputs["labels" if "labels" in forward_pass.inputs else self.label_name]
        return logits, labels.to(logits.device, torch.long, copy=True).reshape(-1)

    def build_reading(
        self, forward_pass: ForwardPass, losses: RowLosses, layout: BatchLayout, terms: LossTerms | None = None
    ) -> Reading:
        """Return the reading of `losses`, which have `layout`. `terms` are those of `head`, if already computed."""
        losses, is_same_rows = (
            RowLosses(losses.totals.detach(), losses.counts),
            layout.row_count == forward_pass.layout.row_count,
        )
        is_classifier = is_same_rows and self.head is compute_single_label_loss
        if is_classifier and terms is None and forward_pass.outputs["logits"].numel() <= MAX_DEFERRED_LOGIT_COUNT:
            tensors = *self.copy_logits_and_labels(forward_pass), losses.totals.clone(), losses.counts
            return Reading(layout, LazyMeasurements(tensors, SingleLabelMeasurer()), losses.counts.sum)
        with torch.no_grad():
            terms = (terms or self.compute_terms(forward_pass)) if is_same_rows else None
        return Reading(
            layout, LazyMeasurements((build_measurements(losses, terms, forward_pass.layout),)), losses.counts.sum
        )

    def get_denominator(self, forward_pass: ForwardPass, target_count: Tensor) -> Tensor:
        """Return what the summed loss of the pass was divided by."""
        if self.normalization is Normalization.BATCH:
            return target_count
        item_count = forward_pass.item_count if self.normalization is Normalization.STEP else None
        return torch.as_tensor(1.0 if item_count is None else item_count, device=target_count.device).max()


@dataclass(kw_only=True)
class HeadReader(RowLossReader):
    """For a loss that is `scale` times the normalized terms of `head`, plus terms that belong to no row.

    Attributes:
        uses_hooks: Whether the gradient is weighted at the logits, which needs no second copy of them.
        device_count: The number of DataParallel's devices. A small batch has fewer replicas.
    """

    scale: float
    uses_hooks: bool
    device_count: int = 1

    def read(self, forward_pass: ForwardPass, needs_weights: bool) -> Reading:
        layout = forward_pass.layout
        with torch.set_grad_enabled(needs_weights and not self.uses_hooks):
            terms = self.compute_terms(forward_pass)
            assert terms is not None
            losses = RowLosses.from_terms(terms, layout)
        reading = self.build_reading(forward_pass, RowLosses(self.scale * losses.totals, losses.counts), layout, terms)
        if needs_weights:
            reading.contributions = self._compute_contributions(forward_pass, losses.totals, losses.counts.sum())
            reading.sources = terms.sources if self.uses_hooks else ()
            if forward_pass.loss.ndim and not self.uses_hooks:
                reading.actual_contributions = self._compute_replica_contributions(forward_pass, losses)
        return reading

    def _compute_replica_contributions(self, forward_pass: ForwardPass, losses: RowLosses) -> Tensor:
        """Return each row's part of the mean over DataParallel's replicas, which may have unequal numbers of rows."""
        replica_count = forward_pass.loss.numel()
        chunks = zip(losses.totals.chunk(replica_count), losses.counts.chunk(replica_count), strict=True)
        parts = torch.cat([self._compute_contributions(forward_pass, x, counts.sum()) for x, counts in chunks])
        return parts * (1 if self.normalization is Normalization.BATCH else self.device_count) / replica_count

    def _compute_contributions(self, forward_pass: ForwardPass, totals: Tensor, target_count: Tensor) -> Tensor:
        denominator = self.get_denominator(forward_pass, target_count).clamp(min=1)
        return totals * (self.scale * self.process_factor) / denominator


@dataclass(kw_only=True)
class SmallClassifierReader(HeadReader):
    """A `HeadReader` that defers the measurements, for models whose step costs little more than measuring it."""

    def read(self, forward_pass: ForwardPass, needs_weights: bool) -> Reading:
        logits, labels = self.copy_logits_and_labels(forward_pass)
        max_class = logits.shape[1] - 1
        measurements = LazyMeasurements((logits, labels), SingleLabelMeasurer(self.scale))
        reading = Reading(forward_pass.layout, measurements, lambda: (labels.clamp(0, max_class) == labels).sum())
        if needs_weights:
            targets = labels.clamp(0, max_class)
            is_valid = targets == labels
            totals = functional.cross_entropy(logits, targets, reduction="none") * is_valid
            reading.contributions = self._compute_contributions(forward_pass, totals, is_valid.sum())
            reading.sources = (forward_pass.outputs["logits"],)
        return reading


@dataclass(kw_only=True)
class TracedReader(RowLossReader):
    """For any loss that reduces per-row terms with a mean, a sum or a loss of `torch.nn.functional`."""

    _initial_scales: Tensor | None = None

    def read(self, forward_pass: ForwardPass, needs_weights: bool) -> Reading:
        with torch.set_grad_enabled(needs_weights):
            reductions = find_row_reductions(forward_pass)
            # The loss of a batch without targets can be a constant.
            zeros = torch.zeros(forward_pass.layout.row_count, device=forward_pass.loss.device)
            contributions = sum_contributions(reductions) if reductions else zeros
        with torch.no_grad():
            terms = self.compute_terms(forward_pass) if reductions and not reductions[0].reduction.is_mean else None
            counts = get_target_counts(reductions[0], terms, forward_pass.layout) if reductions else zeros
            totals = contributions * self.get_denominator(forward_pass, counts.sum()) / self.process_factor
            self.is_inseparable |= forward_pass.has_batch_terms
            if reductions:
                self._check_denominators(forward_pass, reductions, counts)
        layout = reductions[0].layout if reductions else forward_pass.layout
        reading = self.build_reading(forward_pass, RowLosses(totals, counts), layout, terms)
        reading.contributions = contributions
        return reading

    def _check_denominators(self, forward_pass: ForwardPass, reductions: list[RowReduction], counts: Tensor) -> None:
        """Weights are only right if every term is divided by the same count, and by nothing else that varies."""
        total_count = counts.sum()
        for each in reductions[1:]:
            if each.reduction.is_mean:
                shares = (each.counts / each.counts.sum()).to(counts.device)
                self.is_inseparable |= (
                    (shares - counts / total_count).abs() > DENOMINATOR_TOLERANCE / len(counts)
                ).any()
        # The factor on a mean may follow a schedule, unless it is the main term.
        checked = [each for each in reductions if each is reductions[0] or not each.reduction.is_mean]
        scales = torch.stack([each.coefficient for each in checked]) * self.get_denominator(forward_pass, total_count)
        if self._initial_scales is None or self._initial_scales.shape != scales.shape:
            self._initial_scales = scales
        is_changed = (scales - self._initial_scales).abs() > DENOMINATOR_TOLERANCE * self._initial_scales.abs()
        self.is_inseparable |= is_changed.any() & (total_count > 0)


@dataclass(kw_only=True)
class FunctionReader(RowLossReader):
    """For the user's `row_loss_func`. The loss is assumed to be proportional to the sum of its results."""

    row_loss_func: RowLossFunc

    def read(self, forward_pass: ForwardPass, needs_weights: bool) -> Reading:
        with torch.set_grad_enabled(needs_weights):
            losses = self.row_loss_func(forward_pass.raw_outputs, forward_pass.inputs)
        is_vector = isinstance(losses, Tensor) and losses.ndim == 1
        if not (is_vector and (layout := forward_pass.layout.match_length(len(losses)))):
            actual = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
            expected = f"({forward_pass.layout.row_count},)"
            raise ValueError(f"row_loss_func must return a tensor of shape {expected}, not {actual}.")
        loss = forward_pass.loss
        if needs_weights and loss.requires_grad and not losses.requires_grad:
            raise ValueError(
                "row_loss_func returned losses without a gradient, so they cannot be weighted. Do not detach them, "
                "or use a selection without weights, such as DIHCLConfig(selection='rand')."
            )
        losses = losses.to(loss.device, torch.float32)
        with torch.no_grad():
            coefficient = (loss.mean() / losses.sum()).nan_to_num(0.0, 0.0, 0.0)
        reading = self.build_reading(forward_pass, RowLosses(losses, torch.ones_like(losses)), layout)
        reading.contributions = coefficient * losses
        return reading


@dataclass(kw_only=True)
class BatchReader(RowLossReader):
    """For a loss over all pairs of rows, which has no term for each row. Every row is credited with the whole loss."""

    is_inseparable: Tensor | bool = True

    def read(self, forward_pass: ForwardPass, needs_weights: bool) -> Reading:
        layout, loss = forward_pass.layout, forward_pass.loss.detach().mean().float()
        losses = loss.expand(layout.row_count)
        reading = self.build_reading(forward_pass, RowLosses(losses, torch.ones_like(losses)), layout)
        reading.contributions = losses / layout.row_count
        return reading


def get_target_counts(reduction: RowReduction, terms: LossTerms | None, layout: BatchLayout) -> Tensor:
    """Return the target counts of a reduction's rows. A sum may include zeros for the targets that `terms` ignores."""
    if reduction.reduction.is_mean or terms is None or len(reduction.counts) != layout.row_count:
        return reduction.counts
    return torch.minimum(reduction.counts, RowLosses.from_terms(terms, layout).counts)
