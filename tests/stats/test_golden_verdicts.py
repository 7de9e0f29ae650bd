"""Verdicts on fixed rewards stay as they are.

After a change that is meant: python -m tests.stats.test_golden_verdicts
"""

import json
import random
from pathlib import Path

import pytest

from rlvr_lab import compare_scores

FILE = Path(__file__).with_name("golden.json")


def rewards(gain=0.0, *, tasks=120, runs=(5, 5), top=0.8, shift=0.0, lost=0.0, scale=1):
    """Only `random()` is drawn, which no release of Python changes."""
    draw = random.Random(0).random
    rates = [top * draw() for _ in range(tasks)]

    def run(lift):
        lift += shift * (draw() - 0.5)
        return [None if draw() < lost else scale * (draw() < rate + lift) for rate in rates]

    return [run(0) for _ in range(runs[0])], [run(gain) for _ in range(runs[1])]


CASES = {
    "no difference": (rewards(), {"gain": 0.03}),
    "a gain": (rewards(0.15), {}),
    "a loss": (rewards(-0.15, runs=(3, 8)), {}),
    "ten comparisons": (rewards(0.08), {"comparisons": 10}),
    "shifted runs": (rewards(0.1, shift=0.3), {"gain": 0.05}),
    "near zero": (rewards(0.06, tasks=400, top=0.05, shift=0.04), {}),
    "two runs": (rewards(0.15, runs=(2, 2)), {}),
    "one run": (rewards(0.15, runs=(1, 5)), {}),
    "copied runs": ([2 * each for each in rewards(0.15, runs=(3, 3))], {}),
    "five tasks": (rewards(0.5, tasks=5), {}),
    "clusters": (rewards(0.1), {"clusters": [int(task**0.5) for task in range(120)], "gain": 0.1}),
    "another scale": (rewards(0.15, scale=20), {}),
    "a few unscored": (rewards(0.2, lost=0.01), {}),
    "many unscored": (rewards(0.1, lost=0.2), {}),
    "many unscored, allowed": (rewards(0.1, lost=0.2), {"allow_unscored": True}),
}


def figures(name):
    """Without the wording, and to six digits."""
    samples, options = CASES[name]
    found = compare_scores(*samples, **options).to_dict()
    found |= {"notes": len(found["notes"]), "differences": list(found["differences"])}
    return json.loads(json.dumps(found), parse_float=lambda text: float(f"{float(text):.6g}"))


@pytest.mark.parametrize("name", CASES)
def test_the_verdict_and_its_figures_are_those_recorded(name):
    recorded = json.loads(FILE.read_text(), parse_float=lambda text: pytest.approx(float(text), rel=2e-5))
    assert figures(name) == recorded[name]


if __name__ == "__main__":
    FILE.write_text("{\n" + ",\n".join(f'"{name}": {json.dumps(figures(name))}' for name in CASES) + "\n}\n")
