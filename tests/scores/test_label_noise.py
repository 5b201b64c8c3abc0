import numpy as np
import pytest

from hf_dihcl.scores.hardness import HardnessSettings, HardnessTracker
from hf_dihcl.scores.label_noise import LabelNoiseEstimator, compute_label_confidence, compute_sample_weights
from hf_dihcl.scores.measurements import pack_measurements, unpack_measurements

ROW_COUNT = 200_000


def generate_visits(rng, class_count, noise_rate):
    """Simulate a model that knows each row's class probabilities, with some labels then changed at random."""
    logits = 6 * rng.normal(size=(ROW_COUNT, class_count))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    labels = (labels + (rng.random(ROW_COUNT) < noise_rate) * rng.integers(1, class_count, ROW_COUNT)) % class_count
    return pack_measurements(
        np.ones(ROW_COUNT),
        confidence=np.exp(logits.max(1) - np.logaddexp.reduce(logits, axis=1)),
        label_rank=(logits > logits[np.arange(ROW_COUNT), labels, None]).sum(1),
        label=labels,
        top_other_class=(labels + 1) % class_count,
    )


def estimate_noise_rate(table, weights=None):
    estimator = LabelNoiseEstimator()
    estimator.update(unpack_measurements(table), np.ones(len(table)) if weights is None else weights)
    estimator.end_epoch()
    return estimator.state.noise_rate


@pytest.mark.parametrize("class_count", [3, 10])
@pytest.mark.parametrize("noise_rate", [0, 0.05, 0.3])
def test_noise_rate_is_recovered_from_all_rows_and_from_a_weighted_sample(class_count, noise_rate):
    rng = np.random.default_rng(class_count)
    table = generate_visits(rng, class_count, noise_rate)
    assert estimate_noise_rate(table) == pytest.approx(noise_rate, abs=0.01)
    probabilities = np.where(unpack_measurements(table).label_rank > 0, 0.1, 0.8)
    is_sampled = rng.random(ROW_COUNT) < probabilities
    assert estimate_noise_rate(table[is_sampled], 1 / probabilities[is_sampled]) == pytest.approx(noise_rate, abs=0.025)


def test_ambiguous_rows_are_not_counted_as_wrong_labels():
    table = generate_visits(np.random.default_rng(0), 5, 0)
    unpack_measurements(table).label_rank[::3] = 1
    assert estimate_noise_rate(table) < 0.001
    assert estimate_noise_rate(generate_visits(np.random.default_rng(0), 2, 0.3)) == 0


def test_uninformative_logits_give_a_noise_rate_of_zero():
    assert estimate_noise_rate(generate_visits(np.random.default_rng(0), 10, 0.9)) == 0


def test_only_rows_with_the_largest_positive_label_error_lose_confidence():
    errors = np.array([np.nan, -4, -1, 3, 6, 9], np.float32)
    assert compute_label_confidence(errors, 0).tolist() == [1] * 6
    assert compute_label_confidence(errors, 2 / 9) == pytest.approx([1, 1, 1, 1, 0.515, 0.03], abs=1e-3)
    assert compute_label_confidence(errors, 5 / 9) == pytest.approx([1, 1, 0.998, 0.032, 0.03, 0.03], abs=1e-3)


def build_state(labels, errors):
    tracker = HardnessTracker(len(labels), HardnessSettings())
    tracker.load_state_dict({"label": np.int16(labels), "mean_label_error": np.float32(errors)})
    return tracker.state


def test_class_keeps_its_total_weight_when_its_rows_are_down_weighted():
    labels = np.repeat([0, 1], 10_000)
    weights = compute_sample_weights(build_state(labels, np.r_[np.full(15_000, -5), np.linspace(3, 9, 5000)]), 1 / 6)
    assert np.bincount(labels, weights) == pytest.approx([10_000, 10_000], rel=0.01)
    assert weights[-1] / weights[10_000] == pytest.approx(0.03, rel=1e-3)


def test_rows_without_a_class_or_a_loss_keep_a_finite_weight():
    weights = compute_sample_weights(build_state([-1, 0, 2, 2], [np.nan, 1, 2, -1]), 0.25)
    assert np.isfinite(weights).all() and weights.min() > 0
