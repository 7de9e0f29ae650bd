"""A quick cut of benchmarks/calibration.py."""

import numpy as np
import pytest
from scipy import stats

from rlvr_lab import compare_scores
from rlvr_lab.stats.intervals import pair
from rlvr_lab.stats.power import World, detectable, t_test_claims

SHIFTED = {"shift": (0.6, 0.6)}


def claims(world, times, **design):
    return np.concatenate([seen.claim for seen in world.trials(times, **design)])


def test_simulations_run_what_compare_scores_runs():
    base, new = World(0.1).draw(np.random.default_rng(0), tasks=30, runs=(3, 4), gain=0.2, times=40)
    base[0] = base[0, 0]
    seen, found = pair(base, new), [compare_scores(*sides) for sides in zip(base, new, strict=True)]
    assert [each.verdict == "better" for each in found] == list(seen.claim == 1)
    assert {each.verdict for each in found} == {"better", "inconclusive", "too_few_runs"}
    np.testing.assert_allclose(np.array([each.noise_band for each in found], float), seen.band)
    np.testing.assert_allclose(np.array([each.detectable for each in found], float), detectable(seen))


def test_a_world_has_the_accuracy_and_the_gain_that_it_claims():
    world = World(0.05, shift=(0, 0.6), task_by_task=1)
    base, new = world.draw(np.random.default_rng(0), tasks=50, runs=(2, 2), gain=0.1, times=4000)
    assert (base.mean(), new.mean()) == pytest.approx((0.05, 0.15), abs=0.003)


@pytest.mark.parametrize(
    ("world", "tasks", "runs"),
    [
        (World(0.05), 30, (10, 10)),
        (World(0.95, task_by_task=1), 30, (5, 5)),
        (World(0.5, task_by_task=2), 30, (2, 2)),
        (World(0.5, shift=(0.15, 0.15)), 200, (3, 3)),
        (World(0.5, **SHIFTED), 100, (2, 2)),
        (World(0.5, **SHIFTED), 60, (2, 10)),
        (World(0.05, **SHIFTED), 100, (5, 5)),
        (World(0.5, shift=(0, 1)), 100, (2, 2)),
        (World(0.05, shift=(0, 1.2)), 100, (5, 5)),
        (World(0.95, shift=(1.2, 0)), 100, (10, 10)),
        (World(0.05, shift=(0, 1.2)), 300, (3, 3)),
    ],
)
def test_at_most_six_in_a_hundred_claim_a_difference_that_is_not_there(world, tasks, runs):
    assert (claims(world, 3000, tasks=tasks, runs=runs) != 0).mean() <= 0.06


@pytest.mark.parametrize(
    ("tasks", "related"),
    [
        (240, {"sizes": (8,)}),
        (144, {"sizes": (40, 4, 2, 1, 1)}),
        (150, {"sizes": (25,), "kinship": 0.8}),
        (240, {"sizes": (40, 12, 5, 2, 1), "kinship": 0.8}),
    ],
)
def test_repeats_and_templates_make_false_claims_only_if_taken_as_independent(tasks, related):
    world = World(0.5, task_by_task=1, **related)
    assert (claims(world, 2000, tasks=tasks, runs=(3, 3)) != 0).mean() <= 0.06
    sides = world.draw(np.random.default_rng(0), tasks=tasks, runs=(3, 3), times=300)
    assert (pair(*sides).claim != 0).mean() > 0.12


def test_a_paired_t_test_fails_the_same_trial():
    trials = World(0.5, **SHIFTED).trials(500, tasks=100, runs=(2, 2))
    assert np.concatenate([t_test_claims(seen) for seen in trials]).mean() > 0.3


@pytest.mark.parametrize("trouble", ["unscored", "shared luck"])
def test_lost_attempts_and_shared_random_numbers_do_not_break_it(trouble):
    rng = np.random.default_rng(0)
    luck = rng.normal(size=(2, 2000, 4, 40))
    base, new = rng.normal(size=(2000, 1, 40)) + rng.normal(0, 0.12, (2, 2000, 4, 1))
    base, new = base + luck[0], new + luck[int(trouble == "unscored")]
    if trouble == "unscored":
        new[:, 1:][rng.random((2000, 3, 40)) < 0.3] = np.nan
    assert (pair(base, new).claim != 0).mean() <= 0.06


def test_ten_comparisons_together_err_no_more_than_one():
    world, design = World(0.5, **SHIFTED), {"tasks": 30, "runs": (5, 5)}
    wrong = [claims(world, 8000, comparisons=n, **design).reshape(-1, 10).any(1).mean() for n in (10, 1)]
    assert wrong[0] <= 0.06
    assert wrong[1] > 0.25


@pytest.mark.parametrize(
    ("world", "runs"),
    [
        (World(0.5), 2),
        (World(0.5), 5),
        (World(0.05), 5),
        (World(0.3, **SHIFTED), 5),
        (World(0.4, task_by_task=1, sizes=(5,), kinship=0.8), 5),
    ],
)
def test_a_gain_of_detectable_is_found_four_times_in_five(world, runs):
    design = {"tasks": 150, "runs": (runs, runs)}
    reported = np.concatenate([detectable(seen) for seen in world.trials(200, seed=1, **design)])
    gain = np.median(np.nan_to_num(reported, nan=1))
    assert 0.73 < (claims(world, 800, gain=gain, **design) == 1).mean() < 0.87


def test_detectable_is_within_reach_of_a_paired_t_tests():
    base, new = World(0.5).draw(np.random.default_rng(0), tasks=100, runs=(5, 5), times=200)
    theirs = stats.t.ppf([0.975, 0.8], 99).sum() * stats.sem(new.mean(1) - base.mean(1), axis=1)
    assert 1 < np.median(detectable(pair(base, new)) / theirs) < 1.3


@pytest.mark.full
def test_each_design_that_is_said_to_be_needed_finds_the_gain():
    world = World(0.4)
    base, new = world.draw(np.random.default_rng(0), tasks=60, runs=(5, 5), times=25)
    answers = [compare_scores(*sides, gain=0.07).needed for sides in zip(base, new, strict=True)]
    tasks = np.median([next((d.tasks for d in needed if d.runs == 5), np.inf) for needed in answers])
    runs = np.median([next((d.runs for d in needed if d.tasks == 60), np.inf) for needed in answers])
    for size, count in ((int(tasks), 5), (60, int(runs))):
        assert 0.7 < (claims(world, 600, tasks=size, runs=(count, count), gain=0.07) == 1).mean() < 0.92
