"""Turn a column of labels, as written, into class IDs, sets of class IDs, or numbers."""

import ast
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from hf_dihcl.data.arguments import Task
from hf_dihcl.data.tables import format_cell

# "None" and "NA" can name a class, so they are missing only among numbers.
MISSING_LABELS = {"", "nan", "null", "#n/a", "#value!", "#div/0!", "#ref!", "#name?", "#num!"}
MISSING_NUMBERS = MISSING_LABELS | {"na", "n/a", "none", "-"}
# With more distinct values than this, a column may hold something other than classes.
MAX_EVIDENT_CLASS_COUNT = 20
INTEGER_PATTERN = re.compile(r"(-?(?:0|[1-9]\d*))(?:\.0+)?", re.ASCII)
NUMBER_PATTERN = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?|[-+]?(?i:inf|infinity)")
SEPARATOR_PATTERN = re.compile(r"\s*[,;|]\s*")


@dataclass
class Labels:
    """Encoded labels.

    Attributes:
        values: For each row a class ID, a list of them or a number. None if the row is unlabelled.
        class_names: The classes, in order of ID.
        merged_spellings: The other spellings of each class that has any.
    """

    values: list[Any]
    class_names: list[str] = field(default_factory=list)
    merged_spellings: dict[str, list[str]] = field(default_factory=dict)


def normalize_label(cell: Any) -> str:
    """Return a label as text in NFC, with single spaces between its words."""
    return " ".join(unicodedata.normalize("NFC", format_cell(cell)).split())


def infer_label_task(cells: Sequence[Any]) -> Task:
    """Return whether `cells` are single classes, sets of classes, or numbers to predict.

    Raises:
        ValueError: The cells could be several of these, or are none.
    """
    if any(isinstance(cell, list) for cell in cells):
        return Task.MULTI_LABEL
    counts = Counter(map(format_cell, cells))
    labels = {label for label in map(normalize_label, counts) if label.lower() not in MISSING_NUMBERS}
    numbers = [label for label in labels if NUMBER_PATTERN.fullmatch(label)]
    are_mostly_distinct = len(labels) > max(MAX_EVIDENT_CLASS_COUNT, counts.total() / 2)
    if len(numbers) > 0.8 * len(labels):
        fraction_count = sum(not re.fullmatch(r"[-+]?\d+(\.0+)?", number) for number in numbers)
        if are_mostly_distinct or fraction_count > counts.total() / 2:
            return Task.REGRESSION
        if fraction_count <= MAX_EVIDENT_CLASS_COUNT:
            return Task.TEXT_CLASSIFICATION
        if any(f"{number}0" in labels for number in numbers if "." in number):
            raise ValueError("its labels may be codes or numbers. Set --task text-classification or regression.")
        return Task.REGRESSION
    combinations = [parts for label in labels if len(parts := SEPARATOR_PATTERN.split(label)) > 1]
    if labels and all(_parse_list(label) is not None for label in labels) or any(map(labels.issuperset, combinations)):
        return Task.MULTI_LABEL
    if are_mostly_distinct:
        raise ValueError(
            f"{counts.total():,} rows have {len(labels):,} different labels, such as {min(labels)[:40]!r}. Set "
            "--label_column_name to another column, or --task text-classification if each is a class."
        )
    return Task.TEXT_CLASSIFICATION


def encode_classes(cells: Sequence[Any], keep_case: bool = False) -> Labels:
    """Give labels that differ only in spacing, case or Unicode form one class, under their commonest spelling."""
    texts = list(map(format_cell, cells))
    counts = Counter(texts)
    spellings = {text: label for text in counts if (label := normalize_label(text)).lower() not in MISSING_LABELS}
    are_integers = all(map(INTEGER_PATTERN.fullmatch, spellings.values()))
    if are_integers:
        numbers = {text: int(label.partition(".")[0]) for text, label in spellings.items()}
        # -1 marks unlabelled rows, unless it is part of a scale such as -1, 0, 1 or -2 to 2.
        is_marker = min(numbers.values(), default=0) == -1 and max(numbers.values()) > 1
        spellings = {text: str(number) for text, number in numbers.items() if not (is_marker and number == -1)}
    groups = defaultdict[str, Counter[str]](Counter)
    get_key = str if keep_case else str.casefold
    for text, spelling in spellings.items():
        groups[get_key(spelling)][spelling] += counts[text]
    names = {key: max(sorted(group), key=group.__getitem__) for key, group in groups.items()}
    class_names = sorted(names.values(), key=int) if are_integers else sorted(names.values())
    id_by_name = {name: index for index, name in enumerate(class_names)}
    id_by_text = {text: id_by_name[names[get_key(spelling)]] for text, spelling in spellings.items()}
    merged = {names[key]: sorted(group.keys() - {names[key]}) for key, group in groups.items() if len(group) > 1}
    return Labels(list(map(id_by_text.get, texts)), class_names, merged)


def encode_class_sets(cells: Sequence[Any], keep_case: bool = False) -> Labels:
    """Encode lists of labels, vectors of 0 and 1, or labels that are separated by commas, semicolons or bars."""

    def split_cell(cell: Any) -> list[Any] | None:
        if isinstance(cell, list):
            return cell
        if (label := normalize_label(cell)).lower() in MISSING_LABELS:
            return None
        return SEPARATOR_PATTERN.split(label) if (items := _parse_list(label)) is None else items

    lists = list(map(split_cell, cells))
    vectors = [items for items in lists if items is not None]
    if len(widths := set(map(len, vectors))) == 1 and all(item in (0, 1) for items in vectors for item in items):
        values = [items and [index for index, item in enumerate(items) if item] for items in lists]
        return Labels(values, list(map(str, range(widths.pop()))))
    labels = encode_classes([item for items in vectors for item in items], keep_case)
    ids = iter(labels.values)
    labels.values = [items and sorted({next(ids) for _ in items} - {None}) for items in lists]
    return labels


def encode_numbers(cells: Sequence[Any], describe_row: Callable[[int], str]) -> Labels:
    """Parse the targets of a regression. A comma is a decimal mark only where no other reading fits.

    Raises:
        ValueError: A cell is not a number, or is ambiguous. `describe_row` names its index.
    """
    texts = [unicodedata.normalize("NFKC", format_cell(cell)).strip().replace("\N{MINUS SIGN}", "-") for cell in cells]
    has_decimal_comma = not any("." in text for text in texts) and any(
        "," in text and not re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+", text) for text in texts
    )
    values: list[float | None] = []
    for index, text in enumerate(texts):
        if text.lower() in MISSING_NUMBERS:
            values.append(None)
        elif NUMBER_PATTERN.fullmatch(text) and (has_decimal_comma or "," not in text):
            values.append(number if math.isfinite(number := float(text.replace(",", "."))) else None)
        else:
            raise ValueError(
                f"{describe_row(index)} has the label {text[:40]!r} among numbers. Write it like 1234.5, or set --task "
                "text-classification."
            )
    return Labels(values)


def _parse_list(text: str) -> list[Any] | None:
    """Parse a list that JSON or pandas wrote into a cell."""
    if text.startswith("["):
        with suppress(ValueError, SyntaxError, TypeError):
            # NumPy writes no commas, and Python would join the adjacent strings.
            items = ast.literal_eval(text.replace("' '", "', '"))
            return items if isinstance(items, list) else None
    return None
