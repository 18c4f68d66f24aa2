"""For a rank's script: a simulated GPU and the stand-in NCCL, or with TRACEGRAD_TEST_GPU=real the rank's own."""

import os
from contextlib import ExitStack

import pytest

import tracegrad as tg
from tracegrad import distributed as dist
from tracegrad.nccl import api

_forever = ExitStack()  # the simulation must outlast the hooks that end the job


def take_gpu():
    """The machine and the stand-in, which are None on real hardware."""
    machine = nccl = None
    if os.environ.get("TRACEGRAD_TEST_GPU") != "real":
        dist.size()  # so that MPI is started as for any user
        from mpi4py import MPI

        from tests.gpu.driver import preferring_faults, simulate
        from tests.gpu.driver.machine import Gpu
        from tests.gpu.driver.nccl import StandIn

        machine = _forever.enter_context(simulate())
        machine.gpus = [Gpu(f"Simulated H100 {index}", (9, 0)) for index in range(dist.local_size())]
        nccl, patch = StandIn(machine, MPI.COMM_WORLD.Dup()), pytest.MonkeyPatch()
        patch.setattr(api, "_open_library", lambda: nccl)
        patch.setattr(api.Library, "failure", preferring_faults(machine, api.Library.failure))
    tg.config.device, tg.config.warn_float64 = "cuda", False
    return machine, nccl
