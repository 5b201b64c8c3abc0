"""An infinite sequence of batches for each task, which can start at any row."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from transformers import set_seed

from hf_dihcl.checkpoint.row_hasher import RowHasher, fetch_rows
from hf_dihcl.trainers.ordering import RowOrdering
from hf_dihcl.trainers.seeded_batches import return_unchanged
from hf_dihcl.utils.random_state import preserve_random_state
from hf_dihcl.utils.state import Stateful

# The task's index, the dataset indices of a batch, and the checksums of those rows.
type ChecksumRecord = tuple[int, list[int], list[int]]


@dataclass
class TaskBatches(IterableDataset):
    """One process's batches of a task, over repeated passes. Each comes with its indices and checksums, or None."""

    dataset: Any
    ordering: RowOrdering | None  # None for a stream
    collator: Callable[[Any], Any]
    global_batch_size: int
    process_slice: slice  # this process's part of each global batch
    seed: int
    hasher: RowHasher | None = None
    start_position: int = 0

    def _iterate_passes(self, first_pass: int) -> Iterator[Any]:
        """Yield the rows of a stream, or the indices of a map-style dataset."""
        if self.ordering is None:
            yield from (row for _, row in iterate_stream_passes(self.dataset))
            return
        for pass_index in count(first_pass):
            yield from map(int, self.ordering(np.arange(len(self.dataset)), self.seed + pass_index))

    def __iter__(self) -> Iterator[tuple[Any, tuple[list[int], list[int]] | None]]:
        start = self.start_position
        first_pass, skip_count = (0, start) if self.ordering is None else divmod(start, len(self.dataset))
        source, worker = self._iterate_passes(first_pass), get_worker_info()
        with preserve_random_state():
            next(islice(source, skip_count, skip_count), None)
        for batch_index, position in enumerate(count(start, self.global_batch_size)):
            if worker:
                # Seeded by position, so that random transforms do not depend on how far the workers prefetched.
                entropy = [self.seed, position + self.process_slice.start]
                set_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))
            items = list(islice(source, self.global_batch_size))[self.process_slice]
            if not worker or batch_index % worker.num_workers == worker.id:
                rows = items if self.ordering is None else fetch_rows(self.dataset, items)
                checksums = None if self.hasher is None else (items, self.hasher(rows).tolist())
                yield self.collator(rows), checksums


def iterate_stream_passes(dataset: Any, skipped_count: int = 0) -> Iterator[tuple[int, Any]]:
    """Yield the number of the pass and each row, without end, and without the first `skipped_count` of a pass."""
    for pass_index in count():
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(pass_index)
        is_empty = True
        for row in islice(dataset, skipped_count, None):
            is_empty = False
            yield pass_index, row
        if is_empty:
            raise ValueError(f"A streaming task gave no rows on pass {pass_index}. It must be able to start again.")


def build_loader_options(args: Any, worker_count: int) -> dict[str, Any]:
    """Return the arguments of a `DataLoader` whose dataset yields whole batches, from the `TrainingArguments`."""
    prefetch_factor = (args.dataloader_prefetch_factor or 2) * args.gradient_accumulation_steps
    return {
        "batch_size": None,
        "collate_fn": return_unchanged,
        "num_workers": worker_count,
        "pin_memory": args.dataloader_pin_memory and args.device.type == "cuda",
        "prefetch_factor": prefetch_factor if worker_count else None,
        "multiprocessing_context": args.dataloader_multiprocessing_context if worker_count else None,
        "generator": torch.Generator(),
    }


@dataclass
class LoaderState:
    positions: np.ndarray  # the number of rows read from each task by all processes, of shape (task_count,)


class MultiTaskDataLoader(Stateful[LoaderState]):
    """One `DataLoader` per task, so that all of them prefetch while the next task is unknown.

    Args:
        tasks: The batches of each task.
        args: The `TrainingArguments`, for their `dataloader_*` settings.
    """

    def __init__(self, tasks: list[TaskBatches], args: Any) -> None:
        self.tasks, self.args = tasks, args
        self.state = LoaderState(np.zeros(len(tasks), np.int64))
        self._iterators: dict[int, Iterator[Any]] = {}
        self._checksum_records: list[ChecksumRecord] = []

    def get_batches(self, task_index: int, batch_count: int) -> list[Any]:
        """Return the next `batch_count` batches of a task."""
        task, positions = self.tasks[task_index], self.state.positions
        if task_index not in self._iterators:
            loader = self._build_loader(replace(task, start_position=int(positions[task_index])))
            self._iterators[task_index] = iter(loader)
        positions[task_index] += batch_count * task.global_batch_size
        items = list(islice(self._iterators[task_index], batch_count))
        self._checksum_records += [(task_index, each[0], each[1]) for _, each in items if each is not None]
        return [batch for batch, _ in items]

    def pop_checksum_records(self) -> list[ChecksumRecord]:
        """Return the checksums of the rows that were read since the last call."""
        records, self._checksum_records = self._checksum_records, []
        return records

    def _build_loader(self, task: TaskBatches) -> Any:
        args, worker_count = self.args, 0
        if args.dataloader_num_workers:
            worker_count = 1 if task.ordering is None else max(args.dataloader_num_workers // len(self.tasks), 1)
        return DataLoader(task, **build_loader_options(args, worker_count))

    def close(self) -> None:
        """Stop the workers, and reset the streams to their first pass."""
        self._iterators.clear()
        for task in self.tasks:
            if task.ordering is None and hasattr(task.dataset, "set_epoch"):
                task.dataset.set_epoch(0)
