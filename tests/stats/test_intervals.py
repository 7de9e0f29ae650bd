from itertools import combinations

import numpy as np
import pytest
from scipy import stats

from rlvr_lab import InputError
from rlvr_lab.stats import estimate, pass_at_k, share
from rlvr_lab.stats.power import World


def test_one_run_gives_about_wilsons_interval():
    found, wilson = estimate([1] * 81 + [0] * 182), share(81, 263)
    assert (found.mean, found.low, found.high) == pytest.approx(
        (wilson.mean, wilson.low, wilson.high), abs=1e-3
    )
    assert (found.runs, found.run_sd) == (1, None)


@pytest.mark.parametrize("runs", [1, 5])
def test_none_right_and_all_right_still_leave_doubt(runs):
    exact = stats.binomtest(0, 30).proportion_ci().high
    none, every = estimate(np.zeros((runs, 30))), estimate(np.ones((runs, 30)))
    assert (none.low, none.high, every.low, every.high) == pytest.approx((0, exact, 1 - exact, 1))


def test_copies_of_a_run_add_nothing():
    run = [1, 0, 0] * 20
    assert estimate([run] * 5) == estimate([run])


def test_each_task_weighs_the_same_and_unscored_is_not_wrong():
    assert estimate([[1, 0, None], [1, None, None], [1, None, None]], independent=True).mean == 0.5
    assert estimate([[None, None]]).mean is None


@pytest.mark.parametrize("shift", [0, 0.6])
def test_the_interval_covers_the_truth_where_pooling_the_attempts_does_not(shift):
    tables, _ = World(0.3, shift=(shift, 0)).draw(np.random.default_rng(0), tasks=100, runs=(5, 1), times=400)
    pooled = np.abs(tables.mean((1, 2)) - 0.3) < 1.96 * (0.3 * 0.7 / 500) ** 0.5
    assert np.mean([found.low <= 0.3 <= found.high for found in map(estimate, tables)]) > 0.93
    assert pooled.mean() < 0.88


@pytest.mark.parametrize("k", [1, 2, 4, 6])
def test_pass_at_k_is_the_mean_over_every_choice_of_k_attempts(k):
    passed = np.random.default_rng(0).random((6, 20)) < 0.25
    every = [passed[list(chosen)].any(0).mean() for chosen in combinations(range(6), k)]
    assert pass_at_k(passed, k) == pytest.approx(np.mean(every))


def test_pass_at_k_leaves_out_tasks_with_too_few_attempts():
    passed = [[0, 1], [0, None]]
    assert [pass_at_k(passed, k) for k in (1, 2, 3)] == [0.5, 0, None]
    with pytest.raises(InputError, match="counts passes"):
        pass_at_k([[0.5]], 1)


def test_the_interval_of_a_share_is_wilsons():
    # 81 of 263 is the first worked example in Newcombe (1998), Statistics in Medicine 17:857.
    found = share(81, 263)
    assert (found.low, found.high) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert str(found) == "31% (81 of 263, 95% interval 26% to 37%)"


def test_no_trials_rule_nothing_out():
    assert (share(0, 0).low, share(0, 0).high) == (0, 1)
