"""The table of operations and the random programs, as PTX. Each module also goes through ptxas."""

import random
import zlib
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

import tracegrad as tg
from tests.gpu.compare import ARCHITECTURES, assert_like_cpu, assert_near, on_gpu
from tests.gpu.ptxas import assemble
from tests.loop_programs import LoopProgram
from tests.ops.table import TABLE
from tests.programs import Program
from tracegrad.codegen_ptx.target import to_ptx
from tracegrad.runtime.gpu import executable

pytestmark = [pytest.mark.usefixtures("gpu"), pytest.mark.filterwarnings("ignore:this computes float64")]


@contextmanager
def assembling(name):
    """Each module that the block compiles goes through ptxas, for an architecture that the name picks."""
    arch = ARCHITECTURES[zlib.crc32(str(name).encode()) % len(ARCHITECTURES)]
    with mock.patch.object(executable, "Program", wraps=executable.Program) as loading:
        yield
    assert loading.called
    for call in loading.call_args_list:
        assemble(to_ptx(call.args[0].module, arch), arch)


@pytest.mark.parametrize("name", [name for name in TABLE if name != "lists"])
def test_the_table(name):
    function, args, reference = TABLE[name]
    with assembling(name):
        assert_near(on_gpu(function)(*args), reference(*args))


def test_lists_make_their_declared_trip_to_the_host():
    function, args, reference = TABLE["lists"]
    with pytest.warns(RuntimeWarning, match="runs on the CPU"):
        assert_near(on_gpu(function)(*args), reference(*args))


def with_gradient(program):
    def both(*arguments):
        return tg.value_and_grad(lambda xs: sum(np.sin(result).sum() for result in program(*xs)))(arguments)

    return both


@pytest.mark.parametrize("seed", range(60))
def test_exact_programs(seed):
    program = Program(random.Random(seed), smooth=False)
    with assembling(seed):
        assert_like_cpu(program, *program.arguments, tolerance=0)


@pytest.mark.parametrize("seed", range(30))
def test_smooth_programs(seed):
    program = Program(random.Random(seed), smooth=True)
    function = with_gradient(program) if seed % 2 else program
    with assembling(seed):
        assert_like_cpu(function, *program.arguments, tolerance=1e-8)


@pytest.mark.parametrize("seed", range(16))
def test_loops_and_branches(seed):
    program = LoopProgram(seed)

    def function(count, *floats):
        return with_gradient(lambda *xs: program(count, *xs))(*floats) if seed % 4 == 0 else program(count, *floats)

    with assembling(seed):
        assert_like_cpu(function, program.count, *program.floats, tolerance=1e-8)
