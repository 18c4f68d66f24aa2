"""Filling and copying memory, in a stream's order. Device memory is given by address, and the destination is first."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tracegrad.cuda.devices import Device
from tracegrad.cuda.driver import CudaError, cu
from tracegrad.cuda.memory import Block
from tracegrad.cuda.streams import Stream

_CHUNK = 4 << 20  # the host stages one while the last is on its way


class _PinnedBytes:
    """The base of a NumPy array in pinned memory."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.__array_interface__ = {
            "version": 3,
            "shape": (block.nbytes,),
            "typestr": "|u1",
            "data": (block.address, 0),
        }


def pinned_empty(device: Device, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Like `np.empty`, in memory that `upload` and `download` use directly."""
    dtype = np.dtype(dtype)
    if dtype.hasobject:
        raise TypeError("pinned memory cannot hold Python objects")
    block = device.pinned.allocate(math.prod(shape) * dtype.itemsize)
    return np.asarray(_PinnedBytes(block)).view(dtype).reshape(shape)


def memset(stream: Stream, address: int, byte: int, nbytes: int) -> None:
    if nbytes:
        cu.cuMemsetD8Async(address, byte, nbytes, stream.prepare())


def copy(stream: Stream, to: int, source: int, nbytes: int) -> None:
    """Within the stream's device. The two ranges must not overlap."""
    if nbytes:
        cu.cuMemcpyDtoDAsync(to, source, nbytes, stream.prepare())


def copy_between(stream: Stream, to: int, source_stream: Stream, source: int, nbytes: int) -> None:
    """From the device of `source_stream` to that of `stream`: after the work so far on both, before any later work."""
    if not nbytes:
        return
    _allow_direct_copies(stream.device, source_stream.device)
    stream.wait(source_stream)
    cu.cuMemcpyPeerAsync(to, stream.device.context, source, source_stream.device.context, nbytes, stream.prepare())
    source_stream.wait(stream)


def upload(stream: Stream, to: int, array: np.ndarray) -> None:
    """Copies the elements, in C order, without waiting for the device.

    An ordinary array has been read when this returns, and a graph replays those values. A contiguous one from
    `pinned_empty` is read when the stream gets there, at each replay too, and must be left alone until then.
    """
    if array.dtype.hasobject:
        raise TypeError("a GPU cannot hold Python objects")
    if array.flags.c_contiguous and (block := _pinned_block(array)) is not None:
        if array.nbytes:
            block.used_on(stream)
            cu.cuMemcpyHtoDAsync(to, array.ctypes.data, array.nbytes, stream.prepare())
        return
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    for start in range(0, data.size, _CHUNK):
        chunk = data[start : start + _CHUNK]
        staged = pinned_empty(stream.device, chunk.shape, np.uint8)
        staged[:] = chunk
        upload(stream, to + start, staged)


def download(stream: Stream, into: np.ndarray, source: int, wait: bool = True) -> None:
    """Fills a C-contiguous array. One from `pinned_empty` allows `wait=False`: synchronise before reading it."""
    if not (into.flags.c_contiguous and into.flags.writeable) or into.dtype.hasobject:
        raise ValueError("a download needs a writable, C-contiguous array of numbers")
    if wait:
        stream.refuse_capture("a download that waits")
    elif (block := _pinned_block(into)) is not None:
        block.used_on(stream)
    else:
        raise ValueError("a download that does not wait needs an array from pinned_empty")
    if into.nbytes:
        cu.cuMemcpyDtoHAsync(into.ctypes.data, source, into.nbytes, stream.prepare())
    if wait:
        stream.synchronize()


def _pinned_block(array: Any) -> Block | None:
    while isinstance(array, np.ndarray):
        array = array.base
    return array.block if isinstance(array, _PinnedBytes) else None


def _allow_direct_copies(device: Device, peer: Device) -> None:
    """Without this, the driver takes each copy through the host."""
    if peer is device or peer in device.peers:
        return
    if cu.cuDeviceCanAccessPeer(device.handle, peer.handle):
        device.activate()
        try:
            cu.cuCtxEnablePeerAccess(peer.context, 0)
        except CudaError as error:
            if error.status not in ("CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED", "CUDA_ERROR_TOO_MANY_PEERS"):
                raise
    device.peers.add(peer)
