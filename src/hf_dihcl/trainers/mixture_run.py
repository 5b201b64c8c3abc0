"""One call of `train` under a mixture, adaptive or fixed."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from hf_dihcl.checkpoint.fingerprint import is_stream
from hf_dihcl.syllabus.held_out import MeasurementPlan, RunPosition
from hf_dihcl.syllabus.prior import compute_max_epochs
from hf_dihcl.syllabus.scheduler import TaskScheduler
from hf_dihcl.trainers.mixture_loader import MixtureLoader
from hf_dihcl.trainers.syllabus_run import SyllabusRun
from hf_dihcl.trainers.task_datasets import can_mix_tasks
from hf_dihcl.trainers.task_prober import ProbeBatch, TaskProber, collate_probe
from hf_dihcl.trainers.task_rows import IndexedRows, StreamedRows
from hf_dihcl.utils.state import StateDict

# At most one row in this many of a task is held out.
HELD_OUT_DIVISOR = 8


class MixtureRun(SyllabusRun):
    """Divides each step's rows among the tasks, and measures the tasks on held-out rows from time to time.

    Args:
        trainer: The trainer.
        scheduler: Holds the policy.
        step_count: The length of the run.
        stored: The state that is resumed, whose held-out rows are kept.
        must_mix: Whether batches hold several tasks, whatever `mix_tasks` would be chosen to be.
    """

    loader: MixtureLoader

    def __init__(
        self, trainer: Any, scheduler: TaskScheduler, step_count: int, stored: StateDict | None, must_mix: bool = False
    ) -> None:
        super().__init__(trainer, scheduler)
        config, task_count, self.step_count = trainer.syllabus_config, len(self.datasets), step_count
        rows_per_step = self.batch_size * self.group.size * self.args.gradient_accumulation_steps
        self.plan = MeasurementPlan([], 0)
        if scheduler.held_out and task_count > 1:
            self.plan = MeasurementPlan.for_run(step_count, rows_per_step, task_count)
        if stored and "mixture" in stored:
            self.plan = replace(self.plan, probe_size=stored["mixture"]["probe_size"])
        # Tasks that are not Arrow data have a collator that drops their unused columns.
        self.collator = next((x for x in self.collators if x is not trainer.data_collator), trainer.data_collator)
        self._target_index = scheduler.target_index if scheduler.settings.signal_name == "alignment" else None
        sizes = [self.plan.probe_size * (1 + (index == self._target_index)) for index in range(task_count)]
        tasks = list(map(self._build_task_rows, self.datasets, self.seeds, sizes, strict=True))
        is_mixed = must_mix or config.mix_tasks
        if is_mixed is None:
            is_mixed = config.task_column is not None or can_mix_tasks(self.datasets, self.collator, trainer.model)
        self.loader = MixtureLoader(tasks, self.collator, self.group, self.batch_size, is_mixed, self.args)
        self._collate_probe = partial(collate_probe, batch_size=self.batch_size, cost_func=trainer.cost_func)
        self.prober = self._build_prober()
        self._cost, self._shares = 0.0, scheduler.get_policy()

    def measure_if_due(self) -> None:
        """Update the policy if a round precedes the next step."""
        policy, step = self.scheduler.held_out, self.scheduler.state.step
        if policy is None or self.loader.state.is_released or not self.prober.batches:
            return
        self.loader.state.is_released = step >= self.plan.steps[-1]
        if step not in self.plan.steps or step in policy.state.steps:  # a checkpoint may follow its step's round
            return
        measurements = self.prober.measure_tasks(len(policy.state.steps) % 2 == 1, self._sample_batches(step))
        fraction, row_counts = step / self.step_count, self.loader.row_counts
        visit_count = self.step_count * self.loader.rows_per_step
        remaining_epochs, max_epochs = (
            (1 - fraction) * visit_count / row_counts,
            compute_max_epochs(row_counts, visit_count),
        )
        policy.update(step, measurements, RunPosition(fraction, self.get_epochs(), remaining_epochs, max_epochs))

    def load_step(self, batch_count: int) -> list[Any]:
        self.measure_if_due()
        batches, self._shares = self.loader.load_step(self.scheduler.get_policy())
        self._cost = self._compute_cost(batches)
        return batches

    def complete_step(self) -> None:
        self.scheduler.record_step(self._shares, self._cost, self.scheduler.get_policy())

    def get_epochs(self) -> np.ndarray:
        return self.loader.get_epochs()

    def state_dict(self) -> StateDict:
        return super().state_dict() | {"mixture": self.loader.state_dict() | {"probe_size": self.plan.probe_size}}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        loader_state = dict(state_dict["mixture"])
        del loader_state["probe_size"]
        self.loader.load_state_dict(loader_state)

    def _build_task_rows(
        self, dataset: Any, seed: int, probe_size: int, divisor: int = HELD_OUT_DIVISOR
    ) -> IndexedRows | StreamedRows:
        if is_stream(dataset):
            return StreamedRows(dataset, seed, probe_size, divisor)
        return IndexedRows(dataset, self._build_ordering(dataset), seed, probe_size, divisor)

    def _sample_batches(self, step: int) -> list[ProbeBatch]:
        """Return other rows for each round's alignments, so that their errors average out. A stream has no others."""
        batches = []
        for index, rows in enumerate(self.loader.tasks if self.prober.target_batches else ()):
            if isinstance(rows, IndexedRows):
                rows = IndexedRows(rows.dataset, rows.ordering, rows.seed + step + 1, rows.held_out_count, 1)
            batches += self._collate_probe(index, rows, self.collator)
        return batches

    def _build_prober(self) -> TaskProber:
        trainer, tasks = self.trainer, self.loader.tasks
        collate = self._collate_probe
        probes = [collate(index, rows, self.collator) for index, rows in enumerate(tasks)]
        batches, target_batches, index = list(chain.from_iterable(probes)), [], self._target_index
        if index is not None and index < len(tasks) and probes[index]:
            target_batches = probes[index]
        elif index is not None:  # `target_dataset`, or a task that is too small to have held-out rows
            dataset, collator = trainer._drop_unused_columns([*self.datasets, trainer.target_dataset][index])
            target_batches = collate(index, self._build_task_rows(dataset, 0, 2 * self.plan.probe_size, 1), collator)
        return TaskProber(trainer, self.group, len(tasks), batches, target_batches, trainer._compute_batch_loss)
