"""Inclusion probabilities that minimize the variance of a weighted gradient, and sampling from them."""

import numpy as np

# No weight exceeds the inverse of this, so that one wrong prediction cannot dominate a step.
MIN_PROBABILITY = 0.05


def compute_probabilities_for_count(priorities: np.ndarray, count: float) -> np.ndarray:
    """Return `clip(scale * priorities, floor, 1)`, with the scale at which the sum is `count`.

    Args:
        priorities: Non-negative values, of shape `(row_count,)`.
        count: The expected number of sampled rows, in (0, row_count]. The floor is `MIN_PROBABILITY`, or half the
            mean probability if that is less.
    """
    if count >= len(priorities):
        return np.ones(len(priorities))
    floor = min(MIN_PROBABILITY, count / len(priorities) / 2)
    priorities = _normalize_priorities(priorities)
    # The sum is piecewise linear in the scale, with a knot wherever a row leaves the floor or reaches 1.
    ascending = np.sort(priorities)
    scales = np.sort(np.concatenate([floor / ascending, 1 / ascending]))
    floor_counts, uncapped_counts = np.searchsorted(ascending, floor / scales), np.searchsorted(ascending, 1 / scales)
    cumulative = np.concatenate([[0], ascending.cumsum()])
    sums = floor * floor_counts + scales * (cumulative[uncapped_counts] - cumulative[floor_counts])
    sums += len(ascending) - uncapped_counts
    return (np.interp(count, sums, scales) * priorities).clip(floor, 1)


def compute_probabilities_for_variance(squared_norms: np.ndarray, costs: np.ndarray, limit: float) -> np.ndarray:
    """Return probabilities in proportion to the gradient norm per √cost, at which no row adds too much variance.

    A row with gradient norm g that is kept with probability p = g / t adds the variance g²(1 / p - 1) = g(t - g). That
    is at most t² / 4, and 0 from g = t on. So rows are only skipped where their gradients are small, not merely alike.

    Args:
        squared_norms: Each row's expected squared gradient norm, of shape `(row_count,)`.
        costs: Each row's cost, relative to the mean, of shape `(row_count,)`.
        limit: The most variance that a row may add per unit of cost.
    """
    if not limit > 0:
        return np.ones(len(costs))
    return np.sqrt(squared_norms / costs / (4 * limit)).clip(MIN_PROBABILITY, 1)


def raise_to_min_counts(probabilities: np.ndarray, groups: np.ndarray, min_count: float) -> np.ndarray:
    """Raise the probabilities in each of the numbered `groups` whose expected number of rows is below `min_count`."""
    sums, sizes = np.bincount(groups, probabilities), np.bincount(groups)
    fractions = ((min_count - sums) / np.maximum(sizes - sums, 1e-12)).clip(0, 1)
    return probabilities + fractions[groups] * (1 - probabilities)


def sample_systematically(probabilities: np.ndarray, order: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw each row with its probability, so that every run of rows in `order` gets its expected count to within one.

    Args:
        probabilities: Values in [0, 1], of shape `(row_count,)`.
        order: A permutation of the rows. Rows of one stratum should be adjacent.
        rng: The source of the single random offset.

    Returns:
        A boolean mask of shape `(row_count,)`.
    """
    # Fixed-point sums are exact, so a row with probability 1 is always drawn. Rounding up keeps a whole count whole.
    units = np.ceil(probabilities[order] * 2**32).astype(np.int64)
    is_sampled = np.empty(len(order), bool)
    is_sampled[order] = np.diff((units.cumsum() + rng.integers(2**32)) >> 32, prepend=0) > 0
    return is_sampled


def _normalize_priorities(priorities: np.ndarray) -> np.ndarray:
    largest = float(priorities.max())
    return np.maximum(priorities.astype(np.float64) / largest, 1e-6) if largest > 0 else np.ones(len(priorities))
