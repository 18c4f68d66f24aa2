"""Copies pieces of strided matrices, above all into the aligned and padded rows that the micro-kernels read."""

from __future__ import annotations

from tracegrad.codegen_cpu.gemm.geometry import MATRIX_PARAMETERS, Geometry, Matrix
from tracegrad.codegen_cpu.gemm.helpers import Helper
from tracegrad.loops.llvm import I64, PTR, UNOPTIMIZED, VOID, Module, Reg

_ROWS_AHEAD = 4  # short rows end before the hardware has begun to prefetch them


def copy(target: Matrix, source: Matrix, rows: Reg, columns: Reg) -> None:
    """Copies at least one element, one by one, into adjacent columns."""
    rows.fn.call(
        Helper.COPY.function(rows.fn), VOID, target.address, target.row_stride, *source.arguments, rows, columns
    )


def pack(target: Matrix, source: Matrix, rows: Reg, columns: Reg, scale: Reg | int = 0) -> None:
    """Copies at least one element into rows that are padded to whole vectors.

    The padding gets zeros or copies of the last column, never stale values that might be slow to multiply. With cheap
    masks it stops where the next row starts, so the target may also be a contiguous matrix. Unless `scale` is null, it
    points at a number that multiplies each element.
    """
    fn, matrices = rows.fn, (target.address, target.row_stride, *source.arguments)
    fn.call(Helper.PACK.function(fn), VOID, *matrices, rows, columns, fn.coerce(scale, PTR))


def define(module: Module, geometry: Geometry) -> None:
    element, parameters = geometry.element, (PTR, I64, *MATRIX_PARAMETERS, I64, I64)
    with module.function("copy", VOID, parameters) as fn:
        target, source = Matrix.of_rows(element, *fn.args[:2]), Matrix(element, *fn.args[2:5])
        rows, columns = fn.args[5:]
        with fn.loop(0, rows, runs=True, opaque=True) as row:
            old, new = source.from_row(row), target.from_row(row).address
            with fn.loop(0, columns, runs=True, opaque=True) as column:
                fn.store(fn.load(element, old.from_column(column).address), new.offset(column, element))

    with module.function("pack_rows", VOID, (*parameters, element)) as fn:
        target, source = Matrix.of_rows(element, *fn.args[:2]), Matrix(element, *fn.args[2:5])
        _pack_rows(geometry, target, source, *fn.args[5:])

    with module.function("pack_transposed", VOID, parameters) as fn:
        target, source = Matrix.of_rows(element, *fn.args[:2]), Matrix(element, *fn.args[2:5])
        _pack_transposed(geometry, target, source, *fn.args[5:])

    with module.function("pack", VOID, (*parameters, PTR)) as fn:
        fn.attributes = UNOPTIMIZED
        target, source = Matrix.of_rows(element, *fn.args[:2]), Matrix(element, *fn.args[2:5])
        rows, columns, scale = fn.args[5:]
        is_scattered = source.column_stride != 1
        with fn.when(is_scattered):
            fn.choose(
                (source.row_stride == 1) & (rows >= _piece_lanes(geometry)),
                lambda: fn.call("pack_transposed", VOID, *fn.args[:-1]),
                lambda: _pack_one_by_one(geometry, target, source, rows, columns),
            )
            with fn.when(scale == 0):
                fn.ret()
        factor = fn.load(element, fn.select(scale == 0, fn.variable(element, 1).address, scale))
        source = source.unless(is_scattered, target)
        fn.call("pack_rows", VOID, target.address, target.row_stride, *source.arguments, rows, columns, factor)


def _pack_one_by_one(geometry: Geometry, target: Matrix, source: Matrix, rows: Reg, columns: Reg) -> None:
    fn, last_vector = rows.fn, (columns - 1) & -geometry.lanes
    room, padding = _room(geometry, target, last_vector), target.from_column(last_vector)
    with fn.loop(0, rows, runs=True, opaque=True) as row:
        fn.store(fn.const(geometry.vector, 0), padding.from_row(row).address, room)
    copy(target, source, rows, columns)


def _pack_rows(geometry: Geometry, target: Matrix, source: Matrix, rows: Reg, columns: Reg, factor: Reg) -> None:
    fn, element, whole = rows.fn, geometry.element, columns & -geometry.lanes
    mask, room, factor = geometry.mask(columns - whole), _room(geometry, target, whole), factor.splat(geometry.lanes)
    with fn.loop(0, rows, runs=True, opaque=True) as row:
        old, new = source.from_row(row).address, target.from_row(row).address
        ahead = old.offset(_ROWS_AHEAD * source.row_stride, element)
        with fn.loop(0, whole, geometry.lanes, opaque=True) as left:
            fn.prefetch(ahead.offset(left, element), locality=2)
            fn.store(fn.load(geometry.vector, old.offset(left, element)) * factor, new.offset(left, element))
        with fn.when(whole < columns):
            fn.store(
                fn.load(geometry.vector, old.offset(whole, element), mask) * factor, new.offset(whole, element), room
            )


def _room(geometry: Geometry, target: Matrix, column: Reg) -> Reg | None:
    return geometry.mask(target.row_stride - column) if geometry.machine.has_cheap_masks else None


def _piece_lanes(geometry: Geometry) -> int:
    """Half vectors are joined while they are loaded, which saves a round of shuffles."""
    return max(geometry.machine.vector_bytes // 2, 16) // geometry.element.bytes


def _pack_transposed(geometry: Geometry, target: Matrix, source: Matrix, rows: Reg, columns: Reg) -> None:
    fn, element, lanes, piece = rows.fn, geometry.element, geometry.lanes, _piece_lanes(geometry)
    with fn.loop(0, columns, lanes, runs=True, opaque=True) as left:
        starts, present = [source.from_column(left).address], columns - left
        for column in range(1, lanes):
            starts.append(starts[-1].offset(fn.select(present > column, source.column_stride, 0), element))
        room = _room(geometry, target, left)
        with fn.loop(0, rows, piece, runs=True, opaque=True) as step:
            top = fn.minimum(step, rows - piece)  # the last step overlaps the one before
            pieces = [fn.load(element.vector(piece), start.offset(top, element)) for start in starts]
            row = target.from_row(top).from_column(left)
            for values in _transpose(pieces):
                fn.store(values, row.address, room)
                row = row.from_row(1)


def _transpose(pieces: list[Reg]) -> list[Reg]:
    """Gives, for each lane of the pieces, the vector of that lane from every piece."""
    size, lanes = pieces[0].ty.lanes, len(pieces)
    vectors = pieces if size == lanes else [pieces[i].shuffle(range(lanes), pieces[i + size]) for i in range(size)]
    half = size // 2
    low = [start + i + side for start in range(0, lanes, size) for i in range(half) for side in (0, lanes)]
    high = [pick + half for pick in low]
    for _ in range(half.bit_length()):
        vectors = [vectors[i].shuffle(picks, vectors[i + half]) for i in range(half) for picks in (low, high)]
    return vectors
