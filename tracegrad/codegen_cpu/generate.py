"""Writes a graph's one native function, which gives buffers their memory and runs the steps in order."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tracegrad.codegen_cpu.abi import PROGRAM_PARAMETERS, Context, Status
from tracegrad.codegen_cpu.frame import evaluate, memory_type
from tracegrad.codegen_cpu.kernels import write_epilogue, write_kernel
from tracegrad.codegen_cpu.machine import Machine
from tracegrad.codegen_cpu.program import ENTRY_SYMBOL, Program
from tracegrad.codegen_cpu.schedule import Schedule, schedule
from tracegrad.ir import Graph, Node
from tracegrad.loops import index as ix
from tracegrad.loops.costs import WORK_PER_NANOSECOND
from tracegrad.loops.index import Atom, Integer
from tracegrad.loops.llvm import I32, I64, PTR, UNOPTIMIZED, VOID, Function, Reg, Variable
from tracegrad.loops.lower import lower
from tracegrad.loops.memory import Arena
from tracegrad.loops.nest import Check, size_buffers
from tracegrad.loops.scalars import Buffer
from tracegrad.loops.steps import Branch, HostCall, Kernel, LoopProgram, Product, Step, buffers

_LONGEST = 2**62


def generate(graph: Graph, machine: Machine) -> Program:
    """The graph must have been through `runtime.pipeline.optimize`."""
    loops, module = lower(graph), machine.module()
    with module.function(ENTRY_SYMBOL, I32, PROGRAM_PARAMETERS, export=True) as fn:
        fn.attributes = UNOPTIMIZED  # it only makes calls
        writer = _ProgramWriter(fn, machine, loops)
        writer.write()
    return Program(
        module,
        inputs=[value.type for value in graph.inputs],
        constants=[buffer.data for buffer in loops.constants if buffer.data is not None],
        outputs=[value.type for value in graph.outputs],
        arena_bytes=min(writer.arena.size, _LONGEST),
        nanoseconds=min(writer.work // WORK_PER_NANOSECOND, _LONGEST),
        checks=writer.checks,
        host_calls=writer.host_calls,
    )


class _ProgramWriter:
    def __init__(self, fn: Function, machine: Machine, loops: LoopProgram) -> None:
        self.fn, self.machine, self.loops = fn, machine, loops
        self.context, self.slots, self.arena_address = fn.args
        self.arena = Arena()
        self.work = 0
        self.checks: list[Node] = []
        self.host_calls: list[Node] = []
        first_output = len(loops.inputs) + len(loops.constants)
        self._output_slots = list(enumerate(zip(loops.outputs, loops.output_shapes, strict=True), first_output))
        # Where each buffer is: in a slot of the caller's, at an offset in the arena, or allocated at run time.
        self._slot = {buffer: slot for slot, buffer in enumerate([*loops.inputs, *loops.constants])}
        self._slot |= {buffer: slot for slot, (buffer, shape) in self._output_slots if not size_buffers(shape)}
        self._offset: dict[Buffer, int] = {}
        self._allocated: dict[Buffer, Variable] = {}

    def write(self) -> None:
        sized = [(slot, buffer, shape) for slot, (buffer, shape) in self._output_slots if buffer not in self._slot]
        kept = [needed for _, buffer, shape in sized for needed in (*size_buffers(shape), buffer)]
        self._block(self.loops.steps, kept)
        for slot, buffer, shape in sized:
            self._place([buffer])  # an empty output has no step
            self._put_words(self._slot_address(slot), [self._address(buffer), *map(self._integer, shape)])
        self.fn.ret(Status.OK)

    # Memory

    def _block(self, steps: Sequence[Step], kept: Iterable[Buffer] = ()) -> None:
        planned = [part for step in steps for part in (schedule(step) if isinstance(step, Kernel) else [step])]
        needs = [buffers(step.kernel if isinstance(step, Schedule) else step) for step in planned]
        last_need = {buffer: i for i, needed in enumerate(needs) for buffer in needed}
        for buffer in (*self._slot, *self._offset, *self._allocated, *kept):
            last_need.pop(buffer, None)
        for i, (step, needed) in enumerate(zip(planned, needs, strict=True)):
            self._place(needed)
            if isinstance(step, Schedule):
                self._kernel(step, needed)
            elif isinstance(step, Product):
                self._product(step)
            elif isinstance(step, Branch):
                self._branch(step, 0)
            else:
                self._host_call(step)
            self._release(buffer for buffer in needed if last_need.get(buffer) == i)

    def _place(self, needed: Iterable[Buffer]) -> None:
        fn = self.fn
        for buffer in needed:
            if buffer in self._slot or buffer in self._offset or buffer in self._allocated:
                continue
            if isinstance(buffer.bytes, int):
                self._offset[buffer] = self.arena.allocate(buffer.bytes)
                continue
            memory = fn.call("tg_allocate", PTR, self.context, self._checked_bytes(buffer))
            with fn.when(memory == 0, unlikely=True):
                fn.ret(Status.OUT_OF_MEMORY)
            self._allocated[buffer] = fn.variable(PTR, memory)

    def _checked_bytes(self, buffer: Buffer) -> Reg:
        """The size in bytes; or, for impossible dimensions, -1, which the allocator refuses."""
        fn = self.fn
        total, possible = fn.const(I64, buffer.dtype.itemsize), fn.const(I64, 0) == 0
        for dim in (fn.coerce(self._integer(dim), I64) for dim in buffer.shape):
            possible = possible & (dim >= 0) & (dim <= _LONGEST // fn.maximum(total, 1))
            total = total * dim
        return fn.select(possible, total, -1)

    def _release(self, dead: Iterable[Buffer]) -> None:
        for buffer in dead:
            if buffer in self._offset:
                self.arena.release(self._offset.pop(buffer))
            else:
                self.fn.call("tg_free", VOID, self.context, self._allocated.pop(buffer).get())

    def _slot_address(self, slot: int) -> Reg:
        return self.fn.load(PTR, self.slots.offset(slot, PTR))

    def _address(self, buffer: Buffer, offset: Integer = 0) -> Reg:
        if buffer in self._slot:
            base = self._slot_address(self._slot[buffer])
        elif buffer in self._offset:
            base = self.arena_address.offset(min(self._offset[buffer], _LONGEST))
        else:
            base = self._allocated[buffer].get()
        return base.offset(self._integer(offset), memory_type(buffer.dtype))

    def _size(self, atom: Atom) -> Reg:
        assert isinstance(atom, ix.Size)
        return self.fn.load(I64, self._address(atom.buffer))

    def _integer(self, x: Integer) -> Reg | int:
        return evaluate(x, self._size)

    # Calls

    def _put_words(self, record: Reg, words: Sequence[Reg | int]) -> Reg:
        for i, word in enumerate(words):
            self.fn.store(word if isinstance(word, Reg) else self.fn.const(I64, word), record.offset(i, I64))
        return record

    def _record(self, words: Sequence[Reg | int]) -> Reg:
        return self._put_words(self.fn.stack(I64, max(1, len(words)), align=8), words)

    def _return_on_failure(self, status: Reg) -> None:
        with self.fn.when(status != Status.OK, unlikely=True):
            self.fn.ret(status)

    def _kernel(self, plan: Schedule, arguments: Sequence[Buffer]) -> None:
        fn, nests = self.fn, plan.kernel.nests
        name = write_kernel(fn.module, self.machine, plan, arguments, self.checks)
        record = self._record([self._address(buffer) for buffer in arguments])
        work: Integer = sum(nest.work for nest in nests)
        self.work += ix.estimate(work)
        if plan.tasks > 1:
            time = self._integer(min(work, _LONGEST) if isinstance(work, int) else work) // WORK_PER_NANOSECOND
            counts = (fn.coerce(count, I64) for count in (plan.tasks, time))
            self._return_on_failure(fn.call("tg_parallel", I32, self.context, fn.symbol(name), record, *counts))
            return
        status = fn.call(name, I32, self.context, record, fn.const(I64, 0))
        if any(isinstance(statement, Check) for nest in nests for statement in nest.statements):
            self._return_on_failure(status)

    def _product(self, product: Product) -> None:
        fn, a, b, result = self.fn, product.a, product.b, product.lodged_in or product.result
        *batches, m, n = product.shape
        epilogue: list[Reg | int] = [0, 0]
        if product.epilogue.nests:
            arguments = buffers(product.epilogue)
            name = write_epilogue(fn.module, self.machine, product.epilogue, arguments, self.checks)
            addresses = [self._address(result if buffer is product.result else buffer) for buffer in arguments]
            epilogue = [fn.symbol(name), self._record(addresses)]
        # In the order of `gemm.problem.Problem`.
        words = [self._integer(size) for size in (m, n, product.depth)]
        for view in (a, b):
            words += [self._address(view.buffer, view.offset), *map(self._integer, view.strides[-2:])]
        words += [self._address(result), *epilogue, 0, len(batches)]
        words += [self._integer(x) for axis in zip(batches, a.strides, b.strides, strict=False) for x in axis]
        self.work += ix.estimate(product.result.bytes * product.depth)
        self._return_on_failure(
            fn.call(f"tg_gemm_f{8 * result.dtype.itemsize}", I32, self.context, self._record(words))
        )

    def _branch(self, branch: Branch, first: int) -> None:
        if first == len(branch.blocks) - 1:
            self._block(branch.blocks[first])
            return
        chosen = self.fn.load(I64, self._address(branch.index)) <= first
        self.fn.choose(chosen, lambda: self._block(branch.blocks[first]), lambda: self._branch(branch, first + 1))

    def _host_call(self, call: HostCall) -> None:
        fn = self.fn
        words: list[Reg | int] = []
        for buffer, shape in zip(call.operands, call.shapes, strict=True):
            words += [self._address(buffer), *map(self._integer, shape)]
        record = self._record([*words, *map(self._address, call.results)])
        table = fn.load(PTR, Context.HOST_FUNCTIONS.address(self.context))
        function = fn.load(PTR, table.offset(len(self.host_calls), PTR))
        self.host_calls.append(call.node)
        self._return_on_failure(fn.call(function, I32, self.context, record))
