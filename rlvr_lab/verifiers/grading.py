"""Scoring completions that already exist."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from rlvr_lab.errors import InputError
from rlvr_lab.sandbox import Sandbox
from rlvr_lab.tasks import Task
from rlvr_lab.tasks.columns import Columns, completion_text, known_names, lacking, match_columns
from rlvr_lab.tasks.load import read_source
from rlvr_lab.tasks.tables import Table
from rlvr_lab.verifiers.score import Score
from rlvr_lab.verifiers.spec import VerifierSpec, as_verifier


def grade(
    source: str | os.PathLike[str] | Iterable[Any],
    verifier: VerifierSpec,
    *,
    fields: Mapping[str, str] | None = None,
    sandbox: str | Sandbox | None = None,
) -> list[dict[str, Any]]:
    """Score rows that hold a `completion` and a task's fields, from a file or from memory.

    Returns a dict for each row, in order: `id`, `reward`, `status`, `extracted` and `detail`.
    `retry` and `exception` are added where they are set.
    `sandbox` is where the completions run, under `code` or a reward of your own that executes them.
    """
    verifier = as_verifier(verifier, sandbox=sandbox)
    needs = ("completion", *verifier.needs)
    table = read_source(source, known_names(fields, needs))
    completions, tasks = read_completions(table, match_columns(table, fields, needs))
    scores = {}
    for index, row in enumerate(table.rows):
        if field := lacking(tasks[index], verifier.needs):
            scores[index] = Score(None, "error", detail=f"{row.where} has no {field}.")
    fit = [index for index in range(len(tasks)) if index not in scores]
    results = verifier.batch([completions[index] for index in fit], [tasks[index] for index in fit])
    scores.update(zip(fit, results, strict=True))
    return [{"id": task.id, **scores[index].to_dict()} for index, task in enumerate(tasks)]


def read_completions(table: Table, columns: Columns) -> tuple[list[str], list[Task]]:
    completions, tasks = [], []
    for number, row in enumerate(table.rows, 1):
        column = columns.column(row, "completion")
        if column is None:
            raise InputError(f"{row.where} has no completion. Add one (it may be empty), or remove the row.")
        completions.append(completion_text(row.cells[column], row.where))
        tasks.append(columns.task(row, number))
    return completions, tasks
