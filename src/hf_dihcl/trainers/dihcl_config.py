"""The settings of `DIHCLTrainer`."""

import os
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Self

from hf_dihcl.sampling.importance_curriculum import ImportanceSettings
from hf_dihcl.sampling.selection import SELECTION_POLICIES, Selection
from hf_dihcl.scores.measures import HARDNESS_MEASURES
from hf_dihcl.utils.fields import declare_field, validate_field

# HfArgumentParser reads the annotations, and can only parse a name.
if TYPE_CHECKING:
    NameOrSelection = str | Selection
else:
    NameOrSelection = str

MEASURE_NAMES, SELECTION_NAMES = ", ".join(HARDNESS_MEASURES), ", ".join(SELECTION_POLICIES)


@dataclass(kw_only=True)
class DIHCLConfig:
    """Settings for `DIHCLTrainer`. `HfArgumentParser` parses them beside `TrainingArguments`.

    Each field's help text describes it, and docs/configuration.md lists them all.

    Raises:
        ValueError: A field has an invalid value.
    """

    budget: float | None = declare_field(
        None, "The share, in (0, 1], of the plain run's visits to make. Unset: as few as a cap on the variance allows."
    )
    hardness: str | None = declare_field(
        None, f"What a visit measures: {MEASURE_NAMES}. Unset: gradient_norm, or learnable with epoch subsets."
    )
    selection: NameOrSelection = declare_field("importance", f"How rows are selected: {SELECTION_NAMES}.")
    trust_labels: bool = declare_field(
        True, "False down-weights rows that look mislabelled, which changes the objective."
    )
    warm_epochs: int | None = declare_field(None, "The number of epochs at the start that visit every row.")
    min_share: float = declare_field(0.1, "The smallest share of the rows to visit at any point of the run.")
    trim_padding: bool = declare_field(True, "Run batches without their padding, where that gives the same gradient.")
    merge_steps: bool | None = declare_field(
        None, "Fill whole batches and take fewer steps, instead of making batches smaller. Unset: by model and device."
    )
    id_column: str | None = declare_field(
        None, "The column of distinct integers or strings that identifies a row, across passes and runs."
    )
    initial_scores_path: str | None = declare_field(
        None, "The output directory or a checkpoint of an earlier run, whose scores this one starts from."
    )
    share_trial_scores: bool = declare_field(True, "In a hyperparameter search, start from the earlier trials' scores.")

    new_observation_weight: float = declare_field(
        0.7, "The weight of the newest observation in a row's DIH. 0 keeps a plain running mean."
    )
    initial_hardness: float | None = declare_field(None, "DIH before any observation. Unset: the first observation.")
    divide_by_learning_rate: bool = declare_field(False, "Divide each observation by the learning rate behind it.")

    shrink: float | None = declare_field(None, "With no budget, multiply the subset's size by this every round.")
    diversity: bool = declare_field(False, "Select a larger pool of rows, then train on a diverse part of it.")
    diversity_share: float = declare_field(0.4, "The share of the pool that is kept.")
    diversity_weight: float = declare_field(1.0, "The weight of diversity against hardness in the first round.")
    diversity_decay: float = declare_field(0.8, "Multiply that weight by this every round.")
    diversity_optimizer: str = declare_field("lazy", "lazy or lazier (lazier-than-lazy greedy).")
    feature_module: str | None = declare_field(
        None, "The module whose input is a row's features. Unset: the classifier."
    )
    episodes: list[int] | None = declare_field(
        None, "The epochs at which rounds end, the last being num_train_epochs. Unset: every epoch is a round."
    )
    episode_final_learning_rate: float | None = declare_field(
        None, "Use the cyclic cosine schedule, whose first episode falls from learning_rate to this rate."
    )

    push_scores: bool = declare_field(False, "Upload per-row scores and reports to the Hub. They describe your data.")

    def __post_init__(self) -> None:
        for name in ("budget", "min_share", "shrink", "diversity_share", "diversity_decay"):
            validate_field(self, name, Real, lambda value: 0 < value <= 1, "a number in (0, 1]")
        for name in ("initial_hardness", "diversity_weight", "episode_final_learning_rate"):
            validate_field(self, name, Real, lambda value: 0 <= value < float("inf"), "a non-negative number")
        validate_field(self, "new_observation_weight", Real, lambda value: 0 <= value <= 1, "a number in [0, 1]")
        validate_field(self, "warm_epochs", Integral, lambda value: value >= 1, "a positive integer")
        validate_field(self, "hardness", str, HARDNESS_MEASURES.__contains__, f"one of {MEASURE_NAMES}")
        validate_field(self, "diversity_optimizer", str, ("lazy", "lazier").__contains__, "lazy or lazier")
        validate_field(self, "id_column", str, bool, "the name of a column")
        validate_field(self, "initial_scores_path", str | os.PathLike, bool, "a path")
        if self.initial_scores_path is not None:
            self.initial_scores_path = os.fspath(self.initial_scores_path)
        if not callable(self.selection):
            expected = f"a callable or one of {SELECTION_NAMES}"
            validate_field(self, "selection", str, SELECTION_POLICIES.__contains__, expected)
        expected = "a list of increasing positive integers, such as [5, 10, 20]"
        validate_field(self, "episodes", list | tuple, _is_increasing, expected)
        if self.episode_final_learning_rate is not None and self.episodes is None:
            raise ValueError(
                f"episode_final_learning_rate needs episodes, the epochs at which each cosine ends, but it is "
                f"{self.episode_final_learning_rate} with episodes=None."
            )
        if self.initial_scores_path is not None and self.uses_epoch_subsets:
            raise ValueError(
                f"initial_scores_path is used by the default engine only, not by selection={self.selection_name!r} "
                "with epoch subsets."
            )

    @property
    def importance_settings(self) -> ImportanceSettings:
        """The fields that the default engine takes."""
        return ImportanceSettings(self.budget, self.warm_epochs, self.min_share)

    @property
    def selection_name(self) -> str:
        """The name of `selection`, for display only."""
        selection = self.selection
        return selection if isinstance(selection, str) else getattr(selection, "__name__", type(selection).__name__)

    @property
    def uses_epoch_subsets(self) -> bool:
        """Whether each epoch trains on a subset of planned size, as in the paper, instead of the default engine."""
        return self.selection != DIHCLConfig.selection or self.diversity or bool(self.shrink or self.episodes)

    @classmethod
    def paper(cls, selection: str = "rand", hardness: str = "loss", **settings: Any) -> Self:
        """Return Zhou, Wang and Bilmes's algorithm and constants.

        Args:
            selection: rand, exp, beta, greedy, or a baseline such as spl.
            hardness: loss, loss_change or flip.
            **settings: Other fields, which override the paper's constants or add `episodes`.

        Returns:
            The config.

        Raises:
            ValueError: `selection` or `hardness` is not in the paper.
        """
        if selection == cls.selection or hardness in (None, "learnable", "gradient_norm"):
            raise ValueError(
                f"selection={selection!r} with hardness={hardness!r} is not in the paper. Name its selection (rand, "
                "exp, beta, greedy, or a baseline) and its hardness (loss, loss_change or flip)."
            )
        constants = {
            "warm_epochs": 5,
            "shrink": 0.85,
            "min_share": 0.2,
            "new_observation_weight": 0.95,
            "initial_hardness": 1.0,
            "divide_by_learning_rate": True,
            "diversity_optimizer": "lazier",
        }
        return cls(selection=selection, hardness=hardness, **{**constants, **settings})


def _is_increasing(episodes: list[int]) -> bool:
    are_integers = all(isinstance(end, Integral) for end in episodes)
    return bool(episodes) and are_integers and all(a < b for a, b in pairwise([0, *episodes]))
