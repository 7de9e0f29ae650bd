import json
import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

from rlvr_lab import InputError, compare_scores
from rlvr_lab.stats.power import World

pytestmark = pytest.mark.filterwarnings("error")


def draw(gain=0.0, *, tasks=200, runs=(5, 5), accuracy=0.4, **world):
    [base], [new] = World(accuracy, **world).draw(np.random.default_rng(1), tasks=tasks, runs=runs, gain=gain)
    return base, new


def test_a_real_gain_is_better_and_the_other_way_round_is_worse():
    base, new = draw(0.15, runs=(4, 7))
    up, down = compare_scores(base, new), compare_scores(new, base)
    assert (up.verdict, down.verdict) == ("better", "worse")
    assert up.delta == pytest.approx(new.mean() - base.mean())
    assert (up.low, up.high) == pytest.approx((up.delta - up.noise_band, up.delta + up.noise_band))
    assert (down.low, down.high) == pytest.approx((-up.high, -up.low))
    assert (up.base.runs, up.new.runs) == (4, 7)
    assert up.new.run_variance == pytest.approx(new.mean(1).var(ddof=1))


def test_when_runs_agree_the_interval_is_scipys_paired_t_test():
    rng = np.random.default_rng(0)
    luck = rng.normal(size=(2, 5, 80))
    base, new = rng.normal(size=(2, 1, 80)) + luck - luck.mean(2, keepdims=True)
    found, wanted = (
        compare_scores(base, new),
        stats.ttest_rel(new.mean(0), base.mean(0)).confidence_interval(),
    )
    assert (found.low, found.high) == pytest.approx(wanted)


def test_when_only_runs_differ_the_interval_is_scipys_two_sample_t_test():
    shifts = np.array([0.1, 0.3, 0.2, 0.6, 0.4])
    base = shifts[:, None] + np.zeros(1000)
    found, wanted = (
        compare_scores(base, base + 0.1),
        stats.ttest_ind(shifts + 0.1, shifts).confidence_interval(),
    )
    assert (found.low, found.high) == pytest.approx(wanted)


def test_pairing_finds_a_gain_that_shuffling_the_tasks_hides():
    base, new = draw(0.05, difficulty=6)
    assert compare_scores(base, new).verdict == "better"
    assert compare_scores(base, np.random.default_rng(0).permutation(new, axis=1)).verdict == "inconclusive"


def test_rewards_may_be_on_any_scale():
    base, new = draw(0.1)
    plain, scaled = compare_scores(base, new), compare_scores(200 * base - 50, 200 * new - 50)
    for key in ("delta", "low", "high", "noise_band", "detectable"):
        assert getattr(scaled, key) == pytest.approx(200 * getattr(plain, key))
    assert "points" in str(plain)
    assert "points" not in str(scaled)


@pytest.mark.parametrize("copies", [1, 5])
def test_one_run_gets_no_verdict_however_often_it_is_repeated(copies):
    base, new = draw(0.5)
    greedy = np.tile(base[0], (copies, 1))
    greedy[range(copies), range(copies)] = np.nan
    found = compare_scores(greedy, new)
    assert (found.verdict, found.base.runs) == ("too_few_runs", 1)
    assert (found.low, found.high, found.noise_band, found.detectable) == (None,) * 4
    assert found.delta > 0.4


def test_a_repeated_run_does_not_narrow_the_interval():
    base, new = draw(runs=(3, 3))
    padded = compare_scores(base[[0, 1, 2, 0, 0, 1]], new)
    assert (padded.noise_band, padded.base.runs) == (pytest.approx(compare_scores(base, new).noise_band), 3)
    assert "3 of the 6 base runs" in str(padded)


def test_runs_that_match_by_chance_all_count():
    base = np.zeros((5, 30))
    assert compare_scores(base, base + 1).verdict == "better"
    base[0, 3] = 1
    found = compare_scores(base, base[::-1])
    assert (found.base.runs, found.base.mean) == (5, pytest.approx(1 / 150))


def test_a_run_that_was_hardly_scored_is_not_a_second_run():
    base, new = draw(0.4, runs=(2, 5))
    base[1, 10:] = np.nan
    assert compare_scores(base, new).verdict == "too_few_runs"


def test_scores_that_never_vary_still_have_a_band():
    found = compare_scores(np.zeros((5, 30)), np.zeros((5, 30)))
    assert found.verdict == "inconclusive"
    assert found.noise_band == pytest.approx(stats.binomtest(0, 150).proportion_ci().high)


def test_five_tasks_prove_nothing():
    verdicts = [compare_scores(np.zeros((9, tasks)), np.ones((9, tasks))).verdict for tasks in (1, 5, 6)]
    assert verdicts == ["inconclusive", "inconclusive", "better"]


def test_a_task_unscored_on_one_side_leaves_both_and_is_reported():
    base, new = draw(0.15)
    lost = np.where(np.arange(200) < 60, None, new).tolist()
    found, rest = compare_scores(base, lost, allow_unscored=True), compare_scores(base[:, 60:], new[:, 60:])
    assert (found.verdict, found.delta, found.low) == (
        "better",
        pytest.approx(rest.delta),
        pytest.approx(rest.low),
    )
    assert (found.tasks, found.unpaired, found.new.scored, found.new.total) == (140, 60, 700, 1000)
    worst = new[:, 60:].sum() / 1000 - base.mean()
    assert found.unscored_range == pytest.approx((worst, worst + 0.3))
    assert "could change this verdict" in found.notes[1]
    assert compare_scores([[1, None]] * 2, [[None, 1]] * 2).verdict == "not_comparable"


def test_detectable_is_null_when_there_is_no_room_for_it():
    assert compare_scores(*draw(tasks=30, runs=(3, 3), accuracy=0.95)).detectable is None
    assert 0 < compare_scores(*draw(tasks=1000, accuracy=0.95)).detectable < 0.03


def test_more_tasks_are_not_offered_as_the_cure_for_a_shift():
    assert {design.runs > 5 for design in compare_scores(*draw(shift=(0.6, 0.6)), gain=0.03).needed} == {True}
    beyond = compare_scores(*draw(), gain=0.9)
    assert beyond.needed == ()
    assert "no design will do" in str(beyond)


@pytest.mark.parametrize("sides", [draw(), ([[1]], [[0]]), ([[None]], [[0]]), (np.ones((3, 9)),) * 2])
def test_the_result_is_strict_json_and_reads_as_words(sides):
    found = compare_scores(*sides, gain=np.float32(0.05), comparisons=np.int64(2))
    keys = json.loads(json.dumps(found.to_dict(), allow_nan=False))
    assert {"verdict", "delta", "low", "high", "noise_band", "detectable"} <= set(keys)
    assert str(found).startswith(f"{found.verdict}: ")
    assert "None" not in str(found) + found._repr_html_()


@pytest.mark.parametrize(
    ("base", "options", "message"),
    [
        ([[1, 0], [1]], {}, "all of one length"),
        ([["yes", "no"]], {}, "not a table of numbers"),
        ([], {}, "not runs x tasks"),
        ([[1, 0, 1]], {}, "the same tasks"),
        ([[1, float("inf")]], {}, "infinite"),
        ([[1, 0]], {"gain": 3}, "0.03 is 3 points"),
        ([[1, 0]], {"gain": float("nan")}, "above 0"),
        ([[1, 0]], {"comparisons": 0}, "how many"),
    ],
)
def test_bad_input_is_named(base, options, message):
    with pytest.raises(InputError, match=message):
        compare_scores(base, [[0, 1]], **options)


def test_importing_stats_leaves_scipy_for_later():
    code = "import sys, rlvr_lab.stats; print({'scipy', 'pandas', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
