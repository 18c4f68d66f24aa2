import numpy as np
import pytest

import tracegrad as tg
from tests.derivatives import total
from tests.gpu.compare import assert_near
from tests.nn.naive_recurrent import CELLS, naive, random_params, random_states
from tracegrad.dnn import RNNBlock


def packed(block, params, sizes, w=None):
    """`params`, written gate by gate through the block's views."""
    w = np.full(block.get_param_size(sizes), np.nan) if w is None else w
    for index, p in enumerate(direction for layer in params for direction in layer):
        parts = block.split_params(w, index, sizes)
        for source, own in ("ih", parts[: len(parts) // 2]), ("hh", parts[len(parts) // 2 :]):
            for name, views in (f"weight_{source}", own[::2]), (f"bias_{source}", own[1::2]):
                whole = p.get(name, np.zeros((len(p["bias_ih"]), 0)))
                for view, gate in zip(views, np.split(whole, len(views)), strict=True):
                    assert view.shape == gate.shape
                    view[...] = gate
    return w


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(("input_mode", "directions"), [("linear", 1), ("linear", 2), ("skip", 2)])
def test_values_and_gradients(cell, input_mode, directions):
    rng, sizes = np.random.default_rng(0), [2, 3 if input_mode == "skip" else 4]
    block = RNNBlock("float64", 3, 2, cell, input_mode, ("unidirectional", "bidirectional")[directions - 1])
    params = random_params(rng, cell, sizes[1], 3, 2, directions, input_mode == "skip")
    x, states = rng.normal(size=(3, *sizes)), random_states(rng, cell, 2 * directions, 2, 3)
    w = packed(block, params, sizes)
    assert w.size == sum(leaf.size for leaf in tg.tree.leaves(params))
    assert_near(block.apply(w, x, *states), naive(cell, params, x, states))
    slopes = tg.grad(lambda params: total(naive(cell, params, x, states)))(params)
    assert_near(tg.grad(lambda w: total(block.apply(w, x, *states)))(w), packed(block, slopes, sizes))


def test_shared_and_traced_weights():
    rng, sizes, block = np.random.default_rng(0), [2, 4], RNNBlock("float64", 3, 1, "gru")
    params, x = random_params(rng, "gru", 4, 3), rng.normal(size=(3, 2, 4))
    w = packed(block, params, sizes, tg.shared(np.zeros(block.get_param_size(sizes))))
    want = naive("gru", params, x)
    assert_near(tg.jit(lambda x, h: block.apply(w, x, h), dynamic=True)(x, np.zeros((1, 2, 3))), want)
    assert_near(block.apply(w, x, np.zeros((1, 2, 3))), want)
    assert_near(tg.jit(lambda: block.split_params(w, 0, sizes)[8])(), params[0][0]["weight_hh"][3:6], 0)
    assert_near(tg.jit(lambda blank: packed(block, params, sizes, blank.copy()))(np.zeros(w.shape)), w.get_value(), 0)


def test_mistakes_are_named():
    block, w, x, h = RNNBlock("float64", 3, 1, "gru"), np.zeros(81), np.zeros((5, 2, 4)), np.zeros((1, 2, 3))
    for call, error, message in [
        (lambda: RNNBlock("int32", 3, 1, "gru"), TypeError, "float dtype"),
        (lambda: RNNBlock("float32", 3, 1, "rnn"), ValueError, "rnn_mode must be one of"),
        (lambda: RNNBlock("float32", 0, 1, "gru"), ValueError, "0 hidden units"),
        (lambda: RNNBlock("float32", 3, 1, "gru", "skip").get_param_size([2, 4]), ValueError, "not 4 and 3"),
        (lambda: block.get_param_size(4), ValueError, r"\[batch, input_dim\]"),
        (lambda: block.split_params(w, 1, [2, 4]), ValueError, "from 0 to 0"),
        (lambda: block.apply(w[1:], x, h), ValueError, r"\(81,\), not \(80,\)"),
        (lambda: block.apply(w, x[0], h), ValueError, r"has shape \(2, 4\)"),
        (lambda: block.apply(w, x, h, h), ValueError, "only an LSTM"),
        (lambda: block.apply(w, x.astype(np.float32), h), TypeError, "x is float32"),
    ]:
        with pytest.raises(error, match=message):
            call()
