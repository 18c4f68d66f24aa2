import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.cuda.helpers import NUMBERS, adder, get, in_thread, put
from tracegrad.cuda import cublas, transfers
from tracegrad.cuda.devices import get_device
from tracegrad.cuda.driver import CaptureError, cu
from tracegrad.cuda.graphs import capture
from tracegrad.cuda.streams import Stream


def test_a_graph_runs_only_when_launched_and_sees_new_contents(stream):
    add, x = adder(stream.device), put(stream)
    with capture(stream) as graph:
        add(stream, x, x, 1)
        add(stream, x, x, 10)
    assert_array_equal(get(stream, x), NUMBERS)
    graph.launch()
    graph.launch()
    assert_array_equal(get(stream, x), NUMBERS + 22)


def test_copies_and_products_are_recorded(stream):
    cublas.require(stream.device)  # starting it cannot be recorded
    given, taken = (transfers.pinned_empty(stream.device, (3, 3), "f8") for _ in range(2))
    with capture(stream) as graph:
        a, b, c = (stream.device.pool.allocate(72, stream) for _ in range(3))
        transfers.upload(stream, a.address, given)
        transfers.copy(stream, b.address, a.address, 72)
        transfers.memset(stream, b.address, 0, 24)
        cublas.matmul(stream, "f8", *(cublas.Matrix(block.address, 3, 1) for block in (c, b, a)), 3, 3, 3)
        transfers.download(stream, taken, c.address, wait=False)
    for seed in range(2):
        given[:] = np.random.default_rng(seed).integers(9, size=(3, 3))
        graph.launch()
        stream.synchronize()
        assert_array_equal(taken, (given * [[0], [1], [1]]) @ given)


def test_an_ordinary_array_is_uploaded_as_it_was_at_the_capture(stream):
    values = NUMBERS.copy()
    with capture(stream) as graph:
        x = put(stream, values)
    values[:] = 0
    put(stream, values)
    graph.launch()
    assert_array_equal(get(stream, x), NUMBERS)


def test_a_graph_keeps_its_kernels_and_blocks(stream):
    pool, x, y = stream.device.pool, put(stream), put(stream)
    with capture(stream) as graph:
        add, between = adder(stream.device), pool.allocate(64, stream)
        x.used_on(stream)
        add(stream, between, x, 1)
        add(stream, y, between, 1)
    blocks = weakref.ref(x), weakref.ref(between)
    del add, x, between
    stream.device.empty_cache()
    graph.launch()
    del graph
    assert [block() for block in blocks] == [None, None]
    assert_array_equal(get(stream, y), NUMBERS + 2)


def test_garbage_and_allocations_do_not_spoil_a_capture(stream):
    device, other, x = stream.device, Stream(stream.device), put(stream)
    with capture(stream) as old:
        transfers.memset(stream, x.address, 0, 8)
    garbage = [old, put(other), other.record(), Stream(device), adder(device)]
    garbage.append(garbage)
    del old
    with capture(stream) as graph:
        del garbage
        gc.collect()
        add, y, _ = adder(device), device.pool.allocate(64, stream), put(stream, np.arange(12345))
        add(stream, y, x, 5)
        Stream(device)
        assert device.free_memory > 0
    graph.launch()
    assert_array_equal(get(stream, y), NUMBERS + 5)


@pytest.mark.simulated
def test_the_cache_makes_room_during_a_capture(gpu, stream):
    gpu.gpus[0].capacity = 1000
    put(stream, np.arange(100))
    with capture(stream) as graph:
        x = put(stream, np.arange(90))
    graph.launch()
    assert_array_equal(get(stream, x), np.arange(90))


def test_another_thread_goes_on_using_the_stream(stream):
    add, x, y = adder(stream.device), put(stream), put(stream)
    with capture(stream) as graph:
        add(stream, x, x, 1)
        assert_array_equal(in_thread(lambda: add(stream, y, y, 7) or get(stream, y)), NUMBERS + 7)
    graph.launch()
    assert_array_equal([get(stream, x), get(stream, y)], [NUMBERS + 1, NUMBERS + 7])


@pytest.mark.parametrize("first_asked", [0, 1])
def test_a_launch_on_another_stream_is_in_that_stream_s_order(stream, first_asked):
    add, other = adder(stream.device), Stream(stream.device)
    x = put(other)
    with capture(stream) as graph:
        add(stream, x, x, 1)
    graph.launch(other)
    (stream, other)[first_asked].synchronize()
    assert_array_equal(get(other, x), NUMBERS + 1)


UNRECORDABLE = {
    "synchronize": lambda stream, x: stream.synchronize(),
    "synchronize the device": lambda stream, x: stream.device.synchronize(),
    "record": lambda stream, x: stream.record(),
    "ask": lambda stream, x: stream.is_done(),
    "wait": lambda stream, x: stream.wait(Stream(stream.device)),
    "be waited for": lambda stream, x: Stream(stream.device).wait(stream),
    "download": get,
    "capture": lambda stream, x: capture(Stream(stream.device)).__enter__(),
    "launch a graph": lambda stream, x: stream.capture.launch(),
}


@pytest.mark.parametrize("name", UNRECORDABLE)
def test_what_cannot_be_recorded_raises_and_spoils_nothing(stream, name):
    add, x = adder(stream.device), put(stream)
    with capture(stream) as graph:
        with pytest.raises(CaptureError, match="CUDA"):
            UNRECORDABLE[name](stream, x)
        add(stream, x, x, 1)
    graph.launch()
    assert_array_equal(get(stream, x), NUMBERS + 1)


def test_an_exception_abandons_the_capture(stream):
    add, x = adder(stream.device), put(stream)
    with pytest.raises(ZeroDivisionError), capture(stream) as graph:
        add(stream, x, x, 1)
        raise ZeroDivisionError
    with pytest.raises(CaptureError, match="failed"):
        graph.launch()
    add(stream, x, x, 2)
    assert_array_equal(get(stream, x), NUMBERS + 2)


def test_a_capture_that_another_library_spoilt_is_reported(stream):
    with pytest.raises(CaptureError, match="capture again"), capture(stream):
        with pytest.raises(CaptureError):
            cu.cuMemAlloc(256)
    assert_array_equal(get(stream, put(stream)), NUMBERS)


@pytest.mark.simulated
def test_a_replay_is_one_call_and_dropped_graphs_are_destroyed(gpu, stream):
    add, x = adder(stream.device), put(stream)
    gpu.fail("cuGraphInstantiateWithFlags", "OUT_OF_MEMORY")
    with capture(stream) as graph:
        add(stream, x, x, 1)
    gpu.counts.clear()
    graph.launch()
    assert gpu.counts == {"graph_launches": 1}
    del graph
    get_device().synchronize()
    assert (gpu.live("Graph"), gpu.live("Executable")) == (0, 0)
