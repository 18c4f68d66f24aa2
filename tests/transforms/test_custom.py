"""The oracle is a plain function with the derivative that the rule states; the custom one's own body has none."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tracegrad as tg
from tests.derivatives import assert_same_derivatives, report
from tests.graphs import normal, op_names


@pytest.fixture(params=["eager", "jit"])
def run(request):
    return tg.jit if request.param == "jit" else lambda f: f


def plain(x, y):
    return np.sin(x) * y


@tg.custom_jvp
def by_jvp(x, y):
    return tg.stop_gradient(plain(x, y))


@by_jvp.defjvp
def _(primals, tangents):
    (x, y), (dx, dy) = primals, tangents
    return by_jvp(x, y), by_jvp(x + np.pi / 2, y) * dx + np.sin(x) * dy


@tg.custom_jvp
def by_jvps(x, y):
    return tg.stop_gradient(plain(x, y))


by_jvps.defjvps(lambda dx, _, x, y: np.cos(x) * y * dx, lambda dy, _, x, y: np.sin(x) * dy)


@tg.custom_vjp
def by_vjp(x, y):
    return tg.stop_gradient(plain(x, y))


by_vjp.defvjp(
    lambda x, y: (by_vjp(x, y), {"x": x, "y": y}),
    lambda saved, g: (by_vjp(saved["x"] + np.pi / 2, saved["y"]) * g, np.sin(saved["x"]) * g),
)

SETTINGS = {
    "alone": lambda f, x, y: f(x, y),
    "one argument fixed": lambda f, x, y: f(x, np.arange(3.0)) + f(np.ones(3), y),
    "scan": lambda f, x, y: tg.scan(lambda c, row: (f(c, row), c), x[0], y),
    "while": lambda f, x, y: tg.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, f(s[1], y)), (0, x))[1],
    "cond": lambda f, x, y: tg.cond(x[0] < 9, f, np.add, x, y),
    "vmap": lambda f, x, y: tg.vmap(lambda a: tg.vmap(f, (None, 0))(a, y))(x),
    "checkpoint": lambda f, x, y: tg.checkpoint(lambda a: f(f(a, y), a))(x),
}


@pytest.mark.parametrize("f", [by_jvp, by_vjp], ids=["jvp", "vjp"])
@pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)
def test_a_rule_survives(setting, f):
    args = normal(3), normal(3, seed=1)
    assert_same_derivatives(partial(setting, f), partial(setting, plain), *args, forward=f is by_jvp)


def test_a_rule_for_each_argument():
    assert_same_derivatives(by_jvps, plain, normal(3), normal(3, seed=1))
    half = tg.custom_jvp(plain)
    half.defjvps(None, lambda dy, result, x, y: result * dy)
    assert_allclose(tg.grad(half, (0, 1))(1.0, 2.0), [0, plain(1.0, 2.0)])


@pytest.mark.parametrize("f", [by_jvp, by_vjp], ids=["jvp", "vjp"])
def test_gradients_for_each_example(f, run):
    x = normal(4)
    assert_allclose(run(tg.vmap(tg.grad(f), (0, None)))(x, 2.0), 2 * np.cos(x))


def test_a_rule_may_lead_to_ever_new_functions(run):
    def sine(order):
        f = tg.custom_jvp(lambda x: tg.stop_gradient(np.sin(x + order * np.pi / 2)))
        f.defjvp(lambda p, t: (f(*p), sine(order + 1)(*p) * t[0]))
        return f

    assert_allclose(run(tg.grad(tg.grad(tg.grad(tg.grad(tg.grad(sine(0)))))))(0.3), np.cos(0.3))


def test_custom_functions_leave_no_trace_in_compiled_code():
    def loop(f):
        return tg.jit(lambda x: tg.fori_loop(0, 5, lambda _, c: f(c, x), f(x, x))).lower(normal(3)).optimized

    for custom, expected in zip(*((g, g.nodes[-1].graphs[0]) for g in (loop(by_vjp), loop(plain))), strict=True):
        assert op_names(custom) == op_names(expected)


def test_trees_keywords_defaults_and_nondiff_arguments(run):
    @partial(tg.custom_jvp, nondiff_argnums=(0, 2))
    def f(function, point, power, scale=2.0):
        return {"y": function(point["x"]) * scale, "n": point["n"] + 1}

    @f.defjvp
    def _(function, power, primals, tangents):
        (point, scale), (direction, _) = primals, tangents
        return f(function, point, power, scale), {"n": 0, "y": direction["x"] * scale**power}

    def cost(x, power):
        point = {"x": x, "n": 3, "name": "static"}
        return f(np.sin, point, power=power)["y"] + f(np.cos, point, 2, scale=5.0)["y"]

    assert_allclose(run(tg.grad(cost, (0, 1)))(1.0, 3.0), [8 + 25, 0])


def test_none_is_a_zero_cotangent_and_residuals_may_be_static(run):
    @partial(tg.custom_vjp, nondiff_argnums=(1,))
    def f(x, factor, pair, index):
        return x.sum() + pair[0] + pair[1], index

    f.defvjp(lambda *args: (f(*args), args[0].shape), lambda k, shape, g: (k * g[0] * np.ones(shape), None, None))
    slopes = run(tg.grad(lambda x, pair: f(x, 7.0, pair, 1)[0], (0, 1)))(np.ones(2), (1.0, 2.0))
    assert_allclose(slopes[0], [7, 7])
    assert slopes[1] == (0, 0)


def test_a_numpy_function_can_be_given_a_rule(run):
    rounded = tg.custom_jvp(np.rint)
    rounded.defjvps(lambda t, result, x: t)
    assert run(tg.grad(rounded))(0.3) == 1


def test_a_method_can_be_custom(run):
    class Layer:
        slope = 4.0

        @partial(tg.custom_jvp, nondiff_argnums=(0,))
        def apply(self, x):
            return x

        apply.defjvp(lambda self, p, t: (p[0], self.slope * t[0]))

    assert run(tg.grad(Layer().apply))(1.0) == 4


def test_narrow_floats_keep_their_dtype(run):
    x = normal(3, dtype=np.float32)
    for f in (by_jvp, by_jvps):
        value, tangent = run(lambda x, f=f: tg.jvp(lambda x: f(x, 2.0), (x,), (x,)))(x)
        assert value.dtype == tangent.dtype == np.float32


def growth(rate):
    """The identity, with a derivative of `rate` times itself."""
    f = tg.custom_jvp(lambda x: x)
    f.defjvp(lambda p, t: (f(*p), rate * f(*p) * t[0]))
    return f


def test_a_rule_closes_over_a_loops_values_at_every_order(run):
    def cost(x, rates):
        return tg.scan(lambda c, rate: (c + growth(rate)(x), None), 0.0, rates)[0]

    rates = np.array([2.0, 3.0])
    assert run(tg.grad(tg.grad(tg.grad(cost))))(1.0, rates) == (rates**3).sum()


def test_a_rule_sees_the_present_contents_of_arrays_and_variables():
    array, variable = np.array(2.0), tg.shared(3.0)
    slopes = tg.jit(lambda x: [tg.grad(tg.grad(growth(rate)))(x) for rate in (array, variable)])
    assert slopes(1.0) == [4, 9]
    array[...] = 4
    variable.set_value(5.0)
    assert slopes(1.0) == [16, 25]


def test_derivatives_by_closed_over_values_are_refused(run):
    def cost(x, w):
        f = tg.custom_jvp(lambda x: x * w)
        f.defjvp(lambda p, t: (f(*p), t[0] * w))
        return f(x)

    assert run(tg.grad(cost))(2.0, 3.0) == 3
    with pytest.raises(tg.UnsupportedError, match="closes over"):
        run(tg.grad(cost, 1))(2.0, 3.0)


def test_state_is_written_once_and_has_its_derivative(run):
    calls, last = tg.shared(0), tg.shared(0.0)

    @tg.custom_jvp
    def f(x):
        calls.set_value(calls + 1)
        last.set_value(x * x)
        return x

    f.defjvp(lambda p, t: (f(*p), 10 * t[0]))
    assert run(tg.grad(lambda x: f(x) + last))(3.0) == 10 + 6
    assert (calls.get_value(), last.get_value()) == (1, 9)


def test_effects_in_both_passes_happen_once(run):
    log = []

    def f(x):
        report(log, x)
        return 2 * x

    custom = tg.custom_vjp(f)
    custom.defvjp(lambda x: (custom(x), None), lambda _, g: (f(g),))
    assert run(tg.grad(lambda x: 5 * custom(x)))(1.0) == 10
    assert log == [1, 5]


def test_python_may_branch_in_a_rule_outside_jit():
    f = tg.custom_jvp(np.abs)
    f.defjvp(lambda p, t: (f(*p), 2 * t[0] if p[0] > 0 else 3 * t[0]))
    assert (tg.grad(f)(1.0), tg.grad(f)(-1.0)) == (2, 3)
    assert tg.jit(f)(-1.0) == 1  # the rule cannot be traced here, and is not needed


def test_no_formula_is_stabilised_across_a_rule(run):
    f = tg.custom_jvp(lambda x: 1 + x)
    f.defjvp(lambda p, t: (f(*p), 5 * t[0]))
    assert run(tg.value_and_grad(lambda x: np.log(f(x))))(1e-20) == (0, 5)


def test_formulas_inside_a_rule_are_stabilised_and_masked(run):
    f = tg.custom_jvp(lambda x: x)
    f.defjvp(lambda p, t: (p[0], np.where(p[0] > 0, t[0] * np.log(1 + p[0]) / p[0], 0)))
    assert_allclose(run(tg.grad(lambda x: f(x).sum()))(np.array([0, 1e-20])), [0, 1])


def test_a_fixed_argument_adds_no_nan(run):
    power = tg.custom_jvp(lambda x, y: x**y)
    power.defjvps(lambda dx, _, x, y: y * x ** (y - 1) * dx, lambda dy, result, x, y: np.log(x) * result * dy)
    assert run(tg.grad(lambda x: power(x, 2.0)))(-3.0) == -6


def smooth(x):
    return tg.scan(lambda c, row: (np.sin(c) + row, c), 0.0, x)[1]


def test_rules_that_are_linear_in_less_obvious_ways():
    running = tg.custom_jvp(lambda x: np.cumsum(x))
    running.defjvp(lambda p, t: (running(*p), running(*t)))
    assert_same_derivatives(running, np.cumsum, normal(3))

    def both_in_one_loop(primals, tangents):
        def step(state, rows):
            return (np.sin(state[0]) + rows[0], np.cos(state[0]) * state[1] + rows[1]), state

        return tg.scan(step, (0.0, 0.0), (*primals, *tangents))[1]

    for rule in (both_in_one_loop, partial(tg.jvp, smooth)):
        f = tg.custom_jvp(smooth)
        f.defjvp(rule)
        assert_same_derivatives(f, smooth, normal(4))


NOT_LINEAR = {
    "square": lambda t: t * t,
    "offset": lambda t: t + 1,
    "sine": np.sin,
    "clipped": lambda t: np.where(t > 1, 0, t),
    "reciprocal": lambda t: 1 / t,
    "constant": lambda t: 4.0,
    "in a loop": lambda t: tg.fori_loop(0, 2, lambda _, c: c * t, 1.0),
    "in a branch": lambda t: tg.cond(t > 0, np.negative, np.positive, t),
}


@pytest.mark.parametrize("rule", NOT_LINEAR.values(), ids=NOT_LINEAR)
def test_a_rule_that_is_not_linear_runs_forwards_only(rule, run):
    f = tg.custom_jvp(lambda x: x)
    f.defjvp(lambda p, t: (p[0], rule(t[0])))
    assert_allclose(run(lambda x: tg.jvp(f, (x,), (x,)))(3.0), [3, rule(np.float64(3))])
    with pytest.raises(tg.UnsupportedError, match="linear in its tangents"):
        run(tg.grad(f))(3.0)


def test_a_backward_rule_need_not_be_linear(run):
    clip = tg.custom_vjp(lambda x, bound: x)
    clip.defvjp(lambda x, bound: (x, bound), lambda bound, g: (np.clip(g, -bound, bound), None))
    slope = tg.grad(lambda x, bounds: (tg.vmap(clip, (None, 0))(x, bounds) * np.array([5.0, -1.0])).sum())
    assert run(slope)(1.0, np.array([2.0, 3.0])) == 2 - 1


def test_custom_vjp_has_no_forward_mode(run):
    def tangent(x):
        return tg.jvp(lambda x: by_vjp(x, x), (x,), (1.0,))[1]

    for f in (tangent, tg.grad(tangent), tg.jacfwd(lambda x: by_vjp(x, x))):
        with pytest.raises(tg.UnsupportedError, match="no forward derivative"):
            run(f)(1.0)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (None, "no derivative yet"),
        (lambda p, t: t[0], "must return a pair"),
        (lambda p, t: (p[0], t[0].sum()), r"is f64\[2\], but its rule's tangent is f64\[\]"),
        (lambda p, t: ((p[0], p[0]), t[0]), "its rule's result is a"),
        (lambda p, t: (p[0] + t[0], t[0]), "value from a tangent"),
    ],
)
def test_mistakes_in_a_forward_rule(rule, message):
    f = tg.custom_jvp(lambda x: x)
    if rule:
        f.defjvp(rule)
    with pytest.raises(TypeError, match=message):
        tg.grad(lambda x: f(x).sum())(np.ones(2))


@pytest.mark.parametrize(
    ("bwd", "message"), [(lambda _, g: g, "a tuple of 1"), (lambda _, g: (g.sum(),), r"its cotangent is f64\[\]")]
)
def test_mistakes_in_a_backward_rule(bwd, message):
    f = tg.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), bwd)
    with pytest.raises(TypeError, match=message):
        tg.grad(lambda x: f(x).sum())(np.ones(2))


@pytest.mark.parametrize("f", [by_jvp, by_vjp], ids=["jvp", "vjp"])
def test_run_time_sizes(f):
    def cost(function, xs):
        taken = tg.scan(lambda c, x: (c + x, c + x), 0.0, xs, until=lambda c: c > 2)[1]
        return function(taken, taken).sum() + tg.vmap(function)(taken, taken).sum()

    assert_same_derivatives(partial(cost, f), partial(cost, plain), np.arange(5.0), forward=f is by_jvp)


def test_jit_sees_a_change_in_what_a_rule_reads():
    settings = {"slope": 2.0}
    forward, backward = tg.custom_jvp(lambda x: x), tg.custom_vjp(lambda x: x)
    forward.defjvps(lambda t, *_: settings["slope"] * t)
    backward.defvjp(lambda x: (x, None), lambda _, g: (settings["slope"] * g,))
    slopes = [tg.jit(tg.grad(f)) for f in (forward, backward)]
    assert [slope(1.0) for slope in slopes] == [2, 2]
    settings["slope"] = 3.0
    assert [slope(1.0) for slope in slopes] == [3, 3]
    forward.defjvps(lambda t, *_: -t)
    assert slopes[0](1.0) == -1


def test_a_rule_whose_loop_differs_between_instances():
    def shrink(x):
        return tg.while_loop(lambda x: x > 1, lambda x: np.sqrt(x) - 0.2, x) * x

    f = tg.custom_jvp(shrink)
    f.defjvp(partial(tg.jvp, shrink))
    assert_same_derivatives(tg.vmap(f), tg.vmap(shrink), np.array([0.5, 2.0, 30.0]))


def with_own_jvp(f):
    custom = tg.custom_jvp(f)
    custom.defjvp(lambda primals, tangents: (custom(*primals), tg.jvp(f, primals, tangents)[1]))
    return custom


def with_own_vjp(f):
    custom = tg.custom_vjp(f)
    custom.defvjp(lambda x: (custom(x), x), lambda x, cotangent: tg.vjp(f, x)[1](cotangent))
    return custom


@pytest.mark.parametrize("wrapped", [with_own_jvp, with_own_vjp, tg.checkpoint])
def test_a_result_may_have_a_size_that_the_function_computes(wrapped):
    @wrapped
    def powers(x):
        return tg.scan(lambda c, _: (c * x, c), 1.0, length=99, until=lambda c: c < 0.01)[1]

    def total(x):
        return powers(x).sum()

    found = tg.jit(tg.vmap(lambda x: (total(x), tg.grad(total)(x), tg.hessian(total)(x))))(np.array([0.3, 0.2]))
    assert_allclose(found, [[1.417, 1.24], [1.87, 1.4], [3.8, 2]])
