import numpy as np
import pytest

import tracegrad as tg


def test_gradients_by_inputs_and_intermediate_values_at_once():
    @tg.jit
    def f(x):
        y = x * x
        return tg.gradients(y * x, {"x": x, "y": y})

    assert f(3.0) == {"x": 27, "y": 3}


def test_no_rewrite_removes_a_value_that_is_asked_for():
    @tg.jit
    def f(x):
        e = np.exp(x)
        return tg.gradients(np.log(1 + e), e), tg.gradients(np.log(1 + np.exp(1000 + x)), x)

    assert f(0.0) == (0.5, 1)


def test_copies_and_constants_have_identities_of_their_own():
    @tg.jit
    def f(x):
        y, start, other = x.copy(), np.zeros_like(x), np.zeros_like(x)
        return tg.gradients((x * y * 2 + start * 3 + other).sum(), [y, start])

    assert [g.tolist() for g in f(np.array([5.0]))] == [[10], [3]]


def test_they_nest_and_see_through_captures():
    @tg.jit
    def f(x):
        cube = x**3
        inner = tg.grad(lambda y: y * tg.gradients(cube * y, x))(1.0)
        return tg.gradients(tg.gradients(cube, x), x), inner

    assert f(2.0) == (12, 24)


def test_consider_constant_holds_for_one_derivative_only():
    @tg.jit
    def f(x):
        y = x * x
        slope = tg.gradients(x * y, x, consider_constant=[y])
        return slope, tg.gradients(slope, x)

    assert f(3.0) == (9, 6)


def test_known_gradients_replace_the_computed_ones():
    @tg.jit
    def f(x):
        y = x * x
        return tg.gradients(None, x, known_grads={y: 10.0}), tg.gradients(y * 7 + x, [x, y], known_grads={y: 10.0})

    assert f(3.0) == (60, [61, 10])


def test_disconnected_inputs():
    def f(policy):
        return tg.jit(lambda x, y: tg.gradients(x * 2, y, disconnected_inputs=policy))(1.0, 1.0)

    with pytest.raises(tg.DisconnectedInputError, match="test_symbolic"):
        f("raise")
    with pytest.warns(UserWarning, match="does not depend"):
        assert f("warn") == 0
    assert f("ignore") == 0


def test_rop_and_lop_between_values():
    @tg.jit
    def f(w, x, v):
        y = x @ w
        return tg.Rop(y, x, v), tg.Lop([y, x], x, [v, v])

    w = np.array([[1.0, 2], [3, 4]])
    assert [r.tolist() for r in f(w, np.ones(2), np.array([1.0, 10]))] == [[31, 42], [22, 53]]


def test_only_traced_values_will_do():
    with pytest.raises(TypeError, match="inside a traced function"):
        tg.gradients(1.0, np.ones(2))
    with pytest.raises(TypeError, match="wrt must be traced"):
        tg.jit(lambda x: tg.gradients(x, np.ones(2)))(1.0)


def test_subgraph_grad_backpropagates_in_stages():
    rng = np.random.default_rng(0)
    first, second, x = rng.standard_normal((3, 4)), rng.standard_normal((4, 2)), rng.standard_normal(3)
    w1, w2 = tg.shared(first), tg.shared(second)

    @tg.jit
    def stages(x):
        hidden = np.tanh(x @ w1)
        top = tg.subgraph_grad([w2, w1], [hidden], cost=((hidden @ w2) ** 2).sum(), details=True)
        return top, tg.subgraph_grad([w1], [x], {hidden: top[1][0]}, (w1**2).sum(), details=True)

    ((by_w2, blocked), (by_hidden,), nothing, _), ((by_w1,), (by_x,), (passed,), (own,)) = stages(x)
    hidden = np.tanh(x @ first)
    upstream = second @ (2 * hidden @ second)
    delta = upstream * (1 - hidden**2)
    assert nothing is None and not blocked.any()
    for got, expected in [
        (by_w2, np.outer(hidden, 2 * hidden @ second)),
        (by_hidden, upstream),
        (passed, np.outer(x, delta)),
        (own, 2 * first),
        (by_w1, np.outer(x, delta) + 2 * first),
        (by_x, first @ delta),
    ]:
        np.testing.assert_allclose(got, expected)
    with pytest.raises(ValueError, match="needs a cost"):
        tg.jit(lambda x: tg.subgraph_grad([x], []))(x)


def test_a_derivative_through_an_ordered_call_is_refused_and_not_zero():
    doubled = tg.as_op(lambda x: 2 * x, lambda x: x, jvp=lambda xs, ts: 2 * ts[0], ordered=True)

    def in_a_loop(x):
        return tg.fori_loop(0, 2, lambda _, x: doubled(x), x)

    for call in (doubled, in_a_loop):
        with pytest.raises(tg.UnsupportedError, match="differentiate a function instead"):
            tg.jit(lambda x, call=call: tg.gradients(x + call(x), x))(1.0)
        assert tg.jit(lambda x, y, call=call: tg.gradients(x * call(y), x))(1.0, 3.0) == call(3.0)
