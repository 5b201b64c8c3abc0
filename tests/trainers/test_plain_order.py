"""The order that each process derives, against the batches of Accelerate's own shards."""

from types import SimpleNamespace

import numpy as np
import pytest
from accelerate.data_loader import BatchSamplerShard, SeedableRandomSampler
from torch.utils.data import BatchSampler

from hf_dihcl.trainers import data_parallel
from hf_dihcl.trainers.plain_order import read_plain_order


@pytest.mark.parametrize("seed", range(60))
def test_derived_order_equals_that_of_accelerate_and_only_a_checksum_is_exchanged(seed):
    rng = np.random.default_rng(seed)
    process_count, batch_size, row_count = (int(rng.integers(2, high)) for high in (5, 6, 90))
    split_batches, drop_last = bool(seed % 2), seed % 3 == 0 and row_count > process_count * batch_size

    def build_shard(index):
        sampler = SeedableRandomSampler(range(row_count), data_seed=seed)
        sampler.set_epoch(2)
        size = batch_size * (process_count if split_batches else 1)
        return BatchSamplerShard(BatchSampler(sampler, size, drop_last), process_count, index, split_batches)

    messages = []
    group = SimpleNamespace(index=1, size=process_count, gather=lambda value: messages.append(value) or [value])
    order = read_plain_order(SimpleNamespace(batch_sampler=build_shard(1)), group, len(build_shard(1)), 1)
    expected = [batch for step in zip(*map(build_shard, range(process_count)), strict=True) for batch in step]
    assert [order.get_batch(index).tolist() for index in range(order.batch_count)] == expected
    assert [type(message) for message in messages] == [int]


def test_large_value_is_gathered_in_rounds_of_limited_size(monkeypatch):
    messages = []
    monkeypatch.setattr(data_parallel, "MAX_ROUND_BYTES", 1000)
    monkeypatch.setattr(data_parallel, "gather_object", lambda values: messages.extend(values) or values * 4)
    assert data_parallel.DataParallelGroup(0, 2, 2).gather(list(range(999))) == [list(range(999))] * 2
    assert max(map(len, messages)) == 250
