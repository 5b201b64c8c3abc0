"""What a syllabus measures on held-out rows, for tasks and batches of unusual kinds."""

import numpy as np
import pytest
import torch
import transformers as hf
from sklearn.datasets import load_digits

from digit_tasks import build_digit_rows, train_digits, train_syllabus
from toys import Net, build_tasks
from zoo import build_llama


def test_task_of_one_class_is_not_taken_for_noise(tmp_path):
    pixels, labels = load_digits(return_X_y=True)
    is_eight = labels == 8
    tasks = {
        name: build_digit_rows(pixels[x], labels[x]) for name, x in {"rest": ~is_eight, "eights": is_eight}.items()
    }
    trainer = train_digits(tmp_path, tasks, max_steps=300, per_device_train_batch_size=16)
    assert np.isnan(trainer.task_scheduler.held_out.state.significances[1]) and trainer.syllabus()["eights"] > 0.08
    predictions = trainer.model(torch.tensor(pixels[is_eight] / 16).float(), torch.tensor(labels[is_eight]))["logits"]
    assert (predictions.argmax(1) == 8).float().mean() > 0.7


def test_noise_is_found_with_batches_of_one_row(tmp_path):
    pixels, labels = load_digits(return_X_y=True)
    shuffled = np.random.default_rng(1).permutation(labels)
    tasks = {"digits": build_digit_rows(pixels, labels), "noise": build_digit_rows(pixels, shuffled)}
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 16, "learning_rate": 0.01}
    assert train_digits(tmp_path, tasks, max_steps=500, **settings).syllabus()["noise"] < 0.1


@pytest.mark.parametrize("seed", range(6))
def test_target_selects_the_task_like_it_whichever_rows_are_held_out(tmp_path, seed):
    pixels, labels = load_digits(return_X_y=True)
    rows, settings = build_digit_rows(pixels, labels), {"max_steps": 200, "seed": seed}
    tasks = {"same": rows[:800], "other": build_digit_rows(pixels[800:1600], (labels[800:1600] + 1) % 10)}
    assert train_digits(tmp_path, tasks, None, {"target_dataset": rows[1600:1632]}, **settings).syllabus()["same"] > 0.8


def test_target_task_too_small_for_held_out_rows_is_aligned_with_its_training_rows(tmp_path):
    tasks = build_tasks()
    trainer = train_syllabus(tmp_path, {"target_task": "a"}, data=tasks | {"a": tasks["a"].take(7)})
    assert trainer.task_scheduler.held_out.state.squared_alignment_sum > 0


def test_cost_of_flattened_batches_does_not_depend_on_a_tasks_size(tmp_path):
    rows = [{"input_ids": [3, 4, 5, 6, 7]}] * 200
    kwargs = {"data_collator": hf.DataCollatorWithFlattening()}
    trainer = train_syllabus(tmp_path, None, build_llama(), {"large": rows, "small": rows[:15]}, kwargs)
    assert {batch.cost for batch in trainer._syllabus_run.prober.batches} == {4 * 5}


class RecurrentNet(Net):
    def __init__(self):
        super().__init__()
        self.recurrent, self.backward_modes = torch.nn.GRU(1, 1, 2, batch_first=True, dropout=0.5), set()

    def forward(self, x, labels):
        features = self.recurrent(x[:, 1:, None])[0][..., 0]
        if features.requires_grad:
            self.backward_modes.add((self.recurrent.training, self.recurrent.dropout))
        return super().forward(torch.cat([x[:, :1], features], 1), labels)


def test_recurrent_layers_are_measured_in_training_mode_without_dropout(tmp_path):
    """cuDNN has no backward pass for them in evaluation mode."""
    model = train_syllabus(tmp_path, {"target_task": "a"}, RecurrentNet()).model
    assert model.backward_modes == {(True, 0.5), (True, 0.0)} and model.recurrent.dropout == pytest.approx(0.5)
