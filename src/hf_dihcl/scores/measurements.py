"""The measurements that one forward pass yields for each row."""

from enum import StrEnum, auto
from typing import NamedTuple

import numpy as np


class Normalization(StrEnum):
    """What the summed loss of a batch is divided by."""

    BATCH = auto()  # the batch's own target count
    STEP = auto()  # the target count of all batches of the optimizer step: `num_items_in_batch`
    NONE = auto()


class Measurements(NamedTuple):
    """One array of shape `(row_count,)` per quantity, NaN where the loss has no such quantity.

    A target is one term of the loss: a class label, a token or a pixel. The field order is the column order of the
    `(row_count, MEASUREMENT_COUNT)` tables that are passed around and stored, so new fields go at the end.
    """

    loss: np.ndarray  # mean over the row's targets
    learnable: np.ndarray  # (1 - q)·√q, with q the probability of the target
    accuracy: np.ndarray  # fraction of the row's targets that are predicted correctly
    label_error: np.ndarray  # the negative margin of a class label, or else the largest loss of any target
    label: np.ndarray  # class index
    top_other_class: np.ndarray  # the most probable class other than `label`, or else the class of the worst target
    confidence: np.ndarray  # probability of the most probable class
    label_rank: np.ndarray  # number of classes that are more probable than `label`
    gradient_norm: np.ndarray  # norm of the gradient at the logits, divided by √target_count
    target_count: np.ndarray  # the row's contribution to the denominator of the loss
    token_count: np.ndarray  # unpadded input length
    probability: np.ndarray  # mean probability of the row's targets
    worst_position: np.ndarray  # position of the target with the largest loss, if a row has a sequence of them


MEASUREMENT_COUNT = len(Measurements._fields)


def unpack_measurements(table: np.ndarray) -> Measurements:
    """Return the columns of a `(row_count, MEASUREMENT_COUNT)` table by name, as views."""
    return Measurements(*table.T[:MEASUREMENT_COUNT])


def pack_measurements(loss: np.ndarray, **columns: np.ndarray | float) -> np.ndarray:
    """Build a table from per-row losses and any other fields of `Measurements`.

    Args:
        loss: Per-row losses, of shape `(row_count,)`.
        **columns: Other fields. `target_count` defaults to 1, `gradient_norm` to √loss, `label_error` to the loss,
            and the rest to NaN.

    Returns:
        A float32 array of shape `(row_count, MEASUREMENT_COUNT)`.
    """
    table = np.full((len(loss), MEASUREMENT_COUNT), np.nan, np.float32)
    defaults = {"loss": loss, "label_error": loss, "gradient_norm": np.sqrt(np.abs(loss)), "target_count": 1}
    for name, values in (defaults | columns).items():
        getattr(unpack_measurements(table), name)[:] = values
    return table
