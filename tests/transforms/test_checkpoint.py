"""The oracle is the same program without checkpoints."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tracegrad as tg
from tests.derivatives import assert_same_derivatives, report
from tests.graphs import normal, traced
from tracegrad.codegen_cpu import machine
from tracegrad.codegen_cpu.generate import generate
from tracegrad.runtime.pipeline import optimize


@pytest.fixture(params=["eager", "jit"])
def run(request):
    return tg.jit if request.param == "jit" else lambda f: f


def unchanged(f):
    return f


def layer(w, x):
    return np.tanh(w @ x)


def halved_until_small(w, x):
    return tg.while_loop(lambda x: np.abs(x).max() > 0.2, lambda x: layer(w, x) / 4, x)


PROGRAMS = {
    "closure": lambda mark, w, x: mark(lambda x, scale: {"y": layer(w, x) * scale, "i": x[0] > 0})(x, scale=2)["y"],
    "nested": lambda mark, w, x: mark(lambda x: layer(w, mark(layer)(w, x)))(x),
    "in a scan": lambda mark, w, x: tg.scan(mark(lambda c, row: (layer(w, c + row), c)), x, w),
    "around a while": lambda mark, w, x: mark(halved_until_small)(w, x),
    "under vmap": lambda mark, w, x: tg.vmap(mark(layer), (None, 0))(w, w * x),
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_derivatives_do_not_change(program):
    assert_same_derivatives(partial(program, tg.checkpoint), partial(program, unchanged), normal(3, 3), normal(3))


def arena_bytes(f, *arrays):
    return generate(optimize(traced(f, *arrays)), machine.host()).arena_bytes


def test_memory_falls_in_a_deep_network():
    def cost(mark, w, x):
        def block(x):
            for _ in range(4):
                x = np.sin(x @ w)
            return x

        for _ in range(6):
            x = mark(block)(x)
        return x.sum()

    w, x = normal(32, 32), normal(1000, 32)
    plain, small = (arena_bytes(tg.value_and_grad(partial(cost, mark)), w, x) for mark in (unchanged, tg.checkpoint))
    assert plain > 24 * x.nbytes
    assert small < plain / 2


def test_effects_and_writes_happen_once(run):
    log, calls = [], tg.shared(0)

    @tg.checkpoint
    def f(x):
        calls.set_value(calls + 1)
        report(log, x)
        return tg.fori_loop(0, 2, lambda i, c: (report(log, i), c * x)[1], x) * calls

    assert run(tg.grad(f))(2.0) == 12
    assert (log, calls.get_value()) == ([2, 0, 1], 1)


def test_random_draws_are_replayed(run):
    rng = tg.random.RandomStreams(0)
    noisy = run(tg.value_and_grad(tg.checkpoint(lambda x: x * rng.normal())))
    (first, first_slope), (second, second_slope) = noisy(1.0), noisy(1.0)
    assert first == first_slope != second == second_slope


def recurrent(w, xs, length=None, **options):
    return tg.scan(lambda h, x: (layer(w, h + x), (h, x[0] > 0)), np.zeros(2), xs, length, **options)


def floats_of_recurrent(w, xs, **options):
    h, (hs, signs) = recurrent(w, xs, **options)
    return h, hs * signs[:, None]


@pytest.mark.parametrize(
    ("steps", "checkpoint", "reverse"),
    [(0, True, False), (9, True, True), (11, True, False), (7, 3, True), (2, 5, False)],
)
def test_a_scan_in_segments(steps, checkpoint, reverse):
    plain = partial(floats_of_recurrent, reverse=reverse)
    assert_same_derivatives(partial(plain, checkpoint=checkpoint), plain, normal(2, 2), normal(steps, 2))


@pytest.mark.parametrize(("checkpoint", "reverse"), [(True, False), (True, True), (3, False)])
def test_segments_of_a_run_time_length(checkpoint, reverse):
    def cost(args, length, **options):
        h, (hs, _) = recurrent(*args, length, reverse=reverse, **options)
        weights = tg.scan(lambda c, _: (c * h[0], c), 1.0, None, length, **options)[1]
        return (hs.sum(axis=1) * weights).sum()

    args, slope = (normal(2, 2), normal(11, 2)), tg.jit(tg.grad(partial(cost, checkpoint=checkpoint)))
    for length in (0, 1, 2, 9, 11):
        for got, want in zip(slope(args, length), tg.grad(cost)(args, length), strict=True):
            assert_allclose(got, want, atol=1e-13)
    assert slope.cache_info().traces == 1


def test_a_scan_in_segments_needs_the_square_root_of_the_memory():
    def memory(steps, checkpoint):
        def cost(x):
            return tg.scan(lambda c, _: (np.sin(c), None), x, length=steps, checkpoint=checkpoint)[0].sum()

        return arena_bytes(tg.grad(cost), normal(100)) / normal(100).nbytes

    assert memory(10_000, False) >= 10_000
    assert memory(10_000, True) < 250
    assert memory(1_000_001, True) < 2500


@pytest.mark.parametrize("options", [{"until": lambda c: c > 1}, {"truncate_gradient": 2}, {"checkpoint": 0}])
def test_what_cannot_be_segmented_is_refused(options):
    with pytest.raises(ValueError, match="checkpoint"):
        tg.scan(lambda c, x: (c + x, None), 0.0, np.ones(4), **{"checkpoint": True, **options})
