"""Score a window's rows with `TokenModel`, where each row is a text with one class."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hf_dihcl.sampling.token_model import TokenModel, TokenRows
from hf_dihcl.trainers.data_parallel import DataParallelGroup
from hf_dihcl.utils.state import StateDict

MEDIA_COLUMNS = ("pixel_values", "input_values", "input_features", "image", "images", "audio")


@dataclass
class TokenScorer:
    """The first process scores for all, so that rounding cannot make their decisions differ.

    Attributes:
        read_rows: Returns the rows at some indices, as an Arrow table or a list.
        is_enabled: False once a window has shown that the rows are of another kind.
    """

    read_rows: Callable[[np.ndarray], Any]
    group: DataParallelGroup
    model: TokenModel = field(default_factory=TokenModel)
    is_enabled: bool = True
    has_started: bool = False

    def __call__(self, indices: np.ndarray) -> np.ndarray | None:
        """Return the scores of the rows at `indices`, or None. Every process must call this."""
        if not self.is_enabled:
            return None
        scores = None
        if self.group.index == 0 and (rows := convert_token_rows(self.read_rows(indices))) is not None:
            scores = self.model.score_and_train(rows)
        scores = self.group.gather(scores)[0]
        self.is_enabled, self.has_started = scores is not None, True
        return scores

    def state_dict(self) -> StateDict:
        return self.model.state_dict() | {"is_enabled": self.is_enabled, "has_started": self.has_started}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        model_state = dict(state_dict)
        self.is_enabled, self.has_started = model_state.pop("is_enabled"), model_state.pop("has_started")
        self.model.load_state_dict(model_state)


def convert_token_rows(rows: pa.Table | Sequence[Any]) -> TokenRows | None:
    """Return the rows' attended tokens and classes, or None unless each has one sequence and one integer label."""
    names = rows.column_names if isinstance(rows, pa.Table) else rows[0] if isinstance(rows[0], Mapping) else ()
    label_name = "label" if "label" in names else "labels"
    if not {"input_ids", label_name} <= set(names) or not set(names).isdisjoint(MEDIA_COLUMNS):
        return None
    try:
        labels = _read_column(rows, label_name)
        if not pa.types.is_integer(labels.type) or labels.null_count:
            return None
        sequences = _read_column(rows, "input_ids")
        lengths, tokens = pc.list_value_length(sequences).to_numpy(), pc.list_flatten(sequences).to_numpy()
        if "attention_mask" in names:
            is_attended = pc.list_flatten(_read_column(rows, "attention_mask")).to_numpy() != 0
            token_rows = np.repeat(np.arange(len(lengths)), lengths)[is_attended]
            lengths, tokens = np.bincount(token_rows, minlength=len(lengths)), tokens[is_attended]
        return TokenRows(tokens.astype(np.int64), lengths, labels.to_numpy().astype(np.int64))
    except pa.ArrowException, LookupError, TypeError, ValueError:  # such as the nested sequences of multiple choice
        return None


def _read_column(rows: pa.Table | Sequence[Any], name: str) -> pa.Array:
    if isinstance(rows, pa.Table):
        return rows[name].combine_chunks()
    return pa.array([value.tolist() if hasattr(value := row[name], "tolist") else value for row in rows])
