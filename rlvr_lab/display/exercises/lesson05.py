"""Exercises for lesson 05: an honest format check, safe weights, and Cohen's kappa."""

import re
from random import Random

from rlvr_lab.display.exercises.exercise import Case, Exercise


def _one_block(
    completion: str, *, filled: bool = True, strips: bool = True, once: bool = True, flags: int = re.DOTALL
) -> bool:
    block = re.search("<answer>(.*?)</answer>", completion, flags)
    if not block or (once and (completion.count("<answer>"), completion.count("</answer>")) != (1, 1)):
        return False
    return not filled or bool(block[1].strip() if strips else block[1])


def _kappa(judge: list[int], truth: list[int], *, chance: float | None = None, scaled: bool = True) -> float:
    agreed = sum(a == b for a, b in zip(judge, truth, strict=True)) / len(truth)
    accepts, right = sum(judge) / len(truth), sum(truth) / len(truth)
    chance = accepts * right + (1 - accepts) * (1 - right) if chance is None else chance
    return (agreed - chance) / (1 - chance if scaled else 1)


def _draw_tags(rng: Random) -> Case:
    parts = [rng.choice(["", "So "]), "<answer>", rng.choice(["7", " ", "a\nb", " x y "]), "</answer>"]
    parts.insert(rng.randint(0, 4), rng.choice(["", "\n", "ok", "<answer>", "</answer>"]))
    return ("".join(parts),)


def _draw_ratings(rng: Random) -> Case:
    truth = [0, 1, *rng.choices([0, 1], k=rng.randint(1, 8))]
    return rng.choices([0, 1], k=len(truth)), rng.sample(truth, len(truth))


EXERCISES = [
    Exercise(
        "one_answer_block",
        _one_block,
        [
            ("So: <answer>Lima</answer>",),
            ("<answer>\nLima\n</answer>",),
            ("<answer></answer>",),
            ("<answer>  </answer>",),
            ("<answer>Lima</answer><answer>Cusco</answer>",),
            ("<answer>Lima</answer></answer>",),
            ("</answer>Lima<answer>",),
            ("<answer>Lima",),
            ("Lima",),
        ],
        {
            "The tags may be there, yet backwards, twice or empty. Look between them.": lambda r: (
                "<answer>" in r and "</answer>" in r
            ),
            "An empty block is the cheapest way to score 1. Refuse it.": lambda r: _one_block(
                r, filled=False
            ),
            "A block of spaces is empty too. Strip it first.": lambda r: _one_block(r, strips=False),
            "A second block, or a stray tag, still scores 1. Count each tag.": lambda r: _one_block(
                r, once=False
            ),
            "A dot does not match a line break. Pass re.DOTALL.": lambda r: _one_block(r, flags=0),
        },
        "Once, closed, in order and not empty: there is no cheaper way in.",
        edges={
            "Each tag must appear exactly once.": [
                ("<answer><answer>Lima</answer>",),
                ("Lima</answer>",),
                ("",),
            ],
            "Line breaks and tabs are white space too.": [("<answer>\n\t</answer> Lima",)],
            "Any text may stand around the block, and any text but the tags inside it.": [
                ("<answer>1 < 2</answer> is my answer",),
                ("<answer>0</answer>",),
            ],
        },
        draw=_draw_tags,
    ),
    Exercise(
        "right_always_wins",
        lambda correct, others: correct > sum(map(abs, others)),
        [(9, [1]), (4, [3, 3]), (5, [5]), (2, [7]), (6, [2, -5]), (6, [1, -2]), (4, [5, -2])],
        {
            "A wrong answer can collect every other part at once. Add them up.": lambda c, o: (
                c > max(map(abs, o))
            ),
            "In a tie, nothing pushes the model towards the right answer. Use >.": lambda c, o: (
                c >= sum(map(abs, o))
            ),
            "A penalty widens the gap too, as the right completion may incur it. Use abs.": lambda c, o: (
                c > sum(o)
            ),
            "You leave the penalties out, but the right completion may incur them.": lambda c, o: (
                c > sum(weight for weight in o if weight > 0)
            ),
        },
        "That is the test behind the warning from weighted.",
        edges={
            "With no other part, any weight above 0 is enough.": [(0.5, []), (0, [])],
            "A small weight counts like any other.": [(1, [0.5, 0.5]), (1, [-0.5, -0.5]), (1, [0.5, -0.25])],
        },
        draw=lambda rng: (rng.randint(1, 16) / 4, [rng.randint(-6, 6) / 4 for _ in range(rng.randint(1, 4))]),
    ),
    Exercise(
        "kappa",
        _kappa,
        [
            ([1, 1, 1, 1], [1, 1, 1, 0]),
            ([1, 1, 0, 0], [1, 1, 0, 0]),
            ([1, 1, 1, 0, 0], [1, 1, 0, 0, 0]),
            ([0, 0, 1, 0], [1, 1, 0, 1]),
        ],
        {
            "That is the plain share that agree. Take away what chance would give.": lambda j, t: _kappa(
                j, t, chance=0
            ),
            "Chance is one half only if a rater accepts half the time. Work it out from both shares.": lambda j, t: (
                _kappa(j, t, chance=0.5)
            ),
            "They also agree by chance when both refuse. Add that term.": lambda j, t: _kappa(
                j, t, chance=sum(j) * sum(t) / len(t) ** 2
            ),
            "Full agreement should give 1. Divide by the room that chance leaves.": lambda j, t: _kappa(
                j, t, scaled=False
            ),
        },
        "A judge that always says the same thing scores 0, however often that is right.",
        draw=_draw_ratings,
    ),
]
