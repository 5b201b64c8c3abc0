"""`torch.nn.DataParallel`, simulated on a CPU: it scatters a batch, runs it in a thread and gathers the results."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from hf_dihcl import DIHCLConfig, DIHCLTrainer
from toys import build_arguments
from zoo import build_llama

DEVICE_COUNT = 4


class SimulatedDataParallel(nn.DataParallel):
    def forward(self, **inputs):
        chunks = zip(*(tensor.chunk(DEVICE_COUNT) for tensor in inputs.values()), strict=False)
        with ThreadPoolExecutor(1) as pool:
            outputs = [pool.submit(self.module, **dict(zip(inputs, each, strict=True))).result() for each in chunks]
        logits = torch.cat([each["logits"] for each in outputs])
        return {"loss": torch.cat([each["loss"].reshape(1) for each in outputs]), "logits": logits}


class Classifier(nn.Embedding):
    def forward(self, input_ids, labels):
        logits = super().forward(input_ids).mean(1)
        return {"loss": cross_entropy(logits, labels), "logits": logits}


class ComparingTrainer(DIHCLTrainer):
    """Compares each weighted batch's gradient with that of the weighted mean of its rows on one device."""

    def _wrap_model(self, model, *args, **kwargs):
        return model if isinstance(model, nn.DataParallel) else SimulatedDataParallel(model)

    def _intercept_training_step(self, function, model, inputs, *args):
        batch, parameter = self._get_run().batches[0], next(self.model.parameters())
        loss = super()._intercept_training_step(function, model, inputs, *args)
        if batch is not None and batch.rows.weights is not None and self.args.gradient_accumulation_steps == 1:
            rows = [{name: x[[index]] for name, x in inputs.items()} for index in range(len(batch.rows.weights))]
            losses = torch.stack([self.model(**row)["loss"] for row in rows])
            expected = (losses * torch.from_numpy(batch.rows.weights)).mean() * batch.loss_scale
            torch.testing.assert_close(
                parameter.grad, torch.autograd.grad(expected, parameter)[0], atol=1e-5, rtol=1e-3
            )
            self.compared_sizes.add(len(rows))
        return loss


def train_in_parallel(tmp_path, is_causal, config, **settings):
    torch.manual_seed(0)
    rows = [{"input_ids": x, "labels": x if is_causal else x[0] % 3} for x in torch.randint(3, 12, (160, 6))]
    args = build_arguments(tmp_path, per_device_train_batch_size=4, **settings)
    args._n_gpu = DEVICE_COUNT
    model = build_llama() if is_causal else Classifier(12, 3)
    trainer = ComparingTrainer(model, args, train_dataset=rows, dihcl_config=config)
    trainer.compared_sizes = set()
    trainer.train()
    return trainer


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("budget", [0.35, 0.7])
def test_rows_have_their_weights_however_a_batch_is_scattered(tmp_path, is_causal, budget):
    trainer = train_in_parallel(tmp_path, is_causal, DIHCLConfig(budget=budget, merge_steps=False), num_train_epochs=6)
    assert any(size % DEVICE_COUNT for size in trainer.compared_sizes)


@pytest.mark.parametrize("averages_tokens", [False, True])
def test_causal_loss_is_identified_with_gradient_accumulation(tmp_path, averages_tokens):
    settings = {"gradient_accumulation_steps": 2, "average_tokens_across_devices": averages_tokens}
    trainer = train_in_parallel(tmp_path, True, DIHCLConfig(), num_train_epochs=1, learning_rate=0.0, **settings)
    ids = trainer.train_dataset[7]["input_ids"][None]
    assert trainer.hardness_table()["last_loss"][7] == pytest.approx(trainer.model(ids, labels=ids).loss.item(), 1e-4)
