"""A verifier against a second opinion, on real replies: here a run's rollouts, and in `labels.py` your labels."""

import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from numbers import Integral
from pathlib import Path
from typing import Any

from rlvr_lab.audit.api import opened
from rlvr_lab.audit.bench import Options
from rlvr_lab.audit.kinds import choose_kind
from rlvr_lab.audit.page import render, save_page
from rlvr_lab.audit.report import quoted, rate_dict
from rlvr_lab.errors import InputError
from rlvr_lab.runs.folder import Run, as_run, read_rows
from rlvr_lab.runs.harbor.job import HarborJob
from rlvr_lab.tasks import Task, load_tasks
from rlvr_lab.verifiers import Score, Verifier
from rlvr_lab.verifiers.grading import Agreement, tally, verdict

_LISTED = 5  # Of each sort of disagreement.


@dataclass(frozen=True, repr=False, kw_only=True)
class Regrading(Agreement):
    verifier: str
    reference: str
    rows: list[dict[str, Any]]
    """Each reply with its Score, and `reference`: True, False, or None for unscored. See `disagreements`."""

    @property
    def disputed(self) -> list[dict[str, Any]]:
        """The rows on which the two disagree."""
        return [self.rows[index] for index in self.disagreements]

    @property
    def passed(self) -> bool:
        """Something was compared, and the verifier passed nothing that the reference refuses."""
        return self.agreed.total > 0 and self.false_accepts.count == 0

    def _by_sort(self) -> dict[str, list[dict[str, Any]]]:
        """The false accepts and the false rejects. Tasks take turns, so that the first few are not all alike."""
        turns = defaultdict[Any, Iterator[int]](count)
        rows = sorted(self.disputed, key=lambda row: next(turns[row["id"], row["reference"]]))
        return {
            "Falsely accepted": [row for row in rows if not row["reference"]],
            "Falsely rejected": [row for row in rows if row["reference"]],
        }

    def to_dict(self) -> dict[str, Any]:
        plain = ("passed", "verifier", "reference", "table", "kappa", "unscored", "disputed")
        rates = {
            name: rate_dict(getattr(self, name)) for name in ("agreed", "false_accepts", "false_rejects")
        }
        return rates | {name: getattr(self, name) for name in plain}

    def __repr__(self) -> str:
        lines = [f"{self.verifier}, with {self.reference} as the reference:", super().__repr__()]
        for title, rows in self._by_sort().items():
            lines += [f"\n{title}, {min(len(rows), _LISTED)} of {len(rows):,}:"] * bool(rows)
            for row in rows[:_LISTED]:
                key = "" if row["answer"] is None else f", key {quoted(row['answer'])}"
                lines.append(f"  {quoted(row['completion'])} (task {quoted(row['id'])}{key})")
        return "\n".join(lines)

    def save_html(self, path: str | Path) -> Path:
        """Write the table and the disagreements as one page that needs no other file."""
        return save_page(path, None, self)

    def _repr_html_(self) -> str:
        return render(regrading=self, most=_LISTED)


def regrade(
    run: Run | str | Path,
    verifier: Any,
    *,
    sample: int | None = None,
    seed: int = 0,
    fields: Mapping[str, str] | None = None,
    sandbox: Any = None,
    timeout: float = Options.timeout,
) -> Regrading:
    """Score a run's rollouts again, and count where its own reward departs from `verifier`. Nothing is written.

    `sample` takes so many rollouts at random, which bounds a judge's bill.
    """
    if sample is not None and (not isinstance(sample, Integral) or sample < 1):
        raise InputError(f"sample is {sample!r}. Give a number of rollouts, at least 1.")
    run = as_run(run)
    if isinstance(run, HarborJob):
        raise InputError(f"{run.path} is a Harbor job, graded on machines' files. Audit its tasks instead.")
    rows, recorded = ([row for row, _ in read_rows(run.path / f"{n}.jsonl")] for n in ("rollouts", "tasks"))
    if not rows:
        raise InputError(f"{run.path} has no rollouts. Wait for its first step.")
    if lost := {row["id"] for row in rows} - {task["id"] for task in recorded}:
        raise InputError(f"{run.path / 'tasks.jsonl'} lacks the task {min(lost)!r}. Restore it from a copy.")
    if sample and sample < len(rows):
        rows = [rows[index] for index in sorted(random.Random(seed).sample(range(len(rows)), sample))]
    with opened(verifier, sandbox) as second:
        tasks = load_tasks([Task(**task) for task in recorded], fields=fields, needs=second.needs)
        by_id = {task["id"]: loaded for task, loaded in zip(recorded, tasks, strict=True)}
        # A trained model repeats itself, and a row that was an `error` may hold no reply at all.
        asked = list(dict.fromkeys((r["completion"], r["id"]) for r in rows if r["reward"] is not None))
        found = score_apart(second, [(text, by_id[name]) for text, name in asked], sandbox, timeout)
    scores = dict(zip(asked, found, strict=True))
    for row in rows:
        score = scores.get((row["completion"], row["id"]), Score(None, "error", detail="It was not scored."))
        row |= {
            "reference": verdict(score),
            "reference_reward": score.reward,
            "reference_detail": score.detail,
        }
    return compared(rows, f"The run's reward ({run.config['verifier']})", second.name)


def compared(rows: list[dict[str, Any]], verifier: str, reference: str) -> Regrading:
    given = [None if row["reward"] is None else row["status"] == "pass" for row in rows]
    counts = tally([row["reference"] for row in rows], given)
    return Regrading(**vars(counts), verifier=verifier, reference=reference, rows=rows)


def score_apart(
    verifier: Verifier, pairs: Sequence[tuple[str, Task]], sandbox: Any, timeout: float
) -> list[Score]:
    """As the audit runs its own cases: a hang costs one deadline, and code runs in a sandbox."""
    if not isinstance(timeout, int | float) or not 0 < timeout <= 3600:
        raise InputError(f"timeout is {timeout!r}. Give seconds, above 0 and at most 3600.")
    if not pairs:
        return []
    kind = choose_kind(verifier, [task for _, task in pairs], verifier.purpose)
    with kind.runner(verifier, Options(purpose=verifier.purpose, sandbox=sandbox, timeout=timeout)) as runner:
        chunks = (pairs[start : start + runner.width] for start in range(0, len(pairs), runner.width))
        return [score for chunk in chunks for score, _ in runner(chunk)]
