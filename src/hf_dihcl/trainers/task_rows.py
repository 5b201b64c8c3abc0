"""The order of one task's rows under a mixture, and the rows that are held out to measure its progress."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from hf_dihcl.checkpoint.fingerprint import compute_fingerprint
from hf_dihcl.checkpoint.row_hasher import RowHasher, fetch_rows
from hf_dihcl.trainers.ordering import RowOrdering
from hf_dihcl.trainers.task_loader import iterate_stream_passes
from hf_dihcl.utils.random_state import seed_random_state

STREAM_CHUNK_SIZE = 32


class IndexedRows:
    """A map-style task, as an endless sequence of passes over its rows, apart from the held-out ones.

    Those are `probe_size` rows, but at most one in `divisor`.
    """

    def __init__(self, dataset: Any, ordering: RowOrdering, seed: int, probe_size: int, divisor: int) -> None:
        self.dataset, self.ordering, self.seed, self.row_count = dataset, ordering, seed, len(dataset)
        self.held_out_count = min(probe_size, self.row_count // divisor)
        self.held_out_indices = np.random.default_rng(seed).choice(self.row_count, self.held_out_count, replace=False)
        self._passes: dict[int, np.ndarray] = {}

    def read_held_out_rows(self, positions: np.ndarray) -> Any:
        return fetch_rows(self.dataset, self.held_out_indices[positions].tolist())

    def get_indices(self, positions: np.ndarray) -> np.ndarray:
        """Return the dataset index at each position. Position -1 is the first held-out row, and -2 the second."""
        indices, is_held_out = np.empty_like(positions), positions < 0
        indices[is_held_out] = self.held_out_indices[~positions[is_held_out]]
        pass_numbers, offsets = np.divmod(positions, self.row_count - self.held_out_count)
        for number in np.unique(pass_numbers[~is_held_out]).tolist():
            if number not in self._passes:
                trained_indices = np.delete(np.arange(self.row_count), self.held_out_indices)
                self._passes = {key: each for key, each in self._passes.items() if abs(key - number) == 1}
                self._passes[number] = self.ordering(trained_indices, self.seed + number)
            indices[pass_numbers == number] = self._passes[number][offsets[pass_numbers == number]]
        return indices


@dataclass
class StreamedRows(IterableDataset):
    """A streaming task, whose first rows are held out. It yields chunks of rows, each with the number of its pass."""

    dataset: Any
    seed: int
    probe_size: int
    divisor: int
    start_position: int = 0

    def __post_init__(self) -> None:
        with seed_random_state([self.seed]):
            first_rows = list(islice(self.dataset, self.probe_size * self.divisor))
        self.held_out_rows = first_rows[: len(first_rows) // self.divisor]
        self.held_out_count = len(self.held_out_rows)
        self.hasher = RowHasher(list(compute_fingerprint(self.dataset).sample_digests))  # without the random columns

    def read_held_out_rows(self, positions: np.ndarray) -> Any:
        return [self.held_out_rows[position] for position in positions]

    def __iter__(self) -> Iterator[list[tuple[int, Any]]]:
        rows = iterate_stream_passes(self.dataset, self.held_out_count)
        for position in count(0, STREAM_CHUNK_SIZE):
            # With random numbers of its own, the stream gives the same rows when it is replayed.
            with seed_random_state([self.seed, position]):
                chunk = list(islice(rows, STREAM_CHUNK_SIZE))
            if chunk := chunk[max(self.start_position - position, 0) :]:
                yield chunk
