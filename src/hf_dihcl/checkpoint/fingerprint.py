"""Decide whether a dataset is the one that a stored state belongs to."""

import hashlib
import json
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import PurePath
from typing import Any, Self

import numpy as np
lazy import torch
lazy from datasets import Dataset

from hf_dihcl.utils.state import StateDict
lazy from hf_dihcl.checkpoint.arrow_digests import compute_column_digests
lazy from hf_dihcl.utils.random_state import preserve_random_state

SAMPLE_SIZE = 64
# A dataset is hashed whole if it is small, or if the run reaches this fraction of its rows.
MAX_SMALL_ROW_COUNT, MIN_REACHED_FRACTION = 1000, 0.5


@dataclass(frozen=True)
class Fingerprint:
    """Identifies a dataset.

    Attributes:
        row_count: The number of rows, or None for a stream.
        sample_digests: A digest of each column over `SAMPLE_SIZE` rows. Every format stores these.
        column_digests: A digest of each column over all rows. Only Arrow datasets have these, from format 3. A run
            that has reached few of the rows stores none.
    """

    row_count: int | None
    sample_digests: dict[str, str]
    column_digests: Mapping[str, str] = field(default_factory=dict)

    def state_dict(self) -> StateDict:
        return vars(self) | {"column_digests": dict(self.column_digests)}

    def remove_column_digests(self) -> Self:
        """Return a copy that can be stored and compared without reading every row."""
        return replace(self, column_digests={})


class _LazyColumnDigests(Mapping[str, str]):
    """The result of `compute_column_digests`, which reads the whole dataset only when a digest is needed."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, name: str) -> str:
        return self._digests[name]

    def __contains__(self, name: object) -> bool:
        return name in self._dataset.column_names

    def __iter__(self) -> Iterator[str]:
        return iter(self._dataset.column_names)

    def __len__(self) -> int:
        return len(self._dataset.column_names)

    @cached_property
    def _digests(self) -> dict[str, str]:
        return compute_column_digests(self._dataset)


def is_stream(dataset: Any) -> bool:
    """Return whether `dataset` can only be iterated."""
    # The report checks datasets too, and must not import torch for it.
    is_iterable = "torch" in sys.modules and isinstance(dataset, torch.utils.data.IterableDataset)
    return is_iterable or not hasattr(dataset, "__len__")


def is_run_short(row_count: int, visit_count: float) -> bool:
    """Return whether `visit_count` visits are too few to justify hashing all `row_count` rows."""
    return row_count > max(visit_count / MIN_REACHED_FRACTION, MAX_SMALL_ROW_COUNT)


def get_sample_indices(row_count: int) -> list[int]:
    """Return up to `SAMPLE_SIZE` evenly spaced indices."""
    return np.unique(np.linspace(0, row_count - 1, SAMPLE_SIZE).astype(int)).tolist() if row_count else []


def compute_fingerprint(dataset: Any) -> Fingerprint:
    """Return the fingerprint of `dataset`, without the columns whose values differ between two reads."""
    row_count = None if is_stream(dataset) else len(dataset)
    indices = get_sample_indices(row_count or 0)
    if isinstance(dataset, Dataset):
        rows = dataset.with_format("arrow")[indices].to_pylist()
        return Fingerprint(row_count, _compute_sample_digests(rows), _LazyColumnDigests(dataset))

    def read_rows() -> list[Any]:
        return list(islice(dataset, SAMPLE_SIZE)) if row_count is None else [dataset[index] for index in indices]

    with preserve_random_state():
        first, second = _compute_sample_digests(read_rows()), _compute_sample_digests(read_rows())
    return Fingerprint(row_count, {name: digest for name, digest in first.items() if second.get(name) == digest})


def have_disjoint_columns(stored: Fingerprint, actual: Fingerprint) -> bool:
    """Return whether both fingerprints have columns, and none has the same name or values in both."""
    old, new = stored.sample_digests, actual.sample_digests
    return bool(old and new) and old.keys().isdisjoint(new) and set(old.values()).isdisjoint(new.values())


def describe_difference(stored: Fingerprint, actual: Fingerprint) -> str | None:
    """Complete the sentence "The stored data had ...", or return None if no size or shared column differs."""
    if stored.row_count != actual.row_count:
        return ", not ".join(
            "a stream" if each.row_count is None else f"{each.row_count:,} rows" for each in (stored, actual)
        )
    pairs = (stored.sample_digests, actual.sample_digests), (stored.column_digests, actual.column_digests)
    changed_names = {name for old, new in pairs for name in old.keys() & new.keys() if old[name] != new[name]}
    return f"other values in {sorted(changed_names)}" if changed_names else None


def _compute_sample_digests(rows: list[Any]) -> dict[str, str]:
    """Stored fingerprints are compared with this result, so it must never change."""
    mappings = [
        row if isinstance(row, Mapping) else dict(enumerate(row if isinstance(row, tuple) else [row])) for row in rows
    ]
    names = mappings[0] if mappings else ()
    columns = {str(name): [_convert_to_json(row.get(name)) for row in mappings] for name in names}
    return {name: hashlib.sha256(json.dumps(column).encode()).hexdigest()[:16] for name, column in columns.items()}


def _convert_to_json(value: Any) -> Any:
    """Return the content of `value` in a form that depends on neither the process nor the location of a file."""
    if type(value) is list and set(map(type, value)) <= {int, float}:
        return value
    if isinstance(value, Mapping):
        if value.keys() == {"bytes", "path"}:
            return _convert_to_json(value["bytes"] or PurePath(value["path"] or "").name)
        return {str(name): _convert_to_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_json(item) for item in value]
    if isinstance(value, torch.Tensor):
        value = value.detach().to("cpu", torch.float64).numpy()
    if hasattr(value, "tobytes"):
        value = value.tobytes()
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    return value if isinstance(value, str | int | float | None) else type(value).__name__
