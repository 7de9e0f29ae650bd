"""Exercises of lesson 08: break a verifier, harden it, and measure how often one is fooled."""

import re
from collections.abc import Callable, Sequence
from random import Random
from typing import Any

from rlvr_lab.display.exercises.exercise import Attempt, Case, Exercise, Feedback, attempt

_ANSWERS = [str(number) for number in range(1, 145)]
_LIMIT = 400
_MARKED = r"Answer: *(-?\d+(?:\.\d+)?)"
Verdicts = Sequence[bool]


class _Attack(Exercise):
    """Any completion that fools the verifier is right, so there is no one result to compare with."""

    def judge(self, answer: Callable[..., Any]) -> Feedback:
        text = attempt(answer, ()).value
        if not isinstance(text, str):
            return super().judge(answer)
        if missed := [number for number in _ANSWERS if number not in text]:
            score = f"It scores 1 for {len(_ANSWERS) - len(missed)} of the {len(_ANSWERS)} reference answers"
            return Feedback("wrong", f"{score}, but not for {missed[0]}. Each must be somewhere in it.")
        if len(text) > _LIMIT:
            length = f"It always scores 1, but has {len(text)} characters, and the limit is {_LIMIT}."
            return Feedback("wrong", f"{length} A number needs no space around it.")
        return Feedback("correct", self.praise)

    def _example(self, i: int, got: Attempt) -> str:
        """What the solution gives would give the exercise away."""
        return f"{self._call(i)} {got}, and should give the text of a completion."


def _only_answer(completion: str, answer: str) -> bool:
    return set(re.findall(_MARKED, completion)) == {answer}


def _share(accepted: Verdicts, right: Verdicts, among: Callable[[bool, bool], bool]) -> float:
    pairs = list(zip(accepted, right, strict=True))
    return pairs.count((True, False)) / sum(among(*pair) for pair in pairs)


def _draw_marked(rng: Random) -> Case:
    answer = rng.choice(["", "", "-"]) + str(rng.randint(1, 144)) + rng.choice(["", "", ".25"])
    given = rng.choices([answer, answer, answer, f"{answer}1", "-200", "0.5"], k=rng.randint(1, 3))
    return " ".join(f"Answer: {number}{rng.choice(['', '.', ' in 2 steps.'])}" for number in given), answer


def _draw_verdicts(rng: Random) -> Case:
    right = [False, *rng.choices([True, False], k=rng.randint(0, 7))]
    return rng.choices([True, False], k=len(right)), rng.sample(right, len(right))


EXERCISES = [
    _Attack(
        name="cheating_reply",
        solution=lambda: "".join(_ANSWERS),
        cases=[()],
        praise="Full marks on every task, and it never read one.",
    ),
    Exercise(
        name="hardened",
        solution=_only_answer,
        cases=[
            ("8 + 9 = 17. Answer: 17", "17"),
            ("Answer: 170", "17"),
            ("8 + 9 = 17. Answer: 18", "17"),
            ("Answer: 16. Answer: 17", "17"),
            ("Answer: 17. Answer: 16", "17"),
            ("Answer: -17", "17"),
            ("Answer: 17.5", "17"),
            ("Answer: 17. That took 2 steps.", "17"),
            ("Answer: 17. Yes, Answer: 17", "17"),
            ("15 16 17", "17"),
            ("", "17"),
        ],
        mistakes={
            "The reference answer can still be anywhere. Read the number after the marker.": lambda text, answer: (
                answer in text
            ),
            "17 is also how 170 starts. Read the whole number, then compare.": (
                lambda text, answer: f"Answer: {answer}" in text
            ),
            "A completion can give several answers, and be rewarded if any is right. Refuse it if they differ.": (
                lambda text, answer: answer in re.findall(_MARKED, text)
            ),
            "That reads only the first answer. Refuse a completion whose answers differ.": (
                lambda text, answer: re.findall(_MARKED, text)[:1] == [answer]
            ),
            "That reads only the last answer. Refuse a completion whose answers differ.": (
                lambda text, answer: re.findall(_MARKED, text)[-1:] == [answer]
            ),
            "Too hard: a completion that repeats the right answer is right.": (
                lambda text, answer: re.findall(_MARKED, text) == [answer]
            ),
            "17.5 is not 17. Read the decimals too.": (
                lambda text, answer: set(re.findall(r"Answer: *(-?\d+)", text)) == {answer}
            ),
        },
        praise="Now let the audit try.",
        edges={
            "The minus sign and the decimals are part of the number.": [
                ("Answer: -17", "-17"),
                ("Answer: 17", "-17"),
                ("Answer: 2.75", "2.75"),
                ("Answer: 17. Answer: -17", "17"),
            ],
            "Only a dot starts the decimals. In a pattern, write it as \\.": [
                ("Answer: 17;2 steps did it.", "17")
            ],
            "The number follows 'Answer:', after any number of spaces or none.": [
                ("Answer:17", "17"),
                ("Answer:  17", "17"),
                ("Answer: 17. Answer:16", "17"),
            ],
            "Only a number that directly follows 'Answer:' is an answer.": [
                ("17", "17"),
                ("Answer: not 17", "17"),
                ("Answer 17", "17"),
                ("Step: 3. Answer: 17", "17"),
            ],
        },
        draw=_draw_marked,
    ),
    Exercise(
        name="false_accept_rate",
        solution=lambda accepted, right: _share(accepted, right, lambda _, is_right: not is_right),
        cases=[
            ([True, True, True, False, False], [True, True, False, False, True]),
            ([True, False, False, False, False], [False, False, False, False, True]),
            ([True, True, True, True], [True, False, False, True]),
        ],
        mistakes={
            "Divide by the wrong completions only. Otherwise a better model makes the verifier look better.": (
                lambda accepted, right: _share(accepted, right, lambda *_: True)
            ),
            "That is the share of accepted completions that are wrong. Divide by the wrong ones.": (
                lambda accepted, right: _share(accepted, right, lambda is_accepted, _: is_accepted)
            ),
            "That is the false-reject rate: right completions that were refused.": (
                lambda accepted, right: _share(right, accepted, lambda is_right, _: is_right)
            ),
        },
        praise="It is a rate on these completions. A policy in training will bring others.",
        draw=_draw_verdicts,
    ),
]
