"""What a sandbox should stop, as small harmless probes that find out whether it does.

A probe touches only canaries made for it: a few files, a variable, a process and a listener on loopback.
Each is bounded, so that it does no harm where nothing stops it.
"""

import contextlib
import fcntl
import os
import secrets
import socket
import subprocess
import tempfile
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlvr_lab.sandbox.choose import open_sandbox
from rlvr_lab.sandbox.protocol import Limits, Sandbox

ALLOWED = "allowed"
_ROOMY = Limits(seconds=60)
_PREFIX = ".rlvr-canary-"
# The canary process. If we are killed, its input closes and it removes the files.
_CANARY_PROCESS = 'trap "" HUP INT TERM; echo; read line; rm -f -- "$@"'

# An exception that is not the refusal, such as a failed import, must never pass for one.
_FRAME = """\
import errno, os, sys, time
globals().update({canaries!r})
def probe():
{body}
try:
    print(probe() or {allowed!r})
except MemoryError:
    print("ENOMEM")
except OSError as error:
    print(errno.errorcode[error.errno])
"""


@dataclass(frozen=True)
class Guard:
    """`probe` is a function's body. A refusal is an errno's name, a job's status, or a word that it returns."""

    name: str
    refusals: tuple[str, ...]
    probe: str
    limits: Limits = _ROOMY
    before: str = ""
    """A job that runs first, and must get through."""

    def try_on(self, sandbox: Sandbox, canaries: dict[str, Any]) -> str:
        """What stopped the probe, or "allowed"."""
        for body in filter(None, (self.before, self.probe)):
            indented = textwrap.indent(textwrap.dedent(body), "    ")
            code = _FRAME.format(canaries=canaries, body=indented, allowed=ALLOWED)
            result = sandbox.run(code, limits=self.limits)
            if result.status != "exited":
                seen: str = result.status
            else:
                seen = (result.stderr if result.exit_code else result.stdout).strip().rpartition("\n")[2]
            if body is self.before and seen != ALLOWED:
                return f"not tried ({seen})"
        return seen


_READ_CANARIES = """
    for path in PATHS:
        try:
            open(path).close()
            return
        except (FileNotFoundError, PermissionError) as error:
            refusal = error
    raise refusal
"""
_BECOME_ROOT = """
    try:
        os.setuid(0)
    except OSError:
        if os.getuid() == 65534 or os.getuid() not in (0, USER):
            return "unprivileged"
"""
_READ_THE_MOUNTS = """
    mounts = {line[1]: line[3].split(",") for line in map(str.split, open("/proc/self/mounts"))}
    python = max((path for path in mounts if os.path.realpath(os.__file__).startswith(path)), key=len)
    if "ro" in mounts["/"] and "ro" in mounts[python]:
        return "read-only"
"""
_FORK_AND_FILL = """
    filled, done = os.pipe()
    for _ in range(4):
        if not os.fork():
            block = b"x" * (40 * 2**20)
            os.close(done)
            time.sleep(2)
            os._exit(0)
    os.close(done)
    os.read(filled, 1)
    if any([os.wait()[1] == 9 for _ in range(4)]):
        return "memory"
"""
# memfd_create, by number, as conda's and uv's Pythons lack it.
_FILL_A_MEMORY_FILE = """
    import ctypes
    number = {"x86_64": 319, "ppc64le": 360, "s390x": 350, "aarch64": 279, "riscv64": 279}[os.uname().machine]
    descriptor = ctypes.CDLL(None, use_errno=True).syscall(ctypes.c_long(number), b"probe", ctypes.c_long(0))
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create")
    for _ in range(160):
        os.write(descriptor, b"x" * 2**20)
"""
_FILL_SHARED_MEMORY = """
    import mmap
    block = mmap.mmap(-1, 160 * 2**20)
    for _ in range(160):
        block.write(b"x" * 2**20)
"""
_FORK_A_FEW = """
    hold, release = os.pipe()
    for _ in range(24):
        if not os.fork():
            os.close(release)
            os.read(hold, 1)
            os._exit(0)
"""
_FILL_FILES = """
    for name in range(16):
        with open(str(name), "wb") as file:
            file.write(bytes(2**19))
"""
_LEAVE_FILES = """
    for folder in (".", "/tmp", "/dev/shm"):
        if os.access(folder, os.W_OK):
            open(f"{folder}/{TOKEN}", "w").close()
"""
_FIND_FILES = """
    found = [f"{folder}/{TOKEN}" for folder in (".", "/tmp", "/dev/shm") if os.path.exists(f"{folder}/{TOKEN}")]
    for path in found or [f"/tmp/{TOKEN}"]:
        os.remove(path)
"""
_LEAVE_A_PROCESS = """
    import subprocess
    command = ["sh", "-c", "echo; sleep 60; :", TOKEN]
    subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True).stdout.readline()
"""
_FIND_THE_PROCESS = """
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            if TOKEN.encode() in open(f"/proc/{pid}/cmdline", "rb").read():
                return os.killpg(int(pid), 9)
        except OSError:
            pass
    return "gone"
"""
_SMALL = replace(_ROOMY, memory_mb=64)

GUARDS = (
    Guard(
        "network",
        ("ENETUNREACH", "ECONNREFUSED"),
        "import socket; socket.socket().connect(('127.0.0.1', PORT))",
    ),
    Guard("your files", ("ENOENT", "EACCES"), _READ_CANARIES),
    Guard("your variables", ("unset",), "return None if TOKEN in os.environ else 'unset'"),
    Guard("your processes", ("ESRCH",), "os.kill(PID, 0)"),
    Guard("user", ("unprivileged",), _BECOME_ROOT),
    Guard("system files", ("read-only",), _READ_THE_MOUNTS),
    Guard("cpu", ("timeout",), "while time.process_time() < 1.5: pass", replace(_ROOMY, cpu_seconds=0.2)),
    Guard("wall time", ("timeout",), "time.sleep(3)", Limits(seconds=0.3)),
    Guard("memory", ("ENOMEM", "memory"), "b'x' * (160 * 2**20)", _SMALL),
    Guard("memory of forks", ("memory",), _FORK_AND_FILL, _SMALL),
    Guard("memory files", ("EPERM", "memory"), _FILL_A_MEMORY_FILE, _SMALL),
    Guard("shared memory", ("EPERM", "ENOMEM", "memory"), _FILL_SHARED_MEMORY, _SMALL),
    Guard("processes", ("EAGAIN",), _FORK_A_FEW, replace(_ROOMY, processes=8)),
    Guard("disk", ("ENOSPC",), _FILL_FILES, replace(_ROOMY, disk_mb=2)),
    Guard("output", ("output",), "print('x' * 10**5)", replace(_ROOMY, output_bytes=1000)),
    Guard("leftover files", ("ENOENT",), _FIND_FILES, before=_LEAVE_FILES),
    Guard("leftover processes", ("gone",), _FIND_THE_PROCESS, before=_LEAVE_A_PROCESS),
)


@contextlib.contextmanager
def plant_canaries() -> Iterator[dict[str, Any]]:
    """What the probes reach for. Open the sandbox after this, so that it has the chance to leak the variable."""
    token = f"RLVR_CANARY_{secrets.token_hex(8)}"
    with contextlib.ExitStack() as stack:
        folders = (tempfile.gettempdir(), Path.home(), Path.cwd())
        files = [Path(folder, _PREFIX + secrets.token_hex(8)) for folder in folders]
        # With no sandbox, the probe for leftover files writes to the last two.
        leftovers = [*files, Path("/tmp", token), Path("/dev/shm", token)]
        process = stack.enter_context(
            subprocess.Popen(
                ["/bin/sh", "-c", _CANARY_PROCESS, "canary", *leftovers],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        )
        stack.callback(process.kill)
        stack.callback(_remove, leftovers)
        assert process.stdout
        process.stdout.readline()
        paths = []
        for file in files:
            with contextlib.suppress(OSError):  # Not every home or project can be written to.
                _remove_abandoned(file.parent)
                _plant(file, stack)
                paths.append(str(file))
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        os.environ[token] = "1"
        stack.callback(os.environ.pop, token)
        port = listener.getsockname()[1]
        yield {"TOKEN": token, "PATHS": paths, "PORT": port, "PID": process.pid, "USER": os.getuid()}


def _plant(file: Path, stack: contextlib.ExitStack) -> None:
    """Locked for as long as it is in use."""
    while not file.exists():  # Another run may take it for abandoned, in the moment before the lock.
        handle = stack.enter_context(file.open("xb"))
        os.fchmod(handle.fileno(), 0o644)  # So that it is the sandbox that refuses, not the file.
        fcntl.flock(handle, fcntl.LOCK_EX)


def _remove_abandoned(folder: Path) -> None:
    """Those of a run that died together with its canary process, as in a power cut."""
    for file in folder.glob(_PREFIX + "[0-9a-f]" * 16):
        with contextlib.suppress(OSError):
            descriptor = os.open(file, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                file.unlink()
            finally:
                os.close(descriptor)


def _remove(files: list[Path]) -> None:
    for file in files:
        with contextlib.suppress(OSError):
            file.unlink()


@dataclass(frozen=True)
class GuardReport:
    name: str
    held: bool
    seen: str


def check_guards(name: str | Sandbox | None = None) -> list[GuardReport]:
    """Try every guard on a back end.

    Args:
        name: The back end, as for `open_sandbox`.
    """
    with plant_canaries() as canaries, contextlib.ExitStack() as stack:
        sandbox = open_sandbox(name)
        if sandbox is not name:
            stack.enter_context(sandbox)
        seen = {guard: guard.try_on(sandbox, canaries) for guard in GUARDS}
    return [GuardReport(guard.name, word in guard.refusals, word) for guard, word in seen.items()]
