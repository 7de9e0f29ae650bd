"""`evaluate_kernel`, and the run folder that it can leave."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from rlvr_lab.errors import InputError
from rlvr_lab.kernels.evaluator import KernelEvaluator, read_candidate
from rlvr_lab.kernels.problems import Problem, Size, is_suite, load_problem, load_problems, read_source
from rlvr_lab.kernels.result import KernelResult, KernelSuite
from rlvr_lab.printed import notice
from rlvr_lab.runs import RunWriter, load_run
from rlvr_lab.runs.digests import tasks_digest
from rlvr_lab.runs.folder import read_rows
from rlvr_lab.tasks import Task

OnResult = Callable[[str, KernelResult], None]
Candidates = dict[Problem, str | KernelResult]
"""Each problem's source, or the result for a file that cannot be read."""


class _Unfinished(Exception):
    """Leaves a run unsealed."""


def evaluate_kernel(
    problem: Any,
    candidate: str | Path,
    *,
    sizes: Mapping[str, Size] | None = None,
    max_size: int | None = None,
    on_result: OnResult | None = None,
    out: str | Path | None = None,
    **options: Any,
) -> KernelResult | KernelSuite:
    """Evaluate the file `candidate` on a problem, or a folder of candidates on a suite.

    `out` is a run folder to write, for `ledger` and `verify`. The same call again resumes it, or returns it.
    `options` are `KernelEvaluator`'s. Keep one of those to evaluate many: each call of this starts afresh.
    """
    place = Path(os.path.expanduser(candidate))  # noqa: PTH111 - Path.expanduser can raise.
    candidates: Candidates
    if many := is_suite(problem) or isinstance(problem, list | tuple):
        problems = load_problems(problem, sizes=sizes, max_size=max_size)
        files = KernelEvaluator.candidate_files(problems, place)
        candidates = {each: read_candidate(file) for each, file in files.items()}
    else:
        candidates = {load_problem(problem, sizes=sizes, max_size=max_size): read_source(place)}
    writer = None if out is None else _writer(Path(out).expanduser(), candidates, place)
    results: dict[str, KernelResult] = {}

    def evaluate_the_rest() -> None:
        for each, found in candidates.items():
            if each.name not in results:
                results[each.name] = evaluator.evaluate(each, found) if isinstance(found, str) else found
                if writer:
                    _record(writer, each.name, results[each.name])
                if on_result and many:
                    on_result(each.name, results[each.name])

    with KernelEvaluator(**options) as evaluator:
        if writer is None:
            evaluate_the_rest()
        elif _is_finished(writer, evaluator):
            notice(writer.already_finished())
            results |= {row["id"]: _stored(row) for row in _rows(writer.path)}
        else:
            with suppress(_Unfinished), writer.writing():
                results |= _begin(writer, candidates, evaluator)
                evaluate_the_rest()
                if lost := sum(result.retry for result in results.values()):
                    notice(f"{writer.path} is unfinished, with {lost} lost to a passing fault. Repeat this.")
                    raise _Unfinished
    suite = KernelSuite({each.name: results[each.name] for each in candidates})
    return suite if many else next(iter(results.values()))


def _tasks(candidates: Candidates) -> list[Task]:
    return [Task(problem.name, problem.source) for problem in candidates]


def _rows(out: Path) -> list[dict[str, Any]]:
    return [row for row, _ in read_rows(out / "rollouts.jsonl")]


def _writer(out: Path, candidates: Candidates, place: Path) -> RunWriter:
    sources = json.dumps([found if isinstance(found, str) else None for found in candidates.values()])
    attestation = {
        "tasks": tasks_digest(_tasks(candidates)),
        "candidates": hashlib.sha256(sources.encode()).hexdigest(),
    }
    writer = RunWriter(out, "kernel", {"candidate": place.resolve().name}, attestation)
    if _rows(out) and "candidates" not in load_run(out).info["attestation"]:
        raise InputError(
            f"{out} holds results, and does not say which candidates they are for. They are never overwritten. "
            "To start afresh, delete that folder or name another."
        )
    return writer


def _is_finished(writer: RunWriter, evaluator: KernelEvaluator) -> bool:
    """Refuses a run with other settings."""
    sandbox = evaluator.sandbox.describe()
    writer.attest(evaluator=evaluator.settings(), sandbox=sandbox, build_timeout=evaluator.build_timeout)
    return writer.is_finished


def _begin(writer: RunWriter, candidates: Candidates, evaluator: KernelEvaluator) -> dict[str, KernelResult]:
    """The results that an earlier start left."""
    writer.drop_torn_lines()
    kept = [row for row in _rows(writer.path) if not row["retry"]]
    writer.write("tasks", map(asdict, _tasks(candidates)))
    writer.write("rollouts", kept)
    writer.append("metrics", [])
    writer.meter.charge("start")
    writer.update(machine={"device": evaluator.device.partition(":")[0]})
    return {row["id"]: _stored(row) for row in kept}


def _record(writer: RunWriter, name: str, result: KernelResult) -> None:
    row = result.to_dict()
    stages = {f"seconds/{stage}": seconds for stage, seconds in row.pop("seconds").items()}
    writer.append("rollouts", [{"id": name, **row, **stages}])
    writer.append("metrics", [{"attempts": 1, **writer.meter.lap(), **stages}])


def _stored(row: dict[str, Any]) -> KernelResult:
    stages = {key.removeprefix("seconds/"): row[key] for key in row if key.startswith("seconds/")}
    told = {field.name: row[field.name] for field in fields(KernelResult) if field.name != "seconds"}
    return KernelResult(**told, seconds=stages)
