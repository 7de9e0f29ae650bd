"""The host's side of `runner`: an order as bytes, and the lines that come back."""

import base64
import functools
import marshal
from importlib import resources
from typing import Any, get_args

from rlvr_lab.sandbox.jail import PATIENCE
from rlvr_lab.sandbox.machines import Outcome
from rlvr_lab.sandbox.protocol import Ending, Limits, Result

BOOT = """\
import marshal, sys
given, said = open(int(sys.argv[1]), "rb"), open(int(sys.argv[2]), "wb")
sources, request, order = marshal.load(given)
program, usage, runner = modules = [type(sys)(name) for name in ("program", "usage", "runner")]
for module, source in zip(modules, sources):
    exec(compile(source, module.__name__, "exec"), vars(module))
runner.main(given, said, program, usage, request, order)
"""
"""Its arguments are the descriptors to read and to write. No command line holds any text of the user's."""

SLACK_SECONDS = 60
_LONGEST_LINE = 2**21


def most_seconds(limits: Limits) -> float:
    """When the runner ends a job at the latest, however long it has waited or queued."""
    return PATIENCE * limits.seconds


def encode(order: tuple[Any, ...], limits: Limits, **otherwise: Any) -> bytes:
    """What `BOOT` reads. The job's own input follows it."""
    request = {**vars(limits), "cpu_seconds": limits.cpu, "most_seconds": most_seconds(limits)}
    request |= {"cwd": None, "env": {}, "background": False, **otherwise}
    return marshal.dumps((_sources(), request, order), 2)  # Every Python 3 reads format 2.


@functools.cache
def _sources() -> tuple[str, ...]:
    """Read, not imported: they need Linux, and the host may be a Mac."""
    folder = resources.files("rlvr_lab.sandbox")
    return tuple(
        (folder / name).read_text("utf-8")
        for name in ("jail/program.py", "jail/usage.py", "remote/runner.py")
    )


class Transcript:
    """What a runner has said so far. The job may have taken it over, so nonsense is the job's own ending."""

    def __init__(self, limits: Limits) -> None:
        self.started = False
        self.ending: tuple[Ending, int | None, float] | None = None
        self._unread = {b"o": bytearray(), b"e": bytearray()}
        self._room = dict.fromkeys(self._unread, limits.output_bytes)
        self._rest = b""

    def add(self, data: bytes) -> None:
        *lines, self._rest = (self._rest + data).split(b"\n")
        try:
            for line in lines:
                if not self.ending:
                    self._read(line[:1], base64.b64decode(line[1:], validate=True))
            if len(self._rest) > _LONGEST_LINE:
                raise ValueError("not a line of the runner's")
        except (ValueError, KeyError):
            self.end("killed")

    def end(self, status: Ending, seconds: float = 0.0, why: str = "") -> None:
        """Unless it has ended already. `why` is added to its standard error."""
        if not self.ending:
            self.ending = (status, None, seconds)
            self._unread[b"e"] += why.encode(errors="replace")

    def take(self) -> bytes:
        """The standard output that has not been taken yet."""
        data = bytes(self._unread[b"o"])
        self._unread[b"o"].clear()
        return data

    def outcome(self) -> Outcome:
        status, code, seconds = self.ending or ("killed", None, 0.0)
        return Outcome(status, code, self.take(), bytes(self._unread[b"e"]), seconds)

    def result(self) -> Result:
        ran = self.outcome()
        stdout, stderr = ran.stdout.decode(errors="replace"), ran.stderr.decode(errors="replace")
        return Result(ran.status, ran.exit_code, stdout, stderr, ran.seconds)

    def _read(self, letter: bytes, data: bytes) -> None:
        if letter == b"s":
            self.started = True
        elif letter == b"x":
            word, code, seconds = data.decode().split()
            status = {known: known for known in get_args(Ending)}[word]
            self.ending = (status, int(code) if status == "exited" else None, float(seconds))
        else:
            self._unread[letter] += data[: self._room[letter]]
            self._room[letter] -= len(data)
            if self._room[letter] < 0:
                self.end("output")
