"""Reductions over axes, and their running forms along one axis. Results keep the operand's dtype."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracegrad.ir import Type, Value
from tracegrad.ir.dtypes import DType, accumulator, bounds
from tracegrad.ops.elementwise import equal, isnan, select
from tracegrad.ops.expr import Expr
from tracegrad.ops.index_maps import element_count, inverse_order, join, require_axes, slice_axis, without
from tracegrad.ops.primitive import Primitive, batch_first, linear_jvp, require

Axes = tuple[int, ...]


def identity(combine: str, dtype: DType) -> Any:
    """What reducing nothing with the elementwise operation `combine` gives."""
    least, greatest = bounds(dtype)
    return {"add": 0, "multiply": 1, "maximum": least, "minimum": greatest}[combine]


class Reduction(Primitive):
    """Folds the elementwise operation `combine` over ascending `axes`, in any order."""

    combine: str


class Running(Primitive):
    """A result for each element along `axis`, from the one before it; from the one after it under `reverse`."""


def infer_reduction(x: Value, axes: Axes) -> Type:
    require_axes(axes, len(x.shape))
    return Type(x.dtype, without(x.shape, axes))


def _reduction(name: str, combine: str, jvp: Callable[..., Expr], **rules: Any) -> Reduction:
    def evaluate(x: np.ndarray, axes: Axes) -> np.ndarray:
        wide = x.astype(accumulator(x.dtype), copy=False)
        result = getattr(np, combine).reduce(wide, axes, wide.dtype.type, initial=identity(combine, x.dtype))
        return np.asarray(result).astype(x.dtype, copy=False)

    reduction = Reduction(name, infer_reduction, evaluate, jvp, batch=batch_first(name), **rules)
    reduction.combine = combine
    return reduction


def _extremum_jvp(tangents: Sequence[Expr], out: Expr, x: Expr, axes: Axes) -> Expr:
    chosen = equal(x, out.expand(x.shape, axes)) | isnan(x)
    wide = accumulator(x.dtype)
    return (select(chosen, tangents[0], 0).astype(wide).sum(axes) / chosen.astype(wide).sum(axes)).astype(x.dtype)


def _prod_jvp(tangents: Sequence[Expr], out: Expr, x: Expr, axes: Axes) -> Expr:
    # The product of the others is that of those before and those after: no division, so zeros are no special case.
    order = [*without(range(x.ndim), axes), *axes]
    moved = x.transpose(order)
    rows = moved.reshape((*out.shape, element_count(x.builder, moved.shape[out.ndim :])))
    before, after = (
        delayed(cumprod(rows, axis=out.ndim, reverse=reverse), 1, out.ndim, reverse) for reverse in (False, True)
    )
    others = (before * after).reshape(moved.shape).transpose(inverse_order(order))
    return (tangents[0] * others).sum(axes)


reduce_sum = _reduction("sum", "add", linear_jvp("sum"), transpose=lambda ct, x, axes: [ct.expand(x.shape, axes)])
reduce_prod = _reduction("prod", "multiply", _prod_jvp)
reduce_max = _reduction("max", "maximum", _extremum_jvp)
reduce_min = _reduction("min", "minimum", _extremum_jvp)


def delayed(x: Expr, first: Any, axis: int, reverse: bool) -> Expr:
    """`x` one step later along `axis`, starting with `first`."""
    lead = x.builder.full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), first, x.dtype)
    return slice_axis(join([x, lead] if reverse else [lead, x], axis), axis, int(reverse), x.shape[axis])


def _infer_running(*operands: Value, axis: int, reverse: bool) -> Type:
    require(0 <= axis < len(operands[0].shape), f"there is no axis {axis}")
    require(all(operand.type == operands[0].type for operand in operands), "operands differ in type")
    return operands[0].type


def _running(name: str, forwards: Callable[..., np.ndarray], **rules: Any) -> Running:
    def evaluate(*arrays: np.ndarray, axis: int, reverse: bool) -> np.ndarray:
        step = -1 if reverse else 1
        return np.moveaxis(forwards(*(np.moveaxis(array, axis, 0)[::step] for array in arrays))[::step], 0, axis)

    return Running(name, _infer_running, evaluate, batch=batch_first(name), **rules)


def _evaluate_recurrence(factors: np.ndarray, terms: np.ndarray) -> np.ndarray:
    result = terms.copy()
    for i in range(1, len(result)):
        result[i] += factors[i] * result[i - 1]
    return result


def _recurrence_jvp(tangents: Sequence[Any], out: Expr, factors: Expr, terms: Expr, axis: int, reverse: bool) -> Expr:
    by_factors, by_terms = tangents
    if by_factors is not None:
        carried = by_factors * delayed(out, 0, axis, reverse)
        by_terms = carried if by_terms is None else carried + by_terms
    return recurrence(factors, by_terms, axis=axis, reverse=reverse)


def _transpose_recurrence(ct: Expr, factors: Expr, terms: Any, axis: int, reverse: bool) -> list[Expr | None]:
    return [None, recurrence(delayed(factors, 0, axis, not reverse), ct, axis=axis, reverse=not reverse)]


def _cumprod_jvp(tangents: Sequence[Expr], out: Expr, x: Expr, axis: int, reverse: bool) -> Expr:
    return recurrence(x, tangents[0] * delayed(out, 1, axis, reverse), axis=axis, reverse=reverse)


cumsum: Running = _running(
    "cumsum",
    lambda x: np.cumsum(x, 0, x.dtype),
    jvp=linear_jvp("cumsum"),
    transpose=lambda ct, x, axis, reverse: [cumsum(ct, axis=axis, reverse=not reverse)],
)
cumprod: Running = _running("cumprod", lambda x: np.cumprod(x, 0, x.dtype), jvp=_cumprod_jvp)
# y[i] = factors[i] * y[i-1] + terms[i], from y[0] = terms[0]. The derivatives of cumprod, at every order, are these.
recurrence: Running = _running("recurrence", _evaluate_recurrence, jvp=_recurrence_jvp, transpose=_transpose_recurrence)
