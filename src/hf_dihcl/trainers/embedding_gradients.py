"""Keep each pass from allocating a gradient for the whole vocabulary, which is slow on a CPU."""

from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hf_dihcl.utils.attributes import override_attributes

# From this size on, glibc always maps new pages for a tensor. Below it, one dense gradient is faster than a sparse one.
MIN_REUSED_BYTES = 2**25


def find_token_embedding(model: nn.Module) -> nn.Embedding | None:
    """Return the model's table of input tokens, if it is a plain one."""
    with suppress(AttributeError, NotImplementedError):
        embedding = model.get_input_embeddings()  # type: ignore[operator]
        if type(embedding) is nn.Embedding and not (embedding.scale_grad_by_freq or embedding.sparse):
            return embedding
    return None


@dataclass
class EmbeddingGradient:
    """One dense gradient for all steps, to which each pass adds the rows of its own tokens."""

    embedding: nn.Embedding
    _buffer: Tensor | None = None

    def release_buffer(self) -> None:
        self._buffer = None

    def accumulate_sparsely(self, pass_count: int) -> AbstractContextManager[None]:
        """Return the context of one of a batch's passes. The gradient that the optimizer gets stays dense."""
        weight = self.embedding.weight
        if pass_count == 1 and weight.nbytes < MIN_REUSED_BYTES:
            return nullcontext()
        if not weight.requires_grad or weight._backward_hooks or weight._post_accumulate_grad_hooks:
            return nullcontext()
        if weight.grad is None:
            if self._buffer is None or self._buffer.shape != weight.shape:
                self._buffer = torch.empty_like(weight)
            weight.grad = self._buffer.zero_()
        return override_attributes(self.embedding, sparse=True)
