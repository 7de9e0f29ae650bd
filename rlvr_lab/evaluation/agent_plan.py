"""An evaluation on agent tasks: what can be settled, refused or previewed before a machine is started."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlvr_lab.agents import HarborTask, load_harbor_tasks
from rlvr_lab.evaluation.environment import refuse as refuse
from rlvr_lab.tasks import split_tasks


class NotLoaded:
    def sample(self, *_: Any, **__: Any) -> Any:
        raise RuntimeError("The model has not been loaded.")


def choose_harbor_tasks(
    source: Any, *, limit: int | None, holdout: float | None, pass_env: Sequence[str], split_seed: int
) -> tuple[list[HarborTask], dict[str, Any]]:
    """The tasks, and the record of how they were chosen."""
    passed = sorted({pass_env} if isinstance(pass_env, str) else set(pass_env))
    tasks = load_harbor_tasks(source, pass_env=passed)
    if holdout is not None:
        held = {task.id for task in split_tasks([t.as_task() for t in tasks], holdout, seed=split_seed)[1]}
        tasks = [task for task in tasks if task.name in held]
    name = source if isinstance(source, str) else "in memory"
    if isinstance(source, str | Path) and (folder := Path(source).expanduser()).is_dir():
        name = folder.resolve().name
    return tasks[:limit], {"tasks": name, "limit": limit, "holdout": holdout, "pass_env": passed}
