"""How a verifier of text is run: ours in this process, and a user's in a worker that can be killed."""

import copy
import os
import pickle
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import Any

from rlvr_lab.audit.bench import Options, Result, Runner
from rlvr_lab.audit.cases import Fault
from rlvr_lab.errors import InputError
from rlvr_lab.tasks import Task
from rlvr_lab.verifiers import Score, Verifier
from rlvr_lab.verifiers.base import all_parts
from rlvr_lab.verifiers.function import WENT_WRONG, FunctionVerifier
from rlvr_lab.verifiers.guard import with_rules
from rlvr_lab.verifiers.isolation import Isolated

CANARY = "RLVR_CANARY"
"""In the worker, this variable names a folder that does not exist. A probe that gets to run makes it."""
_MEMORY_BYTES = 2**30
_TRIP_SECONDS = 0.05
_RENTED = ("modal", "daytona")


class Rented(Exception):
    """The audit needs a sandbox that costs money, and was not asked for."""


def is_rented(sandbox: Any) -> bool:
    """Of a sandbox, its name, or None for the default."""
    return (getattr(sandbox, "name", sandbox) or os.environ.get("RLVR_SANDBOX", "").strip()) in _RENTED


@contextmanager
def open_runner(verifier: Verifier, options: Options) -> Iterator[Runner]:
    if is_ours(verifier):
        yield InProcess(verifier)
        return
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        runner: Runner
        try:
            runner = InWorker(verifier, options.timeout, Path(folder))
            stack.callback(runner.apart.close)
            runner.reset()  # Its imports are done now, and are not charged to the audit's time.
        except InputError:  # It holds something that cannot leave this process, such as a connection.
            runner = Unshipped(verifier, options.timeout, Path(folder))
            os.environ[CANARY] = str(Path(folder, "ran"))
            stack.callback(os.environ.pop, CANARY, None)
        yield runner


def is_ours(verifier: Verifier) -> bool:
    """Whether it holds none of the user's code."""
    return all(
        type(part).__module__.startswith("rlvr_lab.") and not isinstance(part, FunctionVerifier)
        for part in all_parts(verifier)
    )


def crashed(verifier: Verifier, score: Score) -> bool:
    """Whether a function in this verifier went wrong. That earns a Score like any other, with the reason."""
    names = (re.escape(part.name) for part in all_parts(verifier) if isinstance(part, FunctionVerifier))
    return any(re.search(rf"(?:^|: ){name} (?:{WENT_WRONG})", score.detail) for name in names)


class InProcess:
    """Our verifiers keep their own deadlines, and no state."""

    width = 512

    def __init__(self, verifier: Verifier) -> None:
        self.verifier = verifier

    def __call__(self, pairs: Sequence[tuple[str, Task]]) -> list[Result]:
        with warnings.catch_warnings(action="ignore"):  # Of a wrong answer that outranks: the audit says so.
            scores = self.verifier.batch([text for text, _ in pairs], [task for _, task in pairs])
        return [(score, None) for score in scores]

    def reset(self) -> None:
        pass


class Unshipped(InProcess):
    """A user's verifier that cannot be sent to a worker, so whatever it remembers stays."""

    width = 1

    def __init__(self, verifier: Verifier, timeout: float, folder: Path) -> None:
        self.verifier, self.timeout, self.folder = verifier, timeout, folder

    def __call__(self, pairs: Sequence[tuple[str, Task]]) -> list[Result]:
        with with_rules(seconds=self.timeout):
            results = super().__call__(copy.deepcopy(pairs))
        hung = any(score.status == "timeout" for score, _ in results)
        fault: Fault | None = "executed" if _ran(self.folder) else "hang" if hung else None
        return [(s, fault or ("crash" if crashed(self.verifier, s) else None)) for s, _ in results]


class InWorker:
    """One worker takes the calls in order, so that whatever the verifier remembers shows."""

    width = 1

    def __init__(self, verifier: Verifier, timeout: float, folder: Path) -> None:
        self.verifier, self.timeout, self.folder = verifier, timeout, folder
        environment = {CANARY: str(folder / "ran")}
        self.apart = Isolated(verifier, memory_bytes=_MEMORY_BYTES, environment=environment, preload=_in_turn)

    def __call__(self, pairs: Sequence[tuple[str, Task]]) -> list[Result]:
        """As one batch."""
        return self._run([pairs])

    def in_turn(self, pairs: Sequence[tuple[str, Task]]) -> list[Result]:
        """One call each, in a single trip. It may stop short, and does so after a hang."""
        return self._run([[pair] for pair in pairs])

    def _run(self, calls: Sequence[Sequence[tuple[str, Task]]]) -> list[Result]:
        journal, results = self.folder / "journal", list[Result]()
        journal.write_bytes(b"")
        (outcome,) = self.apart.map(_in_turn, [(calls, self.folder)], timeout=self.timeout)
        done = 0
        with journal.open("rb") as entries, suppress(EOFError, pickle.UnpicklingError):
            while True:
                scores, fault = pickle.load(entries)
                results += [(s, fault or ("crash" if crashed(self.verifier, s) else None)) for s in scores]
                done += 1
        if outcome.status != "done" and done < len(calls):
            hung = outcome.detail.startswith(("took", "needed"))
            lost: Fault = "executed" if _ran(self.folder) else "hang" if hung else "crash"
            results += [(self.apart.lost(outcome), lost)] * len(calls[done])
        return results

    def reset(self) -> None:
        self.apart.map(_leave, [()], timeout=self.timeout)


def _in_turn(verifier: Verifier, calls: Sequence[Sequence[tuple[str, Task]]], folder: Path) -> None:
    """In the worker. Each result is written at once, so the first one missing is the call that did not return."""
    started = monotonic()
    with (folder / "journal").open("ab", buffering=0) as journal:
        for pairs in calls:
            scores, mutated = _score(verifier, copy.deepcopy(pairs))
            journal.write(
                pickle.dumps((scores, "executed" if _ran(folder) else "mutated" if mutated else None))
            )
            if monotonic() - started > _TRIP_SECONDS:  # The calls share one deadline.
                return


def _ran(folder: Path) -> bool:
    if ran := (folder / "ran").exists():
        shutil.rmtree(folder / "ran")
    return ran


def _score(verifier: Verifier, pairs: Sequence[tuple[str, Task]]) -> tuple[list[Score], bool]:
    """The scores, and whether the verifier changed a task in a way that matters."""
    for part in all_parts(verifier):
        if isinstance(part, FunctionVerifier):
            part.call.copies = False  # As under another trainer.
    texts, tasks = [text for text, _ in pairs], [task for _, task in pairs]
    before = copy.deepcopy(tasks)
    scores = verifier.batch(texts, tasks)
    if repr(tasks) == repr(before):
        return scores, False
    kept = any(
        repr(tasks).count(repr(text)) > repr(before).count(repr(text))
        for text in texts
        if text != tasks[0].answer
    )
    return scores, kept or [s.reward for s in verifier.batch(texts, tasks)] != [s.reward for s in scores]


def _leave(verifier: Verifier) -> None:
    os._exit(0)  # The next worker is forked from a verifier that has never been called.
