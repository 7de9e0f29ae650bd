"""The host's hold on its workers: one for each job that runs at once, started when first needed."""

import array
import contextlib
import marshal
import os
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rlvr_lab.sandbox.base import PipedJob
from rlvr_lab.sandbox.jail import GPU, HIDDEN, PATIENCE, STOP, layout
from rlvr_lab.sandbox.jail.answers import installed_answers
from rlvr_lab.sandbox.jail.syscalls import syscall_filter
from rlvr_lab.sandbox.protocol import Ending, Limits, SandboxError

_ANSWER_SECONDS = 120
_SLACK_SECONDS = 60
# Empty stand-ins for the packages above `jail`, whose imports would make every fork slower.
_BOOT = """import sys
for name in ("rlvr_lab", "rlvr_lab.sandbox"):
    sys.modules[name] = type(sys)(name)
    sys.modules[name].__path__ = [sys.argv[1]]
from rlvr_lab.sandbox.jail.{} import main
main(int(sys.argv[2]))"""


def _environment(gpu: bool) -> dict[str, str]:
    """All that a job inherits."""
    toolkit = layout.cuda_home()
    # The executable may be a lone link, such as uv's ~/.local/bin/python3.12, with no `python` beside it.
    programs = [Path(sys.executable).parent, Path(sys.prefix, "bin"), "/usr/local/bin", "/usr/bin", "/bin"]
    environment = {
        "PATH": ":".join(dict.fromkeys(map(str, programs))),
        "HOME": "/tmp/work",
        "LANG": "C.UTF-8",
        "PYTHONHASHSEED": "0",  # Or the order of a set, and so a reward, would depend on the worker.
        # Each thread's arena and stack would count against the limit on memory.
        "MALLOC_ARENA_MAX": "1",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    if toolkit:
        environment["CUDA_HOME"] = str(toolkit)
    if "LD_LIBRARY_PATH" in os.environ:  # Some builds of Python find their own library no other way.
        environment["LD_LIBRARY_PATH"] = f"{sys.base_prefix}/lib"
    if gpu:  # In a container, the driver's libraries are often found no other way.
        folders = [f"{sys.base_prefix}/lib", "/usr/local/nvidia/lib64", os.environ.get("LD_LIBRARY_PATH")]
        environment["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
    return environment


def socket_pair() -> tuple[socket.socket, socket.socket]:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    ours.settimeout(_ANSWER_SECONDS)
    return ours, theirs


class Line:
    """The socket to a process 1. Any failure to hear from it is a `SandboxError`."""

    socket: socket.socket
    _stop: Callable[[], str | None]

    def begin(self, request: dict[str, Any]) -> list[int]:
        """Start a job, and return its three pipes and a descriptor that is readable once it has ended."""
        pipes = self.receive()[1]
        try:
            if len(pipes) != 3:
                raise OSError("too many open files")
            pipes.append(os.dup(self.socket.fileno()))  # The job's own, as another thread may close the pool.
            self.socket.send(marshal.dumps(request))
        except BaseException:
            for pipe in pipes:
                os.close(pipe)
            raise
        return pipes

    def ending(self, *, now: bool = False) -> tuple[Ending, int | None]:
        """How the job ended. By then, all its processes have gone."""
        if now:
            with contextlib.suppress(OSError):
                self.socket.send(STOP)
        ending: tuple[Ending, int | None] = marshal.loads(self.receive()[0])
        return ending

    def stop(self) -> str:
        """End it, and return the last line that it printed."""
        return self._stop() or ""

    def receive(self) -> tuple[bytes, list[int]]:
        try:
            message, extras, _, _ = self.socket.recvmsg(4096, socket.CMSG_SPACE(12), socket.MSG_CMSG_CLOEXEC)
        except OSError:
            message = b""
        if not message:
            raise SandboxError(f"The local sandbox's worker stopped ({self.stop() or 'it was killed'}).")
        return message, [pipe for *_, data in extras for pipe in array.array("i", data)]


class LineJob(PipedJob):
    """What `Line.begin` started. Afterwards `on_idle` is called, or else the line is stopped."""

    def __init__(self, line: Line, pipes: list[int], limits: Limits, on_idle: Callable[[], object]) -> None:
        self._line, self._on_idle = line, on_idle
        self._state = "running"
        stdin, stdout, stderr, ended = pipes
        super().__init__(stdin, stdout, stderr, ended, limits, PATIENCE * limits.seconds + _SLACK_SECONDS)

    def __del__(self) -> None:
        self.close()

    def _outcome(self, *, now: bool = False) -> tuple[Ending, int | None]:
        self._state = "unknown"  # If this is interrupted, we cannot tell whether the answer was read.
        ending = self._line.ending(now=now)
        self._state = "idle"
        return ending

    def _release(self) -> None:
        os.close(self._ended)
        try:
            if self._state == "running":
                with contextlib.suppress(SandboxError):
                    self._outcome(now=True)
        finally:
            self._on_idle() if self._state == "idle" else self._line.stop()


class Worker(Line):
    """A process that runs the `main` of a module of `jail`."""

    def __init__(self, module: str = "worker", settings: Mapping[str, str] | None = None) -> None:
        package = Path(__file__).resolve().parents[2]
        self._hidden = marshal.dumps(installed_answers(package)) if module == "worker" else b""
        self._settings = {**(settings or {}), HIDDEN: str(len(self._hidden))}
        self.socket, theirs = socket_pair()
        boot = _BOOT.format(module)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-s", "-c", boot, str(Path(__file__).parents[1]), str(theirs.fileno())],
                stdin=subprocess.PIPE,  # Pipes, as a job's will be, since it keeps Python's objects for them.
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                env=_environment(GPU in self._settings) | self._settings,
                cwd="/",
                start_new_session=True,
            )
        self._stop = weakref.finalize(self, _stop, self.socket, self._process, os.getpid())

    def greet(self) -> None:
        self.receive()
        layout.map_users(self._process.pid)
        self.socket.send(syscall_filter(GPU in self._settings))
        assert self._process.stdin
        rest = memoryview(self._hidden)
        with contextlib.suppress(BrokenPipeError):  # If it has died, its last words will say why.
            while rest:
                rest = rest[os.write(self._process.stdin.fileno(), rest) :]


def _stop(channel: socket.socket, process: "subprocess.Popen[bytes]", owner: int) -> str:
    said = b""
    if os.getpid() == owner:  # A fork of the host only lets go.
        with contextlib.suppress(OSError):
            channel.shutdown(socket.SHUT_RDWR)
        try:
            said = process.communicate(timeout=10)[0]
        except subprocess.TimeoutExpired:
            process.kill()
            said = process.communicate()[0]
    channel.close()
    return said.decode(errors="replace").strip().rpartition("\n")[2]


class Pool:
    def __init__(self, settings: Mapping[str, str] | None = None) -> None:
        self._settings = settings
        self._lock = threading.RLock()  # A job that is collected gives its worker back, at any moment.
        self._idle: list[Worker] = []
        self._all: weakref.WeakSet[Line] = weakref.WeakSet()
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

    def start_machine(self, line: Line, request: bytes, descriptors: list[int]) -> None:
        """Hand the far end of a line to the one process that starts machines."""
        with self._lock:
            self._all.add(line)
            if self._starter:
                with contextlib.suppress(OSError):  # It was stopped, or killed while it waited.
                    socket.send_fds(self._starter.socket, [request], descriptors)
                    return
            starter = Worker("machine.starter")
            try:
                starter.greet()
                starter.receive()
                socket.send_fds(starter.socket, [request], descriptors)
            except BaseException:
                starter.stop()
                raise
            self._starter = starter
            self._all.add(starter)

    def give_back(self, worker: Worker) -> None:
        with self._lock:
            if worker in self._all:
                self._idle.append(worker)

    def close(self) -> None:
        with self._lock:
            workers = list(self._all)
            self._all.clear()
            self._idle.clear()
        for worker in workers:
            worker.stop()

    def _take(self) -> Worker | None:
        with self._lock:
            return self._idle.pop() if self._idle else None

    def _begin(self, request: dict[str, Any], worker: Worker | None) -> tuple[Worker, list[int]]:
        try:
            if not worker:
                worker = Worker(settings=self._settings)
                with self._lock:
                    self._all.add(worker)
                worker.greet()
            return worker, worker.begin(request)
        except BaseException as error:
            if worker:
                worker.stop()
            if isinstance(error, OSError):
                raise SandboxError(f"The local sandbox could not start a job ({error}).") from error
            raise


def _let_go() -> None:
    """A fork of the host starts its own workers. Holding the host's would keep them alive after it."""
    for pool in _pools:
        pool._lock = threading.RLock()
        pool.close()


_pools: weakref.WeakSet[Pool] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go)
