"""The rules fire where they should, keep the values that NumPy gets right, and leave everything else alone."""

import itertools
from functools import partial

import numpy as np
import pytest
import scipy.special

import tracegrad as tg
from tests.passes import unstable_formulas as formulas
from tests.passes.unstable_formulas import crossentropy, logsumexp, shifted, sigmoid, softmax
from tracegrad import ops
from tracegrad.ir import Origin, Type, interpret, verify
from tracegrad.ir.dtypes import FLOAT64, INT64
from tracegrad.passes.rewrite import Rewriter, Rules
from tracegrad.passes.stabilize import RULES, differences, logarithms, quotients, stabilize
from tracegrad.trace import Path, record

inf, nan = np.inf, np.nan


def traced(f, *args):
    """The graph of `f`, and a function that runs it, or a rewritten form of it, on new arguments."""
    graph, captures, *_ = record(f, args, Path())
    return graph, lambda graph, *args: interpret(graph, [*map(np.asarray, args), *captures])[0]


def names(graph):
    return [node.op.name for node in graph.nodes]


def stable_names(f, *args):
    return names(stabilize(traced(f, *args)[0]))


def interpreted(f, **options):
    return tg.jit(f, mode="interpret", **options)


# Each rule, a formula of a matrix that needs it, and the primitive that it gives.
EXAMPLES = {
    "log_of_one_minus_sigmoid": (lambda x: np.log1p(-sigmoid(np, x)), "softplus"),
    "log_of_one_minus_exp": (lambda x: np.log(1 - np.exp(-abs(x))), "log1mexp"),
    "log_of_exponentials": (lambda x: np.log(np.exp(x).mean(0)), "logsumexp"),
    "log_of_one_plus": (lambda x: np.log(1 + x), "log1p"),
    "log_near_one": (lambda x: np.log2(1 + x), "log1p"),
    "logaddexp_with_zero": (lambda x: np.logaddexp(0, x), "softplus"),
    "share_of_reduction": (lambda x: softmax(np, x), "softmax"),
    "share_of_written_sum": (lambda x: np.exp(x) / (np.exp(x) + np.exp(x.T)), "sigmoid"),
    "share_of_other_exponentials": (lambda x: np.exp(x[0]) / np.exp(x[1:]).sum(0), "logsumexp"),
    "division_by_one_plus_exp": (lambda x: x.T / (1 + np.exp(x)), "sigmoid"),
    "integer_power_of_one_plus_exp": (lambda x: (1 + np.exp(x)) ** -2, "sigmoid"),
    "exp_times_sigmoid": (lambda x: np.exp(x) * sigmoid(np, -x), "sigmoid"),
    "exp_minus_one": (lambda x: 1 - np.exp(x), "expm1"),
    "one_minus_sigmoid": (lambda x: 1 - sigmoid(np, x), "sigmoid"),
    "logit_minus_logsumexp": (lambda x: x - logsumexp(np, x, 0), "log_softmax"),
    "term_minus_written_logsumexp": (lambda x: x[1] - np.log(sum(np.exp(row) for row in x)), "log_softmax"),
    "logaddexp_minus_operand": (lambda x: np.logaddexp(x, x.T) - x, "softplus"),
    "softplus_and_logit": (lambda x: np.log(1 + np.exp(x)) - x.T * x, "softplus"),
    "softmax_of_shifted": (lambda x: softmax(np, shifted(x)), "softmax"),
    "log_softmax_of_shifted": (lambda x: shifted(x) - logsumexp(np, shifted(x), keepdims=True), "log_softmax"),
    "logsumexp_shifted_back": (lambda x: logsumexp(np, shifted(x)) + x.max(1), "logsumexp"),
    "inverse_times_matrix": (lambda x: np.linalg.inv(np.sin(x) + 4 * np.eye(len(x))) @ np.tanh(x), "solve"),
    "matrix_times_inverse": (lambda x: np.tanh(x) @ np.linalg.inv(np.sin(x) + 4 * np.eye(len(x))), "solve"),
    "log_of_determinant": (lambda x: np.log(np.linalg.det(np.sin(x) + 4 * np.eye(len(x)))), "slogdet"),
    "power_of_diagonal": (lambda x: np.sqrt(np.diag(x[0])), "select"),
    "log_of_special": (lambda x: np.log(scipy.special.ndtr(x)), "log_ndtr"),
    "one_minus_special": (lambda x: 1 - scipy.special.erf(x), "erfc"),
    "square_of_length": (lambda x: np.hypot(x, x.T) ** 2, "add"),
    "length_times_itself": (lambda x: abs(x) * abs(x), "integer_power"),
    "one_plus_erf": (lambda x: scipy.special.erf(x) + 1, "erfc"),
}


FAMILIES = [logarithms.OF_SUM, quotients.SHARES, quotients.PRODUCTS, differences.DIFFERENCES, differences.SUMS]


def test_every_rule_has_an_example():
    rules = itertools.chain(*RULES.values(), *(family.rules for family in FAMILIES))
    assert {rule.__name__ for rule in rules if not rule.__name__.startswith("_")} == set(EXAMPLES)


@pytest.mark.parametrize("name", EXAMPLES)
def test_rule_fires(name, monkeypatch):
    f, primitive = EXAMPLES[name]
    fired = set()

    def watched(rule, *operands, **params):
        result = rule(*operands, **params)
        if result is not None:
            fired.add(rule.__name__)
        return result

    for op, rules in RULES.items():
        monkeypatch.setitem(RULES, op, [partial(watched, rule) for rule in rules])
    for family in FAMILIES:
        monkeypatch.setattr(family, "rules", [partial(watched, rule) for rule in family.rules])
    assert primitive in stable_names(f, np.ones((3, 3)))
    assert name in fired


def _with_numpy(table):
    return {name: partial(formula, np) for name, formula in table.items()}


ELEMENTWISE = _with_numpy(formulas.NEAR_ZERO | formulas.NEGATIVE | formulas.SATURATING)
OF_VECTOR = ELEMENTWISE | _with_numpy(formulas.OF_THREE | formulas.WEIGHTED)
OF_MATRIX = _with_numpy(formulas.OF_MATRIX | formulas.MISALIGNED) | {name: f for name, (f, _) in EXAMPLES.items()}
EVERYTHING = [pytest.param(f, (3,), id=name) for name, f in OF_VECTOR.items()] + [
    pytest.param(f, (3, 3), id=name) for name, f in OF_MATRIX.items()
]


@pytest.mark.parametrize(("f", "shape"), EVERYTHING)
@np.errstate(all="ignore")
def test_values_are_kept(f, shape):
    """On moderate numbers, where NumPy is accurate, with zeros and infinities among them."""
    rng = np.random.default_rng(0)
    graph, run = traced(f, np.ones(shape))
    stable = stabilize(graph)
    verify(stable)
    assert [value.type for value in stable.outputs] == [value.type for value in graph.outputs]
    assert str(stabilize(stable)) == str(stable)
    for special_share in np.repeat([0, 0.3, 0.8], 20):
        special = rng.choice([-inf, -inf, inf, 0.0, -0.0, nan], shape)
        x = np.where(rng.random(shape) < special_share, special, rng.normal(0, 2, shape))
        want, got = np.asarray(f(x)), run(stable, x)
        # Only a NaN may change, and then only one that came from an infinity.
        kept = ~np.isnan(want) | np.isfinite(x).all()
        np.testing.assert_allclose(got[kept], want[kept], rtol=1e-10, atol=1e-13, err_msg=f"at {x}")


@pytest.mark.parametrize("f", ELEMENTWISE.values(), ids=ELEMENTWISE)
@np.errstate(all="ignore")
def test_zeros_keep_their_sign(f):
    x = np.array([0.0, -0.0, inf, -inf])
    want, got = f(x), interpreted(f)(x)
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


def _kahan_log1p(x):
    return np.log(1 + x) * x / ((1 + x) - 1)


def _kahan_expm1(x):
    u = np.exp(x)
    return (u - 1) * x / np.log(u)


@pytest.mark.parametrize(
    "f",
    [
        _kahan_log1p,
        _kahan_expm1,
        lambda x: np.log(x + 1) - ((x + 1) - 1 - x) / (x + 1),
        lambda x: np.log(np.exp(x)),
        lambda x: np.log(2 * np.exp(x)),
        lambda x: np.log(x**x),
        lambda x: np.sqrt(x**2),
        lambda x: np.log(2 + x),
        lambda x: np.log(1 - x + 1e-12),
        lambda x: np.log(np.exp(x) - np.exp(2 * x)),
        lambda x: np.log(1 + x.astype(int)),
        lambda x: (x - 1) + np.exp(x),
        lambda x: np.log(tg.stop_gradient(1 + x)),
        lambda x: tg.grad_clip(np.exp(x), -1, 1) - 1,
        lambda x: np.exp(x) / tg.stop_gradient(np.exp(x).sum()),
    ],
)
def test_left_alone(f):
    graph, _ = traced(f, np.ones(3))
    merged = Rewriter(Rules({ops.copy: [lambda x: x]})).rebuild(graph)
    assert names(stabilize(stabilize(graph))) == names(merged)


@pytest.mark.parametrize(("f", "exact"), [(_kahan_log1p, np.log1p), (_kahan_expm1, np.expm1)])
def test_compensated_formulas_stay_accurate_through_a_derivative(f, exact):
    np.testing.assert_allclose(interpreted(tg.value_and_grad(f))(3e-16)[0], exact(3e-16), rtol=1e-15)


def test_a_crossentropy_is_not_taken_for_compensation():
    assert "log1mexp" in stable_names(lambda x: crossentropy(np, np.exp(x), 0.5), np.ones(3))
    focal = stable_names(lambda x: (1 - sigmoid(np, x)) ** 2 * np.log(sigmoid(np, x)), np.ones(3))
    assert "softplus" in focal and "log" not in focal


def test_exact_results_stay_exact():
    powers = 2.0 ** np.arange(50)
    np.testing.assert_array_equal(interpreted(lambda x: np.log2(x + 1))(powers - 1), np.arange(50))
    assert interpreted(lambda p, q: np.log(1 - p + q))(1.0, 1e-30) == np.log(1e-30)
    grouped = interpreted(lambda a, b, c: np.log2(1 + (a + (b - c))))
    assert np.isclose(grouped(0.1, 1e20, 1e20), np.log2(1.1), rtol=1e-15)


@pytest.mark.parametrize("count", [3, 9, 10])
def test_the_log_of_a_mean_of_ones_is_zero(count):
    value, gradient = tg.jit(tg.value_and_grad(lambda x: np.log(np.exp(x).mean())))(np.zeros(count))
    assert value == 0
    np.testing.assert_allclose(gradient, 1 / count, rtol=1e-15)


@pytest.mark.parametrize("f", [partial(logsumexp, np), partial(softmax, np), lambda x: np.log(softmax(np, x))])
@pytest.mark.parametrize("shape", [(2, 0), (0, 2), (1, 1)])
@np.errstate(all="ignore")
def test_empty_and_unit_axes(f, shape):
    np.testing.assert_allclose(interpreted(f)(np.ones(shape)), f(np.ones(shape)), atol=1e-15, strict=True)


@pytest.mark.parametrize("weights", list(itertools.product([0.0, 1e-300, -0.5, 1e300], [0.0, 1e-310, 2.0])))
@pytest.mark.parametrize("x", [(690.0, -100.0), (-700.0, 700.0), (-inf, 1.0), (inf, 1.0)])
@np.errstate(all="ignore")
def test_weights_of_any_size_and_sign(weights, x):
    def f(w, x):
        return np.log(np.sum(w * np.exp(x)))

    want = f(np.array(weights), np.array(x))
    if abs(want) < 700:
        np.testing.assert_allclose(interpreted(f)(np.array(weights), np.array(x)), want, rtol=1e-13)
    elif np.isnan(want) and np.isfinite(x).all():
        assert np.isnan(interpreted(f)(np.array(weights), np.array(x)))


def test_an_impossible_row_adds_nothing_to_a_gradient():
    x = np.array([[-inf, -inf], [0.0, 0.0]])
    np.testing.assert_array_equal(tg.grad(lambda x: np.log(np.exp(x).sum(1).sum()))(x), [[0, 0], [0.5, 0.5]])


def test_unpicked_elements_stay_out_of_the_gradient():
    np.testing.assert_array_equal(tg.grad(lambda x: np.log((1 + x)[1]))(np.array([-1.0, 1.0])), [0, 0.5])


@pytest.mark.parametrize(
    ("f", "x", "want"),
    [
        (lambda x: np.log((1 + x).astype(float)), np.float32(2**-40), np.float64(np.log1p(2**-40))),
        (lambda x: np.log((1 + x).astype("float32")), np.float64(2**-40 - 1), np.float32(np.log(2**-40))),
        (lambda x: np.log(np.exp(x).sum(dtype=float)), np.float32([200, 200]), 200 + np.log(2)),
        (lambda x: np.log(np.exp(x).mean()), np.float16([20, 20]), np.float16(20)),
        (lambda x: np.log(sigmoid(np, x).astype("float32")), np.float64(-1000), np.float32(-1000)),
        (lambda x: softmax(np, x), np.float16([20, 20]), np.float16([0.5, 0.5])),
        (lambda x: np.log(np.ones(2) + np.exp(x)), np.float32(200), np.full(2, 200.0)),
        (lambda x: np.log(np.ones_like(x) + x), np.array([1e-20]), np.array([1e-20])),
        (lambda x: np.log(1 + np.exp(x)), np.array([1000]), np.array([1000.0])),
    ],
)
def test_conversions_and_broadcasts_in_between(f, x, want):
    np.testing.assert_allclose(interpreted(f)(x), want, rtol=1e-15, strict=True)


def test_probabilities_from_nn():
    x = np.array([1000.0, 0.0])
    np.testing.assert_array_equal(interpreted(lambda x: np.log(tg.nn.softmax(x)))(x), [0, -1000])
    np.testing.assert_array_equal(interpreted(lambda x: np.log(1 - tg.nn.sigmoid(x)))(x), [-1000, -np.log(2)])
    np.testing.assert_array_equal(tg.grad(lambda x: -np.log(tg.nn.softmax(x)[1]))(x), [1, -1])


def test_results_are_lean():
    x = np.ones((3, 3))
    assert stable_names(partial(sigmoid, np), x) == ["sigmoid"]
    assert stable_names(lambda x: np.log(softmax(np, shifted(x))), x) == ["log_softmax"]
    assert stable_names(lambda x: softmax(np, x - tg.stop_gradient(x.max(1, keepdims=True))), x) == ["softmax"]
    assert stable_names(lambda x: np.log(np.exp(shifted(x)).sum(1)) + x.max(1), x) == ["logsumexp"]
    assert "logaddexp" not in stable_names(lambda x: np.log(sigmoid(np, x) + 1e-8), x)


def test_stabilize_false_reaches_inner_transforms():
    def f(x):
        return np.log(1 + np.exp(x))

    assert interpreted(f, stabilize=False)(1000.0) == inf
    assert np.isnan(interpreted(tg.grad(f), stabilize=False)(1000.0))
    assert interpreted(tg.grad(f))(1000.0) == 1
    assert interpreted(lambda x: np.log(1 + tg.jit(np.exp, stabilize=False)(x)))(1000.0) == inf


def test_an_intermediate_variable_is_not_rewritten_away():
    def slope(x):
        e = np.exp(x)
        return tg.gradients(np.log(1 + e), e)

    assert interpreted(slope)(0.0) == 0.5


def test_nested_graphs_and_run_time_sizes():
    def graph_of(body):
        builder = ops.Builder(Origin("here", 1))
        size = builder.input(Type(INT64))
        return builder.finish([body(size, builder.input(Type(FLOAT64, (size.value,))))])

    log_mean = graph_of(lambda size, x: ops.log(ops.exp(x).sum([0]) / size.astype(FLOAT64)))
    graph = stabilize(graph_of(lambda n, x: x.builder.apply(ops.cond, [n, n, x], {"graphs": (log_mean,)})[0]))
    verify(graph)
    np.testing.assert_allclose(interpret(graph, [np.array(3), np.full(3, 1000.0)])[0], 1000, rtol=1e-15)


def test_deep_graphs():
    def f(x):
        total = product = np.exp(x)
        for _ in range(1500):
            total, product = total + x, product * x
        return np.log(total) + np.log(product)

    assert np.isclose(interpreted(f)(1.0), f(1.0))
