"""The supervisor: the one loop that holds a sandboxed job to its limits, and decides how it ended.

It runs inside the sandbox, as the job's parent, and needs only Python 3.10's standard library. A back end forks the
job, confines it, and calls `supervise` with two objects:

    Processes   how the job is measured and killed
    Transport   how its streams and the host's requests travel

                       Processes                            Transport
    jail.worker        a PID namespace of its own           Direct
    jail.machine       those marked with its number         Direct
    docker.init        the container's other processes      Relay, in messages
    microvm.guest      a cgroup                             Relay, in messages
    remote.runner      the supervisor's descendants         Relay, in lines of text

A request holds the fields of `Limits`, and `most_seconds`: when the job ends however long it has had to wait.
"""

import contextlib
import functools
import os
import select
import signal
import time
from collections.abc import Iterator, Mapping
from typing import Any

from rlvr_lab.sandbox.program import OUT_OF_MEMORY

Request = dict[str, Any]
Ending = tuple[str, int | None]
"""A `Result`'s status and exit code."""

STDOUT, STDERR = 1, 2
CHUNK = 2**16
BACKLOG = 4 * CHUNK
"""How many bytes a relay holds, in each direction, for a reader that is slow."""
_LARGEST_PIPE = 2**20
_ANY_CHILD = 0x40000000  # __WALL: also those that were cloned to send no SIGCHLD.
_TICKS, _PAGE = os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")


def supervise(job: "Processes", transport: "Transport") -> Ending:
    """Wait until the job's first process ends, or the job passes a limit, and kill what may not outlive that.

    Raises `EOFError` if the host has gone.
    """
    ending = job.verdict(_watch(job, transport))
    lives_on = job.allows_background and ending[0] == "exited"
    if not lives_on:
        job.kill()
    if transport.drain(to_the_end=not lives_on):
        ending = "output", None
        if lives_on:
            job.kill()
    return ending


def _watch(job: "Processes", transport: "Transport") -> Ending:
    ready: set[int] = set()
    next_look = time.monotonic() + job.tick
    while True:
        if status := transport.exchange(ready):
            return status, None
        is_due = time.monotonic() >= next_look
        if is_due or job.wake in ready:
            job.reap()
        if job.code is not None:
            if job.code >= 0:
                return "exited", job.code
            return "memory" if -job.code == OUT_OF_MEMORY and job.reports_memory else "killed", None
        if is_due:
            if status := _limit_passed(job, transport):
                return status, None
            next_look = time.monotonic() + job.tick
        ready = wait({job.wake: select.POLLIN, **transport.waits_for()}, next_look - time.monotonic())


def _limit_passed(job: "Processes", transport: "Transport") -> str | None:
    request, pids = job.request, job.pids()
    if job.is_out_of_memory(pids):
        return "memory"
    cpu = job.cpu_seconds(pids)
    deadline = job.started + request["seconds"] + job.queued(pids, cpu)
    deadline = min(transport.extend(deadline), job.started + request["most_seconds"])
    is_out_of_cpu = request["cpu_seconds"] is not None and cpu > request["cpu_seconds"]
    return "timeout" if is_out_of_cpu or time.monotonic() > deadline else None


class Processes:
    """A job's processes. By default they are measured through `proc`, a /proc that shows only them and us.

    The supervisor wakes as soon as the first process, `pid`, ends: through its `pidfd`, or else on SIGCHLD.
    """

    tick = 0.02
    """The seconds between two measurements."""
    allows_background = False
    """Whether the others go on once the first has exited, as in an agent's machine."""
    reports_memory = True
    """Whether the first may be `program.run`, which reports a MemoryError with a signal."""

    def __init__(self, pid: int, request: Request, proc: int, pidfd: int | None = None) -> None:
        self.pid, self.request, self.proc, self.pidfd = pid, request, proc, pidfd
        self.wake = child_signal() if pidfd is None else pidfd
        self.clock = Clock(proc)
        self.started = self.clock.started
        self.code: int | None = None
        """The first process's exit code, or minus its signal, once it has been reaped."""
        self.first_cpu = self.reaped_cpu = 0.0

    def reap(self) -> None:
        """Collect the children that have ended, orphans among them, up to the first process."""
        if self.pidfd is None:
            discard(self.wake)
        for pid, status, cpu in ended_children():
            self.reaped_cpu += cpu
            if pid == self.pid:
                self.code, self.first_cpu = os.waitstatus_to_exitcode(status), cpu
                return

    def pids(self) -> list[str]:
        return [pid for pid in processes(self.proc) if int(pid) != os.getpid()]

    def is_out_of_memory(self, pids: list[str]) -> bool:
        return holds_more_than(self.proc, pids, self.request["memory_mb"] * 2**20)

    def cpu_seconds(self, pids: list[str]) -> float:
        return self.reaped_cpu + cpu_seconds(self.proc, pids)

    def queued(self, pids: list[str], cpu: float) -> float:
        """The seconds for which it has waited for a core, which do not count against it."""
        return self.clock.queued(pids, cpu)

    def verdict(self, ending: Ending) -> Ending:
        """For a back end whose kernel knows better why the job ended."""
        return ending

    def kill(self) -> None:
        """End every process of the job."""
        raise NotImplementedError


class Transport:
    """What passes between the host and a job while it runs. No method may block."""

    def waits_for(self) -> dict[int, int]:
        """Descriptors, and the poll events on which to call `exchange`."""
        raise NotImplementedError

    def exchange(self, ready: set[int]) -> str | None:
        """Move what can be moved. Returns "killed" if the host says to stop, or "output" past that limit."""
        raise NotImplementedError

    def extend(self, deadline: float) -> float:
        """The job's deadline, with the time added that the transport has cost it."""
        return deadline

    def drain(self, *, to_the_end: bool) -> bool:
        """Collect the job's last output, and say whether it has passed its limit."""
        return False


class Direct(Transport):
    """The host holds the job's pipes, and so caps the output. A message on its channel means "stop"."""

    def __init__(self, host: Any) -> None:
        self.host = host

    def waits_for(self) -> dict[int, int]:
        return {self.host.reader: select.POLLIN}

    def exchange(self, ready: set[int]) -> str | None:
        if self.host.reader not in ready:
            return None
        self.host.receive()
        return "killed"


class Relay(Transport):
    """Carries the job's three `pipes` over the host's two descriptors, and caps the output.

    It never blocks on a write, so the deadline and the host's messages still apply, whoever has stopped reading.
    A subclass gives the format, in `receive` and `encode`.
    """

    def __init__(self, request: Request, pipes: list[int], from_host: int, to_host: int) -> None:
        self.from_host, self.to_host = from_host, to_host
        self.stdin, self.outputs = pipes[0], {pipes[STDOUT]: STDOUT, pipes[STDERR]: STDERR}
        self.room = dict.fromkeys((STDOUT, STDERR), int(request["output_bytes"]))
        self.for_job, self.for_host = bytearray(), bytearray()
        self.input_over = self.stopped = False
        for descriptor in (*pipes, to_host):
            os.set_blocking(descriptor, False)

    def receive(self, is_readable: bool) -> None:
        """Turn what the host has sent into `for_job`, `input_over` and `stopped`."""
        raise NotImplementedError

    def encode(self, stream: int, data: bytes) -> bytes:
        """Some of the job's output, as it travels."""
        raise NotImplementedError

    def delivered(self, count: int) -> None:
        """Called once so many more bytes of `for_job` have gone."""

    def waits_for(self) -> dict[int, int]:
        events = dict.fromkeys(self.outputs if len(self.for_host) < BACKLOG else (), select.POLLIN)
        events[self.from_host] = select.POLLIN
        for descriptor, waiting in ((self.stdin, self.for_job), (self.to_host, self.for_host)):
            if waiting:
                events[descriptor] = select.POLLOUT
        return events

    def exchange(self, ready: set[int]) -> str | None:
        self.receive(self.from_host in ready)
        for descriptor in ready & self.outputs.keys():
            self._collect(descriptor, CHUNK)
        self._feed()
        if self.for_host:
            with contextlib.suppress(BlockingIOError):
                del self.for_host[: os.write(self.to_host, self.for_host)]
        return "output" if min(self.room.values()) < 0 else "killed" if self.stopped else None

    def drain(self, *, to_the_end: bool) -> bool:
        for descriptor in list(self.outputs):
            if not to_the_end:  # One read empties the pipe. Any more is a background process's.
                self._collect(descriptor, _LARGEST_PIPE)
            while to_the_end and self._collect(descriptor, CHUNK):
                pass
        return min(self.room.values()) < 0

    def close_input(self) -> None:
        if self.stdin >= 0:
            os.close(self.stdin)
            self.stdin = -1

    def _feed(self) -> None:
        """Pass the job as much input as it takes."""
        if self.for_job:
            try:
                count = os.write(self.stdin, self.for_job)
            except BlockingIOError:
                count = 0
            except BrokenPipeError:
                count = len(self.for_job)
            del self.for_job[:count]
            self.delivered(count)
        if self.input_over and not self.for_job:
            self.close_input()

    def _collect(self, descriptor: int, size: int) -> bool:
        """Read some of the job's output, and say whether there may be more."""
        stream = self.outputs[descriptor]
        if self.room[stream] < 0:
            return False
        try:
            data = os.read(descriptor, size)
        except BlockingIOError:
            return False
        if not data:
            del self.outputs[descriptor]
            os.close(descriptor)
        kept = data[: self.room[stream]]
        for start in range(0, len(kept), CHUNK):
            self.for_host += self.encode(stream, kept[start : start + CHUNK])
        self.room[stream] -= len(data)
        return bool(data)


# Pipes, signals and children.


def make_pipes() -> tuple[list[int], list[int]]:
    """Our ends and the job's, of its standard input, output and error."""
    (stdin, to_stdin), (from_stdout, stdout), (from_stderr, stderr) = os.pipe(), os.pipe(), os.pipe()
    return [to_stdin, from_stdout, from_stderr], [stdin, stdout, stderr]


def close_all(*descriptors: int) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def wait(events: Mapping[int, int], seconds: float | None = None) -> set[int]:
    """Those descriptors that are ready, or none once the time is up."""
    poll = select.poll()
    for descriptor, event in events.items():
        poll.register(descriptor, event)
    return set(dict(poll.poll(None if seconds is None else max(seconds, 0) * 1000)))


def write_all(descriptor: int, data: bytes | bytearray) -> None:
    while data:
        wait({descriptor: select.POLLOUT})
        data = data[os.write(descriptor, data) :]


def discard(descriptor: int) -> bool:
    """Throw away what a pipe holds, and say whether it is still open."""
    try:
        return bool(os.read(descriptor, CHUNK))
    except BlockingIOError:
        return True


@functools.cache
def child_signal() -> int:
    """A descriptor that becomes readable when a child of this process ends. gVisor has no pidfd."""
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    os.write(writer, b".")  # One may have ended already.
    return reader


def ended_children() -> Iterator[tuple[int, int, float]]:
    """Reap each, and give its number, wait status and CPU time."""
    try:
        while (child := os.wait4(-1, os.WNOHANG | _ANY_CHILD))[0]:
            yield child[0], child[1], child[2].ru_utime + child[2].ru_stime
    except ChildProcessError:
        return


def reap_children() -> bool:
    """Reap those that have ended, and say whether any is left."""
    try:
        while os.waitpid(-1, os.WNOHANG | _ANY_CHILD)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def kill_namespace() -> None:
    """Kill every other process that we can see, and wait for our children. Only for a PID namespace of our own."""
    with contextlib.suppress(ChildProcessError):
        while True:
            with contextlib.suppress(ProcessLookupError):
                os.kill(-1, signal.SIGKILL)  # Again each time, in case a fork slipped through.
            os.waitpid(-1, _ANY_CHILD)


# Measuring processes. `proc` is a descriptor of /proc, since a job's own may hide some of them.


class Clock:
    """Counts the time for which a job was ready to run while others had the cores.

    The kernel counts each thread's wait exactly, but forgets it when the thread ends. So that work which passes
    through many threads or children is credited too, each look also notes whether any of them is ready to run.
    """

    def __init__(self, proc: int) -> None:
        self.proc = proc
        self.started = self.looked = time.monotonic()
        self.ready = self.longest_wait = self.cpu = 0.0

    def queued(self, pids: list[str], cpu: float) -> float:
        """The seconds to credit so far. Call it often, with the job's processes and its CPU time."""
        is_ready = False
        for task in (f"{pid}/task/{thread}" for pid in pids for thread in _list(self.proc, f"{pid}/task")):
            is_ready = is_ready or _read(self.proc, f"{task}/stat").rpartition(b") ")[2].startswith(b"R")
            if fields := _read(self.proc, f"{task}/schedstat").split():
                self.longest_wait = max(self.longest_wait, int(fields[1]) / 1e9)
        now = time.monotonic()
        self.ready += (now - self.looked) * is_ready
        self.looked, self.cpu = now, max(self.cpu, cpu)
        return max(self.longest_wait, self.ready - self.cpu)


def processes(proc: int) -> list[str]:
    """Parents come first, so a child that is reaped meanwhile is not counted twice."""
    return [name for name in _list(proc, ".") if name.isdigit() and name != "1"]


def family(proc: int, first: int) -> list[str]:
    """A process and its descendants, where /proc also shows strangers. Parents come first."""
    children: dict[bytes, list[str]] = {}
    for pid in processes(proc):
        if stat := _read(proc, f"{pid}/stat").rpartition(b")")[2].split():
            children.setdefault(stat[1], []).append(pid)
    found = [str(first)]
    for pid in found:
        found += children.pop(pid.encode(), [])
    return found


def cpu_seconds(proc: int, pids: list[str]) -> float:
    """Their own time, and that of the children they have waited for."""
    stats = (_read(proc, f"{pid}/stat").rpartition(b")")[2].split() for pid in pids)
    return sum(int(ticks) for stat in stats for ticks in stat[11:15]) / _TICKS


def holds_more_than(proc: int, pids: list[str], most: int) -> bool:
    """Whether they hold more than `most` bytes, files apart."""
    if sum(_resident(proc, pid)[1] for pid in pids) <= most:
        return False
    # Forks share pages, which that sum counts once for each. Sharing them out is slower, so it comes second.
    # It is done twice, because the shares shift when a process ends in mid-count.
    return all(sum(_share(proc, pid) for pid in pids) > most for _ in range(2))


def largest(proc: int, pids: list[str]) -> str:
    return max(pids, key=lambda pid: _share(proc, pid))


def _resident(proc: int, pid: str) -> tuple[str, int]:
    """Ask each thread, because a process whose first thread has ended reports nothing."""
    for thread in _list(proc, f"{pid}/task"):
        task = f"{pid}/task/{thread}"
        pages = _read(proc, f"{task}/statm").split()
        if pages and int(pages[1]):
            return task, (int(pages[1]) - int(pages[2])) * _PAGE
    return pid, 0


def _share(proc: int, pid: str) -> int:
    """All that it holds, if it has made itself unreadable."""
    fields = _read(proc, f"{_resident(proc, pid)[0]}/smaps_rollup").partition(b"Pss_Anon:")[2].split()
    return int(fields[0]) * 1024 if fields else _resident(proc, pid)[1]


def _read(proc: int, path: str) -> bytes:
    """Empty if the process has gone."""
    try:
        descriptor = os.open(path, os.O_RDONLY, dir_fd=proc)
        try:
            return os.read(descriptor, 4096)
        finally:
            os.close(descriptor)
    except OSError:
        return b""


def _list(proc: int, path: str) -> list[str]:
    try:
        descriptor = os.open(path, os.O_RDONLY, dir_fd=proc)
        try:
            return os.listdir(descriptor)  # noqa: PTH208
        finally:
            os.close(descriptor)
    except OSError:
        return []
