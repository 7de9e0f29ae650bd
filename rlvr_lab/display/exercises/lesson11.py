"""Exercises for lesson 11: the incorrect-label reward, and which rollouts a clip silences."""

from collections import Counter
from random import Random

from rlvr_lab.display.exercises.exercise import Case, Exercise


def _label(samples: list[str]) -> str:
    return Counter(samples).most_common(1)[0][0]


def _draw_votes(rng: Random) -> Case:
    """One answer is the commonest, since the statement does not say how to break a tie."""
    label, *others = answers = rng.sample(["3", "7", "12", "54", "90"], 4)
    votes = rng.randint(2, 4)
    samples = [label] * votes + [other for other in others for _ in range(rng.randrange(votes))]
    return rng.choice([label, *answers]), rng.sample(samples, len(samples)), rng.choice(answers)


def _draw_move(rng: Random) -> Case:
    """Never on an edge of the clip, nor with an advantage of 0: the statement leaves those open."""
    old = rng.randint(1, 50) / 100
    return old, round(old * rng.randrange(5, 200, 10) / 100, 6), rng.choice([-2.0, -0.3, 0.3, 2.0])


EXERCISES = [
    Exercise(
        "incorrect_reward",
        lambda answer, samples, reference: (
            "dropped" if _label(samples) == reference else int(answer == _label(samples))
        ),
        [
            ("7", ["7", "7", "9"], "9"),
            ("8", ["7", "7", "9"], "9"),
            ("9", ["9", "7", "7"], "9"),
            ("7", ["9", "9", "7"], "9"),
            ("9", ["9", "9", "7"], "9"),
        ],
        {
            "You reward any wrong answer. Reward only the model's own commonest one.": lambda a, s, k: (
                "dropped" if _label(s) == k else int(a != k)
            ),
            "That is the majority reward. Drop the tasks on which the majority is right.": lambda a, s, k: (
                int(a == _label(s))
            ),
            "You take the first sample for the label. Take the commonest.": lambda a, s, k: (
                "dropped" if s[0] == k else int(a == s[0])
            ),
        },
        "It never rewards a right answer, and yet it rewards a finished answer, worked out in the model's usual way.",
        draw=_draw_votes,
    ),
    Exercise(
        "is_clipped",
        lambda old, new, advantage: (
            (advantage > 0 and new / old > 1.2) or (advantage < 0 and new / old < 0.8)
        ),
        [
            (0.05, 0.07, 1.0),
            (0.05, 0.07, -1.0),
            (0.9, 1.0, 1.0),
            (0.5, 0.3, -1.0),
            (0.5, 0.3, 1.0),
            (0.5, 0.45, -1.0),
        ],
        {
            "You ignore the advantage. A clip stops only a push that would move the ratio further out.": (
                lambda old, new, a: not 0.8 <= new / old <= 1.2
            ),
            "You use the difference of the two. The clip is on their ratio, new / old.": lambda old, new, a: (
                (a > 0 and new - old > 0.2) or (a < 0 and new - old < -0.2)
            ),
            "You clip only on the way up. With a negative advantage, a ratio below 0.8 is clipped.": (
                lambda old, new, a: a > 0 and new / old > 1.2
            ),
        },
        "Try old = 0.9. No new probability can be clipped on the way up, as that would take 1.08.",
        edges={
            "The ratio new / old is clipped at 0.8 and 1.2, whatever the size of the advantage.": [
                (0.5, new, advantage) for advantage in (0.01, -0.01) for new in (0.399, 0.401, 0.599, 0.601)
            ]
        },
        draw=_draw_move,
    ),
]
