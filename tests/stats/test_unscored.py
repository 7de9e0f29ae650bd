import json

import numpy as np
import pytest

from rlvr_lab import compare_scores
from tests.stats.test_verdict import draw

pytestmark = pytest.mark.filterwarnings("error")


def without(scores, tasks, runs=slice(None)):
    lost = scores.copy()
    lost[runs, :tasks] = np.nan
    return lost


@pytest.mark.parametrize(("gain", "on_the_rest"), [(0.15, "better"), (0, "inconclusive"), (-0.15, "worse")])
@pytest.mark.parametrize("lost", [(0, 117), (117, 0), (117, 117)])
def test_there_is_no_verdict_that_the_unscored_tasks_could_change(gain, on_the_rest, lost):
    sides = [without(side, tasks) for side, tasks in zip(draw(gain, tasks=300), lost, strict=True)]
    found = compare_scores(*sides, gain=0.05)
    assert (found.verdict, list(found.differences), found.unscored) == (
        "not_comparable",
        ["unscored"],
        5 * sum(lost),
    )
    assert (found.delta, found.low, found.noise_band, found.detectable, found.needed) == (*[None] * 4, ())
    assert "585 of 1,500" in str(found)
    assert json.dumps(found.to_dict(), allow_nan=False)
    assert compare_scores(*sides, allow_unscored=True).verdict == on_the_rest


@pytest.mark.parametrize(("gain", "verdict"), [(0.15, "better"), (0, "inconclusive"), (-0.15, "worse")])
def test_a_few_unscored_attempts_leave_the_verdict_standing(gain, verdict):
    base, new = draw(gain, tasks=300)
    found = compare_scores(without(base, 3, runs=0), without(new, 2))
    assert (found.verdict, found.unscored) == (verdict, 13)
    assert np.ptp(found.unscored_range) == pytest.approx(13 / 1500)


def test_a_side_does_not_gain_by_losing_its_failures():
    base, new = draw()
    new[(new == 0) & (np.random.default_rng(0).random(new.shape) < 0.4)] = np.nan
    assert compare_scores(base, new, allow_unscored=True).verdict == "better"
    assert compare_scores(base, new).verdict == "not_comparable"


def test_a_few_tasks_that_are_broken_for_both_sides_are_left_out():
    base, new = draw(tasks=2000)
    found = compare_scores(without(base, 100), without(new, 100))
    assert (found.verdict, found.unscored, found.unpaired) == ("inconclusive", 0, 100)
    assert compare_scores(base, without(new, 100)).verdict == "not_comparable"
    assert compare_scores(without(base, 101), without(new, 101)).verdict == "not_comparable"


def test_too_few_scored_tasks_do_not_pass_for_no_difference():
    assert compare_scores(np.ones((3, 50)), without(np.zeros((3, 50)), 46)).verdict == "not_comparable"
