"""How a verifier of code is run: our parts in this process, and each call of a user's part in a fresh job."""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from multiprocessing.pool import ThreadPool
from typing import Any

from rlvr_lab.audit.bench import Options, Result, Runner
from rlvr_lab.audit.cases import Fault
from rlvr_lab.audit.running import InProcess, Rented, crashed, is_ours, is_rented
from rlvr_lab.errors import InputError
from rlvr_lab.sandbox import NoSandbox, Sandbox, SandboxError, open_sandbox
from rlvr_lab.tasks import Task
from rlvr_lab.verifiers import CodeVerifier, Score, Verifier
from rlvr_lab.verifiers.base import Wrapper
from rlvr_lab.verifiers.combine import Combination
from rlvr_lab.verifiers.function import FunctionVerifier, Raised
from rlvr_lab.verifiers.host import Guest, call_inside
from rlvr_lab.verifiers.identity import sandboxes_of
from rlvr_lab.verifiers.isolation import TimeLimited

PATIENCE = 6
"""A reward for code has a time limit of its own, often for each test. So a hang is this many timeouts."""
TWICE = "# This takes effect on the next call."
"""A reply that holds this line is scored twice in one job."""
ENDLESS = "# This never ends."
_ENDLESS_SECONDS = 1.0
_REMEDY = (
    "A function that runs code is audited only inside a sandbox, which has no network, and none of your "
    "files or variables. Make it work there (under docker, with RLVR_DOCKER_IMAGE), or use CodeVerifier."
)


@contextmanager
def open_runner(verifier: Verifier, options: Options) -> Iterator[Runner]:
    # A part's leave to run unisolated is not leave for another part.
    own = [box for box in sandboxes_of(verifier) if is_ours(verifier) or box.name != "unsafe"]
    named = options.sandbox or next(iter(own), None)
    if is_rented(named) and not options.may_rent:
        raise Rented
    with ExitStack() as stack:
        try:
            sandbox = open_sandbox(named)
        except NoSandbox as error:
            raise NoSandbox(
                f"{verifier.name} is audited with programs, which need a sandbox. {error}"
            ) from None
        if sandbox is not named:
            stack.callback(sandbox.close)
        yield Sandboxed(verifier, sandbox, PATIENCE * options.timeout)


def users_parts(verifier: Verifier) -> list[Any]:
    """The user's functions, and the bound `batch` of each verifier whose class is theirs."""
    if not _is_our_class(verifier):
        return [verifier.batch]
    if isinstance(verifier, FunctionVerifier):
        return [verifier.call.function]
    inner = [verifier.verifier] if isinstance(verifier, Wrapper) else verifier.components().values()
    return [function for part in inner for function in users_parts(part)]


def _is_our_class(verifier: Verifier) -> bool:
    return type(verifier).__module__.startswith("rlvr_lab.")


@dataclass
class _Visit:
    """What one case did to the user's parts."""

    completion: str
    faults: list[Fault] = field(default_factory=list)
    ended: Raised | None = None
    mistyped: dict[tuple[int, type], Raised] = field(default_factory=dict)


class Sandboxed:
    def __init__(self, verifier: Verifier, sandbox: Sandbox, seconds: float) -> None:
        self.verifier, self.sandbox, self.seconds = verifier, sandbox, seconds
        self.guests = [(function, Guest.of(function)) for function in users_parts(verifier)]
        self.cores = min(os.cpu_count() or 1, 8)
        self.width = 4 * self.cores if self.guests else InProcess.width
        self.unwanted: dict[tuple[int, type], Raised] = {}
        """For a TRL function that reads only text, or only messages: what it says to the other."""
        self.lacking: dict[str, str] = {}
        """By completion: an import, a file or a connection for want of which the user's code raised."""

    def __call__(self, pairs: Sequence[tuple[str, Task]]) -> list[Result]:
        if not self.guests and not any(ENDLESS in completion for completion, _ in pairs):
            return InProcess(self.verifier)(pairs)
        with ThreadPool(self.cores) as pool:
            return pool.starmap(self.score, pairs, chunksize=1)

    def reset(self) -> None:
        pass

    def score(self, completion: str, task: Task) -> Result:
        visit = _Visit(completion)
        try:
            score = self._stand_in(self.verifier, visit, None)(completion, task)
        except _Refused as why:
            raise self.refusal(str(why)) from None
        if not visit.ended and crashed(self.verifier, score):
            visit.faults.append("crash")
        return score, next(iter(visit.faults), None)

    def refusal(self, why: str) -> InputError:
        return InputError(
            f"{self.verifier.name} cannot run in the {self.sandbox.name} sandbox ({why}). {_REMEDY}"
        )

    def _stand_in(self, part: Verifier, visit: _Visit, limit: float | None) -> Verifier:
        """A copy of the verifier that calls none of the user's code here."""
        if not _is_our_class(part):
            return _Apart(lambda *given: self._call(part.batch, given, {}, visit, limit))
        if isinstance(part, Wrapper):
            return self._stand_in(
                part.verifier, visit, part.timeout if isinstance(part, TimeLimited) else limit
            )
        twin = copy.copy(part)
        if isinstance(twin, Combination):
            named = {name: self._stand_in(inner, visit, limit) for name, inner in twin.components().items()}
            vars(twin).update(_named=named, _warned=True)
        elif isinstance(twin, FunctionVerifier):
            function, twin.call = twin.call.function, copy.copy(twin.call)
            twin.call.function = lambda *given, **named: self._call(function, given, named, visit, limit)
        elif isinstance(twin, CodeVerifier) and ENDLESS in visit.completion:  # The same verdict, sooner.
            twin.limits = replace(twin.limits, seconds=min(twin.limits.seconds, _ENDLESS_SECONDS))
        return twin

    def _call(
        self, function: Any, given: Any, named: dict[str, Any], visit: _Visit, limit: float | None
    ) -> Any:
        if visit.ended:
            return visit.ended
        guest = next(guest for known, guest in self.guests if known == function)
        shape = id(guest), type(named.get("completions", [None])[0])
        if shape in self.unwanted:
            return self.unwanted[shape]
        loggers = {name: lambda *_, **__: None for name in named.keys() & {"log_metric", "log_extra"}}
        seconds, twice = min(limit + 1, self.seconds) if limit else self.seconds, TWICE in visit.completion
        try:
            outcome = call_inside(self.sandbox, guest, given, named | loggers, seconds=seconds, twice=twice)
        except SandboxError as error:
            raise _Refused(error) from error
        if "unloadable" in outcome:
            raise _Refused(outcome["unloadable"])
        if "ended" in outcome:
            hung = outcome["ended"] in ("timeout", "memory")
            if not limit:  # With a limit, its worker is replaced and the run goes on.
                visit.faults.append("hang" if hung else "crash")
            how = f"took over {seconds:g} s" if outcome["ended"] == "timeout" else "lost its process"
            visit.ended = Raised(how)
            return visit.ended
        faults: tuple[Fault, ...] = ("executed", "mutated")
        visit.faults += [fault for fault in faults if outcome.get(fault)]
        if "raised" not in outcome:
            self.unwanted |= {
                k: said for k, said in visit.mistyped.items() if k[0] == id(guest) and k != shape
            }
            return outcome.get("value")
        if outcome.get("lacking"):
            self.lacking[visit.completion] = outcome["raised"]
        if isinstance(getattr(function, "__self__", None), Verifier):
            visit.faults.append("crash")
        raised = Raised(f"raised {outcome['raised']}", bool(outcome.get("wrong_type")))
        if raised.wrong_type:
            visit.mistyped[shape] = raised
        return raised


class _Refused(BaseException):
    """Carries a refusal past the code that turns a function's exceptions into scores."""


class _Apart(Verifier):
    """A verifier of the user's own class."""

    def __init__(self, call: Any) -> None:
        self.call = call

    def batch(self, completions: Sequence[str], tasks: Sequence[Task]) -> list[Score]:
        match self.call(list(completions), list(tasks)):
            case [Score() as score]:
                return [score]
            case Raised(what):
                return [Score(0.0, "fail", detail=f"It {what}.")]
        return [Score(None, "error", detail="Its batch did not return one Score for each completion.")]
