"""The stored keys. Renaming a field in the code changes a path in these tables, and no stored file."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hf_dihcl.utils.state import StateDict

# Maps each stored key to a dotted path in a nested state dict. `*` stands for one segment, the same on both sides.
type KeyTable = Mapping[str, str]
type Arrays = dict[str, np.ndarray]

# The fields of `RunState`.
HEADER_KEYS = frozendict(
    trainer="trainer",
    step="step",
    processes="process_count",
    data="fingerprints",
    facts="metadata",
    run_id="run_id",
    start_time="start_time",
    initial_step="initial_step",
)

FINGERPRINT_KEYS = frozendict(rows="row_count", columns="sample_digests", whole_columns="column_digests")


def build_row_checksum_keys(stored_prefix: str, path_prefix: str) -> dict[str, str]:
    """Return the entries for the state of a `RowChecksums` at `path_prefix`."""
    fields = {"values": "checksums", "statuses": "statuses", "columns": "columns", "volatile": "is_volatile"}
    return {f"{stored_prefix}.{key}": f"{path_prefix}.{field}" for key, field in fields.items()}


def _build_visit_keys(stored_prefix: str, path_prefix: str) -> dict[str, str]:
    fields = {
        "ids": "indices",
        "values": "table",
        "weights": "weights",
        "divisors": "divisors",
        "step_count": "step_count",
        "learning_rate_sum": "learning_rate_sum",
        "epoch_fraction": "epoch_fraction",
    }
    return {f"{stored_prefix}.{key}": f"{path_prefix}.{field}" for key, field in fields.items()}


def _build_plan_keys(stored_prefix: str, path_prefix: str) -> dict[str, str]:
    fields = {
        "epochs": "epochs",
        "note": "note",
        "run.rows": "run.row_count",
        "run.batch": "run.global_batch_size",
        "run.accumulation": "run.accumulation_steps",
        "run.drop_last": "run.drop_last",
        "run.epochs": "run.epochs",
        "run.max_steps": "run.max_steps",
    }
    return {f"{stored_prefix}.{key}": f"{path_prefix}.{field}" for key, field in fields.items()}


DIHCL_KEYS = frozendict(
    {
        "class_names": "class_names",
        "selection_name": "selection_name",
        "note": "note",
        "step_loss": "step_loss",
        "scores.epoch": "scores.epoch",
        "scores.epoch_visit_count": "scores.epoch_visit_count",
        "scores.non_finite_visit_count": "scores.non_finite_visit_count",
        "scores.is_diverged": "scores.is_diverged",
        "hardness.measure": "scores.settings.measure",
        "hardness.new_observation_weight": "scores.settings.new_observation_weight",
        "hardness.initial_hardness": "scores.settings.initial_hardness",
        "hardness.divide_by_learning_rate": "scores.settings.divide_by_learning_rate",
        "tracker.dih": "scores.tracker.dih",
        "tracker.visits": "scores.tracker.visits",
        "tracker.last_loss": "scores.tracker.last_loss",
        "tracker.last_accuracy": "scores.tracker.last_accuracy",
        "tracker.last_clock": "scores.tracker.last_learning_rate_sum",
        "tracker.flips": "scores.tracker.flips",
        "tracker.suspicion": "scores.tracker.mean_label_error",
        "tracker.other_probability": "scores.tracker.other_probability",
        "tracker.noise_rate_bound": "scores.tracker.noise_rate_bound",
        "tracker.last_visit_time": "scores.tracker.last_visit_time",
        "tracker.confidence": "scores.tracker.confidence",
        "tracker.variability": "scores.tracker.variability",
        "tracker.worst_position": "scores.tracker.worst_position",
        "tracker.time": "scores.tracker.time",
        "tracker.label": "scores.tracker.label",
        "tracker.rival": "scores.tracker.top_other_class",
        "tracker.clock": "scores.tracker.learning_rate_sum",
        "tracker.top_rate": "scores.tracker.max_learning_rate",
        "history.rows": "scores.history.indices",
        "history.epochs": "scores.history.epochs",
        "history.rates": "scores.history.learning_rates",
        "history.dih": "scores.history.dih",
        "history.last_loss": "scores.history.last_loss",
        "history.flips": "scores.history.flips",
        "history.visits": "scores.history.visits",
        "label_noise.row_histogram": "scores.label_noise.row_histogram",
        "label_noise.rejected_histogram": "scores.label_noise.rejected_histogram",
        "label_noise.disputed_histogram": "scores.label_noise.disputed_histogram",
        "label_noise.class_count": "scores.label_noise.class_count",
        "label_noise.noise_rate": "scores.label_noise.noise_rate",
        **_build_visit_keys("visited", "scores.pending"),
        "progress.seed": "progress.seed",
        "progress.max_steps": "progress.max_steps",
        "progress.epoch_steps": "progress.epoch_steps",
        "progress.epoch_visits": "progress.epoch_visits",
        "progress.step": "progress.step",
        "progress.is_epoch_complete": "progress.is_epoch_complete",
        "progress.plain_visits": "progress.plain_visits",
        "progress.scoring_visits": "progress.scoring_visits",
        "progress.tokens": "progress.tokens",
        "progress.skipped_tokens": "progress.skipped_tokens",
        # The curriculum of epoch subsets
        "subset.indices": "subset.rows.indices",
        "subset.weights": "subset.rows.weights",
        "subset.chances": "subset.rows.chances",
        "subset.logged": "subset.rows.logged",
        "subset.places": "subset.rows.places",
        "features": "subset.features",
        **_build_plan_keys("plan", "subset.plan"),
        **_build_plan_keys("requested_plan", "subset.requested_plan"),
        # The default curriculum
        "sampling.epoch_step_count": "importance.sampling.epoch_step_count",
        "sampling.batch_shape": "importance.sampling.batch_shape",
        "sampling.step_offset": "importance.sampling.step_offset",
        "sampling.order_start": "importance.sampling.order_start",
        "sampling.drawn_visits": "importance.sampling.drawn_visits",
        "sampling.drawn_plain_visits": "importance.sampling.drawn_plain_visits",
        "sampling.log_variance_sum": "importance.sampling.log_variance_sum",
        "sampling.window_count": "importance.sampling.window_count",
        "sampling.kept_share": "importance.sampling.kept_share",
        "loss.normalization": "importance.constraints.normalization",
        "loss.rows_interact": "importance.constraints.rows_interact",
        "loss.scoring_cost": "importance.constraints.scoring_cost",
        "calibration.*.squared_norm_sums": "importance.predictor.calibrators.*.squared_norm_sums",
        "calibration.*.visit_counts": "importance.predictor.calibrators.*.visit_counts",
        "calibration.*.recent_mean": "importance.predictor.calibrators.*.recent_mean",
        "held.*.indices": "importance.predictor.held.*.indices",
        "held.*.scores": "importance.predictor.held.*.scores",
        "initial_scores": "importance.initial_scores",
        "row_costs.target_counts": "importance.row_costs.target_counts",
        "row_costs.token_counts": "importance.row_costs.token_counts",
        "row_costs.mean_target_count": "importance.row_costs.mean_target_count",
        "row_costs.mean_token_count": "importance.row_costs.mean_token_count",
        "row_costs.has_equal_target_counts": "importance.row_costs.has_equal_target_counts",
        "sample_weights": "importance.sample_weights",
        "order.indices": "importance.order.indices",
        "order.offsets": "importance.order.offsets",
        "order.process_count": "importance.order.process_count",
        "order.accumulation_steps": "importance.order.accumulation_steps",
        "drawn.indices": "importance.drawn_steps.indices",
        "drawn.weights": "importance.drawn_steps.weights",
        "drawn.inverse_probabilities": "importance.drawn_steps.inverse_probabilities",
        "drawn.row_counts": "importance.drawn_steps.row_counts",
        "drawn.batch_counts": "importance.drawn_steps.batch_counts",
        "drawn.values": "importance.drawn_steps.values",
        **_build_visit_keys("window_visits", "importance.window_visits"),
        # The trainer
        "token_model.weights": "token_scorer.weights",
        "token_model.squared_gradient_sums": "token_scorer.squared_gradient_sums",
        "token_model.is_enabled": "token_scorer.is_enabled",
        "token_model.has_started": "token_scorer.has_started",
        "window_digests": "window_digests",
        "content.columns": "content.columns",
        "content.checksums": "content.checksums",
        "padding.trimming": "padding.trimming",
        "padding.can_pack": "padding.can_pack",
        "padding.check_count": "padding.check_count",
        "padding.attempt_count": "padding.attempt_count",
        "padding.sequence_keys": "padding.sequence_keys",
        "padding.flops_per_row": "padding.flops_per_row",
        "padding.flops_per_position": "padding.flops_per_position",
        "padding.collated_positions": "padding.collated_positions",
        "padding.computed_positions": "padding.computed_positions",
        "source.unit": "source.unit",
        "source.indices": "source.indices",
        "source.digests.columns": "source.row_digests.columns",
        "source.digests.input_columns": "source.row_digests.input_columns",
        "source.digests.indices": "source.row_digests.indices",
        "source.digests.values": "source.row_digests.values",
        "source.row_ids.values": "source.row_ids.values",
        "source.row_ids.offsets": "source.row_ids.offsets",
        **{f"source.{key}": f"source.fingerprint.{field}" for key, field in FINGERPRINT_KEYS.items()},
        **build_row_checksum_keys("row_checksums", "row_checksums"),
    }
)

SYLLABUS_KEYS = frozendict(
    {
        "tasks": "scheduler.settings.tasks",
        "signal": "scheduler.settings.signal_name",
        "target_task": "scheduler.settings.target_task",
        "score_every": "scheduler.settings.score_every",
        "step_size": "scheduler.settings.step_size",
        "exploration": "scheduler.settings.exploration",
        "bonus": "scheduler.settings.bonus",
        "prior": "scheduler.settings.prior",
        "min_probability": "scheduler.settings.min_probability",
        "seed": "scheduler.seed",
        "step": "scheduler.step",
        "span": "scheduler.interval_length",
        "policy_sums": "scheduler.policy_sums",
        "spent.steps": "scheduler.step_counts",
        "spent.cost": "scheduler.costs",
        "weights": "scheduler.bandit.log_weights",
        "rounds": "scheduler.bandit.round_count",
        "reservoir": "scheduler.scaler.reservoir",
        "reward_count": "scheduler.scaler.value_count",
        "held_out.weights": "scheduler.held_out.weights",
        "held_out.steps": "scheduler.held_out.steps",
        "held_out.losses": "scheduler.held_out.losses",
        "held_out.significances": "scheduler.held_out.significances",
        "held_out.alignment_sums": "scheduler.held_out.alignment_sums",
        "held_out.squared_alignment_sum": "scheduler.held_out.squared_alignment_sum",
        "mixture.positions": "mixture.positions",
        "mixture.credits": "mixture.credits",
        "mixture.released_counts": "mixture.released_counts",
        "mixture.stream_passes": "mixture.stream_passes",
        "mixture.stream_checksums": "mixture.stream_checksums",
        "mixture.is_released": "mixture.is_released",
        "mixture.step": "mixture.step",
        "mixture.probe_size": "mixture.probe_size",
        "positions": "loader.positions",
        "scored_positions": "scored_loader.positions",
        "posterior.raw_scales": "posterior.raw_scales",
        "posterior.prior": "posterior.prior",
        "posterior.*.step": "posterior.optimizer.*.step",
        "posterior.*.exp_avg": "posterior.optimizer.*.exp_avg",
        "posterior.*.exp_avg_sq": "posterior.optimizer.*.exp_avg_sq",
        **build_row_checksum_keys("row_checksums.*", "row_checksums.*"),
    }
)

# A trainer with both mixins stores the state of `DIHCLTrainer`, with that of its syllabus inside.
COMBINED_KEYS = frozendict({**DIHCL_KEYS, **{f"syllabus.{key}": f"syllabus.{x}" for key, x in SYLLABUS_KEYS.items()}})

KEY_TABLES: Mapping[str, KeyTable] = frozendict(DIHCLTrainer=COMBINED_KEYS, SyllabusTrainer=SYLLABUS_KEYS)


def encode(table: KeyTable, state_dict: Mapping[str, Any]) -> tuple[Arrays, dict[str, Any]]:
    """Split a nested state dict into NumPy arrays and JSON values, both by stored key.

    A declared field that is None has no array, and is a JSON null. A component that is None is omitted.

    Raises:
        ValueError: `table` does not declare a field of `state_dict`.
    """
    values = dict(_flatten({path: key for key, path in table.items()}, state_dict, ""))
    arrays = {key: value for key, value in values.items() if isinstance(value, np.ndarray)}
    return arrays, {key: value for key, value in values.items() if key not in arrays}


def decode(table: KeyTable, arrays: Arrays, metadata: Mapping[str, Any]) -> StateDict:
    """Invert `encode`. A key that is not stored is absent from the result.

    Raises:
        ValueError: `table` does not declare a stored key.
    """
    state_dict: StateDict = {}
    for key, value in {**metadata, **arrays}.items():
        if (path := _translate(table, key)) is None:
            raise ValueError(f"The stored key {key!r} is not declared in checkpoint/schema.py.")
        *parents, field = path.split(".")
        component = state_dict
        for parent in parents:
            component = component.setdefault(parent, {})
        component[field] = value
    return state_dict


def _flatten(key_by_path: KeyTable, component: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for field, value in component.items():
        path = f"{prefix}{field}"
        if (key := _translate(key_by_path, path)) is not None:
            yield key, value
        elif isinstance(value, Mapping):
            yield from _flatten(key_by_path, value, f"{path}.")
        elif value is not None or not any(declared.startswith(f"{path}.") for declared in key_by_path):
            raise ValueError(f"The state field {path!r} is not declared in checkpoint/schema.py.")


def _translate(table: KeyTable, name: str) -> str | None:
    if name in table:
        return table[name]
    parts = name.split(".")
    for index, part in enumerate(parts):
        if (pattern := ".".join([*parts[:index], "*", *parts[index + 1 :]])) in table:
            return table[pattern].replace("*", part)
    return None
