"""Weight each row's gradient at the model's outputs, after the loss has been reduced to a scalar."""

from collections import deque
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge

from hf_dihcl.losses.layout import BatchLayout


def reaches_sources(loss: Tensor, sources: tuple[Tensor, ...]) -> bool:
    """Return whether the backward pass from `loss` passes through every source.

    It does not if one compiled graph computed both.
    """
    remaining_edges = {(edge.node, edge.output_nr) for edge in map(get_gradient_edge, sources)}
    queue, visited_nodes = deque([loss.grad_fn]), set()
    while queue and remaining_edges:
        node = queue.popleft()
        if node is not None and node not in visited_nodes:
            visited_nodes.add(node)
            edges = [edge for edge in node.next_functions if edge[0] is not None]
            remaining_edges.difference_update(edges)
            queue.extend(child for child, _ in edges)
    return not remaining_edges


def scale_row_gradients(sources: tuple[Tensor, ...], layout: BatchLayout, weights: Tensor) -> None:
    """Multiply each row's gradient by its weight as it passes through `sources`. No tensor is kept alive."""
    for edge in map(get_gradient_edge, sources):
        edge.node.register_prehook(partial(_scale_gradient, edge.output_nr, layout, weights))


def get_gradient_edge(source: Tensor) -> GradientEdge:
    """Return the edge at which the gradient enters `source`, ahead of the float32 copy that mixed precision returns."""
    node: Any = source.grad_fn
    output_index = source.output_nr
    while node is not None and node.name() == "ToCopyBackward0":
        node, output_index = node.next_functions[0]
    return GradientEdge(node, output_index)


def _scale_gradient(index: int, layout: BatchLayout, weights: Tensor, gradients: tuple[Tensor, ...]) -> Any:
    gradient = gradients[index]
    if gradient is None:
        return gradients
    scaled = (gradient * layout.broadcast_row_values(weights, gradient)).to(gradient.dtype)
    return *gradients[:index], scaled, *gradients[index + 1 :]
