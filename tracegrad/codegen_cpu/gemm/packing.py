"""Copies a narrow piece of any strided matrix into rows that are adjacent, aligned and padded to whole vectors."""

from __future__ import annotations

from tracegrad.codegen_cpu.gemm.geometry import MATRIX_PARAMETERS, Geometry, Matrix
from tracegrad.loops.llvm import I64, PTR, VOID, Module, Reg

_PARAMETERS = (PTR, I64, *MATRIX_PARAMETERS, I64, I64)


def define(module: Module, geometry: Geometry) -> None:
    """Defines `void pack(ptr target, i64 target_row, matrix source, i64 rows, i64 columns)`, for positive sizes.

    The padding gets zeros or copies of the last column, never stale values that might be slow to multiply.
    """
    element, lanes = geometry.element, geometry.lanes
    piece = max(geometry.machine.vector_bytes // 2, 16) // element.bytes
    with module.function("pack", VOID, _PARAMETERS) as fn:
        target = Matrix(element, fn.args[0], fn.args[1], fn.const(I64, 1))
        source = Matrix(element, *fn.args[2:5])
        rows, columns = fn.args[5:]

        has_whole_vectors = columns % lanes == 0
        with fn.when((source.column_stride == 1) & (has_whole_vectors | geometry.machine.has_cheap_masks)):
            last = (columns - 1) & -lanes
            mask = geometry.mask(columns - last) if geometry.machine.has_cheap_masks else None
            with fn.loop(0, rows, runs=True) as row:
                old, new = source.from_row(row).address, target.from_row(row).address
                with fn.loop(0, last, lanes) as column:
                    fn.store(fn.load(geometry.vector, old.offset(column, element)), new.offset(column, element))
                fn.store(fn.load(geometry.vector, old.offset(last, element), mask), new.offset(last, element))
            fn.ret()

        with fn.when((source.row_stride == 1) & (rows >= piece)):
            with fn.loop(0, columns, lanes, runs=True) as left:
                starts = [source.from_column(fn.intrinsic("smin", left + i, columns - 1)).address for i in range(lanes)]
                with fn.loop(0, rows, piece, runs=True) as step:
                    top = fn.intrinsic("smin", step, rows - piece)  # the last step overlaps the one before
                    pieces = [fn.load(element.vector(piece), start.offset(top, element)) for start in starts]
                    corner = target.from_row(top).from_column(left)
                    for row_number, values in enumerate(_transpose(pieces)):
                        fn.store(values, corner.from_row(row_number).address)
            fn.ret()

        with fn.loop(0, rows, runs=True) as row:
            old_row, new_row = source.from_row(row), target.from_row(row)
            fn.store(fn.const(geometry.vector, 0), new_row.from_column((columns - 1) & -lanes).address)
            with fn.loop(0, columns, runs=True) as column:
                fn.store(fn.load(element, old_row.from_column(column).address), new_row.from_column(column).address)


def _transpose(pieces: list[Reg]) -> list[Reg]:
    """Gives, for each lane of the pieces, the vector of that lane from every piece.

    Pieces of half a vector are first joined in pairs, which the loads do for free and which saves a round of shuffles.
    """
    size, lanes = pieces[0].ty.lanes, len(pieces)
    vectors = pieces if size == lanes else [pieces[i].shuffle(range(lanes), pieces[i + size]) for i in range(size)]
    half = size // 2
    low = [start + i + side for start in range(0, lanes, size) for i in range(half) for side in (0, lanes)]
    high = [pick + half for pick in low]
    for _ in range(half.bit_length()):
        vectors = [vectors[i].shuffle(picks, vectors[i + half]) for i in range(half) for picks in (low, high)]
    return vectors
