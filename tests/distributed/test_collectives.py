"""Each script checks itself on every rank, against NumPy on all the ranks' arrays."""

import numpy as np
import pytest

import tracegrad as tg
from tests.distributed.jobs import assert_cases_pass
from tracegrad import distributed as dist


@pytest.mark.parametrize(
    ("ranks", "scripts"),
    [
        (None, "values.py derivatives.py"),
        (2, "tools.py values.py derivatives.py programs.py"),  # tools.py must be the one to join
        (3, "values.py derivatives.py parallel.py disagreements.py"),
    ],
)
def test_jobs(ranks, scripts):
    assert_cases_pass(ranks, *scripts.split())


def test_a_gpu_refuses_a_blocking_send_to_its_own_rank(gpu, monkeypatch):
    from tracegrad.distributed.gpu import dispatcher

    monkeypatch.setattr(dispatcher, "_dispatcher", None)
    with pytest.raises(ValueError, match="would wait for itself"):
        tg.jit(lambda x: (dist.send(x, 0), dist.recv(x, 0)), device="cuda")(np.arange(3))
