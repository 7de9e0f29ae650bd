"""A run in words: progress lines on standard error, and the summary at its end."""

import math
import sys
from typing import Any

from rlvr_lab.runs import Run
from rlvr_lab.stats import Share, share
from rlvr_lab.training.forecast import Preflight


def heldout_points(run: Run) -> dict[int, tuple[Share, int]]:
    """For each step that has held-out rows: the share of scored ones that pass, and how many were unscored."""
    points = {}
    for step in run.heldout["step"].unique():
        status = run.heldout.loc[run.heldout["step"] == step, "status"]
        unscored = int((status == "error").sum())
        points[int(step)] = (share(int((status == "pass").sum()), len(status) - unscored), unscored)
    return points


def summary(run: Run) -> dict[str, Any]:
    """What `rlvr-lab train --json` prints."""
    reward = run.metrics["reward"].iloc[-1]
    return {
        "out": str(run.path),
        "model": str(run.model),
        "steps": len(run.metrics),
        "reward": None if math.isnan(reward) else reward,
        "engine": run.info["engine"],
        "alerts": sorted({name for raised in run.metrics["alerts"] for name in raised}),
        "heldout": [
            {"step": step, "solved": s.count, "scored": s.total, "total": s.total + unscored}
            | {"mean": s.mean if s.total else None, "low": s.low, "high": s.high}
            for step, (s, unscored) in heldout_points(run).items()
        ],
    }


class Progress:
    def __init__(self) -> None:
        self.step = -1
        self.alerts: set[str] = set()

    def __call__(self, run: Run) -> None:
        lines = []
        if self.step < 0 and "preflight" in run.info:
            lines.append(str(Preflight(**run.info["preflight"])))
        step = len(run.metrics)
        if step > self.step >= 0:
            row, steps = run.metrics.iloc[-1], run.config["steps"]
            left = run.metrics["seconds"].tail(5).mean() * (steps - step)
            lines.append(
                f"step {step}/{steps}  reward {row['reward']:.2f}  uniform groups {row['uniform_groups']:.0%}  "
                + f"unscored {row['unscored']:.0%}  " * bool(row["unscored"])
                + f"length {row['length']:.0f}  {row['seconds']:.1f} s  ({left / 60:.1f} min left)"
            )
            lines += [
                f"ALERT {name}: {text}" for name, text in row["alerts"].items() if name not in self.alerts
            ]
            self.alerts = set(row["alerts"])
        if point := heldout_points(run).get(step):
            lines.append(
                f"held out after {step} steps: {point[0]} pass" + f", {point[1]} unscored" * bool(point[1])
            )
        self.step = step
        for line in lines:
            print(line, file=sys.stderr, flush=True)
