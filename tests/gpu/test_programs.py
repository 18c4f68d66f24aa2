"""The table of operations and the random programs, as PTX. Each module also goes through ptxas."""

import zlib
from contextlib import contextmanager
from unittest import mock

import pytest

from tests.fuzz.compare import case_for, check
from tests.gpu.compare import ARCHITECTURES, assert_near, on_gpu
from tests.gpu.ptxas import assemble
from tests.ops.table import TABLE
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


@pytest.mark.parametrize("seed", range(1, 80))
def test_random_programs(seed):
    with assembling(seed):
        check(case_for(seed, "gpu"))
