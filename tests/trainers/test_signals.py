"""Each progress signal, and each penalty's gradient, against autograd on a copy of the model."""

from copy import deepcopy

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.nn.functional import softplus
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from transformers import TrainerCallback

from toys import Net, build_syllabus_trainer, build_tasks, flatten_gradients, flatten_weights
from zoo import MODELS, collate_rows

LEARNING_RATE = 0.1
ONE_STEP = {"max_steps": 1, "optim": "sgd", "learning_rate": LEARNING_RATE, "train_sampling_strategy": "sequential"}


def get_batch(name, start=0):
    task = build_tasks()[name].with_format("torch")
    actual = task[[index % len(task) for index in range(start, start + 4)]]
    return {"x": actual["x"], "labels": actual["labels"]}


def compute_loss_at(model, vector, batch):
    """The loss and its gradient at the given weights, without dropout."""
    model = deepcopy(model).eval()
    vector_to_parameters(vector.detach().clone(), model.parameters())
    loss = model(**batch)["loss"]
    return loss.item(), parameters_to_vector(torch.autograd.grad(loss, model.parameters()))


def train_one_step(output_directory, signal, model, config=None, **settings):
    """The trainer after one step, the task it drew, and the reward that the bandit's scaler was given."""
    trainer = build_syllabus_trainer(
        output_directory,
        {"signal": signal, "target_task": "b", "score_every": 1, **(config or {})},
        model,
        **ONE_STEP | settings,
    )
    trainer.train()
    return trainer, "abc"[trainer.task_scheduler.task_index], trainer.task_scheduler.scaler.state.reservoir[0]


@pytest.mark.parametrize("signal", ["pg", "spg", "tpg", "mpg"])
@pytest.mark.parametrize("seed", range(3))
def test_prediction_gains_are_free_of_dropout(tmp_path, signal, seed):
    model, before = Net(dropout=0.5), flatten_weights(Net())
    trainer, task, actual = train_one_step(tmp_path, signal, model, seed=seed)
    if signal == "mpg":
        scored = "abc"[trainer._syllabus_run.scored_loader.state.positions.argmax()]
    else:
        scored = "b" if signal == "tpg" else task
    batch = get_batch(scored)
    assert actual == pytest.approx(
        compute_loss_at(model, before, batch)[0] - compute_loss_at(model, flatten_weights(model), batch)[0], abs=1e-6
    )


@pytest.mark.parametrize("signal", ["gpg", "gl2g", "l2g"])
@pytest.mark.parametrize("accumulation_steps", [1, 2])
def test_gradient_signals_come_before_clipping_and_without_the_penalty(tmp_path, signal, accumulation_steps):
    model, before = Net(), flatten_weights(Net())
    sizes = {"per_device_train_batch_size": 4 // accumulation_steps, "gradient_accumulation_steps": accumulation_steps}
    _, task, actual = train_one_step(tmp_path, signal, model, {"l2_strength": 0.3}, max_grad_norm=0.01, **sizes)
    loss_gradient = compute_loss_at(model, before, get_batch(task))[1]
    total = loss_gradient + 0.3 * before * (signal != "gpg")
    after = before - LEARNING_RATE * 0.01 * total / total.norm()
    torch.testing.assert_close(flatten_weights(model), after)
    expected = {
        "gpg": loss_gradient @ loss_gradient,
        "gl2g": -before @ loss_gradient,
        "l2g": after.double().square().sum() - before.double().square().sum(),
    }
    assert actual * accumulation_steps == pytest.approx(expected[signal].item(), rel=1e-3)


@pytest.mark.parametrize("scale", [1024.0, 2.0**127])
def test_loss_scaling_is_undone_and_a_skipped_step_gives_no_reward(tmp_path, scale):
    model, before = Net(), flatten_weights(Net())
    model.register_forward_hook(lambda module, args, outputs: {**outputs, "loss": 100 * outputs["loss"]})
    trainer = build_syllabus_trainer(tmp_path, {"signal": "gl2g", "score_every": 1}, model, **ONE_STEP)
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    trainer.accelerator.unscale_gradients = lambda: trainer.accelerator.scaler.unscale_(trainer.optimizer.optimizer)
    trainer.train()
    expected = -before @ compute_loss_at(model, before, get_batch("abc"[trainer.task_scheduler.task_index]))[1]
    assert trainer.task_scheduler.bandit.state.round_count == (scale == 1024)
    assert trainer.task_scheduler.scaler.state.reservoir[0] == pytest.approx(
        expected.item() * (scale == 1024), rel=1e-4
    )


def test_a_step_that_a_fused_optimiser_skips_leaves_the_posterior_finite(tmp_path):
    model = Net()
    model.register_forward_hook(lambda module, args, outputs: {**outputs, "loss": 100 * outputs["loss"]})
    trainer = build_syllabus_trainer(
        tmp_path, {"signal": "vcg", "score_every": 1}, model, max_steps=3, optim="adamw_torch_fused"
    )
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
    trainer.train()
    assert (
        trainer.task_scheduler.bandit.state.round_count == 0
        and trainer._syllabus_run.meter.posterior.raw_scales.isfinite().all()
    )


@pytest.mark.parametrize("signal", ["vcg", "gvcg"])
def test_variational_signals_and_gradients(tmp_path, signal):
    model, sampled = Net(), []
    model.register_forward_pre_hook(lambda module, args: sampled.append(flatten_weights(module)))
    trainer, task, actual = train_one_step(
        tmp_path, signal, model, {"posterior_scale": 0.1, "kl_samples": 50}, max_grad_norm=0
    )

    def compute_kl(means, raw_scales, prior):
        return kl_divergence(Normal(means, softplus(raw_scales)), Normal(prior[0], softplus(prior[1]))).sum()

    means = flatten_weights(Net()).double()
    prior = torch.stack([means.mean(), (means.var(correction=0) + 0.01).sqrt().expm1().log()])
    start = [each.requires_grad_() for each in (means, torch.full_like(means, 0.1).expm1().log(), prior)]
    noise = (sampled[0] - means.detach()) / 0.1
    assert 0.7 < noise.std() < 1.3
    loss_gradient = compute_loss_at(Net(), sampled[0], get_batch(task))[1].double()
    loss_gradients = torch.autograd.grad(start[0] + softplus(start[1]) * noise, start[:2], loss_gradient)
    kl_gradients, posterior = torch.autograd.grad(compute_kl(*start), start), trainer._syllabus_run.meter.posterior
    torch.testing.assert_close(
        flatten_weights(model), (means - LEARNING_RATE * (loss_gradients[0] + kl_gradients[0] / 50)).float()
    )
    torch.testing.assert_close(posterior.raw_scales.grad, (loss_gradients[1] + kl_gradients[1] / 50).float())
    torch.testing.assert_close(posterior.prior.grad, (kl_gradients[2] / 50).float())
    end = [each.double() for each in (flatten_weights(model), posterior.raw_scales, posterior.prior)]
    expected = (
        compute_kl(*end) - compute_kl(*start)
        if signal == "vcg"
        else -(kl_gradients[0] @ loss_gradients[0] + kl_gradients[1] @ loss_gradients[1])
    )
    assert actual == pytest.approx(expected.item(), rel=1e-3)


def test_the_priors_gradient_away_from_its_optimum(tmp_path):
    posterior = train_one_step(tmp_path, "vcg", Net(), {"kl_samples": 2})[0]._syllabus_run.meter.posterior
    posterior.prior += 0.5
    posterior.sample_weights(0)
    posterior.restore_means()
    posterior.compute_gradients()
    prior = posterior.prior.clone().requires_grad_()
    distribution = Normal(posterior.weights.get_values(), softplus(posterior.raw_scales))
    (kl_divergence(distribution, Normal(prior[0], softplus(prior[1]))).sum() / 2).backward()
    torch.testing.assert_close(posterior.prior.grad, prior.grad)


def test_scoring_leaves_batchnorm_and_the_random_state_untouched(tmp_path):
    actual = []
    for signal in ("uniform", "pg"):
        model = Net(dropout=0.3)
        model.body.insert(1, nn.BatchNorm1d(8))
        build_syllabus_trainer(tmp_path, {"signal": signal, "step_size": 0, "score_every": 1}, model).train()
        actual.append(model.state_dict())
    torch.testing.assert_close(*actual, rtol=0, atol=0)


def test_lora_adapters_train_variationally_and_are_saved_as_their_means(tmp_path):
    base, data, _ = MODELS["causal language model"]()
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
    frozen, means = model.base_model.model.lm_head.weight.clone(), []

    class MeansCallback(TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            means.append(
                torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad])
                - LEARNING_RATE * flatten_gradients(model)
            )

    trainer_kwargs = {"data_collator": collate_rows, "callbacks": [MeansCallback()]}
    trainer = build_syllabus_trainer(
        tmp_path, {"signal": "gvcg"}, model, {"a": data, "b": data}, trainer_kwargs, **ONE_STEP
    )
    trainer.train()
    trainer.save_model()
    saved = torch.cat([each.flatten() for each in load_file(tmp_path / "adapter_model.safetensors").values()])
    torch.testing.assert_close(saved, means[0])
    assert torch.equal(model.base_model.model.lm_head.weight, frozen)
