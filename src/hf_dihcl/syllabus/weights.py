"""A model's trainable weights, and their gradient, as flat vectors."""

from collections.abc import Iterable

import torch
from torch import Tensor


class FlatWeights:
    """Reads and writes the trainable parameters of `model` as one float32 vector."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.sizes, self.device = [parameter.numel() for parameter in self.parameters], self.parameters[0].device
        self.loss_scale = 1.0  # the factor by which fp16 training has scaled the gradients

    def _concatenate(self, parts: Iterable[Tensor]) -> Tensor:
        return torch.cat([part.detach().reshape(-1).to(self.device) for part in parts]).float()

    def _split(self, vector: Tensor) -> Iterable[tuple[torch.nn.Parameter, Tensor]]:
        for parameter, part in zip(self.parameters, vector.split(self.sizes), strict=True):
            yield parameter, part.view(parameter.shape).to(parameter)

    def get_values(self) -> Tensor:
        return self._concatenate(self.parameters)

    def get_gradient(self) -> Tensor:
        gradient = self._concatenate(
            torch.zeros_like(each) if each.grad is None else each.grad for each in self.parameters
        )
        return gradient if self.loss_scale == 1 else gradient.div_(self.loss_scale)

    def compute_gradient_norm(self) -> Tensor:
        """Return the norm without the copy that `get_gradient` makes, which may not fit in memory."""
        gradients = [each.grad for each in self.parameters if each.grad is not None]
        return torch.nn.utils.get_total_norm(gradients).float() / self.loss_scale

    @torch.no_grad()
    def set_values(self, vector: Tensor) -> None:
        for parameter, part in self._split(vector):
            parameter.copy_(part)

    def add_to_gradient(self, vector: Tensor, coefficient: float) -> None:
        for parameter, part in self._split(vector):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            parameter.grad.add_(part, alpha=coefficient * self.loss_scale)


def cast_to_float64(values: Tensor) -> Tensor:
    """Return `values` in float64, since float32 loses one step's change to a sum over all weights."""
    return (values.cpu() if values.is_mps else values).double()
