"""Map the rows that a trainer trains on back to the dataset that the user passed, if it filters or shuffles that."""

from typing import Any

import datasets
import numpy as np
from torch.utils.data import Subset

from hf_dihcl.checkpoint.fingerprint import compute_fingerprint, is_stream
from hf_dihcl.checkpoint.table import SourceRows

INDEX_COLUMN = "_dihcl_source_index"


def may_transform_dataset(trainer_class: type, mixin: type) -> bool:
    """Return whether a constructor that runs after that of `mixin` is neither transformers' nor ours."""
    bases = trainer_class.__mro__[trainer_class.__mro__.index(mixin) :]
    packages = {base.__module__.partition(".")[0] for base in bases if "__init__" in vars(base)}
    return not packages <= {"builtins", "hf_dihcl", "transformers"}


def add_index_column(dataset: Any, indices: np.ndarray | None = None) -> Any:
    """Return `dataset` with a column of `indices` or its own, if it is a `datasets.Dataset` without a transform."""
    if not isinstance(dataset, datasets.Dataset) or dataset.format["type"] == "custom":
        return dataset
    return dataset.add_column(INDEX_COLUMN, np.arange(len(dataset)) if indices is None else indices)


def has_index_column(dataset: Any) -> bool:
    """Return whether `dataset` has the column of `add_index_column`."""
    return isinstance(dataset, datasets.Dataset) and INDEX_COLUMN in dataset.column_names


def resolve_source_rows(source: Any, indexed: Any, processed: Any, is_packed: bool) -> tuple[Any, SourceRows]:
    """Find out what a trainer's constructor did to its dataset.

    Args:
        source: The dataset that the user passed.
        indexed: The result of `add_index_column`, which the constructor was given.
        processed: The trainer's `train_dataset` afterwards.
        is_packed: Whether the trainer was asked to pack rows.

    Returns:
        The dataset to train on, without the index column, and the origin of its rows.
    """
    if processed is indexed or source is None or is_stream(source) or is_stream(processed):
        return source if processed is indexed else processed, SourceRows()
    indices = None
    if has_index_column(processed):
        indices = processed.with_format("numpy", columns=[INDEX_COLUMN])[INDEX_COLUMN][:]
        processed = processed.remove_columns(INDEX_COLUMN)
    elif isinstance(processed, Subset) and processed.dataset is indexed:
        indices = np.asarray(processed.indices, np.int64)
        processed = Subset(source, processed.indices)
    elif isinstance(source, list | tuple) and isinstance(processed, list | tuple):
        index_by_id = {id(row): index for index, row in enumerate(source)}
        indices = np.array([index_by_id.get(id(row), -1) for row in processed], np.int64)

    if is_packed:
        return processed, SourceRows(unit="pack")
    if indices is None or indices.ndim != 1 or indices.dtype.kind != "i" or (indices < 0).any():
        return processed, SourceRows() if len(processed) == len(source) else SourceRows(unit="processed row")
    if np.array_equal(indices, np.arange(len(source))):
        return processed, SourceRows()
    return processed, SourceRows(indices=indices, fingerprint=compute_fingerprint(source))
