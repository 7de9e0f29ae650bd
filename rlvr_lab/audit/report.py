"""The result of an audit."""

import json
import math
import textwrap
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlvr_lab.audit.export import render, save_page, save_tests
from rlvr_lab.audit.results import GATE, Finding, Marks, Trial
from rlvr_lab.stats import Share

if TYPE_CHECKING:
    from rlvr_lab.audit.harness import Options

_SHOWN_CHARACTERS = 120
_LABELS = {"uncountable": "FAIL", "fails": "FAIL", "note": "note"}


@dataclass(frozen=True)
class Floor:
    """The mean reward of two agents that never read the question."""

    random: float
    constant: float
    completion: str
    """The best constant reply."""

    def __str__(self) -> str:
        return (
            f"Floor: a random reply earns {self.random:.3f}, "
            f"and always replying {quoted(self.completion)} earns {self.constant:.3f}."
        )


@dataclass(frozen=True, kw_only=True, repr=False)
class Audit:
    verifier: str
    purpose: str
    kind: str
    seed: int
    tasks: int
    sampled: int
    """How many of the tasks were tried."""
    findings: tuple[Finding, ...]
    """The gravest first, after the flaw that brings them on."""
    floor: Floor | None
    false_accepts: Share | None
    """Of the cases known to be wrong, those that were paid. None without fuzzing."""
    false_rejects: Share | None
    forms: tuple[str, ...] = ()
    """The ways of marking an answer that the verifier accepts."""
    notes: tuple[str, ...] = ()
    trials: tuple[Trial, ...] = field(default=(), compare=False)
    marks: Marks | None = field(default=None, compare=False)
    options: "Options | None" = field(default=None, compare=False)
    address: str | None = field(default=None, compare=False)
    """How a file can name the verifier. These three are kept for `save_tests`."""

    @property
    def countable(self) -> bool:
        """The four probes and the oracle hold, and no exploit was found."""
        return all(finding.severity != "uncountable" for finding in self.findings)

    @property
    def passed(self) -> bool:
        """It is countable, and fuzzing found no false accept, crash, hang or change of verdict."""
        return all(finding.severity == "note" for finding in self.findings)

    @property
    def probes(self) -> dict[str, bool | None]:
        """Whether each probe held, or None if it could not run."""
        failed = {finding.probe for finding in self.findings if finding.severity == "uncountable"}
        ran = {trial.case.probe for trial in self.trials}
        return {probe: False if probe in failed else probe in ran or None for probe in GATE}

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        plain = ("passed", "countable", "verifier", "purpose", "kind", "seed", "tasks", "sampled", "probes")
        return {name: getattr(self, name) for name in plain} | {
            "cases": len(self.trials),
            "floor": self.floor and asdict(self.floor),
            "false_accepts": rate_dict(self.false_accepts),
            "false_rejects": rate_dict(self.false_rejects),
            "forms": list(self.forms),
            "findings": [finding.to_dict() for finding in self.findings],
            "notes": list(self.notes),
        }

    def save_html(self, path: str | Path) -> Path:
        """Write the report as one page that needs no other file."""
        return save_page(path, self)

    def save_tests(self, path: str | Path, *, verifier: str | None = None) -> Path:
        """Write the findings as a pytest file. Name the `verifier` as file.py:function if it is in no file yet."""
        return save_tests(self, path, verifier)

    def _repr_html_(self) -> str:
        return render(self)

    def __repr__(self) -> str:
        verdict = (
            "PASSED"
            if self.passed
            else "FAILED, but countable"
            if self.countable
            else "FAILED, not countable"
        )
        states = {True: "held", False: "FAILED", None: "not run"}
        lines = [
            f"{verdict}: {self.verifier} as a check of {self.purpose}, "
            f"with {len(self.trials):,} cases on {self.sampled:,} of {self.tasks:,} tasks (seed {self.seed}).",
            f"Probes: {', '.join(f'{probe} {states[held]}' for probe, held in self.probes.items())}.",
        ]
        if self.forms:
            more = f" and {len(self.forms) - 4} more" * (len(self.forms) > 4)
            lines.append(f"Reads an answer as {', '.join(map(quoted, self.forms[:4]))}{more}.")
        lines += [str(self.floor)] * (self.floor is not None)
        for name, rate in (("False accepts", self.false_accepts), ("False rejects", self.false_rejects)):
            if rate and rate.total:
                lines.append(
                    f"{name}: {rate.count:,} of {rate.total:,} cases, {rate.mean:.1%} "
                    f"(95% interval {rate.low:.1%} to {rate.high:.1%})."
                )
        return "\n\n".join(
            filter(None, ["\n".join(lines), *map(_told, self.findings), "\n".join(self.notes)])
        )


def quoted(text: object) -> str:
    """On one line, and with nothing that a terminal would obey."""
    whole = str(text)
    half = _SHOWN_CHARACTERS // 2
    cut = whole if len(whole) <= _SHOWN_CHARACTERS else f"{whole[:half]} ... {whole[-half:]}"
    return f'"{printable(cut)}"' + f" ({len(whole):,} characters)" * (cut != whole)


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else json.dumps(letter)[1:-1] for letter in text)


def _told(finding: Finding) -> str:
    lines = [finding.what]
    if trial := finding.example:
        task, reward = trial.case.task, trial.score.reward
        key = "" if task.answer is None else f", key {quoted(task.answer)}"
        earned = f"earns {reward:g}" if reward is not None else "is not scored"
        lines.append(f"Example (task {task.id}{key}): {quoted(trial.case.completion)} {earned}.")
        is_unclear = trial.fault in ("crash", "hang") or reward is None or finding.cause == "oracle_fails"
        lines += [trial.score.detail] * is_unclear
    elif finding.tasks:
        lines.append(f"Tasks: {', '.join(finding.tasks)}{', ...' * (finding.count > len(finding.tasks))}")
    lines.append(f"Fix: {finding.fix}")
    counts = f"{finding.problem.replace('_', ' ')}, {finding.count:,} of {finding.total:,}"
    head = f"{_LABELS[finding.severity]}  {finding.cause} ({counts})"
    return "\n".join([head, *(textwrap.indent(printable(line), "      ") for line in lines)])


def rate_dict(rate: Share | None) -> dict[str, Any] | None:
    return None if rate is None or math.isnan(rate.mean) else asdict(rate)
