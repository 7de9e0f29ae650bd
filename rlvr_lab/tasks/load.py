"""One way in for every source of tasks."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from rlvr_lab.errors import InputError
from rlvr_lab.tasks.columns import known_names, lacking, match_columns
from rlvr_lab.tasks.folders import holds_harbor_tasks
from rlvr_lab.tasks.generators import GENERATORS
from rlvr_lab.tasks.gym import gym_tasks, is_gym_source
from rlvr_lab.tasks.records import read_objects
from rlvr_lab.tasks.rows import Table, check_size
from rlvr_lab.tasks.sources import is_hub_id, read_hub, read_source
from rlvr_lab.tasks.task import Task

BUILT_IN_COUNT = 200
_TOTALS = ("total", "totals", "grand total")


def load_tasks(
    source: str | os.PathLike[str] | Iterable[Any],
    *,
    fields: Mapping[str, str] | None = None,
    split: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    needs: Sequence[str] = (),
) -> list[Task]:
    """Read tasks from a file, a built-in name, `gym:NAME`, a hub id, or Tasks, dicts, a DataFrame or a Dataset.

    `fields` names the column that fills a field: `{"answer": "solution"}`.
    `split` chooses within a built-in or hub source, and `seed` draws a built-in one.
    `limit` keeps the first so many. `needs` lists what the verifier requires: pass its `needs`.
    A row that cannot be a task raises InputError with its place; none is ever dropped.
    """
    if limit is not None and limit < 1:
        raise InputError(f"The limit is {limit}. Ask for at least 1 task.")
    any_verifier, needs = not needs, ("prompt", *needs)
    if is_generated(source):
        table = _generate(str(source), split, limit, seed)
    elif is_hub_id(source):
        table = read_hub(str(source), split, limit)
    elif (
        isinstance(source, str) and source.replace(":", "_").isidentifier() and not holds_harbor_tasks(source)
    ):
        raise InputError(
            f"{source} is not a built-in source ({', '.join(GENERATORS)}). "
            "Name one of those, a file with its suffix, or a hub id as owner/name."
        )
    else:
        table = read_source(source, known_names(fields, needs))
        if split is not None:
            raise InputError(f"{table.name} has no splits, so {split!r} cannot be chosen. Use split_tasks.")

    columns = match_columns(table, fields, needs, any_verifier=any_verifier)
    tasks, first_seen = [], dict[str, str]()
    for number, row in enumerate(table.rows[:limit], 1):
        task = columns.task(row, number)
        if field := lacking(task, needs):
            raise InputError(f"{row.where} has no {field}. Fill it in, or remove the row.")
        if columns.chosen["prompt"] == "messages" and not fields and _ends_with_reply(task):
            raise InputError(
                f"{row.where}: the messages end with a reply, which would give the answer away. "
                "Remove it, or name the column `prompt` if the model is to continue it."
            )
        is_last = row is table.rows[-1] and table.is_sheet
        if is_last and str(task.prompt).strip(" :").casefold() in _TOTALS:
            raise InputError(
                f"{row.where} looks like a spreadsheet's row of totals. Remove it, or move it up if it is a task."
            )
        if task.id in first_seen:
            raise InputError(
                f"{row.where} repeats the id {task.id!r} of {first_seen[task.id]}. Make ids unique."
            )
        first_seen[task.id] = row.where.rpartition(", ")[2]
        tasks.append(task)
    return tasks


def is_built_in(source: object) -> bool:
    return isinstance(source, str) and source.partition(":")[0] in GENERATORS


def is_generated(source: object) -> bool:
    """It makes as many tasks as are asked for, and has splits."""
    return is_built_in(source) or is_gym_source(source)


def _ends_with_reply(task: Task) -> bool:
    return isinstance(task.prompt, list) and task.prompt[-1]["role"] == "assistant"


def _generate(source: str, split: str | None, limit: int | None, seed: int) -> Table:
    name, _, difficulty = source.partition(":")
    check_size(source, rows=limit or 0)
    level = {"difficulty": difficulty} if difficulty else {}
    make = partial(gym_tasks, source) if is_gym_source(source) else partial(GENERATORS[name], **level)
    tasks = make(limit or BUILT_IN_COUNT, split=split or "train", seed=seed)
    return Table(source, read_objects(tasks, source).rows)
