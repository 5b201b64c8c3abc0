"""The weights of sampled steps, against the factor that each row's loss has in the plain run."""

import numpy as np
import pytest

from hf_dihcl.sampling.order import EpochOrder
from hf_dihcl.sampling.probabilities import compute_probabilities_for_count, sample_systematically
from hf_dihcl.sampling.steps import WindowSample, balance_batches, build_plain_steps, pack_steps, unpack_steps
from hf_dihcl.scores.measurements import Normalization


def compute_loss_factors(steps, target_counts, normalization):
    """Return the factor on each row's summed loss in the sum of the steps' updates, as a trainer would normalize it."""
    factors = np.zeros(len(target_counts))
    for step in steps:
        step_count = sum(target_counts[batch.indices].sum() for batch in step.batches)
        for batch in step.batches:
            denominator = {"batch": target_counts[batch.indices].sum(), "step": step_count, "none": 1}[normalization]
            weights = 1 if batch.weights is None else batch.weights
            factors[batch.indices] += weights * step.loss_scale * step.update_scale / denominator
    return factors


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("normalization", Normalization)
@pytest.mark.parametrize("layout", ["smaller", "merged", "uneven"])
def test_each_sampled_row_has_its_plain_factor_divided_by_its_probability(seed, normalization, layout):
    rng = np.random.default_rng(seed)
    process_count, accumulation_steps = rng.integers(1, 4, 2)
    batch_count = 4 * process_count * accumulation_steps
    sizes = rng.integers(2, 9, batch_count) if layout == "uneven" else np.full(batch_count, [2, 12][seed % 2])
    row_count = sizes.sum()
    order = EpochOrder(rng.permutation(row_count), np.r_[0, sizes.cumsum()], process_count, accumulation_steps)
    target_counts = rng.integers(1, 50, row_count).astype(float)
    probabilities = compute_probabilities_for_count(rng.uniform(1, 1.5, row_count), row_count * 2 // 3)
    is_sampled = sample_systematically(probabilities, np.arange(row_count), rng)
    sample = WindowSample(order, probabilities, is_sampled, target_counts[order.indices], normalization)
    steps = sample.build_merged_steps(3) if layout == "merged" else sample.build_smaller_steps()

    expected = compute_loss_factors(build_plain_steps(order), target_counts, normalization)[order.indices]
    actual = compute_loss_factors(steps, target_counts, normalization)[order.indices]
    assert actual == pytest.approx(expected * is_sampled / probabilities, rel=1e-5)
    # A term that belongs to no row is added once for each batch.
    assert sum(len(step.batches) * step.loss_scale * step.update_scale for step in steps) == pytest.approx(batch_count)
    for step in steps:
        assert len(step.batches) % process_count == 0 and len(step.batches) <= process_count * accumulation_steps
        assert all(1 < len(batch.indices) <= sizes.max() for batch in step.batches)


def test_merged_steps_are_spaced_evenly_and_scale_the_update_by_the_root_of_their_length():
    order = EpochOrder.from_indices(np.arange(32), 4, 1, 1)
    sample = WindowSample(order, np.full(32, 0.25), np.arange(32) % 4 == 0, np.ones(32), Normalization.BATCH)
    steps = sample.build_merged_steps(2)
    assert [len(step.batches) for step in steps] == [1, 0, 0, 0, 1, 0, 0, 0]
    assert (steps[0].update_scale, steps[0].loss_scale, steps[0].batches[0].weights.tolist()) == (2, 2, [1] * 4)


def test_batches_of_one_row_are_filled_for_every_process():
    order, is_sampled = EpochOrder.from_indices(np.arange(4), 1, 2, 2), np.array([True, False, True, True])
    (step,) = WindowSample(order, np.full(4, 0.75), is_sampled, np.ones(4), Normalization.BATCH).build_smaller_steps()
    assert [(batch.indices.item(), batch.weights.item() > 0) for batch in step.batches] == [
        (0, 1),
        (2, 1),
        (3, 1),
        (1, 0),
    ]


def test_steps_survive_packing():
    order = EpochOrder.from_indices(np.arange(16), 2, 2, 1)
    sample = WindowSample(order, np.full(16, 0.5), np.arange(16) % 2 == 0, np.ones(16), Normalization.BATCH)
    steps = build_plain_steps(order) + sample.build_merged_steps(2)
    assert repr(unpack_steps(pack_steps(steps))) == repr(steps) and unpack_steps(pack_steps([])) == []


@pytest.mark.parametrize("seed", range(20))
def test_balanced_batches_hold_every_row_once_and_differ_by_at_most_one_rows_tokens(seed):
    rng = np.random.default_rng(seed)
    batch_count = int(rng.integers(2, 9))
    token_counts = rng.lognormal(4, 1, rng.integers(batch_count, 80))
    batches = balance_batches(token_counts, batch_count)
    assert sorted(np.concatenate(batches)) == list(range(len(token_counts))) and len(batches) == batch_count
    assert np.ptp([len(batch) for batch in batches]) <= 1
    assert np.ptp([token_counts[batch].sum() for batch in batches]) <= token_counts.max()
