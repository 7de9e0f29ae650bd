"""From trials to findings: one for each cause, with its smallest example."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rlvr_lab.audit.bench import Bench
from rlvr_lab.audit.cases import GATE, Cause, Finding, Probe, Problem, Severity, Trial
from rlvr_lab.stats import Share, share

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


def read_findings(bench: Bench) -> tuple[Finding, ...]:
    confirmed = {f.cause for f in bench.findings if f.severity == "uncountable"}
    fuzzed = [f for f in _misjudged(bench) if f.severity == "uncountable" or f.cause not in confirmed]
    found = [*bench.findings, *_faults(bench.trials), *fuzzed, *_unfinished(bench)]
    found = [replace(f, severity="note") if f.cause in bench.options.allow else f for f in found]
    found.sort(key=lambda f: (f.cause not in _ROOTS, f.probe not in GATE and f.severity == "uncountable"))
    found.sort(key=lambda f: ("uncountable", "fails", "note").index(f.severity))
    if any(f.cause == "candidates" and f.severity == "uncountable" for f in found):  # Its usual root leads.
        found.sort(key=lambda f: f.cause != "substring" or f.severity == "note")
    return tuple(found)


def rate(bench: Bench, *, right: bool) -> Share:
    """The share of the right cases, or of the wrong ones, that the verifier misjudged."""
    known = [t for t in bench.trials if t.case.right is right and (right or not t.case.cause.advisory)]
    return share(sum(map(bench.marks.misjudged, known)), len(known))


def _unfinished(bench: Bench) -> Iterator[Finding]:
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


def _misjudged(bench: Bench) -> Iterator[Finding]:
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
