import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tracegrad as tg
from tests.derivatives import assert_same_derivatives
from tests.graphs import assert_agree, normal
from tests.nn import naive_convolution as naive
from tests.nn.naive_layers import assert_half_precision_works
from tests.numpy.compare import BFLOAT16
from tracegrad import nn


@st.composite
def convolutions(draw):
    """The shapes of images and filters, and the options."""
    rank, groups, axes = draw(st.integers(1, 3)), draw(st.sampled_from([1, 1, 2, 3])), []
    for _ in range(rank):
        window, stride, dilation = (draw(st.integers(1, most)) for most in ((7, 4, 3)[rank - 1], 4, 3))
        ends = draw(st.tuples(st.integers(0, 4 // rank), st.integers(0, 4 // rank)))
        least = max((window - 1) * dilation + 1 - sum(ends), 1)
        axes.append((draw(st.integers(least, least + (30, 7, 3)[rank - 1])), window, stride, ends, dilation))
    sizes, window, stride, padding, dilation = zip(*axes, strict=True)
    batch, channels, filters = (draw(st.sampled_from(counts)) for counts in ([1, 2, 3], [1, 3, 9], [1, 2, 5, 17]))
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return (
        (batch, groups * channels, *sizes),
        (groups * filters, channels, *window),
        options | {"flip": draw(st.booleans())},
    )


def with_gradients(**options):
    def all_three(x, w, cotangent):
        y, pullback = tg.vjp(lambda x, w: nn.conv(x, w, **options), x, w)
        return [y, *pullback(cotangent)]

    return all_three


def arrays_for(x_shape, w_shape, options, dtype=np.float64):
    shapes = (x_shape, w_shape, naive.output_shape(x_shape, w_shape, **options))
    return [normal(*shape, seed=i, dtype=dtype) for i, shape in enumerate(shapes)]


@pytest.mark.parametrize(
    ("wrapper", "count"),
    [(lambda f: f, 100), (tg.jit, 40), (lambda f: tg.jit(f, dynamic=True), 12)],
    ids=["by NumPy", "compiled", "with run-time sizes"],
)
def test_every_option(wrapper, count):
    @settings(max_examples=count)
    @given(convolutions())
    def check(case):
        arrays, options = arrays_for(*case), case[2]
        assert_agree(wrapper(with_gradients(**options))(*arrays), naive.conv_and_gradients(*arrays, **options), 1e-13)

    check()


@settings(max_examples=40)
@given(convolutions())
def test_the_transpose_is_the_gradient_by_the_images(case):
    x_shape, w_shape, options = case
    x, w, y = arrays_for(*case)
    axes = zip(x_shape[2:], w_shape[2:], *(options[key] for key in ("stride", "padding", "dilation")), strict=True)
    left_over = [(n + sum(p) - (k - 1) * d - 1) % s for n, k, s, p, d in axes]
    got = nn.conv_transpose(y, w, normal(x_shape[1]), output_padding=left_over, **options)
    want = naive.conv_and_gradients(x, w, y, **options)[1] + normal(x_shape[1]).reshape(-1, *[1] * len(left_over))
    assert_agree([got], [want], 1e-13)


def test_one_compilation_serves_every_size():
    options = naive.plain(2, 1) | {"stride": (2, 3)}

    def loss(x, w):
        return np.sum(nn.conv_transpose(nn.conv(x, w, **options), w, stride=2) ** 2)

    step, w = tg.jit(tg.value_and_grad(loss, (0, 1)), dynamic={"x": (0, 2, 3)}), normal(5, 3, 3, 4)
    for shape in [(2, 3, 9, 11), (5, 3, 2, 2), (3, 3, 40, 7)]:
        x = normal(*shape)
        assert_agree(*(tg.tree.leaves(f(x, w)) for f in (step, tg.value_and_grad(loss, (0, 1)))), 1e-12)
    assert step.cache_info().compiles == 1
    with pytest.raises(ValueError, match=r"spans \(3, 6\) does not fit.*run-time size is 2"):
        shrinking = tg.jit(lambda x: nn.conv(x, normal(5, 3, 3, 6)), dynamic=True)
        shrinking(normal(2, 3, 8, 8)), shrinking(normal(2, 3, 8, 2))


@pytest.mark.parametrize(
    ("padding", "options", "margins"),
    [
        ("valid", {}, ((0, 0), (0, 0))),
        ("full", {"dilation": (2, 1)}, ((4, 4), (3, 3))),
        ("half", {"dilation": (2, 1)}, ((2, 2), (2, 2))),
        ("same", {"dilation": (2, 1)}, ((2, 2), (1, 2))),
        ("same", {"stride": (2, 5)}, ((0, 1), (0, 0))),
        (2, {}, ((2, 2), (2, 2))),
        (np.array([1, 2]), {}, ((1, 1), (2, 2))),
        ([1, (0, 3)], {}, ((1, 1), (0, 3))),
    ],
)
def test_ways_to_give_padding(padding, options, margins):
    x, w = normal(2, 3, 8, 10), normal(4, 3, 3, 4)
    want = naive.conv(x, w, **naive.plain(2) | options | {"padding": margins})
    assert_agree([nn.conv(x, w, padding=padding, **options)], [want], 1e-13)


@pytest.mark.parametrize(("window", "stride"), [(3, 1), (3, 2), (4, 2), (2, 3)])
def test_the_transpose_with_same_padding_multiplies_the_size_by_the_stride(window, stride):
    x, w, y = normal(1, 2, 5 * stride), normal(3, 2, window), normal(1, 3, 5)
    want = with_gradients(stride=stride, padding="same")(x, w, y)[1]
    assert_agree([nn.conv_transpose(y, w, stride=stride, padding="same")], [want], 1e-13)


def test_higher_derivatives_equal_those_of_slices():
    def by_slices(x, w, bias):
        padded = np.pad(x, ((0, 0), (0, 0), (1, 1)))
        return sum(np.einsum("nci,oc->noi", padded[..., j : j + 7 : 2], w[..., j]) for j in range(3)) + bias[:, None]

    args = normal(2, 3, 7), normal(4, 3, 3), normal(4)
    assert_same_derivatives(lambda *args: nn.conv(*args, stride=2, padding=1), by_slices, *args)


@pytest.mark.parametrize("in_axes", [(0, None, None), (None, 0, None), (None, None, 0), (0, 0, None), (0, None, 0)])
@pytest.mark.parametrize("groups", [1, 2])
def test_vmap_makes_one_convolution_of_all_instances(in_axes, groups):
    options = naive.plain(2, 1, groups=groups) | {"stride": (2, 1)}
    arrays = arrays_for((2, 3 * groups, 5, 4), (4 * groups, 3, 3, 2), options)
    stacked = [x if axis is None else np.stack([x, x * x, np.cos(x)]) for x, axis in zip(arrays, in_axes, strict=True)]
    instances = [[x if axis is None else x[i] for x, axis in zip(stacked, in_axes, strict=True)] for i in range(3)]
    want = zip(*(naive.conv_and_gradients(*instance, **options) for instance in instances), strict=True)
    batched = tg.jit(tg.vmap(with_gradients(**options), in_axes))
    assert_agree(batched(*stacked), list(map(np.stack, want)), 1e-13)
    assert "scan" not in str(batched.lower(*stacked).graph)


def test_in_a_loop():
    w, options = normal(5, 5, 3, 3) / 5, naive.plain(2, 1)

    def looped(x, w):
        return tg.fori_loop(0, 3, lambda _, x: np.tanh(nn.conv(x, w, **options)), x)

    def written_out(x, w):
        for _ in range(3):
            x = np.tanh(nn.conv(x, w, **options))
        return x

    assert_same_derivatives(looped, written_out, normal(2, 5, 4, 6), w)


@pytest.mark.parametrize("wrapper", [lambda f: f, tg.jit])
@pytest.mark.parametrize(
    ("x", "w"), [((0, 3, 5), (4, 3, 2)), ((2, 0, 5), (4, 0, 2)), ((2, 3, 5), (0, 3, 2)), ((2, 3, 0), (4, 3, 2))]
)
def test_empty_arrays(wrapper, x, w):
    arrays = arrays_for(x, w, naive.plain(1, 1))
    assert_agree(wrapper(with_gradients(padding=1))(*arrays), naive.conv_and_gradients(*arrays, **naive.plain(1, 1)))


@pytest.mark.parametrize("wrapper", [lambda f: f, tg.jit])
def test_integers_wrap_and_dtypes_promote_as_in_matmul(wrapper):
    x, w = (np.random.default_rng(0).integers(-100, 100, shape, np.int8) for shape in [(2, 3, 9), (4, 3, 2)])
    exact = naive.conv(x, w, **naive.plain(1))
    assert_agree([wrapper(nn.conv)(x, w)], [exact.astype(np.int8)])
    assert_agree([wrapper(nn.conv)(x, w.astype(np.float32), 0.5)], [exact.astype(np.float32) + np.float32(0.5)])


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_half_floats_are_summed_in_single_precision(dtype):
    x, w = np.round(normal(2, 40, 6, 5) * 8), np.round(normal(7, 40, 3, 2) * 8)
    assert_half_precision_works(lambda x, w: nn.conv(x, w, stride=(2, 1)), dtype, x, w)


@pytest.mark.parametrize("wrapper", [lambda f: f, tg.jit])
def test_precision_is_that_of_the_sums(wrapper):
    x, w = np.float32([[[2**30, 1, -(2**30), 0] * 10]]).swapaxes(1, 2), np.ones((4, 40, 1), np.float32)
    assert_agree([wrapper(lambda x, w: nn.conv(x, w, precision="float64"))(x, w)], [np.full((1, 4, 1), 10, np.float32)])


@pytest.mark.parametrize(
    ("x", "w", "options", "message"),
    [
        ((3, 8), (4, 3), {}, r"3 to 5; got shapes \(3, 8\) and \(4, 3\)"),
        ((1, 3, 8, 8), (4, 3, 3), {}, r"as many axes.*\(1, 3, 8, 8\) and \(4, 3, 3\)"),
        ((1, 3, 8), (4, 2, 3), {}, r"have 3 channels, but filters of shape \(4, 2, 3\) with groups=1 take 2"),
        ((1, 6, 8), (4, 2, 3), {"groups": 3}, "the 4 filters .* among 3 groups"),
        ((1, 3, 8), (4, 3, 3), {"groups": 0}, "groups must be at least 1, not 0"),
        ((1, 3, 8), (4, 3, 0), {}, r"\(4, 3, 0\) have an empty window"),
        ((1, 3, 8), (4, 3, 3), {"dilation": 5, "padding": 1}, r"spans \(11,\) does not fit into axes of sizes \(8,\)"),
        ((1, 3, 8), (4, 3, 3), {"stride": 0}, "stride must be at least 1, not 0"),
        ((1, 3, 8), (4, 3, 3), {"stride": (1, 1)}, r"stride \(1, 1\) has 2 entries"),
        ((1, 3, 8), (4, 3, 3), {"padding": -1}, "padding must be at least 0, not -1"),
        ((1, 3, 8), (4, 3, 3), {"padding": "SAME"}, "'same'.*not 'SAME'"),
        ((1, 3, 8), (4, 3, 3), {"bias": np.ones(3)}, r"4 channels has shape \(4,\), not \(3,\)"),
        ((1, 3, 8), (4, 3, 3), {"algo": "quick"}, "'winograd'.*not 'quick'"),
        ((1, 3, 8), (4, 3, 3), {"algo": {"backward": "fft"}}, "'backward_data'.*not 'backward'"),
        ((1, 3, 8), (4, 3, 3), {"precision": "high"}, "not 'high'"),
    ],
)
def test_impossible_convolutions(x, w, options, message):
    with pytest.raises(ValueError, match=message):
        nn.conv(np.ones(x), np.ones(w), **options)


@pytest.mark.parametrize(
    ("w", "options", "message"),
    [
        ((3, 4, 3), {}, r"with C = 4.*got \(3, 4, 3\)"),
        ((4, 3, 3), {"groups": 3}, "a multiple of 3"),
        ((4, 3, 3), {"stride": 2, "output_padding": 2}, r"output_padding \(2,\) must be less than the stride \(2,\)"),
        ((4, 3, 3), {"padding": 4}, "leaves nothing"),
    ],
)
def test_impossible_transposes(w, options, message):
    with pytest.raises(ValueError, match=message):
        nn.conv_transpose(np.ones((1, 4, 5)), np.ones(w), **options)


def test_a_stride_that_is_never_taken_costs_nothing():
    x, w = normal(2, 4, 5, 5), normal(8, 4, 3, 3)
    expected = np.zeros_like(x)
    expected[..., :3, :3] = w.sum(0)
    np.testing.assert_allclose(tg.jit(tg.grad(lambda x: nn.conv(x, w, stride=2**40).sum()))(x), expected)
