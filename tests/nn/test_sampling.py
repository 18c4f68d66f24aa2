import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tracegrad as tg
from tests.nn import naive_layers as naive
from tests.nn.naive_layers import assert_half_precision_works, assert_like, normal
from tests.numpy.compare import BFLOAT16, assert_same
from tracegrad import nn

IMAGES, THETA = normal(2, 3, 4, 5), 0.7 * normal(2, 2, 3)


@settings(max_examples=25)
@given(
    st.tuples(st.integers(0, 2), st.integers(0, 3), st.integers(1, 5), st.integers(1, 5)),
    st.none() | st.tuples(st.integers(0, 4), st.integers(1, 4)),
    st.booleans(),
)
def test_every_option(shape, size, align_corners):
    images, theta, own = normal(*shape), 0.7 * normal(shape[0], 2, 3), size or shape[2:]
    options = {"align_corners": align_corners}
    assert_like(lambda t: nn.affine_grid(t, own, **options), lambda t: naive.affine_grid(t, own, **options), theta)
    assert_like(
        lambda *xs: nn.grid_sample(*xs, **options),
        lambda *xs: naive.grid_sample(*xs, **options),
        *(images, normal(shape[0], *own, 2)),
    )
    assert_like(
        lambda x, t: nn.spatial_transform(x, t, size, **options),
        lambda x, t: naive.grid_sample(x, naive.affine_grid(t, own, **options), **options),
        *(images, theta),
    )


def test_the_identity_and_a_flip():
    assert_same(nn.spatial_transform(IMAGES, [[[1, 0, 0], [0, 1, 0]]] * 2), IMAGES)
    assert_same(nn.spatial_transform(IMAGES, [[[-1, 0, 0], [0, 1, 0]]] * 2, align_corners=False), IMAGES[..., ::-1])


@pytest.mark.parametrize("wrapper", [lambda f: f, tg.jit])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_wild_coordinates_read_nothing(wrapper, dtype):
    far = np.finfo(dtype).max
    grid = np.array([[[[np.inf, 0], [0, -np.inf], [far, -far], [1e19, 0], [-3.5, 0], [np.nan, 0]]]], dtype)
    images = np.full((1, 1, 3, 3), np.inf, dtype)
    assert_same(wrapper(nn.grid_sample)(images, grid), np.array([[[[0, 0, 0, 0, 0, np.nan]]]], dtype))
    gradients = wrapper(tg.grad(lambda *xs: nn.grid_sample(*xs).sum(), (0, 1)))(images, grid[:, :, :5])
    assert_same(gradients, (np.zeros_like(images), np.zeros_like(grid[:, :, :5])))


def test_an_infinite_coordinate_misses_even_a_single_pixel():
    assert_same(nn.grid_sample(np.ones((1, 1, 1, 1)), [[[[np.inf, 0], [7, 0]]]]), np.array([[[[0.0, 1]]]]))


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_half_precision(dtype):
    assert_half_precision_works(nn.spatial_transform, dtype, IMAGES, THETA)


@pytest.mark.parametrize(
    ("function", "args", "message"),
    [
        (nn.spatial_transform, (IMAGES, THETA[:1]), r"must have shape \(2, 2, 3\), not \(1, 2, 3\)"),
        (nn.spatial_transform, (IMAGES[0], THETA), r"\(N, C, H, W\), not \(3, 4, 5\)"),
        (nn.spatial_transform, (IMAGES[:, :, :0], THETA), "no pixels"),
        (nn.spatial_transform, (IMAGES, THETA, (1, 2, 3)), "a height and a width"),
        (nn.affine_grid, (THETA, (2, -1)), "negative"),
        (nn.affine_grid, (THETA[0], (2, 2)), "theta must have shape"),
        (nn.grid_sample, (IMAGES, np.ones((2, 3, 3, 3))), r"must have shape \(2, 3, 3, 2\)"),
        (nn.grid_sample, (IMAGES, THETA), r"\(N, h, w, 2\)"),
    ],
)
def test_impossible_shapes(function, args, message):
    with pytest.raises(ValueError, match=message):
        function(*args)
