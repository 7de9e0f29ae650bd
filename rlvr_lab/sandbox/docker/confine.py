"""Inside a container: what a job gives up before it runs, and how its processes are measured as it runs."""

import contextlib
import ctypes
import os
import resource
import traceback
from pathlib import Path
from typing import Any, NoReturn

from rlvr_lab.sandbox.jail import GPU, longest, program, usage

LIBC = ctypes.CDLL(None)
_SET_DUMPABLE = 4
_DESCRIPTORS = 256
_OOM_COUNTERS = [Path("/sys/fs/cgroup/memory.events"), Path("/sys/fs/cgroup/memory/memory.oom_control")]
_SHARES_ARE_KNOWN = Path("/proc/self/smaps_rollup").exists()  # Not under gVisor, where the cgroup has to do.


def become_job(request: dict[str, Any], user: int, streams: list[int], failure: int) -> NoReturn:
    """In a fork. If it cannot be confined, it says why on `failure`, which the job itself never holds."""
    try:
        _confine(request, user, streams)
    except BaseException:
        os.write(failure, traceback.format_exc().encode())
        os._exit(1)
    try:
        os.closerange(3, 64)
        order = program.read_order(request["size"])
        if not os.environ.pop(GPU, ""):  # CUDA reserves far more address space than it uses.
            most = _own_bytes() + request["memory_mb"] * 2**20
            resource.setrlimit(resource.RLIMIT_AS, (most, most))
        program.carry_out(*order)
    finally:
        os._exit(1)


def _confine(request: dict[str, Any], user: int, streams: list[int]) -> None:
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    os.setpgid(0, 0)
    # When memory runs out, the job goes before its warden.
    Path("/proc/self/oom_score_adj").write_text("1000")
    os.setgroups([])
    os.setresgid(user, user, user)
    os.setresuid(user, user, user)
    LIBC.prctl(_SET_DUMPABLE, 1, 0, 0, 0)  # Or it could not open its own /dev/stdin.
    resource.setrlimit(resource.RLIMIT_NPROC, (request["processes"], request["processes"]))
    resource.setrlimit(resource.RLIMIT_NOFILE, (_DESCRIPTORS, _DESCRIPTORS))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):  # A session may have spoilt it.
        Path(program.WORK).mkdir(exist_ok=True)
        os.chdir(program.WORK)


def _own_bytes() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[0]) * resource.getpagesize()


def oom_kills() -> int:
    """How many processes the kernel has killed here for want of memory. Under gVisor it kills the container."""
    words = [word for path in _OOM_COUNTERS if path.exists() for word in path.read_bytes().split()]
    return int(words[words.index(b"oom_kill") + 1]) if b"oom_kill" in words else 0


class Meter:
    """Adds up what all of a job's processes use."""

    def __init__(self, request: dict[str, Any], user: int) -> None:
        self.request, self.proc = request, os.open("/proc", os.O_RDONLY)
        self.clock = usage.Clock(self.proc)
        LIBC.setfsgid(user)  # To read its memory maps. This gives the job no hold on us.
        LIBC.setfsuid(user)

    def passed(self) -> str | None:
        """The limit that it has passed, if any."""
        pids = [pid for pid in usage.processes(self.proc) if int(pid) != os.getpid()]
        if _SHARES_ARE_KNOWN and usage.holds_more_than(self.proc, pids, self.request["memory_mb"] * 2**20):
            return "memory"
        seconds, cpu = self.request["seconds"], usage.cpu_seconds(self.proc, pids)
        if cpu > self.request["cpu_seconds"] or self.clock.has_passed(seconds, longest(seconds), pids, cpu):
            return "timeout"
        return None
