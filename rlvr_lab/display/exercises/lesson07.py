"""Exercises of lesson 07: the denominator, the paired error, and the price of a smaller gain."""

from collections.abc import Callable, Sequence
from random import Random
from statistics import pstdev, stdev, variance

from rlvr_lab.display.exercises.exercise import Case, Exercise

Means = Sequence[float]


def _score_without(*left_out: str) -> Callable[[list[str]], float]:
    return lambda statuses: statuses.count("pass") / sum(status not in left_out for status in statuses)


def _differences(base: Means, new: Means) -> list[float]:
    return [after - before for before, after in zip(base, new, strict=True)]


def _draw_statuses(rng: Random) -> Case:
    scored = ["pass", "pass", "fail", "no_answer", "timeout"]
    statuses = rng.choices(scored, k=rng.randint(1, 7)) + ["error"] * rng.randint(0, 3)
    return (rng.sample(statuses, len(statuses)),)


def _draw_means(rng: Random) -> Case:
    tasks = rng.randint(2, 8)
    return tuple([rng.randint(0, 8) / 8 for _ in range(tasks)] for _side in ("base", "new"))


EXERCISES = [
    Exercise(
        name="honest_score",
        solution=_score_without("error"),
        cases=[
            (["pass", "fail", "error", "pass", "no_answer"],),
            (["timeout", "pass", "fail", "fail"],),
            (["error", "error", "pass", "timeout", "no_answer", "no_answer"],),
        ],
        mistakes={
            "An error is not the model's doing. Leave it out of the denominator.": _score_without(),
            "The model can cause a timeout, so it counts as wrong.": _score_without("error", "timeout"),
            "Giving no answer is wrong too. Left out, the model would gain by keeping quiet.": (
                _score_without("error", "no_answer")
            ),
            "Only an error is left out. Whatever the model can cause counts against it.": (
                _score_without("error", "timeout", "no_answer")
            ),
        },
        praise="Report how many were left out, too.",
        draw=_draw_statuses,
    ),
    Exercise(
        name="paired_error",
        solution=lambda base, new: stdev(_differences(base, new)) / len(base) ** 0.5,
        cases=[([0, 0.2, 0.8, 1], [0.2, 0.2, 1, 1]), ([0.5, 0, 1], [0, 0.25, 1]), ([0, 0.5], [0.25, 0.75])],
        mistakes={
            "That treats the two models' tasks as unrelated. Subtract task by task first.": (
                lambda base, new: ((variance(base) + variance(new)) / len(base)) ** 0.5
            ),
            "That is the standard deviation of one task. A mean is steadier: divide by the root of the count.": (
                lambda base, new: stdev(_differences(base, new))
            ),
            "Noise shrinks with the square root of the count, not with the count.": (
                lambda base, new: stdev(_differences(base, new)) / len(base)
            ),
            "Nearly. A sample's standard deviation divides by n - 1: use statistics.stdev, or ddof=1.": (
                lambda base, new: pstdev(_differences(base, new)) / len(base) ** 0.5
            ),
        },
        praise="The tasks' own difficulty has cancelled out.",
        draw=_draw_means,
    ),
    Exercise(
        name="tasks_needed",
        solution=lambda tasks, detectable, gain: tasks * (detectable / gain) ** 2,
        cases=[(200, 6, 3), (100, 9, 3), (40, 20, 2), (1600, 2, 4)],
        mistakes={
            "Twice the tasks do not halve the noise. It takes four times as many.": (
                lambda tasks, detectable, gain: tasks * detectable / gain
            ),
            "A smaller gain needs more tasks, not fewer. Turn the ratio over.": (
                lambda tasks, detectable, gain: tasks * (gain / detectable) ** 2
            ),
            "The noise goes with the root of the tasks, so the tasks go with the square.": (
                lambda tasks, detectable, gain: tasks * (detectable / gain) ** 0.5
            ),
        },
        praise="This is why small gains are so costly to prove.",
        edges={"Do not round, even if the result is not a whole number.": [(10, 1, 2), (100, 5, 3)]},
        draw=lambda rng: (rng.randint(10, 900), rng.randint(1, 30) / 2, rng.randint(1, 30) / 2),
    ),
]
