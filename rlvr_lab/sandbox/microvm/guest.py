"""Inside a microVM: its first process. It is saved while it waits for a role, so each copy takes up from there.

A copy runs jobs as a container does, or else becomes a machine, whose commands run as root on a writable layer over
the image. We are process 1 to them, so no signal of theirs reaches us, and we keep the read-only image as our own
root. Each command has a cgroup, which counts its CPU time and can kill all that it started. Root can get round any
of this, and gains only its own VM.
"""

import contextlib
import ctypes
import fcntl
import importlib
import itertools
import json
import os
import platform
import select
import signal
import struct
import sys
import time
import warnings  # noqa: F401  `execvp` imports it, by when the machine may have no Python.
from pathlib import Path
from typing import Any, NoReturn

from rlvr_lab.sandbox import program, supervisor
from rlvr_lab.sandbox.docker import init, relay
from rlvr_lab.sandbox.supervisor import Ending, Request

_LIBC = ctypes.CDLL(None, use_errno=True)
_CGROUP = Path("/sys/fs/cgroup")
_LAYER, _ROOT, _MACHINE = "/tmp/layer", "/tmp/root", _CGROUP / "machine"
_NEW_PID, _BIND = 0x20000000, 0x1000
_ADD_ENTROPY, _RESEED = 0x40085203, 0x5207
_SET_SECCOMP, _NO_NEW_PRIVILEGES = 22, 38


def main() -> None:
    for name in program.PRELOADED.split():  # Now, once for all copies.
        importlib.import_module(name)
    _set_up()
    _check(_LIBC.unshare(_NEW_PID))  # Or the kernel's own threads would be counted as a job's.
    if os.fork():
        os.wait()
        return  # When process 1 ends, so does the kernel, and then QEMU.
    _mount("proc", "/proc")
    facts = {"kernel": os.uname().release, "python": platform.python_version()}
    os.write(1, relay.encode(relay.READY, json.dumps(facts).encode()))
    unread = bytearray()
    while not (message := next(relay.decode(unread), None)):
        unread += os.read(0, supervisor.CHUNK)
    role = json.loads(message[1])
    _refresh(role)
    _mount("tmpfs", "/tmp", f"size={role['disk_mb']}m,nr_inodes={1024 + 256 * role['disk_mb']}")
    _run_machine(role) if role["machine"] else _run_jobs(role)


def _set_up() -> None:
    _mount("sysfs", "/sys")
    _mount("cgroup2", str(_CGROUP))
    (_CGROUP / "cgroup.subtree_control").write_text("+memory +pids")
    for name in ("pts", "shm"):
        Path("/dev", name).mkdir()
    Path("/dev/fd").symlink_to("/proc/self/fd")
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        Path("/dev", name).symlink_to(f"/proc/self/fd/{number}")


def _refresh(role: dict[str, Any]) -> None:
    """Every copy starts with the same clock and the same random numbers."""
    time.clock_settime(time.CLOCK_REALTIME, role["time"])
    with Path("/dev/urandom").open("wb", buffering=0) as pool:
        seed = bytes.fromhex(role["seed"])
        fcntl.ioctl(pool, _ADD_ENTROPY, struct.pack("ii", 8 * len(seed), len(seed)) + seed)
        fcntl.ioctl(pool, _RESEED)


def _run_jobs(role: dict[str, Any]) -> None:
    """As in a container, and under the filter of the local sandbox, which keeps one job out of the next."""
    _mount("tmpfs", "/dev/shm", "size=1m")
    jobs = _CGROUP / "jobs"
    jobs.mkdir()
    (jobs / "memory.max").write_text(f"{role['memory_mb'] + role['disk_mb'] + 24}M")
    (jobs / "cgroup.procs").write_text("0")
    _bind(str(jobs), str(_CGROUP))
    code = ctypes.create_string_buffer(bytes.fromhex(role["filter"]))
    _check(_LIBC.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    _check(_LIBC.prctl(_SET_SECCOMP, 2, struct.pack("HP", len(code) // 8, ctypes.addressof(code))))
    init.main(program.NOBODY)


def _run_machine(role: dict[str, Any]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Process 1 gets only the signals that it handles.
    for folder in (_LAYER, "/tmp/scratch", _ROOT, _MACHINE):
        Path(folder).mkdir()
    (_MACHINE / "memory.max").write_text(f"{role['memory_mb'] + role['disk_mb']}M")  # Files are in memory.
    (_MACHINE / "pids.max").write_text(str(role["processes"]))
    host, proc = _Host(), os.open("/proc", os.O_RDONLY)
    for number in itertools.count():
        if number == (1 if role["layer"] else 0):  # If it is given a layer, the first command unpacks that.
            _mount_root()
        request, group = host.next_request(), _MACHINE / str(number)
        group.mkdir()
        kills, (pipes, streams) = _oom_kills(), supervisor.make_pipes()
        if not (pid := os.fork()):
            _be_command(request["size"], group, streams)
        supervisor.close_all(*streams)
        transport = _Relay(request, pipes, host)
        ending = supervisor.supervise(_Command(pid, request, proc, group, kills), transport)
        supervisor.reap_children()
        transport.close_input()
        host.outputs |= transport.outputs.keys()
        with contextlib.suppress(OSError):  # It stays if anything in it lives on.
            group.rmdir()
        transport.report(ending)


class _Command(supervisor.Processes):
    """The processes in a command's cgroup, which the kernel measures. The VM's one core is all its own."""

    tick, allows_background, reports_memory = 0.05, True, False

    def __init__(self, pid: int, request: Request, proc: int, group: Path, oom_kills: int) -> None:
        super().__init__(pid, request, proc)
        self.group, self.oom_kills = group, oom_kills

    def pids(self) -> list[str]:
        return []

    def is_out_of_memory(self, pids: list[str]) -> bool:
        """The cap leaves room for files. If processes have taken that, lower it for a moment: the kernel kills."""
        most, stat, cap = self.request["memory_mb"] * 2**20, _MACHINE / "memory.stat", _MACHINE / "memory.max"
        if _count(stat, b"anon") > most:
            usual = cap.read_bytes()
            cap.write_text(str(most + _count(stat, b"shmem")))
            cap.write_bytes(usual)
        return False

    def cpu_seconds(self, pids: list[str]) -> float:
        return _count(self.group / "cpu.stat", b"usage_usec") / 1e6

    def verdict(self, ending: Ending) -> Ending:
        has_failed = ending[1] != 0 and ending[0] != "timeout"
        return ("memory", None) if has_failed and _oom_kills() > self.oom_kills else ending

    def kill(self) -> None:
        if self.code is None:
            os.kill(self.pid, signal.SIGKILL)  # It may not have joined its cgroup yet.
        (self.group / "cgroup.kill").write_text("1")
        while self.code is None or _count(self.group / "cgroup.events", b"populated"):
            supervisor.wait({self.wake: select.POLLIN}, self.tick)
            self.reap()


class _Host(relay.Host):
    def __init__(self) -> None:
        super().__init__()
        self.wake = supervisor.child_signal()
        self.outputs: set[int] = set()
        """Of commands that have ended. They are emptied, so that background processes can go on writing."""

    def idle(self) -> None:
        ready: set[int] = set()
        while 0 not in ready:
            ready = supervisor.wait(dict.fromkeys((0, self.wake, *self.outputs), select.POLLIN))
            self.discard_outputs(ready)
            if self.wake in ready:
                supervisor.discard(self.wake)
                supervisor.reap_children()

    def discard_outputs(self, ready: set[int]) -> None:
        for descriptor in self.outputs & ready:
            if not supervisor.discard(descriptor):
                self.outputs.remove(descriptor)
                os.close(descriptor)


class _Relay(relay.MessageRelay):
    host: _Host

    def waits_for(self) -> dict[int, int]:
        return super().waits_for() | dict.fromkeys(self.host.outputs, select.POLLIN)

    def exchange(self, ready: set[int]) -> str | None:
        self.host.discard_outputs(ready)
        return super().exchange(ready)


def _be_command(size: int, group: Path, streams: list[int]) -> NoReturn:
    """In a fork. A command with no folder is the image's own, and runs in the layer to save or fill it."""
    try:
        program.use_streams(streams)
        os.setsid()
        Path("/proc/self/oom_score_adj").write_text("1000")
        (group / "cgroup.procs").write_text("0")
        argv, folder, env = program.read_action(size)
        if folder:
            os.chroot(_ROOT)
        os.chdir(folder or _LAYER)
        os.environ.clear()
        os.environ.update(env)
        program.run("exec", argv)
    except OSError as error:
        print(f"{error.filename}: {error.strerror}", file=sys.stderr, flush=True)
    finally:
        os._exit(126)


def _mount_root() -> None:
    _mount("overlay", _ROOT, f"lowerdir=/,upperdir={_LAYER},workdir=/tmp/scratch,index=off,metacopy=off")
    for folder in ("/proc", "/sys", "/dev"):
        _bind(folder, _ROOT + folder)
    _mount("devpts", f"{_ROOT}/dev/pts")
    _mount("tmpfs", f"{_ROOT}/dev/shm", "size=64m")


def _oom_kills() -> int:
    return _count(_MACHINE / "memory.events", b"oom_kill")


def _count(file: Path, key: bytes) -> int:
    words = file.read_bytes().split()
    return int(words[words.index(key) + 1])


def _check(result: int) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _mount(kind: str, target: str, options: str = "") -> None:
    _check(_LIBC.mount(kind.encode(), target.encode(), kind.encode(), ctypes.c_ulong(0), options.encode()))


def _bind(source: str, target: str) -> None:
    _check(_LIBC.mount(source.encode(), target.encode(), None, ctypes.c_ulong(_BIND), None))
