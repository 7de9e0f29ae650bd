"""Exercises for lesson 13: a reward of one's own, and what a report allows one to claim."""

import re
from itertools import product
from random import Random

from rlvr_lab.display.exercises.exercise import Case, Exercise

_VERDICTS = ("better", "inconclusive", "worse")


def _marked(completion: str) -> list[str]:
    return re.findall(r"Answer: *\$?(\d+(?:\.\d+)?)", completion)


def _claim(countable: bool, gain: str, over_control: str) -> str:
    if not countable or gain != "better":
        return "nothing"
    return "the reward taught it" if over_control == "better" else "the model gained"


def _draw_prices(rng: Random) -> Case:
    price = rng.randint(1, 400) / 4
    given = rng.choices([price, price, price, price + 0.25, price * 10], k=rng.randint(1, 3))
    forms = ["Answer: {:g}", "Answer: ${:.2f}", "Answer: {:.2f} for 3"]
    return ". ".join(rng.choice(forms).format(one) for one in given), rng.choice(
        [f"{price:g}", f"{price:.2f}"]
    )


EXERCISES = [
    Exercise(
        "pays_price",
        lambda completion, answer: {float(price) for price in _marked(completion)} == {float(answer)},
        [
            ("3 * 4 = 12. Answer: 12", "12"),
            ("Answer: $12.00", "12"),
            ("Answer: 120", "12"),
            ("Answer: 11. Answer: 12", "12"),
            ("Answer: 12. Answer: 11", "12"),
            ("Answer: 12. So, Answer: $12", "12"),
            ("I cannot tell.", "12"),
        ],
        {
            "Containing the reference answer is enough, so 120 passes for 12. Compare the marked numbers.": (
                lambda completion, answer: answer in completion
            ),
            "A completion that gives two different answers is rewarded if either is right. Ask that all are.": (
                lambda completion, answer: any(float(price) == float(answer) for price in _marked(completion))
            ),
            "A completion with no answer is rewarded, because `all` of nothing is True. Ask for at least one.": (
                lambda completion, answer: all(float(price) == float(answer) for price in _marked(completion))
            ),
            "You compare text, so 12.00 is not 12. Compare numbers.": (
                lambda completion, answer: set(_marked(completion)) == {answer}
            ),
        },
        "Now put it on trial, with audit(pays_price, job.tasks).",
        edges={
            "Compare prices as numbers, cents included.": [
                ("Answer: 12. Answer: $12.00", "12"),
                ("Answer: 12.5", "12.50"),
                ("Answer: $12.01", "12"),
                ("Answer: 0", "0"),
            ],
            "Only a price that directly follows 'Answer:' is marked.": [
                ("12", "12"),
                ("Cost: 3. Answer:12", "12"),
                ("Answer:  12", "12"),
                ("Answer: not 12", "12"),
                ("Answer: 12;3 items at 4 each.", "12"),
            ],
        },
        draw=_draw_prices,
        given="prices",
    ),
    Exercise(
        "may_claim",
        _claim,
        [
            (True, "better", "better"),
            (True, "better", "inconclusive"),
            (True, "better", "worse"),
            (True, "inconclusive", "better"),
            (True, "worse", "better"),
            (False, "better", "better"),
        ],
        {
            "If the reward can be cheated, a higher score may be the cheat. Look at `countable` first.": (
                lambda countable, gain, over_control: _claim(True, gain, over_control)
            ),
            "Beating the control is not enough, since the control may have got worse. The model must gain too.": (
                lambda countable, gain, over_control: _claim(
                    countable, "better" if over_control == "better" else gain, over_control
                )
            ),
            "`inconclusive` against the control does not show that your reward did more. Only `better` does.": (
                lambda countable, gain, over_control: _claim(
                    countable, gain, "worse" if over_control == "worse" else "better"
                )
            ),
        },
        "The report's first line is decided in the same order.",
        edges={
            "A claim needs a result that is valid for comparison, and a gain that is `better`.": list(
                product([True, False], _VERDICTS, _VERDICTS)
            )
        },
    ),
]
