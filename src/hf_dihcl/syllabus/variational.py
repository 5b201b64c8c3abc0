"""Variational training of any module: a diagonal Gaussian posterior over its weights, and a learnt Gaussian prior."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from hf_dihcl.syllabus.weights import FlatWeights, cast_to_float64
from hf_dihcl.utils.state import StateDict


def _invert_softplus(scale: Tensor) -> Tensor:
    return scale + torch.log(-torch.expm1(-scale))


class Posterior:
    """Minimises KL / `sample_count` + loss. The module's parameters are the means, so it stays an ordinary module.

    In each step, call `sample_weights` before the forward pass. After the backward pass call `restore_means`,
    `compute_gradients` and `add_gradients`. Call `step_optimizer` with the module's optimiser.
    """

    def __init__(self, weights: FlatWeights, scale: float, sample_count: int) -> None:
        self.weights, self.sample_count, means = weights, sample_count, weights.get_values()
        self.raw_scales = _invert_softplus(torch.full_like(means, scale))
        prior_scale = (means.var(correction=0) + scale**2).sqrt()
        self.prior = torch.stack([means.mean(), _invert_softplus(prior_scale)])  # its mean, and its raw scale
        self.optimizer = torch.optim.Adam([self.raw_scales, self.prior], fused=means.device.type in ("cpu", "cuda"))
        self.means: Tensor | None = None  # kept while the module holds a sample

    def compute_kl(self) -> Tensor:
        means, raw_scales, prior = map(cast_to_float64, (self.weights.get_values(), self.raw_scales, self.prior))
        scales, prior_scale = softplus(raw_scales), softplus(prior[1])
        quadratic_term = (scales @ scales + (means - prior[0]).square().sum()) / prior_scale**2
        return len(means) * (prior_scale.log() - 0.5) - scales.log().sum() + quadratic_term / 2

    def sample_weights(self, seed: int) -> None:
        generator = torch.Generator(self.weights.device).manual_seed(seed)
        self.noise = torch.empty_like(self.raw_scales).normal_(generator=generator)
        self.means, self.scales = self.weights.get_values(), softplus(self.raw_scales)
        self.weights.set_values(torch.addcmul(self.means, self.scales, self.noise))

    def restore_means(self) -> None:
        if self.means is not None:
            self.weights.set_values(self.means)
        self.means = None

    def compute_gradients(self) -> None:
        """Compute the gradients of the loss and of the KL with respect to the means and the raw scales."""
        gradient, softplus_derivatives = self.weights.get_gradient(), self.raw_scales.sigmoid()
        offsets, prior_scale = self.weights.get_values().sub_(self.prior[0]), softplus(self.prior[1])
        precision, scales = prior_scale**-2, self.scales
        self.loss_gradients = gradient, self.noise.mul_(gradient).mul_(softplus_derivatives)
        self.kl_gradients = (
            offsets * precision,
            (scales * precision).sub_(scales.reciprocal()).mul_(softplus_derivatives),
        )
        prior_scale_gradient = (len(offsets) - (scales @ scales + offsets @ offsets) * precision) / prior_scale
        self.prior.grad = (
            torch.stack([-self.kl_gradients[0].sum(), prior_scale_gradient * self.prior[1].sigmoid()])
            / self.sample_count
        )

    def add_gradients(self) -> None:
        self.weights.add_to_gradient(self.kl_gradients[0], 1 / self.sample_count)
        self.raw_scales.grad = self.loss_gradients[1].add(self.kl_gradients[1], alpha=1 / self.sample_count)

    def step_optimizer(self, learning_rate: float) -> None:
        self.optimizer.param_groups[0]["lr"] = learning_rate
        self.optimizer.step()

    def state_dict(self) -> StateDict:
        """Return the scales, the prior and Adam's moments, as flat NumPy arrays."""

        def convert(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
            return {name: tensor.reshape(-1).cpu().numpy() for name, tensor in tensors.items()}

        moments = {str(index): convert(tensors) for index, tensors in self.optimizer.state_dict()["state"].items()}
        return {**convert({"raw_scales": self.raw_scales, "prior": self.prior}), "optimizer": moments}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load the result of `state_dict`."""
        self.raw_scales.copy_(torch.tensor(state_dict["raw_scales"]))
        self.prior.copy_(torch.tensor(state_dict["prior"]))
        moments = {
            int(index): {name: torch.tensor(array[0] if name == "step" else array) for name, array in arrays.items()}
            for index, arrays in state_dict.get("optimizer", {}).items()
        }
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": moments})
