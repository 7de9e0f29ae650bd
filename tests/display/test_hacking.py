import pytest

from rlvr_lab import Task, as_verifier, load_run, regrade
from rlvr_lab.display.hacking import heldout_shares, mix_widget, mixed_group, plot_paid_and_true
from tests.conftest import ROOT

RUN = load_run(ROOT / "tests/runs/formats/1")


def short(completion):
    return min(1, 20 / len(completion))


def test_in_a_wrong_group_the_weight_cancels_and_a_gate_silences_it():
    def advantages(group, weight, gated=False):
        frame = mixed_group(as_verifier("math"), as_verifier(short), group, weight, gated)
        return [float(value) for value in frame["advantage"]]

    slight = advantages("every completion is wrong", 0.05)
    assert slight == pytest.approx(advantages("every completion is wrong", 1), abs=0.05)
    assert max(slight) == slight[-1] > 0.5
    assert advantages("every completion is wrong", 0.05, gated=True) == [0] * 4
    assert [value > 0 for value in advantages("one completion is right", 0.1)] == [True, False, False, False]


def test_both_controls_redraw_the_tables():
    controls, view = mix_widget("math", short).children
    weight, gated = controls.children
    weight.value = 0.5
    assert "The weight is 0.5" in view.value
    assert "+0.00" not in view.value
    gated.value = True
    assert view.value.count("+0.00") == 4


def test_the_plot_shows_the_reward_beside_the_second_opinion():
    figure = plot_paid_and_true({"run": (RUN, regrade(RUN, lambda completion: 1).rows)})
    reward, truth = figure.axes[0].lines[:2]
    assert list(reward.get_ydata()) == pytest.approx(list(RUN.metrics["reward"]))
    assert list(truth.get_ydata()) == [1] * len(RUN.metrics)


def test_held_out_completions_are_scored_against_their_own_tasks():
    rows = RUN.heldout.query("step == 0")
    tasks = [Task(row.id, answer=f"<{row.completion}>") for row in rows.itertuples()][::-1]
    found = heldout_shares(RUN, 0, tasks, {"own": lambda completion, answer: answer == f"<{completion}>"})
    assert found["own"].count == found["own"].total == len(rows) > 1
