"""What comes before and after a contraction's kernel."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

from tracegrad.codegen_ptx.contraction.kernel import write_contraction
from tracegrad.codegen_ptx.contraction.operands import operands
from tracegrad.codegen_ptx.contraction.tiling import choose
from tracegrad.codegen_ptx.copies import contiguous
from tracegrad.codegen_ptx.frame import Context
from tracegrad.codegen_ptx.plan import Launch
from tracegrad.loops import index as ix
from tracegrad.loops.index import Var
from tracegrad.loops.nest import Nest, Store
from tracegrad.loops.scalars import Buffer, Scalars
from tracegrad.loops.steps import Contraction

_WORTH_PACKING = 8  # tiles that read the same part of `b`


def contract(context: Context, step: Contraction) -> Iterator[tuple[Contraction, Launch] | Nest]:
    """What one launch computes and that launch, in order with the nests that are left to be kernels of their own."""
    tiling, nests = choose(step), step.epilogue.nests
    if ix.estimate(tiling.down) >= _WORTH_PACKING and operands(context, step, tiling.tile)[1].is_scattered:
        packed, copy = contiguous(step.b, (step.groups, *step.depths, step.shape[-1] // step.groups))
        step = dataclasses.replace(step, b=packed)
        yield copy
    fused = list(itertools.takewhile(lambda nest: _is_elementwise(step, nest), nests)) if tiling.parts == 1 else []
    later = nests[len(fused) :]
    result = step.result if tiling.parts == 1 else Buffer(step.result.dtype, (tiling.parts, *step.shape))
    is_consumed = step.is_consumed and bool(fused) and not any(step.result in nest.reads() for nest in later)
    epilogue = dataclasses.replace(step.epilogue, nests=fused, private=step.epilogue.registers)
    own = dataclasses.replace(step, epilogue=epilogue, lodged_in=None, is_consumed=is_consumed, followers=[])
    yield own, write_contraction(context, dataclasses.replace(own, result=result), tiling)
    if tiling.parts > 1:
        nest = Nest([Var(0, tiling.parts), Var(1, step.result.size)], [])
        term = Scalars().load(result, nest.own_offset())
        yield Nest(nest.variables, [Store(step.result, ix.of(nest.variables[1]), term, "add")])
    yield from map(_in_own_order, later)


def _in_own_order(nest: Nest) -> Nest:
    """Fusion may have given it the result's order of loops. Alone, it does better to follow its stores."""
    variables = tuple(sorted(nest.variables, key=lambda var: var.depth))
    return nest if variables == nest.variables else Nest(variables, nest.statements, nodes=nest.nodes)


def _is_elementwise(step: Contraction, nest: Nest) -> bool:
    """Whether an iteration needs only its own element of the result, and of what the epilogue has made of it."""
    if not nest.variables or nest.variables[-1].extent != step.shape[-1] or nest.elements != step.result.size:
        return False
    is_plain = len(nest.stores) == len(nest.statements) and all(x.fresh and not x.combine for x in nest.stores)
    stores = [(store, each.own_offset()) for each in step.epilogue.nests for store in each.stores]
    made = {step.result, *(store.buffer for store, _ in stores)}
    elsewhere = {store.buffer for store, own in stores if store.offset != own}
    reads = [load for load in nest.loads if load.buffer in made]
    return is_plain and all(x.index == nest.own_offset() and x.buffer not in elsewhere and not x.guard for x in reads)
