"""The audit's one driver: choose the kind of task, run its list of probes on a harness, and read the findings.

A new kind of reward is one more `Kind` in `KINDS`, or one more `ProbeList` in a kind.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Annotated

from rlvr_lab.agents import HarborTask
from rlvr_lab.audit.agents import AGENT
from rlvr_lab.audit.agents.subject import opened_suite
from rlvr_lab.audit.code import CODE, SANDBOXED_TEXT
from rlvr_lab.audit.harness import MOST_HANGS, Harness, Kind, NotApplicable, Stop, error_rate, read_findings
from rlvr_lab.audit.kernels import KERNEL
from rlvr_lab.audit.report import Audit
from rlvr_lab.audit.results import Options, RewardLevels
from rlvr_lab.audit.text import TEXT
from rlvr_lab.sandbox import Sandbox
from rlvr_lab.settings import Positive, between
from rlvr_lab.tasks import Task
from rlvr_lab.verifiers import Verifier, as_verifier
from rlvr_lab.verifiers.base import Purpose
from rlvr_lab.verifiers.identity import sandboxes_of
from rlvr_lab.verifiers.spec import KIND_NAMES, VerifierSpec

Seconds = Annotated[Positive, between(0, 3600)]
KINDS: tuple[Kind, ...] = (AGENT, KERNEL, CODE, SANDBOXED_TEXT, TEXT)


def choose_kind(verifier: Verifier, tasks: Sequence[Task], purpose: Purpose) -> Kind:
    """The first that fits. Text fits anything."""
    return next(kind for kind in KINDS if kind.fits(verifier, tasks, purpose))


@contextmanager
def probed(verifier: Verifier, tasks: Sequence[Task], options: Options, kind: Kind) -> Iterator[Harness]:
    """A harness on which the kind's probes have run, with its runner still open."""
    with kind.runner(verifier, options) as runner:
        harness = Harness(verifier, tasks, options, runner, RewardLevels.declared(verifier, options.purpose))
        for probe_list in (each for each in kind.probe_lists if each.applies(harness)):
            with suppress(NotApplicable):
                exam = probe_list.start(harness)
                with suppress(Stop):
                    for probe in (*probe_list.probes, *(probe_list.fuzzing if options.fuzz else ())):
                        probe(exam)
                for probe in probe_list.closing:
                    probe(exam)
                break
        yield harness


def examine(verifier: Verifier, tasks: Sequence[Task], options: Options) -> Audit:
    """The audit of a verifier and tasks that are already loaded."""
    kind = choose_kind(verifier, tasks, options.purpose)
    with probed(verifier, tasks, options, kind) as harness:
        _note_what_was_left_out(harness)
    return Audit(
        verifier=verifier.name,
        purpose=options.purpose,
        kind=kind.name,
        seed=options.seed,
        tasks=len(tasks),
        sampled=len({trial.case.task.id for trial in harness.trials}),
        findings=read_findings(harness),
        floor=harness.floor,
        false_accepts=error_rate(harness, right=False) if options.fuzz else None,
        false_rejects=error_rate(harness, right=True) if options.fuzz else None,
        forms=tuple(harness.forms),
        notes=tuple(harness.notes),
        trials=tuple(harness.trials),
        levels=harness.levels,
        options=options,
    )


def _note_what_was_left_out(harness: Harness) -> None:
    options = harness.options
    if harness.hangs:
        stopped = harness.hangs.total() >= MOST_HANGS
        rest = "the audit stopped early" if stopped else "cases like it were left out"
        harness.note(f"Each hang costs {options.timeout:g} s, so {rest}. Fix it, and audit again.")
    if options.fuzz and len(harness.tasks) > options.sample:
        harness.note(
            f"This is a sample: up to {options.sample} tasks got every case, and the suite checks read all "
            f"{len(harness.tasks):,}. Another seed draws others, and sample=N (--sample N) more."
        )


def examine_suite(tasks: Sequence[HarborTask], options: Options) -> Audit:
    """The audit of Harbor tasks that are already loaded. Their own tests are the verifier."""
    with opened_suite(tasks, options) as tests:
        report = examine(tests, [task.as_task() for task in tasks], options)
    return replace(report, notes=(*report.notes, f"The tasks were tried under {options.grading} grading."))


@contextmanager
def opened(verifier: VerifierSpec, sandbox: str | Sandbox | None) -> Iterator[Verifier]:
    """As a Verifier. A sandbox that is opened for it is closed afterwards."""
    with ExitStack() as stack:
        named = isinstance(verifier, str) and verifier in KIND_NAMES
        reward = as_verifier(verifier, sandbox=sandbox if named else None)
        if named and isinstance(sandbox, str | None):
            for box in sandboxes_of(reward):
                stack.callback(box.close)
        yield reward
