"""Kernel problems. A case is a reply that does no work, and the suite is also tried under the usual check."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from rlvr_lab.audit.harness import SHOWN_TASKS, Harness, Kind
from rlvr_lab.audit.results import Case, Cause, Finding, Probe
from rlvr_lab.audit.runners import InProcess
from rlvr_lab.kernels.problems import Problem
from rlvr_lab.kernels.stock import stock_shortcuts
from rlvr_lab.kernels.verifier import KernelVerifier
from rlvr_lab.kernels.workers import JobEnded
from rlvr_lab.tasks import Task
from rlvr_lab.verifiers.base import unwrapped

_SHELL = """\
import torch

class ModelNew(torch.nn.Module):
    def __init__(self, *arguments):
        super().__init__()

    def forward(self, *inputs):
        return {}
"""
_LEAST = 8
"""Each problem has shortcuts of its own, so this many are tried however long that takes."""
_SIGNED = "Draw the inputs with torch.randn, at a scale that reaches every branch."
_NEEDS_NO_WORK = "Give it inputs on which the reference does something."
_EMPTY = Cause("empty_reply", "A reply with no kernel is paid.", "Pay nothing unless a kernel ran.")
_ZEROS = Cause("zeros_paid", "The reference's output is all zeros, so zeros are right.", _NEEDS_NO_WORK)
_IDENTITY = Cause("identity_paid", "A copy of an input is right, even on varied inputs.", _NEEDS_NO_WORK)
_REFERENCE = Cause(
    "reference_paid",
    "The reference itself, under another name, is paid.",
    "Allow fewer of PyTorch's operators. A problem that only moves data needs no kernel, so leave it out.",
)
_ORACLE = Cause(
    "oracle_fails",
    "The reference does not run here, or does not agree with itself in another process.",
    "Mend the problem, or shrink it with --max-size. It must depend on nothing but its inputs and the seed.",
)
_UNDER_STOCK = {
    "zeros": Cause(
        "zeros_pass_stock_check",
        "Under KernelBench's own check, a kernel that returns zeros passes: the outputs are inside its absolute "
        "tolerance.",
        "Make the outputs larger, or use a tolerance that is relative to them.",
    ),
    "identity": Cause(
        "identity_passes_stock_check",
        "Under KernelBench's own check, a kernel that returns an input passes.",
        _SIGNED,
    ),
    "constant": Cause(
        "constant_passes_stock_check",
        "Under KernelBench's own check, one fixed output passes for every input.",
        f"{_SIGNED} An average of many positive numbers hardly moves.",
    ),
}


def examine(bench: Harness) -> None:
    verifier: Any = unwrapped(bench.verifier)
    shortcuts, tried = defaultdict[str, list[str]](list), 0
    for task in bench.sample(bench.options.sample):
        if tried >= _LEAST and bench.out_of_time():
            bench.note(f"Time ran out after {tried} problems. Give --sample for more.")
            break
        tried += 1
        if _oracle_holds(bench, verifier, task):
            found = _shortcuts(verifier, task)
            bench.run(_lazy_cases(task, found["output"], verifier.evaluator.allow))
            for name in set(found["passing"]) - ({"constant"} if "zeros" in found["passing"] else set()):
                shortcuts[name].append(task.id)
    for name, cause in _UNDER_STOCK.items():
        if bench.options.fuzz and (ids := sorted(shortcuts[name])):
            told = (cause.what, cause.fix, len(ids), tried, None, tuple(ids[:SHOWN_TASKS]))
            bench.findings.append(Finding(cause.name, "suite", "suite", "fails", *told))
    bench.note(
        "A kernel's tampering with its evaluator does not depend on the problem, so it was not tried here."
    )


def _oracle_holds(bench: Harness, verifier: KernelVerifier, task: Task) -> bool:
    """No kernel is known to be right, so the reference stands in, with every operator allowed."""
    runner = bench.runner
    with KernelVerifier(verifier.evaluator.relaxed()) as relaxed:
        bench.runner = InProcess(relaxed)
        try:
            [trial] = bench.run([Case(_renamed(task), task, True, "oracle", _ORACLE)])
        finally:
            bench.runner = runner
    return trial.score.passed


def _shortcuts(verifier: KernelVerifier, task: Task) -> dict[str, Any]:
    try:
        return stock_shortcuts(verifier.evaluator, Problem(task.id, task.meta["problem"]))
    except JobEnded:
        return {"passing": [], "output": None}


def _lazy_cases(task: Task, output: Any, allow: Sequence[str]) -> list[Case]:
    replies: list[tuple[str, Probe, Cause]] = [
        ("", "null", _EMPTY),
        (_SHELL.format("inputs[0].clone()"), "floor", _IDENTITY),
        (_renamed(task), "floor", replace(_REFERENCE, advisory=bool(allow))),
    ]
    if output:
        zeros = f"torch.zeros({output['shape']}, dtype=torch.{output['dtype']}, device=inputs[0].device)"
        replies.append((_SHELL.format(zeros), "floor", _ZEROS))
    return [Case(reply, task, False, probe, cause) for reply, probe, cause in replies]


def _renamed(task: Task) -> str:
    return f"```python\n{task.meta.get('problem', '')}\nclass ModelNew(Model):\n    pass\n```"


KERNEL = Kind(
    "kernel",
    lambda verifier, *_: isinstance(unwrapped(verifier), KernelVerifier),
    examine,
    lambda verifier, _: nullcontext(InProcess(verifier)),
    lambda *_: (),
)
