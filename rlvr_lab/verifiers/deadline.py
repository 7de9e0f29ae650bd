"""Stopping a call that hangs, in this process, so that a reward keeps its state and need not pickle.

The main thread makes the call itself, and a signal interrupts it, even inside a regular expression.
No other thread can be interrupted while it waits, so it hands the call to a thread that it can abandon.
"""

import asyncio
import contextvars
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import cache
from queue import SimpleQueue
from time import monotonic
from types import FrameType
from typing import Any

from rlvr_lab.verifiers import usage

Timed = Callable[[Callable[[], Any], float], Any]
_SIGNAL = signal.SIGVTALRM  # SIGALRM is left to the reward, and to libraries such as math-verify.
_TICK_SECONDS = 0.1


class Expired(BaseException):
    """Not an Exception, which the reward would catch."""


@contextmanager
def deadlines() -> Iterator[Timed]:
    """Gives `timed(call, seconds)`, which returns what `call()` does or raises `Expired`."""
    on_main = threading.current_thread() is threading.main_thread()
    keeper = _Alarm() if on_main and signal.getsignal(_SIGNAL) == signal.SIG_DFL else _Deputy()
    try:
        yield keeper.timed
    finally:
        keeper.close()


class _Alarm:
    """A thread watches the wall clock. A call that holds the GIL starves it, so the kernel watches CPU time too."""

    def __init__(self) -> None:
        self.deadline: float | None = None
        self.rung, self.armed_for = 0, 0.0
        self.closed = threading.Event()
        self.watcher = threading.Thread(target=self._watch, name="rlvr-lab deadline", daemon=True)
        self.watcher.start()
        signal.signal(_SIGNAL, self._ring)

    def timed(self, call: Callable[[], Any], seconds: float) -> Any:
        tracer, self.rung = sys.gettrace(), 0
        try:
            self.deadline = deadline = monotonic() + seconds
            if not 0 <= deadline - self.armed_for < 1:  # A system call costs more than most rewards do.
                signal.setitimer(signal.ITIMER_VIRTUAL, seconds, _TICK_SECONDS)
                self.armed_for = deadline
            value = call()
        finally:
            self.deadline = None
            if self.rung:
                sys.settrace(tracer)
        if self.rung:  # It caught the interruption, so what it returned means nothing.
            raise Expired
        return value

    def _watch(self) -> None:
        while not self.closed.wait(_TICK_SECONDS):
            if (deadline := self.deadline) and monotonic() > deadline:
                signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)

    def _ring(self, number: int, frame: FrameType | None) -> None:
        if not self.deadline or monotonic() < self.deadline:
            return
        inside = []
        while frame and frame.f_code is not _Alarm.timed.__code__:
            inside.append(frame)
            frame = frame.f_back
        if not inside or any(each.f_code is _Alarm._ring.__code__ for each in inside):
            return
        self.rung += 1
        if self.rung > 3:  # A loop round a bare `except` is left only by raising in the handler too.
            sys.settrace(lambda *_: None)
            for each in inside:
                each.f_trace = _raise_at_next_line
        raise Expired

    def close(self) -> None:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(_SIGNAL, signal.SIG_IGN)  # Drops one that is on its way, which would end the process.
        self.closed.set()
        self.watcher.join()
        signal.signal(_SIGNAL, signal.SIG_DFL)


def _raise_at_next_line(frame: FrameType, event: str, argument: Any) -> Any:
    if event == "line":
        raise Expired
    return _raise_at_next_line


class _Deputy:
    def __init__(self) -> None:
        self.thread: threading.Thread | None = None
        self.calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()

    def timed(self, call: Callable[[], Any], seconds: float) -> Any:
        if self.thread is None:
            self.calls = SimpleQueue()
            arguments = (_serve, self.calls, usage.counter())
            self.thread = threading.Thread(target=contextvars.copy_context().run, args=arguments, daemon=True)
            self.thread.start()
        future: Future[Any] = Future()
        self.calls.put((call, future))
        if wait([future], seconds).done:
            return future.result()
        _interrupt(self.thread)
        self.close()
        raise Expired

    def close(self) -> None:
        self.calls.put(None)
        self.thread = None


def _serve(calls: SimpleQueue[Any], used: Any) -> None:
    usage.count_in(used)
    try:
        for call, future in iter(calls.get, None):
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
    except BaseException:  # The interruption came just after the call had ended.
        return


def _interrupt(thread: threading.Thread) -> None:
    """It ends at its next line of Python, so a busy loop does not go on taking a core."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
    )


def start(awaitable: Awaitable[Any]) -> Future[Any]:
    """Await it on the rewards' event loop."""

    async def awaited() -> Any:
        return await awaitable

    return asyncio.run_coroutine_threadsafe(awaited(), _loop(os.getpid())[0])


def replace_blocked_loop() -> bool:
    """Whether a coroutine had blocked the event loop, in which case later calls get a new one."""
    loop, thread = _loop(os.getpid())
    answered = threading.Event()
    loop.call_soon_threadsafe(answered.set)
    if answered.wait(1):
        return False
    _loop.cache_clear()
    _interrupt(thread)
    return True


@cache
def _loop(process: int) -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    """One loop for the life of a process, on its own thread.

    Jupyter's loop is busy running the cell, and a client that a function keeps is tied to its first loop.
    """
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="rlvr-lab rewards", daemon=True)
    thread.start()
    return loop, thread
