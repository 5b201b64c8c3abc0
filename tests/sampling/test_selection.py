from itertools import permutations
from math import comb

import numpy as np
import pytest

from hf_dihcl import Candidates, Subset
from hf_dihcl.sampling.selection import SELECTION_POLICIES, get_selection_policy, select_subset

SCORES = np.array([0.1, 0.5, 1.0, 2.0, 4.0, 10.4], np.float32)
# A fifth of the mean, 3, is added to each score. The last row's probability is capped at 1.
IMPORTANCE_PROBABILITIES = [*(SCORES[:5] + 0.6) / (7.6 + 5 * 0.6), 1]
DRAW_COUNT = 6000


def apply_policy(policy, *args):
    return select_subset(get_selection_policy(policy), *args)


def build_candidates(scores, visits=None):
    return Candidates(np.asarray(scores, np.float32), np.ones(len(scores)) if visits is None else np.array(visits), 3)


def draw_subsets(policy, subset_size, scores=SCORES):
    rng = np.random.default_rng(0)
    return [apply_policy(policy, build_candidates(scores), subset_size, rng) for _ in range(DRAW_COUNT)]


def count_frequencies(subsets):
    return np.bincount(np.concatenate([subset.indices for subset in subsets]), minlength=6) / DRAW_COUNT


def compute_two_draw_probabilities(weights):
    """Return each row's probability of being among two draws without replacement."""
    probabilities, p = np.zeros(len(weights)), weights / weights.sum()
    for first, second in permutations(range(len(weights)), 2):
        probabilities[[first, second]] += p[first] * p[second] / (1 - p[first])
    return probabilities


@pytest.mark.parametrize("policy", SELECTION_POLICIES)
@pytest.mark.parametrize("seed", range(20))
def test_subset_has_exact_size_and_unique_indices(policy, seed):
    rng = np.random.default_rng(seed)
    row_count = int(rng.integers(1, 300))
    subset_size = int(rng.choice([1, row_count, rng.integers(1, row_count + 1)]))
    scores = [
        np.zeros(row_count),
        np.ones(row_count),
        rng.random(row_count) ** 20,
        1e30 * (rng.random(row_count) < 0.2),
    ][seed % 4]
    subset = apply_policy(policy, build_candidates(scores), subset_size, rng)
    assert len(set(subset.indices)) == len(subset.indices) == subset_size and set(subset.indices) <= set(
        range(row_count)
    )
    assert all(
        np.isfinite(values).all() and values.min() > 0
        for values in (subset.weights, subset.chances)
        if values is not None
    )


@pytest.mark.parametrize("policy", SELECTION_POLICIES)
def test_equal_scores_give_equal_frequencies(policy):
    assert count_frequencies(draw_subsets(policy, 2, np.zeros(6))) == pytest.approx([1 / 3] * 6, abs=0.025)


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("uniform", [1 / 3] * 6),
        ("greedy", [0, 0, 0, 0, 1, 1]),
        ("spl", [1, 1, 0, 0, 0, 0]),
        ("rand", compute_two_draw_probabilities(SCORES)),
        ("exp", compute_two_draw_probabilities(np.exp(np.sqrt(2 * np.log(6) / 6) * SCORES))),
        ("stochastic_greedy", [comb(lower_score_count, 2) / comb(5, 2) for lower_score_count in range(6)]),
        ("importance", IMPORTANCE_PROBABILITIES),
    ],
)
def test_frequencies_match_the_formula(policy, expected):
    assert count_frequencies(draw_subsets(policy, 2)) == pytest.approx(expected, abs=0.02)


def test_beta_draws_in_proportion_to_beta_samples():
    samples = np.random.default_rng(1).beta(SCORES + 0.01, 10.41 - SCORES, (50_000, 6))
    expected = (samples / samples.sum(1, keepdims=True)).mean(0)
    assert count_frequencies(draw_subsets("beta", 1)) == pytest.approx(expected, abs=0.02)


def test_ucb_prefers_rows_with_fewer_visits():
    # Scores of mean 1, plus sqrt(2 ln 4 / visits): 1.4 + 0.17, 1.0 + 0.83, 0.6 + 1.67.
    assert set(apply_policy("ucb", build_candidates([7, 5, 3], [100, 4, 1]), 2, np.random.default_rng(0)).indices) == {
        1,
        2,
    }


def test_exp_inverse_probability_weights_are_unbiased():
    weight_sums = np.zeros(6)
    for subset in draw_subsets("exp", 3, SCORES / 5):
        weight_sums[subset.indices] += 1 / subset.chances
    assert weight_sums / DRAW_COUNT == pytest.approx([1] * 6, abs=0.08)


def test_importance_weights_are_unbiased():
    weight_sums = np.zeros(6)
    for subset in draw_subsets("importance", 2):
        weight_sums[subset.indices] += subset.weights / 2
    assert weight_sums / DRAW_COUNT == pytest.approx([1 / 6] * 6, rel=0.12)


def test_candidates_worth_scales_training_weights_but_not_logged_weights():
    candidates = Candidates(np.ones(300), np.ones(300), 1, np.arange(300) % 2, np.repeat([0.2, 1, 1.8], 100))
    subset = apply_policy("importance", candidates, 100, np.random.default_rng(0))
    assert subset.weights == pytest.approx(np.ones(100))
    assert subset.logged * candidates.worth[subset.indices] == pytest.approx(np.ones(100))


@pytest.mark.parametrize("result", [[0, 0], [0], [0, 6], [-1, 0], [0.0, 1.0], Subset([0, 1], weights=[1, np.nan])])
def test_custom_policy_result_is_validated(result):
    with pytest.raises(ValueError, match="must"):
        apply_policy(lambda *_: result, build_candidates(SCORES), 2, np.random.default_rng(0))
