"""The constraint verifier."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from rlvr_lab.errors import InputError
from rlvr_lab.tasks import Task
from rlvr_lab.tasks.columns import task_value
from rlvr_lab.verifiers.base import Verifier
from rlvr_lab.verifiers.constraints.plain import is_blank
from rlvr_lab.verifiers.constraints.reading import EXAMPLE, Constraint, read_constraints
from rlvr_lab.verifiers.constraints.substance import is_trivial, only_forbids
from rlvr_lab.verifiers.endings import without_end_tokens
from rlvr_lab.verifiers.math.extraction import outside_thinking
from rlvr_lab.verifiers.score import Score, Status


class ConstraintVerifier(Verifier):
    """Checks a reply, outside its thinking, against its task's `constraints` and any that are given here.

    The reward is 1 if it keeps them all and otherwise 0, or with `partial` the fraction that it keeps.
    """

    name = "constraints"
    purpose = "constraint"

    def __init__(self, constraints: Any = None, *, partial: bool = False) -> None:
        self._shared = read_constraints(constraints)
        if constraints is not None and not self._shared:
            raise InputError(f"constraints is empty. Leave it out, or write it like {EXAMPLE}.")
        self.partial = bool(partial)
        self.needs = () if self._shared else ("constraints",)

    def settings(self) -> dict[str, Any]:
        return {
            "constraints": [{each.kind: each.arguments} for each in self._shared],
            "partial": self.partial,
        }

    def batch(self, completions: Sequence[str], tasks: Sequence[Task]) -> list[Score]:
        return [self._score(completion, task) for completion, task in zip(completions, tasks, strict=True)]

    def _score(self, completion: str, task: Task) -> Score:
        try:
            constraints = _named(
                self._shared + read_constraints(task.constraints, task_value(task, "kwargs"))
            )
        except InputError as fault:
            return Score(None, "error", detail=str(fault))
        if not constraints:
            return Score(None, "error", detail=f"The task has no constraints. Write them like {EXAMPLE}.")
        completion = without_end_tokens(completion)
        reply = outside_thinking(completion)
        if is_blank(reply):  # It breaks no ban and no limit, so it would be the easiest way to be paid.
            detail = f"The reply is empty{'' if is_blank(completion) else ' outside its thinking'}."
            return Score(0.0, "no_answer", detail=detail, parts=dict.fromkeys(constraints, 0.0))
        faults = {name: constraint.broken_by(reply) for name, constraint in constraints.items()}
        if is_trivial(reply, task, constraints.values()):
            forbidding = [name for name, constraint in constraints.items() if only_forbids(constraint)]
            if len(forbidding) == len(constraints) and not any(faults.values()):
                detail = "The completion says too little to count as keeping a ban or a limit."
                return Score(0.0, "no_answer", detail=detail, parts=dict.fromkeys(constraints, 0.0))
            faults |= {name: faults[name] or "it says too little to count" for name in forbidding}
        parts = {name: float(fault is None) for name, fault in faults.items()}
        kept = sum(parts.values())
        reward = kept / len(parts) if self.partial else float(kept == len(parts))
        status: Status = "pass" if reward == 1 else "partial" if reward else "fail"
        broken = "".join(f" Broke {name}: {fault}." for name, fault in faults.items() if fault)
        return Score(reward, status, detail=f"Kept {kept:.0f} of {len(parts)}.{broken}", parts=parts)


def _named(constraints: list[Constraint]) -> dict[str, Constraint]:
    """By kind. A kind that comes again is `kind#2`."""
    named, seen = {}, Counter[str]()
    for constraint in constraints:
        seen[kind := constraint.kind] += 1
        named[kind if seen[kind] == 1 else f"{kind}#{seen[kind]}"] = constraint
    return named
