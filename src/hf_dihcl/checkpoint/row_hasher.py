"""Compute one checksum per row of a dataset that is not Arrow data."""

import marshal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from itertools import repeat
from pathlib import PurePath
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest
lazy import torch

# The latest version whose output does not depend on reference counts or string interning.
MARSHAL_VERSION = 2
MAX_STACKED_ELEMENT_COUNT = 2**22
MARSHALLED_TYPES = frozenset([int, float, str, bytes, bool, list, type(None)])


@dataclass
class RowHasher:
    """A picklable function from fetched rows to their checksums over `columns`."""

    columns: list[str]

    def __call__(self, rows: Any, stacks: Mapping[str, Any] = frozendict()) -> np.ndarray:
        """Return a `uint32` array of shape `(row_count,)`, for a list of rows or a dict of batched columns.

        `stacks` holds the result of `torch.stack` for any columns of tensors that were stacked already.
        """
        if _has_tensor_columns(rows) and rows.keys() >= set(self.columns):
            checksums = [0] * len(next(iter(rows.values())))
            for name in self.columns:
                checksums = _hash_stack(rows[name], checksums)
        else:
            values_by_row = list(map(get_row_columns, split_rows(rows)))
            checksums = [0] * len(values_by_row)
            for name in self.columns:
                checksums = _hash_column([values.get(name) for values in values_by_row], checksums, stacks.get(name))
        return np.array(checksums, np.uint64).astype(np.uint32)


def _has_tensor_columns(rows: Any) -> bool:
    """Return whether `rows` is a dict of tensors of one length."""
    if not (isinstance(rows, Mapping) and all(type(x) is torch.Tensor and x.ndim for x in rows.values())):
        return False
    return len(set(map(len, rows.values()))) == 1


def _hash_stack(stack: torch.Tensor, seeds: list[int]) -> list[int]:
    """Return `hash_value` of each entry along the first axis."""
    with suppress(RuntimeError, TypeError, ValueError):  # as in `_hash_column`
        values = stack.contiguous().numpy()
        if values.ndim == 1:
            return _hash_column(values.tolist(), seeds)
        return list(map(xxh3_64_intdigest, values, seeds, strict=True))
    return list(map(hash_value, stack, seeds, strict=True))


def _hash_column(values: list[Any], seeds: list[int], stack: torch.Tensor | None = None) -> list[int]:
    """Return `hash_value` of each value, faster where all are numbers, lists or small tensors."""
    types = set(map(type, values))
    # Any of these errors means that a value needs one of the conversions of `hash_value`.
    with suppress(RuntimeError, TypeError, ValueError):
        if types <= MARSHALLED_TYPES:
            contents = map(marshal.dumps, values, repeat(MARSHAL_VERSION), strict=False)
            return list(map(xxh3_64_intdigest, contents, seeds, strict=True))
        is_small = types == {torch.Tensor} and values[0].numel() * len(values) <= MAX_STACKED_ELEMENT_COUNT
        if is_small and len({value.dtype for value in values}) == 1:
            return _hash_stack(torch.stack(values) if stack is None else stack, seeds)
    return list(map(hash_value, values, seeds, strict=True))


def fetch_rows(dataset: Any, indices: list[int]) -> Any:
    """Read rows as a `DataLoader` does."""
    fetch = getattr(dataset, "__getitems__", None)
    return fetch(indices) if fetch else [dataset[index] for index in indices]


def split_rows(rows: Any) -> Sequence[Any]:
    """Return one item per row, also where `__getitems__` returned a dict or tuple of batched columns."""
    if isinstance(rows, Mapping):
        columns = {name: column for name, column in rows.items() if isinstance(column, list) or _is_batched(column)}
        return [dict(zip(columns, values, strict=False)) for values in zip(*columns.values(), strict=False)]
    if isinstance(rows, tuple) and all(map(_is_batched, rows)):
        return list(zip(*rows, strict=False))
    return rows if isinstance(rows, Sequence) or _is_batched(rows) else []


def _is_batched(column: Any) -> bool:
    return getattr(column, "ndim", 0) > 0


def get_row_columns(row: Any) -> Mapping[Any, Any]:
    """Return the values of a row by column name. The names in a tuple are its positions."""
    if type(row) is dict or isinstance(row, Mapping):
        return row
    if isinstance(row, tuple):
        return {str(position): value for position, value in enumerate(row)}
    if is_dataclass(row):
        return {each.name: getattr(row, each.name, None) for each in fields(row)}
    return {} if row is None else {"0": row}


def hash_value(value: Any, seed: int = 0) -> int:
    """Return a 64-bit hash of the content of `value`. An object with no known content counts as its type."""
    if type(value) in MARSHALLED_TYPES:
        try:
            return xxh3_64_intdigest(marshal.dumps(value, MARSHAL_VERSION), seed)
        except ValueError:  # a list that contains other objects
            pass
    if isinstance(value, torch.Tensor):
        if not value.ndim:
            return hash_value(value.item(), seed)
        try:
            value = value.numpy(force=True)
        except TypeError:  # sparse, or of a dtype that NumPy lacks
            value = value.detach().to_dense().float().numpy(force=True)
    if isinstance(value, np.ndarray | np.generic):
        if value.ndim and not value.dtype.hasobject:
            return xxh3_64_intdigest(value.tobytes(), seed)
        return hash_value(value.tolist(), seed)
    if isinstance(value, Mapping) or is_dataclass(value):
        value = sorted(get_row_columns(value).items(), key=lambda item: str(item[0]))
    if isinstance(value, list | tuple):
        for item in value:
            seed = hash_value(item, seed)
        return hash_value(len(value), seed)
    if hasattr(value, "tobytes"):
        return xxh3_64_intdigest(value.tobytes(), seed)
    if isinstance(value, PurePath):
        return hash_value(value.name, seed)
    return hash_value(repr(value) if isinstance(value, int | float | str) else type(value).__name__, seed)
