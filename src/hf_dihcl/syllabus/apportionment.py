"""Divide rows among tasks without sampling noise, so that each task's total stays close to its share."""

import numpy as np


def apportion_rows(credits: np.ndarray, policy: np.ndarray, row_count: int, is_mixed: bool) -> np.ndarray:
    """Return each task's number of rows in the next step.

    Args:
        credits: The rows that each task is owed from earlier steps. It is updated.
        policy: The probability of each task.
        row_count: The number of rows in the step.
        is_mixed: If False, all rows come from one task.
    """
    credits += policy * row_count
    counts = np.floor(credits.clip(min=0)).astype(np.int64) * is_mixed
    while (missing_count := row_count - int(counts.sum())) < 0:
        counts[np.where(counts > 0, credits - counts, np.inf).argmin()] -= 1
    order = np.argsort(np.where(policy > 0, counts - credits, np.inf), kind="stable")
    if is_mixed:
        np.add.at(counts, np.resize(order[: np.count_nonzero(policy)], missing_count), 1)
    else:
        counts[order[0]] = row_count
    credits -= counts
    return counts
