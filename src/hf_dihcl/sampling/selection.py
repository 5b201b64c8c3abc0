"""Rules that select an epoch's subset from the rows' scores. Each returns exactly `count` distinct rows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hf_dihcl.sampling.probabilities import compute_probabilities_for_count, sample_systematically

# Importance sampling adds this fraction of the mean score to every score, which bounds the weights.
SCORE_OFFSET = 0.2


@dataclass(frozen=True)
class Candidates:
    """The input of a selection rule. The arrays have shape `(row_count,)`, and must not be modified.

    Attributes:
        scores: Each row's DIH: finite and non-negative.
        visits: How often each row has been trained on.
        epoch: The index of the epoch that the subset is for.
        labels: With single-label classes, each row's class, or -1 if it has none. Otherwise None.
        worth: With single-label classes, each row's weight in the objective: 1, except that `trust_labels=False`
            lowers it for rows that look mislabelled. Otherwise None.
    """

    scores: np.ndarray
    visits: np.ndarray
    epoch: int
    labels: np.ndarray | None = None
    worth: np.ndarray | None = None


@dataclass(frozen=True)
class Subset:
    """The selected rows. The arrays have shape `(count,)`.

    Attributes:
        indices: Distinct dataset indices.
        weights: Factors on the rows' losses, with a mean of about 1.
        chances: Inclusion probabilities, which the rows' next observations are divided by (Eq. 8).
        logged: Factors that replace `weights` in the logged loss.
        places: Sort keys. The rows are trained on in ascending order of these instead of being shuffled.
    """

    indices: np.ndarray
    weights: np.ndarray | None = None
    chances: np.ndarray | None = None
    logged: np.ndarray | None = None
    places: np.ndarray | None = None


type Selection = Callable[[Candidates, int, np.random.Generator], Subset | np.ndarray]


@dataclass(frozen=True)
class Growth:
    """A subset that starts at `first_share` of the rows, and grows by `factor` each round, up to `max_share`."""

    first_share: float
    factor: float
    max_share: float


@dataclass(frozen=True)
class SelectionPolicy:
    """A selection rule, with what it needs from the curriculum.

    Attributes:
        growth: How the subset grows. None if it shrinks.
        uses_current_losses: Whether the scores are losses from a forward pass over all rows, instead of DIH.
        uses_classes: Whether `Candidates.labels` and `Candidates.worth` are computed for it.
        uses_full_pool: Whether diversity selects from all rows, and so makes the whole choice.
    """

    select: Selection
    growth: Growth | None = None
    uses_current_losses: bool = False
    uses_classes: bool = False
    uses_full_pool: bool = False


def _select_top(keys: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the indices of the `count` largest keys, with ties broken at random."""
    threshold = np.partition(keys, -count)[-count]
    above = np.flatnonzero(keys > threshold)
    return np.concatenate([above, rng.choice(np.flatnonzero(keys == threshold), count - len(above), replace=False)])


def _scale_to_unit_mean(scores: np.ndarray) -> np.ndarray:
    mean = scores.mean(dtype=np.float64)
    return scores / mean if mean > 0 else np.ones(len(scores))


def _sample_proportionally(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw `count` times without replacement, in proportion to `weights`: the Gumbel top-k trick."""
    return _select_top(np.log(_scale_to_unit_mean(weights) + 1e-9) + rng.gumbel(size=len(weights)), count, rng)


def select_uniformly(candidates: Candidates, count: int, rng: np.random.Generator) -> np.ndarray:
    return rng.choice(len(candidates.scores), count, replace=False, shuffle=False)


def select_hardest(candidates: Candidates, count: int, rng: np.random.Generator) -> np.ndarray:
    return _select_top(candidates.scores, count, rng)


def select_easiest(candidates: Candidates, count: int, rng: np.random.Generator) -> np.ndarray:
    return _select_top(-candidates.scores, count, rng)


def select_hardest_of_groups(candidates: Candidates, count: int, rng: np.random.Generator) -> np.ndarray:
    """Split the rows into `count` random groups, and take the hardest of each."""
    row_count = len(candidates.scores)
    groups = np.pad(rng.permutation(row_count), (0, -row_count % count), constant_values=row_count).reshape(-1, count)
    return groups[np.pad(candidates.scores, (0, 1), constant_values=-1)[groups].argmax(0), np.arange(count)]


def select_proportionally(candidates: Candidates, count: int, rng: np.random.Generator) -> np.ndarray:
    return _sample_proportionally(candidates.scores, count, rng)


def select_exponentially(candidates: Candidates, count: int, rng: np.random.Generator) -> Subset:
    """Eq. 8, in log space."""
    row_count = len(candidates.scores)
    logits = np.sqrt(2 * np.log(row_count) / row_count) * candidates.scores.astype(np.float64)
    keys = logits + rng.gumbel(size=row_count)
    indices = _select_top(keys, count, rng)
    # Given the other rows' keys, a row is chosen when its own key passes the best key that was left out.
    keys[indices] = -np.inf
    probabilities = -np.expm1(-np.exp((logits[indices] - keys.max()).clip(-30, 30)))
    return Subset(indices, chances=probabilities)


def select_by_beta_samples(candidates: Candidates, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw in proportion to a sample of Beta(r, c - r), with c the largest score, or 1 if that is more."""
    scores = candidates.scores.astype(np.float64)
    return _sample_proportionally(rng.beta(scores + 0.01, max(scores.max(), 1) - scores + 0.01), count, rng)


def select_by_upper_confidence_bound(candidates: Candidates, count: int, rng: np.random.Generator) -> np.ndarray:
    bonus = np.sqrt(2 * np.log(candidates.epoch + 1) / np.maximum(candidates.visits, 1e-9))
    return _select_top(_scale_to_unit_mean(candidates.scores) + bonus, count, rng)


def select_by_importance(candidates: Candidates, count: int, rng: np.random.Generator) -> Subset:
    """Sample in proportion to the offset scores, stratified by class, with inverse probability weights."""
    row_count = len(candidates.scores)
    sample_weights = np.ones(row_count) if candidates.worth is None else candidates.worth
    priorities = (_scale_to_unit_mean(candidates.scores) + SCORE_OFFSET) * sample_weights
    probabilities, order = compute_probabilities_for_count(priorities, count), rng.permutation(row_count)
    if candidates.labels is not None:
        order = order[np.argsort(candidates.labels[order], kind="stable")]
    # Rounding can add one row to the systematic sample.
    indices = np.flatnonzero(sample_systematically(probabilities, order, rng))[:count]
    weights = count / row_count / probabilities[indices]
    return Subset(indices, weights=weights * sample_weights[indices], logged=weights)


SELECTION_POLICIES = {
    "importance": SelectionPolicy(select_by_importance, uses_classes=True),
    "rand": SelectionPolicy(select_proportionally),
    "exp": SelectionPolicy(select_exponentially),
    "beta": SelectionPolicy(select_by_beta_samples),
    "ucb": SelectionPolicy(select_by_upper_confidence_bound),
    "greedy": SelectionPolicy(select_hardest),
    "stochastic_greedy": SelectionPolicy(select_hardest_of_groups),
    "uniform": SelectionPolicy(select_uniformly),
    "spl": SelectionPolicy(select_easiest, Growth(0.5, 1.1, 1.0), uses_current_losses=True),
    "mcl": SelectionPolicy(select_hardest, Growth(0.1, 1.2, 0.9), uses_current_losses=True, uses_full_pool=True),
}


def get_selection_policy(selection: str | Selection) -> SelectionPolicy:
    """Return the policy that `selection` names, or one that calls the user's function and validates its result."""
    if isinstance(selection, str):
        return SELECTION_POLICIES[selection]

    def select_and_validate(candidates: Candidates, count: int, rng: np.random.Generator) -> Subset:
        return _validate_subset(_convert_to_subset(selection(candidates, count, rng)), count, len(candidates.scores))

    return SelectionPolicy(select_and_validate, uses_classes=True)


def select_subset(policy: SelectionPolicy, candidates: Candidates, count: int, rng: np.random.Generator) -> Subset:
    """Apply `policy`, whether it returns a `Subset` or only indices."""
    return _convert_to_subset(policy.select(candidates, count, rng))


def _convert_to_subset(result: Subset | np.ndarray) -> Subset:
    return result if isinstance(result, Subset) else Subset(result)


def _validate_subset(subset: Subset, count: int, row_count: int) -> Subset:
    indices = np.asarray(subset.indices)
    is_integer_vector = indices.shape == (count,) and indices.dtype.kind in "iu"
    if not is_integer_vector or len(np.unique(indices)) < count or indices.min() < 0 or indices.max() >= row_count:
        raise ValueError(f"selection must return {count} distinct integers from 0 to {row_count - 1}, not {indices!r}.")
    arrays = {name: np.asarray(x, float) for name, x in vars(subset).items() if name != "indices" and x is not None}
    for name, values in arrays.items():
        if values.shape != (count,) or not np.all((values > 0) & (values < np.inf)):
            raise ValueError(f"Subset.{name} must be {count} finite, positive numbers, not {values!r}.")
    return Subset(indices, **arrays)
