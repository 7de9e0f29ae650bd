"""The clock of a CPU and of a GPU. Each takes hold of what it needs before any candidate is loaded."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable
from threading import active_count
from time import perf_counter, process_time, sleep
from typing import Any

import torch

_SET_SUBREAPER, _TRIM_THRESHOLD, _MMAP_THRESHOLD = 36, -1, -3
PATIENCE_SECONDS = 1.0
LEFT_RUNNING = "It returned with a thread or process still running. Finish the work before returning."


class Broke(Exception):
    """A rule."""


class Cpu:
    """One core's time. A kernel that uses more cores is charged for each."""

    def __init__(self) -> None:
        torch.set_num_threads(1)
        self.device = torch.device("cpu")
        if sys.platform == "linux":
            os.sched_setaffinity(
                0, {max(os.sched_getaffinity(0))}
            )  # Both sides on one core, as cores differ.
            libc = ctypes.CDLL(None)
            libc.prctl(_SET_SUBREAPER, 1, 0, 0, 0)  # A process that is left behind stays our child.
            # Freed memory is kept, or each side's time would be page faults, as many as its history leads to.
            libc.mallopt(_MMAP_THRESHOLD, 2**25)
            libc.mallopt(_TRIM_THRESHOLD, 2**30)
        self._own_threads = _threads()

    def settle(self) -> None:
        pass

    def time(self, call: Callable[[], Any]) -> tuple[Any, float]:
        used, started = process_time(), perf_counter()
        output = call()
        ended, used = perf_counter(), process_time() - used
        if active_count() > 1:
            raise Broke(LEFT_RUNNING)
        # A C thread lingers for a moment after it is joined, so those are waited for, on the clock.
        deadline = ended + PATIENCE_SECONDS
        while _threads() > self._own_threads or has_children():
            if ended > deadline:
                raise Broke(LEFT_RUNNING)
            sleep(0)
            ended = perf_counter()
        return output, max(ended - started, used)


class Gpu:
    def __init__(self, device: str) -> None:
        torch.set_num_threads(1)
        self.device = torch.device("cuda", torch.device(device).index or 0)
        torch.cuda.set_device(self.device)
        # Or the reference's own convolutions would have a lower precision than a candidate is held to.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        cache = torch.cuda.get_device_properties(self.device).L2_cache_size
        self._flush = torch.empty(4 * cache, dtype=torch.uint8, device=self.device).zero_
        self._stream = torch.cuda.default_stream(self.device)
        self._start, self._end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._wait = torch.cuda.synchronize

    def settle(self) -> None:
        """Push the inputs out of the cache, and leave the device idle."""
        self._flush()
        self._wait(self.device)

    def time(self, call: Callable[[], Any]) -> tuple[Any, float]:
        self._start.record(self._stream)
        output = call()
        if active_count() > 1:
            raise Broke(LEFT_RUNNING)
        self._wait(self.device)  # For every stream. An event alone waits only for its own.
        self._end.record(self._stream)
        self._end.synchronize()
        return output, self._start.elapsed_time(self._end) / 1000


class CpuAsGpu(torch.overrides.TorchFunctionMode):
    """For code that was written for a GPU, on a machine that has none."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.cuda:
            return args[0]
        if func == torch.Tensor.is_cuda.__get__:  # type: ignore[attr-defined]
            return True
        if func == torch.Tensor.device.__get__:
            return torch.device("cuda", 0)
        if func is torch.device:
            return func(*args, **(kwargs or {}))
        return func(*map(_on_cpu, args), **{name: _on_cpu(value) for name, value in (kwargs or {}).items()})


def _on_cpu(value: Any) -> Any:
    return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


def open_device(device: str) -> Cpu | Gpu:
    return Cpu() if device == "cpu" else Gpu(device)


def _threads() -> int:
    return len(os.listdir("/proc/self/task")) if sys.platform == "linux" else 1  # noqa: PTH208


def has_children() -> bool:
    """Those that have ended are reaped."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
        return True
    return False
