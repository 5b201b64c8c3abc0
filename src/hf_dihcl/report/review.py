"""Choose and describe the rows that the page lists for review. `templates/review.js` reads the result."""

import math
from typing import Any

import numpy as np

from hf_dihcl.data import decisions
from hf_dihcl.data.cleaning_matching import RowMatch, StoredRows
from hf_dihcl.report.previews import build_preview, decode_token, open_stored_rows, read_row
from hf_dihcl.scores.label_issues import ISSUE_NAMES, IssueType

MAX_LISTED_ROWS, MAX_LISTED_IMAGES = 5_000, 1_000
# If not all rows fit, this many rows that are flagged `label` are listed for each one of another type.
LABEL_ISSUE_WEIGHT = 8


class RowDescriber:
    """Describes rows of a run's table, with their content if `match` is given."""

    def __init__(self, rows: StoredRows, match: RowMatch | None, tokenizer: Any) -> None:
        self.rows, self.match, self.tokenizer = rows, match, tokenizer
        if match is not None:
            self._stored_rows, self._row_numbers = open_stored_rows(match.data.rows), match.data.row_numbers

    def describe_row(self, index: int) -> dict[str, Any]:
        """Return the row's entries in the table, with None for NaN, its `origin`, and its `text` and `image`."""
        table, record = self.rows.table, self.rows.record
        row: dict[str, Any] = {name: column[index].item() for name, column in table.columns.items()}
        row = {name: _round_number(value) if isinstance(value, float) else value for name, value in row.items()}
        row |= {"issue_type": ISSUE_NAMES[row["issue_type"]], "origin": self.describe_origin(index)}
        if row.get("duplicate_of", -1) >= 0:
            conflict = ", with conflicting labels" if row["has_label_conflict"] else ""
            row["duplicate"] = f"same input as {self.describe_origin(row['duplicate_of'])}{conflict}"
        cells = read_row(self._stored_rows, data_position) if (data_position := self._get_position(index)) >= 0 else {}
        omitted_columns = set(self.match.label_columns if self.match else [])
        if record and (inputs := {name for role, name in record.columns.items() if role != "label"} & cells.keys()):
            omitted_columns = cells.keys() - inputs
        target = cells.get(record.columns.get("label") if record else "labels", cells.get("label"))
        if "label" not in row and target is not None and (record or np.size(target) == 1):
            row["target"] = ", ".join(map(str, np.ravel(target)))
        if (position := row.get("worst_position", -1)) >= 0:
            token = decode_token(cells, position, self.tokenizer)
            class_name = table.get_class_name(row["worst_class"]) if table.class_names and "worst_class" in row else ""
            row["worst_target"] = ", ".join(filter(None, [f"position {position}", token and f"“{token}”", class_name]))
        return row | vars(build_preview(cells, self.tokenizer, omitted_columns))

    def describe_origin(self, index: int) -> str:
        """Return what identifies the row to the user: its file, its number in its file, its id, or its index."""
        record, row_ids = self.rows.record, self.rows.table.source.row_ids
        if record and record.image_paths:
            return record.image_paths[index]
        if self.match and self.match.data.source and (position := self._get_position(index)) >= 0:
            return f"row {self._row_numbers[position]}"
        return f"index {index}" if row_ids is None else f"id {row_ids[index].as_py()}"

    def _get_position(self, index: int) -> int:
        return int(self.match.positions[index]) if self.match else -1


def build_review(describer: RowDescriber) -> dict[str, Any]:
    """Return the page's data: the rows to list, the most suspect first, and what a decisions file needs."""
    table = describer.rows.table
    has_images = describer.describe_row(int(table.columns["visits"].argmax()))["image"] is not None
    indices = select_listed_rows(table.columns, MAX_LISTED_IMAGES if has_images else MAX_LISTED_ROWS)
    class_count = table.columns["label"].max() + 1 if "label" in table.columns else 0
    return {
        "run_id": describer.rows.run_id,
        "format": decisions.FORMAT,
        "file_name": decisions.DECISIONS_FILE,
        "class_names": list(map(table.get_class_name, range(class_count))),
        "rows": list(map(describer.describe_row, indices.tolist())),
    }


def select_listed_rows(columns: dict[str, np.ndarray], max_count: int) -> np.ndarray:
    """Return the indices of up to `max_count` rows: the most suspect of each issue type, with `label` first."""
    order = np.argsort(-columns["label_issue_score"], kind="stable")
    issue_types, ranks = columns["issue_type"][order], np.zeros(len(order))
    for issue_type in IssueType:
        is_of_type = issue_types == issue_type
        ranks[is_of_type] = np.arange(is_of_type.sum()) / (LABEL_ISSUE_WEIGHT if issue_type == IssueType.LABEL else 1)
    kept = np.sort(np.argsort(ranks, kind="stable")[:max_count])
    return order[kept[np.argsort(issue_types[kept] != IssueType.LABEL, kind="stable")]]


def _round_number(value: float) -> float | None:
    return float(f"{value:.3g}") if math.isfinite(value) else None
