import numpy as np
import pytest
import scipy.signal
from hypothesis import given, settings
from hypothesis import strategies as st

import tracegrad as tg
from tests.nn import naive_layers as naive
from tests.nn.naive_layers import assert_like, normal
from tests.numpy.compare import assert_same
from tracegrad import nn

X = normal(2, 3, 6, 7)


@st.composite
def slidings(draw):
    axes, rank = [], draw(st.integers(1, 3))
    for _ in range(rank):
        window, stride = draw(st.integers(1, (20, 4, 2)[rank - 1])), draw(st.integers(1, 6 if rank < 3 else 2))
        dilation, ends = draw(st.sampled_from([1, 1, 2, 3])), draw(st.tuples(st.integers(0, 2), st.integers(0, 2)))
        least = max((window - 1) * dilation + 1 - sum(ends), 0)
        axes.append((draw(st.integers(least, least + 12 // rank)), window, stride, ends, dilation))
    sizes, window, *steps = zip(*axes, strict=True)
    return sizes, window, dict(zip(("stride", "padding", "dilation"), steps, strict=True))


@pytest.mark.parametrize(("compiled", "count"), [(False, 40), (True, 30)])
def test_every_option(compiled, count):
    @settings(max_examples=count)
    @given(slidings())
    def check(case):
        size, window, options = case
        x = normal(2, *size)
        places = naive.patches(np.arange(1, x.size + 1).reshape(x.shape), window, **options).ravel()

        def added(parts):
            return np.bincount(places, parts.ravel(), x.size + 1)[1:].reshape(x.shape)

        def ours(x, parts):
            combined = (nn.combine_patches(parts, size, **options, average=average) for average in (False, True))
            return nn.extract_patches(x, window, **options), *combined

        want = naive.patches(x, window, **options)
        parts = normal(*want.shape)
        means = added(parts) / np.maximum(added(np.ones_like(parts)), 1)
        assert_same((tg.jit(ours) if compiled else ours)(x, parts), (want, added(parts), means))

    check()


@pytest.mark.parametrize(
    ("shape", "step", "mode"),
    [((3, 7), None, "valid"), ((2, 3), (2, 2), "valid"), ((4, 2), None, "ignore_borders"), ((3, 3), (2, 3), "wrap")],
)
def test_theanos_rows(shape, step, mode):
    (height, width), (down, across), rows = shape, step or shape, []
    for image in X.reshape(6, 6, 7):
        for i, j in np.ndindex(6, 7):
            if i % down == j % across == 0 and (mode == "wrap" or (i + height <= 6 and j + width <= 7)):
                corner = (i - height // 2, j - width // 2) if mode == "wrap" else (i, j)
                rows.append(np.roll(image, np.negative(corner), (0, 1))[:height, :width].ravel())
    mode = "wrap_centered" if mode == "wrap" else mode
    for dynamic in (False, True):
        assert_same(tg.jit(lambda x: nn.images2neibs(x, shape, step, mode), dynamic=dynamic)(X), np.array(rows))


def test_rows_back_to_images():
    assert_same(nn.neibs2images(nn.images2neibs(X, (3, 1)), (3, 1), X.shape), X)
    rows = nn.images2neibs(X, (4, 2), mode="ignore_borders")
    bordered = np.pad(X[..., :4, :6], [(0, 0), (0, 0), (0, 2), (0, 1)])
    assert_same(nn.neibs2images(rows, (4, 2), X.shape, "ignore_borders"), bordered)
    rows = nn.images2neibs(X, (6, 3), (1, 2))
    assert_same(nn.neibs2images(rows, (6, 3), X.shape, neib_step=(1, 2)), X * [1, 1, 2, 1, 2, 1, 1])


@pytest.mark.parametrize(
    ("function", "args", "message"),
    [
        (nn.images2neibs, (X, (2, 2)), "leave a border .* use mode='ignore_borders'"),
        (tg.jit(lambda x: nn.images2neibs(x, (2, 2)), dynamic=True), (X,), "leave a border"),
        (nn.images2neibs, (X, (2, 3), None, "wrap_centered"), "odd sizes"),
        (nn.images2neibs, (X, (7, 3), None, "wrap_centered"), "do not fit"),
        (nn.images2neibs, (X, (2, 2), None, "same"), "mode must be"),
        (nn.neibs2images, (np.ones((5, 4)), (2, 2), (1, 1, 4, 4)), r"must have shape \(4, 4\), not \(5, 4\)"),
        (nn.combine_patches, (np.ones((2, 2, 3, 3)), (9, 6)), r"must have shape \(3, 2, 3, 3\)"),
        (nn.combine_patches, (np.ones((2, 3, 3)), (6, 6)), r"\*positions, \*window"),
        (nn.extract_patches, (X, (7, 7)), "does not fit"),
        (nn.conv_outer, (X, np.ones(3)), "two axes at least"),
    ],
)
def test_impossible_shapes(function, args, message):
    with pytest.raises(ValueError, match=message):
        function(*args)


@pytest.mark.parametrize("padding", ["valid", "full"])
@pytest.mark.parametrize(("images", "filters"), [((), ()), ((2,), (3,)), ((2, 1), ()), ((), (2, 2))])
def test_every_image_meets_every_filter(images, filters, padding):
    def reference(x, w):
        pairs = [scipy.signal.convolve2d(x[i], w[j], padding) for i in np.ndindex(images) for j in np.ndindex(filters)]
        return np.reshape(pairs, (*images, *filters, *pairs[0].shape))[..., ::2]

    arrays = normal(*images, 5, 6), normal(*filters, 2, 3)
    assert_like(lambda x, w: nn.conv_outer(x, w, padding=padding, stride=(1, 2)), reference, *arrays)


@pytest.mark.parametrize(("window", "stride", "dilation"), [(3, 2, 1), (2, 3, 1), (12, 1, 1), (19, 2, 1), (10, 2, 2)])
def test_each_way_of_compiling_overlaps(window, stride, dilation):
    """Few terms are written out and many are looped over, with the length fixed or not."""
    parts, want = normal(6, window), np.zeros(5 * stride + (window - 1) * dilation + 1)
    for i, j in np.ndindex(parts.shape):
        want[i * stride + j * dilation] += parts[i, j]
    for dynamic in (False, True):
        combine = tg.jit(lambda p, like: nn.combine_patches(p, like.shape, stride, dilation=dilation), dynamic=dynamic)
        assert_same(combine(parts, want), want)
