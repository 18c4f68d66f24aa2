"""The ranks' derivatives are those of one function of all their arrays. Finite differences of that are the oracle."""

import numpy as np
from numpy.testing import assert_allclose

import tracegrad as tg
from tests.distributed.jobs import run_cases
from tracegrad import distributed as dist

R, N = dist.rank(), dist.size()
X, V = np.random.default_rng(R).normal(size=(2, N, 2))
H = 1e-6


def from_left(x, **options):
    sending = dist.send(x, (R + 1) % N, wait=False, **options)
    got = dist.recv(x, (R - 1) % N, **options)
    sending.wait()
    return got


def slope(f, x=X, v=V):
    """Of this rank's result, as every rank moves along its own `v`."""
    return (f(x + H * v) - f(x - H * v)) / (2 * H)


def check(f, compiles=True):
    """`f` gives this rank's cost. The gradient is that of the sum of all costs."""
    wrap = tg.jit if compiles else lambda f: f
    assert_allclose(wrap(lambda x: tg.Rop(f, x, V))(X), slope(f), atol=1e-7)
    gradient = wrap(tg.grad(f))
    assert_allclose(dist.all_reduce((gradient(X) * V).sum()), dist.all_reduce(slope(f)), atol=1e-7)
    curvature = slope(gradient)
    assert_allclose(tg.hvp(f, X, V), curvature, atol=1e-6)
    assert_allclose(tg.grad(lambda x: (tg.grad(f)(x) * V).sum())(X), curvature, atol=1e-6)


def cost(y):
    return np.sin(y * (R + 1)).sum()


def case_each_collective():
    for collective in (
        dist.all_reduce,
        lambda x: dist.all_reduce(x, "max"),
        lambda x: dist.all_gather(x) * np.arange(N)[:, None, None],
        lambda x: dist.reduce_scatter(x, "mean"),
        lambda x: dist.all_to_all(x, 0, 1) * np.arange(N),
        lambda x: dist.broadcast(x, N - 1),
        lambda x: abs(from_left(x + 2j * x**2)),
    ):
        check(lambda x, collective=collective: cost(collective(np.tanh(x))), compiles=False)


def case_ranks_with_constant_operands_or_unused_results_take_part():
    def f(x):
        total = dist.all_reduce(x**2 if R == 0 else np.ones((N, 2)))
        return cost(total) if R == N - 1 else cost(x)

    check(f)


def case_cotangents_of_half_floats_are_summed():
    for collective in (dist.all_gather, dist.broadcast):
        gradient = tg.grad(lambda x, collective=collective: (collective(x) * (R + 1)).sum())(np.ones(2, "float16"))
        wanted = N * (N + 1) / 2 if R == 0 or collective is dist.all_gather else 0
        np.testing.assert_array_equal(gradient, np.full(2, wanted, "float16"), strict=True)


def case_a_pipeline():
    def f(x):
        h = np.tanh(x * (dist.recv(np.zeros((N, 2)), R - 1) if R else 1))
        if R == N - 1:
            return cost(h)
        dist.send(h, R + 1)
        return np.float64(0)

    check(f)


def case_loops_branches_and_checkpoints():
    def step(_, h):
        dist.all_reduce(h)
        return tg.cond(h[0, 0] > 0, lambda: from_left(np.sin(h)), lambda: h * from_left(np.ones((N, 2))))

    def f(x):
        if R:
            return cost(tg.fori_loop(0, 2, step, x))
        _, h = tg.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, step(0, c[1])), (0, x))
        return cost(tg.checkpoint(step)(1, h))

    check(f)


def case_a_message_that_is_a_carry():
    def f(x):
        def step(pending, row):
            return dist.all_reduce(np.sin(pending.wait() * row), wait=False), None

        return cost(tg.scan(step, dist.all_reduce(x[0], wait=False), x)[0].wait())

    check(f)


def case_jacobians_batch_on_every_rank():
    def f(x):
        sending = dist.send(np.sin(x[0]), (R + 1) % N, wait=False)
        got = dist.recv(np.zeros(2), (R - 1) % N)
        sending.wait()
        return got

    def own(x):
        return np.stack([np.diag(np.cos(x[0])), *np.zeros((N - 1, 2, 2))], 1)

    assert_allclose(tg.jacrev(f)(X), own(X))
    assert_allclose(tg.jacfwd(f)(X), own(from_left(X)))


def case_messages_that_are_not_differentiable():
    assert_allclose(tg.grad(lambda x: (x * from_left(x, differentiable=False)).sum())(X), from_left(X))


def case_a_custom_rule_decides_what_is_sent():
    @tg.custom_vjp
    def copied(x):
        return x

    copied.defvjp(lambda x: (x, None), lambda _, g: (dist.all_reduce(g),))
    assert_allclose(tg.jit(tg.grad(lambda x: (copied(x) * (R + 1)).sum()))(X), N * (N + 1) / 2)


def case_a_custom_jvp_rule_may_send_tangents():
    @tg.custom_jvp
    def total(x):
        return dist.all_reduce(x)

    total.defjvp(lambda primals, tangents: (total(*primals), dist.all_reduce(*tangents)))
    check(lambda x: cost(total(np.tanh(x))))


def case_a_checkpoint_around_a_loop_of_unknown_length():
    check(
        lambda x: cost(tg.checkpoint(tg.fori_loop)(0, 2 + (x[0, 0] > 99), lambda _, h: from_left(np.sin(h)), x)), False
    )


run_cases(globals())
