"""Names that tests use and never define. The code supplies those under test, and never what judges them."""

import ast
import importlib
import re
from collections.abc import Iterable, Iterator

from rlvr_lab.verifiers.code.syntax import Definition

# Importing these to list their names runs nothing.
_STARRED = re.compile(
    r"bisect|c?math|collections|copy|datetime|decimal|fractions|functools|heapq|itertools|json|operator"
    r"|random|re|statistics|string|typing"
)
_JUDGING = re.compile(
    r"(?i)check|verify|validate|compare|expected|reference|solution|answer|correct|equals?|same|close|matches"
    r"|results?|output|target|tests?|cases|tolerance|helper|valid|ok|[a-z]"
)


def undefined_helpers(body: list[ast.stmt], taken: set[str], declared: set[str], prompt: str) -> set[str]:
    """Those of `taken` that the task does not ask for, and that share an assertion with another of them."""
    if len(taken) < 2:
        return set()
    for node in (node for statement in body for node in ast.walk(statement)):
        if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
            if not node.module or not _STARRED.fullmatch(node.module):
                return set()  # Only the tests' job can say what it supplies.
            taken = taken - (set(dir(importlib.import_module(node.module))) - declared)
    undeclared = {name for name in taken - declared if not _is_asked_for(name, prompt)}
    found: set[str] = set()
    for reached, direct in _Flow(taken).assertions(body) if undeclared else ():
        # A class that only builds the code's input is the code's own, like a list's node.
        parties = {name for name in reached if name in direct or not _is_class(name)}
        found |= parties & undeclared if len(parties) > 1 else set()
    return found


def _is_class(name: str) -> bool:
    return name[0].isupper() and not name.isupper()


def _is_asked_for(name: str, prompt: str) -> bool:
    """A word such as "check" or "expected" must be written as code to count."""
    as_code = rf"\b{name}\(|[`'\"]{name}[`'\"]|\b(?:def|class|function|called|named) {name}\b"
    return bool(re.search(as_code if _JUDGING.fullmatch(name) else rf"\b{name}\b", prompt))


_Reach = tuple[set[str], set[str]]
"""The code's names that a value depends on, and those of them that are not merely input to the code."""


class _Flow:
    """Follows the code's names through the tests' variables and helpers, in the order in which they are written."""

    def __init__(self, taken: set[str]) -> None:
        self.taken = taken
        self.held: dict[str, _Reach] = {name: ({name}, {name}) for name in taken}

    def reach(self, nodes: Iterable[ast.AST]) -> _Reach:
        reached, direct = set[str](), set[str]()
        waiting = [(node, True) for node in nodes]
        while waiting:
            node, is_direct = waiting.pop()
            if isinstance(node, ast.Name) and node.id in self.held:
                reached |= self.held[node.id][0]
                direct |= self.held[node.id][1] if is_direct else set()
            elif isinstance(node, ast.Call):
                callee = getattr(node.func, "id", getattr(node.func, "attr", ""))
                is_input = callee in self.taken or bool(re.search("(?i)isinstance|raises", callee))
                waiting += [(node.func, is_direct)]
                waiting += [(given, is_direct and not is_input) for given in (*node.args, *node.keywords)]
            else:
                waiting += [(child, is_direct) for child in ast.iter_child_nodes(node)]
        return reached, direct

    def assertions(self, body: Iterable[ast.AST]) -> Iterator[_Reach]:
        for node in body:
            match node:
                case ast.Assert(ast.BoolOp(ast.And(), parts)):
                    yield from (self.reach([part]) for part in parts)
                case ast.Assert(test) | ast.If(test) | ast.Expr(ast.Call() as test):
                    yield self.reach([test])
                case ast.Assign(targets, value):
                    self._bind(targets, value)
                case ast.For(target, value) | ast.AnnAssign(target, _, ast.expr() as value):
                    self._bind([target], value)
            blocks = (getattr(node, block, ()) for block in ("body", "handlers", "orelse", "finalbody"))
            yield from self.assertions(inner for block in blocks for inner in block)
            if isinstance(node, Definition):
                returns = [inner for inner in ast.walk(node) if isinstance(inner, ast.Return)]
                self.held[node.name] = self.reach(returns)

    def _bind(self, targets: list[ast.expr], value: ast.expr) -> None:
        reach = self.reach([value])
        for node in (node for target in targets for node in ast.walk(target)):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                self.held[node.id] = reach
