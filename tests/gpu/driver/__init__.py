"""A stand-in for the CUDA driver, cuBLAS and cuDNN, under the real `cuda.bindings`; see `simulate`."""

from contextlib import contextmanager
from functools import cache

import pytest

from tests.gpu.driver import cudnn
from tests.gpu.driver.library import install
from tests.gpu.driver.machine import Machine, UseAfterFree, WrongDevice
from tracegrad.cuda import cublas, devices, driver, memory
from tracegrad.cudnn import api

__all__ = ["Machine", "UseAfterFree", "WrongDevice", "install", "preferring_faults", "simulate"]


@contextmanager
def simulate():
    """Runs tracegrad on a fresh `Machine`. At the end, work that nothing waited for runs too, and may fault."""
    library, machine = install(), Machine()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "machine", machine)
        patch.setattr(driver.cu, "__dict__", {})
        patch.setattr(devices, "_opened", {})
        patch.setattr(devices, "_contexts", {})
        patch.setattr(cublas, "_open_library", lambda: library.dll)
        patch.setattr(api, "_loaded", cache(api._loaded.__wrapped__))
        patch.setattr(api, "_open_library", lambda: cudnn.stand_in(library))
        _pass_faults_on(patch, machine)
        _see_through_the_pool(patch, machine)
        yield machine
        machine.finish()
        if machine.raised:
            raise machine.raised


def preferring_faults(machine, check):
    """What was raised within a call is raised by it, in place of the error for its status."""

    def checked(*arguments):
        raised, machine.raised = machine.raised, None
        if raised:
            raise raised
        return check(*arguments)

    return checked


def _pass_faults_on(patch, machine):
    for owner in (driver, cublas.Library, api.Library):
        patch.setattr(owner, "failure", preferring_faults(machine, owner.failure))


def _see_through_the_pool(patch, machine):
    """Rounded sizes would hide an overrun, and a reused block the reading of memory that was never written."""
    reuse = memory.DevicePool._reuse

    def poisoning(pool, shelf, stream):
        address = reuse(pool, shelf, stream)
        if address is not None:
            with machine.lock:
                nbytes, gpu = machine.allocations.entries[address]
                queue = machine.objects.get(int(stream), gpu.streams[0])
                machine.enqueue(queue, lambda: machine.memory.poison(address, nbytes))
        return address

    patch.setattr(memory, "size_class", lambda nbytes: max(-(-nbytes // 4), 1) * 4)
    patch.setattr(memory.DevicePool, "_reuse", poisoning)
