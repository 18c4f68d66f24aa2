"""Chooses the order in which a contraction adds its terms, from how its operands lie in memory."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from tracegrad.loops import index as ix
from tracegrad.loops.index import Integer
from tracegrad.loops.steps import Contraction

_RUN = 32  # adjacent elements, which fill whole cache lines


class _Axis(NamedTuple):
    extent: Integer
    a: Integer
    b: Integer


def _length(stride: Integer) -> int:
    return abs(ix.estimate(stride))


def in_memory_order(step: Contraction) -> Contraction:
    """The depth follows `a`. If `b` runs another way, it goes in blocks that are compact in both."""
    a, b, shape = step.a, step.b, step.shape
    found = map(_Axis, step.depths, a.strides[len(shape) :], b.strides[1:])
    axes = sorted((axis for axis in found if axis.extent != 1), key=lambda axis: -_length(axis.a))
    if axes and any(_length(axis.b) < _length(axes[-1].b) for axis in axes):
        extent, a_step, b_step = axes[-1]
        if a_step == 1 and isinstance(extent, int) and extent > _RUN and extent % _RUN == 0:
            axes = [_Axis(extent // _RUN, _RUN, b_step * _RUN), *axes[:-1], _Axis(_RUN, 1, b_step)]
    extents, a_steps, b_steps = zip(*(axes or [_Axis(1, 0, 0)]), strict=True)
    a = a._replace(strides=(*a.strides[: len(shape)], *a_steps))
    b = b._replace(strides=(b.strides[0], *b_steps, b.strides[-1]))
    return replace(step, a=a, b=b, depths=extents)
