"""Inside a container: runs one job as an unprivileged user, relays its pipes, and holds it to its limits.

The warden is another user, so the job cannot signal, trace or read it, nor reach its line to the host.
"""

import contextlib
import json
import os
import select
import signal
import time
from typing import Any

from rlvr_lab.sandbox.docker import wire
from rlvr_lab.sandbox.docker.confine import Meter, become_job, oom_kills
from rlvr_lab.sandbox.jail.program import OUT_OF_MEMORY

WIPE, KEEP, HOST_GONE = 10, 11, 12  # A warden's exit status. Only a session's files are kept.
_TICK = 0.05


def serve(user: int) -> int:
    """Wait for a job, and see it through."""
    heard = bytearray()
    try:
        _say(wire.frame(wire.READY))
        request = json.loads(_wait_for(wire.START, heard))
        if not _Relay(request, user, heard).run():
            _wait_for(wire.DONE, heard)  # Input that is still on its way must not reach the next job.
    except (EOFError, BrokenPipeError):
        return HOST_GONE
    return KEEP if request["keep_disk"] else WIPE


def kill_others() -> None:
    """Kill every process in the container but the first and this one."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(-1, signal.SIGKILL)


def _listen(heard: bytearray) -> None:
    data = os.read(0, wire.CHUNK)
    if not data:
        raise EOFError
    heard += data


def _wait_for(wanted: int, heard: bytearray) -> bytes:
    while True:
        for kind, body in wire.frames(heard):
            if kind == wanted:
                return body
        _listen(heard)


def _say(data: bytes | bytearray) -> None:
    while data:
        select.select([], [1], [])
        data = data[os.write(1, data) :]


class _Relay:
    def __init__(self, request: dict[str, Any], user: int, heard: bytearray) -> None:
        self.heard, self.oom_kills = heard, oom_kills()
        os.seteuid(user)  # The pipes are the job's, so that it can open them again as /dev/stdin.
        (stdin, self.stdin), (stdout, its_stdout), (stderr, its_stderr) = os.pipe(), os.pipe(), os.pipe()
        os.seteuid(0)
        self.failure, failure = os.pipe()
        self.pid = os.fork()
        if not self.pid:
            become_job(request, user, [stdin, its_stdout, its_stderr], failure)
        for descriptor in (stdin, its_stdout, its_stderr, failure):
            os.close(descriptor)
        self.meter = Meter(request, user)
        self.outputs = {stdout: wire.STDOUT, stderr: wire.STDERR}
        self.room = dict.fromkeys(self.outputs, request["output_bytes"])
        self.to_job, self.to_host = bytearray(), bytearray()
        self.taken, self.input_over, self.done = 0, False, False
        self.child_ended, wake = os.pipe()
        for descriptor in (1, wake, self.stdin, *self.outputs):
            os.set_blocking(descriptor, False)
        signal.set_wakeup_fd(wake)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def run(self) -> bool:
        """Relay until the job ends, and say whether the host is already done with it."""
        status, code = self._relay()
        seconds = time.monotonic() - self.meter.clock.started
        kill_others()
        if failure := os.read(self.failure, wire.CHUNK):
            raise SystemExit(failure.decode())
        for descriptor in list(self.outputs):
            while self._collect(descriptor):
                pass
        if min(self.room.values()) < 0:
            status, code = "output", None
        elif oom_kills() > self.oom_kills:
            status, code = "memory", None
        _say(self.to_host + wire.frame(wire.ENDED, json.dumps([status, code, seconds]).encode()))
        return self.done

    def _relay(self) -> tuple[str, int | None]:
        ready = [self.child_ended]  # It may have ended before anyone was listening.
        next_look = time.monotonic() + _TICK
        while True:
            self._feed()
            if self.child_ended in ready and (ending := self._ending()):
                return ending
            if self.done or min(self.room.values()) < 0:
                return "killed", None
            if time.monotonic() >= next_look:
                if limit := self.meter.passed():
                    return limit, None
                next_look = time.monotonic() + _TICK
            if self.to_host:
                with contextlib.suppress(BlockingIOError):
                    del self.to_host[: os.write(1, self.to_host)]
            # Never block on a write, so that time is kept and the host is heard, whoever has stopped reading.
            readers = [0, self.child_ended, *(self.outputs if len(self.to_host) < wire.WINDOW else ())]
            writers = [1] * bool(self.to_host) + [self.stdin] * bool(self.to_job)
            ready = select.select(readers, writers, [], _TICK)[0]
            for descriptor in ready:
                if descriptor == 0:
                    _listen(self.heard)
                elif descriptor == self.child_ended:
                    os.read(descriptor, wire.CHUNK)
                else:
                    self._collect(descriptor)

    def _feed(self) -> None:
        """Act on what the host has said, and pass the job as much input as it takes."""
        for kind, body in wire.frames(self.heard):
            self.to_job += body
            self.input_over |= kind == wire.CLOSE_STDIN
            self.done |= kind == wire.DONE
        if self.to_job:
            try:
                count = os.write(self.stdin, self.to_job)
            except BlockingIOError:
                count = 0
            except BrokenPipeError:
                count = len(self.to_job)
            del self.to_job[:count]
            chunks, self.taken = divmod(self.taken + count, wire.CHUNK)
            self.to_host += wire.frame(wire.TAKEN) * chunks
        if self.input_over and not self.to_job and self.stdin >= 0:
            os.close(self.stdin)
            self.stdin = -1

    def _collect(self, descriptor: int) -> bool:
        """Read some of the job's output, and say whether there may be more."""
        if self.room[descriptor] < 0:
            return False
        try:
            data = os.read(descriptor, wire.CHUNK)
        except BlockingIOError:
            return False
        if not data:
            del self.outputs[descriptor]
            return False
        self.to_host += wire.frame(self.outputs[descriptor], data[: self.room[descriptor]])
        self.room[descriptor] -= len(data)
        return True

    def _ending(self) -> tuple[str, int | None] | None:
        pid, status = os.waitpid(self.pid, os.WNOHANG)
        if not pid:
            return None
        code = os.waitstatus_to_exitcode(status)
        if code >= 0:
            return "exited", code
        return "memory" if -code == OUT_OF_MEMORY else "killed", None
