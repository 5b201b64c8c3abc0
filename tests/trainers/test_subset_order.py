"""Row order within an epoch when a selection policy returns sort keys."""

import numpy as np
import pytest
from transformers.trainer_pt_utils import LengthGroupedSampler

from hf_dihcl import Subset
from hf_dihcl.trainers.subset_sampler import SubsetSampler
from toys import train_trainer


@pytest.mark.parametrize("strategy", ["random", "sequential"])
def test_subset_sort_keys_order_the_epoch_unless_sampling_is_sequential(tmp_path, strategy):
    def select_in_reverse_order(candidates, subset_size, rng):
        return Subset(np.arange(subset_size), places=subset_size - np.arange(subset_size))

    trainer = train_trainer(
        tmp_path,
        {"selection": select_in_reverse_order, "budget": 0.7},
        num_train_epochs=2,
        train_sampling_strategy=strategy,
    )
    assert sum(trainer.model.batch_indices, [])[40:] == list(range(16))[:: -1 if strategy == "random" else 1]


def test_sort_key_order_is_preserved_across_length_sorted_windows():
    lengths = np.random.default_rng(0).permutation(80).tolist()
    sampler = SubsetSampler(LengthGroupedSampler(2, lengths=lengths), 80)
    order = sampler.order_indices(np.arange(40), 0, sort_keys=40.0 - np.arange(40))
    windows = [sorted(range(start, start + 10), key=lambda row: -lengths[row]) for start in (30, 20, 10, 0)]
    assert order.tolist() == sum(windows, [])
