"""Made-up evaluations whose truth is known, to put the verdict itself on trial."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import cycle

import numpy as np
from numpy.typing import NDArray

from rlvr_lab.stats.clusters import Clusters, Member
from rlvr_lab.stats.noise import Pairing, pair, t_squared
from rlvr_lab.stats.scores import Array

_ATTEMPTS_AT_ONCE = 60_000  # Small enough to stay in the processor's cache.


@dataclass(frozen=True)
class World:
    """How rewards come about. Each spread is a standard deviation of the log-odds of passing."""

    accuracy: float
    difficulty: float = 1.5
    """Between tasks, the same for both models."""
    shift: tuple[float, float] = (0.0, 0.0)
    """Between whole runs, of the base model and of the new one."""
    task_by_task: float = 0.0
    """Between tasks, drawn afresh for each model."""
    sizes: tuple[int, ...] = field(default=(1,), repr=False)
    """How many tasks each cluster holds, in turn."""
    kinship: float = field(default=1.0, repr=False)
    """The share of both variances between tasks that a cluster has in common. At 1, its tasks are repeats."""

    def members(self, tasks: int) -> list[Member]:
        """The `clusters` of that many tasks."""
        labels = (cluster for cluster, size in enumerate(cycle(self.sizes)) for _ in range(size))
        return [
            Member(label, label if self.kinship == 1 else task)
            for task, label in zip(range(tasks), labels, strict=False)
        ]

    def _by_task(self, rng: np.random.Generator, deviation: float, times: int, tasks: int) -> Array:
        own = rng.normal(0, deviation, (times, 1, tasks))
        if self.sizes == (1,):
            return own
        cluster_of = np.array([member.cluster for member in self.members(tasks)])
        common = rng.normal(0, deviation, own.shape)[..., cluster_of]
        return self.kinship**0.5 * common + (1 - self.kinship) ** 0.5 * own

    def draw(
        self, rng: np.random.Generator, *, tasks: int, runs: tuple[int, int], gain: float = 0, times: int = 1
    ) -> tuple[Array, Array]:
        """Base and new rewards, each (times, runs, tasks). Over all tasks and runs, new is `gain` better."""
        shared = self._by_task(rng, self.difficulty, times, tasks)
        sides = []
        for mean, count, shift in zip((self.accuracy, self.accuracy + gain), runs, self.shift, strict=True):
            centre = _log_odds(mean, math.hypot(self.difficulty, self.task_by_task, shift))
            of_task = centre + shared
            if self.task_by_task:
                of_task += self._by_task(rng, self.task_by_task, times, tasks)
            odds_against = np.exp(-of_task) * np.exp(-rng.normal(0, shift, (times, count, 1)))
            sides.append((rng.random(odds_against.shape) * (1 + odds_against) < 1).astype(float))
        return sides[0], sides[1]

    def trials(
        self,
        times: int,
        *,
        tasks: int,
        runs: tuple[int, int],
        gain: float = 0,
        seed: int = 0,
        comparisons: int = 1,
    ) -> Iterator[Pairing]:
        """`times` experiments, in batches, each through the code that `compare_scores` runs."""
        rng, batch = np.random.default_rng(seed), max(_ATTEMPTS_AT_ONCE // (tasks * max(runs)), 1)
        clusters = Clusters.of(self.members(tasks))
        for start in range(0, times, batch):
            sides = self.draw(rng, tasks=tasks, runs=runs, gain=gain, times=min(batch, times - start))
            yield pair(*sides, clusters=clusters, comparisons=comparisons)


def t_test_claims(seen: Pairing) -> NDArray[np.bool_]:
    """Whether a paired t-test on the tasks' means would claim a difference. It is blind to shifts,
    and to relatives."""
    variance = Clusters.none(seen.tasks).variance(seen.new.task_means - seen.base.task_means)
    return seen.delta**2 > t_squared(seen.tasks, seen.alpha) * variance + 1e-20


@cache
def _log_odds(mean: float, spread: float) -> float:
    """The centre that log-odds with this spread need, for this mean chance of passing."""
    from scipy.optimize import brentq
    from scipy.special import expit, roots_hermitenorm

    points, weights = roots_hermitenorm(101)
    mean = min(max(mean, 1e-9), 1 - 1e-9)
    return brentq(lambda centre: np.average(expit(centre + spread * points), weights=weights) - mean, -99, 99)
