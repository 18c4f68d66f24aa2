"""An elementwise nest that reads across the grain of memory goes tile by tile, turning each in shared memory."""

from __future__ import annotations

from typing import NamedTuple

from tracegrad.codegen_ptx.body import write_body
from tracegrad.codegen_ptx.frame import Axis, Context, Frame, count
from tracegrad.codegen_ptx.lanes import Lanes
from tracegrad.codegen_ptx.plan import MOST_LOOPING_BLOCKS, Launch
from tracegrad.ir.dtypes import BOOL
from tracegrad.loops import index as ix
from tracegrad.loops.addressing import divmod_unsigned, memory_type
from tracegrad.loops.llvm import Reg
from tracegrad.loops.nest import Loop, Nest
from tracegrad.loops.scalars import Buffer, Load
from tracegrad.loops.steps import Kernel, buffers

_SIDE = 32
_PITCH = _SIDE + 1  # so that a column's elements lie in different banks
_THREADS = 256
_MOST_TURNED = 4


class Transposition(NamedTuple):
    nest: Nest
    down: Loop  # along which the `turned` loads are contiguous
    turned: list[Load]


def transposition(nest: Nest) -> Transposition | None:
    loops = [loop for loop in nest.loops() if ix.estimate(loop.extent) >= _SIDE // 2]
    is_plain = len(nest.stores) == len(nest.statements) and not any(store.combine for store in nest.stores)
    if len(loops) < 2 or loops[-1] != nest.loops()[-1] or not is_plain or nest.carried():
        return None
    candidates = [x for x in nest.loads if x.guard is None and ix.is_affine(x.index)]
    strided = [x for x in candidates if abs(ix.estimate(loops[-1].stride(x.index) or 0)) > 4]
    options = (Transposition(nest, down, [x for x in strided if down.stride(x.index) == 1]) for down in loops[:-1])
    best = max(options, key=lambda option: len(option.turned))
    return best._replace(turned=best.turned[:_MOST_TURNED]) if best.turned else None


def write_transposition(context: Context, plan: Transposition, registers: set[Buffer]) -> Launch:
    nest, down, across = plan.nest, Axis.of(plan.down), Axis.of(plan.nest.loops()[-1])
    outer = [Axis.of(loop) for loop in nest.loops()[:-1] if loop != plan.down]
    used = buffers(Kernel([nest], private=registers))
    frame = Frame(context, used, [nest], _THREADS)
    fn, frame.registers = frame.fn, registers
    frame.load_sizes(nest.sizes())
    boards = {load: fn.shared(memory_type(load.dtype), _SIDE * _PITCH) for load in plan.turned}
    height, width = (frame.integer(axis.extent) for axis in (down, across))
    tiles_down, tiles_across = ((side + (_SIDE - 1)) // _SIDE for side in (height, width))
    thread = frame.as_word(fn.thread)
    near, fars = thread & (_SIDE - 1), [(thread >> 5) + step for step in range(0, _SIDE, _THREADS // _SIDE)]

    def place(load: Load, row: Reg, column: Reg) -> Reg:
        return boards[load].offset(column * _PITCH + row, memory_type(load.dtype))

    def is_inside(row: Reg, column: Reg) -> Reg:
        frame.bind([down], top + row)
        frame.bind([across], left + column)
        return (top + row < height) & (left + column < width)

    tiles = frame.integer(count(outer)) * tiles_down * tiles_across
    with fn.loop(frame.as_word(fn.block), tiles, frame.as_word(fn.blocks)) as tile:
        rest, left = divmod_unsigned(tile, tiles_across)
        rest, top = divmod_unsigned(rest, tiles_down)
        top, left = frame.as_word(top) * _SIDE, frame.as_word(left) * _SIDE
        frame.bind(outer, rest)
        for far in fars:
            with fn.when(is_inside(near, far)):
                for load in plan.turned:
                    value = fn.load(memory_type(load.dtype), Lanes(frame).address(load.buffer, load.index))
                    fn.store(value, place(load, near, far))
        fn.barrier()
        with fn.loop(frame.as_word(thread >> 5), _SIDE, _THREADS // _SIDE) as far, fn.when(is_inside(far, near)):
            scope = Lanes(frame)
            for load in plan.turned:
                value = fn.load(memory_type(load.dtype), place(load, far, near))
                scope.give(load, value != 0 if load.dtype == BOOL else value)
            write_body(scope, nest)
        fn.barrier()
    return Launch(fn.finish(), used, _THREADS, nest.elements, _SIDE * _SIDE, MOST_LOOPING_BLOCKS)
