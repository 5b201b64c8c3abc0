"""Dynamic instance hardness (DIH): a running mean of each row's instantaneous hardness (Eq. 1 and 4 of the paper)."""

from dataclasses import dataclass

import numpy as np

from hf_dihcl.scores.measurements import Measurements, unpack_measurements
from hf_dihcl.scores.measures import HARDNESS_MEASURES, Change
from hf_dihcl.utils.state import Stateful

MAX_SCORE = 1e30  # sums of scores must not overflow float32
MAX_FLOAT16 = float(np.finfo(np.float16).max)
MIN_DISPUTE = 1e-4  # keeps `time` advancing while no label is disputed


@dataclass(frozen=True)
class HardnessSettings:
    """The definition of DIH. `measure` is a key of `HARDNESS_MEASURES`; `DIHCLConfig` describes the other fields."""

    measure: str = "gradient_norm"
    new_observation_weight: float = 0.7
    initial_hardness: float | None = None
    divide_by_learning_rate: bool = False


@dataclass
class HardnessState:
    """The arrays have shape `(row_count,)`, and hold NaN or -1 until a value is known."""

    dih: np.ndarray
    visits: np.ndarray
    last_loss: np.ndarray
    last_accuracy: np.ndarray
    last_visit_time: np.ndarray  # `time` at the row's last visit, or 0
    flips: np.ndarray
    mean_label_error: np.ndarray
    confidence: np.ndarray  # mean over time of the probability of the row's targets
    variability: np.ndarray  # its standard deviation
    other_probability: np.ndarray  # mean over time of the probability of the most probable other class
    label: np.ndarray
    top_other_class: np.ndarray
    worst_position: np.ndarray
    # `learning_rate_sum` at the row's last visit. Only `divide_by_learning_rate` allocates it.
    last_learning_rate_sum: np.ndarray | None = None
    time: float = 0.0  # epochs, which with classes are weighted by the model's disputes
    noise_rate_bound: float = 0.0  # the largest lower bound of any epoch on the fraction of wrong labels
    learning_rate_sum: float = 0.0  # the integral of the learning rate, in units of epochs
    max_learning_rate: float = 0.0


class HardnessTracker(Stateful[HardnessState]):
    """Per-row scores, in 34 bytes a row."""

    def __init__(self, row_count: int, settings: HardnessSettings) -> None:
        self.settings = settings
        initial_hardness = np.nan if settings.initial_hardness is None else settings.initial_hardness
        self.state = HardnessState(
            dih=np.full(row_count, initial_hardness, np.float32),
            visits=np.zeros(row_count, np.int32),
            last_loss=np.full(row_count, np.nan, np.float32),
            last_accuracy=np.full(row_count, np.nan, np.float16),
            last_visit_time=np.zeros(row_count, np.float16),
            flips=np.zeros(row_count, np.float16),
            mean_label_error=np.full(row_count, np.nan, np.float32),
            other_probability=np.full(row_count, np.nan, np.float16),
            confidence=np.full(row_count, np.nan, np.float16),
            variability=np.full(row_count, np.nan, np.float16),
            label=np.full(row_count, -1, np.int16),
            top_other_class=np.full(row_count, -1, np.int16),
            worst_position=np.full(row_count, -1, np.int16),
        )

    def update(
        self,
        indices: np.ndarray,
        table: np.ndarray,
        learning_rate: float,
        divisors: np.ndarray | None = None,
        epoch_fraction: float = 1.0,
        weights: np.ndarray | None = None,
    ) -> None:
        """Apply the visits of a range of steps. A visit whose loss is not finite is counted, but changes no score.

        Args:
            indices: The visited rows, of shape `(visit_count,)`. A repeated row keeps its last observation.
            table: Their measurements, of shape `(visit_count, MEASUREMENT_COUNT)`.
            learning_rate: The mean learning rate of the steps.
            divisors: What each observation is divided by (Eq. 8), of shape `(visit_count,)`.
            epoch_fraction: The fraction of an epoch that the steps cover.
            weights: The number of rows that each visit represents, of shape `(visit_count,)`.
        """
        state, settings, measure = self.state, self.settings, HARDNESS_MEASURES[self.settings.measure]
        state.max_learning_rate = max(state.max_learning_rate, learning_rate)
        learning_rate = max(learning_rate, 1e-3 * state.max_learning_rate, 1e-12)
        state.learning_rate_sum += learning_rate * epoch_fraction
        np.add.at(state.visits, indices, np.int32(1))

        is_finite = np.isfinite(unpack_measurements(table).loss)
        indices, measurements = indices[is_finite], unpack_measurements(table[is_finite])
        if not len(indices):
            return
        accuracy, visits = measurements.accuracy.astype(np.float16), state.visits[indices]
        change = Change(
            loss=np.abs(measurements.loss - state.last_loss[indices]),
            accuracy=np.abs(accuracy.astype(np.float32) - state.last_accuracy[indices]),
        )
        hardness = measure.compute(measurements, change).astype(np.float64)
        if settings.divide_by_learning_rate:
            if state.last_learning_rate_sum is None:
                state.last_learning_rate_sum = np.zeros(len(state.dih), np.float32)
            rate_since_visit = np.float64(state.learning_rate_sum) - state.last_learning_rate_sum[indices]
            hardness /= np.maximum(rate_since_visit, learning_rate) if measure.is_change else learning_rate
        if state.last_learning_rate_sum is not None:
            state.last_learning_rate_sum[indices] = state.learning_rate_sum
        if divisors is not None:
            hardness /= divisors[is_finite]
        weight = settings.new_observation_weight or 1 / np.maximum(visits - measure.is_change, 1)
        _update_running_mean(state.dih, indices, hardness, weight)

        state.flips[indices] += np.nan_to_num(change.accuracy)
        state.last_loss[indices], state.last_accuracy[indices] = measurements.loss, accuracy
        weights = np.ones(len(indices)) if weights is None else weights[is_finite]
        self._update_label_statistics(indices, measurements, weights, epoch_fraction)

    def _update_label_statistics(
        self, indices: np.ndarray, measurements: Measurements, weights: np.ndarray, epoch_fraction: float
    ) -> None:
        """Update the means that label issues are judged by.

        A visit stands for the time since the row's previous one, so rows that are visited unequally compare, and an
        instant's weight grows in proportion to `time`. With classes, `time` advances by how confidently the model
        disputes labels: hardly at all before it has learnt anything, or after it has memorised every row.
        """
        state, probability, errors = self.state, measurements.probability, measurements.label_error
        # The negative margin is the log ratio of the two probabilities.
        other_probability = measurements.confidence * np.exp(errors.clip(max=0))
        disputes = np.nan_to_num(np.maximum(other_probability - probability, 0) ** 2)
        mean_dispute = float(weights @ disputes / (weights.sum() or 1)) + MIN_DISPUTE
        state.time += epoch_fraction * (mean_dispute if np.isfinite(other_probability).any() else 1)
        time = np.float16(min(state.time, MAX_FLOAT16))
        weight = np.maximum(1 - (state.last_visit_time[indices] / np.float64(time or 1)) ** 2, 1e-3)
        state.last_visit_time[indices] = time

        deviation = probability - state.confidence[indices]
        variance = (1 - weight) * (np.square(state.variability[indices], dtype=np.float64) + weight * deviation**2)
        state.variability[indices] = np.where(np.isnan(variance), 0 * probability, np.sqrt(variance))
        _update_running_mean(state.confidence, indices, probability, weight)
        _update_running_mean(state.other_probability, indices, other_probability, weight)
        _update_running_mean(state.mean_label_error, indices, errors, weight)
        # Once a disputed row is memorised, its runner-up no longer says which class the model preferred.
        is_memorised = (state.mean_label_error[indices] > 0) & (errors <= 0)
        other_classes = np.where(is_memorised, state.top_other_class[indices], measurements.top_other_class)
        state.label = _assign_integers(state.label, indices, measurements.label)
        state.top_other_class = _assign_integers(state.top_other_class, indices, other_classes)
        state.worst_position = _assign_integers(state.worst_position, indices, measurements.worst_position)

    def get_scores(self) -> np.ndarray:
        """Return every row's DIH, of shape `(row_count,)`. A row without an observation counts as the hardest."""
        return fill_unknown_scores(self.state.dih)

    def keep_rows(self, indices: np.ndarray, row_count: int) -> None:
        """Resize the state to `row_count` rows, and reset every row that is not in `indices`."""
        initial_state = HardnessTracker(row_count, self.settings).state
        for name, values in vars(self.state).items():
            if isinstance(values, np.ndarray):
                initial_values = getattr(initial_state, name)
                resized = (np.zeros(row_count) if initial_values is None else initial_values).astype(values.dtype)
                resized[indices] = values[indices]
                setattr(self.state, name, resized)


def fill_unknown_scores(scores: np.ndarray) -> np.ndarray:
    """Replace the values of `scores` that are not finite with the largest finite one."""
    is_known = np.isfinite(scores)
    return scores if is_known.all() else np.where(is_known, scores, scores.max(initial=0, where=is_known) or 1)


def _update_running_mean(
    means: np.ndarray, indices: np.ndarray, observations: np.ndarray, weight: float | np.ndarray
) -> None:
    previous, observations = means[indices], observations.clip(-MAX_SCORE, MAX_SCORE)
    updated = np.where(np.isnan(previous), observations, weight * observations + (1 - weight) * previous)
    means[indices] = np.where(np.isnan(observations), previous, updated)


def _assign_integers(array: np.ndarray, indices: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Write `values` into `array`, with -1 for NaN. Its dtype is widened if they do not fit."""
    values = np.fmax(values, -1)
    if values.max() > np.iinfo(array.dtype).max:
        array = array.astype(np.int32)
    array[indices] = values
    return array
