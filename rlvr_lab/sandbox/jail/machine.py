"""The processes of `local`'s machines: a starter that forks once for each, and a machine's process 1.

Root in a machine is one unprivileged user outside: yourself, or `nobody` if you are root. Each process exits, taking
all below it, when the host hangs up.

A command is four messages: "ready" with its pipes, the host's request, how it ended, and `COLLECTED` once the host
has read its output. From then on process 1 empties those pipes, so that what it left running can go on writing.
"""

import contextlib
import errno
import gc
import json
import marshal
import os
import resource
import select
import signal
import sys
import warnings  # noqa: F401 (os.execvp imports it)
from collections import deque
from pathlib import Path
from typing import NoReturn

from rlvr_lab.process.unix import UnixChannel
from rlvr_lab.sandbox import program, supervisor
from rlvr_lab.sandbox.jail import COLLECTED, isolation, overlay, transfers
from rlvr_lab.sandbox.program import NOBODY
from rlvr_lab.sandbox.supervisor import Ending, Request

_DESCRIPTORS = 1024
_CAPABILITIES = (0, 1, 3, 4, 5, 6, 7, 10)
"""CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID and NET_BIND_SERVICE, over the machine's own things."""
_MARK = 10
"""RLIMIT_LOCKS, which the kernel no longer uses. Set to a command's number, it passes to all its descendants."""


def main(host: UnixChannel) -> NoReturn:
    """The starter. Each message asks for a machine, and carries its channel and a stream of its files."""
    with contextlib.suppress(EOFError):
        host = isolation.become_process_one(host, network=True)  # Each machine chooses.
        syscall_filter, _ = marshal.loads(host.receive())
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        system = overlay.prepare()
        isolation.die_with_parent()
        sys.meta_path.clear()  # From here on, an import would run a file that a machine had written.
        untouched = {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE, signal.SIGXFSZ}
        for number in signal.valid_signals() - untouched:
            signal.signal(number, signal.SIG_DFL)  # Process 1 then gets none, and commands ignore none.
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        gc.freeze()
        host.send(b"ready")
        while True:
            message, descriptors = host.receive(), host.take_descriptors()
            with contextlib.suppress(OSError):  # With no process to be had, the host sees its channel close.
                if not os.fork():
                    try:
                        host.close()
                        _be_machine(system, syscall_filter, marshal.loads(message), *descriptors)
                    finally:
                        os._exit(0)
            supervisor.close_all(*descriptors)
    os._exit(0)


def _be_machine(
    system: overlay.System, syscall_filter: bytes, request: Request, channel: int, files: int
) -> None:
    host = UnixChannel(channel)
    try:
        # A user namespace each, so that their processes count apart.
        isolation.enter_namespaces(network=request["network"])
        for name, text in (("setgroups", "deny"), ("uid_map", f"0 {NOBODY} 1"), ("gid_map", f"0 {NOBODY} 1")):
            Path("/proc/self", name).write_text(text)
        Path("/proc/self/oom_score_adj").write_text("1000")  # If the host runs short, machines go first.
        if os.fork():
            return
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        disk, proc, image_size = overlay.build(system, request, files)
        isolation.seal(syscall_filter)
        isolation.bound_capabilities(_CAPABILITIES)
        if request["network"]:
            overlay.share_network(request["resolver"])
        else:
            overlay.raise_loopback()
    except Exception as error:
        failure = {"error": str(error), "overlay_refused": isinstance(error, overlay.OverlayRefused)}
        host.send(json.dumps(failure).encode())
        return
    host.send(json.dumps({"image_size": image_size}).encode())
    with contextlib.suppress(EOFError):
        _Init(host, proc, disk, request["memory_mb"]).serve()
    supervisor.kill_namespace()
    host.close()  # The host need not wait while the kernel takes the mounts apart.


class _Init:
    """Process 1 of a machine. It runs one command at a time, and watches all that they leave running."""

    def __init__(self, host: UnixChannel, proc: int, disk: int, memory_mb: int) -> None:
        self.host, self.proc, self.disk, self.memory = host, proc, disk, memory_mb * 2**20
        self.number = 0
        """Of the latest command."""
        self.outputs: deque[int] = deque()
        """Of commands that have ended."""

    def serve(self) -> NoReturn:
        while True:
            pipes, streams = supervisor.make_pipes()
            self.host.send(b"ready", descriptors=pipes)
            os.close(pipes[0])
            status, code = self._run(marshal.loads(self._next_message()), streams)
            self.host.send(f"{status} {code}".encode())
            while self._next_message() != COLLECTED:  # It passed its limit on output just as it ended.
                self.kill(self.number)
            self.outputs += pipes[1:]
            self.drain()

    def _next_message(self) -> bytes:
        """Wait for the host, and meanwhile watch what runs in the background."""
        events = {self.host.reader: select.POLLIN}
        while not supervisor.wait(events, _Command.tick if supervisor.reap_children() else None):
            self.drain()
            self.hold_memory()
        return self.host.receive()

    def _run(self, request: Request, streams: list[int]) -> Ending:
        self.number += 1
        try:
            if not (pid := os.fork()):
                try:
                    _be_command(self.number, request, streams, self.disk)
                finally:
                    os._exit(errno.EIO)
        except BlockingIOError:  # The machine has used up the processes that the host allows its user.
            return "killed", None
        finally:
            supervisor.close_all(*streams)
        command = _Command(self, pid, request)
        ending = supervisor.supervise(command, supervisor.Direct(self.host))
        os.close(command.wake)
        if request["verb"] in ("pack", "snapshot"):
            with contextlib.suppress(ProcessLookupError):
                os.kill(-1, signal.SIGCONT)
        return ending

    def pids_of(self, number: int) -> list[str]:
        return [pid for pid in supervisor.processes(self.proc) if _number_of(pid) == number]

    def hold_memory(self) -> int | None:
        """If the machine holds too much, end the command that has the largest process, and return its number."""
        pids = supervisor.processes(self.proc)
        if not supervisor.holds_more_than(self.proc, pids, self.memory):
            return None
        if (number := _number_of(supervisor.largest(self.proc, pids))) is not None:
            self.kill(number)
        return number

    def kill(self, number: int) -> None:
        """End a command's processes, and wait for them. None is reaped, so forks soon find no room."""
        ended: set[str] = set()
        for _ in range(20):
            if not (pids := [pid for pid in self.pids_of(number) if pid not in ended]):
                return
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            for pid in pids:
                with contextlib.suppress(OSError), open(isolation.pidfd_open(int(pid)), "rb", 0) as exited:  # noqa: PTH123
                    select.select([exited], [], [], 1)
            ended.update(pids)
        with contextlib.suppress(ProcessLookupError):
            os.kill(-1, signal.SIGKILL)

    def drain(self) -> None:
        """Once a tick, so a process that writes without end is slowed down, and costs us little."""
        for output in select.select(self.outputs, [], [], 0)[0]:
            if not supervisor.discard(output):
                self.outputs.remove(output)
                os.close(output)
        while len(self.outputs) > _DESCRIPTORS // 2:
            os.close(self.outputs.popleft())


class _Command(supervisor.Processes):
    """The processes that carry the latest command's number. Memory is the whole machine's."""

    allows_background, reports_memory = True, False

    def __init__(self, init: _Init, pid: int, request: Request) -> None:
        super().__init__(pid, request, init.proc, isolation.pidfd_open(pid))
        self.init = init

    def pids(self) -> list[str]:
        return self.init.pids_of(self.init.number)

    def is_out_of_memory(self, pids: list[str]) -> bool:
        self.init.drain()
        return self.init.hold_memory() == self.init.number

    def cpu_seconds(self, pids: list[str]) -> float:
        """Without the orphans that we have reaped, which may be another command's."""
        return supervisor.cpu_seconds(self.proc, pids)

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):  # It may not have had its mark yet.
            isolation.pidfd_send_signal(self.wake, signal.SIGKILL)
        supervisor.wait({self.wake: select.POLLIN})
        self.init.kill(self.init.number)


def _number_of(pid: str) -> int | None:
    """Of the command that a process came from, whatever session or parent it has now. None if it has gone."""
    try:
        return resource.prlimit(int(pid), _MARK)[1]
    except OSError:
        return None


def _be_command(number: int, request: Request, streams: list[int], disk: int) -> NoReturn:
    """In a fork: confine it, and carry out what comes on its standard input. A transfer exits with its errno."""
    os.setsid()
    program.use_streams(streams)
    if (verb := request["verb"]) == "snapshot":
        os.fchdir(disk)
    os.closerange(3, _DESCRIPTORS)
    resource.setrlimit(_MARK, (number, number))
    isolation.keep_capabilities(_CAPABILITIES)
    arguments = program.read_action(request["size"])
    if verb == "exec":
        _exec(request, *arguments)
    try:
        transfers.run(verb, list(overlay.KEPT if verb == "snapshot" else arguments), request["most_bytes"])
    except OSError as error:
        os._exit(error.errno or errno.EIO)
    os._exit(0)


def _exec(request: Request, argv: list[bytes], cwd: bytes, env: dict[bytes, bytes]) -> NoReturn:
    try:
        os.chdir(cwd)
    except OSError as error:
        os.write(2, b"%s: %s\n" % (cwd, str(error.strerror).encode()))
        os._exit(126)
    os.environb.clear()
    os.environb.update(env)
    limits = {
        resource.RLIMIT_NPROC: 1 + request["processes"],  # Process 1 counts too.
        resource.RLIMIT_NOFILE: _DESCRIPTORS,
        resource.RLIMIT_CORE: 1,  # Unlike 0, this also stops a dump that is piped to the host's handler.
        resource.RLIMIT_DATA: (request["memory_mb"] + 16) * 2**20,  # With room for this Python.
    }
    program.set_limits(limits)
    program.run("exec", argv)
