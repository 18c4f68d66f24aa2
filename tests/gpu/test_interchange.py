"""DLPack and `__cuda_array_interface__`, both ways."""

import weakref

import ml_dtypes
import numpy as np
import pytest

import tracegrad as tg
from tests.gpu.comparing import assert_on_gpu, normal, on_gpu
from tracegrad.cuda import dlpack, transfers
from tracegrad.cuda.streams import Stream

pytestmark = on_gpu
X = normal(4, 8)


class ByInterface:
    """Another library's array: what `pick` makes of a copy of `X`, which a stream of that library has yet to fill."""

    def __init__(self, pick=lambda x: x, read_only=False):
        self.stream = tg.cuda.new_stream()
        self.block, self.expected = self.stream.device.pool.allocate(X.nbytes, self.stream), pick(X)
        transfers.upload(self.stream, self.block.address, X)
        self.address = self.block.address + self.expected.ctypes.data - X.ctypes.data
        self.__cuda_array_interface__ = {
            **self.expected.__array_interface__,
            "data": (self.address, read_only),
            "stream": int(self.stream),
        }


class ByDlpack:
    """The same, in capsules that NumPy has filled in for the host's array."""

    def __init__(self, pick=lambda x: x, read_only=False):
        self.memory = ByInterface(pick)
        self.expected, self.address, self.read_only = self.memory.expected, self.memory.address, read_only

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream, **options):
        Stream(self.memory.stream.device, stream).wait(self.memory.stream)
        self.__array_interface__ = {**self.expected.__array_interface__, "data": (self.address, self.read_only)}
        capsule = np.asarray(self).__dlpack__(**options)
        del self.__array_interface__
        dlpack.managed(capsule).tensor.device_type = 2
        return capsule


class ByLegacyDlpack(ByDlpack):
    def __dlpack__(self, stream):
        return super().__dlpack__(stream)


PRODUCERS = [ByInterface, ByDlpack, ByLegacyDlpack]


@pytest.mark.parametrize("producer", PRODUCERS)
def test_an_array_is_borrowed_without_a_copy_until_our_work_on_it_ends(producer):
    foreign = producer(lambda x: x[1:])
    x = tg.device_put(foreign)
    assert x.__cuda_array_interface__["data"] == (foreign.address, False)
    doubled, weak = x * 2, weakref.ref(foreign)
    del foreign, x
    assert weak() is not None
    assert_on_gpu(doubled, X[1:] * 2)
    tg.cuda.synchronize()
    assert weak() is None


@pytest.mark.parametrize("producer", [ByInterface, ByDlpack])
@pytest.mark.parametrize(
    "pick", [np.transpose, lambda x: x[::-1, 5:0:-2], lambda x: x[1, 1:], lambda x: x[0, 3, ...], lambda x: x[2:2]]
)
def test_strided_and_unaligned_arrays_are_copied(producer, pick):
    assert_on_gpu(tg.jit(lambda x: x + 1)(producer(pick)), pick(X) + 1)


@pytest.mark.parametrize("producer", [ByInterface, ByDlpack])
def test_a_write_reaches_the_other_library_or_raises(producer):
    write, foreign = tg.jit(lambda x: x.fill(7)), producer()
    write(foreign)
    assert_on_gpu(tg.device_put(foreign), np.full_like(X, 7))
    for unwritable in (producer(read_only=True), producer(lambda x: x[:, :4]), producer(lambda x: x[0, 1:])):
        with pytest.raises(ValueError, match="read-only"):
            write(unwritable)


def test_the_other_library_may_write_as_soon_as_the_call_returns():
    foreign = ByInterface()
    doubled = tg.jit(lambda x: x * 2)(foreign)
    transfers.memset(foreign.stream, foreign.address, 0, X.nbytes)
    foreign.stream.synchronize()
    assert_on_gpu(doubled, X * 2)


def test_a_captured_array_is_never_stale_even_if_it_must_be_copied():
    foreign = ByInterface(np.transpose)
    f = tg.jit(lambda x: x + foreign)
    assert_on_gpu(f(X.T), 2 * X.T)
    transfers.memset(foreign.stream, foreign.address, 0, X.nbytes)
    assert_on_gpu(f(X.T), X.T)


def test_transforms_take_them_without_jit():
    assert_on_gpu(tg.grad(lambda x: (x * x).sum())(ByDlpack()), 2 * X)
    assert_on_gpu(tg.vmap(np.sum)(ByInterface()), X.sum(1))


def test_a_class_whose_arrays_may_be_on_either_device():
    class Either(ByDlpack):
        on_host = False

        def __dlpack_device__(self):
            return (1 if self.on_host else 2), 0

        def __array__(self, dtype=None, copy=None):
            return X

    f, host = tg.jit(np.negative), Either()
    host.on_host = True
    for _ in range(2):
        assert type(f(host)) is np.ndarray
        assert_on_gpu(f(Either()), -X)


@pytest.mark.parametrize("stream", [None, 1, "own"])
@pytest.mark.parametrize("max_version", [None, (1, 2)])
def test_a_capsule_has_our_memory_ready_on_the_consumers_stream(stream, max_version):
    x = tg.device_put(X) + 1
    theirs = tg.cuda.new_stream() if stream == "own" else x.contents.device.legacy_stream
    capsule = x.__dlpack__(stream=stream and int(theirs), max_version=max_version)
    assert ("versioned" in repr(capsule)) == (max_version is not None)
    tensor, found, weak = dlpack.managed(capsule).tensor, np.empty_like(X), weakref.ref(x.contents)
    assert (tensor.device_type, tensor.device_id, tensor.shape[:2], tensor.data) == (2, 0, [4, 8], x.contents.address)
    del x
    transfers.download(theirs, found, tensor.data)
    np.testing.assert_array_equal(found, X + 1)
    assert weak() is not None
    del capsule
    assert weak() is None


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint32, np.float16, np.float64, np.complex64, np.complex128])
def test_numpy_reads_our_capsules(dtype):
    expected = np.arange(6).reshape(2, 3).astype(dtype)
    np.testing.assert_array_equal(np.from_dlpack(tg.device_put(expected), device="cpu"), expected, strict=True)


def test_bfloat16_goes_by_dlpack_alone():
    x = tg.device_put(X.astype(ml_dtypes.bfloat16))
    assert dlpack.consume(x, 1)[1:4] == (x.contents.address, x.dtype, x.shape)
    assert dlpack.managed(capsule := x.__dlpack__()).tensor.code == 4 and capsule
    assert not hasattr(x, "__cuda_array_interface__")


def test_what_a_capsule_is_refused_for():
    x = tg.device_put(X)
    assert dlpack.managed(capsule := x.__dlpack__(copy=True)).tensor.data != x.contents.address and capsule
    with pytest.raises(ValueError, match="no stream 0"):
        x.__dlpack__(stream=0)
    with pytest.raises(BufferError, match="only as a copy"):
        x.__dlpack__(dl_device=(1, 0), copy=False)
    with pytest.raises(BufferError, match="readonly"):
        tg.device_put(ByInterface(read_only=True)).__dlpack__()


def test_the_interface_names_a_stream_on_which_the_data_is_ready():
    with tg.cuda.new_stream():
        x = tg.device_put(X) + 1
    interface, found = x.__cuda_array_interface__, np.empty_like(X)
    assert [interface[key] for key in ("version", "shape", "typestr", "strides")] == [3, (4, 8), "<f4", None]
    transfers.download(Stream(x.contents.device, interface["stream"]), found, interface["data"][0])
    np.testing.assert_array_equal(found, X + 1)
    assert x[:0].__cuda_array_interface__["data"] == (0, False)
