import numpy as np
import pytest

from hf_dihcl.scores.label_issues import find_label_issues
from simulated_runs import build_labels, measure_logits, simulate_scores


@pytest.mark.parametrize("visit_probability", [0.05, 0.5, 1])
def test_snapshot_of_visited_rows_agrees_with_the_whole_one(visit_probability):
    rng, (true_labels, labels) = np.random.default_rng(0), build_labels(6000)
    logits = 5 * np.eye(3)[true_labels] + rng.normal(size=(6000, 3))
    scores = simulate_scores(labels, [logits], visit_probability)
    indices = rng.permutation(6000)[: int(6000 * visit_probability)]
    table = measure_logits(logits[indices], labels[indices])
    table[:2] = np.nan
    scores.add_step(0.1, 1.0)
    scores.add_visits(indices, table)
    whole, visited = scores.get_snapshot(), scores.get_visited_snapshot()
    assert scores.count_non_finite_visits() == whole.state.non_finite_visit_count == 2
    is_visited = whole.tracker.state.visits > 0
    expected = {name: x[is_visited] if np.ndim(x) else x for name, x in vars(whole.tracker.state).items()}
    np.testing.assert_equal(vars(visited.tracker.state), expected)
    assert (
        find_label_issues(visited.tracker.state).suspect_count
        == find_label_issues(whole.tracker.state).suspect_count
        > 0
    )
