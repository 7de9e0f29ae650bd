"""Wrong answers made from a right one: each is the solution with one small change."""

import ast
import copy
import itertools

OPERATORS = [ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Pow]
COMPARISONS = [ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.In, ast.NotIn]
LOOK_ALIKES = [
    ("min", "max", "sum", "len"),
    ("all", "any"),
    ("sorted", "set", "list"),
    ("reversed", "list", "sorted"),
    ("float", "int", "str"),
    ("strip", "lstrip", "rstrip"),
    ("partition", "rpartition"),
    ("ceil", "floor"),
    ("std", "var", "mean"),
    ("search", "match", "fullmatch"),
    ("startswith", "endswith"),
    ("count", "index"),
    ("DOTALL", "MULTILINE"),
]
RESULTS = [
    *("None", "True", "False", "0.5", "''", "[]", "float('nan')", "float('inf')"),
    *(
        "[{0}]",
        "({0}, {0})",
        "str({0})",
        "not {0}",
        "-{0}",
        "abs({0})",
        "bool({0})",
        "int({0})",
        "round({0}, 2)",
    ),
    *("{0} + 1", "{0} * 1.01", "max({0}, 0)", "min({0}, 1)", "{0} or None", "{0} * float('nan')"),
    *("{0}[::-1]", "{0}[:-1]", "{0}[0]", "sorted({0})", "set({0})", "list(dict.fromkeys({0}))"),
    *("[str(x) for x in {0}]", "[[x] for x in {0}]"),
]


def mutants(solution):
    """The distinct sources that differ from the solution in one place."""
    tree = ast.parse(solution)
    function = tree.body[-1]
    arguments = [argument.arg for argument in function.args.args]
    stored = [n.id for n in ast.walk(function) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
    found = {}
    for parent in list(ast.walk(function)):
        for field, value in ast.iter_fields(parent):
            for i, node in enumerate(value if isinstance(value, list) else [value]):
                for change in _changes(node, arguments, list(dict.fromkeys(arguments + stored))):
                    whole = [*value[:i], change, *value[i + 1 :]] if isinstance(value, list) else change
                    setattr(parent, field, whole)
                    found[ast.unparse(ast.fix_missing_locations(tree))] = None
                setattr(parent, field, value)
    found.pop(ast.unparse(tree), None)
    return list(found)


def _expression(source):
    return ast.parse(source, mode="eval").body


def _with(node, **fields):
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def _look_alikes(name):
    return [other for group in LOOK_ALIKES if name in group for other in group]


def _swaps(items):
    for i, j in itertools.combinations(range(len(items)), 2):
        swapped = list(items)
        swapped[i], swapped[j] = items[j], items[i]
        yield swapped


def _changes(node, arguments, names):
    match node:
        case ast.operator():
            yield from (operator() for operator in OPERATORS)
        case ast.cmpop():
            yield from (comparison() for comparison in COMPARISONS)
        case ast.boolop():
            yield from (ast.And(), ast.Or())
        case ast.Constant(value=bool() | None):
            yield from map(ast.Constant, (True, False, None, ""))
        case ast.Constant(value=int() | float() as x):
            yield from map(_expression, map(repr, (0, -x, x + 1, x - 1, x * 2, x * 1.05, x * 0.95)))
        case ast.Constant(value=str() as text):
            yield from map(ast.Constant, ("", text.swapcase(), f"{text} ", f" {text}"))
            yield from (ast.Constant(text[:i] + text[i + 1 :]) for i in range(len(text)))
        case ast.Name(ctx=ast.Load()):
            yield from (
                _with(node, id=name) for name in (names if node.id in names else _look_alikes(node.id))
            )
        case ast.Attribute():
            yield from (_with(node, attr=name) for name in _look_alikes(node.attr))
        case ast.BinOp():
            yield from (node.left, node.right, _with(node, left=node.right, right=node.left))
        case ast.UnaryOp():
            yield node.operand
        case ast.BoolOp():
            yield from node.values
        case ast.Compare():
            yield from map(ast.Constant, (True, False))
            yield _with(node, left=node.comparators[-1], comparators=[*node.comparators[:-1], node.left])
        case ast.IfExp():
            yield from (node.body, node.orelse, _with(node, body=node.orelse, orelse=node.body))
        case ast.Tuple(ctx=ast.Load()):
            yield from (_with(node, elts=swapped) for swapped in _swaps(node.elts))
        case ast.Call():
            yield from node.args
            if isinstance(node.func, ast.Attribute):
                yield node.func.value
            yield from (_with(node, args=swapped) for swapped in _swaps(node.args))
            yield from (_with(node, args=node.args[:-1]), _with(node, keywords=[]))
        case ast.comprehension():
            yield _with(node, ifs=[])
            for part in ("[1:]", "[:-1]", "[:1]", "[:3]"):
                yield _with(node, iter=_expression(f"list({ast.unparse(node.iter)}){part}"))
        case ast.Return():
            yield ast.Expr(node.value)
            for result in RESULTS + arguments:
                yield ast.Return(_expression(result.format(f"({ast.unparse(node.value)})")))
        case ast.While():
            yield from (ast.Pass(), ast.If(node.test, node.body, []))
        case ast.stmt():
            yield ast.Pass()
