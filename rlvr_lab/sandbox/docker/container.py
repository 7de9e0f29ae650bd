"""The host's end of a container that runs jobs: how it is locked down, and its jobs and sessions.

A microVM speaks the same messages, so `WarmPool`, `RelayedJob` and `RelayedSession` serve it too.
"""

import contextlib
import errno
import json
import marshal
import os
import random
import threading
import time
from collections.abc import Callable, Sequence
from typing import Protocol

import docker

from rlvr_lab.process import BadMessage, Bootstrap
from rlvr_lab.sandbox.base import PATIENCE, Action, BaseJob, JobSession, as_bytes, as_request
from rlvr_lab.sandbox.docker import engine, relay
from rlvr_lab.sandbox.protocol import Ending, Job, Limits, SandboxError
from rlvr_lab.sandbox.supervisor import BACKLOG, CHUNK

# As on `local`: a set's order is the same in every job, and threads take little of its address space.
ENVIRONMENT = ["PYTHONHASHSEED=0", "MALLOC_ARENA_MAX=1", "OMP_NUM_THREADS=1", "OPENBLAS_NUM_THREADS=1"]
_PRELOADED_MB = 1024
_LARGE_FILE = 2**22
_INIT = Bootstrap("rlvr_lab.sandbox.docker.init:main")  # So any image will do, and no host path is needed.


class Peer(Protocol):
    """A container or a microVM."""

    @property
    def closed(self) -> bool: ...

    def wait_ready(self) -> bool:
        """Wait for it to start, or to wipe up after the last job. False if it has ended instead."""

    def start(
        self, action: Action, limits: Limits, release: Callable[[], None] | None = None
    ) -> "RelayedJob":
        """Once it is ready. If it has ended instead, the job finds out why."""

    def send(self, data: bytes) -> None: ...

    def receive(self, deadline: float) -> tuple[int, bytes] | None:
        """The next message, or None if it has ended or is silent past the deadline."""

    def explain_end(self) -> Ending:
        """After that None: the job's status. Raises `SandboxError` if it was not the job's doing."""

    def close(self) -> None: ...


class WarmPool:
    """Up to `most` peers that have run a job, and wait for another."""

    def __init__(self, most: int) -> None:
        self._most, self._lock = most, threading.Lock()
        self._idle: list[tuple[tuple[int, int, int], Peer]] = []

    def start(self, action: Action, limits: Limits, make: Callable[[Limits], Peer]) -> "RelayedJob":
        """Start a job on an idle peer, or else on one from `make`."""
        peer = self.take(limits) or make(limits)
        return peer.start(action, limits, lambda: self._put_back(limits, peer))

    def take(self, limits: Limits) -> Peer | None:
        """The one that has been idle longest, of those that were made for such limits."""
        while True:
            with self._lock:
                if not (found := next((idle for idle in self._idle if idle[0] == _fixed(limits)), None)):
                    return None
                self._idle.remove(found)
            with contextlib.suppress(SandboxError):  # It was killed while nobody needed it.
                if found[1].wait_ready():
                    return found[1]

    def close(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for _, peer in idle:
            peer.close()

    def _put_back(self, limits: Limits, peer: Peer) -> None:
        with self._lock:
            if not peer.closed:
                self._idle.append((_fixed(limits), peer))
            if len(self._idle) > self._most:
                self._idle.pop(0)[1].close()


def _fixed(limits: Limits) -> tuple[int, int, int]:
    """The limits that are set when a peer is made. The others can differ from job to job."""
    return limits.memory_mb, limits.disk_mb, limits.processes


class Container:
    """It lives for as long as the connection to it is open, so it ends by itself when the host process does."""

    def __init__(
        self,
        api: docker.APIClient,
        image: str,
        runtime: str,
        security: list[str],
        owner: str,
        limits: Limits,
        preload: Sequence[str],
        gpu: bool,
    ) -> None:
        self._ending: Ending | None = None
        self._api, self._ready = api, False
        # Files are held in memory too, as are our own two processes, and under gVisor a whole kernel.
        spare = (24 if runtime == "runc" else 64) + _PRELOADED_MB * bool(preload)
        memory = f"{limits.memory_mb + limits.disk_mb + spare}m"
        host = api.create_host_config(
            runtime=runtime,
            network_mode="none",
            ipc_mode="private",
            read_only=True,
            tmpfs={"/tmp": f"exec,mode=1777,size={limits.disk_mb}m"},
            shm_size="1m",  # Enough for multiprocessing's locks.
            cap_drop=["ALL"],
            cap_add=["SETUID", "SETGID", "KILL"],  # For the supervisor. A job's user has none.
            security_opt=security,
            mem_limit=memory,
            memswap_limit=memory,
            nano_cpus=10**9,
            pids_limit=1024 + 4 * limits.processes,  # gVisor's own threads count here. The job has an rlimit.
            device_requests=[docker.types.DeviceRequest(count=-1, capabilities=[["gpu"]])] if gpu else None,
            init=False,
            auto_remove=True,
            log_config={"type": "none"},
        )
        # The kernel counts a user's processes over all containers, so each gets a user of its own.
        user = random.SystemRandom().randrange(20000, 60000)
        program = _INIT.program(user=user, preload=" ".join(preload), gpu=gpu)
        self.id: str = api.create_container(
            image,
            entrypoint=["python3", "-Xutf8", "-Bc", program],
            user="0:0",
            working_dir="/",
            environment=ENVIRONMENT,
            hostname="sandbox",
            stdin_open=True,
            healthcheck={"test": ["NONE"]},
            labels={engine.LABEL: owner},
            use_config_proxy=False,  # Or the SDK copies the host's proxy addresses, passwords and all.
            host_config=host,
        )["Id"]
        self._streams = engine.start_attached(api, self.id)

    @property
    def closed(self) -> bool:
        return self._streams.closed

    def wait_ready(self) -> bool:
        deadline = time.monotonic() + engine.WAIT_SECONDS
        while not self._ready and (message := self.receive(deadline)):
            self._ready = message[0] == relay.READY
        # A ready container sends nothing, unless it is going.
        if not self._ready or self._streams.receive(0):
            self.close()
        return not self.closed

    def start(
        self, action: Action, limits: Limits, release: Callable[[], None] | None = None
    ) -> "RelayedJob":
        self.wait_ready()
        return RelayedJob(self, action, limits, release)

    def send(self, data: bytes) -> None:
        self._ready = False
        self._streams.send(data)

    def receive(self, deadline: float) -> tuple[int, bytes] | None:
        try:
            while not (message := next(relay.decode(self._streams.stdout), None)):
                if not self._streams.receive(deadline):
                    break
        except BadMessage:  # Such as a banner, printed by the image's Python as it starts.
            self.close()
            return None
        return message

    def fault(self) -> SandboxError:
        last = self._streams.stderr.decode(errors="replace").strip().splitlines()[-1:]
        return SandboxError(
            f"A Docker container ended, or stopped answering{''.join(f' ({x})' for x in last)}."
        )

    def explain_end(self) -> Ending:
        """Give up a container that has ended or hung. Unless that came from outside, it is the job's doing."""
        try:
            self._ending = self._ending or engine.explain_end(self._api, self.id, hung=not self.closed)
        finally:
            self.close()
        return self._ending

    def close(self) -> None:
        self._streams.close()


class RelayedJob(BaseJob):
    """With a `release`, its files are wiped afterwards, and then that is called. Otherwise they are kept."""

    def __init__(
        self, peer: Peer, action: Action, limits: Limits, release: Callable[[], None] | None = None
    ) -> None:
        super().__init__(limits)
        self._peer, self._after = peer, release
        self._window, self._input_open = BACKLOG, True
        self._deadline = self._started + PATIENCE * limits.seconds
        payload = marshal.dumps(action, 4)  # For plain data, every Python 3 that we meet reads this version.
        request = as_request(limits, size=len(payload), keep_disk=not release)
        try:
            peer.send(relay.encode(relay.START, json.dumps(request).encode()))
            self.send(payload)
        except BaseException:
            self.close()
            raise

    def send(self, data: bytes) -> None:
        for start in range(0, len(data), CHUNK):
            chunk = data[start : start + CHUNK]
            while self._window < len(chunk) and not self._ending:
                self._pump()
            if self._ending or not self._input_open:
                return
            self._window -= len(chunk)
            self._peer.send(relay.encode(relay.STDIN, chunk))

    def _close_input(self) -> None:
        if self._input_open:
            self._input_open = False
            self._peer.send(relay.encode(relay.CLOSE_STDIN))

    def _pump(self) -> None:
        # The supervisor keeps the job's time. This deadline is only for a container that has hung.
        message = self._peer.receive(max(self._deadline, time.monotonic()) + engine.WAIT_SECONDS)
        if message is None:
            return self._end(self._peer.explain_end())
        kind, body = message
        if kind == relay.TAKEN:
            self._window += CHUNK
        elif kind == relay.ENDED:
            self._end(*json.loads(body))
        else:
            self._add(kind, body)

    def _release(self) -> None:
        self._peer.send(relay.encode(relay.DONE))
        if self._after:
            self._after()


class RelayedSession(JobSession):
    """Has a container or a microVM to itself, which is never used again."""

    def __init__(self, peer: Peer, limits: Limits) -> None:
        super().__init__(limits)
        self._peer = peer

    def write(self, path: str, data: bytes | str) -> None:
        """An action is held in memory whole, where a large file may not fit. That is streamed instead."""
        contents = as_bytes(data)
        if not _LARGE_FILE < len(contents) <= self._limits.disk_mb * 2**20:
            return super().write(path, contents)
        super().write(path, b"")
        action = ("exec", [b"sh", b"-c", b'cat > "$0"', as_bytes(str(path))])
        with self._lock, self._job(action, self._limits) as job:
            job.send(contents)
            result = job.finish()
        if result.exit_code != 0:
            number = errno.ENOSPC if result.status == "exited" else errno.ETIMEDOUT
            raise OSError(number, os.strerror(number), path)

    def _start(self, action: Action, limits: Limits) -> Job:
        return self._peer.start(action, limits)

    def _discard(self) -> None:
        self._peer.close()
