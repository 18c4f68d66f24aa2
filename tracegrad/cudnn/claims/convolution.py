"""Convolutions. cuDNN pads both ends of an axis alike, so any other padding is a copy of the images."""

from __future__ import annotations

from tracegrad import ops
from tracegrad.cudnn.claims.policy import Policy
from tracegrad.cudnn.routines import Convolve
from tracegrad.ir import Dim, Shape
from tracegrad.ir.dtypes import accumulator
from tracegrad.ops import Builder, Expr
from tracegrad.ops.convolution import IMAGE, Convolution, Sliding


def claim(policy: Policy, op: Convolution, a: Expr, b: Expr, sliding: Sliding, shape: Shape) -> Expr | None:
    if 0 in shape or not (granted := policy.claim("convolution", (op.role, sliding), [a, b])):
        return None
    dtype, summed = a.dtype, sliding.sum_dtype(a.dtype)
    if summed != accumulator(dtype):  # cuDNN sums in no other
        a, b = a.astype(summed), b.astype(summed)
    x, w, y = op.by_role([a.shape, b.shape], shape)
    lengths, padding, shifts = list(x), list(sliding.padding), {}
    for i, (stride, dilation, before) in enumerate(zip(*sliding[:3], strict=True)):
        axis, reach = i + 2, (w[i + 2] - 1) * dilation + 1
        if not (0 <= before < reach and fills(x[axis], y[axis], reach, stride, before)):
            lengths[axis], padding[i], shifts[axis] = _covered(a.builder, y[axis], reach, stride), 0, before
    routine = Convolve(op.role, sliding._replace(padding=tuple(padding)), policy.deterministic)
    if op.role == IMAGE:
        (result,) = granted.call(routine, [a, b], tuple(lengths))
        for axis, by in shifts.items():
            result = _shifted(result, axis, -by, x[axis])
    else:
        for axis, by in shifts.items():
            a = _shifted(a, axis, by, lengths[axis])
        (result,) = granted.call(routine, [a, b], shape)
    return result.astype(dtype)


def fills(size: Dim, count: Dim, reach: int, stride: int, padding: int) -> bool:
    """Whether `count` is sure to be the number of windows that fit, with this padding at both ends."""
    if isinstance(size, int) and isinstance(count, int):
        return (size + 2 * padding - reach) // stride + 1 == count
    return size is count and stride == 1 and 2 * padding == reach - 1


def _covered(builder: Builder, count: Dim, reach: int, stride: int) -> Dim:
    if isinstance(count, int):
        return (count - 1) * stride + reach
    return builder.dim(lambda n: ops.maximum((n - 1) * stride + reach, 0), count)


def _shifted(x: Expr, axis: int, by: int, length: Dim) -> Expr:
    """Moves the elements `by` places along an axis, which is then cut, or filled with zeros, to `length`."""

    def room(size: int | Expr, wanted: int | Expr) -> int | Expr:
        ends = size + max(by, 0), wanted + max(-by, 0)
        return max(ends) if isinstance(size, int) else ops.maximum(*ends)

    padded = ops.pad_axis(x, axis, max(by, 0), x.builder.dim(room, x.shape[axis], length))
    return ops.slice_axis(padded, axis, max(-by, 0), length)
