"""The process behind a `workers.WorkerPool`: it forks workers, hands them jobs and enforces their limits."""

import contextlib
import importlib
import os
import pickle
import resource
import select
import signal
import time
from collections import deque
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

import psutil

from rlvr_lab.process import BadMessage, Channel, ChannelClosed, UnixChannel
from rlvr_lab.verifiers.workers import Cause, Outcome

SETUP_SECONDS = 10.0
MAX_WORKERS = 16
BUSY_WORKERS = 2  # The cores belong to training. More are forked only to get past slow jobs.
SLOW_SECONDS = 0.1  # Of processor time, so that a crowded machine does not make every job look slow.
FAIR_SHARE = 1 / 8
"""A job that has had less of its deadline than this on a processor was kept waiting, and is given longer."""
GRACE = 10  # But no more than this many deadlines.
_POLL_SECONDS = 0.02


class _Job(NamedTuple):
    number: int
    function: str
    arguments: tuple[Any, ...]
    timeout: float


@dataclass
class _Worker:
    process: psutil.Process
    channel: Channel
    job: _Job | None = None
    on_the_clock: bool = False
    since: float = 0.0
    cpu_before: float = 0.0

    def restart_watch(self) -> None:
        self.since = time.monotonic()
        self.cpu_before += self.cpu_seconds()

    def seconds(self) -> float:
        return time.monotonic() - self.since

    def cpu_seconds(self) -> float:
        try:
            return sum(self.process.cpu_times()[:2]) - self.cpu_before
        except psutil.NoSuchProcess:
            return 0.0

    def resident_bytes(self) -> int:
        try:
            return self.process.memory_info().rss
        except psutil.NoSuchProcess:
            return 0

    def is_asleep(self) -> bool:
        try:
            return self.process.status() == psutil.STATUS_SLEEPING and not self.channel.ready()
        except psutil.NoSuchProcess:
            return False

    def is_slow(self) -> bool:
        seconds = self.seconds()
        return seconds > SLOW_SECONDS and (self.cpu_seconds() > SLOW_SECONDS or seconds > 10 * SLOW_SECONDS)


def main(caller: Channel, module_name: str, memory_bytes: int, caller_pid: int) -> None:
    module = importlib.import_module(module_name)
    user_code = pickle.loads(b"".join(iter(caller.receive, b"")))
    module.warm_up(*user_code)
    server = _ForkServer(module, caller, memory_bytes, bool(user_code))
    with contextlib.suppress(ChannelClosed):
        # A forked copy of the caller can hold the channel open, so its end is not proof enough.
        while os.getppid() == caller_pid:
            server.step()
    os.killpg(0, signal.SIGKILL)  # The group is this process and its workers.


class _ForkServer:
    def __init__(self, module: ModuleType, caller: Channel, memory_bytes: int, runs_user_code: bool) -> None:
        self.module, self.caller = module, caller
        self.memory_bytes, self.runs_user_code = memory_bytes, runs_user_code
        self.loaded_bytes = psutil.Process().memory_info().rss if runs_user_code else 0
        self.queue: deque[_Job] = deque()
        self.workers: list[_Worker] = []

    def step(self) -> None:
        self._hand_out()
        pause = _POLL_SECONDS if any(worker.job for worker in self.workers) else 0.5
        poll = select.poll()
        for channel in (self.caller, *(worker.channel for worker in self.workers)):
            poll.register(channel, select.POLLIN)
        ready = dict(poll.poll(pause * 1000))
        if self.caller.fileno() in ready:
            self.queue.append(_Job(*pickle.loads(self.caller.receive())))
        for worker in list(self.workers):
            if worker.channel.fileno() in ready:
                self._receive(worker)
            elif cause := self._over_a_limit(worker):
                self._retire(worker)
                self._give_up(worker, cause)

    def _hand_out(self) -> None:
        idle = [worker for worker in self.workers if not worker.job]
        busy = sum(1 for worker in self.workers if worker.job and not worker.is_slow())
        while self.queue and busy < BUSY_WORKERS and (idle or len(self.workers) < MAX_WORKERS):
            worker = idle.pop(0) if idle else self._fork()
            try:
                worker.channel.send(pickle.dumps(self.queue[0]))
            except ChannelClosed:  # It was ended while idle, which is not this job's doing.
                self._retire(worker)
                continue
            worker.job, worker.on_the_clock = self.queue.popleft(), False
            worker.restart_watch()
            busy += 1
        for worker in idle[BUSY_WORKERS:]:
            self._retire(worker)

    def _receive(self, worker: _Worker) -> None:
        try:
            message = pickle.loads(worker.channel.receive())
        except (ChannelClosed, BadMessage):
            alarm = self._retire(worker) == -signal.SIGALRM
            if worker.job:
                self._give_up(worker, "time" if alarm else "died")
            return
        if message == "clock":
            worker.on_the_clock = True
            worker.restart_watch()
        elif message == "memory":
            self._retire(worker)
            self._give_up(worker, "memory")
        else:
            self._report(worker, message)

    def _over_a_limit(self, worker: _Worker) -> Cause | None:
        if not worker.job or worker.seconds() < _POLL_SECONDS:
            return None
        timeout = worker.job.timeout
        if worker.on_the_clock and worker.seconds() > timeout:
            # A user's code may have cancelled the alarm, which is otherwise the last resort.
            stuck = self.runs_user_code and (worker.is_asleep() or worker.seconds() > GRACE * timeout)
            if stuck or worker.cpu_seconds() > FAIR_SHARE * timeout:
                return "time"
        return "memory" if worker.resident_bytes() > self.loaded_bytes + self.memory_bytes else None

    def _give_up(self, worker: _Worker, cause: Cause) -> None:
        assert worker.job
        reason = {
            "time": f"took over {worker.job.timeout if worker.on_the_clock else SETUP_SECONDS:g} s",
            "memory": f"needed over {self.memory_bytes // 2**20} MB of memory",
            "died": "crashed its worker",
        }[cause]
        if worker.on_the_clock:
            self._report(worker, Outcome("exhausted", detail=reason, cause=cause))
        else:
            self._report(worker, Outcome("broken", detail=f"set-up {reason}"))

    def _report(self, worker: _Worker, outcome: Outcome) -> None:
        assert worker.job
        self.caller.send(pickle.dumps((worker.job.number, outcome)))
        worker.job = None

    def _retire(self, worker: _Worker) -> int:
        self.workers.remove(worker)
        worker.channel.close()
        os.kill(worker.process.pid, signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(worker.process.pid, 0)[1])

    def _fork(self) -> _Worker:
        ours, theirs = UnixChannel.pair()
        pid = os.fork()
        if pid == 0:
            for channel in (ours, self.caller, *(worker.channel for worker in self.workers)):
                channel.close()
            _work(self.module, theirs, None if self.runs_user_code else self.memory_bytes)
        theirs.close()
        self.workers.append(_Worker(psutil.Process(pid), ours))
        return self.workers[-1]


def _work(module: ModuleType, channel: Channel, memory_bytes: int | None) -> NoReturn:
    try:
        # The last resort, which needs no server.
        # With no handler the kernel ends the process at the alarm, even inside a long multiplication.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
        # This stops one huge allocation at once. Where it is refused (macOS), the server is the cap.
        if memory_bytes is not None:
            with contextlib.suppress(AttributeError, ValueError, OSError):
                limit = psutil.Process().memory_info().vms + memory_bytes
                resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        while True:
            job = pickle.loads(channel.receive())
            channel.send(pickle.dumps(_run(module, channel, job)))
    finally:
        os._exit(1)


def _run(module: ModuleType, channel: Channel, job: _Job) -> Outcome | str:
    _, function, arguments, timeout = job

    def start_clock() -> None:
        channel.send(pickle.dumps("clock"))
        signal.setitimer(signal.ITIMER_REAL, GRACE * timeout)

    signal.setitimer(signal.ITIMER_REAL, SETUP_SECONDS)
    try:
        return Outcome("done", getattr(module, function)(start_clock, *arguments))
    except MemoryError:
        return "memory"
    except Exception as error:
        return Outcome("broken", detail=repr(error))
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
