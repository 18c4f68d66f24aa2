"""Linear systems, inverses, determinants and Cholesky factors."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from tracegrad import ops
from tracegrad.ir.dtypes import INT64
from tracegrad.numpy.rules.matrices import broadcast_stacks, linalg_dtype, square_stack
from tracegrad.numpy.rules.operands import array, dims, integer, some_axes
from tracegrad.numpy.rules.registry import implements, traced
from tracegrad.ops import Expr
from tracegrad.ops.linalg import determinants, factored
from tracegrad.ops.linalg.cholesky import cholesky as cholesky_op
from tracegrad.ops.linalg.lu import factorize
from tracegrad.ops.linalg.matrices import diagonal
from tracegrad.trace.linalg_errors import checked, require_success

SlogdetResult = type(np.linalg.slogdet(np.empty((0, 0))))


@implements(np.linalg.cholesky)
def cholesky(a: Any, *, upper: bool = False) -> Expr:
    a = square_stack(a)
    factor, status = cholesky_op.results(ops.swap_last(a) if upper else a)
    require_success(ops.equal(status, 0), "Matrix is not positive definite")
    return ops.swap_last(factor) if upper else factor


def invertible(x: Expr, divisors: Expr) -> Expr:
    """`x`, unless one of a matrix's `divisors`, along the last axis, is zero."""
    zeros = ops.equal(divisors, 0).astype(INT64).sum([divisors.ndim - 1])
    return checked(ops.equal(zeros, 0), "Singular matrix", x)[0]


def _factors(a: Expr) -> list[Expr]:
    """For a primitive that is differentiated by `a` itself."""
    return factorize(ops.stop_gradient(a))


def regular_factors(a: Expr) -> list[Expr]:
    factors, *permutation = _factors(a)
    return [invertible(factors, diagonal(factors)), *permutation]


def solved(solve: Callable[..., Expr], b: Expr, a: Expr, *others: Expr) -> Expr:
    """`solve(b, a, *others)`, for a vector `b` or a stack that broadcasts with that of `a`, which `others` share.

    The matrices are never repeated: what differs only in `b` becomes further columns.
    """
    side, stack = a.shape[-1], a.shape[:-2]
    if not b.ndim or ops.common_shape((side,), b.shape[-2:][:1]) is None:
        needed = f"a vector of length {side}, or matrices of {side} rows"
        raise ValueError(f"solve: a has shape {a.shape}, so b must be {needed}, but its shape is {b.shape}")
    if b.ndim == 1:
        return solved(solve, b.reshape((*b.shape, 1)), a, *others).reshape((*stack, side))
    b = broadcast_stacks(a, b.fitted((*b.shape[:-2], side, b.shape[-1])))[1]
    *batch, _, columns = b.shape
    own = (1,) * (len(batch) - len(stack)) + stack
    shared = [axis for axis, size in enumerate(batch) if own[axis] != size and a.builder.stretches(own[axis], size)]
    kept = [axis for axis in range(len(batch)) if axis not in shared]
    inner, order = tuple(batch[axis] for axis in kept), [*kept, len(batch), *shared, len(batch) + 1]
    operands = (
        x.reshape((*(own[axis] for axis in kept), *x.shape[len(stack) :])).fitted(inner + x.shape[len(stack) :])
        for x in (a, *others)
    )
    b, width = b.transpose(order), ops.element_count(a.builder, [*(batch[axis] for axis in shared), columns])
    x = solve(b.reshape((*inner, side, width)), *operands)
    return x.reshape(b.shape).transpose(map(order.index, range(len(order))))


def solved_with(a: Expr, b: Expr, factors: list[Expr], method: str = "lu", transposed: bool = False) -> Expr:
    def solve(b: Expr, a: Expr, *factors: Expr) -> Expr:
        return factored.solve.results(a, b, *factors, method=method, transposed=transposed)[0]

    return solved(solve, b, a, *factors)


@implements(np.linalg.solve)
def solve(a: Any, b: Any) -> Expr:
    a, b = array(a), array(b)
    dtype = linalg_dtype(a, b)
    a = square_stack(a.astype(dtype))
    return solved_with(a, b.astype(dtype), regular_factors(a))


@implements(np.linalg.inv)
def inv(a: Any) -> Expr:
    a = square_stack(a)
    return factored.inverse.results(a, *regular_factors(a), method="lu")[0]


@implements(np.linalg.det)
def det(a: Any) -> Expr:
    a = square_stack(a)
    return determinants.det.results(a, *_factors(a))[0]


@implements(np.linalg.slogdet)
def slogdet(a: Any) -> Any:
    a = square_stack(a)
    return SlogdetResult(*map(traced, determinants.slogdet.results(a, *_factors(a))))


@implements(np.linalg.tensorsolve)
def tensorsolve(a: Any, b: Any, axes: Any = None) -> Expr:
    a, b = array(a), array(b)
    if axes is not None:
        last = some_axes(axes, a.ndim)
        a = a.transpose([*(axis for axis in range(a.ndim) if axis not in last), *last])
    shape = dims(a)[b.ndim :]
    side = math.prod(shape)
    if math.prod(dims(a)) != side * side:
        sizes = f"a has shape {a.shape} and b has {b.ndim} axes"
        raise LinAlgError(f"tensorsolve needs prod(a.shape[b.ndim:]) == prod(a.shape[:b.ndim]), but {sizes}")
    return solve(a.reshape((side, side)), b.reshape([ops.element_count(b.builder, b.shape)])).reshape(shape)


@implements(np.linalg.tensorinv)
def tensorinv(a: Any, ind: int = 2) -> Expr:
    a, ind = array(a), integer(ind)
    if ind <= 0:
        raise ValueError(f"Invalid ind argument: it must be positive, not {ind}")
    sides = (ops.element_count(a.builder, shape) for shape in (a.shape[:ind], a.shape[ind:]))
    return inv(a.reshape(sides)).reshape(a.shape[ind:] + a.shape[:ind])
