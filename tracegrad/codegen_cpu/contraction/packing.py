"""Copies a block of B into panels, each with the columns of one tile side by side."""

from __future__ import annotations

from tracegrad.codegen_cpu.gemm.geometry import Geometry
from tracegrad.loops.llvm import I64, PTR, VOID, Module

_STREAMS = 4  # columns that are read together. More would evict each other when they lie a power of two apart.


def define(module: Module, geometry: Geometry) -> None:
    """Defines `void pack(ptr panels, ptr b, ptr offsets, i64 depth, i64 column_stride, i64 columns)`.

    The last column is repeated to the end of its vector.
    """
    element, lanes, width = geometry.element, geometry.lanes, geometry.panel_columns
    streams = min(_STREAMS, lanes)
    with module.function("pack", VOID, (PTR, PTR, PTR, I64, I64, I64), export=True) as fn:
        panels, b, offsets, depth, stride, columns = fn.args

        adjacent = fn.select(stride == 1, columns & -width, 0)
        with fn.loop(0, adjacent, width, opaque=True) as column:
            target, source = panels.offset(column * depth, element), b.offset(column, element)
            with fn.loop(0, depth) as step:
                row = source.offset(fn.load(I64, offsets.offset(step, I64)))
                for first in range(0, width, lanes):
                    vector = fn.load(geometry.vector, row.offset(first, element))
                    fn.store(vector, target.offset(step * width + first, element))
        with fn.loop(adjacent, (columns + (lanes - 1)) & -lanes, streams, opaque=True) as column:
            target = panels.offset((column & -width) * depth + (column & (width - 1)), element)
            sources = [b.offset(fn.minimum(column + i, columns - 1) * stride, element) for i in range(streams)]
            with fn.loop(0, depth) as step:
                offset, vector = fn.load(I64, offsets.offset(step, I64)), fn.const(element.vector(streams), 0)
                for lane, source in enumerate(sources):
                    vector = vector.with_lane(lane, fn.load(element, source.offset(offset)))
                fn.store(vector, target.offset(step * width, element))
