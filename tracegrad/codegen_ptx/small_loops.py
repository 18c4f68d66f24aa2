"""Finds the loops that fit in one kernel, because each thread can run its share of every step with no help.

Either the steps are independent, and a thread takes one; or the state falls into rows, as under `vmap`, and a thread
takes a row through all the steps. What all rows share, such as a counter, each thread then computes for itself.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from tracegrad.codegen_ptx.frame import count, cut_into
from tracegrad.codegen_ptx.plan import MOST_BUFFERS
from tracegrad.loops import index as ix
from tracegrad.loops.index import Integer
from tracegrad.loops.nest import Nest
from tracegrad.loops.scalars import Buffer
from tracegrad.loops.steps import Branch, Kernel, Repeat, all_steps, buffers

MOST_ELEMENTS = 256  # of one nest or buffer, for one thread
_ONE_THREAD = 32  # elements of a nest, in a loop that has no other parallelism
_SHARED_BY_ROWS = 16
UNROLLED = 16  # elements; only with constant indices can an array be registers
_MOST_LOCAL_BYTES = 4 << 10  # the driver sets a thread's local memory aside for every thread that the GPU can hold


class SmallLoop(NamedTuple):
    loop: Repeat
    nests: list[Nest]
    own: list[Buffer]  # what the loop writes, which each thread keeps its part of
    rows: Integer = 1
    by_rows: frozenset[Buffer] = frozenset()  # of those, the ones that are cut into rows
    by_steps: bool = False

    def share(self, buffer: Buffer) -> Integer:
        """How many of its elements a thread has."""
        return buffer.size // self.rows if buffer in self.by_rows else buffer.size


def _results(loop: Repeat) -> list[Buffer]:
    return [*(carry.result for carry in loop.carries), *(y.whole for y in loop.writes), *filter(None, [loop.count])]


def _at_most(x: Integer | None, most: int) -> bool:
    return isinstance(x, int) and x <= most


def small_loop(loop: Repeat) -> SmallLoop | None:
    steps = list(all_steps([loop]))
    loops = [step for step in steps if isinstance(step, Repeat)]
    if not all(isinstance(step, Kernel | Branch | Repeat) for step in steps) or any(x.stop and x.writes for x in loops):
        return None
    if len({buffer for step in steps for buffer in buffers(step)}) > MOST_BUFFERS:
        return None
    kernels = [step for step in steps if isinstance(step, Kernel)]
    nests = [nest for kernel in kernels for nest in kernel.nests]
    written = [store.buffer for kernel in kernels for n in kernel.nests for store in n.stores]
    written += [buffer for x in loops for carry in x.carries for buffer in carry[1:3]]
    written += [buffer for x in loops[1:] for buffer in _results(x)]
    plan = SmallLoop(loop, nests, list(dict.fromkeys(written)))
    is_small = all(_at_most(buffer.size, MOST_ELEMENTS) for buffer in plan.own)
    if not loop.carries and not loop.stop and is_small and all(_at_most(x.elements, MOST_ELEMENTS) for x in nests):
        chosen: SmallLoop | None = plan._replace(rows=loop.length, by_steps=True)
    else:
        chosen = _by_rows(plan, loops) or _in_one_thread(plan, loops)
    return chosen if chosen and _local_bytes(chosen, kernels) <= _MOST_LOCAL_BYTES else None


def _local_bytes(plan: SmallLoop, kernels: Sequence[Kernel]) -> int:
    stored = set(plan.own).difference(*(kernel.registers for kernel in kernels))
    shares = ((ix.estimate(plan.share(buffer)), buffer.dtype.itemsize) for buffer in stored)
    return sum(elements * itemsize for elements, itemsize in shares if UNROLLED < elements <= MOST_ELEMENTS)


def _in_one_thread(plan: SmallLoop, loops: Sequence[Repeat]) -> SmallLoop | None:
    """Large arrays stay where they are, and so must be changed in place."""
    large = {buffer for buffer in plan.own if not _at_most(buffer.size, MOST_ELEMENTS)}
    in_place = {buffer for x in loops for carry in x.carries if carry.in_place for buffer in carry[1:3]}
    return plan if large <= in_place and all(_at_most(nest.elements, _ONE_THREAD) for nest in plan.nests) else None


def _by_rows(plan: SmallLoop, loops: Sequence[Repeat]) -> SmallLoop | None:
    wide = frozenset(buffer for buffer in plan.own if not _at_most(buffer.size, _SHARED_BY_ROWS))
    nests = [nest for nest in plan.nests if any(buffer in wide for buffer, _ in nest.accesses())]
    if not nests or any(x.writes or any(row.whole in plan.own for row in x.reads) for x in loops[1:]):
        return None
    if any(store.buffer not in wide for nest in nests for store in nest.stores):
        return None
    if not all(_at_most(nest.elements, MOST_ELEMENTS) for nest in plan.nests if nest not in nests):
        return None
    cuts = [nest.locality(buffer, index) for nest in nests for buffer, index in nest.accesses() if buffer in wide]
    rows = reduce(ix.gcd, [*cuts, *(buffer.size for buffer in wide)])
    shares = [count(axes) if (axes := cut_into(nest, rows)) else None for nest in nests]
    fits = all(_at_most(x, MOST_ELEMENTS) for x in (*shares, *(ix.exact_quotient(b.size, rows) for b in wide)))
    return plan._replace(rows=rows, by_rows=wide) if fits and ix.estimate(rows) > 1 else None
