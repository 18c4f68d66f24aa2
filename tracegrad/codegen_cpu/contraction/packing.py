"""Copies a block of B into panels, each with the columns of one tile side by side."""

from __future__ import annotations

from tracegrad.codegen_cpu.gemm.geometry import Geometry, divide
from tracegrad.loops.llvm import I64, PTR, VOID, Module, Reg

_STREAMS = 4  # columns that are read together. More would evict each other when they lie a power of two apart.


def define(module: Module, geometry: Geometry) -> None:
    """Defines `void pack(ptr panels, ptr b, ptr offsets, i64 depth, i64 column_stride, i64 columns)`.

    The last column is repeated to the end of its vector.
    """
    element, lanes, width = geometry.element, geometry.lanes, geometry.panel_columns
    streams = min(_STREAMS, lanes)
    with module.function("pack", VOID, (PTR, PTR, PTR, I64, I64, I64), export=True) as fn:
        panels, b, offsets, depth, stride, columns = fn.args

        def place(column: Reg) -> Reg:
            return panels.offset(divide(column, width) * depth * width + (column & (width - 1)), element)

        def copy(column: Reg, count: int) -> None:
            target, source = place(column), b.offset(column, element)
            with fn.loop(0, depth) as step:
                row = source.offset(fn.load(I64, offsets.offset(step, I64)))
                for first in range(0, count, lanes):
                    vector = fn.load(geometry.vector, row.offset(first, element))
                    fn.store(vector, target.offset(step * width + first, element))

        whole_panels, whole_vectors = (fn.select(stride == 1, columns & -size, 0) for size in (width, lanes))
        with fn.loop(0, whole_panels, width) as column:
            copy(column, width)
        with fn.loop(whole_panels, whole_vectors, lanes) as column:
            copy(column, lanes)
        with fn.loop(whole_vectors, (columns + (lanes - 1)) & -lanes, streams) as column:
            target = place(column)
            sources = [b.offset(fn.minimum(column + i, columns - 1) * stride, element) for i in range(streams)]
            with fn.loop(0, depth) as step:
                offset, vector = fn.load(I64, offsets.offset(step, I64)), fn.const(element.vector(streams), 0)
                for lane, source in enumerate(sources):
                    vector = vector.with_lane(lane, fn.load(element, source.offset(offset)))
                fn.store(vector, target.offset(step * width, element))
