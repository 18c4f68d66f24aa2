"""Writes a graph's one native function, which runs the steps in order."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from tracegrad import ops
from tracegrad.codegen_cpu import contraction, following, fourier, gemm
from tracegrad.codegen_cpu.abi import EPILOGUE_PARAMETERS, PROGRAM_PARAMETERS, Context, Status
from tracegrad.codegen_cpu.forecast import foreseen_outputs, is_foreseen, write_forecast
from tracegrad.codegen_cpu.frame import Frame, Target
from tracegrad.codegen_cpu.kernels import write_epilogue, write_kernel, write_task
from tracegrad.codegen_cpu.lanes import Lanes
from tracegrad.codegen_cpu.machine import Machine
from tracegrad.codegen_cpu.placement import LARGEST, Placement
from tracegrad.codegen_cpu.program import ENTRY_SYMBOL, Program
from tracegrad.codegen_cpu.repeat import write_repeat
from tracegrad.codegen_cpu.schedule import Schedule, schedule
from tracegrad.errors import GuardFailed
from tracegrad.ir import Graph, Node
from tracegrad.ir.dtypes import short_name
from tracegrad.loops import index as ix
from tracegrad.loops.costs import WORK_PER_NANOSECOND
from tracegrad.loops.in_place import only_copies, overwritable
from tracegrad.loops.index import Integer
from tracegrad.loops.llvm import I32, I64, PTR, UNOPTIMIZED, Function, Reg
from tracegrad.loops.lower import lower
from tracegrad.loops.nest import Check, size_buffers
from tracegrad.loops.scalars import Buffer
from tracegrad.loops.steps import (
    Branch,
    Contraction,
    HostCall,
    Kernel,
    LoopProgram,
    Product,
    Repeat,
    Step,
    View,
    all_steps,
    buffers,
)
from tracegrad.passes.running import DEFAULTS, CompileOptions

# In a loop, a kernel with no more elements than this is written into the loop itself, and shares its registers.
_MOST_INLINE_ELEMENTS = 1024
_WORK_PER_STEP = 2 * WORK_PER_NANOSECOND
_WORK_PER_SORTED_ELEMENT = 4 * WORK_PER_NANOSECOND
_UNKNOWN_STEPS = 1 << 24  # enough that the caller treats the call as a long one


def generate(graph: Graph, machine: Machine, options: CompileOptions = DEFAULTS) -> Program:
    """The graph must have been through `runtime.pipeline.optimize`."""
    loops, module = lower(graph, options), machine.module()
    with module.function(ENTRY_SYMBOL, I32, PROGRAM_PARAMETERS, export=True) as fn:
        if not any(isinstance(step, Repeat) for step in all_steps(loops.steps)):
            fn.attributes = UNOPTIMIZED  # it only makes calls
        writer = _ProgramWriter(fn, machine, loops)
        writer.write()
    if loops.foreseen:
        write_forecast(module, writer.target, loops, writer.work)
    return Program(
        module,
        inputs=[value.type for value in graph.inputs],
        constants=[buffer.data for buffer in loops.constants if buffer.data is not None],
        outputs=[value.type for value in graph.outputs],
        arena_bytes=min(writer.memory.arena.size, LARGEST),
        nanoseconds=_nanoseconds(writer.work),
        checks=writer.target.checks,
        host_calls=writer.host_calls,
        overwritable=[(old, new) for old, new, _ in writer.overwritable],
        foreseen=foreseen_outputs(loops) if loops.foreseen else None,
        nanoseconds_to_miss=_nanoseconds(writer.work_to_last_guard),
    )


def _nanoseconds(work: Integer) -> int:
    return min(ix.estimate(work) // WORK_PER_NANOSECOND, LARGEST)


def _parts(step: Step) -> list[tuple[Step | None, list[Schedule]]]:
    """What runs in turn: a step with the schedules of its followers, or one schedule alone."""
    if isinstance(step, Kernel):
        return [(None, [plan]) for plan in schedule(step)]
    followers = [schedule(kernel) for kernel, _ in step.followers] if isinstance(step, Product) else []
    return [(step, [plans[0] for plans in followers]), *((None, [fold]) for plans in followers for fold in plans[1:])]


def _needs(step: Step | None, *plans: Schedule) -> list[Buffer]:
    scheduled = (buffer for plan in plans for buffer in (*plan.cuts, *buffers(plan.kernel)))
    return list(dict.fromkeys([*(buffers(step) if step else ()), *scheduled]))


class _ProgramWriter:
    def __init__(self, fn: Function, machine: Machine, loops: LoopProgram) -> None:
        self.fn, self.context, self.loops = fn, fn.args[0], loops
        self.target = Target(machine, checks=[])
        self.work: Integer = 0
        self.work_to_last_guard: Integer = 0
        self.host_calls: list[Node] = []
        self.overwritable = overwritable(loops)
        self._packed: dict[Product, Buffer] = {}
        first_output = len(loops.inputs) + len(loops.constants)
        self._outputs = list(enumerate(zip(loops.outputs, loops.output_shapes, strict=True), first_output))
        slots = {buffer: slot for slot, buffer in enumerate([*loops.inputs, *loops.constants])}
        slots |= {buffer: slot for slot, (buffer, shape) in self._outputs if not size_buffers(shape)}
        given = {loops.outputs[i]: first_output + i for i in foreseen_outputs(loops)}
        self.memory = Placement(fn, slots, given)

    def write(self) -> None:
        memory = self.memory
        sized = [(slot, buffer, shape) for slot, (buffer, shape) in self._outputs if buffer not in memory]
        self._block(self.loops.steps, kept=[x for _, buffer, shape in sized for x in (*size_buffers(shape), buffer)])
        for slot, buffer, shape in sized:
            memory.place([buffer])  # an empty output has no step
            self._put_words(memory.slot(slot), [memory.address(buffer), *map(memory.integer, shape)])
        self.fn.ret(Status.OK)

    def _block(self, steps: Sequence[Step], kept: Iterable[Buffer] = ()) -> None:
        planned = [(step, *part) for step in steps for part in _parts(step)]
        needs = [_needs(part, *plans) for _, part, plans in planned]
        last_need = {buffer: i for i, needed in enumerate(needs) for buffer in needed if buffer not in self.memory}
        for buffer in kept:
            last_need.pop(buffer, None)
        for i, ((step, part, plans), needed) in enumerate(zip(planned, needs, strict=True)):
            growing = {y.whole for y in part.writes} if isinstance(part, Repeat) and part.stop else set()
            checks = len(self.target.checks)
            for plan in (plan for plan in plans if plan.cuts):
                self._decide_cuts(plan)
            self.memory.place((buffer for buffer in needed if buffer not in growing), self.target.repeated)
            if part is None:
                self._commit_if_overwriting(step)
                with self._unless_copying_onto_itself(step):
                    self._kernel(plans[0], needed)
            elif isinstance(part, Product):
                self._product(part, plans)
            elif isinstance(part, Branch):
                self._branch(part, 0)
            elif isinstance(part, Repeat):
                self._repeat(part)
            else:
                assert isinstance(part, HostCall)
                self._call(part)
            if any(node.params["error"] is GuardFailed for node in self.target.checks[checks:]):
                self.work_to_last_guard = self.work
            self.memory.release(buffer for buffer in needed if last_need.get(buffer) == i)

    def _decide_cuts(self, plan: Schedule) -> None:
        self.memory.place(plan.cuts, in_registers=True)
        for buffer, number in zip(plan.cuts, plan.demand.cuts(self.memory.measure), strict=True):
            self._put_words(self.memory.address(buffer), [number])

    def _commit_if_overwriting(self, step: Step) -> None:
        """Once an input is being overwritten, the call must run to its end."""
        for old, new, first_writer in self.overwritable:
            if first_writer is step:
                address = self.memory.address
                with self.fn.when(address(self.loops.inputs[old]) == address(self.loops.outputs[new])):
                    Context.INTERRUPT.store(self.context, 0)

    def _unless_copying_onto_itself(self, step: Step) -> AbstractContextManager[None]:
        """So that writing a few rows of a shared variable or a donated argument costs those rows."""
        for i, j, first_writer in self.overwritable:
            old, new = self.loops.inputs[i], self.loops.outputs[j]
            if first_writer is step and only_copies(step, old, new):
                return self.fn.when(self.memory.address(old) != self.memory.address(new))
        return nullcontext()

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
        addresses = {buffer: self.memory.address(buffer) for buffer in arguments}
        work: Integer = sum(nest.work for nest in nests)
        self.work += work
        is_tiny = plan.tasks == 1 and sum(ix.estimate(nest.elements) for nest in nests) <= _MOST_INLINE_ELEMENTS
        if not nests or (self.target.repeated and is_tiny):
            write_task(Frame(fn, self.target, addresses), plan, fn.const(I64, 0))
            return
        name, record = write_kernel(fn.module, self.target, plan, arguments), self._record([*addresses.values()])
        if plan.tasks != 1:
            time = self.memory.measure(work) // WORK_PER_NANOSECOND
            counts = (fn.coerce(count, I64) for count in (self.memory.integer(plan.tasks), time))
            self._return_on_failure(fn.call("tg_parallel", I32, self.context, fn.symbol(name), record, *counts))
            return
        status = fn.call(name, I32, self.context, record, fn.const(I64, 0))
        allocates = not isinstance(work, int)
        if allocates or any(isinstance(statement, Check) for nest in nests for statement in nest.statements):
            self._return_on_failure(status)

    def _product(self, product: Product, followers: Sequence[Schedule]) -> None:
        fn, address, integer = self.fn, self.memory.address, self.memory.integer
        a, b, result = product.a, product.b, product.lodged_in or product.result
        epilogue: list[Reg | int] = [0, 0]
        if product.epilogue.nests:
            arguments = buffers(product.epilogue)
            name = write_epilogue(fn.module, self.target, product.epilogue, arguments)
            epilogue = [
                fn.symbol(name),
                self._record([address(result if x is product.result else x) for x in arguments]),
            ]
        records = []
        for plan, (_, parts) in zip(followers, product.followers, strict=True):
            if plan.tasks != 1:
                records.append(self._follow(product, plan, parts, epilogue))
                epilogue = [fn.symbol(following.BLOCK), records[-1]]
        places = [address(a.buffer, a.offset), address(b.buffer, b.offset), address(result), *epilogue]
        if isinstance(product, Contraction):
            routine = f"winograd_{product.winograd}" if product.winograd else "contract"
            words = contraction.problem.words(product, integer, *places)
        else:
            packed = address(self._packed[product]) if product in self._packed else 0
            routine, words = "gemm", gemm.problem.words(product, integer, *places, packed, *map(self._scale, (a, b)))
        self.work += product.result.bytes * product.depth
        self._return_on_failure(
            fn.call(f"tg_{routine}_f{8 * result.dtype.itemsize}", I32, self.context, self._record(words))
        )
        for record in records:
            self._return_on_failure(fn.call(following.REST, I32, self.context, record))
        for plan in (plan for plan in followers if plan.tasks == 1):
            self._kernel(plan, _needs(None, plan))

    def _scale(self, view: View) -> Reg | int:
        """The address of the number that multiplies an operand, or null."""
        if not view.scale:
            return 0
        frame = Frame(self.fn, self.target, {buffer: self.memory.address(buffer) for buffer in view.reads()})
        number = Lanes(frame, compact=True).value(view.scale)
        return self.fn.variable(number.ty, number).address

    def _follow(self, product: Product, plan: Schedule, parts: Integer, epilogue: Sequence[Reg | int]) -> Reg:
        fn, memory, arguments = self.fn, self.memory, _needs(None, plan)
        work: Integer = sum(nest.work for nest in plan.kernel.nests)
        self.work += work
        fn.module.declare(following.BLOCK, I32, EPILOGUE_PARAMETERS)
        return following.new_record(
            fn,
            EPILOGUE=epilogue[0],
            EPILOGUE_ARGUMENTS=epilogue[1],
            PRODUCT_ROWS=memory.integer(ix.product(product.shape[:-1])),
            PRODUCT_COLUMNS=memory.integer(product.shape[-1]),
            PARTS=memory.integer(parts),
            KERNEL=fn.symbol(write_kernel(fn.module, self.target, plan, arguments)),
            ARGUMENTS=self._record([*map(memory.address, arguments)]),
            NANOSECONDS=memory.measure(work) // WORK_PER_NANOSECOND,
            ROWS=memory.integer(plan.kernel.rows),
            GRAIN=memory.integer(plan.grain),
            TASKS=memory.integer(plan.tasks),
        )

    def _branch(self, branch: Branch, first: int) -> None:
        if first == len(branch.blocks) - 1:
            self._block(branch.blocks[first])
            return
        chosen = self.fn.load(I64, self.memory.address(branch.index)) <= first
        self.fn.choose(chosen, lambda: self._block(branch.blocks[first]), lambda: self._branch(branch, first + 1))

    def _repeat(self, loop: Repeat) -> None:
        packed = [buffer for step in all_steps(loop.body) if (buffer := self._room_for_packing(step, loop))]
        self.memory.place(packed)
        for buffer in packed:
            self._put_words(self.memory.address(buffer), [0])
        outer_target, outer_work = self.target, self.work
        self.target, self.work = self.target._replace(repeated=True), _WORK_PER_STEP
        write_repeat(self.memory, loop, lambda: self._block(loop.body))
        steps = loop.length if is_foreseen(self.loops, loop.length) else _UNKNOWN_STEPS
        self.target, self.work = outer_target, outer_work + steps * self.work
        self.memory.release(packed)

    def _room_for_packing(self, step: Step, loop: Repeat) -> Buffer | None:
        """A right operand that stays the same through a loop is packed by the first step, and kept."""
        if type(step) is not Product or step in self._packed or not {*step.b.reads()} <= {*loop.consts}:
            return None
        sizes = [size for size in (*step.shape, step.depth, step.b.offset, *step.b.strides) if isinstance(size, int)]
        if len(step.shape) != 2 or len(sizes) != 6:
            return None
        m, n, k = sizes[:3]
        if size := gemm.packed_bytes(self.target.machine, step.result.dtype, m, k, n):
            self._packed[step] = Buffer(np.dtype(np.uint8), (size,))
        return self._packed.get(step)

    def _call_driver(self, call: HostCall) -> None:
        """`lapack.driver` has the convention."""
        from tracegrad.codegen_cpu.lapack.symbols import Variant

        memory, (*batch, rows, _) = self.memory, call.shapes[0]
        words = [memory.integer(ix.product(batch))]
        for buffer, shape in zip([*call.operands, *call.results], call.shapes + call.result_shapes, strict=True):
            words += [memory.address(buffer), *map(memory.integer, (1, 1, *shape[len(batch) :])[-2:])]
        self.work += (rows + _WORK_PER_STEP) * sum(buffer.bytes for buffer in call.operands)
        self._return_on_failure(self.fn.call(Variant.of(call.node).symbol, I32, self.context, self._record(words)))

    def _transform(self, call: HostCall) -> None:
        record = fourier.problem(self.fn, call, self.memory.address, self.memory.integer)
        self.work += WORK_PER_NANOSECOND * fourier.nanoseconds(call)
        self._return_on_failure(self.fn.call(fourier.ROUTINE, I32, self.context, record))

    def _call_sparse(self, call: HostCall) -> None:
        """`sparse.problem` has the convention."""
        (entries,), (pointers,), _, (_, width) = call.shapes
        sizes = [entries, pointers - 1, call.result_shapes[0][0], width]
        words = [*map(self.memory.address, (*call.operands, *call.results)), *map(self.memory.integer, sizes)]
        name = "_".join(["tg", call.node.op.name, *(short_name(call.operands[i].dtype) for i in (2, 0))])
        self.work += (entries + pointers) * (width + _WORK_PER_SORTED_ELEMENT)
        self._return_on_failure(self.fn.call(name, I32, self.context, self._record(words)))

    def _call(self, call: HostCall) -> None:
        if isinstance(call.node.op, ops.OnMatrices):
            self._call_driver(call)
        elif isinstance(call.node.op, ops.Fourier):
            self._transform(call)
        elif isinstance(call.node.op, ops.SparseProduct):
            self._call_sparse(call)
        else:
            self._call_plainly(call)

    def _call_plainly(self, call: HostCall) -> None:
        """`Program` has the convention."""
        fn, memory = self.fn, self.memory
        callee: str | Reg = f"tg_{call.node.op.name}"
        shapes = call.shapes
        if isinstance(call.node.op, ops.OnRows):
            callee = f"{callee}_{short_name(call.node.inputs[0].dtype)}"
            shapes = [(math.prod(shape[:-1]), shape[-1]) if shape else () for shape in shapes]
            self.work += _WORK_PER_SORTED_ELEMENT * sum(buffer.size for buffer in call.operands)
        words: list[Reg | int] = []
        for buffer, shape in zip(call.operands, shapes, strict=True):
            words += [memory.address(buffer), *map(memory.integer, shape)]
        record = self._record([*words, *map(memory.address, call.results)])
        if call.node.op is ops.host_call:
            callee = fn.load(PTR, Context.HOST_FUNCTIONS.load(self.context, PTR).offset(len(self.host_calls), PTR))
            self.host_calls.append(call.node)
        self._return_on_failure(fn.call(callee, I32, self.context, record))
