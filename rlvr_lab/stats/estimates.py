"""What one evaluation says by itself: a mean with its interval, and pass@k."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlvr_lab.errors import InputError
from rlvr_lab.stats.clusters import Clusters, as_members
from rlvr_lab.stats.noise import ALPHA, half_width, spread, t_squared, unseen_share
from rlvr_lab.stats.scores import as_scores, extremes, reward_range


@dataclass(frozen=True)
class Estimate:
    """A mean in which each task weighs the same, with a 95% interval. All None if nothing was scored."""

    mean: float | None
    low: float | None
    high: float | None
    runs: int
    """The runs that count as independent. With one, the interval cannot allow for a shift of the whole run."""
    run_sd: float | None
    """The standard deviation of the runs' means."""


def estimate(
    scores: ArrayLike, *, clusters: Iterable[Any] | None = None, independent: bool = False
) -> Estimate:
    """The mean of runs x tasks, with an interval that counts the choice of tasks and run-to-run noise.

    `clusters` is as in `compare_scores`. Runs with identical rewards count once, unless you know them to be
    `independent`.
    """
    table = as_scores(scores)
    scored, members = ~np.isnan(table), as_members(clusters, table.shape[1])
    if not scored.any():
        return Estimate(None, None, None, 0, None)
    table = table[scored.any(1)][:, scored.any(0)]
    groups = Clusters.of(list(compress(members, scored.sum(0))))
    side, tasks = spread(groups.merged(table), independent=independent), groups.worth
    mean, (lowest, highest) = float(side.mean), map(float, reward_range(*extremes(table)))

    between = t_squared(side.runs, ALPHA) * side.run_variance
    task_variance = groups.variance(side.task_means)
    half = float(half_width(task_variance, between, side.luck_variance, tasks, ALPHA)) / (highest - lowest)
    place = min(max((mean - lowest) / (highest - lowest), 0), 1)
    low, high = _wilson(place, half) if 0 < place < 1 and half else (place, place)
    # Tasks that were not drawn might all score the least, or the most.
    unseen = float(unseen_share(tasks, ALPHA))
    low, high = min(low, place * (1 - unseen)), max(high, place + (1 - place) * unseen)
    low, high = (lowest + (highest - lowest) * edge for edge in (low, high))
    run_sd = float(np.sqrt(side.run_variance * side.runs)) if side.runs > 1 else None
    return Estimate(mean, min(low, mean), max(high, mean), len(table) - int(side.copies), run_sd)


def _wilson(mean: float, half: float) -> tuple[float, float]:
    """Bend mean ± half to fit between 0 and 1, as Wilson's interval bends the plain one."""
    pull = half**2 / (mean * (1 - mean))
    centre, reach = mean + pull / 2, (half**2 + pull**2 / 4) ** 0.5
    low, high = (centre - reach) / (1 + pull), (centre + reach) / (1 + pull)
    # A t value from few runs is wide on purpose, and Wilson's form would shrink it.
    return (low, high) if pull < 0.25 else (max(min(low, mean - half), 0), min(max(high, mean + half), 1))


def pass_at_k(passed: ArrayLike, k: int) -> float | None:
    """The chance that at least one of `k` attempts passes, by the unbiased estimator of Chen et al. (2021).

    `passed` is runs x tasks. Tasks with fewer than `k` scored attempts are left out. None if all are.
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
