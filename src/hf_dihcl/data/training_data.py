"""The rows of a task by split, each with its origin, and the rows that were left out."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, compress
from pathlib import Path
from typing import Any

import numpy as np

from hf_dihcl.data.arguments import DEFAULT_VALIDATION_FRACTION, DataArguments, Task
from hf_dihcl.data.source_record import Source, SourceRecord

# Columns of equal length: `source_index`, `row_number`, and one for each role.
type Rows = dict[str, list[Any]]
MAX_LISTED_COUNT = 6


def select_rows(rows: Rows, indices: Sequence[int]) -> Rows:
    """Return the rows at `indices`."""
    return {name: [column[index] for index in indices] for name, column in rows.items()}


def format_items(items: Sequence[str], total_count: int | None = None) -> str:
    """Join the first few of `items`, and count the rest of `total_count`."""
    omitted_count = (total_count or len(items)) - MAX_LISTED_COUNT
    return ", ".join(items[:MAX_LISTED_COUNT]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")


@dataclass
class TrainingData:
    """Rows that keep their origin through every filter and split.

    Attributes:
        task: What the rows train.
        columns: The name in the source of each role.
        unused_columns: The names of the other columns.
        sources: What `source_index` refers to.
        image_paths: For each source that is a directory of images, what `row_number` refers to.
        is_plain_text: For each source, whether its rows are the lines of one text.
        splits: The rows of `train` and, if there are any, `validation` and `test`.
        id_column: The name of the column that the training rows have as `id`, if any.
        task_names: If several named sources are mixed, the name that each of `sources` belongs to.
        class_names: The classes, in order of ID.
        left_out: The source index and row number of each row that was left out, by reason.
        notes: Other facts for the summary.
    """

    task: Task
    columns: dict[str, str]
    unused_columns: list[str]
    sources: list[Source]
    image_paths: list[list[str] | None]
    is_plain_text: list[bool]
    splits: dict[str, Rows]
    id_column: str | None = None
    task_names: list[str] = field(default_factory=list)
    class_names: list[str] = field(default_factory=list)
    left_out: dict[str, list[tuple[int, int]]] = field(default_factory=lambda: defaultdict(list))
    notes: list[str] = field(default_factory=list)

    def count_rows(self, split: str) -> int:
        """Return the number of rows in `split`."""
        return len(self.splits[split]["row_number"])

    def describe_row(self, source_index: int, row_number: int) -> str:
        """Return where the user finds a row."""
        source, paths = self.sources[source_index], self.image_paths[source_index]
        prefix = f"{source.split or Path(source.location).name}{'/' if paths else ' '}" * (len(self.sources) > 1)
        return prefix + (paths[row_number - 1] if paths else f"row {row_number}")

    def leave_out(self, split: str, reasons: Sequence[str | None]) -> None:
        """Remove each row of `split` that has a reason, and the split if it is then empty.

        Raises:
            ValueError: No training row remains.
        """
        rows = self.splits[split]
        for reason, source_index, row_number in zip(reasons, rows["source_index"], rows["row_number"], strict=True):
            if reason:
                self.left_out[reason].append((source_index, row_number))
        if any(reasons):
            self.splits[split] = select_rows(rows, [index for index, reason in enumerate(reasons) if not reason])
        if not self.count_rows(split):
            if split == "train":
                causes = "".join(f" Left out: {line}." for line in self._format_left_out())
                raise ValueError(f"{self.sources[0].location} has no rows to train on.{causes}")
            del self.splits[split]

    def hold_out(self, args: DataArguments, needs_validation: bool) -> None:
        """Make a validation split if one is needed, and apply the limits on rows. No seed changes the result.

        Args:
            args: The fraction to hold out, and the limits.
            needs_validation: Whether a metric may influence the run, which that of a test split must not.

        Raises:
            ValueError: A validation split is needed, but nothing can be held out.
        """
        fraction, is_eligible = args.train_val_split, np.ones(self.count_rows("train"), bool)
        if fraction is None and not args.validation_file:
            is_eligible = ~self._has_source_split(["validation"] if needs_validation else ["validation", "test"])
            fraction = DEFAULT_VALIDATION_FRACTION * is_eligible.any()
        if fraction:
            rows = self.splits["train"]
            is_held_out = self._exclude_trained_texts(self._select_held_out(fraction) & is_eligible)
            self.splits["train"] = select_rows(rows, np.flatnonzero(~is_held_out).tolist())
            if is_held_out.any():
                given_rows = {} if is_eligible.all() else self.splits.get("validation", {})
                held_out_rows = select_rows(rows, np.flatnonzero(is_held_out).tolist())
                self.splits["validation"] = {x: [*held_out_rows[x], *given_rows.get(x, [])] for x in held_out_rows}
        if needs_validation and "validation" not in self.splits:
            raise ValueError(
                f"Evaluating during training or comparing runs needs a validation split, but --train_val_split "
                f"{fraction} holds out no rows. The test split is never used for that."
            )
        for name, rows in self.splits.items():
            row_count, limit = (
                self.count_rows(name),
                args.max_train_samples if name == "train" else args.max_eval_samples,
            )
            if limit and limit < row_count:
                is_one_text = self.task == Task.CAUSAL_LM and not self.task_names
                order = np.arange(limit) if is_one_text else np.random.default_rng(0).permutation(row_count)
                self.splits[name] = select_rows(rows, order[:limit].tolist())
        self.splits = {name: self.splits[name] for name in ("train", "validation", "test") if name in self.splits}

    def _has_source_split(self, names: list[str]) -> np.ndarray:
        """Return whether the source of each training row has one of the splits `names`."""
        task_names = np.array(self.task_names or [""] * len(self.sources))
        indices = list({index for name in names for index in self.splits.get(name, {}).get("source_index", ())})
        return np.isin(task_names, task_names[indices])[self.splits["train"]["source_index"]]

    def _select_held_out(self, fraction: float) -> np.ndarray:
        """Return a mask: the end of a language model's text, or a sample that takes `fraction` of each class."""
        row_count = self.count_rows("train")
        held_out_count = min(math.ceil(round(fraction * row_count, 6)), row_count - 1)
        if self.task == Task.CAUSAL_LM and self.task_names:
            sources = np.array(self.splits["train"]["source_index"])
            counts = np.bincount(sources)
            held_out_counts = np.minimum(np.ceil(np.round(fraction * counts, 6)), counts - 1)
            return np.arange(row_count) >= (counts.cumsum() - held_out_counts)[sources]
        if self.task == Task.CAUSAL_LM:
            return np.arange(row_count) >= row_count - held_out_count
        has_classes = self.task in (Task.IMAGE_CLASSIFICATION, Task.TEXT_CLASSIFICATION)
        classes = np.array(self.splits["train"]["label"]) if has_classes else np.zeros(row_count, int)
        order = np.lexsort((np.random.default_rng(0).random(row_count), self._get_task_indices(), classes))
        candidates = order[np.bincount(classes)[classes[order]] > 1]  # a class's only row is trained on
        held_out_count = min(held_out_count, math.ceil(fraction * len(candidates)))
        positions = (np.arange(held_out_count) + 0.5) * len(candidates) / max(held_out_count, 1)
        return np.isin(np.arange(row_count), candidates[positions.astype(int)])

    def _exclude_trained_texts(self, is_held_out: np.ndarray) -> np.ndarray:
        """Return the mask without the rows whose text is also trained on, unless that would leave no row."""
        rows = self.splits["train"]
        texts = list(zip(*(rows[role] for role in ("text", "text_pair", "prompt") if role in rows), strict=True))
        if not texts:
            return is_held_out
        trained_texts = set(compress(texts, ~is_held_out))
        is_unseen = is_held_out.copy()
        is_unseen[is_held_out] = [text not in trained_texts for text in compress(texts, is_held_out)]
        if is_held_out.any() and not is_unseen.any():
            self.notes.append("every held-out text is also trained on, so the validation figures are optimistic")
        return is_unseen if is_unseen.any() else is_held_out

    def _get_task_indices(self) -> np.ndarray:
        return np.array(self.splits["train"]["source_index"]) * bool(self.task_names)

    def get_row_tasks(self) -> list[str]:
        """Return the name of each training row's source."""
        return [self.task_names[index] for index in self.splits["train"]["source_index"]]

    def reorder_classes(self, class_names: list[str], new_ids: list[int]) -> None:
        """Replace the classes, and each class ID `i` with `new_ids[i]`."""
        self.class_names = class_names
        for rows in self.splits.values():
            rows["label"] = [
                [new_ids[item] for item in label] if isinstance(label, list) else new_ids[label]
                for label in rows["label"]
            ]

    def build_source_record(self) -> SourceRecord:
        """Return the record of the training split."""
        rows, is_directory = self.splits["train"], self.image_paths[0] is not None
        origins = zip(rows["source_index"], rows["row_number"], strict=True)
        return SourceRecord(
            task=self.task.value,
            columns={} if is_directory else self.columns,
            class_names=self.class_names,
            sources=self.sources[: max(rows["source_index"]) + 1],
            source_indices=rows["source_index"],
            row_numbers=rows["row_number"],
            end_row_numbers=rows.get("end_row_number"),
            image_paths=[(self.image_paths[index] or [])[number - 1] for index, number in origins]
            if is_directory
            else None,
        )

    def summarize(self) -> list[tuple[str, str]]:
        """Return what was understood, as pairs of a heading and a line."""
        source, unit = self.sources[0], "Blocks" if "end_row_number" in self.splits["train"] else "Rows"
        location = os.path.relpath(source.location) if source.location.startswith(os.getcwd()) else source.location
        lines = [("Job", self.task.value), ("Data", location + (f", sheet {source.sheet!r}" if source.sheet else ""))]
        if self.task_names:
            lines[1] = (
                "Data",
                format_items([f"{name} ({count:,})" for name, count in Counter(self.get_row_tasks()).items()]),
            )
        if self.image_paths[0] is None:
            unused = f" (not used: {format_items(self.unused_columns)})" if self.unused_columns else ""
            lines.append(("Columns", ", ".join(f"{role} = {name!r}" for role, name in self.columns.items()) + unused))
        lines.append((unit, ", ".join(f"{self.count_rows(name):,} {name}" for name in self.splits)))
        labels = list(chain.from_iterable(rows.get("label", []) for rows in self.splits.values()))
        if self.task == Task.REGRESSION:
            lines.append(("Targets", f"{min(labels):g} to {max(labels):g}"))
        elif labels:
            counts = Counter(chain.from_iterable(labels) if self.task == Task.MULTI_LABEL else labels)
            classes = [f"{name} ({counts[index]:,})" for index, name in enumerate(self.class_names)]
            lines.append(("Classes", f"{len(classes):,}: {format_items(classes)}"))
        lines += [("Left out", line) for line in self._format_left_out()]
        return lines + [("Note", note) for note in self.notes]

    def _format_left_out(self) -> list[str]:
        return [
            f"{len(origins):,} {'rows' if len(origins) > 1 else 'row'}, because {reason}: "
            + format_items([self.describe_row(*origin) for origin in origins[:MAX_LISTED_COUNT]], len(origins))
            for reason, origins in self.left_out.items()
        ]
