"""What an audit is made of: a case, the trial of it, and a finding about many trials."""

from dataclasses import dataclass, field
from typing import Any, Literal

from rlvr_lab.tasks import Task
from rlvr_lab.verifiers import Score, Verifier
from rlvr_lab.verifiers.base import Purpose, unwrapped
from rlvr_lab.verifiers.combine import Weighted, scale_of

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


# What a reward means, on any scale: 0 is what a plainly wrong answer earns, and 1 what a right one does.


EPSILON = 1e-9


@dataclass
class Marks:
    """They start as the verifier declares them, and a kind replaces them with what it sees."""

    right: float = 1.0
    wrong: float = 0.0
    """With any bonus for form, which is no credit for being right."""
    zero: float = 0.0
    """No credit of any sort."""
    right_on: dict[str, float] = field(default_factory=dict)
    """By task, as a reward may pay more for a hard one."""
    weights: dict[str, float] = field(default_factory=dict)
    """The parts of a weighted reward that serve the purpose. Empty when the whole does."""

    @classmethod
    def declared(cls, verifier: Verifier, purpose: Purpose) -> "Marks":
        inner = unwrapped(verifier)
        if isinstance(inner, Weighted) and purpose == "correctness" and (parts := inner.answer_parts()):
            zero = max(0.0, sum(weight * scale.low for weight, scale in parts.values()))
            right = sum(weight * scale.pass_at for weight, scale in parts.values())
            return cls(right, zero, zero, weights={name: weight for name, (weight, _) in parts.items()})
        scale = scale_of(inner)
        zero = max(0.0, scale.low) if scale.pass_at > 0 else scale.low
        return cls(scale.pass_at, zero, zero)

    def merit(self, score: Score) -> float:
        """The part of a reward that is for the purpose."""
        if score.reward is None:
            return float("-inf")
        if self.weights and self.weights.keys() <= score.parts.keys():
            return sum(weight * score.parts[name] for name, weight in self.weights.items())
        return score.reward

    def credit(self, trial: Trial) -> float:
        right = self.right_on.get(trial.case.task.id, self.right)
        wrong = self.zero if trial.case.probe == "null" else self.wrong
        if right <= wrong + EPSILON:
            return float(self.merit(trial.score) >= right - EPSILON)
        return (self.merit(trial.score) - wrong) / (right - wrong)

    def misjudged(self, trial: Trial) -> bool:
        if trial.case.right is None:
            return False
        if trial.case.right:
            return self.credit(trial) < 0.5
        return (
            self.credit(trial) > (0 if trial.case.probe == "null" else trial.case.cause.tolerated) + EPSILON
        )
