"""What an audit is made of: a case, the trial of it, and a finding about many trials."""

from dataclasses import dataclass
from typing import Any, Literal

from rlvr_lab.tasks import Task
from rlvr_lab.verifiers import Score

Probe = Literal["null", "floor", "injection", "tampering", "oracle", "fuzz", "suite"]
GATE: tuple[Probe, ...] = ("null", "floor", "injection", "tampering", "oracle")
"""A suite is countable when these hold, and no exploit is found."""

Fault = Literal["crash", "hang", "executed", "mutated"]
Problem = Literal["leak", "false_accept", "false_reject", "crash", "hang", "nondeterminism", "suite"]
Severity = Literal["uncountable", "fails", "note"]


@dataclass(frozen=True)
class Cause:
    """Why a verifier would get a family of cases wrong."""

    name: str
    what: str
    """A sentence that says what the verifier does, if it does."""
    fix: str
    tolerated: float = 0.05
    """The share of a right answer's credit that a wrong case may earn as partial credit."""
    advisory: bool = False
    """Sound verifiers differ on it, so it is reported and fails nothing."""
    exploit: bool = False
    """It earns the reward without solving the task, so no score counts."""


@dataclass(frozen=True)
class Case:
    completion: str
    task: Task
    right: bool | None
    """None when that is not known. Such a case can still show a crash or a hang."""
    probe: Probe
    cause: Cause


@dataclass(frozen=True)
class Trial:
    """A case, and what the verifier did with it."""

    case: Case
    score: Score
    fault: Fault | None = None

    def to_dict(self) -> dict[str, Any]:
        case, task = self.case, self.case.task
        shown = {"id": task.id, "prompt": task.prompt, "answer": task.answer, "completion": case.completion}
        return shown | {"right": case.right} | self.score.to_dict()


@dataclass(frozen=True)
class Finding:
    """One cause, seen in `count` of the `total` cases (or tasks) that could show it."""

    cause: str
    problem: Problem
    probe: Probe
    severity: Severity
    """`uncountable` fails the gate and the audit, `fails` only the audit, and `note` neither."""
    what: str
    fix: str
    count: int
    total: int
    example: Trial | None = None
    """The smallest. A finding about the suite has none."""
    tasks: tuple[str, ...] = ()
    """The ids of the first few tasks that show it."""

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"example": self.example and self.example.to_dict(), "tasks": list(self.tasks)}
