"""Rows of rollouts, and the figures that describe a batch of them."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING

from rlvr_lab.evaluation.attempts import Row as Row
from rlvr_lab.evaluation.attempts import scored_rows as scored_rows
from rlvr_lab.tasks import Task
from rlvr_lab.training.config import TrainConfig
from rlvr_lab.verifiers import Verifier

if TYPE_CHECKING:
    from rlvr_lab.policy.local import LocalPolicy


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
    return scored_rows([c for group in groups for c in group], [t for t in tasks for _ in range(n)], verifier)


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
