"""The job that holds the tests. The model's code is not here: its names are handles on another job.

A message that starts with `HOST` is for the host, and any other is passed to the candidate.
"""

from __future__ import annotations

import builtins
import json
import os
import reprlib
import sys
from typing import Any, NoReturn

from rlvr_lab.process.channel import Channel
from rlvr_lab.verifiers.code.rpc import HOST, Lost, Peer, call

WRONG_RESULT = "the result is wrong"
_ALLOWED: dict[str, Any] = {"call": call, "iter": iter, "next": next, "bool": bool, "len": len}


class _Undefined(BaseException):
    pass


def _undefined(*arguments: Any, **keywords: Any) -> NoReturn:
    raise _Undefined


class _Examiner:
    def __init__(self, names: dict[str, str], entry: str, classes: list[str], quote: bool) -> None:
        self.names, self.entry, self.classes, self.quote = names, entry, classes, quote
        self.channel = Channel.from_stdio()
        self.space = vars(sys.modules.setdefault("tests", type(sys)("tests")))
        self.peer: Peer | None = None
        self.missing: list[str] = []

    def report(self, *message: str) -> None:
        self.channel.send(for_host(*message))

    def give_up(self, *message: str) -> NoReturn:
        self.report(*message)
        os._exit(0)

    def load(self) -> None:
        """Start the code, or start it again, and give the tests its names."""
        if self.peer is None:  # Those that a star import supplied were never the code's.
            self.names = {n: own for n, own in self.names.items() if n not in self.space or own == self.entry}
        else:
            self.report("restart")
        self.peer = Peer(self.channel, _ALLOWED)
        try:
            found = self.peer.ask("load", list(self.names.values()))
            given = {name: found[own] for name, own in self.names.items() if own in found}
        except Lost as error:
            self.give_up("unloadable", str(error))
        except Exception as error:
            self.give_up("unloadable", f"gave {_describe(error)}")
        # A name that the code lacks must not fall through to the built-in of that name.
        self.space.update(dict.fromkeys(self.names, _undefined) | given)
        self.missing = [own for name, own in self.names.items() if name not in given]

    def run(self, source: str, depends: bool) -> str:
        """Why the statement failed, or ""."""
        if depends and (self.peer is None or self.peer.lost):
            self.load()
        if peer := self.peer:
            peer.last = []
            peer.classes |= {n: self.space[n] for n in self.classes if isinstance(self.space.get(n), type)}
        try:
            exec(source, self.space)
            if depends and peer and peer.lost:  # A bare `except` swallowed it.
                raise Lost(peer.lost)
        except BaseException as error:
            if not depends and isinstance(error, SystemExit) and not error.code:
                return ""
            if not depends and (peer is None or isinstance(error, ImportError)):
                self.give_up("broken", f"`{brief(source)}` gave {_describe(error)}")
            if self.quote:
                return f"`{brief(source)}` {_why(error, peer, self.missing)}"
            return _why_unquoted(error, self.missing)
        return ""

    def never_called(self) -> bool:
        return bool(self.peer and self.peer.asked == 1 and (self.peer.theirs or self.missing))


def main(cases: list[list[tuple[str, bool]]], keep_going: bool, **about: Any) -> None:
    """Each case is statements, marked if the code can affect them."""
    examiner, failed = _Examiner(**about), False
    for case in cases:
        fault = ""
        for source, depends in case:
            why = examiner.run(source, depends) if keep_going or not fault else ""
            fault = fault or why
        failed |= bool(fault)
        if case is cases[-1] and not failed and examiner.never_called():
            examiner.give_up("broken", "they pass, and never call the code")
        examiner.report("case", fault)
        if failed and not keep_going:
            break
    os._exit(0)


def _why(error: BaseException, peer: Peer | None, missing: list[str]) -> str:
    if isinstance(error, _Undefined):
        return f"failed: the code does not define {' or '.join(missing)}"
    if isinstance(error, Lost):
        return f"failed: the code {error}"
    if not isinstance(error, AssertionError):
        return f"gave {_describe(error)}"
    if not (peer and peer.last):
        return "failed"
    [result] = peer.last
    shown = f"an object of type {result._kind}" if peer.is_handle(result) else show(result)
    return f"failed: the code returned {shown}"


def _why_unquoted(error: BaseException, missing: list[str]) -> str:
    """Nothing of the test. What the code returns or raises may echo its input."""
    if isinstance(error, _Undefined):
        return f"the code does not define {' or '.join(missing)}"
    if isinstance(error, Lost):
        return f"the code {error}"
    return WRONG_RESULT if isinstance(error, AssertionError) else raised(type(error).__name__)


def for_host(*message: str) -> bytes:
    return HOST + json.dumps(message).encode()


def raised(kind: str) -> str:
    return f"it raised {kind if isinstance(getattr(builtins, kind, None), type) else 'an exception'}"


def show(value: Any) -> str:
    try:
        return brief(reprlib.repr(value))
    except BaseException:  # An integer too long to print, or a handle on a job that has ended.
        return f"an object of type {type(value).__name__}"


def _describe(error: BaseException) -> str:
    return describe(type(error).__name__, error.args)


def describe(kind: str, details: tuple[Any, ...]) -> str:
    return brief(f"{kind}: {details[0]}" if details and isinstance(details[0], str) else kind)


def brief(text: str) -> str:
    line = " ".join(text[:1000].split())
    return line if len(line) <= 160 else f"{line[:157]}..."
