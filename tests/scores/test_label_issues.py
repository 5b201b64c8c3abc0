import numpy as np
import pytest

from hf_dihcl.scores.dispute_curve import DisputeCurve
from hf_dihcl.scores.duplicates import find_duplicates
from hf_dihcl.scores.hardness import HardnessSettings, HardnessTracker
from hf_dihcl.scores.label_issues import IssueType, find_label_issues
from hf_dihcl.scores.measurements import pack_measurements
from simulated_runs import measure_logits, simulate_scores

ROW_COUNT = 6000


def simulate_classifier(seed, separation, class_count=10, priors=None):
    """Return classes, and the logits of the Bayes classifier for unit Gaussians that are `separation` from 0."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(class_count, ROW_COUNT, p=priors)
    features = separation * np.eye(class_count)[labels] + rng.normal(size=(ROW_COUNT, class_count))
    return rng, labels, separation * features + np.log(1 if priors is None else priors)


def corrupt_labels(rng, labels, noise_rate, is_uniform=True):
    is_wrong = rng.random(ROW_COUNT) < noise_rate
    return (labels + is_wrong * (rng.integers(1, 10, ROW_COUNT) if is_uniform else 1)) % 10, is_wrong


def find_flags(scores):
    return find_label_issues(scores.tracker.state).issue_types == IssueType.LABEL


def compute_f1(is_flagged, is_wrong):
    return 2 * (is_flagged & is_wrong).sum() / (is_flagged.sum() + is_wrong.sum())


@pytest.mark.parametrize("is_uniform", [True, False], ids=["uniform", "pairs"])
@pytest.mark.parametrize("noise_rate", [0.05, 0.2])
def test_flags_are_the_wrong_labels_also_if_rows_are_visited_unequally(noise_rate, is_uniform):
    rng, true_labels, logits = simulate_classifier(0, 4)
    labels, is_wrong = corrupt_labels(rng, true_labels, noise_rate, is_uniform)
    epoch_logits = [logits * scale for scale in (0.05, 0.2, 0.3, 0.4, 0.4, 0.4)]
    for probabilities in (1.0, np.where(logits.argmax(1) == labels, 0.4, 1)):
        scores = simulate_scores(labels, epoch_logits, probabilities)
        assert compute_f1(find_flags(scores), is_wrong) > 0.9
        assert find_label_issues(scores.tracker.state).suspect_count == find_flags(scores).sum()


@pytest.mark.parametrize("class_count", [2, 10])
@pytest.mark.parametrize("separation", [0.1, 0.5, 1, 1.5, 2, 3, 4])
def test_clean_labels_are_not_flagged_by_a_model_of_any_strength(separation, class_count):
    for seed in range(3):
        _, labels, logits = simulate_classifier(seed, separation, class_count)
        assert find_flags(simulate_scores(labels, [logits / 2, logits, logits])).mean() < 0.01


@pytest.mark.parametrize("row_count", [100, 400])
@pytest.mark.parametrize("separation", [1, 1.5, 2])
def test_chance_disputes_in_small_clean_data_are_not_flagged(separation, row_count):
    _, labels, logits = simulate_classifier(0, separation, 3)
    for indices in np.split(np.arange(ROW_COUNT), ROW_COUNT // row_count):
        assert find_flags(simulate_scores(labels[indices], [logits[indices]] * 2)).mean() < 0.01


@pytest.mark.parametrize("separation", [1, 2, 3])
def test_rare_classes_keep_nine_tenths_of_their_rows(separation):
    _, labels, logits = simulate_classifier(1, separation, 5, np.array([0.6, 0.3, 0.09, 0.007, 0.003]))
    is_flagged = find_flags(simulate_scores(labels, [logits, logits]))
    assert (np.bincount(labels, is_flagged) <= 0.1 * np.bincount(labels)).all()


def test_class_that_the_model_has_not_learnt_is_not_flagged():
    _, labels, logits = simulate_classifier(2, 5)
    logits[:, 1], logits[:, 0] = logits[:, :2].max(1), -10
    assert not find_flags(simulate_scores(labels, [logits, logits]))[labels == 0].any()


def test_weak_model_says_so_and_flags_nothing():
    rng, labels, logits = simulate_classifier(3, 0.7)
    state = simulate_scores(corrupt_labels(rng, labels, 0.1)[0], [logits, logits]).tracker.state
    issues = find_label_issues(state)
    assert "too weak" in issues.abstention_reason and not issues.issue_types.any()
    assert find_label_issues(state).suspect_count is None


def test_neither_random_early_visits_nor_memorised_late_ones_hide_wrong_labels():
    rng, true_labels, logits = simulate_classifier(4, 4)
    labels, is_wrong = corrupt_labels(rng, true_labels, 0.1)
    early, memorised = 0.3 * rng.normal(size=(5, *logits.shape)), [10 * np.eye(10)[labels]] * 20
    scores = simulate_scores(labels, [*early, 0.4 * logits, 0.4 * logits, *memorised])
    assert compute_f1(find_flags(scores), is_wrong) > 0.9
    assert (scores.tracker.state.top_other_class == true_labels)[is_wrong].mean() > 0.9


def test_disputes_within_a_frequently_swapped_pair_outrank_equal_ones_elsewhere():
    labels, predictions = np.repeat([0, 1, 2, 3], 200), np.repeat([0, 1, 2, 3], 200)
    predictions[:40], predictions[400] = 1, 3
    scores = find_label_issues(simulate_scores(labels, [5.0 * np.eye(4)[predictions]]).tracker.state).scores
    assert scores[0] > scores[400] + 1 > scores[40] + 5


def test_margin_that_equals_the_log_prior_ratio_is_not_suspect():
    # A model that has learnt only the base rates, 999 to 9.
    tracker, margin = HardnessTracker(1008, HardnessSettings()), np.log(1000 / 10)
    columns = {"label": [0, 1], "top_other_class": [1, 0], "mean_label_error": [-margin, margin]}
    tracker.load_state_dict({name: np.repeat(values, [999, 9]) for name, values in columns.items()})
    assert find_label_issues(tracker.state).scores == pytest.approx(np.zeros(1008), abs=1e-5)


def test_ambiguous_rows_and_outliers_are_told_from_wrong_labels():
    labels = np.arange(ROW_COUNT) % 10
    logits = 8.0 * np.eye(10)[labels]
    logits[0, 1], logits[1] = 8.2, 0
    issue_types = find_label_issues(simulate_scores(labels, [logits]).tracker.state).issue_types
    assert issue_types[:2].tolist() == [IssueType.AMBIGUOUS, IssueType.OUTLIER] and not issue_types[2:].any()


@pytest.mark.parametrize("seed", range(3))
def test_means_weight_each_visit_by_the_squared_time_that_it_covers(seed):
    rng, tracker = np.random.default_rng(seed), HardnessTracker(2, HardnessSettings())
    probabilities, is_visit = rng.random(12), np.append(rng.random(11) < 0.5, True)
    for probability, count in zip(probabilities, 1 + is_visit, strict=True):
        tracker.update(np.arange(count), pack_measurements(np.ones(count), probability=probability), 0.1)
    weights = np.diff(np.append(0, 1 + np.flatnonzero(is_visit)) ** 2)
    mean = np.average(probabilities[is_visit], weights=weights)
    deviation = np.average((probabilities[is_visit] - mean) ** 2, weights=weights) ** 0.5
    assert [tracker.state.confidence[1], tracker.state.variability[1]] == pytest.approx([mean, deviation], abs=3e-3)


def test_other_probability_is_that_of_the_top_other_class():
    tracker = HardnessTracker(2, HardnessSettings())
    tracker.update(np.arange(2), measure_logits(np.log([[0.6, 0.3, 0.1]] * 2), np.array([0, 2])), 0.1)
    assert tracker.state.other_probability == pytest.approx([0.3, 0.6], abs=1e-3)


@pytest.mark.parametrize("noise_rate", [0, 0.1])
def test_rows_with_several_targets_are_flagged_by_their_worst(noise_rate):
    rng, tracker = np.random.default_rng(0), HardnessTracker(ROW_COUNT, HardnessSettings())
    margins, is_wrong = rng.normal(8, 4, (ROW_COUNT, 4)), rng.random(ROW_COUNT) < noise_rate
    margins[is_wrong, 0] *= -1
    losses = np.logaddexp(0, -margins)
    table = pack_measurements(losses.mean(1), label_error=losses.max(1), probability=np.exp(-losses).mean(1))
    tracker.update(np.arange(ROW_COUNT), table, 0.1)
    is_flagged = find_label_issues(tracker.state).issue_types == IssueType.LABEL
    assert compute_f1(is_flagged, is_wrong) > 0.75 if noise_rate else is_flagged.mean() < 0.01


def test_target_class_that_the_model_has_not_learnt_is_not_flagged():
    tracker, classes = HardnessTracker(ROW_COUNT, HardnessSettings()), np.arange(ROW_COUNT) % 10
    losses = np.where(classes == 0, 4, np.random.default_rng(0).exponential(0.1, ROW_COUNT))
    tracker.update(np.arange(ROW_COUNT), pack_measurements(losses, probability=0.9, top_other_class=classes), 0.1)
    assert find_label_issues(tracker.state).suspect_count == 0


def test_extreme_regression_errors_are_outliers_unless_only_an_early_visit_saw_them():
    errors, tracker = np.random.default_rng(0).normal(size=ROW_COUNT), HardnessTracker(ROW_COUNT, HardnessSettings())
    errors[[5, 4000]] = 12
    for indices in np.split(np.arange(ROW_COUNT), 10):
        tracker.update(indices, pack_measurements(errors[indices] ** 2), 0.1, epoch_fraction=0.1)
    issue_types = find_label_issues(tracker.state).issue_types
    assert np.flatnonzero(issue_types).tolist() == [4000] and issue_types[4000] == IssueType.OUTLIER


@pytest.mark.parametrize("row_count", [0, 5])
def test_rows_without_visits_have_no_verdict(row_count):
    assert find_label_issues(HardnessTracker(row_count, HardnessSettings()).state).suspect_count is None


def test_dispute_curve_has_the_rate_of_each_quarter_by_confidence():
    rng = np.random.default_rng(0)
    confidence, is_disputed = rng.random(400), rng.random(400) < 0.3
    expected = is_disputed[np.argsort(-confidence)].reshape(4, 100).mean(1)
    assert DisputeCurve.from_rows(confidence, is_disputed).rates == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(3))
def test_duplicates_equal_a_comparison_of_all_pairs(seed):
    rng = np.random.default_rng(seed)
    inputs, labels = rng.integers(40, size=60), rng.integers(-1, 2, size=60)
    is_same = inputs[:, None] == inputs
    is_other = is_same & ~np.eye(60, dtype=bool)
    duplicate_of, has_conflict = find_duplicates(inputs, labels)
    assert duplicate_of.tolist() == np.where(is_other.any(1), is_other.argmax(1), -1).tolist()
    assert has_conflict.tolist() == [len(set(labels[group]) - {-1}) > 1 for group in is_same]
