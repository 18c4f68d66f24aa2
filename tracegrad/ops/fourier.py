"""Discrete Fourier transforms along one axis. Each is linear, and its transpose is one of the four again."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tracegrad.ir import Dim, Shape, Type, Value
from tracegrad.ir.dtypes import INT64, DType, complex_dtype, real_dtype
from tracegrad.ops.builder import Builder
from tracegrad.ops.complex import make_complex
from tracegrad.ops.effects import External
from tracegrad.ops.elementwise import equal, floor_divide, select
from tracegrad.ops.expr import Expr
from tracegrad.ops.index_maps import replaced, without
from tracegrad.ops.primitive import Instances, Linear, require


class Fourier(External):
    """(x, n): the sums of a transform of `n` points along `axis`, divided by `n ** power`. `power` is 0, 1/2 or 1.

    The complex side of a real transform has `n // 2 + 1` bins. With no points, all sums are zero.
    """

    def along(self, x: Expr, axis: int, n: Dim, power: float, length: Dim | None = None) -> Expr:
        """`length` is that of the result, where it is not `n`."""
        shape = replaced(x.shape, axis, n if length is None else length)
        return x.builder.apply(self, [x, x.builder.size(n)], {"axis": axis, "power": power, "shape": shape})[0]


def bins(builder: Builder, n: Dim) -> Dim:
    return builder.dim(lambda n: (n // 2 if isinstance(n, int) else floor_divide(n, 2)) + 1, n)


def _fourier(name: str, kinds: str, transposed: Callable[[Expr, Linear, int, float], Expr]) -> Fourier:
    """`kinds` are those of the operand's dtype and of the result's."""
    norms = ("forward", "ortho", "backward") if name.startswith("i") else ("backward", "ortho", "forward")

    def result_dtype(dtype: DType) -> DType:
        return complex_dtype(dtype) if kinds[1] == "c" else real_dtype(dtype)

    def infer(x: Value, n: Value, axis: int, power: float, shape: Shape) -> list[Type]:
        require(x.dtype.kind == kinds[0] and x.dtype.char in "fdFD", f"{name} does not take {x.dtype}")
        require(n.type == Type(INT64) and power in (0, 0.5, 1), f"{name} needs a count, and a power of 0, 1/2 or 1")
        require(without(x.shape, [axis]) == without(shape, [axis]), f"{name} keeps all axes but one")
        return [Type(result_dtype(x.dtype), shape)]

    def evaluate(x: np.ndarray, n: np.ndarray, axis: int, power: float, shape: Shape) -> list[np.ndarray]:
        if n < 1:
            return [np.zeros(replaced(x.shape, axis, int(name == "rfft")), result_dtype(x.dtype))]
        return [getattr(np.fft, name)(x, int(n), axis, norms[int(2 * power)])]

    def jvp(tangents: Sequence[Expr], outs: Sequence[Expr], x: Expr, n: Expr, **params: object) -> list[Expr]:
        return x.builder.apply(op, [tangents[0], n], params)

    def transpose(cts: Sequence[Expr], x: Linear, n: Expr, axis: int, power: float, shape: Shape) -> list[Expr | None]:
        return [transposed(cts[0], x, axis, power), None]

    def batch(instances: Instances, x: Expr, n: Expr, axis: int, power: float, shape: Shape) -> list[Expr]:
        points = x.shape[axis + instances.batched[0]] if name == "rfft" else shape[axis]
        return [op.along(x if instances.batched[0] else instances.repeat(x), axis + 1, points, power, shape[axis])]

    op = Fourier(name, infer, evaluate, jvp=jvp, transpose=transpose, batch=batch)
    return op


def _mirrored(spectrum: Expr, axis: int, n: Dim, weight: float) -> Expr:
    """The conjugate, with a `weight` on the bins that stand for two frequencies: all but the first and an even last."""
    builder, shape = spectrum.builder, spectrum.shape
    real, imag = spectrum.real, spectrum.imag
    k = builder.iota(shape[axis])
    weights = select(equal(k, 0) | equal(2 * k, builder.size(n)), 1, builder.full(k.shape, weight, real.dtype))
    weights = weights.expand(shape, without(range(len(shape)), [axis]))
    return make_complex(real * weights, -imag * weights)


def _transpose_rfft(ct: Expr, x: Linear, axis: int, power: float) -> Expr:
    return irfft.along(_mirrored(ct, axis, x.shape[axis], 0.5), axis, x.shape[axis], power)


def _transpose_irfft(ct: Expr, x: Linear, axis: int, power: float) -> Expr:
    return _mirrored(rfft.along(ct, axis, ct.shape[axis], power, x.shape[axis]), axis, ct.shape[axis], 2)


# The matrices of the complex transforms are symmetric.
fft: Fourier = _fourier("fft", "cc", lambda ct, x, axis, power: fft.along(ct, axis, x.shape[axis], power))
ifft: Fourier = _fourier("ifft", "cc", lambda ct, x, axis, power: ifft.along(ct, axis, x.shape[axis], power))
rfft: Fourier = _fourier("rfft", "fc", _transpose_rfft)
irfft: Fourier = _fourier("irfft", "cf", _transpose_irfft)
