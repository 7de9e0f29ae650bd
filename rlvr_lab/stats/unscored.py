"""What the unscored attempts could be hiding. They need not have failed by chance, so the worst is assumed."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rlvr_lab.stats.scores import Array

MOST_BROKEN = 0.05
"""The share of tasks that may be unscorable for both sides, and still be simply left out."""


@dataclass(frozen=True)
class Table:
    """One side, as three arrays of runs x tasks. A cell may stand for one attempt, for several or for none."""

    rewards: Array
    """The mean of the cell's scored attempts. NaN if it has none."""
    scored: Array
    unscored: Array

    @classmethod
    def of(cls, rewards: Array) -> "Table":
        """One attempt in each cell."""
        return cls(rewards, 1.0 * ~np.isnan(rewards), 1.0 * np.isnan(rewards))

    def filled(self, reward: float) -> Array:
        """The rewards, had each unscored attempt earned this."""
        earned = np.nan_to_num(self.rewards) * self.scored + reward * self.unscored
        with np.errstate(invalid="ignore"):
            return earned / (self.scored + self.unscored)


def tasks_at_stake(base: Table, new: Table) -> NDArray[np.bool_]:
    """The tasks that a verdict is about: those that both sides attempted.

    A task that neither side ever had scored, as with a damaged reference answer, favours neither. A few such
    are no part of the suite. With more, the rest cannot speak for it.
    """
    attempted = ((base.scored + base.unscored).sum(0) > 0) & ((new.scored + new.unscored).sum(0) > 0)
    broken = attempted & ~base.scored.any(0) & ~new.scored.any(0)
    return attempted & ~broken if broken.sum() <= MOST_BROKEN * attempted.sum() else attempted


def worst_and_best(base: Table, new: Table, lowest: float, highest: float) -> Iterator[tuple[Array, Array]]:
    """Both sides' rewards, had every unscored attempt gone against the new side, and then for it."""
    yield base.filled(highest), new.filled(lowest)
    yield base.filled(lowest), new.filled(highest)
