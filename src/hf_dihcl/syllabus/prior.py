"""The weights that a syllabus starts from, and the limits that it keeps to."""

import numpy as np

# Up to about four passes, a repeated row is worth nearly as much as a new one (Muennighoff et al., 2023).
MAX_USEFUL_EPOCHS = 4


def clip_weights(weights: np.ndarray, lower: np.ndarray | float, upper: np.ndarray | float = 1.0) -> np.ndarray:
    """Return `clip(scale * weights, lower, upper)`, with the scale at which the sum is 1."""
    weights, low, high = weights / weights.max(), -60.0, 60.0
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if np.clip(2**middle * weights, lower, upper).sum() < 1 else (low, middle)
    clipped = np.clip(2**high * weights, lower, upper)
    return clipped / clipped.sum()


def compute_max_epochs(row_counts: np.ndarray, visit_count: float) -> float:
    """Return the epochs from which repeated rows are discounted: `MAX_USEFUL_EPOCHS`, or twice the run's if more."""
    return max(MAX_USEFUL_EPOCHS, 2 * visit_count / row_counts.sum())


def compute_default_prior(row_counts: np.ndarray, visit_count: float) -> np.ndarray:
    """Return equal weights, except that no task gets many more epochs than the others (Chung et al., 2023).

    Args:
        row_counts: The size of each task, or infinity for a stream.
        visit_count: The number of rows that the run trains on.
    """
    max_epochs = 2 * compute_max_epochs(row_counts, visit_count)
    return clip_weights(np.ones(len(row_counts)), 0, np.minimum(max_epochs * row_counts / visit_count, 1))


def apply_temperature(weights: np.ndarray, temperature: float) -> np.ndarray:
    """Return probabilities in proportion to `weights ** (1 / temperature)`."""
    powers = (weights / weights.max()) ** (1 / temperature)
    return powers / powers.sum()
