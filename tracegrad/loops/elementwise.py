"""Emits NumPy's elementwise operations, by ufunc name, on scalars and vectors.

No input traps or gives poison, so masked-off lanes may hold anything.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tracegrad.ir.dtypes import FLOAT32
from tracegrad.loops.conversions import convert, is_half, register_type
from tracegrad.loops.llvm import Function, Reg
from tracegrad.loops.math import (
    bessel,
    division,
    exponential,
    floats,
    gamma,
    gamma_tails,
    gaussian,
    logarithm,
    philox,
    powers,
    quantile,
    trigonometric,
)
from tracegrad.loops.math.floats import select
from tracegrad.loops.scalars import Apply

__all__ = ["apply", "compute", "constant", "convert", "register_type"]

Rules: TypeAlias = dict[str, Callable[..., Reg]]
_HALF_SIGN = 0x8000
_PHILOX_BITS = {"philox32": 32, "philox64": 64}


def constant(fn: Function, dtype: np.dtype, value: Any) -> Reg:
    with np.errstate(over="ignore"):
        element = np.asarray(value).astype(dtype)
    return fn.const(register_type(dtype), (element.view(np.uint16) if is_half(dtype) else element).item())


def compute(fn: Function, scalar: Apply, operands: Sequence[Reg]) -> Reg:
    """An expression of the loop IR. `multiply_add` is left to each target, which knows whether it can fuse."""
    source = scalar.operands[-1].dtype
    if scalar.name == "select":
        return fn.select(*operands)
    if scalar.name == "convert":
        return convert(fn, operands[0], source, scalar.dtype)
    if scalar.name == "reinterpret":
        return operands[0].view(register_type(scalar.dtype))
    return apply(fn, scalar.name, source, operands)


def apply(fn: Function, name: str, dtype: np.dtype, operands: Sequence[Reg]) -> Reg:
    """The ufunc `name` on operands of one dtype. Scalars spread across vectors."""
    if name in _PHILOX_BITS:  # it does less work when it knows that the key is a scalar
        return philox.words(*operands, bits=_PHILOX_BITS[name])
    operands = fn.unify(*operands)
    if is_half(dtype):
        return _apply_half(fn, name, dtype, operands)
    rule = _RULES[register_type(dtype).kind].get(name)
    if rule is None:
        raise TypeError(f"{name} is not defined for {dtype}")
    return rule(*operands)


def _apply_half(fn: Function, name: str, dtype: np.dtype, patterns: Sequence[Reg]) -> Reg:
    if name in _HALF_SIGN_RULES:
        return _HALF_SIGN_RULES[name](*patterns)
    values = [convert(fn, pattern, dtype, FLOAT32) for pattern in patterns]
    if name == "nextafter":
        stepped = _next_pattern(*values, *patterns)
        # Given two zeros, the float16 loop of NumPy before 2.5 returns the first.
        keeps_first = not np.signbit(np.nextafter(dtype.type(0.0), dtype.type(-0.0)))
        return select(values[0] == values[1], patterns[0], stepped) if keeps_first else stepped
    result = apply(fn, name, FLOAT32, values)
    if name == "sign" and dtype.name == "bfloat16":
        result = floats.copysign(result, values[0])  # ml_dtypes keeps the sign of a zero
    return result if result.ty.kind == "bool" else convert(fn, result, FLOAT32, dtype)


def _intrinsic(name: str) -> Callable[..., Reg]:
    return lambda x: x.fn.intrinsic(name, x)


def _integer_power(base: Reg, exponent: Reg) -> Reg:
    fn = base.fn
    product, square = fn.variable(base.ty, 1), fn.variable(base.ty, base)
    bits_left = fn.variable(exponent.ty.of_kind("uint"), exponent)
    with fn.forever() as loop:
        product.set(select((bits_left.get() & 1) != 0, product.get() * square.get(), product.get()))
        bits_left.set(bits_left.get() >> 1)
        loop.leave_if(~(bits_left.get() != 0).any())
        square.set(square.get() * square.get())
    return product.get()


def _shift(shift: Callable[[Reg, Reg], Reg], x: Reg, count: Reg, shifted_out: Reg | int) -> Reg:
    """A count that is negative or too large shifts every bit out."""
    fits = count.to(count.ty.of_kind("uint")) < x.ty.bits
    return select(fits, shift(x, count & (x.ty.bits - 1)), shifted_out)


def _float_sign(x: Reg) -> Reg:
    return select(x == 0, 0, select(x != x, x, floats.copysign(1, x)))


def _next_pattern(x: Reg, toward: Reg, x_bits: Reg, toward_bits: Reg) -> Reg:
    """The bits of nextafter. Among floats of one sign, the patterns count up with the magnitude."""
    smallest = (toward_bits & (1 << (x_bits.ty.bits - 1))) | 1
    stepped = select(x == 0, smallest, select((x < toward) == (x > 0), x_bits + 1, x_bits - 1))
    return select(x != x, x_bits, select((x < toward) | (x > toward), stepped, toward_bits))


def _nextafter(x: Reg, toward: Reg) -> Reg:
    return floats.from_bits(_next_pattern(x, toward, floats.bits_of(x), floats.bits_of(toward)))


_COMPARISONS: Rules = {"equal": operator.eq, "not_equal": operator.ne, "less": operator.lt, "less_equal": operator.le}
_ARITHMETIC: Rules = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "negative": operator.neg}
_BITWISE: Rules = {
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
}
_BOOL: Rules = {
    **_COMPARISONS,
    **_BITWISE,
    "add": operator.or_,
    "multiply": operator.and_,
    "maximum": operator.or_,
    "minimum": operator.and_,
    "absolute": lambda x: x,
}
_UNSIGNED: Rules = {
    **_COMPARISONS,
    **_ARITHMETIC,
    **_BITWISE,
    "absolute": lambda x: x,
    "sign": lambda x: (x != 0).to(x.ty),
    "maximum": lambda a, b: a.fn.maximum(a, b),
    "minimum": lambda a, b: a.fn.minimum(a, b),
    "floor_divide": lambda a, b: division.integer_divmod(a, b)[0],
    "remainder": lambda a, b: division.integer_divmod(a, b)[1],
    "fmod": division.integer_fmod,
    "power": _integer_power,
    "count_ones": _intrinsic("ctpop"),
    "left_shift": lambda x, count: _shift(operator.lshift, x, count, 0),
    "right_shift": lambda x, count: _shift(operator.rshift, x, count, 0),
}
_SIGNED: Rules = {
    **_UNSIGNED,
    "absolute": lambda x: select(x < 0, -x, x),
    "sign": lambda x: x.fn.maximum(x.fn.minimum(x, 1), -1),
    "right_shift": lambda x, count: _shift(operator.rshift, x, count, x >> (x.ty.bits - 1)),
}
_FLOAT: Rules = {
    **_COMPARISONS,
    **_ARITHMETIC,
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "ceil", "trunc", "rint")},
    "divide": operator.truediv,
    "absolute": floats.absolute,
    "sign": _float_sign,
    "signbit": floats.signbit,
    "copysign": floats.copysign,
    "nextafter": _nextafter,
    "maximum": lambda a, b: select(a != a, a, a.fn.maximum(a, b)),
    "minimum": lambda a, b: select(a != a, a, a.fn.minimum(a, b)),
    "floor_divide": lambda a, b: division.float_divmod(a, b)[0],
    "remainder": lambda a, b: division.float_divmod(a, b)[1],
    "fmod": division.fmod,
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "sigmoid": exponential.sigmoid,
    "decay": exponential.decay,
    "sigmoid_from_decay": exponential.sigmoid_from_decay,
    "softplus_from_decay": logarithm.softplus_from_decay,
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "tanh": exponential.tanh,
    "log": logarithm.log,
    "log2": logarithm.log2,
    "log10": logarithm.log10,
    "log1p": logarithm.log1p,
    "softplus": logarithm.softplus,
    "log1mexp": logarithm.log1mexp,
    "arcsinh": logarithm.arcsinh,
    "arccosh": logarithm.arccosh,
    "arctanh": logarithm.arctanh,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "arcsin": trigonometric.arcsin,
    "arccos": trigonometric.arccos,
    "arctan": trigonometric.arctan,
    "arctan2": trigonometric.arctan2,
    "power": powers.power,
    "cbrt": powers.cbrt,
    "hypot": powers.hypot,
    "erf": gaussian.erf,
    "erfc": gaussian.erfc,
    "erfcx": gaussian.erfcx,
    "ndtr": gaussian.ndtr,
    "log_ndtr": gaussian.log_ndtr,
    "ndtri": quantile.ndtri,
    "erfinv": quantile.erfinv,
    "erfcinv": quantile.erfcinv,
    "gamma": gamma.gamma,
    "rgamma": gamma.rgamma,
    "gammaln": gamma.gammaln,
    "digamma": gamma.digamma,
    "polygamma": gamma.polygamma,
    "gamma_integral": gamma_tails.gamma_integral,
    "i0": partial(bessel.bessel, order=0, scaled=False),
    "i0e": partial(bessel.bessel, order=0, scaled=True),
    "i1": partial(bessel.bessel, order=1, scaled=False),
    "i1e": partial(bessel.bessel, order=1, scaled=True),
}
_RULES = {"bool": _BOOL, "uint": _UNSIGNED, "int": _SIGNED, "float": _FLOAT}
_HALF_SIGN_RULES: Rules = {
    "negative": lambda x: x ^ _HALF_SIGN,
    "absolute": lambda x: x & ~_HALF_SIGN,
    "copysign": lambda x, sign: (x & ~_HALF_SIGN) | (sign & _HALF_SIGN),
    "signbit": floats.signbit,
}
