"""All scores of one run, and the visits that have not been applied to them yet."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np

from hf_dihcl.scores.hardness import HardnessSettings, HardnessTracker
from hf_dihcl.scores.history import History
from hf_dihcl.scores.label_noise import LabelNoiseEstimator
from hf_dihcl.scores.measurements import MEASUREMENT_COUNT, unpack_measurements
from hf_dihcl.utils.state import StateDict, Stateful


@dataclass
class PendingVisits:
    """Visits, and the steps that made them. The arrays have one entry per visit."""

    indices: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    table: np.ndarray = field(default_factory=lambda: np.zeros((0, MEASUREMENT_COUNT), np.float32))
    weights: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))  # rows that the visit represents
    divisors: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))  # of the observation (Eq. 8)
    step_count: int = 0
    learning_rate_sum: float = 0.0
    epoch_fraction: float = 0.0


@dataclass
class RunScoresState:
    """The counters of `RunScores`."""

    epoch: int = -1  # the current epoch, or -1 before the first
    epoch_visit_count: int = 0  # applied in the current epoch
    non_finite_visit_count: int = 0
    is_diverged: bool = False  # whether most losses of the last update were not finite


class RunScores(Stateful[RunScoresState]):
    """The hardness tracker, its history and the label noise estimate, which are updated together.

    Visits are buffered until `apply_pending_visits`, so that reading or saving the scores never changes the run.
    """

    def __init__(self, row_count: int, settings: HardnessSettings) -> None:
        self.tracker, self.history = HardnessTracker(row_count, settings), History(row_count)
        self.label_noise, self.pending, self.state = LabelNoiseEstimator(), PendingVisits(), RunScoresState()

    @property
    def row_count(self) -> int:
        return len(self.tracker.state.dih)

    def add_step(self, learning_rate: float, epoch_fraction: float) -> None:
        """Count one step, which covers `epoch_fraction` of an epoch."""
        self.pending.step_count += 1
        self.pending.learning_rate_sum += learning_rate
        self.pending.epoch_fraction += epoch_fraction

    def add_visits(
        self,
        indices: np.ndarray,
        table: np.ndarray,
        weights: np.ndarray | None = None,
        divisors: np.ndarray | None = None,
    ) -> None:
        """Buffer visits. `PendingVisits` describes the arguments. None stands for ones."""
        pending = self.pending
        pending.indices = np.concatenate([pending.indices, indices])
        pending.table = np.concatenate([pending.table, table], dtype=np.float32)
        weights, divisors = (np.ones(len(indices)) if values is None else values for values in (weights, divisors))
        pending.weights = np.concatenate([pending.weights, weights], dtype=np.float32)
        pending.divisors = np.concatenate([pending.divisors, divisors], dtype=np.float32)

    def apply_pending_visits(self) -> None:
        """Update the scores with the buffered visits."""
        pending, state, self.pending = self.pending, self.state, PendingVisits()
        if not len(pending.indices):
            return
        # Sorted by row, so that the result does not depend on how the visits were batched.
        order = np.argsort(pending.indices, kind="stable")
        table, learning_rate = pending.table[order], pending.learning_rate_sum / max(pending.step_count, 1)
        epoch_fraction = round(pending.epoch_fraction, 6)
        divisors, weights = pending.divisors[order], pending.weights[order]
        self.tracker.update(pending.indices[order], table, learning_rate, divisors, epoch_fraction, weights)
        measurements = unpack_measurements(table)
        self.label_noise.update(measurements, weights)
        non_finite_count = int((~np.isfinite(measurements.loss)).sum())
        state.non_finite_visit_count += non_finite_count
        state.is_diverged = 2 * non_finite_count > len(table)
        state.epoch_visit_count += len(table)

    def advance_epoch(self) -> None:
        """Complete the current epoch, and start the next."""
        self.apply_pending_visits()
        if self.state.epoch_visit_count:
            self._update_noise_rate_bound(self.row_count)
            self.label_noise.end_epoch()
            self.history.add_snapshot(self.state.epoch + 1, self.tracker.state)
        self.state.epoch += 1
        self.state.epoch_visit_count = 0

    def get_snapshot(self) -> Self:
        """Return a copy with the scores that the epoch would give if it ended now."""
        snapshot = deepcopy(self)
        snapshot.advance_epoch()
        return snapshot

    def get_visited_snapshot(self) -> Self:
        """Return `get_snapshot` with only the rows of `list_visited_indices`, and without the epoch's history."""
        indices, arrays = self.list_visited_indices(), vars(self.tracker.state).values()
        snapshot = deepcopy(self, {id(array): array[indices] for array in arrays if isinstance(array, np.ndarray)})
        snapshot.pending.indices = indices.searchsorted(self.pending.indices)
        snapshot.apply_pending_visits()
        if snapshot.state.epoch_visit_count:
            snapshot._update_noise_rate_bound(self.row_count)
        return snapshot

    def list_visited_indices(self) -> np.ndarray:
        """Return the rows that have an applied or a pending visit, in ascending order."""
        is_visited = self.tracker.state.visits > 0
        is_visited[self.pending.indices] = True
        return np.flatnonzero(is_visited)

    def count_non_finite_visits(self) -> int:
        """Return the number of applied and pending visits whose loss was NaN or infinite."""
        return self.state.non_finite_visit_count + int(
            (~np.isfinite(unpack_measurements(self.pending.table).loss)).sum()
        )

    def _update_noise_rate_bound(self, row_count: int) -> None:
        bound = self.label_noise.compute_lower_bound(self.state.epoch_visit_count, row_count)
        self.tracker.state.noise_rate_bound = max(self.tracker.state.noise_rate_bound, bound)

    def keep_rows(self, indices: np.ndarray, row_count: int) -> None:
        """Resize the scores to `row_count` rows, and reset every row that is not in `indices`."""
        if row_count != self.row_count:
            learning_rates, self.history = self.history.state.learning_rates, History(row_count)
            self.history.state.learning_rates = learning_rates
        self.tracker.keep_rows(indices, row_count)

    def state_dict(self) -> StateDict:
        return super().state_dict() | {
            "settings": dict(vars(self.tracker.settings)),
            "tracker": self.tracker.state_dict(),
            "history": self.history.state_dict(),
            "label_noise": self.label_noise.state_dict(),
            "pending": dict(vars(self.pending)),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load everything but the settings, which stay those of the constructor."""
        super().load_state_dict({each.name: state_dict[each.name] for each in fields(RunScoresState)})
        self.tracker.load_state_dict(state_dict["tracker"])
        self.history.load_state_dict(state_dict["history"])
        self.label_noise.load_state_dict(state_dict["label_noise"])
        self.pending = PendingVisits(**state_dict["pending"])

    @classmethod
    def from_state_dict(cls, state_dict: Mapping[str, Any]) -> Self:
        """Return the scores of `state_dict`, with the settings that they were computed under."""
        scores = cls(0, HardnessSettings(**state_dict["settings"]))
        scores.load_state_dict(state_dict)
        return scores
