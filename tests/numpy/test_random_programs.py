"""Seeded random indices, shapes and subscripts, valid or not: results and errors must be NumPy's."""

import numpy as np
import pytest

from tests.numpy.compare import assert_like_numpy


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def pick(rng, *options):
    return options[rng.integers(len(options))]


def numbered(shape):
    return np.arange(np.prod(shape, dtype=int), dtype=float).reshape(shape)


def random_shape(rng, ranks=4, sizes=(1, 2, 3)):
    return tuple(int(size) for size in rng.choice(sizes, rng.integers(ranks + 1)))


def random_item(rng):
    def bound():
        return pick(rng, None, int(rng.integers(-5, 6)))

    return pick(
        rng,
        None,
        Ellipsis,
        int(rng.integers(-3, 4)),
        slice(None),
        slice(bound(), bound(), pick(rng, None, 2, -1, -3)),
        np.asarray(rng.integers(-3, 3, random_shape(rng, 2, (1, 2)))),
        rng.integers(-3, 3, 2).astype(np.int8),
        [0, 2],
        pick(rng, True, rng.random(3) < 0.6, [True, False, True], np.eye(3, dtype=bool)),
    )


def test_indexing(rng):
    for _ in range(1500):
        x = numbered(random_shape(rng, 5, (3, 3, 3, 4)))
        index = [random_item(rng) for _ in range(rng.integers(5))]
        traced = {i: item for i, item in enumerate(index) if isinstance(item, np.ndarray) and item.dtype != bool}

        def select(x, traced, index=index):
            return x[tuple(traced.get(i, item) for i, item in enumerate(index))]

        assert_like_numpy(select, x, traced, context=index)


@pytest.mark.parametrize("product", [np.matmul, np.dot, np.inner, np.vecdot, np.kron, np.tensordot, np.vdot])
def test_products(product, rng):
    for _ in range(120):
        a, b = (numbered(random_shape(rng, 4, (0, 1, 1, 2, 2, 2, 2, 2))) for _ in range(2))
        if product is not np.tensordot or min(a.ndim, b.ndim) >= 2:
            assert_like_numpy(product, a, b)


def test_einsum(rng):
    sizes = {"a": 2, "b": 3, "c": 4, "D": 2, "...": 2}
    for _ in range(500):
        terms = [rng.choice(list(sizes), rng.integers(4)) for _ in range(rng.integers(1, 5))]
        arrays = [rng.normal(size=[sizes[label] if rng.random() < 0.9 else 1 for label in term]) for term in terms]
        output = rng.permutation(sorted({label for term in terms for label in term}))
        subscripts = ",".join(map("".join, terms)) + pick(rng, "", "->" + "".join(output[: rng.integers(5)]))
        assert_like_numpy(lambda *xs, s=subscripts: np.einsum(s, *xs), *arrays, context=subscripts)


@pytest.mark.parametrize(
    "function",
    [
        *(np.sum, np.max, np.argmin, np.cumsum, np.any, np.count_nonzero, np.squeeze, np.expand_dims, np.flip),
        lambda x, axis: np.argmax(x, axis, keepdims=True),
        lambda x, axis: np.concatenate([x, x], axis),
        lambda x, axis: np.stack([x, x], axis),
        lambda x, axis: np.moveaxis(x, axis, 0),
        lambda x, axis: np.repeat(x, 2, axis),
        lambda x, axis: np.roll(x, 1, axis),
        lambda x, axis: np.take(x, [[1], [-1]] if x.size else [], axis),
        lambda x, axis: np.diff(x, axis=axis),
        lambda x, axis: np.diagonal(x, axis, 1, axis),
        lambda x, axis: np.linalg.norm(x, 1, axis),
    ],
)
def test_axes(function, rng):
    for _ in range(60):
        x, axis = numbered((*random_shape(rng, 2, (0, 1, 2, 3)), 2)), pick(rng, None, -3, -2, -1, 0, 1, 2)
        assert_like_numpy(lambda x, axis=axis: function(x, axis), x, context=axis)


@pytest.mark.parametrize(
    "function",
    [
        *(np.sum, np.mean, np.max, np.argmax, np.cumsum, np.sin, np.copy, np.ravel, np.transpose, np.squeeze),
        *(np.flip, np.zeros_like, np.round, np.nan_to_num, np.linalg.norm, np.real, np.imag),
        lambda x: np.reshape(x, ()),
        lambda x: np.broadcast_to(x, ()),
        lambda x: np.where(True, x, x),
        lambda x: np.clip(x, 0, 1),
        lambda x: np.tensordot(x, x, 0),
        lambda x: np.roll(x, 1),
        lambda x: np.take(x, 0),
        lambda x: (x[()], x[...], x[None], x.copy(), x.astype(int), x.T, x.sum(0), x.argmax(0)),
    ],
)
def test_arrays_of_no_axes_and_scalars(function):
    assert_like_numpy(function, np.array(2.5))
    assert_like_numpy(function, np.float64(2.5))
