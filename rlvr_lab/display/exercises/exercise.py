"""An exercise is a solution, some inputs to try, and the mistakes that learners tend to make."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from random import Random
from typing import Any, Literal

from rlvr_lab.display.exercises.attempt import Attempt, Case, EndlessLoop, attempt, is_stub, kind, same, shown
from rlvr_lab.display.style import GREEN, GREY, RED
from rlvr_lab.display.widgets import as_text

Outcome = Literal["not_attempted", "wrong", "correct"]
_LOOK = {
    "not_attempted": ("Not attempted yet.", GREY),
    "wrong": ("Not quite.", RED),
    "correct": ("Correct.", GREEN),
}
_DRAWN = 100


@dataclass(frozen=True, repr=False)
class Feedback:
    outcome: Outcome
    message: str = ""

    def __repr__(self) -> str:
        return f"{_LOOK[self.outcome][0]} {self.message}".strip()

    def _repr_html_(self) -> str:
        title, colour = _LOOK[self.outcome]
        style = f"border-left:4px solid {colour};padding:2px 10px"
        return f'<div style="{style}"><b>{title}</b> {as_text(self.message)}</div>'


@dataclass(frozen=True)
class Exercise:
    """An answer is correct when it agrees with the solution on `cases`, on `edges`, and on what `draw` makes.

    Every input must be one whose result the exercise's statement settles.
    """

    name: str
    solution: Callable[..., Any]
    cases: Sequence[Case]
    """Small inputs that tell the `mistakes` apart."""
    mistakes: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """From the hint to show, to a function that makes that mistake. An answer must match it on all `cases`."""
    praise: str = ""
    edges: Mapping[str, Sequence[Case]] = field(default_factory=dict)
    """From a rule of the statement, to inputs that test it. The rule is the hint if one is the first miss."""
    draw: Callable[[Random], Case] | None = None
    """Makes a random input, for the mistakes that nobody foresaw."""
    given: str | None = None
    """The variable that the stub already assigns, if any."""

    @cached_property
    def _listed(self) -> list[tuple[Case, str]]:
        edges = [(case, rule) for rule, cases in self.edges.items() for case in cases]
        return [(case, "") for case in self.cases] + edges

    @cached_property
    def _inputs(self) -> list[Case]:
        rng = Random(self.name)
        drawn = [self.draw(rng) for _ in range(_DRAWN)] if self.draw else []
        return [case for case, _ in self._listed] + drawn

    @cached_property
    def _wanted(self) -> list[Any]:
        return [self.solution(*case) for case in self._inputs]

    @cached_property
    def _mistaken(self) -> dict[str, list[Attempt]]:
        return {
            hint: [attempt(wrong, case) for case in self._inputs] for hint, wrong in self.mistakes.items()
        }

    def judge(self, answer: Callable[..., Any]) -> Feedback:
        got: list[Attempt] = []
        misses: list[int] = []
        for i, case in enumerate(self._inputs):
            got.append(attempt(answer, case))
            if isinstance(got[i].error, EndlessLoop):
                return Feedback("wrong", f"{self._call(i)} did not finish. Check that its loop can end.")
            if not got[i].agrees_with(Attempt(self._wanted[i])):
                misses.append(i)
            if misses and len(got) >= len(self._listed):
                break
        if not misses:
            return Feedback("correct", self.praise)
        first = misses[0]
        if all(isinstance(one.error, NotImplementedError) for one in got) or (
            all(one.returned_nothing for one in got) and is_stub(answer, self.given)
        ):
            return Feedback(
                "not_attempted", "Replace the ... with code that returns a result, and run it again."
            )
        lines = [self._hint(got, first), self._example(first, got[first])]
        if got[first].printed:
            lines.append(f"It printed {shown(got[first].printed.rstrip())}.")
        return Feedback("wrong", "\n".join(filter(None, lines)))

    def _call(self, i: int) -> str:
        return f"{self.name}({', '.join(map(repr, self._inputs[i]))})"

    def _example(self, i: int, got: Attempt) -> str:
        return f"{self._call(i)} {got}, and should give {shown(self._wanted[i])}."

    def _hint(self, got: list[Attempt], first: int) -> str:
        if all(one.returned_nothing for one in got):
            if got[first].printed:
                return "Your function prints, but returns nothing. Use `return` in place of `print`."
            return "Your function returns nothing. Did you forget `return`?"
        # Two mistakes may agree on the cases, so one that matches on the other inputs as well comes first.
        for upto in (len(got), len(self.cases)):
            for hint, results in self._mistaken.items():
                if first < upto and all(map(Attempt.agrees_with, got[:upto], results)):
                    return hint
        if got[first].returned_nothing and None not in self._wanted:
            return "For this input your function returns nothing. Every path through it needs a `return`."
        if got[first].error is None:
            if hint := _wrong_form(got[first].value, self._wanted[first], self._wanted):
                return hint
            if len(got) > 1 and all(one.agrees_with(got[0]) for one in got):
                return "Your function gave the same result for every input that was tried."
            if _is_rounded([(one.value, self._wanted[i]) for i, one in enumerate(got)]):
                return "That is the right result, rounded. Return it without rounding."
        return self._listed[first][1] if first < len(self._listed) else ""


def _wrong_form(got: Any, wanted: Any, every_wanted: Sequence[Any]) -> str:
    if all(isinstance(result, bool) for result in every_wanted):
        return "" if same(got, True) or same(got, False) else "The result should be True or False."
    if kind(got) not in map(kind, every_wanted):
        form = "a pair" if isinstance(wanted, tuple) else kind(wanted)
        return f"The result should be {form}, and yours is of type {type(got).__name__}."
    return ""


def _is_rounded(pairs: Sequence[tuple[Any, Any]]) -> bool:
    if not all(isinstance(wanted, int | float) for _, wanted in pairs):
        return False
    return any(all(same(got, round(wanted, digits)) for got, wanted in pairs) for digits in range(1, 6))
