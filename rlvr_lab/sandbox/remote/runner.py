"""On a server or in a rented sandbox: runs one job in a fork, under the supervisor, and reports in lines of text.

A line is a letter and base64: `s` once it has started, `o` and `e` for output, and `x` for its ending. Some services
carry nothing but text. The runner does not isolate: the job is the same user, and all that the job gains by taking it
over is the choice of its own result. It needs Linux, and only Python 3.10's standard library.
"""

# pathlib takes longer to import than most jobs take to run.
# ruff: noqa: PTH100, PTH103, PTH123, PTH208

import binascii
import contextlib
import ctypes
import math
import os
import resource
import signal
import sys
import time
from typing import Any, NoReturn

from rlvr_lab.sandbox import program, supervisor
from rlvr_lab.sandbox.supervisor import Ending, Request

_SCAN_SECONDS = 0.1
_MOST_SWEEPS = 1000
_ADOPT_ORPHANS = 36  # PR_SET_CHILD_SUBREAPER


def main(from_host: int, to_host: int, request: Request, action: tuple[Any, ...]) -> NoReturn:
    """The job's own input is whatever follows on `from_host`."""
    pipes, streams = supervisor.make_pipes()
    ctypes.CDLL(None).prctl(_ADOPT_ORPHANS, 1, 0, 0, 0)
    supervisor.write_all(to_host, _line(b"s"))
    if not (pid := os.fork()):
        try:
            _confine(request, streams)
            program.run(*action)
        except OSError as error:
            os.write(2, os.fsencode(f"{error}\n"))
        finally:
            os._exit(126)
    supervisor.close_all(*streams)

    job, relay = _Job(pid, request), _TextRelay(request, pipes, from_host, to_host)
    status, code = supervisor.supervise(job, relay)
    if job.allows_background and status == "exited":
        _keep_reading(list(relay.outputs))
    report = f"{status} {code} {time.monotonic() - job.started}"
    supervisor.write_all(to_host, relay.for_host + _line(b"x", report.encode()))
    os._exit(0)


def _line(letter: bytes, data: bytes = b"") -> bytes:
    return letter + binascii.b2a_base64(data)


def _confine(request: Request, streams: list[int]) -> None:
    program.use_streams(streams)
    os.closerange(3, 256)
    os.setsid()
    os.environ.update(request["env"])
    if request["cwd"] is None:  # A job or a session, which has a working folder of its own.
        folder = os.path.abspath(os.environ.get("TMPDIR", "/tmp"))
        program.MAIN, work = f"{folder}/main.py", f"{folder}/work"
        sys.argv[:], sys.path[0] = [program.MAIN], work
        program.unload_own_modules()
        os.makedirs(work, exist_ok=True)
        os.chdir(work)
    else:
        os.chdir(request["cwd"])

    limits = {resource.RLIMIT_CORE: 0}
    if request["cpu_seconds"]:
        limits[resource.RLIMIT_CPU] = math.ceil(request["cpu_seconds"]) + 1
    if request["disk_mb"]:
        limits[resource.RLIMIT_FSIZE] = request["disk_mb"] * 2**20
    if request["memory_mb"]:
        limits[resource.RLIMIT_AS] = program.address_space() + request["memory_mb"] * 2**20
    program.set_limits(limits)


class _Job(supervisor.Processes):
    """Our descendants. Their memory and CPU time are held by resource limits, and by the service."""

    def __init__(self, pid: int, request: Request) -> None:
        super().__init__(pid, request, os.open("/proc", os.O_RDONLY))
        self.allows_background, self.credit = request["background"], 0.0

    def pids(self) -> list[str]:
        return []

    def is_out_of_memory(self, pids: list[str]) -> bool:
        return False

    def cpu_seconds(self, pids: list[str]) -> float:
        return 0.0

    def queued(self, pids: list[str], cpu: float) -> float:
        if time.monotonic() - self.clock.looked >= _SCAN_SECONDS:  # This /proc may show many strangers.
            family = supervisor.family(self.proc, self.pid)
            self.credit = self.clock.queued(family, supervisor.cpu_seconds(self.proc, family))
        return self.credit

    def verdict(self, ending: Ending) -> Ending:
        """The resource limit counts in whole seconds."""
        return ("timeout", None) if self.first_cpu > (self.request["cpu_seconds"] or math.inf) else ending

    def kill(self) -> None:
        """Those that have left the group become our children as their parents die."""
        targets = [-self.pid]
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
            os.set_blocking(descriptor, True)
            subprocess.Popen("cat", stdin=descriptor, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True)


class _TextRelay(supervisor.Relay):
    """The job's clock stands still while it waits for input to cross the network."""

    def __init__(self, request: Request, pipes: list[int], from_host: int, to_host: int) -> None:
        super().__init__(request, pipes, from_host, to_host)
        self.last_output = self.last_input = self.last_delivery = time.monotonic()
        self.waited = 0.0

    def waits_for(self) -> dict[int, int]:
        events = super().waits_for()
        if self.for_job or self.input_over:  # Nothing else holds the host's input back.
            del events[self.from_host]
        return events

    def receive(self, is_readable: bool) -> None:
        if not is_readable:
            return
        data, now = os.read(self.from_host, supervisor.CHUNK), time.monotonic()
        if data or self.last_output > self.last_input:
            self.waited += now - max(self.last_delivery, self.last_output)
        self.last_input = now if data else math.inf
        self.for_job += data
        self.input_over = not data

    def delivered(self, count: int) -> None:
        self.last_delivery = time.monotonic()

    def encode(self, stream: int, data: bytes) -> bytes:
        self.last_output = time.monotonic()
        return _line(b"o" if stream == supervisor.STDOUT else b"e", data)

    def extend(self, deadline: float) -> float:
        deadline += self.waited
        # If it wrote in time, the host's answer is on its way.
        return math.inf if self.last_input < self.last_output < deadline else deadline
