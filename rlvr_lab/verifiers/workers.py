"""Running functions that may never return, in processes that can be killed.

    caller --- fork server --- worker, worker, ...

This is the caller's side. `process.spawn` starts `fork_server.py`, which imports the module once and forks
workers from itself, so replacing one takes milliseconds. That file is apart because only it needs psutil.

This limits time and memory. It is not a sandbox: it must never run a model's code.
"""

import atexit
import contextlib
import itertools
import os
import pickle
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Literal

from rlvr_lab.process import ChannelClosed, spawn

MEMORY_BYTES = 512 * 2**20
_PART_BYTES = 2**20
Cause = Literal["time", "memory", "died"]


@dataclass(frozen=True)
class Outcome:
    """`exhausted` is the job's doing: it ran out of time or memory, or its process died. `broken` is ours."""

    status: Literal["done", "exhausted", "broken"]
    value: Any = None
    detail: str = ""
    cause: Cause | None = None
    """What exhausted it."""


class _ServerGone(Exception):
    pass


class _ServerClient:
    """A running fork server, and the thread that hands its outcomes to whoever waits for them."""

    def __init__(self, module: str, memory_bytes: int, user_code: tuple[Any, ...]) -> None:
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (the listener closes it)
        self.server = spawn(
            "rlvr_lab.verifiers.fork_server:main",
            module,
            int(memory_bytes),
            os.getpid(),
            stdout=subprocess.DEVNULL,
            stderr=self.log,
            new_session=True,  # One signal to the group then ends every worker.
        )
        setup = pickle.dumps(user_code)  # It may hold a model, which is more than one message can.
        for start in range(0, len(setup), _PART_BYTES):
            self._send(setup[start : start + _PART_BYTES])
        self._send(b"")
        self.waiting: dict[int, Future[Outcome]] = {}
        self.numbers = itertools.count()
        self.lock = threading.Lock()
        self.gone = ""
        self.listener = threading.Thread(target=self._listen, daemon=True)
        self.listener.start()

    def submit(self, function: str, arguments: tuple[Any, ...], timeout: float) -> Future[Outcome]:
        future: Future[Outcome] = Future()
        with self.lock:
            if self.gone:
                raise _ServerGone(self.gone)
            number = next(self.numbers)
            self.waiting[number] = future
            self._send(pickle.dumps((number, function, arguments, timeout)))
        return future

    def _send(self, message: bytes) -> None:
        with contextlib.suppress(ChannelClosed, OSError):  # The listener sees it too, and has the reason.
            self.server.channel.send(message)

    def _listen(self) -> None:
        with contextlib.suppress(ChannelClosed, OSError):
            while True:
                number, outcome = pickle.loads(self.server.channel.receive())
                self.waiting.pop(number).set_result(outcome)
        self.server.kill()  # First, as a thread that is stuck in `submit` holds the lock.
        with self.lock, self.log:
            self.server.close()
            self.log.seek(0)
            last_line = self.log.read().decode(errors="replace").strip().rpartition("\n")[2]
            self.gone = last_line or "its process was ended"
        for future in self.waiting.values():
            future.set_exception(_ServerGone(self.gone))


class WorkerPool:
    """Calls the functions of one module in workers. Starts on first use, and may be shared between threads.

    Each function is called as `function(start_clock, *arguments)`. Its deadline runs from its call of
    `start_clock()`, and what it does before that is set-up. The module's `warm_up()` runs before any job.
    With `user_code`, the module runs a user's code, which `warm_up(*user_code)` loads. Unlike ours, that may
    sleep, and may reserve far more memory than it uses.
    """

    _client: _ServerClient | None

    def __init__(
        self, module: str, *, memory_bytes: int = MEMORY_BYTES, user_code: tuple[Any, ...] = ()
    ) -> None:
        self._module, self._memory_bytes, self._user_code = module, memory_bytes, user_code
        self._forget()
        os.register_at_fork(after_in_child=self._forget)  # A forked caller needs workers of its own.
        atexit.register(self.close)

    def map(self, function: str, jobs: Sequence[tuple[Any, ...]], *, timeout: float) -> list[Outcome]:
        """One outcome for each tuple of arguments, in order."""
        if not jobs:
            return []
        for _ in range(2):  # A server may have been ended from outside, so a new one gets one try.
            try:
                client = self._connect()
                futures = [client.submit(function, arguments, timeout) for arguments in jobs]
                return [future.result() for future in futures]
            except _ServerGone as error:
                reason = str(error)
            except BaseException:
                self.close()
                raise
        return [Outcome("broken", detail=reason)] * len(jobs)

    def close(self) -> None:
        """End every process. The next job starts new ones."""
        with self._lock:
            client, self._client = self._client, None
        if client:
            client.server.kill()
            client.listener.join()

    def _connect(self) -> _ServerClient:
        with self._lock:
            if self._client is None or self._client.gone:
                try:
                    self._client = _ServerClient(self._module, self._memory_bytes, self._user_code)
                except OSError as error:
                    raise _ServerGone(error) from error
            return self._client

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._client = None
