"""One call of a learner's function: what it returned, raised and printed, and whether that is the right result."""

import copy
import dis
import io
import math
import re
import sys
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from types import FrameType
from typing import Any

Case = tuple[Any, ...]

MAX_LINES = 1_000_000
"""A call is stopped after this many lines. Unlike a time limit, it gives the same verdict on a busy machine."""
_MAX_SHOWN = 400
_DOES_NOTHING = {"RESUME", "NOP", "LOAD_CONST", "POP_TOP", "RETURN_VALUE", "RETURN_CONST"}


class EndlessLoop(BaseException):
    """Not an `Exception`, so that the learner's own `except Exception` lets it through."""


@dataclass(frozen=True)
class Attempt:
    value: Any = None
    error: BaseException | None = None
    printed: str = ""

    def __str__(self) -> str:
        return f"gave {shown(self.value)}" if self.error is None else f"raised {shown(self.error)}"

    @property
    def returned_nothing(self) -> bool:
        return self.error is None and (self.value is None or self.value is ...)

    def agrees_with(self, other: "Attempt") -> bool:
        if self.error is None and other.error is None:
            return same(self.value, other.value)
        return type(self.error) is type(other.error)


def attempt(function: Callable[..., Any], case: Case) -> Attempt:
    """Call the function on a copy of the case. Only an interrupt from the keyboard gets out."""
    arguments, printed, tracer = copy.deepcopy(case), io.StringIO(), sys.gettrace()
    with redirect_stdout(printed), warnings.catch_warnings(action="ignore"):
        sys.settrace(_line_limit(getattr(function, "__globals__", None)))
        try:
            return Attempt(_plain(function(*arguments)), printed=printed.getvalue())
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            return Attempt(error=error, printed=printed.getvalue())
        finally:
            sys.settrace(tracer)


def _line_limit(notebook: dict[str, Any] | None) -> Callable[[FrameType, str, Any], Any]:
    """A tracer that counts the lines of the notebook's own functions, and not those of the libraries they call."""
    lines = 0

    def count(frame: FrameType, event: str, argument: Any) -> Any:
        nonlocal lines
        lines += 1
        if lines > MAX_LINES:
            raise EndlessLoop
        return count

    return lambda frame, event, argument: count if frame.f_globals is notebook else None


def _plain(value: Any) -> Any:
    """Arrays, tensors and their scalars as Python's own lists and numbers."""
    if hasattr(value, "tolist") and not isinstance(value, type):
        return value.tolist()
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return value


def kind(value: Any) -> str:
    if isinstance(value, Real | Decimal):
        return "a number"
    if isinstance(value, list | tuple):
        return "a list"
    return "text" if isinstance(value, str) else "None" if value is None else "something else"


def same(got: Any, wanted: Any) -> bool:
    """A tuple is as good as a list and True as 1, and numbers may differ by the noise of 32-bit arithmetic."""
    if kind(got) != kind(wanted) or kind(got) == "something else":
        return False
    if kind(got) == "a list":
        return len(got) == len(wanted) and all(map(same, got, wanted))
    if kind(got) != "a number":
        return bool(got == wanted)
    try:
        return math.isclose(got, wanted, rel_tol=1e-4, abs_tol=1e-6)
    except (OverflowError, ValueError):
        return False


def shown(value: Any) -> str:
    """A `repr` that is short, cannot fail, and holds no address that would differ in the next run."""
    try:
        text = re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
    except Exception:
        text = f"<{type(value).__name__}>"
    return text if len(text) <= _MAX_SHOWN else f"{text[:_MAX_SHOWN]}…"


def is_stub(function: Callable[..., Any], given: str | None) -> bool:
    """Whether the body computes nothing, apart from the variable `given` that the lesson assigns for the learner.

    It reads bytecode, since a function that was defined in a cell may have no source to read.
    """
    if not hasattr(function, "__code__"):
        return False
    steps = list(dis.get_instructions(function.__code__))
    stores = [i for i, step in enumerate(steps) if (step.opname, step.argval) == ("STORE_FAST", given)]
    return all(step.opname in _DOES_NOTHING for step in steps[stores[0] + 1 if stores else 0 :])
