"""Tell wrong labels from the model's own errors, by how disputes depend on the model's confidence."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

MIN_ROW_COUNT = 40
# A model is too weak to tell if it may dispute this fraction of the labels that it is most confident about ...
MAX_DISPUTE_RATE = 0.3
# ... or if that fraction rises by more than this from the first quarter to the second, and steeply for the curve.
MAX_RATE_INCREASE = 0.07
# That limit allows for this much sampling error in the increase.
TOLERATED_ERROR = 0.05
# An estimate exceeds this only if the first quarter's rate is three standard errors above twice this.
MAX_UNCONFIRMED_RATE = 0.005


@dataclass(frozen=True)
class DisputeCurve:
    """The fraction of disputed labels in each quarter of the rows, from the most confident quarter to the least.

    The model's own errors vanish as its confidence grows, and wrong labels do not. So the curve of a model that can
    tell them apart starts with a plateau, whose height is the fraction of wrong labels.
    """

    rates: tuple[float, ...]
    row_count: int

    @classmethod
    def from_counts(cls, row_counts: np.ndarray, dispute_counts: np.ndarray, row_count: int) -> Self:
        """Build the curve of `row_count` rows from weighted histograms, in ascending order of confidence."""
        rows, disputes = (np.append(0, counts[::-1].cumsum()) for counts in (row_counts, dispute_counts))
        if not rows[-1]:
            return cls((0.0,) * 4, 0)
        quarters = np.diff(np.interp(np.linspace(0, rows[-1], 5), rows, disputes))
        return cls(tuple((4 * quarters / rows[-1]).tolist()), row_count)

    @classmethod
    def from_rows(cls, confidence: np.ndarray, is_disputed: np.ndarray) -> Self:
        """Build the curve from each row's confidence in the model's own prediction."""
        _, bins, row_counts = np.unique(confidence, return_inverse=True, return_counts=True)
        return cls.from_counts(row_counts, np.bincount(bins, is_disputed), len(confidence))

    @property
    def plateau(self) -> float:
        """The fraction of disputed labels in the more confident half of the rows."""
        return (self.rates[0] + self.rates[1]) / 2

    @property
    def is_too_weak(self) -> bool:
        """Whether the model errs too often where it is confident, or has too few rows, to reveal wrong labels."""
        if self.row_count < MIN_ROW_COUNT:
            return True
        # Among few rows, a weak model's curve can start low and flat by chance, so both tests allow for the error.
        first, second, third, fourth = self.rates
        is_high = self.plateau + 3 * self._compute_standard_error(MAX_DISPUTE_RATE, 2) >= MAX_DISPUTE_RATE
        increase = second - first + max(4 * self._compute_standard_error(self.plateau, 2) - TOLERATED_ERROR, 0)
        return is_high or increase > max(MAX_RATE_INCREASE, (fourth - third) / 2)

    def estimate_noise_rate(self) -> float:
        """Return the plateau less one row, which falls to 0 as the second quarter's rate nears thrice the first's."""
        first, second = self.rates[:2]
        estimate = max(min(self.plateau, 3 * first - second) - 2 / max(self.row_count, 1), 0)
        return self._limit_unconfirmed_rate(estimate)

    def compute_lower_bound(self) -> float:
        """Return the plateau, extrapolated to a quarter above the first, less two standard errors."""
        standard_error = self._compute_standard_error(self.plateau, 2)
        bound = max(min(self.plateau, 2 * self.rates[0] - self.rates[1]) - 2 * standard_error, 0)
        return self._limit_unconfirmed_rate(bound)

    def _limit_unconfirmed_rate(self, rate: float) -> float:
        is_confirmed = self.rates[0] - 3 * self._compute_standard_error(self.rates[0], 1) > 2 * MAX_UNCONFIRMED_RATE
        return rate if is_confirmed else min(rate, MAX_UNCONFIRMED_RATE)

    def _compute_standard_error(self, rate: float, quarter_count: int) -> float:
        return math.sqrt(max(rate * (1 - rate), 0) * 4 / quarter_count / max(self.row_count, 1))
