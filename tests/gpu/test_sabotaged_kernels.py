"""The simulator can fail on the kernels that we generate: it catches a dropped barrier, and an overrun."""

import re

import numpy as np
import pytest

from tests.gpu.simulator import Memory, OutOfBounds, Program, Race
from tests.graphs import normal, traced
from tracegrad.codegen_ptx.generate import generate
from tracegrad.codegen_ptx.target import to_ptx
from tracegrad.runtime.pipeline import optimize_for_gpu


def softmax(x):
    e = np.exp(x - x.max(axis=1, keepdims=True))
    return e / e.sum(axis=1, keepdims=True)


def run_generated(f, x, edit=lambda ptx: ptx, short=None):
    """Runs the one kernel that `f` becomes. The `short` buffer, "input" or "output", lacks an element."""
    plan = generate(optimize_for_gpu(traced(f, x)))
    (launch,), (source,), (result,), memory = plan.steps, plan.inputs, plan.outputs, Memory()
    cut = {"input": source, "output": result}.get(short)
    sizes = {buffer: buffer.bytes - x.itemsize * (buffer is cut) for buffer in launch.buffers}
    at, record = {buffer: memory.allocate(size) for buffer, size in sizes.items()}, memory.allocate(16)
    memory.write(record, bytes(16))
    memory.write(at[source], x.tobytes()[: sizes[source]])
    program, arguments = Program(edit(to_ptx(plan.module, "sm_90"))), [record, *map(at.get, launch.buffers)]
    program.launch(memory, launch.name, launch.blocks(launch.items), launch.threads, arguments)
    return np.frombuffer(memory.read(at[result], result.bytes), x.dtype).reshape(x.shape)


def test_a_real_softmax_races_without_the_barrier_after_its_first_shared_store():
    def drop_barrier(ptx):
        return re.sub(r"(st\.shared.*?)barrier\.sync 0;", r"\1", ptx, count=1, flags=re.DOTALL)

    x = normal(3, 4096, dtype=np.float32)
    np.testing.assert_allclose(run_generated(softmax, x), softmax(x), rtol=1e-5)
    with pytest.raises(Race):
        run_generated(softmax, x, edit=drop_barrier)


@pytest.mark.parametrize("short", ["input", "output"])
@pytest.mark.parametrize(("f", "shape"), [(softmax, (3, 4096)), (np.square, (1001,))])
def test_a_real_kernel_overruns_a_buffer_one_element_short(f, shape, short):
    x = normal(*shape, dtype=np.float32)
    np.testing.assert_allclose(run_generated(f, x), f(x), rtol=1e-5)
    with pytest.raises(OutOfBounds):
        run_generated(f, x, short=short)
