"""Each spelling in docs/theano.md's tables of tensors and neural networks traces, and means what Theano's did."""

import re
from pathlib import Path

import numpy as np
import pytest
import scipy.signal

import tracegrad as tg
import tracegrad.numpy as tnp
from tests.graphs import normal

A = np.arange(6.0).reshape(2, 3)
B = np.array([[5.0, 0, 7], [1, 9, 1]])
NAMES = {"x": A, "y": B, "i": np.array([1, 1]), "v": np.array([0.5, -2.5, 1.5, 0.49999999999999994])}
P, T = np.array([[0.2, 0.8], [0.9, 0.1]]), np.eye(2)
IMAGES, FILTERS = normal(1, 2, 5, 5), normal(3, 2, 2, 3, seed=1)
V, W, BIAS = normal(1, 4, 2, 5, 2), normal(3, 2, 2, 3, 2, seed=1), normal(3, seed=2)
NAMES |= {"p": P, "t": T, "images": IMAGES, "filters": FILTERS, "V": V, "W": W, "b": BIAS}


def spellings():
    page = (Path(__file__).parents[2] / "docs" / "theano.md").read_text()
    rows = "".join(page.partition(f"## {title}")[2].partition("\n## ")[0] for title in ("Tensors", "Neural networks"))
    return dict(re.findall(r"^\| `([^`]+)` \| `([^`]+)` \|", rows, re.MULTILINE))


def maxima(windows):
    return [[[[image[rows, columns].max() for columns in windows] for rows in windows] for image in IMAGES[0]]]


# By the documented behaviour of Theano's operations, worked out by hand.
EXPECTED = {
    "alloc(1, 2, 3)": [[1, 1, 1], [1, 1, 1]],
    "fill(x, 7)": [[7, 7, 7], [7, 7, 7]],
    "identity_like(x)": [[1, 0, 0], [0, 1, 0]],
    "constant(2), as_tensor_variable(x)": [2, A],
    "stacklists([[x, y]])": [[A, B]],
    "join(1, x, y)": [[0, 1, 2, 5, 0, 7], [3, 4, 5, 1, 9, 1]],
    "split(x, [1, 2], 2, axis=1)": [[[0], [3]], [[1, 2], [4, 5]]],
    "cast(x, 'int8')": A,
    "x.dimshuffle(1, 'x', 0)": [[[0, 3]], [[1, 4]], [[2, 5]]],
    "flatten(x[None], outdim=2)": [[0, 1, 2, 3, 4, 5]],
    "shape_padleft(x)": [A],
    "shape_padright(x)": [[[0], [1], [2]], [[3], [4], [5]]],
    "specify_shape(x, (2, 3))": A,
    "sum(x, acc_dtype='float64')": 15,
    "max_and_argmax(y, 1)": [[7, 9], [2, 1]],
    "x.norm(1, axis=0)": [3, 5, 7],
    "nonzero_values(y)": [5, 7, 1, 9, 1],
    "set_subtensor(x[0], y[0])": [[5, 0, 7], [3, 4, 5]],
    "inc_subtensor(x[i], y)": [[0, 1, 2], [9, 13, 13]],
    "switch(gt(x, 2), x, y)": [[5, 0, 7], [3, 4, 5]],
    "largest(x, y, 2 * x)": [[5, 2, 7], [6, 9, 10]],
    "smallest(x, y, 2 * x)": [[0, 0, 2], [1, 4, 1]],
    "sqr(x), sgn(x), inv(x + 1)": [[[0, 1, 4], [9, 16, 25]], [[0, 1, 1], [1, 1, 1]], 1 / (A + 1)],
    "round(v, 'half_to_even')": [0, -2, 2, 0],
    "round(v, 'half_away_from_zero')": [1, -3, 2, 0],
    "iround(v)": [1, -3, 2, 0],
    "batched_dot(x, y)": [14, 44],
    "batched_tensordot(x, y, 0)": [[[0, 0, 0], [5, 0, 7], [10, 0, 14]], [[3, 27, 3], [4, 36, 4], [5, 45, 5]]],
    "fill_diagonal(x, 9)": [[9, 1, 2], [3, 9, 5]],
    "fill_diagonal_offset(x, 9, 1)": [[0, 9, 2], [3, 4, 9]],
    "to_one_hot(i, 3)": [[0, 1, 0], [0, 1, 0]],
    "max_pool_2d(images, (2, 2))": maxima(np.s_[:2, 2:4, 4:]),
    "max_pool_2d(images, (3, 3), ignore_border=True, st=(2, 2), padding=(1, 1))": maxima(np.s_[:2, 1:4, 3:]),
}
ROUNDED = {
    "binary_crossentropy(p, t)": -np.log([[0.2, 0.2], [0.1, 0.1]]),
    "categorical_crossentropy(p, i)": -np.log([0.8, 0.1]),
    "conv2d(images, filters, border_mode='full', subsample=(2, 2))": [
        [sum(map(scipy.signal.convolve2d, IMAGES[0], kernels))[::2, ::2] for kernels in FILTERS]
    ],
    "conv3D(V, W, b, (1, 1, 2))": BIAS
    + np.concatenate([scipy.signal.correlate(V[0], w, "valid")[None, :, :, ::2] for w in W], -1),
    "conv3d(V, W)": np.concatenate([scipy.signal.convolve(V[0], w[:, ::-1], "valid") for w in W], 1)[None],
    "signal.conv2d(images[0], filters[0])": [
        [scipy.signal.convolve2d(image, kernel, "valid") for kernel in FILTERS[0]] for image in IMAGES[0]
    ],
}


def test_every_row_has_an_expected_value():
    assert spellings().keys() == (EXPECTED | ROUNDED).keys()


@pytest.mark.parametrize("theano", EXPECTED | ROUNDED)
def test_spelling(theano):
    *statements, result = spellings()[theano].split("; ")

    def function(names):
        scope = {"np": tnp, "tg": tg, **names}
        exec("\n".join(statements), scope)
        return eval(result, scope)

    got, want = tg.jit(function)(NAMES), (EXPECTED | ROUNDED)[theano]
    for ours, theirs in zip(got, want, strict=True) if isinstance(got, list | tuple) else [(got, want)]:
        assert np.shape(ours) == np.shape(theirs)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-13 if theano in ROUNDED else 0)
