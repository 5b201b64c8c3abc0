"""Draw a given number of a window's rows, and decide whether they fill smaller batches or fewer steps."""

import math
from dataclasses import dataclass

import numpy as np

from hf_dihcl.sampling.order import EpochOrder
from hf_dihcl.sampling.probabilities import compute_probabilities_for_count, raise_to_min_counts, sample_systematically
from hf_dihcl.sampling.steps import MIN_BATCH_SIZE
from hf_dihcl.scores.measurements import Normalization


@dataclass
class StepConstraints:
    """What the model and its loss allow. A trainer learns these in the first step.

    Attributes:
        normalization: What the summed loss of a batch is divided by.
        can_merge: Whether one optimizer step may replace several.
        efficient_batch_size: Steps are merged if each process would have fewer rows than this in a step.
        efficient_window_steps: In a window of fewer steps, the time to sample it would show beside theirs.
        padded_width: If padding is removed, the tokens in each of those rows, padding included. Otherwise 0.
        scoring_cost: The time to score a batch, relative to that of training on it. 1 if it cannot be scored.
        rows_interact: Whether a row's loss depends on the others in its batch. Sampling by hardness would then
            change the objective, so only whole steps are skipped, to meet a budget.
    """

    normalization: Normalization = Normalization.BATCH
    can_merge: bool = True
    efficient_batch_size: float = 0.0
    efficient_window_steps: int = 0
    padded_width: float = 0.0
    scoring_cost: float = 1.0
    rows_interact: bool = False

    def get_efficient_size(self, mean_token_count: float) -> float:
        """Return `efficient_batch_size` for rows of `mean_token_count` tokens, which is 0 for rows without any."""
        return self.efficient_batch_size * max(self.padded_width / (mean_token_count or math.inf), 1)


def get_min_step_size(order: EpochOrder) -> int:
    return min(MIN_BATCH_SIZE, int(order.offsets[1])) * order.process_count


def choose_step_layout(
    window: EpochOrder, count: int, efficient_batch_size: float, can_merge: bool, has_budget: bool
) -> tuple[int, int | None]:
    """Return the number of rows to sample instead of `count`, and the most in a step if steps are merged."""
    step_size, min_step_size = len(window.indices) // window.step_count, get_min_step_size(window)
    efficient_size = efficient_batch_size * window.process_count
    is_preferred = count < max(efficient_size, min_step_size) * window.step_count
    if not (is_preferred and can_merge and window.has_uniform_batches):
        return count, None
    if min_step_size < efficient_size <= step_size - 1:
        return max(count, min_step_size), math.ceil(efficient_size)
    # Whole batches keep every shape of the plain run. Only a tiny budget needs less than one.
    is_whole = count >= step_size / 2 or not has_budget
    return max(round(count / step_size), 1) * step_size if is_whole else max(count, min_step_size), step_size


def sample_window_rows(
    window: EpochOrder,
    count: int,
    priorities: np.ndarray,
    is_forced: np.ndarray,
    labels: np.ndarray,
    is_merged: bool,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's probability, and whether it is sampled. All arrays line up with `window.indices`.

    Args:
        window: The plain batches.
        count: The expected number of sampled rows.
        priorities: What the probabilities are in proportion to.
        is_forced: The rows to keep for certain, if `count` allows.
        labels: The rows' classes, or -1.
        is_merged: If not, every step needs rows of its own.
        rng: The source of the draw.
    """
    is_free = ~is_forced if is_forced.sum() < count else np.ones(len(priorities), bool)
    probabilities = np.ones(len(priorities))
    probabilities[is_free] = compute_probabilities_for_count(priorities[is_free], count - int((~is_free).sum()))
    # Each class of each step gets its expected number of rows, which removes part of the added variance.
    strata = [labels]
    if not is_merged:
        strata.append(step_numbers := window.get_batch_numbers() // window.batches_per_step)
        probabilities = raise_to_min_counts(probabilities, step_numbers, get_min_step_size(window))
    return probabilities, sample_systematically(probabilities, np.lexsort(strata), rng)
