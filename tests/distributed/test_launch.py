"""How a job starts and ends."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.distributed.jobs import launch
from tracegrad import launchers
from tracegrad.distributed import world

ENDINGS = Path(__file__).with_name("ranks") / "endings.py"
STEP = "SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_NTASKS=16 SLURM_STEP_NUM_TASKS=8"
HYDRA = "PMI_RANK=2 PMI_SIZE=3 MPI_LOCALRANKID=0"


def variables(text):
    return dict(pair.split("=") for pair in text.split())


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ("", None),
        (HYDRA, (2, 3, 0)),
        ("PMI_RANK=0 PMI_SIZE=1 MPI_LOCALRANKID=0", None),
        ("PMI_ID=2 PMI_PORT=node:1 MPI_LOCALRANKID=2", (2, 3, 2)),
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 PMIX_RANK=1", (1, 4, 1)),
        ("PMIX_RANK=1", (1, 2, None)),
        (f"{STEP} PMI_RANK=5 PMI_SIZE=8", (5, 8, 1)),
        (f"{STEP} PMIX_RANK=5", (5, 8, 1)),
        (f"{STEP} {HYDRA}", (2, 3, 0)),
        (f"{STEP} SLURM_PTY_PORT=1", None),
        ("SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=16", None),  # a batch script
    ],
)
def test_launchers_are_recognised(monkeypatch, environment, expected):
    monkeypatch.setattr(os, "environ", variables(environment))
    found = launchers.launch()
    assert (found and found[1:]) == expected


def test_a_child_is_no_rank_unless_it_is_launched_itself(monkeypatch):
    monkeypatch.setattr(os, "environ", variables(STEP))
    launchers.claim()
    assert launchers.launch()
    monkeypatch.setattr(os, "getpid", lambda: -1)
    assert (launchers.launch(), launchers.local_rank()) == (None, 1)
    os.environ.update(variables(HYDRA))
    assert launchers.launch().rank == 2


@pytest.mark.parametrize(
    ("masks", "share"),
    [([range(8)] * 3, 2), ([range(2)] * 3, 1), ([range(4), range(4, 8)], 4), ([range(6), range(6), range(6, 12)], 3)],
)
def test_the_share_of_cores(masks, share):
    assert world.share_of_cores(masks[0], masks) == share


@pytest.mark.parametrize(
    ("environment", "error", "told"),
    [(HYDRA, ImportError, r"rank 2.*tracegrad\[mpi\]"), (f"{HYDRA} PMI_FD=987", RuntimeError, "is closed")],
)
def test_a_rank_that_cannot_load_mpi_is_told_why(monkeypatch, environment, error, told):
    monkeypatch.setattr(os, "environ", variables(environment))
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.delitem(sys.modules, "mpi4py.MPI", raising=False)
    monkeypatch.setattr(world, "joined", None)
    with pytest.raises(error, match=told):
        world.size()


@pytest.mark.parametrize(("more", "fault"), [("", "sees 1"), ("PMIX_RANK=5", "cannot talk to it")])
def test_a_launcher_that_mpi_does_not_know_is_an_error(more, fault):
    done = launch(None, "-c", "import tracegrad as tg; tg.distributed.size()", **variables(f"{STEP} {more}"))
    assert done.returncode
    assert re.search(rf"srun started 8 or more ranks, but .* {fault}\. Give srun an --mpi=", done.stderr)


def test_a_process_on_its_own_needs_no_mpi():
    code = """
import sys; sys.modules["mpi4py"] = None
import numpy as np, pytest, tracegrad as tg
from tracegrad.distributed import all_reduce, recv, send

def ring(x):
    sent = [send(x * tag, 0, tag, wait=False) for tag in (1, 2, 3)]
    got = [recv(x, 0, tag) for tag in (3, 1, 2)]
    [pending.wait() for pending in sent]
    return all_reduce(100 * got[0] + 10 * got[1] + got[2])

assert tg.jit(tg.value_and_grad(ring))(2.0) == (624, 312)
send(np.ones(3), 0, wait=False)
with pytest.raises(ValueError, match="rank 0 sent float64 with shape .3,., but"):
    recv(np.ones(2), 0)
"""
    done = launch(None, "-c", code)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("ranks", "acts", "told"),
    [
        (3, "raise collective", "[rank 1] KeyError: 'the first error'"),
        (2, "thread recv", "[rank 1] KeyError: 'the first error'"),
        (2, "interrupt send", "[rank 1] KeyboardInterrupt"),
        (3, "exit collective", "RuntimeError: rank 1 has ended"),
        (2, "finalize recv", "[rank 0] RuntimeError: rank 1 has ended, while rank 0 waits for it in recv"),
        (2, "return send", "[rank 0] RuntimeError: rank 1 has ended, while rank 0 waits for it in send"),
    ],
)
def test_one_rank_ends_the_job_with_one_error(ranks, acts, told):
    done = launch(ranks, ENDINGS, *acts.split(), seconds=100, PYTHONUNBUFFERED="")
    assert done.returncode
    assert told in done.stderr
    # Ranks that fail alike stay silent if they hear of each other in time, which a busy machine may prevent.
    assert all(told in line for line in done.stderr.splitlines() if re.match(r"\[rank \d\] \w+(:|$)", line))
    assert done.stdout.count("was here") == ranks


def test_an_error_before_the_first_use_ends_the_job():
    code = "import os, tracegrad as tg; 1 / int(os.environ['PMI_RANK']); tg.distributed.barrier()"
    done = launch(2, "-c", code, seconds=100)
    assert done.returncode
    assert "[rank 0] ZeroDivisionError" in done.stderr


def test_a_rank_may_end_early_with_messages_in_flight():
    done = launch(2, ENDINGS, "unawaited", "unawaited_and_late", seconds=100)
    assert done.returncode == 0
    told = [
        "1 message never received (from rank {} with tag 0)",
        "3 started messages never awaited (all_reduce, recv, send)",
    ]
    wanted = [f"[rank {rank}] ends with {line.format(1 - rank)}" for rank in (0, 1) for line in told]
    assert sorted(done.stderr.splitlines()) == wanted
