"""The prior, the floor and the division of rows, on seeded random inputs."""

import numpy as np
import pytest

from hf_dihcl.syllabus.apportionment import apportion_rows
from hf_dihcl.syllabus.held_out import HeldOutPolicy, RunPosition, TaskMeasurements
from hf_dihcl.syllabus.prior import apply_temperature, clip_weights, compute_default_prior


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("is_mixed", [False, True])
def test_each_tasks_total_stays_close_to_its_share_under_a_changing_policy(seed, is_mixed):
    rng = np.random.default_rng(seed)
    task_count, row_count = int(rng.integers(2, 12)), int(rng.integers(1, 40))
    credits, totals, expected = np.zeros((3, task_count))
    for step in range(200):
        if step % 40 == 0:
            policy = np.append(rng.dirichlet(np.full(task_count - 1, 0.5)), 0)
        counts = apportion_rows(credits, policy, row_count, is_mixed)
        totals, expected = totals + counts, expected + policy * row_count
        assert counts.sum() == row_count and counts.min() == counts[-1] == 0
        assert is_mixed or np.count_nonzero(counts) == 1
        assert np.abs(totals - expected).max() <= 2 * (1 if is_mixed else row_count)


@pytest.mark.parametrize("seed", range(20))
def test_floor_keeps_the_ratios_of_the_weights_above_it(seed):
    weights = np.random.default_rng(seed).dirichlet(np.full(8, 0.3))
    policy = clip_weights(weights, 0.05)
    ratios = (policy / weights)[policy > 0.05 + 1e-9]
    assert policy.sum() == pytest.approx(1) and policy.min() >= 0.05 - 1e-12 and np.ptp(ratios) < 1e-9


def test_default_prior_is_uniform_apart_from_a_task_that_would_be_repeated_often():
    assert compute_default_prior(np.array([120, 8, 112.0]), 240) == pytest.approx(np.array([88, 64, 88]) / 240)
    assert compute_default_prior(np.array([500, np.inf]), 1000) == pytest.approx([0.5, 0.5])
    assert apply_temperature(np.array([9.0, 1]), 2) == pytest.approx([0.75, 0.25])


def run_rounds(losses, significances=(9, 9), epochs=(0.5, 0.5)):
    policy = HeldOutPolicy(np.full(2, 0.5))
    for index, round_losses in enumerate(losses):
        measurements = TaskMeasurements(np.array(round_losses), np.array(significances), np.full(2, np.nan), np.ones(2))
        policy.update(10 * index, measurements, RunPosition(index / 10, np.array(epochs), np.zeros(2), 100))
    return policy.state.weights


def test_rising_loss_gains_weight_unless_the_task_is_repeated_or_noise():
    losses = [(2.0 - 0.05 * index, 2.0 + 0.1 * index) for index in range(9)]
    assert run_rounds(losses)[1] > 0.5
    assert run_rounds(losses, epochs=(0.5, 6))[1] < 0.2
    assert run_rounds(losses, significances=(9, 0.5))[1] < 0.01


def test_task_is_not_taken_for_noise_before_another_clearly_predicts_its_labels():
    losses = [(2.0 - 0.01 * index, 2.0) for index in range(9)]
    assert run_rounds(losses, significances=(1.2, 0.1))[1] > 0.4
    assert run_rounds(losses, significances=(4, 0.1))[1] < 0.01
