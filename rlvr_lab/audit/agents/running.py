"""A suite's tests as a Verifier, whose completions are shell scripts."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

from rlvr_lab.agents import Episode, HarborTask, load_harbor_tasks
from rlvr_lab.agents.agent import Oracle
from rlvr_lab.agents.episode import check_options
from rlvr_lab.audit.harness import Options, Runner
from rlvr_lab.audit.runners import InProcess
from rlvr_lab.errors import InputError
from rlvr_lab.sandbox import Sandbox, SandboxError, Unsupported, open_sandbox
from rlvr_lab.tasks import Task
from rlvr_lab.verifiers import Score, Verifier

SOLVED = "# After the solution:\n"
"""A script that starts so finds the task's own solution already run."""
_AT_ONCE = min(os.cpu_count() or 1, 8)
T = TypeVar("T")


class SuiteTests(Verifier):
    name = "tests/test.sh"

    def __init__(self, tasks: Sequence[HarborTask], sandbox: Sandbox, options: Options) -> None:
        self.tasks = {task.name: task for task in tasks}
        self.sandbox, self.options = sandbox, options

    def episode(self, name: str) -> Episode:
        if name not in self.tasks:
            raise Unsupported(f"The suite has no task called {name}.")
        options = self.options
        return Episode(
            self.tasks[name], sandbox=self.sandbox, grading=options.grading, network=options.network
        )

    def hurry(self, name: str, usual_seconds: float) -> None:
        """Junk can stall tests until their own limit, which is ten minutes by default."""
        task = self.tasks[name]
        enough = max(5 * self.options.timeout, 10 * usual_seconds)
        self.tasks[name] = replace(task, verifier_seconds=min(task.verifier_seconds, enough))

    def batch(self, completions: Sequence[str], tasks: Sequence[Task]) -> list[Score]:
        return in_parallel(self._attempt, completions, tasks)

    def _attempt(self, script: str, task: Task) -> Score:
        try:
            with self.episode(task.id) as episode:
                if script.startswith(SOLVED):
                    Oracle().run(episode, 0)
                if script:
                    episode.run(script)
                return episode.grade()
        except (SandboxError, Unsupported) as error:
            return Score(None, "error", detail=str(error))


def in_parallel(work: Callable[..., T], *columns: Iterable[Any]) -> list[T]:
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(work, *columns))


@contextmanager
def opened_suite(source: Any, options: Options) -> Iterator[SuiteTests]:
    """A sandbox that is opened for it is closed afterwards."""
    check_options(options.grading, options.network)
    if getattr(options.sandbox, "name", options.sandbox) == "unsafe":
        raise InputError(
            "The probes replace programs and rewrite files, so never on unsafe. Use local or docker."
        )
    tasks = load_harbor_tasks(source)
    with ExitStack() as stack:
        sandbox = open_sandbox(options.sandbox)
        if sandbox is not options.sandbox:
            stack.callback(sandbox.close)
        yield SuiteTests(tasks, sandbox, options)


def open_runner(verifier: Verifier, options: Options) -> AbstractContextManager[Runner]:
    return nullcontext(InProcess(verifier))
