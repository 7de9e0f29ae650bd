"""Runs a reference and its mutants on the same inputs, and prints the first input on which each mutant differs.

It runs inside the sandbox, so it uses only the standard library.
"""

import ast
import contextlib
import io
import json
import math
import signal
import sys
from typing import Any

_CPU_SECONDS = 0.05  # For one call.
_TOLERANCE = 0.02


class _TooSlow(BaseException):
    pass


def _stop(*_: object) -> None:
    raise _TooSlow


def _outcome(program: Any, name: str, arguments: str) -> tuple[str, Any]:
    """Without a `name`, the program reads its one argument, and its result is the words that it prints."""
    given, printed = ast.literal_eval(arguments), io.StringIO()
    scope: dict[str, Any] = {"__name__": "solution" if name else "__main__"}
    sys.stdin = io.TextIOWrapper(io.BytesIO(b"" if name else f"{given[0]}\n".encode()))
    try:
        with contextlib.redirect_stdout(printed):
            signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_SECONDS, _CPU_SECONDS)
            try:
                exec(program, scope)
                if name:
                    return "returns", (scope.get(name) or getattr(scope["Solution"](), name))(*given)
            finally:
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    except (_TooSlow, MemoryError):
        return "slow", None
    except (Exception, SystemExit) as error:
        if name or not isinstance(error, SystemExit) or error.code:
            return "raises", type(error).__name__
    return "prints", " ".join(printed.getvalue().split())


def _alike(one: Any, other: Any) -> bool:
    """Generous, since a test may round, ignore the order, or ask only whether a result is true."""
    if isinstance(one, bool) or isinstance(other, bool):
        return bool(one) == bool(other)
    if all(isinstance(value, int | float) for value in (one, other)) and float in (type(one), type(other)):
        return math.isclose(one, other, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE) or math.isnan(one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple) and len(one) == len(other):
        return all(map(_alike, one, other)) or sorted(map(repr, one)) == sorted(map(repr, other))
    return bool(one == other)


def _witness(mutant: str, name: str, results: dict[str, tuple[str, Any]]) -> list[str] | None:
    """None if it agrees everywhere, or is too slow anywhere."""
    program, found = compile(mutant, "mutant", "exec"), None
    for arguments, (_, wanted) in results.items():
        how, value = _outcome(program, name, arguments)
        if how == "slow":
            return None
        if not found and (how == "raises" or not _alike(value, wanted)):
            found = [arguments, f"{how} {value if how == 'raises' else repr(value)}", repr(wanted)]
    return found


def compare(reference: str, name: str, mutants: list[str], known: list[str], invented: list[str]) -> None:
    """`known` and `invented` hold tuples of arguments, as literals."""
    signal.signal(signal.SIGVTALRM, _stop)
    program = compile(reference, "reference", "exec")
    _outcome(program, name, known[0])  # Its imports may be slow.
    results: dict[str, tuple[str, Any]] = {}
    for arguments in [*known, *invented]:
        how, value = first = _outcome(program, name, arguments)
        usual = arguments in known or type(value) in {type(seen) for _, seen in results.values()}
        if how not in ("slow", "raises") and usual and _outcome(program, name, arguments) == first:
            results[arguments] = first
    for number, mutant in enumerate(mutants):
        with contextlib.suppress(Exception):  # Such as a number that is too long to print.
            if found := _witness(mutant, name, results):
                print(json.dumps([number, *found]), flush=True)
