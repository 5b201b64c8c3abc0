"""Where steps are cheap, the scores are updated less often."""

import pytest
import torch

from hf_dihcl import DIHCLConfig, DIHCLTrainer
from hf_dihcl.scores.run_scores import RunScores
from hf_dihcl.trainers.dihcl_run import DIHCLRun
from jobs import preload_fork_server
from toys import build_arguments, flatten_weights

EPOCH_STEPS, BATCH_SIZE = 240, 4


class LinearClassifier(torch.nn.Linear):
    def forward(self, x, labels):
        logits = super().forward(x)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


def train_linear_model(tmp_path, config, checkpoint=None, **settings):
    torch.manual_seed(0)
    rows = [{"x": x, "labels": int(x.argmax())} for x in torch.randn(EPOCH_STEPS * BATCH_SIZE, 3)]
    args = build_arguments(tmp_path, per_device_train_batch_size=BATCH_SIZE, learning_rate=0.1, **settings)
    trainer = DIHCLTrainer(LinearClassifier(3, 3), args, train_dataset=rows, dihcl_config=config)
    metrics = trainer.train(checkpoint).metrics
    return flatten_weights(trainer.model), metrics


def test_first_window_is_short_and_the_others_are_an_eighth_of_an_epoch(tmp_path, monkeypatch):
    step_counts, apply_visits = [], RunScores.apply_pending_visits
    monkeypatch.setattr(
        RunScores,
        "apply_pending_visits",
        lambda self: (step_counts.append(self.pending.step_count), apply_visits(self)),
    )
    train_linear_model(tmp_path, DIHCLConfig(), num_train_epochs=1)
    assert list(filter(None, step_counts)) == [16, 14, *[30] * 7]


@pytest.mark.parametrize("config", [DIHCLConfig(), DIHCLConfig(budget=0.6, merge_steps=False)])
def test_run_resumes_exactly_and_meets_its_budget(tmp_path, config):
    settings = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 16}
    expected, metrics = train_linear_model(tmp_path, config, **settings)
    assert metrics["dihcl/cost"] == pytest.approx(0.6, abs=0.01) if config.budget else metrics["dihcl/cost"] < 0.95
    for step in (16, 304):
        assert torch.equal(
            train_linear_model(tmp_path, config, tmp_path / f"checkpoint-{step}", **settings)[0], expected
        )


def test_workers_load_no_further_ahead_than_before_resuming(tmp_path):
    preload_fork_server()
    settings = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 101, "dataloader_num_workers": 1}
    expected, _ = train_linear_model(tmp_path, DIHCLConfig(), **settings)
    for step in (101, 303):
        actual, _ = train_linear_model(tmp_path, DIHCLConfig(), tmp_path / f"checkpoint-{step}", **settings)
        assert torch.equal(actual, expected)


def test_loading_several_steps_at_once_changes_no_weight(tmp_path, monkeypatch):
    counts, list_steps = [], DIHCLRun._list_prefetched_steps
    monkeypatch.setattr(
        DIHCLRun, "_list_prefetched_steps", lambda run: counts.append(len(list_steps(run))) or list_steps(run)
    )
    actual, _ = train_linear_model(tmp_path, DIHCLConfig(), num_train_epochs=2)
    monkeypatch.setattr(DIHCLRun, "_list_prefetched_steps", lambda run: [])
    assert max(counts) > 8 and torch.equal(train_linear_model(tmp_path, DIHCLConfig(), num_train_epochs=2)[0], actual)
