"""The processes of the job, which this one joins the first time that it asks about them."""

from __future__ import annotations

import os
import sys
import threading
from collections import Counter
from collections.abc import Collection, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from tracegrad import configuration, launchers
from tracegrad.launchers import Launch


class Job(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    # Our own communicators, so that a user's messages never meet ours. A process on its own has none.
    greetings: Any = None
    payloads: Any = None
    notes: Any = None  # for Python's own use
    turns: Any = None  # for `distributed.gpu`
    process: int = 0  # a forked child has another
    has_started_mpi: bool = False


joined: Job | None = None
_joining = threading.RLock()


def rank() -> int:
    """This process's number, from 0 to `size() - 1`."""
    return job().rank


def size() -> int:
    """The number of processes that the launcher started, or 1 without one."""
    return job().size


def local_rank() -> int:
    """This process's number among those on its machine, from 0 to `local_size() - 1`."""
    return job().local_rank


def local_size() -> int:
    """The number of the job's processes on this machine."""
    return job().local_size


def mpi() -> Any:
    """mpi4py's module, for a job of several ranks."""
    job()
    return sys.modules["mpi4py.MPI"]


def job() -> Job:
    """The first call returns once every rank has made its own."""
    global joined
    if joined is None:
        with _joining:
            if joined is None:
                joined = _join()
                if joined.size > 1:
                    from tracegrad.distributed import ending

                    ending.watch()
    return joined


def _join() -> Job:
    launch = launchers.launch()
    if launch is None and ("mpi4py.MPI" not in sys.modules or launchers.is_child_of_rank()):
        return Job()
    launchers.claim()
    is_ours = "mpi4py.MPI" not in sys.modules
    module = load(launch) if launch else sys.modules["mpi4py.MPI"]
    if not module.Is_initialized():
        if launch is None:
            return Job()
        module.Init_thread(getattr(module, f"THREAD_{sys.modules['mpi4py'].rc.thread_level.upper()}"))
    if module.Is_finalized():
        raise RuntimeError("MPI has been finalized, so this process cannot join its job; call MPI.Finalize() last")
    everyone = module.COMM_WORLD
    if launch and everyone.size < launch.least_size:
        raise RuntimeError(_wrong_launcher(launch, module, f"sees {everyone.size}"))
    if everyone.size == 1:
        return Job()
    greetings, payloads, notes, turns = (everyone.Dup() for _ in range(4))
    for communicator in (greetings, payloads):
        communicator.Set_errhandler(module.ERRORS_ARE_FATAL)  # native code does not look at what MPI returns
    machine = notes.Split_type(module.COMM_TYPE_SHARED)
    local = machine.rank, machine.size
    launchers.local_rank_by_mpi = machine.rank
    cores = configuration.usable_cores()
    configuration.limit_default_threads(share_of_cores(cores, machine.allgather(cores)))
    machine.Free()
    return Job(everyone.rank, everyone.size, *local, greetings, payloads, notes, turns, os.getpid(), is_ours)


def share_of_cores(own: Collection[int], all_ranks: Sequence[Collection[int]]) -> int:
    """Each core is divided among the ranks that may run on it."""
    users = Counter(core for cores in all_ranks for core in cores)
    return max(1, int(sum(Fraction(1, users[core]) for core in own)))


def load(launch: Launch) -> Any:
    """mpi4py's module, if it suits the launcher. MPI is not started, since the wrong one would crash there."""
    if "mpi4py.MPI" in sys.modules and sys.modules["mpi4py.MPI"].Is_initialized():
        return sys.modules["mpi4py.MPI"]
    started = f"{launch.launcher} started this process as rank {launch.rank}"
    if launchers.has_lost_line():
        raise RuntimeError(
            f"{started}, but its line to the launcher (PMI_FD) is closed. Launch Python directly, or keep the "
            "line open with close_fds=False. If this is a rank's child, import tracegrad.distributed in the rank first"
        )
    try:
        import mpi4py

        mpi4py.rc.initialize = mpi4py.rc.finalize = False  # a forked child would finalize too
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            f"{started}, but MPI cannot be loaded ({error}). Run `pip install 'tracegrad[mpi]'`; or for a cluster's "
            "own MPI, load its module and run `pip install mpi4py`"
        ) from None
    vendor, speaks_only_pmix = MPI.get_vendor()[0], "PMIX_RANK" in os.environ and "PMI_FD" not in os.environ
    if (vendor == "Open MPI" and launch.launcher == launchers.HYDRA) or (speaks_only_pmix and _is_wheel(vendor)):
        raise RuntimeError(_wrong_launcher(launch, MPI, "cannot talk to it"))
    return MPI


def _is_wheel(vendor: str) -> bool:
    """mpi4py prefers the mpich wheel, which has no PMIx."""
    from importlib.metadata import distributions

    return vendor == "MPICH" and "MPI4PY_LIBMPI" not in os.environ and any(True for _ in distributions(name="mpich"))


def _wrong_launcher(launch: Launch, module: Any, fault: str) -> str:
    fix = (
        "Give srun an --mpi= that it speaks (see `srun --mpi=list`)" if launch.launcher == "srun" else "Use its mpiexec"
    )
    return (
        f"{launch.launcher} started {launch.least_size} or more ranks, but the MPI that mpi4py loaded, "
        f"{module.get_vendor()[0]}, {fault}. {fix}; or have the launcher's own MPI loaded, with `pip uninstall mpich` "
        "or by setting MPI4PY_LIBMPI to its libmpi.so"
    )
