"""Random programs that each rank writes in its own way, against NumPy on all ranks at once.

A statement is a pair of functions from registers to registers: this rank's, and the model's, whose arrays have a first
axis of ranks. The model's derivatives are complex steps.
"""

import random

import numpy as np
from numpy.testing import assert_allclose

import tracegrad as tg
from tests.distributed.jobs import run_cases
from tracegrad import distributed as dist

R, N = dist.rank(), dist.size()
SEEDS = range(3)  # widen this to search
RANKS = np.arange(N)[:, None]


def ring(x, wait):
    sending = dist.send(x, (R + 1) % N, wait=wait)
    got = dist.recv(x, (R - 1) % N)
    return got if wait else (got, sending.wait())[0]


MESSAGES = [
    (lambda x: dist.all_reduce(x, "mean"), lambda x: x.mean(0) + 0 * x),
    (lambda x: dist.all_gather(x)[R - 1], lambda x: np.roll(x, 1, 0)),
    (lambda x: dist.broadcast(x, N - 1), lambda x: x[-1] + 0 * x),
    (lambda x: dist.reduce_scatter(x * RANKS, "mean"), lambda x: x.mean(0) * RANKS),
    (lambda x: dist.all_to_all(x + RANKS)[0], lambda x: x[0] + RANKS),
    (lambda x: ring(x, False), lambda x: np.roll(x, 1, 0)),
    (lambda x: ring(x, True), lambda x: np.roll(x, 1, 0)),
]
FORMULAS = [lambda a, b: np.sin(a) * b, lambda a, b: np.cos(a + b), lambda a, b: a, lambda a, b: np.ones_like(a)]
LOOPS = [
    lambda f, n, r: [r := f(r) for _ in range(n)][-1] if n else r,
    lambda f, n, r: tg.fori_loop(0, n, lambda _, r: f(r), r),
    lambda f, n, r: tg.scan(lambda r, _: (f(r), r[0]), r, np.arange(n), reverse=True)[0],
    lambda f, n, r: tg.scan(lambda r, _: (tg.checkpoint(f)(r), None), r, np.arange(n))[0],
    lambda f, n, r: tg.scan(lambda r, _: (f(r), None), r, length=n, checkpoint=True)[0],
    lambda f, n, r: tg.scan(lambda r, _: (f(r), None), r, length=n, truncate_gradient=n + 1)[0],
]
# These cannot be differentiated inside another loop or a branch.
OUTER_LOOPS = [
    lambda f, n, r: tg.checkpoint(lambda r: tg.fori_loop(0, n + (r[0][0] > 99), lambda _, r: f(r), r))(r),
    lambda f, n, r: tg.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, f(c[1])), (0, r))[1],
    lambda f, n, r: tg.scan(
        lambda c, _: ((c[0] + 1, f(c[1])), None), (0, r), length=n and 5, until=lambda c: c[0] == n
    )[0][1],
]


def replaced(registers, index, value):
    return (*registers[:index], value, *registers[index + 1 :])


def local(rng):
    """Each rank has a formula of its own."""
    picks = [(rng.choice(FORMULAS), rng.randrange(3), rng.randrange(3)) for _ in range(N)]

    def value(r, rank):
        formula, a, b = picks[rank]
        return formula(r[a], r[b])

    return lambda r: value(r, R), lambda r: np.stack([value(r, rank)[rank] for rank in range(N)])


def kept(rng):
    """Some ranks drop a result."""
    to, keeps = rng.randrange(3), np.array([[rng.random() < 0.7] for _ in range(N)])
    return (lambda r, x: replaced(r, to, x) if keeps[R, 0] else r), lambda r, x: replaced(
        r, to, np.where(keeps, x, r[to])
    )


def assignment(rng, _):
    (own, model), (keep, keep_all) = local(rng), kept(rng)
    return lambda r: keep(r, own(r)), lambda r: keep_all(r, model(r))


def message(rng, _):
    (own, model), (keep, keep_all), (send, send_all) = local(rng), kept(rng), rng.choice(MESSAGES)
    return lambda r: keep(r, send(own(r))), lambda r: keep_all(r, send_all(model(r)))


def awaited_late(rng, depth):
    (own, model), (keep, keep_all), (body, body_all) = local(rng), kept(rng), block(rng, depth)

    def run(r):
        pending = dist.all_reduce(own(r), wait=False)
        return keep(body(r), pending.wait())

    return run, lambda r: keep_all(body_all(r), model(r).sum(0))


def loop(rng, depth):
    styles = LOOPS + OUTER_LOOPS * 2 * depth
    steps, style, (body, model) = rng.randrange(3), rng.choices(styles, k=N)[R], block(rng, depth)
    return lambda r: style(body, steps, r), lambda r: LOOPS[0](model, steps, r)


def branch(rng, depth):
    (yes, yes_all), (no, no_all) = block(rng, depth), block(rng, depth)
    return (
        lambda r: tg.cond(dist.all_reduce(r[1][0]) > 0.1, yes, no, r),
        lambda r: (yes_all if r[1][:, 0].sum().real > 0.1 else no_all)(r),
    )


def wrapped(rng, depth):
    styles = [tg.checkpoint, tg.jit, lambda f: f, lambda f: lambda r: tg.cond(r[2][0] > 0, f, f, r)]
    style, (body, model) = rng.choices(styles, k=N)[R], block(rng, depth)
    return style(body), model


def mapped(rng, _):
    (own, model), (keep, keep_all), (send, send_all) = local(rng), kept(rng), rng.choice(MESSAGES)
    return (
        lambda r: keep(r, tg.vmap(send)(np.stack([own(r), r[0]])).prod(0)),
        lambda r: keep_all(r, send_all(model(r)) * send_all(r[0])),
    )


def block(rng, depth):
    kinds = assignment, message, mapped, awaited_late, loop, loop, branch, wrapped
    pairs = [rng.choice(kinds if depth else kinds[:3])(rng, depth - 1) for _ in range(rng.randint(1, 2))]

    def run(side, r):
        for pair in pairs:
            r = pair[side](r)
        return r

    return lambda r: run(0, r), lambda r: run(1, r)


def check(seed):
    rng = random.Random(seed)
    (first, first_all), (body, model), (last, last_all) = message(rng, 0), block(rng, 2), local(rng)
    modes = [{"mode": "interpret"}, {}, {"dynamic": True}]
    options, guards = rng.choices(modes, k=N)[R], np.array([[rng.random() < 0.3] for _ in range(N)])
    xs, vs = np.random.default_rng(seed).normal(size=(2, N, 2))

    def own(x):
        r = first((x, np.cos(x), np.ones_like(x)))
        return last(body(r[::-1] if guards[R, 0] and x[0] > 0 else r))

    def everyone(x):
        r = first_all((x, np.cos(x), np.ones_like(x)))
        return last_all(model(tuple(np.where(guards & (x[:, :1].real > 0), r[::-1], r))))

    def jacobian(x):
        steps = np.eye(2 * N).reshape(-1, N, 2)
        return np.stack([everyone(x + 1e-30j * step).imag * 1e30 for step in steps], -1).reshape(N, 2, N, 2)

    gradient = tg.grad(lambda x: own(x).sum())
    whole, h = jacobian(xs), 1e-6
    curvature = (jacobian(xs + h * vs) - jacobian(xs - h * vs)).sum((0, 1)) / (2 * h)
    derived, wanted = rng.choice(
        [
            (lambda x, v: gradient(x), whole.sum((0, 1))),
            (lambda x, v: tg.jvp(own, (x,), (v,))[1], (whole * vs).sum((2, 3))),
            (lambda x, v: tg.jvp(gradient, (x,), (v,))[1], curvature),
            (lambda x, v: tg.grad(lambda x: gradient(x) @ v)(x), curvature),
            (lambda x, v: tg.jacrev(own)(x), whole.sum(0).swapaxes(0, 1)),
            (lambda x, v: tg.jacfwd(own)(x), whole.sum(2)),
        ]
    )
    value, derivative = tg.jit(lambda x, v: (own(x), derived(x, v)), **options)(xs[R], vs[R])
    assert_allclose(value, everyone(xs)[R], atol=1e-12)
    assert_allclose(derivative, wanted[R], rtol=1e-6, atol=1e-7)


def case_random_programs():
    for seed in SEEDS:
        try:
            check(seed)
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise


if __name__ != "tests.distributed.ranks.programs":
    run_cases(globals())
