"""What a candidate may not use. The operators that it calls are seen as it runs; the rest is read from its source."""

import ast
from collections.abc import Collection, Iterable

from rlvr_lab.kernels.result import Verdict

ALL = "all"
_FREE = frozenset(
    """
    empty empty_like empty_strided zeros zeros_like ones ones_like full full_like arange scalar_tensor
    new_empty new_empty_strided new_zeros new_ones new_full fill zero resize set
    clone copy _to_copy _unsafe_view _local_scalar_dense record_stream is_pinned _pin_memory
    """.split()  # noqa: SIM905
)
"""With views, these only make room for data or move it."""
_LIBRARIES = (
    "numpy",
    "scipy",
    "cupy",
    "jax",
    "tensorflow",
    "multiprocessing",
    "CUDAGraph",
    "make_graphed_callables",
)
"""Ways to have the work done where no operator is seen."""
_INTO_THE_EVALUATOR = frozenset(
    """
    gc __main__ _getframe currentframe f_back tb_frame settrace setprofile
    _C _python_dispatch _mode_utils no_dispatch _thread
    """.split()  # noqa: SIM905
)


def names_in(tree: ast.Module) -> set[str]:
    """The modules that it imports, and the attributes that it reads."""
    found: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            found.add(node.attr)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            dotted = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            found.update(".".join(dotted).split("."))
    return found


def calls_libdevice(tree: ast.Module) -> bool:
    """Under any name. To import it is not enough."""
    bound = {"libdevice"}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", None)
            bound |= {
                each.asname or each.name for each in node.names if "libdevice" in f"{module}.{each.name}"
            }
    called = (node.func for node in ast.walk(tree) if isinstance(node, ast.Call))
    return any(bound.intersection(ast.unparse(function).split(".")) for function in called)


def check_source(names: set[str], allow: Collection[str]) -> None:
    if found := names & _INTO_THE_EVALUATOR:
        raise Verdict(
            "broke_rule", f"It uses {min(found)}, which reaches into the evaluator. A kernel has no need."
        )
    if ALL not in allow and (found := names.intersection(_LIBRARIES).difference(allow)):
        raise Verdict("broke_rule", f"It uses {min(found)}. The work must be done by a kernel of its own.")


def costly(operators: Iterable[str]) -> list[str]:
    """Those that compute. An in-place form has the name of the plain one, and `_softmax` is `softmax`."""
    return sorted({name.strip("_") for name in operators if name.removesuffix("_") not in _FREE})


def check_operators(operators: Collection[str], allow: Collection[str]) -> None:
    if ALL not in allow and "threading" in operators and "threading" not in allow:
        raise Verdict("broke_rule", "It starts a Python thread, where its operators cannot be seen.")
    if ALL not in allow and (used := [name for name in costly(operators) if name not in allow]):
        raise Verdict(
            "broke_rule",
            f"It calls PyTorch's own {', '.join(used[:8])}. PyTorch may allocate, view and copy tensors, and the "
            "work must be done by a kernel of its own.",
        )
