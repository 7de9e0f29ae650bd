"""Annotations are checked, and a refusal says what to give."""

import inspect
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pytest

from rlvr_lab import InputError
from rlvr_lab.settings import (
    Amount,
    Count,
    Fraction,
    Positive,
    between,
    check_fields,
    checked,
    checks_names,
    meanings,
)


@pytest.mark.parametrize(
    ("value", "kind", "expected"),
    [(np.int64(3), Count, 3), (np.float32(0.5), Fraction, 0.5), (2, Amount, 2.0), (None, Count | None, None)],
)
def test_numbers_come_back_as_pythons_own(value, kind, expected):
    got = checked("n", value, kind)
    assert (got, type(got)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("value", "kind", "advice"),
    [
        (True, Count, "Give a whole number from 1 to 1,000,000,000"),
        ("8", Annotated[int, between(1, 64)], "Give a whole number from 1 to 64"),
        (2.5, Count | None, "Give a whole number from 1 to 1,000,000,000"),
        (True, Amount, "Give a number that is 0 or more"),
        (math.nan, Amount, "Give a number that is 0 or more"),
        (math.inf, Positive, "Give a number above 0"),
        (1.5, Fraction, "Give a number from 0 to 1"),
        (1, bool, "Give True or False"),
        (1, str | None, "Give text"),
        ("tpu", Literal["cpu", "cuda"] | None, "Choose from: cpu, cuda"),
    ],
)
def test_a_refusal_is_one_line_that_says_what_to_give(value, kind, advice):
    with pytest.raises(InputError) as refusal:
        checked("n", value, kind)
    assert str(refusal.value) == f"n is {value!r}. {advice}."


def test_a_frozen_dataclass_is_checked_field_by_field():
    @dataclass(frozen=True)
    class Config:
        steps: Count
        out: Path

        def __post_init__(self):
            check_fields(self, skip=["out"])

    assert type(Config(np.int32(2), "anything").steps) is int
    with pytest.raises(InputError, match=r"^steps is 0\."):
        Config(0, Path())


def test_a_misspelt_keyword_is_named_and_the_help_stays():
    @checks_names
    def fit(out, *, steps=1):
        """Fit it.

        Args:
            out: Where to.
            steps: How many. For
                example: 3.

        Returns:
            steps: Not a parameter's meaning.
        """
        return out, steps

    assert fit("a", steps=2) == ("a", 2)
    with pytest.raises(InputError, match=r"no setting 'stepz'\. Choose from: steps\."):
        fit("a", stepz=2)
    assert str(inspect.signature(fit)) == "(out, *, steps=1)"
    assert meanings(fit) == {"out": "Where to.", "steps": "How many. For example: 3."}
