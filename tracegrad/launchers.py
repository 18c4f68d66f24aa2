"""What `mpiexec` or `srun` has told this process through its environment. Nothing here loads MPI."""

from __future__ import annotations

import importlib
import os
import stat
import sys
from typing import Any, NamedTuple

HYDRA = "MPICH's or Intel's mpiexec"
_CLAIM = "_TRACEGRAD_RANK"  # a rank's children inherit the launcher's variables, and this one with them
local_rank_by_mpi = 0


class Launch(NamedTuple):
    launcher: str
    rank: int
    least_size: int  # some launchers do not say how many ranks there are
    local_rank: int | None


# The variables of the rank, the size and the local rank. An mpiexec comes before srun, which it may run inside.
_LAUNCHERS = (
    ("Open MPI's mpiexec", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    (HYDRA, "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    (HYDRA, "PMI_ID", "", "MPI_LOCALRANKID"),
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None


def _told() -> Launch | None:
    for launcher, *variables in _LAUNCHERS:
        rank, size, local_rank = map(_number, variables)
        # A batch script has a task's variables but no step's, and a shell from `srun --pty` is one process.
        if launcher == "srun" and (size is None or "SLURM_PTY_PORT" in os.environ):
            continue
        if rank is not None and local_rank is not None:
            return None if size == 1 else Launch(launcher, rank, size or rank + 1, local_rank)
    rank, size = _number("PMI_RANK" if "PMI_RANK" in os.environ else "PMIX_RANK"), _number("PMI_SIZE")
    if rank is None or size == 1 or "SLURM_PTY_PORT" in os.environ:
        return None
    return Launch("a PMI or PMIx launcher", rank, size or rank + 1, _number("PMI_LOCAL_RANK"))


def is_child_of_rank() -> bool:
    """A job that a rank launches has other variables, and its processes are ranks."""
    process, _, launch = os.environ.get(_CLAIM, "").partition(" ")
    return launch == repr(_told()) and process != str(os.getpid())


def launch() -> Launch | None:
    """None if this process is on its own."""
    return None if is_child_of_rank() else _told()


def local_rank() -> int:
    """Known before the job is joined, if the launcher tells it. A rank's children have that of their parent."""
    told = _told()
    return told.local_rank if told and told.local_rank is not None else local_rank_by_mpi


def claim() -> None:
    """Keeps the processes that this one starts from taking themselves for its rank."""
    if found := launch():
        os.environ[_CLAIM] = f"{os.getpid()} {found!r}"


def has_lost_line() -> bool:
    """Whether the socket that the launcher handed down was closed on the way, as `subprocess` does."""
    if (descriptor := _number("PMI_FD")) is None:
        return False
    try:
        return not stat.S_ISSOCK(os.fstat(descriptor).st_mode)
    except OSError:
        return True


def watch_for_early_failure() -> None:
    """MPICH's mpiexec lets the others wait for ever for a rank that fails before it has joined."""
    process, usual = os.getpid(), sys.excepthook

    def failed(kind: Any, error: BaseException, trace: Any) -> None:
        if os.getpid() != process or "tracegrad.distributed" in sys.modules:
            usual(kind, error, trace)
        else:
            importlib.import_module("tracegrad.distributed.ending").main_failed(usual, kind, error, trace)

    if launch() and not has_lost_line():
        failed.__wrapped__ = usual  # type: ignore[attr-defined]
        sys.excepthook = failed
