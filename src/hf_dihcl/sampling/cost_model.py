"""Estimate the time of a step from shapes and the device type, and choose length groups with it."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from hf_dihcl.sampling.steps import MIN_BATCH_SIZE

MAX_GROUP_COUNT = 4
# Sampling a window and updating the scores with it takes as long as dispatching this many modules, whatever its size.
WINDOW_MODULE_COUNT = 45
MAX_WINDOW_OVERHEAD, MAX_EFFICIENT_WINDOW_STEPS = 0.01, 256


@dataclass(frozen=True)
class DeviceOverheads:
    """Fixed costs, in the floating-point operations that the device performs in the same time."""

    per_module: float  # dispatching one module's forward and backward operations
    per_gradient_element: float  # writing and accumulating it in one pass
    per_updated_element: float  # clipping and the optimizer
    width_multiple: int  # padded widths are rounded up to a multiple of this


CPU_OVERHEADS = DeviceOverheads(5e6, 100, 150, 1)
ACCELERATOR_OVERHEADS = DeviceOverheads(1e10, 500, 2000, 8)


@dataclass(frozen=True)
class CostModel:
    """The fixed costs of a model's pass and update. No clock is read, so every run makes the same decisions."""

    pass_cost: float
    update_cost: float
    module_cost: float
    width_multiple: int

    @classmethod
    def for_model(cls, device_type: str, module_count: int, trainable_count: int) -> Self:
        """Return the costs of a model with `module_count` leaf modules and `trainable_count` trainable elements."""
        overheads = CPU_OVERHEADS if device_type == "cpu" else ACCELERATOR_OVERHEADS
        pass_cost = overheads.per_module * module_count + overheads.per_gradient_element * trainable_count
        update_cost = overheads.per_updated_element * trainable_count
        return cls(pass_cost, update_cost, overheads.per_module, overheads.width_multiple)

    def get_efficient_batch_size(self, flops_per_row: float) -> float:
        """Return the number of rows in a step of one batch at which fixed costs take a third of its time."""
        return 2 * (self.pass_cost + self.update_cost) / max(flops_per_row, 1)

    def get_efficient_window_steps(self, flops_per_step: float) -> int:
        """Return the number of steps in a window at which its fixed cost is `MAX_WINDOW_OVERHEAD` of theirs."""
        step_cost = self.pass_cost + self.update_cost + flops_per_step
        window_cost = WINDOW_MODULE_COUNT * self.module_cost
        return min(int(window_cost / MAX_WINDOW_OVERHEAD / step_cost), MAX_EFFICIENT_WINDOW_STEPS)


def split_by_length(lengths: np.ndarray, pass_cost: float, max_group_count: int = MAX_GROUP_COUNT) -> list[np.ndarray]:
    """Split rows into groups of similar length, each of which is padded to its longest row.

    Args:
        lengths: The rows' lengths, of shape `(row_count,)`.
        pass_cost: The fixed cost of one more group, in tokens.
        max_group_count: The most groups to make. Each has at least `MIN_BATCH_SIZE` rows, unless it is the only one.

    Returns:
        The positions of each group's rows, the longest group first.
    """
    order = np.argsort(-lengths, kind="stable")
    lengths, boundaries, positions = lengths[order], np.array([0, len(order)]), np.arange(len(order))
    while len(boundaries) <= max_group_count:
        groups = np.searchsorted(boundaries, positions, "right")
        # The tokens that are saved if a new group starts at each position.
        savings = (lengths[boundaries[groups - 1]] - lengths) * (boundaries[groups] - positions)
        savings[np.minimum(positions - boundaries[groups - 1], boundaries[groups] - positions) < MIN_BATCH_SIZE] = 0
        if savings.max() <= pass_cost:
            break
        boundaries = np.sort(np.append(boundaries, savings.argmax()))
    return np.split(order, boundaries[1:-1])
