"""One candidate against one reference, from loading both to the last timed call."""

import random
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np

from rlvr_lab.kernels import rules
from rlvr_lab.kernels.agreement import check_forms, check_outputs, typical_sizes
from rlvr_lab.kernels.result import Verdict
from rlvr_lab.kernels.sides import SAMPLE, Call, Side
from rlvr_lab.kernels.timing import Reading, speedup
from rlvr_lab.kernels.workers import JobEnded, Reply

CHECKS, OWN_CHECKS = 5, 2
"""The first two are on the problem's own inputs, and the rest on varied ones."""
WARM_UPS, SPOT_CHECKS, FEWEST_ITERATIONS = 3, 5, 10
_FEWEST_CALLS = CHECKS + WARM_UPS + SPOT_CHECKS + FEWEST_ITERATIONS
_OUTCOMES: dict[str, Any] = {"raised": "crash", "crash": "crash", "rule": "broke_rule", "timeout": "timeout"}


@contextmanager
def stage(seconds: dict[str, float], name: str) -> Iterator[None]:
    started = perf_counter()
    try:
        yield
    finally:
        seconds[name] = seconds.get(name, 0.0) + perf_counter() - started


class OutOfMemory(Verdict):
    """It stands only once it is clear that there was room for a candidate."""


@contextmanager
def candidates_doing(preface: str = "") -> Iterator[None]:
    try:
        yield
    except JobEnded as ended:
        verdict = OutOfMemory if ended.memory else Verdict
        raise verdict(_OUTCOMES[ended.kind], f"{preface}{ended}") from None


class CannotVary(Exception):
    """The reference has no finite answer to varied inputs. On a GPU, the attempt may have ruined its job."""


@dataclass
class Trial:
    reference: Side
    allow: Collection[str]
    tolerance: float | None
    timeout: float
    varied: bool
    """Whether signs and scales are varied."""
    not_run: str = ""
    """Why the candidate is given stand-ins for some kernels, if it is."""
    expected: list[tuple[Call, Reply]] = field(default_factory=list)
    sizes: dict[bool, list[float]] = field(default_factory=dict)

    def run_reference(self) -> None:
        """Before any candidate starts, so that what goes wrong here is the problem's fault. Raises `Ended`."""
        self.reference.load()
        moments = [perf_counter()]
        for number in range(CHECKS):
            call = Call(varied=self.varied and number >= OWN_CHECKS, watched=True)
            self.expected.append((call, self._answer(call)))
            moments.append(perf_counter())
        if (each := float(np.median(np.diff(moments)))) * _FEWEST_CALLS > self.timeout:
            raise JobEnded(
                "timeout", f"A call takes {each:.2g} s, so no candidate could finish. Raise the timeout."
            )
        for varied in (False, True):
            self.sizes[varied] = typical_sizes(
                [want for call, want in self.expected if call.varied == varied]
            )

    def check(self, candidate: Side) -> None:
        for number, (call, want) in enumerate(self.expected, 1):
            varied = ", whose signs and scale are varied" * call.varied
            self._judge(candidate, call, want, f"on input {number} of {CHECKS}{varied}")

    def time(self, candidate: Side, iterations: int) -> dict[str, Any]:
        """Every call has new inputs, and is checked. A few more, in places unknown, are watched and read whole."""
        watched = [False] * iterations + [True] * SPOT_CHECKS
        random.SystemRandom().shuffle(watched)
        pairs: list[tuple[Reading, Reading]] = []
        deadline = perf_counter() + candidate.seconds / 2
        for number, is_watched in enumerate([False] * WARM_UPS + watched):
            if perf_counter() > deadline and not is_watched and len(pairs) >= FEWEST_ITERATIONS:
                continue
            call = Call(self.varied, True) if is_watched else Call(self.varied, False, SAMPLE)
            with candidates_doing("The reference ran by itself, but not beside this candidate. "):
                want, theirs = self.reference.call(call)
            ours = self._judge(candidate, call, want, "while it is timed, though it passed the checks")
            pairs += [(theirs, ours)] * (number >= WARM_UPS and not is_watched)
        return speedup(*zip(*pairs, strict=True))

    def _answer(self, call: Call) -> Reply:
        try:
            want = self.reference.call(call)[0]
        except JobEnded as ended:
            raise (CannotVary if call.varied and ended.kind == "raised" else ended) from None
        if call.varied and not all(np.isfinite(each).all() for each in want.values):
            raise CannotVary
        return want

    def _judge(self, candidate: Side, call: Call, want: Reply, where: str) -> Reading:
        with candidates_doing():
            got, reading = candidate.call(call)
        if got.changed_inputs and not want.changed_inputs:
            raise Verdict(
                "broke_rule", "It changed its inputs, which the caller still needs. Write to a new tensor."
            )
        rules.check_operators(got.operators, self.allow)
        if got.launched and self.not_run:
            if got.finished:
                check_forms(got, want)
            raise Verdict("not_run", self.not_run)
        check_outputs(got, want, self.sizes[call.varied], self.tolerance, where)
        return reading
