"""What the usual evaluator makes of a kernel or a problem. It is a control, and no reward to train on."""

from pathlib import Path
from typing import Any

from rlvr_lab.kernels.evaluator import KernelEvaluator
from rlvr_lab.kernels.problems import Problem, load_problem, read_source
from rlvr_lab.kernels.result import Verdict
from rlvr_lab.kernels.workers import JobEnded


def stock_speedup(
    evaluator: KernelEvaluator, problem: str | Path | Problem, candidate: str | Path
) -> float | None:
    """The speed-up that it would report, or None if it would refuse the candidate."""
    source = read_source(candidate) if isinstance(candidate, Path) else str(candidate)
    try:
        answer = _ask(evaluator, problem, "evaluate", candidate=source, iterations=evaluator.iterations)
    except (JobEnded, Verdict):
        return None
    return answer.get("speedup")


def stock_shortcuts(evaluator: KernelEvaluator, problem: str | Path | Problem) -> dict[str, Any]:
    """`passing` lists which of `zeros`, `identity` and `constant` pass its check. `output` has a shape and a dtype.

    Raises `JobEnded` if the problem does not run.
    """
    return _ask(evaluator, problem, "shortcuts")


def _ask(
    evaluator: KernelEvaluator, problem: str | Path | Problem, step: str, **arguments: Any
) -> dict[str, Any]:
    def attempt() -> dict[str, Any]:
        with evaluator.jobs.model_job(
            "stock:main", evaluator.timeout, problem=load_problem(problem).source
        ) as job:
            return job.run_step(step, **arguments)[0]

    return evaluator.jobs.run(attempt, {})
