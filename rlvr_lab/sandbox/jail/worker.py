"""Process 1 of a sandbox. It runs one job at a time, and exits, taking all with it, when the host hangs up.

Each job is three messages: "ready" with the job's pipes, the host's request, and how the job ended.
"""

import _signal  # type: ignore[import-not-found]
import contextlib
import marshal
import os
import resource
import select
import signal
import socket
import traceback
from pathlib import Path
from typing import Any, NoReturn

from rlvr_lab.sandbox.jail import GPU, HIDDEN, NOBODY, PRELOAD, STOP, longest, program, usage, walls

_TICK_MS = 20
_DESCRIPTORS = 256
_ANY_CHILD = 0x40000000


def main(descriptor: int) -> NoReturn:
    host, syscall_filter = walls.become_process_one(descriptor)
    # A user's jobs can hold descriptors in transit, which count against this limit when we send ours.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    Path("/proc/self/oom_score_adj").write_text("1000")  # If the machine runs short, jobs go first.
    hidden = program.read_order(int(os.environ.pop(HIDDEN)))
    worker = _Worker(host, *walls.build_root(hidden, gpu=GPU in os.environ))
    walls.die_with_parent()
    walls.seal(syscall_filter)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A job can send process 1 only the signals that it handles.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    worker.warm_up(os.environ.pop(PRELOAD, ""))
    while True:
        worker.serve()


def _own_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()


class _Worker:
    def __init__(self, host: socket.socket, proc: int, links: dict[Path, str]) -> None:
        self.host, self.proc, self.links = host, proc, links
        self.disk_mb, self.has_disk = 1, False
        self.own_processes = 2 if os.getuid() == NOBODY else 0  # They count against the job's user.
        self.own_bytes = _own_bytes()
        self.has_gpu = bool(os.environ.pop(GPU, ""))
        self.last_pid = None
        with contextlib.suppress(OSError):
            self.last_pid = os.open("sys/kernel/ns_last_pid", os.O_WRONLY, dir_fd=proc)

    def warm_up(self, preload: str) -> None:
        # A package may look for a temporary folder as it loads, and only a disk links to a Python in /tmp.
        self._mount_disk()
        program.preload(preload)
        self.own_bytes = _own_bytes()
        program.look_like_a_script()
        walls.drop_disk()

    def serve(self) -> None:
        if not self.has_disk:
            self._mount_disk()
        pid, go = self._fork()
        exited = walls.pidfd_open(pid)
        events = select.poll()
        events.register(self.host, select.POLLIN)
        events.register(exited, select.POLLIN)

        message = STOP
        while message == STOP:  # One that was meant for the last job.
            if exited in dict(events.poll()) or not (message := self.host.recv(4096)):
                os._exit(0)
        request = marshal.loads(message)
        if request["disk_mb"] != self.disk_mb:
            self.disk_mb = request["disk_mb"]
            walls.mount_disk(self.disk_mb, resize=True)
        os.write(go, message)
        ending = self._watch(pid, events, request)

        with contextlib.suppress(ProcessLookupError):
            os.kill(-1, signal.SIGKILL)  # Every process in this namespace but us.
        with contextlib.suppress(ChildProcessError):
            while True:
                os.waitpid(-1, _ANY_CHILD)
        self.host.send(marshal.dumps(ending))
        os.close(go)
        os.close(exited)
        self.has_disk = request["keep_disk"]
        if not self.has_disk:
            walls.drop_disk()

    def _mount_disk(self) -> None:
        walls.mount_disk(self.disk_mb)
        walls.link_python(self.links)

    def _fork(self) -> tuple[int, int]:
        """Make the next job's process before it is asked for, and hand its pipes to the host."""
        if self.last_pid is not None:
            os.pwrite(self.last_pid, b"1", 0)  # Or a job's number would tell it about the jobs before.
        (stdin, to_stdin), (from_stdout, stdout), (from_stderr, stderr) = os.pipe(), os.pipe(), os.pipe()
        (wait, go), (from_job, confined) = os.pipe(), os.pipe()
        pid = os.fork()
        if not pid:
            try:
                self._be_job((stdin, stdout, stderr), confined, wait)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        os.close(confined)
        if not os.read(from_job, 1):
            os._exit(1)
        socket.send_fds(self.host, [b"ready"], [to_stdin, from_stdout, from_stderr])
        for descriptor in (stdin, to_stdin, from_stdout, stdout, from_stderr, stderr, wait, from_job):
            os.close(descriptor)
        return pid, go

    def _be_job(self, streams: tuple[int, int, int], confined: int, wait: int) -> NoReturn:
        os.setsid()
        for stream in streams:
            os.fchown(stream, NOBODY, NOBODY)
        walls.drop_privileges()
        if not self.has_disk:
            os.mkdir(program.WORK)  # noqa: PTH102
        if os.access(program.WORK + "/", os.X_OK):  # A session may have spoilt it.
            os.chdir(program.WORK)
        _signal.signal(_signal.SIGINT, _signal.default_int_handler)  # `signal` would build enums, slowly.
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        os.write(confined, b".")

        request = marshal.loads(os.read(wait, 4096))
        self.host.detach()
        os.closerange(3, 1024)
        order = program.read_order(request["size"])
        # CUDA reserves far more address space than it uses.
        space = resource.RLIM_INFINITY if self.has_gpu else self.own_bytes + request["memory_mb"] * 2**20
        for kind, most in (
            (resource.RLIMIT_AS, space),
            (resource.RLIMIT_NPROC, self.own_processes + request["processes"]),
            (resource.RLIMIT_NOFILE, _DESCRIPTORS),
            (
                resource.RLIMIT_CORE,
                1,
            ),  # Unlike 0, this also stops a dump that is piped to the host's handler.
        ):
            with contextlib.suppress(ValueError):  # The host's own limit is lower still.
                resource.setrlimit(kind, (most, most))
        program.carry_out(*order)

    def _watch(self, pid: int, events: "select.poll", request: dict[str, Any]) -> tuple[str, int | None]:
        """Wait until the job's first process ends, or all its processes together pass a limit."""
        clock, seconds, reaped_cpu = usage.Clock(self.proc), request["seconds"], 0.0
        while True:
            if self.host.fileno() in dict(events.poll(_TICK_MS)):
                if not self.host.recv(4096):
                    os._exit(0)
                return "killed", None
            while (reaped := os.wait4(-1, os.WNOHANG | _ANY_CHILD))[0]:
                child, status, used = reaped
                reaped_cpu += used.ru_utime + used.ru_stime
                if child == pid and os.WIFEXITED(status):
                    return "exited", os.WEXITSTATUS(status)
                if child == pid:
                    return "memory" if os.WTERMSIG(status) == program.OUT_OF_MEMORY else "killed", None

            pids = usage.processes(self.proc)
            if usage.holds_more_than(self.proc, pids, request["memory_mb"] * 2**20):
                return "memory", None
            cpu = reaped_cpu + usage.cpu_seconds(self.proc, pids)
            if cpu > request["cpu_seconds"] or clock.has_passed(seconds, longest(seconds), pids, cpu):
                return "timeout", None
