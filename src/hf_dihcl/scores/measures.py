"""Instantaneous hardness: what one visit contributes to a row's DIH."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hf_dihcl.scores.measurements import Measurements


@dataclass(frozen=True)
class Change:
    """Absolute differences from each row's previous visit, of shape `(row_count,)`. NaN at the first visit."""

    loss: np.ndarray
    accuracy: np.ndarray


@dataclass(frozen=True)
class HardnessMeasure:
    """A definition of instantaneous hardness.

    Attributes:
        compute: Returns one value per row, or NaN for a row that has none yet.
        is_change: Whether it compares two visits, and so starts at the second.
        needs_accuracy: Whether it is undefined for losses without a correct prediction, such as regression.
    """

    compute: Callable[[Measurements, Change], np.ndarray]
    is_change: bool = False
    needs_accuracy: bool = False


def _compute_learnable_hardness(measurements: Measurements, change: Change) -> np.ndarray:
    """Return (1 - q)·√q, which is low both for rows that are fitted and for rows that are far from it."""
    # A loss that is not a log-probability is read as a squared error under Gaussian noise, which has no unit.
    loss = measurements.loss.astype(np.float64)
    loss -= min(loss.min(), 0)
    probability = np.exp(-loss / max(2 * loss.mean(), 1e-300))
    return np.where(np.isnan(measurements.learnable), (1 - probability) * np.sqrt(probability), measurements.learnable)


HARDNESS_MEASURES = {
    "gradient_norm": HardnessMeasure(lambda measurements, change: measurements.gradient_norm),
    "learnable": HardnessMeasure(_compute_learnable_hardness),
    "loss": HardnessMeasure(lambda measurements, change: np.maximum(measurements.loss, 0)),
    "loss_change": HardnessMeasure(lambda measurements, change: change.loss, is_change=True),
    "flip": HardnessMeasure(lambda measurements, change: change.accuracy, is_change=True, needs_accuracy=True),
}
