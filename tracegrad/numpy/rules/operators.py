"""Python's operators. On arrays they are ufuncs; on Python numbers alone they are Python's own arithmetic."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tracegrad import ops, tree
from tracegrad.cuda.foreign import is_on_gpu
from tracegrad.ir.dtypes import BOOL, FLOAT64, INT64, is_inexact
from tracegrad.numpy.rules.aliasing import overwrite
from tracegrad.numpy.rules.operands import array, is_literal, is_weak, promotable
from tracegrad.numpy.rules.products import matmul
from tracegrad.numpy.rules.recipes import by_types
from tracegrad.numpy.rules.registry import traced
from tracegrad.numpy.rules.ufuncs import LOOPS, apply
from tracegrad.ops import Expr
from tracegrad.trace import FUNCTIONS, Form, Tracer, scipy_sparse

_UFUNCS: dict[Callable[..., Any], np.ufunc] = {
    operator.add: np.add,
    operator.sub: np.subtract,
    operator.mul: np.multiply,
    operator.truediv: np.divide,
    operator.floordiv: np.floor_divide,
    operator.mod: np.remainder,
    operator.pow: np.power,
    operator.matmul: np.matmul,
    operator.and_: np.bitwise_and,
    operator.or_: np.bitwise_or,
    operator.xor: np.bitwise_xor,
    operator.lshift: np.left_shift,
    operator.rshift: np.right_shift,
    operator.lt: np.less,
    operator.le: np.less_equal,
    operator.gt: np.greater,
    operator.ge: np.greater_equal,
    operator.eq: np.equal,
    operator.ne: np.not_equal,
    operator.neg: np.negative,
    operator.pos: np.positive,
    operator.abs: np.absolute,
    operator.invert: np.invert,
    divmod: np.divmod,
}

_SUMS = (np.add, np.subtract)
# The other operations that can leave int64, and their results in float64, which cannot wrap around.
_ESTIMATES: dict[np.ufunc, Callable[..., Expr]] = {
    **{ufunc: LOOPS[ufunc] for ufunc in (np.multiply, np.negative, np.absolute, np.power)},
    np.floor_divide: ops.divide,
    np.left_shift: lambda x, y: x * ops.exp2(y),
}


def _on_arrays(ufunc: np.ufunc, *operands: Any) -> Any:
    if ufunc is np.matmul:
        return matmul(*operands)
    if ufunc is np.power and is_literal(operands[1]) and operands[0].form is Form.ARRAY:
        # ndarray's shortcuts show: in the dtype of a squared mask, and in the roots of -0.0 and -inf.
        base, exponent = operands
        if exponent == 2 and type(exponent) is int:
            return apply(np.square, base)
        if exponent == 0.5 and type(exponent) is float and base.dtype.kind in "fc":
            return apply(np.sqrt, base)
    return apply(ufunc, *operands)


def _on_numbers(ufunc: np.ufunc, *numbers: Any) -> Any:
    if ufunc is np.divmod:
        return _on_numbers(np.floor_divide, *numbers), _on_numbers(np.remainder, *numbers)
    if ufunc is np.matmul:
        return NotImplemented
    if ufunc in (np.less, np.less_equal, np.greater, np.greater_equal) and any(
        promotable(x) is complex for x in numbers
    ):
        raise TypeError("Python's complex numbers have no order")
    if ufunc not in (np.bitwise_and, np.bitwise_or, np.bitwise_xor):
        numbers = tuple(array(x).astype(INT64) if promotable(x) is BOOL else x for x in numbers)
    if ufunc is np.power and type(numbers[1]) is int and numbers[1] < 0:
        numbers = (numbers[0], float(numbers[1]))
    result = apply(ufunc, *numbers)
    if is_inexact(result.dtype) or result.dtype == BOOL:
        return result
    return _checked_integer(ufunc, result, [array(x) for x in numbers])


def _checked_integer(ufunc: np.ufunc, result: Expr, operands: list[Expr]) -> Expr:
    """Raises where Python would, and where Python's answer does not fit in int64."""
    if ufunc in (np.floor_divide, np.remainder):
        nonzero = ops.not_equal(operands[1], 0)
        result = ops.check(result, nonzero, error=ZeroDivisionError, message="integer division or modulo by zero")
    if ufunc in (np.left_shift, np.right_shift):
        result = ops.check(result, operands[1] >= 0, error=ValueError, message="negative shift count")
    if ufunc in _SUMS or ufunc in _ESTIMATES:
        message = "arithmetic on Python integers overflowed int64"
        result = ops.check(result, _fits(ufunc, result, operands), error=OverflowError, message=message)
    return result


def _fits(ufunc: np.ufunc, result: Expr, operands: list[Expr]) -> Expr:
    if ufunc in _SUMS:  # one that wraps around has moved the wrong way
        x, y = (operand.astype(INT64) for operand in operands)
        return ops.equal(result < x if ufunc is np.add else x < result, y < 0)
    # Wrapping around moves a result by a multiple of 2**64, far more than rounding moves the estimate.
    error = _ESTIMATES[ufunc](*(x.astype(FLOAT64) for x in operands)) - result.astype(FLOAT64)
    return ~(abs(error) > 2.0**63)


def _takes(ufunc: np.ufunc, operands: tuple[Any, ...]) -> bool:
    """If not, the operator is left to the other operand."""
    if any(isinstance(x, list | tuple | range) for x in operands):
        form = next(x.form for x in operands if isinstance(x, Tracer))
        return form is Form.ARRAY or (form is Form.SCALAR and ufunc is not np.multiply)  # `[0] * n` repeats
    if any(isinstance(x, tree.Sparse) for x in operands):
        return False
    return all(
        isinstance(x, Tracer | int | float | complex) or hasattr(x, "__array__") or is_on_gpu(x) for x in operands
    )


def _register(function: Callable[..., Any], ufunc: np.ufunc) -> None:
    def plain(*operands: Any) -> Any:
        if not _takes(ufunc, operands):
            has_sparse = any(map(scipy_sparse.is_scipy_sparse, operands))
            return function(*map(scipy_sparse.traced, operands)) if has_sparse else NotImplemented
        if all(map(is_weak, operands)):
            return traced(_on_numbers(ufunc, *operands), Form.WEAK)
        return traced(_on_arrays(ufunc, *operands))

    def in_place(target: Tracer, other: Any) -> Any:
        if not _takes(ufunc, (target, other)):
            return NotImplemented
        result = _on_arrays(ufunc, target, other)
        if ufunc is np.matmul and result.ndim != target.ndim:
            raise ValueError(f"a product of shape {result.shape} cannot replace an array of shape {target.shape}")
        return overwrite(target, result)

    FUNCTIONS[function] = by_types(plain, ufunc.nin)
    if augmented := getattr(operator, f"i{function.__name__.rstrip('_')}", None):
        FUNCTIONS[augmented] = in_place


for _function, _ufunc in _UFUNCS.items():
    _register(_function, _ufunc)
