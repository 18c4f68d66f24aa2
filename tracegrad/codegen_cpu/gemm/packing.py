"""Copies pieces of strided matrices, above all into the aligned and padded rows that the micro-kernels read."""

from __future__ import annotations

from tracegrad.codegen_cpu.gemm.geometry import MATRIX_PARAMETERS, Geometry, Matrix
from tracegrad.loops.llvm import I64, PTR, VOID, Module, Reg

_ROWS_AHEAD = 4  # short rows end before the hardware has begun to prefetch them


def copy(target: Matrix, source: Matrix, rows: Reg, columns: Reg) -> None:
    """Copies at least one element, one by one."""
    rows.fn.call("copy", VOID, *target.arguments, *source.arguments, rows, columns)


def pack(target: Matrix, source: Matrix, rows: Reg, columns: Reg) -> None:
    """Copies at least one element into rows that are padded to whole vectors.

    The padding gets zeros or copies of the last column, never stale values that might be slow to multiply. With cheap
    masks it stops where the next row starts, so the target may also be a contiguous matrix.
    """
    rows.fn.call("pack", VOID, target.address, target.row_stride, *source.arguments, rows, columns)


def pack_scaled(target: Matrix, source: Matrix, rows: Reg, columns: Reg, scale: Reg) -> None:
    """As `pack`, into padded rows. Unless `scale` is null, it points at a number that multiplies each element."""
    rows.fn.call("pack_scaled", VOID, target.address, target.row_stride, *source.arguments, rows, columns, scale)


def _define_pack_scaled(module: Module, geometry: Geometry) -> None:
    element, lanes = geometry.element, geometry.lanes
    with module.function("pack_scaled", VOID, (PTR, I64, *MATRIX_PARAMETERS, I64, I64, PTR)) as fn:
        target, source = Matrix.of_rows(element, *fn.args[:2]), Matrix(element, *fn.args[2:5])
        rows, columns, scale = fn.args[5:]
        is_scattered = source.column_stride != 1
        with fn.when((scale == 0) | is_scattered):
            pack(target, source, rows, columns)
        with fn.when(scale == 0):
            fn.ret()
        source, factor, whole = source.unless(is_scattered, target), fn.load(element, scale), columns & -lanes
        with fn.loop(0, rows, runs=True) as row:

            def multiply(left: Reg, mask: Reg | None = None) -> None:
                values = fn.load(geometry.vector, source.from_row(row).from_column(left).address, mask)
                fn.store(values * factor, target.from_row(row).from_column(left).address)

            with fn.loop(0, whole, lanes) as left:
                fn.prefetch(source.from_row(row + _ROWS_AHEAD).from_column(left).address, locality=2)
                multiply(left)
            with fn.when(whole < columns):
                multiply(whole, geometry.mask(columns - whole))


def define(module: Module, geometry: Geometry) -> None:
    _define_pack_scaled(module, geometry)
    element, lanes = geometry.element, geometry.lanes
    with module.function("copy", VOID, (*MATRIX_PARAMETERS, *MATRIX_PARAMETERS, I64, I64)) as fn:
        target, source = Matrix(element, *fn.args[:3]), Matrix(element, *fn.args[3:6])
        rows, columns = fn.args[6:]
        with fn.loop(0, rows, runs=True) as row:
            old, new = source.from_row(row), target.from_row(row)
            with fn.loop(0, columns, runs=True) as column:
                fn.store(fn.load(element, old.from_column(column).address), new.from_column(column).address)

    with module.function("pack", VOID, (PTR, I64, *MATRIX_PARAMETERS, I64, I64)) as fn:
        target, source = Matrix.of_rows(element, *fn.args[:2]), Matrix(element, *fn.args[2:5])
        rows, columns = fn.args[5:]

        if geometry.machine.has_cheap_masks:
            with fn.when(source.column_stride == 1):
                with fn.loop(0, columns, lanes, runs=True) as left:
                    old, new, mask = source.from_column(left), target.from_column(left), geometry.mask(columns - left)
                    room = _room(geometry, target, left)
                    with fn.loop(0, rows, runs=True) as row:
                        values = fn.load(geometry.vector, old.from_row(row).address, mask)
                        fn.store(values, new.from_row(row).address, room)
                fn.ret()

        with fn.when((source.row_stride == 1) & (rows >= _piece_lanes(geometry))):
            _pack_transposed(geometry, target, source, rows, columns)
            fn.ret()

        last_vector = (columns - 1) & -lanes
        room = _room(geometry, target, last_vector)
        with fn.loop(0, rows, runs=True) as row:
            fn.store(fn.const(geometry.vector, 0), target.from_column(last_vector).from_row(row).address, room)
        copy(target, source, rows, columns)


def _room(geometry: Geometry, target: Matrix, column: Reg) -> Reg | None:
    return geometry.mask(target.row_stride - column) if geometry.machine.has_cheap_masks else None


def _piece_lanes(geometry: Geometry) -> int:
    """Half vectors are joined while they are loaded, which saves a round of shuffles."""
    return max(geometry.machine.vector_bytes // 2, 16) // geometry.element.bytes


def _pack_transposed(geometry: Geometry, target: Matrix, source: Matrix, rows: Reg, columns: Reg) -> None:
    fn, element, lanes, piece = rows.fn, geometry.element, geometry.lanes, _piece_lanes(geometry)
    with fn.loop(0, columns, lanes, runs=True) as left:
        starts, present = [source.from_column(left).address], columns - left
        for column in range(1, lanes):
            starts.append(starts[-1].offset(fn.select(present > column, source.column_stride, 0), element))
        room = _room(geometry, target, left)
        with fn.loop(0, rows, piece, runs=True) as step:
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
