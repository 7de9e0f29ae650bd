"""Reading a user's code as syntax, so that its comments, layout and place do not matter."""

import ast
import inspect
import linecache
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any

_CHANGING = {"add", "append", "clear", "discard", "extend", "insert", "pop", "remove", "setdefault", "update"}
_CHANGING |= {"write_bytes", "write_text"}


def imported_names(tree: ast.AST, package: str = "") -> set[str]:
    names: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package.rsplit(".", node.level - 1)[0] if node.level else ""
            base = ".".join(filter(None, (start, node.module)))
            names.update([base, *(f"{base}.{alias.name}" for alias in node.names)] if base else [])
    return names | imported_by_call(tree)


def imported_by_call(tree: ast.AST) -> set[str]:
    """The names written out in `importlib.import_module("name")` and `__import__("name")`."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Call(
                ast.Name("import_module" | "__import__") | ast.Attribute(attr="import_module"),
                [ast.Constant(str(name)), *_],
            ) if name and not name.startswith("."):
                names.add(name)
    return names


def inner_codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from inner_codes(constant)


def bytecode(code: CodeType) -> list[Any]:
    def constant(value: Any) -> Any:
        return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)

    return [
        [
            c.co_code.hex(),
            c.co_names,
            c.co_varnames,
            [constant(k) for k in c.co_consts if not inspect.iscode(k)],
        ]
        for c in inner_codes(code)
    ]


def only_constants(code: CodeType, name: str) -> bool:
    """Whether a function uses `name` only in calls whose arguments are all written out."""
    nodes = list(ast.walk(definition(code) or ast.Pass()))
    uses = [node for node in nodes if name in (getattr(node, "attr", None), getattr(node, "id", None))]
    calls = [node for node in nodes if isinstance(node, ast.Call) and node.func in uses]
    given = (part for call in calls for each in (*call.args, *call.keywords) for part in ast.walk(each))
    varies = any(isinstance(part, ast.Name) for part in given)
    return bool(calls) and len(calls) == len(uses) and not varies and name not in ("exec", "eval")


def definition(code: CodeType) -> ast.AST | None:
    """The function's own node, if its source is at hand."""
    try:
        linecache.checkcache(code.co_filename)
        lines = linecache.getlines(code.co_filename) or inspect.findsource(code)[0]
        return _chosen(code, _definitions("".join(lines)).get(code.co_firstlineno, []))
    except (OSError, SyntaxError, ValueError):
        return None


@lru_cache(32)
def _definitions(source: str) -> dict[int, list[ast.AST]]:
    """By the line on which each begins."""
    found: dict[int, list[ast.AST]] = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            found.setdefault(first, []).append(node)
    return found


def _chosen(code: CodeType, nodes: list[ast.AST]) -> ast.AST | None:
    """Lambdas may share a line, so the positions of its instructions choose."""
    spots = [
        (line, start) for line, _, start, end in code.co_positions() if line and start is not None and end
    ]
    fits: list[ast.AST] = []
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            fits += [node] * (node.name == code.co_name)
        elif isinstance(node, ast.Lambda) and code.co_name == "<lambda>":
            span = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
            fits += [node] * all(span[0] <= spot <= span[1] for spot in spots)
    return fits[-1] if fits else None


def as_json(node: Any) -> Any:
    """Like `ast.dump`, but without empty fields, of which each Python release has more."""
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if isinstance(node, ast.AST):
        return [type(node).__name__, {k: as_json(v) for k, v in ast.iter_fields(node) if v not in (None, [])}]
    return [as_json(item) for item in node] if isinstance(node, list) else node


def changed_names(function: ast.AST) -> Iterator[str]:
    """The variables and attributes that a function changes, unless it is setting an object up."""
    if getattr(function, "name", "") in ("__init__", "__post_init__"):
        return
    nodes = list(ast.walk(function))
    local = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    for node in nodes:
        target: Any = None
        if isinstance(node, ast.Global | ast.Nonlocal):
            yield from node.names
        elif isinstance(node, ast.Subscript | ast.Attribute) and not isinstance(node.ctx, ast.Load):
            target = node
        elif isinstance(node, ast.Call):
            target = _changed_by(node)
        while isinstance(target, ast.Subscript):
            target = target.value
        if isinstance(target, ast.Attribute):
            yield target.attr
        elif isinstance(target, ast.Name) and target.id not in local:
            yield target.id


def _changed_by(call: ast.Call) -> ast.AST | None:
    """The container that a call changes, or the path that it opens for writing."""
    texts = [
        given.value
        for given in (*call.args, *(k.value for k in call.keywords))
        if isinstance(given, ast.Constant)
    ]
    writes = any(isinstance(text, str) and text.rstrip("bt+") in ("w", "a", "x") for text in texts)
    if isinstance(call.func, ast.Attribute):
        return (
            call.func.value if call.func.attr in _CHANGING or (call.func.attr == "open" and writes) else None
        )
    return call.args[0] if getattr(call.func, "id", "") == "open" and writes and call.args else None
