"""What a job's processes use between them, read from the worker's own /proc."""

import os
import time

_TICKS, _PAGE = os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")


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


class Clock:
    """A job's wall time, less the time for which it was ready to run while others had the cores.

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

    def has_passed(self, seconds: float, most: float, pids: list[str], cpu: float) -> bool:
        """Whether it has had `seconds` of its own, or `most` in all."""
        return min(seconds + self.queued(pids, cpu), most) < self.looked - self.started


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
