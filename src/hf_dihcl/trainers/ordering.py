"""Order rows as Trainer's own sampler would."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import RandomSampler, SequentialSampler
from transformers.trainer_pt_utils import LengthGroupedSampler, get_length_grouped_indices


class RowOrdering:
    """Orders any subset of `row_count` rows as `base_sampler` orders all of them."""

    def __init__(self, base_sampler: Any, row_count: int) -> None:
        if type(base_sampler) not in (RandomSampler, SequentialSampler, LengthGroupedSampler) or (
            getattr(base_sampler, "replacement", False) or len(base_sampler) != row_count
        ):
            raise ValueError(
                f"The curriculum orders the rows, so it can't honour a {type(base_sampler).__name__}. Set "
                "train_sampling_strategy to random, sequential or group_by_length, and do not override the sampler."
            )
        self.base_sampler = base_sampler
        self.lengths = np.asarray(base_sampler.lengths[:]) if isinstance(base_sampler, LengthGroupedSampler) else None

    def __call__(self, indices: np.ndarray, seed: int) -> np.ndarray:
        """Order ascending `indices`. Over all rows, the shuffle is Accelerate's for the same seed."""
        generator = torch.Generator().manual_seed(seed)
        if self.lengths is not None:
            lengths = self.lengths[indices].tolist()
            return indices[get_length_grouped_indices(lengths, self.base_sampler.batch_size, generator=generator)]
        if isinstance(self.base_sampler, RandomSampler):
            return indices[torch.randperm(len(indices), generator=generator).numpy()]
        return indices

    def apply_permutation(self, order: np.ndarray) -> np.ndarray:
        """Return the order that the sampler would yield if its shuffle produced `order`."""
        if self.lengths is not None:
            # Trainer sorts by length within windows of up to 50 batches, and at most a quarter of the rows.
            window = self.base_sampler.batch_size * np.clip(len(order) // (4 * self.base_sampler.batch_size), 1, 50)
            return order[np.lexsort((-self.lengths[order], np.arange(len(order)) // window))]
        return order if isinstance(self.base_sampler, RandomSampler) else np.sort(order)
