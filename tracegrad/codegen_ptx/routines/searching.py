"""Binary search, with a thread for each element that is wanted."""

from __future__ import annotations

from tracegrad import ops
from tracegrad.codegen_ptx.plan import Launch, Routine
from tracegrad.codegen_ptx.routines.kernels import Kernel, launch
from tracegrad.codegen_ptx.routines.order import comparison_key
from tracegrad.loops import index as ix
from tracegrad.loops.bisection import bisect
from tracegrad.loops.llvm import Module, Reg
from tracegrad.loops.steps import HostCall


def search(module: Module, call: HostCall) -> list[Launch | Routine]:
    buffers, (table_shape, wanted_shape) = [*call.operands, *call.results], call.shapes
    fn = Kernel(module, buffers, 3)
    (table, wanted, found), (total, length, per_row) = fn.arrays, fn.integers
    item = fn.item(total)
    row_start = item // per_row * length if len(table_shape) > 1 else 0
    goal = comparison_key(wanted[item])

    def is_before(position: Reg) -> Reg:
        key = comparison_key(table[row_start + position])
        return key <= goal if call.node.op is ops.search_right else key < goal

    found[item] = bisect(fn, 0, length, is_before)
    items = ix.product(wanted_shape)
    return [launch(fn.finish("search"), buffers, items, 1, items, table_shape[-1], wanted_shape[-1])]
