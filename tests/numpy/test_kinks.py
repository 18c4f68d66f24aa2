"""Gradients of composite functions where differences say nothing: at zeros, ties and NaN."""

import numpy as np
import pytest

import tracegrad as tg

NAN = np.nan


@pytest.mark.parametrize("mode", ["interpret", "compile"])
@pytest.mark.parametrize(
    ("function", "x", "gradient"),
    [
        (np.std, [2, 2, 2], [0, 0, 0]),
        (np.nanstd, [2, NAN, 2], [0, 0, 0]),
        (np.nanvar, [1, NAN, 3], [-1, 0, 1]),
        (np.nanmean, [1, NAN, 3], [0.5, 0, 0.5]),
        (lambda x: np.nansum(np.nanmean(x, 1)), [[NAN, NAN], [1, 2]], [[0, 0], [0.5, 0.5]]),
        (lambda x: np.nansum(np.nanstd(x, 1)), [[NAN, NAN], [1, 3]], [[0, 0], [-0.5, 0.5]]),
        (np.nanprod, [0, NAN, 3], [3, 0, 0]),
        (np.nanmax, [4, NAN, 4, 1, 4], [1 / 3, 0, 1 / 3, 0, 1 / 3]),
        (lambda x: np.nansum(np.log(x)), [2, -1, 4], [0.5, 0, 0.25]),
        (lambda x: np.pad(x, (0, 2), "maximum")[2:], [1, 1], [1, 1]),
        (lambda x: np.vander(x, 3), [0, 2], [1, 5]),
        (np.poly, [0, 0], [-1, -1]),
        (np.i0, [0], [0]),
        (lambda x: np.piecewise(x, [x > 0], [np.sqrt, 0]), [-1, 0, 4], [0, 0, 0.25]),
        (lambda x: np.select([x > 0], [np.log(x)]), [-1, 0, 4], [0, 0, 0.25]),
        (lambda x: np.choose(x > 0, [0, np.log(x)]), [-1, 0, 4], [0, 0, 0.25]),
        (lambda x: np.linspace(x[0], x[1], 3), [1, 1], [1.5, 1.5]),
        (lambda x: np.divide.accumulate(x), [0, 2], [1.5, 0]),
        (lambda x: np.multiply.reduceat(x, [0, 2]), [0, 2, 3, 0], [2, 0, 0, 3]),
        (lambda x: np.repeat(x, (x > 0) * 2), [-1, 3], [0, 2]),
    ],
)
def test_gradient(function, x, gradient, mode):
    got = tg.jit(tg.grad(lambda x: np.sum(function(x))), mode=mode)(np.array(x, float))
    np.testing.assert_allclose(got, gradient, rtol=1e-15)
