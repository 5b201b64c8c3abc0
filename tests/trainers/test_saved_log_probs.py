"""A loss's own log-probabilities are reused only if they are those of the model's logits."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from hf_dihcl.losses.saved_log_probs import find_saved_log_probs
from zoo import build_llama


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("item_count", [None, torch.tensor(7)])
def test_log_probs_of_a_causal_model_are_found(dtype, item_count):
    ids = torch.arange(3, 13).view(2, 5)
    outputs = build_llama().to(dtype)(ids, labels=ids, num_items_in_batch=item_count)
    actual = find_saved_log_probs(outputs.loss * 2, outputs.logits)
    torch.testing.assert_close(actual, outputs.logits.float().log_softmax(-1).flatten(0, 1))


@pytest.mark.parametrize("transform", [lambda x: x / 2, lambda x: x.transpose(0, 1), torch.Tensor.bfloat16])
def test_log_probs_of_other_logits_are_not_used(transform):
    logits = torch.randn(3, 3, 5, requires_grad=True) * 1
    loss = cross_entropy(transform(logits).reshape(-1, 5), torch.zeros(9, dtype=torch.long))
    assert find_saved_log_probs(loss, logits) is None


def test_offloaded_log_probs_are_not_unpacked():
    logits = torch.randn(3, 3, 5, requires_grad=True) * 1
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, pytest.fail):
        loss = cross_entropy(logits.view(-1, 5), torch.zeros(9, dtype=torch.long))
    assert find_saved_log_probs(loss, logits) is None
