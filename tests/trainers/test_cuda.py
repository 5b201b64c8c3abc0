"""Tests that need a CUDA device."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from hf_dihcl.sampling import cost_model
from layered_models import LENGTHS, PADDED_SIZE, build_model, compare_with_trainer
from setups import build_rows
from toys import Net, build_syllabus_trainer, generate_tensors, train_trainer
from zoo import build_llama, collate_rows

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("settings", [{}, {"fp16": True}, {"bf16": True}])
def test_each_rows_loss_is_recorded_on_a_gpu(tmp_path, settings):
    table = train_trainer(tmp_path, use_cpu=False, learning_rate=0.0, **settings).hardness_table()
    x, labels = generate_tensors()
    expected = cross_entropy(Net()(x)["logits"], labels, reduction="none")
    assert list(table["last_loss"]) == pytest.approx(expected.tolist(), abs=0.02 if "bf16" in settings else 0.01)


@pytest.mark.parametrize("settings", [{}, {"fp16": True}, {"bf16": True}, {"torch_compile": True}])
def test_default_engine_skips_learnt_rows_on_a_gpu(tmp_path, settings):
    torch.manual_seed(0)
    kwargs = {"data_collator": collate_rows}
    trainer = train_trainer(
        tmp_path, {"budget": None}, build_llama(), build_rows(), trainer_kwargs=kwargs, use_cpu=False, **settings
    )
    assert sum(trainer.hardness_table()["visits"]) < 4 * 64 and max(trainer.hardness_table()["last_loss"][1::4]) < 0.5


@pytest.mark.parametrize("settings", [{}, {"fp16": True}])
def test_syllabus_prefers_its_target_on_a_gpu(tmp_path, settings):
    trainer = build_syllabus_trainer(tmp_path, {"target_task": "a"}, use_cpu=False, max_steps=60, **settings)
    trainer.train()
    assert trainer.task_scheduler.state.step_counts.argmax() == 0


def test_packed_and_trimmed_layers_give_trainers_gradient_on_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(cost_model, "ACCELERATOR_OVERHEADS", cost_model.DeviceOverheads(1, 0, 0, 8))
    monkeypatch.setattr("hf_dihcl.trainers.padding_trimmer.MAX_GROUP_COUNT", 1)
    sizes = compare_with_trainer(tmp_path, build_model, use_cpu=False)
    assert sizes[0] < PADDED_SIZE and sizes.count(len(LENGTHS)) == 4
