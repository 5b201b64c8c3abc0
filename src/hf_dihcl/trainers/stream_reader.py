"""Read a stream a window at a time, so that every process holds the same rows."""

import io
import pickle
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched, chain, islice, zip_longest
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import DataLoaderDispatcher, IterableDatasetShard
from torch.utils.data import DataLoader

from hf_dihcl.trainers.collation import BatchInfo, TrackingCollator
from hf_dihcl.trainers.data_parallel import DataParallelGroup

LOADER_SETTINGS = ("num_workers", "timeout", "worker_init_fn", "multiprocessing_context", "drop_last")


@dataclass(slots=True)
class StreamBatch:
    """The rows of one plain batch. A worker also collates them, since most batches are used as they are."""

    rows: list[Any]
    collated: tuple[Any, BatchInfo] | None = None


class _TensorPickler(pickle.Pickler):
    """Pickles a tensor's own elements. By default, a row that is a view would include its whole storage."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.dtype == torch.bfloat16:
            return NotImplemented
        return torch.from_numpy, (value.numpy(force=True),)


def _serialize(value: Any) -> bytes:
    _TensorPickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


@dataclass
class _SerializingCollator:
    """Returns bytes, because a window of tensors in shared memory would exhaust the file descriptors."""

    collator: TrackingCollator | None

    def __call__(self, rows: list[Any]) -> tuple[bytes, bytes]:
        # The rows come first, because the collator may change them.
        return _serialize(rows), _serialize(self.collator(rows) if self.collator else None)


class StreamReader:
    """Reads one pass over the dataset of `plain_loader`, in the plain run's order of batches.

    Args:
        plain_loader: The trainer's own loader.
        collator: Run by the workers, if there are any.
        group: The first process reads for all, unless each has a shard of its own.
        batch_size: The rows in one process's batch.
        window_size: The batches in a window, of all processes.
    """

    def __init__(
        self, plain_loader: Any, collator: TrackingCollator, group: DataParallelGroup, batch_size: int, window_size: int
    ) -> None:
        dataset, worker_count = plain_loader.dataset, plain_loader.num_workers
        is_shared = isinstance(plain_loader, DataLoaderDispatcher) or isinstance(dataset, IterableDatasetShard)
        self.group, self.window_size = group, window_size
        self._read_count = (window_size if group.index == 0 else 0) if is_shared else window_size // group.size
        self._is_serialized = bool(worker_count) or group.size * group.replica_count > 1
        self._loader = DataLoader(
            dataset.dataset if isinstance(dataset, IterableDatasetShard) else dataset,
            batch_size,
            collate_fn=_SerializingCollator(collator if worker_count else None) if self._is_serialized else list,
            # The workers prepare the next window while this one is trained on.
            prefetch_factor=-(-max(self._read_count, 1) // worker_count) + 1 if worker_count else None,
            **{name: getattr(plain_loader, name) for name in LOADER_SETTINGS},
        )
        self._iterator: Iterator[Any] | None = None
        self._batches: deque[StreamBatch] = deque()

    def read_window(self) -> list[StreamBatch]:
        """Return the next batches, equally many for each process, or none at the end. Every process must call this."""
        if self._iterator is None:
            self._iterator = iter(self._loader) if self._read_count else iter(())
        while len(self._batches) < self.window_size:
            gathered = self.group.gather(list(islice(self._iterator, self._read_count)))
            if not any(gathered):
                break
            for batch in filter(None, chain.from_iterable(zip_longest(*gathered))):
                self._batches.append(StreamBatch(*map(pickle.loads, batch) if self._is_serialized else (batch,)))
        batches = [self._batches.popleft() for _ in range(min(self.window_size, len(self._batches)))]
        return [batch for each in batched(batches, self.group.size, strict=False) for batch in self._fill(each)]

    def _fill(self, batches: tuple[StreamBatch, ...]) -> tuple[StreamBatch, ...]:
        """Give every process a batch of the same size at the end of the stream, by repeating rows."""
        process_count = self.group.size
        if len(batches) == process_count and len({len(batch.rows) for batch in batches}) == 1:
            return batches
        if len(batches) < process_count and self._loader.drop_last:
            return ()
        rows = [row for batch in batches for row in batch.rows]
        positions = np.resize(np.arange(len(rows)), (process_count, -(-len(rows) // process_count)))
        return tuple(StreamBatch([rows[position] for position in each]) for each in positions)
