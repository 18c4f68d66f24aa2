"""Handles, and the work that is queued through one."""

import ctypes
from dataclasses import dataclass

import numpy as np

from tests.gpu.driver.calls import put, require
from tests.gpu.driver.machine import Gpu
from tests.gpu.simulator import Misaligned


@dataclass(eq=False)
class Context:
    gpu: Gpu
    stream: int = 0


def cudnnCreate(machine, out):
    require(machine.thread.gpu, "NOT_INITIALIZED")
    machine.unsafe()
    put(out, machine.register(Context(machine.thread.gpu)))


def cudnnSetStream(machine, handle, stream):
    context(machine, handle).stream = stream


def context(machine, handle):
    require(isinstance(found := machine.objects.get(handle), Context), "BAD_PARAM")
    require(found.gpu is machine.thread.gpu and not found.gpu.sticky, "EXECUTION_FAILED")
    return found


def factors(dtype, *pointers):
    kind = ctypes.c_double if dtype == np.float64 else ctypes.c_float
    return [kind.from_address(pointer).value for pointer in pointers]


def as_tf32(values):
    return (values.astype(np.float32).view(np.uint32) & 0xFFFFE000).view(np.float32).astype(float)


class Work:
    """Reads and writes device memory, in float64, when its turn on the handle's stream comes."""

    def __init__(self, machine, handle):
        found = context(machine, handle)
        self._machine, self._gpu, self.stream = machine, found.gpu, machine.stream(found.stream)

    def queue(self, function):
        self._machine.enqueue(self.stream, np.errstate(all="ignore")(function))

    def _check(self, address):
        self._machine.check_owner(self._gpu, address, "cuDNN")
        if address % 16:
            raise Misaligned(f"cuDNN was given {address:#x}")

    def read(self, tensor, address):
        self._check(address)
        return tensor.view(self._machine.memory.read(address, tensor.nbytes)).astype(float)

    def write(self, tensor, address, values, alpha=1, beta=0):
        self._check(address)
        data = bytearray(tensor.nbytes)
        assert values.shape == tensor.shape
        tensor.view(data)[...] = alpha * values + (beta * self.read(tensor, address) if beta else 0)
        self._machine.memory.write(address, data)

    def spoil(self, address, nbytes):
        if nbytes:
            self._check(address)
            self._machine.memory.poison(address, nbytes)
