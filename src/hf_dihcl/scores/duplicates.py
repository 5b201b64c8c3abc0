"""Find rows with equal inputs."""

import numpy as np


def find_duplicates(inputs: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Group rows by their input.

    Args:
        inputs: An integer that identifies each row's input, of shape `(row_count,)`.
        labels: One that identifies its label, or -1 if that is unknown.

    Returns:
        For each row, the index of the first other row with its input or -1, and whether their group's labels differ.
    """
    sorted_inputs = np.sort(inputs)
    indices = np.flatnonzero(np.isin(inputs, sorted_inputs[1:][sorted_inputs[1:] == sorted_inputs[:-1]]))
    duplicate_of, has_conflict = np.full(len(inputs), -1), np.zeros(len(inputs), bool)
    positions, has_conflict[indices] = _group_repeated_rows(inputs[indices], labels[indices])
    duplicate_of[indices] = indices[positions]
    return duplicate_of, has_conflict


def count_distinct(values: np.ndarray) -> int:
    """Return the number of distinct integers. For hashes, sorting is many times faster than `np.unique`."""
    return int(np.count_nonzero(np.diff(np.sort(values)))) + bool(len(values))


def _group_repeated_rows(inputs: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    _, first_indices, groups = np.unique(inputs, return_index=True, return_inverse=True)
    duplicate_of = first_indices[groups]
    later_indices = np.flatnonzero(duplicate_of != np.arange(len(inputs)))
    later_groups, positions = np.unique(groups[later_indices], return_index=True)
    duplicate_of[first_indices[later_groups]] = later_indices[positions]
    is_known = labels != -1
    group_labels = np.zeros(len(first_indices), labels.dtype)
    group_labels[groups[is_known]] = labels[is_known]
    return duplicate_of, np.bincount(groups, is_known & (labels != group_labels[groups]))[groups] > 0
