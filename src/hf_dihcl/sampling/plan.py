"""The size of each epoch's subset, for the policies that select one subset an epoch."""

import math
from bisect import bisect_right
from dataclasses import asdict, astuple, dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from hf_dihcl.sampling.selection import Growth

# Under a budget, subsets run from this much above their mean size to this much below it.
SUBSET_SIZE_DEVIATION = 0.25


@dataclass(frozen=True)
class PlanSettings:
    """`pool_share` is the share of a selected pool that is trained on. `DIHCLConfig` describes the other fields."""

    budget: float | None = None
    warm_epochs: int | None = None
    min_share: float = 0.1
    shrink: float | None = None
    episodes: list[int] | None = None
    growth: Growth | None = None
    pool_share: float = 1.0


@dataclass(frozen=True)
class Epoch:
    """The work of one epoch."""

    row_count: int  # the size of its subset
    steps: int  # optimizer steps; a fractional last epoch stops before its subset ends
    visits: int
    round_index: int = 0  # 0 in the warm start


@dataclass(frozen=True)
class PlainRun:
    """The plain run that `TrainingArguments` ask for."""

    row_count: int
    global_batch_size: int  # rows in one batch, over all processes
    accumulation_steps: int = 1
    drop_last: bool = False
    epochs: float = 1.0
    max_steps: int = -1  # replaces `epochs` when positive

    @property
    def rows_per_step(self) -> int:
        return self.global_batch_size * self.accumulation_steps

    def count_batches(self, row_count: int) -> int:
        return row_count // self.global_batch_size if self.drop_last else -(-row_count // self.global_batch_size)

    def count_steps(self, row_count: int) -> int:
        return -(-self.count_batches(row_count) // self.accumulation_steps)

    def build_epoch(self, row_count: int, steps: int | None = None, round_index: int = 0) -> Epoch:
        """Return an epoch over `row_count` rows, stopped after `steps` if given."""
        steps = self.count_steps(row_count) if steps is None else steps
        return Epoch(
            row_count,
            steps,
            min(row_count, self.count_batches(row_count) * self.global_batch_size, steps * self.rows_per_step),
            round_index,
        )

    def list_plain_epochs(self) -> list[Epoch]:
        epoch_steps = self.count_steps(self.row_count)
        epoch_count, remainder = divmod(
            self.max_steps if self.max_steps > 0 else math.ceil(self.epochs * epoch_steps), epoch_steps
        )
        return [self.build_epoch(self.row_count)] * epoch_count + (
            [self.build_epoch(self.row_count, remainder)] if remainder else []
        )


@dataclass(frozen=True)
class Plan:
    """The epochs of a run."""

    run: PlainRun
    epochs: list[Epoch]
    note: str  # how the sizes were chosen

    @cached_property
    def steps(self) -> int:
        return sum(epoch.steps for epoch in self.epochs)

    @cached_property
    def visits(self) -> int:
        return sum(epoch.visits for epoch in self.epochs)

    @cached_property
    def plain_visits(self) -> int:
        return sum(epoch.visits for epoch in self.run.list_plain_epochs())

    @cached_property
    def _plain_epoch_ends(self) -> np.ndarray:
        return np.cumsum([0, *(epoch.visits for epoch in self.run.list_plain_epochs())]) / self.plain_visits

    def get_plain_position(self, epoch: int, epoch_step: int, step: int) -> float:
        """Return the fraction of the plain run that the first `step` steps replace, `epoch_step` of them in `epoch`."""
        ends = self._plain_epoch_ends
        if len(ends) != len(self.epochs) + 1:
            return step / self.steps
        return float(ends[epoch] + (ends[epoch + 1] - ends[epoch]) * epoch_step / self.epochs[epoch].steps)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        """Return the plan that `to_dict` made `fields` from."""
        return cls(PlainRun(**fields["run"]), [Epoch(*row) for row in fields["epochs"].tolist()], fields["note"])

    def to_dict(self) -> dict[str, Any]:
        """Return the fields, with `epochs` as an array of shape `(epoch_count, 4)`."""
        epochs = np.array([astuple(epoch) for epoch in self.epochs], np.int64)
        return {"run": asdict(self.run), "epochs": epochs, "note": self.note}

    def describe(self) -> str:
        sizes = [f"{epoch.row_count:,}" for epoch in self.epochs]
        displayed = sizes if len(sizes) <= 12 else [*sizes[:8], "...", *sizes[-2:]]
        return (
            f"{self.visits:,} visits, {self.visits / self.plain_visits:.0%} of Trainer's {self.plain_visits:,}, in "
            f"{self.steps:,} steps. Rows per epoch: {'; '.join(displayed)}. {self.note}"
        )

    def build_continuation(self, completed: list[Epoch], current: Epoch | None) -> Plan:
        """Return this plan for a run that had the epochs `completed` under other settings, and is in `current`."""
        started = [*completed, current] if current else completed
        if self.run.max_steps <= 0:
            return replace(self, epochs=started + self.epochs[len(started) :])
        remainder, remaining = [], self.run.max_steps - sum(epoch.steps for epoch in started)
        for epoch in reversed(self.epochs):
            if remaining > 0:
                remainder.append(self.run.build_epoch(epoch.row_count, min(epoch.steps, remaining), epoch.round_index))
            remaining -= epoch.steps
        # Only the last epoch may stop early, so an earlier one that was cut short takes fewer rows.
        if len(remainder) > 1:
            first = remainder[-1]
            remainder[-1] = self.run.build_epoch(
                min(first.row_count, first.steps * self.run.rows_per_step), round_index=first.round_index
            )
        return replace(self, epochs=started + remainder[::-1])


def compute_default_budget(epochs: float) -> float:
    """Return 1 for two epochs, and a twentieth less for each doubling of the run's length, down to 0.85."""
    return min(max(0.85, round(1 - 0.05 * math.log2(epochs / 2), 2)), 1)


def build_plan(run: PlainRun, settings: PlanSettings) -> Plan:
    """Plan warm-start epochs over every row, then subsets of whole optimizer steps."""
    plain = run.list_plain_epochs()
    if settings.episodes and (run.max_steps > 0 or settings.episodes[-1] != len(plain)):
        raise ValueError(
            f"episodes end at epoch {settings.episodes[-1]}: set num_train_epochs to that, and no max_steps."
        )
    if settings.budget == 1:
        return Plan(run, plain, "With budget 1 every row is in every epoch, and hardness is only tracked.")
    if len(plain) == 1:
        return Plan(run, plain, "One epoch leaves no history to choose rows by, so this run trains as Trainer does.")

    planner = _Planner(run, settings, plain)
    has_rounds = settings.budget is None and (settings.shrink is not None or settings.growth is not None)
    epochs, note = planner.plan_by_rounds() if has_rounds else planner.plan_by_budget()
    if run.max_steps > 0:
        note += " max_steps is kept, and spread over more, shorter epochs: lower it to save compute."
    return Plan(run, epochs, note)


class _Planner:
    def __init__(self, run: PlainRun, settings: PlanSettings, plain: list[Epoch]) -> None:
        self.run, self.settings, self.plain = run, settings, plain
        self.epoch_steps = run.count_steps(run.row_count)
        self.epoch_count = sum(epoch.steps for epoch in plain) / self.epoch_steps
        self.warm_epochs = plain[: settings.warm_epochs or min(max(len(plain) // 10, 1), 5)]
        self.min_steps = self._convert_share_to_steps(settings.min_share)
        self.steps_after_warm_start = sum(epoch.steps for epoch in plain[len(self.warm_epochs) :])

    def _convert_share_to_steps(self, share: float) -> int:
        return self.epoch_steps if share >= 1 else max(1, round(share * self.run.row_count / self.run.rows_per_step))

    def _get_round_index(self, index: int) -> int:
        if self.settings.episodes:
            return bisect_right(self.settings.episodes, index)
        return index - len(self.warm_epochs) + 1

    def _build_epoch(self, index: int, steps: int) -> Epoch:
        """Return epoch `index`, with a subset of `steps` steps. It is cut short as the plain run's epoch is."""
        steps = min(steps, self.epoch_steps)
        plain_steps = self.plain[index].steps if self.run.max_steps <= 0 else self.epoch_steps
        row_count = self.run.row_count if steps == self.epoch_steps else steps * self.run.rows_per_step
        return self.run.build_epoch(
            row_count, -(-steps * plain_steps // self.epoch_steps), self._get_round_index(index)
        )

    def plan_by_rounds(self) -> tuple[list[Epoch], str]:
        """Apply the paper's rule: the size changes by one factor every round."""
        settings, epochs, remaining = self.settings, list(self.warm_epochs), self.steps_after_warm_start
        while remaining > 0 if self.run.max_steps > 0 else len(epochs) < len(self.plain):
            round_index = self._get_round_index(len(epochs))
            if growth := settings.growth:
                share = min(growth.first_share * growth.factor ** min(max(round_index - 1, 0), 100), growth.max_share)
            else:
                share = max((settings.shrink or 1) ** round_index, settings.min_share)
            share *= settings.pool_share
            epoch = self._build_epoch(len(epochs), self._convert_share_to_steps(share))
            epochs.append(self.run.build_epoch(epoch.row_count, min(epoch.steps, remaining), epoch.round_index))
            remaining -= epoch.steps
        return epochs, "Sizes change by a fixed factor each round."

    def plan_by_budget(self) -> tuple[list[Epoch], str]:
        min_budget = self._compute_min_budget()
        budget = self.settings.budget or max(compute_default_budget(self.epoch_count), min_budget)
        if budget < min_budget - 1e-9:
            displayed = math.ceil(min_budget * 1000 - 1e-6) / 1000
            raise ValueError(
                f"budget={budget} is too small: the smallest possible for this run is {displayed}. "
                f"Every row is in the first {len(self.warm_epochs)} epoch(s), and at least "
                f"{self._build_epoch(0, self.min_steps).row_count:,} are in each later one. Raise the budget, "
                "train for longer, or lower warm_epochs, min_share or the batch size."
            )
        if self.run.max_steps > 0:
            count = min(
                math.ceil(self.epoch_count / budget - 1e-9) - len(self.warm_epochs),
                self.steps_after_warm_start // self.min_steps,
            )
            later_epochs = self._fit_epochs(
                max(count, len(self.plain) - len(self.warm_epochs)), "steps", self.steps_after_warm_start
            )
        else:
            target = budget * self._sum_field(self.plain, "visits") - self._sum_field(self.warm_epochs, "visits")
            later_epochs = self._fit_epochs(len(self.plain) - len(self.warm_epochs), "visits", target)
        origin = "" if self.settings.budget else ", chosen from the run's length"
        return self.warm_epochs + later_epochs, f"The budget is {budget:.3g}{origin}."

    def _compute_min_budget(self) -> float:
        if self.run.max_steps > 0:
            return self.epoch_count / (len(self.warm_epochs) + -(-self.steps_after_warm_start // self.min_steps))
        min_epochs = self.warm_epochs + [
            self._build_epoch(index, self.min_steps) for index in range(len(self.warm_epochs), len(self.plain))
        ]
        return self._sum_field(min_epochs, "visits") / self._sum_field(self.plain, "visits")

    @staticmethod
    def _sum_field(epochs: list[Epoch], unit: str) -> int:
        return sum(getattr(epoch, unit) for epoch in epochs)

    def _fit_epochs(self, count: int, unit: str, target: float) -> list[Epoch]:
        """Return `count` epochs of shrinking or growing size, whose `unit`s add up closest to `target`."""
        first, growing = len(self.warm_epochs), self.settings.growth is not None
        min_steps = min(self.min_steps, max(int(target) // max(count, 1), 1)) if unit == "steps" else self.min_steps
        factors = np.linspace(1 + SUBSET_SIZE_DEVIATION, 1 - SUBSET_SIZE_DEVIATION, count)[:: -1 if growing else 1]

        def build_epochs(level: float) -> list[Epoch]:
            return [
                self._build_epoch(first + i, max(int(level * factor), min_steps)) for i, factor in enumerate(factors)
            ]

        low, high = 0.0, 2.0 * self.epoch_steps
        while high - low > 0.25:
            middle = (low + high) / 2
            low, high = (middle, high) if self._sum_field(build_epochs(middle), unit) <= target else (low, middle)
        epochs = build_epochs(low)
        # Distribute the remainder one step at a time, largest subsets first, which keeps the sizes in order.
        remaining = target - self._sum_field(epochs, unit)
        for i in reversed(range(count)) if growing else range(count):
            larger = self._build_epoch(first + i, self.run.count_steps(epochs[i].row_count) + 1)
            added = getattr(larger, unit) - getattr(epochs[i], unit)
            if added >= 2 * remaining:
                break
            epochs[i], remaining = larger, remaining - added
        return epochs
