"""A sampler that can be restricted to an epoch's subset."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch.utils.data import Sampler

from hf_dihcl.trainers.ordering import RowOrdering

CHUNK_SIZE = 2**16


class SubsetSampler(Sampler[int]):
    """Orders a subset as `base_sampler`, Trainer's own, orders the whole dataset. Otherwise it is `base_sampler`.

    It has no `set_epoch`, because Accelerate would then stop calling that method on the dataset.
    """

    def __init__(self, base_sampler: Any, row_count: int) -> None:
        self.ordering = RowOrdering(base_sampler, row_count)
        self._indices: np.ndarray | None = None

    def order_indices(self, indices: np.ndarray, seed: int, sort_keys: np.ndarray | None = None) -> np.ndarray:
        """Return dataset indices in the order of training.

        Args:
            indices: Dataset indices of the selected rows, of shape `(row_count,)`.
            seed: Seed of the shuffle. Ignored if `sort_keys` is given.
            sort_keys: One key per index. If given, their ascending order replaces the shuffle.
        """
        if sort_keys is None:
            return self.ordering(np.sort(indices), seed)
        return self.ordering.apply_permutation(indices[np.argsort(sort_keys)])

    @contextmanager
    def restrict_to(self, indices: np.ndarray) -> Iterator[None]:
        """Yield only `indices`, in their order, for the duration of the context."""
        self._indices = indices
        try:
            yield
        finally:
            self._indices = None

    def __len__(self) -> int:
        return len(self.ordering.base_sampler if self._indices is None else self._indices)

    def __iter__(self) -> Iterator[int]:
        if (indices := self._indices) is None:
            yield from self.ordering.base_sampler
            return
        for start in range(0, len(indices), CHUNK_SIZE):
            yield from indices[start : start + CHUNK_SIZE].tolist()
