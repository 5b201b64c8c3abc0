"""Integration tests of diversity selection, the baselines, the cyclic schedule and the network architectures."""

import numpy as np
import pytest
import timm
import torch
from torch.nn.functional import cross_entropy

import hf_dihcl.models  # noqa: F401
from hf_dihcl import DIHCLConfig
from toys import Net, build_dataset, build_trainer, generate_tensors, train_trainer
from zoo import MODELS, collate_rows


def test_features_are_the_classifiers_input(tmp_path):
    trainer = train_trainer(tmp_path, {"diversity": True}, learning_rate=0.0)
    expected = Net().body(generate_tensors()[0][:, 1:]).detach().numpy()
    np.testing.assert_allclose(trainer._dihcl_run.curriculum.features, expected, atol=1e-3)
    assert sum(map(len, trainer.model.batch_indices)) == 96
    assert not trainer.model.head._forward_pre_hooks


def test_features_are_captured_from_feature_module(tmp_path):
    trainer = train_trainer(tmp_path, {"diversity": True, "feature_module": "body.0"})
    np.testing.assert_allclose(trainer._dihcl_run.curriculum.features, generate_tensors()[0][:, 1:], atol=2e-3)
    with pytest.raises(ValueError, match="'neck' is not a module"):
        train_trainer(tmp_path, {"diversity": True, "feature_module": "neck"})


def test_features_of_a_transformers_classifier(tmp_path):
    model, rows, _ = MODELS["single label"]()
    trainer = train_trainer(
        tmp_path,
        {"diversity": True, "budget": 0.7},
        model,
        rows,
        trainer_kwargs={"data_collator": collate_rows},
        learning_rate=0.0,
    )
    batch = collate_rows(rows)
    pooler_output = model.bert(batch["input_ids"], batch["attention_mask"]).pooler_output.detach()
    np.testing.assert_allclose(trainer._dihcl_run.curriculum.features, pooler_output, atol=1e-3)


@pytest.mark.parametrize(
    "config", [{"selection": "mcl", "budget": 0.55}, {"diversity": True, "budget": 0.55, "diversity_share": 0.1}]
)
def test_diverse_subsets_contain_one_row_per_cluster(tmp_path, config):
    centroids = 5 * torch.eye(4)
    rows = [{"x": [row, *centroids[row // 10].tolist()], "labels": 0} for row in range(40)]
    trainer = train_trainer(tmp_path, {**config, "diversity_weight": 100.0}, data=rows, num_train_epochs=2)
    assert sorted(row // 10 for row in trainer.model.batch_indices[-1]) == [0, 1, 2, 3]


def test_spl_selects_lowest_current_losses_and_counts_scoring_cost(tmp_path):
    config = DIHCLConfig.paper("spl", warm_epochs=1)
    warm_start_model = train_trainer(tmp_path, config, num_train_epochs=1, lr_scheduler_type="constant").model
    x, labels = generate_tensors()
    lowest_loss_indices = cross_entropy(warm_start_model(x)["logits"], labels, reduction="none").argsort()[:20]
    trainer = build_trainer(tmp_path, config, num_train_epochs=2, lr_scheduler_type="constant")
    metrics = trainer.train().metrics
    assert set(sum(trainer.model.batch_indices[10:], [])) == set(lowest_loss_indices.tolist())
    assert (metrics["dihcl/visits"], metrics["dihcl/scoring_visits"]) == (60, 40)
    assert metrics["dihcl/cost"] == pytest.approx((60 + 40 / 3) / 80, abs=1e-4)


def test_learning_rate_matches_the_cyclic_schedule(tmp_path):
    config = DIHCLConfig.paper(warm_epochs=1, shrink=0.5, episodes=[1, 3], episode_final_learning_rate=0.01)
    settings = {"optim": "sgd", "optim_args": "momentum=0.9", "learning_rate": 0.1, "logging_steps": 1}
    trainer = train_trainer(tmp_path, config, data=build_dataset(32), num_train_epochs=3, **settings)
    learning_rates = [log["learning_rate"] for log in trainer.state.log_history if "loss" in log]
    cosine = 0.01 + 0.09 * (1 + np.cos(np.pi * np.arange(8) / 8)) / 2
    assert learning_rates == pytest.approx([*cosine, *0.85 * cosine])
    assert trainer.optimizer.param_groups[0]["momentum"] == 0.9


@pytest.mark.parametrize(
    ("name", "parameter_count_millions"), [("wrn_28_10", 36.5), ("wrn_16_8", 11.0), ("preact_resnet34", 21.3)]
)
def test_networks_have_published_parameter_counts(name, parameter_count_millions):
    with torch.device("meta"):
        model = timm.create_model(f"dihcl_{name}", num_classes=10)
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e6, 1) == parameter_count_millions
