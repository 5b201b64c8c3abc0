"""A reviewer's decisions about rows, as the report's page downloads them."""

import json
import os
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hf_dihcl.checkpoint.table import HardnessTable
from hf_dihcl.scores.label_issues import IssueType

FORMAT = 1
# Trainer excludes names that start with an underscore from its uploads.
DECISIONS_FILE = "_dihcl_decisions.json"
ACTIONS = ("keep", "drop", "relabel")

type DecisionSource = Mapping[str, Any] | str | os.PathLike | None


@dataclass(frozen=True)
class Edits:
    """What to do with the rows of a hardness table.

    Attributes:
        is_dropped: Whether each row is removed, of shape `(row_count,)`.
        new_labels: The new class of each relabelled row, by index.
    """

    is_dropped: np.ndarray
    new_labels: dict[int, int]


def plan_edits(table: HardnessTable, run_id: str, decisions: DecisionSource) -> Edits:
    """Drop the rows that are flagged `label`, except where a decision says otherwise.

    Args:
        table: The run's table.
        run_id: Identifies the run.
        decisions: The path of a decisions file, its parsed content, or None.

    Raises:
        ValueError: The decisions are malformed, have a newer format, or are about another run.
    """
    edits = Edits(table.columns["issue_type"] == IssueType.LABEL, {})
    class_count = table.columns["label"].max() + 1 if "label" in table.columns else 0
    for entry in [] if decisions is None else _read_entries(decisions, run_id):
        index, action, label = (
            map(entry.get, ("index", "action", "label")) if isinstance(entry, Mapping) else [None] * 3
        )
        if type(index) is not int or not 0 <= index < table.row_count or action not in ACTIONS:
            raise ValueError(
                f"A decision needs an `index` below {table.row_count} and one of {ACTIONS}, not {reprlib.repr(entry)}."
            )
        edits.is_dropped[index] = action == "drop"
        edits.new_labels.pop(index, None)
        if action == "relabel":
            if type(label) is not int or not 0 <= label < class_count:
                raise ValueError(
                    f"A decision to relabel needs a class ID below {class_count} as `label`, not {reprlib.repr(entry)}."
                )
            edits.new_labels[index] = label
    return edits


def _read_entries(decisions: Mapping[str, Any] | str | os.PathLike, run_id: str) -> list[Any]:
    name = "`decisions`" if isinstance(decisions, Mapping) else os.fspath(decisions)
    try:
        content = decisions if isinstance(decisions, Mapping) else json.loads(Path(decisions).read_bytes())
        is_newer = content["format"] > FORMAT
        actual_run_id, entries = (None, []) if is_newer else (content["run_id"], list(content["decisions"]))
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{name} is not a file of decisions as the report downloads it: {error!r:.200}.") from error
    if is_newer:
        raise ValueError(
            f"{name} has format {content['format']!s:.20}, and this release reads {FORMAT}. Upgrade hf-dihcl."
        )
    if actual_run_id != run_id:
        raise ValueError(f"{name} is about the run {actual_run_id!s:.40}, not {run_id}. Review this run's own report.")
    return entries
