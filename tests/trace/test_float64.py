import warnings

import pytest

import tracegrad as tg
import tracegrad.numpy as np

X, WIDE = np.ones(3, np.float32), np.ones(3)


def promotes(x, rate=0.5):
    y = np.tanh(x) * (1 - rate)
    y = y * WIDE
    return y.sum()


def promotes_in_a_loop(x):
    def step(total, element):
        y = element * WIDE
        return total + y.sum().astype(np.float32), None

    return tg.scan(step, np.float32(0), x)[0]


@pytest.mark.parametrize("function", [promotes, promotes_in_a_loop])
@pytest.mark.parametrize("transform", [tg.jit, tg.grad, lambda f: tg.jit(tg.grad(f))])
def test_the_first_line_is_named(function, transform):
    line, transformed = function.__code__.co_firstlineno + 2, transform(function)
    with warnings.catch_warnings(action="error"):
        transformed(X), transformed(X)
    with tg.config(warn_float64=True), pytest.warns(RuntimeWarning, match="computes in float64") as caught:
        transformed(X)
    assert [(warning.filename, warning.lineno) for warning in caught] == [(__file__, line)]
    with tg.config(warn_float64="raise"), pytest.raises(TypeError, match=rf"float64.*test_float64\.py:{line}\)"):
        transformed(X)


def test_a_float32_program_passes():
    stream = tg.random.RandomStreams(0)

    def loss(x, rate, wide):
        scale = (1 - rate) ** 2
        y = x * scale + wide.astype(np.float32) + np.linspace(0, 1, 3) + np.ones(3)
        y = y * stream.gamma(2.0, size=3) + stream.poisson(3.0, 3).astype(np.float32)
        return np.mean(tg.nn.softmax(y) * y) + np.median(y)

    with tg.config(warn_float64="raise", default_float="float32"):
        assert tg.jit(tg.grad(loss))(X, 0.5, WIDE).dtype == np.float32


def test_a_gpu_warns_once(gpu):
    with tg.config(warn_float64="warn"), pytest.warns(RuntimeWarning) as caught:
        tg.jit(promotes, device="cuda")(X)
    assert len(caught) == 1


def test_a_bad_value_is_refused():
    with pytest.raises(ValueError, match="warn_float64 must be 'auto', 'warn', 'raise' or False, not 'pdb'"):
        tg.config.warn_float64 = "pdb"
