"""The ways to run a program. Each gives a list of arrays."""

import ctypes
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from unittest import mock

import numpy as np

import tracegrad as tg
from tests.fuzz.arrays import awkward
from tests.guard_pages import between_guard_pages
from tracegrad.codegen_cpu import machine, support
from tracegrad.codegen_cpu.abi import Context, Status
from tracegrad.codegen_cpu.program import ENTRY_SYMBOL
from tracegrad.ir import verify
from tracegrad.loops.lower import lower
from tracegrad.loops.verifier import verify_program
from tracegrad.passes.running import DEFAULTS
from tracegrad.runtime import executable, stored


class Fault(Exception):
    pass


@dataclass(frozen=True)
class _Imitation(machine.Machine):
    """Another processor's schedule, in instructions that this one has. LLVM splits vectors that are too wide."""

    vector_bytes: int = 64
    vector_registers: int = 32

    @property
    def identity(self):
        return f"{super().identity} as {self.vector_registers} of {self.vector_bytes}"


def _machines():
    host = machine.host()

    def runnable(other):
        if other.features <= host.features:
            return other
        return _Imitation(host.triple, host.cpu, host.features, other.vector_bytes, other.vector_registers)

    others = {"avx2": machine.AVX2, "sse4": machine.SSE4, "avx512": machine.AVX512, "neon": machine.NEON}
    return {"host": host, **{name: runnable(other) for name, other in others.items()}}


MACHINES = _machines()


def _verified_lower(graph, options):
    verify(graph)
    verify_program(loops := lower(graph, options))
    return loops


def on_cpu(program, graph, arguments, name, call):
    """With 1 and 3 threads, with guard pages on either side, and in awkward memory. All must give the same bits."""
    target = MACHINES[name]
    with mock.patch("tracegrad.codegen_cpu.generate.lower", _verified_lower):
        is_bare = call == "bare" and not any(x.type.sizes for x in graph.outputs)
        run = (is_bare and _bare(graph, arguments, target)) or _jitted(program, target, call == "dynamic")
        with tg.config(threads=1):
            alone = run(at_end=True)
        with tg.config(threads=3):
            others = {"with 3 threads": run(at_end=False), "in awkward memory": run(at_end=True, is_awkward=True)}
    for way, results in others.items():
        for number, (x, y) in enumerate(zip(alone, results, strict=True)):
            if x.tobytes() != y.tobytes():
                raise Fault(f"result {number} differs {way}")
    return alone


def _jitted(program, target, dynamic):
    """Awkward arguments are strided, misaligned, byte-swapped or read-only."""
    jitted = tg.jit(program.f, dynamic=dynamic)

    def run(at_end, is_awkward=False):
        arguments = [between_guard_pages(x, at_end) for x in program.arguments]
        if is_awkward:
            arguments = [awkward(x, way) for way, x in enumerate(arguments, len(program.source))]
        with ExitStack() as stack:
            for module in (executable, stored):
                stack.enter_context(mock.patch.object(module, "host", lambda: target))
            return [*map(np.asarray, jitted(*arguments))]

    return run


def _bare(graph, arguments, target):
    """Calls the machine code itself, so that the results and the arena can be guarded too, and start as NaN.

    In awkward memory, results take the place of the arguments that they may overwrite, as they do of shared variables.
    """
    code = executable.program_for(graph, DEFAULTS, target)
    if code.host_calls or code.foreseen is not None or any(x.sizes for x in code.outputs):
        return None
    compiled = target.compiled(code.module)
    library = machine.Library(compiled.pieces, [ENTRY_SYMBOL], support.imports(compiled, target))

    def run(at_end, is_awkward=False):
        def poisoned(size):
            return between_guard_pages(np.full(size, 0xFF, np.uint8), at_end)

        inputs = [between_guard_pages(np.asarray(x), at_end) for x in (*arguments, *code.constants)]
        outputs = [poisoned(np.prod(shape, dtype=int) * dtype.itemsize) for dtype, shape in code.outputs]
        kept, fresh = dict(enumerate(arguments)), set(range(len(outputs)))
        for old, new in code.overwritable if is_awkward else ():
            if old in kept and new in fresh:
                outputs[new] = inputs[old].reshape(-1).view(np.uint8)
                del kept[old]
                fresh.remove(new)
        slots = np.array([x.ctypes.data for x in (*inputs, *outputs)], np.int64)
        context, arena = np.zeros(len(Context), np.int64), poisoned(-(-code.arena_bytes // 64) * 64)
        entry = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 3)(library[ENTRY_SYMBOL])
        status = entry(context.ctypes.data, slots.ctypes.data, arena.ctypes.data)
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(support.address("tg_release", target))(context.ctypes.data)
        if status != Status.OK:
            raise Fault(f"the call ends with {Status(status).name}")
        if any(inputs[i].tobytes() != np.asarray(x).tobytes() for i, x in kept.items()):
            raise Fault("an argument has changed")
        return [x.view(dtype).reshape(shape) for x, (dtype, shape) in zip(outputs, code.outputs, strict=True)]

    return run


def on_gpu(program, dynamic):
    """The caller provides one, real or simulated."""
    with tg.config(cudnn="off"), warnings.catch_warnings(action="ignore"):
        with mock.patch("tracegrad.codegen_ptx.generate.lower", _verified_lower):
            return [*map(np.asarray, tg.jit(program.f, device="cuda", dynamic=dynamic)(*program.arguments))]
