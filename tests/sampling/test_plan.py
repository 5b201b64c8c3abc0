import math
import re

import numpy as np
import pytest

from hf_dihcl.sampling.plan import PlainRun, PlanSettings, build_plan
from hf_dihcl.sampling.schedule import build_cyclic_cosine
from hf_dihcl.sampling.selection import SELECTION_POLICIES


def build_paper_settings(selection="rand", **settings):
    defaults = {"warm_epochs": 5, "shrink": 0.85, "min_share": 0.2, "growth": SELECTION_POLICIES[selection].growth}
    return PlanSettings(**defaults | settings)


def list_subset_sizes(run, settings):
    return [epoch.row_count for epoch in build_plan(run, settings).epochs]


def generate_run(rng, **duration_settings):
    return PlainRun(
        int(rng.integers(1, 5000)) + 64,
        int(rng.integers(1, 64)),
        int(rng.integers(1, 4)),
        rng.random() < 0.3,
        **duration_settings,
    )


@pytest.mark.parametrize("seed", range(150))
def test_subset_sizes_decrease_and_sum_to_the_budget(seed):
    rng = np.random.default_rng(seed)
    run, budget = generate_run(rng, epochs=int(rng.integers(4, 80)) / 2), rng.uniform(0.05, 1)
    try:
        plan = build_plan(run, PlanSettings(budget=budget))
    except ValueError as error:
        min_budget = float(re.search(r"for this run is (\d\.\d+)", str(error))[1])
        assert min_budget > budget
        with pytest.raises(ValueError, match="too small"):
            build_plan(run, PlanSettings(budget=min_budget - 0.001))
        plan = build_plan(run, PlanSettings(budget=(budget := min_budget)))
    sizes = [epoch.row_count for epoch in plan.epochs]
    assert len(sizes) == math.ceil(run.epochs) and sizes[0] == run.row_count and sizes == sorted(sizes, reverse=True)
    assert all(size == run.row_count or size % run.rows_per_step == 0 for size in sizes)
    assert abs(plan.visits - budget * plan.plain_visits) <= run.rows_per_step


@pytest.mark.parametrize("seed", range(100))
@pytest.mark.parametrize(
    "settings", [PlanSettings(), build_paper_settings(), PlanSettings(growth=SELECTION_POLICIES["mcl"].growth)]
)
def test_planned_steps_equal_max_steps(seed, settings):
    rng = np.random.default_rng(seed)
    run = generate_run(rng, max_steps=int(rng.integers(1, 2000)))
    plan = build_plan(run, settings)
    assert plan.steps == run.max_steps
    assert all(epoch.steps == run.count_steps(epoch.row_count) for epoch in plan.epochs[:-1])


@pytest.mark.parametrize(("epochs", "expected_budget"), [(1, 1), (2, 1), (4, 0.95), (8, 0.9), (100, 0.85)])
def test_default_budget_depends_on_epoch_count(epochs, expected_budget):
    assert (
        sum(list_subset_sizes(PlainRun(10_000, 10, epochs=epochs), PlanSettings())) == expected_budget * epochs * 10_000
    )


def test_paper_subset_sizes_decrease_per_episode_to_min_share():
    episodes = [5, 10, 15, 20, 30, 40, 60, 90, 140, 210, 300]
    sizes = list_subset_sizes(PlainRun(1000, 1, epochs=300), build_paper_settings(episodes=episodes))
    assert sizes[:11] == [1000] * 5 + [850] * 5 + [722] and sizes[209:] == [232] + [200] * 90


def test_paper_subset_sizes_decrease_per_epoch_without_episodes():
    assert list_subset_sizes(PlainRun(1000, 1, epochs=8), build_paper_settings()) == [1000] * 5 + [850, 722, 614]
    assert list_subset_sizes(PlainRun(1000, 1, epochs=7), build_paper_settings(pool_share=0.4)) == [1000] * 5 + [
        340,
        289,
    ]


def test_baseline_subset_sizes_increase():
    assert list_subset_sizes(PlainRun(1000, 1, epochs=4), build_paper_settings("spl", warm_epochs=1)) == [
        1000,
        500,
        550,
        605,
    ]
    sizes = list_subset_sizes(PlainRun(1000, 1, epochs=20), build_paper_settings("mcl", warm_epochs=1))
    assert sizes[:4] == [1000, 100, 120, 144] and sizes[-1] == 900


def test_cyclic_cosine_restarts_each_episode_for_any_epoch_length():
    settings = build_paper_settings(warm_epochs=1, shrink=0.5, episodes=[1, 3, 5])
    get_multiplier = build_cyclic_cosine(
        build_plan(PlainRun(80, 10, epochs=5), settings), settings.episodes, 0.1
    )  # 8, 4 + 4 and 2 + 2 steps
    expected = {0: 1, 4: 0.55, 8: 0.85, 12: 0.85 * 0.55, 16: 0.85**2, 18: 0.85**2 * 0.55, 20: 0.85**2 * 0.1}
    assert {step: get_multiplier(step) for step in expected} == pytest.approx(expected)


def test_last_episode_must_end_at_the_last_epoch():
    with pytest.raises(ValueError, match="set num_train_epochs"):
        build_plan(PlainRun(80, 10, epochs=4), PlanSettings(episodes=[1, 3]))
