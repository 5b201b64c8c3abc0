"""Exp3.S, and the scaling of its rewards."""

import math
from dataclasses import dataclass

import numpy as np

from hf_dihcl.utils.state import Stateful

RESERVOIR_SIZE = 1000
QUANTILES = (0.2, 0.8)


def compute_default_step_size(arm_count: int, round_count: int) -> float:
    """Return the step size that minimises Exp3's regret bound over `round_count` rounds."""
    return math.sqrt(2 * math.log(arm_count) / (arm_count * max(round_count, 1)))


@dataclass
class BanditState:
    log_weights: np.ndarray  # of shape (arm_count,), normalised so that they stay bounded
    round_count: int = 0


class Exp3S(Stateful[BanditState]):
    """The adversarial bandit of Auer et al. (2002), which tracks a best arm that changes.

    Args:
        arm_count: The number of arms.
        step_size: Multiplies each importance-weighted reward.
        exploration: The fraction of the policy that stays uniform.
        bonus: Added to every arm's reward before the importance weighting.
    """

    def __init__(self, arm_count: int, step_size: float, exploration: float, bonus: float = 0.0) -> None:
        self.arm_count, self.step_size, self.exploration, self.bonus = arm_count, step_size, exploration, bonus
        self.state = BanditState(np.full(arm_count, -math.log(arm_count)))

    def get_policy(self) -> np.ndarray:
        """Return the probability of each arm, of shape `(arm_count,)`."""
        return (1 - self.exploration) * np.exp(self.state.log_weights) + self.exploration / self.arm_count

    def update(self, arm: int, reward: float) -> None:
        """Apply the `reward`, from -1 to 1, of an `arm` that was sampled from the current policy."""
        state = self.state
        state.round_count += 1
        if self.arm_count > 1:
            mixing_rate = 1 / (state.round_count + 1)
            rewards = np.full(self.arm_count, self.bonus, float)
            rewards[arm] += reward
            logits = state.log_weights + self.step_size * rewards / self.get_policy()
            weights = np.exp(logits - logits.max())
            weights /= weights.sum()
            state.log_weights = np.log((1 - mixing_rate) * weights + mixing_rate * (1 - weights) / (self.arm_count - 1))


@dataclass
class ScalerState:
    reservoir: np.ndarray  # of shape (RESERVOIR_SIZE,)
    value_count: int = 0


class QuantileScaler(Stateful[ScalerState]):
    """Maps a value onto [-1, 1], between two quantiles of a reservoir sample of the previous values."""

    def __init__(self) -> None:
        self.state = ScalerState(np.zeros(RESERVOIR_SIZE))

    def __call__(self, value: float, rng: np.random.Generator) -> float:
        reservoir, count = self.state.reservoir, self.state.value_count
        sample = np.sort(reservoir[:count]) if count else np.array([value])
        low, high = (np.interp(level * (len(sample) - 1), np.arange(len(sample)), sample) for level in QUANTILES)
        index = count if count < RESERVOIR_SIZE else rng.integers(count + 1)
        if index < RESERVOIR_SIZE:
            reservoir[index] = value
        self.state.value_count += 1
        return float(np.sign(value - low) if high == low else min(max(2 * (value - low) / (high - low) - 1, -1), 1))
