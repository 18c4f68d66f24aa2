"""Finds the last of the writes to each place. It touches only those places, however large the table is."""

from __future__ import annotations

from tracegrad.codegen_ptx.plan import Launch, Routine
from tracegrad.codegen_ptx.routines.kernels import Kernel, launch
from tracegrad.loops.llvm import I64, Module
from tracegrad.loops.steps import HostCall


def last_turns(module: Module, call: HostCall) -> list[Launch | Routine]:
    buffers, ((count,),) = [*call.operands, *call.results], call.shapes

    def kernel(clears: bool) -> str:
        fn = Kernel(module, buffers, 1)
        (places, table), (turns,) = fn.arrays, fn.integers
        turn = fn.item(turns)
        place, following = places[turn], fn.minimum(turn + 1, turns - 1)
        fn.leave_if((following != turn) & (places[following] == place))  # so a run of one place is one atomic
        if clears:
            table[place] = fn.const(I64, 0)
        else:
            fn.atomic("max", table.at(place), turn)
        return fn.finish("last_turns")

    return [launch(kernel(clears), buffers, count, 1, count) for clears in (True, False)]
