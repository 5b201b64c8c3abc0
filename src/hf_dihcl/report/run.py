"""A stored run as plain attributes. No other module of the report reads a trainer's state."""

import os
from functools import cached_property
from pathlib import Path

import numpy as np

from hf_dihcl.checkpoint.directory import load_run
from hf_dihcl.checkpoint.storage import RunState
from hf_dihcl.data.cleaning_matching import StoredRows
from hf_dihcl.report.evaluation import read_evaluation
from hf_dihcl.sampling.curriculum import Progress
from hf_dihcl.scores.run_scores import RunScores
from hf_dihcl.syllabus.scheduler import TaskScheduler
lazy from hf_dihcl.syllabus.held_out import HeldOutPolicy

GROUP_FRACTION = 0.2  # The fraction of the sampled rows in the hard group, and in the easy group.


class HardnessRun:
    """A run of `DIHCLTrainer`. Only the constructor depends on the trainer's state.

    Attributes:
        syllabus: The syllabus, if the trainer had `SyllabusMixin` too.
        run_id: Identifies the run.
        step: The number of completed optimizer steps.
        total_steps: The number of optimizer steps of the complete run.
        row_count: The number of training rows.
        visits: The row visits so far.
        plain_visits: The row visits of `Trainer`.
        scoring_visits: The rows covered by scoring passes.
        skipped_fraction: The fraction of `plain_visits` that the run did not make.
        skipped_token_fraction: The same fraction in tokens, or 0 if the rows have none.
        trimmed_fraction: The fraction of the collated positions that were padding, and were not computed.
        evaluation: The latest evaluation, or None if none was saved.
        selection_name: The name of the selection policy.
        hardness_name: The name of the hardness measure.
        note: A sentence about adjustments to the configuration, or an empty string.
        unit: What each entry of the table describes, such as a row or a pack.
        non_finite_visits: The number of visits whose loss was NaN or infinite.
        is_diverged: Whether most of the latest losses were.
        subset_sizes: The visits in each epoch, of shape `(epoch_count,)`.
        epoch_boundaries: The steps that delimit the epochs, of shape `(epoch_count + 1,)`.
        learning_rates: Pairs of step and learning rate, of shape `(point_count, 2)`.
        snapshot_epochs: The epoch of each snapshot of the sampled rows, of shape `(snapshot_count,)`.
        snapshots: `dih`, `last_loss`, `visits` and `flips`, each of shape `(snapshot_count, sampled_row_count)`.
        rows: The hardness table, and what finds its rows in the user's data.

    Raises:
        ValueError: `state` was saved before the first step.
    """

    def __init__(self, state: RunState, run_dir: str | os.PathLike) -> None:
        state_dict = state.decode_state_dict()
        scores = RunScores.from_state_dict(state_dict["scores"]).get_snapshot()
        progress, history = Progress(**state_dict["progress"]), scores.history.state
        if not progress.visits:
            raise ValueError(f"The run was saved at step {state.step}, so there is nothing to report.")

        self.syllabus = SyllabusRun(state) if "syllabus.tasks" in state.metadata else None
        self.run_id, self.rows = state.run_id, StoredRows.from_state(state, scores, run_dir)
        self.step, self.total_steps, self.row_count = state.step, progress.max_steps, self.rows.table.row_count
        self.visits, self.plain_visits = progress.visits, round(progress.plain_visits)
        self.scoring_visits, padding = progress.scoring_visits, state_dict.get("padding", {})
        self.skipped_fraction = 1 - self.visits / (self.plain_visits or self.visits)
        self.skipped_token_fraction = progress.skipped_tokens / (progress.tokens + progress.skipped_tokens or 1)
        collated_positions = padding.get("collated_positions")
        self.trimmed_fraction = 1 - padding["computed_positions"] / collated_positions if collated_positions else 0
        self.evaluation = read_evaluation(Path(run_dir), state)
        self.selection_name, self.hardness_name = state_dict["selection_name"], scores.tracker.settings.measure
        self.note, self.unit = state_dict["note"], self.rows.table.source.unit
        self.non_finite_visits, self.is_diverged = scores.state.non_finite_visit_count, scores.state.is_diverged
        self.subset_sizes = np.array(progress.epoch_visits)
        self.epoch_boundaries = np.cumsum([0, *progress.epoch_steps])
        self.learning_rates, self.snapshot_epochs = history.learning_rates, history.epochs
        self.snapshots = {name: getattr(history, name) for name in ("dih", "last_loss", "visits", "flips")}

    @property
    def table(self) -> dict[str, np.ndarray]:
        """The numeric columns of the hardness table, each of shape `(row_count,)`."""
        return self.rows.table.columns

    @cached_property
    def early_snapshot_index(self) -> int:
        """The first snapshot after a quarter of the epochs in which most rows have a finite DIH, or else the last."""
        epochs, is_scored = self.snapshot_epochs, np.isfinite(self.snapshots["dih"]).mean(1) > 0.5
        indices = np.flatnonzero(is_scored & (epochs >= epochs[-1] / 4))
        return int(indices[0]) if len(indices) else len(epochs) - 1

    @cached_property
    def ranked_indices(self) -> np.ndarray:
        """For each snapshot, the sampled rows in ascending order of DIH. Ties are broken independently at random."""
        dih = self.snapshots["dih"]
        return np.lexsort((np.random.default_rng(0).random(dih.shape), dih))

    @property
    def group_size(self) -> int:
        """The number of sampled rows in the hard group, and in the easy group."""
        return max(1, round(GROUP_FRACTION * self.ranked_indices.shape[1]))

    def get_groups(self) -> dict[str, np.ndarray]:
        """Return the indices of the `hard`, `middle` and `easy` sampled rows, by their DIH at the early snapshot."""
        order, size = self.ranked_indices[self.early_snapshot_index], self.group_size
        return {"hard": order[-size:], "middle": order[size:-size], "easy": order[:size]}

    def compute_overlap(self, earlier: int, later: int, hard: bool) -> float:
        """Return the fraction of the hard (or easy) group at one snapshot that is in it at a later one.

        The groups are formed by the loss of single visits, among the rows that were visited again in between. DIH
        would remember the earlier visits, and so would a row that was skipped. NaN if too few rows remain.
        """
        losses, visits = self.snapshots["last_loss"][[earlier, later]], self.snapshots["visits"]
        losses = losses[:, np.isfinite(losses).all(0) & ((visits[later] > visits[earlier]) | (earlier == later))]
        if not (size := int(GROUP_FRACTION * losses.shape[1])):
            return np.nan
        # Ties are broken independently at random.
        order = np.lexsort((np.random.default_rng(0).random(losses.shape), -losses if hard else losses))
        return 1.0 if earlier == later else len(np.intersect1d(*order[:, :size])) / size

    def find_extreme_rows(self, column: str, count: int, largest: bool) -> list[int]:
        """Return the indices of up to `count` rows with the largest (or smallest) finite values in `column`."""
        keys = -self.table[column] if largest else self.table[column]
        count = min(count, len(keys))
        indices = np.argpartition(keys, count - 1)[:count]
        return [int(index) for index in indices[np.argsort(keys[indices])] if np.isfinite(keys[index])]


class SyllabusRun:
    """A run of `SyllabusTrainer`.

    Attributes:
        run_id: Identifies the run.
        step: The number of completed optimizer steps.
        task_names: The names of the tasks.
        signal_name: The name of the progress signal.
        target_task: The name of the target task, if any.
        task_steps: The optimizer steps on each task, of shape `(task_count,)`.
        task_costs: The input steps of each task, of shape `(task_count,)`.
        task_probabilities: The last policy, of shape `(task_count,)`.
        interval_boundaries: The steps that delimit the history's intervals, of shape `(interval_count + 1,)`.
        mean_policies: The mean policy in each interval, of shape `(interval_count, task_count)`.
        measured_steps: The steps at which the tasks were measured, of shape `(round_count,)`.
        held_out_losses: Their results, of shape `(round_count, task_count)`.
    """

    def __init__(self, state: RunState) -> None:
        self.run_id = state.run_id
        state_dict = state.decode_state_dict()
        scheduler = TaskScheduler.from_state_dict(state_dict.get("syllabus", state_dict)["scheduler"])
        self.step, self.task_names = state.step, list(scheduler.tasks)
        self.signal_name, self.target_task = scheduler.settings.signal_name, scheduler.settings.target_task
        self.task_steps, self.task_costs = scheduler.state.step_counts, scheduler.state.costs
        self.task_probabilities = scheduler.get_policy()
        self.interval_boundaries, self.mean_policies = scheduler.get_policy_history()
        held_out = scheduler.held_out or HeldOutPolicy(self.task_probabilities)
        self.measured_steps, self.held_out_losses = held_out.state.steps, held_out.losses


type RunSource = HardnessRun | SyllabusRun | str | os.PathLike


def read_run(path: str | os.PathLike) -> HardnessRun | SyllabusRun:
    """Return the run in the output directory or checkpoint at `path`."""
    state = load_run(path)
    return SyllabusRun(state) if state.trainer == "SyllabusTrainer" else HardnessRun(state, path)


def resolve_run[Run: (HardnessRun, SyllabusRun)](source: RunSource, run_class: type[Run]) -> Run:
    """Return `source` as an instance of `run_class`, reading it if it is a path.

    Raises:
        ValueError: `source` is a run of the other trainer.
    """
    run = source if isinstance(source, HardnessRun | SyllabusRun) else read_run(source)
    if isinstance(run, run_class):
        return run
    if isinstance(run, HardnessRun) and isinstance(run.syllabus, run_class):
        return run.syllabus
    if run_class is HardnessRun:
        raise ValueError(f"`run={source!r}` is a run of SyllabusTrainer, which keeps no hardness.")
    raise ValueError(f"`run={source!r}` is a run of DIHCLTrainer, which has no syllabus.")
