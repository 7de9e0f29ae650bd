"""`compare_scores`: is the new model better than the base, or is the difference noise?"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import compress
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rlvr_lab.errors import InputError
from rlvr_lab.stats.clusters import Clusters, as_members
from rlvr_lab.stats.noise import FEWEST_TASKS, Pairing, Spread, pair
from rlvr_lab.stats.power import designs, detectable
from rlvr_lab.stats.result import Comparison, Side, Verdict
from rlvr_lab.stats.scores import Array, as_scores
from rlvr_lab.stats.unscored import Table, tasks_at_stake, worst_and_best

_CLAIMS: dict[int, Verdict] = {1: "better", -1: "worse", 0: "inconclusive"}


def compare_scores(
    base: ArrayLike,
    new: ArrayLike,
    *,
    clusters: Iterable[Any] | None = None,
    gain: float | None = None,
    comparisons: int = 1,
    independent: bool = False,
    allow_unscored: bool = False,
) -> Comparison:
    """The verdict on two arrays of rewards, runs x tasks, with the tasks in the same order.

    NaN or None is unscored. If those attempts could change the verdict, it is `not_comparable`, unless you
    `allow_unscored`. For a claim about a training method, give a row for each training seed.
    `clusters` has a label for each task. Copies of one problem, or variants of one template, share theirs.
    `gain` asks what it would take to find a true gain of that size. `comparisons` is how many you are making
    in all: the chance that any is a false claim then stays at 5%. Runs with identical rewards count once,
    unless you know them to be `independent`.
    """
    check_options(gain, comparisons)
    tables = as_scores(base, "base"), as_scores(new, "new")
    if tables[0].shape[1] != tables[1].shape[1]:
        raise InputError(
            f"base is {len(tables[0])} runs x {tables[0].shape[1]} tasks, and new is {len(tables[1])} x "
            f"{tables[1].shape[1]}. Give both the same tasks as columns, with NaN for any that one side lacks."
        )
    return compare_tables(
        *map(Table.of, tables),
        clusters=clusters,
        gain=gain,
        comparisons=comparisons,
        independent=independent,
        allow_unscored=allow_unscored,
    )


def compare_tables(
    base: Table,
    new: Table,
    *,
    clusters: Iterable[Any] | None,
    gain: float | None,
    comparisons: int,
    independent: bool,
    allow_unscored: bool,
) -> Comparison:
    """`compare_scores`, for sides that can tell an unscored attempt from one that was never made."""
    members = as_members(clusters, base.rewards.shape[1])

    def pairing(sides: Iterable[Array], tasks: NDArray[np.bool_]) -> tuple[Pairing, list[Array]]:
        kept = [side[~np.isnan(side[:, tasks]).all(1)][:, tasks] for side in sides]
        groups = Clusters.of(list(compress(members, tasks)))
        return pair(*kept, clusters=groups, comparisons=comparisons, independent=independent), kept

    paired = (base.scored.sum(0) > 0) & (new.scored.sum(0) > 0)
    asked = Comparison(
        verdict="not_comparable",
        unpaired=int((~paired).sum()),
        comparisons=int(comparisons),
        gain=None if gain is None else float(gain),
    )
    if not paired.any():
        return replace(asked, differences={"scores": "No task was scored on both sides."})

    seen, kept = pairing((base.rewards, new.rewards), paired)
    delta, band, span = float(seen.delta), float(seen.band), float(seen.highest - seen.lowest)
    if gain is not None and gain > span:
        raise InputError(
            f"These rewards span {span:g}, and cannot gain {gain:g}. Give it in units of reward: 0.03 is 3 points."
        )
    found = replace(
        asked,
        verdict=_CLAIMS[int(seen.claim)] if min(seen.base.runs, seen.new.runs) > 1 else "too_few_runs",
        delta=delta,
        base=_side(seen.base, len(kept[0]), base),
        new=_side(seen.new, len(kept[1]), new),
        tasks=seen.tasks,
        repeats=int(paired.sum()) - seen.tasks,
        clusters=seen.clusters.count,
        notes=(*_about_runs(seen, kept), *_about_unpaired(base, new)),
        reward_range=(float(seen.lowest), float(seen.highest)),
    )
    at_stake = tasks_at_stake(base, new)
    if unscored := int(base.unscored[:, at_stake].sum() + new.unscored[:, at_stake].sum()):
        worst, best = (
            pairing(sides, at_stake)[0] for sides in worst_and_best(base, new, *found.reward_range)
        )
        found = replace(found, unscored=unscored, unscored_range=(float(worst.delta), float(best.delta)))
        if found.verdict != "too_few_runs" and _could_change(seen, worst, best):
            if not allow_unscored:
                return _withheld(found, base, new)
            caution = "The unscored attempts could change this verdict. It was asked for anyway."
            found = replace(found, notes=(*found.notes, caution))
    if np.isnan(band):
        return found
    smallest = float(detectable(seen))
    return replace(
        found,
        low=max(delta - band, -span),
        high=min(delta + band, span),
        noise_band=band,
        detectable=None if np.isnan(smallest) else smallest,
        needed=designs(seen, gain) if gain and gain <= seen.highest - seen.base.mean else (),
    )


def check_options(gain: float | None, comparisons: int) -> None:
    if gain is not None and not (isinstance(gain, Real) and gain > 0):
        raise InputError(
            f"The gain is {gain!r}. Give a number above 0, in units of reward: 0.03 is 3 points."
        )
    if not isinstance(comparisons, Integral) or not 1 <= comparisons <= 1_000_000:
        raise InputError(
            f"comparisons is {comparisons!r}. Give how many you are making, from 1 to a million."
        )


def _could_change(seen: Pairing, worst: Pairing, best: Pairing) -> bool:
    # Extreme rewards widen the band as well, which can hide a difference that milder ones would show.
    reaches_a_claim = not seen.claim and max(-worst.delta, best.delta) > seen.band
    return bool(worst.claim != seen.claim or best.claim != seen.claim or reaches_a_claim)


def _side(side: Spread, rows: int, table: Table) -> Side:
    variance = float(side.run_variance * side.runs) if side.runs > 1 else None
    return Side(
        mean=float(side.mean),
        runs=rows - int(side.copies),
        unit="run",
        run_variance=variance,
        run_sd=None if variance is None else variance**0.5,
        scored=int(table.scored.sum()),
        total=int((table.scored + table.unscored).sum()),
    )


def _about_runs(seen: Pairing, kept: list[Array]) -> Iterator[str]:
    for name, side, table in zip(("base", "new"), (seen.base, seen.new), kept, strict=True):
        if side.copies:
            yield (
                f"{side.copies:.0f} of the {len(table)} {name} runs gave the same rewards as an earlier one, as "
                "greedy decoding or a reused seed would. They are not counted."
            )
        elif side.runs == 1 < len(table):
            yield f"Half or more of the tasks were scored in only one {name} run, so its noise is unknown."
    if seen.tasks < FEWEST_TASKS:
        turned = " Are runs and tasks the wrong way round?" * (len(kept[0]) > 4 * FEWEST_TASKS)
        yield f"A claim takes at least {FEWEST_TASKS} tasks, not {seen.tasks}.{turned}"
    elif seen.clusters.count < FEWEST_TASKS:
        yield (
            f"A claim takes at least {FEWEST_TASKS} clusters of related tasks, not {seen.clusters.count}. "
            "Add tasks of other clusters."
        )
    elif min(seen.base.runs, seen.new.runs) == 2:
        yield "A spread measured from only two says little, so the band is wide. A third would about halve it."


def _about_unpaired(base: Table, new: Table) -> Iterator[str]:
    base_lost, new_lost = ~base.scored.any(0), ~new.scored.any(0)
    if (base_lost | new_lost).any():
        yield (
            f"Left out of both sides: {(base_lost | new_lost).sum():,} of {base_lost.size:,} tasks "
            f"({base_lost.sum():,} never scored for base, {new_lost.sum():,} never for new)."
        )


def _withheld(found: Comparison, base: Table, new: Table) -> Comparison:
    base_lacks, new_lacks = (
        f"{t.unscored.sum():,.0f} of {(t.scored + t.unscored).sum():,.0f}" for t in (base, new)
    )
    why = (
        f"{base_lacks} base attempts and {new_lacks} new ones are unscored, and they could change the verdict. "
        "Fix what stopped them (a run's `error` rows say, in `detail`), and evaluate again."
    )
    hint = "If they failed by chance, allow_unscored=True (--allow-unscored) gives a verdict on the rest."
    return replace(
        found, verdict="not_comparable", delta=None, differences={"unscored": why}, notes=(*found.notes, hint)
    )
