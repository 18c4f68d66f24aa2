"""Every primitive has code for the GPU, or a declared trip to the host."""

# These define the primitives that only the GPU has.
import tracegrad.cudnn.claims
import tracegrad.distributed.gpu.dispatcher
import tracegrad.passes.for_gpu  # noqa: F401
from tracegrad import ops
from tracegrad.codegen_ptx.routines import ROUTINES
from tracegrad.ir import Type
from tracegrad.ir.dtypes import FLOAT32
from tracegrad.loops import elements, elementwise
from tracegrad.passes import convolution
from tracegrad.passes.simplify import decompose

# Each warns once: see test_programs.py and the tests of host calls.
ON_THE_HOST = {op for name, op in ops.PRIMITIVES.items() if isinstance(op, ops.InPython) or name.startswith("list_")}
ON_THE_HOST |= {op for op in ops.PRIMITIVES.values() if isinstance(op, ops.OnMatrices | ops.Fourier)}
# What is left of a message that NCCL does not take: see tests/distributed/test_nccl.py.
ON_THE_HOST |= {ops.communication.post, ops.communication.collect}
# `loops.lower`, `loops.elementwise` and `codegen_ptx.lanes` treat these by name.
BY_NAME = {ops.cond, ops.scan, ops.dot, ops.contract, ops.check, ops.scatter_add, *ops.UPDATES}
BY_NAME |= {ops.select, ops.convert, ops.reinterpret, ops.multiply_add, ops.philox32, ops.philox64}
# `passes.complex` leaves none of the first four, and the other two share their operand's buffer.
BY_NAME |= {ops.real, ops.imag, ops.conjugate, ops.make_complex, ops.as_pairs, ops.from_pairs}


def has_lowering(op):
    if isinstance(op, ops.External):
        return op in ROUTINES or isinstance(op, ops.Delegated)
    has_formula = op in elements._RULES or any(op.name in rules for rules in elementwise._RULES.values())
    has_rule = op in decompose.RULES or op in convolution.RULES
    return has_formula or has_rule or op in BY_NAME or isinstance(op, ops.Reduction | ops.Running)


def without_lowering():
    return [name for name, op in ops.PRIMITIVES.items() if not has_lowering(op) and op not in ON_THE_HOST]


def test_none_is_left_out():
    assert without_lowering() == []


def test_a_new_primitive_is_noticed():
    for kind in (ops.Primitive, ops.External):
        kind("novel", lambda: Type(FLOAT32), lambda: 0)
        try:
            assert without_lowering() == ["novel"]
        finally:
            del ops.PRIMITIVES["novel"]
