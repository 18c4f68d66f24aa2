"""Discrete Fourier transforms of many real tiles at once, as a few batched products with small real matrices.

A tile's axes are split into digits, and each stage turns one digit of the position into one of the frequency. The tiles
lie innermost, so no stage transposes anything. Frequencies stay in the order that this leaves them in.

Those of the first axis are odd multiples of a half. Then exactly half of a real tile's spectrum mirrors the rest, and
is left out. A product of such spectra is a convolution that changes sign where it wraps round.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tracegrad import ops
from tracegrad.ir import Dim
from tracegrad.ops import Expr
from tracegrad.ops.index_maps import Ints
from tracegrad.passes.convolution.direct import fixed

LARGEST_TABLE = 1 << 18  # elements in the matrices of one stage. Beyond that, they share one and the data is twiddled.

Digits = Sequence[Ints]  # the radices of each axis, the most significant first. The very first is even.


class _Stage(NamedTuple):
    """Takes (earlier axes' frequencies, this axis's so far, 2 * digits, rest) to (..., radix * 2, rest)."""

    before: int
    frequencies: np.ndarray  # so far, in cycles per `period`
    period: int  # the product of the radices so far, this one included
    radix: int
    digits: int  # the values of this digit at which the tile is not zero, or is wanted
    rest: int  # positions for each
    is_first: bool  # its operand is real

    @property
    def is_twiddled(self) -> bool:
        return len(self.frequencies) * 4 * self.radix**2 > LARGEST_TABLE

    def matrices(self) -> np.ndarray:
        turns = np.arange(self.radix // 2 if self.is_first else self.radix) / self.radix
        offsets = np.zeros(1) if self.is_twiddled else self.frequencies / self.period
        factors = np.exp(-2j * np.pi * (offsets[:, None, None] + turns[:, None]) * np.arange(self.digits))
        columns = factors if self.is_first else np.concatenate([factors, 1j * factors], axis=2)
        return np.stack([columns.real, columns.imag], axis=2).reshape(len(offsets), -1, columns.shape[2])


def rounded(lengths: Ints, digits: Digits) -> Ints:
    """How much of each axis a transform reads or writes, if only so much of it matters."""
    return tuple(length + -length % math.prod(radices[1:]) for length, radices in zip(lengths, digits, strict=True))


def _stages(lengths: Ints, digits: Digits) -> Iterator[_Stage]:
    before, rest = 1, math.prod(lengths)
    for axis, (length, radices) in enumerate(zip(lengths, digits, strict=True)):
        frequencies, period = np.array([0.0 if axis else 0.5]), 1
        for place, radix in enumerate(radices):
            count, is_first = radix if place else length // math.prod(radices[1:]), not (axis or place)
            rest //= count
            yield _Stage(before, frequencies, period * radix, radix, count, rest, is_first)
            frequencies = (frequencies[:, None] + period * np.arange(radix // 2 if is_first else radix)).ravel()
            period *= radix
        before *= len(frequencies)


def _multiplied(x: Expr, matrices: np.ndarray, stage: _Stage, tiles: Dim) -> Expr:
    batch, (count, rows, depth) = (stage.before, len(stage.frequencies)), matrices.shape
    table = x.builder.constant(np.ascontiguousarray(matrices if count > 1 else matrices[0], x.dtype))
    operand = x.reshape((*batch, depth, ops.element_count(x.builder, (stage.rest, tiles))))
    return ops.dot(table.expand((*batch, rows, depth), [0] if count > 1 else [0, 1]), operand)


def _twiddled(x: Expr, stage: _Stage, tiles: Dim, sign: int) -> Expr:
    shape = (stage.before, len(stage.frequencies), 2, stage.digits, ops.element_count(x.builder, (stage.rest, tiles)))
    angles = 2 * np.pi * stage.frequencies[:, None, None] / stage.period * np.arange(stage.digits) * [[sign], [-sign]]
    cosines, sines = (x.builder.constant(f(angles).astype(x.dtype)).expand(shape, [0, 4]) for f in (np.cos, np.sin))
    x = x.reshape(shape)
    return x * cosines + swapped(x, 2) * sines


def swapped(x: Expr, axis: int) -> Expr:
    """With the real and imaginary parts in each other's place."""
    return ops.slice_axis(x, axis, 1, 2, step=-1)


def transform(x: Expr, digits: Digits) -> Expr:
    """(*lengths, tiles) gives (frequencies, 2, tiles). The lengths are `rounded`, and the tile is zero beyond them."""
    *lengths, tiles = x.shape
    for stage in _stages(fixed(tuple(lengths)), digits):
        x = _multiplied(_twiddled(x, stage, tiles, 1) if stage.is_twiddled else x, stage.matrices(), stage, tiles)
    return x.reshape((math.prod(map(math.prod, digits)) // 2, 2, tiles))


def inverse(x: Expr, digits: Digits, lengths: Ints) -> Expr:
    """(frequencies, 2, tiles) gives (*lengths, tiles), for `rounded` lengths."""
    frequencies, _, tiles = x.shape
    for stage in reversed(list(_stages(lengths, digits))):
        scale = 1 / fixed((frequencies,))[0] if stage.is_first else 1
        x = _multiplied(x, stage.matrices().swapaxes(1, 2) * scale, stage, tiles)
        x = _twiddled(x, stage, tiles, -1) if stage.is_twiddled else x
    return x.reshape((*lengths, tiles))
