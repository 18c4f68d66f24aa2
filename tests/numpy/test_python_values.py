"""Where traced values meet Python's own objects."""

import numpy as np
import pytest

import tracegrad as tg
from tests.numpy.compare import assert_like_numpy


def test_integers_are_known_outside_jit():
    def f(x):
        best = x.argmax()
        return x[: best.item()].sum() * sum((x > 1).tolist()) * (3 in x) * (4 not in x) * len([0] * best)

    np.testing.assert_array_equal(tg.grad(f)(np.array([1.0, 2, 3])), [4, 4, 0])


@pytest.mark.parametrize("leak", [lambda x: x.item(), lambda x: x.tolist()])
def test_floats_never_leave_the_trace(leak):
    with pytest.raises(tg.TracerError, match="derivative"):
        tg.grad(leak)(np.array(1.0))


def test_operators_defer_to_other_types():
    class Doubler:
        __array_ufunc__ = None

        def __rmul__(self, x):
            return 2 * x

    assert_like_numpy(lambda x: x * Doubler(), np.ones(2))
    assert_like_numpy(lambda x: x + None, np.ones(2))
    assert_like_numpy(lambda n: n + [1], 2)  # noqa: RUF005
