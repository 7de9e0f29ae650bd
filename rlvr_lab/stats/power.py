"""Statistical power: the probability that the verdict is `better` when the gain is real.

`power_curve` works it out from the variances that a comparison saw. `World` simulates evaluations whose truth
is known, which is how that formula and the verdict itself are tested.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import cycle

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rlvr_lab.stats.intervals import (
    FEWEST_TASKS,
    LEAST_UNSHARED,
    Pairing,
    half_width,
    pair,
    runs_term,
    skew_term,
    t_squared,
    unseen_share,
)
from rlvr_lab.stats.scores import Array, Clusters, Member

POWER = 0.8
MOST_TASKS, MOST_RUNS = 1_000_000, 1_000
_ATTEMPTS_AT_ONCE = 60_000  # Small enough to stay in the processor's cache.

# The band is itself random, so power is averaged over these evenly spaced draws of its three variances.
_DRAWS = (np.arange(256)[:, None] + 0.5) * np.array([1 / 256, (5**0.5 - 1) / 2, 2**0.5]) % 1


@dataclass(frozen=True)
class Design:
    tasks: int
    """Different problems, repeated and clustered as those that were seen."""
    runs: int
    """Of each model."""


def power_curve(
    seen: Pairing, *, tasks: int | None = None, runs: int | None = None
) -> Callable[[Array | float], Array]:
    """From a true gain to the probability of finding it, with the noise that was `seen`, at its size or another."""
    from scipy.special import chdtri, ndtr

    def column(value: ArrayLike) -> Array:
        return np.asarray(value, float)[..., None]  # The last axis is for the draws.

    size = tasks or seen.tasks
    clusters = size * seen.clusters.effective_count / seen.tasks
    counts = (column(runs or seen.base.runs), column(runs or seen.new.runs))
    freedom = [np.maximum(count - 1, 1) for count in (*counts, column(clusters))]
    variance_draws = [chdtri(df, draw) / df for df, draw in zip(freedom, _DRAWS.T, strict=True)]
    attempt, shifts, task_by_task, difficulty = _components(seen)
    start, room = seen.base.mean, np.maximum(seen.highest - seen.base.mean, np.finfo(float).eps)

    def power(gain: Array | float) -> Array:
        # Noise is greatest in the middle of the range, so a gain changes it.
        before, after = _bernoulli_variance(seen, start), _bernoulli_variance(seen, start + gain)
        luck = [column(attempt * v) / (size * n) for v, n in zip((before, after), counts, strict=True)]
        shift = [column(s * v**2) / n for s, v, n in zip(shifts, (before, after), counts, strict=True)]
        # And it cannot be the same on every task: those already solved have nothing to gain.
        uneven = task_by_task * (before + after) / 2 + difficulty * (gain / room) ** 2
        over_tasks = column(uneven) / size + luck[0] + luck[1]

        run_variances = ((luck[0] + shift[0]) * variance_draws[0], (luck[1] + shift[1]) * variance_draws[1])
        between = runs_term(run_variances, counts, seen.alpha)
        band = half_width(over_tasks * variance_draws[2], between, luck[0] + luck[1], clusters, seen.alpha)
        band = np.maximum(band, column(seen.step) * unseen_share(size * np.minimum(*counts), seen.alpha))
        places = column(seen.place(start)), column(seen.place(start + gain))
        # The skew term grows with the measured gain, so it is small in the close cases. Half fits simulation.
        band = np.sqrt(band**2 + skew_term(places, run_variances, counts, size, seen.alpha) / 2)
        error = np.maximum(np.sqrt(over_tasks + shift[0] + shift[1]), 1e-9 * band)
        return ndtr((column(gain) - band) / error).mean(-1)

    return power


def _bernoulli_variance(seen: Pairing, mean: Array) -> Array:
    """The variance of a reward with this mean that is always the lowest or the highest."""
    return np.maximum((mean - seen.lowest) * (seen.highest - mean), 0)


def _components(seen: Pairing) -> tuple[Array, tuple[Array, Array], Array, Array]:
    """The variances of one attempt, of each model's shift, of the task-by-task difference, and of the base
    model's true scores on its tasks. The first three are scaled, so that they can be moved to another mean."""
    from scipy.special import chdtri

    base, new = seen.base, seen.new
    bernoullis = _bernoulli_variance(seen, base.mean), _bernoulli_variance(seen, new.mean)
    both = bernoullis[0] + bernoullis[1]
    luck = base.attempt_variance + new.attempt_variance

    attempt = _ratio(seen.tasks * (base.attempt_variance * base.runs + new.attempt_variance * new.runs), both)
    # The variance between tasks holds all luck.
    attempt *= np.clip(_ratio(seen.task_variance, luck), LEAST_UNSHARED, 1)
    attempt = np.where(both > 0, attempt, 1)  # At 0% and 100%, assume the most.

    excess = [np.maximum(sample.run_variance - sample.attempt_variance, 0) for sample in (base, new)]
    total = np.maximum(base.run_variance + new.run_variance - luck, 0)
    freedom = np.maximum(base.runs + new.runs - 2, 1)
    total *= freedom / chdtri(freedom, 0.5)  # A variance from few runs is too small more often than not.
    # Few runs cannot tell whose shift it is, so they lean towards an even split.
    lean = _ratio(excess[0] - excess[1], excess[0] + excess[1]) * (1 - 1 / np.minimum(base.runs, new.runs))
    shift = _ratio(total, bernoullis[0] ** 2 + bernoullis[1] ** 2)
    shifts = (shift * (1 + lean) * base.runs, shift * (1 - lean) * new.runs)

    task_by_task = _ratio(2 * seen.tasks * np.maximum(seen.task_variance - luck, 0), both)
    between_tasks = (seen.tasks - 1) * seen.clusters.variance(base.task_means)
    difficulty = np.maximum(between_tasks - seen.tasks * base.attempt_variance, 0)
    return attempt, shifts, task_by_task, difficulty


def _ratio(part: Array, whole: Array) -> Array:
    return part / np.where(whole > 0, whole, np.inf)


def detectable(seen: Pairing) -> Array:
    """The smallest true gain that is found 80% of the time. NaN if the base model has less room than that."""
    power = power_curve(seen)
    room = seen.highest - seen.base.mean
    low, high = np.zeros_like(room), room
    for _ in range(24):
        middle = (low + high) / 2
        enough = power(middle) >= POWER
        low, high = np.where(enough, low, middle), np.where(enough, middle, high)
    return np.where((high < room) & ~np.isnan(seen.band), high, np.nan)


def designs(seen: Pairing, gain: float) -> tuple[Design, ...]:
    """The least that finds `gain` 80% of the time: by changing the tasks, or the runs, or failing those both.

    More tasks do not average out a shift of the whole run, and more runs do not widen the choice of tasks.
    """

    def fewest_tasks(runs: int) -> int | None:
        least = math.ceil(FEWEST_TASKS * seen.tasks / seen.clusters.count)
        return _least(lambda n: power_curve(seen, tasks=n, runs=runs)(gain), least, MOST_TASKS)

    def fewest_runs(tasks: int) -> int | None:
        return _least(lambda n: power_curve(seen, tasks=tasks, runs=n)(gain), 2, MOST_RUNS)

    runs = round(float(min(seen.base.runs, seen.new.runs)))
    options = [(fewest_tasks(runs), runs), (seen.tasks, fewest_runs(seen.tasks))]
    if not any(map(all, options)) and (floor := fewest_runs(MOST_TASKS)):
        more = min(2 * floor, MOST_RUNS)  # At the floor itself, the tasks would have no end.
        options = [(fewest_tasks(more), more)]
    return tuple(dict.fromkeys(Design(tasks, count) for tasks, count in options if tasks and count))


def _least(power: Callable[[int], Array], low: int, high: int) -> int | None:
    found = low + bisect_left(range(low, high + 1), True, key=lambda size: bool(power(size) >= POWER))
    return found if found <= high else None


# Simulation


@dataclass(frozen=True)
class World:
    """How simulated rewards come about. `difficulty`, `shift` and `task_by_task` are standard deviations of
    the log-odds of passing."""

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
        samples = []
        for mean, count, shift in zip((self.accuracy, self.accuracy + gain), runs, self.shift, strict=True):
            centre = _log_odds(mean, math.hypot(self.difficulty, self.task_by_task, shift))
            of_task = centre + shared
            if self.task_by_task:
                of_task += self._by_task(rng, self.task_by_task, times, tasks)
            odds_against = np.exp(-of_task) * np.exp(-rng.normal(0, shift, (times, count, 1)))
            samples.append((rng.random(odds_against.shape) * (1 + odds_against) < 1).astype(float))
        return samples[0], samples[1]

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
            samples = self.draw(rng, tasks=tasks, runs=runs, gain=gain, times=min(batch, times - start))
            yield pair(*samples, clusters=clusters, comparisons=comparisons)


def t_test_claims(seen: Pairing) -> NDArray[np.bool_]:
    """Whether a paired t-test on the tasks' means would claim a difference. It is blind to shifts,
    and to relatives."""
    variance = Clusters.none(seen.tasks).variance(seen.new.task_means - seen.base.task_means)
    return seen.delta**2 > t_squared(seen.tasks, seen.alpha) * variance + 1e-20


@cache
def _log_odds(mean: float, deviation: float) -> float:
    """The centre that log-odds with this standard deviation need, for this mean pass rate."""
    from scipy.optimize import brentq
    from scipy.special import expit, roots_hermitenorm

    points, weights = roots_hermitenorm(101)
    mean = min(max(mean, 1e-9), 1 - 1e-9)
    return brentq(
        lambda centre: np.average(expit(centre + deviation * points), weights=weights) - mean, -99, 99
    )
