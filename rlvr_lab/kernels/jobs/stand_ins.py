"""In place of the kernels that this machine cannot run, so that the rest of a candidate can still be judged."""

import importlib.machinery
import re
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

launches: list[str] = []
"""The stand-ins that were given a tensor during this call."""


class NoResult(BaseException):
    """A stand-in would have to return a tensor, so the call can go no further."""


def _launcher(name: str, *, returns_tensors: bool = False) -> Callable[..., int]:
    def launch(*arguments: Any, **options: Any) -> int:
        if any(isinstance(each, torch.Tensor) for each in tree_leaves((arguments, options))):
            launches.append(name)
            if returns_tensors:
                raise NoResult
        return 0

    return launch


class Library:
    """Has only the functions that its source names."""

    def __init__(self, spec: dict[str, Any]) -> None:
        self._words, self._is_extension = re.findall(r"\w+", _text(spec)), "source" not in spec

    def __getattr__(self, name: str) -> Callable[..., int]:
        if name not in self._words:
            raise AttributeError(f"The library has no function {name}.")
        return _launcher(name, returns_tensors=self._is_extension)


def register_operators(spec: dict[str, Any]) -> None:
    """Under `torch.ops`, as the library would have."""
    for name in re.findall(r"TORCH_LIBRARY\w*\(\s*(\w+)", _text(spec)):
        setattr(torch.ops, name, Library(spec))


def _text(spec: dict[str, Any]) -> str:
    return "\n".join(map(str, tree_leaves(spec)))


class _Kernel:
    def __init__(self, function: Any) -> None:
        self._name = function.__name__

    def __getitem__(self, _grid: Any) -> Callable[..., int]:
        return _launcher(self._name)


class _Triton:
    """An importer. Every module under `triton` has every name, and those that host code uses do their work."""

    def find_spec(self, name: str, *_: Any) -> Any:
        loader: Any = self
        is_ours = name.partition(".")[0] == "triton"
        return importlib.machinery.ModuleSpec(name, loader, is_package=True) if is_ours else None

    def create_module(self, spec: Any) -> Any:
        module = mock.MagicMock(__name__=spec.name, __path__=[], __version__="3.0.0")
        module.jit = lambda function=None, **_: _Kernel(function) if function else _Kernel
        module.autotune = module.heuristics = lambda *_, **__: lambda kernel: kernel
        module.cdiv = lambda count, block: -(-count // block)
        module.next_power_of_2 = lambda count: 1 << (count - 1).bit_length()
        module.runtime.driver.active.get_active_torch_device = lambda: torch.device("cuda", 0)
        return module

    def exec_module(self, _module: Any) -> None:
        pass


def replace_triton() -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] == "triton"]:
        del sys.modules[name]
    sys.meta_path.insert(0, _Triton())
