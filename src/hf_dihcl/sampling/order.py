"""The batches of one epoch, for all processes, in the order that the plain run trains on them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np


@dataclass
class EpochOrder:
    """Batches are numbered by optimizer step, then by accumulation index, then by process.

    Attributes:
        indices: The dataset indices of all batches, concatenated. Shape `(visit_count,)`.
        offsets: The start of each batch in `indices`, followed by the end of the last. Shape `(batch_count + 1,)`.
        process_count: The number of data-parallel processes.
        accumulation_steps: The number of batches that each process accumulates in one optimizer step.
    """

    indices: np.ndarray
    offsets: np.ndarray
    process_count: int = 1
    accumulation_steps: int = 1

    @classmethod
    def from_batches(
        cls, batches: Iterable[Sequence[int]], process_count: int = 1, accumulation_steps: int = 1
    ) -> Self:
        """Build the order from each batch's dataset indices, such as the output of a `BatchSampler`."""
        offsets = [0]

        def record_offset(batch: Sequence[int]) -> Sequence[int]:
            offsets.append(offsets[-1] + len(batch))
            return batch

        indices = np.fromiter(chain.from_iterable(map(record_offset, batches)), np.int64)
        return cls(indices, np.array(offsets, np.int64), process_count, accumulation_steps)

    @classmethod
    def from_indices(cls, indices: np.ndarray, batch_size: int, process_count: int, accumulation_steps: int) -> Self:
        """Split `indices` into batches of `batch_size` rows a process. The last ones are filled from the start."""
        global_batch_size = batch_size * process_count
        visit_count = len(indices) + (-len(indices) % global_batch_size if process_count > 1 else 0)
        offsets = np.append(np.arange(0, visit_count, batch_size), visit_count)
        indices = indices if visit_count == len(indices) else np.resize(indices, visit_count)
        return cls(indices, offsets, process_count, accumulation_steps)

    @property
    def batch_count(self) -> int:
        return len(self.offsets) - 1

    @property
    def batches_per_step(self) -> int:
        return self.process_count * self.accumulation_steps

    @property
    def step_count(self) -> int:
        return -(-self.batch_count // self.batches_per_step)

    @property
    def has_uniform_batches(self) -> bool:
        """Whether all batches have one size, and all steps one number of batches."""
        sizes = np.diff(self.offsets)
        return self.batch_count % self.batches_per_step == 0 and bool((sizes == sizes[0]).all())

    def get_batch(self, batch_index: int) -> np.ndarray:
        """Return the dataset indices of one batch."""
        return self.indices[self.offsets[batch_index] : self.offsets[batch_index + 1]]

    def count_step_rows(self, step_index: int) -> int:
        """Return the number of rows in one step, over all processes."""
        start, stop = step_index * self.batches_per_step, (step_index + 1) * self.batches_per_step
        return self.offsets.item(min(stop, self.batch_count)) - self.offsets.item(start)

    def slice_steps(self, start: int, stop: int) -> Self:
        """Return the batches of the steps from `start` up to, but not including, `stop`."""
        offsets = self.offsets[min(start * self.batches_per_step, self.batch_count) : stop * self.batches_per_step + 1]
        indices = self.indices[offsets[0] : offsets[-1]]
        return type(self)(indices, offsets - offsets[0], self.process_count, self.accumulation_steps)

    def get_batch_numbers(self) -> np.ndarray:
        """Return the batch of each entry of `indices`."""
        return np.repeat(np.arange(self.batch_count), np.diff(self.offsets))
