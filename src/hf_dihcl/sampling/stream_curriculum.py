"""The default curriculum over a stream, whose order is known only one window ahead."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hf_dihcl.sampling.importance_curriculum import ImportanceCurriculum
from hf_dihcl.sampling.order import EpochOrder
from hf_dihcl.scores.run_scores import PendingVisits, RunScores
from hf_dihcl.utils.state import StateDict

NO_ROWS = np.zeros(0, np.int64)


class StreamCurriculum(ImportanceCurriculum):
    """Call `start_window` instead of `set_order`, whenever `needs_window` is true. An epoch is a pass over the stream.

    Attributes:
        has_ids: Whether an index means the same row in every window. If not, a row's scores last for its window only.
    """

    has_ids = False

    @property
    def needs_window(self) -> bool:
        return self.order is None or self.step_index >= self.order.step_count

    @property
    def _window_steps(self) -> int:
        assert self.order is not None
        return self.order.step_count

    @property
    def _epoch_step_count(self) -> int:
        return self.sampling.epoch_step_count

    def start_window(self, order: EpochOrder, initial_scores: np.ndarray | None = None) -> None:
        """Set the next batches, and their rows' initial scores. With ids, a higher index than before is a new row."""
        row_count, needed_count = self.scores.row_count, int(order.indices.max()) + 1
        if not self.has_ids:
            self.keep_rows(NO_ROWS, needed_count)
        elif needed_count > row_count:
            self.resize(max(needed_count, row_count + row_count // 16))
        if self.initial_scores is not None and initial_scores is not None:
            self.initial_scores[order.indices] = initial_scores
        self.order, self.sampling.order_start = order, self.state.epoch_steps[-1]

    def resize(self, row_count: int) -> None:
        """Drop the rows from `row_count` on, or append new ones."""
        if row_count != self.scores.row_count:
            self.keep_rows(np.arange(min(row_count, self.scores.row_count), dtype=np.uint32), row_count)

    def complete_step(self, learning_rate: float) -> None:
        super().complete_step(learning_rate)
        self.state.is_epoch_complete = False

    def _count_plain_visits(self, start: int) -> tuple[int, int]:
        batch_size, process_count, accumulation_steps = self.sampling.batch_shape
        step_size = batch_size * process_count * accumulation_steps
        remaining_steps = self.state.max_steps - self.state.step - (start - self.step_index)
        total_visits = self.sampling.drawn_plain_visits + remaining_steps * step_size
        # Without ids, a later pass knows no more than the first, so the budget is spread evenly.
        return total_visits, self.sampling.epoch_step_count * step_size if self.has_ids else total_visits

    def get_scores_by_row(self) -> RunScores:
        """Return the scores that outlast the window, which are those of no rows if there are no ids."""
        if self.has_ids:
            return self.scores
        scores = RunScores(0, self.scores.tracker.settings)
        scores.state, scores.label_noise = self.scores.state, self.scores.label_noise
        scores.history.state.learning_rates = self.scores.history.state.learning_rates
        return scores

    def state_dict(self) -> StateDict:
        state_dict = super().state_dict()
        if not self.has_ids:
            state_dict["scores"] = self.get_scores_by_row().state_dict()
            state_dict["importance"]["window_visits"] = dict(vars(self.scores.pending))
        return state_dict

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if not self.has_ids:
            self.scores.keep_rows(NO_ROWS, len(self.row_costs.state.target_counts))
            self.scores.pending = PendingVisits(**state_dict["importance"]["window_visits"])
