"""An unselected branch adds exactly zero to a derivative of any order, and a selected one is never hidden."""

import numpy as np
import pytest

import tracegrad as tg
from tracegrad import ops
from tracegrad.ir import Graph, Type, interpret, verify
from tracegrad.ir.dtypes import FLOAT64, INT64
from tracegrad.passes.differentiate.linearize import linearize
from tracegrad.passes.differentiate.mask_branches import mask_branches
from tracegrad.passes.differentiate.transpose import transpose
from tracegrad.trace import Path, record

inf, nan = np.inf, np.nan
X = np.array([-1.0, 0.0, 4.0])


def reverse(f):
    return tg.grad(lambda x: np.sum(f(x)))


def forward(f):
    return lambda x: tg.jvp(f, (x,), (np.ones_like(x),))[1]


def assert_close(got, want):
    np.testing.assert_allclose(got, want, rtol=1e-13, atol=0, equal_nan=False)


def graph_of(f, *args):
    return record(f, args, Path()).graph


def pulled_back(graph, output, x):
    """The gradient of the sum of one of the graph's outputs."""
    primal, linear, count = linearize(Graph(graph.inputs, graph.nodes, [graph.outputs[output]]), [True])
    result, *residuals = interpret(primal, [x])
    return interpret(transpose(linear, [False] * count + [True]), [*residuals, np.ones_like(result)])[0]


def guard_count(f, *args):
    return sum(node.op is ops.stop_gradient for node in mask_branches(graph_of(f, *args)).nodes)


def _shared_by_two(x):
    root = np.sqrt(x)
    return np.where(x > 0, root, 0) + np.where(x > 1, root, 0)


def _in_its_own_condition(x):
    root = np.sqrt(x)
    return np.where(root > 0, root, 0)


def _condition_from_an_earlier_where(x):
    root = np.sqrt(x)
    first = np.where(x > 0, root, 0) / 2
    return first + np.where(first > 0, root, 0) / 2


def _also_used_without_derivative(x):
    root = np.sqrt(x)
    return np.where(x > 0, root, 0) * np.where(np.isnan(tg.stop_gradient(root) + np.floor(root)), 2, 1)


# Each is `scale * sqrt(x)` for positive `x`, and flat elsewhere.
@pytest.mark.parametrize(
    ("f", "scale"),
    [
        (lambda x: np.where(x > 0, np.sqrt(x), 0), 1),
        (lambda x: np.where(x <= 0, 1, np.exp(np.log(x) / 2)), 1),
        (lambda x: np.where(x > 0, x / np.sqrt(x), nan), 1),
        (lambda x: np.where(x > 0, np.where(x < 9, np.sqrt(x), np.log(-x)), 0), 1),
        (lambda x: np.where(x >= 0, np.where(x == 0, 1, np.sqrt(x)), 0), 1),
        (lambda x: np.where(x > 0, np.sqrt(np.where(x < 9, x, np.log(-x))), 0), 1),
        (lambda x: np.where(x > 0, np.where(x < 9, np.sqrt(x), 2 * np.sqrt(x)), 0), 1),
        (lambda x: np.where(x > 0, np.maximum(np.sqrt(x), 1), 0), 1),
        (lambda x: np.where(x > 0, np.sqrt(x)[::-1][::-1], 0), 1),
        (lambda x: np.where(x[:, None] > 0, np.sqrt(x)[:, None], np.zeros((3, 2))).sum(1), 2),
        (lambda x: np.where(x[:, None] > 0, np.stack([np.sqrt(x), x**0.5]).T, 0).sum(1), 2),
        (lambda x: np.where(x > 0, np.sqrt(x * np.ones((2, 1))).sum(0), 0), 2),
        (lambda x: np.where(x > 0, np.exp(np.log(sum(np.exp(np.log(x) / 2) for _ in range(3)))), 0), 3),
        (_shared_by_two, 2),
        (_in_its_own_condition, 1),
        (_condition_from_an_earlier_where, 1),
        (_also_used_without_derivative, 1),
    ],
)
@pytest.mark.parametrize("modes", ["r", "f", "rr", "rf", "fr", "ff", "rrr", "frr", "rfr"])
def test_every_order_and_mode(f, scale, modes):
    for mode in modes:
        f = {"r": reverse, "f": forward}[mode](f)
    want = [0, 0, scale * [1 / 4, -1 / 32, 3 / 256][len(modes) - 1]]
    assert_close(f(X), want)


def test_under_jit():
    f = reverse(lambda x: np.where(x > 0, x * np.log(x), 0))
    assert_close(tg.jit(f)(X), [0, 0, 1 + np.log(4)])
    assert_close(tg.jit(reverse(f))(X), [0, 0, 1 / 4])
    assert_close(tg.jit(reverse(_condition_from_an_earlier_where))(X), [0, 0, 1 / 4])


@pytest.mark.parametrize("shape", [(), (3,), (2, 1)])
@np.errstate(all="ignore")
def test_broadcast_parameters(shape):
    x, a = np.array([[-1.0, 0, 4], [0, 2, 3]]), np.full(shape, 2.0)
    logs = np.log(np.where(x > 0, x, 1))
    want = {(): logs.sum(), (3,): logs.sum(0), (2, 1): logs.sum(1, keepdims=True)}[shape]
    f = reverse(lambda a: np.where(x > 0, a * a * np.log(x), 0))
    assert_close(f(a), 4 * want)
    assert_close(reverse(f)(a), 2 * want)


def test_a_small_branch_matters_where_any_copy_is_selected():
    chosen = np.array([[False, False, True], [False, False, False]])
    assert_close(reverse(lambda x: np.where(chosen, np.log(x), 0))(X), [0, 0, 1 / 4])
    assert np.isnan(reverse(lambda x: np.where(~chosen, np.sqrt(x), 0))(X)[0])


def test_data_that_is_not_finite():
    y = np.array([nan, inf, 3.0])
    assert_close(reverse(lambda w: np.where(np.isfinite(y), (w - y) ** 2, 0))(1.0), -4)
    assert_close(reverse(lambda x: np.where(x > 0, x * np.array([nan, inf, 3.0]), 0))(X), [0, 0, 3])
    assert_close(reverse(lambda x: np.where(x > 0, x / np.array([0.0, 0, 2]), 0))(X), [0, 0, 0.5])


@pytest.mark.parametrize("differentiate", [reverse, forward])
@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.where(x < 1, np.sqrt(x), 0),
        lambda x: np.where(x > 1, 0, np.sqrt(x) ** 2),
        lambda x: np.where(x > 1, np.sqrt(x), 0) + np.sqrt(x),
        lambda x: np.where(x > 1, np.sqrt(x), 2 * np.sqrt(x)),
    ],
)
def test_a_selected_nan_is_never_hidden(differentiate, f):
    assert not np.isfinite(differentiate(f)(X)[:2]).any()


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.where(x > 0, x, 0.01 * x),
        lambda x: np.where(x > 0, -x + 1, np.maximum(x, -1) / 2),
        lambda x: np.where(x > 0, y := np.tanh(x), -y),
        lambda x: np.exp(np.where(x > 0, x, 0)),
    ],
)
def test_needless_guards_are_left_out(f):
    assert guard_count(f, X) == 0


def test_a_region_has_one_guard_an_input_and_gets_no_second():
    graph = mask_branches(graph_of(lambda x: np.where(x > 0, x * np.log(x) / np.sqrt(x), 0), X))
    assert sum(node.op is ops.stop_gradient for node in graph.nodes) == 1
    assert len(mask_branches(graph).nodes) == len(graph.nodes)


def _piecewise(x, pieces):
    result = np.zeros(3)
    for k in range(pieces):
        result = np.where(x > k, np.log(x - k), result)
    return result


def _iterated(x, steps):
    for _ in range(steps):
        x = np.where(x > 0, np.sqrt(x), 0)
    return x


@pytest.mark.parametrize("f", [_piecewise, _iterated])
def test_long_chains_grow_linearly(f):
    graph = graph_of(lambda x: f(x, 1200), X)
    assert len(mask_branches(graph).nodes) < 4 * len(graph.nodes)


def test_many_pieces():
    assert_close(reverse(lambda x: _piecewise(x, 100))(np.array([-1.0, 3.0, 70.5])), [0, 1, 2])


def test_results_without_a_cotangent_need_no_lanes_and_keep_their_derivative():
    def f(x):
        logs = np.log(x)
        return np.where(x > 1, logs, 0).sum(), logs.sum()

    graph = mask_branches(graph_of(f, X), [True, False])
    assert_close(pulled_back(graph, 0, X), [0, 0, 0.25])
    assert_close(pulled_back(graph, 1, np.array([0.5, 2, 4])), [2, 0.5, 0.25])


def test_nested_graphs():
    branch = graph_of(lambda x: np.where(x > 0, np.sqrt(x), 0), X)
    builder = ops.Builder()
    operands = [builder.full((), 0, INT64), builder.input(Type(FLOAT64, (3,)))]
    graph = mask_branches(builder.finish(builder.apply(ops.cond, operands, {"graphs": (branch,)})))
    assert_close(pulled_back(graph, 0, X), [0, 0, 0.25])


def _random_program(seed):
    """A function of a square matrix, with branches that are often NaN and values that are widely shared."""
    rng = np.random.default_rng(seed)
    steps = [
        lambda a, b, c: np.where(a > 0, b, c),
        lambda a, b, c: np.where(a > 0, np.log(a), b),
        lambda a, b, c: np.where(b > 0.2, b, c),
        lambda a, b, c: np.sqrt(a),
        lambda a, b, c: np.sin(a) * b,
        lambda a, b, c: a - b.T,
        lambda a, b, c: a * np.sqrt(b[0]),
    ]
    plan = [(steps[rng.integers(len(steps))], rng.integers(-min(k + 1, 4), 0, 3)) for k in range(10)]

    def f(x):
        values = [x]
        for step, picks in plan:
            values.append(step(*(values[pick] for pick in picks)))
        return np.where(np.isfinite(values[-1]), values[-1], 0).sum()

    return f, rng.normal(size=(2, 2))


@pytest.mark.parametrize("seed", range(150))
@np.errstate(all="ignore")
def test_random_programs(seed):
    """Forward mode needs no guards, since it selects after multiplying. So it is an oracle for reverse mode."""
    f, x = _random_program(seed)
    graph = graph_of(f, x)
    verify(mask_branches(graph))
    primal, linear, _ = linearize(graph, [True])
    value, *residuals = interpret(primal, [x])
    want = [interpret(linear, [*residuals, unit])[0] for unit in np.eye(4).reshape(4, 2, 2)]
    got_value, got = tg.value_and_grad(f)(x)
    assert got_value == value
    if np.isfinite(want).all():
        np.testing.assert_allclose(got.ravel(), want, rtol=1e-9, atol=1e-12)
    else:
        assert not np.isfinite(got).all()
