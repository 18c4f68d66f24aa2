"""Whatever runs a graph twice, or stops half way, must send each message once. For two ranks."""

import os
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tracegrad as tg
from tests.distributed.jobs import run_cases
from tracegrad import distributed as dist
from tracegrad.codegen_cpu.ranks.layout import Engine
from tracegrad.distributed import transport, world
from tracegrad.ops.communication import Kind, Message, header

with tg.config(threads=7):  # joining leaves this alone, and changes what comes back after it
    R = dist.rank()
    assert tg.config.threads == 7
ALL = np.array([[1.0, 2, 3], [2, 4, 6]])
X, OTHER = ALL[R], 1 - R


def swap(x, tag=0):
    sent = dist.send(x, OTHER, tag, wait=False)
    got = dist.recv(x, OTHER, tag)
    sent.wait()
    return got


def cost(x):
    return (dist.all_reduce(np.sin(x)) * swap(x)).sum()


GRADIENT = np.cos(X) * ALL.sum(0) + np.sin(ALL).sum(0)
PLAIN = tg.jit(tg.grad(cost))


def assert_in_step():
    assert swap(np.int8(R)) == OTHER
    assert dist.all_reduce(np.int8(1)) == 2
    assert not transport.unawaited()


def case_one_rank_debugs():
    for block in (tg.config(mode="debug"), tg.debug.nans(), tg.debug.monitor(after=lambda op: None)):
        with nullcontext() if R else block:
            assert_allclose((PLAIN if R else tg.jit(tg.grad(cost)))(X), GRADIENT)
            assert_allclose(tg.grad(cost)(X), GRADIENT)
        assert_in_step()


def case_a_nan_from_another_rank():
    if R:
        swap(X * np.nan)
    else:
        with tg.debug.nans(), pytest.raises(FloatingPointError, match=r"a NaN arrived by recv\(1\)"):
            tg.jit(swap)(X)
    assert_in_step()


def case_one_rank_profiles_lowers_and_exports():
    if R:
        PLAIN(X)
    else:
        assert "ranks_collect" in str(tg.profile(tg.grad(cost), X))
        assert "start" in str(PLAIN.lower(X).optimized)
        with pytest.raises(tg.UnsupportedError, match="message between ranks cannot be exported"):
            tg.export(PLAIN, X)
    assert_in_step()


def case_each_pullback_sends_only_cotangents():
    pull_back = tg.vjp(cost, X)[1]
    for scale in (1.0, 2.0):
        assert_allclose(pull_back(scale)[0], scale * GRADIENT)
    assert_in_step()


def case_derivatives_between_values_and_python_branches_refuse():
    def sends(x):
        dist.send(2 * x, OTHER)
        return tg.gradients(x.sum(), x)

    for f in (sends, lambda x: tg.gradients(cost(x), x), lambda x: tg.Rop(cost(x), x, x)):
        with pytest.raises(tg.UnsupportedError, match="would have to repeat this message"):
            tg.jit(f)(X)
    with pytest.raises(tg.TracerError, match=r"tg\.cond"):
        tg.jit(lambda x: 1 if swap(x)[0] > 0 else 2)(X)
    assert_allclose(tg.jit(lambda x: dist.all_reduce(tg.gradients((x * x).sum(), x)))(X), 2 * ALL.sum(0))
    assert_in_step()


def case_a_failed_call_changes_no_shared_variable():
    w = tg.shared(X.copy())

    @tg.jit
    def step(x):
        w.set_value(w + 1)
        return dist.all_reduce(x)

    with pytest.raises(ValueError, match="disagree on the shape"):
        step(X[R:])
    assert_allclose(w.get_value(), X)
    assert_in_step()


def case_a_message_waits_while_many_pass_and_nothing_leaks():
    """Each of these steps has two tickets, so the early message's comes round again in MPI's least range of tags."""
    steps = tg.jit(lambda x, n: tg.fori_loop(0, n, lambda i, x: swap(x) + 1, x))
    steps(X, 1000)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    early = [dist.send(-X, OTHER, tag, wait=False) for tag in (1, 2)]
    assert_allclose(steps(X, 17_000), X + 17_000)
    for tag, pending in enumerate(early, 1):
        assert_allclose(dist.recv(X, OTHER, tag), -ALL[OTHER])
        pending.wait()
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 8000  # kB; the requests alone are 21,000


def case_a_send_whose_receiver_waits_elsewhere_is_buffered_and_then_freed():
    large = np.arange(1 << 18)
    if R:
        pending = dist.send(large, OTHER, wait=False)
        pending.wait()
        with pytest.raises(ValueError, match="awaited already"):
            pending.wait()
    dist.barrier()
    if not R:
        np.testing.assert_array_equal(dist.recv(large, OTHER), large)
    assert_in_step()
    assert transport.connection().engine[Engine.BUFFERED_BYTES] == 0


def case_threads_with_tags_of_their_own():
    def work(tag):
        exchange = tg.jit(lambda x: swap(x, tag))
        return [exchange(np.int64(1000 * tag + 10 * i + R)) for i in range(20)]

    with ThreadPoolExecutor(3) as pool:
        got = list(pool.map(work, range(3)))
    assert got == [[1000 * tag + 10 * i + OTHER for i in range(20)] for tag in range(3)]


def case_too_many_elements():
    ticket = transport.post(header(Message(Kind.ALL_REDUCE, 1, 1), X.dtype, (2, 2**30), 0), X)
    code, _ = transport.collect(ticket, X.dtype, (0,))
    assert "at most 2**31 - 1 elements" in str(transport.problem(int(code)))
    assert_in_step()


def case_the_users_own_messages_pass_ours():
    everyone = world.mpi().COMM_WORLD
    request, ours = everyone.irecv(), [dist.send(X, OTHER, wait=False), dist.all_reduce(X, wait=False)]
    assert everyone.allreduce(1) == 2
    everyone.send("theirs", OTHER)
    assert request.wait() == "theirs"
    assert_allclose([dist.recv(X, OTHER), ours[1].wait()], [ALL[OTHER], ALL.sum(0)])
    ours[0].wait()


def case_cores_are_shared():
    assert (dist.local_rank(), dist.local_size()) == (R, 2)
    own, others = (cores := world.mpi().COMM_WORLD.allgather(os.sched_getaffinity(0)))[R], cores[OTHER]
    assert tg.config.threads == max(1, len(own - others) + len(own & others) // 2)


def case_children_do_not_join():
    if R:
        alone = "import sys; from tracegrad.distributed import size; assert size() == 1 and 'mpi4py' not in sys.modules"
        subprocess.run([sys.executable, "-c", alone], check=True)
    elif child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
    else:
        for call in (lambda: PLAIN(X), dist.barrier):
            with pytest.raises(RuntimeError, match="forked"):
                call()
        sys.exit(dist.size() - 2)
    assert_in_step()


run_cases(globals())
