"""The shape of batched graphs: what stays shared, what becomes a loop, and what the loop holds."""

import numpy as np
import pytest

import tracegrad as tg
from tests.graphs import assert_agree, built, normal, op_names
from tracegrad import ops
from tracegrad.ir import Type, Value, interpret, verify
from tracegrad.ir.dtypes import INT64
from tracegrad.passes.batch import batch


def traced(function, *args):
    graph = tg.jit(function).lower(*args).graph
    verify(graph)
    return graph


def test_outputs_stay_shared_unless_forced():
    x, w = normal(4, 3), normal(3, seed=1)
    graph = built(lambda x, w: [x * w, ops.exp(w), ops.sin(w)], x[0], w)
    result, flags = batch(graph, [True, False], 4, [False, True])
    verify(result)
    assert flags == [True, True, False]
    assert_agree(interpret(result, [x, w]), [x * w, np.tile(np.exp(w), (4, 1)), np.sin(w)])


def test_a_run_time_size_is_the_last_input():
    x, w = normal(5, 3), normal(3, seed=1)
    result, _ = batch(built(lambda x, w: (x * w).sum([0]), x[0], w), [True, False], Value(Type(INT64)))
    verify(result)
    assert_agree(interpret(result, [x, w, np.array(5)]), [x @ w], 1e-14)


def test_a_primitive_with_no_rule_runs_in_a_loop(monkeypatch):
    monkeypatch.setattr(ops.cumsum, "batch", None)
    x = normal(4, 3)
    result, _ = batch(built(lambda x: ops.sin(ops.cumsum(-x, axis=0, reverse=False)), x[0]), [True], 4)
    assert op_names(result) == ["negative", "scan", "sin"]
    assert_agree(interpret(result, [x]), [np.sin(np.cumsum(-x, 1))])


@pytest.mark.parametrize("product", [lambda x, w: x @ w, lambda x, w: w.T @ x.T, lambda x, w: w.T @ x[0]])
def test_a_product_with_shared_weights_is_one_matrix_product(product):
    x, w = normal(7, 2, 3), normal(3, 5, seed=1)
    graph = traced(tg.vmap(product, (0, None)), x, w)
    assert [len(node.outputs[0].shape) for node in graph.nodes if node.op is ops.dot] == [2]
    assert "broadcast" not in op_names(graph)
    assert_agree(interpret(graph, [x, w]), [np.stack([product(row, w) for row in x])], 1e-14)


def test_a_scan_batches_its_body_and_only_the_carries_that_need_it():
    def f(x):
        return tg.scan(lambda c, _: ((c[0] + 1, c[2], c[2] * x), None), (0.0, 1.0, 1.0), length=3)[0]

    (loop,) = [node for node in traced(tg.vmap(f), normal(4)).nodes if node.op is ops.scan]
    assert loop.params["shape"] == (3,)
    assert [value.shape for value in loop.outputs] == [(), (4,), (4,)]


@pytest.mark.parametrize(
    ("branch", "width", "loops"),
    [
        (np.sin, 2, False),
        (np.sin, 1000, True),
        (lambda x: x * x[x[0].astype(int)], 2, True),
        (lambda x: tg.while_loop(lambda y: y[0] < 9, lambda y: y * x, x), 2, True),
    ],
)
def test_only_cheap_and_harmless_branches_all_run(branch, width, loops):
    graph = traced(tg.vmap(lambda x: tg.cond(x[0] > 1, branch, np.negative, x)), normal(3, width))
    assert ("scan" in op_names(graph)) == loops


@pytest.mark.parametrize(("count", "width", "together"), [(64, 2, True), (3, 2, False), (64, 1000, False)])
def test_only_many_cheap_loops_take_their_steps_together(count, width, together):
    graph = traced(tg.vmap(lambda x: tg.while_loop(lambda y: y[0] < 9, np.exp, x)), normal(count, width))
    (outer,) = [node for node in graph.nodes if node.op is ops.scan]
    assert (outer.params["shape"][0] < count) == together


def test_a_ragged_region_leaves_out_the_work_around_it():
    def f(x, w):
        return np.tanh(tg.while_loop(lambda y: y < 9, lambda y: y * y, np.cosh(x) * np.exp(w)))

    graph = traced(tg.vmap(tg.grad(f), (0, None)), np.array([1.0, 2.0]), np.array(0.5))
    (loop,) = [node for node in graph.nodes if node.op is ops.scan]
    assert {"cosh", "sinh", "exp"} <= set(op_names(graph))
    assert op_names(loop.graphs[0]).count("scan") == 2
