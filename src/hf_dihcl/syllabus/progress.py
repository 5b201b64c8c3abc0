"""Measure one optimiser step's progress, and add the penalty that its signal trains with."""

from collections.abc import Callable

import torch
from torch import Tensor

from hf_dihcl.syllabus.signals import Signal, SignalInputs
from hf_dihcl.syllabus.variational import Posterior
from hf_dihcl.syllabus.weights import FlatWeights


class ProgressMeter:
    """Call `prepare_forward`, `process_gradients` and `finish_step` once in each optimiser step.

    Args:
        signal: The measure of progress.
        model: The model that is trained.
        compute_loss: Returns the loss on the signal's rows, without dropout.
        l2_strength: The coefficient of the L2 penalty, for signals that have one.
        posterior_scale: The initial standard deviation of each weight, for signals with a KL penalty.
        kl_sample_count: The divisor of the KL penalty.
    """

    def __init__(
        self,
        signal: Signal,
        model: torch.nn.Module,
        compute_loss: Callable[[], Tensor],
        *,
        l2_strength: float,
        posterior_scale: float,
        kl_sample_count: int,
    ) -> None:
        self.signal, self.l2_strength, self.weights = signal, l2_strength, FlatWeights(model)
        self.posterior = Posterior(self.weights, posterior_scale, kl_sample_count) if signal.penalty == "kl" else None
        self._inputs = SignalInputs(self.weights, compute_loss, self.posterior)
        self._measurement: Tensor | None = None

    def prepare_forward(self, seed: int) -> None:
        """Sample the step's weights, if training is variational."""
        if self.posterior:
            self.posterior.sample_weights(seed)

    def process_gradients(self, is_scored: bool, loss_scale: float) -> None:
        """Measure and add the penalty. The gradients must be complete, unclipped, and multiplied by `loss_scale`."""
        self.weights.loss_scale = loss_scale
        if self.posterior:
            self.posterior.restore_means()
            self.posterior.compute_gradients()
        self._measurement = self.signal.measure(self._inputs) if is_scored else None
        if self.posterior:
            self.posterior.add_gradients()
        elif self.signal.penalty == "l2":
            self.weights.add_to_gradient(self.weights.get_values(), self.l2_strength)

    def finish_step(self, learning_rate: float) -> Tensor | None:
        """Return the progress of the step that the optimiser just took, or None if it was not scored."""
        if self.posterior:
            self.posterior.step_optimizer(learning_rate)
        if self._measurement is None or not self.signal.is_difference:
            return self._measurement
        return self.signal.measure(self._inputs) - self._measurement
