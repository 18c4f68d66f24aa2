"""Packing booleans into bytes and back, and reading an array's bits as another dtype."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.errors import UnsupportedError
from tracegrad.ir.dtypes import BOOL, DType, canonical, is_complex, is_inexact, real_dtype
from tracegrad.numpy.rules.aliasing import reinterpretation, view
from tracegrad.numpy.rules.lengths import at_least, longer, quotient
from tracegrad.numpy.rules.operands import array, one_axis, truth
from tracegrad.numpy.rules.registry import implements, require_option
from tracegrad.numpy.rules.shapes import flat, with_rank
from tracegrad.numpy.rules.sizes import fixed_or_traced, plus, product
from tracegrad.ops import Expr
from tracegrad.trace import Tracer, current_trace

_BYTE = np.dtype(np.uint8)
_NO_AXES = "an array with no axes can be viewed only as a dtype of the same size"


def _shifts(bitorder: str) -> Expr:
    if bitorder not in ("big", "little"):
        raise ValueError(f"bitorder must be 'big' or 'little', not {bitorder!r}")
    places = current_trace().iota(8)
    return (7 - places if bitorder == "big" else places).astype(_BYTE)


def _last(x: Expr, axis: int | None) -> tuple[Expr, int]:
    """`x` with that axis last, and where it came from."""
    x = flat(x) if axis is None else with_rank(x, 1)
    axis = one_axis(axis or 0, x.ndim)
    return x.move_axis(axis, x.ndim - 1), axis


@implements(np.packbits)
def packbits(a: Any, axis: int | None = None, bitorder: str = "big") -> Expr:
    if is_inexact(array(a).dtype):
        raise TypeError(f"only integers and booleans can be packed, not {array(a).dtype}")
    bits, axis = _last(truth(a).astype(_BYTE), axis)
    last, length = bits.ndim - 1, quotient(plus(bits.shape[-1], 7), 8)
    octets = ops.pad_axis(bits, last, 0, product([length, 8])).reshape((*bits.shape[:-1], length, 8))
    return ops.left_shift(octets, _shifts(bitorder)).sum([last + 1]).move_axis(last, axis)


@implements(np.unpackbits)
def unpackbits(a: Any, axis: int | None = None, count: Any = None, bitorder: str = "big") -> Expr:
    x, axis = _last(array(a), axis)
    if x.dtype != _BYTE:
        raise TypeError(f"only uint8 can be unpacked, not {x.dtype}")
    last, length = x.ndim - 1, product([x.shape[-1], 8])
    bits = (ops.right_shift(x.reshape((*x.shape, 1)), _shifts(bitorder)) & 1).reshape((*x.shape[:-1], length))
    if count is not None:
        wanted = fixed_or_traced(count)
        wanted = x.builder.dim(_from_either_end, wanted, length)
        wanted = at_least(wanted, 0, "a negative count is beyond the number of bits")
        bits = ops.slice_axis(ops.pad_axis(bits, last, 0, longer(length, wanted)), last, 0, wanted)
    return bits.move_axis(last, axis)


def _from_either_end(count: Any, length: Any) -> Any:
    if isinstance(count, int):
        return count + length if count < 0 else count
    return ops.select(count < 0, count + length, count)


def _as_unsigned(x: Expr) -> Expr:
    return x.astype(_BYTE) if x.dtype == BOOL else ops.reinterpret(x, dtype=np.dtype(f"u{x.dtype.itemsize}"))


def _regrouped(words: Expr, dtype: DType) -> Expr:
    """The last axis, as unsigned words of another size. The low part of a word comes first in memory."""
    if words.ndim == 0:
        raise ValueError(_NO_AXES)
    *rows, length = words.shape
    narrow, wide = sorted((words.dtype, dtype), key=lambda each: each.itemsize)
    parts = wide.itemsize // narrow.itemsize
    shifts = (words.builder.iota(parts) * (8 * narrow.itemsize)).astype(wide)
    if dtype == narrow:
        pieces = ops.right_shift(words.reshape((*words.shape, 1)), shifts)
        return pieces.astype(dtype).reshape((*rows, product([length, parts])))
    return ops.left_shift(_in_groups(words, parts).astype(dtype), shifts).sum([words.ndim])


def _in_groups(x: Expr, parts: int) -> Expr:
    *rows, length = x.shape
    message = f"the last axis of shape {x.shape} does not hold a whole number of {parts * x.dtype.itemsize}-byte items"
    count = quotient(length, parts)
    at_least(count, quotient(plus(length, parts - 1), parts), message)
    whole = x if isinstance(length, int) else ops.slice_axis(x, len(rows), 0, product([count, parts]))
    return whole.reshape((*rows, count, parts))


@implements(method="view")
def _view(a: Tracer, dtype: Any = None, type: Any = None) -> Tracer:
    if dtype is np.ndarray:
        dtype, type = None, dtype
    require_option("type", type, None, np.ndarray)
    x = array(a)
    dtype = x.dtype if dtype is None else np.dtype(dtype)
    if not dtype.isnative:
        raise UnsupportedError(f"a view as {dtype.str} cannot be traced; use the native byte order")
    if canonical(dtype) == x.dtype:
        return view(a, x)
    return reinterpretation(a, _viewed(x, canonical(dtype)))


def _viewed(x: Expr, dtype: DType) -> Expr:
    """Between a complex dtype and that of its parts, derivatives pass."""
    if x.dtype == dtype:
        return x
    if x.ndim == 0 and (is_complex(x.dtype) or is_complex(dtype)):
        if x.dtype.itemsize != dtype.itemsize:
            raise ValueError(_NO_AXES)
        return _viewed(x.reshape((1,)), dtype).reshape(())
    if is_complex(x.dtype):
        return _viewed(ops.as_pairs(x).reshape((*x.shape[:-1], product([x.shape[-1], 2]))), dtype)
    if is_complex(dtype):
        return ops.from_pairs(_in_groups(_viewed(x, real_dtype(dtype)), 2))
    words = _as_unsigned(x)
    if dtype.itemsize != x.dtype.itemsize:
        words = _regrouped(words, np.dtype(f"u{dtype.itemsize}"))
    return words.astype(BOOL) if dtype == BOOL else ops.reinterpret(words, dtype=dtype)
