"""Exercises of lesson 06: the batch arithmetic, the signal in a batch, and an honest gain."""

from collections.abc import Sequence
from random import Random

from rlvr_lab.display.exercises.exercise import Case, Exercise

Groups = Sequence[Sequence[float | None]]


def _mixed_share(groups: Groups) -> float:
    return sum(len(set(group) - {None}) > 1 for group in groups) / len(groups)


def _mixed_share_of_zeros(groups: Groups) -> float:
    return _mixed_share([[reward or 0 for reward in group] for group in groups])


def _draw_batch(rng: Random) -> Case:
    updates = rng.randint(1, 6)
    return updates * rng.randint(1, 9), rng.randint(2, 16), updates, rng.randint(1, 4)


def _draw_groups(rng: Random) -> Case:
    scales: Groups = [[0, 1, None], [0, 0.5, 1, None], [-1, 1]]
    size, rewards = rng.randint(2, 4), rng.choice(scales)
    return ([rng.choices(rewards, k=size) for _ in range(rng.randint(1, 5))],)


EXERCISES = [
    Exercise(
        name="batch_plan",
        solution=lambda prompts, group, updates, passes: (prompts * group // updates, updates * passes),
        cases=[(8, 8, 1, 1), (64, 16, 8, 1), (4, 8, 2, 3), (6, 4, 3, 2)],
        mistakes={
            "An update takes rollouts, not prompts. Multiply by the group size.": (
                lambda prompts, group, updates, passes: (prompts // updates, updates * passes)
            ),
            "Each update takes only its own minibatch. Divide the batch between them.": (
                lambda prompts, group, updates, passes: (prompts * group, updates * passes)
            ),
            "Another pass reuses the same minibatches. It does not make them smaller.": (
                lambda prompts, group, updates, passes: (
                    prompts * group // (updates * passes),
                    updates * passes,
                )
            ),
            "Every pass makes all of its updates again.": (
                lambda prompts, group, updates, passes: (prompts * group // updates, updates)
            ),
        },
        praise="Sampling costs the same however you cut the batch.",
        edges={
            "It is the rollouts that are divided between the updates, so a group may be split.": [
                (3, 8, 2, 1),
                (1, 8, 4, 2),
            ]
        },
        draw=_draw_batch,
    ),
    Exercise(
        name="mixed_share",
        solution=_mixed_share,
        cases=[
            ([[0, 1, 0], [0, 0, 0], [1, 1, 1], [1, 1, 1]],),
            ([[1, None, 1], [0, None, 1], [None, None, None], [0, 0, None]],),
            ([[0.5, 0.2, 0.5], [0.5, 0.5, 0.5], [0, 0, 0]],),
        ],
        mistakes={
            "None means unscored, not wrong. Leave it out, and do not turn it into 0.": _mixed_share_of_zeros,
            "None is not a reward of its own. Leave it out before you compare.": (
                lambda groups: sum(len(set(group)) > 1 for group in groups) / len(groups)
            ),
            "A group that is all right is uniform too. It teaches nothing.": (
                lambda groups: sum(any(group) for group in groups) / len(groups)
            ),
            "That is the share of uniform groups. Count the others.": lambda groups: 1 - _mixed_share(groups),
            "That is a count. Divide by the number of groups.": lambda groups: (
                _mixed_share(groups) * len(groups)
            ),
        },
        praise="When this number nears 0, more steps will not help.",
        draw=_draw_groups,
    ),
    Exercise(
        name="gain_over_best",
        solution=lambda trained, untrained: trained - max(untrained),
        cases=[(80, [5, 33, 52]), (40, [2, 47, 30]), (62, [8, 9])],
        mistakes={
            "That is the gain over the weakest baseline, which flatters the training most.": (
                lambda trained, untrained: trained - min(untrained)
            ),
            "Adding a bad prompt to the list should not raise your gain. Use the best one, not the mean.": (
                lambda trained, untrained: trained - sum(untrained) / len(untrained)
            ),
            "If a prompt beats the training, say so: the gain is negative.": (
                lambda trained, untrained: max(0, trained - max(untrained))
            ),
            "The sign matters: a model that lost to a prompt did not gain.": (
                lambda trained, untrained: abs(trained - max(untrained))
            ),
        },
        praise="This is the figure to quote.",
        edges={"Scores need not be whole numbers. Do not round.": [(12.375, [12.25])]},
        draw=lambda rng: (
            rng.randint(0, 200) / 2,
            [rng.randint(0, 200) / 2 for _ in range(rng.randint(1, 5))],
        ),
    ),
]
