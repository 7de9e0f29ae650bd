"""From a task's `tests`, in any of their forms, to cases that can be run one by one.

Tests are Python, or pairs of input and output. A function's pairs are rewritten as asserts.
"""

import ast
import builtins
import json
import re
import sys
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from rlvr_lab.errors import InputError
from rlvr_lab.tasks import Task
from rlvr_lab.tasks.code import column, from_cell, parse_python, prompt_text, reference_solution
from rlvr_lab.tasks.tables import column_key
from rlvr_lab.verifiers.code.cases import Step, as_cases, flatten, undefined_helpers
from rlvr_lab.verifiers.code.literal import LiteralTest, literal_tests
from rlvr_lab.verifiers.code.syntax import (
    Definition,
    Import,
    dedent,
    fenced_blocks,
    header_in,
    names,
    provides,
    try_parse,
)

UNNAMED = "the_function"
"""Stands for the function under test when neither the task nor its prompt names it."""
_OFTEN_FORGOTTEN = {
    "np": "import numpy as np",
    "pytest": "import pytest",
    "isclose": "from math import isclose",
    "deepcopy": "from copy import deepcopy",
}
_STANDARD_TYPES = {  # A task may also ask for a class of such a name, so only helpers get these.
    **dict.fromkeys(("Counter", "OrderedDict", "defaultdict", "deque"), "collections"),
    "Decimal": "decimal",
    "Fraction": "fractions",
}
_ALWAYS_THERE = {*dir(builtins), "__file__"}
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


@dataclass(frozen=True)
class Suite:
    """`cases` that call the code, or `pairs` of a program's input and output. Both, if the task fits either."""

    cases: list[list[Step]] = field(default_factory=list)
    literal: list[LiteralTest] = field(default_factory=list)
    """The same cases, if all are that simple."""
    pairs: list[tuple[str, str]] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)
    """From each name that the tests take from the code, to the code's name for it."""
    entry: str = ""
    """The function under test, if the task says which."""
    classes: list[str] = field(default_factory=list)
    """The tests' own."""
    preamble: str = ""
    """The prompt's imports and helpers, which the code may count on."""
    header: str = ""
    """The prompt's `def` line, for a completion that is only a body."""
    opening: list[ast.stmt] = field(default_factory=list)
    """What the prompt has already written of that body."""


def read_suite(task: Task) -> Suite:
    """Raises InputError, with the end of a sentence, if the tests cannot judge anything."""
    tests, prompt = from_cell(task.tests), prompt_text(task)
    entry = str(column(task, "entry_point", "fn_name") or "").strip()
    as_text: list[tuple[str, str]] = []
    if tests is None or (isinstance(tests, str | list | tuple | dict) and not tests):
        raise InputError("there are none")
    if isinstance(tests, str) and tests.lstrip().startswith(("[", "{")):
        raise InputError("they start like a list, but are neither JSON nor Python")
    if isinstance(tests, str):
        tests = [tests]
    elif not (isinstance(tests, list | tuple) and all(isinstance(test, str) for test in tests)):
        pairs, named = _read_pairs(tests)
        apps = isinstance(tests, dict) and "inputs" in tests
        entry = str(named or entry)
        if not entry and all(type(value) in (str, int, float) for pair in pairs for value in pair):
            as_text = [(str(given), str(expected)) for given, expected in pairs]
        if as_text and (apps or any("\n" in given for given, _ in as_text)):
            return Suite(pairs=as_text)
        header = header_in(prompt, re.escape(entry) or r"\w+")
        entry = entry or (header.name if header else UNNAMED)
        tests = _as_asserts(pairs, entry, header, apps=apps)
    if entry and not entry.isidentifier():
        raise InputError(f"the entry point {entry!r} is not the name of a function")
    setup = [from_cell(column(task, name)) or [] for name in ("test_imports", "test_setup_code")]
    setup = [line for part in setup for line in (part if isinstance(part, list) else [part])]
    body = [statement for source in (*setup, *tests) for statement in _statements(str(source))]
    return replace(_from_statements(body, entry, prompt, reference_solution(task) or ""), pairs=as_text)


def _statements(source: str) -> list[ast.stmt]:
    if source.lstrip().startswith("```"):
        source = "\n".join(block.text for block in fenced_blocks(source)[0])
    try:
        return parse_python(dedent(source)).body
    except SyntaxError as error:
        raise InputError(f"they are not Python ({error.msg}: {(error.text or '').strip()[:80]})") from None


def _from_statements(body: list[ast.stmt], entry: str, prompt: str, reference: str) -> Suite:
    given = _prompt_code(prompt)
    body, aliases = flatten(body)
    for alias, own in aliases.items():
        if not own:  # HumanEval's `check(candidate)`.
            entry = entry or ((header := header_in(prompt)) and header.name) or UNNAMED
            aliases[alias] = entry
    used, bound = names(body)
    free = used - bound - _ALWAYS_THERE - aliases.keys() - {entry}
    if not (entry or free or aliases) and (header := header_in(prompt)):  # A function named like a built-in.
        entry = header.name

    # What the tests lean on comes from the task. If the code could supply it, it could bend the tests.
    supplied = [s for s in given if isinstance(s, Import) or (entry and _is_helper(s, entry))]
    if len(free) + bool(entry) > 1 and (tree := try_parse(reference)):
        supplied += [s for s in tree.body if isinstance(s, Import) and provides(s) & free]
    supplied = supplied if free and any(provides(s) & free for s in supplied) else []
    free -= {name for statement in supplied for name in provides(statement)}
    if entry or aliases or free - _OFTEN_FORGOTTEN.keys() - sys.stdlib_module_names:
        for name in sorted(free & _OFTEN_FORGOTTEN.keys()):
            supplied += parse_python(_OFTEN_FORGOTTEN[name]).body
            free.remove(name)
    if modules := free & sys.stdlib_module_names:
        owners = (n.value for s in body for n in ast.walk(s) if isinstance(n, ast.Attribute))
        modules &= {owner.id for owner in owners if isinstance(owner, ast.Name)}
        supplied += [ast.Import([ast.alias(name)]) for name in sorted(modules)]
    taken = {name: name for name in sorted((free - modules) | ({entry} & (used - bound)))} | aliases
    helpers = partial(undefined_helpers, [*supplied, *body], declared={entry, *aliases}, prompt=prompt)
    for name in sorted(helpers(set(taken)) & _STANDARD_TYPES.keys()):
        supplied += parse_python(f"from {_STANDARD_TYPES[name]} import {name}").body
        del taken[name]
    if undefined := sorted(helpers(set(taken))):
        raise InputError(
            f"they never define {' or '.join(undefined)}, so the code could supply its own judge. Define or import "
            "each helper in the tests. Name what the model must write in the prompt, or with `from solution import`"
        )

    wanted = set(taken.values())
    functions = [h for name in sorted(wanted) if (h := header_in(prompt, name))]
    header = next((h for h in functions if h.name == entry), functions[-1] if functions else None)
    begun = [s for s in given if isinstance(s, ast.FunctionDef) and header and s.name == header.name]
    unfinished = [f for f in begun if not any(isinstance(node, ast.Return) for node in ast.walk(f))]
    return Suite(
        opening=[s for function in unfinished[-1:] for s in function.body if not _is_filler(s)],
        cases=as_cases([*supplied, *body], set(taken)),
        literal=[] if supplied else literal_tests(body, set(taken)),
        names=taken,
        entry=entry,
        classes=[s.name for s in (*supplied, *body) if isinstance(s, ast.ClassDef)],
        preamble="\n".join(_optional(s) for s in given if not provides(s) & wanted),
        header=f"def {header.name}({ast.unparse(_untyped(header.args))}):" if header else "",
    )


def _prompt_code(prompt: str) -> list[ast.stmt]:
    """The imports and definitions of a prompt that is Python, or holds some. Its last function may lack a body."""
    found = []
    for text in [block.text for block in fenced_blocks(prompt)[0]] or [prompt]:
        tree = try_parse(text) or try_parse(f"{text.rstrip()} ...")
        found += [s for s in tree.body if isinstance(s, Definition | Import | ast.Assign)] if tree else []
    return [s for s in found if getattr(s, "module", "") != "__future__"]


def _is_helper(statement: ast.stmt, entry: str) -> bool:
    """Not the function under test, nor anything else that is left for the model to fill in."""
    functions = [node for node in ast.walk(statement) if isinstance(node, ast.FunctionDef)]
    if entry in provides(statement) or any(function.name == entry for function in functions):
        return False
    if isinstance(statement, ast.Assign):
        return entry not in names([statement])[0]
    return not any(all(map(_is_filler, function.body)) for function in functions)


def _is_filler(statement: ast.stmt) -> bool:
    is_constant = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_constant or isinstance(statement, ast.Pass | ast.Raise)


def _optional(statement: ast.stmt) -> str:
    """A prompt's example may call the function before the completion has defined it."""
    source = ast.unparse(statement)
    return f"try: {source}\nexcept Exception: pass" if isinstance(statement, ast.Assign) else source


def _untyped(arguments: ast.arguments) -> ast.arguments:
    """A signature in a sentence may name types that nothing imports."""
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    return arguments


def _read_pairs(tests: Any) -> tuple[list[Pair], str | None]:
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


def _as_asserts(pairs: list[Pair], name: str, header: ast.FunctionDef | None, *, apps: bool) -> list[str]:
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
