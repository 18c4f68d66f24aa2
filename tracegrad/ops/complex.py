"""The parts of complex numbers. Transposes are under the pairing `sum(a * b).real`, so no other rule conjugates."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tracegrad.ir import Type, Value
from tracegrad.ir.dtypes import FLOAT32, FLOAT64, complex_dtype, is_complex, real_dtype
from tracegrad.ops.elementwise import COMPLEX, Elementwise, elementwise
from tracegrad.ops.expr import Expr
from tracegrad.ops.index_maps import reshape
from tracegrad.ops.primitive import Primitive, batch_first, linear_jvp, require

# `Expr.real`, `Expr.imag` and `Expr.conj` apply these three, and take real values too.
real = elementwise(
    "real", COMPLEX, jvp=linear_jvp("real"), result=real_dtype, transpose=lambda ct, z: [ct.astype(z.dtype)]
)
imag = elementwise(
    "imag", COMPLEX, jvp=linear_jvp("imag"), result=real_dtype, transpose=lambda ct, z: [make_complex(0, -ct)]
)
conjugate = elementwise("conjugate", COMPLEX, jvp=linear_jvp("conjugate"), transpose=lambda ct, z: [ct.conj()])


def _infer_make_complex(x: Value, y: Value) -> Type:
    require(x.type == y.type and x.dtype in (FLOAT32, FLOAT64), "the parts must be alike, and float32 or float64")
    return Type(complex_dtype(x.dtype), x.shape)


def _evaluate_make_complex(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    z = np.empty(np.broadcast_arrays(x, y)[0].shape, complex_dtype(x.dtype))
    z.real, z.imag = x, y
    return z


def _make_complex_jvp(tangents: Sequence[Expr | None], *_: Expr) -> Expr:
    return make_complex(*(0 if t is None else t for t in tangents))


make_complex: Elementwise = Elementwise(
    "make_complex",
    _infer_make_complex,
    _evaluate_make_complex,
    jvp=_make_complex_jvp,
    transpose=lambda ct, x, y: [ct.real, -ct.imag],
)


def _infer_as_pairs(z: Value) -> Type:
    require(is_complex(z.dtype), "only a complex array is made of pairs")
    return Type(real_dtype(z.dtype), (*z.shape, 2))


def _infer_from_pairs(pairs: Value) -> Type:
    require(pairs.dtype in (FLOAT32, FLOAT64) and pairs.shape[-1:] == (2,), "pairs are floats with a last axis of 2")
    return Type(complex_dtype(pairs.dtype), pairs.shape[:-1])


# A complex array as the floats that it is stored as, with a last axis of 2; and the reverse.
as_pairs: Primitive = Primitive(
    "as_pairs",
    _infer_as_pairs,
    lambda z: z[..., None].view(real_dtype(z.dtype)),
    jvp=linear_jvp("as_pairs"),
    transpose=lambda ct, z: [from_pairs(ct).conj()],
    batch=batch_first("as_pairs"),
)
from_pairs: Primitive = Primitive(
    "from_pairs",
    _infer_from_pairs,
    lambda pairs: np.ascontiguousarray(pairs).view(complex_dtype(pairs.dtype))[..., 0],
    jvp=linear_jvp("from_pairs"),
    transpose=lambda ct, pairs: [as_pairs(ct.conj())],
    batch=batch_first("from_pairs"),
)
# The operations whose result can share its operand's memory.
RESHAPES = (reshape, as_pairs, from_pairs)
