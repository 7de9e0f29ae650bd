"""No sandbox at all: a subprocess with your files, network and secrets. Only wall time and output are capped."""

import contextlib
import os
import platform
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rlvr_lab.sandbox import supervisor
from rlvr_lab.sandbox.base import (
    BaseSandbox,
    Closing,
    Files,
    PipedJob,
    as_argv,
    as_bytes,
    complete,
    for_command,
    longest,
    python_action,
)
from rlvr_lab.sandbox.protocol import Ending, Job, Limits, Result, Session

_TICK = 0.1


class UnsafeSandbox(BaseSandbox):
    name = "unsafe"

    def start(self, code: str, *, files: Files = None, limits: Limits | None = None) -> Job:
        limits = limits or Limits()
        _, source, contents = python_action(code, files, limits)
        session = _Session(limits)
        for name, data in contents.items():
            session.write(name, data)
        session.write("../main.py", source)
        return _Process([sys.executable, "-Xutf8", "../main.py"], session.work, limits, session.close)

    def session(self, *, limits: Limits | None = None) -> Session:
        return _Session(limits or Limits())

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "python": platform.python_version()}

    def close(self) -> None:
        pass


class _Session(Closing, Session):
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._folder = tempfile.TemporaryDirectory(prefix="rlvr-unsafe-", ignore_cleanup_errors=True)
        self.work = Path(self._folder.name, "work")
        self.work.mkdir()

    def exec(self, command: str | Sequence[str], *, stdin: str = "", seconds: float | None = None) -> Result:
        # Through the shell, a program that is not there is exit status 127 and no exception.
        argv = ["/bin/sh", "-c", 'exec "$@"', "sh", *as_argv(command)]
        return complete(_Process(argv, self.work, for_command(self._limits, seconds)), stdin)

    def write(self, path: str, data: bytes | str) -> None:
        (self.work / path).parent.mkdir(parents=True, exist_ok=True)
        (self.work / path).write_bytes(as_bytes(data))

    def read(self, path: str) -> bytes:
        return (self.work / path).read_bytes()

    def close(self) -> None:
        self._folder.cleanup()


class _Process(PipedJob):
    def __init__(
        self, argv: list[str], folder: Path, limits: Limits, after: Callable[[], None] = lambda: None
    ) -> None:
        pipes, (stdin, stdout, stderr) = supervisor.make_pipes()
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
        try:
            self._process = subprocess.Popen(
                argv,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                cwd=folder,
                env={**os.environ, "PATH": path, "PYTHONPATH": str(folder)},
                start_new_session=True,
            )
        finally:
            supervisor.close_all(stdin, stdout, stderr)
        self._after = after
        ended, running = os.pipe()
        threading.Thread(target=self._wait, args=(running,), daemon=True).start()
        super().__init__(pipes, ended, limits, limits.seconds)
        if sys.platform == "linux":
            threading.Thread(target=self._credit_queueing, args=(limits.seconds,), daemon=True).start()

    def _credit_queueing(self, seconds: float) -> None:
        time.sleep(_TICK)
        clock = supervisor.Clock(os.open("/proc", os.O_RDONLY))
        while self._process.returncode is None:
            pids = supervisor.family(clock.proc, self._process.pid)
            queued = clock.queued(pids, supervisor.cpu_seconds(clock.proc, pids))
            self._deadline = self._started + min(seconds + queued, longest(seconds))
            time.sleep(_TICK)
        os.close(clock.proc)

    def _wait(self, running: int) -> None:
        self._process.wait()
        os.close(running)

    def _outcome(self) -> tuple[Ending, int | None]:
        code = self._process.returncode
        return ("exited", code) if code >= 0 else ("killed", None)

    def _stop(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS says the latter of a zombie.
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        os.close(self._ended)
        self._after()
