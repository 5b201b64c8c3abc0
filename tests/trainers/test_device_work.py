"""What a step asks of the device: kernel launches, waits and compilations. They are counted on the CPU."""

from collections import Counter
from contextlib import nullcontext
from itertools import count

import numpy as np
import pytest
import torch
import transformers as hf
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import cross_entropy
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from hf_dihcl import DIHCLConfig, DIHCLTrainer
from hf_dihcl.losses.features import FeatureHook
from hf_dihcl.losses.forward_pass import ForwardPass
from hf_dihcl.losses.identification import LossContext, identify_reader
from hf_dihcl.losses.layout import BatchLayout
from hf_dihcl.scores.measurements import Normalization
from hf_dihcl.trainers.direct_step import find_direct_step
from hf_dihcl.trainers.model_profile import FlopCounter, ModelProfile
from setups import build_rows
from toys import FROZEN_SETTINGS, Net, build_arguments, build_dataset, build_trainer, generate_tensors, train_trainer
from zoo import build_llama, collate_rows

WAITING_FUNCTIONS = {"item", "tolist", "cpu", "equal", "nonzero", "__bool__", "__float__", "__int__"}


class StepCounter(hf.TrainerCallback):
    """Holds a count for each step."""

    def __init__(self):
        super().__init__()
        self.counts, self.step = Counter(), None

    def on_step_begin(self, args, state, *_, **kwargs):
        self.step = state.global_step

    def on_step_end(self, *args, **kwargs):
        self.step = None


class OperationCounter(StepCounter, TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.counts[self.step] += 1
        return operation(*args, **kwargs or {})


class WaitCounter(StepCounter, TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.counts[self.step] += getattr(function, "__name__", "") in WAITING_FUNCTIONS
        return function(*args, **kwargs or {})


class Unigram(torch.nn.Module):
    """Its logits have a large model's shape, but are a view of one vector."""

    def __init__(self):
        super().__init__()
        self.scores = torch.nn.Parameter(torch.randn(151_936))

    def forward(self, labels):
        return {"loss": -self.scores.log_softmax(0)[labels].mean(), "logits": self.scores.expand(*labels.shape, -1)}


def test_large_vocabulary_adds_a_bounded_number_of_operations(tmp_path):
    rows, counts = [{"labels": labels} for labels in torch.randint(1000, (8, 256))], []
    for trainer_class in (hf.Trainer, DIHCLTrainer):
        args = build_arguments(tmp_path, max_steps=2)
        with OperationCounter() as counter:
            trainer_class(Unigram(), args, train_dataset=rows, callbacks=[counter]).train()
        counts.append(counter.counts[1])
    assert 0 < counts[1] - counts[0] <= 400


@pytest.mark.parametrize("accumulation_steps", [1, 2])
def test_no_step_waits_for_the_device_more_often_than_trainers(tmp_path, monkeypatch, accumulation_steps):
    # On a GPU, Accelerate clips the gradients, and a model's logits are large.
    monkeypatch.setattr("hf_dihcl.trainers.dihcl_trainer.streamline_cpu_update", lambda *_: nullcontext())
    monkeypatch.setattr("hf_dihcl.losses.inplace_cross_entropy.MIN_LOGIT_COUNT", 0)
    counts = []
    for trainer_class in (hf.Trainer, DIHCLTrainer):
        args = build_arguments(tmp_path, gradient_accumulation_steps=accumulation_steps, optim="sgd", learning_rate=0.5)
        torch.manual_seed(0)
        with WaitCounter() as counter:
            trainer = trainer_class(build_llama(), args, collate_rows, build_rows(), callbacks=[counter])
            metrics = trainer.train().metrics
        counts.append([counter.counts[step] for step in range(3, trainer.state.global_step)])
    assert metrics["dihcl/visits_saved"] > 0 and max(counts[1]) <= min(counts[0])


def test_non_finite_loss_is_logged_as_trainer_logs_it(tmp_path):
    rows, logs = list(build_dataset().remove_columns("note")), []
    rows[9]["x"][1] = float("nan")
    for trainer_class in (hf.Trainer, DIHCLTrainer):
        trainer = trainer_class(Net(), build_arguments(tmp_path, max_steps=3, **FROZEN_SETTINGS), train_dataset=rows)
        logs.append(trainer.train().training_loss)
    assert logs[0] == logs[1] and np.isfinite(logs[0]) and trainer.args.logging_nan_inf_filter


def test_skipping_rows_compiles_no_more_graphs_than_trainer(tmp_path):
    rows, frame_counts = [{key: (ids * 2)[:8] for key, ids in row.items()} for row in build_rows()], []
    for trainer_class in (hf.Trainer, DIHCLTrainer):
        torch.compiler.reset()
        torch.manual_seed(0)
        model, backend = build_llama(), CompileCounterWithBackend("eager")
        model.compile(backend=backend)
        metrics = trainer_class(model, build_arguments(tmp_path), train_dataset=rows).train().metrics
        frame_counts.append(backend.frame_count)
    assert metrics["dihcl/visits_saved"] > 0 and frame_counts[1] <= frame_counts[0] + 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.parametrize("settings", [{}, {"bf16": True}])
def test_default_compiler_backend_records_each_rows_loss(tmp_path, settings):
    torch.compiler.reset()
    model = Net()
    x, labels = generate_tensors()
    expected = cross_entropy(model(x)["logits"], labels, reduction="none")
    model.eval().train = lambda mode=True: model  # in training mode it records its batches, which cannot be compiled
    trainer = train_trainer(tmp_path, DIHCLConfig(budget=0.6), model, torch_compile=True, learning_rate=0.0, **settings)
    assert trainer.hardness_table()["last_loss"][:] == pytest.approx(expected.tolist(), abs=0.02 if settings else 1e-5)


def test_means_of_data_parallel_replicas_with_unequal_token_counts_are_recognized():
    logits, labels = torch.zeros(4, 6, 5), torch.zeros(4, 6, dtype=torch.long)
    logits[2:, :, 0], labels[:2, 1:] = 8, -100
    logits.requires_grad_()
    loss = torch.stack([cross_entropy(x.mT, y) for x, y in zip(logits.chunk(2), labels.chunk(2), strict=True)])
    forward_pass = ForwardPass(loss, {"logits": logits * 1}, {"labels": labels}, BatchLayout(4, 4), None, None)
    assert identify_reader(forward_pass, LossContext(process_count=2)).normalization is Normalization.BATCH


def test_features_of_data_parallel_replicas_are_joined_in_device_order():
    class DeviceTensor(torch.Tensor):
        def get_device(self):
            return int(self[0, 0])

    layer = torch.nn.Linear(1, 1)
    hook = FeatureHook(layer, None)
    with hook.capture_features():
        for device_index in (1.0, 0.0):
            layer(torch.full((2, 1), device_index).as_subclass(DeviceTensor))
    assert hook.pop_features(4).flatten().tolist() == [0, 0, 1, 1]


def test_accelerates_wrapper_is_bypassed_unless_it_scales_the_loss(tmp_path):
    optimizer = train_trainer(tmp_path, max_steps=2).optimizer
    assert find_direct_step(optimizer) is not None
    optimizer.scaler = torch.amp.GradScaler("cpu")
    assert find_direct_step(optimizer) is None


class FusedLlama(hf.LlamaForCausalLM):
    """Returns no logits, as a model with a fused loss does."""

    def forward(self, input_ids, labels, attention_mask=None, **kwargs):
        hidden_states = self.model(input_ids, attention_mask).last_hidden_state
        return {"loss": self.loss_function(hidden_states @ self.lm_head.weight.T, labels, self.vocab_size, **kwargs)}


def test_model_that_returns_no_logits_has_each_rows_loss(tmp_path):
    model, rows = FusedLlama(build_llama().config), build_rows(8)
    kwargs = {"data_collator": collate_rows}
    trainer = train_trainer(tmp_path, {"budget": 1}, model, rows, trainer_kwargs=kwargs, **FROZEN_SETTINGS)
    expected = [model(**collate_rows([row]))["loss"].item() for row in rows]
    assert trainer.hardness_table()["last_loss"][:] == pytest.approx(expected, rel=1e-4)


def test_fp16_overflow_holds_the_schedule_back_by_one_position_only(tmp_path):
    trainer = build_trainer(
        tmp_path, {"budget": 0.25, "merge_steps": True}, data=build_dataset(256), optim="adamw_torch"
    )
    trainer.accelerator.scaler, update_numbers = torch.amp.GradScaler("cpu"), count()
    trainer.model.head.weight.register_hook(lambda x: x * torch.inf if next(update_numbers) == 10 else x)
    trainer.train()
    assert trainer.lr_scheduler.last_epoch == trainer.state.global_step - 1


def test_flex_attention_counts_as_compiled_and_runs_under_the_flop_counter():
    model, queries = build_llama(), torch.randn(1, 2, 16, 16)
    model.config._attn_implementation = "flex_attention"
    assert ModelProfile.from_model(model, "cuda", False, False).is_compiled
    with FlopCounter():
        actual = torch.compile(flex_attention, backend="eager")(queries, queries, queries)
    torch.testing.assert_close(actual, torch.nn.functional.scaled_dot_product_attention(queries, queries, queries))
