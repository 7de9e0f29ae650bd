"""Whose fault it is when a user's reward raises. It also runs in a sandbox, so it imports no other library."""

import errno
import re
import sysconfig
import traceback
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType, ModuleType
from typing import Literal

from rlvr_lab import installation

Blame = Literal["completion", "reward", "outage"]
OwnCode = Collection[tuple[str, int]]
"""The name and first line of each function that a reward is made of. Its file's name does not survive pickling."""

_PACKAGE = str(Path(installation.__file__).parent)
_CLIENTS = re.compile(
    r"(socket|ssl|http\.client|urllib|urllib3|xmlrpc|requests|httpx|httpcore|aiohttp|websockets?|grpc|redis|botocore"
    r"|openai|anthropic|litellm|ollama|cohere|mistralai|groq|together|google\.api_core|google\.genai)\b"
)
_OUTAGES = re.compile(
    r"Connect|Network|RateLimit|Throttl|Unavailable|Overloaded|Transport|HTTP|Http|ServerError|API\w*Error"
    r"|(Read|Write|Request|API)Timeout|SandboxError|OutOfMemoryError"
)
_BUSY = re.compile(
    r"database (table |schema )?is locked|disk I/O error|CUDA (error|out of memory)|(MPS backend|HIP) out of memory"
    r"|NCCL error|cuDNN error|CUBLAS_STATUS|connection to server|server closed the connection|[Cc]ould not connect"
)
"""How databases and GPUs begin to say it, in exceptions of the same type as a completion can cause."""
_TRANSIENT = {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.EADDRNOTAVAIL}
_TRANSIENT |= {errno.ENOSPC, errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.EIO, errno.ESTALE}
_REFUSED_CONTENT = (400, 413, 414, 422)


@dataclass(frozen=True)
class Raised:
    """A call that gave no value."""

    what: str
    """In words that follow the reward's name, such as "raised KeyError: 'x'"."""
    wrong_type: bool = False
    """It was a TypeError or an AttributeError, so the reward may want its completions in another form."""
    exception: str | None = None
    blame: Blame = "completion"
    hung: bool = False
    crashed: bool = True
    """False if the reward did not itself go wrong, but was stopped or lost its process."""


def is_client(module: str) -> bool:
    """Whether a module, by its name, is one that talks to a server."""
    return bool(_CLIENTS.match(module)) and not module.startswith("urllib.parse")


def printable(text: str) -> str:
    """A message may quote a completion, and must not steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def describe(error: BaseException, file: str | None = None) -> str:
    """One line: the exception, and where it was raised (the last place in `file`, if that is given)."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if file in (None, f.filename)]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    message = " ".join(str(error).split())[:200]
    return printable(f"{type(error).__name__}: {message}".removesuffix(": ") + place)


def raised(error: BaseException, text: str, own: OwnCode | None) -> Raised:
    wrong_type = isinstance(error, TypeError | AttributeError)
    return Raised(f"raised {describe(error)}", wrong_type, type(error).__name__, blame(error, text, own))


def blame(error: BaseException, text: str, own: OwnCode | None) -> Blame:
    """`text` is the completion. `own` is given for a reward that executes it, which can then raise anything."""
    chain = list(_chain(error, set()))
    if own is not None and any(_is_executed(frame, own) for link, _ in chain for frame in _frames(link)):
        return "completion"
    for link, is_cause in chain:
        if found := _of_service(link, executes=own is not None):
            return found
        if own is None and (busy := _BUSY.match(str(link))) and busy[0] not in text:
            return "outage"
        if is_cause and _is_bug(link, text, executes=own is not None):
            return "reward"
    return "completion"


def _chain(
    error: BaseException, seen: set[int], is_cause: bool = True
) -> Iterator[tuple[BaseException, bool]]:
    """Each exception behind this one, and whether it caused it or was only being handled."""
    if id(error) in seen:
        return
    seen.add(id(error))
    yield error, is_cause
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for inner in (*members, error.__cause__, error.__context__):
        if inner is not None:
            yield from _chain(inner, seen, is_cause and (inner is error.__cause__ or inner in members))


def _frames(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def _is_executed(frame: FrameType, own: OwnCode) -> bool:
    file = frame.f_code.co_filename
    libraries = ("<frozen ", "<rlvr_lab.", sysconfig.get_path("stdlib"), _PACKAGE)
    is_own = (frame.f_code.co_qualname, frame.f_code.co_firstlineno) in own
    return not is_own and "-packages" not in file and not file.startswith(libraries)


def _of_service(error: BaseException, *, executes: bool) -> Blame | None:
    """For a fault of a network, a server or the machine."""
    kinds = type(error).__mro__
    from_client = any(_CLIENTS.match(kind.__module__) for kind in kinds)
    named = any(_OUTAGES.search(kind.__name__) for kind in kinds)
    holders = (error, getattr(error, "response", None))
    codes = [getattr(holder, name, None) for holder in holders for name in ("status_code", "status", "code")]
    status = next((code for code in codes if isinstance(code, int) and 400 <= code < 600), None)
    if status and (from_client or named or hasattr(error, "status_code")):
        if status in _REFUSED_CONTENT:  # Such as a completion that is too long for a judge.
            return "completion"
        return "outage" if status >= 500 or status in (408, 409, 425, 429) else "reward"
    if from_client:
        # A client's ValueError is about what it was given, unless a server's answer could not be read.
        return None if isinstance(error, ValueError) and not isinstance(error, OSError) else "outage"
    if isinstance(error, TimeoutError):
        return None if executes or _is_own_deadline(error) else "outage"
    if executes and isinstance(error, BrokenPipeError | BlockingIOError):
        return None
    return "outage" if named or (not executes and getattr(error, "errno", None) in _TRANSIENT) else None


def _is_own_deadline(error: TimeoutError) -> bool:
    """A limit that the reward puts on its own work: by a signal's handler, on a future, or on a pattern."""
    return str(error).startswith("regex") or any(
        frame.f_globals.get("__name__", "").startswith("concurrent.futures")
        or any(isinstance(value, FrameType) for value in _arguments(frame))
        for frame in _frames(error)[-1:]
    )


def _arguments(frame: FrameType) -> Iterator[object]:
    for value in frame.f_locals.values():
        yield from value if type(value) is tuple else [value]


def _is_bug(error: BaseException, text: str, *, executes: bool) -> bool:
    """Whether the reward lacks a name, a module, a file or a variable."""
    names = [frame.f_code.co_name for frame in _frames(error)]
    if isinstance(error, ImportError):
        asked_for = "import_module" in names and str(error.name) in text
        return not asked_for and (not executes or isinstance(error, ModuleNotFoundError))
    if isinstance(error, TimeoutError):
        return False
    if isinstance(error, OSError):
        file = str(error.filename or "")
        if executes:  # A program may have failed to leave a file. It cannot have removed the compiler.
            return (
                names[-1:] == ["_execute_child"] and isinstance(error, FileNotFoundError) and "/" not in file
            )
        return error.errno != errno.ENAMETOOLONG and not (Path(file).stem and Path(file).name in text)
    if isinstance(error, KeyError):
        return any(frame.f_globals.get("__name__") == "os" for frame in _frames(error)[-1:])
    if isinstance(error, AttributeError):
        return isinstance(error.obj, ModuleType) and not executes and str(error.name) not in text
    # Not its subclass UnboundLocalError: which branch ran is up to the completion.
    return type(error) is NameError
