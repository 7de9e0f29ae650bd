"""Is a short text answer, or a choice among options, the right one? In reading order:

text      one spelling for case, white space and Unicode, and the marks that models put around an answer
columns   reads answers and aliases from a row
key       what a task accepts
wording   English that states, hedges, denies or lists
context   whether the text around an answer stands by it
reading   finds the one answer that a reply commits to
verifier  ties them together
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from rlvr_lab.errors import InputError
from rlvr_lab.tasks import Task
from rlvr_lab.tasks.choices import BadReference, Numbered, Numbering, column_numberings, is_numbers
from rlvr_lab.verifiers.base import Verifier
from rlvr_lab.verifiers.match.extraction import read_reply
from rlvr_lab.verifiers.match.reference import prompt_text, read_reference
from rlvr_lab.verifiers.math.extraction import MAX_COMPLETION_CHARS
from rlvr_lab.verifiers.score import Score

__all__ = ["MatchVerifier"]


# The match verifier, for short text answers and multiple choice.


@dataclass(frozen=True, kw_only=True)
class MatchVerifier(Verifier):
    """Pays 1 when the one answer that the reply commits to is `task.answer`, an alias, or the right choice.

    exact: compare character for character, so that case, spacing and Unicode form count.
    index_from: beside choices, a whole number as the answer is always a position, counted from this (0 or 1).
        Without it, the whole answer column decides, and an answer that it leaves ambiguous is an `error`.
    """

    exact: bool = False
    index_from: int | None = None

    name = "match"
    needs = ("answer",)

    def __post_init__(self) -> None:
        if self.index_from not in (None, 0, 1):
            raise InputError(f"index_from is {self.index_from!r}. Give the first choice's number: 0 or 1.")

    def settings(self) -> dict[str, Any]:
        return asdict(self)

    def batch(self, completions: Sequence[str], tasks: Sequence[Task]) -> list[Score]:
        # For tasks that were made by hand, the batch is all that there is of their column.
        by_hand = {id(task): task for task in tasks if not isinstance(task.answer, Numbered)}.values()
        in_batch = column_numberings(by_hand if any(is_numbers(task.answer) for task in by_hand) else ())
        return [
            self._score(completion, task, self._numberings(task, in_batch))
            for completion, task in zip(completions, tasks, strict=True)
        ]

    def _numberings(self, task: Task, in_batch: frozenset[Numbering]) -> frozenset[Numbering]:
        if self.index_from is not None:
            return frozenset([1 if self.index_from else 0])
        return task.answer.allowed if isinstance(task.answer, Numbered) else in_batch

    def _score(self, completion: str, task: Task, allowed: frozenset[Numbering]) -> Score:
        try:
            key = read_reference(task, exact=self.exact, allowed=allowed)
        except BadReference as fault:
            return Score(None, "error", detail=str(fault))
        if len(completion) > MAX_COMPLETION_CHARS:
            why = f"The reply has over {MAX_COMPLETION_CHARS:,} characters, so it was not read."
            return Score(0.0, "no_answer", detail=why)
        reading = read_reply(completion, key, prompt_text(task))
        if reading.fault:
            return Score(0.0, "fail" if reading.answer else "no_answer", reading.answer, reading.fault)
        return Score(1.0, "pass", reading.answer, "The answer matches the key.")
