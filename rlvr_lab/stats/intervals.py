"""Where a score's noise comes from, and the confidence intervals of a difference, a mean and a count.

    reward = the model's mean + how well it does on this task + a shift of the whole run + the attempt's luck

The variance between tasks holds the second and the last term. The variance between runs holds the last two.
So the noise band adds the two and takes luck out once, each at the t value that its own sample allows.
Where tasks come in clusters, the first is measured between whole clusters.
Any leading axes of an array are separate experiments, which is how simulations run this very code.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import compress

import numpy as np
from numpy.typing import ArrayLike

from rlvr_lab.errors import InputError
from rlvr_lab.stats.scores import (
    Array,
    Clusters,
    as_members,
    as_scores,
    extremes,
    reward_range,
    without_copies,
)

ALPHA = 0.05
FEWEST_TASKS = 6
"""With fewer, chance alone favours the same model on every task more than 5% of the time."""
LEAST_UNSHARED = 2 / 3
"""Runs that share random numbers share luck, which pairing cancels. Trusting that any further hides shifts."""


@dataclass(frozen=True)
class Decomposition:
    """One model's rewards, and where their variance comes from. Both variances are those of the mean."""

    task_means: Array
    run_variance: Array
    """As seen between whole runs: shift and luck."""
    attempt_variance: Array
    """As seen between attempts at one task: luck alone."""
    runs: Array
    """How many complete, independent runs the rows are worth. Exactly 1 if the noise cannot be measured."""
    copies: Array

    @property
    def mean(self) -> Array:
        return self.task_means.mean(-1)


def decompose(scores: Array, *, independent: bool = False) -> Decomposition:
    """`scores` is (..., runs, tasks), and each task has been scored at least once."""
    scores, copies = (scores, np.zeros(scores.shape[:-2])) if independent else without_copies(scores)
    scored = ~np.isnan(scores)
    attempts = scored.sum(-2)  # (..., tasks)
    residuals = np.where(scored, scores, 0.0)
    means = residuals.sum(-2) / attempts
    residuals -= means[..., None, :]
    residuals *= scored
    residuals /= np.sqrt(np.maximum(attempts * (attempts - 1), 1))[..., None, :]

    repeated = np.maximum((attempts > 1).sum(-1), 1)
    between = (residuals.sum(-1) ** 2).sum(-1) / repeated**2
    within = np.einsum("...rt,...rt->...", residuals, residuals) / repeated
    luck = np.maximum(within - between, 0) / np.maximum(repeated - 1, 1)

    weights = np.einsum("...rt,...t->...r", scored, 1 / attempts) / scores.shape[-1]
    measurable = 2 * (attempts > 1).sum(-1) > scores.shape[-1]
    runs = np.where(measurable, np.maximum(1 / (weights**2).sum(-1), 2), 1)
    return Decomposition(means, between, luck, runs, np.asarray(copies, float))


# The terms of the noise band


def t_squared(count: ArrayLike, alpha: float) -> Array:
    """The square of Student's two-sided critical value, for a sample of `count`."""
    from scipy.special import stdtrit

    return stdtrit(np.maximum(np.asarray(count) - 1, 1), alpha / 2) ** 2


def runs_term(variances: tuple[Array, Array], runs: tuple[Array, Array], alpha: float) -> Array:
    """The squared half-width that the two samples' run means call for.

    Banerjee's sum is safe whatever the true variances are. Where the two terms are alike it is eased
    towards the pooled t-test. Welch's usual formula is not safe here: at 2 runs against 10 it errs 12%.
    """
    base, new = (t_squared(count, alpha) * variance for count, variance in zip(runs, variances, strict=True))
    alike = 4 * base * new / np.maximum((base + new) ** 2, np.finfo(float).tiny)  # From 0 to 1.
    most_easing = 1 - t_squared(runs[0] + runs[1] - 1, ALPHA) / t_squared(np.maximum(*runs), ALPHA)
    caution = 1 + 1 / np.maximum(np.minimum(*runs) - 1, 1) ** 2  # Few runs often look alike by accident.
    return (base + new) * (1 - most_easing * alike**caution)


def half_width(
    task_variance: Array, between_runs: Array, luck: Array, tasks: ArrayLike, alpha: float
) -> Array:
    """A t interval over tasks, widened by whatever `between_runs` holds beyond luck."""
    critical = t_squared(tasks, alpha)
    luck = np.minimum(luck, task_variance / LEAST_UNSHARED)
    return np.sqrt(critical * task_variance + np.maximum(between_runs - critical * luck, 0))


def skew_term(
    places: tuple[Array, Array],
    variances: tuple[Array, Array],
    runs: tuple[Array, Array],
    tasks: int,
    alpha: float,
) -> Array:
    """What skewed run means add to the squared half-width. `places` are the two means, from 0 to 1.

    Shifted runs vary less towards either end, and have a long tail towards the middle. A few runs often miss
    that tail, and then look both more extreme and steadier than they are. So the outer sample is allowed more
    variance, as it would have at the other's mean. The constants are fitted, and the calibration tests them.
    """
    tiny = 1e-30
    bernoullis = [np.maximum(place * (1 - place), tiny) for place in places]
    outwards = np.abs(1 - 2 * np.clip(0.5, np.minimum(*places), np.maximum(*places)))  # Of the inner sample.
    many = max(1 - 30 / tasks, 0)  # On few tasks, luck leaves the band wide enough.
    total = np.zeros(())
    for bernoulli, other, variance, count in zip(bernoullis, bernoullis[::-1], variances, runs, strict=True):
        growth = np.maximum(other / bernoulli - 1, 0)
        share = variance / np.maximum(variances[0] + variances[1], tiny)  # Tails on both sides would cancel.
        mild = many * np.minimum(2 * growth, 0.25) * np.maximum(2 * share - 1, 0)
        steep = 10 * (many * outwards * np.clip(growth - 0.2, 0, 1.3) * share) ** 2
        # Only a steep skew reaches the far tail, which is all that a correction for many comparisons adds.
        usual, far = (t_squared(np.maximum(count, 3), level) for level in (ALPHA, alpha))
        total = total + (mild * usual + steep * far) * variance
    return total


def unseen_share(trials: ArrayLike, alpha: float) -> Array:
    """How common a thing could be that never happened in so many trials."""
    return 1 - (alpha / 2) ** (1 / np.asarray(trials))


# The difference between two models


@dataclass(frozen=True)
class Pairing:
    """Two models' rewards on the same tasks, with the repeats of a problem merged into one task."""

    base: Decomposition
    new: Decomposition
    clusters: Clusters
    lowest: Array
    highest: Array
    step: Array
    """The most by which two of the rewards differ, or 1 if none do."""
    alpha: float

    @property
    def tasks(self) -> int:
        return self.base.task_means.shape[-1]

    @property
    def delta(self) -> Array:
        return self.new.mean - self.base.mean

    def place(self, mean: Array) -> Array:
        """Where a mean lies between the lowest reward, at 0, and the highest, at 1."""
        return (mean - self.lowest) / (self.highest - self.lowest)

    @property
    def task_variance(self) -> Array:
        """Of `delta`, as a paired t-test over the clusters sees it."""
        return self.clusters.variance(self.new.task_means - self.base.task_means)

    @property
    def band(self) -> Array:
        """The half-width of the interval around `delta`. NaN with too few runs or clusters."""
        base, new = self.base, self.new
        variances, counts = (base.run_variance, new.run_variance), (base.runs, new.runs)
        between = runs_term(variances, counts, self.alpha)
        luck = base.attempt_variance + new.attempt_variance
        band = half_width(self.task_variance, between, luck, self.clusters.effective_count, self.alpha)
        # Rewards that never vary do not prove that they cannot: other attempts, or other tasks, might.
        runs = np.minimum(base.runs, new.runs)
        band = np.maximum(band, self.step * unseen_share(self.tasks * runs, self.alpha))
        band = np.maximum(band, np.abs(self.delta) * unseen_share(self.clusters.count, self.alpha))
        skew = skew_term(
            (self.place(base.mean), self.place(new.mean)), variances, counts, self.tasks, self.alpha
        )
        band = np.sqrt(band**2 + skew)
        return np.where((runs > 1) & (self.clusters.count >= FEWEST_TASKS), band, np.nan)

    @property
    def claim(self) -> Array:
        """1 for better, -1 for worse, and 0 for no claim."""
        return np.sign(self.delta) * (np.abs(self.delta) > self.band)


def pair(
    base: Array,
    new: Array,
    *,
    clusters: Clusters | None = None,
    comparisons: int = 1,
    independent: bool = False,
) -> Pairing:
    """Both are (..., runs, tasks). Bonferroni's correction shares the 5% out among `comparisons`."""
    (base_low, base_high), (new_low, new_high) = extremes(base), extremes(new)
    low, high = np.minimum(base_low, new_low), np.maximum(base_high, new_high)
    clusters = clusters or Clusters.none(base.shape[-1])
    return Pairing(
        decompose(clusters.merged(base), independent=independent),
        decompose(clusters.merged(new), independent=independent),
        clusters,
        *reward_range(low, high),
        step=np.where(high > low, high - low, 1),
        alpha=ALPHA / comparisons,
    )


# One model by itself


@dataclass(frozen=True)
class Estimate:
    """A mean in which each task weighs the same, with a 95% confidence interval. All None if nothing was scored."""

    mean: float | None
    low: float | None
    high: float | None
    runs: int
    """The runs that count as independent. With one, the interval cannot allow for a shift of the whole run."""
    run_sd: float | None
    """The standard deviation of the runs' means."""


def estimate(
    scores: ArrayLike, *, clusters: Iterable[Hashable] | None = None, independent: bool = False
) -> Estimate:
    """The mean reward, with a 95% confidence interval that counts the choice of tasks and run-to-run noise.

    Args:
        scores: Rewards as runs x tasks. A flat list is one run, and NaN or None is unscored.
        clusters: A label for each task. Copies of one problem, or variants of one template, share theirs.
        independent: Count runs with identical rewards separately, because you know that they are no copies.
    """
    table = as_scores(scores)
    scored, members = ~np.isnan(table), as_members(clusters, table.shape[1])
    if not scored.any():
        return Estimate(None, None, None, 0, None)
    table = table[scored.any(1)][:, scored.any(0)]
    groups = Clusters.of(list(compress(members, scored.sum(0))))
    sample, tasks = decompose(groups.merged(table), independent=independent), groups.effective_count
    mean, (lowest, highest) = float(sample.mean), map(float, reward_range(*extremes(table)))

    between = t_squared(sample.runs, ALPHA) * sample.run_variance
    task_variance = groups.variance(sample.task_means)
    half = float(half_width(task_variance, between, sample.attempt_variance, tasks, ALPHA)) / (
        highest - lowest
    )
    place = min(max((mean - lowest) / (highest - lowest), 0), 1)
    low, high = _wilson(place, half) if 0 < place < 1 and half else (place, place)
    # Tasks that were not drawn might all score the least, or the most.
    unseen = float(unseen_share(tasks, ALPHA))
    low, high = min(low, place * (1 - unseen)), max(high, place + (1 - place) * unseen)
    low, high = (lowest + (highest - lowest) * edge for edge in (low, high))
    run_sd = float(np.sqrt(sample.run_variance * sample.runs)) if sample.runs > 1 else None
    return Estimate(mean, min(low, mean), max(high, mean), len(table) - int(sample.copies), run_sd)


def _wilson(mean: float, half: float) -> tuple[float, float]:
    """Bend mean ± half to fit between 0 and 1, as Wilson's interval bends the plain one."""
    pull = half**2 / (mean * (1 - mean))
    centre, reach = mean + pull / 2, (half**2 + pull**2 / 4) ** 0.5
    low, high = (centre - reach) / (1 + pull), (centre + reach) / (1 + pull)
    # A t value from few runs is wide on purpose, and Wilson's form would shrink it.
    return (low, high) if pull < 0.25 else (max(min(low, mean - half), 0), min(max(high, mean + half), 1))


def pass_at_k(passed: ArrayLike, k: int) -> float | None:
    """The probability that at least one of `k` attempts passes, by the unbiased estimator of Chen et al. (2021).

    Tasks with fewer than `k` scored attempts are left out, and the result is None if all are.

    Args:
        passed: Runs x tasks: 1 for a pass, 0 for anything else, and NaN or None where unscored.
        k: The number of attempts.
    """
    from scipy.stats import hypergeom

    table = as_scores(passed, "passed")
    scored = ~np.isnan(table)
    if not np.isin(table[scored], (0, 1)).all():
        raise InputError("pass@k counts passes, not rewards. Give 1 for a pass and 0 for anything else.")
    if not isinstance(k, int | np.integer) or k < 1:
        raise InputError(f"k is {k!r}. Give a whole number of attempts, 1 or more.")
    counts = np.stack([scored.sum(0), (table == 1).sum(0)])
    (attempts, passes), tasks = np.unique(counts[:, counts[0] >= k], axis=1, return_counts=True)
    return float(np.average(1 - hypergeom.pmf(0, attempts, passes, k), weights=tasks)) if tasks.size else None


@dataclass(frozen=True)
class Share:
    """`count` out of `total`, with a 95% Wilson interval."""

    count: int
    total: int
    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        if not self.total:
            return "unknown (0 of 0)"
        return (
            f"{self.mean:.0%} ({self.count} of {self.total}, 95% interval {self.low:.0%} to {self.high:.0%})"
        )


def share(count: int, total: int) -> Share:
    """The share of independent trials that succeeded. With no trials, anything from 0 to 1 is possible.

    Args:
        count: The trials that succeeded.
        total: All the trials.
    """
    from scipy.stats import binomtest

    if total == 0:
        return Share(0, 0, float("nan"), 0.0, 1.0)
    interval = binomtest(int(count), int(total)).proportion_ci(method="wilson")
    return Share(int(count), int(total), count / total, float(interval.low), float(interval.high))
