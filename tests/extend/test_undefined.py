import numpy as np
import pytest
from numpy.testing import assert_allclose

import tracegrad as tg

X = np.array([1.0, 2.0])
ruled = tg.as_op(lambda x, k: x * k, float, jvp=lambda xs, ts: xs[1] * ts[0])
FUNCTIONS = {
    "traced": tg.extend.grad_undefined(lambda x, k: x * k, "k is a count", arguments="k"),
    "with a rule": tg.extend.grad_not_implemented(ruled, "k is a count", arguments=1),
}
ruleless = tg.as_op(np.sin, float)
DERIVATIVES = {
    "grad": lambda f: tg.grad(lambda x: f(x).sum()),
    "jit": lambda f: tg.jit(tg.grad(lambda x: f(x).sum())),
    "Rop": lambda f: lambda x: tg.Rop(f, x, np.ones(2)),
    "jit of Rop": lambda f: tg.jit(lambda x: tg.Rop(f, x, np.ones(2))),
    "vmap": lambda f: tg.vmap(tg.grad(f)),
    "grad of vmap": lambda f: tg.grad(lambda x: tg.vmap(f)(x).sum()),
    "scan": lambda f: tg.grad(lambda x: tg.scan(lambda c, y: (c + f(y), None), 0.0, x)[0]),
    "cond": lambda f: tg.grad(lambda x: tg.cond(x[0] > 0, f, np.sin, x).sum()),
}
every_derivative = pytest.mark.parametrize("derivative", DERIVATIVES.values(), ids=DERIVATIVES)


@every_derivative
@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_only_the_declared_argument_is_refused(function, derivative):
    def by_k(k):
        return function(3.0, k=k)

    line = by_k.__code__.co_firstlineno + 1
    with pytest.raises(tg.UnsupportedError, match=rf"by k is (undefined|not implemented): k is a count.*py:{line}\b"):
        derivative(by_k)(X)
    assert_allclose(derivative(lambda x: function(x, 3.0))(X), [3, 3])


@every_derivative
def test_an_op_with_no_rule_is_refused(derivative):
    def f(x):
        return x + ruleless(x)

    with pytest.raises(tg.UnsupportedError, match=rf"sin has no derivative.*py:{f.__code__.co_firstlineno + 1}\b"):
        derivative(f)(X)


@pytest.mark.parametrize("op", [ruleless, tg.extend.grad_undefined(np.sin, "why")], ids=["no rule", "declared"])
def test_nothing_is_refused_where_no_derivative_flows(op):
    assert tg.grad(lambda x: x * op(tg.stop_gradient(x)))(1.0) == np.sin(1)
    assert tg.grad(lambda x: x * tg.stop_gradient(op(x)))(1.0) == np.sin(1)
    assert tg.jit(tg.grad(lambda x: x * (op(x) > 0)))(1.0) == 1
    assert tg.grad(lambda x: (2 * x, op(x)), has_aux=True)(1.0) == (2, np.sin(1))

    def beside(x):
        total, seen = tg.scan(lambda c, y: (c + y, op(y)), 0.0, x)
        return total, seen

    assert_allclose(tg.jit(tg.grad(beside, has_aux=True))(X), [[1, 1], np.sin(X)])


def test_results_that_do_not_depend_on_the_argument():
    f = tg.extend.grad_undefined(lambda x, k: {"b": x * 2, "a": x * k}, "why", arguments=1, results="a")
    assert tg.grad(lambda x: f(x, x)["b"])(3.0) == 2
    with pytest.raises(tg.UnsupportedError, match="why"):
        tg.grad(lambda x: f(x, x)["a"])(3.0)


def test_shared_variables_and_second_derivatives():
    w = tg.shared(2.0)
    with pytest.raises(tg.UnsupportedError, match="k is a count"):
        tg.grad(lambda: FUNCTIONS["traced"](1.0, w), wrt=w)()
    cosine = tg.as_op(np.cos, float)
    op = tg.as_op(np.sin, float, jvp=lambda xs, ts: cosine(*xs) * ts[0])
    assert tg.grad(op)(0.0) == 1
    with pytest.raises(tg.UnsupportedError, match="cos has no derivative"):
        tg.hessian(op)(0.0)


def test_mistakes():
    for chosen in ("z", 2, -1):
        with pytest.raises(ValueError, match="has no argument"):
            tg.extend.grad_undefined(lambda x, y: x, "why", arguments=chosen)
    with pytest.raises(ValueError, match="has no result 2"):
        tg.jit(tg.extend.grad_undefined(lambda x: (x, x), "why", results=2))(1.0)
