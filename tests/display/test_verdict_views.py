import re

import numpy as np
import pytest

from rlvr_lab import compare, compare_scores
from rlvr_lab.display.power_explorer import power_explorer, power_figure
from rlvr_lab.display.recorded import recorded
from rlvr_lab.display.verdicts import (
    even_odds,
    plot_attempts,
    plot_denominators,
    plot_false_claims,
    plot_verdicts,
)


@pytest.mark.full
def test_each_slider_redraws_the_picture():
    controls, image = power_explorer().children
    pictures = {image.value}
    for slider, value in zip(controls.children, (30, 2, 20, 5), strict=True):
        slider.value = value
        pictures.add(image.value)
    assert len(pictures) == 5


def test_power_rises_with_tasks_and_falls_with_a_shift():
    def found(**changes):
        figure = power_figure(**{"tasks": 30, "runs": 5, "gain": 7, "shift": 0} | changes)
        assert sum(bar.get_height() for bar in figure.axes[0].patches) == 300
        return int(re.search(r"(\d+)%", figure.axes[0].get_title("left") + figure.axes[0].get_title())[1])

    assert found() + 30 < found(tasks=200) > found(tasks=200, shift=5) + 30


def test_a_shift_in_points_is_the_standard_deviation_of_whole_runs():
    [runs], _ = even_odds(3).draw(np.random.default_rng(0), tasks=5000, runs=(400, 1))
    assert runs.mean(1).std() == pytest.approx(0.03, rel=0.1)


def test_only_the_test_that_ignores_runs_is_fooled_by_a_shift():
    naive, ours = plot_false_claims([0, 5], tasks=300, runs=5, times=400).axes[0].containers
    assert naive.lines[0].get_ydata()[1] > 0.2 > 0.08 > max(ours.lines[0].get_ydata())


def test_pictures_show_the_figures_that_they_are_given():
    scores = np.array([[1, 0, 0, 1, 0, 0], [0, 0, np.nan, 1, 0, 0]])
    assert [bar.get_width() for bar in plot_attempts(scores).axes[1].patches] == pytest.approx([1 / 3, 0.2])

    found = compare_scores(np.zeros((3, 30)), np.ones((3, 30)))
    axes = plot_verdicts({"many": found, "one": compare_scores([0], [1])}).axes[0]
    assert list(axes.lines[0].get_xdata()) == [100 * found.low, 100 * found.high]
    assert [text.get_text() for text in axes.texts] == ["better", "too_few_runs"]

    bars = plot_denominators({"a": (1, 4), "b": (0, 0)}, honest=["a"]).axes[0].patches
    assert [bar.get_width() for bar in bars] == [0.25, 0]


def test_the_recorded_evaluations_verify_and_say_what_the_lesson_says():
    folder = recorded("seeds")
    method = compare(folder / "base", sorted(folder.glob("seed*")))
    assert (method.verdict, method.new.unit, method.new.runs) == ("better", "training seed", 3)
    assert not re.search(r'"/\w', "".join(file.read_text() for file in folder.glob("*/run.json")))
