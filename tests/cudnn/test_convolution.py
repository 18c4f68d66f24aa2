import re
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tracegrad as tg
from tests.cudnn.checks import CONVOLUTIONS, assert_same, counted, with_gradients
from tests.gpu.compare import on_gpu
from tests.gpu.comparing import normal

X, W = normal(2, 4, 6, 7), normal(6, 4, 3, 3) / 6


def conv(**options):
    return with_gradients(partial(tg.nn.conv, **options))


def algorithms(gpu):
    found = {each.direction: each.algorithm for each in gpu.convolved}
    return found["FWD"], found["BWD_DATA"], found["BWD_FILTER"]


@st.composite
def cases(draw):
    rank, groups, small = draw(st.integers(1, 3)), draw(st.integers(1, 2)), st.integers(1, 3)
    window, stride, dilation = (draw(st.tuples(*[small] * rank)) for _ in range(3))
    padding = draw(st.tuples(*[st.tuples(st.integers(0, 3), st.integers(0, 3))] * rank))
    space = [max((k - 1) * d + draw(small) - sum(p), 1) for k, d, p in zip(window, dilation, padding, strict=True)]
    options = {
        "stride": stride,
        "dilation": dilation,
        "padding": padding,
        "groups": groups,
        "flip": draw(st.booleans()),
    }
    return (2, 2 * groups, *space), (3 * groups, 2, *window), options


@settings(max_examples=15)
@given(cases())
def test_any_geometry(calls, case):
    x, w, options = case
    calls.clear()
    assert_same(conv(**options), normal(*x, dtype="float64"), normal(*w, dtype="float64"))
    assert counted(calls, *CONVOLUTIONS) == [1, 1, 1]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_dtypes(calls, dtype):
    assert_same(conv(padding=1), X.astype(dtype), W.astype(dtype))
    assert counted(calls, *CONVOLUTIONS) == [1, 1, 1]


@pytest.mark.parametrize(
    "options", [{"stride": 2, "padding": 1, "output_padding": 1}, {"padding": 3}, {"stride": 4, "padding": "same"}]
)
def test_transposed(calls, options):
    assert_same(with_gradients(partial(tg.nn.conv_transpose, **options)), normal(2, 6, 5, 6), W)
    assert counted(calls, *CONVOLUTIONS) == [1, 1, 1]


def test_negative_padding(calls):
    def f(x, w):
        sliding = tg.ops.convolution.Sliding((2, 1), (1, 1), (-1, -2))
        return tg.trace.wrap(tg.ops.conv(tg.trace.lift(x), tg.trace.lift(w), sliding=sliding, shape=(2, 6, 3, 2)))

    assert_same(with_gradients(f), X, W)
    assert counted(calls, *CONVOLUTIONS) == [1, 1, 1]


@pytest.mark.simulated
def test_even_padding_needs_no_kernel_of_ours(calls, gpu):
    on_gpu(partial(tg.nn.conv, stride=2, padding=1))(X, W)
    assert (gpu.counts["launches"], calls["ConvolutionForward"]) == (0, 1)


def test_second_derivatives_and_vmap(calls):
    def penalty(x, w):
        return np.sum(tg.grad(lambda x: np.tanh(tg.nn.conv(x, w)).sum())(x) ** 2)

    assert_same(lambda x, w: tg.vmap(lambda one: tg.grad(penalty, 1)(one[None], w))(x), X, W)
    assert min(counted(calls, *CONVOLUTIONS)) >= 1


def test_integers_are_ours(calls):
    x, w = (X * 3).astype(np.int32), (W * 9).astype(np.int32)
    np.testing.assert_array_equal(on_gpu(tg.nn.conv)(x, w), tg.nn.conv(x, w))
    assert not calls


NAMED = {
    None: ("WINOGRAD", "WINOGRAD", "WINOGRAD_NONFUSED"),
    "none": ("IMPLICIT_GEMM", "0", "0"),
    "small": ("IMPLICIT_PRECOMP_GEMM", "0", "3"),
    "large": ("GEMM", "0", "3"),
    "direct": ("IMPLICIT_PRECOMP_GEMM", "0", "3"),
    "fft": ("FFT", "FFT", "FFT"),
    "fft_tiling": ("FFT_TILING", "FFT_TILING", "WINOGRAD_NONFUSED"),
    "winograd": ("WINOGRAD", "WINOGRAD", "WINOGRAD_NONFUSED"),
    "winograd_non_fused": ("WINOGRAD_NONFUSED",) * 3,
    "time_once": ("GEMM", "1", "1"),
}


@pytest.mark.parametrize("algo", NAMED)
def test_named_algorithms(calls, gpu, algo):
    assert_same(conv(algo=algo), X, W)
    assert not gpu.simulated or algorithms(gpu) == NAMED[algo]


@pytest.mark.parametrize("mode", ["auto", "require"])
def test_a_named_algorithm_has_no_substitute(calls, mode):
    message = "algo='fft' for the forward convolution of float32 images (2, 4, 6, 7) and filters (6, 4, 3, 3)"
    with tg.config(cudnn=mode), pytest.raises(tg.cuda.CudaError, match=re.escape(message) + r".*stride \(2, 2\)"):
        on_gpu(conv(algo="fft", stride=2))(X, W)


@pytest.mark.simulated
def test_determinism(calls, gpu):
    f = on_gpu(conv(stride=2, algo="time_once"))
    on_gpu(conv(stride=2))(X, W)
    assert algorithms(gpu)[1:] == ("0", "3")
    on_gpu(conv(stride=2, algo="deterministic"))(X, W)
    assert algorithms(gpu)[1:] == ("1", "1")
    with tg.config(deterministic=True):
        f(X, W)
        assert algorithms(gpu)[1:] == ("1", "1") and not calls["FindConvolutionForwardAlgorithmEx"]
        with pytest.raises(tg.cuda.CudaError, match=r"algo='none' for the backward_\w+ .* vary from run to run"):
            on_gpu(conv(algo="none"))(X, W)


@pytest.mark.parametrize(
    ("how", "search"), [("guess", "GetConvolutionForwardAlgorithm_v7"), ("time", "FindConvolutionForwardAlgorithmEx")]
)
@pytest.mark.parametrize(("when", "searches"), [("once", 1), ("on_shape_change", 2)])
def test_when_it_searches(calls, how, search, when, searches):
    f = partial(tg.nn.conv, algo=f"{how}_{when}")
    for x in (X, X[:1], X, X[:1]):
        assert_same(f, x, W)
    assert calls[search] == searches


@pytest.mark.simulated
def test_choices_stay_within_free_memory(calls, gpu):
    gpu.gpus[0].capacity = 1 << 20
    assert_same(conv(), X, W)
    assert algorithms(gpu) == NAMED["direct"]
    assert_same(conv(algo="time_once"), X, W)
    with pytest.raises(tg.cuda.CudaError, match="needs a workspace of 1,048,576 bytes"):
        on_gpu(conv(algo="fft"))(X, W)


@pytest.mark.simulated
def test_tf32_only_if_allowed(calls, gpu):
    f, exact = on_gpu(tg.nn.conv), tg.nn.conv(X, W)
    with tg.config(allow_tf32=True):
        assert 1e-4 < abs(f(X, W) - exact).max() < 1e-2
    assert abs(f(X, W) - exact).max() < 1e-5
    assert [each.math for each in gpu.convolved] == ["DEFAULT_MATH", "FMA_MATH"]


@pytest.mark.parametrize(
    ("dtype", "options", "sums"),
    [
        ("float16", {}, ["float32"] * 3),
        ("float16", {"precision": "as_input"}, ["float16", "float32", "float32"]),
        ("float16", {"precision": "as_input", "algo": "none"}, ["float32"] * 3),
        ("float32", {"precision": "float64"}, ["float64"] * 3),
    ],
)
def test_precision(calls, gpu, dtype, options, sums):
    assert_same(conv(**options), X[:, :1].astype(dtype), W[:, :1].astype(dtype))
    assert not gpu.simulated or [each.summed for each in gpu.convolved] == sums


@pytest.mark.parametrize("options", [{"padding": 1}, {"stride": 2, "padding": ((0, 1), (1, 1))}])
def test_run_time_sizes(calls, options):
    def f(x, w):
        return conv(**options)(x, w)

    jitted = on_gpu(f, dynamic={"x": (0, 2)})
    for x in (X, normal(3, 4, 9, 7), X[:0], X):
        assert_same(f, x, W, jitted=jitted)
    assert counted(calls, *CONVOLUTIONS) == [3, 3, 3] and calls["GetConvolutionForwardAlgorithm_v7"] <= 2
