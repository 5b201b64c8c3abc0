"""The curriculum of the paper: each epoch trains on one subset, whose size is planned in advance."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from hf_dihcl.sampling.curriculum import Curriculum
from hf_dihcl.sampling.diversity import select_diverse
from hf_dihcl.sampling.plan import Epoch, Plan
from hf_dihcl.sampling.selection import Candidates, SelectionPolicy, Subset, select_subset
from hf_dihcl.sampling.steps import Step, build_plain_steps
from hf_dihcl.scores.hardness import fill_unknown_scores
from hf_dihcl.scores.measurements import MEASUREMENT_COUNT, unpack_measurements
from hf_dihcl.scores.run_scores import RunScores
from hf_dihcl.utils.state import StateDict

# Diversity compares each row with a block of this many similar rows, which keeps its cost linear.
DIVERSITY_BLOCK_SIZE = 2048
MAX_FEATURE = 65000  # within the range of float16


@dataclass(frozen=True)
class DiversitySettings:
    """The fields of `DIHCLConfig` that start with `diversity_`."""

    share: float
    weight: float
    decay: float
    optimizer: str


class SubsetCurriculum(Curriculum):
    """After `start_epoch`, call `set_subset(select_subset())`, and pass the subset's batches to `set_order`.

    Attributes:
        plan: The epochs that are run. After resuming under other settings it departs from `requested_plan`.
        features: With diversity, each row's latest features, of shape `(row_count, width)`.
    """

    def __init__(
        self,
        scores: RunScores,
        plan: Plan,
        policy: SelectionPolicy,
        diversity: DiversitySettings | None = None,
        seed: int = 0,
        trust_labels: bool = True,
    ) -> None:
        super().__init__(scores, seed, trust_labels)
        self.plan, self.requested_plan, self.policy, self.diversity = plan, plan, policy, diversity
        self.state.max_steps = plan.steps
        self.features: np.ndarray | None = None
        self.set_subset(Subset(np.zeros(0, np.int64)))

    @property
    def planned_epoch(self) -> Epoch:
        return self.plan.epochs[self.epoch]

    @property
    def needs_current_losses(self) -> bool:
        """Whether `select_subset` needs a forward pass over all rows in this epoch."""
        return self.policy.uses_current_losses and self.planned_epoch.row_count < self.scores.row_count

    def select_subset(self, losses: np.ndarray | None = None, device: torch.device | str = "cpu") -> Subset:
        """Select this epoch's rows.

        Args:
            losses: If `needs_current_losses`, the result of `record_scoring_pass`.
            device: Where diversity is computed.
        """
        count, row_count, tracker = self.planned_epoch.row_count, self.scores.row_count, self.scores.tracker
        if count == row_count:
            return Subset(np.arange(count))
        rng = np.random.default_rng([self.state.seed, self.epoch])
        scores = tracker.get_scores() if losses is None else fill_unknown_scores(losses.clip(min=0))
        candidates = Candidates(scores, tracker.state.visits, self.epoch)
        if self.policy.uses_classes and tracker.state.label.max() >= 0:
            weights = self.compute_sample_weights()
            weights = np.ones(row_count, np.float32) if weights is None else weights
            candidates = replace(candidates, labels=tracker.state.label, worth=weights)
        if self.diversity is None:
            return select_subset(self.policy, candidates, count, rng)

        assert self.features is not None
        pool_size = row_count if self.policy.uses_full_pool else min(round(count / self.diversity.share), row_count)
        pool = select_subset(self.policy, candidates, pool_size, rng)
        kept = select_diverse(
            torch.from_numpy(self.features[pool.indices]).to(device),
            count,
            scores[pool.indices],
            weight=self.diversity.weight * self.diversity.decay ** max(self.planned_epoch.round_index - 1, 0),
            optimizer=self.diversity.optimizer,
            block_size=DIVERSITY_BLOCK_SIZE,
            seed=int(rng.integers(2**31)),
        )
        # The probability of passing both selections is unknown, so no weights could undo it.
        return Subset(pool.indices[kept], chances=None if pool.chances is None else pool.chances[kept])

    def set_subset(self, subset: Subset) -> None:
        """Set the rows of the current epoch."""
        self.subset, self._is_visited = subset, np.zeros(self.scores.row_count, bool)
        self._is_visited[self.scores.pending.indices] = True
        self._weights, self._logged_weights, self._divisors = map(
            self._index_by_row, (subset.weights, subset.logged, subset.chances)
        )
        self._selection_metrics: dict[str, float] = {"subset_size": len(subset.indices)}
        if len(subset.indices) and not np.isnan(self.scores.tracker.state.dih).all():
            scores = self.scores.tracker.get_scores()[subset.indices]
            self._selection_metrics["subset_hardness"] = float(scores.mean(dtype=np.float64))

    def get_step(self, index: int) -> Step:
        assert self.order is not None
        (step,) = build_plain_steps(self.order.slice_steps(index, index + 1))
        for batch in step.batches if self._weights is not None else ():
            batch.weights = batch.inverse_probabilities = self._weights[batch.indices]  # type: ignore[index]
            if self._logged_weights is not None:
                batch.logged_weights = batch.inverse_probabilities = self._logged_weights[batch.indices]
        return step

    def complete_step(self, learning_rate: float) -> None:
        super().complete_step(learning_rate)
        state, run, planned = self.state, self.plan.run, self.planned_epoch
        state.epoch_visits[-1] = min(state.epoch_steps[-1] * run.rows_per_step, planned.visits)
        state.is_epoch_complete = state.epoch_steps[-1] >= planned.steps
        state.plain_visits = (
            self.plan.get_plain_position(self.epoch, state.epoch_steps[-1], state.step) * self.plan.plain_visits
        )
        # The rate that divides an observation is the epoch's mean, however few steps the epoch has.
        self.scores.pending.epoch_fraction = 1.0

    def record_visits(
        self, indices: np.ndarray, table: np.ndarray, inverse_probabilities: np.ndarray | None = None
    ) -> None:
        # Later visits of a row in one epoch are the padding that gives the processes equal batches.
        indices, positions = np.unique(indices, return_index=True)
        is_new = ~self._is_visited[indices]
        indices, positions = indices[is_new], positions[is_new]
        self._is_visited[indices] = True
        divisors = None if self._divisors is None else self._divisors[indices]
        weights = None if inverse_probabilities is None else inverse_probabilities[positions]
        self.scores.add_visits(indices, table[positions, :MEASUREMENT_COUNT], weights, divisors)
        self._record_features(indices, table[positions])

    def record_scoring_pass(self, indices: np.ndarray, table: np.ndarray) -> np.ndarray:
        """Count a forward pass without gradient, and return every row's current loss, of shape `(row_count,)`."""
        self.state.scoring_visits += len(np.unique(indices))
        self._record_features(indices, table)
        losses = self.scores.tracker.state.last_loss.copy()
        losses[indices] = unpack_measurements(table).loss
        return losses

    def get_selection_metrics(self) -> dict[str, float]:
        return self._selection_metrics

    def state_dict(self) -> StateDict:
        return super().state_dict() | {
            "subset": {
                "rows": dict(vars(self.subset)),
                "features": self.features,
                "plan": self.plan.to_dict(),
                "requested_plan": self.requested_plan.to_dict(),
            }
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Keep the scores. If the settings now give another plan, follow it from the stored position."""
        super().load_state_dict(state_dict)
        stored, new_plan, state = state_dict.get("subset"), self.requested_plan, self.state
        self.features = stored and stored.get("features")
        if self.diversity and self.features is None:
            raise ValueError("The checkpoint has no features, so it cannot be resumed with diversity=True or mcl.")
        if stored is None:
            completed = [
                Epoch(visits, steps, visits)
                for visits, steps in zip(state.epoch_visits, state.epoch_steps, strict=True)
            ]
            self._end_epoch_early(completed)
        else:
            self.set_subset(Subset(**stored["rows"]))
            self.plan, old_plan = Plan.from_dict(stored["plan"]), Plan.from_dict(stored["requested_plan"])
            if (new_plan.run, new_plan.epochs) != (old_plan.run, old_plan.epochs):
                self._continue_under_new_plan()
        state.max_steps = self.plan.steps

    def _continue_under_new_plan(self) -> None:
        old_run, new_plan, current = self.plan.run, self.requested_plan, self.planned_epoch
        new_run, completed = new_plan.run, self.plan.epochs[: self.epoch]
        has_same_batches = replace(old_run, epochs=new_run.epochs, max_steps=new_run.max_steps) == new_run
        if has_same_batches and new_run.max_steps <= 0 and self.epoch < len(new_plan.epochs) - 1:
            current = new_run.build_epoch(current.row_count, round_index=current.round_index)
            self.plan = new_plan.build_continuation(completed, current)
            self.state.is_epoch_complete = self.step_index >= current.steps
        else:
            self._end_epoch_early(
                [*completed, old_run.build_epoch(current.row_count, self.step_index, current.round_index)]
            )

    def _end_epoch_early(self, completed: list[Epoch]) -> None:
        """Continue with the next epoch. If there is none, the rest of the current one becomes an epoch of its own."""
        new_plan, run = self.requested_plan, self.requested_plan.run
        self.plan, self.state.is_epoch_complete = new_plan.build_continuation(completed, None), True
        if len(new_plan.epochs) == len(completed) and run.max_steps <= 0:
            last = new_plan.epochs[-1]
            if (steps := round((last.visits - completed[-1].visits) / run.rows_per_step)) > 0:
                remainder = run.build_epoch(min(steps * run.rows_per_step, run.row_count), round_index=last.round_index)
                self.plan = replace(self.plan, epochs=[*self.plan.epochs, remainder])

    def _index_by_row(self, values: np.ndarray | None) -> np.ndarray | None:
        """Scatter values that line up with the subset into an array of shape `(row_count,)`."""
        if values is None:
            return None
        by_row = np.ones(self.scores.row_count, np.float32)
        by_row[self.subset.indices] = values
        return by_row

    def _record_features(self, indices: np.ndarray, table: np.ndarray) -> None:
        features = table[:, MEASUREMENT_COUNT:]
        if features.size:
            if self.features is None:
                self.features = np.zeros((self.scores.row_count, features.shape[1]), np.float16)
            is_finite = np.isfinite(features).all(1)
            self.features[indices[is_finite]] = features[is_finite].clip(-MAX_FEATURE, MAX_FEATURE)
