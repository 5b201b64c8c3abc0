import math

import numpy as np
import pytest

from hf_dihcl.syllabus.bandit import Exp3S, QuantileScaler
from hf_dihcl.syllabus.scheduler import SchedulerSettings, TaskScheduler


@pytest.mark.parametrize("seed", range(5))
def test_exp3s_follows_the_papers_formula(seed):
    rng, arm_count = np.random.default_rng(seed), 2 + seed
    bandit, w = Exp3S(arm_count, step_size=0.05, exploration=0.1, bonus=0.02), [0.0] * arm_count
    for t in range(2, 60):
        policy = [0.9 * math.exp(each) / sum(map(math.exp, w)) + 0.1 / arm_count for each in w]
        assert bandit.get_policy() == pytest.approx(policy)
        arm, reward = rng.integers(arm_count), rng.uniform(-1, 1)
        weights = [math.exp(w[i] + 0.05 * (reward * (i == arm) + 0.02) / policy[i]) for i in range(arm_count)]
        w = [math.log((1 - 1 / t) * each + (sum(weights) - each) / t / (arm_count - 1)) for each in weights]
        bandit.update(arm, reward)


def test_the_policy_stays_finite_after_a_billion_rounds_and_huge_steps():
    bandit = Exp3S(3, step_size=1e4, exploration=0.05)
    bandit.state.round_count = 10**9
    for arm, reward in [(0, 1), (0, 1), (1, -1), (2, 1)] * 50:
        bandit.update(arm, reward)
    assert np.isfinite(bandit.state.log_weights).all()
    assert bandit.get_policy() == pytest.approx([0.05 / 3, 0.05 / 3, 0.95 + 0.05 / 3])


def test_rewards_are_scaled_between_the_20th_and_80th_percentiles():
    rng = np.random.default_rng(0)
    for value, expected in [(50, 0), (65, 0.5), (20, -1), (500, 1)]:
        scaler = QuantileScaler()
        for previous in rng.permutation(101):
            scaler(previous, rng)
        assert scaler(value, rng) == pytest.approx(expected)


def test_the_reservoir_samples_all_previous_values():
    scaler, rng = QuantileScaler(), np.random.default_rng(0)
    for value in range(5000):
        scaler(value, rng)
    assert np.quantile(scaler.state.reservoir, [0.2, 0.8]) == pytest.approx([1000, 4000], abs=200)


def run_scheduler(step_count, seed, progress, cost=lambda task: 1.0):
    scheduler, rng = TaskScheduler(SchedulerSettings(list("abcd")), step_count, seed), np.random.default_rng(seed)
    for step in range(step_count):
        task, _ = scheduler.sample_task()
        scheduler.finish_step(
            cost(task), progress(step, task) + 0.3 * rng.normal() if scheduler.is_scored_step else None
        )
    return scheduler


@pytest.mark.parametrize("seed", range(3))
def test_the_bandit_follows_a_best_arm_that_changes(seed):
    edges, policies = run_scheduler(
        6000, seed, lambda step, task: task == (0 if step < 2000 else 3)
    ).get_policy_history()
    assert policies[(edges[1:] > 1000) & (edges[1:] < 2000), 0].mean() > 0.7
    assert policies[edges[1:] > 5000, 3].mean() > 0.7
    assert len(policies) <= 200 and policies.sum(1) == pytest.approx(1)


@pytest.mark.parametrize("seed", range(3))
def test_a_500_step_run_adapts_and_prefers_the_cheaper_of_equal_tasks(seed):
    assert (
        run_scheduler(
            500, seed, lambda step, task: 5.0, cost=lambda task: 1 if task == 2 else 4
        ).get_task_probabilities()["c"]
        > 0.6
    )


def test_progress_that_is_not_finite_does_not_change_the_policy():
    assert list(run_scheduler(50, 0, lambda step, task: [np.nan, np.inf][step % 2]).get_policy()) == pytest.approx(
        [0.25] * 4
    )
