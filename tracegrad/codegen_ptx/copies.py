"""Copies of operands that lie badly for their reader."""

from __future__ import annotations

from collections.abc import Sequence

from tracegrad.loops import index as ix
from tracegrad.loops.index import Integer
from tracegrad.loops.nest import Nest, Store
from tracegrad.loops.nesting import loops_over
from tracegrad.loops.scalars import Buffer, Scalars
from tracegrad.loops.steps import View


def contiguous(view: View, shape: Sequence[Integer]) -> tuple[View, Nest]:
    """A copy, and the nest that makes it."""
    buffer, (variables, at) = Buffer(view.buffer.dtype, tuple(shape)), loops_over(tuple(shape), range(len(shape)))
    source = sum((index * stride for index, stride in zip(at, view.strides, strict=True)), view.offset)
    strides = tuple(ix.product(shape[axis + 1 :]) for axis in range(len(shape)))
    copy = Store(buffer, ix.ravel(at, shape), Scalars().load(view.buffer, source))
    return View(buffer, 0, strides), Nest(variables, [copy])
