"""Split a dataset into named tasks, join tasks into one dataset, and decide whether tasks can share a batch."""

from collections.abc import Callable, Iterable, Mapping
from copy import copy
from functools import partial
from itertools import islice
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch.utils.data import ConcatDataset

from hf_dihcl.checkpoint.fingerprint import is_stream
from hf_dihcl.checkpoint.row_hasher import fetch_rows
from hf_dihcl.trainers.step_loader import is_trusted_collator
from hf_dihcl.utils.random_state import preserve_random_state

MAX_TASK_COUNT = 1000


def split_by_column(dataset: Any, column: str, names: Iterable[str] | None) -> tuple[dict[str, Any], np.ndarray | None]:
    """Return the tasks that `column` names, in order of first occurrence, and the index in `dataset` of their rows.

    Args:
        dataset: A dataset of the `datasets` library.
        column: The name of its column of task names, integers or class labels.
        names: The tasks of a stream. None: the classes of its `ClassLabel`.

    Raises:
        ValueError: The column does not name tasks.
    """
    if not isinstance(dataset, datasets.Dataset | datasets.IterableDataset):
        raise ValueError(f"task_column={column!r} needs a datasets.Dataset, not a {type(dataset).__name__}.")
    if column not in (column_names := dataset.column_names or list(next(iter(dataset), {}))):
        raise ValueError(f"task_column={column!r} is none of the dataset's columns, {column_names}.")
    class_names = getattr((dataset.features or {}).get(column), "names", None)
    format_name = partial(_format_task_name, class_names)
    if is_stream(dataset):
        if not (task_names := list(names or class_names or ())):
            raise ValueError(f"The tasks in a stream's column {column!r} are unknown. Name each one in task_prior.")
        has_name = partial(_has_name, format_name, task_names)
        return {x: dataset.filter(partial(has_name, x), input_columns=column) for x in task_names}, None
    if pa.types.is_nested((values := dataset.with_format("arrow")[column]).type):
        raise ValueError(f"task_column={column!r} must hold one name in each row, not values of type {values.type}.")
    encoded = pc.dictionary_encode(values.combine_chunks())
    if encoded.null_count or len(encoded.dictionary) > MAX_TASK_COUNT:
        raise ValueError(
            f"task_column={column!r} must name one of at most {MAX_TASK_COUNT:,} tasks in every row, but it has "
            f"{len(encoded.dictionary):,} values and {encoded.null_count:,} empty cells."
        )
    indices = np.argsort(codes := encoded.indices.to_numpy(), kind="stable")
    groups = zip(encoded.dictionary.to_pylist(), np.split(indices, np.bincount(codes).cumsum()[:-1]), strict=False)
    return {format_name(value): dataset.select(each) for value, each in groups}, indices


def _format_task_name(class_names: list[str] | None, value: Any) -> str:
    if value in (None, "") or value != value or (class_names and value < 0):
        raise ValueError(f"task_column must name a task in every row, but it has the value {value!r}.")
    return class_names[value] if class_names else str(value)


def _has_name(format_name: Callable[[Any], str], task_names: list[str], name: str, value: Any) -> bool:
    if (actual_name := format_name(value)) not in task_names:
        raise ValueError(f"task_column has the task {actual_name!r}, but task_prior names only {task_names}.")
    return actual_name == name


def concatenate_tasks(tasks: Mapping[str, Any], source_indices: np.ndarray | None) -> tuple[Any, np.ndarray]:
    """Return the rows of all tasks as one dataset, and the index in it of each row of each task in turn.

    With `source_indices`, the rows return to the order of `split_by_column`'s dataset.
    """
    parts = list(tasks.values())
    indices = np.arange(sum(map(len, parts)))
    if not all(isinstance(each, datasets.Dataset) and each.format["type"] != "custom" for each in parts):
        return ConcatDataset(parts), indices
    try:
        joined = datasets.concatenate_datasets(parts)
    except ValueError:  # a column has different types in two tasks
        return ConcatDataset(parts), indices
    if source_indices is None:
        return joined, indices
    return joined.select(np.argsort(source_indices)), source_indices


def can_mix_tasks(task_datasets: Iterable[Any], collator: Any, model: Any) -> bool:
    """Return whether no code of the user's could expect a batch to hold one task, and a mixed one collates."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    classes = (cls for cls in type(model).__mro__ if "forward" in vars(cls))
    if not (is_trusted_collator(collator) and next(classes).__module__.startswith("transformers.")):
        return False
    with preserve_random_state():
        parts = [list(islice(x, 1)) if is_stream(x) else fetch_rows(x, [0]) for x in task_datasets]
        try:
            keys = collator([copy(row) for part in parts for row in part]).keys()
            return all(isinstance(x, list) and collator(list(map(copy, x))).keys() == keys for x in parts)
        except LookupError, RuntimeError, TypeError, ValueError:
            return False
