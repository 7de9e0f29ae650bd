"""Pictures for lesson 09. A trial is given as its ATIF trajectory, whose `extra` holds the score and the times."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from IPython.display import HTML
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from rlvr_lab.display.style import BLUE, GREEN, GREY, PURPLE, RED, label_as_table
from rlvr_lab.display.trajectory import PHASES
from rlvr_lab.display.widgets import as_text, callout

Trials = Mapping[str, Sequence[Mapping[str, Any]]]
"""From an agent's name to its trajectories."""
_MARKS = {"passed": ("o", GREEN), "did not pass": ("x", RED), "unscored": ("s", PURPLE)}


def plot_trials(trials: Trials) -> Figure:
    """A mark for each trial: tasks down the side, agents along the top."""
    frame = pd.DataFrame([{"agent": name} | each["extra"] for name, its in trials.items() for each in its])
    frame["outcome"] = frame["status"].map({"pass": "passed", "error": "unscored"}).fillna("did not pass")
    tasks, agents = list(frame["task"].unique()), list(trials)
    figure, axes = plt.subplots(figsize=(3.4 + 1.3 * len(agents), 1.1 + 0.25 * len(tasks)))
    gap = min(0.16, 0.8 / frame.groupby(["agent", "task"]).size().max())
    for (agent, task), rows in frame.groupby(["agent", "task"]):
        for place, outcome in enumerate(sorted(rows["outcome"], reverse=True)):
            marker, colour = _MARKS[outcome]
            x = agents.index(str(agent)) + gap * (place - (len(rows) - 1) / 2)
            axes.plot(x, tasks.index(task), marker, color=colour, markersize=7, markeredgewidth=1.6)
    axes.set_xticks(range(len(agents)), agents)
    axes.set_yticks(range(len(tasks)), tasks, parse_math=False)
    axes.set(xlim=(-0.5, len(agents) - 0.5), ylim=(len(tasks) - 0.5, -0.5))
    label_as_table(axes, rows="task", columns="agent")
    axes.grid(axis="y", alpha=0.2)
    handles = [
        Line2D([], [], marker=marker, color=colour, linestyle="", markeredgewidth=1.6, label=outcome)
        for outcome, (marker, colour) in _MARKS.items()
        if outcome in set(frame["outcome"])
    ]
    figure.legend(handles=handles, loc="outside right center", title="one trial", alignment="left")
    return figure


def plot_phases(trials: Trials) -> Figure:
    """The share of each agent's time that each phase took."""
    means = {name: pd.DataFrame([t["extra"]["seconds"] for t in its]).mean() for name, its in trials.items()}
    seconds = pd.DataFrame(means).T
    totals = seconds.sum(axis=1)
    figure, axes = plt.subplots(figsize=(7.5, 1.2 + 0.55 * len(trials)))
    labels, left = [f"{name}\n{total:.2f} s a trial" for name, total in totals.items()], 0 * totals
    for phase, (label, colour) in PHASES.items():
        shares = seconds[phase] / totals
        bars = axes.barh(labels, shares, left=left, height=0.65, color=colour, label=label, edgecolor="white")
        words = [f"{share:.0%}" * (share >= 0.06) for share in shares]
        axes.bar_label(bars, words, label_type="center", color="black" if phase == "commands" else "white")
        left += shares
    axes.set(xlabel="share of the trial's time", xlim=(0, 1))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.invert_yaxis()
    figure.legend(loc="outside upper right", ncols=len(PHASES))
    return figure


def plot_fork(prepared: str, branches: Sequence[Mapping[str, Any]]) -> Figure:
    """A tree: the `prepared` state, then what each branch `found`, the `command` that it ran and its `reward`."""
    figure, axes = plt.subplots(figsize=(7.5, 0.3 + 0.95 * len(branches)))
    look: dict[str, Any] = {"va": "center", "family": "monospace", "fontsize": 9, "parse_math": False}
    middle = (len(branches) - 1) / 2
    box = {"boxstyle": "round,pad=0.6", "facecolor": "white", "linewidth": 1.5}
    root = axes.text(0.01, middle, prepared, bbox=box | {"edgecolor": GREY}, **look)
    for row, branch in enumerate(branches):
        colour = GREEN if branch["reward"] == 1 else RED
        text = f"finds   {branch['found']}\nruns    {branch['command']}\nreward  {branch['reward']}"
        axes.text(0.4, row, text, bbox=box | {"edgecolor": colour}, **look)
        arrow = {"arrowstyle": "->", "color": GREY, "shrinkA": 9, "shrinkB": 8}
        axes.annotate("", (0.4, row), (1, 0.5), textcoords=root, arrowprops=arrow)
    axes.set(xlim=(0, 1), ylim=(len(branches) - 0.5, -0.5))
    axes.axis("off")
    return figure


def marked_tokens(pieces: Sequence[str], mask: Sequence[int]) -> HTML:
    """An episode's text, with the tokens that are trained on picked out. `pieces` holds each token's text."""
    own = f"background:{BLUE}40;border-bottom:2px solid {BLUE};font-weight:bold"
    looks = {1: own, 0: "opacity:0.7"}
    runs = (
        f'<span style="{looks[kept]}">{as_text("".join(piece for piece, _ in run))}</span>'
        for kept, run in groupby(zip(pieces, mask, strict=True), key=lambda pair: pair[1])
    )
    legend = (
        f'<span style="{own}">trained on: {sum(mask)} tokens</span> &emsp; '
        f'<span style="{looks[0]}">masked out: {len(mask) - sum(mask)} tokens</span>'
    )
    text = callout("".join(runs), GREY, "font-family:monospace;line-height:1.5;max-width:860px")
    return HTML(f"<p>{legend}</p>{text}")
