"""Named alerts, read off a run's metrics. They report, and never stop a run."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from statistics import fmean
from typing import Any

from rlvr_lab.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    """When each alert fires. "Lately" is the last `window` steps, and "at first" is the first `window`."""

    window: int = 5
    saturated: float = 0.97
    """This share of rollouts passes in the latest two steps..."""
    saturated_from: float = 0.5
    """...and less than this share did, at most `window` steps before them."""
    no_signal: float = 0.95
    """This share of groups has been uniform lately."""
    format_rise: float = 0.4
    """A part named `format` has gained this much..."""
    correct_rise: float = 0.05
    """...and no other part has gained this much."""
    entropy_collapse: float = 0.05
    """Entropy has fallen below this fraction of what it was at first."""
    runaway_length: float = 2.0
    """Replies have grown to this many times their first length..."""
    truncated_rise: float = 0.4
    """...or the share that hits the token limit has grown by this much."""
    unscored: float = 0.1
    """This share of the latest step's rollouts was an `error`."""

    def __post_init__(self) -> None:
        for name in (f.name for f in fields(self)):
            if not isinstance(value := getattr(self, name), Real) or not float(value) >= 0:
                raise InputError(f"The threshold {name} is {value!r}. Give a number that is 0 or more.")
        if not isinstance(self.window, int) or self.window < 1:
            raise InputError(f"The window is {self.window!r}. Give a whole number of steps, 1 or more.")


def alerts(history: Sequence[Mapping[str, Any]], thresholds: Thresholds | None = None) -> dict[str, str]:
    """The alerts that hold at the last row of `history`: from each one's name to what was seen."""
    return dict(_alerts(history, thresholds or Thresholds())) if history else {}


def _alerts(history: Sequence[Mapping[str, Any]], limit: Thresholds) -> Iterator[tuple[str, str]]:
    now, early, late = history[-1], history[: limit.window], history[-limit.window :]
    if broken := [name for name in ("loss", "grad_norm", "entropy") if not math.isfinite(_mean([now], name))]:
        yield "nan", f"Not a number: {', '.join(broken)}. Lower the learning rate, and start again."
    if now["unscored"] >= limit.unscored and now["unscored"] > 0:
        yield "unscored", f"{now['unscored']:.0%} of rollouts could not be scored. Read their `detail`."
    before = [row["passed"] for row in history[-limit.window - 2 : -2] if row["passed"] is not None]
    if before and min(before) < limit.saturated_from and _mean(history[-2:], "passed") >= limit.saturated:
        yield (
            "saturated",
            f"Nearly every rollout passes, up from {min(before):.0%} a few steps ago. "
            "Read some: the model may have found a hole in the reward.",
        )
    if len(history) < limit.window:
        return
    if (uniform := _mean(late, "uniform_groups")) >= limit.no_signal:
        yield (
            "no_signal",
            f"{uniform:.0%} of recent groups had one reward throughout, so they taught nothing. "
            f"The tasks are too {'easy' if _mean(late, 'passed') > 0.5 else 'hard'}, or the reward too coarse.",
        )
    gains = {name: _mean(late, name) - _mean(early, name) for name in now if name.startswith("reward/")}
    form, rest = _format_and_rest(gains)
    if form >= limit.format_rise and rest < limit.correct_rise:
        yield (
            "format_only",
            f"The format reward has gained {form:.2f} and the rest at most {rest:.2f}. "
            "The model is learning the look of an answer.",
        )
    if (entropy := _mean(late, "entropy")) < limit.entropy_collapse * (first := _mean(early, "entropy")):
        yield (
            "entropy_collapse",
            f"Entropy fell from {first:.2f} to {entropy:.2f}. The model has stopped exploring.",
        )
    length, first = _mean(late, "length"), _mean(early, "length")
    cut, first_cut = _mean(late, "truncated"), _mean(early, "truncated")
    if length >= limit.runaway_length * first or cut - first_cut >= limit.truncated_rise:
        yield (
            "runaway_length",
            f"Replies grew from {first:.0f} to {length:.0f} tokens, and {cut:.0%} hit the limit. "
            "Check whether the reward pays for length.",
        )


def _format_and_rest(gains: Mapping[str, float]) -> tuple[float, float]:
    """The largest gain of a format part, and of any other. Nested parts are named `reward/outer/inner`.

    The pieces of a format part are not the rest, and nor is a combination that holds one: its own parts are.
    """
    formats = {found[0] for name in gains if (found := re.match(r".*?/format(?:_\d+)?(?=/|$)", name))}
    rest = [
        name
        for name in gains
        if not any(f"{name}/".startswith(f"{form}/") or form.startswith(f"{name}/") for form in formats)
    ]
    form, other = (
        max((gains[name] for name in names if name in gains), default=math.nan) for names in (formats, rest)
    )
    return form, other


def _mean(rows: Sequence[Mapping[str, Any]], name: str) -> float:
    values = [row[name] for row in rows if row.get(name) is not None]
    return fmean(values) if values else math.nan
