"""Hold a syllabus's policy and its history. For a bandit, sample each step's task and apply its reward."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from hf_dihcl.syllabus.bandit import Exp3S, QuantileScaler, compute_default_step_size
from hf_dihcl.syllabus.held_out import HeldOutPolicy
from hf_dihcl.syllabus.prior import clip_weights
from hf_dihcl.syllabus.signals import ADAPTIVE_MIXTURE_SIGNALS, MIXTURE_SIGNALS, SIGNALS
from hf_dihcl.utils.state import StateDict, Stateful

MAX_INTERVAL_COUNT = 200  # the history holds the mean policy over at most this many equal intervals of steps


@dataclass(frozen=True)
class SchedulerSettings:
    """The parameters of a `TaskScheduler`.

    Attributes:
        tasks: The names of the tasks.
        signal_name: A key of `SIGNALS`, or one of `BASELINES` or `MIXTURE_SIGNALS`.
        target_task: The task that matters, if any.
        score_every: The interval, in steps, between measurements of progress.
        step_size: The step size of Exp3.S. None: derived from the number of steps.
        exploration: The fraction of the policy that stays uniform.
        bonus: Added to every task's reward before the importance weighting.
        prior: The probability that each task starts with. None: equal ones.
        min_probability: The floor of every task. None: `exploration` times its prior.
    """

    tasks: list[str]
    signal_name: str = "gpg"
    target_task: str | None = None
    score_every: int = 5
    step_size: float | None = None
    exploration: float = 0.05
    bonus: float = 0.0
    prior: list[float] | None = None
    min_probability: float | None = None


@dataclass
class SchedulerState:
    seed: int
    step_counts: np.ndarray  # of shape (task_count,); a mixed step counts as each task's share of its rows
    costs: np.ndarray  # of shape (task_count,)
    policy_sums: np.ndarray  # of shape (MAX_INTERVAL_COUNT, task_count)
    interval_length: int = 1
    step: int = 0


class TaskScheduler(Stateful[SchedulerState]):
    """Call `sample_task` before each optimiser step, and `finish_step` after it.

    Args:
        settings: The tasks, the signal and the bandit's parameters.
        step_count: The length of the run, from which the default step size follows.
        seed: With the step, it determines every random draw.
    """

    def __init__(self, settings: SchedulerSettings, step_count: int, seed: int) -> None:
        self.settings, self.tasks, self.signal = settings, settings.tasks, SIGNALS.get(settings.signal_name)
        task_count, step_size = len(self.tasks), settings.step_size
        if step_size is None:
            step_size = compute_default_step_size(task_count, step_count // settings.score_every)
        prior = np.array(settings.prior or [1 / task_count] * task_count)
        exploration = max(settings.exploration, task_count * (settings.min_probability or 0))
        self.bandit = Exp3S(task_count, step_size, exploration, settings.bonus)
        if settings.prior and self.signal:
            self.bandit.state.log_weights = np.log(prior.clip(min=1e-300))
        self.held_out = None
        if settings.signal_name in ADAPTIVE_MIXTURE_SIGNALS:
            has_target_task = settings.signal_name == "alignment" and settings.target_task is not None
            self.held_out = HeldOutPolicy(prior, self.target_index if has_target_task else None)
        self._prior, self._clipped_weights = prior, (b"", prior)
        self.scaler = QuantileScaler()
        policy_sums = np.zeros((MAX_INTERVAL_COUNT, task_count))
        self.state = SchedulerState(seed, np.zeros(task_count), np.zeros(task_count), policy_sums)

    def get_policy(self) -> np.ndarray:
        """Return the probability of each task, of shape `(task_count,)`."""
        if self.settings.signal_name == "target":
            return np.array([task == self.settings.target_task for task in self.tasks], float)
        if self.settings.signal_name not in MIXTURE_SIGNALS:
            return self.bandit.get_policy()
        weights, floor = self.held_out.state.weights if self.held_out else self._prior, self.settings.min_probability
        if self._clipped_weights[0] != weights.tobytes():
            floors = self.settings.exploration * self._prior if floor is None else floor
            self._clipped_weights = weights.tobytes(), clip_weights(weights, floors)
        return self._clipped_weights[1]

    @property
    def target_index(self) -> int:
        """The index of the target task. A target that is no task has the one after the last task's."""
        target = self.settings.target_task
        return len(self.tasks) if target is None else self.tasks.index(target)

    def get_task_probabilities(self) -> dict[str, float]:
        """Return the probability of each task, by name."""
        return dict(zip(self.tasks, self.get_policy().tolist(), strict=True))

    @property
    def is_scored_step(self) -> bool:
        """Whether the current step's progress is to be measured."""
        is_due = (self.state.step + 1) % self.settings.score_every == 0
        return is_due and self.signal is not None and len(self.tasks) > 1

    def sample_task(self) -> tuple[int, int | None]:
        """Return the index of the task to train on, and of the task whose new rows the signal needs, if any."""
        self.rng, self._step_policy = np.random.default_rng([self.state.seed, self.state.step]), self.get_policy()
        cumulative = self._step_policy.cumsum()
        self.task_index = int(cumulative.searchsorted(self.rng.random() * cumulative[-1], side="right"))
        match self.signal.scored_rows if self.signal and self.is_scored_step else None:
            case "any":
                return self.task_index, int(self.rng.integers(len(self.tasks)))
            case "target":
                return self.task_index, self.target_index
            case "same":
                return self.task_index, self.task_index
        return self.task_index, None

    def finish_step(self, cost: float, progress: float | None) -> None:
        """Record the step's `cost`. The bandit is updated only if `progress` is finite."""
        if progress is not None and math.isfinite(progress):
            self.bandit.update(self.task_index, self.scaler(progress / cost, self.rng))
        self.record_step(np.arange(len(self.tasks)) == self.task_index, cost, self._step_policy)

    def record_step(self, shares: np.ndarray, cost: float, policy: np.ndarray) -> None:
        """Add a step to the history, with each task's share of its rows."""
        state = self.state
        state.step_counts += shares
        state.costs += cost * shares
        if state.step == MAX_INTERVAL_COUNT * state.interval_length:
            merged_sums = state.policy_sums[::2] + state.policy_sums[1::2]
            state.policy_sums = np.concatenate([merged_sums, np.zeros_like(merged_sums)])
            state.interval_length *= 2
        state.policy_sums[state.step // state.interval_length] += policy
        state.step += 1

    def get_policy_history(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the steps that bound `n` intervals, `(n + 1,)`, and the mean policy of each, `(n, task_count)`."""
        state = self.state
        edges = np.append(np.arange(0, state.step, state.interval_length), state.step)
        return edges, state.policy_sums[: len(edges) - 1] / np.diff(edges)[:, None]

    def get_mean_policy(self) -> dict[str, float]:
        """Return each task's mean probability over the steps so far, by name."""
        sums = self.state.policy_sums.sum(0) if self.state.step else self.get_policy()
        return dict(zip(self.tasks, (sums / sums.sum()).tolist(), strict=True))

    def state_dict(self) -> StateDict:
        components = {
            "bandit": self.bandit.state_dict(),
            "scaler": self.scaler.state_dict(),
            "held_out": self.held_out and self.held_out.state_dict(),
        }
        return {**super().state_dict(), **components, "settings": asdict(self.settings)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a stored state, or raise `ValueError` if it has another signal or target task."""
        fields = dict(state_dict)
        stored, current = SchedulerSettings(**fields.pop("settings")), self.settings
        if (stored.signal_name, stored.target_task) != (current.signal_name, current.target_task):
            raise ValueError(
                f"The checkpoint's policy was learnt with signal={stored.signal_name!r} and "
                f"target_task={stored.target_task!r}, not {current.signal_name!r} and {current.target_task!r}. "
                "Resume with the checkpoint's settings."
            )
        if stored.tasks != current.tasks:
            raise ValueError(f"The checkpoint was trained on the tasks {stored.tasks}, not {current.tasks}.")
        if self.held_out:
            self.held_out.load_state_dict(fields.pop("held_out"))
        self.bandit.load_state_dict(fields.pop("bandit"))
        self.scaler.load_state_dict(fields.pop("scaler"))
        super().load_state_dict(fields)

    @classmethod
    def from_state_dict(cls, state_dict: Mapping[str, Any]) -> Self:
        """Return a scheduler with the stored settings and state."""
        scheduler = cls(SchedulerSettings(**state_dict["settings"]), state_dict["step"], state_dict["seed"])
        scheduler.load_state_dict(state_dict)
        return scheduler
