"""The primitives that are prefix scans: running sums and products, recurrences, sums of runs, and `nonzero`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tracegrad.codegen_ptx.plan import Launch, Routine
from tracegrad.codegen_ptx.routines import unbounded
from tracegrad.codegen_ptx.routines.kernels import Array
from tracegrad.codegen_ptx.routines.scans import Scan, State, scan_along
from tracegrad.ir.dtypes import BOOL, INT64, DType, accumulator, is_float
from tracegrad.loops.conversions import convert
from tracegrad.loops.llvm import I64, Module, Reg
from tracegrad.loops.steps import HostCall


class _Operation(NamedTuple):
    state: Sequence[DType]
    enter: Callable[..., State]  # from an element of each operand
    combine: Callable[[State, State], State]
    leave: Callable[[State], Reg] = lambda state: state[-1]


def _operation(name: str, dtype: DType) -> _Operation:
    """A stretch of a recurrence is the product of its factors, and what it gives from zero."""
    if name == "cumsum":
        return _Operation([dtype], lambda x: [x], lambda a, b: [a[0] + b[0]])
    if not is_float(dtype):
        if name == "cumprod":
            return _Operation([dtype], lambda x: [x], lambda a, b: [a[0] * b[0]])
        return _Operation([dtype, dtype], lambda *both: both, lambda a, b: [a[0] * b[0], b[0] * a[1] + b[1]])
    product = [dtype, np.dtype(np.int32)]
    if name == "cumprod":
        return _Operation(product, unbounded.split, unbounded.multiply, lambda state: unbounded.scale(*state))
    return _Operation(
        [*product, dtype],
        lambda factor, term: [*unbounded.split(factor), term],
        lambda a, b: [*unbounded.multiply(a[:2], b[:2]), unbounded.times(a[2], *b[:2]) + b[2]],
    )


def parallel_scan(module: Module, call: HostCall) -> list[Launch | Routine]:
    dtype, params = call.results[0].dtype, call.node.params
    wide = INT64 if dtype == BOOL else accumulator(dtype)
    operation = _operation(params["of"], wide)

    def read(arrays: Sequence[Array], offset: Reg, position: Reg) -> State:
        return operation.enter(*(convert(offset.fn, array[offset], dtype, wide) for array in arrays[:-1]))

    def write(arrays: Sequence[Array], offset: Reg, element: State, total: State) -> None:
        arrays[-1][offset] = convert(offset.fn, operation.leave(total), wide, dtype)

    scan = Scan([*call.operands, *call.results], operation.state, read, operation.combine, write, params["reverse"])
    return scan_along(module, scan, call.shapes[0], params["axis"])


def run_sums(module: Module, call: HostCall) -> list[Launch | Routine]:
    """The state is the last label of a stretch, and the sum of the rows that have it."""
    dtype, wide = call.operands[0].dtype, call.results[0].dtype

    def read(arrays: Sequence[Array], offset: Reg, position: Reg) -> State:
        rows, labels, _ = arrays
        return [labels[position], convert(offset.fn, rows[offset], dtype, wide)]

    def combine(a: State, b: State) -> State:
        return [b[0], b[0].fn.select(a[0] == b[0], a[1] + b[1], b[1])]

    def write(arrays: Sequence[Array], offset: Reg, element: State, total: State) -> None:
        arrays[-1][offset] = total[1]

    scan = Scan([*call.operands, *call.results], [INT64, wide], read, combine, write)
    return scan_along(module, scan, call.shapes[0], 0)


def nonzero(module: Module, call: HostCall) -> list[Launch | Routine]:
    """The running count of true elements is where each of them goes."""

    def read(arrays: Sequence[Array], offset: Reg, position: Reg) -> State:
        return [arrays[0][offset].to(I64)]

    def write(arrays: Sequence[Array], offset: Reg, element: State, total: State) -> None:
        with offset.fn.when(element[0] != 0):
            arrays[1][total[0] - 1] = offset

    scan = Scan([call.operands[0], *call.results], [INT64], read, lambda a, b: [a[0] + b[0]], write)
    return scan_along(module, scan, call.shapes[0], 0)
