"""Read a source into the rows of a task, and leave out those that cannot be trained on."""

import math
import unicodedata
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from hf_dihcl.data.arguments import DataArguments, Task
from hf_dihcl.data.columns import match_column, resolve_columns
from hf_dihcl.data.labels import Labels, encode_class_sets, encode_classes, encode_numbers, infer_label_task
from hf_dihcl.data.sources import SPLIT_BY_NAME, RawSplit, open_splits
from hf_dihcl.data.tables import MAX_CELL_CHARACTERS, format_cell
from hf_dihcl.data.training_data import Rows, TrainingData, format_items, select_rows

TASK_BY_ROLE = {"image": Task.IMAGE_CLASSIFICATION, "prompt": Task.PROMPT_COMPLETION, "label": Task.TEXT_CLASSIFICATION}
TEXT_ROLES = ("text", "text_pair", "prompt", "completion")
# In a shorter table, the last label may equal the sum of the others by chance.
MIN_ROW_COUNT_FOR_TOTAL = 10


def load_training_data(
    args: DataArguments, tasks: Collection[Task] = tuple(Task), id_column: str | None = None
) -> TrainingData:
    """Read the data of `args`. Nothing is held out yet.

    Args:
        args: The source and its columns.
        tasks: The tasks to infer from, unless `args.task` is set.
        id_column: A column whose cells the training rows keep, as `id`.

    Raises:
        OSError: The data cannot be opened.
        ValueError: The data is malformed or ambiguous. The message names the cause.
    """
    tasks = [Task(args.task)] if args.task else tasks
    raw_splits, task_names = (
        _open_named_sources(args) if args.sources else (_select_splits(open_splits(args), args), [])
    )
    first = raw_splits[0][1]
    if not first.row_numbers:
        raise ValueError(f"{first.source.location} has no rows.")
    columns = resolve_columns(first, args, tasks)
    data = TrainingData(
        task=next((task for role, task in TASK_BY_ROLE.items() if role in columns), Task.CAUSAL_LM),
        columns=columns,
        unused_columns=[name for name in first.column_names if name.strip() and name not in columns.values()],
        sources=[split.source for _, split in raw_splits],
        image_paths=[split.image_paths for _, split in raw_splits],
        is_plain_text=[split.is_plain_text for _, split in raw_splits],
        splits={},
        id_column=id_column,
        task_names=task_names,
    )
    if task_names and data.task == Task.IMAGE_CLASSIFICATION:
        raise ValueError("Several sources can be mixed only for text. Put the images into one directory.")
    for source_index, (name, split) in enumerate(raw_splits):
        rows = _read_rows(data, source_index, split, is_test=name == "test")
        if id_column and name == "train":
            rows["id"] = _read_ids(data, split, id_column, rows["row_number"])
        earlier_rows = data.splits.get(name, {})
        data.splits[name] = {role: earlier_rows.get(role, []) + cells for role, cells in rows.items()}
    for name, rows in list(data.splits.items()):
        data.leave_out(name, _find_unusable_rows(data, rows))
    if "label" in columns:
        _encode_labels(data, args, first.class_names.get(columns["label"]))
    trained_names = {task_names[index] for index in set(data.splits["train"]["source_index"])} if task_names else set()
    if empty_names := [name for name in task_names if name and name not in trained_names]:
        raise ValueError(f"The source {empty_names[0]!r} has no rows to train on.")
    return data


def _open_named_sources(args: DataArguments) -> tuple[list[tuple[str, RawSplit]], list[str]]:
    """Return the splits of all sources, the training splits first, and the name of each one's source."""
    entries = []
    for index, (name, location) in enumerate(args.get_named_sources().items()):
        source_args = replace(args, dataset_name=location, validation_file=None if index else args.validation_file)
        entries += [(pair, name) for pair in _select_splits(open_splits(source_args), args)]
    entries.sort(key=lambda entry: entry[0][0] != "train")
    first = entries[0][0][1]
    for (_, split), name in entries:
        if split.class_names != first.class_names:
            raise ValueError(f"The source {name!r} declares other classes than {entries[0][1]!r}.")
    return [pair for pair, _ in entries], [name for _, name in entries]


def _select_splits(splits: dict[str, RawSplit], args: DataArguments) -> list[tuple[str, RawSplit]]:
    if not set(args.train_splits) <= splits.keys():
        raise ValueError(f"--train_splits {args.train_splits} must be among the dataset's splits, {list(splits)}.")
    selected = [("train", splits.pop(name)) for name in dict.fromkeys(args.train_splits)]
    others = {SPLIT_BY_NAME.get(name): split for name, split in splits.items()}
    names = ["test"] if args.train_val_split else ["validation", "test"]
    return selected + [(name, others[name]) for name in names if name in others]


def _read_rows(data: TrainingData, source_index: int, split: RawSplit, is_test: bool) -> Rows:
    """Return the cells of each role, without the rows that have none."""
    row_count = len(split.row_numbers)
    rows: Rows = {"source_index": [source_index] * row_count, "row_number": list(split.row_numbers)}
    for role, name in data.columns.items():
        column = match_column(split, name)
        if column is None and not is_test:  # a test split may withhold its labels
            raise ValueError(f"{split.source.location} lacks the column {name!r}. It has {split.column_names}.")
        rows[role] = [None] * row_count if column is None else split.get_column(column)
    if is_test and "label" in rows and all(format_cell(cell) == "-1" for cell in rows["label"]):
        rows["label"] = [None] * row_count
    if split.is_plain_text:
        return rows
    for role in rows.keys() & TEXT_ROLES:
        for number, cell in zip(rows["row_number"], rows[role], strict=True):
            if isinstance(cell, list | dict | bytes) or (isinstance(cell, str) and len(cell) > MAX_CELL_CHARACTERS):
                raise ValueError(
                    f"{split.source.location}: in row {number}, the column {data.columns[role]!r} must hold a text of "
                    f"at most {MAX_CELL_CHARACTERS:,} characters, not a {type(cell).__name__} of length {len(cell):,}."
                )
        rows[role] = [_format_text(cell, is_exact="label" not in rows) for cell in rows[role]]
    cells_by_row = zip(*(rows[role] for role in data.columns), strict=True)
    return select_rows(rows, [index for index, cells in enumerate(cells_by_row) if not all(map(_is_blank, cells))])


def _read_ids(data: TrainingData, split: RawSplit, id_column: str, row_numbers: list[int]) -> list[str | None]:
    if data.task in (Task.IMAGE_CLASSIFICATION, Task.CAUSAL_LM):
        raise ValueError(f"--id_column {id_column} needs rows of text, but the task is {data.task}.")
    if (column := match_column(split, id_column)) is None or column in data.columns.values():
        raise ValueError(f"--id_column must be one of the columns {data.unused_columns}, not {id_column!r}.")
    cell_by_number = dict(zip(split.row_numbers, split.get_column(column), strict=True))
    return [format_cell(cell_by_number[number]) or None for number in row_numbers]


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _format_text(cell: Any, is_exact: bool) -> str:
    """A language model learns its texts exactly. Unpaired surrogates, from a cut emoji in JSON, cannot be encoded."""
    text = "" if isinstance(cell, float) and math.isnan(cell) else format_cell(cell).encode(errors="replace").decode()
    return text if is_exact else unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ").strip()


def _find_unusable_rows(data: TrainingData, rows: Rows) -> list[str | None]:
    reasons: list[str | None] = [None] * len(rows["row_number"])
    if not reasons or data.is_plain_text[rows["source_index"][0]]:
        return reasons
    if "label" in rows and "text" in rows:
        header = data.columns["text"].strip(), data.columns["label"]
        for index, cells in enumerate(zip(rows["text"], rows["label"], strict=True)):
            if cells == header:
                reasons[index] = "it repeats the header"
        if len(reasons) > MIN_ROW_COUNT_FOR_TOTAL and _ends_in_total(rows["label"]):
            reasons[-1] = "its label is the total of the others"
    for role in reversed(TEXT_ROLES):
        for index, text in enumerate(rows.get(role, [])):
            if _is_blank(text):
                reasons[index] = f"the column {data.columns[role]!r} is empty"
    return reasons


def _ends_in_total(cells: list[Any]) -> bool:
    with suppress(ValueError):
        *numbers, last = encode_numbers(cells, str).values
        terms = [number for number in numbers if number]
        return len(terms) > 2 and last is not None and math.isclose(math.fsum(terms), last, rel_tol=1e-6)
    return False


def _encode_labels(data: TrainingData, args: DataArguments, declared_names: list[str] | None) -> None:
    def concatenate_column(name: str) -> list[Any]:
        return list(chain.from_iterable(rows[name] for rows in data.splits.values()))

    def describe_row(index: int) -> str:
        return data.describe_row(concatenate_column("source_index")[index], concatenate_column("row_number")[index])

    cells = concatenate_column("label")
    has_lists = any(isinstance(cell, list) for cell in cells)
    try:
        if data.task == Task.TEXT_CLASSIFICATION:
            is_declared = declared_names and not has_lists
            data.task = Task(args.task or (data.task if is_declared else infer_label_task(cells)))
        if has_lists and data.task != Task.MULTI_LABEL:
            raise ValueError(f"the labels are lists, but {data.task} takes one label for each row.")
        if data.task == Task.REGRESSION:
            labels = encode_numbers(cells, describe_row)
        elif declared_names and has_lists == (data.task == Task.MULTI_LABEL):
            labels = Labels([None if cell == -1 else cell for cell in cells], list(declared_names))
        else:
            encode = encode_class_sets if data.task == Task.MULTI_LABEL else encode_classes
            labels = encode(cells, args.keep_label_case)
    except ValueError as error:
        raise ValueError(f"{data.sources[0].location}, column {data.columns['label']!r}: {error}") from error

    values, data.class_names = iter(labels.values), labels.class_names
    for name, rows in list(data.splits.items()):
        written_labels, rows["label"] = rows["label"], list(islice(values, len(rows["label"])))
        pairs = zip(written_labels, rows["label"], strict=True)
        data.leave_out(name, [_describe_missing_label(cell) if value is None else None for cell, value in pairs])
    if data.task != Task.REGRESSION and len(data.class_names) < 2:
        hint = " Give each class a subdirectory." * (data.image_paths[0] is not None)
        raise ValueError(f"{data.sources[0].location} must have at least two classes, not {data.class_names}.{hint}")
    if merged := [f"{other!r} as {name!r}" for name, others in labels.merged_spellings.items() for other in others]:
        data.notes.append(f"read {format_items(merged)} (see --keep_label_case)")


def _describe_missing_label(cell: Any) -> str:
    return "there is no label" if _is_blank(cell) else f"the label {format_cell(cell).strip()} means unlabelled"
