"""Sample a loaded batch a second time, by the scores of a forward pass without gradient."""

from dataclasses import dataclass

import numpy as np

from hf_dihcl.sampling.calibration import NormCalibrator
from hf_dihcl.sampling.curriculum import SCORING_COST
from hf_dihcl.sampling.probabilities import (
    compute_probabilities_for_variance,
    raise_to_min_counts,
    sample_systematically,
)
from hf_dihcl.sampling.row_costs import RowCosts
from hf_dihcl.sampling.steps import MIN_BATCH_SIZE
from hf_dihcl.scores.measurements import Measurements

# Batches are scored only if that is expected to save this fraction of their time, since the estimate is optimistic.
MIN_SCORING_GAIN = 0.15


@dataclass(frozen=True)
class SecondSampling:
    """The limits of the second sampling.

    Attributes:
        variance_limit: The `limit` of `compute_probabilities_for_variance`.
        min_share: The smallest cost, scoring included, relative to that of the plain rows that a batch represents.
    """

    variance_limit: float
    min_share: float

    def sample_rows(
        self,
        measurements: Measurements,
        row_costs: RowCosts,
        inverse_probabilities: np.ndarray,
        calibrator: NormCalibrator,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each scored row's inverse probability, or 0 if it is skipped, and its expected norm in training."""
        scores, costs = _get_norms(measurements), row_costs.get_relative_costs(measurements.token_count)
        squared_norms = calibrator.predict_squared_norms(scores, scores**2)
        probabilities = self._compute_probabilities(squared_norms, costs, inverse_probabilities, MIN_BATCH_SIZE)
        is_sampled = sample_systematically(probabilities, np.argsort(measurements.label, kind="stable"), rng)
        return np.divide(1, probabilities, np.zeros(len(scores)), where=is_sampled), np.sqrt(squared_norms)

    def estimate_kept_share(
        self, measurements: Measurements, row_costs: RowCosts, inverse_probabilities: np.ndarray
    ) -> float:
        """Return the share of some visits' work that would have been kept, had their norms been known beforehand."""
        costs = row_costs.get_relative_costs(measurements.token_count)
        probabilities = self._compute_probabilities(_get_norms(measurements) ** 2, costs, inverse_probabilities)
        return float(np.average(probabilities, weights=costs))

    def _compute_probabilities(
        self, squared_norms: np.ndarray, costs: np.ndarray, inverse_probabilities: np.ndarray, min_count: int = 0
    ) -> np.ndarray:
        """Return the probability of keeping each row that the first sampling has kept.

        The product of both is what the first would have been with the better prediction `squared_norms`.
        """
        probabilities = compute_probabilities_for_variance(squared_norms, costs, self.variance_limit)
        count = max(self.min_share * inverse_probabilities.sum() - SCORING_COST * len(costs), min_count)
        probabilities = (probabilities * inverse_probabilities).clip(max=1)
        return raise_to_min_counts(probabilities, np.zeros(len(costs), np.intp), count)


def _get_norms(measurements: Measurements) -> np.ndarray:
    """A row whose norm is not finite counts as the hardest."""
    return np.where(np.isnan(measurements.gradient_norm), np.inf, measurements.gradient_norm.astype(np.float64))
