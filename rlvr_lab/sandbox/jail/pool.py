"""The host's side of the workers: one for each job that runs at once, started when first needed."""

import contextlib
import marshal
import os
import select
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

from rlvr_lab.process import UnixChannel, spawn
from rlvr_lab.sandbox.base import PATIENCE, PipedJob
from rlvr_lab.sandbox.jail import STOP, isolation
from rlvr_lab.sandbox.jail.answers import installed_answers
from rlvr_lab.sandbox.protocol import Ending, Limits, SandboxError

_ANSWER_SECONDS = 120
_SLACK_SECONDS = 60
_CLOSE_SECONDS = 60


class Connection:
    """The channel to a process 1. Any failure to hear from it is a `SandboxError`.

    `hang_up` ends that process, and may return the last line that it printed. It is called once, at the latest
    when this is collected. In a fork of the host, the channel is only closed.
    """

    def __init__(self, channel: UnixChannel, hang_up: Callable[[], str | None]) -> None:
        self.channel = channel
        self._stop = weakref.finalize(self, _close, channel, hang_up, os.getpid())

    def begin(self, request: dict[str, Any]) -> list[int]:
        """Start a job, and return its three pipes and a descriptor that is readable once it has ended."""
        self.receive()
        pipes = self.channel.take_descriptors()
        try:
            if len(pipes) != 3:
                raise OSError("too many open files")
            pipes.append(os.dup(self.channel.reader))  # The job's own, as another thread may close the pool.
            self.send(marshal.dumps(request))
        except BaseException:
            for pipe in pipes:
                os.close(pipe)
            raise
        return pipes

    def ending(self, *, now: bool = False) -> tuple[Ending, int | None]:
        """How the job ended, once its descriptor is readable or else `now`. By then its processes have gone."""
        if now:
            with contextlib.suppress(OSError):
                self.send(STOP)
        status, code = self.receive(has_come=not now).decode().split()
        return cast(Ending, status), int(code) if status == "exited" else None

    def send(self, message: bytes, descriptors: Sequence[int] = ()) -> None:
        """Raises OSError if it has gone, or does not listen in time."""
        try:
            self.channel.send(message, deadline=time.monotonic() + _ANSWER_SECONDS, descriptors=descriptors)
        except (EOFError, ValueError):  # The latter if another thread has just closed it.
            raise BrokenPipeError("its worker has gone") from None

    def receive(self, *, has_come: bool = False) -> bytes:
        with contextlib.suppress(OSError, EOFError, ValueError):
            return self.channel.receive(deadline=None if has_come else time.monotonic() + _ANSWER_SECONDS)
        raise SandboxError(f"The local sandbox's worker stopped ({self.stop() or 'it was killed'}).")

    def stop(self) -> str:
        """End it, and return the last line that it printed."""
        return self._stop() or ""


def _close(channel: UnixChannel, hang_up: Callable[[], str | None], owner: int) -> str | None:
    with contextlib.closing(channel):
        return hang_up() if os.getpid() == owner else None


class WorkerJob(PipedJob):
    """What `Connection.begin` started. Afterwards `on_idle` is called, or else the connection is stopped."""

    def __init__(
        self, connection: Connection, pipes: list[int], limits: Limits, on_idle: Callable[[], object]
    ) -> None:
        self._connection, self._on_idle = connection, on_idle
        self._state = "running"
        super().__init__(pipes[:3], pipes[3], limits, PATIENCE * limits.seconds + _SLACK_SECONDS)

    def __del__(self) -> None:
        self.close()

    def _outcome(self, *, now: bool = False) -> tuple[Ending, int | None]:
        self._state = "unknown"  # If this is interrupted, we cannot tell whether the answer was read.
        ending = self._connection.ending(now=now)
        self._state = "idle"
        return ending

    def _stop(self) -> None:
        os.close(self._ended)
        try:
            if self._state == "running":
                with contextlib.suppress(SandboxError):
                    self._outcome(now=True)
        finally:
            self._on_idle() if self._state == "idle" else self._connection.stop()


class Worker(Connection):
    """A process that runs the `main` of `jail.worker` or `jail.machine`."""

    def __init__(self, module: str, *arguments: object, gpu: bool = False) -> None:
        started = spawn(
            f"rlvr_lab.sandbox.jail.{module}:main",
            *arguments,
            env=_environment(gpu),
            cwd="/",
            stdin=subprocess.PIPE,  # Pipes, as a job's will be, since it keeps Python's objects for them.
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            new_session=True,
            bare=True,
        )
        super().__init__(started.channel, lambda: _end_worker(started.channel, started.process))
        self._pid, self._gpu = started.process.pid, gpu

    def isolate(self, hidden: tuple[str, ...] = ()) -> None:
        """The host's part in `isolation.become_process_one`. Then it gets its filter, and the paths to hide."""
        self.receive()
        isolation.map_users(self._pid)
        with contextlib.suppress(BrokenPipeError):  # If it has died, its last line will say why.
            self.send(b"mapped")
            self.send(marshal.dumps((isolation.syscall_filter(self._gpu), hidden)))


def _end_worker(channel: UnixChannel, process: "subprocess.Popen[bytes]") -> str:
    channel.shutdown()
    try:
        printed = process.communicate(timeout=10)[0]
    except subprocess.TimeoutExpired:
        process.kill()
        printed = process.communicate()[0]
    return printed.decode(errors="replace").strip().rpartition("\n")[2]


def _end_machine(channel: UnixChannel) -> None:
    with contextlib.suppress(OSError):
        channel.socket.shutdown(socket.SHUT_WR)
        closed = select.poll()
        closed.register(channel, select.POLLHUP)
        closed.poll(_CLOSE_SECONDS * 1000)  # The machine closes its end once its processes have gone.


def _environment(gpu: bool) -> dict[str, str]:
    """All that a job inherits."""
    toolkit = isolation.cuda_home()
    # The executable may be a lone link, such as uv's ~/.local/bin/python3.12, with no `python` beside it.
    programs = [Path(sys.executable).parent, Path(sys.prefix, "bin"), "/usr/local/bin", "/usr/bin", "/bin"]
    environment = {"PATH": ":".join(dict.fromkeys(map(str, programs))), **isolation.ENVIRONMENT}
    if toolkit:
        environment["CUDA_HOME"] = str(toolkit)
    if "LD_LIBRARY_PATH" in os.environ:  # Some builds of Python find their own library no other way.
        environment["LD_LIBRARY_PATH"] = f"{sys.base_prefix}/lib"
    if gpu:  # In a container, the driver's libraries are often found no other way.
        folders = [f"{sys.base_prefix}/lib", "/usr/local/nvidia/lib64", os.environ.get("LD_LIBRARY_PATH")]
        environment["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
    return environment


class Pool:
    def __init__(self, preload: Sequence[str] = (), gpu: bool = False) -> None:
        self._preload, self._gpu = " ".join(preload), gpu
        self._lock = threading.RLock()  # A job that is collected gives its worker back, at any moment.
        self._idle: list[Worker] = []
        self._all: weakref.WeakSet[Connection] = weakref.WeakSet()
        self._starter: Worker | None = None
        _pools.add(self)

    def begin(self, request: dict[str, Any], worker: Worker | None = None) -> tuple[Worker, list[int]]:
        """Start a job on the given worker, or else on an idle one, or else on a new one."""
        if worker:
            return self._begin(request, worker)
        while worker := self._take():
            with contextlib.suppress(SandboxError):  # It was killed while it waited.
                return self._begin(request, worker)
        return self._begin(request, None)

    def start_machine(self, request: dict[str, Any], files: int) -> Connection:
        """Ask the one process that starts machines for another, which reads its disk from `files`."""
        ours, theirs = UnixChannel.pair()
        connection = Connection(ours, lambda: _end_machine(ours))
        try:
            with contextlib.closing(theirs), self._lock:
                self._all.add(connection)
                self._tell_starter(marshal.dumps(request), [theirs.fileno(), files])
        except BaseException:
            connection.stop()
            raise
        return connection

    def give_back(self, worker: Worker) -> None:
        with self._lock:
            if worker in self._all:
                self._idle.append(worker)

    def close(self) -> None:
        with self._lock:
            connections = list(self._all)
            self._all.clear()
            self._idle.clear()
        for connection in connections:
            connection.stop()

    def _take(self) -> Worker | None:
        with self._lock:
            return self._idle.pop() if self._idle else None

    def _begin(self, request: dict[str, Any], worker: Worker | None) -> tuple[Worker, list[int]]:
        try:
            if not worker:
                hidden = installed_answers(Path(__file__).resolve().parents[2])
                worker = Worker("worker", self._preload, self._gpu, gpu=self._gpu)
                with self._lock:
                    self._all.add(worker)
                worker.isolate(hidden)
            return worker, worker.begin(request)
        except BaseException as error:
            if worker:
                worker.stop()
            if isinstance(error, OSError):
                raise SandboxError(f"The local sandbox could not start a job ({error}).") from error
            raise

    def _tell_starter(self, message: bytes, descriptors: list[int]) -> None:
        if self._starter:
            with contextlib.suppress(OSError):  # It was stopped, or killed while it waited.
                return self._starter.send(message, descriptors)
        starter = Worker("machine")
        try:
            starter.isolate()
            starter.receive()
            starter.send(message, descriptors)
        except BaseException:
            starter.stop()
            raise
        self._starter = starter
        self._all.add(starter)


def _let_go() -> None:
    """A fork of the host starts its own workers. Holding the host's would keep them alive after it."""
    for pool in _pools:
        pool._lock = threading.RLock()
        pool.close()


_pools: weakref.WeakSet[Pool] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go)
