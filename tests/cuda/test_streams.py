import copy

import pytest
from numpy.testing import assert_array_equal

from tests.cuda.helpers import NUMBERS, PTX, adder, get, put
from tracegrad.cuda.devices import devices
from tracegrad.cuda.graphs import capture
from tracegrad.cuda.modules import Module
from tracegrad.cuda.streams import Stream


@pytest.mark.parametrize("by_event", [False, True])
def test_a_stream_waits_for_another(stream, by_event):
    add, other, x = adder(stream.device), Stream(stream.device), put(stream)
    other.wait(stream.record() if by_event else stream)
    add(other, x, x, 1)
    assert_array_equal(get(other, x), NUMBERS + 1)


@pytest.mark.simulated
def test_only_synchronizing_holds_the_host_and_only_as_far_as_asked(gpu, stream):
    other, x = Stream(stream.device), put(stream)
    gpu.counts.clear()
    event = stream.record()
    adder(stream.device)(stream, x, x, 1)
    other.wait(stream)
    assert not (event.is_done() or stream.is_done() or other.is_done() or gpu.counts["synchronizations"])
    event.synchronize()
    assert event.is_done() and not stream.is_done()
    stream.synchronize()
    assert stream.is_done() and not other.is_done()
    stream.device.synchronize()
    assert other.is_done()


def test_timing_marks(gpu, stream):
    add, x = adder(stream.device), put(stream)
    start = stream.record(timing=True)
    for _ in range(3):
        add(stream, x, x, 1)
    seconds = stream.record(timing=True).seconds_since(start)
    assert seconds == 0.003 if gpu.simulated else seconds > 0
    with pytest.raises(ValueError, match="timing=True"):
        stream.record().seconds_since(start)


@pytest.mark.simulated
def test_streams_on_two_devices_can_wait_but_share_no_clock(gpu):
    first, second = (device.stream for device in devices())
    start = first.record(timing=True)
    second.wait(start)
    second.synchronize()
    assert start.is_done()
    with pytest.raises(ValueError, match="clock"):
        second.record(timing=True).seconds_since(start)


@pytest.mark.parametrize("number", [1, 2, None])
def test_another_library_s_stream_is_used_and_not_destroyed(stream, number):
    foreign = Stream(stream.device, number or int(stream))
    x = put(foreign)
    stream.wait(foreign)
    del foreign
    assert_array_equal(get(stream, x), NUMBERS)
    del x
    stream.device.empty_cache()
    stream.synchronize()


@pytest.mark.simulated
def test_dropped_streams_and_events_do_not_pile_up(gpu, stream):
    for _ in range(20):
        Stream(stream.device).record()
    assert gpu.live("Stream") == 2 and gpu.live("Event") <= 1


def test_handles_cannot_be_copied_and_so_destroyed_twice(stream):
    x = put(stream)
    with capture(stream) as graph:
        adder(stream.device)(stream, x, x, 1)
    for owner in [stream, stream.record(), x, Module(stream.device, PTX), graph]:
        with pytest.raises(TypeError, match="cannot be copied"):
            copy.copy(owner)
