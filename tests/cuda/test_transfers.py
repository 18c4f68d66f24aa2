import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.cuda.helpers import NUMBERS, adder, get, put
from tracegrad.cuda import transfers
from tracegrad.cuda.devices import devices
from tracegrad.cuda.transfers import copy, copy_between, download, memset, pinned_empty, upload

GRID = np.arange(24).reshape(4, 6)
ARRAYS = [
    *(GRID.astype(dtype) for dtype in (bool, "i1", "f2", ml_dtypes.bfloat16, "c16")),
    *(GRID.T, GRID[::-1, ::2], GRID[:0], GRID[1, 2, ...], np.broadcast_to(GRID[0], (3, 6)), GRID[:1, 1]),
]


@pytest.mark.parametrize("array", ARRAYS)
def test_there_and_back(stream, array):
    assert_array_equal(get(stream, put(stream, array), array.dtype), array.ravel(), strict=True)


def test_a_long_array_goes_in_pieces_and_may_change_at_once(stream, monkeypatch):
    monkeypatch.setattr(transfers, "_CHUNK", 100)
    array = np.arange(1001)
    x = put(stream, array)
    array[:] = 0
    assert_array_equal(get(stream, x), np.arange(1001))


@pytest.mark.simulated
def test_an_upload_does_not_wait_until_the_host_is_far_ahead(gpu, stream):
    gpu.counts.clear()
    blocks = [put(stream, NUMBERS + step) for step in range(16)]
    assert gpu.counts["synchronizations"] == 0
    blocks += [put(stream, NUMBERS + step) for step in range(16, 40)]
    assert gpu.counts["pinned_allocations"] == 16
    assert_array_equal([get(stream, x) for x in blocks], NUMBERS + np.arange(40)[:, None])


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_pinned_arrays_are_ordinary_arrays(stream, shape):
    array = pinned_empty(stream.device, shape, ml_dtypes.bfloat16)
    array[...] = 3
    assert array.shape == shape
    assert_array_equal(get(stream, put(stream, array), array.dtype), np.full(array.size, 3))


@pytest.mark.simulated
def test_pinned_arrays_are_copied_directly_and_outlive_the_copy(gpu, stream):
    given, taken = (pinned_empty(stream.device, (2, 8), np.int64) for _ in range(2))
    given[1], taken[:] = NUMBERS, -1
    gpu.counts.clear()
    x = put(stream, given[1])
    download(stream, taken[0], x.address, wait=False)
    assert gpu.counts == {"allocations": 1, "copies": 2, "uploads": 1, "downloads": 1} and (taken == -1).all()
    del given
    pinned_empty(stream.device, (2, 8), np.int64)[:] = 0
    stream.device.pinned.empty_cache()
    stream.synchronize()
    assert_array_equal(taken, [NUMBERS, [-1] * 8])


def test_an_abandoned_download_does_not_land_in_a_later_array(stream):
    x = put(stream)
    download(stream, pinned_empty(stream.device, (8,), np.int64), x.address, wait=False)
    later = pinned_empty(stream.device, (8,), np.int64)
    later[:] = -1
    stream.synchronize()
    assert (later == -1).all()


def test_filling_and_copying_parts(stream):
    x, y = put(stream), put(stream, NUMBERS * 10)
    memset(stream, x.address + 8, 0xFF, 16)
    copy(stream, x.address + 48, y.address + 8, 16)
    memset(stream, 0, 0, 0)
    copy(stream, 0, 0, 0)
    assert get(stream, x).tolist() == [0, -1, -1, 3, 4, 5, 10, 20]


@pytest.mark.simulated
@pytest.mark.parametrize("refusal", [None, "PEER_ACCESS_ALREADY_ENABLED", "TOO_MANY_PEERS"])
@pytest.mark.parametrize("first_asked", [0, 1])
def test_a_copy_between_devices_is_ordered_on_both(gpu, refusal, first_asked):
    gpu.fail("cuCtxEnablePeerAccess", refusal, times=bool(refusal))
    source, target = (device.stream for device in devices())
    x, y = put(source), put(target, NUMBERS * 0)
    copy_between(target, y.address, source, x.address, 64)
    adder(source.device)(source, x, x, 1)
    assert not gpu.counts["synchronizations"] and len(gpu.gpus[1].peers) == (refusal is None)
    (source, target)[first_asked].synchronize()
    assert_array_equal([get(source, x), get(target, y)], [NUMBERS + 1, NUMBERS])


def test_what_cannot_be_transferred(stream):
    x = put(stream)
    for wrong in [np.empty(16, int)[::2], np.frombuffer(bytes(64)), np.empty(8, object)]:
        with pytest.raises(ValueError, match="writable, C-contiguous"):
            download(stream, wrong, x.address)
    with pytest.raises(ValueError, match="pinned_empty"):
        download(stream, np.empty(8), x.address, wait=False)
    with pytest.raises(TypeError, match="objects"):
        upload(stream, x.address, np.empty(8, object))
    with pytest.raises(TypeError, match="objects"):
        pinned_empty(stream.device, (8,), object)
