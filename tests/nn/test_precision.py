"""Compensated sums, stochastic rounding and histograms of exponents."""

import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tracegrad as tg
from tests.gpu.compare import assert_like_cpu
from tests.graphs import normal
from tests.nn.test_binary import FLOATS, around_the_halves, exact_exponent
from tests.nn.test_detection import QUICK, SEEDS, assert_equal

KEY = tg.random.key(0)


@QUICK
@given(SEEDS, st.sampled_from(FLOATS), st.floats(-2, 2, width=32), st.floats(0, 1, width=32))
def test_a_compensated_step(seed, dtype, term_scale, compensation_scale):
    stored = (normal(3, 20, seed=seed) * [[100], [0.01], [1]]).astype(dtype)
    s, c, a = stored.astype(np.float64 if dtype is np.float64 else np.float32)
    y = term_scale * a - compensation_scale * c
    t = (s + y).astype(dtype)
    got = tg.nn.compensated_add(*stored, term_scale=term_scale, compensation_scale=compensation_scale)
    assert_equal(got, (t, ((t.astype(s.dtype) - s) - y).astype(dtype)))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("fastmath", [False, True])
def test_terms_too_small_to_add_still_add_up(dtype, fastmath):
    term, start = dtype(ml_dtypes.finfo(dtype).eps / 8), (dtype(1), dtype(0))
    total = tg.jit(lambda x: tg.fori_loop(0, 800, lambda _, s: tg.nn.compensated_add(*s, x), start), fastmath=fastmath)
    assert start[0] + term == 1 and float(total(term)[0]) == 1 + 800 * float(term)


def test_an_infinite_total_stays_infinite_and_only_the_total_has_a_gradient():
    assert tg.nn.compensated_add(*tg.nn.compensated_add(1.0, 0.0, np.inf), 1.0) == (np.inf, 0)
    assert tg.grad(lambda *xs: sum(tg.nn.compensated_add(*xs, term_scale=3)), (0, 1, 2))(1.0, 0.0, 0.1) == (1, -1, 3)


ROUND = tg.jit(tg.nn.stochastic_round, static_argnames=["bits", "dtype"])
ROUNDINGS = [
    (np.float32, {}, 10, -126),
    (np.float32, {"dtype": np.float16}, 10, -14),
    (np.float32, {"dtype": ml_dtypes.bfloat16}, 7, -126),
    (np.float64, {"dtype": np.float32}, 23, -126),
    (np.float64, {"bits": 0}, 0, -1022),
    (np.float16, {"bits": 3}, 3, -14),
]


@QUICK
@given(st.sampled_from(ROUNDINGS), st.floats(-2, 2), st.integers(-16, 24), SEEDS)
def test_rounding_is_to_a_neighbour_and_unbiased(rounding, fraction, above_least, seed):
    (dtype, options, bits, least), draws = rounding, 20000
    x = float(dtype(math.ldexp(fraction, least + above_least)))
    spacing = math.ldexp(1, max(math.frexp(x)[1] - 1 if x else least, least) - bits)
    y = ROUND(tg.random.key(seed), np.full(draws, x, dtype), **options)
    assert y.dtype == options.get("dtype", dtype)
    steps = y.astype(float) / spacing
    assert set(steps) <= {math.floor(x / spacing), math.ceil(x / spacing)}
    assert abs(steps.mean() - x / spacing) < 5 * 0.5 / math.sqrt(draws)


@pytest.mark.parametrize(("dtype", "options"), [rounding[:2] for rounding in ROUNDINGS])
def test_rounding_keeps_special_values_and_has_slope_one(dtype, options):
    x = np.array([np.inf, -np.inf, np.nan, 0, -0.0, 1, -4], dtype)
    y, slope = tg.jvp(lambda x: tg.nn.stochastic_round(KEY, x, **options), (x,), (np.ones_like(x),))
    assert_equal([y.astype(dtype), np.signbit(y), slope.astype(dtype)], [x, np.signbit(x), np.ones_like(x)])


def test_rounding_at_the_end_of_the_range():
    y = ROUND(KEY, np.tile(np.float32([65504, 65520, 1e6]), (100, 1)), dtype=np.float16)
    assert [set(column) for column in y.T] == [{65504}, {65504, np.inf}, {np.inf}]
    x = around_the_halves(np.float32)
    assert_equal([ROUND(KEY, x, 40), ROUND(KEY, x, dtype=np.float64)], [x, x.astype(float)])


def test_rounding_takes_a_stream_and_checks_its_options():
    x, stream = normal(50), tg.random.RandomStreams(0)
    first = tg.nn.stochastic_round(stream, x)
    assert_equal(first, ROUND(tg.random.RandomStreams(0).next_key(), x))
    assert (first != tg.nn.stochastic_round(stream, x)).any()
    with pytest.raises(ValueError, match="at least 0, not -1"):
        tg.nn.stochastic_round(KEY, x, -1)
    with pytest.raises(TypeError, match="float dtype, not int8"):
        tg.nn.stochastic_round(KEY, x, dtype=np.int8)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("bins", "offset"), [(64, -48), (2500, -1300)])
def test_histograms_are_exact_at_the_edges(dtype, bins, offset):
    x = around_the_halves(dtype)
    x = np.repeat(x, np.random.default_rng(0).integers(1, 9, len(x)))  # so that errors cannot cancel
    want = np.bincount(np.clip([exact_exponent(float(v)) - offset for v in x], 0, bins - 1), minlength=bins)
    want[[0, -1]] += [2, 3]
    x = np.concatenate([x, np.array([0, -0.0, np.inf, -np.inf, np.nan], dtype)])
    assert_equal(tg.nn.exponent_histogram(x, bins, offset), want)
    assert_equal(tg.jit(lambda x: tg.nn.exponent_histogram(x, bins, offset), dynamic=True)(x), want)


def test_histograms_of_nothing():
    assert_equal(tg.nn.exponent_histogram(np.zeros((3, 0))), np.zeros(64, int))
    with pytest.raises(ValueError, match="at least 1 bin"):
        tg.nn.exponent_histogram(normal(3), 0)


def test_on_the_gpu(gpu):
    def f(x):
        half = tg.nn.stochastic_round(KEY, x, dtype=np.float16)
        return half, tg.nn.exponent_histogram(x), tg.nn.compensated_add(half, np.zeros_like(half), x)

    assert_like_cpu(f, around_the_halves(np.float32)[::3], tolerance=0)
