"""How text shows in a terminal or a notebook. What a model, a reward or a server wrote stays text."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import wraps
from html import escape
from typing import Any, TextIO

# Control characters but tab and newline, those that reorder a line, and halves of surrogate pairs.
_CONTROL = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]|\r(?!\n)"
)
_PROGRESS_BAR = re.compile(r"\r|(\x1b\[A)+\Z|")  # How tqdm's writes begin.


def printable(text: str) -> str:
    """With whatever a terminal would obey written out, as JSON writes it."""
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


class _Escaping:
    def __init__(self, stream: TextIO, *, has_bars: bool) -> None:
        self._stream, self._has_bars = stream, has_bars

    def write(self, text: str) -> int:
        bar = _PROGRESS_BAR.match(text) if self._has_bars else None
        start = bar.end() if bar else 0
        self._stream.write(text[:start] + printable(text[start:]))
        return len(text)

    def isatty(self) -> bool:
        """Libraries ask standard output before they use colour, and standard error before they draw a bar."""
        return self._has_bars and self._stream.isatty()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def escaping_output() -> Iterator[None]:
    """Everything that is printed meanwhile is made `printable`."""
    out: Any = _Escaping(sys.stdout, has_bars=False)
    err: Any = _Escaping(sys.stderr, has_bars=True)
    with redirect_stdout(out), redirect_stderr(err):
        yield


def notice(text: str) -> None:
    """Say something that is neither a result nor a fault. A notebook would show standard error in red."""
    in_notebook = hasattr(sys.stdout, "pub_thread")  # ipykernel's stream.
    print(printable(text), file=sys.stdout if in_notebook else sys.stderr, flush=True)


class Printed:
    """A result whose `repr` is a few lines for people to read, and is always `printable`."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if own := vars(cls).get("__repr__"):
            cls.__repr__ = wraps(own)(lambda self: printable(own(self)))  # type: ignore[method-assign]

    def _repr_html_(self) -> str:
        """Wrapped between words. As plain text, JupyterLab would break a long line in the middle of one."""
        style = "white-space:pre-wrap;word-break:normal;overflow-wrap:anywhere;margin:0"
        return f'<pre style="{style}">{escape(repr(self))}</pre>'
