from functools import partial

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tracegrad as tg
from tests.derivatives import total
from tests.gpu.compare import assert_near
from tests.nn.naive_recurrent import CELLS, layers, naive, random_params, random_states
from tracegrad.ops.labels import Recurrent

LENGTHS = np.array([4, 0, 2])


def problem(cell, depth=2, directions=2):
    rng = np.random.default_rng(0)
    params = random_params(rng, cell, 5, 2, depth, directions)
    return params, rng.normal(size=(4, 3, 5)), random_states(rng, cell, depth * directions, 3, 2)


def with_gradients(f):
    return lambda *args, **options: (f(*args, **options), tg.grad(lambda args: total(f(*args, **options)))(args))


@pytest.mark.parametrize("cell", CELLS)
@settings(max_examples=12)
@given(data=st.data())
def test_values_and_gradients_against_loops(cell, data):
    steps, batch, inputs, hidden, depth, directions = (data.draw(st.integers(1, most)) for most in (4, 3, 3, 3, 3, 2))
    skip_input, bias, has_state = (data.draw(st.booleans()) for _ in range(3))
    lengths = data.draw(st.none() | st.lists(st.integers(0, steps), min_size=batch, max_size=batch))
    rng, inputs = np.random.default_rng(0), hidden if skip_input else inputs
    params = random_params(rng, cell, inputs, hidden, depth, directions, skip_input, bias)
    x = rng.normal(size=(steps, batch, inputs))
    for n, length in enumerate(lengths or []):
        x[length:, n] = data.draw(st.sampled_from([np.nan, np.inf, -1e300]))
    args = params, x, random_states(rng, cell, depth * directions, batch, hidden) if has_state else None
    ours, theirs = (with_gradients(partial(f, cell, lengths=lengths)) for f in (layers, naive))
    assert_near(ours(*args), theirs(*args))


@pytest.mark.parametrize("cell", CELLS)
def test_one_compilation_serves_all_steps_batches_and_lengths(cell):
    params, x, states = problem(cell, depth=1)
    x[2:, 2] = np.nan

    @tg.jit(dynamic={"x": (0, 1), "states": 1, "lengths": 0})
    def run(params, x, states, lengths):
        return with_gradients(partial(layers, cell, lengths=lengths))(params, x, states)

    for steps, batch in (4, 3), (1, 1), (3, 2):
        args, lengths = (params, x[:steps, :batch], [h[:, :batch] for h in states]), LENGTHS[:batch].clip(0, steps)
        assert_near(run(*args, lengths), with_gradients(partial(naive, cell, lengths=lengths))(*args))
    y, final = run(params, x[:0], states, 0 * LENGTHS)[0]
    assert y.shape == (0, 3, 4)
    assert_near(final, states, 0)
    assert run(params, x[:, :0], [h[:, :0] for h in states], LENGTHS[:0])[0][0].shape == (4, 0, 4)
    assert run.cache_info().compiles == 1
    with pytest.raises(ValueError, match="lengths must be from 0 to the steps of x"):
        run(params, x[:3], states, LENGTHS)


@pytest.mark.parametrize("mode", ["interpret", "compile"])
def test_no_steps_and_no_sequences(mode):
    params, x, states = problem("lstm", depth=1)
    run = tg.jit(with_gradients(partial(layers, "lstm")), mode=mode)
    (y, final), (slopes, *_) = run(params, x[:0], states)
    assert y.shape == (0, 3, 4) and not any(slope.any() for slope in tg.tree.leaves(slopes))
    assert_near(final, states, 0)
    assert run(params, x[:, :0], None, lengths=[])[0][1][0].shape == (2, 0, 2)


def test_single_sequences_and_vmap():
    params, x, states = problem("lstm")
    want = naive("lstm", params, x, states, LENGTHS)
    each = tg.vmap(lambda x, states, n: layers("lstm", params, x, states, lengths=n), (1, 1, 0), 1)
    assert_near(each(x, states, LENGTHS), want)
    assert_near(
        layers("lstm", params, x[:, 2], [h[:, 2] for h in states], lengths=2), tg.tree.map(lambda a: a[:, 2], want)
    )


def test_a_scan_over_chunks_carries_the_state():
    params, x, states = problem("gru", directions=1)
    (h,), y = tg.jit(lambda x: tg.scan(lambda h, x: layers("gru", params, x, h)[::-1], states, x))(
        x.reshape(2, 2, 3, 5)
    )
    assert_near((y.reshape(4, 3, 2), [h]), naive("gru", params, x, states))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_keep_their_dtype(dtype):
    args = tg.tree.map(lambda a: a.astype(dtype), problem("lstm", depth=1))
    want = with_gradients(partial(naive, "lstm"))(*tg.tree.map(lambda a: a.astype(float), args))
    got = tg.jit(with_gradients(partial(layers, "lstm")))(*args)
    assert_near(got, tg.tree.map(lambda a: a.astype(dtype), want))


def test_dtypes_are_promoted_and_shared_variables_are_read():
    params, x, _ = problem("gru")
    params, x = tg.tree.map(lambda a: a.astype(np.float32), params), (3 * x).astype(int)
    assert_near(layers("gru", tg.tree.map(tg.shared, params), x), naive("gru", params, x))


def test_dropout_acts_between_layers_only():
    identity = {"weight_ih": np.eye(50), "weight_hh": np.zeros((50, 50))}
    x, key = np.ones((10, 8, 50)), tg.random.key(0)
    run = partial(tg.nn.rnn, x=x, activation="relu", dropout=0.2, key=key)
    assert (run([[identity]])[0] == 1).all()
    y, h = run([[identity]] * 3)
    assert set(y.flat) == {0, 1.25**2} and abs((y > 0).mean() - 0.8**2) < 0.03
    assert (h[0] == 1).all() and set(h[1].flat) == {0, 1.25} and (h[2] == y[-1]).all()
    assert_near(tg.jit(tg.grad(lambda x: run([[identity]] * 3, x=x)[0].sum()))(x), y)
    assert not run([[identity]] * 2, dropout=1.0)[0].any()
    streamed = partial(run, [[identity]] * 2, key=tg.random.RandomStreams(0))
    assert (streamed()[0] != streamed()[0]).any()
    params, x, states = problem("lstm")
    traced_rate = tg.jit(partial(layers, "lstm"), mode="interpret")
    assert_near(
        traced_rate(params, x, states, lengths=LENGTHS, dropout=0.0, key=key), naive("lstm", params, x, states, LENGTHS)
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_layers_are_one_labelled_node(dynamic):
    params, x, _ = problem("gru")
    graph = tg.jit(lambda p, x, n: tg.nn.gru(p, x, lengths=n), dynamic=dynamic).lower(params, x, LENGTHS).graph
    (label,) = (node.params["label"] for node in graph.nodes if "label" in node.params)
    assert (label.function, label.operands) == (Recurrent("gru", 2, True, False, True), 19)


@pytest.mark.parametrize("cell", ["rnn", "gru", "lstm"])
def test_initial_parameters(cell):
    key = tg.random.key(0)
    for skip_input, bias in (False, True), (True, False):
        options = {"bidirectional": True, "skip_input": skip_input, "bias": bias, "dtype": np.float32}
        params = tg.nn.init_recurrent(key, cell, 16, 16, 2, **options)
        like = random_params(np.random.default_rng(0), cell, 16, 16, 2, 2, skip_input, bias)
        assert tg.tree.map(np.shape, params) == tg.tree.map(np.shape, like)
        leaves = tg.tree.leaves(params)
        assert len({leaf.flat[0] for leaf in leaves}) == len(leaves)
        flat = np.concatenate(leaves, axis=None)
        assert flat.dtype == np.float32 and -0.25 <= flat.min() < -0.24 and 0.24 < flat.max() < 0.25


PARAMS, X, (H, C) = problem("lstm")
FIRST = PARAMS[0][0]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"lengths": [5, 1, 1]}, ValueError, "from 0 to the 4 steps"),
        ({"lengths": np.array([-1, 1, 1])}, ValueError, "from 0 to the 4 steps"),
        ({"lengths": [1, 1]}, ValueError, r"shape \(3,\), not \(2,\)"),
        ({"lengths": [1.0, 1, 1]}, TypeError, "integers, not float64"),
        ({"x": X[0, 0]}, ValueError, r"has shape \(5,\)"),
        ({"x": X[..., :4]}, ValueError, r"\[0\]\[0\]\['weight_ih'\] must have shape \(8, 4\), but has shape \(8, 5\)"),
        ({"state": H}, TypeError, "a pair"),
        ({"state": (H, C[:2])}, ValueError, r"c .* shape \(4, 3, 2\), not \(2, 3, 2\)"),
        ({"params": FIRST}, TypeError, "a list of layers"),
        ({"params": [PARAMS[0], PARAMS[1][:1]]}, TypeError, "a list of layers"),
        ({"params": [[X]]}, TypeError, "a dict of arrays"),
        ({"params": [[FIRST | {"bias": X}]]}, ValueError, "not 'bias'"),
        ({"params": [[{"weight_hh": FIRST["weight_hh"]}]]}, ValueError, "as many inputs as hidden units, not 5 and 2"),
        ({"params": [[FIRST], [{"weight_hh": FIRST["weight_hh"]}]]}, ValueError, "is missing"),
        ({"params": problem("gru")[0]}, ValueError, r"for lstm .* \(8, 5\), but has shape \(6, 5\)"),
        ({"dropout": 0.5}, TypeError, "needs a key"),
        ({"dropout": 1.5, "key": tg.random.key(0)}, ValueError, "0 to 1"),
        ({"params": [[FIRST]], "dropout": 1.5, "key": tg.random.key(0)}, ValueError, "0 to 1"),
    ],
)
def test_mistakes_are_named(change, error, message):
    with pytest.raises(error, match=message):
        tg.nn.lstm(**{"params": PARAMS, "x": X} | change)


def test_unknown_options():
    with pytest.raises(ValueError, match="not 'gelu'"):
        tg.nn.rnn(PARAMS, X, activation="gelu")
    with pytest.raises(ValueError, match="not 'LSTM'"):
        tg.nn.init_recurrent(tg.random.key(0), "LSTM", 2, 2)
    with pytest.raises(ValueError, match="0 recurrent layers"):
        tg.nn.init_recurrent(tg.random.key(0), "gru", 2, 2, 0)


def test_parameters_can_be_drawn_from_a_stream():
    found = tg.nn.init_recurrent(tg.random.RandomStreams(0), "gru", 3, 4)
    expected = tg.nn.init_recurrent(tg.random.RandomStreams(0).next_key(), "gru", 3, 4)
    tg.tree.map(np.testing.assert_array_equal, found, expected)
