"""The stand-in catches the mistakes that a real GPU punishes only now and then."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.cuda.helpers import NUMBERS, PTX, adder, get, in_thread, put
from tests.gpu.driver import UseAfterFree, WrongDevice, simulate
from tests.gpu.simulator import OutOfBounds, UninitializedRead
from tracegrad.cuda import cublas, transfers
from tracegrad.cuda.devices import get_device
from tracegrad.cuda.driver import CaptureError, CudaError, cu, outside_capture
from tracegrad.cuda.graphs import capture
from tracegrad.cuda.modules import Module
from tracegrad.cuda.streams import Stream

pytestmark = pytest.mark.simulated


@pytest.fixture
def stream(gpu):
    return get_device().stream


def test_a_missing_wait_faults_and_the_error_sticks_to_that_device(stream):
    other, x = Stream(stream.device), put(stream)
    adder(stream.device)(other, x, x, 1)
    with pytest.raises(UninitializedRead):
        other.synchronize()
    with pytest.raises(CudaError, match=r"ILLEGAL_ADDRESS.*restart"):
        put(stream)
    second = get_device("cuda:1").stream
    assert_array_equal(get(second, put(second)), NUMBERS)


def test_a_block_that_is_reused_too_soon_gives_a_wrong_answer(stream):
    other, x, y = Stream(stream.device), put(stream), put(stream)
    other.wait(stream)
    adder(stream.device)(other, y, x, 0)  # with no x.used_on(other)
    del x
    get(stream, put(stream, NUMBERS * 0))
    assert not get(other, y).any()


def test_the_pool_hides_no_overrun(stream):
    x = put(stream)
    Module(stream.device, PTX).kernel("add").launch(stream, 1, 9, [x.address, x.address, 1])
    with pytest.raises(OutOfBounds):
        get(stream, x)


def test_a_reused_block_holds_nothing(stream):
    put(stream)
    x = stream.device.pool.allocate(64)
    adder(stream.device)(stream, x, x, 1)
    with pytest.raises(UninitializedRead):
        stream.synchronize()


def test_a_fault_that_nothing_waited_for_still_fails_the_test():
    with pytest.raises(OutOfBounds), simulate():
        Module(get_device(), PTX).kernel("add").launch(get_device().stream, 1, 1, [8, 8, 1])


def test_memory_belongs_to_its_device(stream):
    foreign = put(get_device("cuda:1").stream)
    with pytest.raises(CudaError, match="INVALID_VALUE"):
        get(stream, foreign)
    adder(stream.device)(stream, foreign, foreign, 1)
    with pytest.raises(WrongDevice):
        stream.synchronize()


def test_a_context_is_current_in_one_thread(stream):
    stream.device.activate()
    with pytest.raises(CudaError, match="INVALID_CONTEXT"):
        in_thread(lambda: cu.cuMemAlloc(8))
    get_device("cuda:1").activate()
    with pytest.raises(CudaError, match="INVALID_HANDLE"):
        cu.cuStreamSynchronize(stream.handle)


def test_pageable_memory_is_read_at_once_and_pinned_memory_late(stream):
    for array, expected in [(np.empty(8, int), 1), (transfers.pinned_empty(stream.device, (8,), int), 2)]:
        array[:], x = 1, stream.device.pool.allocate(64)
        cu.cuMemcpyHtoDAsync(x.address, array.ctypes.data, 64, stream.prepare())
        array[:] = 2
        assert (get(stream, x) == expected).all()


@pytest.mark.parametrize("what", ["module", "pinned", "device"])
def test_freeing_waits_for_nothing(stream, what):
    x, module = put(stream), Module(stream.device, PTX)
    pinned, memory = cu.cuMemHostAlloc(64, 1), int(cu.cuMemAlloc(64))
    module.kernel("add").launch(stream, 1, 8, [memory, x.address, 1])
    cu.cuMemcpyDtoHAsync(pinned, memory, 64, stream.handle)
    frees = {"module": (cu.cuModuleUnload, module.handle), "pinned": (cu.cuMemFreeHost, pinned)}
    free, handle = frees.get(what, (cu.cuMemFree, memory))
    free(handle)
    with pytest.raises(OutOfBounds if what == "device" else UseAfterFree):
        stream.synchronize()


def relaxed(call):
    with outside_capture():
        call()


SPOILERS = {
    "freeing": lambda stream, x: cu.cuMemFree(x.address),
    "a pageable copy": lambda stream, x: cu.cuMemcpyHtoDAsync(x.address, NUMBERS.ctypes.data, 64, stream.prepare()),
    "asking another stream": lambda stream, x: cu.cuStreamQuery(stream.handle),
    "waiting, though relaxed": lambda stream, x: relaxed(lambda: cu.cuStreamSynchronize(stream.device.recorder)),
    "another thread's wait": lambda stream, x: in_thread(lambda: stream.device.activate() or cu.cuCtxSynchronize()),
}


@pytest.mark.parametrize("name", SPOILERS)
def test_the_rules_of_capture(stream, name):
    x = put(stream)
    with pytest.raises(CaptureError, match="INVALIDATED"), capture(stream):
        with pytest.raises(CaptureError, match="UNSUPPORTED"):
            SPOILERS[name](stream, x)


def test_cublas_checks_its_leading_dimensions(stream, monkeypatch):
    monkeypatch.setattr(cublas.Matrix, "layout", lambda matrix, rows, columns: (False, rows))
    with pytest.raises(CudaError, match="CUBLAS_STATUS_INVALID_VALUE"):
        cublas.matmul(stream, float, *[cublas.Matrix(256, 3, 1)] * 3, 2, 3, 3)


def test_polling_ends(stream):
    put(stream)
    assert not stream.is_done() and any(stream.is_done() for _ in range(1000))
