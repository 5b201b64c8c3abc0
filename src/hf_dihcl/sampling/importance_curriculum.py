"""The default curriculum: sample the plain run's rows by expected gradient norm, and undo the sampling with weights."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from hf_dihcl.sampling.budget import BudgetSchedule
from hf_dihcl.sampling.curriculum import Curriculum
from hf_dihcl.sampling.order import EpochOrder
from hf_dihcl.sampling.prediction import NormPredictor, Source
from hf_dihcl.sampling.probabilities import (
    compute_probabilities_for_variance,
)
from hf_dihcl.sampling.row_costs import RowCosts
from hf_dihcl.sampling.scoring import MIN_SCORING_GAIN, SecondSampling
from hf_dihcl.sampling.steps import (
    Step,
    WindowSample,
    build_plain_steps,
    pack_steps,
    sample_whole_steps,
    unpack_steps,
)
from hf_dihcl.sampling.windows import StepConstraints, choose_step_layout, get_min_step_size, sample_window_rows
from hf_dihcl.scores.measurements import MEASUREMENT_COUNT, Normalization, unpack_measurements
from hf_dihcl.scores.run_scores import RunScores
from hf_dihcl.utils.state import StateDict

# Without a budget, sampling a row may add this fraction of the variance that an average row has in the plain run.
MAX_ADDED_VARIANCE = 1 / 8
# Rows are sampled, and scores are updated, once in a window of this many steps: an eighth of an epoch within limits.
# After the first update, the upper limit rises to `StepConstraints.efficient_window_steps`.
MIN_WINDOW_STEPS, MAX_WINDOW_STEPS = 4, 16
# Up to this fraction of a window's rows may be weighted with an average target count instead of their own.
MAX_UNKNOWN_FRACTION = 0.1


@dataclass(frozen=True)
class ImportanceSettings:
    """The fields of `DIHCLConfig` with the same names."""

    budget: float | None = None
    warm_epochs: int | None = None
    min_share: float = 0.1


@dataclass
class SamplingState:
    """The counters of `ImportanceCurriculum`. Those named `drawn` include the steps that were drawn ahead of time."""

    epoch_step_count: int = 0  # of a regular epoch
    batch_shape: list[int] = field(default_factory=list)  # batch size, process count and accumulation steps
    step_offset: int = 0  # the steps that resuming with another batch shape has added to the run
    order_start: int = 0  # the step of the epoch at which `order` starts
    drawn_visits: int = 0
    drawn_plain_visits: int = 0
    log_variance_sum: float = 0.0  # of the plain run's mean squared gradient norm, over all windows
    window_count: int = 0
    kept_share: float = 1.0  # of the last window's visits, the work that sampling them again would have kept


class ImportanceCurriculum(Curriculum):
    """Keeps each row of the plain run with a probability p, and weights its loss by 1 / p.

    Every step's expected gradient is the plain run's, so the scores decide only how much work the estimate takes.

    Args:
        scores: The scores to update.
        max_steps: The number of steps of the plain run.
        settings: The budget and its limits.
        seed: Seeds the sampling.
        trust_labels: If False, rows that look mislabelled get a low weight, which changes the objective.

    Attributes:
        initial_scores: Each row's score in an earlier run, or NaN.
        score_tokens: Returns the scores of `TokenModel` for the rows of a window, or None.
        fill_window: Replaces the indices of a window of the plain order, just before it is sampled.
    """

    initial_scores: np.ndarray | None = None
    score_tokens: Callable[[np.ndarray], np.ndarray | None] | None = None
    fill_window: Callable[[EpochOrder], None] | None = None

    def __init__(
        self,
        scores: RunScores,
        max_steps: int,
        settings: ImportanceSettings | None = None,
        seed: int = 0,
        trust_labels: bool = True,
    ) -> None:
        super().__init__(scores, seed, trust_labels)
        self.settings, self.state.max_steps = settings or ImportanceSettings(), max_steps
        self.constraints, self.sampling = StepConstraints(), SamplingState()
        self.predictor, self.row_costs = NormPredictor(), RowCosts(scores.row_count)
        self._drawn_steps: list[Step] = []  # from `step_index` on
        self._sample_weights: np.ndarray | None = None
        self._selection_metrics: dict[str, float] = {}

    @property
    def step_index(self) -> int:
        return super().step_index - self.sampling.order_start

    @property
    def is_update_due(self) -> bool:
        return self.step_index % self._window_steps == 0

    @property
    def _window_steps(self) -> int:
        assert self.order is not None
        max_steps = max(self.constraints.efficient_window_steps if self.sampling.window_count else 0, MAX_WINDOW_STEPS)
        return min(max(self.order.step_count // 8, MIN_WINDOW_STEPS), max_steps)

    def start_epoch(self) -> None:
        super().start_epoch()
        self._reset_drawn_counts()  # steps remain if a callback stopped the epoch
        self.predictor.held_scores[Source.TOKENS].clear()
        self.sampling.order_start = 0
        self._sample_weights = self.compute_sample_weights()

    def get_step(self, index: int) -> Step:
        while index - self.step_index >= len(self._drawn_steps):
            self._draw_window(self.step_index + len(self._drawn_steps))
        return self._drawn_steps[index - self.step_index]

    def list_later_steps(self, max_count: int) -> list[Step]:
        """Return up to `max_count` of the steps after the current one that are already drawn."""
        return self._drawn_steps[1 : 1 + max_count]

    def complete_step(self, learning_rate: float) -> None:
        assert self.order is not None
        state, index = self.state, self.step_index
        step = self.get_step(index)
        state.plain_visits += self.order.count_step_rows(index)
        state.epoch_visits[-1] += sum(len(batch.indices) for batch in step.batches)
        state.skipped_tokens += step.skipped_tokens
        del self._drawn_steps[0]
        super().complete_step(learning_rate)

    def record_visits(
        self, indices: np.ndarray, table: np.ndarray, inverse_probabilities: np.ndarray | None = None
    ) -> None:
        self.scores.add_visits(indices, table[:, :MEASUREMENT_COUNT], inverse_probabilities)
        self.state.tokens += float(np.nansum(unpack_measurements(table).token_count, dtype=np.float64))

    def update_scores(self) -> None:
        pending, sampling = self.scores.pending, self.sampling
        if len(pending.indices) and self.settings.budget != 1:
            indices, measurements = pending.indices, unpack_measurements(pending.table)
            self.predictor.update(indices, self._get_scores(indices), measurements.gradient_norm, pending.weights)
            self.row_costs.update(indices, measurements)
            variance = self.predictor.recent_mean
            sampling.log_variance_sum += math.log(variance + 1e-300)
            sampling.window_count += 1
            if self.constraints.scoring_cost < 1 or self.row_costs.has_token_counts:
                second_sampling = SecondSampling(self._get_variance_limit(variance), self.settings.min_share)
                sampling.kept_share = second_sampling.estimate_kept_share(measurements, self.row_costs, pending.weights)
        super().update_scores()

    # Scoring passes

    @property
    def _is_scoring_profitable(self) -> bool:
        gain = 1 - self.sampling.kept_share - self.constraints.scoring_cost
        return gain > MIN_SCORING_GAIN and bool(self.row_costs.state.has_equal_target_counts)

    def sample_scored_batch(
        self, table: np.ndarray, inverse_probabilities: np.ndarray, batch_number: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Sample a batch of the current step, whose `variance_limit` is positive.

        Args:
            table: The `Measurements` of a forward pass without gradient.
            inverse_probabilities: Those of the `WeightedBatch`.
            batch_number: Distinguishes the batch from the step's others, on all processes.

        Returns:
            Each row's factor on its weight, which is 0 if it is skipped, and its expected gradient norm in training.
        """
        measurements, calibrator = unpack_measurements(table), self.predictor.calibrators[Source.FRESH]
        second_sampling = SecondSampling(self.get_step(self.step_index).variance_limit, self.settings.min_share)
        rng = np.random.default_rng([self.state.seed, self.state.step, batch_number])
        return second_sampling.sample_rows(measurements, self.row_costs, inverse_probabilities, calibrator, rng)

    def record_scoring(self, indices: np.ndarray, table: np.ndarray, scores: np.ndarray) -> None:
        """Count the scored rows among the arguments of `record_visits`. `scores` is NaN for those that were skipped."""
        state, is_skipped = self.state, np.isnan(scores)
        self.predictor.hold_scores(Source.FRESH, indices[~is_skipped], scores[~is_skipped])
        token_count = float(np.nansum(unpack_measurements(table).token_count[is_skipped], dtype=np.float64))
        state.scoring_visits += len(indices)
        state.epoch_visits[-1] -= int(is_skipped.sum())
        state.tokens, state.skipped_tokens = state.tokens - token_count, state.skipped_tokens + token_count

    def keep_rows(self, indices: np.ndarray, row_count: int) -> None:
        """Resize the state to `row_count` rows, and reset every row that is not in `indices`."""
        super().keep_rows(indices, row_count)
        self.row_costs.keep_rows(indices, row_count)
        if (scores := self.initial_scores) is not None:
            self.initial_scores = np.full(row_count, np.nan, np.float32)
            self.initial_scores[indices] = scores[indices]
        self._sample_weights = self.compute_sample_weights()

    def get_selection_metrics(self) -> dict[str, float]:
        return self._selection_metrics

    # Sampling

    def _draw_window(self, start: int) -> None:
        assert self.order is not None
        stop = (start // self._window_steps + 1) * self._window_steps
        window = self.order.slice_steps(start, max(min(stop, self.stop_index), start + 1))
        if self.fill_window:
            self.fill_window(window)
        full_steps = window.slice_steps(0, window.step_count - 1)
        # The short last step of an epoch cannot be merged with the others.
        is_split = not window.has_uniform_batches and window.step_count > 1 and full_steps.has_uniform_batches
        parts = [full_steps, window.slice_steps(window.step_count - 1, window.step_count)] if is_split else [window]
        rng = np.random.default_rng([self.state.seed, self.epoch, self.sampling.order_start, start])
        for part in parts:
            steps = self._draw_steps(part, start, rng)
            self._drawn_steps += steps
            sampled_indices = np.concatenate([batch.indices for step in steps for batch in step.batches])
            self._record_sample(part, steps[0], sampled_indices)
            self.sampling.drawn_visits += len(sampled_indices)
            self.sampling.drawn_plain_visits += len(part.indices)
            start += part.step_count

    def _draw_steps(self, window: EpochOrder, start: int, rng: np.random.Generator) -> list[Step]:
        if self.settings.budget == 1:
            return build_plain_steps(window)
        indices, scores = window.indices, self._get_scores(window.indices)
        if self.score_tokens and not self.constraints.rows_interact:
            scores |= {} if (values := self.score_tokens(indices)) is None else {Source.TOKENS: values}
        squared_norms, has_score = self.predictor.predict_squared_norms(scores)
        target_counts = self.row_costs.get_target_counts(indices)
        squared_norms *= target_counts / (target_counts.mean() or 1)
        if self._sample_weights is not None:
            squared_norms *= self._sample_weights[indices] ** 2

        limit = self._get_variance_limit(float(squared_norms.mean()))
        is_scored = bool(limit) and self._is_scoring_profitable
        steps = self._sample_window(window, start, squared_norms, has_score, limit, is_scored, rng)
        for step in steps:
            step.variance_limit = limit * is_scored
        if Source.TOKENS in scores:
            is_sampled = np.isin(indices, np.concatenate([batch.indices for step in steps for batch in step.batches]))
            self.predictor.hold_scores(Source.TOKENS, indices[is_sampled], scores[Source.TOKENS][is_sampled])
        return steps

    def _sample_window(
        self,
        window: EpochOrder,
        start: int,
        squared_norms: np.ndarray,
        has_score: np.ndarray,
        variance_limit: float,
        is_scored: bool,
        rng: np.random.Generator,
    ) -> list[Step]:
        indices, has_equal_counts = window.indices, bool(self.row_costs.state.has_equal_target_counts)
        sample_weights = None if self._sample_weights is None else self._sample_weights[indices]
        costs = self.row_costs.get_token_counts(indices)
        # Rows can only be weighted if their parts of the loss, and of its denominator, are known.
        lacks_count = ~(self.row_costs.is_known(indices) | has_equal_counts)
        if self.settings.budget is None:
            is_forced = lacks_count | ~has_score
            probabilities = compute_probabilities_for_variance(squared_norms, costs / costs.mean(), variance_limit)
            count = round(max(np.maximum(probabilities, is_forced).sum(), self.settings.min_share * len(indices), 1))
        else:
            is_forced, count = np.zeros(len(indices), bool), self._allocate_budget(window, start)
            if count < len(indices) and (self.constraints.rows_interact or lacks_count.mean() > MAX_UNKNOWN_FRACTION):
                return self._sample_whole_steps(window, count, rng)
        constraints, kept_share = self.constraints, self.sampling.kept_share if is_scored else 1
        efficient_size = constraints.get_efficient_size(self.row_costs.state.mean_token_count) / max(kept_share, 1e-3)
        count, merged_size = choose_step_layout(
            window, count, efficient_size, constraints.can_merge, bool(self.settings.budget)
        )
        if count >= len(indices) and sample_weights is None:
            return build_plain_steps(window)
        priorities = np.sqrt(squared_norms / costs) if has_score.any() else np.ones(len(indices))
        labels, target_counts = self.scores.tracker.state.label[indices], self.row_costs.get_target_counts(indices)
        probabilities, is_sampled = sample_window_rows(
            window, count, priorities, is_forced, labels, bool(merged_size), rng
        )
        token_counts = costs if self.row_costs.has_token_counts else None
        sample = WindowSample(
            window, probabilities, is_sampled, target_counts, constraints.normalization, sample_weights, token_counts
        )
        if merged_size:
            return sample.build_merged_steps(-(-int(is_sampled.sum()) // merged_size))
        return sample.build_smaller_steps()

    def _sample_whole_steps(self, window: EpochOrder, count: int, rng: np.random.Generator) -> list[Step]:
        if self.constraints.can_merge:
            return sample_whole_steps(window, max(round(count / len(window.indices) * window.step_count), 1), rng)
        if not self.sampling.window_count:  # the first visits may yet show that rows can be weighted
            return build_plain_steps(window)
        raise ValueError(
            f"budget={self.settings.budget} can only be met by skipping whole steps, because the rows interact or have "
            "unequal numbers of targets before their first visit. That is impossible with merge_steps=False "
            "or an optimizer that updates in the backward pass. Raise the budget, or leave it unset."
        )

    def _get_scores(self, indices: np.ndarray) -> dict[Source, np.ndarray]:
        initial_scores = {} if self.initial_scores is None else {Source.INITIAL: self.initial_scores[indices]}
        return {Source.DIH: self.scores.tracker.state.dih[indices]} | initial_scores

    def _get_variance_limit(self, variance: float) -> float:
        """Return the variance that sampling a row may add, given the plain run's present one. 0 keeps every row."""
        sampling, is_warm = self.sampling, self.epoch < (self.settings.warm_epochs or 0)
        if is_warm or self.settings.budget or self.constraints.rows_interact or self.scores.state.is_diverged:
            return 0.0
        if not sampling.window_count:
            return 0.0
        # The reference lies between the present variance and the whole run's, so more is skipped as gradients shrink.
        run_variance = math.exp(sampling.log_variance_sum / sampling.window_count)
        return MAX_ADDED_VARIANCE * math.sqrt(variance * max(variance, run_variance))

    def _count_plain_visits(self, start: int) -> tuple[int, int]:
        """Return the visits of the whole plain run and of one epoch. `start` is the first step not yet drawn."""
        assert self.order is not None
        order, sampling = self.order, self.sampling
        later_steps = self.state.max_steps - self.state.step - (self.stop_index - self.step_index)
        epoch_steps = sampling.epoch_step_count or order.step_count
        epoch_visits = len(order.indices) if order.step_count == epoch_steps else self.scores.row_count
        later_visits = later_steps // epoch_steps * epoch_visits
        later_visits += later_steps % epoch_steps * order.count_step_rows(0)
        remaining_visits = len(order.slice_steps(start, self.stop_index).indices)
        return sampling.drawn_plain_visits + remaining_visits + later_visits, epoch_visits

    def _allocate_budget(self, window: EpochOrder, start: int) -> int:
        """Return the window's share of the remaining budget, in rows."""
        assert self.order is not None and self.settings.budget is not None
        order, sampling, row_count = self.order, self.sampling, len(window.indices)
        step_size, position = order.count_step_rows(0), sampling.drawn_plain_visits
        total_visits, epoch_visits = self._count_plain_visits(start)
        settings, min_share = self.settings, self.settings.min_share
        if not self.constraints.can_merge:
            min_share = max(min_share, min(get_min_step_size(order) / step_size, 1))
        schedule = BudgetSchedule(
            self.settings.budget, max(total_visits, 1), epoch_visits, settings.warm_epochs, min_share
        )
        phase_end, target = schedule.get_next_target(position)
        share = (target - sampling.drawn_visits) / max(phase_end - position, row_count)
        return min(max(round(max(share, settings.min_share / 2) * row_count), 1), row_count)

    def _record_sample(self, window: EpochOrder, first_step: Step, sampled_indices: np.ndarray) -> None:
        self._selection_metrics = {
            "subset_size": round(len(sampled_indices) / len(window.indices) * self.scores.row_count)
        }
        scores = self.scores.tracker.state.dih[sampled_indices]
        if np.isfinite(scores).any():
            self._selection_metrics["subset_hardness"] = float(np.nanmean(scores, dtype=np.float64))
        if self.row_costs.has_token_counts:
            plain_tokens, tokens = (self.row_costs.get_token_counts(x).sum() for x in (window.indices, sampled_indices))
            first_step.skipped_tokens = float(plain_tokens - tokens)

    # State

    def state_dict(self) -> StateDict:
        is_in_epoch = self.order is not None and not self.state.is_epoch_complete
        return super().state_dict() | {
            "importance": {
                "sampling": dict(vars(self.sampling)),
                "constraints": {
                    "normalization": str(self.constraints.normalization),
                    "rows_interact": self.constraints.rows_interact,
                    "scoring_cost": self.constraints.scoring_cost,
                },
                "predictor": self.predictor.state_dict(),
                "row_costs": self.row_costs.state_dict(),
                "initial_scores": self.initial_scores,
                "sample_weights": self._sample_weights,
                "order": dict(vars(self.order)) if is_in_epoch else None,
                "drawn_steps": pack_steps(self._drawn_steps if is_in_epoch else []),
            }
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from the state of any curriculum. Call `set_batch_shape` afterwards."""
        super().load_state_dict(state_dict)
        if (stored := state_dict.get("importance")) is None:
            self._load_subset_epoch(state_dict["subset"]["rows"])
            return
        self.sampling = SamplingState(**{each.name: stored["sampling"][each.name] for each in fields(SamplingState)})
        self.constraints.normalization = Normalization(stored["constraints"]["normalization"])
        self.constraints.rows_interact = stored["constraints"]["rows_interact"]
        self.constraints.scoring_cost = stored["constraints"]["scoring_cost"]
        self.predictor.load_state_dict(stored["predictor"])
        self.row_costs.load_state_dict(stored["row_costs"])
        self.initial_scores = stored["initial_scores"]
        self._sample_weights = None if self.trust_labels else stored["sample_weights"]
        self.order = EpochOrder(**stored["order"]) if stored.get("order") else None
        self._drawn_steps = unpack_steps(stored["drawn_steps"])

    def _load_subset_epoch(self, subset: Mapping[str, Any]) -> None:
        """Finish the epoch of a `SubsetCurriculum` with the rows that it has not visited yet."""
        remaining = np.setdiff1d(subset["indices"], self.scores.pending.indices)
        remaining = np.random.default_rng([self.state.seed, self.epoch]).permutation(remaining)
        self.order = None if self.state.is_epoch_complete else EpochOrder(remaining, np.array([0, len(remaining)]))
        self.sampling.order_start = self.state.epoch_steps[-1]
        self._reset_drawn_counts()

    def set_batch_shape(
        self, batch_size: int, process_count: int, accumulation_steps: int, epoch_step_count: int
    ) -> None:
        """Describe the present run. If a loaded one differs, the rest of its epoch is split into the new batches."""
        sampling, shape = self.sampling, [batch_size, process_count, accumulation_steps]
        if self.epoch >= 0 and (sampling.batch_shape, sampling.epoch_step_count) != (shape, epoch_step_count):
            is_subset_epoch, remaining = not sampling.batch_shape, np.zeros(0, np.int64)
            if self.order is not None:
                remaining = self.order.slice_steps(self.step_index, self.order.step_count).indices
            self.order = EpochOrder.from_indices(remaining, *shape) if len(remaining) else None
            step_count = self.order.step_count if self.order else 0
            sampling.order_start, self.state.is_epoch_complete = self.state.epoch_steps[-1], not step_count
            sampling.step_offset = self.state.step + step_count - (self.epoch + 1) * epoch_step_count
            if is_subset_epoch:
                self.state.plain_visits = (self.epoch + 1) * self.scores.row_count - len(remaining)
            self._reset_drawn_counts()
            if is_subset_epoch and self.order:  # its rows were sampled already
                self._drawn_steps = build_plain_steps(self.order)
                sampling.drawn_visits += len(self.order.indices)
                sampling.drawn_plain_visits += len(self.order.indices)
        sampling.batch_shape, sampling.epoch_step_count = shape, epoch_step_count

    def _reset_drawn_counts(self) -> None:
        self._drawn_steps = []
        self.sampling.drawn_visits, self.sampling.drawn_plain_visits = self.state.visits, round(self.state.plain_visits)
