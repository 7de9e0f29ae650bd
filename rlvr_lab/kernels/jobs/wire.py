"""A message is two lengths, a JSON object and any bytes. Both sides use this, so it needs no torch."""

import faulthandler
import json
import os
import re
import signal
import struct
import sys
import traceback
from collections.abc import Callable
from typing import Any

FILES = ("candidate.py", "problem.py")
ALARM = "Stack (most recent call first)"
"""How faulthandler starts its report of a signal that is no crash."""
FORGED = "It sent the evaluator an answer of its own making."
_LENGTHS = struct.Struct("<II")
_LONGEST = 2**20, 2**28


def frame(message: dict[str, Any], data: bytes = b"") -> bytes:
    text = json.dumps(message).encode()
    return _LENGTHS.pack(len(text), len(data)) + text + data


def read(take: Callable[[int], bytes]) -> tuple[dict[str, Any], bytes]:
    """Raises ValueError for anything but a message."""
    lengths = _LENGTHS.unpack(take(_LENGTHS.size))
    if any(length > most for length, most in zip(lengths, _LONGEST, strict=True)):
        raise ValueError("too long")
    if not isinstance(message := json.loads(take(lengths[0])), dict):
        raise ValueError("not an object")
    return message, take(lengths[1])


class Line:
    """A job's end. It moves out of the way, so that the code inside may print, and reads no order by mistake."""

    def __init__(self) -> None:
        self._in, self._out = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        nowhere = os.open(os.devnull, os.O_RDWR)
        os.dup2(nowhere, 0)
        os.dup2(nowhere, 1)
        faulthandler.enable(all_threads=False)
        faulthandler.register(
            signal.SIGALRM, all_threads=False, chain=True
        )  # It reports, and then dies of it.

    def move(self, source: int, sink: int) -> None:
        """To two other descriptors, which leaves this process no way to the host."""
        for new, file in ((source, self._in), (sink, self._out)):
            os.dup2(new, file.fileno(), inheritable=False)
            os.close(new)

    def say(self, message: dict[str, Any], data: bytes = b"") -> None:
        self._out.write(frame(message, data))
        self._out.flush()

    def hear(self) -> tuple[dict[str, Any], bytes]:
        if not self._in.peek(1):
            os._exit(0)
        return read(self._in.read)

    def say_raised(self) -> None:
        """The exception that is being handled, with the last line of the user's that it passed through."""
        error = sys.exc_info()[1]
        frames = traceback.extract_tb(sys.exc_info()[2])
        own = [(each, name) for each in frames if (name := each.filename.rpartition("/")[2]) in FILES]
        where = "".join(f" at line {each.lineno} of {name} ({each.line})" for each, name in own[-1:])
        said = f"It raised {type(error).__name__}{where}: {str(error)[:1000]}".removesuffix(": ")
        # torch has a type for only some of these.
        is_memory = re.search(r"MemoryError|out of memory|allocate memory|ALLOC_FAILED", said)
        self.say({"raised": said} | ({"memory": True} if is_memory else {}))
