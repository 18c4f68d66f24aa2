import inspect
import threading

import numpy as np
import pytest
import scipy.sparse

import tracegrad as tg
from tests.passes.test_effects import echo
from tracegrad import ops

A = np.array


def blamed(f, *args, **options):
    with pytest.raises(FloatingPointError) as caught, tg.debug.nans(**options):
        f(*args)
    return str(caught.value)


def place(f, offset):
    return f"test_nans.py:{inspect.unwrap(f).__code__.co_firstlineno + offset}\n"


@pytest.mark.parametrize("mode", ["compile", "interpret"])
def test_a_function_compiled_earlier(mode):
    def f(x):
        y = np.sqrt(x - 2)
        return (y * 2).sum()

    jitted, x = tg.jit(f, mode=mode), A([3.0, 1.5])
    jitted(x), jitted(x)
    compiles, message = jitted.cache_info().compiles, blamed(jitted, x)
    assert message.startswith("sqrt made a NaN at") and place(f, 1) in message
    assert "y = np.sqrt(x - 2)" in message and "sqrt(-0.5) = nan at index [1] of shape (2,)" in message
    assert np.isnan(jitted(x)) and jitted.cache_info().compiles == compiles


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "complex64"])
def test_dtypes(dtype):
    x = A([1, 0]).astype(dtype)
    assert blamed(tg.jit(lambda x: (x / x)[::-1].sum()), x).startswith("divide made a NaN")


def test_an_overflow_is_blamed_for_the_nan_that_follows():
    def f(x):
        y = np.exp(x)
        return np.sin(y)

    assert "exp(1000.0) = inf" in blamed(tg.jit(f), 1000.0)


def test_harmless_nans_are_passed_over():
    def f(x, z):
        y = np.log(x)
        y = y + np.sqrt(z)
        return np.where(x > 0, y, 0) @ np.ones((3, 2))

    message = blamed(tg.jit(f), A([-1.0, 1, 1]), A([-1.0, 1, -3]))
    assert place(f, 2) in message and "sqrt(-3.0) = nan at index [2]" in message


@pytest.mark.parametrize(
    "mix",
    [
        lambda y: y @ np.ones((2, 2)),
        lambda y: y.sum(1, keepdims=True),
        lambda y: np.cumsum(y, 1),
        lambda y: np.sort(y, 1)[:, ::-1],
        lambda y: np.concatenate([y, y], 1).T.reshape(4, 3).T,
        lambda y: np.fft.fft(y),
        tg.nn.softmax,
    ],
)
def test_each_result_is_traced_to_its_own_cause(mix):
    f = tg.jit(lambda x, row: mix(np.log(x))[row].sum())
    x = A([[1.0, -1], [2, 2], [-3, 1]])
    assert "log(-1.0)" in blamed(f, x, 0) and "log(-3.0)" in blamed(f, x, 2)
    with tg.debug.nans():
        assert np.isfinite(f(x, 1))


def test_through_lists_sparse_matrices_and_factorisations():
    x = A([1.0, -2])
    assert "log(-2.0)" in blamed(tg.jit(lambda x: tg.List([x, np.log(x)]).concatenate()), x)
    assert "log(-2.0)" in blamed(tg.jit(lambda m, x: m @ np.log(x)), scipy.sparse.csr_array(np.eye(2)), x)
    assert "log(-2.0)" in blamed(tg.jit(lambda x: np.linalg.solve(np.diag(x), np.log(x))), x)


def test_a_product_that_overflows():
    assert "dot(f64[3, 3] from 1e+200 to 1e+200" in blamed(tg.jit(lambda x: x @ x), np.full((3, 3), 1e200))


def test_no_false_alarms():
    def attention(x, mask):
        scores = np.where(mask, x, -np.inf)
        return np.exp(scores) / np.exp(scores).sum(), scores.max(keepdims=True) + scores, np.sinc(x)

    def loss(x):
        return (np.where(x > 0, np.log(x), 0) + np.log(1 + np.exp(x))).sum()

    x = A([0.0, -1, 1000])
    with tg.debug.nans():
        assert tg.jit(attention)(x, A([True, False, True]))[1][1] == -np.inf
        assert tg.jit(np.add)(x, A([0, -np.inf, 0]))[1] == -np.inf
        assert tg.jit(np.nansum)(A([1, np.nan])) == 1
        for gradient in (tg.grad(loss), tg.jit(tg.grad(loss)), lambda x: tg.vjp(loss, x)[1](1.0)[0]):
            assert np.isfinite(gradient(x)).all()
    assert blamed(tg.jit(attention), x, np.zeros(3, bool)).startswith("softmax made a NaN")
    assert "log(0.0) = -inf" in blamed(tg.jit(loss), x, intermediates=True)


def test_an_overflow_among_masks():
    assert "exp(1000.0)" in blamed(tg.jit(lambda x: np.where(x > 0, np.exp(x), -np.inf)), A([-1, 1000.0]))


def test_nans_that_come_in():
    w, table = tg.shared(A([1.0, np.nan]), "w"), A([np.nan, 1.0, 1.0])
    f = tg.jit(lambda flag, params, *, scale: params["b"][0] * scale, dynamic=True)
    message = blamed(lambda: f(True, {"a": table, "b": [table]}, scale=2.0))
    assert message.startswith("a NaN came in with the argument params['b'][0] at index [0]")
    assert "the variable shared('w'" in blamed(tg.jit(lambda: w * 2))
    assert "an array of shape (3,) that the function reads" in blamed(tg.jit(lambda x: x * table), 1.0)


@pytest.mark.parametrize(
    "derivative", [tg.grad, lambda f: tg.jit(tg.grad(f)), lambda f: lambda x: tg.vjp(f, x)[1](1.0), tg.jacrev]
)
def test_the_backward_pass(derivative):
    def f(x):
        y = np.sqrt(x)
        return y.sum()

    message = blamed(derivative(f), A([1.0, 0]))
    assert "in the backward pass, for the derivative of sqrt" in message and place(f, 1) in message


def test_forward_mode_and_custom_rules():
    message = blamed(lambda: tg.jvp(np.sqrt, (0.0,), (1.0,)))
    assert "derivative of sqrt" in message and "backward" not in message
    f = tg.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, x), lambda x, g: (g * np.log(x),))
    assert blamed(tg.grad(f), -1.0).startswith("log made a NaN in the backward pass")


def test_loops_name_the_step():
    def step(total, x):
        total = total + tg.cond(x < 5, np.sqrt, lambda x: x, x)
        return total, total

    f = tg.jit(lambda xs: tg.scan(lambda c, row: (c, tg.scan(step, c, row)[1]), 0.0, xs)[1][:, -1])
    lines = blamed(f, A([[1.0, 2, 3], [7, 1, -4], [-1, -1, -1]])).splitlines()
    assert "sqrt(-4.0)" in lines[2] and [line.split()[2] for line in lines[3:]] == ["2", "1"]
    gradient = tg.grad(lambda xs: tg.scan(step, 0.0, xs)[0])
    assert "in step 1 of" in blamed(gradient, A([1.0, 0, 1, 1]))
    assert "in step 2 of" in blamed(tg.jit(lambda x: tg.while_loop(lambda y: y > -5, np.log, x)), 2.0)


@pytest.mark.parametrize("effect", [lambda x: tg.debug.print("echo {}", x) or x, echo])
def test_effects_happen_once_and_state_stays(effect, capsys):
    w, stream = tg.shared(np.ones(2)), tg.random.RandomStreams(0)

    @tg.jit
    def step(x):
        w.set_value(w + np.log(effect(x)) * stream.uniform(size=2))

    assert "log(-1.0)" in blamed(step, -1.0)
    assert capsys.readouterr().out == "echo -1.0\n" and (w.get_value() == 1).all()
    with tg.debug.nans():
        step(np.e)
    np.testing.assert_allclose(w.get_value(), 1 + tg.random.RandomStreams(0).uniform(size=2))


def test_paths_decorators_and_threads():
    f, seen = tg.jit(lambda x: np.log(x) if x > -5 else x), []

    @tg.debug.nans
    def run(x):
        thread = threading.Thread(target=lambda: seen.append(f(-1.0)))
        thread.start(), thread.join()
        return f(x)

    assert (run(1.0), run(-6.0)) == (0, -6)
    with pytest.raises(FloatingPointError):
        run(-1.0)
    assert np.isnan(seen).all() and len(seen) == 3


def test_a_nan_of_compiled_code_alone(monkeypatch):
    monkeypatch.setattr(ops.sqrt, "evaluate", lambda x: np.sqrt(abs(x)))
    assert "in compiled code, but not" in blamed(tg.jit(np.sqrt), -1.0)


def test_a_block_inside_a_trace_is_refused():
    with pytest.raises(tg.TracerError, match="outermost"):
        tg.jit(tg.debug.nans()(np.log))(1.0)


def test_monitor(capsys):
    def f(xs):
        tg.debug.print("once")
        return tg.scan(lambda total, x: (total + np.exp(x), None), 0.0, xs)[0]

    jitted, events, xs = tg.jit(f), [], A([0.0, 1])
    expected = jitted(xs)
    with tg.debug.monitor(events.append, events.append):
        assert jitted(xs) == pytest.approx(expected)
    jitted(xs)
    assert capsys.readouterr().out.split() == ["once"] * 3
    before, after = events[::2], events[1::2]
    assert [(op.name, op.steps) for op in before] == [
        ("print", ()),
        ("exp", (0,)),
        ("add", (0,)),
        ("exp", (1,)),
        ("add", (1,)),
    ]
    assert all(op.outputs is None for op in before) and not after[3].inputs[0].flags.writeable
    assert (after[3].inputs, after[3].outputs) == ((1,), (np.e,))
    assert (after[3].file, after[3].line) == (__file__, f.__code__.co_firstlineno + 2)


def test_monitors_nest_and_may_call_jit():
    outer, inner, double = [], [], tg.jit(lambda x: 2 * x)
    with tg.debug.monitor(after=outer.append), tg.debug.monitor(lambda op: inner.append(double(op.line))):
        assert "divide" in blamed(tg.grad(np.sqrt), 0.0)
    assert len(outer) == len(inner) and not outer[0].backward and outer[-1].backward
    with pytest.raises(TypeError, match="functions or None"), tg.debug.monitor(3):
        pass


def test_a_block_may_be_used_again_and_inside_itself():
    block, f = tg.debug.nans(), tg.jit(np.log)
    for _ in range(2):
        with block, pytest.raises(FloatingPointError):
            with block:
                f(1.0)
            f(0.0)
    assert f(0.0) == -np.inf


def test_a_decorated_function_is_blamed_at_the_users_line():
    with pytest.raises(FloatingPointError, match=r"log made an infinity at \S*test_nans.py"):
        tg.debug.nans(tg.jit(np.log))(0.0)
    with pytest.raises(tg.TracerError, match=r"outermost.*at \S*test_nans.py"):
        tg.jit(tg.debug.nans(np.log))(0.0)


@pytest.mark.parametrize("block", [tg.debug.nans, tg.debug.monitor])
def test_a_block_that_is_never_entered_warns(block):
    with pytest.warns(RuntimeWarning, match="write `with tg.debug") as caught:
        block()
    assert caught[0].filename == __file__


@pytest.mark.parametrize("callback", [lambda: None, lambda name, inputs: None])
def test_a_monitor_of_another_convention(callback):
    with pytest.raises(TypeError, match=r"calls it as after\(op\), and op has name, file"):
        tg.debug.monitor(print, callback)


@pytest.mark.parametrize("intermediates", [False, True])
def test_a_result_that_is_a_constant_nan(intermediates):
    f = tg.jit(lambda x: np.full_like(x, np.nan))
    assert "NaN came in with a constant" in blamed(f, np.ones(3), intermediates=intermediates)
