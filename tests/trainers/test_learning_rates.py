import pytest
import torch

from hf_dihcl.trainers.learning_rates import scale_update


def test_merged_step_decays_adams_momentum_as_the_plain_steps_would():
    parameter = torch.nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.AdamW([parameter], lr=0.1, betas=(0.9, 0.999))
    parameter.grad = torch.ones(1)
    optimizer.step()
    parameter.grad = torch.zeros(1)
    with scale_update(optimizer, 3**0.5):
        optimizer.step()
    assert optimizer.state[parameter]["exp_avg"].item() == pytest.approx(0.1 * 0.9 * 0.9 * 0.9)
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["betas"]) == (0.1, (0.9, 0.999))
