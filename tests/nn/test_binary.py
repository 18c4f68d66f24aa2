"""Signs, packed products and shifts."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tracegrad as tg
from tests.gpu.compare import assert_like_cpu
from tests.graphs import normal
from tests.nn.test_detection import QUICK, SEEDS, assert_equal

FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]


def signs(x):
    return np.where(x >= 0, 1, -1).astype(x.dtype)


@pytest.mark.parametrize("dtype", FLOATS)
def test_binarize_and_its_gradient(dtype):
    x = np.array([-np.inf, -2, -1, -0.5, -0.0, 0, 1, 1.5, np.inf, np.nan], dtype)
    for transform in (tg.jit, lambda f: f):
        y, slope = transform(lambda x: tg.jvp(tg.nn.binarize, (x,), (np.ones_like(x),)))(x)
        assert_equal([y, slope], list(np.array([[-1] * 4 + [1] * 5 + [-1], [0, 0, 1, 1, 1, 1, 1, 0, 0, 0]], dtype)))


def test_stochastic_signs_have_the_clipped_value_as_their_mean():
    x, key = np.tile([-3, -1, -0.5, 0, 0.8, 1, 2], (40000, 1)), tg.random.key(0)
    y = tg.nn.binarize(x, key)
    assert set(np.unique(y)) == {-1, 1}
    np.testing.assert_allclose(y.mean(0), x[0].clip(-1, 1), atol=0.02)
    assert_equal(y[:, [0, 1, 5, 6]], signs(x)[:, [0, 1, 5, 6]])
    assert_equal(tg.jit(tg.nn.binarize)(x, key), y)


def test_a_stream_moves_on_with_each_call():
    stream, twin, x = tg.random.RandomStreams(1), tg.random.RandomStreams(1), np.zeros(64)
    draw = tg.jit(lambda x: tg.nn.binarize(x, stream))
    assert_equal([draw(x), tg.nn.binarize(x, stream), draw(x)], [tg.nn.binarize(x, twin.next_key()) for _ in range(3)])


@QUICK
@given(st.integers(0, 100), st.integers(0, 3), st.integers(0, 1))
def test_packing(length, rows, axis):
    x = normal(rows, length)
    want = np.zeros((rows, -(-length // 32)), np.uint32)
    for row, place in np.argwhere(x >= 0):
        want[row, place // 32] |= np.uint32(1 << place % 32)
    x, want = (x, want) if axis else (x.T, want.T)
    assert_equal([tg.nn.pack_signs(x, axis), tg.nn.pack_signs(x >= 0, axis)], [want, want])
    assert_equal(tg.nn.unpack_signs(want, length, axis), signs(x))


XNOR = tg.jit(tg.nn.xnor_matmul, dynamic=True)


@QUICK
@given(SEEDS, st.sampled_from([5, 19]), st.integers(0, 200), st.integers(5, 40))
def test_xnor_matmul_of_any_inner_length(seed, m, k, n):
    a, b = normal(m, k, seed=seed), normal(k, n, seed=seed)
    assert_equal(XNOR(a, b), signs(a) @ signs(b))


@pytest.mark.parametrize("length", [0, 1, 32, 77])
def test_packed_matmul_broadcasts_and_ignores_the_padding(length):
    a, b = normal(2, 1, 3, length), normal(4, length, 5)
    got = tg.nn.packed_matmul(~tg.nn.pack_signs(a), tg.nn.pack_signs(b, -2), length)
    assert_equal(got, (-signs(a) @ signs(b)).astype(np.int32))


def test_the_product_counts_bits_and_multiplies_nothing():
    lowered = tg.jit(tg.nn.xnor_matmul).lower(normal(64, 256), normal(256, 64))
    assert "ctpop" in lowered.llvm_ir() and "tg_gemm" not in lowered.llvm_ir() and "popc" in lowered.ptx()


def test_the_gradients_of_the_product_pass_straight_through():
    a, b, weights = normal(4, 40), normal(40, 3), normal(4, 3)
    got = tg.grad(lambda a, b: (tg.nn.xnor_matmul(a, b) * weights).sum(), (0, 1))(a, b)
    np.testing.assert_allclose(got[0], (weights @ signs(b).T) * (abs(a) <= 1), atol=1e-14)
    np.testing.assert_allclose(got[1], (signs(a).T @ weights) * (abs(b) <= 1), atol=1e-14)


def test_bad_products():
    words = np.zeros((2, 2), np.uint32)
    with pytest.raises(ValueError, match=r"not \(2, 3\) and \(4, 2\)"):
        tg.nn.xnor_matmul(normal(2, 3), normal(4, 2))
    for length in (32, 65, -1):
        with pytest.raises(ValueError, match="one word for each 32 signs"):
            tg.nn.packed_matmul(words, words, length)
    with pytest.raises(TypeError, match="pack_signs"):
        tg.nn.packed_matmul(normal(2, 2), words, 64)


def exact_exponent(number):
    """round(log2(abs(number))), in rational arithmetic."""
    fraction, exponent = math.frexp(number)
    return exponent - (Fraction(fraction) ** 2 < Fraction(1, 2))


def around_the_halves(dtype):
    """The numbers on both sides of each odd power of the square root of 2, subnormal ones too."""
    limits = ml_dtypes.finfo(dtype)
    middle = np.ldexp(math.sqrt(2), np.arange(limits.minexp - limits.nmant, limits.maxexp)).astype(dtype)
    x = np.concatenate([np.nextafter(middle, dtype(0)), middle, -np.nextafter(middle, dtype(np.inf))])
    return x[x != 0]


def naive_shift(a, b):
    return np.vectorize(lambda a, b: b and np.ldexp(a * np.sign(b), exact_exponent(b)))(a, b)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("options", [{"mode": "interpret"}, {}, {"fastmath": True}])
def test_shift_is_exact_over_the_whole_range(dtype, options):
    b = around_the_halves(dtype)
    a = np.random.default_rng(0).uniform(-1, 1, b.shape).astype(dtype)
    assert_equal(tg.jit(tg.nn.shift, **options)(a, b), naive_shift(a.astype(float), b.astype(float)).astype(dtype))


def test_shift_by_special_values_and_by_counts():
    assert_equal(tg.nn.shift(3.0, np.float32([0, np.inf, -np.inf, np.nan])), np.float32([0, np.inf, -np.inf, np.nan]))
    assert_equal(tg.nn.shift(np.float32([3, 2**-100]), np.array([-2, 200]), value=False), np.float32([0.75, 2**100]))
    np.testing.assert_allclose(tg.nn.shift(3, np.array([-1, 0.5]), value=False), [1.5, 3 * math.sqrt(2)], 1e-15)
    assert tg.grad(tg.nn.shift, (0, 1))(3.0, -5.0) == (-4, 3)
    assert tg.grad(tg.nn.shift, (0, 1))(3.0, 0.0) == (0, 3)


def test_binary_batch_norm():
    x, scale, bias, old = 3 * normal(6, 4, 5), normal(4), normal(4, seed=1), (normal(4, seed=2), np.full(4, 7.0))

    def normalized(mean, variance):
        unit = naive_shift(x - mean[:, None], 1 / np.sqrt(variance[:, None] + 1e-5))
        return naive_shift(unit, scale[:, None]) + bias[:, None]

    def ours(scale, **options):
        return tg.nn.batch_norm(x, scale, bias, old, binary=True, unbiased=False, **options)

    mean = x.mean((0, 2))
    variance = naive_shift(x - mean[:, None], x - mean[:, None]).mean((0, 2))
    y, running = tg.jit(ours)(scale)
    np.testing.assert_allclose(y, normalized(mean, variance), atol=1e-13)
    np.testing.assert_allclose(running, 0.9 * np.array(old) + 0.1 * np.array([mean, variance]), atol=1e-13)
    np.testing.assert_allclose(ours(scale, training=False)[0], normalized(*old), atol=1e-13)
    unit = naive_shift(x - mean[:, None], 1 / np.sqrt(variance[:, None] + 1e-5))
    np.testing.assert_allclose(tg.grad(lambda scale: (ours(scale)[0] * x).sum())(scale), (unit * x).sum((0, 2)))


def test_on_the_gpu(gpu):
    b = around_the_halves(np.float32)
    assert_like_cpu(lambda b: tg.nn.shift(0.7, b), b, tolerance=0)
    assert_like_cpu(
        lambda a: tg.nn.xnor_matmul(tg.nn.binarize(a, tg.random.key(0)), a.T), normal(6, 70, dtype="f4"), tolerance=0
    )
    assert_like_cpu(lambda i: [np.bitwise_count(i.astype(t)) for t in ("i1", "u2", "i4", "i8")], np.arange(-9, 9) * 77)
