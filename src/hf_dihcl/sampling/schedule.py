"""The paper's learning rate schedule: one falling cosine per episode."""

import math
from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate

from hf_dihcl.sampling.plan import Plan

# The learning rates of each episode are this multiple of those of the previous one.
EPISODE_DECAY = 0.85


def build_cyclic_cosine(plan: Plan, episodes: list[int], final_factor: float) -> Callable[[int], float]:
    """Return the factor on the learning rate as a function of the step. Episodes end with their epochs."""
    epoch_starts = [0, *accumulate(epoch.steps for epoch in plan.epochs)]
    boundaries = [0, *(epoch_starts[end] for end in episodes)]

    def compute_factor(step: int) -> float:
        episode = min(bisect_right(boundaries, step), len(episodes)) - 1
        progress = min((step - boundaries[episode]) / (boundaries[episode + 1] - boundaries[episode]), 1)
        return EPISODE_DECAY**episode * (final_factor + (1 - final_factor) * (1 + math.cos(math.pi * progress)) / 2)

    return compute_factor
