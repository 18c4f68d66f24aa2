import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tracegrad as tg
from tests.nn import naive_layers as naive
from tests.nn.naive_layers import assert_half_precision_works, assert_like, normal
from tests.numpy.compare import BFLOAT16, assert_same
from tracegrad import nn

MODES = ("max", "sum", "l2", "average_inc_pad", "average_exc_pad")


@st.composite
def poolings(draw):
    """A shape, and the options of `pool`."""
    mode, ceil_mode, axes = draw(st.sampled_from(MODES)), draw(st.booleans()), []
    rank = draw(st.integers(1, 3))
    for _ in range(rank):
        window, stride = draw(st.integers(1, (11, 5, 3)[rank - 1])), draw(st.integers(1, 4))
        most = window - 1 if mode in ("max", "average_exc_pad") else window + 1
        ends = draw(st.tuples(st.integers(0, most), st.integers(0, most)))
        least = 1 if ceil_mode else max(window - sum(ends), 1)
        axes.append((draw(st.integers(least, least + 12 // rank)), window, stride, ends))
    sizes, window, stride, padding = zip(*axes, strict=True)
    lead = draw(st.sampled_from([(), (2,), (2, 3), (0, 2)]))
    return (*lead, *sizes), {
        "window": window,
        "stride": stride,
        "padding": padding,
        "mode": mode,
        "ceil_mode": ceil_mode,
    }


@pytest.mark.parametrize(("compiled", "count"), [(False, 120), (True, 25)])
def test_every_option(compiled, count):
    @settings(max_examples=count)
    @given(poolings())
    def check(case):
        shape, options = case
        functions = (lambda x: nn.pool(x, **options), lambda x: naive.pool(x, **options))
        assert_like(*functions, normal(*shape), compiled=compiled)

    check()


@settings(max_examples=40)
@given(poolings().filter(lambda case: case[1]["mode"] == "max"))
def test_the_first_maximum_is_found_and_padding_never_is(case):
    shape, options = case
    x = np.random.default_rng(0).choice([-np.inf, -np.inf, -np.inf, 0, 1, np.nan], shape)
    del options["mode"]
    assert_same(nn.pool_argmax(x, **options), naive.pool(x, mode="argmax", **options))
    assert_same(nn.pool(x, **options), naive.pool(x, **options))


@pytest.mark.parametrize("mode", ["max", "average_inc_pad", "average_exc_pad"])
def test_one_compilation_serves_every_size(mode):
    options = {"window": (3, 2), "stride": (2, 3), "padding": ((1, 1), (0, 1)), "mode": mode, "ceil_mode": True}
    function = tg.value_and_grad(lambda x: np.sin(nn.pool(x, **options)).sum())
    jitted = tg.jit(function, dynamic=True)
    for shape in [(5, 9, 7), (6, 6, 5), (7, 8, 6), (5, 7, 8)]:
        assert_same(jitted(normal(*shape)), function(normal(*shape)))
    assert jitted.cache_info().traces == 1


def test_defaults_and_a_window_across_channels():
    x = normal(2, 6, 4, 4)
    assert_same(nn.pool(x, 2), x.reshape(2, 6, 2, 2, 2, 2).max((3, 5)))
    assert_same(nn.pool(x, (3, 1, 1)), x.reshape(2, 2, 3, 4, 4).max(2))
    assert nn.pool(x[..., :3], 3, 2, padding="same").shape == (2, 6, 2, 2)


@pytest.mark.parametrize("window", range(1, 6))
@pytest.mark.parametrize("stride", range(1, 5))
def test_ceil_mode_has_theanos_sizes_with_the_border(window, stride):
    for n in range(1, 9):
        want = (n - 1) // stride + 1 if stride >= window else max((n - 1 - window) // stride + 1, 0) + 1
        assert nn.pool(np.ones(n), (window,), stride, ceil_mode=True).shape == (want,)


@pytest.mark.parametrize("wrapper", [lambda f: f, tg.jit])
def test_ties_share_the_gradient_and_padding_takes_none(wrapper):
    def gradient(x, **options):
        return wrapper(lambda x: tg.vjp(lambda x: nn.pool(x, (3,), **options), x)[1](np.array([6.0, 12]))[0])(x)

    assert_same(gradient(np.array([1.0, 1, 0, 2, 2, 2])), np.array([3.0, 3, 0, 4, 4, 4]))
    assert_same(gradient(np.full(4, -np.inf), padding=1), np.array([3.0, 3, 6, 6]))
    assert_same(gradient(np.full(4, -np.inf), ceil_mode=True), np.array([2.0, 2, 2, 12]))
    assert_same(gradient(np.array([0.0, 0, 0, 3, 0, 4]), mode="l2"), np.array([0, 0, 0, 7.2, 0, 9.6]))


@pytest.mark.parametrize("mode", MODES)
def test_nan_spreads_to_its_own_windows_only(mode):
    x = np.array([1, np.nan, 2, 3, 4, 5, 6])
    found = tg.jit(lambda x: nn.pool(x, (3,), 2, padding=1, mode=mode))(x)
    assert_same(np.isnan(found), np.array([True, True, False, False]))


@pytest.mark.parametrize("wrapper", [lambda f: f, tg.jit])
def test_integers_and_booleans(wrapper):
    def pooled(x, mode):
        return wrapper(lambda x: nn.pool(x, (2,), padding=1, mode=mode))(x)

    assert_same(pooled(np.int8([-128, -3, -5, -7]), "max"), np.int8([-128, -3, -7]))
    assert_same(pooled(np.uint8([1, 200, 200, 3]), "sum"), np.uint64([1, 400, 3]))
    assert_same(pooled(np.int8([1, 100, 101, 3]), "average_exc_pad"), np.array([1, 100.5, 3]))
    assert_same(pooled(np.array([False, True, False, False]), "max"), np.array([False, True, False]))


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
@pytest.mark.parametrize("mode", ["max", "l2", "average_exc_pad"])
def test_half_precision(mode, dtype):
    assert_half_precision_works(lambda x: nn.pool(x, (3, 3), 2, padding=1, mode=mode), dtype, 9000 * normal(2, 5, 6))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4, 4), {"window": (2, 2), "mode": "mean"}, "'average_exc_pad', not 'mean'"),
        ((4, 4), {"window": 2}, r"does not suit an array of shape \(4, 4\)"),
        ((4, 4), {"window": (2, 2, 2)}, "does not suit"),
        ((4, 4), {"window": (2, 0)}, "window must be at least 1"),
        ((4, 4), {"window": (5, 2)}, r"spans \(5, 2\) does not fit into axes of sizes \(4, 4\)"),
        ((4, 4), {"window": (2, 2), "padding": 2}, "must be smaller than the window"),
        ((4, 0), {"window": (2, 2), "padding": 1}, "no elements to pool"),
        ((4, 4), {"window": (2, 2), "stride": (1, 1, 1)}, "3 entries"),
    ],
)
def test_impossible_options(shape, options, message):
    with pytest.raises(ValueError, match=message):
        nn.pool(np.ones(shape), **options)


def test_a_run_time_size_that_is_too_small():
    jitted = tg.jit(lambda x: nn.pool(x, (7,)), dynamic=True)
    assert jitted(np.ones(15)).shape == (2,)
    with pytest.raises(ValueError, match="does not fit"):
        jitted(np.ones(6))
