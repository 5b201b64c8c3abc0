import itertools
import math

import numpy as np
import pytest
import torch

from hf_dihcl.sampling.diversity import OPTIMIZERS, _select_greedy, select_diverse
from hf_dihcl.sampling.neighbours import find_nearest_neighbours


def generate_clusters(row_count, d=8, seed=0):
    rng = np.random.default_rng(seed)
    return 2 * rng.normal(size=(10, d))[rng.integers(10, size=row_count)] + rng.normal(size=(row_count, d))


def compute_distances(x):
    squares = (x**2).sum(axis=1)
    return np.sqrt(np.maximum(squares[:, None] + squares - 2 * x @ x.T, 0))


def compute_kernel(x):
    distance = compute_distances(x)
    sigma = distance.sum() / (len(x) * (len(x) - 1))
    return np.exp(-(distance**2) / (2 * sigma**2))


def compute_objective(similarity, selected, scaled_scores):
    return scaled_scores[list(selected)].sum() + similarity[list(selected)].max(axis=0).sum()


def select_dense_greedy(similarity, k, scaled_scores):
    """Plain greedy, where `similarity[i, j]` is how well i covers j. Ties go to the last index."""
    selected, coverage = [], np.zeros_like(similarity[0])
    for _ in range(k):
        gains = scaled_scores + np.maximum(similarity, coverage).sum(axis=1)
        gains[selected] = -1
        selected.append(len(gains) - 1 - gains[::-1].argmax())
        coverage = np.maximum(coverage, similarity[selected[-1]])
    return selected


def compute_relative_gain(x, selected, scaled_scores=None):
    similarity, rng = compute_kernel(x), np.random.default_rng(0)
    scaled_scores = np.zeros(len(x)) if scaled_scores is None else scaled_scores
    random_value = np.mean(
        [compute_objective(similarity, rng.permutation(len(x))[: len(selected)], scaled_scores) for _ in range(10)]
    )
    greedy_value = compute_objective(
        similarity, select_dense_greedy(similarity, len(selected), scaled_scores), scaled_scores
    )
    return (compute_objective(similarity, selected, scaled_scores) - random_value) / (greedy_value - random_value)


def assert_valid_selection(selected, row_count, k):
    assert isinstance(selected, np.ndarray) and selected.dtype == np.int64 and selected.shape == (k,)
    assert len(set(selected)) == k and set(selected) <= set(range(row_count))


def test_selection_matches_analytic_example():
    # The distances are 1, 3 and 2, so sigma is 2 and the similarities are 0.882, 0.325 and 0.607.
    # Alone, the rows cover 2.207, 2.489 and 1.931. After row 1, row 0 adds 0.118 and row 2 adds 0.393.
    x = [[0], [1], [3]]
    assert select_diverse(x, 3).tolist() == [1, 2, 0]
    # Scaled, the scores are (0, 0, 3), so row 2 leads until the weight passes 3 / (2.489 - 1.931) = 5.38.
    assert select_diverse(x, 1, [0, 0, 7], weight=5.3).tolist() == [2]
    assert select_diverse(x, 1, [0, 0, 7], weight=5.5).tolist() == [1]


@pytest.mark.parametrize("seed", range(12))
def test_within_the_greedy_bound_of_the_optimum(seed):
    rng = np.random.default_rng(seed)
    x, k, scores = rng.normal(size=(10, 2)), 1 + seed % 4, rng.exponential(size=10) * (seed % 3 > 0)
    similarity, scaled_scores = compute_kernel(x), scores / (scores.mean() or 1)
    optimum = max(
        compute_objective(similarity, subset, scaled_scores) for subset in itertools.combinations(range(10), k)
    )
    assert compute_objective(similarity, select_diverse(x, k, scores), scaled_scores) >= (1 - 1 / math.e) * optimum


@pytest.mark.parametrize(("row_count", "k", "weight"), [(20, 20, 1.0), (100, 40, 0.1), (100, 7, 1.0), (250, 100, 30.0)])
def test_small_inputs_match_dense_greedy_in_order(row_count, k, weight):
    x, scores = generate_clusters(row_count), np.random.default_rng(row_count).exponential(size=row_count)
    expected = select_dense_greedy(weight * compute_kernel(x), k, scores / scores.mean())
    assert select_diverse(x, k, scores, weight=weight).tolist() == expected


@pytest.mark.parametrize("seed", range(20))
def test_rounds_equal_sequential_greedy_on_graphs_with_many_ties(seed):
    rng = np.random.default_rng(seed)
    row_count, k = 60, int(rng.integers(1, 61))
    values, scaled_scores = (
        rng.integers(1, 6, (row_count, row_count)) * (rng.random((row_count, row_count)) < 0.08),
        rng.integers(3, size=row_count),
    )
    candidate, row = values.nonzero()
    graph = [torch.tensor(edges) for edges in (row, candidate, values[candidate, row])]
    assert _select_greedy(
        graph, torch.tensor(scaled_scores), k, False, torch.Generator()
    ).tolist() == select_dense_greedy(values, k, scaled_scores)


@pytest.mark.parametrize(
    ("k", "options", "min_relative_gain"),
    [(240, {}, 0.98), (24, {}, 0.95), (240, {"block_size": 128}, 0.97), (240, {"optimizer": "lazier"}, 0.85)],
)
def test_neighbour_graph_retains_most_of_greedy_gain(k, options, min_relative_gain):
    x = generate_clusters(600)
    assert compute_relative_gain(x, select_diverse(x, k, **options)) >= min_relative_gain


def test_neighbour_graph_with_scores():
    x, scores = generate_clusters(500), np.random.default_rng(0).exponential(size=500)
    selected = select_diverse(x, 200, scores, weight=50.0)
    assert compute_relative_gain(x, selected, scores / scores.mean() / 50) >= 0.98


def test_subsampled_pool_covers_every_cluster_and_top_score():
    row_count = 30_000
    cluster, scores = np.arange(row_count) % 4, np.zeros(row_count)
    x = np.eye(4)[cluster] + 0.01 * np.random.default_rng(0).normal(size=(row_count, 4))
    scores[12_345] = 1
    selected = select_diverse(x, 4, scores)
    assert selected[0] == 12_345 and sorted(cluster[selected]) == [0, 1, 2, 3]


@pytest.mark.parametrize(("row_count", "count"), [(50, 50), (300, 8), (1100, 5)])
def test_neighbours_are_exact_within_one_block(row_count, count):
    x = generate_clusters(row_count)
    indices, squares = find_nearest_neighbours(torch.tensor(x), count, row_count, torch.Generator())
    np.testing.assert_array_equal(np.sort(indices), np.sort(compute_distances(x).argsort()[:, :count]))
    np.testing.assert_allclose(squares, np.take_along_axis(compute_distances(x), indices.numpy(), 1) ** 2, atol=1e-9)


def test_neighbour_search_crosses_cell_boundaries():
    x = np.random.default_rng(0).normal(size=(1500, 3))
    indices = find_nearest_neighbours(torch.tensor(x), 8, 256, torch.Generator().manual_seed(0))[0].numpy()
    assert (compute_distances(x).argsort()[:, :8, None] == indices[:, None]).any(axis=2).mean() > 0.9


@pytest.mark.parametrize("seed", range(30))
def test_any_size_gives_distinct_rows(seed):
    rng = np.random.default_rng(seed)
    row_count = int(rng.integers(1, 700))
    k, x = int(rng.integers(row_count + 1)), rng.integers(3, size=(row_count, rng.integers(1, 6)))
    scores = rng.integers(3, size=row_count) if seed % 3 else None
    block_size = int(rng.integers(1, 200))
    assert_valid_selection(
        select_diverse(x, k, scores, optimizer=OPTIMIZERS[seed % 2], block_size=block_size), row_count, k
    )


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(("row_count", "k"), [(0, 0), (1, 0), (1, 1), (2, 1), (9, 9), (400, 1), (400, 150), (400, 400)])
def test_edge_sizes_and_equal_features(row_count, k, optimizer):
    for x in (generate_clusters(row_count), np.zeros((row_count, 3)), np.full((row_count, 3), 0.1)):
        assert_valid_selection(select_diverse(x, k, optimizer=optimizer, block_size=64), row_count, k)


@pytest.mark.parametrize("copies", [3, 20])
def test_duplicates_are_selected_last(copies):
    selected = select_diverse(np.repeat(generate_clusters(40), copies, axis=0), 40)
    assert len(set(selected // copies)) == 40


def test_zero_weight_or_equal_features_selects_top_scores():
    scores = np.random.default_rng(0).random(400)
    expected = np.argsort(-scores)[:50].tolist()
    assert select_diverse(generate_clusters(400), 50, scores, weight=0).tolist() == expected
    assert select_diverse(np.ones((400, 2)), 50, scores).tolist() == expected


def test_selection_is_invariant_to_scale_and_offset():
    x, scores = generate_clusters(100), np.random.default_rng(0).random(100)
    expected = select_diverse(x, 30, scores).tolist()
    for features in (x * 1e200, x * 1e-200, x + 1e8, (x * 1e30).astype(np.float32)):
        assert select_diverse(features, 30, scores).tolist() == expected
    assert select_diverse(x, 30, scores * 1e308).tolist() == expected
    for weight in (1e-300, 1e300):
        assert select_diverse(x, 30, np.zeros(100), weight=weight).tolist() == select_diverse(x, 30).tolist()


def test_array_types_agree_and_inputs_are_unmodified():
    x = np.random.default_rng(0).integers(-100, 100, (300, 4)).astype(np.float32)
    original, read_only = x.copy(), x.copy()
    read_only.flags.writeable = False
    expected = select_diverse(x, 90).tolist()
    tensors = [torch.tensor(x, dtype=dtype, requires_grad=True) for dtype in (torch.half, torch.bfloat16, torch.float)]
    for features in (*tensors, read_only, x.astype(np.float16), x.astype(">f4"), x[::-1].copy()[::-1], x.astype(int)):
        assert select_diverse(features, np.int64(90)).tolist() == expected
    with torch.autocast("cpu"):
        assert select_diverse(x, 90).tolist() == expected
    np.testing.assert_array_equal(x, original)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_seed_determines_selection_and_global_generators_are_unmodified(optimizer):
    torch_state, numpy_state = torch.get_rng_state(), str(np.random.get_state())
    first, repeated, other = (
        select_diverse(generate_clusters(500), 200, optimizer=optimizer, block_size=128, seed=seed).tolist()
        for seed in (1, 1, 2)
    )
    assert first == repeated != other
    assert torch.equal(torch.get_rng_state(), torch_state) and str(np.random.get_state()) == numpy_state


@pytest.mark.parametrize(
    ("error", "name", "values"),
    [
        (ValueError, "features", [np.ones(3), np.ones((3, 0)), np.ones((3, 2, 2))]),
        (ValueError, "features", [[[0], [1], [non_finite]] for non_finite in (math.nan, math.inf, -math.inf)]),
        (TypeError, "features", [[["a"]], torch.ones(3, 2, dtype=torch.cfloat)]),
        (ValueError, "k", [-1, 4]),
        (TypeError, "k", [0.4, True, None]),
        (ValueError, "scores", [[1, 2], [[1], [2], [3]], [1, -1, 1], [1, math.nan, 1], [1, math.inf, 1]]),
        (ValueError, "weight", [-1, math.nan, math.inf]),
        (ValueError, "optimizer", ["eager"]),
        (ValueError, "block_size", [0]),
        (ValueError, "seed", [-1]),
    ],
)
def test_error_names_invalid_parameter(error, name, values):
    for value in values:
        with pytest.raises(error, match=f"^{name} must"):
            select_diverse(**{"features": np.eye(3), "k": 2, name: value})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize(("optimizer", "min_relative_gain"), [("lazy", 0.97), ("lazier", 0.85)])
def test_cuda_selection_is_deterministic_and_near_greedy(optimizer, min_relative_gain):
    x = generate_clusters(600)
    features, scores = torch.tensor(x, dtype=torch.half, device="cuda"), torch.ones(600, device="cuda")
    first, repeated = (select_diverse(features, 240, scores, optimizer=optimizer, block_size=128) for _ in range(2))
    assert first.tolist() == repeated.tolist()
    assert compute_relative_gain(x, first) >= min_relative_gain
