import numpy as np
import pytest

import tracegrad as tg
from tests.nn.naive_layers import normal
from tests.numpy.compare import BFLOAT16, assert_same
from tracegrad import nn

KEY, X = tg.random.key(3), normal(200, 50)


@pytest.mark.parametrize("rate", [0, 0.1, 0.75, 1])
def test_the_share_dropped_the_scale_and_the_gradient(rate):
    y = nn.dropout(KEY, X, rate)
    kept = y != 0
    assert abs(1 - kept.mean() - rate) <= 4 * np.sqrt(rate * (1 - rate) / X.size)
    factor = kept / (1 - rate or 1)
    assert_same(y, X * factor)
    assert_same(tg.jit(nn.dropout)(KEY, X, rate), y, exact=True)
    assert_same(tg.jit(tg.grad(lambda x, rate: nn.dropout(KEY, x, rate).sum()))(X, rate), factor)
    assert_same(nn.dropout(KEY, X, rate, rescale=False), X * kept)


def test_a_traced_rate_compiles_once_and_is_checked():
    jitted = tg.jit(nn.dropout)
    assert [round((jitted(KEY, X, rate) == 0).mean(), 1) for rate in (0.2, 0.7)] == [0.2, 0.7]
    assert jitted.cache_info().traces == 1
    for function in (jitted, nn.dropout):
        for rate in (-0.1, 1.5, np.nan):
            with pytest.raises(ValueError, match="from 0 to 1"):
                function(KEY, X, rate)


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16, np.float32, np.float64])
def test_a_key_has_one_mask_which_clears_inf_and_nan(dtype):
    x = np.resize(np.array([np.inf, np.nan, 1, -np.inf], dtype), X.shape)
    kept = nn.dropout(KEY, X, 0.5) != 0
    assert_same(tg.jit(nn.dropout)(KEY, x, 0.5), np.where(kept, x + x, dtype.type(0) if dtype is BFLOAT16 else 0))


def test_broadcast_axes_and_a_rate_for_each_column():
    kept = nn.dropout(KEY, np.ones((30, 4, 30, 5)), 0.5, broadcast_axes=(-1, 1)) != 0
    assert (kept == kept[:, :1, :, :1]).all()
    assert kept.std(0).all() and kept.std(2).all()
    assert_same(nn.dropout(KEY, np.ones((9, 2)), np.array([0.0, 1])), np.tile([1.0, 0], (9, 1)))


def test_outside_training_nothing_is_drawn():
    rng = tg.random.RandomStreams(0)
    state, y = rng.get_state(), nn.dropout(rng, X, 0.25, training=False)
    assert_same((y, rng.get_state()), (X, state))
    assert not np.shares_memory(y, X)
    assert_same(nn.dropout(None, X, 0.25, training=False, rescale=False), 0.75 * X)
    with pytest.raises(TypeError, match="needs a key"):
        nn.dropout(None, X, 0.25)


def test_a_stream_moves_on_with_each_call_step_and_instance():
    rng, twin = tg.random.RandomStreams(0), tg.random.RandomStreams(0)
    jitted = tg.jit(lambda x: nn.dropout(rng, x, 0.5))
    for function in (jitted, jitted, lambda x: nn.dropout(rng, x, 0.5)):
        assert_same(function(X), nn.dropout(twin.next_key(), X, 0.5))
    for mapped in (tg.vmap(jitted), lambda xs: tg.map(jitted, xs)):
        assert len(np.unique(mapped(np.ones((6, 64))), axis=0)) == 6


def test_empty_and_scalar():
    assert nn.dropout(KEY, np.ones((0, 3)), 0.5).shape == (0, 3)
    assert nn.dropout(KEY, 3, 0.5) in (0, 6)
