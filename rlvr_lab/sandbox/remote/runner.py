"""On the far side: carries out one order of `jail.program` in a fork, and reports on it in lines of text.

A line is a letter and base64: `s` once it has started, `o` and `e` for output, and `x` for its ending.
It needs Linux, and only the standard library of Python 3.10. It is no wall: the job is the same user, and all that
the job gains by taking it over is the choice of its own result.
"""

# pathlib takes longer to import than most jobs take to run.
# ruff: noqa: PTH100, PTH103, PTH123, PTH208

from __future__ import annotations

import binascii
import contextlib
import ctypes
import math
import os
import resource
import select
import signal
import sys
import threading
import time
from io import BufferedReader, BufferedWriter
from typing import Any, NoReturn

_PIPE_BYTES = 2**20  # The most that a pipe holds, so one read empties it.
_TICK_SECONDS = 0.1
_MOST_SWEEPS = 1000
_ADOPT_ORPHANS = 36  # PR_SET_CHILD_SUBREAPER


def main(
    given: BufferedReader,
    said: BufferedWriter,
    program: Any,
    usage: Any,
    request: dict[str, Any],
    order: tuple[Any, ...],
) -> NoReturn:
    def say(letter: bytes, data: bytes = b"") -> None:
        said.write(letter + binascii.b2a_base64(data))
        said.flush()

    (stdin, to_stdin), (stdout, its_stdout), (stderr, its_stderr) = os.pipe(), os.pipe(), os.pipe()
    ctypes.CDLL(None).prctl(_ADOPT_ORPHANS, 1, 0, 0, 0)
    say(b"s")
    pid = os.fork()
    if not pid:
        try:
            _become_job(program, request, [stdin, its_stdout, its_stderr])
            program.carry_out(*order)
        except OSError as error:
            os.write(2, os.fsencode(f"{error}\n"))
        finally:
            os._exit(126)
    for descriptor in (stdin, its_stdout, its_stderr):
        os.close(descriptor)

    watch = _Watch(pid, request, usage)
    threading.Thread(target=watch.feed, args=(given, to_stdin), daemon=True).start()
    threading.Thread(target=watch.wait, daemon=True).start()
    letters = {stdout: b"o", stderr: b"e"}
    room = dict.fromkeys(letters, request["output_bytes"])
    ending = ""
    while not ending:
        has_ended = watch.status is not None  # Noted first, so that its last output is read below.
        left = 0 if has_ended else min(max(watch.seconds_left(), 0), _TICK_SECONDS)
        for descriptor in set(select.select([watch.ended, *letters], [], [], left)[0]) - {watch.ended}:
            if data := os.read(descriptor, _PIPE_BYTES):
                watch.spoke = time.monotonic()
                say(letters[descriptor], data[: room[descriptor]])
                room[descriptor] -= len(data)
            else:
                del letters[descriptor]
        if min(room.values()) < 0:
            ending = "output -"
        elif has_ended:
            ending = watch.ending(program.OUT_OF_MEMORY)
        elif watch.status is None and watch.seconds_left() <= 0:
            ending = "timeout -"

    if request["background"] and ending.startswith("exited"):
        _keep_reading(list(letters))
    else:
        _end_descendants(pid)
    say(b"x", f"{ending} {time.monotonic() - watch.started}".encode())
    os._exit(0)


def _become_job(program: Any, request: dict[str, Any], streams: list[int]) -> None:
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    os.closerange(3, 256)
    os.setsid()
    os.environ.update(request["env"])
    if request["cwd"] is None:  # A job or a session, which has a working folder of its own.
        folder = os.path.abspath(os.environ.get("TMPDIR", "/tmp"))
        program._MAIN, work = f"{folder}/main.py", f"{folder}/work"
        sys.argv[:], sys.path[0] = [program._MAIN], work
        os.makedirs(work, exist_ok=True)
        os.chdir(work)
    else:
        os.chdir(request["cwd"])

    _cap(resource.RLIMIT_CORE, 0)
    if request["cpu_seconds"]:
        _cap(resource.RLIMIT_CPU, math.ceil(request["cpu_seconds"]) + 1)
    if request["disk_mb"]:
        _cap(resource.RLIMIT_FSIZE, request["disk_mb"] * 2**20)
    if request["memory_mb"]:
        with open("/proc/self/statm") as file:
            own = int(file.read().split()[0]) * resource.getpagesize()
        _cap(resource.RLIMIT_AS, own + request["memory_mb"] * 2**20)


def _cap(kind: int, most: int) -> None:
    with contextlib.suppress(ValueError):  # The service's own cap is lower already.
        resource.setrlimit(kind, (most, most))


def _end_descendants(group: int) -> None:
    """Those that have left the group become our children as their parents die."""
    targets = [-group]
    for _ in range(_MOST_SWEEPS):
        for target in targets:
            with contextlib.suppress(OSError):
                os.kill(target, signal.SIGKILL)
        if not (targets := _live_children()):
            return
        time.sleep(0.005)


def _live_children() -> list[int]:
    children = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as file:
            state, parent = file.read().rpartition(b")")[2].split()[:2]
            if int(parent) == os.getpid() and state != b"Z":
                children.append(int(pid))
    return children


def _keep_reading(descriptors: list[int]) -> None:
    """A background process that writes to a pipe with no reader would die."""
    import subprocess
    from subprocess import DEVNULL

    for descriptor in descriptors:
        with contextlib.suppress(OSError):
            subprocess.Popen("cat", stdin=descriptor, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True)


class _Watch:
    """The job's clock, which stands still while it waits for input to cross the network, or queues for a CPU."""

    def __init__(self, pid: int, request: dict[str, Any], usage: Any) -> None:
        self.pid, self.request, self.usage = pid, request, usage
        self.clock, self.queued = usage.Clock(os.open("/proc", os.O_RDONLY)), 0.0
        self.started = self.spoke = self.heard = time.monotonic()
        self.waited = self.cpu_seconds = 0.0
        self.status: int | None = None
        self.ended, self.running = os.pipe()

    def feed(self, given: BufferedReader, stdin: int) -> None:
        while True:
            since, data = time.monotonic(), given.read1(2**16)
            if data or self.spoke > self.heard:
                self.waited += time.monotonic() - max(since, self.spoke)
            self.heard = time.monotonic() if data else math.inf
            if not data:
                return os.close(stdin)
            with contextlib.suppress(BrokenPipeError):
                while data:
                    data = data[os.write(stdin, data) :]

    def wait(self) -> None:
        pid = 0
        while pid != self.pid:
            pid, status, usage = os.wait4(-1, 0)
        self.cpu_seconds, self.status = usage.ru_utime + usage.ru_stime, status
        os.close(self.running)

    def seconds_left(self) -> float:
        if time.monotonic() - self.clock.looked >= _TICK_SECONDS:
            pids = self.usage.family(self.clock.proc, self.pid)
            self.queued = self.clock.queued(pids, self.usage.cpu_seconds(self.clock.proc, pids))
        allowed: float = min(
            self.request["seconds"] + self.waited + self.queued, self.request["most_seconds"]
        )
        if self.heard < self.spoke < self.started + allowed:  # It spoke in time, and the reply is on its way.
            allowed = self.request["most_seconds"]
        return self.started + allowed - time.monotonic()

    def ending(self, out_of_memory: int) -> str:
        code = os.waitstatus_to_exitcode(self.status or 0)
        if self.cpu_seconds > (self.request["cpu_seconds"] or math.inf):
            return "timeout -"
        return f"exited {code}" if code >= 0 else "memory -" if -code == out_of_memory else "killed -"
