"""How often the verdict is wrong, by seeded simulation. Exits 1 if a cell claims a false difference over 6%.

The whole grid takes about fifteen minutes on one core. A cell's figures do not depend on which others are run.
"""

import argparse
import json
import sys
import time
import zlib
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from rlvr_lab import compare_scores
from rlvr_lab.stats import estimate
from rlvr_lab.stats.intervals import pair
from rlvr_lab.stats.power import World, detectable, t_test_claims

WORLDS: dict[str, dict[str, Any]] = {
    "even": {"difficulty": 0},
    "uneven": {},
    "task_by_task": {"task_by_task": 1},
    "small_shift": {"shift": (0.15, 0.15)},
    "large_shift": {"shift": (0.6, 0.6)},
}
RELATED: dict[str, tuple[int, dict[str, Any]]] = {  # With the number of tasks.
    "30 problems x 32 copies": (960, {"sizes": (32,)}),
    "30 problems, 1 to 40 copies": (288, {"sizes": (40, 4, 2, 1, 1)}),
    "6 templates x 25": (150, {"sizes": (25,), "kinship": 0.8}),
    "20 templates x 10": (200, {"sizes": (10,), "kinship": 0.8}),
    "20 templates x 10, shifting": (200, {"sizes": (10,), "kinship": 0.8, "shift": (0.3, 0.3)}),
    "20 templates of 1 to 40": (240, {"sizes": (40, 12, 5, 2, 1), "kinship": 0.8}),
}
ONE_SIDED = ((0.3, 100), (0.6, 100), (1.2, 100), (1.2, 500))
"""The shift, and the number of tasks."""
PARTS = ("grid", "related", "unequal", "many", "estimate", "one_sided", "speed")
Row = dict[str, Any]


def seed_of(*cell: object) -> int:
    return zlib.crc32(repr(cell).encode())


def false_claims(world: World, tasks: int, runs: tuple[int, int], times: int) -> Row:
    trials = world.trials(times, tasks=tasks, runs=runs, seed=seed_of(world, tasks, runs))
    ours, theirs = np.hstack([[seen.claim != 0, t_test_claims(seen)] for seen in trials]).mean(1)
    return {"false_claims": ours, "t_test_false_claims": theirs}


def unclustered_false_claims(world: World, tasks: int, runs: tuple[int, int], times: int) -> Row:
    """What taking every task as independent would give."""
    sides = world.draw(np.random.default_rng(seed_of(tasks, runs)), tasks=tasks, runs=runs, times=times)
    return {"unclustered": (pair(*sides).claim != 0).mean()}


def power(world: World, tasks: int, runs: tuple[int, int], times: int) -> Row:
    """Take the median `detectable` of pilots with no difference, make that gain true, and count the finds."""
    seed = seed_of("power", world, tasks, runs)
    pilots = world.trials(max(times // 12, 50), tasks=tasks, runs=runs, seed=seed)
    reported = np.concatenate([detectable(seen)[~np.isnan(seen.band)] for seen in pilots])
    gain = float(np.median(np.nan_to_num(reported, nan=np.inf)))
    if gain >= 1 - world.accuracy:
        return {"detectable": None, "power": None}
    trials = world.trials(times, tasks=tasks, runs=runs, gain=gain, seed=seed + 1)
    found = {"detectable": gain, "power": np.concatenate([seen.claim == 1 for seen in trials]).mean()}
    if any(world.shift) or min(runs) < 5 or max(world.sizes) > 1:
        return found
    textbook, true = t_test_detectable(world, tasks, runs)
    return found | {"over_t_test": gain / true, "over_textbook": gain / textbook}


def t_test_detectable(world: World, tasks: int, runs: tuple[int, int]) -> tuple[float, float]:
    """By the textbook formula, which takes the variance at no gain; and with the variance at the gain itself."""
    gains = [0.0]
    for _ in range(8):
        base, new = world.draw(np.random.default_rng(0), tasks=20_000, runs=runs, gain=gains[-1])
        error = (new.mean(1) - base.mean(1)).std() / tasks**0.5
        gains.append(stats.t.ppf([0.975, 0.8], tasks - 1).sum() * error)
    return gains[1], gains[-1]


def cells(part: str, asked: argparse.Namespace) -> Iterator[Row]:
    times = asked.simulations
    if part == "grid":
        for name, tasks, runs, accuracy in product(asked.worlds, asked.tasks, asked.runs, asked.accuracy):
            design = (World(accuracy, **WORLDS[name]), tasks, (runs, runs), times)
            cell = {"world": name, "tasks": tasks, "runs": runs, "accuracy": accuracy}
            yield cell | false_claims(*design) | power(*design)
    if part == "related":
        for (name, (tasks, how)), runs, accuracy in product(RELATED.items(), asked.runs, asked.accuracy):
            suite = (World(accuracy, task_by_task=1, **how), tasks, (runs, runs))
            cell = {"world": name, "tasks": tasks, "runs": runs, "accuracy": accuracy}
            cell |= false_claims(*suite, times) | unclustered_false_claims(*suite, max(times // 25, 1))
            yield cell | power(*suite, max(times // 10, 1))
    if part == "unequal":
        for name, runs, accuracy in product(asked.worlds, [(2, 3), (2, 10), (10, 3)], asked.accuracy):
            cell = {"world": name, "tasks": 100, "runs": runs, "accuracy": accuracy}
            yield cell | false_claims(World(accuracy, **WORLDS[name]), 100, runs, times)
    if part == "one_sided":
        for (shift, tasks), runs, accuracy in product(ONE_SIDED, asked.runs, asked.accuracy):
            cell = {"world": f"shift {shift} at {accuracy:.0%}", "tasks": tasks, "runs": runs}
            yield cell | false_claims(World(accuracy, shift=(0, shift)), tasks, (runs, runs), times)
    if part == "many":
        for name, runs in product(asked.worlds, (3, 5)):
            cell, world = {"world": name, "tasks": 60, "runs": runs}, World(0.5, **WORLDS[name])
            for key, comparisons in (("false_claims", 10), ("uncorrected", 1)):
                trials = world.trials(10 * times, tasks=60, runs=(runs, runs), comparisons=comparisons)
                cell[key] = np.concatenate([seen.claim for seen in trials]).reshape(times, 10).any(1).mean()
            yield cell
    if part == "estimate":
        for name, tasks, runs, accuracy in product(asked.worlds, (30, 200), (2, 5), asked.accuracy):
            rng = np.random.default_rng(seed_of(name, tasks, runs, accuracy))
            tables, _ = World(accuracy, **WORLDS[name]).draw(
                rng, tasks=tasks, runs=(runs, 1), times=times // 5
            )
            covered = np.mean([found.low <= accuracy <= found.high for found in map(estimate, tables)])
            yield {"world": name, "tasks": tasks, "runs": runs, "accuracy": accuracy, "coverage": covered}
    if part == "speed":
        [base], [new] = World(0.5).draw(np.random.default_rng(0), tasks=10_000, runs=(10, 10))
        start = time.perf_counter()
        compare_scores(base, new, gain=0.002)
        yield {"world": "uneven", "tasks": 10_000, "runs": 10, "seconds": time.perf_counter() - start}


def summary(rows: list[Row]) -> str:
    """The least and the most of each figure, by part and world."""
    frame = pd.DataFrame(rows).drop(columns=["tasks", "runs", "accuracy", "detectable"], errors="ignore")
    tables = []
    for part, its in frame.groupby("part", sort=False):
        worlds = its.drop(columns="part").dropna(axis=1, how="all").groupby("world", sort=False)
        tables.append(f"{part}\n{worlds.agg(['min', 'max']).round(3).to_string()}")
    return "\n\n".join(tables)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--worlds", nargs="+", choices=WORLDS, default=list(WORLDS))
    parser.add_argument("--tasks", nargs="+", type=int, default=[30, 200, 1000], help="of the grid")
    parser.add_argument("--runs", nargs="+", type=int, default=[2, 3, 5, 10])
    parser.add_argument("--accuracy", nargs="+", type=float, default=[0.05, 0.5, 0.95])
    parser.add_argument("--simulations", type=int, default=5000, help="in each cell")
    parser.add_argument("--json", action="store_true", help="print every cell")
    asked = parser.parse_args()

    rows = [{"part": part} | cell for part in asked.parts for cell in cells(part, asked)]
    passed = all(row.get("false_claims", 0) <= 0.06 for row in rows)
    print(json.dumps({"passed": passed, "cells": rows}) if asked.json else summary(rows))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
