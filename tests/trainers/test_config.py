import pytest
from transformers import HfArgumentParser, TrainingArguments

from hf_dihcl import DIHCLConfig


def test_config_is_parsed_with_training_arguments():
    flags = "--use_cpu --budget 0.5 --selection exp --diversity --episodes 1 3 --num_train_epochs 3"
    args, config = HfArgumentParser((TrainingArguments, DIHCLConfig)).parse_args_into_dataclasses(flags.split())
    assert args.num_train_epochs == 3
    assert config == DIHCLConfig(budget=0.5, selection="exp", diversity=True, episodes=[1, 3])


@pytest.mark.parametrize(
    "settings",
    [
        {"budget": 0},
        {"budget": 50},
        {"budget": "0.5"},
        {"budget": float("nan")},
        {"hardness": "losses"},
        {"selection": None},
        {"warm_epochs": 0},
        {"warm_epochs": 1.5},
        {"episodes": [3, 2]},
        {"episode_final_learning_rate": 0.1},
    ],
)
def test_invalid_setting_error_names_the_field(settings):
    with pytest.raises(ValueError, match=f"^{next(iter(settings))} (must be|needs)"):
        DIHCLConfig(**settings)


def test_paper_preset_rejects_importance_selection():
    with pytest.raises(ValueError, match="not in the paper"):
        DIHCLConfig.paper("importance")
