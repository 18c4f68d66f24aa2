"""The processes of the job."""

from __future__ import annotations

import os
import sys
from functools import cache
from typing import Any

_LAUNCHERS = ("PMI_SIZE", "PMIX_RANK", "OMPI_COMM_WORLD_SIZE")


def mpi() -> Any:
    from mpi4py import MPI

    return MPI


@cache
def _place() -> tuple[int, int]:
    if "mpi4py.MPI" not in sys.modules and not any(name in os.environ for name in _LAUNCHERS):
        return 0, 1
    return mpi().COMM_WORLD.Get_rank(), mpi().COMM_WORLD.Get_size()


def rank() -> int:
    """This process's number, from 0 to `size() - 1`."""
    return _place()[0]


def size() -> int:
    """The number of processes that the launcher started, or 1 without one."""
    return _place()[1]
