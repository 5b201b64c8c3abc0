import subprocess
import sys

import numpy as np
import pytest

from hf_dihcl.scores.hardness import HardnessSettings, HardnessTracker
from hf_dihcl.scores.history import History
from hf_dihcl.scores.measurements import pack_measurements
from hf_dihcl.scores.measures import HARDNESS_MEASURES
from hf_dihcl.scores.run_scores import RunScores

NAN = np.nan


def build_paper_tracker(row_count, measure):
    return HardnessTracker(row_count, HardnessSettings(measure, 0.95, 1.0, divide_by_learning_rate=True))


def record_visits(tracker, losses, learning_rate=1.0, accuracies=NAN, indices=None, **kwargs):
    table = pack_measurements(np.array(losses, float), accuracy=accuracies)
    tracker.update(np.arange(len(losses)) if indices is None else np.array(indices), table, learning_rate, **kwargs)
    return tracker.state.dih.tolist()


def test_equations_1_and_4_for_loss():
    tracker = build_paper_tracker(2, "loss")
    assert record_visits(tracker, [2.0, 0.4], 0.2) == pytest.approx([0.95 * 10 + 0.05, 0.95 * 2 + 0.05])
    assert record_visits(tracker, [0.5], 0.1) == pytest.approx([0.95 * 5 + 0.05 * 9.55, 1.95])


def test_equation_4_for_loss_change_divides_by_the_rates_since_the_last_visit():
    tracker = build_paper_tracker(2, "loss_change")
    assert record_visits(tracker, [2.0, 1.0], 0.4) == [1, 1]
    assert record_visits(tracker, [1.4], 0.2) == pytest.approx([0.95 * 3 + 0.05, 1])
    assert record_visits(tracker, [1.6], 0.1, indices=[1]) == pytest.approx([2.9, 0.95 * 0.6 / 0.3 + 0.05])


def test_running_mean_of_flips_is_the_forgetting_count():
    tracker = HardnessTracker(3, HardnessSettings("flip", new_observation_weight=0))
    for accuracies in [[1, 0, 0.25], [0, 0, 0.75], [1, 0, 0.75], [1, 0, 0.5]]:
        dih = record_visits(tracker, [1, 1, 1], accuracies=accuracies)
    assert dih == pytest.approx([2 / 3, 0, 0.25])
    assert tracker.state.flips.tolist() == [2, 0, 0.75]


def test_equation_8_divides_by_the_inclusion_probability():
    tracker = HardnessTracker(2, HardnessSettings("loss"))
    assert record_visits(tracker, [1.0, 1.0], divisors=np.array([0.25, 0.5])) == [4, 2]


@pytest.mark.parametrize("seed", range(5))
def test_equation_1_is_a_geometric_sum(seed):
    rng = np.random.default_rng(seed)
    losses, weight = rng.exponential(size=(12, 5)), rng.uniform(0.1, 1)
    tracker = HardnessTracker(5, HardnessSettings("loss", new_observation_weight=weight, initial_hardness=0))
    dih = [record_visits(tracker, epoch) for epoch in losses][-1]
    assert dih == pytest.approx(weight * (1 - weight) ** np.arange(12)[::-1] @ losses, rel=1e-5)


def test_repeated_row_counts_every_visit_and_keeps_its_last_loss():
    tracker = HardnessTracker(2, HardnessSettings("loss"))
    record_visits(tracker, [1.0, 2.0, 3.0], indices=[0, 0, 1])
    assert (tracker.state.visits.tolist(), tracker.state.last_loss.tolist()) == ([2, 1], [2, 3])


def test_learnable_hardness_of_other_losses_is_scale_invariant_and_low_for_outliers():
    losses, settings = np.array([0.0, 0.1, *[1.0] * 97, 60.0]), HardnessSettings("learnable")
    small, large = (record_visits(HardnessTracker(100, settings), losses * scale) for scale in (1e-4, 1e6))
    assert small == pytest.approx(large, rel=1e-4)
    assert small[0] == 0 < small[-1] < small[1] < small[2]


@pytest.mark.parametrize("measure", HARDNESS_MEASURES)
def test_zero_rates_and_extreme_losses_leave_scores_finite(measure):
    tracker = HardnessTracker(4, HardnessSettings(measure, divide_by_learning_rate=True))
    for losses, learning_rate in [([1, NAN, 3e38, 0], 0), ([np.inf, NAN, 0, 0], 0), ([0, NAN, 3e38, -1], 1e-30)]:
        record_visits(tracker, losses, learning_rate, accuracies=[0, 1, losses[2] > 0, 1])
    scores = tracker.get_scores()
    assert np.isfinite(scores).all() and scores.min() >= 0
    assert scores[1] == scores.max()  # it has no observation, so it counts as hard


def test_tracker_state_is_at_most_34_bytes_a_row():
    state_dict = HardnessTracker(1000, HardnessSettings()).state_dict()
    assert sum(np.asarray(value).nbytes for value in state_dict.values()) <= 34_100


def test_history_stays_bounded_and_spans_the_run():
    history, tracker = History(5000), HardnessTracker(5000, HardnessSettings())
    for epoch in range(1, 501):
        tracker.state.dih[:] = epoch
        history.add_snapshot(epoch, tracker.state)
    epochs = history.state.epochs
    assert history.state.dih.shape == (64, 2048) and (history.state.dih[:, 0] == epochs).all()
    assert (epochs[0], epochs[-1]) == (1, 500) and np.diff(epochs).max() <= 16


def test_snapshot_includes_pending_visits_and_leaves_them_pending():
    scores = RunScores(2, HardnessSettings("loss"))
    scores.advance_epoch()
    scores.add_visits(np.array([1]), pack_measurements(np.array([3.0])), np.ones(1))
    assert scores.get_snapshot().tracker.state.visits.tolist() == [0, 1]
    assert scores.tracker.state.visits.tolist() == [0, 0] and scores.pending.indices.tolist() == [1]


def test_run_is_diverged_only_while_most_losses_are_not_finite():
    scores, outcomes = RunScores(3, HardnessSettings()), []
    for losses in ([1, 1, NAN], [NAN, np.inf, 1], [1, 1, 1]):
        scores.add_visits(np.arange(3), pack_measurements(np.array(losses, float)), np.ones(3))
        scores.apply_pending_visits()
        outcomes.append(scores.state.is_diverged)
    assert outcomes == [False, True, False] and scores.state.non_finite_visit_count == 3


def test_reading_a_table_does_not_import_transformers():
    check = "import sys; from hf_dihcl.checkpoint.table import build_table; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
