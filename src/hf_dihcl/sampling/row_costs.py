"""Each row's size, which is needed to price and to weight it without reading it."""

from dataclasses import dataclass

import numpy as np

from hf_dihcl.scores.measurements import Measurements
from hf_dihcl.utils.state import Stateful


@dataclass
class RowCostState:
    """The arrays have shape `(row_count,)`, and hold the values of each row's last visit, or NaN."""

    target_counts: np.ndarray
    token_counts: np.ndarray
    mean_target_count: float = 1.0  # in the last update
    mean_token_count: float = 0.0  # 0 for rows without tokens
    has_equal_target_counts: bool | None = None  # None before the first update


class RowCosts(Stateful[RowCostState]):
    """The target and token count of each row. A row that has not been visited counts as an average one."""

    def __init__(self, row_count: int) -> None:
        self.state = RowCostState(np.full(row_count, np.nan, np.float32), np.full(row_count, np.nan, np.float32))

    @property
    def has_token_counts(self) -> bool:
        return self.state.mean_token_count > 0

    def update(self, indices: np.ndarray, measurements: Measurements) -> None:
        state = self.state
        state.target_counts[indices], state.token_counts[indices] = measurements.target_count, measurements.token_count
        state.mean_target_count = _compute_known_mean(measurements.target_count) or state.mean_target_count
        state.mean_token_count = _compute_known_mean(measurements.token_count) or state.mean_token_count
        if len(counts := measurements.target_count[np.isfinite(measurements.target_count)]):
            state.has_equal_target_counts = state.has_equal_target_counts is not False and bool(np.ptp(counts) == 0)

    def is_known(self, indices: np.ndarray) -> np.ndarray:
        return np.isfinite(self.state.target_counts[indices])

    def get_target_counts(self, indices: np.ndarray) -> np.ndarray:
        counts = self.state.target_counts[indices].astype(np.float64)
        return np.where(np.isfinite(counts), counts, self.state.mean_target_count)

    def get_token_counts(self, indices: np.ndarray) -> np.ndarray:
        """Return the rows' token counts, which are at least 1, and all 1 for rows without tokens."""
        counts = self.state.token_counts[indices].astype(np.float64)
        return np.where(np.isfinite(counts), counts, self.state.mean_token_count).clip(min=1)

    def get_relative_costs(self, token_counts: np.ndarray) -> np.ndarray:
        """Return `token_counts` over the recent mean, and 1 for rows without tokens."""
        return np.nan_to_num(token_counts.astype(np.float64).clip(min=1) / (self.state.mean_token_count or 1), nan=1)

    def keep_rows(self, indices: np.ndarray, row_count: int) -> None:
        """Resize the state to `row_count` rows, and reset every row that is not in `indices`."""
        state, resized = self.state, RowCosts(row_count).state
        resized.target_counts[indices], resized.token_counts[indices] = (
            state.target_counts[indices],
            state.token_counts[indices],
        )
        state.target_counts, state.token_counts = resized.target_counts, resized.token_counts


def _compute_known_mean(values: np.ndarray) -> float:
    known_values = values[np.isfinite(values)]
    return float(known_values.mean(dtype=np.float64)) if len(known_values) else 0.0
