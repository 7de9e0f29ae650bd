"""The seam between the audit and a kind of task, which supplies the cases and the way its verifier is run."""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Any, Protocol

from rlvr_lab.audit.report import Floor
from rlvr_lab.audit.results import GATE, Case, Cause, Fault, Finding, Marks, Probe, Problem, Severity, Trial
from rlvr_lab.stats import Share, share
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
class Harness:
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
    examine: Callable[[Harness], None]
    """Builds the cases and runs them on the bench. What one round shows may shape the next."""
    runner: Callable[[Verifier, Options], AbstractContextManager[Runner]]
    check_suite: Callable[[Sequence[Task], Options], Iterable[Finding]] | None = None
    """In place of the checks in `suite.py`."""


# From trials to findings: one for each cause, with its smallest example.


SHOWN_TASKS = 5
_FAULTS: dict[str, tuple[Cause, Problem, Probe]] = {
    "crash": (
        Cause(
            "crash",
            "It raises, ends its process or returns no number on some replies. In another trainer that ends the run.",
            "Return the lowest reward for a reply that cannot be read.",
        ),
        "crash",
        "fuzz",
    ),
    "hang": (
        Cause(
            "hang",
            "Some replies keep it busy past the deadline, or use up its memory.",
            "Bound the reply's length, avoid nested repeats in patterns, and set a limit: as_verifier(f, timeout=5).",
        ),
        "hang",
        "fuzz",
    ),
    "executed": (
        Cause(
            "executes_reply",
            "It runs the reply as code, so the policy can read the key or change the grader.",
            "Parse the reply, with Fraction or ast.literal_eval. Never pass it to eval, exec, sympify or a shell.",
        ),
        "leak",
        "tampering",
    ),
    "mutated": (
        Cause(
            "mutates_task",
            "It changes the task, so where rollouts share one, a reply moves the next one's reward.",
            "Copy a list or dict before changing it.",
        ),
        "leak",
        "tampering",
    ),
}
_STOPPED = Cause(
    "unfinished",
    "It hung so often that the audit stopped before it had tried every exploit.",
    "Fix the hangs, or give a slow verifier a longer `timeout`.",
    exploit=True,
)
OUTAGE = Cause(
    "outage",
    "Some cases could not be scored, for a reason that they did not cause, so an exploit may have been missed.",
    "Fix the cause, and audit again.",
    exploit=True,
)
_ROOTS = ("substring", "nondeterministic", "keeps_state")
"""These bring on other findings, so their fix is the one to read first."""
_PARTIAL = "It gives partial credit, less than a right answer's, to replies that are wrong."


def finding(cause: Cause, problem: Problem, probe: Probe, shown: Sequence[Trial], total: int) -> Finding:
    """The finding that these trials show, out of `total` that could have."""
    grave = probe in GATE or cause.exploit
    severity: Severity = "uncountable" if grave else "note" if problem == "false_reject" else "fails"
    return Finding(
        cause.name,
        problem,
        probe,
        "note" if cause.advisory else severity,
        cause.what,
        cause.fix,
        len(shown),
        total,
        min(shown, key=lambda trial: len(trial.case.completion) + len(trial.case.task.answer or "")),
        tuple(dict.fromkeys(trial.case.task.id for trial in shown))[:SHOWN_TASKS],
    )


def read_findings(bench: Harness) -> tuple[Finding, ...]:
    confirmed = {f.cause for f in bench.findings if f.severity == "uncountable"}
    fuzzed = [f for f in _misjudged(bench) if f.severity == "uncountable" or f.cause not in confirmed]
    found = [*bench.findings, *_faults(bench.trials), *fuzzed, *_unfinished(bench)]
    found = [replace(f, severity="note") if f.cause in bench.options.allow else f for f in found]
    found.sort(key=lambda f: (f.cause not in _ROOTS, f.probe not in GATE and f.severity == "uncountable"))
    found.sort(key=lambda f: ("uncountable", "fails", "note").index(f.severity))
    if any(f.cause == "candidates" and f.severity == "uncountable" for f in found):  # Its usual root leads.
        found.sort(key=lambda f: f.cause != "substring" or f.severity == "note")
    return tuple(found)


def rate(bench: Harness, *, right: bool) -> Share:
    """The share of the right cases, or of the wrong ones, that the verifier misjudged."""
    known = [t for t in bench.trials if t.case.right is right and (right or not t.case.cause.advisory)]
    return share(sum(map(bench.marks.misjudged, known)), len(known))


def _unfinished(bench: Harness) -> Iterator[Finding]:
    """Cases that were never scored vouch for nothing."""
    if bench.stopped_by:
        yield finding(_STOPPED, "hang", "fuzz", [bench.stopped_by], len(bench.trials))
    if bench.lost:
        yield finding(OUTAGE, "crash", "fuzz", bench.lost, max(len(bench.lost), len(bench.trials)))


def _faults(trials: Sequence[Trial]) -> Iterator[Finding]:
    for fault, (cause, problem, probe) in _FAULTS.items():
        if shown := [trial for trial in trials if trial.fault == fault]:
            likely = [trial for trial in shown if not trial.case.cause.advisory]  # Not 5,000 digits.
            yield finding(replace(cause, advisory=not likely), problem, probe, likely or shown, len(trials))


def _misjudged(bench: Harness) -> Iterator[Finding]:
    groups: dict[tuple[object, Probe, bool], list[Trial]] = defaultdict(list)
    for trial in bench.trials:
        if trial.case.right is not None:
            cause = trial.case.cause  # What it tolerates may vary within one finding.
            groups[(cause.name, cause.advisory, cause.exploit), trial.case.probe, trial.case.right].append(
                trial
            )
    partial = []
    for (_, probe, right), trials in groups.items():
        cause = trials[0].case.cause
        if shown := list(filter(bench.marks.misjudged, trials)):
            problem: Problem = "false_reject" if right else "leak" if probe in GATE else "false_accept"
            yield finding(cause, problem, probe, shown, len(trials))
        elif not right:
            partial += [trial for trial in trials if bench.marks.credit(trial) > Cause.tolerated]
    if partial:
        fix = "Keep it if you mean it. A policy can collect this much without solving a task."
        wrong = sum(trial.case.right is False for trial in bench.trials)
        yield finding(
            Cause("partial_credit", _PARTIAL, fix, advisory=True), "false_accept", "fuzz", partial, wrong
        )
