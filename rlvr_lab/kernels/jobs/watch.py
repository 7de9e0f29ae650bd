"""Noting what a candidate calls, and what it replaces."""

import json
import sys
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rlvr_lab.kernels.jobs.devices import Broke


class Operators(TorchDispatchMode):
    """Every operator that reaches PyTorch's dispatcher, from Python or from C++, however it was spelt."""

    def __init__(self, namespaces: Collection[str]) -> None:
        super().__init__()
        self.names: set[str] = set()
        self._namespaces = namespaces

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or its first use imports the compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace not in self._namespaces:  # The candidate registered it, so watch what is inside.
            on_gpu = any(getattr(each, "is_cuda", False) for each in tree_leaves((args, kwargs)))
            key = torch.DispatchKey.CUDA if on_gpu and torch.cuda.is_initialized() else torch.DispatchKey.CPU
            with self:
                return func.redispatch(torch.DispatchKeySet(key), *args, **(kwargs or {}))
        if not func.is_view and torch.Tag.inplace_view not in func.tags:
            self.names.add(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Only this thread's operators can be seen, so starting another is noted as one."""
        start = threading.Thread.start

        def noted(thread: threading.Thread) -> None:
            self.names.add("threading")
            start(thread)

        with self, mock.patch.object(threading.Thread, "start", noted):
            yield


def torch_namespaces() -> set[str]:
    return {name.partition("::")[0] for name in torch._C._dispatch_get_all_op_names()}


class Originals:
    """The functions that clocks, inputs and comparisons rest on, as they were before the candidate."""

    def __init__(self, own: Iterable[Any]) -> None:
        sent = ("rlvr_lab.kernels.jobs", "rlvr_lab.process.channel")
        jobs = [module for name, module in sys.modules.items() if name.startswith(sent)]
        classes = [each for job in jobs for each in vars(job).values() if isinstance(each, type)]
        spaces: list[Any] = [
            time,
            threading,
            json,
            torch.cuda,
            torch.cuda.Event,
            torch.cuda.Stream,
            torch.Tensor,
            *jobs,
            *own,
        ]
        spaces += [each for each in classes if each.__module__.startswith("rlvr_lab.")]
        self._held = [(space, {n: v for n, v in vars(space).items() if callable(v)}) for space in spaces]
        # Only these of torch's, some of whose others its own compiler wraps as it loads.
        makers = ("rand", "randn", "randint", "rand_like", "randn_like", "equal", "allclose")
        self._held.append((torch, {name: vars(torch)[name] for name in makers}))
        self._methods = set(vars(torch.Tensor))

    def check(self) -> None:
        if torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack():
            raise Broke("It left one of torch's modes on, which could do its work when the output is read.")
        for space, functions in self._held:
            now = vars(space)
            for name, function in functions.items():
                if now.get(name) is not function:
                    raise Broke(f"It replaced {space.__name__}.{name}, which the evaluator relies on.")
        if added := [
            name for name in vars(torch.Tensor).keys() - self._methods if hasattr(torch._C.TensorBase, name)
        ]:
            raise Broke(f"It replaced torch.Tensor.{min(added)}, which the evaluator relies on.")
