import inspect
import re
from pathlib import Path

import pytest
from transformers import Trainer

import hf_dihcl
from hf_dihcl import DIHCLTrainer, SyllabusTrainer
from hf_dihcl.trainers.adapter import TRAINER_SIGNATURES, get_trainer_parameters


@pytest.mark.parametrize("name", TRAINER_SIGNATURES)
def test_signature_matches_the_installed_transformers(name):
    assert get_trainer_parameters(name) == TRAINER_SIGNATURES[name], f"Trainer.{name} has changed"


@pytest.mark.parametrize("trainer_class", [DIHCLTrainer, SyllabusTrainer])
def test_trainer_lists_every_parameter_of_trainer(trainer_class):
    expected = [(each.name, each.default) for each in inspect.signature(Trainer).parameters.values()]
    actual = [(each.name, each.default) for each in inspect.signature(trainer_class).parameters.values()]
    assert actual[: len(expected)] == expected


def test_only_the_adapter_uses_private_names_of_trainer():
    private_names = set(re.findall(r"(?:self\.|def )(_[a-z]\w+)", inspect.getsource(Trainer)))
    private_names.remove("_get_train_sampler")  # the override that users of Trainer know
    for path in (Path(hf_dihcl.__file__).parent / "trainers").glob("*.py"):
        if path.name != "adapter.py":
            assert not private_names & set(re.findall(r"\w+", path.read_text(encoding="utf-8"))), path.name
