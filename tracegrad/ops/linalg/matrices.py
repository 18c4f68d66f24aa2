"""`OnMatrices`, the primitives that LAPACK computes, and the matrix algebra that their rules are written in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from tracegrad.ir import Dim, Shape, Type, Value
from tracegrad.ir.dtypes import DType, is_complex
from tracegrad.ir.graph import Params
from tracegrad.ops.builder import Builder
from tracegrad.ops.effects import External
from tracegrad.ops.elementwise import equal, select
from tracegrad.ops.expr import Expr
from tracegrad.ops.index_maps import slice_axis
from tracegrad.ops.indexing import gather
from tracegrad.ops.primitive import require
from tracegrad.ops.products import swap_last

INT32 = np.dtype(np.int32)


@dataclass(eq=False, repr=False)
class OnMatrices(External):
    """Works on each matrix of a stack: by a driver in `codegen_cpu.lapack`, and from a GPU by a trip to the host.

    The first operand is the stack. Every operand and result has its leading axes, and up to two more of its own.
    `evaluate` and the driver see one matrix, which is not empty: for an empty one, every result is zero.
    `at_once` may evaluate a whole stack sooner, or raise `LinAlgError` to leave it to `evaluate`.
    None of these fails. It gives a status as a result, which its caller hands to `linalg_errors.checked`.
    Parameters are booleans, natural numbers or plain words. A tuple, as of run-time sizes, is hidden from the driver.
    """

    at_once: Callable[..., Sequence[np.ndarray]] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.batch = self.batch or self.on_all_instances

    def run(self, arrays: Sequence[np.ndarray], params: Params) -> Sequence[np.ndarray]:
        if self.at_once and arrays[0].size:
            try:
                return self.at_once(*arrays, **params)
            except np.linalg.LinAlgError:
                pass
        types: Any = self.infer(*(Value(Type(array.dtype, array.shape)) for array in arrays), **params)
        results = [np.zeros(shape, dtype) for dtype, shape in types]
        if arrays[0].size and any(result.size for result in results):
            for at in np.ndindex(arrays[0].shape[:-2]):
                for result, part in zip(results, self.evaluate(*(x[at] for x in arrays), **params), strict=True):
                    result[at] = part
        return results


@cache
def lapack(name: str, dtype: DType) -> Any:
    """SciPy's wrapper of a routine, which is named without the letter for its dtype."""
    from scipy.linalg import get_lapack_funcs

    return get_lapack_funcs(name, dtype=dtype)


def require_matrices(a: Value, square: bool = False) -> None:
    require(a.dtype.char in "fdFD" and len(a.shape) >= 2, "LAPACK takes matrices in single or double precision")
    require(not square or a.shape[-1] == a.shape[-2], "the matrices must be square")


def adjoint(x: Expr) -> Expr:
    return swap_last(x).conj()


def height(x: Expr) -> Expr:
    """How far each place of a matrix like `x` is above the diagonal."""
    shape = x.shape[-2:]
    return x.builder.iota(shape[1]).expand(shape, [0]) - x.builder.iota(shape[0]).expand(shape, [1])


def triangle(x: Expr, lower: bool, strict: bool = False) -> Expr:
    return select(height(x) <= -strict if lower else height(x) >= int(strict), x, 0)


def hermitian(x: Expr, lower: bool = True) -> Expr:
    """The Hermitian matrix that one triangle of `x` stands for."""
    if is_complex(x.dtype):
        x = select(equal(height(x), 0), x.real.astype(x.dtype), x)
    return select(height(x) <= 0 if lower else height(x) >= 0, x, adjoint(x))


def identity(builder: Builder, shape: Shape, dtype: DType) -> Expr:
    return equal(height(builder.full(shape[-2:], 0, dtype)), 0).astype(dtype).broadcast_to(shape)


def diagonal(x: Expr) -> Expr:
    """Of square matrices."""
    *batch, n, _ = x.shape
    if isinstance(n, int):
        return slice_axis(x.reshape([*batch, n * n]), len(batch), 0, n, n + 1)
    steps = x.builder.iota(n)
    return gather(x.transpose([x.ndim - 2, x.ndim - 1, *range(len(batch))]), steps, steps).move_axis(0, len(batch))


def over_matrices(x: Expr, shape: Sequence[Dim]) -> Expr:
    """One number for each matrix of a stack, repeated along the further axes of `shape`."""
    return x.expand(tuple(shape), range(x.ndim, len(shape)))
