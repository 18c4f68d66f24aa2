"""Marks the 3x3 convolutions that Winograd's algorithm suits: it needs a quarter of the multiplications."""

from __future__ import annotations

import math

from tracegrad.ir import Shape
from tracegrad.ir.dtypes import is_float
from tracegrad.ops import Expr
from tracegrad.ops.convolution import FILTERS, OUTPUT, Sliding
from tracegrad.passes.convolution import direct
from tracegrad.passes.convolution.channels import with_channels_last

_FEWEST_CHANNELS = 16  # the widest vector
_MOST_FILTERS = 1 << 20  # pairs of channels. Transformed, they take four times the memory.
_TYPICAL_BATCH, _TYPICAL_SIDE = 8, 32
# Costs, in multiplications of the direct algorithm.
_PER_PRODUCT = 1.2
_PER_TILE_AND_CHANNEL = 320
_PER_FILTER = {OUTPUT: 330, FILTERS: 450}
_PER_CALL = 200_000


def suits(x: Expr, w: Shape, y: Shape, sliding: Sliding, role: int) -> bool:
    count, channels, *window = direct.fixed(w)
    is_plain = window == [3, 3] and {*sliding.strides, *sliding.dilations, sliding.groups} == {1}
    if not (is_plain and is_float(x.dtype) and min(count, channels) >= _FEWEST_CHANNELS):
        return False
    if (algo := sliding.algos[role]) and not algo.startswith(("guess", "time", "deterministic")):
        return algo.startswith("winograd")
    batch = y[0] if isinstance(y[0], int) else _TYPICAL_BATCH
    sides = [side if isinstance(side, int) else _TYPICAL_SIDE for side in y[2:]]
    tiles, pairs = batch * math.prod(-(-side // 4) for side in sides), count * channels
    per_tile = 36 * pairs * _PER_PRODUCT + (count + channels) * _PER_TILE_AND_CHANNEL
    cost = tiles * per_tile + pairs * _PER_FILTER[role] + _PER_CALL
    return pairs <= _MOST_FILTERS and cost < 0.9 * 9 * pairs * batch * math.prod(sides)


def output(x: Expr, w: Expr, sliding: Sliding, shape: Shape) -> Expr | None:
    if not suits(x, w.shape, shape, sliding, OUTPUT):
        return None
    return direct.output(with_channels_last(x), w, sliding, shape, winograd="output")


def filters(x: Expr, y: Expr, sliding: Sliding, shape: Shape) -> Expr | None:
    if not suits(x, shape, y.shape, sliding, FILTERS):
        return None
    return direct.filters(with_channels_last(x), y, sliding, shape, winograd="filters")
