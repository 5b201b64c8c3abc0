import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from huggingface_hub import ModelCard
from transformers import AutoModelForSequenceClassification

from hf_dihcl import load_hardness_table
from mock_hub import mock_hub
from toys import assert_same_table
from zoo import MODELS, collate_rows

MODEL = {"README.md", "config.json", "model.safetensors", "training_args.bin"}
CHECKPOINT = MODEL - {"README.md"} | {"optimizer.pt", "scheduler.pt", "rng_state.pth", "trainer_state.json"}


@pytest.fixture(scope="module")
def pushed(tmp_path_factory):
    local, hub = tmp_path_factory.mktemp("local"), tmp_path_factory.mktemp("hub")
    with mock_hub(hub) as variables:
        script = Path(__file__).parents[1] / "push_models.py"
        subprocess.run([sys.executable, script, local], env=os.environ | variables, check=True, timeout=300)
    return local, hub / "me"


def add_prefix(directory, names):
    return {f"{directory}/{name}" for name in names}


@pytest.mark.parametrize(
    ("repo", "extra_paths"),
    [
        ("manual", add_prefix("final", MODEL - {"README.md"})),
        ("every", set()),
        ("last", add_prefix("final", MODEL - {"README.md"}) | add_prefix("last-checkpoint", CHECKPOINT)),
        ("all", set().union(*(add_prefix(f"checkpoint-{step}", CHECKPOINT) for step in (10, 20, 30, 40)))),
        (
            "asked",
            {"hardness_table.parquet"} | add_prefix("last-checkpoint", CHECKPOINT | {"_dihcl_state.safetensors"}),
        ),
    ],
)
def test_scores_are_uploaded_only_when_asked_for(pushed, repo, extra_paths):
    directory = pushed[1] / repo
    assert {
        path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()
    } == MODEL | extra_paths


def test_private_files_stay_at_their_paths(pushed):
    local = pushed[0] / "manual"
    assert_same_table(load_hardness_table(local / "final"), load_hardness_table(local))
    assert not list(local.glob("_withheld*"))


def test_the_pushed_table_is_the_runs(pushed):
    actual = Dataset.from_parquet(str(pushed[1] / "asked" / "hardness_table.parquet"))
    assert_same_table(actual, load_hardness_table(pushed[0] / "asked"))


def test_the_card_describes_the_curriculum_once(pushed):
    card = ModelCard.load(pushed[1] / "manual" / "README.md")
    assert {"mine", "hf-dihcl", "curriculum-learning", "generated_from_trainer"} == set(card.data.tags)
    assert card.text.count("## Curriculum") == 1
    assert "96 sample visits" in card.text and "makes 160" in card.text and "- budget: `0.6`" in card.text


def test_the_pushed_model_predicts_the_same(pushed):
    model = AutoModelForSequenceClassification.from_pretrained(pushed[1] / "manual")
    torch.testing.assert_close(
        model(**collate_rows(MODELS["single label"]()[1])).logits, torch.load(pushed[0] / "logits.pt")
    )
