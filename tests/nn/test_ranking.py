import numpy as np
import pytest

import tracegrad as tg
from tests.numpy.compare import assert_same
from tracegrad.nn import top_k

X = np.array([[1, np.nan, 3, 3, -np.inf, 3], [0, -0.0, 0, 2, np.inf, -1]])
ORDER = np.array([[1, 2, 3, 5, 0, 4], [4, 3, 0, 1, 2, 5]])


@pytest.mark.parametrize("k", [0, 1, 3, 6])
def test_nan_is_largest_and_ties_keep_their_order(k):
    want = np.take_along_axis(X, ORDER[:, :k], 1), ORDER[:, :k]
    for function in (top_k, tg.jit(top_k), tg.jit(top_k, static_argnums=1)):
        assert_same(function(X, k), want, exact=True)
    assert_same(top_k(X.T, k, axis=0), tuple(x.T for x in want))


@pytest.mark.parametrize("dtype", ["uint8", "int64", "uint64"])
def test_the_ends_of_integer_dtypes(dtype):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    values, order = tg.jit(lambda x: top_k(x, 3))(np.array([least, most, 1, least], dtype))
    assert (values.tolist(), order.tolist()) == ([most, 1, least], [1, 2, 0])


def test_the_gradient_goes_to_the_elements_that_were_chosen():
    gradient = tg.jit(tg.grad(lambda x: top_k(x, 2)[0] @ np.array([10.0, 1])))
    np.testing.assert_array_equal(gradient(np.array([2.0, 5, 2, 0])), [1, 10, 0, 0])


@pytest.mark.parametrize("k", [-1, 7])
def test_k_out_of_range(k):
    for function in (top_k, tg.jit(top_k), tg.jit(lambda x, k: top_k(x[0][x[0].nonzero()], k), static_argnums=1)):
        with pytest.raises(ValueError, match=f"top {k}"):
            function(X, k)
