"""`SyllabusMixin` with `DIHCLMixin`: the syllabus writes the plain run's order, and hardness samples from it."""

from collections.abc import Callable, Mapping
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from hf_dihcl.checkpoint.fingerprint import is_stream
from hf_dihcl.checkpoint.integrity import RESTART_ADVICE
from hf_dihcl.sampling.importance_curriculum import ImportanceCurriculum
from hf_dihcl.sampling.order import EpochOrder
from hf_dihcl.syllabus.signals import MIXTURE_SIGNALS
from hf_dihcl.trainers.adapter import EpochArguments, RunLength
from hf_dihcl.trainers.dihcl_trainer import DIHCLMixin
from hf_dihcl.trainers.mixture_run import MixtureRun
from hf_dihcl.trainers.source_rows import INDEX_COLUMN, add_index_column, has_index_column, resolve_source_rows
from hf_dihcl.trainers.syllabus_trainer import SyllabusMixin
from hf_dihcl.trainers.task_datasets import concatenate_tasks
from hf_dihcl.trainers.task_rows import IndexedRows
from hf_dihcl.utils.attributes import override_attributes
from hf_dihcl.utils.state import StateDict


class CombinedMixin(SyllabusMixin, DIHCLMixin):
    """`train_dataset` holds the rows of all tasks. `super(SyllabusMixin, self)` skips to the hook of `DIHCLMixin`."""

    _trainer_name = "DIHCLTrainer"

    def hardness_table(self) -> datasets.Dataset:
        """Return the table of `DIHCLMixin.hardness_table` for the rows of all tasks, with the column `task`."""
        return super().hardness_table().add_column("task", pa.array(self._tasks.keys()).take(self._task_indices))

    def _get_tasks(self) -> Any:
        return self._tasks

    def _join_tasks(self) -> Any:
        if self._tasks is None:
            return None
        if names := [name for name, dataset in self._tasks.items() if is_stream(dataset)]:
            raise ValueError(f"With DIHCLMixin, tasks must be map-style, but {names} are streams.")
        dataset, self._joined_indices = concatenate_tasks(self._tasks, self._source_indices)
        self._task_indices = np.empty(len(dataset), np.int64)
        self._task_indices[self._joined_indices] = np.arange(len(self._tasks)).repeat(self._count_task_rows())
        return dataset

    def _count_task_rows(self) -> list[int]:
        return list(map(len, self._tasks.values()))

    def _prepare_tasks(self, prepare_rows: Callable[[Any], Any]) -> dict[str, Any]:
        """Give each row its index in the user's data, since TRL may drop, shuffle or pack rows."""
        self._unprepared_dataset = self._join_tasks()
        indices = np.split(self._joined_indices, np.cumsum(self._count_task_rows()[:-1]))
        pairs = zip(self._tasks.items(), indices, strict=True)
        return {name: prepare_rows(add_index_column(rows, each)) for (name, rows), each in pairs}

    def _adopt_prepared_tasks(self) -> None:
        if self._has_unprepared_tasks:  # TRL was told to skip the preparation
            self.train_dataset = self._join_tasks()
            return
        source, source_task_indices, self._source_indices = self._unprepared_dataset, self._task_indices, None
        indexed = [x.select_columns(INDEX_COLUMN) for x in self._tasks.values() if has_index_column(x)]
        self._tasks = {
            name: x.remove_columns(INDEX_COLUMN) if has_index_column(x) else x for name, x in self._tasks.items()
        }
        self.train_dataset = self._constructed_dataset = self._join_tasks()
        processed = datasets.concatenate_datasets(indexed) if len(indexed) == len(self._tasks) else self.train_dataset
        source_rows = resolve_source_rows(source, None, processed, bool(getattr(self.args, "packing", False)))[1]
        self._constructed_source = source, source_rows
        if source_rows.unit == "row":
            self._task_indices = source_task_indices

    def _check_setup(self) -> None:
        super()._check_setup()
        super(SyllabusMixin, self)._check_setup()
        if not self._is_constructed or self._tasks is None:
            return
        is_reordered = (
            self.train_dataset is self._constructed_dataset and self._constructed_source[1].indices is not None
        )
        if (is_reordered and not self._prepares_tasks) or len(self.train_dataset) != len(self._joined_indices):
            raise ValueError("train_dataset was changed after its tasks were joined. Change each task beforehand.")
        self._check_columns()
        signal_name = self.task_scheduler.settings.signal_name
        conflicts = {
            f"signal={signal_name!r}": signal_name not in MIXTURE_SIGNALS,
            "mix_tasks=False": self.syllabus_config.mix_tasks is False,
            f"selection={self.dihcl_config.selection_name!r} with epoch subsets": self.dihcl_config.uses_epoch_subsets,
        }
        if names := [name for name, is_conflict in conflicts.items() if is_conflict]:
            raise ValueError(f"SyllabusMixin with DIHCLMixin samples from mixed batches, which rules out {names[0]}.")

    def _check_columns(self) -> None:
        inputs = {name: self._drop_unused_columns(x)[0] for name, x in self._tasks.items()}
        columns = {name: sorted(x.column_names) for name, x in inputs.items() if isinstance(x, datasets.Dataset)}
        if len(set(map(tuple, columns.values()))) > 1:
            raise ValueError(f"With DIHCLMixin, tasks share batches and need the same model inputs, not {columns}.")

    def get_train_dataloader(self) -> Any:
        """Return the next base class's loader over all tasks, whose batches get the syllabus's rows."""
        with override_attributes(self.args, train_sampling_strategy="sequential"):  # only the batches' sizes are used
            return super(SyllabusMixin, self).get_train_dataloader()

    def _start_run(self, dataloader: Any, plain_length: RunLength) -> RunLength:
        length = super(SyllabusMixin, self)._start_run(dataloader, plain_length)
        state_dict = self._load_resumed_state_dict()
        if state_dict and "syllabus" not in state_dict:
            raise ValueError(f"The checkpoint comes from a run without a syllabus. To start from it, {RESTART_ADVICE}")
        stored = state_dict and state_dict["syllabus"]
        scheduler = self._build_task_scheduler(length.max_steps, stored)
        self._syllabus_run = self._mixture_run = MixtureRun(self, scheduler, length.max_steps, stored, must_mix=True)
        if stored:
            self._mixture_run.load_state_dict(stored)
        curriculum = self._get_run().curriculum
        assert isinstance(curriculum, ImportanceCurriculum)
        curriculum.fill_window = self._fill_window
        return length

    def _fill_window(self, window: EpochOrder) -> None:
        loader, policy = self._mixture_run.loader, self.task_scheduler.get_policy()
        tasks = [task for task in loader.tasks if isinstance(task, IndexedRows)]
        offsets = np.cumsum([0, *(task.row_count for task in tasks[:-1])])
        for step_index in range(window.step_count):
            indices = window.slice_steps(step_index, step_index + 1).indices  # a view
            positions = loader.draw_positions(loader.state, policy, len(indices))
            drawn = [offset + task.get_indices(x) for task, offset, x in zip(tasks, offsets, positions, strict=True)]
            rng = np.random.default_rng([self._data_seed, loader.state.step])
            indices[:] = rng.permutation(self._joined_indices[np.concatenate(drawn)])

    def _wrap_epoch(self, arguments: EpochArguments, run_epoch: Callable[[], None]) -> None:
        self._mixture_run.measure_if_due()
        super(SyllabusMixin, self)._wrap_epoch(arguments, run_epoch)

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: torch.device) -> Any:
        """Return the batches of `DIHCLMixin`."""
        return super(SyllabusMixin, self).get_batch_samples(epoch_iterator, num_batches, device)

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        return super(SyllabusMixin, self).training_step(model, inputs, *args, **kwargs)

    def _on_optimizer_step(self) -> None:
        super(SyllabusMixin, self)._on_optimizer_step()
        policy = self.task_scheduler.get_policy()
        self.task_scheduler.record_step(policy, 0, policy)
        self._mixture_run.measure_if_due()

    def _on_epoch_end(self) -> None:
        super(SyllabusMixin, self)._on_epoch_end()

    def _synchronize_state(self) -> None:
        super(SyllabusMixin, self)._synchronize_state()

    def _get_step_metrics(self) -> dict[str, float]:
        return super()._get_step_metrics() | super(SyllabusMixin, self)._get_step_metrics()

    def _get_named_datasets(self) -> Mapping[str, Any]:
        return super(SyllabusMixin, self)._get_named_datasets()

    def _get_state_dict(self) -> StateDict | None:
        state_dict = super(SyllabusMixin, self)._get_state_dict()
        return state_dict and state_dict | {"syllabus": super()._get_state_dict()}

    def _build_card_section(self) -> list[str] | None:
        section = super(SyllabusMixin, self)._build_card_section()
        return section and section + (super()._build_card_section() or [])


def insert_combined_mixin(cls: type) -> None:
    """Give `cls`, which derives from both mixins in either order, `CombinedMixin` as the base that joins them."""
    if not issubclass(cls, CombinedMixin):
        bases = [base for base in cls.__bases__ if base not in (SyllabusMixin, DIHCLMixin)]
        syllabus_bases = [base for base in bases if issubclass(base, SyllabusMixin)]
        index = min(cls.__bases__.index(x) for x in cls.__bases__ if issubclass(x, SyllabusMixin | DIHCLMixin))
        others = [base for base in bases if base not in syllabus_bases]
        cls.__bases__ = (*others[:index], *syllabus_bases, CombinedMixin, *others[index:])
