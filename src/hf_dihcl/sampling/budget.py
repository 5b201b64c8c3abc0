"""Spread an explicit budget over the run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BudgetSchedule:
    """The number of visits to have made at each position. Positions count the visits of the plain run.

    Attributes:
        budget: The fraction of `total_visits` to make.
        total_visits: The visits of the whole plain run.
        epoch_visits: The visits of one plain epoch.
        warm_epochs: The number of epochs that visit every row, or None to derive the first epoch's share.
        min_share: The smallest fraction of the rows to visit at any position.
    """

    budget: float
    total_visits: int
    epoch_visits: int
    warm_epochs: int | None
    min_share: float

    def __post_init__(self) -> None:
        warm_share = min((self.warm_epochs or 0) * self.epoch_visits / self.total_visits, 1)
        min_budget = warm_share + (1 - warm_share) * self.min_share
        if self.budget < min_budget - 1e-9:
            raise ValueError(
                f"budget={self.budget} is too small: the smallest possible for this run is {min_budget:.3g}, with "
                f"warm_epochs={self.warm_epochs} and at least {self.min_share:.3g} of the rows in every later step. "
                "Raise the budget, or lower warm_epochs or min_share. With merge_steps=False, every step needs two "
                "rows for each process."
            )

    def get_next_target(self, position: int) -> tuple[int, float]:
        """Return the position at which the current phase ends, and the number of visits to have made by then.

        The first epoch yields the scores that make the later ones cheap, so it visits every row as long as that leaves
        them half of the budget's rate.
        """
        warm_end = min((self.warm_epochs or 1) * self.epoch_visits, self.total_visits)
        total = self.budget * self.total_visits
        if position >= warm_end:
            return self.total_visits, total
        later_visits = max(self.budget / 2, self.min_share) * (self.total_visits - warm_end)
        return warm_end, warm_end if self.warm_epochs else min(warm_end, total - later_visits)
