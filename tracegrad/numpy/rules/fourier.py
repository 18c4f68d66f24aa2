"""`numpy.fft`. A transform over several axes is one along each in turn, in NumPy's order."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir import Dim
from tracegrad.ir.dtypes import canonical
from tracegrad.numpy.rules.operands import array, frozen, integers, one_axis
from tracegrad.numpy.rules.registry import implements
from tracegrad.numpy.rules.sizes import checked_size, fixed_or_traced
from tracegrad.ops import Expr, fourier
from tracegrad.trace import Form

# The power of the number of points that divides a forward transform. The inverse has the rest.
_POWERS = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1}
_NO_POINTS = "Invalid number of FFT data points ({}) specified."

Transform = Callable[[Expr, "Dim | None", int, float], Expr]


def _power(norm: Any) -> float:
    if not isinstance(norm, str | None) or norm not in _POWERS:
        raise ValueError(f'Invalid norm value {norm}; should be "backward", "ortho" or "forward".')
    return _POWERS[norm]


def given_points(n: Any) -> Dim | None:
    return None if n is None else fixed_or_traced(n, is_shape=True)


def _checked(n: Dim, is_length: bool) -> Dim:
    """The length of an axis stays the same value, so that it needs no check when it meets that axis again."""
    if isinstance(n, int):
        if n < 1:
            raise ValueError(_NO_POINTS.format(n))
        return n
    checked = checked_size(n, 1, _NO_POINTS)
    return n if is_length else checked


def _points(x: Expr, n: Dim | None, axis: int) -> Dim:
    return _checked(x.shape[axis] if n is None else n, n is None or n in x.shape)


def _resized(x: Expr, axis: int, length: Dim) -> Expr:
    """Cut short, or filled up with zeros."""
    own = x.shape[axis]
    if own == length:
        return x
    kept = x.builder.dim(lambda a, b: min(a, b) if isinstance(a, int) else ops.minimum(a, b), own, length)
    x = x if kept == own else ops.slice_axis(x, axis, 0, kept)
    return x if kept == length else ops.pad_axis(x, axis, 0, length)


def _complex(x: Expr) -> Expr:
    return x.astype(canonical(np.result_type(x.dtype, 1j)))


def _fft(x: Expr, n: Dim | None, axis: int, power: float) -> Expr:
    n = _points(x, n, axis)
    return fourier.fft.along(_resized(_complex(x), axis, n), axis, n, power)


def _ifft(x: Expr, n: Dim | None, axis: int, power: float) -> Expr:
    n = _points(x, n, axis)
    return fourier.ifft.along(_resized(_complex(x), axis, n), axis, n, 1 - power)


def _rfft(x: Expr, n: Dim | None, axis: int, power: float) -> Expr:
    if x.dtype.kind == "c":
        raise TypeError(f"a transform of real data was given {x.dtype}; use fft, or pass the real part")
    n, x = _points(x, n, axis), x.astype(np.finfo(np.result_type(x.dtype, 1j)).dtype)
    return fourier.rfft.along(_resized(x, axis, n), axis, n, power, fourier.bins(x.builder, n))


def _irfft(x: Expr, n: Dim | None, axis: int, power: float) -> Expr:
    if n is None:
        n, spectrum = _checked(x.builder.dim(lambda bins: 2 * (bins - 1), x.shape[axis]), False), _complex(x)
    else:
        n = _points(x, n, axis)
        spectrum = _resized(_complex(x), axis, fourier.bins(x.builder, n))
    result = fourier.irfft.along(spectrum, axis, n, 1 - power)
    return result if x.dtype.kind == "c" else result.astype(canonical(np.result_type(x.dtype, 1.0)))


def over_axes(kind: str, x: Expr, lengths: Sequence[Dim | None], axes: Sequence[int], norm: Any) -> Expr:
    """`kind` names the transform of the last of the `axes`. The others get complex ones."""
    power, steps = _power(norm), list(zip(lengths, axes, strict=True))
    if kind == "hfft":
        return _in_turn([_ifft] * (len(steps) - 1) + [_irfft], x.conj(), steps, 1 - power)
    if kind == "irfft":
        return _in_turn([_ifft] * (len(steps) - 1) + [_irfft], x, steps, power)
    if kind == "ihfft":
        return _in_turn([_rfft] + [_fft] * (len(steps) - 1), x, steps[::-1], 1 - power).conj()
    if kind == "rfft":
        return _in_turn([_rfft] + [_fft] * (len(steps) - 1), x, steps[::-1], power)
    return _in_turn([_fft if kind == "fft" else _ifft] * len(steps), x, steps[::-1], power)


def _in_turn(transforms: Sequence[Transform], x: Expr, steps: Sequence[tuple[Dim | None, int]], power: float) -> Expr:
    if transforms and not steps:
        raise IndexError("a transform of real data needs at least one axis")
    for transform, (n, axis) in zip(transforms, steps, strict=True):
        x = transform(x, n, axis, power)
    return x


def given_lengths(x: Expr, s: Any, axes: Sequence[int]) -> list[Dim | None]:
    """-1 stands for the whole axis."""
    if s is None:
        return [None] * len(axes)
    if len(s) != len(axes):
        raise ValueError(f"Shape and axes have different lengths: {len(s)} and {len(axes)}.")
    return [x.shape[axis] if n == -1 else n for n, axis in zip(map(given_points, frozen(s)), axes, strict=True)]


def _deprecated(message: str) -> None:
    warnings.warn(f"{message} (Deprecated in NumPy 2.0).", DeprecationWarning, stacklevel=2)


def _register(kind: str) -> None:
    @implements(getattr(np.fft, kind))
    def along_one(a: Any, n: Any = None, axis: Any = -1, norm: Any = None, out: Any = None) -> Expr:
        x = array(a)
        return over_axes(kind, x, [given_points(n)], [one_axis(axis, x.ndim)], norm)

    if "h" in kind:
        return

    @implements(getattr(np.fft, f"{kind}n"))
    def along_any(a: Any, s: Any = None, axes: Any = None, norm: Any = None, out: Any = None) -> Expr:
        x = array(a)
        if s is not None and axes is None:
            _deprecated("`axes` should not be `None` if `s` is not `None`")
        if s is not None and any(n is None for n in s):
            _deprecated("`s` should not contain `None`")
        axes = range(-(x.ndim if s is None else len(s)), 0) if axes is None else axes
        axes = [one_axis(axis, x.ndim) for axis in frozen(axes)]
        return over_axes(kind, x, given_lengths(x, s, axes), axes, norm)

    @implements(getattr(np.fft, f"{kind}2"))
    def along_two(a: Any, s: Any = None, axes: Any = (-2, -1), norm: Any = None, out: Any = None) -> Expr:
        return along_any(a, s, axes, norm)


KINDS = ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
for _kind in KINDS:
    _register(_kind)


def _shifted(x: Any, axes: Any, is_inverse: bool) -> Expr:
    x = array(x)
    for axis in range(x.ndim) if axes is None else [one_axis(axis, x.ndim) for axis in integers(axes)]:
        size = x.shape[axis]
        negative = x.builder.dim(lambda bins: bins - 1, fourier.bins(x.builder, size))
        others = x.builder.dim(lambda size, negative: size - negative, size, negative)
        front, back = (negative, others) if is_inverse else (others, negative)
        parts = ops.slice_axis(x, axis, front, back), ops.slice_axis(x, axis, 0, front)
        x = x if negative == 0 else ops.concatenate(*parts, axis=axis, shape=x.shape)
    return x


implements(np.fft.fftshift, form=Form.ARRAY)(lambda x, axes=None: _shifted(x, axes, False))
implements(np.fft.ifftshift, form=Form.ARRAY)(lambda x, axes=None: _shifted(x, axes, True))
