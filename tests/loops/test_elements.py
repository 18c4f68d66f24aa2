import numpy as np
import pytest

import tracegrad as tg


@pytest.mark.parametrize("length", [1, 5])
def test_a_reversed_slice_that_starts_before_its_array_has_no_gradient(length):
    first_slope = tg.jit(lambda x, start: tg.grad(lambda x: x[start::-1].sum())(x)[0])
    starts = [-9, -1, 0, 9]
    assert [first_slope(np.ones(length), start) for start in starts] == [0, 1, 1, 1]
