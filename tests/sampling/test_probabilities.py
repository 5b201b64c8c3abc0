import numpy as np
import pytest

from hf_dihcl.sampling.calibration import NormCalibrator
from hf_dihcl.sampling.probabilities import (
    MIN_PROBABILITY,
    compute_probabilities_for_count,
    compute_probabilities_for_variance,
    sample_systematically,
)


@pytest.mark.parametrize("seed", range(20))
def test_probabilities_are_clipped_multiples_of_the_priorities_and_sum_to_the_count(seed):
    rng = np.random.default_rng(seed)
    priorities, count = rng.lognormal(0, 2, 200), int(rng.integers(1, 200))
    probabilities, floor = compute_probabilities_for_count(priorities, count), min(MIN_PROBABILITY, count / 400)
    scale = np.median((probabilities / priorities)[(floor < probabilities) & (probabilities < 1)])
    assert probabilities.sum() == pytest.approx(count)
    assert probabilities == pytest.approx((scale * priorities).clip(floor, 1))


def test_rows_with_equal_norms_are_all_kept():
    assert compute_probabilities_for_variance(np.ones(9), np.ones(9), 1 / 8).tolist() == [1] * 9


@pytest.mark.parametrize("seed", range(10))
def test_largest_added_variance_per_cost_is_the_limit(seed):
    rng = np.random.default_rng(seed)
    squared_norms, costs, limit = rng.lognormal(0, 3, 2000), rng.uniform(0.5, 2, 2000), rng.uniform(0.1, 5)
    probabilities = compute_probabilities_for_variance(squared_norms, costs, limit)
    assert np.max(squared_norms * (1 / probabilities - 1) / costs) == pytest.approx(limit, rel=0.01)


def test_systematic_sampling_has_the_given_marginals_and_nearly_fixed_stratum_counts():
    rng, strata = np.random.default_rng(0), np.arange(30) % 3
    probabilities = np.r_[1, 1, rng.random(28)]
    samples = np.array([sample_systematically(probabilities, np.argsort(strata), rng) for _ in range(5000)])
    assert samples.mean(0) == pytest.approx(probabilities, abs=0.025) and samples[:, :2].all()
    for stratum in range(3):
        assert np.abs(samples[:, strata == stratum].sum(1) - probabilities[strata == stratum].sum()).max() < 1


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_predictor_returns_the_mean_squared_norm_of_the_next_visit(scale):
    # One in ten of the easy rows is hard again at its next visit.
    scores, norms = np.repeat([0.01, 1.0], 1000), np.r_[np.tile([0.0] * 9 + [1.0], 100), np.full(1000, 0.5)]
    predictor = NormCalibrator()
    predictor.update(scale * scores, scale * norms, np.ones(2000))
    actual = predictor.predict_squared_norms(scale * np.array([0.01, 1.0, np.nan])) / scale**2
    assert actual == pytest.approx([0.1, 0.25, 0.175], rel=0.01)
