"""Sending a user's verifier to another process, closures and notebook cells included."""

import functools
import importlib
import io
import pickle
import sys
import sysconfig
import threading
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from rlvr_lab import installation
from rlvr_lab.errors import InputError

_REGISTRY = threading.Lock()  # cloudpickle keeps one list of modules for the whole process.
_INSTALLED = (sysconfig.get_path("stdlib"), f"{Path(installation.__file__).parent}/")
_CACHED = type(functools.cache(len))
_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}

unpack = pickle.loads


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) in _LOCKS:
            return _LOCKS[type(value)], ()
        # cloudpickle knows only plain modules, and some of our packages are of a subclass.
        if issubclass(type(value), ModuleType) and type(value) is not ModuleType and _is_ours(value):
            return importlib.import_module, (value.__name__,)
        if isinstance(value, _CACHED) and is_users(sys.modules.get(value.__module__)):
            return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def pack(thing: Any, *, by_value: bool = True) -> bytes:
    """The user's own modules travel as they now stand. If that fails, the other process imports them."""
    if by_value:
        with _REGISTRY:
            known = cloudpickle.list_registry_pickle_by_value()
            own = {
                m for name, m in list(sys.modules.items()) if is_users(m) and m.__name__ == name not in known
            }
            try:
                for module in own:
                    cloudpickle.register_pickle_by_value(module)
                return _dumps(thing)
            except InputError:
                pass
            finally:
                for module in own:
                    cloudpickle.unregister_pickle_by_value(module)
    return _dumps(thing)


def _dumps(thing: Any) -> bytes:
    try:
        _Pickler(buffer := io.BytesIO()).dump(thing)
    except Exception as error:  # Any object may have a __reduce__ of its own.
        raise InputError(
            f"{getattr(thing, 'name', 'A task')} cannot be sent to a worker process ({error}). "
            "Put the function in a file, and name it as file.py:function."
        ) from error
    return buffer.getvalue()


def is_users(module: object) -> bool:
    if not issubclass(type(module), ModuleType):  # A cffi library only claims to be one.
        return False
    about = object.__getattribute__(module, "__dict__")  # A lazy module imports more at any other touch.
    file = about.get("__file__")
    if not isinstance(file, str):
        return about.get("__name__") == "__main__"
    return file.endswith(".py") and "-packages" not in file and not file.startswith(_INSTALLED)


def _is_ours(module: ModuleType) -> bool:
    return module.__name__.partition(".")[0] == "rlvr_lab"


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
