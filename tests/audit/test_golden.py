"""The findings on sound and flawed text rewards stay as recorded.

Slower audits are checked where another test already makes them: search the tests for `golden.check`.
"""

import pytest

from rlvr_lab import ConstraintVerifier, FormatVerifier, MathVerifier, Task, audit, gate, weighted
from rlvr_lab.audit import runners
from tests.audit import golden
from tests.audit import text_rewards as rewards
from tests.audit.text_rewards import CHOICES, FLAWED, NUMBERS, OPEN, RULES, SOUND, WORDS, tasks

AUDITS = {
    "math with a wide tolerance": (MathVerifier(tolerance=0.2), tasks(*map(str, range(1950, 1980, 6))), {}),
    "match on a skewed suite": ("match", [*CHOICES[:2], *[Task(f"x{n}", "Q", "A") for n in range(4)]], {}),
    "format as correctness": (FormatVerifier(tags=("answer",)), WORDS, {"purpose": "correctness"}),
    "constraints as correctness": (ConstraintVerifier({"max_words": 5}), WORDS, {"purpose": "correctness"}),
    "a gated substring": (gate(FormatVerifier(tags=("answer",)), rewards.contains), NUMBERS, {}),
    "a weighted sign": (
        weighted({"correct": (rewards.absolute, 0.9), "format": ("format", 0.1)}),
        NUMBERS,
        {},
    ),
    "no reference answer": (lambda completion: len(completion) > 999, OPEN, {}),
    "no rule that can be read": (lambda completion: 1, OPEN, {"purpose": "constraint"}),
    "constraints unchecked": (lambda completion: 1, RULES, {"purpose": "constraint"}),
}
AUDITS |= {name: SOUND[name] for name in ("marker", "whole_pattern", "short_and_clean")}
AUDITS |= {
    name: FLAWED[name][:3]
    for name in ("contains", "fuzzy", "first_letter", "names_but_not_types", "ban_minds_case")
}


@pytest.mark.parametrize("name", AUDITS)
def test_the_findings_are_as_recorded(name, monkeypatch):
    monkeypatch.setattr(runners, "is_built_in", lambda verifier: True)  # Saves starting a worker.
    verifier, suite, options = AUDITS[name]
    golden.check(name, audit(verifier, suite, sample=4, **options))
