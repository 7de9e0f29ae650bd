"""How a candidate gets native code: `rlvr_kernel.load`, or torch's `load_inline`. The host does the building."""

import ctypes
import importlib.util
import inspect
import itertools
import operator
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.utils import cpp_extension

from rlvr_lab.kernels.jobs import Host, stand_ins

_LANGUAGES = ("c", "c++", "cuda")
_OF_NO_BEARING = ("verbose", "build_directory", "keep_intermediates", "use_pch", "is_python_module")


class Library:
    """Calls a function with each tensor as a pointer, each int as a `long` and each float as a `double`."""

    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))

    def __getattr__(self, name: str) -> Callable[..., int]:
        if name.startswith("_") or not hasattr(self._library, name):
            raise AttributeError(
                f'The library has no function {name}. In C++ and CUDA, declare it extern "C".'
            )
        function = getattr(self._library, name)
        setattr(self, name, lambda *arguments: function(*map(_as_c, arguments)))
        return getattr(self, name)


def _as_c(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        if not value.is_contiguous():
            raise ValueError("A pointer has no strides, so pass a tensor that is contiguous.")
        return ctypes.c_void_p(value.data_ptr())
    return ctypes.c_double(value) if isinstance(value, float) else ctypes.c_long(operator.index(value))


def install(host: Host) -> None:
    numbers, signature = itertools.count(), inspect.signature(cpp_extension.load_inline)

    def built(spec: dict[str, Any]) -> Path | None:
        """None if this machine cannot build or run it."""
        host.send({"build": spec})
        if not (library := host.receive()[1]):
            return None
        path = Path(f"built-{next(numbers)}.so").absolute()
        path.write_bytes(library)
        return path

    def load(source: str, language: str = "c", flags: Sequence[str] = ()) -> Any:
        if language not in _LANGUAGES:
            raise ValueError(f"The language is {language!r}. Give one of: {', '.join(_LANGUAGES)}.")
        words = flags.split() if isinstance(flags, str) else list(flags)
        path = built(spec := {"source": source, "language": language, "flags": words})
        return Library(path) if path else stand_ins.Library(spec)

    def load_inline(*arguments: Any, **options: Any) -> Any:
        given = signature.bind(*arguments, **options).arguments
        asked = {name: value for name, value in given.items() if name not in _OF_NO_BEARING}
        if not (path := built(asked)):
            stand_ins.register_operators(asked)
            return stand_ins.Library(asked)
        if not given.get("is_python_module", True):
            torch.ops.load_library(str(path))
            return str(path)
        spec: Any = importlib.util.spec_from_file_location(given["name"], path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module

    sys.modules["rlvr_kernel"] = ModuleType("rlvr_kernel")
    vars(sys.modules["rlvr_kernel"])["load"] = load
    vars(cpp_extension)["load_inline"] = load_inline


def pretend_gpu() -> None:
    vars(torch.cuda).update(
        device=lambda _: torch.no_grad(), synchronize=lambda *_: None, is_available=lambda: True
    )


def interpret_triton() -> None:
    """Let a kernel that was written for a GPU run on CPU tensors. TRITON_INTERPRET must be set already."""
    import triton

    autotune = triton.autotune  # Choosing needs a GPU's clock. With one config there is no choice.
    triton.autotune = lambda configs, *more, **options: autotune(configs[:1], *more, **options)
    target = SimpleNamespace(backend="cuda", arch=90, warp_size=32)
    gpu = {"get_active_torch_device": lambda: torch.device("cuda", 0), "get_current_target": lambda: target}
    triton.runtime.driver.set_active(SimpleNamespace(**gpu))
