"""Emits a whole loop as one kernel, with its state in each thread's registers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from tracegrad.codegen_ptx.body import write_body
from tracegrad.codegen_ptx.frame import Axis, Context, Frame, count, cut_into
from tracegrad.codegen_ptx.lanes import Lanes
from tracegrad.codegen_ptx.plan import MOST_LOOPING_BLOCKS, Launch
from tracegrad.codegen_ptx.reductions import folds
from tracegrad.codegen_ptx.small_loops import MOST_ELEMENTS, UNROLLED, SmallLoop
from tracegrad.loops import index as ix
from tracegrad.loops.addressing import evaluate, memory_type, plus, times
from tracegrad.loops.llvm import I64, U8, Reg
from tracegrad.loops.nest import Nest, size_buffers
from tracegrad.loops.scalars import Buffer
from tracegrad.loops.steps import Branch, Kernel, Repeat, Step, all_steps, buffers

_THREADS = 64  # few, so that some thousand instances still reach every multiprocessor


def write_loop(context: Context, plan: SmallLoop, starts: dict[Buffer, Buffer]) -> Launch:
    """`starts` has copies of the first values of the carries that all threads read and one writes."""
    sizes = [size for nest in plan.nests for size in nest.sizes()]
    outside = list(dict.fromkeys([*buffers(plan.loop), *starts.values(), *_constants(plan)]))
    used = list(dict.fromkeys([*outside, *size_buffers([plan.rows])]))
    threads = 1 if plan.rows == 1 else _THREADS
    frame = Frame(context, used, plan.nests, threads)
    frame.load_sizes(size for size in sizes if size in used)
    fn, writer = frame.fn, _Writer(frame, plan, starts)
    first = frame.as_word(fn.block) * threads + frame.as_word(fn.thread)
    with fn.loop(first, frame.integer(plan.rows), frame.as_word(fn.blocks) * threads) as row:
        if plan.by_steps:
            writer.one_step(plan.loop, row.to(I64))
        else:
            frame.row = row
            writer.repeat(plan.loop)
    return Launch(fn.finish("loop"), used, threads, plan.rows, threads, MOST_LOOPING_BLOCKS)


def _constants(plan: SmallLoop) -> list[Buffer]:
    return [buffer for step in all_steps([plan.loop]) for buffer in buffers(step) if buffer.data is not None]


class _Writer:
    def __init__(self, frame: Frame, plan: SmallLoop, starts: dict[Buffer, Buffer]) -> None:
        self.frame, self.fn, self.plan, self.starts = frame, frame.fn, plan, starts
        self.small = {
            buffer for buffer in plan.own if isinstance(share := plan.share(buffer), int) and share <= MOST_ELEMENTS
        }
        for buffer in filter(self.small.__contains__, plan.own):
            frame.addresses[buffer] = self.fn.stack(
                memory_type(buffer.dtype), max(1, ix.estimate(plan.share(buffer))), 8
            )
        frame.local = dict.fromkeys(plan.by_rows, 1)

    @contextmanager
    def _counting(self, total: int) -> Iterator[Sequence[Reg | int]]:
        """The values to write code for: all of them if they are few, and otherwise a loop's counter."""
        if total <= UNROLLED:
            yield range(total)
        else:
            with self.fn.loop(self.frame.as_word(0), total) as counter:
                yield [counter]

    def _copy(self, target: Reg, source: Reg, like: Buffer) -> None:
        element = memory_type(like.dtype)
        with self._counting(ix.estimate(self.plan.share(like))) as positions:
            for i in positions:
                self.fn.store(self.fn.load(element, source.offset(i, element)), target.offset(i, element))

    def _part(self, address: Reg, like: Buffer) -> Reg:
        """The thread's own row of an array in global memory."""
        start = times(self.frame.row, ix.estimate(self.plan.share(like))) if like in self.plan.by_rows else 0
        return address.offset(start, memory_type(like.dtype))

    def _publish(self, address: Reg, own: Buffer) -> None:
        is_common = self.plan.by_rows and own not in self.plan.by_rows
        with self.fn.when(self.frame.as_word(self.frame.row) == 0) if is_common else nullcontext():
            self._copy(self._part(address, own), self.frame.addresses[own], own)

    def block(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Kernel):
                self.frame.registers = step.registers
                for nest in step.nests:
                    self._nest(nest)
            elif isinstance(step, Branch):
                self._branch(step, 0)
            else:
                assert isinstance(step, Repeat)
                self.repeat(step)

    def _nest(self, nest: Nest) -> None:
        for fold in folds(nest):
            if fold.stores[0].fresh:
                self._nest(fold.filling())
        is_cut = any(buffer in self.plan.by_rows for buffer, _ in nest.accesses())
        axes = cut_into(nest, self.plan.rows) if is_cut else [*map(Axis.of, nest.loops())]
        assert axes is not None
        with self._counting(ix.estimate(count(axes))) as positions:
            for position in positions:
                self.frame.bind(axes, position)
                write_body(Lanes(self.frame), nest)

    def _branch(self, branch: Branch, first: int) -> None:
        if first == len(branch.blocks) - 1:
            self.block(branch.blocks[first])
            return
        chosen = self.fn.load(I64, self.frame.addresses[branch.index]) <= first
        self.fn.choose(chosen, lambda: self.block(branch.blocks[first]), lambda: self._branch(branch, first + 1))

    def _whole_size(self, atom: ix.Atom) -> Reg:
        assert isinstance(atom, ix.Size)
        return self.fn.load(I64, self.frame.addresses[atom.buffer])

    def one_step(self, loop: Repeat, position: Reg) -> None:
        frame, addresses = self.frame, self.frame.addresses

        def row_of(whole: Buffer, row: Buffer) -> Reg:
            size = frame.integer(row.size)
            return frame.element(whole, times(position, size if isinstance(size, int) else size.to(I64)))

        addresses.update({row: row_of(whole, row) for whole, row in loop.reads})
        self.block(loop.body)
        for whole, row in loop.writes:
            if row in self.small:
                self._publish(row_of(whole, row), row)

    def repeat(self, loop: Repeat) -> None:
        fn, addresses, is_outermost = self.fn, self.frame.addresses, loop is self.plan.loop
        for result, current, following, in_place in loop.carries:
            if current not in self.small:
                addresses[current] = addresses[following] = addresses[result]
                continue
            if in_place:
                addresses[following] = addresses[current]
            start = addresses[self.starts.get(result, result)]
            self._copy(addresses[current], self._part(start, current) if is_outermost else start, current)
        # A `while` has the largest length there is, which 32 bits cannot hold.
        length = fn.coerce(evaluate(loop.length, self._whole_size), I64)
        done = fn.variable(I64, 0)
        with fn.forever() as steps:
            step = done.get()
            steps.leave_if(step >= length)
            self.one_step(loop, length - 1 - step if loop.reverse else step)
            for _, current, following, in_place in loop.carries:
                if not in_place:
                    self._copy(addresses[current], addresses[following], current)
            done.set(plus(step, 1))
            if loop.stop:
                steps.leave_if(fn.load(U8, addresses[loop.stop]) != 0)
        for result, current, _, _ in loop.carries:
            if current in self.small and is_outermost:
                self._publish(addresses[result], current)
            elif current in self.small:
                self._copy(addresses[result], addresses[current], current)
        if loop.count:
            with fn.when(self.frame.as_word(self.frame.row) == 0) if is_outermost else nullcontext():
                fn.store(done.get(), addresses[loop.count])
