"""Measure `select_diverse` against exact greedy, apricot-select and submodlib-py, on one thread (Linux only).

    pip install apricot-select submodlib-py
    python -m benchmarks.diversity FASHION_MNIST_TRAIN_PARQUET

Times are CPU seconds, from features to indices. Quality is (f(S) - f(random)) / (f(reference) - f(random)), where f is
Eq. 5 on the full kernel. The reference is exact greedy, which is itself approximate, so quality can exceed 1.
"""

import argparse
import heapq
import io
import json
import multiprocessing
import platform
import statistics
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch
from PIL import Image
from torch import Tensor

from hf_dihcl.sampling.diversity import select_diverse

ROW_COUNT = 10_000
Record = dict[str, Any]


def load_fashion_features(path: Path) -> Tensor:
    """Return the images' first 128 principal components, largest first."""
    images = [np.asarray(Image.open(io.BytesIO(row["bytes"]))) for row in pq.read_table(path)["image"].to_pylist()]
    pixels = torch.from_numpy(np.stack(images)).flatten(1).float()
    pixels -= pixels.mean(dim=0)
    return pixels @ torch.linalg.eigh(pixels[:ROW_COUNT].T @ pixels[:ROW_COUNT]).eigenvectors[:, -128:].flip(1)


def generate_relu_clusters(row_count: int, feature_count: int) -> Tensor:
    """Return 100 clusters of unequal size and variance in 24 dimensions, passed through a random ReLU layer."""
    rng = np.random.default_rng(0)
    sizes = 1 / np.arange(1, 101)
    cluster = rng.choice(100, row_count, p=sizes / sizes.sum())
    latent = rng.normal(size=(100, 24))[cluster] + rng.uniform(0.3, 1, (100, 1))[cluster] * rng.normal(
        size=(row_count, 24)
    )
    return (torch.from_numpy(latent).float() @ torch.from_numpy(rng.normal(size=(24, feature_count))).float()).relu_()


def generate_heavy_tails(row_count: int, feature_count: int) -> Tensor:
    """Return Student-t coordinates whose scales decay as a power law."""
    return torch.from_numpy(
        np.random.default_rng(0).standard_t(4, (row_count, feature_count)) / np.arange(1, feature_count + 1) ** 0.7
    ).float()


def standardise_features(features: Tensor) -> Tensor:
    return (features - features.mean(dim=0)) / torch.pdist(features[:2000]).mean()


def compute_dense_kernel(features: Tensor) -> np.ndarray:
    points = standardise_features(features)
    half_norms = points.square().sum(dim=1) / 2
    return (points @ points.T).sub_(half_norms).sub_(half_norms[:, None]).exp_().numpy()


def compute_objective(
    features: Tensor, selected_indices: np.ndarray, scaled_scores: np.ndarray, weight: float
) -> float:
    points = standardise_features(features)
    half_norms = points.square().sum(dim=1) / 2
    selected_points, offsets = points[selected_indices].T, half_norms[selected_indices]
    total = float(len(selected_indices))
    for rows in torch.from_numpy(np.setdiff1d(np.arange(len(points)), selected_indices)).split(256):
        total += (
            ((points[rows] @ selected_points).sub_(offsets).amax(dim=1) - half_norms[rows]).exp().double().sum().item()
        )
    return float(scaled_scores[selected_indices].sum() + weight * total)


def select_exact_greedy(features: Tensor, k: int, scaled_scores: np.ndarray, weight: float) -> np.ndarray:
    kernel = compute_dense_kernel(features)
    coverage = np.zeros(len(kernel), dtype=np.float32)
    heap = sorted((-float(gain), i) for i, gain in enumerate(scaled_scores + weight * kernel.sum(axis=1)))
    selected_indices: list[int] = []
    while len(selected_indices) < k:
        i = heapq.heappop(heap)[1]
        gain = float(scaled_scores[i] + weight * np.maximum(kernel[i] - coverage, 0).sum())
        if gain >= -heap[0][0]:
            selected_indices.append(i)
            coverage = np.maximum(coverage, kernel[i])
        else:
            heapq.heappush(heap, (-gain, i))
    return np.array(selected_indices)


def select_apricot_dense(features: Tensor, k: int) -> np.ndarray:
    from apricot import FacilityLocationSelection

    kernel = compute_dense_kernel(features).astype(np.float64)
    return FacilityLocationSelection(k, metric="precomputed", optimizer="lazy").fit(kernel).ranking


def select_apricot_sparse(features: Tensor, k: int) -> np.ndarray:
    """Run apricot on a 16-nearest-neighbour graph from scikit-learn."""
    from apricot import FacilityLocationSelection
    from sklearn.neighbors import kneighbors_graph

    graph = kneighbors_graph(standardise_features(features).numpy(), 16, mode="distance", include_self=True).T.tocsr()
    graph.data = np.exp(-(graph.data.astype(np.float64) ** 2) / 2)
    return FacilityLocationSelection(k, metric="precomputed", optimizer="lazy").fit(graph).ranking


def select_submodlib_dense(features: Tensor, k: int) -> np.ndarray:
    from submodlib import FacilityLocationFunction

    function = FacilityLocationFunction(len(features), "dense", separate_rep=False, sijs=compute_dense_kernel(features))
    return np.array([i for i, _ in function.maximize(k, optimizer="LazyGreedy", show_progress=False)])


def time_call(call: Callable[[], np.ndarray], repeats: int = 1) -> tuple[np.ndarray, float]:
    """Return the call's result and its median CPU time."""
    seconds = []
    for _ in range(repeats):
        start = time.process_time()
        selected_indices = call()
        seconds.append(time.process_time() - start)
    return selected_indices, statistics.median(seconds)


def build_quality_function(
    features: Tensor, reference: np.ndarray, scaled_scores: np.ndarray, weight: float, sample_count: int = 3
) -> Callable:
    """Return a function from selected indices to their quality."""
    compute_value = partial(compute_objective, features, scaled_scores=scaled_scores, weight=weight)
    rng = np.random.default_rng(0)
    random_value = statistics.mean(
        compute_value(rng.permutation(len(features))[: len(reference)]) for _ in range(sample_count)
    )
    reference_value = compute_value(reference)
    return lambda selected_indices: (compute_value(selected_indices) - random_value) / (reference_value - random_value)


def log_record(**fields: Any) -> Record:
    fields = {name: round(value, 4) if isinstance(value, float) else value for name, value in fields.items()}
    print(fields, flush=True)
    return fields


def compare_with_greedy(name: str, features: Tensor) -> list[Record]:
    records, no_scores = [], np.zeros(ROW_COUNT)
    reference = select_exact_greedy(features, 4000, no_scores, 1.0)
    for k in (4000, 200):
        compute_quality = build_quality_function(features, reference[:k], no_scores, 1.0)
        for optimizer in ("lazy", "lazier"):
            selected_indices, seconds = time_call(
                partial(select_diverse, features, k, optimizer=optimizer), 3 if k == 4000 else 1
            )
            records.append(
                log_record(data=name, k=k, method=optimizer, seconds=seconds, quality=compute_quality(selected_indices))
            )
        for baseline in (select_apricot_dense, select_submodlib_dense, select_apricot_sparse) if k == 4000 else ():
            # apricot compiles its kernels again in every fit, so the time of a tiny warm fit is subtracted.
            fit_small_input = partial(baseline, features[:100], 10)
            if name == "fashion":
                fit_small_input()
            warm_up_seconds = time_call(fit_small_input)[1]
            selected_indices, seconds = time_call(partial(baseline, features, k))
            fields = {
                "seconds": seconds - warm_up_seconds,
                "warm_up_seconds": warm_up_seconds,
                "quality": compute_quality(selected_indices),
            }
            records.append(log_record(data=name, k=k, method=baseline.__name__.removeprefix("select_"), **fields))
    return records


def measure_with_scores(features: Tensor) -> list[Record]:
    records = []
    scores = np.random.default_rng(0).exponential(size=ROW_COUNT)
    scaled_scores = scores / scores.mean()
    for weight in (1.0, 30.0):
        compute_quality = build_quality_function(
            features, select_exact_greedy(features, 4000, scaled_scores, weight), scaled_scores, weight
        )
        selected_indices, top_score_indices = (
            select_diverse(features, 4000, scores, weight=weight),
            np.argsort(-scores)[:4000],
        )
        records.append(
            log_record(
                k=4000,
                weight=weight,
                quality=compute_quality(selected_indices),
                quality_of_top_scores=compute_quality(top_score_indices),
            )
        )
    return records


def read_status_megabytes(field: str) -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024 / 1e6


def measure_at_scale(row_count: int, k: int) -> Record:
    """Measure time and peak memory beyond the features. Needs a fresh process."""
    torch.set_num_threads(1)
    features = generate_relu_clusters(row_count, 640)
    initial_megabytes = read_status_megabytes("VmRSS")
    seconds = time_call(partial(select_diverse, features, k))[1]
    return log_record(
        n=row_count,
        d=640,
        k=k,
        seconds=seconds,
        extra_megabytes=round(read_status_megabytes("VmHWM") - initial_megabytes),
    )


def main() -> None:
    from threadpoolctl import threadpool_limits

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("fashion_mnist", type=Path, help="Parquet file of Fashion-MNIST's training split.")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results" / "diversity.json")
    args = parser.parse_args()
    packages = ("torch", "numpy", "apricot-select", "submodlib-py", "numba", "scikit-learn")
    cpu = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name"))
    results: Record = {
        "cpu": cpu.split(":")[1].strip(),
        "threads": 1,
        "versions": {"python": platform.python_version(), **{name: version(name) for name in packages}},
    }
    import sklearn.neighbors  # noqa: F401  (The limit reaches only the libraries that are already loaded.)

    threadpool_limits(1)
    torch.set_num_threads(1)

    fashion = load_fashion_features(args.fashion_mnist)
    datasets = {
        "fashion": fashion[:ROW_COUNT],
        "relu_clusters": generate_relu_clusters(ROW_COUNT, 128),
        "heavy_tails": generate_heavy_tails(ROW_COUNT, 128),
        "gaussian_noise": torch.randn(ROW_COUNT, 128, generator=torch.Generator().manual_seed(1)),
    }
    results["10000_x_128"] = [row for name, features in datasets.items() for row in compare_with_greedy(name, features)]
    results["fashion_10000_x_128_with_scores"] = measure_with_scores(fashion[:ROW_COUNT])
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        cases = [(50_000, 20_000), (500_000, 200_000)]
        results["relu_clusters_at_scale"] = pool.starmap(measure_at_scale, cases, chunksize=1)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
