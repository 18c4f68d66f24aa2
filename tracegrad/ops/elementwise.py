"""Elementwise arithmetic, comparisons, selection and conversion. Operands have one shape and, mostly, one dtype."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from tracegrad.ir import Type, Value
from tracegrad.ir.dtypes import BOOL, DType, accumulator, is_complex, kind, real_dtype
from tracegrad.ops.expr import Expr
from tracegrad.ops.primitive import Instances, Linear, Primitive, linear_jvp, require

FLOATS = ("float",)
INTEGERS = ("int", "uint")
BITS = ("bool", *INTEGERS)
NUMBERS = (*INTEGERS, "float")
COMPLEX = ("complex",)
INEXACT = (*FLOATS, *COMPLEX)
ALL_NUMBERS = (*NUMBERS, *COMPLEX)
ANY = ("bool", *ALL_NUMBERS)


class Elementwise(Primitive):
    """Calling one broadcasts the operands, and gives Python numbers the dtype of the last `Expr` among them."""

    ufunc: np.ufunc | None = None  # that evaluates it, if one does

    def __post_init__(self) -> None:
        super().__post_init__()
        self.batch = self.batch or self._on_all_instances

    def _on_all_instances(self, instances: Instances, *operands: Expr, **params: Any) -> Expr:
        return self(*instances.stacked(operands), **params)

    def __call__(self, *operands: Any, **params: Any) -> Expr:
        exprs = [operand for operand in operands if isinstance(operand, Expr)]
        builder, (dtype, shape) = exprs[-1].builder, exprs[-1].value.type
        for expr in exprs:
            if expr.value.type.shape != shape:
                shape = builder.broadcast_shapes(*[expr.shape for expr in exprs])
                break
        full = []
        for x in operands:
            if not isinstance(x, Expr):
                x = builder.full(shape, x, dtype)
            full.append(x.value if x.value.type.shape == shape else x.broadcast_to(shape).value)
        return Expr(builder, builder.emit(self, full, params)[0])


def elementwise(
    name: str,
    kinds: Sequence[str],
    *partials: Callable[..., Expr | None] | None,
    evaluate: Callable[..., Any] | None = None,
    result: DType | Callable[[DType], DType] | None = None,
    **rules: Any,
) -> Elementwise:
    """Defines an operation on operands of one type; by default it is NumPy's ufunc of that name.

    There is one of `partials` for each operand: `(tangent, out, *operands)` gives that operand's share of the JVP.
    `result` is the result's dtype, or gives it from the operands'.
    """
    function = evaluate or getattr(np, name)

    def result_dtype(dtype: DType) -> DType:
        return dtype if result is None else result if isinstance(result, np.dtype) else result(dtype)

    def infer(x: Value, *others: Value, **params: Any) -> Type:
        type = x.type
        is_defined = kind(type.dtype) in kinds
        for other in others:
            is_defined &= other.type == type
        if not is_defined:
            if is_complex(type.dtype) and "complex" not in kinds:
                raise TypeError(f"{name} is not defined for complex numbers; take .real or abs() first")
            require(False, f"{name} is not defined for {[value.type for value in (x, *others)]}")
        return type if result is None else Type(result_dtype(type.dtype), type.shape)

    def run(*arrays: np.ndarray, **params: Any) -> np.ndarray:
        dtype = arrays[0].dtype
        if evaluate is not None and dtype.itemsize == 2:
            arrays = tuple(array.astype(accumulator(dtype), copy=False) for array in arrays)
        return np.asarray(function(*arrays, **params)).astype(result_dtype(dtype), copy=False)

    def jvp(tangents: Sequence[Expr | None], out: Expr, *operands: Expr, **params: Any) -> Expr | None:
        shares = [
            partial(tangent, out, *operands, **params)
            for partial, tangent in zip(partials, tangents, strict=True)
            if partial is not None and tangent is not None
        ]
        nonzero = [share for share in shares if share is not None]
        return reduce(add, nonzero) if nonzero else None

    op = Elementwise(name, infer, run, **{"jvp": jvp if partials else None, **rules})
    op.ufunc = function if isinstance(function, np.ufunc) else None
    return op


def unchanged(t: Expr, *_: Expr) -> Expr:
    return t


def _subtract_jvp(tangents: Sequence[Any], *_: Expr) -> Expr:
    tx, ty = tangents
    return tx if ty is None else -ty if tx is None else tx - ty


def _transpose_multiply(ct: Expr, x: Any, y: Any) -> list[Expr | None]:
    return [ct * y, None] if isinstance(x, Linear) else [None, x * ct]


add: Elementwise = elementwise("add", (*ANY, "handle"), unchanged, unchanged, transpose=lambda ct, x, y: [ct, ct])
subtract = elementwise("subtract", ALL_NUMBERS, jvp=_subtract_jvp, transpose=lambda ct, x, y: [ct, -ct])
negative = elementwise("negative", ALL_NUMBERS, lambda t, out, x: -t, transpose=lambda ct, x: [-ct])
multiply = elementwise(
    "multiply", ANY, lambda t, out, x, y: t * y, lambda t, out, x, y: x * t, transpose=_transpose_multiply
)
divide = elementwise(
    "divide",
    INEXACT,
    lambda t, out, x, y: t / y,
    lambda t, out, x, y: t * -(out / y),
    transpose=lambda ct, x, y: [ct / y, None],
)
floor, ceil, trunc = (elementwise(name, FLOATS) for name in ("floor", "ceil", "trunc"))
rint = elementwise("rint", INEXACT)
floor_divide = elementwise("floor_divide", NUMBERS)
remainder = elementwise("remainder", NUMBERS, unchanged, lambda t, out, x, y: t * -floor_divide(x, y))
fmod = elementwise("fmod", NUMBERS, unchanged, lambda t, out, x, y: t * rint((out - x) / y))


def _turn_of_sign(t: Expr, out: Expr, x: Expr) -> Expr | None:
    """The sign of a complex number follows its angle."""
    if not is_complex(x.dtype):
        return None
    return (out * 1j) * ((t * out.conj()).imag / select(equal(x, 0), 1, abs(x))).astype(x.dtype)


sign = elementwise("sign", ALL_NUMBERS, _turn_of_sign)
absolute = elementwise("absolute", ANY, lambda t, out, x: (t * sign(x).conj()).real, result=real_dtype)
signbit = elementwise("signbit", FLOATS, result=BOOL)
copysign: Elementwise = elementwise("copysign", FLOATS, lambda t, out, x, y: t * (sign(x) * copysign(1, y)), None)
nextafter = elementwise("nextafter", FLOATS, unchanged, None)

equal, not_equal, less, less_equal = (
    elementwise(name, ANY, result=BOOL) for name in ("equal", "not_equal", "less", "less_equal")
)
bitwise_and, bitwise_or, bitwise_xor, invert = (
    elementwise(name, BITS) for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "invert")
)
left_shift, right_shift = (elementwise(name, INTEGERS) for name in ("left_shift", "right_shift"))
count_ones = elementwise("count_ones", ("uint",), evaluate=np.bitwise_count)


def isnan(x: Expr) -> Expr:
    return not_equal(x, x)


def _if_larger(t: Expr, x: Expr, y: Expr) -> Expr:
    """`t` where `x` beats `y`, and half of it in a tie."""
    return select(x < y, 0, t * select(equal(x, y), 0.5, x.full_like(1)))


maximum = elementwise(
    "maximum", ANY, lambda t, out, x, y: _if_larger(t, x, y), lambda t, out, x, y: _if_larger(t, y, x)
)
minimum = elementwise(
    "minimum", ANY, lambda t, out, x, y: _if_larger(t, y, x), lambda t, out, x, y: _if_larger(t, x, y)
)


def _infer_select(condition: Value, x: Value, y: Value) -> Type:
    require(condition.type == Type(BOOL, x.shape) and x.type == y.type, "select needs a mask and two like operands")
    return x.type


def _select_jvp(tangents: Sequence[Expr | None], out: Expr, condition: Expr, *_: Expr) -> Expr:
    return select(condition, *(0 if t is None else t for t in tangents[1:]))


select: Elementwise = Elementwise(
    "select",
    _infer_select,
    np.where,
    jvp=_select_jvp,
    transpose=lambda ct, condition, x, y: [None, select(condition, ct, 0), select(condition, 0, ct)],
)

convert = Elementwise(
    "convert",
    lambda x, dtype: Type(dtype, x.shape),
    lambda x, dtype: x.astype(dtype),
    jvp=linear_jvp("convert"),
    transpose=lambda ct, x, dtype: [(ct if is_complex(x.dtype) else ct.real).astype(x.dtype)],
)

# The same bits, as another dtype of the same size. Neither is bool.
reinterpret = Elementwise("reinterpret", lambda x, dtype: Type(dtype, x.shape), lambda x, dtype: x.view(dtype))

# x * y + z, rounded once or twice. Only `fastmath` and convolutions make these, after all differentiation.
multiply_add = elementwise("multiply_add", FLOATS, evaluate=lambda x, y, z: x * y + z)
