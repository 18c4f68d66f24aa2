"""Finds out when one buffer can be written in the memory of another that it replaces."""

from __future__ import annotations

from collections.abc import Sequence

from tracegrad.loops import index as ix
from tracegrad.loops.costs import WORK_PER_NANOSECOND
from tracegrad.loops.nest import Check, Nest, Statement, Store
from tracegrad.loops.scalars import Buffer, Load, index_operands
from tracegrad.loops.steps import Branch, HostCall, Kernel, LoopProgram, Product, Repeat, Step, buffers

_WORTH_OVERWRITING = 4096  # bytes
# Ctrl-C cannot stop a call once it overwrites an input. So that must not begin before work which dwarfs what it saves.
_LONG_WORK, _FEW_PASSES = 20_000_000 * WORK_PER_NANOSECOND, 16
_MOST_WORK_PER_BYTE = 1 << 14


def _is_copy(statement: Statement, old: Buffer, new: Buffer) -> bool:
    """Whether it does nothing if the two share memory. A later assignment may put back what has been overwritten."""
    if not isinstance(statement, Store) or statement.buffer is not new or statement.combine or not statement.fresh:
        return False
    value = statement.value
    return isinstance(value, Load) and (value.buffer, value.index, value.guard) == (old, statement.offset, None)


def _without_copies(nest: Nest, old: Buffer, new: Buffer) -> Nest | None:
    kept = [statement for statement in nest.statements if not _is_copy(statement, old, new)]
    if len(kept) == len(nest.statements):
        return nest
    return Nest(nest.variables, kept, nest.breaks, nest.nodes) if kept else None


def _may_write_twice(nest: Nest, stores: Sequence[Store]) -> bool:
    """Whether it may come back to a place, as a scatter does whose indices repeat."""
    offsets = [store.offset for store in stores if not store.fresh]
    picks = {tuple(index_operands(offset)) for offset in offsets}
    if len(picks) > 1 or any(scalar.variables for pick in picks for scalar in pick):
        return True
    return any(ix.variables(offset) != {*nest.variables} for offset in offsets)


class _Overwriting:
    """Follows steps in order. `safe` ends once `old` is read where `new` may have changed it."""

    def __init__(self, old: Buffer, new: Buffer, begun: bool = False) -> None:
        self.old, self.new, self.begun, self.safe = old, new, begun, True

    def follow(self, steps: Sequence[Step]) -> _Overwriting:
        for step in steps:
            used = buffers(step)
            if self.new not in used:
                self.safe &= not (self.begun and self.old in used)
            elif isinstance(step, Kernel):
                self._kernel(step)
            elif isinstance(step, Product):
                self._product(step, used)
            elif isinstance(step, Branch):
                blocks = [_Overwriting(self.old, self.new, self.begun).follow(block) for block in step.blocks]
                self.safe &= all(block.safe for block in blocks)
                self.begun = any(block.begun for block in blocks)
            else:
                self.begun, self.safe = True, self.safe and self.old not in used
        return self

    def _nests(self, kernel: Kernel) -> list[Nest]:
        return [kept for nest in kernel.nests if (kept := _without_copies(nest, self.old, self.new))]

    def _kernel(self, kernel: Kernel) -> None:
        nests = self._nests(kernel)
        for nest in nests:
            self._nest(nest)
        accesses = [(nest, b, index) for nest in nests for b, index in nest.accesses() if b in (self.old, self.new)]
        if self.begun and any(buffer is self.old for _, buffer, _ in accesses):
            self.safe &= all(ix.divides(kernel.rows, nest.locality(b, index)) for nest, b, index in accesses)

    def _product(self, product: Product, used: list[Buffer]) -> None:
        followed = {buffer for kernel, _ in product.followers for buffer in buffers(kernel)}
        self.begun |= self.new in (product.result, product.lodged_in, *followed)
        self.safe &= self.old not in followed
        self.safe &= self.old not in (*product.a.reads(), *product.b.reads()) and not (self.begun and self.old in used)
        for nest in self._nests(product.epilogue):
            self._nest(nest)
            own = nest.own_offset()
            self.safe &= all(index == own for buffer, index in nest.accesses() if buffer in (self.old, self.new))

    def _nest(self, nest: Nest) -> None:
        loads = [load for load in nest.loads if load.buffer is self.old]
        stores = [store for store in nest.stores if store.buffer is self.new]
        offsets = {store.offset for store in stores if not store.combine}
        in_step = all(load.index in offsets and load.guard is None for load in loads)
        if loads and (self.begun or (stores and not in_step) or _may_write_twice(nest, stores)):
            self.safe = False
        self.begun |= bool(stores)


def can_overwrite(steps: Sequence[Step], old: Buffer, new: Buffer) -> bool:
    """Whether the steps give the same results if `new` has the memory of `old`."""
    return _Overwriting(old, new).follow(steps).safe


def drop_copies(steps: list[Step], old: Buffer, new: Buffer) -> None:
    """For two buffers that are certain to share memory."""
    for step in steps:
        if isinstance(step, Branch):
            for block in step.blocks:
                drop_copies(block, old, new)
        elif isinstance(step, Kernel):
            step.nests = [kept for nest in step.nests if (kept := _without_copies(nest, old, new))]
    steps[:] = [step for step in steps if not isinstance(step, Kernel) or step.nests]


def only_copies(step: Step, old: Buffer, new: Buffer) -> bool:
    return isinstance(step, Kernel) and not any(_without_copies(nest, old, new) for nest in step.nests)


def _work(kernel: Kernel) -> int:
    return sum(ix.estimate(nest.work) for nest in kernel.nests)


def _must_heed_ctrl_c(nest: Nest) -> bool:
    """Whether it is long, and comes back to its arrays again and again."""
    if ix.estimate(nest.work) < _LONG_WORK:
        return False
    largest = max((ix.estimate(buffer.size) for buffer, _ in nest.accesses()), default=0)
    return ix.estimate(nest.elements) > _FEW_PASSES * largest


def _may_fail(step: Step, new: set[Buffer]) -> bool:
    """It is the first to need the `new` buffers."""
    if isinstance(step, Branch | HostCall | Product | Repeat) or any(map(_must_heed_ctrl_c, step.nests)):
        return True
    allocates = any(not isinstance(buffer.size, int) for buffer in new | step.private)
    if step.rows != 1:  # for partial results
        allocates |= any(nest.sizes() and any(store.combine for store in nest.stores) for nest in step.nests)
    return allocates or any(isinstance(s, Check) for nest in step.nests for s in nest.statements)


def overwritable(program: LoopProgram) -> list[tuple[int, int, Step]]:
    """Inputs and outputs, by position, that may be one array, with the step that first writes it.

    Nothing can fail from that step on, so a failed call leaves the input as it was.
    """
    inputs = {buffer: i for i, buffer in enumerate(program.inputs) if ix.estimate(buffer.bytes) >= _WORTH_OVERWRITING}
    if not inputs:
        return []
    first_safe, placed, used = 0, set(program.inputs), [set(buffers(step)) for step in program.steps]
    for i, step in enumerate(program.steps):
        first_safe = i + 1 if _may_fail(step, used[i] - placed) else first_safe
        placed |= used[i]
    earlier = set[Buffer]().union(*used[:first_safe])
    outputs = {buffer: i for i, buffer in enumerate(program.outputs) if buffer not in earlier}
    pairs: list[tuple[int, int, Step]] = []
    kernels = [step for step in program.steps[first_safe:] if isinstance(step, Kernel)]
    work_left = sum(map(_work, kernels))
    for step in kernels:
        for nest in step.nests:
            for new in (store.buffer for store in nest.stores if store.buffer in outputs):
                position = outputs.pop(new)
                like = dict.fromkeys(x.buffer for x in nest.loads if (x.dtype, x.buffer.size) == (new.dtype, new.size))
                safe = (old for old in like if old in inputs and can_overwrite(program.steps[first_safe:], old, new))
                if work_left <= _MOST_WORK_PER_BYTE * ix.estimate(new.bytes):
                    pairs += [(inputs[old], position, step) for old in safe]
        work_left -= _work(step)
    return pairs
