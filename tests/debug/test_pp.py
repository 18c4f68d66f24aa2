import itertools

import numpy as np
import pytest

import tracegrad as tg

X = np.array([0.5, 1.5, 2.5])


@pytest.mark.parametrize(
    "formula",
    [
        "x + y * z",
        "(x + y) * z",
        "x - (y - z)",
        "x - y - z",
        "x / (y * z)",
        "-x**y",
        "(-x)**y",
        "(x**y)**z",
        "x**y**z",
        "x**-y",
        "(-y)**3 * (z**2)**-1 - x**2",
        "x[:, None] * y",
        "(x + y)[:, None] - z",
        "(x < y) & ~(y == z)",
        "(x < y) == (y < z)",
        "where(x > 1, tanh(y), 0.5)",
        "x[::-1] * y[1] + sum(z[1:])",
    ],
)
def test_a_formula_reads_as_it_was_written(formula):
    assert tg.pp(eval(f"lambda x, y, z: {formula}", vars(np)), X, X, X) == formula


def test_names_and_trees():
    bias, steps = np.arange(2.0), tg.shared(0, "steps")

    def layer(params, x, *rest, scale, label=None):
        steps.set_value(steps + 1)
        x[0] = 0
        return {"y": x @ params["w"].T * scale + bias, "more": (rest[0], label)}

    x = np.ones((4, 3))
    *_, update, result = lines = tg.pp(layer, {"w": np.ones((2, 3))}, x, 1.0, scale=2.0, label="a").splitlines()
    assert result == "return {'more': (rest[0], 'a'), 'y': t1 @ params['w'].T * scale + bias}"
    assert update == "steps[...] = steps + 1" and "x[...] = t1" in lines
    assert steps.get_value() == 0 and x.all()


def test_derivatives_are_simplified():
    assert tg.pp(tg.grad(lambda x: x**2), 1.0) == "2 * x"
    assert tg.pp(tg.jit(tg.grad(lambda x: np.log(1 + np.exp(x)))), 1.0) == "sigmoid(x)"
    assert repr(tg.pp(lambda x: np.exp(x) / (2 + np.exp(x)), X)) == "t1 = exp(x)\nreturn t1 / (2 + t1)"


def _run(text, **variables):
    arguments = ", ".join(variables)
    scope = {**vars(np), "count": itertools.count, "y1": {}}
    exec(f"def f({arguments}):\n" + "\n".join(f"    {line}" for line in text.splitlines()), scope)
    return scope["f"](**variables)


@pytest.mark.parametrize("step", [lambda x: np.sin(x) + x * x / 4, np.sin], ids=["shared", "deep"])
def test_size_is_linear(step):
    def f(x):
        for _ in range(1500):
            x = step(x) / 2
        return x

    text = tg.pp(f, 1.0)
    assert len(text) < 1500 * 50 and max(map(len, text.splitlines())) < 120
    assert _run(text, x=1.0) == f(1.0)


def test_loops_and_branches_are_python():
    def f(x, t1, k):
        (a, b), ys = tg.scan(lambda c, row: ((c[1], c[0] + row * t1), c[0]), (0.0, 1.0), x, reverse=True)
        a = tg.cond(a > 2, lambda: tg.while_loop(lambda c: c < 100, lambda c: c * b, a), lambda: -a)
        return tg.switch(k, [lambda: a, lambda: b, lambda: a * b]) + ys[1]

    text = tg.pp(f, X, 1.0, 0)
    assert "while go1:" in text and "in reversed(range(3)):" in text
    for t1, k in itertools.product([0.1, 3.0], [-1, 1, 5]):
        assert _run(text, x=X, t1=t1, k=k) == tg.jit(f, mode="interpret")(X, t1, k)


def test_a_traced_value():
    shown, w = [], tg.shared(X, "w")

    def loss(params, x):
        tg.debug.print("unrelated")
        y = np.tanh(params[0]["b"] * x) + w
        tg.scan(lambda total, row: (shown.append(tg.pp(total + row * x)) or total, None), 0.0, y)
        shown.append(tg.pp(y))
        return y.sum()

    tg.jit(tg.grad(loss), dynamic=True).lower([{"b": X}], 2.0)
    assert shown[-2:] == ["total + row * x", "tanh(params[0]['b'] * x)[:3] + w"]


def test_options():
    def f(x):
        return np.tanh(np.exp(x) + 1).sum()

    assert tg.pp(f, X, depth=2) == "sum(tanh(...))"
    assert tg.pp(np.sum, X, types=True).splitlines() == ["# a: f64[3]", "t1 = sum(a)  # f64[]", "return t1"]
    with pytest.raises(ValueError, match="depth must be"):
        tg.pp(f, X, depth=0)
    with pytest.raises(TypeError, match="does not remember"):
        tg.pp(X)
