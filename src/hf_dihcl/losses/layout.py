"""Where each row lies in the tensors of a batch."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor


@dataclass
class BatchLayout:
    """Rows lie along the first axis, or end to end in one padding-free sequence.

    Attributes:
        row_count: The number of rows in the batch.
        source_count: The number of dataset rows that the collator was given.
        source_positions: For each row of the batch, the position of its dataset row among those, or -1 if it is
            unknown. Shape `(row_count,)`. None if the collator kept the rows and their order.
        token_rows: In a padding-free batch, the row of each token. Shape `(1, token_count)`.
    """

    row_count: int
    source_count: int
    source_positions: np.ndarray | None = None
    token_rows: Tensor | None = None

    def match_length(self, length: int) -> Self | None:
        """Return the layout of a tensor with `length` entries, one per row, or None if there is no such layout."""
        if length == self.row_count:
            return type(self)(length, self.source_count, self.source_positions)
        # A preference trainer collates each dataset row into two, and has one loss for the pair.
        return type(self)(length, length) if length == self.source_count < self.row_count else None

    def fits(self, terms: Tensor) -> bool:
        """Return whether `terms`, with the batch first, can be summed over each row."""
        if self.token_rows is None:
            return len(terms) == self.row_count
        return terms.ndim == 2 and len(terms) == 1 and 0 <= self.token_rows.shape[1] - terms.shape[1] <= 1

    def sum_rows(self, terms: Tensor) -> Tensor:
        """Sum `terms`, with the batch first, over each row. The result has shape `(row_count,)`."""
        if self.token_rows is None:
            return terms if terms.ndim == 1 else terms.flatten(1).sum(1)
        return terms.new_zeros(self.row_count).index_add(0, self._get_token_row_indices(terms), terms[0])

    def max_rows(self, terms: Tensor) -> Tensor:
        """Return the largest of each row's non-negative `terms`, of shape `(row_count,)`."""
        if self.token_rows is None:
            return terms if terms.ndim == 1 else terms.flatten(1).amax(1)
        return terms.new_zeros(self.row_count).scatter_reduce(0, self._get_token_row_indices(terms), terms[0], "amax")

    def broadcast_row_values(self, values: Tensor, target: Tensor) -> Tensor:
        """Reshape `values`, of shape `(row_count,)`, so that they broadcast over `target`."""
        values = values.to(target.device)
        if self.token_rows is not None:
            values = values[self._get_token_row_indices(target)][None]
        return values.view(*values.shape, *[1] * (target.ndim - values.ndim))

    def select_source_values(self, values: np.ndarray, default: float) -> np.ndarray:
        """Map `values`, of shape `(source_count,)`, to the rows of the batch. Unknown rows get `default`."""
        if self.source_positions is None:
            return values
        return np.append(values, values.dtype.type(default))[self.source_positions]

    def _get_token_row_indices(self, target: Tensor) -> Tensor:
        assert self.token_rows is not None
        return self.token_rows[0, : target.shape[1]].to(target.device, torch.long)
