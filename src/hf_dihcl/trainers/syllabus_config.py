"""The settings of a syllabus."""

import json
import math
import os
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from hf_dihcl.checkpoint.mixture import load_mixture
from hf_dihcl.syllabus.signals import BASELINES, MIXTURE_SIGNALS, SIGNALS
from hf_dihcl.utils.fields import declare_field, validate_field

SIGNAL_NAMES = (*MIXTURE_SIGNALS, *SIGNALS, *BASELINES)
NAMED_PRIORS = ("uniform", "proportional")


@dataclass(kw_only=True)
class SyllabusConfig:
    """Settings for `SyllabusTrainer`. `HfArgumentParser` parses them beside `TrainingArguments`.

    Args:
        signal: The measure of progress, or a baseline. None: `alignment` with a target, otherwise `held_out`.
        target_task: The task that matters. None: all tasks matter equally.
        task_column: The column that names each row's task, if `train_dataset` is one dataset.
        task_prior: The weights to start from: a dict by task, `"proportional"`, `"uniform"`, or the directory of an
            earlier run. None: equal weights, but less for a task that would be repeated much more than the others.
        prior_temperature: The weights of `task_prior` are raised to the power of its inverse.
        min_task_probability: The floor of every task. None: `exploration` times the task's prior.
        mix_tasks: Whether a batch may hold several tasks. None: with `task_column`, or if the model and the collator
            come from transformers or TRL and can batch the tasks together.
        score_every: For the bandit's signals, the interval in steps between measurements of progress.
        step_size: The step size of Exp3.S. None: derived from the run's length.
        exploration: The fraction of the policy that stays at the prior, or for the bandit uniform.
        bonus: Added to every task's reward before the importance weighting.
        l2_strength: `l2g` and `gl2g` add half this times the squared weights to the loss.
        posterior_scale: Each weight's initial standard deviation, for `vcg` and `gvcg`.
        kl_samples: The divisor of the KL, for `vcg` and `gvcg`. None: the number of rows in an epoch.

    Raises:
        ValueError: A value has the wrong type or range, or `signal` requires a `target_task`.
    """

    signal: str | None = declare_field(
        None, f"One of {', '.join(SIGNAL_NAMES)}. Unset: alignment with a target, otherwise held_out."
    )
    target_task: str | None = declare_field(None, "The task that matters. Unset: all tasks matter equally.")
    task_column: str | None = declare_field(None, "The column that names each row's task.")
    task_prior: dict | str | None = declare_field(
        None, "The weights to start from: proportional, uniform, a JSON object, or the directory of an earlier run."
    )
    prior_temperature: float = declare_field(1.0, "The prior's weights are raised to the power of its inverse.")
    min_task_probability: float | None = declare_field(None, "The floor of every task's probability.")
    mix_tasks: bool | None = declare_field(None, "Whether a batch may hold several tasks. Unset: where that is safe.")

    score_every: int = declare_field(5, "The bandit measures progress once in this many steps.")
    step_size: float | None = declare_field(None, "Exp3.S's step size. Unset: chosen from the run's length.")
    exploration: float = declare_field(0.05, "The fraction of the policy that is not adapted.")
    bonus: float = declare_field(0.0, "Added to every task's reward before the importance weighting.")

    l2_strength: float = declare_field(1e-4, "l2g and gl2g add half this times the squared weights to the loss.")
    posterior_scale: float = declare_field(1e-3, "vcg and gvcg: each weight's standard deviation at the start.")
    kl_samples: int | None = declare_field(
        None, "vcg and gvcg divide the KL by this. Unset: the tasks' rows, or with a stream the run's visits."
    )

    def __post_init__(self) -> None:
        validate_field(self, "signal", str, SIGNAL_NAMES.__contains__, f"one of {', '.join(SIGNAL_NAMES)}")
        validate_field(self, "target_task", str, lambda name: True, "the name of a task")
        validate_field(self, "exploration", Real, lambda value: 0 < value <= 1, "a number in (0, 1]")
        validate_field(self, "task_column", str, bool, "the name of a column")
        validate_field(self, "min_task_probability", Real, lambda value: 0 <= value <= 1, "a number in [0, 1]")
        if isinstance(self.task_prior, os.PathLike):
            self.task_prior = os.fspath(self.task_prior)
        validate_field(self, "task_prior", dict | str, bool, f"a dict, a path or one of {', '.join(NAMED_PRIORS)}")
        if self.task_prior not in (None, *NAMED_PRIORS):
            self.task_prior = _load_prior_weights(self.task_prior)  # once, since this run may overwrite the file
        if self.prior_temperature != 1 and self.task_prior is None:
            raise ValueError(f"prior_temperature={self.prior_temperature!r} applies to task_prior, which is unset.")
        if not isinstance(self.mix_tasks, bool | None):
            raise ValueError(f"mix_tasks must be True, False or None, not {self.mix_tasks!r}.")
        if self.mix_tasks and self.signal not in (None, *MIXTURE_SIGNALS):
            raise ValueError(f"signal={self.signal!r} trains on one task in each step, so mix_tasks cannot be True.")
        for name in ("posterior_scale", "prior_temperature"):
            validate_field(self, name, Real, lambda value: 0 < value < math.inf, "a number above 0")
        for name in ("step_size", "bonus", "l2_strength"):
            validate_field(self, name, Real, lambda value: 0 <= value < math.inf, "a number, 0 or more")
        for name in ("score_every", "kl_samples"):
            validate_field(self, name, Integral, lambda value: value >= 1, "a whole number, 1 or more")
        if self.signal == "target" and self.target_task is None:
            raise ValueError(f"signal={self.signal!r} needs a target_task, but target_task=None.")

    def get_prior_weights(self) -> dict[str, float] | None:
        """Return the weights of `task_prior`, or None if it is unset or a name."""
        return self.task_prior if isinstance(self.task_prior, dict) else None

    @classmethod
    def paper(cls, signal: str = "pg", **settings: Any) -> SyllabusConfig:
        """Use the constants of Graves et al., which suit runs of millions of steps.

        Args:
            signal: The measure of progress.
            **settings: Fields that override the paper's constants.

        Returns:
            A config that scores every step, with a step size of 0.001.
        """
        return cls(signal=signal, **{"score_every": 1, "step_size": 0.001, **settings})


def _load_prior_weights(prior: Any) -> dict[str, float]:
    try:
        weights = prior if isinstance(prior, dict) else json.loads(prior) if prior[:1] == "{" else load_mixture(prior)
    except ValueError as error:
        expected = f"{', '.join(NAMED_PRIORS)}, a JSON object or the directory of a run"
        raise ValueError(f"task_prior must be {expected}, not {prior!r}: {error}") from error
    are_valid = all(isinstance(x, Real) and 0 <= float(x) < math.inf for x in weights.values())
    if not (are_valid and any(weights.values())):
        raise ValueError(f"task_prior must have weights of 0 or more, and one above 0, not {weights!r}.")
    return {str(name): weight for name, weight in weights.items()}
