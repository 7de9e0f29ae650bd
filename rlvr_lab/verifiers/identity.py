"""What a verifier is, as JSON that is the same in every process and on every machine."""

import hashlib
import inspect
import json
import re
import sys
from contextlib import suppress
from dataclasses import asdict
from functools import cache, partial
from importlib import metadata
from typing import Any

from rlvr_lab.verifiers.base import Verifier, Wrapper, all_parts, parts_of
from rlvr_lab.verifiers.combine import Weighted
from rlvr_lab.verifiers.fingerprint import Fingerprint
from rlvr_lab.verifiers.function import FunctionVerifier, Scale
from rlvr_lab.verifiers.math import MathVerifier
from rlvr_lab.verifiers.spec import FileVerifier
from rlvr_lab.verifiers.versions import VERSIONS, Version

_GRADING = {name for version in VERSIONS.values() for name in version.libraries}


def identify(verifier: Verifier, *, versions: bool = True) -> dict[str, Any]:
    """Its name and settings, a digest of the user's `code` or the `version` of ours, and the same of its parts."""
    found: dict[str, Any] = {"name": verifier.name, "settings": _settings(verifier)}
    if code := _users_code(verifier):
        found["code"] = _digest(json.dumps(code.value))
    if versions and (version := _version(verifier)):
        found["version"] = version.number
    if parts := parts_of(verifier):
        found["parts"] = [identify(part, versions=versions) | {"as": name} for name, part in parts.items()]
    if isinstance(
        verifier, FileVerifier
    ):  # The file counts whole, so values that it works out on loading do not.
        found["parts"][0].pop("code", None)
    return json.loads(json.dumps(found, default=lambda value: Fingerprint(value).value))


def sandboxes_of(verifier: Verifier) -> list[Any]:
    return [box for part in all_parts(verifier) if hasattr(box := getattr(part, "sandbox", None), "describe")]


def grading_libraries(verifier: Verifier) -> dict[str, str]:
    """The versions of those that its built-in parts use, and of those that the user's code does."""
    parts = all_parts(verifier)
    used = {
        name.replace("_", "-") for part in parts if (code := _users_code(part)) for name in code.libraries
    }
    used |= {name for part in parts if (version := _version(part)) for name in version.libraries}
    versions = {}
    for name in sorted(used):
        for distribution in _distributions(name):
            versions[distribution] = metadata.version(distribution)
    return versions


@cache
def _distributions(name: str) -> list[str]:
    with suppress(metadata.PackageNotFoundError):
        metadata.version(name)
        return [name]
    return [] if name in _GRADING else metadata.packages_distributions().get(name.replace("-", "_"), [])


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("rlvr_lab.")


def _settings(verifier: Verifier) -> dict[str, Any]:
    """Without the sandbox, which is a condition of its own."""
    fields = verifier.scale if isinstance(verifier, FunctionVerifier) else verifier
    stated = (asdict(fields) if isinstance(fields, MathVerifier | Scale) else {}) | verifier.settings()
    return {name: value for name, value in stated.items() if name != "sandbox"}


def _users_code(verifier: Verifier) -> Fingerprint | None:
    if isinstance(verifier, FileVerifier):
        loaded = (
            m for m in list(sys.modules.values()) if getattr(m, "__name__", "").startswith("rlvr_reward_")
        )
        return Fingerprint(next(module for module in loaded if module.__file__ == str(verifier.path)))
    if isinstance(verifier, FunctionVerifier):
        return Fingerprint(verifier.call.function)
    if _is_ours(type(verifier)):
        return None
    # A subclass that states its settings is taken at its word. Otherwise its attributes stand for them.
    return Fingerprint(verifier if type(verifier).settings is Verifier.settings else type(verifier))


def _version(verifier: Verifier) -> Version | None:
    """Of the built-in verifiers that it is, derives from or names in its code. It rises when any of theirs does."""
    names = {kind.__name__ for kind in type(verifier).__mro__ if _is_ours(kind)}
    if code := _users_code(verifier):
        names.update(re.findall(r"\w+", json.dumps(code.value)))
    if not (found := [VERSIONS[name] for name in VERSIONS if name in names]):
        return None
    return Version(1 + sum(each.number - 1 for each in found), sum((each.libraries for each in found), ()))


def describe_verifier(verifier: Verifier) -> dict[str, Any]:
    """The short form that every training run holds. It never changes, so that an older run still resumes."""
    if isinstance(verifier, Wrapper):
        return describe_verifier(verifier.verifier)
    if isinstance(verifier, Weighted):
        parts = {name: describe_verifier(part) | {"weight": w} for name, (part, w) in verifier.parts.items()}
        return {"name": verifier.name, "parts": parts}
    if isinstance(verifier, MathVerifier):
        return {"name": verifier.name, **asdict(verifier)}
    if not isinstance(verifier, FunctionVerifier):
        return {"name": verifier.name, **({} if _is_ours(type(verifier)) else _source(type(verifier)))}
    function, fixed = verifier.call.function, {}
    if isinstance(function, partial):
        # Only plain values: another object's repr may hold its address, which changes from run to run.
        given = dict(enumerate(function.args)) | function.keywords
        plain = {str(key): value for key, value in given.items() if isinstance(value, int | float | str)}
        function, fixed = function.func, {"arguments": _digest(repr(sorted(plain.items())))}
    return {"name": verifier.name, **_source(function), **fixed}


def _source(code: Any) -> dict[str, str]:
    try:
        return {"source": _digest(inspect.getsource(code))}
    except (OSError, TypeError):  # Typed at a prompt, built in, or an object that can be called.
        return {}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
