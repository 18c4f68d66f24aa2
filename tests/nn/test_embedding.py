import numpy as np
import pytest

import tracegrad as tg
from tests.nn.naive_layers import normal
from tests.numpy.compare import assert_same
from tracegrad import nn

TABLE, IDS = normal(5, 3), np.array([[0, 4, 4], [2, 0, 1]], np.int32)


@pytest.mark.parametrize("wrapper", [lambda f: f, tg.jit])
@pytest.mark.parametrize("padding_idx", [None, 0, -1, 3])
def test_rows_and_their_gradient(wrapper, padding_idx):
    weights, want = normal(2, 3, 3), np.zeros((5, 3))
    for at in np.ndindex(IDS.shape):
        want[IDS[at]] += weights[at]
    if padding_idx is not None:
        want[padding_idx], weights[padding_idx % 5 == IDS] = 0, np.nan

    def both(table, ids, padding_idx):
        rows, pullback = tg.vjp(lambda table: nn.embedding(table, ids, padding_idx=padding_idx), table)
        return rows, *pullback(weights)

    assert_same(wrapper(both)(TABLE, IDS, padding_idx), (TABLE[IDS], want))


def test_other_shapes_and_dtypes():
    assert_same(nn.embedding(TABLE, 2), TABLE[2])
    assert_same(nn.embedding(np.arange(5), IDS, padding_idx=0), np.int64(IDS))
    assert_same(nn.embedding(TABLE[:0], IDS[:0]), np.ones((0, 3, 3)))


@pytest.mark.parametrize("wrapper", [lambda f: f, tg.jit])
def test_bad_ids(wrapper):
    for bad in (5, -1):
        with pytest.raises(IndexError, match=f"id {bad} is out of bounds for 5 rows"):
            wrapper(nn.embedding)(TABLE, np.array([1, bad]))
        with pytest.raises(IndexError, match=f"id {bad} is out of bounds"):
            wrapper(tg.grad(lambda table, ids: nn.embedding(table, ids).sum()))(TABLE, np.array([1, bad]))
    for bad in (5, -6):
        with pytest.raises(IndexError, match=f"padding_idx {bad} is out of bounds for 5 rows"):
            wrapper(lambda table, bad=bad: nn.embedding(table, IDS, padding_idx=bad))(TABLE)
    with pytest.raises(TypeError, match="ids must be integers, not float64"):
        wrapper(nn.embedding)(TABLE, np.ones(2))
