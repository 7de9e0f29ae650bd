"""Process 1 of a machine. It runs one command at a time, and exits, taking all with it, when the host hangs up.

Each command is four messages: "ready" with its pipes, the host's request, how it ended, and "heard" once the host
has read its output. From then on we empty those pipes, so that what it left running can go on writing.
"""

import contextlib
import errno
import marshal
import os
import select
import signal
import socket
from collections import deque
from typing import Any, NoReturn

from rlvr_lab.sandbox.jail import HEARD, STOP, longest, usage, walls
from rlvr_lab.sandbox.jail.machine import command

_TICK = 0.02
_ANY_CHILD = 0x40000000

Ending = tuple[str, int | None]


class Init:
    def __init__(self, host: socket.socket, proc: int, disk: int, memory_mb: int) -> None:
        self.host, self.proc, self.disk, self.memory = host, proc, disk, memory_mb * 2**20
        self.number = 0
        self.outputs: deque[int] = deque()
        """Of commands that have ended."""

    def serve(self) -> NoReturn:
        while True:
            (stdin, to_stdin), (from_stdout, stdout), (from_stderr, stderr) = os.pipe(), os.pipe(), os.pipe()
            with contextlib.suppress(ConnectionError):
                socket.send_fds(self.host, [b"ready"], [to_stdin, from_stdout, from_stderr])
            os.close(to_stdin)
            ending = self._run(marshal.loads(self._next_message()), (stdin, stdout, stderr))
            with contextlib.suppress(ConnectionError):
                self.host.send(marshal.dumps(ending))
            while self._next_message() != HEARD:  # It passed its limit on output just as it ended.
                self._kill(self.number)
            self.outputs += (from_stdout, from_stderr)
            self._drain()

    def _next_message(self) -> bytes:
        """Wait for the host, and meanwhile watch what runs in the background."""
        while not select.select([self.host], [], [], _TICK if self._reap() else None)[0]:
            self._drain()
            self._hold_memory(usage.processes(self.proc))
        return self._receive()

    def _receive(self) -> bytes:
        with contextlib.suppress(ConnectionError):
            if message := self.host.recv(4096):
                return message
        self._kill_all()
        self.host.close()  # The host need not wait while the kernel takes the mounts apart.
        os._exit(0)

    def _run(self, request: dict[str, Any], streams: tuple[int, int, int]) -> Ending:
        self.number += 1
        try:
            if not (pid := os.fork()):
                try:
                    command.carry_out(self.number, request, streams, self.disk)
                finally:
                    os._exit(errno.EIO)
        except BlockingIOError:  # The machine has used up the processes that the host allows its user.
            return "killed", None
        finally:
            for stream in streams:
                os.close(stream)
        ending = self._watch(pid, request)
        if ending[0] != "exited":
            self._kill(self.number)
        if request["verb"] in ("pack", "snapshot"):
            with contextlib.suppress(ProcessLookupError):
                os.kill(-1, signal.SIGCONT)
        return ending

    def _watch(self, pid: int, request: dict[str, Any]) -> Ending:
        """Wait until the command's first process ends, or it passes a limit."""
        clock, seconds, exited = usage.Clock(self.proc), request["seconds"], walls.pidfd_open(pid)
        try:
            while True:
                ready = select.select([self.host.fileno(), exited], [], [], _TICK)[0]
                if self.host.fileno() in ready and self._receive() == STOP:
                    return "killed", None
                while (reaped := os.waitpid(-1, os.WNOHANG | _ANY_CHILD))[0]:
                    if reaped[0] == pid:
                        return (
                            ("exited", os.WEXITSTATUS(reaped[1]))
                            if os.WIFEXITED(reaped[1])
                            else ("killed", None)
                        )

                self._drain()
                pids = usage.processes(self.proc)
                if self._hold_memory(pids) == self.number:
                    return "memory", None
                ours = [each for each in pids if command.number_of(each) == self.number]
                cpu = usage.cpu_seconds(self.proc, ours)
                if cpu > request["cpu_seconds"] or clock.has_passed(seconds, longest(seconds), ours, cpu):
                    return "timeout", None
        finally:
            with contextlib.suppress(ProcessLookupError):  # It may not have had its mark yet.
                walls.pidfd_send_signal(exited, signal.SIGKILL)
            select.select([exited], [], [])
            os.close(exited)

    def _hold_memory(self, pids: list[str]) -> int | None:
        """If the machine holds too much, end the command that has the largest process, and return its number."""
        if not usage.holds_more_than(self.proc, pids, self.memory):
            return None
        if (number := command.number_of(usage.largest(self.proc, pids))) is not None:
            self._kill(number)
        return number

    def _kill(self, number: int) -> None:
        """End a command's processes, and wait for them. None is reaped, so forks soon find no room."""
        ended: set[str] = set()
        for _ in range(20):
            pids = [
                pid
                for pid in usage.processes(self.proc)
                if pid not in ended and command.number_of(pid) == number
            ]
            if not pids:
                return
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            for pid in pids:
                with contextlib.suppress(OSError), open(walls.pidfd_open(int(pid)), "rb", 0) as exited:  # noqa: PTH123
                    select.select([exited], [], [], 1)
            ended.update(pids)
        with contextlib.suppress(ProcessLookupError):
            os.kill(-1, signal.SIGKILL)

    def _kill_all(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(-1, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            while True:
                os.waitpid(-1, _ANY_CHILD)

    def _reap(self) -> bool:
        """Say whether any process is left."""
        try:
            while os.waitpid(-1, os.WNOHANG | _ANY_CHILD)[0]:
                pass
        except ChildProcessError:
            return False
        return True

    def _drain(self) -> None:
        """Once a tick, so a process that writes without end is slowed down, and costs us little."""
        for output in select.select(self.outputs, [], [], 0)[0]:
            with contextlib.suppress(BlockingIOError):
                if not os.read(output, 2**16):
                    self.outputs.remove(output)
                    os.close(output)
        while len(self.outputs) > command.DESCRIPTORS // 2:
            os.close(self.outputs.popleft())
