import ml_dtypes
import numpy as np
import pytest

import tracegrad as tg
from tests.cudnn.checks import assert_same, counted, with_gradients
from tests.gpu.compare import assert_near, on_gpu
from tests.gpu.comparing import normal

RECURRENT = ("RNNForward", "RNNBackwardData_v8", "RNNBackwardWeights_v8")
CELLS = {
    "relu": ("rnn", lambda *args, **options: tg.nn.rnn(*args, activation="relu", **options)),
    "tanh": ("rnn", tg.nn.rnn),
    "gru": ("gru", tg.nn.gru),
    "lstm": ("lstm", tg.nn.lstm),
}


def network(cell, layers=1, dtype="float64", inputs=3, **options):
    """The function, and its weights, x and state."""
    params = tg.nn.init_recurrent(tg.random.key(0), CELLS[cell][0], inputs, 4, layers, **options)
    h, c = normal(2, layers * len(params[0]), 3, 4)
    args = params, normal(5, 3, inputs), (h, c) if cell == "lstm" else h
    return CELLS[cell][1], *tg.tree.map(lambda x: np.asarray(x).astype(dtype), args)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("options", [{}, {"layers": 2, "bidirectional": True}], ids=["plain", "stacked"])
def test_cells(calls, cell, options):
    f, *args = network(cell, **options)
    assert_same(with_gradients(f), *args)
    assert counted(calls, *RECURRENT) == [1, 1, 1]


def test_skipped_input(calls):
    f, *args = network("gru", 2, inputs=4, skip_input=True, bidirectional=True)
    assert_same(with_gradients(f), *args)
    assert counted(calls, *RECURRENT) == [1, 1, 1]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_dtypes(calls, dtype):
    f, *args = network("lstm", dtype=dtype)
    assert_same(with_gradients(f), *args)
    assert counted(calls, *RECURRENT) == [1, 1, 1]


def test_lengths_may_change_and_be_zero(calls):
    lstm, params, x, state = network("lstm", bidirectional=True)

    def f(params, x, state, lengths):
        return with_gradients(lambda *args: lstm(*args, lengths=lengths))(params, x, state)

    jitted = on_gpu(f)
    for lengths in np.array([[5, 2, 3], [1, 0, 4], [0, 0, 0], [5, 2, 3]]):
        padded = np.where(np.arange(5)[:, None, None] < lengths[:, None], x, np.nan)
        assert_same(f, params, padded, state, lengths, jitted=jitted)
    assert counted(calls, *RECURRENT) == [4, 4, 4]
    with pytest.raises(ValueError, match="lengths must be from 0 to the 5 steps"):
        jitted(params, x, state, np.array([6, 1, 1]))


def test_only_what_is_needed_is_computed(calls, gpu):
    gru, params, x, h = network("gru")
    assert_same(gru, params, x, h)
    assert counted(calls, *RECURRENT) == [1, 0, 0]
    assert_same(tg.grad(lambda x, params: gru(params, x)[1].sum()), x, params)
    assert counted(calls, *RECURRENT) == [2, 1, 0]
    assert_same(tg.grad(lambda params, x: gru(params, x)[0].sum()), params, x)
    assert counted(calls, *RECURRENT) == [3, 2, 1]
    assert not gpu.simulated or gpu.counts["launches"] <= 6


def test_two_pullbacks_share_one_forward_call(calls):
    gru, params, x, _ = network("gru")

    def f(params, x):
        y, pull_back = tg.vjp(lambda params, x: gru(params, x)[0], params, x)
        return pull_back(y), pull_back(np.cos(y))

    assert_same(f, params, x)
    assert counted(calls, *RECURRENT) == [1, 2, 2]


def test_second_derivatives(calls):
    rnn, params, x, _ = network("tanh")
    assert_same(lambda x: tg.hvp(lambda x: np.sin(rnn(params, x)[0]).sum(), x, np.cos(x)), x)


def test_run_time_sizes(calls):
    lstm, params, x, _ = network("lstm")

    def f(params, x):
        return with_gradients(lstm)(params, x)

    jitted = on_gpu(f, dynamic={"x": (0, 1)})
    for each in (x, x[:0], normal(7, 2, 3, dtype="float64"), x):
        assert_same(f, params, each, jitted=jitted)
    assert counted(calls, *RECURRENT) == [3, 3, 3]


@pytest.mark.simulated
def test_tf32_only_if_allowed(calls):
    gru, *args = network("gru", dtype="float32")
    f, exact = on_gpu(with_gradients(gru)), gru(*args)[0]
    assert abs(f(*args)[0][0] - exact).max() < 1e-6
    with tg.config(allow_tf32=True):
        assert abs(f(*args)[0][0] - exact).max() > 1e-5


def test_weights_trained_on_one_device_serve_on_the_other(calls):
    block = tg.dnn.RNNBlock("float64", 4, 2, "lstm", direction_mode="bidirectional")
    w = normal(block.get_param_size([3, 2]), dtype="float64") / 2
    x, (h, c) = normal(5, 3, 2, dtype="float64"), normal(2, 4, 3, 4, dtype="float64")

    def outputs(w):
        return block.apply(w, x, h, c)

    def step(w):
        return w - 0.01 * tg.grad(lambda w: np.sum(outputs(w)[0] ** 2))(w)

    assert_near(outputs(on_gpu(step)(w)), on_gpu(outputs)(step(w)), 1e-11)
    assert counted(calls, *RECURRENT) == [2, 1, 1]


def test_a_reserve_of_run_time_size_in_a_loop(calls):
    rnn, params, x, _ = network("tanh")

    def f(xs):
        return tg.grad(
            lambda xs: tg.scan(lambda total, x: (total + rnn(params, x * total)[1].sum(), None), 1.0, xs)[0]
        )(xs)

    assert_same(f, np.stack([x, -x]), dynamic={"xs": (1, 2)})
    assert calls["RNNBackwardData_v8"] == 2
