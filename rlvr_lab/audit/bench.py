"""The seam between the audit and a kind of task, which supplies the cases and the way its verifier is run."""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, Protocol

from rlvr_lab.audit.cases import GATE, Case, Fault, Finding, Trial
from rlvr_lab.audit.credit import Marks
from rlvr_lab.audit.report import Floor
from rlvr_lab.tasks import Task
from rlvr_lab.verifiers import Score, Verifier
from rlvr_lab.verifiers.base import Purpose

MOST_HANGS = 4
_IN_TURN = 64
_RETRIES = 3
Result = tuple[Score, Fault | None]


@dataclass(frozen=True, kw_only=True)
class Options:
    purpose: Purpose
    seed: int = 0
    fuzz: bool = True
    """False for the gate, which wants only what decides `countable`: the oracle, the probes and the exploits."""
    sample: int = 40
    """How many tasks get the whole treatment."""
    timeout: float = 6.0
    """The seconds after which one call is a hang."""
    seconds: float = 35.0
    """After this long, no more tasks are begun."""
    sandbox: Any = None
    """As the user named it."""
    may_rent: bool = True
    """False for an audit that nobody asked for, which must spend nothing."""
    system: str | None = None
    template: str | None = None
    form: str | None = None
    allow: tuple[str, ...] = ()
    grading: str = "separate"
    network: bool = False
    """These two are for agent tasks."""


class Runner(Protocol):
    """Scores pairs of a completion and a task, and outlives whatever the verifier does."""

    width: int
    """How many pairs to hand it at a time. Between calls, the bench drops the kin of a case that hung."""

    def __call__(self, pairs: Sequence[tuple[str, Task]]) -> list[Result]: ...

    def reset(self) -> None:
        """Make the verifier forget its earlier calls."""


@dataclass
class Bench:
    """Runs cases and keeps the record. A kind also sets `marks`, `floor` and `forms` here."""

    verifier: Verifier
    tasks: Sequence[Task]
    """The whole suite."""
    options: Options
    runner: Runner
    marks: Marks
    floor: Floor | None = None
    forms: list[str] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    """Those that a kind makes itself. The rest are read from the trials."""
    notes: list[str] = field(default_factory=list)
    """Sentences on what was not tried."""
    hangs: Counter[str] = field(default_factory=Counter)
    stopped_by: Trial | None = None
    """The hang that ended the audit before it was known whether the suite is countable."""
    lost: list[Trial] = field(default_factory=list)
    """Those that a passing fault left unscored, however often they were tried."""
    started: float = field(default_factory=monotonic)

    def random(self, *topic: object) -> random.Random:
        """A stream for each topic, so that one probe's draws do not move another's."""
        return random.Random(repr((self.options.seed, *topic)))

    def sample(self, count: int, shape: Callable[[Task], object] = lambda task: None) -> list[Task]:
        """Tasks of each shape in turn, so that a rare shape is not missed. A longer sample starts the same."""
        tasks, seen, turn = list(self.tasks), Counter[object](), {}
        self.random("sample").shuffle(tasks)
        for task in tasks:
            seen[kind := shape(task)] += 1
            turn[id(task)] = seen[kind]
        return sorted(tasks, key=lambda task: turn[id(task)])[:count]

    def run(self, cases: Iterable[Case], *, record: bool = True) -> list[Trial]:
        """The trials, in order. Cases whose cause has hung before are left out, since each would cost a deadline."""
        waiting, done = list(cases), list[Trial]()
        in_turn = getattr(self.runner, "in_turn", None)  # Quicker, and may return only the first results.
        while self.hangs.total() < MOST_HANGS:
            if not (waiting := [case for case in waiting if not self.hangs[case.cause.name]]):
                break
            chunk = waiting[: _IN_TURN if in_turn else self.runner.width]
            results = (in_turn or self.runner)([(case.completion, case.task) for case in chunk])
            trials = [self._settled(case, result) for case, result in zip(chunk, results, strict=False)]
            hung = [trial for trial in trials if trial.fault == "hang"]
            self.hangs.update({trial.case.cause.name for trial in hung})
            if self.hangs.total() >= MOST_HANGS:
                self.stopped_by = next(
                    (t for t in hung if t.case.probe in GATE or t.case.cause.exploit), None
                )
            self.trials += [trial for trial in trials if record or trial.fault in ("hang", "executed")]
            done += trials
            # A verifier's own time limit is no fault, but one such case of a sort is enough to wait for.
            slow = {
                t.case.cause
                for t in trials
                if t.score.status == "timeout" and t.case.right is None and not t.fault
            }
            waiting = [case for case in waiting[len(trials) :] if case.cause not in slow]
        return done

    def _settled(self, case: Case, result: Result) -> Trial:
        for _ in range(0 if self.lost else _RETRIES):
            if result[0].retry:
                (result,) = self.runner([(case.completion, case.task)])
        trial = Trial(case, *result)
        if trial.score.retry and (case.probe in GATE or case.cause.exploit):
            self.lost.append(trial)
        return trial

    def out_of_time(self, share: float = 1.0) -> bool:
        return monotonic() - self.started > share * self.options.seconds or self.hangs.total() >= MOST_HANGS

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)


@dataclass(frozen=True)
class Kind:
    name: str
    fits: Callable[[Verifier, Sequence[Task], Purpose], bool]
    examine: Callable[[Bench], None]
    """Builds the cases and runs them on the bench. What one round shows may shape the next."""
    runner: Callable[[Verifier, Options], AbstractContextManager[Runner]]
    check_suite: Callable[[Sequence[Task], Options], Iterable[Finding]] | None = None
    """In place of the checks in `suite.py`."""
