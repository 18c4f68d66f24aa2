"""Copies a block of B into panels, each with the columns of one tile side by side."""

from __future__ import annotations

from tracegrad.codegen_cpu.gemm.geometry import Geometry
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
            return panels.offset((column & -width) * depth + (column & (width - 1)), element)

        whole_vectors = fn.select(stride == 1, columns & -lanes, 0)
        with fn.when(whole_vectors > 0), fn.loop(0, depth) as step:
            row = b.offset(fn.load(I64, offsets.offset(step, I64)))
            with fn.loop(0, whole_vectors, lanes, runs=True) as column:
                vector = fn.load(geometry.vector, row.offset(column, element))
                fn.store(vector, place(column).offset(step * width, element))
        with fn.loop(whole_vectors, (columns + (lanes - 1)) & -lanes, streams) as column:
            target = place(column)
            sources = [b.offset(fn.minimum(column + i, columns - 1) * stride, element) for i in range(streams)]
            with fn.loop(0, depth) as step:
                offset, vector = fn.load(I64, offsets.offset(step, I64)), fn.const(element.vector(streams), 0)
                for lane, source in enumerate(sources):
                    vector = vector.with_lane(lane, fn.load(element, source.offset(offset)))
                fn.store(vector, target.offset(step * width, element))
