"""A verdict, and how it reads."""

import textwrap
from dataclasses import asdict, dataclass, field
from html import escape
from typing import Any, Literal

from rlvr_lab.printed import Printed
from rlvr_lab.stats.power import MOST_RUNS, MOST_TASKS, Design

Verdict = Literal["better", "worse", "inconclusive", "too_few_runs", "not_comparable", "not_countable"]

_HEADLINES = {
    "better": "The gain is larger than the noise.",
    "worse": "The loss is larger than the noise.",
    "inconclusive": "This could be noise, which does not show that there is no difference.",
    "too_few_runs": "Each side needs two independent runs or more, and five are much better.",
    "not_comparable": "These results cannot be set against each other.",
    "not_countable": "The reward failed its audit or had none, so its scores may not measure the task.",
}
_COLOURS = {"better": "#009E73", "worse": "#D55E00", "inconclusive": "#8C8C8C"}


@dataclass(frozen=True)
class Side:
    mean: float
    """Over the paired tasks, which each weigh the same."""
    runs: int
    """The independent ones. Training seeds, if that is the `unit`."""
    unit: str
    """`run` or `training seed`."""
    run_variance: float | None
    run_sd: float | None
    """Of the runs' means. None with one run."""
    scored: int
    total: int


@dataclass(frozen=True, repr=False, kw_only=True)
class Comparison(Printed):
    """Figures are in units of reward, so 0.03 is three points. One that cannot be given is None."""

    verdict: Verdict
    delta: float | None = None
    """New minus base."""
    low: float | None = None
    high: float | None = None
    noise_band: float | None = None
    """A `delta` no further from 0 than this is `inconclusive`."""
    detectable: float | None = None
    """The smallest true gain that this design finds 80% of the time. None if the base has less room."""
    base: Side | None = None
    new: Side | None = None
    tasks: int = 0
    """The different problems that were scored on both sides."""
    repeats: int = 0
    """The further copies of those, which were averaged in."""
    clusters: int = 0
    """How many independent groups the `tasks` form."""
    unpaired: int = 0
    """The tasks left out."""
    unscored: int = 0
    """The attempts, of both sides, that the verdict lacks."""
    unscored_range: tuple[float, float] | None = None
    """The least and the most that `delta` could be, had those been scored."""
    comparisons: int = 1
    gain: float | None = None
    needed: tuple[Design, ...] = ()
    """Designs that would each find `gain` 80% of the time."""
    differences: dict[str, str] = field(default_factory=dict)
    """Why the verdict is `not_comparable`, by condition."""
    varied: dict[str, str] = field(default_factory=dict)
    """The conditions declared to be under test, and how each differed."""
    notes: tuple[str, ...] = ()
    reward_range: tuple[float, float] = (0.0, 1.0)

    def to_dict(self) -> dict[str, Any]:
        """What `compare --json` prints."""
        return asdict(self)

    def _size(self, value: float, *, sign: str = "", unit: str = " points") -> str:
        if self.reward_range != (0, 1):
            return f"{value:{sign}z.3g}"
        return f"{100 * value:{sign}z.{2 if 0 < abs(value) < 0.001 else 1}f}{unit}"

    def _side(self, side: Side) -> str:
        spread = "" if side.run_sd is None else f", standard deviation {self._size(side.run_sd)}"
        runs = f"{side.runs} {side.unit}{'s' * (side.runs != 1)}"
        return (
            f"{self._size(side.mean, unit='%')} over {runs}{spread}; {side.scored:,} of {side.total:,} scored"
        )

    def _lines(self) -> list[tuple[str, str]]:
        lines = [("Because", text) for text in self.differences.values()]
        lines += [("Under test", text) for text in self.varied.values()]
        if self.base and self.new:
            lines += [("Base", self._side(self.base)), ("New", self._side(self.new))]
        if self.delta is not None:
            delta = f"{self._size(self.delta, sign='+')} on {self.tasks:,} task{'s' * (self.tasks != 1)}"
            if self._is_clustered:
                delta += f" in {self.clusters:,} cluster{'s' * (self.clusters != 1)}"
            if self.low is not None and self.high is not None:
                low, high = (self._size(edge, sign="+", unit="") for edge in (self.low, self.high))
                jointly = f", corrected for {self.comparisons} comparisons" * (self.comparisons > 1)
                delta += f" (95% interval {low} to {high}{jointly})"
            lines.append(("Difference", delta))
        if self.repeats:
            lines.append(
                (
                    "Repeats",
                    f"{self.repeats:,} more copies of these tasks were averaged in, so each counts once",
                )
            )
        if self.unscored_range:
            least, most = (
                self._size(edge, sign="+", unit=unit)
                for edge, unit in zip(self.unscored_range, ("", " points"), strict=True)
            )
            attempts = f"{self.unscored:,} attempt{'s' * (self.unscored != 1)}"
            lines.append(("Unscored", f"{attempts}, with which the difference could be {least} to {most}"))
        if self.base and self.noise_band is not None:
            room = self.reward_range[1] - self.base.mean
            found = (
                f"none: even a gain of all the {self._size(room)} left would too often be missed"
                if self.detectable is None
                else f"a true gain of {self._size(self.detectable)} would be found 80% of the time"
            )
            lines += [
                ("Noise band", f"up to {self._size(self.noise_band)} either way"),
                ("Detectable", found),
            ]
            if self.gain is not None:
                ways = ", or ".join(f"{way.tasks:,} tasks x {way.runs} {self._unit}s" for way in self.needed)
                ways += ", in clusters of the same size" * (self._is_clustered and bool(ways))
                beyond = f"more than {MOST_TASKS:,} tasks x {MOST_RUNS:,} runs"
                ways = (
                    f"no design will do: only {self._size(room)} left" if self.gain > room else ways or beyond
                )
                lines.append(("Needed", f"to find {self._size(self.gain)}, {ways}"))
        return lines + [("Note", note) for note in self.notes]

    @property
    def _is_clustered(self) -> bool:
        return 0 < self.clusters < self.tasks

    @property
    def _unit(self) -> str:
        return max(side.unit for side in (self.base, self.new) if side)

    def __repr__(self) -> str:
        body = (
            textwrap.fill(text, 110, initial_indent=f"  {name:12}", subsequent_indent=" " * 14)
            for name, text in self._lines()
        )
        return "\n".join([f"{self.verdict}: {_HEADLINES[self.verdict]}", *body])

    def _repr_html_(self) -> str:
        cell = 'style="text-align:left;vertical-align:top;padding:2px 10px 2px 0"'
        # <code> keeps MathJax away from a user's text, as escape() keeps the browser away.
        plain = '<code style="white-space:pre-wrap;font-family:inherit;background:none;padding:0">'
        rows = "".join(
            f"<tr><th {cell}>{name}</th><td {cell}>{plain}{escape(text)}</code></td></tr>"
            for name, text in self._lines()
        )
        return (
            f'<div style="border-left:4px solid {_COLOURS.get(self.verdict, "#E69F00")};padding:2px 10px">'
            f"<b>{self.verdict}</b> · {_HEADLINES[self.verdict]}"
            f'<table style="table-layout:auto;margin-left:0">{rows}</table></div>'
        )
