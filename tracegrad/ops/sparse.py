"""Products with a matrix of compressed rows. Each takes (indices, indptr, a, b), and is linear in `a` and in `b`.

The three are the sides of one sum over the stored entries, `data[e] * y[row of e] @ x[indices[e]]`, so their
derivatives are each other. The pattern is known to be valid and to ascend in each row. `data` is as long as `indices`,
though the two may have different names for that size.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracegrad.ir import Dim, Shape, Type, Value
from tracegrad.ir.dtypes import INT64
from tracegrad.ops.effects import External
from tracegrad.ops.expr import Expr
from tracegrad.ops.index_maps import element_count, slice_axis
from tracegrad.ops.indexing import scatter_add
from tracegrad.ops.primitive import Instances, Linear, bilinear_jvp, require
from tracegrad.ops.reduction import cumsum

INDEX_DTYPES = (np.dtype(np.int32), INT64)
ELEMENT_DTYPES = (np.dtype(np.float32), np.dtype(np.float64), INT64)
_SAMPLED_AT_ONCE = 1 << 16  # elements


class SparseProduct(External):
    """Compiles to a call of `tg_<name>_<dtype>_<index dtype>`. See `codegen_cpu.sparse.problem`."""

    def __call__(self, *operands: Any, shape: Shape) -> Expr:
        return operands[0].builder.apply(self, operands, {"shape": shape})[0]


def _product(name: str, evaluate: Callable[..., np.ndarray], transpose: Callable[..., Any]) -> SparseProduct:
    def infer(indices: Value, indptr: Value, a: Value, b: Value, shape: Shape) -> list[Type]:
        require(indices.dtype == indptr.dtype and indices.dtype in INDEX_DTYPES, "indices are int32 or int64")
        require(a.dtype == b.dtype and a.dtype in ELEMENT_DTYPES, f"{name} has no code for {a.dtype} and {b.dtype}")
        require(len(b.shape) == 2 and b.shape[1] == (a.shape if len(shape) == 1 else shape)[1], "columns differ")
        return [Type(a.dtype, shape)]

    def jvp(*arguments: Any, shape: Shape) -> list[Expr]:
        return [bilinear_jvp(name)(*arguments, shape=shape)]

    def transposed(cotangents: Sequence[Expr], indices: Expr, indptr: Expr, a: Any, b: Any, shape: Shape) -> Any:
        side = 0 if isinstance(a, Linear) else 1
        other, *operands = transpose(cotangents[0], a, b)[side]
        derived = other(indices, indptr, *operands, shape=(a, b)[side].shape)
        return [None, None, None, derived] if side else [None, None, derived, None]

    def batch(instances: Instances, indices: Expr, indptr: Expr, a: Expr, b: Expr, shape: Shape) -> list[Expr] | None:
        """Dense operands lie side by side, as more columns. Any other batch is a loop."""
        if any(instances.batched[:3]) or len(shape) == 1:
            return None
        columns = element_count(b.builder, (instances.size, shape[1]))
        wide = op(indices, indptr, a, b.move_axis(0, 1).reshape((b.shape[1], columns)), shape=(shape[0], columns))
        return [wide.reshape((shape[0], instances.size, shape[1])).move_axis(1, 0)]

    op = SparseProduct(name, infer, lambda *xs, shape: [evaluate(*xs, shape)], jvp, transposed, batch=batch)
    return op


def _by_scipy(kind: str) -> Callable[..., np.ndarray]:
    def evaluate(indices: np.ndarray, indptr: np.ndarray, data: np.ndarray, x: np.ndarray, shape: Any) -> np.ndarray:
        import scipy.sparse

        matrix = getattr(scipy.sparse, kind)((data, indices, indptr), shape=(shape[0], len(x)))
        # SciPy's products trust the pattern, and its own full check skips one that ends with no entries.
        length, used = matrix.shape[1 if matrix.format == "csr" else 0], matrix.indices
        is_wrong = (indptr[1:] < indptr[:-1]).any() or ((used < 0) | (used >= length)).any()
        require(not is_wrong, "a sparse pattern is out of range")
        return matrix @ x

    return evaluate


def _evaluate_sampled(indices: np.ndarray, indptr: np.ndarray, y: np.ndarray, x: np.ndarray, shape: Any) -> np.ndarray:
    rows, result = np.repeat(np.arange(len(y)), np.diff(indptr)), np.empty(shape, x.dtype)
    step = _SAMPLED_AT_ONCE // max(x.shape[1], 1) + 1
    for start in range(0, len(result), step):
        part = slice(start, start + step)
        result[part] = np.einsum("ek,ek->e", y[rows[part]], x[indices[part]])
    return result


# (indices, indptr, data, x): the matrix times `x`.
csr_dot: SparseProduct = _product(
    "csr_dot", _by_scipy("csr_array"), lambda y, data, x: [(sampled_dot, y, x), (csc_dot, data, y)]
)
# (indices, indptr, data, y): its transpose times `y`.
csc_dot: SparseProduct = _product(
    "csc_dot", _by_scipy("csc_array"), lambda x, data, y: [(sampled_dot, y, x), (csr_dot, data, x)]
)
# (indices, indptr, y, x): the elements of `y @ x.T` at the stored entries.
sampled_dot: SparseProduct = _product(
    "sampled_dot", _evaluate_sampled, lambda data, y, x: [(csr_dot, data, x), (csc_dot, data, y)]
)


def entry_rows(indptr: Expr, count: Dim) -> Expr:
    """The row of each of the `count` entries."""
    builder = indptr.builder
    ends = slice_axis(indptr, 0, 1, builder.dim(lambda n: n - 1, indptr.shape[0])).astype(INT64)
    finished = scatter_add(ends.full_like(1), ends, shape=(builder.dim(lambda n: n + 1, count),))
    return cumsum(slice_axis(finished, 0, 0, count), axis=0, reverse=False)


def row_pointers(rows: Expr, count: int) -> Expr:
    """The `indptr` of `count` rows, once entries that lie in these `rows` are in order."""
    return cumsum(scatter_add(rows.full_like(1), rows + 1, shape=(count + 1,)), axis=0, reverse=False)
