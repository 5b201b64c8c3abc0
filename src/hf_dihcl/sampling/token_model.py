"""A linear classifier over a row's tokens, which tells how hard the row is before the real model has seen it."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch.nn.functional import embedding_bag

from hf_dihcl.utils.state import Stateful

BUCKET_COUNT = 2**14
MAX_CLASS_COUNT = 256
# A row's tokens are truncated so that their number times that of the classes stays below this.
MAX_TERMS_PER_ROW = 2**13
LEARNING_RATE, INITIAL_SQUARED_GRADIENT = 2.0, 0.01


@dataclass
class TokenRows:
    """Rows with one class each. `lengths` and `labels` have shape `(row_count,)`, and `tokens` is concatenated."""

    tokens: np.ndarray
    lengths: np.ndarray
    labels: np.ndarray


@dataclass
class TokenModelState:
    """The weights, of shape `(BUCKET_COUNT, class_count)`, and each bucket's sum of squared gradients."""

    weights: np.ndarray = field(default_factory=lambda: np.zeros((BUCKET_COUNT, 0), np.float32))
    squared_gradient_sums: np.ndarray = field(default_factory=lambda: np.zeros(BUCKET_COUNT, np.float32))


class TokenModel(Stateful[TokenModelState]):
    """Softmax regression on hashed sets of tokens, trained online with AdaGrad."""

    def __init__(self) -> None:
        self.state = TokenModelState()

    def score_and_train(self, rows: TokenRows) -> np.ndarray | None:
        """Return the norm of each row's gradient at the logits, or None if the labels are out of range."""
        state, row_count, labels = self.state, len(rows.labels), torch.from_numpy(rows.labels)
        class_count = max(int(rows.labels.max()) + 1, state.weights.shape[1], 2)
        if class_count > MAX_CLASS_COUNT or rows.labels.min() < 0:
            return None
        if class_count > state.weights.shape[1]:
            state.weights = np.pad(state.weights, ((0, 0), (0, class_count - state.weights.shape[1])))

        token_rows = np.repeat(np.arange(row_count), rows.lengths)
        is_kept = np.arange(len(token_rows)) - (rows.lengths.cumsum() - rows.lengths)[token_rows] < (
            MAX_TERMS_PER_ROW // class_count
        )
        pairs = torch.from_numpy(np.unique((token_rows * BUCKET_COUNT + rows.tokens % BUCKET_COUNT)[is_kept]))
        pair_rows, buckets = pairs // BUCKET_COUNT, pairs % BUCKET_COUNT
        counts = pair_rows.bincount(minlength=row_count)
        scales, weights = counts.clamp(min=1).rsqrt()[:, None], torch.from_numpy(state.weights)

        errors = (scales * embedding_bag(buckets, weights, counts.cumsum(0) - counts, mode="sum")).softmax(1)
        errors[torch.arange(row_count), labels] -= 1
        buckets, order = buckets.sort(stable=True)
        buckets, counts = buckets.unique_consecutive(return_counts=True)
        gradients = embedding_bag(pair_rows[order], scales * errors, counts.cumsum(0) - counts, mode="sum")
        sums = torch.from_numpy(state.squared_gradient_sums).index_add_(0, buckets, gradients.square().sum(1))
        weights[buckets] -= LEARNING_RATE * gradients * (sums[buckets] + INITIAL_SQUARED_GRADIENT).rsqrt()[:, None]
        return errors.norm(dim=1).numpy()
