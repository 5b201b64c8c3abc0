"""Give a dataset's and a collator's random draws a seed for each batch, so that a resumed run repeats them."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import Any

from torch.utils.data import Dataset

from hf_dihcl.checkpoint.row_hasher import fetch_rows
from hf_dihcl.utils.random_state import hash_random_state, preserve_random_state, seed_random_state


def draws_random_numbers(dataset: Any, collator: Callable[[Any], Any], batch_size: int) -> bool:
    """Return whether loading a batch draws from a global generator."""
    with preserve_random_state():
        initial_state = hash_random_state()
        rows = fetch_rows(dataset, list(range(min(len(dataset), batch_size))))
        collator(list(map(copy, rows)) if isinstance(rows, list) else rows)  # a collator may change its rows
        return hash_random_state() != initial_state


@dataclass
class SeededBatches(Dataset):
    """Maps a batch's entropy and indices to the collated batch. Other attributes are those of `dataset`."""

    dataset: Any
    collator: Callable[[Any], Any]

    def __getitems__(self, request: tuple[list[int], list[int]]) -> Any:
        entropy, indices = request
        with seed_random_state(entropy):
            return self.collator(fetch_rows(self.dataset, indices))

    def __getattr__(self, name: str) -> Any:
        if name == "dataset":  # while it is unpickled
            raise AttributeError(name)
        return getattr(self.dataset, name)


def return_unchanged(batch: Any) -> Any:
    return batch
