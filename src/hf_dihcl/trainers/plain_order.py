"""Read the batches that the user's training loader would give every process in an epoch."""

from collections.abc import Iterator
from itertools import batched, chain, islice
from typing import Any

import numpy as np
import torch
import xxhash
from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher, SeedableRandomSampler
from torch.utils.data import BatchSampler

from hf_dihcl.sampling.order import EpochOrder
from hf_dihcl.trainers.data_parallel import DataParallelGroup


def read_plain_order(loader: Any, group: DataParallelGroup, batch_count: int, accumulation_steps: int) -> EpochOrder:
    """Return up to `batch_count` batches of each process. Every process must call this.

    With a standard batch sampler, each process derives all batches itself, and only a checksum is exchanged.
    """
    batches: Iterator[Any]
    if (order := _derive_order(loader, group.size, batch_count, accumulation_steps)) is None:
        batches = islice(_iterate_own_batches(loader, group), batch_count)
    elif group.size == 1 or len(set(group.gather(xxhash.xxh3_64_intdigest(order.indices)))) == 1:
        return order
    else:
        batches = map(order.get_batch, range(group.index, order.batch_count, group.size))
    return _interleave_orders(group.gather(EpochOrder.from_batches(batches, 1, accumulation_steps)))


def _derive_order(loader: Any, process_count: int, batch_count: int, accumulation_steps: int) -> EpochOrder | None:
    shard = loader.batch_sampler
    is_sharded = type(shard) is BatchSamplerShard and shard.num_processes == process_count
    sampler = shard.batch_sampler if is_sharded else shard
    if type(sampler) is not BatchSampler or not (is_sharded or process_count == 1):
        return None
    if is_sharded and not (shard.even_batches or sampler.drop_last):
        return None
    batch_size = sampler.batch_size // (process_count if is_sharded and shard.split_batches else 1)
    global_batch_size = batch_size * process_count
    indices = _read_indices(sampler.sampler, batch_count * global_batch_size)
    if sampler.drop_last:
        indices = indices[: len(indices) - len(indices) % global_batch_size]
    return EpochOrder.from_indices(indices, batch_size, process_count, accumulation_steps)


def _read_indices(sampler: Any, max_count: int) -> np.ndarray:
    is_permutation = type(sampler) is SeedableRandomSampler and not sampler.replacement
    if is_permutation and len(sampler) == len(sampler.data_source):
        # The sampler's own shuffle, without its two lists of Python integers.
        generator = torch.Generator().manual_seed(sampler.initial_seed + sampler.epoch)
        return torch.randperm(len(sampler), generator=generator).numpy()[:max_count]
    # One more is requested, so that the sampler runs to its end as it does under Trainer.
    return np.fromiter(islice(sampler, max_count + 1), np.int64)[:max_count]


def _iterate_own_batches(loader: Any, group: DataParallelGroup) -> Iterator[list[int]]:
    size = group.size
    if type(loader) is not DataLoaderDispatcher or size == 1:
        yield from loader.batch_sampler
        return
    # The main process would concatenate the batches of a step, and send each process an equal slice.
    first_indices: list[int] = []
    for batches in batched(loader.batch_sampler, 1 if loader.split_batches else size, strict=False):
        indices = list(chain.from_iterable(batches))
        first_indices = first_indices or indices * size
        indices += first_indices[: -len(indices) % size]
        yield indices[group.index * len(indices) // size :][: len(indices) // size]


def _interleave_orders(orders: list[EpochOrder]) -> EpochOrder:
    if len(orders) == 1:
        return orders[0]
    if len(batch_counts := {order.batch_count for order in orders}) > 1:
        raise ValueError(f"Every process needs the same number of batches, but they have {sorted(batch_counts)}.")
    sizes = np.stack([np.diff(order.offsets) for order in orders], 1)
    owners = np.repeat(np.tile(np.arange(len(orders), dtype=np.int32), len(sizes)), sizes.ravel())
    indices = np.empty(len(owners), np.int64)
    indices[np.argsort(owners, kind="stable")] = np.concatenate([order.indices for order in orders])
    return EpochOrder(indices, np.append(0, sizes.cumsum()), len(orders), orders[0].accumulation_steps)
