"""Reduce a loaded batch to the rows that a forward pass without gradient shows to matter."""

from dataclasses import replace

import numpy as np
import torch

from hf_dihcl.losses.layout import BatchLayout
from hf_dihcl.losses.row_losses import LazyMeasurements
from hf_dihcl.sampling.importance_curriculum import ImportanceCurriculum
from hf_dihcl.sampling.steps import WeightedBatch
from hf_dihcl.scores.measurements import Normalization, unpack_measurements
from hf_dihcl.trainers.loss_runner import LossCall, LossRunner
from hf_dihcl.trainers.padding import can_select_rows, select_rows
from hf_dihcl.trainers.recorder import RecordedPass
from hf_dihcl.trainers.step_loader import LoadedBatch


def can_score_batch(call: LossCall, batch: LoadedBatch) -> bool:
    """Return whether any rows of the batch can be run on their own."""
    layout = batch.layout
    has_plain_layout = layout.source_positions is None and layout.token_rows is None
    is_selectable = can_select_rows(call.inputs, layout.source_count, batch.info.sequences_per_row)
    return has_plain_layout and is_selectable and not call.returns_outputs


def sample_scored_batch(
    runner: LossRunner, curriculum: ImportanceCurriculum, call: LossCall, batch: LoadedBatch, batch_number: int
) -> tuple[LossCall, LoadedBatch, RecordedPass]:
    """Return the call and the batch with only the sampled rows, and the measurements of the others."""
    rows, info, device = batch.rows, batch.info, runner.trainer.args.device
    table, ones = runner.score_batch(call, batch), np.ones(len(rows.indices), np.float32)
    measurements = unpack_measurements(table)
    measurements.token_count[:] = np.nan if info.token_counts is None else info.token_counts
    inverse_probabilities = ones if rows.inverse_probabilities is None else rows.inverse_probabilities
    factors, expected_norms = curriculum.sample_scored_batch(table, inverse_probabilities, batch_number)
    kept, skipped = np.flatnonzero(factors), np.flatnonzero(factors == 0)

    weights = (ones if rows.weights is None else rows.weights) * factors
    if curriculum.constraints.normalization is Normalization.BATCH:
        weights *= measurements.target_count[kept].sum() / (measurements.target_count.sum() or 1)
    if info.token_counts is not None and info.spans is not None:
        info = replace(info, token_counts=info.token_counts[kept], spans=info.spans[kept])
    if info.target_starts is not None:
        info = replace(info, target_starts=info.target_starts[kept])
    kept_batch = replace(
        batch,
        rows=WeightedBatch(rows.indices[kept], weights[kept].astype(np.float32), inverse_probabilities[kept]),
        info=info,
        layout=BatchLayout(len(kept), len(kept)),
        scores=np.nan_to_num(measurements.gradient_norm[kept], nan=np.inf),
    )
    measurements.gradient_norm[:] = expected_norms
    skipped_pass = RecordedPass(
        rows.indices[skipped],
        inverse_probabilities[skipped],
        measurements.token_count[skipped],
        LazyMeasurements((torch.from_numpy(table[skipped]).to(device, non_blocking=True),)),
        np.full(len(skipped), np.nan, np.float32),
    )
    return replace(call, inputs=select_rows(call.inputs, kept, len(rows.indices))), kept_batch, skipped_pass
