"""Tests that are inputs and outputs: of a program on standard input, or of a function."""

import ast
import json
from typing import Any

from rlvr_lab.errors import InputError
from rlvr_lab.tasks.tables import column_key

_INPUTS = ("input", "inputs", "stdin", "args")
_OUTPUTS = ("output", "outputs", "stdout", "expected", "expected_output")

# JSON has no tuples and no keys but text, so a result is compared as JSON would hold it.
_AS_JSON = """\
from math import inf, nan
def as_json(value):
    if isinstance(value, dict):
        return {str(key) if type(key) is int else key: as_json(item) for key, item in value.items()}
    return [as_json(item) for item in value] if isinstance(value, (list, tuple)) else value
"""

Pair = tuple[Any, Any]


def read_pairs(tests: Any) -> tuple[list[Pair], str | None]:
    """The pairs, and the function that they name."""
    if isinstance(tests, dict) and {"inputs", "outputs"} <= tests.keys():
        inputs, outputs, name = tests["inputs"], tests["outputs"], tests.get("fn_name") or None
        if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)):
            raise InputError("`inputs` and `outputs` must be lists of the same length")
        pairs = list(zip(inputs, outputs, strict=True))
        return (_from_json_lines(pairs) if name else [(_lines(i), _lines(o)) for i, o in pairs]), name
    items = tests if isinstance(tests, list | tuple) else [tests]
    name = next((item["fn_name"] for item in items if isinstance(item, dict) and item.get("fn_name")), None)
    return [_pair(item, number) for number, item in enumerate(items, 1)], name


def _pair(item: Any, number: int) -> Pair:
    if isinstance(item, list | tuple) and len(item) == 2:
        return item[0], item[1]
    cells = {column_key(str(key)): value for key, value in item.items()} if isinstance(item, dict) else {}
    given, expected = ([cells[key] for key in keys if key in cells] for keys in (_INPUTS, _OUTPUTS))
    if not (given and expected):
        raise InputError(f'test {number} is neither an assert nor {{"input": ..., "output": ...}}')
    return given[0], expected[0]


def _lines(value: Any) -> Any:
    is_lines = isinstance(value, list) and all(isinstance(line, str) for line in value)
    return "\n".join(value) if is_lines else value


def _from_json_lines(pairs: list[Pair]) -> list[Pair]:
    """veRL and LiveCodeBench write a line of JSON for each argument."""
    try:
        return [([json.loads(line) for line in i.splitlines()], json.loads(o)) for i, o in pairs]
    except (ValueError, TypeError, AttributeError):
        return pairs


def as_asserts(pairs: list[Pair], name: str, header: ast.FunctionDef | None, *, apps: bool) -> list[str]:
    """An input that is a list holds the arguments, unless the prompt's signature shows that it is the only one."""
    parameters = [arg.arg for arg in header.args.args if arg.arg != "self"] if header else []
    lists = [given for given, _ in pairs if isinstance(given, list | tuple)]
    alone = len(parameters) == 1 and (len(lists) < len(pairs) or any(len(given) != 1 for given in lists))
    # APPS wraps the outputs of some tasks in a list, and does not say which.
    wrapped = apps and all(isinstance(expected, list) and len(expected) == 1 for _, expected in pairs)
    tests = [_AS_JSON]
    for given, expected in pairs:
        if isinstance(given, dict) and given and given.keys() <= set(parameters):
            arguments = ", ".join(f"{key}={value!r}" for key, value in given.items())
        else:
            arguments = ", ".join(
                map(repr, given if isinstance(given, list | tuple) and not alone else [given])
            )
        holds = f"in as_json([{expected!r}, {expected[0]!r}])" if wrapped else f"== as_json({expected!r})"
        tests.append(f"assert as_json({name}({arguments})) {holds}")
    return tests


def same_output(printed: str, expected: str) -> bool:
    """White space at the end of a line, and empty lines at either end, do not count."""

    def lines(text: str) -> str:
        return "\n".join(line.rstrip() for line in text.splitlines()).strip("\n")

    return lines(printed) == lines(expected)
