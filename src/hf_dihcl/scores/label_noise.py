"""Estimate the fraction of wrong labels, and the weights that set them aside under `trust_labels=False`."""

from dataclasses import dataclass

import numpy as np

from hf_dihcl.scores.dispute_curve import DisputeCurve
from hf_dihcl.scores.hardness import HardnessState
from hf_dihcl.scores.measurements import Measurements
from hf_dihcl.utils.state import Stateful

# The fraction of an epoch's rows, the most confident ones, that the estimate is based on.
CONFIDENT_FRACTION = 0.15
# The estimate is rough, so this multiple of it is down-weighted.
NOISE_RATE_MULTIPLIER = 1.5
# A row is down-weighted only if its mean negative margin exceeds this, in logits.
MIN_NEGATIVE_MARGIN = 1.0
MIN_LABEL_CONFIDENCE = 0.03
# Each class's statistics are smoothed with this many average rows.
PRIOR_ROW_COUNT = 5
MIN_REPRESENTED_FRACTION = 0.9
# Bin edges for the probability of the most probable class, evenly spaced in log-odds.
CONFIDENCE_EDGES = 1 / (1 + np.exp(-np.linspace(-10, 16, 255)))


@dataclass
class LabelNoiseState:
    """The histograms cover the current epoch, and have one bin more than `CONFIDENCE_EDGES` has entries."""

    row_histogram: np.ndarray
    rejected_histogram: np.ndarray  # rows whose label is ranked third or lower
    disputed_histogram: np.ndarray  # rows whose label is not ranked first
    class_count: int = 0
    noise_rate: float = 0.0  # the estimate of the last completed epoch


class LabelNoiseEstimator(Stateful[LabelNoiseState]):
    """Estimates the fraction of labels that are wrong uniformly at random.

    The most confident predictions are assumed to be correct, so a label that they rank third or lower is wrong. The
    second rank is no evidence, because the labels of ambiguous rows are there too. Two classes always give 0.
    """

    def __init__(self) -> None:
        self.state = LabelNoiseState(*np.zeros((3, len(CONFIDENCE_EDGES) + 1)))

    def update(self, measurements: Measurements, weights: np.ndarray) -> None:
        """Add visits. `weights`, of shape `(visit_count,)`, is the number of rows that each one represents."""
        has_class, state = measurements.confidence > 0, self.state
        if has_class.any():
            bins = np.searchsorted(CONFIDENCE_EDGES, measurements.confidence[has_class])
            weights, is_rejected = weights[has_class], measurements.label_rank[has_class] > 1
            state.row_histogram += np.bincount(bins, weights, len(state.row_histogram))
            state.rejected_histogram += np.bincount(bins, weights * is_rejected, len(state.row_histogram))
            is_disputed = measurements.label_rank[has_class] > 0
            state.disputed_histogram += np.bincount(bins, weights * is_disputed, len(state.row_histogram))
            max_class = np.maximum(measurements.label, measurements.top_other_class)[has_class].max()
            state.class_count = max(state.class_count, int(max_class) + 1)

    def compute_lower_bound(self, visit_count: int, row_count: int) -> float:
        """Return a fraction of wrong labels that the epoch's `visit_count` visits leave no doubt about."""
        curve = DisputeCurve.from_counts(self.state.row_histogram, self.state.disputed_histogram, visit_count)
        # The weights of an unbiased sample add up to `row_count`. A subset that was chosen for its hardness has fewer.
        is_representative = self.state.row_histogram.sum() >= MIN_REPRESENTED_FRACTION * row_count
        return curve.compute_lower_bound() if is_representative and not curve.is_too_weak else 0.0

    def end_epoch(self) -> None:
        """Replace `state.noise_rate` with the estimate from the epoch's visits, and clear the histograms."""
        state = self.state
        cumulative_weights = state.row_histogram.cumsum()
        if state.class_count > 2 and cumulative_weights[-1] > 0:
            first_bin = np.searchsorted(cumulative_weights, (1 - CONFIDENT_FRACTION) * cumulative_weights[-1])
            rejected_fraction = state.rejected_histogram[first_bin:].sum() / state.row_histogram[first_bin:].sum()
            # One wrong label in class_count - 1 is ranked second.
            noise_rate = float(rejected_fraction * (state.class_count - 1) / (state.class_count - 2))
            # If most labels look wrong, the model is wrong, or its logits do not rank the classes.
            state.noise_rate = noise_rate if noise_rate < 0.5 else 0.0
        state.row_histogram[:] = state.rejected_histogram[:] = state.disputed_histogram[:] = 0


def compute_label_confidence(negative_margins: np.ndarray, noise_rate: float) -> np.ndarray:
    """Return values near 1, except for as many of the largest `negative_margins` as `noise_rate` implies."""
    suspect_count = round(min(NOISE_RATE_MULTIPLIER * noise_rate, 1) * len(negative_margins))
    if not suspect_count:
        return np.ones(len(negative_margins), np.float32)
    negative_margins = np.fmax(negative_margins, -30)  # a row without an observation is trusted
    threshold = max(np.partition(negative_margins, -suspect_count)[-suspect_count], MIN_NEGATIVE_MARGIN)
    amplitude = (1 - MIN_LABEL_CONFIDENCE) / 2
    return np.tanh((negative_margins - threshold) * -1.5) * amplitude + (1 - amplitude)


def compute_sample_weights(state: HardnessState, noise_rate: float) -> np.ndarray:
    """Return each row's label confidence, of shape `(row_count,)`, scaled so that each class keeps its weight."""
    class_indices = state.label + np.intp(1)  # index 0 holds the rows without a class
    confidence = compute_label_confidence(state.mean_label_error, noise_rate)
    class_sizes, class_weights = np.bincount(class_indices), np.bincount(class_indices, confidence)
    scales = (class_sizes + PRIOR_ROW_COUNT) / (class_weights + PRIOR_ROW_COUNT * confidence.mean(dtype=np.float64))
    return confidence * scales.astype(np.float32)[class_indices]
