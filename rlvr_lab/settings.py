"""Settings are typed keywords. pydantic checks their annotations, and a refusal is a one-line `InputError`.

pydantic loads at the first check, so a module with settings can be imported in a sandbox that lacks it.
"""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Annotated, Any, ParamSpec, TypeVar

from rlvr_lab.errors import InputError

P = ParamSpec("P")
T = TypeVar("T")


class _Limits:
    def __init__(self, **limits: float) -> None:
        self.limits = limits

    def __get_pydantic_core_schema__(self, kind: Any, schema_of: Callable[[Any], Any]) -> Any:
        return schema_of(kind) | self.limits

    def __repr__(self) -> str:
        return ", ".join(f"{name}={limit}" for name, limit in self.limits.items())


def between(least: float, most: float | None = None) -> _Limits:
    """Inclusive limits, as in `Annotated[int, between(1, 64)]`."""
    return _Limits(ge=least) if most is None else _Limits(ge=least, le=most)


Count = Annotated[int, between(1, 10**9)]
Natural = Annotated[int, between(0, 10**9)]
Seed = Annotated[int, between(0, 2**32 - 1)]
Amount = Annotated[float, between(0)]
Positive = Annotated[float, _Limits(gt=0)]
Fraction = Annotated[float, between(0, 1)]

_NOUNS = {
    "integer": "a whole number",
    "number": "a number",
    "string": "text",
    "boolean": "True or False",
    "array": "a list",
    "object": "a dict",
}


def checked(name: str, value: Any, kind: Any) -> Any:
    """The value, if it is of this kind. NumPy's numbers come back as Python's."""
    from pydantic import PydanticInvalidForJsonSchema, ValidationError

    adapter = _adapter(kind)
    try:
        return adapter.validate_python(_plain(value))
    except ValidationError as error:
        try:
            advice = _advice(adapter.json_schema())
        except (PydanticInvalidForJsonSchema, KeyError):
            advice = error.errors()[0]["msg"]
        raise InputError(f"{name} is {value!r:.200}. {advice}.") from None


def check_fields(config: Any, *, skip: Iterable[str] = ()) -> None:
    """Hold each field of a dataclass to its annotation. Call it in `__post_init__`."""
    for field in dataclasses.fields(config):
        if field.name not in skip:
            value = checked(field.name, getattr(config, field.name), field.type)
            object.__setattr__(config, field.name, value)  # It may be frozen.


def check_names(given: Iterable[str], known: Iterable[str]) -> None:
    """Refuse a setting that does not exist, and name the nearest that do."""
    known = list(known)
    for name in given:
        if name not in known:
            close = get_close_matches(str(name), known)
            raise InputError(f"There is no setting {name!r}. Choose from: {', '.join(close or known)}.")


def checks_names(function: Callable[P, T]) -> Callable[P, T]:
    """A misspelt keyword gets the refusal of `check_names`, not a TypeError."""
    known = inspect.signature(function).parameters

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        check_names(keywords, known)
        return function(*arguments, **keywords)

    return call


def meanings(documented: Any) -> dict[str, str]:
    """What the `Args:` section of a docstring says of each parameter, as one line."""
    section = re.search(r"^Args:\n((?: .*\n?|\n)*)", inspect.getdoc(documented) or "", re.M)
    entries = re.findall(r"^ {4}\**(\w+): (.*(?:\n {5}.*)*)", section[1] if section else "", re.M)
    return {name: " ".join(text.split()) for name, text in entries}


@functools.lru_cache(256)
def _adapter(kind: Any) -> Any:
    from pydantic import ConfigDict, TypeAdapter

    # Strict, so that "8" and True are not counts.
    rules = ConfigDict(strict=True, allow_inf_nan=False, arbitrary_types_allowed=True)
    return TypeAdapter(kind, config=None if dataclasses.is_dataclass(kind) else rules)


def _plain(value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, Real):
        return value
    return int(value) if isinstance(value, Integral) else float(value) + 0.0  # Never -0.


def _advice(schema: dict[str, Any]) -> str:
    """What to give, read from the annotation's JSON Schema."""
    options = [option for option in schema.get("anyOf", [schema]) if option.get("type") != "null"]
    choices = [choice for option in options for choice in option.get("enum", [])]
    if choices:
        return f"Choose from: {', '.join(map(str, choices))}"
    return "Give " + " or ".join(_NOUNS[option["type"]] + _limits(option) for option in options)


def _limits(schema: dict[str, Any]) -> str:
    least, most, above = (
        f"{schema[key]:,}".removesuffix(".0") if key in schema else None
        for key in ("minimum", "maximum", "exclusiveMinimum")
    )
    if above:
        return f" above {above}" + (f" and at most {most}" if most else "")
    if least:
        return f" from {least} to {most}" if most else f" that is {least} or more"
    return ""
