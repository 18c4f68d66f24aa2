"""Checks the promises that a target relies on when it schedules a loop program."""

from __future__ import annotations

from collections.abc import Sequence

from tracegrad.errors import VerificationError
from tracegrad.loops import index as ix
from tracegrad.loops.followers import common_parts
from tracegrad.loops.nest import Nest, finest_cut
from tracegrad.loops.scalars import Buffer
from tracegrad.loops.steps import Branch, Kernel, LoopProgram, Product, Repeat, Step


def verify_program(program: LoopProgram) -> None:
    """Raises `VerificationError` at the first fault."""
    written = {*program.inputs, *program.constants}
    _verify_steps(program.steps, written)
    _require_written(program.outputs, written)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise VerificationError(message)


def _require_written(buffers: Sequence[Buffer], written: set[Buffer]) -> None:
    _require(all(buffer in written or buffer.size == 0 for buffer in buffers), "a buffer is read before it is written")


def _verify_steps(steps: Sequence[Step], written: set[Buffer]) -> None:
    for step in steps:
        if isinstance(step, Kernel):
            _verify_kernel(step, written)
        elif isinstance(step, Product):
            _require_written([*step.a.reads(), *step.b.reads()], written)
            written.add(step.result)
            _verify_kernel(step.epilogue, written)
            if step.lodged_in:
                written.remove(step.result)
            _verify_followers(step, written)
        elif isinstance(step, Repeat):
            _verify_repeat(step, written)
        else:
            _require_written(step.operands, written)
            for block in step.blocks if isinstance(step, Branch) else ():
                inside = set(written)
                _verify_steps(block, inside)
                _require_written(step.results, inside)
            written.update(step.results)


def _verify_followers(product: Product, written: set[Buffer]) -> None:
    before = frozenset(written)
    for kernel, parts in product.followers:
        _verify_kernel(kernel, own := set(before))
        _require(ix.divides(parts, common_parts(product, kernel) or 1), "a follower reads rows that are not yet made")
        written |= own


def _verify_repeat(loop: Repeat, written: set[Buffer]) -> None:
    _require_written([*loop.consts, *(x.whole for x in loop.reads), *(c.result for c in loop.carries)], written)
    inside = written | {x.row for x in loop.reads} | {carry.current for carry in loop.carries}
    inside |= {carry.next for carry in loop.carries if carry.in_place}
    _verify_steps(loop.body, inside)
    flags = [loop.stop] if loop.stop else []
    _require_written([*(y.row for y in loop.writes), *(carry.next for carry in loop.carries), *flags], inside)
    written.update([y.whole for y in loop.writes], [loop.count] if loop.count else [])


def _verify_kernel(kernel: Kernel, written: set[Buffer]) -> None:
    stored = {store.buffer for nest in kernel.nests for store in nest.stores}
    passed = stored & {load.buffer for nest in kernel.nests for load in nest.loads}
    for nest in kernel.nests:
        _require_written(nest.sizes(), written - stored)
    for nest in kernel.nests:
        written.update(store.buffer for store in nest.stores if not store.combine)
        _require_written(nest.reads(), written)
        written.update(store.buffer for store in nest.stores)
        _verify_accesses(nest)
        _require(ix.divides(kernel.rows, finest_cut(nest.loops())), "a nest cannot be cut into its kernel's rows")
        for buffer, index in nest.accesses():
            if buffer in passed:
                _require(ix.divides(kernel.rows, nest.locality(buffer, index)), "one row reads what another writes")
    written -= kernel.private


def _verify_accesses(nest: Nest) -> None:
    _require(all(ix.variables(index) <= {*nest.variables} for index in nest.indices()), "an index has a free variable")
    _require(all(store.value.dtype == store.buffer.dtype for store in nest.stores), "a store has the wrong dtype")
    unguarded = [(load.buffer, load.index) for load in nest.loads if load.guard is None]
    for buffer, index in (*unguarded, *((store.buffer, store.offset) for store in nest.stores)):
        # Ranges of quotients and remainders are too loose to accuse anything by, and run-time sizes are unknown.
        if isinstance(buffer.size, int) and isinstance(nest.elements, int) and not nest.sizes() and ix.is_affine(index):
            _require(ix.within(index, buffer.size), "an access is out of range")
