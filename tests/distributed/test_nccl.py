"""Real MPI jobs on simulated GPUs, whose messages go through the stand-in for NCCL."""

import ctypes
from pathlib import Path

import numpy as np
import pytest

import tracegrad as tg
from tests.distributed.jobs import assert_cases_pass, launch
from tests.gpu.driver import headers, nccl
from tracegrad.nccl import api

ENDINGS = Path(__file__).with_name("ranks") / "gpu_endings.py"


@pytest.mark.parametrize("ranks", [2, 3])
def test_jobs(ranks):
    assert_cases_pass(ranks, "on_gpus.py")


def test_the_stand_in_catches_misuse():
    assert_cases_pass(2, "nccl_misuse.py")


@pytest.mark.parametrize(
    ("ending", "status", "printed"),
    [
        ("one_leaves_early", 0, ["rank 0 destroyed 1 aborted 0", "rank 1 destroyed 1 aborted 0"]),
        (
            "sends_outlast_their_rank",
            0,
            [
                "got [5. 5. 5.]",
                "[rank 0] ends with 1 started message never awaited (send)",
                "[rank 0] ends with 2 messages never received (from rank 0 with tag 2, from rank 1 with tag 7)",
                "[rank 1] ends with 1 message never received (from rank 0 with tag 7)",
            ],
        ),
        ("one_raises", 1, ["KeyError: 'lost'", "rank 1 destroyed 0 aborted 1"]),
        ("a_link_breaks", 1, ["ncclCommGetAsyncError failed: remote process exited"]),
    ],
)
def test_endings(ending, status, printed):
    done = launch(2, ENDINGS, ending, seconds=100)
    assert bool(done.returncode) == status and all(x in done.stdout + done.stderr for x in printed), done


@pytest.mark.parametrize("name", api.PROTOTYPES)
def test_prototypes_are_the_headers_and_the_librarys(name):
    def spelt(types):
        return [list(kind._fields_) if issubclass(kind, ctypes.Structure) else kind for kind in types]

    result, parameters = api.PROTOTYPES[name]
    assert result == headers.nccl_result(f"nccl{name}")
    assert spelt(parameters) == spelt(headers.parameters(f"nccl{name}"))
    assert hasattr(nccl.real(), f"nccl{name}")


def test_constants_and_the_version():
    known = headers.constants()
    assert dict(api.Constant.__members__) == {name: known[name] for name in api.Constant.__members__}
    assert ctypes.sizeof(api.UniqueId) == known["NCCL_UNIQUE_ID_BYTES"]
    assert api.library().version == "{NCCL_MAJOR}.{NCCL_MINOR}.{NCCL_PATCH}".format(**known)


def test_an_old_library_is_refused(monkeypatch):
    monkeypatch.setattr(api, "OLDEST", 10**6)
    with pytest.raises(tg.cuda.CudaError, match=r"version number \d+, but .* pip install"):
        api.Library(nccl.real())


def test_a_rank_on_its_own_sends_itself_messages(gpu, monkeypatch):
    from tracegrad import distributed as dist
    from tracegrad.distributed.gpu import dispatcher

    def swapped(x):
        sending = dist.send(x, 0, 1, wait=False)
        dist.send(x * 2, 0, 2)
        got = [dist.recv(x, 0, tag) for tag in (2, 1)]
        sending.wait()
        return got

    monkeypatch.setattr(dispatcher, "_dispatcher", None)
    got = tg.jit(swapped, device="cuda")(np.arange(3))
    assert [x.tolist() for x in got] == [[0, 2, 4], [0, 1, 2]]
