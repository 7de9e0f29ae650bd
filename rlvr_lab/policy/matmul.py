"""Matrix multiplication, arranged for a CPU. Each product is what the model's own `Linear` layer would.

In decoding a large weight matrix meets only a few rows. MKL spends much of such a product rearranging the matrix
on the right, so we compute W x' and not x W'. It works through x' sixteen columns at a time, and a ragged remainder
costs more than padding does. In training, a layer's gradient is added where it is kept, without a copy in between.

On AMD's processors MKL leaves AVX-512 unused, so where they have it every product goes to oneDNN, at twice the rate.
That is decided by the processor's name and not by a timing, so that one machine always gives the same results.
They also go there if the user has let oneDNN round their inputs, which MKL would not do.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

_FEW_ROWS = 128
_VOCABULARY_ROWS = 8192
_X86 = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
_CPU = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
_WIDE_AMD = "AMD" in _CPU.get("cpu_name", "") and torch.backends.cpu.get_cpu_capability() == "AVX512"
_ROUNDED = os.environ.get("ONEDNN_DEFAULT_FPMATH_MODE", "").upper() == "BF16"
_AVOID_MKL = _X86 and (_WIDE_AMD or _ROUNDED)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """a b, by the library that is quicker on this machine."""
    return _matmul_transposed(a, b.T) if _AVOID_MKL and a.is_cpu else a @ b


def round_rows(count: int) -> int:
    """The cheapest number of rows that is at least `count`."""
    return 1 << (count - 1).bit_length() if count <= 16 else -(-count // 16) * 16


def arranged(columns: Tensor) -> Tensor:
    """The same x', in the memory order that `matmul` is quickest with."""
    return columns if columns.shape[1] >= 16 and not _AVOID_MKL else columns.T.contiguous().T


def thin_matmuls(model: Any) -> AbstractContextManager[None]:
    return _linear_layers_as(_thin, model)


def gradients_in_place(
    model: Any, known: Mapping[Tensor, Tensor] | None = None
) -> AbstractContextManager[None]:
    """`known` maps a weight to its product, where that need not be computed again."""
    products = {} if known is None else known
    return _linear_layers_as(lambda rows, weight: _InPlace.apply(rows, weight, products.get(weight)), model)


@contextmanager
def _linear_layers_as(product: Callable[[Tensor, Tensor], Tensor], model: Any) -> Iterator[None]:
    def forward(layer: torch.nn.Linear, x: Tensor) -> Tensor:
        out = product(x.reshape(-1, x.shape[-1]), layer.weight)
        return (out if layer.bias is None else out + layer.bias).view(*x.shape[:-1], -1)

    layers = [m for m in model.modules() if type(m) is torch.nn.Linear and "forward" not in vars(m)]
    for layer in layers:
        vars(layer)["forward"] = partial(forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _matmul_transposed(a: Tensor, b: Tensor) -> Tensor:
    """a b'. For a tall `a`, oneDNN is a little quicker than MKL, and nearly twice as quick if `b` is thin."""
    return torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], "") if _X86 else a @ b.T


def _thin(rows: Tensor, weight: Tensor) -> Tensor:
    if len(rows) > _FEW_ROWS:
        return _matmul_transposed(rows, weight)
    # Left column by column: elementwise steps do not mind.
    return (_matmul_transposed(weight, rows) if len(weight) > _VOCABULARY_ROWS else matmul(weight, rows.T)).T


class _InPlace(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, known: Tensor | None) -> Tensor:
        context.weight = weight
        context.save_for_backward(rows if weight.requires_grad else None)
        return _matmul_transposed(rows, weight) if known is None else known

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, None, None]:
        weight, (rows,) = context.weight, context.saved_tensors
        if rows is not None and weight.grad is None:
            weight.grad = matmul(upstream.T, rows)
        elif rows is not None and _AVOID_MKL:
            weight.grad.add_(matmul(upstream.T, rows))
        elif rows is not None:
            weight.grad.addmm_(upstream.T, rows)
        return matmul(upstream, weight) if context.needs_input_grad[0] else None, None, None
