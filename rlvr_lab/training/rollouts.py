"""Rows of rollouts, and the figures that describe a batch of them."""

import time
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING

from rlvr_lab.errors import InputError
from rlvr_lab.evaluation.attempts import Row as Row
from rlvr_lab.evaluation.attempts import scored_rows
from rlvr_lab.policy import Completion
from rlvr_lab.printed import printable
from rlvr_lab.tasks import Task
from rlvr_lab.training.config import TrainConfig
from rlvr_lab.verifiers import Verifier

if TYPE_CHECKING:
    from rlvr_lab.policy.local import LocalPolicy

RETRY_SECONDS = (1, 4)


def score_with_retries(
    completions: Sequence[Completion], tasks: Sequence[Task], verifier: Verifier
) -> list[Row]:
    """The whole batch is scored again after a passing fault, as a reward may be relative to its group."""
    rows = scored_rows(completions, tasks, verifier)
    for seconds in RETRY_SECONDS:
        if any(row.get("retry") for row in rows):
            time.sleep(seconds)
            again = scored_rows(completions, tasks, verifier)
            rows = [new if old.get("retry") else old for old, new in zip(rows, again, strict=True)]
    return rows


def stop_on_outage(rows: Sequence[Row], what: str, *, tolerated: float) -> None:
    """`tolerated` is the share of the rows that may be lost."""
    if len(lost := [row for row in rows if row.get("retry")]) > tolerated * len(rows):
        raise InputError(
            f"Training stopped: {len(lost)} of {len(rows)} {what} have no score, through a fault that may pass "
            f"({printable(' '.join(lost[0]['detail'].split()).rstrip('.'))}). Repeat the call to resume, "
            "or add --accept-unscored (accept_unscored=True) to go on without them."
        )


def sample_rows(
    policy: "LocalPolicy", tasks: Sequence[Task], verifier: Verifier, config: TrainConfig, *, n: int = 1
) -> list[Row]:
    """Sample and score under the run's own prompt, limit and temperature, without training."""
    groups = policy.sample(
        [config.messages(task) for task in tasks],
        n=n,
        max_tokens=config.max_tokens,
        temperature=config.temperature,
        seed=config.seed,
    )
    completions = [completion for group in groups for completion in group]
    return score_with_retries(completions, [task for task in tasks for _ in range(n)], verifier)


def describe(rows: Sequence[Row], group_size: int) -> Row:
    """Unscored rollouts are counted in `unscored`, and left out of everything that rests on a reward."""
    scored = [row for row in rows if row["reward"] is not None]
    groups = [[row["reward"] for row in rows[i : i + group_size]] for i in range(0, len(rows), group_size)]
    parts = defaultdict(list)
    for row in scored:
        for name, reward in row.get("parts", {}).items():
            parts[f"reward/{name}"].append(reward)
    return {
        "reward": fmean(row["reward"] for row in scored) if scored else None,
        **{name: fmean(rewards) for name, rewards in parts.items()},
        "passed": fmean(row["status"] == "pass" for row in scored) if scored else None,
        "unscored": 1 - len(scored) / len(rows),
        "exceptions": sum(bool(row.get("exception")) for row in rows),
        "uniform_groups": fmean(len(set(group) - {None}) < 2 for group in groups),
        "group_rewards": groups,
        "length": fmean(row["tokens"] for row in rows),
        "truncated": fmean(row["truncated"] for row in rows),
    }
