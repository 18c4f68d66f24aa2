"""What each collective gives: outside a trace, compiled, in loops and under vmap."""

import ml_dtypes
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import tracegrad as tg
from tests.distributed.jobs import run_cases
from tracegrad import distributed as dist
from tracegrad.distributed import transport

R, N = dist.rank(), dist.size()
ALL = np.random.default_rng(0).normal(size=(N, 2 * N, N, 3))


def from_left(x):
    sending = dist.send(x, (R + 1) % N, wait=False)
    got = dist.recv(x, (R - 1) % N)
    sending.wait()
    return got


def everything(x):
    return {
        "sum": dist.all_reduce(x),
        "max": dist.all_reduce(x, "max"),
        "stacked": dist.all_gather(x, -1),
        "joined": dist.all_gather(x, 1, tiled=True),
        "entry": dist.reduce_scatter(x, axis=1),
        "part": dist.reduce_scatter(x, "min", tiled=True),
        "swapped": dist.all_to_all(x, 1, 2),
        "tiles": dist.all_to_all(x, 0, 2, tiled=True),
        "root's": dist.broadcast(x, N - 1),
        "left's": from_left(x),
    }


def expected(xs):
    own = slice(2 * R, 2 * R + 2)
    return {
        "sum": xs.sum(0, dtype=None if xs.dtype == bool else xs.dtype),
        "max": xs.max(0),
        "stacked": np.stack(list(xs), -1),
        "joined": np.concatenate(list(xs), 1),
        "entry": xs.sum(0, dtype=None if xs.dtype == bool else xs.dtype)[:, R],
        "part": xs.min(0)[own],
        "swapped": np.stack([x[:, R] for x in xs], 2),
        "tiles": np.concatenate([x[own] for x in xs], 2),
        "root's": xs[N - 1],
        "left's": xs[R - 1],
    }


def assert_same(got, want):
    assert got.keys() == want.keys()
    for name in want:
        assert (got[name].dtype, got[name].shape) == (want[name].dtype, want[name].shape), name
        assert_allclose(got[name].astype(complex), want[name].astype(complex), rtol=1e-13, err_msg=name)


def case_every_dtype():
    whole = np.round(ALL * 5)
    for dtype in (bool, "int8", "uint16", "int64", "float16", ml_dtypes.bfloat16, "float32", "complex64"):
        xs = whole.astype(int).astype(dtype) if dtype != "complex64" else (whole + 1j * whole[::-1]).astype(dtype)
        assert_same(everything(xs[R]), expected(xs))
        if dtype in (bool, "float16", "complex64"):
            assert_same(tg.jit(everything)(xs[R]), expected(xs))


def case_compiled_code_calls_no_python():
    jitted, post, collect = tg.jit(everything), transport.post, transport.collect
    transport.post = transport.collect = None
    for _ in range(2):
        assert_same(jitted(ALL[R]), expected(ALL))
    transport.post, transport.collect = post, collect


def case_one_rank_compiles_and_the_others_interpret():
    assert_same(tg.jit(everything, mode="interpret" if R else "compile")(ALL[R]), expected(ALL))


def case_dynamic_and_empty():
    jitted = tg.jit(everything, dynamic={"x": 2})
    for width in (3, 2, 0):
        assert_same(jitted(ALL[R, ..., :width]), expected(ALL[..., :width]))


def case_vmap():
    got = tg.vmap(everything)(np.stack([ALL[R], -ALL[R]]))
    for instance, sign in enumerate((1, -1)):
        assert_same({name: x[instance] for name, x in got.items()}, expected(sign * ALL))


def case_trees_numbers_and_nan():
    got = dist.all_reduce({"count": R, "pair": (np.float32(R), None, tg.shared(np.full(2, R + 1.0)))}, "mean")
    np.testing.assert_equal(got, {"count": (N - 1) / 2, "pair": ((N - 1) / 2, None, np.full(2, (N + 1) / 2))})
    assert np.isnan(dist.all_reduce(np.nan if R == N - 1 else 1.0, "max"))
    assert dist.all_reduce(R + 1, "prod") == np.prod(np.arange(N) + 1)
    assert dist.all_reduce(R == N - 1, "max") is np.True_
    x = np.ones(3)
    assert not np.shares_memory(dist.all_reduce(x), x)


def case_large_arrays():
    x = np.arange(1 << 20, dtype="float32") % 7
    total, left = tg.jit(lambda x: (dist.all_reduce(x), from_left(x + R)))(x)
    assert_array_equal(total, N * x)
    assert_array_equal(left, x + (R - 1) % N)


def case_all_ranks_may_send_before_they_receive():
    def shifted(x):
        dist.send(x, (R + 1) % N)
        return dist.recv(x, (R - 1) % N)

    for length in (3, 1 << 18):
        x = np.arange(length, dtype=float)
        for f in (shifted, tg.jit(shifted)):
            got = f([x + R, -x])
            assert_array_equal(got, [x + (R - 1) % N, -x])
    assert not transport.unawaited()


def case_loops_that_all_ranks_leave_together():
    def halve(x):
        return tg.while_loop(lambda x: dist.all_reduce(x, "max") > 1, lambda x: x / 2, x)

    assert tg.jit(halve)(2.0 ** (R + 3)) == 2.0 ** (R + 1 - N)


def case_no_pass_drops_merges_or_hoists_a_message():
    def on_rank_0(x):
        dist.all_reduce(x), dist.all_reduce(x)
        return tg.fori_loop(0, 3, lambda _, c: c + 0 * dist.all_reduce(x), x)

    if R == 0:
        tg.jit(on_rank_0, fastmath=True)(1.0)
    else:
        assert [dist.all_reduce(float(step)) for step in range(5)] == [1 + (N - 1) * step for step in range(5)]
    dist.barrier()


def case_a_guard_that_fails_on_one_rank_repeats_no_message():
    @tg.jit
    def f(x):
        total = dist.all_reduce(x)
        return total if x > 0 else -total

    for step in range(4):
        signs = [-1 if step == rank + 1 else 1 for rank in range(N)]
        assert f(np.float64(signs[R] * (step + 1))) == signs[R] * sum(signs) * (step + 1)


def case_started_early_and_awaited_late():
    first, second = tg.jit(lambda x: [dist.all_reduce(x * k, wait=False) for k in (1, 2)])(ALL[R])
    assert_allclose(second.wait(), 2 * ALL.sum(0))
    assert_allclose(tg.jit(dist.Pending.wait)(first), ALL.sum(0))

    def step(pending, x):
        return dist.all_reduce(x, wait=False), pending.wait()

    def one_step_behind(xs):
        last, sums = tg.scan(step, dist.all_reduce(xs[0], wait=False), xs[1:])
        return np.concatenate([sums, last.wait()[None]])

    assert_allclose(tg.jit(one_step_behind)(ALL[R]), ALL.sum(0))


def case_tags_let_messages_pass_each_other():
    sends = [dist.send(np.full(100_000, tag + R), (R + 1) % N, tag, wait=False) for tag in (10, 20)]
    for tag in (20, 10):
        assert_array_equal(dist.recv(np.zeros(100_000, int), (R - 1) % N, tag), tag + (R - 1) % N)
    assert [send.wait() for send in sends] == [None, None]


run_cases(globals())
