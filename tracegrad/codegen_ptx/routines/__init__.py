"""The kernels that the loop IR cannot express. None waits for another block, and shapes alone fix how they group."""

from __future__ import annotations

from collections.abc import Callable

from tracegrad import ops
from tracegrad.codegen_ptx.plan import Launch, Routine
from tracegrad.codegen_ptx.routines import running, searching, sorting, sparse, turns
from tracegrad.ir import Op
from tracegrad.loops.llvm import Module
from tracegrad.loops.steps import HostCall
from tracegrad.ops import parallel

# Each adds its kernels to the module, and gives the steps that take the call's place.
ROUTINES: dict[Op, Callable[[Module, HostCall], list[Launch | Routine]]] = {
    ops.sort: sorting.sort,
    ops.argsort: sorting.sort,
    ops.search_left: searching.search,
    ops.search_right: searching.search,
    ops.nonzero: running.nonzero,
    ops.csr_dot: sparse.csr_dot,
    ops.csc_dot: sparse.csc_dot,
    ops.sampled_dot: sparse.sampled_dot,
    parallel.parallel_scan: running.parallel_scan,
    parallel.run_sums: running.run_sums,
    parallel.last_turns: turns.last_turns,
}
