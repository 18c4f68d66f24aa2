"""NumPy's elementwise ufuncs: NumPy picks the loop's dtypes, and a primitive or a formula does the rest."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import cache
from itertools import zip_longest
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.errors import UnsupportedError
from tracegrad.ir.dtypes import BOOL, INT64, DType, bounds, canonical, is_integer, kind
from tracegrad.numpy.rules import formulas
from tracegrad.numpy.rules.aliasing import overwrite, writable
from tracegrad.numpy.rules.formulas import on_floats, widened
from tracegrad.numpy.rules.operands import (
    Promotable,
    array,
    boolean,
    converted,
    operand,
    promotable,
    require_castable,
    scalar,
    truth,
)
from tracegrad.numpy.rules.recipes import by_types
from tracegrad.numpy.rules.registry import implements, traced
from tracegrad.ops import Expr
from tracegrad.trace import FUNCTIONS, Tracer, lift, wrap

_PRIMITIVE_UFUNCS = """
    add subtract multiply divide floor_divide remainder fmod negative absolute sign signbit copysign nextafter rint
    maximum minimum bitwise_and bitwise_or bitwise_xor invert left_shift right_shift
    sqrt cbrt hypot exp exp2 expm1 log log2 log10 log1p logaddexp
    sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh arcsinh arccosh arctanh
"""
_COMPARISONS: dict[np.ufunc, Callable[[Expr, Expr], Expr]] = {
    np.equal: ops.equal,
    np.not_equal: ops.not_equal,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
}
LOOPS: dict[np.ufunc, Callable[..., Any]] = {
    **{getattr(np, name): ops.PRIMITIVES[name] for name in _PRIMITIVE_UFUNCS.split()},
    **_COMPARISONS,
    np.positive: lambda x: x,
    np.conjugate: Expr.conj,
    np.fabs: ops.absolute,
    np.square: lambda x: ops.integer_power(x, exponent=2),
    np.reciprocal: formulas.reciprocal,
    np.power: formulas.power,
    np.float_power: formulas.power,
    np.divmod: lambda x, y: (ops.floor_divide(x, y), ops.remainder(x, y)),
    np.floor: on_floats(ops.floor),
    np.ceil: on_floats(ops.ceil),
    np.trunc: on_floats(ops.trunc),
    np.fmax: formulas.ignoring_nan(ops.maximum),
    np.fmin: formulas.ignoring_nan(ops.minimum),
    np.heaviside: formulas.heaviside,
    np.logaddexp2: widened(formulas.logaddexp2),
    **dict.fromkeys((np.deg2rad, np.radians), widened(lambda x: x * (math.pi / 180))),
    **dict.fromkeys((np.rad2deg, np.degrees), widened(lambda x: x * (180 / math.pi))),
    np.isnan: formulas.isnan,
    np.isinf: formulas.isinf,
    np.isfinite: formulas.isfinite,
    np.modf: formulas.modf,
    np.frexp: formulas.frexp,
    np.ldexp: formulas.ldexp,
    np.spacing: formulas.spacing,
    np.gcd: formulas.gcd,
    np.lcm: formulas.lcm,
    np.bitwise_count: formulas.bitwise_count,
    np.logical_not: lambda x: ~truth(x),
    np.logical_and: lambda x, y: truth(x) & truth(y),
    np.logical_or: lambda x, y: truth(x) | truth(y),
    np.logical_xor: lambda x, y: truth(x) ^ truth(y),
}
# The ufuncs of other libraries, which enter once those have been imported.
FOREIGN_LOOPS: dict[np.ufunc, Callable[..., Any]] = {}


@cache
def loop_dtypes(
    ufunc: np.ufunc, types: tuple[Promotable, ...], dtype: DType | None = None, casting: Any = "same_kind"
) -> list[DType]:
    """The dtypes that NumPy casts the operands to."""
    signature = (None,) * ufunc.nin + (dtype,) * ufunc.nout
    resolved = ufunc.resolve_dtypes(types + (None,) * ufunc.nout, signature=signature, casting=casting)
    return [canonical(each) for each in resolved[: ufunc.nin]]


def apply(ufunc: np.ufunc, *values: Any, dtype: Any = None, casting: str = "same_kind") -> Any:
    """`ufunc(*values)`, as an `Expr` or a tuple of them."""
    operands = [operand(x) for x in values]
    types = tuple(map(promotable, operands))
    if ufunc in _COMPARISONS and dtype is None and all(map(_is_integral, types)):
        return _compare_integers(ufunc, *operands)
    dtypes = loop_dtypes(ufunc, types, None if dtype is None else canonical(dtype), casting)
    return (LOOPS.get(ufunc) or FOREIGN_LOOPS[ufunc])(*map(converted, operands, dtypes))


def _is_integral(promoted: Promotable) -> bool:
    return promoted is int if isinstance(promoted, type) else is_integer(promoted)


def _compare_integers(ufunc: np.ufunc, x: Any, y: Any) -> Expr:
    """Exact, even where no dtype holds both operands."""
    if type(x) is int or type(y) is int:
        literal, other = (x, array(y)) if type(x) is int else (y, array(x))
        least, greatest = bounds(other.dtype)
        if not least <= literal <= greatest:
            side = 1 if literal > 0 else -1
            return other.builder.full(other.shape, ufunc(side, 0) if literal is x else ufunc(0, side), BOOL)
        x, y = (scalar(literal, other.dtype), other) if literal is x else (other, scalar(literal, other.dtype))
    x, y = array(x), array(y)
    dtype = np.promote_types(x.dtype, y.dtype)
    if is_integer(dtype):
        return _COMPARISONS[ufunc](x.astype(dtype), y.astype(dtype))
    signed, unsigned, if_negative = (x, y, ufunc(-1, 0)) if kind(x.dtype) == "int" else (y, x, ufunc(0, -1))
    as_unsigned = _COMPARISONS[ufunc](x.astype(unsigned.dtype), y.astype(unsigned.dtype))
    return ops.select(signed.astype(INT64) < 0, if_negative, as_unsigned)


def _deliver(result: Expr, target: Any, where: Any, casting: Any) -> Tracer:
    """Where NumPy would leave memory as it found it, a new array has zeros."""
    if target is None:
        return wrap(result if where is True else ops.select(boolean(where), result, 0))
    if where is not True:
        require_castable(result.dtype, writable(target).dtype, casting)
        result = ops.select(boolean(where), converted(result, target.dtype), lift(target))
    return overwrite(target, result, casting)


def register(ufunc: np.ufunc) -> None:
    def call(*values: Any, out: Any = (), where: Any = True, **options: Any) -> Any:
        if unknown := options.keys() - {"dtype", "casting"}:
            raise UnsupportedError(f"{ufunc.__name__} cannot be traced with the keyword {min(unknown)!r}")
        result = apply(ufunc, *values, **options)
        if not out and where is True:
            return traced(result)
        pairs = zip_longest(result if ufunc.nout > 1 else [result], out or ())
        results = tuple(_deliver(x, target, where, options.get("casting", "same_kind")) for x, target in pairs)
        return results if ufunc.nout > 1 else results[0]

    def outer(a: Any, b: Any, dtype: Any = None, casting: str = "same_kind") -> Any:
        a, b = array(a), array(b)
        return apply(ufunc, a.reshape(a.shape + (1,) * b.ndim), b, dtype=dtype, casting=casting)

    FUNCTIONS[ufunc] = by_types(call, ufunc.nin)
    if ufunc.nin == 2:
        implements((ufunc, "outer"))(outer)


for _ufunc in LOOPS:
    register(_ufunc)
