import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.cuda.helpers import NUMBERS, adder, get, in_thread, put
from tracegrad.cuda import memory, transfers
from tracegrad.cuda.devices import get_device
from tracegrad.cuda.graphs import capture
from tracegrad.cuda.memory import Statistics, size_class
from tracegrad.cuda.streams import Stream


def test_size_classes_are_few_and_waste_little():
    sizes = [*range(3000), *map(int, 2 ** np.random.default_rng(0).uniform(0, 30, 3000)), 2**36 + 1]
    for size in sizes:
        capacity = size_class(size)
        assert capacity % 256 == 0 and capacity > 0 and size_class(capacity) == capacity
        assert 0 <= capacity - size <= min(max(256, size / 8), 2**25)
    assert len(set(map(size_class, sizes))) < 170


def test_blocks_are_aligned_padded_and_shared_by_near_sizes(stream, monkeypatch):
    monkeypatch.setattr(memory, "size_class", size_class)  # the stand-in had made it exact
    pool = stream.device.pool
    blocks = [pool.allocate(nbytes, stream) for nbytes in (0, 0, 1, 255, 257, 9000)]
    assert len({block.address for block in blocks}) == 6
    for block in blocks:
        assert block.address % 256 == 0 and block.device is stream.device
        transfers.memset(stream, block.address, 0, -(-block.nbytes // 4) * 4)
    address = blocks.pop().address
    del block
    assert pool.allocate(9001, stream).address == address


@pytest.mark.simulated
def test_a_stream_reuses_its_blocks_without_waiting(gpu, stream):
    add, x = adder(stream.device), put(stream)
    gpu.counts.clear()
    for _ in range(10):
        y = stream.device.pool.allocate(64, stream)
        add(stream, y, x, 1)
        x = y
    assert gpu.counts == {"allocations": 1, "launches": 10}
    assert_array_equal(get(stream, x), NUMBERS + 10)


def test_a_block_is_not_reused_while_another_stream_may_read_it(stream):
    add, reader = adder(stream.device), Stream(stream.device)
    x, y = put(stream), put(reader)
    reader.wait(stream)
    x.used_on(reader)
    add(reader, y, x, 1)
    address, cycle = x.address, [x]
    cycle.append(cycle)
    del x, cycle
    gc.collect()
    zeros = put(stream, NUMBERS * 0)
    stream.synchronize()
    assert_array_equal(get(reader, y), NUMBERS + 1)
    later = put(stream)
    assert address in (zeros.address, later.address)


def test_another_stream_gets_a_block_once_its_work_is_done_but_not_the_work_after(stream):
    add, other, pool = adder(stream.device), Stream(stream.device), stream.device.pool
    x, y = put(stream), put(stream)
    add(stream, y, x, 1)
    address = x.address
    del x
    zeros = put(other, NUMBERS * 0)
    other.synchronize()
    assert_array_equal(get(stream, y), NUMBERS + 1)
    add(stream, y, y, 1)
    assert address in (zeros.address, pool.allocate(64, other).address)


def test_the_current_stream_is_the_default(stream):
    with stream:
        address = stream.device.pool.allocate(64).address
    assert stream.device.pool.allocate(64, stream).address == address


@pytest.mark.simulated
def test_statistics_and_emptying_the_cache(gpu, stream):
    pool, add = stream.device.pool, adder(stream.device)
    x, y = put(stream), put(stream)
    add(stream, y, x, 1)
    del x
    assert pool.statistics() == Statistics(in_use=64, cached=64, peak_in_use=128, allocations=2, driver_allocations=2)
    pool.allocate(64, stream)
    pool.empty_cache()  # must wait for the kernel that reads x
    assert pool.statistics() == (64, 0, 128, 3, 2) and gpu.gpus[0].used == 64
    assert_array_equal(get(stream, y), NUMBERS + 1)


@pytest.mark.simulated
def test_the_cache_and_then_the_garbage_make_room(gpu, stream):
    gpu.gpus[0].capacity, pool = 1000, stream.device.pool
    put(stream, np.arange(100))
    cycle = [pool.allocate(900, stream)]
    cycle.append(cycle)
    gc.collect()
    del cycle
    assert pool.allocate(1000, stream).nbytes == 1000 and gpu.counts["frees"] == 2


@pytest.mark.parametrize("nbytes", [2**50, 2**70])
def test_out_of_memory_leaves_the_device_usable(stream, nbytes):
    x, before = put(stream), stream.device.pool.statistics().in_use
    with pytest.raises(MemoryError, match=r"CUDA is out of memory: .* on cuda:0.* free\. Drop arrays"):
        stream.device.pool.allocate(nbytes, stream)
    assert stream.device.pool.statistics().in_use == before
    assert_array_equal([get(stream, x), get(stream, put(stream))], [NUMBERS] * 2)


@pytest.mark.simulated
def test_out_of_pinned_memory(gpu, stream):
    gpu.fail("cuMemHostAlloc", "OUT_OF_MEMORY", times=3)
    with pytest.raises(MemoryError, match="pinned host memory"):
        put(stream)
    assert_array_equal(get(stream, put(stream)), NUMBERS)


@pytest.mark.simulated
def test_wrong_requests(stream):
    with pytest.raises(ValueError, match="-1 bytes"):
        stream.device.pool.allocate(-1)
    with pytest.raises(TypeError):
        stream.device.pool.allocate(8.0)
    with pytest.raises(ValueError, match="stream on cuda:0"):
        get_device("cuda:1").pool.allocate(8, stream)


def test_threads_share_a_pool(stream):
    device, before = stream.device, stream.device.pool.statistics().in_use
    add = adder(device)

    def work(seed):
        own = Stream(device) if seed % 2 else stream
        x = put(own, NUMBERS + seed)
        for step in range(20):
            y = device.pool.allocate(64, own)
            add(own, y, x, 1)
            x = y
            if step == seed:
                device.empty_cache()
        return get(own, x)

    with ThreadPoolExecutor(4) as threads:
        assert_array_equal(list(threads.map(work, range(8))), NUMBERS + np.arange(8)[:, None] + 20)
    in_thread([put(stream)].clear)
    assert device.pool.statistics().in_use == before


def test_a_block_and_its_stream_may_be_collected_together(stream):
    other = Stream(stream.device)
    cycle = [other, stream.device.pool.allocate(64, other)]
    cycle.append(cycle)
    del other, cycle
    gc.collect()
    stream.record()
    with capture(stream):
        stream.device.pool.allocate(64, stream)
    stream.device.empty_cache()
