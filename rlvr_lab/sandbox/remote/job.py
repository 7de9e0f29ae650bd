"""The host's end of a `runner`: what is sent to it, the lines that come back, and a service's streams between."""

import base64
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol, get_args

from rlvr_lab.process import Bootstrap
from rlvr_lab.sandbox.base import PATIENCE, STDERR, STDOUT, Action, BaseJob, as_request
from rlvr_lab.sandbox.protocol import Ending, Limits, SandboxError

RUNNER = Bootstrap("rlvr_lab.sandbox.remote.runner:main")
SLACK_SECONDS = 60
_LONGEST_LINE = 2**21
_WRITE_BYTES = 2**18  # Modal refuses a write of more than a few MB.
_GRACE_SECONDS = 10


def most_seconds(limits: Limits) -> float:
    """When the runner ends a job at the latest, however long it has waited or queued."""
    return PATIENCE * limits.seconds


def service_seconds(limits: Limits) -> int:
    """When the service ends a runner that has failed to end its job. Whole, since 0 would mean never."""
    return math.ceil(most_seconds(limits)) + SLACK_SECONDS


def payload(action: Action, limits: Limits, from_host: int = 0, to_host: int = 1, **otherwise: Any) -> bytes:
    """What `RUNNER.FROM_DESCRIPTOR` reads, so that no command line holds any text of the user's."""
    request = as_request(limits, most_seconds=most_seconds(limits), cwd=None, env={}, background=False)
    return RUNNER.payload(from_host=from_host, to_host=to_host, request=request | otherwise, action=action)


class RunnerJob(BaseJob):
    """Reads a runner's lines. The job may have taken it over, so nonsense is the job's own ending."""

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self._has_started, self._rest = False, b""

    def _read_lines(self, data: bytes) -> None:
        *lines, self._rest = (self._rest + data).split(b"\n")
        try:
            for line in lines:
                if not self._ending:
                    self._read_line(line[:1], base64.b64decode(line[1:], validate=True))
            if len(self._rest) > _LONGEST_LINE:
                raise ValueError("not a line of the runner's")
        except (ValueError, KeyError):
            self._end("killed")

    def _read_line(self, letter: bytes, data: bytes) -> None:
        if letter == b"s":
            self._has_started = True
        elif letter == b"x":
            word, code, seconds = data.decode().split()
            status = {known: known for known in get_args(Ending)}[word]
            self._end(status, int(code) if status == "exited" else None, float(seconds))
        else:
            self._add({b"o": STDOUT, b"e": STDERR}[letter], data)

    def _end_unreported(self, status: Ending, why: str, seconds: float | None = None) -> None:
        """Unless the runner has reported an ending. `why` is added to the job's standard error."""
        if not self._ending:
            self._unread[STDERR] += why.encode(errors="replace")
            self._end(status, None, seconds)


class SandboxEnded(SandboxError):
    """The sandbox has ended, which the code in it can bring about: by using all its memory, for one."""


class Process(Protocol):
    """A program that the service has started. Its methods raise what the SDK does."""

    def write(self, data: bytes) -> None: ...

    def close_input(self) -> None: ...

    def output(self) -> Iterator[bytes]:
        """Its standard output, as it comes."""

    def ending(self) -> tuple[bool, str]:
        """After that: whether the service ended it for taking too long, and its standard error."""


class CloudJob(RunnerJob):
    """A runner in a rented sandbox. One thread writes to it and another reads.

    `explain` turns the SDK's errors into ours, and `after` is called once it has ended. `is_used` says that other
    code has run in the sandbox, which may be why the runner does not start.
    """

    def __init__(
        self,
        spawn: Callable[[], Process],
        first_input: bytes,
        limits: Limits,
        *,
        explain: Callable[[Exception], Exception],
        after: Callable[[], None] = lambda: None,
        is_used: bool = False,
    ) -> None:
        super().__init__(limits)
        self._explain, self._after, self._is_used = explain, after, is_used
        self._input: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._events: queue.SimpleQueue[bytes | tuple[bool, str] | Exception] = queue.SimpleQueue()
        self._is_quiet = threading.Event()
        self._deadline = self._started + service_seconds(limits) + SLACK_SECONDS
        self.send(first_input)
        threading.Thread(target=self._read, args=(spawn,), daemon=True).start()

    def send(self, data: bytes) -> None:
        for start in range(0, 0 if self._ending else len(data), _WRITE_BYTES):
            self._input.put(data[start : start + _WRITE_BYTES])

    def _close_input(self) -> None:
        self._input.put(None)

    def _release(self) -> None:
        self._is_quiet.set()
        self._close_input()
        self._after()

    def _pump(self) -> None:
        try:
            self._handle(self._events.get(timeout=max(self._deadline - time.monotonic(), 0)))
        except queue.Empty:
            self.close()
            raise SandboxError("The service stopped answering.") from None
        except BaseException:
            self.close()
            raise

    def _handle(self, event: bytes | tuple[bool, str] | Exception) -> None:
        has_run = self._has_started or self._is_used
        if isinstance(event, bytes):
            self._read_lines(event)
        elif isinstance(event, Exception):
            error = self._explain(event)
            if not (has_run and isinstance(error, SandboxEnded)):
                raise error from None
            self._end_unreported("killed", str(error))
        elif has_run and event[0]:
            self._end("timeout")
        elif has_run:
            self._handle(SandboxEnded(event[1][-200:]))
        else:
            why = event[1].strip().rpartition("\n")[2][-200:] or "it printed nothing"
            raise SandboxError(f"A job did not start ({why}). The image needs python3, 3.10 or later.")

    def _read(self, spawn: Callable[[], Process]) -> None:
        try:
            process = spawn()
            threading.Thread(target=self._write, args=(process,), daemon=True).start()
            for data in process.output():
                if self._ending:
                    return
                self._events.put(data)
            self._is_quiet.set()
            if not self._ending:
                self._events.put(process.ending())
        except Exception as error:
            self._events.put(error)

    def _write(self, process: Process) -> None:
        try:
            for data in iter(self._input.get, None):
                process.write(data)
            process.close_input()
        except Exception as error:
            # It may just have ended. If not, its input is lost, and the time-out to come is not its own fault.
            if not self._is_quiet.wait(_GRACE_SECONDS):
                self._events.put(error)
