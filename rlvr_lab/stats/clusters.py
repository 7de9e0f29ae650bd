"""Tasks that are not independent: repeats of one problem, and relatives such as the variants of a template."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlvr_lab.errors import InputError
from rlvr_lab.stats.scores import Array

Numbers = NDArray[np.intp]


class Member(NamedTuple):
    """A cluster label that also names the problem. Tasks with equal ones are repeats, and count once."""

    cluster: Hashable
    problem: Hashable


def as_members(clusters: Iterable[Any] | None, tasks: int) -> list[Member]:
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

    problem_of: Numbers
    """For each task, numbered from 0."""
    cluster_of: Numbers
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
    def worth(self) -> float:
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


def _numbered(labels: Sequence[Hashable]) -> Numbers:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(label, len(numbers)) for label in labels], np.intp)


def _sums(values: Array, group_of: Numbers) -> Array:
    sizes = np.bincount(group_of)
    return np.add.reduceat(values[..., np.argsort(group_of, kind="stable")], sizes.cumsum() - sizes, axis=-1)
