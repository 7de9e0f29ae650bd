"""The texts and patterns in a user's function. They show what form of reply it reads, and what words it looks for."""

import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from rlvr_lab.verifiers import Verifier
from rlvr_lab.verifiers.base import all_parts
from rlvr_lab.verifiers.function import FunctionVerifier

_MOST = 120
_ADDED_BY_PYTHON = ("__doc__", "__module__", "__static_attributes__", "__annotate_func__")
_DEEPEST = 8


def literals(verifier: Verifier) -> list[str]:
    """Read from its code, and from the helpers and constants that the code names. Nothing is called."""
    seen: dict[int, Any] = {}
    own = [
        part.call.function if isinstance(part, FunctionVerifier) else part
        for part in all_parts(verifier)
        if isinstance(part, FunctionVerifier) or not type(part).__module__.startswith("rlvr_lab.")
    ]
    found = dict.fromkeys(text for thing in own for text in _walk(thing, seen, 0))
    return [text for text in found if 1 < len(text.strip()) <= 300][:_MOST]


def _walk(thing: Any, seen: dict[int, Any], depth: int) -> Iterator[str]:
    if isinstance(thing, str | re.Pattern):
        text = thing if isinstance(thing, str) else thing.pattern
        yield from [text] * isinstance(text, str)
    elif id(thing) not in seen and depth < _DEEPEST:
        seen[id(thing)] = thing
        for inner in _inside(thing, depth):
            yield from _walk(inner, seen, depth + 1)


def _inside(thing: Any, depth: int) -> list[Any]:
    if isinstance(thing, CodeType):
        return list(thing.co_consts)
    if isinstance(thing, list | tuple | dict):
        return list(thing)[:20] + (list(thing.values())[:20] if isinstance(thing, dict) else [])
    if isinstance(thing, set | frozenset):
        return sorted(item for item in thing if isinstance(item, str))[:20]
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, list(thing.keywords.values())]
    if inspect.ismethod(thing):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, FunctionType):
        if depth and re.search(r"-packages|/lib/python|/rlvr_lab/", thing.__code__.co_filename):
            return []
        codes = [thing.__code__, *(c for c in thing.__code__.co_consts if isinstance(c, CodeType))]
        named = [thing.__globals__.get(name) for code in codes for name in code.co_names]
        cells = [cell.cell_contents for cell in thing.__closure__ or () if "empty" not in repr(cell)]
        constants = [constant for constant in thing.__code__.co_consts if constant is not thing.__doc__]
        return [*constants, *named, *cells, thing.__defaults__, list((thing.__kwdefaults__ or {}).values())]
    if callable(thing) and not inspect.isclass(thing) and depth < 3:
        members = {**vars(type(thing)), **getattr(thing, "__dict__", {})}
        return [value for name, value in members.items() if name not in _ADDED_BY_PYTHON]
    return []
