"""Read the log-probabilities that a loss has saved for its backward pass, instead of computing them again."""

from typing import Any

import torch
from torch import Tensor

from hf_dihcl.losses.gradient_hooks import get_gradient_edge

# The operations that transformers and Trainer apply to a cross-entropy, and to the logits before it.
REDUCING_NODES = frozenset(["NllLossBackward0", "DivBackward0", "DivBackward1", "MulBackward0", "MulBackward1"])
PRESERVING_NODES = frozenset(["ViewBackward0", "ToCopyBackward0"])


def find_saved_log_probs(loss: Tensor, logits: Tensor) -> Tensor | None:
    """Return the float32 log-softmax of `logits`, of shape `(token_count, class_count)`, if `loss` holds it."""
    node: Any = loss.grad_fn
    while node is not None and node.name() in REDUCING_NODES | PRESERVING_NODES:
        node = node.next_functions[0][0]
    if (log_probs := _read_log_probs(node)) is None:
        return None
    source, expected_source = node.next_functions[0][0], get_gradient_edge(logits).node
    while source is not None and source is not expected_source and source.name() in PRESERVING_NODES:
        source = source.next_functions[0][0]
    has_layout = log_probs.shape == (logits.shape[:-1].numel(), logits.shape[-1])
    return log_probs if source is expected_source and has_layout and log_probs.dtype == torch.float32 else None


def _read_log_probs(node: Any) -> Tensor | None:
    """A hook that offloads or recomputes saved tensors expects to be called once, so those are not read."""
    name = node and node.name()
    if name == "LogSoftmaxBackward0" and node._saved_dim == 1 and node._raw_saved_result.unpack_hook is None:
        return node._saved_result.detach()
    if name == "InplaceCrossEntropyBackward":  # never runs under such a hook
        return node.saved_tensors[0].detach()
    return None
