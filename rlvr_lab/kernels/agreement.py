"""When two outputs are the same.

The usual test allows an absolute error of 1e-4, so zeros pass wherever the outputs are smaller than that. Ours has no
absolute part. Each element may be off by `tolerance` x (its own size + the output's typical size).
"""

from collections.abc import Sequence

import numpy as np

from rlvr_lab.kernels.result import Verdict
from rlvr_lab.kernels.workers import Reply

TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "complex64": 1e-4, "float16": 1e-2, "bfloat16": 2e-2}
"""Whole numbers must be equal."""
_ROUNDING = 200  # An error of up to so many tolerances looks like a lower precision.


def typical_sizes(replies: Sequence[Reply]) -> list[float]:
    """Of each output, over several inputs. A single sum of signed numbers can be near 0 by chance."""
    return [
        _size(np.concatenate(column)) for column in zip(*(reply.values for reply in replies), strict=False)
    ]


def check_forms(got: Reply, want: Reply) -> None:
    """All but the values."""
    if len(got.outputs) != len(want.outputs):
        raise Verdict(
            "wrong", f"It returned {len(got.outputs)} tensors, and should return {len(want.outputs)}."
        )
    for number, (ours, theirs) in enumerate(zip(want.outputs, got.outputs, strict=True)):
        name = _name(number, want)
        for key in ("shape", "dtype"):
            if theirs.get(key) != ours[key]:
                raise Verdict(
                    "wrong", f"The {key} of {name} is {theirs.get(key)}, and should be {ours[key]}."
                )
        if ours["contiguous"] and not theirs.get("contiguous"):
            raise Verdict(
                "broke_rule", f"{name.capitalize()} is a view whose work is still to do. Make it contiguous."
            )


def check_outputs(
    got: Reply, want: Reply, sizes: Sequence[float], tolerance: float | None, where: str
) -> None:
    check_forms(got, want)
    for number, ours in enumerate(want.outputs):
        wanted, given = want.values[number], got.values[number]
        if given.shape != wanted.shape:
            raise Verdict("broke_rule", "It sent the evaluator an answer of its own making.")
        allowed = TOLERANCES.get(ours["dtype"], 0.0)
        allowed = tolerance if allowed and tolerance is not None else allowed
        size = max(_size(wanted), sizes[number] if number < len(sizes) else 0.0)
        if fault := _fault(given, wanted, size, allowed):
            raise Verdict("wrong", f"{_name(number, want).capitalize()} is wrong {where}: {fault}")


def _name(number: int, want: Reply) -> str:
    return f"output {number + 1}" if len(want.outputs) > 1 else "its output"


def _size(values: np.ndarray) -> float:
    """The root mean square."""
    finite = values[np.isfinite(values)].astype(np.float64)
    return float(np.sqrt(np.square(finite).mean())) if finite.size else 0.0


def _fault(given: np.ndarray, wanted: np.ndarray, size: float, allowed: float) -> str | None:
    with np.errstate(all="ignore"):
        off = (given != wanted) & ~(np.isnan(given) & np.isnan(wanted))
        if not off.any():
            return None
        errors = np.abs(given - wanted) / (np.abs(wanted) + size)
        errors = np.where(off, np.nan_to_num(errors, nan=np.inf), 0)
    if allowed:
        off = errors > allowed
    if not off.any():
        return None
    worst = int(errors.argmax())
    told = (
        f"{off.sum():,} of the {off.size:,} elements that were read are off. "
        f"The worst is {given[worst]:.6g}, and should be {wanted[worst]:.6g}."
    )
    is_small = errors[worst] < _ROUNDING * allowed
    return told + " Errors this small often come from a lower precision, such as float16 or TF32." * bool(
        is_small
    )
