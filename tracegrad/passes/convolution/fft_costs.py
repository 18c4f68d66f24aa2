"""Chooses the tiles of an FFT convolution, and whether to use one, from shapes alone.

Costs are nanoseconds for float32 on one core with AVX2. Only their ratios matter.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from tracegrad.ir import Shape
from tracegrad.ops.convolution import Sliding
from tracegrad.ops.index_maps import Ints

_MARGIN = 1.2
_MOST_GROWTH = 12  # of the spectra, over the operands and the result
_TYPICAL_BATCH, _TYPICAL_POSITIONS = 4, (16384, 128, 32)  # for run-time sizes; the latter by rank
_RADICES = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_LANES = 16

_PER_CALL = 5000.0
_PER_MATRIX = 60.0
_PER_PRODUCT = 0.023  # in a matrix product
_PER_STAGE = 0.25  # and element
_PER_MOVE = 1.0  # of an element into or out of its tile
_PER_SPECTRAL_TERM = 0.3
_PER_THIN_TERM = (0.045, 0.033)
_FEW_FILTERS, _TALLEST_SHARED = 4, 17
_SLOWER_GRADIENT = 1.4
_CACHED, _SLOWER_UNCACHED = 1 << 21, 1.7  # elements of a spectrum


class Layer(NamedTuple):
    images: int
    groups: int
    filters: int  # in a group
    channels: int
    lengths: Ints  # of the result, were there no stride
    spans: Ints
    positions: int
    taps: int
    is_gradient: bool  # by the filters

    @staticmethod
    def of(w: Ints, y: Shape, sliding: Sliding, is_gradient: bool) -> Layer:
        (count, channels, *window), groups = w, sliding.groups
        spans = tuple((size - 1) * step + 1 for size, step in zip(window, sliding.dilations, strict=True))
        typical = (max(_TYPICAL_POSITIONS[len(window) - 1], 2 * span) for span in spans)
        counts = [dim if isinstance(dim, int) else guess for dim, guess in zip(y[2:], typical, strict=True)]
        lengths = tuple((count - 1) * stride + 1 for count, stride in zip(counts, sliding.strides, strict=True))
        images = y[0] if isinstance(y[0], int) else _TYPICAL_BATCH
        positions, taps = math.prod(counts), math.prod(window)
        return Layer(images, groups, count // groups, channels, lengths, spans, positions, taps, is_gradient)


class Plan(NamedTuple):
    is_too_large: bool
    cost: float
    digits: tuple[Ints, ...]


def is_faster(layer: Layer) -> bool:
    if direct_cost(layer) < _PER_CALL:
        return False
    plan = cheapest(layer)
    return not plan.is_too_large and plan.cost * _MARGIN < direct_cost(layer)


def direct_cost(layer: Layer) -> float:
    terms = layer.images * layer.groups * layer.filters * layer.channels * layer.positions * layer.taps
    if layer.filters > _FEW_FILTERS:
        return terms * _PER_PRODUCT
    # Filters share their loads, and so do the rows of a window if there are not too many.
    shares = layer.filters > 1 or (len(layer.spans) > 1 and layer.spans[-2] <= _TALLEST_SHARED)
    return terms * _PER_THIN_TERM[shares] * (_SLOWER_GRADIENT if layer.is_gradient else 1)


@functools.lru_cache(maxsize=64)
def cheapest(layer: Layer) -> Plan:
    return min(_plan(layer, tile) for tile in itertools.product(*map(_sizes, layer.spans, layer.lengths)))


def _sizes(span: int, length: int) -> list[int]:
    """Those at which overlaps at most quadruple an axis, up to the first that holds all of it."""
    whole = span + length - 1
    sizes = [factor << power for power in range(whole.bit_length()) for factor in (4, 6)]
    largest = next(size for size in sizes if size >= min(whole, 16 * span))
    return [size for size in sizes if min(whole, span * 4 / 3) <= size <= largest]


@functools.cache
def _radices(size: int, is_real: bool) -> tuple[float, Ints]:
    """The cost for an element, and the digits that give it."""
    options: Iterator[tuple[float, Ints]] = (
        (_PER_STAGE + _PER_PRODUCT * radix * (1 if is_real else 2) + cost, (radix, *rest))
        for radix in _RADICES
        if size % radix == 0 and not (is_real and radix % 2)
        for cost, rest in [_radices(size // radix, False)]
    )
    return min(options, default=(0.0, ()))


def _plan(layer: Layer, tile: Ints) -> Plan:
    digits = tuple(_radices(size, axis == 0)[1] for axis, size in enumerate(tile))
    steps = tuple(size - span + 1 for size, span in zip(tile, layer.spans, strict=True))
    tiles = layer.images * math.prod(-(-length // step) for length, step in zip(layer.lengths, steps, strict=True))
    groups, filters, channels, area = layer.groups, layer.filters, layer.channels, math.prod(tile)
    batches = [
        (groups * channels * tiles, tile),
        (groups * filters * tiles, steps),
        (groups * filters * channels, layer.spans),
    ]
    cost = _PER_CALL + sum(_transform_cost(digits, *batch) for batch in batches)
    elements = area * sum(count for count, _ in batches)
    cost += elements * _PER_SPECTRAL_TERM + 2 * area * groups * filters * channels * _filled(tiles) * _PER_PRODUCT
    if min(filters, channels) > 2:  # thinner products are loops
        cost += 2 * area * groups * _PER_MATRIX * (4 if layer.is_gradient else 1)
    image = math.prod(length + span - 1 for length, span in zip(layer.lengths, layer.spans, strict=True))
    operands = groups * (
        layer.images * (channels * image + filters * layer.positions) + filters * channels * layer.taps
    )
    return Plan(elements > _MOST_GROWTH * operands, cost, digits)


def _filled(columns: int) -> int:
    return columns + -columns % _LANES if columns > 1 else 4


def _transform_cost(digits: tuple[Ints, ...], tiles: int, lengths: Ints) -> float:
    used = [-(-length // math.prod(radices[1:])) for length, radices in zip(lengths, digits, strict=True)]
    rest = math.prod(count * math.prod(radices[1:]) for count, radices in zip(used, digits, strict=True))
    cost, matrices = rest * tiles * _PER_MOVE, 0.5
    for axis, radices in enumerate(digits):
        for place, radix in enumerate(radices):
            count = radix if place else used[axis]
            rest //= count
            depth = 2 * count if axis or place else count
            cost += matrices * (_PER_MATRIX + 2 * radix * _filled(rest * tiles) * (_PER_STAGE + depth * _PER_PRODUCT))
            matrices *= radix
    return cost * (_SLOWER_UNCACHED if 2 * matrices * tiles > _CACHED else 1)
