"""From a task's `tests`, in any of their forms, to cases that can be run one by one."""

import ast
import builtins
import re
import sys
from dataclasses import dataclass, field, replace
from functools import partial

from rlvr_lab.errors import InputError
from rlvr_lab.tasks import Task
from rlvr_lab.tasks.code import column, from_cell, parse_python, prompt_text, reference_solution
from rlvr_lab.verifiers.code.literal import LiteralTest, literal_tests
from rlvr_lab.verifiers.code.pairs import as_asserts, read_pairs
from rlvr_lab.verifiers.code.steps import Step, as_cases, flatten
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
from rlvr_lab.verifiers.code.undefined import undefined_helpers

UNNAMED = "the_function"
"""Stands for the function under test when neither the task nor its prompt names it."""
_OFTEN_FORGOTTEN = {
    "np": "import numpy as np",
    "pytest": "import pytest",
    "isclose": "from math import isclose",
    "deepcopy": "from copy import deepcopy",
}
_STANDARD_TYPES = {  # A task may also ask for a class of such a name, so these are lent only as helpers.
    **dict.fromkeys(("Counter", "OrderedDict", "defaultdict", "deque"), "collections"),
    "Decimal": "decimal",
    "Fraction": "fractions",
}
_ALWAYS_THERE = {*dir(builtins), "__file__"}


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
    """The prompt's `def` line, for a reply that is only a body."""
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
        pairs, named = read_pairs(tests)
        apps = isinstance(tests, dict) and "inputs" in tests
        entry = str(named or entry)
        if not entry and all(type(value) in (str, int, float) for pair in pairs for value in pair):
            as_text = [(str(given), str(expected)) for given, expected in pairs]
        if as_text and (apps or any("\n" in given for given, _ in as_text)):
            return Suite(pairs=as_text)
        header = header_in(prompt, re.escape(entry) or r"\w+")
        entry = entry or (header.name if header else UNNAMED)
        tests = as_asserts(pairs, entry, header, apps=apps)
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
    lent = [s for s in given if isinstance(s, Import) or (entry and _is_helper(s, entry))]
    if len(free) + bool(entry) > 1 and (tree := try_parse(reference)):
        lent += [s for s in tree.body if isinstance(s, Import) and provides(s) & free]
    lent = lent if free and any(provides(s) & free for s in lent) else []
    free -= {name for statement in lent for name in provides(statement)}
    if entry or aliases or free - _OFTEN_FORGOTTEN.keys() - sys.stdlib_module_names:
        for name in sorted(free & _OFTEN_FORGOTTEN.keys()):
            lent += parse_python(_OFTEN_FORGOTTEN[name]).body
            free.remove(name)
    if modules := free & sys.stdlib_module_names:
        owners = (n.value for s in body for n in ast.walk(s) if isinstance(n, ast.Attribute))
        modules &= {owner.id for owner in owners if isinstance(owner, ast.Name)}
        lent += [ast.Import([ast.alias(name)]) for name in sorted(modules)]
    taken = {name: name for name in sorted((free - modules) | ({entry} & (used - bound)))} | aliases
    helpers = partial(undefined_helpers, [*lent, *body], declared={entry, *aliases}, prompt=prompt)
    for name in sorted(helpers(set(taken)) & _STANDARD_TYPES.keys()):
        lent += parse_python(f"from {_STANDARD_TYPES[name]} import {name}").body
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
        cases=as_cases([*lent, *body], set(taken)),
        literal=[] if lent else literal_tests(body, set(taken)),
        names=taken,
        entry=entry,
        classes=[s.name for s in (*lent, *body) if isinstance(s, ast.ClassDef)],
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
    """A prompt's example may call the function before the reply has defined it."""
    source = ast.unparse(statement)
    return f"try: {source}\nexcept Exception: pass" if isinstance(statement, ast.Assign) else source


def _untyped(arguments: ast.arguments) -> ast.arguments:
    """A signature in a sentence may name types that nothing imports."""
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    return arguments
