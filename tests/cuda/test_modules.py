import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.cuda.helpers import NUMBERS, PTX, adder, get, put
from tests.gpu.ptxas import assemble
from tracegrad.cuda.devices import get_device
from tracegrad.cuda.driver import CudaError, Unavailable
from tracegrad.cuda.modules import Module


def test_the_kernels_of_these_tests_are_real_ptx():
    assert set(assemble(PTX, "sm_75")) == {"add", "nothing"}


@pytest.mark.parametrize("amount", [-1, 2**40 + 3, -(2**63), np.int64(5)])
def test_a_launch_passes_64_bits(stream, amount):
    module, x = Module(stream.device, PTX), put(stream, np.arange(120))
    module.kernel("add").launch(stream, 3, 40, (x.address, x.address, amount))
    module.kernel("nothing").launch(stream, 1, 1, [])
    assert_array_equal(get(stream, x), np.arange(120) + amount)


def test_ptx_that_the_driver_refuses_comes_with_its_log(stream):
    with pytest.raises(CudaError, match=r"CUDA_ERROR_INVALID_PTX.*\n.*ptxas"):
        Module(stream.device, PTX.replace(".target sm_75", ".target banana"))


def test_ptx_that_is_newer_than_the_driver(stream):
    with pytest.raises(Unavailable, match=r"CUDA.*too old.*Update"):
        Module(stream.device, PTX.replace(".version 7.8", ".version 99.0"))


def test_wrong_launches_raise_and_leave_the_stream_usable(stream):
    module, x = Module(stream.device, PTX), put(stream)
    with pytest.raises(KeyError, match="subtract"):
        module.kernel("subtract")
    kernel = module.kernel("add")
    for rest in [[], [1, 2], [1.5], [2**63]]:
        with pytest.raises(TypeError, match="wrong arguments for add"):
            kernel.launch(stream, 1, 8, [x.address, x.address, *rest])
    for blocks, threads in [(0, 8), (1, 2048)]:
        with pytest.raises(CudaError, match="cuLaunchKernel"):
            kernel.launch(stream, blocks, threads, [x.address, x.address, 1])
    assert_array_equal(get(stream, x), NUMBERS)


@pytest.mark.simulated
def test_a_kernel_belongs_to_its_device(stream):
    with pytest.raises(ValueError, match="loaded on cuda:1"):
        Module(get_device("cuda:1"), PTX).kernel("nothing").launch(stream, 1, 1, [])


@pytest.mark.simulated
def test_a_dropped_module_is_unloaded_after_its_kernels_have_run(gpu, stream):
    x = put(stream)
    for _ in range(5):
        adder(stream.device)(stream, x, x, 1)
    assert gpu.live("Module") == 1
    stream.device.synchronize()
    assert gpu.live("Module") == 0
    assert_array_equal(get(stream, x), NUMBERS + 5)


@pytest.mark.simulated
@pytest.mark.parametrize("call", ["cuModuleLoadDataEx", "cuModuleGetFunction", "cuLaunchKernel"])
def test_the_cache_makes_room_for_the_driver(gpu, stream, call):
    put(stream)
    gpu.fail(call, "OUT_OF_MEMORY")
    Module(stream.device, PTX).kernel("nothing").launch(stream, 1, 1, [])
    assert gpu.gpus[0].used == 0
