"""What the runs of a bandit and of a mixture share: the tasks, their seeds and their row checksums."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from hf_dihcl.checkpoint.row_checksums import RowChecksums, needs_row_checksums
from hf_dihcl.syllabus.scheduler import TaskScheduler
from hf_dihcl.trainers.data_parallel import DataParallelGroup
from hf_dihcl.trainers.mixture_loader import MixtureLoader
from hf_dihcl.trainers.ordering import RowOrdering
from hf_dihcl.trainers.task_loader import MultiTaskDataLoader
from hf_dihcl.utils.state import StateDict

# With several processes, row checksums are exchanged once in this many steps, and before each checkpoint.
CHECKSUM_EXCHANGE_INTERVAL = 32


class SyllabusRun(ABC):
    """Call `load_step` before each optimizer step, and `complete_step` after it. Every process must call them."""

    loader: MultiTaskDataLoader | MixtureLoader

    def __init__(self, trainer: Any, scheduler: TaskScheduler) -> None:
        self.trainer, self.scheduler, self.args = trainer, scheduler, trainer.args
        self.group, self.batch_size = DataParallelGroup.from_trainer(trainer), trainer._get_process_batch_size()
        prepared = [trainer._drop_unused_columns(each) for each in trainer._get_tasks().values()]
        self.datasets, self.collators = [each for each, _ in prepared], [each for _, each in prepared]
        names = (f"{trainer._data_seed} {name}".encode(errors="surrogatepass") for name in scheduler.tasks)
        self.seeds = list(map(zlib.crc32, names))
        self.row_checksums: dict[int, RowChecksums] = {}

    @abstractmethod
    def load_step(self, batch_count: int) -> list[Any]:
        """Return this process's batches of the next step."""

    @abstractmethod
    def complete_step(self) -> None:
        """Record the step that the optimizer has taken."""

    @abstractmethod
    def get_epochs(self) -> np.ndarray:
        """Return how often each task's rows have been drawn, or NaN where that is unknown."""

    def complete_batch(self) -> None:  # noqa: B027
        """Called after each backward pass."""

    def close(self) -> None:
        """Release what the run holds, however it ended."""
        self.loader.close()

    def track_row_changes(self) -> dict[int, Any]:
        """Start to keep the checksums of rows, and return the hasher of each task whose rows the loader must hash."""
        for index, dataset in enumerate(self.datasets):
            if needs_row_checksums(dataset):
                self.row_checksums[index] = RowChecksums(dataset, f"task {self.scheduler.tasks[index]!r}")
        return {index: each.hasher for index, each in self.row_checksums.items() if not each.is_in_memory}

    def exchange_checksums(self, is_forced: bool = True) -> None:
        """Record every process's row checksums, so that a changed row raises on all of them."""
        is_due = is_forced or self.args.world_size == 1 or self.scheduler.state.step % CHECKSUM_EXCHANGE_INTERVAL == 0
        if is_due and any(not checksums.is_in_memory for checksums in self.row_checksums.values()):
            for records in self.group.gather(self.loader.pop_checksum_records()):
                for task_index, indices, values in records:
                    checksums = self.row_checksums[task_index]
                    if len(checksums.dataset) != len(checksums.state.checksums):
                        checksums.resize(len(checksums.dataset))
                    if max(indices) < len(checksums.dataset):
                        checksums.update(indices, values)

    def state_dict(self) -> StateDict:
        checksums = {str(index): each.state_dict() for index, each in self.row_checksums.items()}
        return {"scheduler": self.scheduler.state_dict(), "row_checksums": checksums}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.scheduler.load_state_dict(state_dict["scheduler"])
        for index, checksums in self.row_checksums.items():
            if stored_checksums := state_dict.get("row_checksums", {}).get(str(index)):
                checksums.load_state_dict(stored_checksums)

    def _build_ordering(self, dataset: Any) -> RowOrdering:
        return RowOrdering(self.trainer._build_sampler(dataset), len(dataset))

    def _compute_cost(self, batches: list[Any]) -> float:
        if not (cost := sum(map(self.trainer.cost_func, batches))) > 0:
            raise ValueError(f"cost_func returned {cost} in step {self.scheduler.state.step}. It must be above 0.")
        return cost
