"""The default policy: reweight the prior by each task's progress on rows that it has not been trained on."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from hf_dihcl.utils.state import Stateful

# Measuring is planned to take this share of the training's work. A forward pass is a third of a training pass.
MEASUREMENT_SHARE = 0.03
MIN_PROBE_SIZE, MAX_PROBE_SIZE = 8, 128
MIN_ROUND_COUNT, MAX_ROUND_COUNT = 5, 40
# The last round is at this fraction of the run. The held-out rows are then trained on too.
LAST_ROUND_FRACTION = 0.8
# A task that the model can predict is assumed to have this fraction of its loss left to gain.
REMAINING_GAIN = 0.1
# The smallest factor on the gain of a repeated task whose held-out loss has just risen.
MIN_OVERFITTING_FACTOR = 0.05
# A weight is divided by this power of the factor by which it would exceed the task's epochs: nearly a hard limit.
REPETITION_EXPONENT = 8
# A task has this fraction of the run to predict its labels, if another task does so by this many standard errors.
TRIAL_FRACTION, CLEAR_SIGNIFICANCE = 0.6, 3
# The weights move this fraction of the way to each round's result, and less within the first tenth of the run.
UPDATE_RATE, WARM_UP_FRACTION = 0.5, 0.1


@dataclass(frozen=True)
class MeasurementPlan:
    """The steps before which each task is measured, and the most rows of a task that are held out for that."""

    steps: list[int]
    probe_size: int

    @classmethod
    def for_run(cls, step_count: int, rows_per_step: int, task_count: int) -> Self:
        """Share the work equally between more rounds and larger probes. The early rounds are the closest together."""
        rows_per_task = 3 * MEASUREMENT_SHARE * step_count * rows_per_step / (1.5 * task_count)
        round_count = min(max(round(math.sqrt(rows_per_task)), MIN_ROUND_COUNT), MAX_ROUND_COUNT)
        steps = LAST_ROUND_FRACTION * step_count * np.linspace(0, 1, round_count) ** 2
        probe_size = min(max(round(rows_per_task / round_count), MIN_PROBE_SIZE), MAX_PROBE_SIZE)
        return cls(np.unique(steps.astype(int)).tolist(), probe_size)


@dataclass
class TaskMeasurements:
    """One round. The arrays have shape `(task_count,)`, with NaN for what was not measured.

    Attributes:
        losses: The loss on the held-out rows.
        significances: By how many standard errors that loss is below the one with the labels shuffled.
        alignments: The cosine between the gradient of that loss and the target's.
        costs: The cost of a batch.
    """

    losses: np.ndarray
    significances: np.ndarray
    alignments: np.ndarray
    costs: np.ndarray


@dataclass
class RunPosition:
    """How far a run is. The arrays have shape `(task_count,)`.

    Attributes:
        fraction: The completed fraction of its steps.
        epochs: How often each task's rows have been drawn.
        remaining_epochs: The epochs that a task would add if it had all remaining rows.
        max_epochs: Beyond this, a repeated row is assumed to lose its value.
    """

    fraction: float
    epochs: np.ndarray
    remaining_epochs: np.ndarray
    max_epochs: float


@dataclass
class HeldOutState:
    weights: np.ndarray  # of shape (task_count,), before the floor is applied
    steps: np.ndarray  # of shape (round_count,)
    losses: np.ndarray  # of each round and task, flattened
    significances: np.ndarray  # the latest ones
    alignment_sums: np.ndarray
    squared_alignment_sum: float = 0.0


class HeldOutPolicy(Stateful[HeldOutState]):
    """Weights each task by its prior, the root of its expected gain per cost, and its alignment with a target.

    If a task's loss follows a power law, the sum of all losses is smallest where each task's data is in proportion to
    its gain over the last doubling of the steps. The root halves the noise in that estimate.
    """

    def __init__(self, prior: np.ndarray, target_index: int | None = None) -> None:
        self.prior, self.target_index, unknown = prior, target_index, np.full(len(prior), np.nan)
        self.state = HeldOutState(prior.copy(), np.zeros(0, np.int64), np.zeros(0), unknown, np.zeros(len(prior)))

    @property
    def losses(self) -> np.ndarray:
        """The held-out losses, of shape `(round_count, task_count)`."""
        return self.state.losses.reshape(-1, len(self.prior))

    def update(self, step: int, measurements: TaskMeasurements, position: RunPosition) -> None:
        """Add the round before `step`."""
        state, latest = self.state, measurements.significances
        state.steps, state.losses = np.append(state.steps, step), np.append(state.losses, measurements.losses)
        state.significances = np.where(np.isnan(latest), state.significances, latest)
        values = np.sqrt(self._estimate_gains(position) / measurements.costs)
        if not (is_known := np.isfinite(values)).any():
            values, is_known = np.ones(len(values)), ~is_known
        weights = self.prior * np.where(is_known, values, values[is_known].mean())
        weights *= self._update_relevances(measurements.alignments)
        if weights.sum() > 0:
            # Overfitting shows too late for a short run, so a weight that would repeat a task often is discounted.
            final_epochs = position.epochs + position.remaining_epochs * weights / weights.sum()
            prior_epochs = self.prior * position.remaining_epochs / (1 - position.fraction)
            weights /= (
                np.maximum(final_epochs / np.maximum(position.max_epochs, prior_epochs), 1) ** REPETITION_EXPONENT
            )
            rate = UPDATE_RATE * min(position.fraction / WARM_UP_FRACTION, 1)
            state.weights = (1 - rate) * state.weights + rate * weights / weights.sum()

    def _update_relevances(self, alignments: np.ndarray) -> np.ndarray:
        """Return a factor that grows with each task's alignments so far. The target task's is the largest."""
        state = self.state
        if np.isfinite(alignments).any():
            deviations = np.nan_to_num(alignments - max(np.nanmean(alignments), 0))
            state.alignment_sums = state.alignment_sums + deviations
            state.squared_alignment_sum += float(np.mean(deviations**2))
        # AdaGrad's step size: consistent differences grow with the root of the rounds, and noise does not grow.
        exponents = state.alignment_sums / math.sqrt(state.squared_alignment_sum or 1)
        if self.target_index is not None:
            exponents[self.target_index] = exponents.max() + 1
        return np.exp(exponents - exponents.max())

    def _estimate_gains(self, position: RunPosition) -> np.ndarray:
        """Return how much of each task's loss more of its rows would remove, or NaN without a measurement."""
        state, losses, lowest_losses = self.state, self.losses, np.fmin.accumulate(self.losses)
        lowest, excess = lowest_losses[-1], losses[-1] - lowest_losses[-1]
        progress = lowest_losses[np.searchsorted(state.steps, state.steps[-1] / 2, "right") - 1] - lowest
        # A loss above its minimum shows forgetting, unless the task's rows are repeated the most.
        is_repeated = position.epochs > max(1.5 * float(np.median(position.epochs)), 1)
        # Noise raises the loss too. Where shuffling cannot reveal it, only what this run has taught can be forgotten.
        forgotten = np.where(np.isnan(state.significances), np.minimum(excess, losses[0] - lowest), excess)
        remaining_gains = REMAINING_GAIN * np.abs(lowest) + np.where(is_repeated, 0, forgotten)

        # Labels that the model predicts no better than shuffled ones are noise, once another task clearly shows that
        # it can. An earlier verdict would prove itself, by starving the task. One whose loss has fallen is given time.
        best_significance = float(np.nan_to_num(state.significances).max())
        uncertainty = 1 - min(max(best_significance, 0) / CLEAR_SIGNIFICANCE, 1) ** 2
        predictabilities = _exceed_threshold(state.significances, min(best_significance / 4, 1)).clip(min=uncertainty)
        decreases = (losses[0] - lowest) / np.maximum(np.abs(losses[0]), 1e-30)
        has_fallen = _exceed_threshold(decreases, np.nan_to_num(decreases).max() / 4)
        is_on_trial = has_fallen * (1 - position.fraction / TRIAL_FRACTION)
        gains = progress * np.maximum(predictabilities, has_fallen)
        gains += remaining_gains * np.maximum(predictabilities, is_on_trial)
        if self.target_index is not None and np.isfinite(gains).any():
            gains[self.target_index] = np.nanmax(gains)
        overfitting_factors = (1 - excess / np.maximum(remaining_gains, 1e-30)).clip(min=MIN_OVERFITTING_FACTOR)
        return gains * np.where(is_repeated & (losses[-1] > losses[-2:][0]), overfitting_factors, 1)


def _exceed_threshold(values: np.ndarray, threshold: float) -> np.ndarray:
    """Return 0 up to `threshold`, rising to 1 at twice that. An unknown value, or no threshold, gives 1."""
    return np.nan_to_num(values / threshold - 1, nan=1).clip(0, 1) if threshold > 0 else np.ones(len(values))
