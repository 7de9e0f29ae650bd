"""Rewards as an array of runs x tasks, in which NaN is an attempt that could not be scored.

Three things keep its cells from being independent samples: runs that are copies, tasks that are related, and
attempts that are missing for a reason.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rlvr_lab.errors import InputError

Array = NDArray[np.float64]
_Indices = NDArray[np.intp]

MOST_BROKEN = 0.05
"""The share of tasks that may be unscorable for both sides, and still be simply left out."""
_TOO_RARE_FOR_CHANCE = 0.001
_LARGEST_REWARD = 1e50  # Its fourth power is still a float.


def as_scores(values: ArrayLike, name: str = "scores") -> Array:
    """Check what a user gave. A flat list is one run."""
    shape = "Give a row of rewards for each run, all of one length, with None or NaN where unscored."
    try:
        masked = isinstance(values, np.ma.MaskedArray)
        scores = np.ma.asarray(values, dtype=float).filled(np.nan) if masked else np.asarray(values, float)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{name} is not a table of numbers. {shape}") from None
    if scores.ndim not in (1, 2) or not scores.size:
        raise InputError(f"{name} has the shape {scores.shape}, which is not runs x tasks. {shape}")
    if (np.abs(scores) > _LARGEST_REWARD).any():
        raise InputError(f"{name} holds a reward that is infinite, or beyond {_LARGEST_REWARD:g}. Clip it.")
    return np.atleast_2d(scores)


def extremes(scores: Array) -> tuple[Array, Array]:
    """The lowest and the highest reward."""
    return np.fmin.reduce(scores, axis=(-2, -1)), np.fmax.reduce(scores, axis=(-2, -1))


def reward_range(low: Array, high: Array) -> tuple[Array, Array]:
    """What a reward could be, given the `extremes`: 0 to 1 if that holds them, and else just what was seen."""
    usual = ((low >= 0) & (high <= 1)) | (low == high)
    return np.where(usual, np.minimum(low, 0), low), np.where(usual, np.maximum(high, 1), high)


def without_copies(scores: Array) -> tuple[Array, NDArray[np.int64]]:
    """Blank each run that repeats an earlier one, and count those. `scores` is (..., runs, tasks).

    Short runs of a weak model do match by chance, and to drop those would bias the mean. So a match stands
    if the other runs differ on only a few tasks, or if every reward is the same, as at 0% and 100%.
    """
    runs, scored = scores.shape[-2], ~np.isnan(scores)
    repeats = np.zeros(scores.shape, dtype=bool)
    disagreements, unlike_pairs = np.zeros((2, *scores.shape[:-2]))
    for run in range(1, runs):
        both = scored[..., :run, :] & scored[..., run, None, :]  # (..., earlier runs, tasks)
        differ = np.count_nonzero(both & (scores[..., :run, :] != scores[..., run, None, :]), axis=-1)
        disagreements += differ.sum(-1)
        unlike_pairs += (differ > 0).sum(-1)
        if not differ.all():
            same = (differ == 0) & (2 * both.sum(-1) > scored[..., run, None, :].sum(-1))
            repeats[..., run, :] = (both & same[..., None]).any(-2)
    if not repeats.any():
        return scores, np.zeros(scores.shape[:-2], dtype=int)
    # Two runs that differ on m tasks on average match about once in exp(m) tries.
    chance = runs * (runs - 1) / 2 * np.exp(-disagreements / np.maximum(unlike_pairs, 1))
    copied = np.where(unlike_pairs > 0, chance < _TOO_RARE_FOR_CHANCE, np.less(*extremes(scores)))
    repeats &= copied[..., None, None]
    return np.where(repeats, np.nan, scores), repeats.any(-1).sum(-1)


# Tasks that are not independent: repeats of one problem, and relatives such as the variants of a template


class Member(NamedTuple):
    """A cluster label that also names the problem. Tasks with equal ones are repeats, and count once."""

    cluster: Hashable
    problem: Hashable


def as_members(clusters: Iterable[Hashable] | None, tasks: int) -> list[Member]:
    """Check the labels that a user gave. A task whose label is None or NaN stands alone."""
    if clusters is None:
        clusters = range(tasks)
    is_list = isinstance(clusters, Iterable) and not isinstance(clusters, str | Mapping)
    labels = list(clusters) if is_list else []
    if len(labels) != tasks or not all(isinstance(label, Hashable) for label in labels):
        raise InputError(f"clusters must list a label, such as a name, for each of the {tasks:,} tasks.")
    return [
        label if isinstance(label, Member) else Member(object() if _is_blank(label) else label, column)
        for column, label in enumerate(labels)
    ]


def _is_blank(label: Any) -> bool:
    return label is None or (isinstance(label, float | np.floating) and bool(np.isnan(label)))


@dataclass(frozen=True)
class Clusters:
    """Each problem weighs the same in a mean, and only whole clusters are taken as independent."""

    problem_of: _Indices
    """For each task, numbered from 0."""
    cluster_of: _Indices
    """For each problem."""

    @classmethod
    def of(cls, members: Sequence[Member]) -> "Clusters":
        return cls(_numbered(members), _numbered([member.cluster for member in dict.fromkeys(members)]))

    @classmethod
    def none(cls, tasks: int) -> "Clusters":
        return cls(np.arange(tasks), np.arange(tasks))

    @property
    def count(self) -> int:
        return int(self.cluster_of.max()) + 1

    @property
    def effective_count(self) -> float:
        """How many clusters of equal size these are worth (Kish's effective sample size)."""
        return float(len(self.cluster_of) ** 2 / (np.bincount(self.cluster_of) ** 2).sum())

    def merged(self, scores: Array) -> Array:
        """From (..., tasks) to (..., problems): the mean of each problem's scored repeats."""
        if len(self.cluster_of) == len(self.problem_of):
            return scores
        scored = 1.0 * ~np.isnan(scores)
        with np.errstate(invalid="ignore"):
            return _sums(np.nan_to_num(scores), self.problem_of) / _sums(scored, self.problem_of)

    def variance(self, values: Array) -> Array:
        """Of the mean of (..., problems), by the jackknife: leave out one cluster at a time."""
        problems, count = len(self.cluster_of), self.count
        if count in (1, problems):
            return values.var(-1) / max(count - 1, 1)
        excess = _sums(values - values.mean(-1, keepdims=True), self.cluster_of)
        return ((excess / (problems - np.bincount(self.cluster_of))) ** 2).sum(-1) * (count - 1) / count


def _numbered(labels: Sequence[Hashable]) -> _Indices:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(label, len(numbers)) for label in labels], np.intp)


def _sums(values: Array, group_of: _Indices) -> Array:
    sizes = np.bincount(group_of)
    return np.add.reduceat(values[..., np.argsort(group_of, kind="stable")], sizes.cumsum() - sizes, axis=-1)


# What unscored attempts could be hiding. They need not have failed by chance, so the worst is assumed


@dataclass(frozen=True)
class RewardTable:
    """One model's rewards, as three arrays of runs x tasks. A cell stands for any number of attempts."""

    rewards: Array
    """The mean of the cell's scored attempts. NaN if it has none."""
    scored: Array
    unscored: Array

    @classmethod
    def of(cls, rewards: Array) -> "RewardTable":
        """One attempt in each cell."""
        return cls(rewards, 1.0 * ~np.isnan(rewards), 1.0 * np.isnan(rewards))

    def filled(self, reward: float) -> Array:
        """The rewards, had each unscored attempt earned this."""
        earned = np.nan_to_num(self.rewards) * self.scored + reward * self.unscored
        with np.errstate(invalid="ignore"):
            return earned / (self.scored + self.unscored)


def tasks_at_stake(base: RewardTable, new: RewardTable) -> NDArray[np.bool_]:
    """The tasks that a verdict is about: those that both sides attempted.

    A task that neither side ever had scored, as with a damaged reference answer, favours neither. A few such
    are no part of the suite. With more, the rest cannot speak for it.
    """
    attempted = ((base.scored + base.unscored).sum(0) > 0) & ((new.scored + new.unscored).sum(0) > 0)
    broken = attempted & ~base.scored.any(0) & ~new.scored.any(0)
    return attempted & ~broken if broken.sum() <= MOST_BROKEN * attempted.sum() else attempted


def worst_and_best(
    base: RewardTable, new: RewardTable, lowest: float, highest: float
) -> Iterator[tuple[Array, Array]]:
    """Both sides' rewards, had every unscored attempt gone against the new side, and then for it."""
    yield base.filled(highest), new.filled(lowest)
    yield base.filled(lowest), new.filled(highest)
