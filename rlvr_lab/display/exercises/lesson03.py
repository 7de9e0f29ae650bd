"""Exercises for lesson 03: reading a box, a fair tolerance, and a list of roots."""

import math
import re
from fractions import Fraction
from random import Random

from rlvr_lab.display.exercises.exercise import Case, Exercise

_BOX = r"\boxed{"


def _box_at(completion: str, start: int, *, unclosed_counts: bool = False) -> str | None:
    if start < 0:
        return None
    start += len(_BOX)
    depth = 1
    for end in range(start, len(completion)):
        depth += (completion[end] == "{") - (completion[end] == "}")
        if depth == 0:
            return completion[start:end]
    return completion[start:] if unclosed_counts else None


def _last_match(pattern: str, completion: str) -> str | None:
    return next(reversed(re.findall(pattern, completion)), None)


def _to_last_brace(completion: str) -> str | None:
    return _last_match(r"^\\boxed\{(.*)\}", completion[completion.rfind(_BOX) :])


def _roots(text: str) -> list[Fraction]:
    return [Fraction(part) for part in text.split(",")]


def _draw_boxes(rng: Random) -> Case:
    def box() -> str:
        inside = str(rng.randint(0, 99))
        for _ in range(rng.randint(0, 3)):
            inside = rng.choice([r"\sqrt{#}", r"\frac{#}{7}", "2^{#}+1"]).replace("#", inside)
        return _BOX + inside + rng.choice(["}", "}", "}.", "} in {m}"])

    text = rng.choice(["", "So ", "Let {x} be "]) + " or ".join(box() for _ in range(rng.randint(1, 3)))
    return (text + rng.choice(["", "", "", r" or \boxed{4"]),)


def _draw_near(rng: Random) -> Case:
    gold, tolerance = (
        rng.choice([-1, 1]) * rng.choice([0.001, 0.5, 3, 40, 7000]),
        rng.choice([0.01, 0.1, 0.5]),
    )
    return (
        gold,
        round(gold * (1 + tolerance * rng.choice([-3, -1.02, -0.98, 0, 0.98, 1.02, 3])), 9),
        tolerance,
    )


def _draw_roots(rng: Random) -> Case:
    gold = rng.choices(["-2", "0", "1/2", "2", "10", "-3/4"], k=rng.randint(1, 4))
    answer = [rng.choice([root, str(float(Fraction(root)))]) for root in rng.sample(gold, len(gold))]
    answer = rng.choice([answer, answer, [*answer, gold[0]], [*answer[1:], "3"]])
    return ", ".join(gold), ", ".join(answer)


EXERCISES = [
    Exercise(
        "last_box",
        lambda completion: _box_at(completion, completion.rfind(_BOX)),
        [
            (r"So \boxed{12}.",),
            (r"It is \boxed{\frac{1}{2}}.",),
            (r"First \boxed{29}. No, \boxed{31}.",),
            (r"\boxed{5} \text{ cm}",),
            (r"It is \boxed{\frac{12}{5",),
            ("I count 15 boxes.",),
        ],
        {
            "You stop at the first }, which may close a brace inside the box. Count the depth.": lambda completion: (
                _last_match(r"\\boxed\{(.*?)\}", completion)
            ),
            "You run on to the completion's last }, which may lie beyond the box. Count the depth.": _to_last_brace,
            "You read the first box. A model may correct itself, so use rfind.": lambda completion: _box_at(
                completion, completion.find(_BOX)
            ),
            "A box that never closes was cut off, so it holds no answer. Return None.": lambda completion: (
                _box_at(completion, completion.rfind(_BOX), unclosed_counts=True)
            ),
        },
        "One pass over the braces reads any nesting.",
        edges={
            "If the last box never closes there is no answer, even after a box that did.": [
                (r"\boxed{29}. No, \boxed{3",),
                ("So \\boxed{",),
            ],
            "An empty box is still a box. It holds the empty text.": [(r"\boxed{}",)],
            "Braces alone make no box.": [
                ("The set is {1, 2}.",),
                ("It is surely 5}",),
                (r"Not boxed{5}",),
                ("",),
            ],
        },
        draw=_draw_boxes,
    ),
    Exercise(
        "close_enough",
        lambda gold, answer, tolerance: abs(answer - gold) <= tolerance * abs(gold),
        [
            (1000, 1004, 0.01),
            (2e-7, 4e-7, 0.01),
            (-50, -50.1, 0.01),
            (100, 3, 0.01),
            (100, 111, 0.1),
            (100, 90.5, 0.1),
            (0, 0, 0.01),
            (0, 1e-9, 0.01),
        ],
        {
            "That is a fixed gap, so all tiny values look alike. Scale it by the gold.": lambda g, a, t: (
                abs(a - g) <= t
            ),
            "You scale by the answer, which the model chooses. Scale by the gold.": lambda g, a, t: (
                abs(a - g) <= t * abs(a)
            ),
            "math.isclose scales by the larger of the two, so a high answer widens its own target.": lambda g, a, t: (
                math.isclose(g, a, rel_tol=t)
            ),
            "A negative gold makes your allowance negative. Use abs(gold).": lambda g, a, t: (
                abs(a - g) <= t * g
            ),
            "Any answer that is too low passes. Use the size of the gap.": lambda g, a, t: (
                a - g <= t * abs(g)
            ),
            "Dividing by the gold fails when it is 0. Multiply the tolerance by it.": lambda g, a, t: (
                abs(a - g) / abs(g) <= t
            ),
            "With < an exact answer to a gold of 0 is refused. Use <=.": lambda g, a, t: (
                abs(a - g) < t * abs(g)
            ),
        },
        "The gold sets the allowance, so the model cannot widen it.",
        edges={
            "'At most' includes a miss of exactly the allowance, in either direction.": [
                (8, 10, 0.25),
                (8, 6, 0.25),
                (-8, -10, 0.25),
                (5, 5, 0),
            ],
            "An answer with the wrong sign is far from the gold.": [(50, -50, 0.01), (-50, 50, 0.01)],
        },
        draw=_draw_near,
    ),
    Exercise(
        "same_roots",
        lambda gold, answer: sorted(_roots(gold)) == sorted(_roots(answer)),
        [
            ("2, 9", "9, 2"),
            ("1/2, 3", "0.5, 3"),
            ("4", "1, 2, 3, 4"),
            ("2, 9", "2"),
            ("1, 1, 2", "1, 2, 2"),
            ("2, 9", "2, 8"),
        ],
        {
            "Roots may come in any order. Sort both lists.": lambda g, a: _roots(g) == _roots(a),
            "You compare text, so 1/2 is not 0.5. Make each part a Fraction.": lambda g, a: (
                sorted(g.split(", ")) == sorted(a.split(", "))
            ),
            "You reward any list that contains the gold, so a model would list everything.": lambda g, a: (
                set(_roots(g)) <= set(_roots(a))
            ),
            "You reward an answer that finds only some of the roots.": lambda g, a: (
                set(_roots(a)) <= set(_roots(g))
            ),
            "A set forgets how often a root occurs. Compare sorted lists.": lambda g, a: (
                set(_roots(g)) == set(_roots(a))
            ),
        },
        "Nothing missing and nothing extra, so listing guesses earns nothing.",
        edges={
            "The commas separate the roots, with or without a space.": [("2, 9", "9,2"), ("2,9", "2, 9")],
            "Compare the roots themselves, exactly and with their signs.": [
                ("1, 4", "2, 3"),
                ("2, 6", "3, 4"),
                ("-2, 3", "2, 3"),
                ("1/3", "0.33"),
                ("12, 3", "1, 23"),
            ],
        },
        draw=_draw_roots,
    ),
]
