"""A record of hardness over training, whose size does not grow with the run."""

from dataclasses import dataclass

import numpy as np

from hf_dihcl.scores.hardness import HardnessState
from hf_dihcl.utils.state import Stateful

SAMPLE_SIZE = 2048
MAX_SNAPSHOT_COUNT = 64
MAX_LEARNING_RATE_COUNT = 512


@dataclass
class HistoryState:
    """The last four arrays are snapshots of `HardnessState`, of shape `(snapshot_count, sample_size)`."""

    indices: np.ndarray  # (sample_size,): the sampled rows
    epochs: np.ndarray  # (snapshot_count,): completed epochs at each snapshot
    learning_rates: np.ndarray  # (point_count, 2): step and learning rate
    dih: np.ndarray
    last_loss: np.ndarray
    flips: np.ndarray
    visits: np.ndarray


class History(Stateful[HistoryState]):
    """Snapshots of the scores of a fixed random sample of rows, and the learning rate."""

    def __init__(self, row_count: int) -> None:
        indices = np.sort(np.random.default_rng(0).choice(row_count, min(row_count, SAMPLE_SIZE), replace=False))
        empty = np.zeros((0, len(indices)), np.float32)
        self.state = HistoryState(indices, np.zeros(0, np.int64), np.zeros((0, 2)), empty, empty, empty, empty)

    def add_snapshot(self, epoch_count: int, scores: HardnessState) -> None:
        """Record `scores` as they are after `epoch_count` epochs."""
        state = self.state
        epochs = np.append(state.epochs, epoch_count)
        kept = _downsample_indices(epochs, MAX_SNAPSHOT_COUNT)

        def append_snapshot(snapshots: np.ndarray, values: np.ndarray) -> np.ndarray:
            return np.vstack([snapshots, values[state.indices]], dtype=np.float32)[kept]

        state.epochs, state.dih = epochs[kept], append_snapshot(state.dih, scores.dih)
        state.last_loss = append_snapshot(state.last_loss, scores.last_loss)
        state.flips = append_snapshot(state.flips, scores.flips)
        state.visits = append_snapshot(state.visits, scores.visits)

    def add_learning_rate(self, step: int, max_steps: int, learning_rate: float) -> None:
        """Record the learning rate, if `step` is one of the evenly spaced steps that are kept."""
        if step % -(-2 * max_steps // MAX_LEARNING_RATE_COUNT) == 0:
            points = np.vstack([self.state.learning_rates, [step, learning_rate]])
            self.state.learning_rates = points[_downsample_indices(points[:, 0], MAX_LEARNING_RATE_COUNT)]


def _downsample_indices(times: np.ndarray, max_count: int) -> np.ndarray:
    """Return all indices of `times` or, above `max_count`, all but the one whose removal leaves the smallest gap."""
    indices = np.arange(len(times))
    return indices if len(times) <= max_count else np.delete(indices, 1 + np.argmin(times[2:] - times[:-2]))
