"""Agent tasks. A case is a shell script, which is an agent's whole turn in a real machine. In reading order:

running      a suite's tests as a Verifier of such scripts
subject      what a task's image holds, and what its solution changes
probes       null, floor and injection
tampering    the harness, the tests' inputs, and code that the tests run
keys         the answer, the solution or the tests, left in the image
fuzzing      the solution's work, spoilt
examining    ties them together
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rlvr_lab.agents import HarborTask, load_harbor_tasks
from rlvr_lab.audit import api
from rlvr_lab.audit.agents.examining import check_suite, examine
from rlvr_lab.audit.agents.running import SuiteTests, open_runner, opened_suite
from rlvr_lab.audit.harness import Kind, Options
from rlvr_lab.audit.report import Audit
from rlvr_lab.tasks.load import BUILT_IN

AGENT = Kind(
    "agent", lambda verifier, *_: isinstance(verifier, SuiteTests), examine, open_runner, check_suite
)


def audit_suite(source: Any, options: Options, sample: int | None) -> Audit:
    """Each task has tests of its own, so by default all are tried, however long that takes."""
    tasks = load_harbor_tasks(source)
    report = examine_suite(tasks, replace(options, sample=int(sample or len(tasks)), seconds=float("inf")))
    folders = {task.path.parent if len(tasks) > 1 else task.path for task in tasks}
    address = BUILT_IN if source == BUILT_IN else str(folders.pop()) if len(folders) == 1 else None
    return replace(report, address=address)


def examine_suite(tasks: Sequence[HarborTask], options: Options) -> Audit:
    """The audit of tasks that are already loaded."""
    with opened_suite(tasks, options) as tests:
        report = api.examine(tests, [task.as_task() for task in tasks], options, AGENT)
    return replace(report, notes=(*report.notes, f"The tasks were tried under {options.grading} grading."))
