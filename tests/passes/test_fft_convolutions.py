"""Convolutions by FFT: when it is chosen, its values, and what it must not change."""

import numpy as np
import pytest
from hypothesis import given, settings

import tracegrad as tg
from tests.graphs import assert_agree, built, lowered, normal, op_names, traced
from tests.nn import naive_convolution as naive
from tests.nn.test_convolution import arrays_for, convolutions, with_gradients
from tracegrad import nn
from tracegrad.ir import interpret
from tracegrad.loops.steps import buffers
from tracegrad.passes.convolution import fourier
from tracegrad.runtime.pipeline import optimize_for_gpu

SIGNAL, TAPS = (1, 1, 20_000), (1, 1, 700)


def method(x, w, dtype=np.float32, **options):
    arrays = (np.broadcast_to(dtype(1), shape) for shape in (x, w))
    names = op_names(tg.jit(lambda x, w: nn.conv(x, w, **options)).lower(*arrays).optimized)
    return "guarded" if "cond" in names else "fft" if "dot" in names else "direct"


@pytest.mark.parametrize(
    ("x", "w", "options", "expected"),
    [
        (SIGNAL, TAPS, {}, "guarded"),
        (SIGNAL, TAPS, {"algo": "time_once"}, "guarded"),
        ((1, 1, 512, 512), (1, 1, 31, 31), {}, "guarded"),
        ((8, 32, 40, 40), (32, 32, 9, 9), {}, "guarded"),
        ((1, 1, 64, 64, 64), (1, 1, 15, 15, 15), {}, "guarded"),
        (SIGNAL, (1, 1, 65), {}, "direct"),
        (SIGNAL, TAPS, {"stride": 160}, "direct"),
        ((1, 1, 702), TAPS, {}, "direct"),
        ((8, 64, 56, 56), (64, 64, 7, 7), {}, "direct"),
        *((SIGNAL, TAPS, {"algo": algo}, "direct") for algo in ("direct", "none", "small")),
        *(((2, 3, 30, 30), (4, 3, 3, 3), {"algo": algo}, "fft") for algo in ("fft", "fft_tiling")),
        (SIGNAL, TAPS, {"algo": "fft", "dtype": np.int32}, "direct"),
    ],
)
def test_the_choice(x, w, options, expected):
    assert method(x, w, **options) == expected


def test_the_gpu_is_left_alone():
    graph = traced(lambda x, w: nn.conv(x, w, algo="fft"), normal(*SIGNAL), normal(*TAPS))
    assert not {"dot", "cond"} & {*op_names(optimize_for_gpu(graph, deterministic=False))}


def test_every_option():
    @settings(max_examples=8)
    @given(convolutions())
    def check(case):
        arrays, options = arrays_for(*case), case[2]
        got = tg.jit(with_gradients(**options, algo="fft"))(*arrays)
        assert_agree(got, naive.conv_and_gradients(*arrays, **options), 1e-13)

    check()


@pytest.mark.parametrize("largest_table", [fourier.LARGEST_TABLE, 150], ids=["tables", "twiddled"])
def test_transforms_keep_half_of_numpys_spectrum(largest_table, monkeypatch):
    monkeypatch.setattr(fourier, "LARGEST_TABLE", largest_table)
    x, digits = normal(36, 8, 2), [(4, 3, 4), (3, 4)]
    (spectrum,) = interpret(built(lambda x: fourier.transform(x, digits), x), [x])
    want = np.fft.fft2(x * np.exp(-1j * np.pi * np.arange(36) / 48)[:, None, None], (48, 12), axes=(0, 1))
    by_digit = want.reshape(4, 3, 4, 4, 3, 2).transpose(2, 1, 0, 4, 3, 5)[:2].reshape(-1, 2)
    assert_agree([spectrum], [np.stack([by_digit.real, by_digit.imag], 1)], 1e-14)
    assert_agree(interpret(built(lambda z: fourier.inverse(z, digits, (36, 8)), spectrum), [spectrum]), [x], 1e-14)


def by_numpy(x, w, cotangent):
    x, w, cotangent = (array.ravel().astype(np.float64) for array in (x, w, cotangent))
    return [z[None, None] for z in (np.correlate(x, w), np.convolve(cotangent, w), np.correlate(x, cotangent))]


def signal_arrays(length=SIGNAL[2], dtype=np.float64):
    return arrays_for((1, 1, length), TAPS, naive.plain(1), dtype)


def test_accuracy_and_the_same_bits_on_any_threads():
    arrays, jitted = signal_arrays(100_000, np.float32), tg.jit(with_gradients())
    assert op_names(jitted.lower(*arrays).optimized).count("cond") == 3
    with tg.config(threads=1):
        alone = jitted(*arrays)
    with tg.config(threads=3):
        assert_agree(jitted(*arrays), alone)
    assert_agree(alone, [x.astype(np.float32) for x in by_numpy(*arrays)], 1e-6)


def test_values_out_of_range_give_the_direct_sum():
    jitted = tg.jit(with_gradients())
    for operand in range(3):
        for value in (np.nan, -np.inf, 1e305):
            arrays = signal_arrays()
            arrays[operand][0, 0, 300] = value
            for got, want in zip(jitted(*arrays), by_numpy(*arrays), strict=True):
                if operand != 1 or got.shape != SIGNAL:  # there a weight meets padding
                    np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-9)


def test_run_time_sizes():
    jitted = tg.jit(with_gradients(), dynamic={"x": 2, "cotangent": 2})
    for length in (5000, 700, 701, 30_011):
        arrays = signal_arrays(length)
        assert_agree(jitted(*arrays), by_numpy(*arrays), 1e-13)
    assert jitted.cache_info().compiles == 1 and "cond" in op_names(jitted.lower(*arrays).optimized)


def test_a_short_result_of_run_time_size_is_summed_directly():
    """Only the direct sum of whole numbers is exact."""
    jitted, w = tg.jit(nn.conv, dynamic={"x": 2}), np.rint(100 * normal(*TAPS))
    for length, is_exact in ((720, True), (5000, False)):
        x = np.rint(100 * normal(1, 1, length))
        assert np.array_equal(jitted(x, w)[0, 0], np.correlate(x[0, 0], w[0, 0])) == is_exact


def test_run_time_images():
    options = naive.plain(2, 2, groups=2, stride=(2, 1))
    jitted = tg.jit(with_gradients(**options, algo="fft"), dynamic={"x": (0, 2, 3), "cotangent": (0, 2, 3)})
    for shape in [(2, 6, 9, 70), (0, 6, 4, 4), (3, 6, 3, 2)]:
        arrays = arrays_for(shape, (4, 3, 5, 4), options)
        assert_agree(jitted(*arrays), naive.conv_and_gradients(*arrays, **options), 1e-13)
    assert jitted.cache_info().compiles == 1


@pytest.mark.parametrize(("x", "w"), [((1, 1, 600_000), (1, 1, 200_000)), ((1, 64, 200, 200), (64, 64, 15, 15))])
def test_memory_is_proportional_to_the_operands(x, w):
    arrays = [np.zeros(shape, np.float32) for shape in (x, w)]
    program = lowered(traced(lambda x, w: nn.conv(x, w, algo="fft"), *arrays))
    operands = sum(array.size for array in arrays)
    assert max(buffer.size for step in program.steps for buffer in buffers(step)) < 4 * operands
    assert sum(buffer.size for buffer in program.constants) < 8 * operands
