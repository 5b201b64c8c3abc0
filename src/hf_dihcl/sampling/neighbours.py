"""Nearest-neighbour graphs by chunked matrix products, on the features' own device.

`similarity` is x.y - |y|^2 / 2, which for a fixed x is largest at the nearest y.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

_CHUNK_SIZE = 2**20  # Entries in one matrix product.
_KMEANS_ROWS_PER_CELL = 32
_KMEANS_STEPS = 3
_GROUP_SIZE = 8  # Columns per group in `_compute_topk`.


def find_nearest_neighbours(
    points: Tensor, neighbour_count: int, block_size: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Find each row's nearest rows. A row counts as its own neighbour.

    Args:
        points: Shape `(row_count, feature_count)`, centred for precision.
        neighbour_count: The number of neighbours of each row.
        block_size: The number of rows that each row is compared with: at least 8, and at least `neighbour_count`.
            The search is exact for `row_count <= block_size`.
        generator: Samples the rows that k-means is fitted to.

    Returns:
        The neighbours' indices and squared distances, each of shape `(row_count, neighbour_count)`, unsorted.
    """
    row_count = len(points)
    indices = torch.empty(row_count, neighbour_count, dtype=torch.int64, device=points.device)
    distances = points.new_empty(row_count, neighbour_count)
    half_norms = torch.linalg.vector_norm(points, dim=1).square() / 2
    for cell, block in _iterate_blocks(points, half_norms, block_size, generator):
        targets, offsets = points.index_select(0, block).T, half_norms.index_select(0, block)
        for rows in cell.split(max(64, _CHUNK_SIZE // len(block))):
            similarity, columns = _compute_topk((points.index_select(0, rows) @ targets).sub_(offsets), neighbour_count)
            neighbour_indices = block.take(columns)
            indices.index_copy_(0, rows, neighbour_indices)
            distances.index_copy_(
                0, rows, 2 * (half_norms[rows, None] - similarity) * (neighbour_indices != rows[:, None])
            )
    return indices, distances.clamp_(min=0)


def _iterate_blocks(
    points: Tensor, half_norms: Tensor, block_size: int, generator: torch.Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield disjoint cells of rows, each with its block: the cell plus the other rows nearest to its centre."""
    row_count = len(points)
    if row_count <= block_size:
        all_indices = torch.arange(row_count, device=points.device)
        yield all_indices, all_indices
        return
    # A smaller cell is better surrounded by its block, but each cell costs a pass over all rows. So a cell is an eighth
    # of a block while those passes are cheap beside the search, and half a block at most.
    cell_count = min(8 * row_count // block_size, max(block_size // 24, 2 * row_count // block_size))
    centres = _fit_kmeans(points, cell_count, generator)
    assignments = _assign_clusters(points, centres)
    members = assignments.argsort(stable=True).split(assignments.bincount(minlength=cell_count).tolist())
    max_cell_size = min(2 * row_count // cell_count, 3 * block_size // 4)
    for start in range(0, cell_count, 32):
        batch = slice(start, start + 32)
        for similarity, rows in zip((centres[batch] @ points.T).sub_(half_norms), members[batch], strict=True):
            for cell in rows.split(max_cell_size) if len(rows) else ():
                yield cell, similarity.index_fill(0, cell, torch.inf).topk(block_size, sorted=False).indices


def _fit_kmeans(points: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Return `count` approximate cluster centres, fitted to a sample of the rows."""
    rows = torch.randperm(len(points), generator=generator)[: _KMEANS_ROWS_PER_CELL * count]
    sample = points[rows.to(points.device)]
    centres = sample[:count]
    for _ in range(_KMEANS_STEPS):
        assignments = _assign_clusters(sample, centres)
        # Unlike index_add_, index_put_ sums in a fixed order on CUDA. The old centre keeps an empty cluster in place.
        centres = centres.index_put((assignments,), sample, accumulate=True) / (
            assignments.bincount(minlength=count)[:, None] + 1
        )
    return centres


def _assign_clusters(points: Tensor, centres: Tensor) -> Tensor:
    """Return the index of each row's nearest centre."""
    half_norms = centres.square().sum(dim=1) / 2
    chunks = points.split(max(64, _CHUNK_SIZE // len(centres)))
    return torch.cat([(chunk @ centres.T).sub_(half_norms).max(dim=1).indices for chunk in chunks])


def _compute_topk(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return `values.topk(count)`, unsorted. Wide rows are first reduced to the column groups with top maxima."""
    height, width = values.shape
    group_count = width // _GROUP_SIZE
    if group_count < 8 * count:
        return values.topk(count, sorted=False)
    maxima = values[:, : group_count * _GROUP_SIZE].unflatten(1, (_GROUP_SIZE, group_count)).amax(dim=1)
    offsets = group_count * torch.arange(_GROUP_SIZE, device=values.device)
    columns = (maxima.topk(count, sorted=False).indices[:, :, None] + offsets).flatten(1)
    remaining_columns = torch.arange(group_count * _GROUP_SIZE, width, device=values.device).expand(height, -1)
    columns = torch.cat([columns, remaining_columns], dim=1)
    top_values, top_indices = values.gather(1, columns).topk(count, sorted=False)
    return top_values, columns.gather(1, top_indices)
