"""Mistakes that MPI would answer with a hang or with garbage. For three ranks."""

import numpy as np
import pytest

import tracegrad as tg
from tests.distributed.jobs import run_cases
from tracegrad import distributed as dist

R = dist.rank()


def case_shapes_after_calls_that_agreed():
    jitted = tg.jit(lambda x: dist.all_reduce(x))
    jitted(np.ones((2, 3)))
    told = r"shape in all_reduce: rank [01] has 2 along axis 0, but rank 2 has 3 .*disagreements\.py:\d+"
    with pytest.raises(ValueError, match=told):
        jitted(np.ones((3, 2) if R == 2 else (2, 3)))
    assert jitted(np.ones((2, 3))).sum() == 18


def case_dtypes_roots_and_kinds():
    with pytest.raises(ValueError, match=r"rank 0 has int64, but rank [12] has float64"):
        dist.all_gather(np.ones(2, float if R else int))
    with pytest.raises(ValueError, match=r"root in broadcast: rank 0 names 0, but rank 2 names 2"):
        dist.broadcast(1.0, R)
    with pytest.raises(RuntimeError, match=r"rank 0 calls all_gather, but rank [12] calls all_reduce"):
        (dist.all_reduce if R else dist.all_gather)(1.0)


def case_a_receiver_that_expects_something_else():
    if R == 0:
        dist.send(np.ones(300_000), 1)
    elif R == 1:
        with pytest.raises(ValueError, match=r"rank 0 sent float64 with shape \(300000,\), but rank 1 expects"):
            tg.jit(lambda x: dist.recv(x, 0))(np.ones(2))


def case_cotangents_are_never_swapped():
    def f(x):
        pendings = [dist.all_reduce(x * k, wait=False) for k in (1, 2)]
        return sum(pending.wait() for pending in (pendings if R else pendings[::-1]))

    with pytest.raises(RuntimeError, match="derivatives of different messages"):
        tg.grad(f)(1.0)


def case_an_operand_that_only_some_ranks_map():
    with pytest.raises(ValueError, match=r"Under vmap.*adding 0 \* x"):
        tg.vmap(lambda x: dist.all_reduce(1.0 if R else x))(np.arange(2.0))
    assert tg.vmap(lambda x: dist.all_reduce(1.0 + 0 * x if R else x))(np.arange(2.0)).tolist() == [2, 3]


def case_misuse():
    pending = dist.all_reduce(1.0, wait=False)
    with pytest.raises(tg.UnsupportedError, match="started and awaited in the same function"):
        tg.grad(lambda x: x * pending.wait())(1.0)
    assert pending.wait() == 3
    for error, match, call in [
        (ValueError, "awaited already", pending.wait),
        (ValueError, "op must be one of", lambda: dist.all_reduce(1.0, "add")),
        (ValueError, "rank from 0 to 2, not 3", lambda: dist.send(1.0, 3)),
        (TypeError, "None says nothing", lambda: dist.broadcast(None)),
        (TypeError, "None says nothing", lambda: dist.recv(None, 0)),
        (ValueError, "tag must be", lambda: dist.recv(1.0, 0, -1)),
        (ValueError, r"shape \(4,\) must have a length of 3", lambda: dist.reduce_scatter(np.ones(4))),
        (TypeError, "not a str", lambda: dist.broadcast([1.0, "text"])),
    ]:
        with pytest.raises(error, match=match):
            call()
    assert dist.all_reduce(1) == 3


run_cases(globals())
