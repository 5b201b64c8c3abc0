"""The measures of learning progress: those of Graves et al. (2017)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

lazy from hf_dihcl.syllabus.weights import cast_to_float64

# A dataclass resolves the lazy imports in its annotations, and reports must not load torch.
if TYPE_CHECKING:
    from torch import Tensor

    from hf_dihcl.syllabus.variational import Posterior
    from hf_dihcl.syllabus.weights import FlatWeights


@dataclass
class SignalInputs:
    """The values that a signal can read."""

    weights: FlatWeights
    compute_loss: Callable[[], Tensor]  # on the signal's rows, without dropout, at the posterior mean
    posterior: Posterior | None = None


@dataclass(frozen=True)
class Signal:
    """A measure of learning progress. To add one, add an entry to `SIGNALS`.

    `measure` is called after the backward pass. With `is_difference`, it is called again after the optimiser's
    step, and the progress is its increase.
    """

    measure: Callable[[SignalInputs], Tensor]
    is_difference: bool = False
    # The rows of `compute_loss`: the step's own, or new ones from its task, the target task or any task.
    scored_rows: Literal["trained", "same", "target", "any"] | None = None
    penalty: Literal["kl", "l2"] | None = None  # added to the training loss


def _compute_negative_loss(inputs: SignalInputs) -> Tensor:
    return -inputs.compute_loss()


def _compute_squared_gradient_norm(inputs: SignalInputs) -> Tensor:
    return inputs.weights.compute_gradient_norm().square()


def _compute_kl(inputs: SignalInputs) -> Tensor:
    assert inputs.posterior is not None
    return inputs.posterior.compute_kl()


def _compute_kl_derivative(inputs: SignalInputs) -> Tensor:
    assert inputs.posterior is not None
    kl_gradients, loss_gradients = inputs.posterior.kl_gradients, inputs.posterior.loss_gradients
    return -(kl_gradients[0] @ loss_gradients[0] + kl_gradients[1] @ loss_gradients[1])


def _compute_squared_weight_norm(inputs: SignalInputs) -> Tensor:
    values = cast_to_float64(inputs.weights.get_values())
    return values @ values


def _compute_weight_norm_derivative(inputs: SignalInputs) -> Tensor:
    return -(inputs.weights.get_values() @ inputs.weights.get_gradient())


SIGNALS = {
    "pg": Signal(_compute_negative_loss, is_difference=True, scored_rows="trained"),
    "gpg": Signal(_compute_squared_gradient_norm),
    "spg": Signal(_compute_negative_loss, is_difference=True, scored_rows="same"),
    "tpg": Signal(_compute_negative_loss, is_difference=True, scored_rows="target"),
    "mpg": Signal(_compute_negative_loss, is_difference=True, scored_rows="any"),
    "vcg": Signal(_compute_kl, is_difference=True, penalty="kl"),
    "gvcg": Signal(_compute_kl_derivative, penalty="kl"),
    "l2g": Signal(_compute_squared_weight_norm, is_difference=True, penalty="l2"),
    "gl2g": Signal(_compute_weight_norm_derivative, penalty="l2"),
}
BASELINES = ("uniform", "target")
# These divide each step's rows among the tasks: by `HeldOutPolicy`, or by the prior alone.
ADAPTIVE_MIXTURE_SIGNALS = ("held_out", "alignment")
MIXTURE_SIGNALS = (*ADAPTIVE_MIXTURE_SIGNALS, "fixed")
