"""Run a trainer's `compute_loss` on a training batch: measure its rows, weight them, and remove their padding."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hf_dihcl.losses.features import FeatureHook
from hf_dihcl.losses.forward_pass import ForwardPass, TraceScope
from hf_dihcl.losses.identification import LossContext, build_fallback_reader, has_row_interactions, identify_reader
from hf_dihcl.losses.inplace_cross_entropy import use_inplace_cross_entropy
from hf_dihcl.losses.layout import BatchLayout
from hf_dihcl.losses.readers import Reading, RowLossReader
from hf_dihcl.losses.row_losses import LazyMeasurements
from hf_dihcl.sampling.packing import Packing
from hf_dihcl.trainers.embedding_gradients import EmbeddingGradient
from hf_dihcl.trainers.last_layer_trimmer import LastLayerTrimmer
from hf_dihcl.trainers.logit_trimmer import LogitTrimmer
from hf_dihcl.trainers.model_profile import FlopCounter, ModelProfile, unwrap_model
from hf_dihcl.trainers.padding import LengthGroup, Trimming, select_group
from hf_dihcl.trainers.padding_check import CheckResult, check_trimming, combine_losses, get_tolerance, isolate_check
from hf_dihcl.trainers.padding_trimmer import PaddingTrimmer
from hf_dihcl.trainers.recorder import RecordedPass
from hf_dihcl.trainers.step_loader import LoadedBatch
from hf_dihcl.trainers.trl_metrics import TrlMetrics
from hf_dihcl.utils.attributes import override_attributes

# A backward pass has about twice the operations of the forward pass.
TRAINING_FLOPS_FACTOR = 3


@dataclass(slots=True)
class LossCall:
    """One call of `compute_loss`. `function` takes the model and the inputs, and has the other arguments bound."""

    function: Callable[[nn.Module, Any], Any]
    model: nn.Module
    inputs: Any
    item_count: Tensor | float | None
    returns_outputs: bool


@dataclass
class LossRunner:
    """Calls `compute_loss` once for each pass. A batch is one pass, or one for each of its length groups.

    Attributes:
        trainer: The object whose attributes `compute_loss` may change.
        trimmer: Holds the measured size of a pass, and removes padding.
        padding_obstacle: What rules out removing padding in this run, as a clause. Empty if nothing does.
        output_layer: If set, the cross-entropy of its logits is differentiated in place.
        reader: None until a pass has identified the loss.
        rows_interact: Whether the loss was found not to be a sum over rows.
        has_parameter_terms: Whether the loss has a term of the parameters alone, which each group would add again.
        is_resumed: Whether `rows_interact` was decided by the first pass of an earlier call of `train`.
    """

    trainer: Any
    context: LossContext
    profile: ModelProfile
    trimmer: PaddingTrimmer
    measures_flops: bool
    padding_obstacle: str
    embedding_gradient: EmbeddingGradient | None = None
    logit_trimmer: LogitTrimmer | None = None
    last_layer_trimmer: LastLayerTrimmer | None = None
    output_layer: nn.Module | None = None
    feature_hook: FeatureHook | None = None
    reader: RowLossReader | None = None
    rows_interact: bool = False
    has_parameter_terms: bool = False
    is_resumed: bool = False
    trl_metrics: TrlMetrics | None = None
    _is_identified_everywhere: bool = False

    def explain_kept_padding(self) -> str:
        """Return why no padding was removed, as a clause. It is empty if some was, or if no batch had any."""
        state = self.trimmer.state
        return "" if state.computed_positions < state.collated_positions else self.trimmer.kept_padding_reason

    def check_separability(self) -> None:
        """Update `rows_interact` with what the passes so far have shown. This may wait for the device."""
        self.rows_interact |= self.reader is not None and bool(self.reader.is_inseparable)

    def run(self, call: LossCall, batch: LoadedBatch) -> tuple[Any, list[RecordedPass]]:
        """Return the result of `compute_loss` with the weighted loss, and the measurements of the rows."""
        state, groups = self.trimmer.state, self._plan_groups(call, batch, partial(self._check, call, batch))
        position_count = batch.layout.row_count * batch.info.width
        state.collated_positions += position_count
        sizes = [x.packing.size // batch.info.sequences_per_row if x.packing else x.size for x in groups or ()]
        state.computed_positions += sum(sizes) or position_count

        results: list[tuple[Tensor, Reading]] = []
        records, gradient = [], self.embedding_gradient if "input_ids" in call.inputs else None
        metrics, is_sampled = self.trl_metrics, batch.rows.inverse_probabilities is not None
        with metrics.observe_batch(len(groups or [None]), is_sampled) if metrics else nullcontext():
            for group in groups or (None,):
                with gradient.accumulate_sparsely(len(groups or [None])) if gradient else nullcontext():
                    forward_pass = self._run_forward(call, call.model, batch, group)
                reading = self._read_together(forward_pass, needs_weights=batch.rows.weights is not None)
                results.append((self._apply_weights(forward_pass.loss, reading, batch), reading))
                records.append(self._record(reading, batch, group))
                if metrics:
                    metrics.record_pass(forward_pass, records[-1].inverse_probabilities)
        loss = results[0][0]
        if len(results) > 1:
            loss = combine_losses([(loss, reading.get_target_count()) for loss, reading in results], state.trimming)
        if batch.loss_scale != 1:
            loss = loss * batch.loss_scale
        return ((loss, *forward_pass.result[1:]) if isinstance(forward_pass.result, tuple) else loss), records

    def get_scoring_cost(self, batch_size: int) -> float:
        """Return the time of `score_batch` over that of `run` and its backward pass, or 1 if it cannot run."""
        flops_per_row, profile = self.trimmer.state.flops_per_row, self.profile
        is_traced = self.reader is None or self.reader.scope is not TraceScope.NONE
        if is_traced or not flops_per_row or profile.has_batch_norm or self.feature_hook:
            return 1.0
        return profile.forward_share * (1 + profile.cost_model.pass_cost / (flops_per_row * batch_size))

    def score_batch(self, call: LossCall, batch: LoadedBatch) -> np.ndarray:
        """Return the `Measurements` of the batch's rows, from a pass without gradient or dropout."""
        model, tables = unwrap_model(call.model), []
        groups = self._plan_groups(call, batch, None)
        with isolate_check(self.trainer, model, self.trainer.args.device):
            if not self._is_identified_everywhere:  # the first step after resuming
                self._read_together(self._run_forward(call, model, batch, None), needs_weights=False)
            with torch.no_grad():
                for group in groups or (None,):
                    measurements = self._read(self._run_forward(call, model, batch, group), False).measurements
                    tables.append(measurements.build(*measurements.tensors))
        torch.clear_autocast_cache()  # it would hold weights without a gradient
        table = torch.cat(tables).cpu().numpy()
        return table[np.argsort(np.concatenate([group.positions for group in groups]))] if groups else table

    def _plan_groups(
        self, call: LossCall, batch: LoadedBatch, run_check: Callable[[bool], CheckResult] | None
    ) -> list[LengthGroup] | None:
        if self.padding_obstacle or call.returns_outputs:
            self.trimmer.record_kept_padding(
                batch, self.padding_obstacle or "training_step asks for the model's outputs"
            )
            return None
        is_encoder_decoder = getattr(self.context.model_config, "is_encoder_decoder", False)
        if batch.info.spans is not None and self.trimmer.state.trimming not in (Trimming.NONE, Trimming.ONE_GROUP):
            self.check_separability()
        can_split = not (self.rows_interact or self.has_parameter_terms)
        cost_model = self.profile.cost_model
        return self.trimmer.get_groups(batch, call.inputs, cost_model, is_encoder_decoder, can_split, run_check)

    def _run_forward(
        self, call: LossCall, model: nn.Module, batch: LoadedBatch, group: LengthGroup | None
    ) -> ForwardPass:
        inputs, layout, state = call.inputs, batch.layout, self.trimmer.state
        if group is not None:
            row_count = len(inputs["attention_mask"]) // batch.info.sequences_per_row
            inputs = select_group(inputs, group, row_count, state.sequence_keys)
            if len(group.positions) < row_count:
                positions = layout.select_source_values(np.arange(layout.source_count), -1)[group.positions]
                layout = BatchLayout(len(positions), layout.source_count, positions)
        if self.logit_trimmer and (starts := batch.info.target_starts) is not None and not call.returns_outputs:
            starts = starts if group is None else starts[group.positions] - group.columns.start
            isolation = isolate_check(self.trainer, self.logit_trimmer.model, self.trainer.args.device)
            inputs = self.logit_trimmer.trim(inputs, starts.tolist(), isolation)
        scope = self.reader.scope if self.reader else self.context.initial_scope
        untraced_modules = self.reader.untraced_modules if self.reader else None
        counter = FlopCounter() if self.measures_flops and state.flops_per_row is None else None
        with ExitStack() as contexts:
            reshaped_layers = self._reshape_layers(contexts, inputs, layout.row_count, group.packing if group else None)
            contexts.enter_context(counter or nullcontext())
            if self.output_layer is not None and scope is TraceScope.NONE:
                contexts.enter_context(use_inplace_cross_entropy(self.output_layer))
            forward_pass = ForwardPass.run(
                lambda x: call.function(model, x),
                model,
                inputs,
                layout,
                call.item_count,
                scope,
                untraced_modules,
                reshaped_layers,
            )
        if counter:
            flops = TRAINING_FLOPS_FACTOR * counter.count
            sizes = flops / layout.source_count, flops / (layout.row_count * batch.info.width or np.inf)
            state.flops_per_row, state.flops_per_position = self.trimmer.group.gather(sizes)[0]
        return forward_pass

    def _reshape_layers(
        self, contexts: ExitStack, inputs: Any, row_count: int, packing: Packing | None
    ) -> list[nn.Module]:
        """Pack the layers and trim the last one until `contexts` closes. Return the layers that are affected."""
        if (packer := self.trimmer.packer) is None:
            return []
        layers, trimmer = [], self.last_layer_trimmer
        flops = row_count * (self.trimmer.state.flops_per_row or 0)
        if trimmer and trimmer.is_worthwhile(flops, self.profile.cost_model.module_cost):
            trimmer.check_once(inputs, isolate_check(self.trainer, trimmer.model, self.trainer.args.device))
            if trimmer.trimmed_modules:
                contexts.enter_context(trimmer.trim_last_layer())
                layers = packer.stack.layers[-1:]
        if packing is None:
            return layers
        contexts.enter_context(packer.pack_layers(packing, inputs["attention_mask"]))
        return packer.stack.layers

    def _read_together(self, forward_pass: ForwardPass, needs_weights: bool) -> Reading:
        """Read a pass that all processes run. Until each has identified the loss, an error is raised by all."""
        if self._is_identified_everywhere:
            return self._read(forward_pass, needs_weights)
        message = None
        try:
            reading = self._read(forward_pass, needs_weights)
        except ValueError as error:
            message = str(error)
        messages, have_readers = zip(*self.trimmer.group.gather((message, self.reader is not None)), strict=True)
        if any(messages):
            raise ValueError(next(filter(None, messages)))
        self._is_identified_everywhere = all(have_readers)
        return reading

    def _read(self, forward_pass: ForwardPass, needs_weights: bool) -> Reading:
        if self.reader is None:
            self.rows_interact |= not self.is_resumed and has_row_interactions(forward_pass, self.context)
            self.has_parameter_terms |= forward_pass.tracer is not None and forward_pass.tracer.has_parameter_terms
            self.reader = identify_reader(forward_pass, self.context)
        return (self.reader or build_fallback_reader(forward_pass, self.context)).read(forward_pass, needs_weights)

    def _apply_weights(self, loss: Tensor, reading: Reading, batch: LoadedBatch) -> Tensor:
        def convert_weights(weights: np.ndarray) -> Tensor:
            weights = reading.layout.select_source_values(weights, default=1)
            return torch.from_numpy(weights).to(loss.device, torch.float32, non_blocking=True)

        rows = batch.rows
        if rows.weights is None or not loss.requires_grad:
            return loss
        value_weights = None if rows.logged_weights is None else convert_weights(rows.logged_weights)
        return reading.apply_weights(loss, convert_weights(rows.weights), value_weights)

    def _record(self, reading: Reading, batch: LoadedBatch, group: LengthGroup | None) -> RecordedPass:
        layout, rows, measurements = reading.layout, batch.rows, reading.measurements
        token_counts = batch.info.token_counts
        if token_counts is not None and group is not None:
            token_counts = token_counts[group.positions]
        if token_counts is None or len(token_counts) != layout.row_count:
            token_counts = _get_constant_array(layout.row_count, np.nan)
        inverse_probabilities = _get_constant_array(layout.row_count, 1)
        if rows.inverse_probabilities is not None:
            inverse_probabilities = layout.select_source_values(rows.inverse_probabilities, 1)
        if self.feature_hook:
            table = measurements.build(*measurements.tensors)
            features = self.feature_hook.pop_features(layout.row_count).to(table.device)
            measurements = LazyMeasurements((torch.cat([table, features], 1),))
        indices = layout.select_source_values(rows.indices, -1)
        scores = None if batch.scores is None else layout.select_source_values(batch.scores, -1)
        return RecordedPass(indices, inverse_probabilities, token_counts, measurements, scores)

    def _check(self, call: LossCall, batch: LoadedBatch, can_split: bool) -> CheckResult:
        assert batch.info.spans is not None
        model, device = unwrap_model(call.model), call.inputs["attention_mask"].device

        def compute_group_loss(group: LengthGroup) -> tuple[Tensor, Tensor]:
            forward_pass, packer = self._run_forward(call, model, batch, group), self.trimmer.packer
            if group.packing and packer:
                if self.reader is None or self.reader.traces_any(packer.stack.layers):
                    raise ValueError("The loss may have terms that are computed within a layer.")
                if packer.packed_call_count < len(packer.stack.layers):
                    raise ValueError("A layer was not run packed.")
            return forward_pass.loss, self._read(forward_pass, needs_weights=False).get_target_count()

        tolerance = get_tolerance(model, self.context.is_mixed_precision, device)
        # One process may fail within the check, so the others must not wait for it to gather their metrics.
        local_gathers = dict.fromkeys(("gather", "gather_for_metrics"), lambda values, *_, **__: values)
        with isolate_check(self.trainer, model, device), override_attributes(self.trainer.accelerator, **local_gathers):
            return check_trimming(
                compute_group_loss,
                model,
                batch.info.spans,
                batch.info.width,
                tolerance,
                can_split=can_split,
                can_pack=self.trimmer.state.can_pack,
                sequences_per_row=batch.info.sequences_per_row,
            )


@lru_cache
def _get_constant_array(length: int, value: float) -> np.ndarray:
    """Return a shared array, which must not be changed."""
    return np.full(length, value, np.float32)
