"""Load steps whose rows are divided among the tasks as a policy says."""

from collections.abc import Callable, Iterator
from copy import copy, deepcopy
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset

from hf_dihcl.checkpoint.row_hasher import RowHasher, fetch_rows
from hf_dihcl.syllabus.apportionment import apportion_rows
from hf_dihcl.trainers.data_parallel import DataParallelGroup
from hf_dihcl.trainers.step_loader import LazyBatchSampler
from hf_dihcl.trainers.task_loader import ChecksumRecord, build_loader_options
from hf_dihcl.trainers.task_rows import IndexedRows, StreamedRows
from hf_dihcl.utils.random_state import seed_random_state
from hf_dihcl.utils.state import Stateful


@dataclass
class MixtureState:
    """The arrays have shape `(task_count,)`, and count the rows of all processes."""

    positions: np.ndarray  # the rows drawn, without the held-out ones
    credits: np.ndarray  # see `apportion_rows`
    released_counts: np.ndarray  # the held-out rows drawn
    stream_passes: np.ndarray  # the completed passes of each stream
    stream_checksums: np.ndarray  # of the last row drawn from each stream
    is_released: bool = False  # whether the held-out rows may be drawn
    step: int = 0


@dataclass
class _RowFetcher(Dataset):
    """Reads the map-style rows of one batch, from its seed and each task's indices, and collates them if it can."""

    datasets: list[Any]
    hashers: dict[int, RowHasher]
    collator: Callable[[Any], Any] | None

    def __getitem__(self, request: tuple[list[int], dict[int, list[int]]]) -> tuple[Any, list[ChecksumRecord]]:
        entropy, indices = request
        with seed_random_state(entropy):
            parts = {task: fetch_rows(self.datasets[task], each) for task, each in indices.items()}
            records = [(x, indices[x], self.hashers[x](parts[x]).tolist()) for x in parts if x in self.hashers]
            rows = _join_rows(list(parts.values()))
            return self.collator(rows) if self.collator else rows, records


class MixtureLoader(Stateful[MixtureState]):
    """Draws each step's rows. Batches are prefetched for as long as the policy stays the same.

    Args:
        tasks: The rows of each task.
        collator: Builds a batch.
        group: The processes that share each step.
        batch_size: The rows in a batch of one process.
        is_mixed: Whether a step may hold rows of several tasks.
        args: The `TrainingArguments`, for the accumulation steps and the `dataloader_*` settings.
    """

    def __init__(
        self,
        tasks: list[IndexedRows | StreamedRows],
        collator: Callable[[Any], Any],
        group: DataParallelGroup,
        batch_size: int,
        is_mixed: bool,
        args: Any,
    ) -> None:
        self.tasks, self.collator, self.group, self.is_mixed, self.args = tasks, collator, group, is_mixed, args
        self.batch_count = group.size * args.gradient_accumulation_steps
        self.rows_per_step = batch_size * self.batch_count
        self.has_streams = any(isinstance(task, StreamedRows) for task in tasks)
        self.row_counts = np.array([task.row_count if isinstance(task, IndexedRows) else np.inf for task in tasks])
        self.hashers: dict[int, RowHasher] = {}
        zeros = np.zeros(len(tasks), np.int64)
        self.state = MixtureState(zeros.copy(), zeros.astype(float), zeros.copy(), zeros.copy(), zeros.copy())
        self._prefetched: tuple[tuple[bytes, bool], Iterator[Any]] | None = None
        self._sampler = LazyBatchSampler()
        self._streams: dict[int, Iterator[tuple[int, Any]]] = {}
        self._checksum_records: list[ChecksumRecord] = []

    def get_epochs(self) -> np.ndarray:
        """Return how often each task's rows have been drawn. Of a stream, only the completed passes are known."""
        drawn_counts, passes = self.state.positions + self.state.released_counts, self.state.stream_passes
        return drawn_counts / self.row_counts + passes

    def draw_positions(self, state: MixtureState, policy: np.ndarray, row_count: int) -> list[np.ndarray]:
        """Advance `state` by a step, and return each task's positions, as `IndexedRows.get_indices` takes them."""
        counts = apportion_rows(state.credits, policy, row_count, self.is_mixed)
        held_out_counts = np.array([task.held_out_count for task in self.tasks]) * state.is_released
        released_counts = np.minimum(counts, held_out_counts - state.released_counts)
        starts = zip(state.released_counts, released_counts, state.positions, counts - released_counts, strict=True)
        positions = [np.append(~np.arange(a, a + m), np.arange(b, b + n)) for a, m, b, n in starts]
        state.released_counts += released_counts
        state.positions += counts - released_counts
        state.step += 1
        return positions

    def load_step(self, policy: np.ndarray) -> tuple[list[Any], np.ndarray]:
        """Return this process's batches of the next step, and each task's share of the step's rows."""
        key = policy.tobytes(), self.state.is_released
        if self._prefetched is None or self._prefetched[0] != key:
            self._prefetched = key, self._start_prefetching(policy)
        seed, positions = self._get_seed(self.state), self.draw_positions(self.state, policy, self.rows_per_step)
        streamed_rows = {
            index: self._read_stream(index, task, positions[index])
            for index, task in enumerate(self.tasks)
            if isinstance(task, StreamedRows) and len(positions[index])
        }
        batches = []
        for number, slices in self._split_step(positions):
            batch, records = next(self._prefetched[1])
            self._checksum_records += records
            if self.has_streams:
                parts = [list(map(copy, rows[slices[index]])) for index, rows in streamed_rows.items()]
                with seed_random_state([*seed, number, 1]):
                    batch = self.collator(_join_rows([batch, *parts]))
            batches.append(batch)
        return batches, np.array(list(map(len, positions))) / self.rows_per_step

    def pop_checksum_records(self) -> list[ChecksumRecord]:
        """Return the checksums of the rows that were read since the last call."""
        records, self._checksum_records = self._checksum_records, []
        return records

    def close(self) -> None:
        """Stop the workers, and reset the streams to their first pass."""
        self._prefetched, self._streams = None, {}
        vars(self).pop("_loader", None)
        for task in self.tasks:
            if isinstance(task, StreamedRows) and hasattr(task.dataset, "set_epoch"):
                task.dataset.set_epoch(0)

    def _get_seed(self, state: MixtureState) -> list[int]:
        return [self.tasks[0].seed, state.step]

    def _split_step(self, positions: list[np.ndarray]) -> Iterator[tuple[int, list[slice]]]:
        """Yield the number of each of this process's batches, and its slice of each task's positions."""
        offsets = np.cumsum([0, *map(len, positions[:-1])]).tolist()
        for number in range(self.group.index, self.batch_count, self.group.size):
            yield number, [slice((number - offset) % self.batch_count, None, self.batch_count) for offset in offsets]

    def _start_prefetching(self, policy: np.ndarray) -> Iterator[Any]:
        state = deepcopy(self.state)

        def iterate_requests() -> Iterator[Any]:
            while True:
                seed, positions = self._get_seed(state), self.draw_positions(state, policy, self.rows_per_step)
                for number, slices in self._split_step(positions):
                    indices = {
                        index: task.get_indices(own_positions).tolist()
                        for index, task in enumerate(self.tasks)
                        if isinstance(task, IndexedRows) and len(own_positions := positions[index][slices[index]])
                    }
                    yield [*seed, number], indices

        self._sampler.get_batches = iterate_requests
        return iter(self._loader)

    @cached_property
    def _loader(self) -> DataLoader:
        """Its workers persist, because each change of the policy restarts it."""
        datasets = [task.dataset if isinstance(task, IndexedRows) else None for task in self.tasks]
        fetcher = _RowFetcher(datasets, self.hashers, None if self.has_streams else self.collator)
        worker_count = self.args.dataloader_num_workers * any(each is not None for each in datasets)
        options = build_loader_options(self.args, worker_count)
        return DataLoader(fetcher, sampler=self._sampler, persistent_workers=worker_count > 0, **options)

    def _read_stream(self, index: int, task: StreamedRows, positions: np.ndarray) -> list[Any]:
        rows = [task.held_out_rows[~position] for position in positions[positions < 0]]
        if len(rows) < len(positions):
            if index not in self._streams:
                self._streams[index] = self._open_stream(index, task, int(positions[len(rows)]))
            pass_numbers, new_rows = zip(*islice(self._streams[index], len(positions) - len(rows)), strict=True)
            self.state.stream_passes[index] = pass_numbers[-1]
            self.state.stream_checksums[index] = task.hasher([new_rows[-1]])[0]
            rows += new_rows
        return rows

    def _open_stream(self, index: int, task: StreamedRows, position: int) -> Iterator[tuple[int, Any]]:
        """Replay the stream up to `position`, and check the row before that."""
        options = build_loader_options(self.args, min(self.args.dataloader_num_workers, 1))
        options["pin_memory"], task.start_position = False, max(position - 1, 0)
        stream = chain.from_iterable(DataLoader(task, **options))
        if position and task.hasher([next(stream)[1]])[0] != self.state.stream_checksums[index]:
            raise ValueError(
                f"The stream of task number {index + 1} gave another row at position {position:,} than before the "
                "checkpoint. A stream must repeat its order to be resumed, so seed its shuffle."
            )
        return stream


def _join_rows(parts: list[Any]) -> Any:
    """A dataset's `__getitems__` may return a whole batch, which is passed on as it is."""
    parts = [part for part in parts if len(part)]
    return parts[0] if len(parts) == 1 else list(chain.from_iterable(parts))
