import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tracegrad as tg
from tests.nn import naive_layers as naive
from tests.nn.naive_layers import assert_half_precision_works, assert_like, normal
from tests.numpy.compare import BFLOAT16, assert_same
from tracegrad import nn

Q, K, V = normal(2, 4, 3, 5), normal(2, 2, 6, 5), normal(2, 2, 6, 7)


@st.composite
def problems(draw):
    batch, queries, keys = (draw(st.sampled_from([2, 3, 1, 5, 0])) for _ in range(3))
    groups, shared, depth, width = (draw(st.integers(1, 3)) for _ in range(4))
    scores = (batch, groups * shared, queries, keys)
    bias = normal(*(size if draw(st.booleans()) else 1 for size in scores[draw(st.integers(0, 3)) :]), seed=4)
    bias[bias < -0.2] = -np.inf
    arrays = normal(*scores[:3], depth), normal(batch, groups, keys, depth, seed=1), normal(batch, groups, keys, width)
    options = {"causal": draw(st.booleans()), "scale": draw(st.sampled_from([None, 0.3]))}
    return arrays, bias, draw(st.sampled_from(["boolean", "additive", "none"])), options


@pytest.mark.parametrize(("compiled", "count"), [(False, 80), (True, 10)])
def test_every_option(compiled, count):
    @settings(max_examples=count)
    @given(problems())
    def check(problem):
        arrays, bias, kind, options = problem
        masks = {"boolean": (bias > -np.inf, np.where(bias > -np.inf, 0, bias)), "additive": (bias, bias)}
        mask, added = masks.get(kind, (None, 0.0))
        functions = (lambda *xs: nn.attention(*xs, mask, **options), lambda *xs: naive.attention(*xs, added, **options))
        assert_like(*functions, *arrays, compiled=compiled)

    check()


def test_a_bias_has_a_gradient():
    assert_like(nn.attention, naive.attention, Q, K, V, normal(4, 1, 6))


def test_matrices_and_broadcast_batches():
    want = naive.attention(Q, K[[0, 0]], V[[0, 0]])
    assert_same(nn.attention(Q, K[0], V[:1]), want)
    assert_same(nn.attention(Q[0, 0], K[0, 0], V[0, 0], np.ones((3, 6), bool)), want[0, 0])
    assert_same(nn.attention(Q[0, 0], K[0], V[0]), naive.attention(Q[:1, [0, 0]], K[:1], V[:1])[0])


@pytest.mark.parametrize("wrapper", [lambda f: f, tg.jit])
@pytest.mark.parametrize("additive", [False, True])
def test_what_is_masked_out_may_hold_nan(wrapper, additive):
    mask = np.ones((3, 6), bool)
    mask[1], mask[:, 4] = False, False
    mask = np.where(mask, 0, -np.inf) if additive else mask
    q, k, v = Q.copy(), K.copy(), V.copy()
    q[:, :, 1], k[:, :, 4], v[:, :, 4] = np.nan, np.inf, np.nan
    both = wrapper(tg.value_and_grad(lambda *xs: np.sin(nn.attention(*xs, mask)).sum(), (0, 1, 2)))
    assert all(np.isfinite(x).all() for x in tg.tree.leaves(both(q, k, v)))
    assert_same(both(q, k, v), both(Q, K, V), exact=True)
    assert not nn.attention(q, k, v, mask)[:, :, 1].any()


def test_dropout_applies_to_the_weights():
    key, identity = tg.random.key(0), np.broadcast_to(np.eye(6), (2, 2, 6, 6))
    weights = nn.dropout(key, naive.attention(Q, K, identity), 0.4)
    assert_same(nn.attention(Q, K, V, dropout=0.4, key=key), weights @ V.repeat(2, 1))
    rng = tg.random.RandomStreams(0)
    jitted = tg.jit(lambda rate: nn.attention(Q, K, V, dropout=rate, key=rng))
    assert (jitted(0.5) != jitted(0.5)).any()
    with pytest.raises(TypeError, match="needs a key"):
        nn.attention(Q, K, V, dropout=0.4)


def test_one_compilation_serves_every_length():
    jitted = tg.jit(lambda q, k, v: nn.attention(q, k, v, causal=True), dynamic={"q": (0, 2), "k": (0, 2), "v": (0, 2)})
    for batch, queries, keys in [(2, 5, 7), (3, 6, 6), (2, 9, 5)]:
        arrays = normal(batch, 4, queries, 3), normal(batch, 2, keys, 3), normal(batch, 2, keys, 5)
        assert_same(jitted(*arrays), naive.attention(*arrays, causal=True))
    assert jitted.cache_info().traces == 1


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_scores_do_not_overflow_in_half_precision(dtype):
    assert_half_precision_works(lambda *xs: nn.attention(*xs, causal=True), dtype, 500 * Q, 500 * K, V)


@pytest.mark.parametrize(
    "args", [(Q[:, :3], K, V), (Q, K[..., :4], V), (Q, K, V[:, :, :5]), (Q[0, 0, 0], K, V), (Q[[0, 0, 0]], K, V)]
)
def test_shapes_that_do_not_line_up(args):
    with pytest.raises(ValueError, match="where G divides H; got shapes"):
        nn.attention(*args)


def test_bad_masks():
    with pytest.raises(ValueError, match=r"mask of shape \(2, 6\) .* \(2, 4, 3, 6\)"):
        nn.attention(Q, K, V, np.ones((2, 6), bool))
    with pytest.raises(TypeError, match="use mask != 0"):
        nn.attention(Q, K, V, np.ones((3, 6), int))
