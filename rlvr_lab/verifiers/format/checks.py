"""The checks that a completion could keep busy for ever. Only workers import this.

A pattern can backtrack, and so can a schema's `pattern` and `patternProperties`. `uniqueItems` compares
every pair, and nested `anyOf` doubles at each level. One deadline covers them all.
Each job returns what is wrong, in words, or the empty string.
"""

# ruff: noqa: E402
import json
import re
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

# jsonschema would spend most of its start-up building this package's grammar, for the rare `iri` formats.
sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

Clock = Callable[[], None]
_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


def warm_up() -> None:
    _validator('{"type": "object"}').is_valid({})


def match_pattern(start_clock: Clock, pattern: str, text: str) -> str:
    compiled = re.compile(pattern)
    start_clock()
    return "" if compiled.fullmatch(text) else "The text does not match the pattern from start to end."


def match_schema(start_clock: Clock, schema: str, text: str) -> str:
    validator = _validator(schema)
    start_clock()
    fenced = _FENCE.fullmatch(text)
    try:
        value = json.loads(fenced[1] if fenced else text, parse_constant=_refuse, object_pairs_hook=_object)
        error = best_match(validator.iter_errors(value))
    except RecursionError:
        return "The JSON is nested too deeply."
    except (ValueError, ArithmeticError) as fault:
        if isinstance(fault, json.JSONDecodeError) and _has_text_around(fault):
            return "The JSON must stand alone, bare or in one code fence, with no other text around it."
        return f"The text is not one JSON value: {str(fault)[:200]}."
    except Unresolvable:
        raise
    except Exception as fault:  # The schema has passed `schema_fault`, so the value did this.
        return f"The JSON could not be checked: {type(fault).__name__}."
    return (
        ""
        if error is None
        else f"The JSON breaks the schema at {error.json_path[:80]}: {error.message[-200:]}"
    )


def _has_text_around(fault: json.JSONDecodeError) -> bool:
    at_the_start = not fault.doc[: fault.pos].strip()
    return (fault.msg == "Extra data" or at_the_start) and bool(re.search(r"[{\[]", fault.doc))


def schema_fault(start_clock: Clock, text: str) -> str:
    """Found without a completion, so that a bad schema is an error for its whole group."""
    start_clock()
    schema = json.loads(text)
    if not isinstance(schema, dict) and schema is not True:
        return "is not a JSON object"
    if isinstance(schema, dict) and not isinstance(schema.get("$schema", ""), str):
        return "has a $schema that is not text"
    if isinstance(schema, dict) and (wrapper := _wrapper(schema)):
        return f"is wrapped for an API. Give only the schema, which is under {wrapper!r}"
    try:
        validator = _validator(text)
        validator.check_schema(schema)
        if isinstance(schema, dict) and schema and not schema.keys() & validator.VALIDATORS.keys():
            return "has no keyword that checks anything, such as type or properties"
        resource = Resource.from_contents(schema, default_specification=DRAFT202012)
        _resolve(resource, Registry().resolver_with_root(resource))
        for value in (None, 0, "", list[Any](), dict[str, Any]()):
            list(validator.iter_errors(value))
    except SchemaError as error:
        return f"is not valid at {error.json_path[:80]}: {error.message[:200]}"
    except Unresolvable as error:
        return f"refers to {error.ref[:200]}, which is not inside it. References are never fetched"
    except RecursionError:
        return "refers to itself without end, or is nested too deeply"
    return ""


def _wrapper(schema: dict[str, Any]) -> str | None:
    """The key that leads to the real schema, in a response format or a tool's definition."""
    if schema.keys() & Draft202012Validator.VALIDATORS.keys() - {"type"}:
        return None
    keys = ("json_schema", "schema", "function", "parameters", "input_schema")
    return next((key for key in keys if isinstance(schema.get(key), dict)), None)


@lru_cache(maxsize=256)
def _validator(text: str) -> Any:
    schema = json.loads(text)
    dialect = validator_for(schema, default=Draft202012Validator)
    # jsonschema's default registry would download a reference. An empty one has no way to.
    return dialect(schema, registry=Registry(), format_checker=dialect.FORMAT_CHECKER)


def _resolve(resource: Resource[Any], resolver: Any) -> None:
    """Look up every reference, including those that only some values would reach."""
    if not isinstance(resource.contents, dict):
        return
    for keyword in ("$ref", "$dynamicRef"):
        if isinstance(reference := resource.contents.get(keyword), str):
            resolver.lookup(reference)
    for inner in resource.subresources():
        if isinstance(inner.contents, dict):
            _resolve(inner, resolver.in_subresource(inner))


def _refuse(constant: str) -> None:
    raise ValueError(f"JSON has no {constant}")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(made := dict(pairs)) < len(pairs):
        raise ValueError("an object repeats a key")
    return made
