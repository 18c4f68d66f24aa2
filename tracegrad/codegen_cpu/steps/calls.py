"""Writes the calls of routines: LAPACK's drivers, transforms, sparse products, sorts, and Python functions."""

from __future__ import annotations

import math

from tracegrad import ops
from tracegrad.codegen_cpu.abi import Context
from tracegrad.codegen_cpu.steps.writer import WORK_PER_STEP, Writer
from tracegrad.ir.dtypes import short_name
from tracegrad.loops import index as ix
from tracegrad.loops.costs import WORK_PER_NANOSECOND
from tracegrad.loops.llvm import I32, PTR, Reg
from tracegrad.loops.steps import HostCall

_WORK_PER_SORTED_ELEMENT = 4 * WORK_PER_NANOSECOND
_WORK_PER_MESSAGE = 10**8 * WORK_PER_NANOSECOND  # a wait may be long, so the call must let go of the GIL


def write_call(writer: Writer, call: HostCall) -> None:
    if isinstance(call.node.op, ops.OnMatrices):
        _call_driver(writer, call)
    elif isinstance(call.node.op, ops.Fourier):
        _transform(writer, call)
    elif isinstance(call.node.op, ops.SparseProduct):
        _call_sparse(writer, call)
    else:
        _call_plainly(writer, call)


def _call_driver(writer: Writer, call: HostCall) -> None:
    """`lapack.driver` has the convention."""
    from tracegrad.codegen_cpu.lapack.symbols import Variant

    memory, (*batch, rows, _) = writer.memory, call.shapes[0]
    words = [memory.integer(ix.product(batch))]
    for buffer, shape in zip([*call.operands, *call.results], call.shapes + call.result_shapes, strict=True):
        words += [memory.address(buffer), *map(memory.integer, (1, 1, *shape[len(batch) :])[-2:])]
    writer.work += (rows + WORK_PER_STEP) * sum(buffer.bytes for buffer in call.operands)
    writer.return_on_failure(writer.fn.call(Variant.of(call.node).symbol, I32, writer.context, writer.record(words)))


def _transform(writer: Writer, call: HostCall) -> None:
    from tracegrad.codegen_cpu import fourier

    record = fourier.problem(writer.fn, call, writer.memory.address, writer.memory.integer)
    writer.work += WORK_PER_NANOSECOND * fourier.nanoseconds(call)
    writer.return_on_failure(writer.fn.call(fourier.ROUTINE, I32, writer.context, record))


def _call_sparse(writer: Writer, call: HostCall) -> None:
    """`sparse.problem` has the convention."""
    (entries,), (pointers,), _, (_, width) = call.shapes
    sizes = [entries, pointers - 1, call.result_shapes[0][0], width]
    words = [*map(writer.memory.address, (*call.operands, *call.results)), *map(writer.memory.integer, sizes)]
    name = "_".join(["tg", call.node.op.name, *(short_name(call.operands[i].dtype) for i in (2, 0))])
    writer.work += (entries + pointers) * (width + _WORK_PER_SORTED_ELEMENT)
    writer.return_on_failure(writer.fn.call(name, I32, writer.context, writer.record(words)))


def _call_plainly(writer: Writer, call: HostCall) -> None:
    """`Program` has the convention."""
    fn, memory = writer.fn, writer.memory
    callee: str | Reg = f"tg_{call.node.op.name}"
    shapes = call.shapes
    if isinstance(call.node.op, ops.OnRows):
        callee = f"{callee}_{short_name(call.node.inputs[0].dtype)}"
        shapes = [(math.prod(shape[:-1]), shape[-1]) if shape else () for shape in shapes]
        writer.work += _WORK_PER_SORTED_ELEMENT * sum(buffer.size for buffer in call.operands)
    if is_message := isinstance(call.node.op, ops.communication.Native):
        writer.work += _WORK_PER_MESSAGE
        writer.has_messages = True
    words: list[Reg | int] = []
    for buffer, shape in zip(call.operands, shapes, strict=True):
        words += [memory.address(buffer), *map(memory.integer, shape)]
    record = writer.record([*words, *map(memory.address, call.results)])
    if isinstance(call.node.op, ops.InPython) or (is_message and writer.sends_by_python):
        callee = fn.load(PTR, Context.HOST_FUNCTIONS.load(writer.context, PTR).offset(len(writer.host_calls), PTR))
        writer.host_calls.append(call.node)
    writer.return_on_failure(fn.call(callee, I32, writer.context, record))
