"""The default curriculum, driven by simulated rows with known gradient norms."""

from copy import deepcopy

import numpy as np
import pytest

from hf_dihcl.sampling.importance_curriculum import ImportanceCurriculum, ImportanceSettings
from hf_dihcl.sampling.order import EpochOrder
from hf_dihcl.scores.hardness import HardnessSettings
from hf_dihcl.scores.measurements import pack_measurements
from hf_dihcl.scores.run_scores import RunScores

ROW_COUNT, BATCH_SIZE = 1000, 16
EPOCH_STEPS = 63
MOSTLY_FITTED = np.where(np.arange(ROW_COUNT) % 10 == 0, 1.0, 0.01)


def build_curriculum(epochs, seed=0, merge=False, **settings):
    scores = RunScores(ROW_COUNT, HardnessSettings())
    curriculum = ImportanceCurriculum(scores, round(epochs * EPOCH_STEPS), ImportanceSettings(**settings), seed)
    curriculum.constraints.efficient_batch_size = np.inf if merge else 0
    curriculum.set_batch_shape(BATCH_SIZE, 1, 1, EPOCH_STEPS)
    return curriculum


def run_steps(curriculum, norms, stop=None, token_counts=np.full(ROW_COUNT, np.nan)):  # noqa: B008
    """Return the sum of each row's inverse probabilities, by epoch."""
    totals = np.zeros((-(-curriculum.state.max_steps // EPOCH_STEPS), ROW_COUNT))
    while curriculum.state.step < (stop or curriculum.state.max_steps):
        if curriculum.state.is_epoch_complete:
            curriculum.start_epoch()
            indices = np.random.default_rng(curriculum.epoch).permutation(ROW_COUNT)
            curriculum.set_order(EpochOrder.from_indices(indices, BATCH_SIZE, 1, 1))
        for batch in curriculum.get_step(curriculum.step_index).batches:
            weights = (
                np.ones(len(batch.indices)) if batch.inverse_probabilities is None else batch.inverse_probabilities
            )
            table = pack_measurements(norms[batch.indices] ** 2, token_count=token_counts[batch.indices])
            curriculum.record_visits(batch.indices, table, weights)
            totals[curriculum.epoch, batch.indices] += weights
        curriculum.complete_step(0.1)
        if curriculum.is_update_due:
            curriculum.update_scores()
    return totals


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("budget", [None, 0.3])
def test_inverse_probabilities_are_unbiased_in_every_epoch(merge, budget):
    totals = np.mean(
        [run_steps(build_curriculum(3, seed, merge, budget=budget), MOSTLY_FITTED) for seed in range(50)], 0
    )
    for is_in_group in (MOSTLY_FITTED == 1, MOSTLY_FITTED < 1):
        assert totals[:, is_in_group].mean(1) == pytest.approx([1, 1, 1], abs=0.07)


@pytest.mark.parametrize("merge", [False, True])
def test_without_a_budget_the_saving_follows_the_fitted_rows(merge):
    fitted, unfitted = build_curriculum(4, merge=merge), build_curriculum(4, merge=merge)
    run_steps(fitted, MOSTLY_FITTED), run_steps(unfitted, np.ones(ROW_COUNT))
    assert fitted.state.epoch_visits[0] == unfitted.state.epoch_visits[0] == ROW_COUNT
    assert fitted.state.epoch_visits[-1] < 0.25 * ROW_COUNT
    assert unfitted.state.epoch_visits[-1] == ROW_COUNT


def test_long_rows_are_sampled_less_often_than_short_ones_with_the_same_gradient():
    token_counts = np.where(np.arange(ROW_COUNT) < 500, 40.0, 10.0)
    visits = run_steps(build_curriculum(8, budget=0.4), np.ones(ROW_COUNT), token_counts=token_counts)[2:] > 0
    assert visits[:, 500:].mean() / visits[:, :500].mean() == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize("seed", range(30))
def test_budget_is_met_to_within_one_batch(seed):
    rng = np.random.default_rng(seed)
    budget = rng.uniform(0.1, 1)
    curriculum = build_curriculum(rng.choice([0.5, 1, 2, 3.4, 6]), seed, bool(seed % 2), budget=budget)
    run_steps(curriculum, MOSTLY_FITTED)
    assert curriculum.state.visits == pytest.approx(budget * curriculum.state.plain_visits, abs=BATCH_SIZE)


def test_budget_that_the_warm_epochs_exceed_is_refused_with_the_smallest_possible():
    with pytest.raises(ValueError, match=r"budget=0.5 is too small.* 0\.55, with warm_epochs=2"):
        run_steps(build_curriculum(4, budget=0.5, warm_epochs=2), MOSTLY_FITTED)


def test_interacting_rows_are_skipped_only_to_meet_a_budget_and_then_as_whole_steps():
    default, limited = build_curriculum(4), build_curriculum(4, budget=0.5)
    default.constraints.rows_interact = limited.constraints.rows_interact = True
    assert (run_steps(default, MOSTLY_FITTED) == 1).all()
    visits = run_steps(limited, MOSTLY_FITTED)[1:] > 0
    assert visits[:, MOSTLY_FITTED == 1].mean() == pytest.approx(visits.mean(), abs=0.07)


@pytest.mark.parametrize("stop", [5, 63, 64, 100, 150])
@pytest.mark.parametrize("budget", [None, 0.4])
def test_state_round_trip_continues_with_the_same_rows(stop, budget):
    original, restored = (build_curriculum(3, merge=True, budget=budget) for _ in range(2))
    run_steps(original, MOSTLY_FITTED, stop)
    restored.load_state_dict(deepcopy(original.state_dict()))
    np.testing.assert_array_equal(run_steps(restored, MOSTLY_FITTED), run_steps(original, MOSTLY_FITTED))
