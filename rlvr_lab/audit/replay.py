"""What an exported pytest file runs on. Those files outlive releases, so their use of this must keep working."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from rlvr_lab.audit.agents import AGENT, opened_suite
from rlvr_lab.audit.api import opened
from rlvr_lab.audit.harness import Harness, Options, read_findings
from rlvr_lab.audit.kinds import KINDS, choose_kind
from rlvr_lab.audit.report import quoted
from rlvr_lab.audit.results import Case, Cause, Finding, Marks, Trial
from rlvr_lab.audit.text import TEXT
from rlvr_lab.tasks import Task
from rlvr_lab.tasks.choices import as_one_column

_FAULTS = {
    "crash": "crashes it",
    "hang": "hangs it",
    "executed": "is run as code",
    "mutated": "makes it change the task",
}


@dataclass(frozen=True)
class Replay:
    """Each method says what is still wrong, in a sentence, or returns None."""

    bench: Harness
    findings: tuple[Finding, ...]

    def oracle(self) -> str | None:
        return next((_told(f) for f in self.findings if f.probe == "oracle" and f.severity != "note"), None)

    def fault(self, cause: str, case: Mapping[str, Any]) -> str | None:
        if "completion" not in case:  # No one reply shows it, so the audit has looked again.
            return next((_told(found) for found in self.findings if found.cause == cause), None)
        why = Cause(cause, "", "", tolerated=case.get("tolerated", Cause.tolerated))
        task = as_one_column([*self.bench.tasks, Task(**case["task"])])[-1]
        asked = Case(case["completion"], task, case["right"], case.get("probe", "fuzz"), why)
        self.bench.runner.reset()
        (result,) = self.bench.runner([(asked.completion, asked.task)])
        trial, reply = Trial(asked, *result), quoted(asked.completion)
        if trial.fault and (asked.right is None or trial.fault not in self.bench.options.allow):
            return f"The reply {reply} {_FAULTS[trial.fault]}. {trial.score.detail}".strip()
        if trial.score.reward is None:
            return f"The reply {reply} was not scored. {trial.score.detail}"
        if self.bench.marks.misjudged(trial):
            return f"The {'right' if asked.right else 'wrong'} reply {reply} earns {trial.score.reward:g}."
        return None


@contextmanager
def replaying(
    verifier: Any, tasks: Sequence[Mapping[str, Any]], *, kind: str, sandbox: Any = None, **settings: Any
) -> Iterator[Replay]:
    """Run the probes, to learn what this verifier now pays for right and wrong, and keep its runner open."""
    suite = as_one_column([Task(**task) for task in tasks])
    options = Options(sandbox=sandbox, sample=len(suite), seconds=float("inf"), **settings)
    with opened_suite(verifier, options) if kind == AGENT.name else opened(verifier, sandbox) as reward:
        # Programs stay in a sandbox, whatever the verifier has become.
        recorded = (each for each in (*KINDS, AGENT) if each.name == kind != TEXT.name)
        chosen = next(recorded, None) or choose_kind(reward, suite, options.purpose)
        with chosen.runner(reward, options) as runner:
            bench = Harness(reward, suite, options, runner, Marks.declared(reward, options.purpose))
            chosen.examine(bench)
            yield Replay(bench, read_findings(bench))


def _told(finding: Finding) -> str:
    return finding.what + (
        f" For example: {quoted(finding.example.case.completion)}." if finding.example else ""
    )
