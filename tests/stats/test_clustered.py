import numpy as np
import pytest
from scipy import stats

from rlvr_lab import InputError, compare_scores
from rlvr_lab.stats import Member, estimate
from tests.stats.test_verdict import draw

pytestmark = pytest.mark.filterwarnings("error")


def test_repeats_change_no_figure_however_uneven():
    base, new = draw(0.1, tasks=30)
    copies = np.random.default_rng(0).permutation(np.repeat(np.arange(30), [40, 3, 1] * 10))
    repeats = [Member(problem, problem) for problem in copies]
    once = compare_scores(base, new, gain=0.1)
    found = compare_scores(base[:, copies], new[:, copies], clusters=repeats, gain=0.1)
    assert (found.tasks, found.repeats, found.needed) == (30, 410, once.needed)
    assert (found.low, found.high, found.detectable) == pytest.approx((once.low, once.high, once.detectable))
    assert vars(estimate(base[:, copies], clusters=repeats)) == pytest.approx(vars(estimate(base)))


def test_when_runs_agree_the_interval_is_scipys_t_test_on_the_clusters():
    rng = np.random.default_rng(0)
    luck = rng.normal(size=(2, 5, 24))
    base, new = np.repeat(rng.normal(size=(2, 1, 8)), 3, axis=2) + luck - luck.mean(2, keepdims=True)
    found = compare_scores(base, new, clusters=np.repeat(list("abcdefgh"), 3))
    wanted = stats.ttest_rel(*(side.mean(0).reshape(8, 3).mean(1) for side in (new, base)))
    assert (found.low, found.high) == pytest.approx(wanted.confidence_interval())
    assert "24 tasks in 8 clusters" in str(found)


def test_relatives_keep_their_weight_and_cost_power():
    base, new = draw(0.1, task_by_task=1, sizes=(15, 5), kinship=0.8)
    labels = np.repeat(np.arange(20), [15, 5] * 10)
    plain, found = (compare_scores(base, new, clusters=each, gain=0.1) for each in (None, labels))
    assert found.delta == pytest.approx(plain.delta)
    assert found.detectable > 1.5 * plain.detectable
    assert found.needed[0].tasks > 2 * plain.needed[0].tasks
    assert estimate(base, clusters=labels).low < estimate(base).low - 0.03


def test_five_clusters_prove_nothing_and_an_unlabelled_task_stands_alone():
    sides, labels = (np.zeros((5, 50)), np.ones((5, 50))), [*range(5)] * 10
    found = compare_scores(*sides, clusters=labels)
    assert (found.verdict, found.noise_band) == ("inconclusive", None)
    assert "at least 6 clusters" in found.notes[0]
    assert compare_scores(*sides, clusters=[None, None, np.nan, np.nan, *labels[4:]]).clusters == 9


@pytest.mark.parametrize("clusters", [[1], "ab", 2, [[1], [2]], {"a": 1, "b": 1}])
def test_bad_labels_are_named(clusters):
    with pytest.raises(InputError, match="a label, such as a name, for each of the 2 tasks"):
        compare_scores([[0, 1]], [[0, 1]], clusters=clusters)
