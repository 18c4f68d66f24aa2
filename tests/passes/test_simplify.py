"""Each rule fires on its example, and keeps the example's values on awkward inputs."""

import itertools

import numpy as np
import pytest

from tests.graphs import assert_agree, built, normal, op_names
from tracegrad import ops
from tracegrad.ir import interpret, verify
from tracegrad.ir.dtypes import FLOAT32, FLOAT64, INT64
from tracegrad.passes.rewrite import Rules
from tracegrad.passes.simplify import algebra, decompose, layout, simplify

SPECIAL = [0.0, -0.0, 1.0, -2.5, np.inf, -np.inf, np.nan, 5e-324, 1e308]
AWKWARD = [np.reshape(column, (9, 9)) for column in zip(*itertools.product(SPECIAL, repeat=2), strict=True)]
CUBE = (4, 9, 9)

EXACT = {
    "add_negative_zero": lambda x, y: [x + -0.0, -0.0 + y, x + 0.0],
    "subtract_zero": lambda x, y: [x - 0.0, x - -0.0, 0.0 - x],
    "subtract_itself": lambda x, y: [(n := (x < y).astype(INT64)) - n, x - x],
    "equal_to_itself": lambda x, y: [ops.equal(n := (x < y).astype(INT64), n), ops.equal(x, x)],
    "and_true": lambda x, y: [(c := x < y) & c.full_like(True), c.full_like(True) & c, c & c.full_like(False)],
    "check_that_holds": lambda x, y: ops.check(
        (x < y).astype(INT64), (x < y).full_like(True), error=ValueError, message=""
    ),
    "add_negated": lambda x, y: [x + -y, -x + y],
    "subtract_negated": lambda x, y: x - -y,
    "double_negation": lambda x, y: ops.negative(-x),
    "multiply_by_one": lambda x, y: [x * 1, -1 * y, x * 0],
    "divide_by_power_of_two": lambda x, y: [x / 4, x / -0.5, x / 3, x / 0.0, x / 5e-324],
    "select_known": lambda x, y: [ops.select(x < y, x, x), ops.select((x < y).full_like(False), x, y)],
    "select_again": lambda x, y: ops.select(c := x < y, ops.select(c, x, 1), ops.select(c, 2, y)),
    "convert_back": lambda x, y: [(z := x.astype(FLOAT32)).astype(FLOAT64).astype(FLOAT32), z.astype(FLOAT64)],
    "reshape_once": lambda x, y: x.reshape([81]).reshape([3, 27]),
    "transpose_once": lambda x, y: x.reshape([3, 9, 3]).transpose([1, 2, 0]).transpose([0, 2, 1]),
    "transpose_unit_axes": lambda x, y: x.reshape([9, 1, 9]).transpose([1, 0, 2]),
    "transpose_before_broadcast": lambda x, y: x.broadcast_to(CUBE).transpose([2, 0, 1]),
    "broadcast_once": lambda x, y: x.expand((9, 2, 9), [1]).expand((3, 9, 2, 5, 9), [0, 3]),
    "broadcast_unit_axes": lambda x, y: x.expand((9, 1, 9), [1]),
    "reshape_repeated_scalar": lambda x, y: ops.reduce_max(x, axes=(0, 1)).broadcast_to((2, 3)).reshape([6]),
    "whole_window": lambda x, y: [ops.slice_axis(x, 0, 0, 9), ops.slice_axis(x, 0, 8, 9, -1)],
    "update_all_or_nothing": lambda x, y: [
        ops.update(x, ops.slice_axis(y, 0, 0, rows), starts=(0, 0), steps=(1, 1)) for rows in (0, 4, 9)
    ],
    "concatenate_one": lambda x, y: ops.join([x], 0),
    "reduction_before_broadcast": lambda x, y: ops.reduce_max(x.expand((2, 9, 3, 9, 4), [0, 2, 4]), axes=(2, 3)),
    "elementwise_before_broadcast": lambda x, y: x.expand((4, 9, 9, 2), [0, 3]) * y.expand((4, 9, 9, 2), [0, 3]) + 1,
}
APPROXIMATE = {
    "add_any_zero": lambda x, y: x + 0.0,
    "cancel_factor": lambda x, y: x * y / x,
    "cancel_term": lambda x, y: x + y - y,
    "invert_repeated_divisor": lambda x, y: x / 3 / ops.reduce_max(y, axes=(0,)),
    "contract_sum": lambda x, y: [x * y + x, x + y * y],
    "contract_difference": lambda x, y: [x * y - x, x - y * y],
}


def named(table):
    return {rule.__name__ for rules in table.values() for rule in rules}


def only(name, table):
    return Rules({op: [rule for rule in rules if rule.__name__ == name] for op, rules in table.items()})


def rewritten(name, example, table):
    graph = built(example, *AWKWARD)
    result = simplify(graph, only(name, table))
    verify(result)
    assert str(result) != str(simplify(graph, Rules()))
    return graph, result


def test_every_rule_has_an_example():
    assert set(EXACT) == named(algebra.EXACT + layout.RULES)
    assert set(APPROXIMATE) == named(algebra.FAST + algebra.CONTRACTION)


@pytest.mark.parametrize("name", EXACT)
def test_exact_rules(name):
    graph, result = rewritten(name, EXACT[name], algebra.EXACT + layout.RULES)
    for arrays in (AWKWARD, *([normal(9, 9, seed=seed), normal(9, 9, seed=seed + 9)] for seed in range(3))):
        got, want = interpret(result, arrays), interpret(graph, arrays)
        assert_agree(got, want)
        assert_agree([np.signbit(x) & (x == 0) for x in got], [np.signbit(x) & (x == 0) for x in want])


@pytest.mark.parametrize("name", APPROXIMATE)
def test_fastmath_rules(name):
    graph, result = rewritten(name, APPROXIMATE[name], algebra.FAST + algebra.CONTRACTION)
    arrays = [normal(9, 9), normal(9, 9, seed=1)]
    assert_agree(interpret(result, arrays), interpret(graph, arrays), 1e-14)
    assert str(simplify(graph)) == str(simplify(graph, Rules()))


def test_common_subexpressions_merge():
    assert op_names(simplify(built(lambda x: ops.exp(ops.sin(x)) * ops.exp(ops.sin(x)), np.ones(3)))) == [
        "sin",
        "exp",
        "multiply",
    ]


def test_constants_fold_but_never_grow():
    def f(x):
        table = x.builder.constant(np.arange(1000.0))
        return [x * (table * 2 + 1).sum([0]), table.broadcast_to((1000, 1000)), x.builder.full((10**9,), 2, INT64) * 3]

    graph = simplify(built(f, np.array(1.0)))
    assert op_names(graph) == ["multiply", "broadcast"]
    assert interpret(graph, [np.array(1.0)])[0] == 1000**2


@pytest.mark.parametrize(("index", "remaining"), [(2, []), (3, ["check"])])
def test_a_constant_check_folds_only_if_it_passes(index, remaining):
    def f(x):
        i = x.builder.size(index)
        return ops.check(i, i < 3, error=IndexError, message="")

    assert op_names(simplify(built(f, np.ones(1)))) == remaining


@pytest.mark.parametrize(
    ("shapes", "dtype", "stays"),
    [
        ([(40, 40), (40, 40)], "float32", True),
        ([(40, 40), (40, 40)], "float16", True),
        ([(40, 40), (40, 40)], "int8", False),
        ([(40, 40), (40, 40)], "bool", False),
        ([(400, 40), (40, 1)], "float64", False),
        ([(50, 3, 3), (50, 3, 3)], "float64", False),
        ([(40, 0), (0, 40)], "float64", False),
    ],
)
def test_which_products_become_loops(shapes, dtype, stays):
    arrays = [(normal(*shape) > 1).astype(dtype) for shape in shapes]
    graph = simplify(built(ops.dot, *arrays), decompose.RULES)
    assert ("dot" in op_names(graph)) == stays
    assert_agree(interpret(graph, arrays), [arrays[0] @ arrays[1]])
