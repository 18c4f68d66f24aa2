"""The driver's functions for memory. Freeing waits for nothing, as its documentation allows, so early frees fault."""

import ctypes

from tests.gpu.driver.calls import put, require
from tests.gpu.driver.headers import constants
from tests.gpu.driver.machine import Gpu, UseAfterFree


def cuMemGetInfo(machine, free, total):
    gpu = machine.current()
    machine.unsafe()
    put(free, gpu.capacity - gpu.used)
    put(total, gpu.capacity)


def cuMemAlloc(machine, out, nbytes):
    gpu = machine.current()
    machine.unsafe()
    require(nbytes)
    require(gpu.used + nbytes <= gpu.capacity, "OUT_OF_MEMORY")
    address = machine.memory.allocate(nbytes)
    machine.allocations.add(address, nbytes, gpu)
    gpu.used += nbytes
    machine.counts["allocations"] += 1
    put(out, address)


def cuMemFree(machine, address):
    machine.current()
    machine.unsafe()
    nbytes, gpu = machine.allocations.remove(address)
    machine.memory.free(address)
    gpu.used -= nbytes
    machine.counts["frees"] += 1


def cuMemHostAlloc(machine, out, nbytes, flags):
    machine.current()
    machine.unsafe()
    require(nbytes and flags == constants()["CU_MEMHOSTALLOC_PORTABLE"])
    require(nbytes <= 1 << 30, "OUT_OF_MEMORY")
    storage = ctypes.create_string_buffer(nbytes + 256)
    ctypes.memset(storage, 0xFF, len(storage))
    address = -(-ctypes.addressof(storage) // 256) * 256
    machine.pinned.add(address, nbytes, storage)
    machine.counts["pinned_allocations"] += 1
    put(out, address)


def cuMemFreeHost(machine, address):
    machine.current()
    machine.unsafe()
    machine.pinned.remove(address)


def cuPointerGetAttribute(machine, out, attribute, address):
    assert attribute == constants()["CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL"]
    require(owner := machine.allocations.owner(address))
    put(out, machine.gpus.index(owner), ctypes.c_int)


def _within(machine, gpu, address, nbytes):
    require(machine.allocations.owner(address, nbytes) is gpu)


def _count_copy(machine, kind):
    machine.counts.update(["copies", kind])


def _pinned(machine, address, nbytes):
    """For pinned memory, a function that gives its address for as long as it is allocated. None if it is pageable."""
    storage = machine.pinned.owner(address)
    if storage is None:
        return None
    require(machine.pinned.owner(address, nbytes) is storage)

    def checked():
        if machine.pinned.owner(address) is not storage:
            raise UseAfterFree(f"the pinned memory at {address:#x} was freed before a copy that used it")
        return address

    return checked


def cuMemsetD8Async(machine, address, byte, nbytes, stream):
    cuMemsetD2D8Async(machine, address, nbytes, byte, nbytes, 1, stream)


def cuMemsetD2D8Async(machine, address, pitch, byte, width, height, stream):
    stream = machine.stream(stream)
    require(pitch >= width)
    _within(machine, stream.gpu, address, (height - 1) * pitch + width)

    def run():
        for row in range(height):
            machine.memory.write(address + row * pitch, bytes([byte]) * width)

    machine.enqueue(stream, run)
    machine.counts["memsets"] += 1


def cuMemcpyHtoDAsync(machine, to, source, nbytes, stream):
    stream = machine.stream(stream)
    _within(machine, stream.gpu, to, nbytes)
    if pinned := _pinned(machine, source, nbytes):
        machine.enqueue(stream, lambda: machine.memory.write(to, ctypes.string_at(pinned(), nbytes)))
    else:  # pageable memory is read at once, and arrives later
        data = ctypes.string_at(source, nbytes)
        machine.enqueue(machine.uncaptured(stream), lambda: machine.memory.write(to, data))
    _count_copy(machine, "uploads")


def cuMemcpyDtoHAsync(machine, to, source, nbytes, stream):
    stream = machine.stream(stream)
    _within(machine, stream.gpu, source, nbytes)
    _count_copy(machine, "downloads")
    if pinned := _pinned(machine, to, nbytes):
        machine.enqueue(stream, lambda: ctypes.memmove(pinned(), machine.memory.read(source, nbytes), nbytes))
    else:  # the call returns only once pageable memory is filled
        machine.reach(machine.uncaptured(stream).end())
        machine.enqueue(stream, lambda: ctypes.memmove(to, machine.memory.read(source, nbytes), nbytes))
        machine.reach(stream.end())


def cuMemcpyDtoDAsync(machine, to, source, nbytes, stream):
    stream = machine.stream(stream)
    _copy(machine, stream, to, stream.gpu, source, stream.gpu, nbytes)
    _count_copy(machine, "device_copies")


def cuMemcpyPeerAsync(machine, to, to_context, source, source_context, nbytes, stream):
    to_gpu, source_gpu = machine.find(to_context, Gpu), machine.find(source_context, Gpu)
    _copy(machine, machine.uncaptured(machine.stream(stream)), to, to_gpu, source, source_gpu, nbytes)
    _count_copy(machine, "peer_copies")


def _copy(machine, stream, to, to_gpu, source, source_gpu, nbytes):
    _within(machine, to_gpu, to, nbytes)
    _within(machine, source_gpu, source, nbytes)
    assert abs(to - source) >= nbytes, "a copy between ranges that overlap is undefined"
    machine.enqueue(stream, lambda: machine.memory.copy(to, source, nbytes))
