"""Each spelling in the table of Theano's names in docs/numpy.md traces, and means what Theano's did."""

import re
from pathlib import Path

import numpy as np
import pytest

import tracegrad as tg
import tracegrad.numpy as tnp

A = np.arange(6.0).reshape(2, 3)
B = np.array([[5.0, 0, 7], [1, 9, 1]])
NAMES = {"x": A, "y": B, "i": np.array([1, 1]), "v": np.array([0.5, -2.5, 1.5, 0.49999999999999994])}


def spellings():
    page = (Path(__file__).parents[2] / "docs" / "numpy.md").read_text()
    rows = page.partition("## From Theano")[2].partition("\n## ")[0]
    return dict(re.findall(r"^\| `([^`]+)` \| `([^`]+)` \|", rows, re.MULTILINE))


# By the documented behaviour of Theano's operations, worked out by hand.
EXPECTED = {
    "alloc(1, 2, 3)": [[1, 1, 1], [1, 1, 1]],
    "fill(x, 7)": [[7, 7, 7], [7, 7, 7]],
    "identity_like(x)": [[1, 0, 0], [0, 1, 0]],
    "as_tensor_variable(x)": A,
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
    "iround(v)": [1, -3, 2, 0],
    "batched_dot(x, y)": [14, 44],
    "batched_tensordot(x, y, 0)": [[[0, 0, 0], [5, 0, 7], [10, 0, 14]], [[3, 27, 3], [4, 36, 4], [5, 45, 5]]],
    "fill_diagonal_offset(x, 9, 1)": [[0, 9, 2], [3, 4, 9]],
    "to_one_hot(i, 3)": [[0, 1, 0], [0, 1, 0]],
}


def test_every_row_has_an_expected_value():
    assert spellings().keys() == EXPECTED.keys()


@pytest.mark.parametrize("theano", EXPECTED)
def test_spelling(theano):
    *statements, result = spellings()[theano].split("; ")

    def function(names):
        scope = {"np": tnp, "tg": tg, **names}
        exec("\n".join(statements), scope)
        return eval(result, scope)

    got, want = tg.jit(function)(NAMES), EXPECTED[theano]
    for ours, theirs in zip(got, want, strict=True) if isinstance(got, list | tuple) else [(got, want)]:
        assert np.shape(ours) == np.shape(theirs)
        np.testing.assert_array_equal(ours, theirs)
