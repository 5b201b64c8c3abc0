"""Clipping and updating on a CPU give the weights and the logs of `Trainer`, with less work."""

import math
from unittest.mock import patch

import pytest
import torch
from accelerate import Accelerator
from transformers import Trainer

from hf_dihcl.trainers.cpu_update import streamline_cpu_update
from hf_dihcl.trainers.model_profile import unwrap_model
from toys import Net, build_arguments, build_dataset, build_trainer, flatten_weights, train_trainer


def build_parameters(dtypes, scale):
    generator = torch.Generator().manual_seed(0)
    parameters = [torch.nn.Parameter(torch.zeros(3, 5, dtype=dtype)) for dtype in (*dtypes, torch.float32)]
    for parameter in parameters[:-1]:  # the last one has no gradient
        parameter.grad = scale * torch.randn(3, 5, generator=generator).to(parameter.dtype)
    return parameters


@pytest.mark.parametrize("dtypes", [[], [torch.float32] * 3, [torch.float32, torch.bfloat16, torch.float32]])
@pytest.mark.parametrize("scale", [0, 0.01, 10, math.inf, math.nan])
@pytest.mark.parametrize(("max_norm", "norm_type"), [(1, 2), (0.3, 2), (math.inf, 2), (1, 1)])
def test_clipping_equals_that_of_accelerate(dtypes, scale, max_norm, norm_type):
    accelerator = Accelerator(cpu=True)
    expected, actual = build_parameters(dtypes, scale), build_parameters(dtypes, scale)
    expected_norm = accelerator.clip_grad_norm_(expected, max_norm, norm_type)
    with streamline_cpu_update(accelerator, torch.optim.SGD(actual)):
        norm = accelerator.clip_grad_norm_(actual, max_norm, norm_type)
    torch.testing.assert_close(
        [norm, *(x.grad for x in actual)], [expected_norm, *(x.grad for x in expected)], rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("max_grad_norm", [0, 0.5])
def test_weights_and_logged_norms_equal_those_of_trainer(tmp_path, max_grad_norm):
    settings = {"max_grad_norm": max_grad_norm, "logging_steps": 1}
    plain = Trainer(Net(), build_arguments(tmp_path, **settings), train_dataset=build_dataset())
    plain.train()
    swap = train_trainer(tmp_path, {"budget": 1}, **settings)
    expected_norms, norms = ([log["grad_norm"] for log in each.state.log_history[:-1]] for each in (plain, swap))
    assert min(expected_norms) < 0.5 < max(expected_norms)
    assert norms == expected_norms
    assert torch.equal(flatten_weights(swap.model), flatten_weights(plain.model))


def test_a_step_multiplies_no_small_gradient_and_searches_for_no_gpu(tmp_path):
    call_counts = []
    for step_count in 2, 8:
        trainer = build_trainer(tmp_path, {"budget": 1}, max_steps=step_count, max_grad_norm=100)
        with (
            patch("torch._foreach_mul_") as multiply,
            patch("torch.accelerator.current_accelerator", return_value=None) as search,
        ):
            trainer.train()
        call_counts.append(search.call_count)
        multiply.assert_not_called()
    assert call_counts[0] == call_counts[1]


def test_unwrapping_a_plain_model_reads_no_package_metadata():
    model = Net()
    with patch("accelerate.utils.other.is_deepspeed_available", return_value=False) as read_metadata:
        assert unwrap_model(model) is model
        read_metadata.assert_not_called()
        assert unwrap_model(torch.compile(torch.nn.DataParallel(model))) is model
