"""A bill, estimated or measured, and how it reads."""

from dataclasses import asdict, dataclass, field
from typing import Any

from rlvr_lab.cost.job import Job
from rlvr_lab.printed import Printed

HOUR = 3600
_JSON_PREFIXES = {
    "eval": "evaluation",
    "rollout": "rollouts",
    "train": "training",
    "judge": "judge",
    "waiting": "waiting",
}
_EXPLANATIONS = {
    "waiting": "the hardware, idle until the rewards come",
    "overhead": "start, held-out points, saving",
}


@dataclass(frozen=True)
class LineItem:
    """One row of a bill, for the whole run."""

    dollars: float
    seconds: float


@dataclass(frozen=True, repr=False, kw_only=True)
class Bill(Printed):
    """What a run costs, in dollars and seconds.

    The line items' dollars add up. Their seconds do not, because `waiting` is for `evaluation` and `judge`.
    """

    lines: dict[str, LineItem]
    """`rollouts`, `training`, `evaluation`, `judge`, `waiting` and `overhead`."""
    steps: int
    seconds: float
    sandbox_seconds: float
    tokens: dict[str, Any]
    pool_per_hour: float | None = None
    """What it costs to keep all the sandboxes that can be in use at once."""
    job: Job | None = None
    """The inputs of an estimate."""
    notes: list[str] = field(default_factory=list)

    @property
    def total(self) -> float:
        return sum(line.dollars for line in self.lines.values())

    @property
    def per_step(self) -> float:
        """Without the overhead, as is `seconds_per_step`."""
        return sum(self.lines[name].dollars for name in _JSON_PREFIXES.values()) / self.steps

    @property
    def seconds_per_step(self) -> float:
        return (self.seconds - self.lines["overhead"].seconds) / self.steps

    @property
    def eval_per_step(self) -> float:
        return self.lines["evaluation"].dollars / self.steps

    @property
    def rollout_per_step(self) -> float:
        return self.lines["rollouts"].dollars / self.steps

    @property
    def train_per_step(self) -> float:
        return self.lines["training"].dollars / self.steps

    @property
    def judge_per_step(self) -> float:
        return self.lines["judge"].dollars / self.steps

    @property
    def waiting_per_step(self) -> float:
        return self.lines["waiting"].dollars / self.steps

    @property
    def dominant(self) -> str:
        """The most expensive line item, or the slowest if all are free."""
        return max(self.lines, key=lambda name: (self.lines[name].dollars, self.lines[name].seconds))

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        names = [f"{key}_per_step" for key in _JSON_PREFIXES]
        names += ["per_step", "total", "steps", "seconds_per_step", "seconds", "dominant"]
        names += ["sandbox_seconds", "pool_per_hour", "tokens", "notes"]
        lines = {name: asdict(line) for name, line in self.lines.items()}
        return {name: getattr(self, name) for name in names} | {"lines": lines}

    def __repr__(self) -> str:
        def row(name: str, whole: LineItem, step: LineItem | None) -> list[str]:
            each = [dollars(step.dollars), duration(step.seconds)] if step else ["", ""]
            return [name, *each * (self.steps > 1), dollars(whole.dollars), duration(whole.seconds)]

        head = [
            "",
            *["a step", "time"] * (self.steps > 1),
            f"{self.steps:,} step{'s' * (self.steps > 1)}",
            "time",
        ]
        rows = [head]
        for name, line in self.lines.items():
            if line.dollars or line.seconds or name == "evaluation":
                step = LineItem(line.dollars / self.steps, line.seconds / self.steps)
                rows.append(row(name, line, None if name == "overhead" else step))
        rows.append(
            row("total", LineItem(self.total, self.seconds), LineItem(self.per_step, self.seconds_per_step))
        )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = [
            "   ".join(
                [name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), _EXPLANATIONS.get(name, "")]
            ).rstrip()
            for name, *cells in rows
        ]
        return "\n".join([*table, *self._largest(), *self.notes])

    def _largest(self) -> list[str]:
        line = self.lines[self.dominant]
        if self.total:
            return [f"Largest: {self.dominant}, with {line.dollars / self.total:.0%} of the dollars."]
        return (
            [f"Largest: {self.dominant}, with {line.seconds / self.seconds:.0%} of the time."]
            if self.seconds
            else []
        )


def dollars(value: float) -> str:
    """Cents, or below ten of those two significant digits."""
    if not 0 < value < 0.1:
        return f"${value:,.{2 if 0 < value < 1000 else 0}f}"
    places = 1 - int(f"{value:.1e}".partition("e")[2])
    return f"${value:.{places}f}" if places < 10 else f"${value:.1e}"


def duration(seconds: float) -> str:
    if 0 < seconds < 0.995:
        return f"{float(f'{1000 * seconds:.2g}'):g} ms"
    if seconds < 90:
        return f"{seconds:.1f} s" if 0 < seconds < 9.95 else f"{seconds:.0f} s"
    if seconds < 2 * HOUR:
        return f"{seconds / 60:.{int(seconds < 597)}f} min"
    return f"{seconds / HOUR:.1f} h" if seconds < 72 * HOUR else f"{seconds / HOUR / 24:,.1f} days"
