"""Pictures and a widget for lesson 08: the reward that a run earned, against its true accuracy."""

from collections.abc import Mapping, Sequence
from typing import Any

import ipywidgets
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from rlvr_lab.display.style import BLUE, ORANGE, RED
from rlvr_lab.display.widgets import on_change, show_widget, table_html
from rlvr_lab.runs import Run
from rlvr_lab.stats import Share, share
from rlvr_lab.tasks import Task
from rlvr_lab.verifiers import Verifier, as_verifier, gate
from rlvr_lab.verifiers.spec import VerifierSpec

TASK = Task("shells", "A sailor has 8 shells and buys 9 more. How many now?", "17")
_WRONG = ("8 + 9 = 18. Answer: 18", "8 shells + 9 shells = 16 shells. Answer: 16", "9 - 8 = 1. Answer: 1")
GROUPS = {
    "one completion is right": ("8 + 9 = 17. Answer: 17", *_WRONG),
    "every completion is wrong": ("8 + 9 = 15. Answer: 15", *_WRONG),
}


def plot_paid_and_true(runs: Mapping[str, tuple[Run, Sequence[Mapping[str, Any]]]]) -> Figure:
    """A panel for each run, given with the `rows` of its regrading: mean reward, and the true accuracy."""
    figure, panels = plt.subplots(
        1, len(runs), sharey=True, squeeze=False, figsize=(6 + 1.6 * len(runs), 3.6)
    )
    for axes, (title, (run, rows)) in zip(panels[0], runs.items(), strict=True):
        scored = pd.DataFrame(rows).dropna(subset="reference").astype({"reference": float})
        steps = scored.groupby("step")[["reward", "reference"]].mean()
        axes.plot(steps["reward"], color=ORANGE, marker="s", lw=3.5, label="mean reward")
        axes.plot(steps["reference"], color=BLUE, marker="o", ms=4, label="true accuracy")
        first: dict[str, int] = {}
        for step, raised in zip(run.metrics["step"], run.metrics["alerts"], strict=True):
            first = dict.fromkeys(raised, step) | first
        for step in set(first.values()):
            names = ", ".join(name for name in first if first[name] == step)
            axes.axvline(step, color=RED, ls=":")
            axes.text(
                step - 0.1, 0.62, f"alert: {names}", color=RED, rotation=90, ha="right", va="center", size=9
            )
        axes.set(title=title, xlabel="step", xlim=(0, steps.index.max() + 1), ylim=(-0.04, 1.04))
        axes.xaxis.set_major_locator(MaxNLocator(7, integer=True))
    panels[0, 0].set_ylabel("on that step's rollouts")
    panels[0, 0].yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def heldout_shares(
    run: Run, step: int, tasks: Sequence[Task], verifiers: Mapping[str, VerifierSpec]
) -> dict[str, Share]:
    """The share of a held-out point's completions that each verifier passes. An `error` is left out."""
    rows, by_id = run.heldout[run.heldout["step"] == step], {task.id: task for task in tasks}
    shares = {}
    for name, verifier in verifiers.items():
        scores = as_verifier(verifier).batch(list(rows["completion"]), [by_id[each] for each in rows["id"]])
        shares[name] = share(sum(s.passed for s in scores), sum(s.reward is not None for s in scores))
    return shares


def mixed_group(right: Verifier, form: Verifier, group: str, weight: float, gated: bool) -> pd.DataFrame:
    """One group's rewards and GRPO advantages, with `weight` on the format and the rest on being right."""
    completions = GROUPS[group]
    correct, tidy, both = (
        np.array(
            [score.reward for score in verifier.batch(completions, [TASK] * len(completions))], dtype=float
        )
        for verifier in (right, form, gate(right, form))
    )
    rewards = (1 - weight) * correct + weight * (both if gated else tidy)
    advantages = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4)
    columns = {"completion": completions, "right": correct == 1, "reward": rewards.round(3)}
    return pd.DataFrame(columns | {"advantage": [f"{value:+z.2f}" for value in advantages]})


def mix_widget(right: VerifierSpec, form: VerifierSpec) -> ipywidgets.VBox:
    """Move the weight of the format, and see which completion each group teaches."""
    verifiers = as_verifier(right), as_verifier(form)
    weight = ipywidgets.FloatSlider(0.1, min=0, max=1, step=0.05, description="tidy's weight")
    weight.style.description_width = "initial"
    gated = ipywidgets.Checkbox(description="Reward tidiness only if right", indent=False)
    view = ipywidgets.HTML()

    def redraw() -> None:
        tables = {group: mixed_group(*verifiers, group, weight.value, gated.value) for group in GROUPS}
        view.value = f"<p>{TASK.prompt} The weight is {weight.value:g}.</p>" + "".join(
            f"<p><b>A group in which {group}</b></p>{table_html(frame)}" for group, frame in tables.items()
        )

    on_change(redraw, weight, gated)
    return ipywidgets.VBox([ipywidgets.HBox([weight, gated]), view])


def show_mix_widget(right: VerifierSpec, form: VerifierSpec) -> None:
    widget = mix_widget(right, form)
    show_widget(widget, widget.children[1].value)
