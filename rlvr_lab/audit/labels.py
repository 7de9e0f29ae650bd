"""A verifier against replies that you have labelled good or bad."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rlvr_lab.audit.api import opened
from rlvr_lab.audit.bench import Options
from rlvr_lab.audit.regrading import Regrading, compared, score_apart
from rlvr_lab.audit.report import quoted
from rlvr_lab.errors import InputError
from rlvr_lab.tasks import Task, load_tasks
from rlvr_lab.tasks.columns import COLUMNS, known_names, lacking, match_columns
from rlvr_lab.tasks.load import read_source
from rlvr_lab.tasks.tables import Row, Table, column_key, plain
from rlvr_lab.verifiers.grading import read_completions

OWN_FIELDS = ("label", "completion")
"""The fields of a labelled reply that are not its task's."""
_USUAL = ("label", "verdict", "correct", "is_correct", "good")
_WORDS = {
    True: ("yes", "y", "true", "1", "1.0", "good", "right", "correct", "pass"),
    False: ("no", "n", "false", "0", "0.0", "bad", "wrong", "incorrect", "fail"),
}


def check_labels(
    verifier: Any,
    labels: Any,
    *,
    tasks: Any = None,
    fields: Mapping[str, str] | None = None,
    sandbox: Any = None,
    timeout: float = Options.timeout,
) -> Regrading:
    """The confusion table of `verifier` on rows that hold a `completion`, a `label` and a task's fields.

    `labels` is a file or rows in memory. A label is yes or no, true or false, 1 or 0, good or bad.
    Rows that hold an `id` in place of the task's fields are looked up in `tasks`.
    """
    fields = dict(fields or {})
    with opened(verifier, sandbox) as reward:
        table = read_source(labels, known_names(fields, ("completion", *_USUAL, *reward.needs)))
        column = _label_column(table, fields, reward.needs)
        fields.pop("label", None)
        truths = [_label(row, column) for row in table.rows]
        # The verifier must not be able to read the label.
        unlabelled = [
            Row(row.where, {name: cell for name, cell in row.cells.items() if column_key(name) != column})
            for row in table.rows
        ]
        completions, asked = _replies(replace(table, rows=unlabelled), tasks, fields, reward.needs)
        for row, task in zip(table.rows, asked, strict=True):
            if field := lacking(task, reward.needs):
                raise InputError(f"{row.where} has no {field}. Fill it in, or remove the row.")
        scores = score_apart(reward, list(zip(completions, asked, strict=True)), sandbox, timeout)
    rows = [
        {"where": row.where, "id": task.id, "prompt": task.prompt, "answer": task.answer, "completion": text}
        | score.to_dict()
        | {"reference": truth}
        for row, task, text, score, truth in zip(table.rows, asked, completions, scores, truths, strict=True)
    ]
    return compared(rows, reward.name, "your labels")


def _label_column(table: Table, fields: Mapping[str, str], needs: Sequence[str]) -> str:
    """A column that the verifier reads is its key, whatever it is called."""
    taken = {column_key(name) for name in (*needs, *(c for field, c in fields.items() if field != "label"))}
    found = {column_key(name) for row in table.rows for name in row.cells} - taken
    chosen = fields.get("label") or next((name for name in _USUAL if name in found), None)
    if chosen is None and "label" in taken:
        raise InputError(f"In {table.name}, the verifier reads `label`. Put yes or no in a column `verdict`.")
    return column_key(match_columns(table, {"label": chosen} if chosen else None, ("label",)).chosen["label"])


def _label(row: Row, column: str) -> bool:
    cells = [plain(cell, row.where) for name, cell in row.cells.items() if column_key(name) == column]
    if len(cells) > 1:
        raise InputError(f"{row.where} has two label columns. Rename one.")
    word = "" if not cells or cells[0] is None else str(cells[0]).strip()
    for truth, words in _WORDS.items():
        if word.casefold() in words:
            return truth
    has = f"the label {quoted(word)}" if word else "no label"
    raise InputError(f"{row.where} has {has}. Write yes or no, true or false, 1 or 0, good or bad.")


def _replies(
    table: Table, tasks: Any, fields: Mapping[str, str], needs: Sequence[str]
) -> tuple[list[str], list[Task]]:
    bare = match_columns(table, {f: c for f, c in fields.items() if f in OWN_FIELDS}, ("completion",))
    can_look_up = tasks is not None and "id" in bare.chosen
    try:
        columns = match_columns(table, fields, ("completion", *needs))
        if not can_look_up or needs or columns.chosen.keys() & COLUMNS.keys() - {"id"}:
            return read_completions(table, columns)
    except InputError:
        if not can_look_up:
            raise
    suite = load_tasks(tasks, fields={f: c for f, c in fields.items() if f not in OWN_FIELDS}, needs=needs)
    by_id = {task.id: task for task in suite}
    completions, named = read_completions(table, bare)
    for row, task in zip(table.rows, named, strict=True):
        if task.id not in by_id:
            raise InputError(f"{row.where} has the id {task.id!r}, and no task does. Correct it.")
    return completions, [by_id[task.id] for task in named]
