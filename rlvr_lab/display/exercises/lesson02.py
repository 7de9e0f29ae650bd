"""Lesson 02's exercises."""

from collections.abc import Callable
from statistics import mean

from rlvr_lab.display.exercises.exercise import Exercise


def _leave_one_out(rewards: list[float]) -> list[float]:
    return [reward - mean(rewards[:i] + rewards[i + 1 :]) for i, reward in enumerate(rewards)]


def _is_pushed(ratio: float, advantage: float) -> bool:
    return (advantage > 0 and ratio < 1.2) or (advantage < 0 and ratio > 0.8)


def _smallest(enough: Callable[[int], bool]) -> int:
    return next(size for size in range(2, 10_000) if enough(size))


def _group_size_needed(pass_rate: float, limit: float) -> int:
    return _smallest(lambda size: pass_rate**size + (1 - pass_rate) ** size <= limit)


EXERCISES = [
    Exercise(
        name="leave_one_out",
        solution=_leave_one_out,
        cases=[([1.0, 0.0, 0.0, 0.0],), ([1.0, 1.0, 0.0],), ([0.9, 0.1],), ([1.0, 1.0, 1.0],)],
        mistakes={
            "That mean includes the rollout's own reward. Leave it out.": (
                lambda rewards: [r - mean(rewards) for r in rewards]
            ),
            "With one left out there are len(rewards) - 1 others to divide by.": (
                lambda rewards: [r - (sum(rewards) - r) / len(rewards) for r in rewards]
            ),
            "The divisor is right, but the sum still holds the rollout's own reward.": (
                lambda rewards: [r - sum(rewards) / (len(rewards) - 1) for r in rewards]
            ),
            "Those are the means of the others. Subtract each from the rollout's own reward.": (
                lambda rewards: [(sum(rewards) - r) / (len(rewards) - 1) for r in rewards]
            ),
            "The sign is flipped: a better rollout should have a positive advantage.": (
                lambda rewards: [-advantage for advantage in _leave_one_out(rewards)]
            ),
        },
        praise="Each is the plain advantage times G / (G - 1), which is the short cut that the loss takes.",
        draw=lambda rng: ([rng.randint(-4, 8) / 4 for _ in range(rng.randint(2, 8))],),
    ),
    Exercise(
        name="is_pushed",
        solution=_is_pushed,
        cases=[(ratio, advantage) for advantage in (1.0, -0.5, 0.0) for ratio in (1.0, 0.5, 0.9, 1.1, 1.5)],
        mistakes={
            "The clip is one-sided. A token that has moved the wrong way is still pushed back.": (
                lambda ratio, advantage: advantage != 0 and 0.8 < ratio < 1.2
            ),
            "The ratio alone does not settle it. Which edge stops a token depends on its advantage.": (
                lambda ratio, advantage: 0.8 < ratio < 1.2
            ),
            "With an advantage of 0 there is no push, whatever the ratio.": (
                lambda ratio, advantage: ratio < 1.2 if advantage > 0 else ratio > 0.8
            ),
            "An advantage of 0 is neither good nor bad, and gives no push.": (
                lambda ratio, advantage: ratio < 1.2 if advantage >= 0 else ratio > 0.8
            ),
            "That says when the clip is idle. With an advantage of 0 there is still no push.": (
                lambda ratio, advantage: advantage == 0 or _is_pushed(ratio, advantage)
            ),
            "The edges are swapped. A good token stops at 1.2, and a bad one at 0.8.": (
                lambda ratio, advantage: _is_pushed(ratio, -advantage)
            ),
        },
        praise="The clip only ever stops a token that has already gone far in the wanted direction.",
        edges={
            "The clip is at 0.8 and 1.2, whatever the size of the advantage.": [
                (ratio, advantage)
                for advantage in (0.01, -0.01, 3.0, -3.0)
                for ratio in (0.799, 0.801, 1.199, 1.201)
            ]
        },
        draw=lambda rng: (rng.randrange(5, 300, 10) / 100, rng.randint(-8, 8) / 4),
    ),
    Exercise(
        name="group_size_needed",
        solution=_group_size_needed,
        cases=[(0.5, 0.1), (0.05, 0.2), (0.9, 0.1), (0.3, 0.3)],
        mistakes={
            "That counts only groups that are all wrong. A group that is all right is uniform too.": (
                lambda pass_rate, limit: _smallest(lambda size: (1 - pass_rate) ** size <= limit)
            ),
            "That counts only groups that are all right. A group that is all wrong is uniform too.": (
                lambda pass_rate, limit: _smallest(lambda size: pass_rate**size <= limit)
            ),
            "One too few: that is the last size that is still over the limit.": (
                lambda pass_rate, limit: _group_size_needed(pass_rate, limit) - 1
            ),
            "One too many: the size before it is already within the limit.": (
                lambda pass_rate, limit: _group_size_needed(pass_rate, limit) + 1
            ),
        },
        praise="Try a pass rate of 0.01: questions that are too hard cost a great many rollouts.",
        edges={
            "The share may equal the limit, and a group of 2 may be enough.": [
                (0.5, 0.5),
                (0.5, 0.125),
                (0.4, 0.9),
            ],
            "A very hard or very easy question needs a very large group.": [(0.002, 0.05), (0.99, 0.01)],
        },
        draw=lambda rng: (rng.randint(3, 97) / 100, rng.randrange(13, 900, 10) / 1003),
    ),
]
