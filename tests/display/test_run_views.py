import json
import shutil
from pathlib import Path

import pytest

from rlvr_lab import load_run
from rlvr_lab.display import dashboard
from rlvr_lab.display.accuracy import plot_accuracy
from rlvr_lab.display.dashboard import Dashboard, plot_run, status_html
from rlvr_lab.display.rollouts import rollout_browser
from rlvr_lab.display.widgets import as_text, png
from rlvr_lab.stats import share
from tests.training.tiny_runs import tiny_run

pytestmark = pytest.mark.filterwarnings("error:constrained_layout not applied")

FOLDER = Path(__file__).parents[1] / "runs/formats/1"


def test_the_reward_panel_shows_every_rollout_the_mean_and_the_held_out_points():
    run = load_run(FOLDER)
    figure = plot_run(run)
    axes = figure.axes[0]
    dots = axes.collections[0]
    counts = run.rollouts.assign(reward=run.rollouts["reward"].round(2)).groupby(["step", "reward"]).size()
    areas = dict(zip(map(tuple, dots.get_offsets().tolist()), dots.get_sizes(), strict=True))
    assert {point: area / sum(areas.values()) for point, area in areas.items()} == pytest.approx(
        (counts / counts.sum()).to_dict()
    )
    mean, heldout = axes.lines[:2]
    assert list(mean.get_ydata()) == list(run.metrics["reward"])
    assert list(heldout.get_ydata()) == pytest.approx(list(run.heldout.groupby("step")["reward"].mean()))
    assert png(figure).startswith(b"\x89PNG")


def test_the_live_dashboard_redraws_in_place_and_ends_on_the_last_step(tmp_path, tiny_model, monkeypatch):
    class Handle(list):
        update = list.append

    handles = []
    monkeypatch.setattr(dashboard, "_QUICK_SECONDS", 600)  # However busy the machine is.
    monkeypatch.setattr(
        dashboard, "display", lambda shown, **_: handles.append(Handle([shown])) or handles[-1]
    )
    run = tiny_run(tmp_path, tiny_model, verifier=lambda completion: 0, steps=5, watch=Dashboard())
    status, pictures = handles
    assert [f"Step {n} of 5" in shown.data for n, shown in enumerate(status)] == [True] * 6
    assert "CANNOT LEARN" in status[0].data
    assert "Alert no_signal, from step 5" in status[-1].data
    assert pictures[-1].data == png(plot_run(run)) != pictures[0].data


def test_the_browser_follows_its_sliders_and_a_completion_stays_text(tmp_path):
    folder = shutil.copytree(FOLDER, tmp_path / "run")
    rows = [json.loads(line) for line in (folder / "rollouts.jsonl").read_text().splitlines()]
    rows[-1] |= {"completion": "<script>alert(1)</script>", "truncated": False}
    (folder / "rollouts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    browser = rollout_browser(load_run(folder))
    (step, group), view = browser.children[0].children, browser.children[1]
    assert as_text(rows[0]["prompt"]) in view.value
    assert "alert(1)" not in view.value
    step.value, group.value = step.max, group.max
    assert "&lt;script&gt;alert(1)" in view.value
    assert "<script>" not in view.value + status_html(load_run(folder))


def test_accuracy_bars_are_the_shares_even_at_the_ends_of_the_scale():
    results = {
        "a $": {"strict": share(0, 9), "lenient": share(3, 9)},
        "b": {"strict": share(9, 9), "lenient": share(9, 9)},
    }
    figure = plot_accuracy(results)
    assert [bar.get_width() for bar in figure.axes[0].patches] == pytest.approx([0, 1, 1 / 3, 1])
    assert png(figure).startswith(b"\x89PNG")


def test_dozens_of_parts_with_long_names_still_fit():
    run = load_run(FOLDER)
    for number in range(25):
        run.metrics[f"reward/length_constraints:number_of_sentences_{number}"] = 0.5
    figure = plot_run(run)
    [parts] = [axes for axes in figure.axes if "commonest parts" in axes.get_title("left") + axes.get_title()]
    png(figure)
    assert len(parts.get_legend().get_texts()) == 7
    assert parts.get_legend().get_window_extent().x1 <= figure.bbox.x1
