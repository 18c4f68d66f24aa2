"""The sparse products. Neighbouring threads take neighbouring dense columns; or where those are few, share a sum."""

from __future__ import annotations

import operator

from tracegrad.codegen_ptx.plan import Launch, Routine
from tracegrad.codegen_ptx.routines.kernels import Array, Kernel, launch
from tracegrad.loops.bisection import bisect
from tracegrad.loops.index import Integer
from tracegrad.loops.llvm import I64, Module, Reg
from tracegrad.loops.steps import HostCall

_TEAM = 8
_FEW_COLUMNS = 4


def _is_narrow(width: Integer) -> bool:
    return isinstance(width, int) and width <= _FEW_COLUMNS


def _member(fn: Kernel, team: int) -> Reg:
    return (fn.thread & (team - 1)).to(I64)


def _store_sum(fn: Kernel, team: int, total: Reg, result: Array, item: Reg) -> None:
    (total,) = fn.combine_group([total], team, [operator.add])
    with fn.when(_member(fn, team) == 0):
        result[item] = total


def csr_dot(module: Module, call: HostCall) -> list[Launch | Routine]:
    buffers, (rows, columns) = [*call.operands, *call.results], call.result_shapes[0]
    fn, team = Kernel(module, buffers, 2), _TEAM if _is_narrow(columns) else 1
    (indices, indptr, data, x, result), (items, width) = fn.arrays, fn.integers
    item = fn.item(items, team)
    row, column, total = item // width, item % width, fn.variable(data.ty, 0)
    with fn.loop(indptr[row].to(I64) + _member(fn, team), indptr[row + 1].to(I64), team) as entry:
        total.set(total.get() + data[entry] * x[indices[entry].to(I64) * width + column])
    _store_sum(fn, team, total.get(), result, item)
    return [launch(fn.finish("csr_dot"), buffers, rows * columns, team, rows * columns, columns)]


def csc_dot(module: Module, call: HostCall) -> list[Launch | Routine]:
    """By atomic sums. `passes.for_gpu` leaves it no floats where results must be deterministic."""
    buffers, (rows, columns), size = [*call.operands, *call.results], call.shapes[3], call.results[0].size
    fn = Kernel(module, call.results, 1)
    fn.arrays[0][fn.item(fn.integers[0])] = fn.const(fn.arrays[0].ty, 0)
    clear = launch(fn.finish("clear"), call.results, size, 1, size)

    fn, team = Kernel(module, buffers, 2), _TEAM if _is_narrow(columns) else 1
    (indices, indptr, data, y, result), (items, width) = fn.arrays, fn.integers
    item = fn.item(items, team)
    row, column, factor = item // width, item % width, y[item]
    with fn.loop(indptr[row].to(I64) + _member(fn, team), indptr[row + 1].to(I64), team) as entry:
        fn.atomic("add", result.at(indices[entry].to(I64) * width + column), data[entry] * factor)
    return [clear, launch(fn.finish("csc_dot"), buffers, rows * columns, team, rows * columns, columns)]


def sampled_dot(module: Module, call: HostCall) -> list[Launch | Routine]:
    buffers, (count,), (rows, columns) = [*call.operands, *call.results], call.result_shapes[0], call.shapes[2]
    fn, team = Kernel(module, buffers, 3), 1 if _is_narrow(columns) else _TEAM
    (indices, indptr, y, x, result), (entries, height, width) = fn.arrays, fn.integers
    entry = fn.item(entries, team)
    row = bisect(fn, 0, height, lambda row: indptr[row + 1].to(I64) <= entry)
    own, other, total = row * width, indices[entry].to(I64) * width, fn.variable(x.ty, 0)
    with fn.loop(_member(fn, team), width, team) as column:
        total.set(total.get() + y[own + column] * x[other + column])
    _store_sum(fn, team, total.get(), result, entry)
    return [launch(fn.finish("sampled_dot"), buffers, count, team, count, rows, columns)]
