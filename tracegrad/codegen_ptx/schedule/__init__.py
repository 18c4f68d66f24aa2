"""Shares a kernel's nests out among threads. The shares depend on shapes alone, so results do too.

A group of threads takes a row. It runs each nest on that row in turn, with a barrier between them, and what passes
between the nests stays in shared memory. Nests that cannot do well so become kernels of their own, for which a row is
whatever suits that nest, and a long row is shared among many groups.
"""

from __future__ import annotations

from collections.abc import Iterator

from tracegrad.codegen_ptx.reductions import folds
from tracegrad.codegen_ptx.schedule.apart import alone, by_kind_of_fold
from tracegrad.codegen_ptx.schedule.sweeps import Schedule
from tracegrad.codegen_ptx.schedule.together import fused
from tracegrad.loops.steps import Kernel


def schedule(kernel: Kernel) -> Iterator[Schedule]:
    """The launches that do a kernel's work, in order."""
    is_several = len(kernel.nests) > 1 or len({fold.kept for nest in kernel.nests for fold in folds(nest)}) > 1
    if is_several and (plans := fused(kernel)):
        yield from plans
        return
    for nest in kernel.nests:
        for part, registers in by_kind_of_fold(nest, kernel.registers):
            yield from alone(part, registers)
