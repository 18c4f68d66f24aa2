import asyncio
import copy
import pickle

import pytest
from numpy.testing import assert_array_equal

import tracegrad as tg
from tests.cuda.helpers import NUMBERS, adder, get, in_thread, put
from tracegrad import launchers
from tracegrad.cuda.devices import context_device, device_of, devices, get_device, list_contexts, reg_context
from tracegrad.cuda.driver import Unavailable, cu
from tracegrad.cuda.streams import Stream


def test_there_is_one_object_for_each_device(gpu):
    device = get_device()
    same = [get_device("cuda:0"), get_device(device), devices()[0], copy.copy(device)]
    assert all(other is device for other in [*same, pickle.loads(pickle.dumps(device))])
    assert str(device) == "cuda:0" and 0 < device.free_memory <= device.total_memory


@pytest.mark.simulated
def test_a_device_describes_itself(gpu):
    device = get_device("cuda:1")
    assert repr(device) == "<cuda:1: Simulated A100, sm_80, 1.07 GB>"
    assert device.capability == (8, 0)
    block = device.pool.allocate(1000)
    assert device.free_memory == 2**30 - 1000 and device_of(block.address + 999) is device


def test_no_such_device(gpu):
    with pytest.raises(Unavailable, match=r"no cuda:99: CUDA sees \d+ GPU.*CUDA_VISIBLE_DEVICES"):
        get_device("cuda:99")


@pytest.mark.parametrize("name", ["gpu", "cpu", "cuda:", "cuda:-1", "cuda:0 ", "CUDA", "", 0, None])
def test_what_is_not_a_device_s_name(name):
    with pytest.raises(ValueError if isinstance(name, str) else TypeError, match="cuda:"):
        get_device(name)


@pytest.mark.simulated
def test_an_old_gpu_is_refused_and_not_listed(gpu):
    gpu.gpus[0].capability, gpu.gpus[1].capability = (7, 0), (7, 5)
    with pytest.raises(Unavailable, match=r"CUDA device 0.*sm_70.*sm_75"):
        get_device()
    assert list(map(str, devices())) == ["cuda:1"]


@pytest.mark.simulated
def test_a_device_is_started_only_when_used_and_may_be_full_then(gpu):
    first, _ = devices()
    gpu.fail("cuDevicePrimaryCtxRetain", "OUT_OF_MEMORY")
    with pytest.raises(MemoryError, match="CUDA"):
        put(first.stream)
    assert_array_equal(get(first.stream, put(first.stream)), NUMBERS)
    assert gpu.live("Gpu") == 1


@pytest.mark.simulated
@pytest.mark.parametrize(("local_rank", "name"), [(1, "cuda:1"), (2, "cuda:0")])
def test_the_default_gpu_follows_the_local_rank(gpu, monkeypatch, local_rank, name):
    for variable, number in {"PMI_RANK": 5, "PMI_SIZE": 6, "MPI_LOCALRANKID": local_rank}.items():
        monkeypatch.setenv(variable, str(number))
    monkeypatch.setattr("tracegrad.cuda.devices._local_rank", launchers.local_rank)
    assert (str(get_device()), str(get_device("cuda:0"))) == (name, "cuda:0")


def test_named_contexts(gpu):
    last = devices()[-1]
    reg_context("encoder", "cuda")
    reg_context("decoder", last)
    assert list_contexts() == ["encoder", "decoder"]
    assert tg.cuda.get_context("encoder") == "cuda:0"
    assert context_device("encoder") is get_device() and get_device("decoder") is last
    for taken in ["encoder", "cuda:1", "cpu"]:
        with pytest.raises(ValueError, match="taken"):
            reg_context(taken, "cuda")
    with pytest.raises(ValueError, match="reg_context"):
        context_device("critic")


def test_the_current_stream_nests_and_belongs_to_its_thread(gpu):
    device = get_device()
    first, second = Stream(device), Stream(device)
    with first:
        with second, first:
            assert device.stream is first
        with pytest.raises(KeyError), second:
            assert device.stream is second
            raise KeyError
        assert device.stream is first and in_thread(lambda: device.stream) is device.default_stream
    assert device.stream is device.default_stream


def test_each_task_has_its_own_current_stream(gpu):
    async def task():
        with Stream(get_device()) as stream:
            await asyncio.sleep(0)
            return get_device().stream is stream

    async def both():
        return await asyncio.gather(task(), task())

    assert asyncio.run(both()) == [True, True]


@pytest.mark.simulated
def test_two_devices_keep_apart(gpu):
    first, second = devices()
    with Stream(second) as chosen:
        assert (first.stream, second.stream) == (first.default_stream, chosen)
        work = [(device.stream, adder(device), put(device.stream)) for device in (first, second)]
    for amount, (stream, add, x) in enumerate(work):
        add(stream, x, x, amount)
    assert_array_equal([get(stream, x) for stream, _, x in work], [NUMBERS, NUMBERS + 1])


def test_any_thread_may_call_whatever_context_it_has(stream):
    x = in_thread(lambda: put(stream))
    add = in_thread(lambda: adder(stream.device))
    in_thread(lambda: add(stream, x, x, 1))
    cu.cuCtxSetCurrent(0)  # as another library might
    assert_array_equal(get(stream, x), NUMBERS + 1)
