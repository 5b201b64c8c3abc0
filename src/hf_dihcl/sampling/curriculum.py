"""What all curricula over rows share: the scores, the position in the run, and the count of the work."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hf_dihcl.sampling.order import EpochOrder
from hf_dihcl.sampling.steps import Step
from hf_dihcl.scores.label_noise import compute_sample_weights
from hf_dihcl.scores.run_scores import RunScores
from hf_dihcl.utils.state import StateDict, Stateful

# A forward pass without gradient costs about this fraction of a training visit.
SCORING_COST = 1 / 3


@dataclass
class Progress:
    """The position in the run, and the work up to it. A visit is one row that is trained on once."""

    seed: int
    max_steps: int = 0
    epoch_steps: list[int] = field(default_factory=list)  # completed in each epoch, the current one last
    epoch_visits: list[int] = field(default_factory=list)
    step: int = 0  # the sum of `epoch_steps`
    is_epoch_complete: bool = True
    plain_visits: float = 0  # what `Trainer` would have made up to the same position
    scoring_visits: int = 0
    tokens: float = 0  # in the visited rows, without padding
    skipped_tokens: float = 0

    @property
    def visits(self) -> int:
        return sum(self.epoch_visits)

    def get_cost_metrics(self) -> dict[str, float]:
        """Compare the work so far with that of `Trainer` up to the same position."""
        visits, plain_visits = self.visits, round(self.plain_visits)
        return {
            "visits": visits,
            "plain_visits": plain_visits,
            "visits_saved": plain_visits - visits,
            **({"scoring_visits": self.scoring_visits} if self.scoring_visits else {}),
            "cost": round((visits + SCORING_COST * self.scoring_visits) / plain_visits, 4) if plain_visits else 1.0,
        }


class Curriculum(Stateful[Progress], ABC):
    """Turns the batches of the plain run into weighted batches, and learns from their measurements.

    For each epoch call `start_epoch` and `set_order`. For each step call `get_step`, then `record_visits` and
    `complete_step`, and then `update_scores` if `is_update_due`. Every process must make the same calls.
    """

    def __init__(self, scores: RunScores, seed: int, trust_labels: bool) -> None:
        self.scores, self.trust_labels, self.state = scores, trust_labels, Progress(seed)
        self.order: EpochOrder | None = None

    @property
    def epoch(self) -> int:
        """The index of the current epoch, or -1 before the first."""
        return self.scores.state.epoch

    @property
    def is_update_due(self) -> bool:
        """Whether the scores are updated at this position, within the epoch."""
        return False

    @abstractmethod
    def get_step(self, index: int) -> Step:
        """Return step `index` of the current epoch. It may be requested ahead of time, and more than once."""

    @abstractmethod
    def record_visits(
        self, indices: np.ndarray, table: np.ndarray, inverse_probabilities: np.ndarray | None = None
    ) -> None:
        """Buffer the measurements of completed steps, from all processes.

        Args:
            indices: Dataset indices, of shape `(visit_count,)`.
            table: `Measurements`, of shape `(visit_count, MEASUREMENT_COUNT)`, followed by any feature columns.
            inverse_probabilities: Those of the rows' `WeightedBatch`, of shape `(visit_count,)`. None: all 1.
        """

    def start_epoch(self) -> None:
        """Apply the visits of the current epoch, and move to the next."""
        self.update_scores()
        self.scores.advance_epoch()
        self.state.epoch_steps.append(0)
        self.state.epoch_visits.append(0)
        self.state.is_epoch_complete, self.order = False, None

    def set_order(self, order: EpochOrder) -> None:
        """Set the batches of the current epoch."""
        self.order = order

    def complete_step(self, learning_rate: float) -> None:
        """Advance by one position, whether or not its step was empty."""
        assert self.order is not None
        state = self.state
        self.scores.add_step(learning_rate, 1 / self._epoch_step_count)
        self.scores.history.add_learning_rate(state.step, state.max_steps, learning_rate)
        state.step += 1
        state.epoch_steps[-1] += 1
        state.is_epoch_complete = self.step_index >= self.order.step_count

    @property
    def _epoch_step_count(self) -> int:
        assert self.order is not None
        return self.order.step_count

    @property
    def step_index(self) -> int:
        """The index in `order` of the next step."""
        return self.state.epoch_steps[-1]

    @property
    def stop_index(self) -> int:
        """The index in `order` at which the epoch or the run ends."""
        assert self.order is not None
        return min(self.order.step_count, self.step_index + self.state.max_steps - self.state.step)

    def keep_rows(self, indices: np.ndarray, row_count: int) -> None:
        """Resize the state to `row_count` rows, and reset every row that is not in `indices`."""
        self.scores.keep_rows(indices, row_count)

    def update_scores(self) -> None:
        """Apply the buffered visits."""
        self.scores.apply_pending_visits()

    def compute_sample_weights(self) -> np.ndarray | None:
        """Return each row's weight in the objective, of shape `(row_count,)`, or None if all are 1."""
        noise_rate = self.scores.label_noise.state.noise_rate
        return (
            None
            if self.trust_labels or not noise_rate
            else compute_sample_weights(self.scores.tracker.state, noise_rate)
        )

    def get_epoch_metrics(self) -> dict[str, float]:
        """Return the mean DIH and the estimated fraction of wrong labels, where they are known."""
        tracker, metrics = self.scores.tracker, {}
        if not np.isnan(tracker.state.dih).all():
            metrics["hardness"] = float(tracker.get_scores().mean(dtype=np.float64))
        if tracker.state.label.max(initial=-1) >= 0:
            metrics["wrong_label_share"] = self.scores.label_noise.state.noise_rate
        return metrics

    @abstractmethod
    def get_selection_metrics(self) -> dict[str, float]:
        """Return `subset_size`, the rows in an epoch at the current rate, and `subset_hardness`, their mean DIH."""

    def state_dict(self) -> StateDict:
        """Return the keys `scores` and `progress`. Each subclass adds one of its own."""
        return {"scores": self.scores.state_dict(), "progress": super().state_dict()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from the state of any curriculum. A subclass adapts it to the present run."""
        self.scores.load_state_dict(state_dict["scores"])
        super().load_state_dict({**state_dict["progress"], "max_steps": self.state.max_steps})
