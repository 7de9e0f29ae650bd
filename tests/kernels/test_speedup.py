"""The arithmetic of speed-ups, rewards and returns, on numbers that are made up."""

import numpy as np
import pytest
from scipy import stats

from rlvr_lab.kernels import KernelResult, KernelSuite, fast_p
from rlvr_lab.kernels.trial import DRIFT, speedup
from rlvr_lab.kernels.verifier import discounted
from rlvr_lab.kernels.workers import Timing

ROUND_TRIP = 5e-5


def timings(seconds, claimed=None):
    return [Timing(claimed or each, each + ROUND_TRIP) for each in seconds]


def timed(speed, low, high):
    return KernelResult("correct", "", speed, low, high)


@pytest.mark.parametrize("count", [10, 30, 100])
def test_the_interval_is_the_sign_tests(count):
    ratios = np.random.default_rng(0).lognormal(0.5, 0.3, count)
    found = speedup(timings(1e-3 * ratios), timings([1e-3] * count))
    low, high = stats.quantile_test(ratios).confidence_interval(0.95)
    assert [found["speedup"], found["low"] * DRIFT, found["high"] / DRIFT] == pytest.approx(
        [np.median(ratios), low, high]
    )


def test_a_slow_moment_costs_both_models_alike():
    machine = np.repeat([1e-3, 5e-3, 2e-3, 9e-3], 25)
    found = speedup(timings(2 * machine), timings(machine))
    assert [found[key] for key in ("speedup", "low", "high")] == pytest.approx([2, 2 / DRIFT, 2 * DRIFT])


def test_a_time_that_our_clock_belies_is_not_believed():
    assert speedup(timings([1e-3] * 20), timings([2e-3] * 20, claimed=1e-9))["speedup"] == pytest.approx(0.5)


def test_the_reward():
    results = [timed(2, 1.8, 2.2), timed(1.08, 0.95, 1.2), timed(0.93, 0.8, 1.01), timed(0.5, 0.4, 0.6)]
    results += [KernelResult(outcome, "") for outcome in ("untimed", "wrong", "timeout", "not_run", "fault")]
    assert [result.reward for result in results] == pytest.approx([2.3, 1.3, 1.3, 0.8, 0.3, 0, 0, None, None])


def test_fast_p_is_over_all_that_were_scored_and_never_guesses():
    results = [timed(2, 1.8, 2.2), timed(1.08, 0.95, 1.2), timed(0.5, 0.4, 0.6)]
    results += [KernelResult("wrong", ""), KernelResult("fault", "")]
    assert [fast_p(results, p) for p in (0, 0.5, 1, 2)] == [0.75, 0.5, 0.25, 0]
    assert [fast_p([*results, KernelResult("untimed", "")], p) for p in (0, 1)] == [0.8, None]
    assert "fast_1 unknown" in repr(KernelSuite({"a": KernelResult("not_run", "")}))


def test_returns_follow_kevins_formula():
    scores = [0.0, 1.3, 0.0, 2.5]
    assert discounted(scores) == pytest.approx(
        [sum(0.4 ** (i - t) * scores[i] for i in range(t, 4)) for t in range(4)]
    )
