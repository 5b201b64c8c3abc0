"""The diversity step of DIHCL (Eq. 5): hardness plus facility location, maximised on a neighbour graph."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from hf_dihcl.sampling.neighbours import find_nearest_neighbours

OPTIMIZERS = ("lazy", "lazier")

_MAX_EXACT_ROW_COUNT = 256  # Up to this row count the graph is complete and sigma comes from all pairs.
_SIGMA_PAIR_COUNT = 4096
_NEIGHBOUR_MULTIPLIER = 3  # Each row has this multiple of n / k neighbours.
_MIN_NEIGHBOUR_COUNT = 8
_NON_NEIGHBOUR_DISTANCE_RATIO = 1.1  # Assumed squared distance to a non-neighbour, over the farthest neighbour's.
_POOL_SIZE_MULTIPLIER = 64  # The rows are subsampled to this multiple of k.
_SUBSAMPLING_EDGE_THRESHOLD = 2**23  # A graph with fewer edges is not subsampled.
_LAZIER_EPSILON = 0.01
_LAZIER_ROUND_COUNT = 32


def select_diverse(
    features: ArrayLike | Tensor,
    k: int,
    scores: ArrayLike | Tensor | None = None,
    *,
    weight: float = 1.0,
    optimizer: str = "lazy",
    block_size: int = 3072,
    seed: int = 0,
) -> np.ndarray:
    """Select `k` rows that score highly and together resemble all rows.

    Approximately maximises `sum(scores[S]) + weight * sum_j max_{i in S} exp(-|z_i - z_j|^2 / (2 sigma^2))`, where
    sigma is the mean distance between rows.

    Args:
        features: Array or tensor of shape `(n, d)`. Computation is in float32 on the tensor's device.
        k: The number of rows to select, from 0 to n.
        scores: Non-negative values of shape `(n,)`, rescaled to mean 1. `None` or all zeros drops the score term.
        weight: The non-negative weight of the facility-location term.
        optimizer: `"lazy"` is exact greedy on the neighbour graph. `"lazier"` is stochastic greedy, in which each
            selected row is the best of a random sample; its subsets are more random and score lower.
        block_size: How many rows each row is compared with when looking for neighbours. Smaller is faster, and `n` or
            more is exact. It is raised when a small `k / n` needs more neighbours than it can supply.
        seed: Seeds the sampling and the breaking of ties. No global generator is used.

    Returns:
        Distinct int64 row indices of shape `(k,)`, in order of selection.

    Raises:
        TypeError: `features` or `scores` is not real-valued, or `k`, `block_size` or `seed` is not an integer.
        ValueError: An argument has the wrong shape, is not finite or is out of range.
    """
    points = _convert_to_tensor(features, "features")
    if points.ndim != 2 or points.shape[1] == 0:
        raise ValueError(f"features must have shape (n, d) with d >= 1, got {tuple(points.shape)}.")
    row_count = len(points)
    for name, value, minimum in (("k", k, 0), ("block_size", block_size, 1), ("seed", seed, 0)):
        if isinstance(value, bool) or not isinstance(value, int | np.integer):
            raise TypeError(f"{name} must be an integer, got {value!r}.")
        if value < minimum:
            raise ValueError(f"{name} must be at least {minimum}, got {value}.")
    if k > row_count:
        raise ValueError(f"k must be at most the number of rows ({row_count}), got {k}.")
    if not 0 <= weight < math.inf:
        raise ValueError(f"weight must be finite and non-negative, got {weight}.")
    if optimizer not in OPTIMIZERS:
        raise ValueError(f"optimizer must be one of {OPTIMIZERS}, got {optimizer!r}.")
    scaled_scores = _normalise_scores(scores, row_count)
    if row_count and not torch.stack(points.aminmax()).isfinite().all():
        raise ValueError(f"features must be finite, got {points[~points.isfinite()][0].item()}.")
    if k == 0:
        return np.empty(0, dtype=np.int64)

    k, generator = int(k), torch.Generator().manual_seed(int(seed))
    pool_indices, row_weights = _sample_pool(scaled_scores, k, generator)
    # Gains are integers, so that no sum depends on its order. A gain times the pool's size must fit in an int64.
    weight = float(weight) if scaled_scores.any() else float(weight > 0)
    scale = max(weight, float(scaled_scores.max())) or 1.0
    fixed_point_scale = 2.0**61 / len(pool_indices) / (row_count + 1)
    with torch.autocast("cuda" if points.is_cuda else "cpu", enabled=False):
        graph = _build_graph(
            points, pool_indices, row_weights * (weight / scale * fixed_point_scale), k, int(block_size), generator
        )
    scaled_scores = (scaled_scores[pool_indices] / scale * fixed_point_scale).long().to(points.device)
    selected = _select_greedy(graph, scaled_scores, k, optimizer == "lazier", generator)
    return pool_indices[selected.cpu()].numpy()


def _convert_to_tensor(values: ArrayLike | Tensor, name: str) -> Tensor:
    """Return `values` as a floating-point tensor outside autograd, sharing memory where torch can."""
    if not isinstance(values, Tensor):
        array = np.asarray(values)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"{name} must hold real numbers, got dtype {array.dtype}.")
        values = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    if values.is_complex():
        raise TypeError(f"{name} must hold real numbers, got dtype {values.dtype}.")
    return values.detach() if values.is_floating_point() else values.float()


def _normalise_scores(scores: ArrayLike | Tensor | None, row_count: int) -> Tensor:
    """Return the scores on the CPU, scaled to mean 1 unless they are all zero."""
    if scores is None:
        return torch.zeros(row_count, dtype=torch.float64)
    values = _convert_to_tensor(scores, "scores").cpu().double()
    if values.shape != (row_count,):
        raise ValueError(f"scores must have shape ({row_count},), one per row of features, got {tuple(values.shape)}.")
    is_valid = values.isfinite() & (values >= 0)
    if not is_valid.all():
        raise ValueError(f"scores must be finite and non-negative, got {values[~is_valid][0].item()}.")
    if not values.any():
        return values
    values = values / values.max()
    return values / values.mean()


def _sample_pool(scaled_scores: Tensor, k: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return shuffled row indices that include the top `k` scores, and the number of rows that each represents."""
    row_count = len(scaled_scores)
    size = max(_POOL_SIZE_MULTIPLIER * k, math.isqrt(_SUBSAMPLING_EDGE_THRESHOLD * max(k // _NEIGHBOUR_MULTIPLIER, 1)))
    rows = torch.randperm(row_count, generator=generator)
    if row_count <= size:
        return rows, torch.ones(row_count, dtype=torch.float64)
    is_top_score = torch.zeros(row_count, dtype=torch.bool).index_fill_(0, scaled_scores[rows].topk(k).indices, True)
    row_weights = torch.full((size,), (row_count - k) / (size - k), dtype=torch.float64)
    row_weights[:k] = 1
    return torch.cat([rows[is_top_score], rows[~is_top_score][: size - k]]), row_weights


def _build_graph(
    features: Tensor, pool_indices: Tensor, row_weights: Tensor, k: int, block_size: int, generator: torch.Generator
) -> list[Tensor]:
    """Return the edges `[row, candidate, value]` among `pool_indices`. `value` is `candidate`'s coverage of `row`."""
    row_count = len(pool_indices)
    points = _standardise_points(features.index_select(0, pool_indices.to(features.device)), generator)
    neighbour_count = (
        row_count
        if row_count <= _MAX_EXACT_ROW_COUNT
        else min(row_count, max(_MIN_NEIGHBOUR_COUNT, math.ceil(_NEIGHBOUR_MULTIPLIER * row_count / k)))
    )
    neighbours, distances = find_nearest_neighbours(
        points, neighbour_count, max(block_size, 8 * neighbour_count), generator
    )
    similarity = distances.div_(-2).exp_()
    if neighbour_count < row_count:
        # A selected non-neighbour is assumed to cover each row, so only the similarity above its own counts.
        similarity.sub_(similarity.amin(dim=1, keepdim=True) ** _NON_NEIGHBOUR_DISTANCE_RATIO).clamp_(min=0)
    value = similarity.mul_(row_weights.to(similarity)[:, None]).long()
    return [
        torch.arange(row_count, device=value.device).repeat_interleave(neighbour_count),
        neighbours.flatten(),
        value.flatten(),
    ]


def _standardise_points(points: Tensor, generator: torch.Generator) -> Tensor:
    """Return float32 points with mean 0 and sigma 1, overwriting the input where its dtype allows."""
    row_count = len(points)
    points = points.to(torch.promote_types(points.dtype, torch.float32))
    points /= float(torch.stack(points.aminmax()).abs().max()) or 1.0  # Keeps sums and squares in range.
    points -= points.mean(dim=0)
    if row_count <= _MAX_EXACT_ROW_COUNT:
        first, second = torch.triu_indices(row_count, row_count, 1).to(points.device)
        distances = torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist")[first, second]
    else:
        first, second = torch.randint(row_count, (2, _SIGMA_PAIR_COUNT), generator=generator).to(points.device)
        distances = torch.linalg.vector_norm(points[first] - points[second], dim=1)
    sigma = float(distances.mean()) if row_count > 1 else 0.0
    return points.div_(max(sigma, 1e-12)).float()


def _select_greedy(
    graph: list[Tensor], scaled_scores: Tensor, k: int, stochastic: bool, generator: torch.Generator
) -> Tensor:
    """Return the first `k` greedy selections. `graph` is emptied, so that its memory is freed as edges are dropped.

    Marginal gains never increase. So a candidate with the largest gain among all candidates that share a row with it
    keeps that gain until sequential greedy selects it, and all such candidates are accepted in one round. Sorting by
    gain recovers the sequential order.
    """
    row, candidate, value = graph
    graph.clear()
    row_count = len(scaled_scores)
    rank = torch.arange(row_count, device=scaled_scores.device)
    is_available = torch.ones_like(rank, dtype=torch.bool)
    selected = selected_keys = rank[:0]
    while True:
        key = scaled_scores.scatter_add(0, candidate, value) * row_count + rank  # The gain, with ties broken by rank.
        if len(selected) >= k:
            if stochastic:
                return selected[:k]
            is_available &= key > selected_keys.kthvalue(len(selected_keys) - k + 1).values
            if not is_available.any():
                return selected[selected_keys.topk(k).indices]
        is_eligible = _mark_sample_maxima(key, is_available, k, generator) if stochastic else is_available
        max_key_by_row = _compute_group_max(row, torch.where(is_eligible, key, 0).index_select(0, candidate), row_count)
        is_accepted = is_eligible & (
            key >= _compute_group_max(candidate, max_key_by_row.index_select(0, row), row_count)
        )
        accepted_indices = is_accepted.nonzero()[:, 0]
        selected, selected_keys = (
            torch.cat([selected, accepted_indices]),
            torch.cat([selected_keys, key[accepted_indices]]),
        )
        is_available = is_available & ~is_accepted
        # An edge's value is what it would still add to its row's coverage. Edges that add nothing are dropped.
        added_coverage = _compute_group_max(row, is_accepted.long().index_select(0, candidate).mul_(value), row_count)
        value -= added_coverage.index_select(0, row)
        active_edges = value.clamp_(min=0).nonzero()[:, 0]
        row = row.index_select(0, active_edges)
        candidate = candidate.index_select(0, active_edges)
        value = value.index_select(0, active_edges)


def _compute_group_max(group_indices: Tensor, values: Tensor, group_count: int) -> Tensor:
    """Return the largest value in each of `group_count` groups, or 0 for an empty group."""
    return values.new_zeros(group_count).scatter_reduce_(0, group_indices, values, "amax")


def _mark_sample_maxima(key: Tensor, is_available: Tensor, k: int, generator: torch.Generator) -> Tensor:
    """Mark the best candidate of each of several disjoint samples of (n / k) log(1 / epsilon) available ones."""
    rows = is_available.nonzero()[:, 0]
    size = min(len(rows), math.ceil(len(key) / k * -math.log(_LAZIER_EPSILON)))
    sample_count = min(len(rows) // size, math.ceil(k / _LAZIER_ROUND_COUNT))
    order = torch.randperm(len(rows), generator=generator)[: sample_count * size].to(rows.device)
    samples = rows[order].view(sample_count, size)
    argmax_indices = samples.gather(1, key[samples].argmax(dim=1, keepdim=True))[:, 0]
    return torch.zeros_like(is_available).index_fill_(0, argmax_indices, True)
