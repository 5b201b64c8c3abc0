"""Load the curriculum's batches with the settings of the user's own training loader, which stays unchanged."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import datasets
import numpy as np
import torch
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader

from hf_dihcl.checkpoint.fingerprint import is_stream
from hf_dihcl.checkpoint.row_hasher import fetch_rows, split_rows
from hf_dihcl.losses.layout import BatchLayout
from hf_dihcl.sampling.steps import Step, WeightedBatch
from hf_dihcl.trainers.collation import BatchInfo, TrackingCollator
from hf_dihcl.trainers.data_parallel import DataParallelGroup
from hf_dihcl.trainers.row_matching import CollatorBehavior, probe_collator
from hf_dihcl.trainers.seeded_batches import SeededBatches, return_unchanged
from hf_dihcl.utils.random_state import preserve_random_state

PROBE_ROW_COUNT = 32
# Collators from these packages keep their rows in order, so they are not probed.
TRUSTED_PACKAGES = ("torch", "transformers", "trl", "sentence_transformers")
LOADER_SETTINGS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
)


@dataclass(slots=True)
class LoadedBatch:
    """One batch of this process.

    Attributes:
        inputs: The collator's output, on the device.
        rows: The dataset rows that it was made from.
        scores: Their gradient norms in a scoring pass, if there was one.
    """

    inputs: Any
    rows: WeightedBatch
    info: BatchInfo
    layout: BatchLayout
    loss_scale: float
    scores: np.ndarray | None = None


@dataclass
class LazyBatchSampler:
    """Produces its batches only when the loader asks for them, as the plain loader's own sampler does."""

    get_batches: Callable[[], Iterable[Any]] = tuple

    def __iter__(self) -> Iterator[Any]:
        yield from self.get_batches()


class StepLoader:
    """Loads any rows as `plain_loader` would.

    Attributes:
        seed: If set, each batch has random numbers of its own. Otherwise they are drawn in the same sequence as by
            `plain_loader`, so unchanged steps give the same weights.
        can_prefetch: Whether batches can be loaded further ahead: no GPU would idle, no worker would request a
            step that is not drawn yet, and no two batches share their memory.
    """

    seed: int | None = None

    def __init__(self, plain_loader: Any, group: DataParallelGroup, device: torch.device) -> None:
        self.plain_loader, self.group, self.device = plain_loader, group, device
        self.collator = TrackingCollator(plain_loader.collate_fn, CollatorBehavior())
        if not is_stream(plain_loader.dataset):
            self._probe_collator(self._read_probe_rows)
        is_in_process = device.type == "cpu" and not plain_loader.num_workers
        self.can_prefetch = is_in_process and is_trusted_collator(plain_loader.collate_fn)
        self._sampler = LazyBatchSampler()
        self._batches: Iterator[tuple[Any, BatchInfo]] = iter(())
        self._prefetched: deque[tuple[Any, BatchInfo]] = deque()

    @cached_property
    def _loader(self) -> DataLoader:
        settings = {name: getattr(self.plain_loader, name) for name in LOADER_SETTINGS}
        dataset, collator = self.plain_loader.dataset, self.collator
        if self.seed is None:
            return DataLoader(dataset, batch_sampler=self._sampler, collate_fn=collator, **settings)
        batches = SeededBatches(dataset, collator)
        return DataLoader(batches, batch_sampler=self._sampler, collate_fn=return_unchanged, **settings)

    @property
    def has_cheap_rows(self) -> bool:
        """Whether `read_rows` runs none of the user's code."""
        dataset = self.plain_loader.dataset
        return is_stream(dataset) or isinstance(dataset, list | tuple) or _is_arrow_dataset(dataset)

    def read_rows(self, indices: np.ndarray) -> Any:
        """Return the rows at `indices` without collating them, as an Arrow table or a sequence."""
        if _is_arrow_dataset(dataset := self.plain_loader.dataset):
            return dataset.with_format("arrow")[indices.tolist()]
        with preserve_random_state():
            return split_rows(fetch_rows(dataset, indices.tolist())) or [None]

    def set_epoch(self, epoch: int) -> None:
        """Pass the epoch to the plain loader's samplers and dataset, as `Trainer` does."""
        self._epoch = epoch
        inner_sampler = getattr(self.plain_loader.batch_sampler, "batch_sampler", None)
        for target in (self.plain_loader, inner_sampler):
            if hasattr(target, "set_epoch"):
                target.set_epoch(epoch)  # type: ignore[union-attr]

    def start(self, get_steps: Callable[[], Iterable[Step]]) -> None:
        """Start to prefetch this process's batches of the steps. `load_step` must get them in the same order."""
        own = slice(self.group.index, None, self.group.size)

        def iterate_requests() -> Iterator[Any]:
            for indices in (batch.indices.tolist() for step in get_steps() for batch in step.batches[own]):
                yield indices if self.seed is None else ([self.seed, self._epoch, *indices], indices)

        self._sampler.get_batches = iterate_requests
        loader = self._loader
        self._batches = iter(loader)  # draws a random number, as the plain loader does
        if not (loader.num_workers or loader.pin_memory):  # the iterator would add nothing but its own time
            self._batches = (loader.collate_fn(fetch_rows(loader.dataset, request)) for request in iterate_requests())
        self._prefetched = deque(islice(self._batches, 1))

    def load_step(self, step: Step, later_steps: Sequence[Step] = ()) -> list[LoadedBatch]:
        """Return this process's batches of `step`. If none is left prefetched, prefetch those of `later_steps`."""
        loaded_batches, own_batches = [], step.batches[self.group.index :: self.group.size]
        collated = self._fetch_batches([x.indices for x in own_batches], later_steps)
        for rows, (inputs, info) in zip(own_batches, collated, strict=True):
            source_count = len(rows.indices)
            token_rows = None if info.token_rows is None else info.token_rows.to(self.device, non_blocking=True)
            layout = BatchLayout(info.row_count or source_count, source_count, info.source_positions, token_rows)
            if self.device.type != "cpu":
                inputs = send_to_device(inputs, self.device, non_blocking=self.plain_loader.pin_memory)
            loaded_batches.append(LoadedBatch(inputs, rows, info, layout, step.loss_scale))
        return loaded_batches

    def stop(self) -> None:
        """Release the prefetched batches, and any workers that are not persistent."""
        self._batches, self._prefetched = iter(()), deque()

    def _fetch_batches(self, batches: list[np.ndarray], later_steps: Sequence[Step]) -> list[tuple[Any, BatchInfo]]:
        collated = []
        for _ in batches:
            collated.append(self._prefetched.popleft())
            if not self._prefetched:  # Accelerate also fetches one batch ahead
                count = sum(len(step.batches) for step in later_steps) // self.group.size
                self._prefetched.extend(islice(self._batches, max(count, 1)))
        return collated

    def _probe_collator(self, read_rows: Callable[[], Any]) -> None:
        collator = self.plain_loader.collate_fn
        if not is_trusted_collator(collator) and isinstance(rows := read_rows(), list):
            self.collator.behavior = probe_collator(collator, rows)

    def _read_probe_rows(self) -> Any:
        dataset = self.plain_loader.dataset
        with preserve_random_state():
            indices = np.random.default_rng(0).choice(len(dataset), min(len(dataset), PROBE_ROW_COUNT), replace=False)
            return fetch_rows(dataset, indices.tolist())


def is_trusted_collator(collator: Any) -> bool:
    """Return whether `collator`, or the one that it wraps, comes from one of `TRUSTED_PACKAGES`."""
    user_collator = getattr(collator, "data_collator", collator)
    return getattr(user_collator, "__module__", "").partition(".")[0] in TRUSTED_PACKAGES


def _is_arrow_dataset(dataset: Any) -> bool:
    return type(dataset) is datasets.Dataset and dataset.format["type"] != "custom"
