"""Reach a target loss in the least time, under the NanoGPT speedrun's rule for accepting a record."""

import secrets
import warnings
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from statistics import fmean

from scipy import stats

from rlvr_lab.errors import InputError
from rlvr_lab.experiments import tiny_lm
from rlvr_lab.experiments.scripts import ScriptTask
from rlvr_lab.sandbox import Sandbox, SandboxError
from rlvr_lab.verifiers import Score

LEVEL = 0.01


@dataclass(frozen=True)
class SpeedrunResult:
    score: Score
    losses: list[float]
    seconds: list[float]
    """Of each seed that finished."""
    p: float | None = None
    """How often losses this low would be seen, if their true mean were the target."""


class Speedrun(ScriptTask):
    """The script trains on `train.txt`. It is accepted if, over `seeds` seeds that it does not choose, a one-sided
    t-test puts its mean held-out loss below `target` at p < 0.01. It then earns the share of `seconds` that it saved.
    """

    def __init__(
        self,
        *,
        target: float = 0.6,
        seeds: int = 5,
        seconds: float = 5.0,
        sandbox: str | Sandbox | None = None,
    ) -> None:
        if not isinstance(seeds, Integral) or not 2 <= int(seeds) <= 1000:
            raise InputError(f"seeds is {seeds!r}. A t-test needs a whole number, from 2 to 1,000.")
        if not isinstance(target, Real) or not 0 < float(target) < 100:
            raise InputError(f"target is {target!r}. Give a loss above 0 and below 100.")
        super().__init__(seconds, sandbox)
        self.target: float = float(target)
        self.seeds: int = int(seeds)

    def evaluate(self, script: str | Path) -> SpeedrunResult:
        """`script` is its source, or a `Path` to it."""
        losses: list[float] = []
        times: list[float] = []
        for number in range(1, self.seeds + 1):
            text, heldout = tiny_lm.fresh_texts()
            try:
                run = self._train(script, {"train.txt": text}, secrets.randbits(31), self.seconds)
            except SandboxError as error:
                return SpeedrunResult(Score(None, "error", detail=str(error), retry=True), losses, times)
            if run.weights is None:  # Leaving that run out would let a script crash on its bad seeds.
                detail = f"In run {number} of {self.seeds}, {run.fault}."
                return SpeedrunResult(
                    Score(0.0, "timeout" if run.timed_out else "fail", detail=detail), losses, times
                )
            losses.append(tiny_lm.measure(run.weights, heldout).loss)
            times.append(run.seconds)
        return judge(losses, times, self.target, self.seconds)


def judge(losses: list[float], times: list[float], target: float, limit: float) -> SpeedrunResult:
    with warnings.catch_warnings(action="ignore"):  # Of losses that are all alike.
        p = float(stats.ttest_1samp(losses, target, alternative="less").pvalue)
    told = (
        f"Over {len(losses)} seeds its held-out loss is {fmean(losses):.3f}, against {target:g} (p = {p:.2g})"
    )
    if p < LEVEL:
        score = Score(1 - fmean(times) / limit, "pass", detail=f"{told}, in {fmean(times):.2f} s.")
    else:
        score = Score(0.0, "fail", detail=f"{told}. A record needs p < {LEVEL}.")
    return SpeedrunResult(score, losses, times, p)
