"""Predict the gradient norm of a row's next visit from one score, such as its DIH."""

from dataclasses import dataclass

import numpy as np

from hf_dihcl.utils.state import Stateful

# Bins are geometric, and cover every score from 2^-64 to 2^64, so no measure or loss needs a unit.
BINS_PER_OCTAVE = 3
BIN_COUNT = 128 * BINS_PER_OCTAVE
SMOOTHING_KERNEL = np.array([0.05, 0.3, 1, 0.3, 0.05])
# A bin's estimate is smoothed towards the mean of all rows with the weight of this many visits.
PRIOR_VISIT_COUNT = 0.5
# Observations lose half their weight in this many plain visits.
HALF_LIFE = 1000


@dataclass
class CalibrationState:
    """The arrays have shape `(BIN_COUNT,)`, and cover recent visits of rows whose score was in the bin beforehand."""

    squared_norm_sums: np.ndarray
    visit_counts: np.ndarray
    recent_mean: float = 0.0  # squared norm of the plain run's rows, in the last update


class NormCalibrator(Stateful[CalibrationState]):
    """Maps a score to the mean squared gradient norm that rows with such a score showed on their next visit.

    The map corrects for scores that have become stale, and makes the engine independent of the hardness measure.
    """

    def __init__(self) -> None:
        self.state = CalibrationState(np.zeros(BIN_COUNT), np.zeros(BIN_COUNT))

    @property
    def is_calibrated(self) -> bool:
        return bool(self.state.visit_counts.any())

    def update(self, scores: np.ndarray, norms: np.ndarray, weights: np.ndarray) -> None:
        """Add visits. All arguments have shape `(visit_count,)`.

        Args:
            scores: Each row's score before the visit, or NaN.
            norms: The gradient norms of the visits. Those that are not finite are ignored.
            weights: The number of plain visits that each one represents.
        """
        state, is_finite = self.state, np.isfinite(norms)
        if not weights[is_finite].any():
            return
        scores, squared_norms, weights = scores[is_finite], norms[is_finite].astype(np.float64) ** 2, weights[is_finite]
        state.recent_mean = float(np.average(squared_norms, weights=weights))
        has_score, decay = np.isfinite(scores), 0.5 ** (weights.sum() / HALF_LIFE)
        bins = _get_bins(scores[has_score])
        state.squared_norm_sums = decay * state.squared_norm_sums + np.bincount(
            bins, squared_norms[has_score], BIN_COUNT
        )
        state.visit_counts = decay * state.visit_counts + np.bincount(bins, minlength=BIN_COUNT)

    def predict_squared_norms(self, scores: np.ndarray, priors: np.ndarray | None = None) -> np.ndarray:
        """Return the expected squared gradient norms for `scores`. `priors` replace the mean where data is lacking."""
        state, bins = self.state, _get_bins(scores)
        prior = state.recent_mean if priors is None else priors
        sums, counts = (np.convolve(x, SMOOTHING_KERNEL, "same") for x in (state.squared_norm_sums, state.visit_counts))
        means = (sums[bins] + PRIOR_VISIT_COUNT * prior) / (counts[bins] + PRIOR_VISIT_COUNT)
        return np.where(np.isfinite(scores), means, prior)


def _get_bins(scores: np.ndarray) -> np.ndarray:
    octaves = np.log2(np.fmax(scores, 2.0**-64), dtype=np.float64) + 64
    return np.minimum(octaves * BINS_PER_OCTAVE, BIN_COUNT - 1).astype(np.intp)
