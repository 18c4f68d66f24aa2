"""Scans and scatters, rewritten for threads that run in no order."""

import numpy as np
import pytest

import tracegrad as tg
from tests.graphs import assert_agree, built, normal
from tracegrad import ops
from tracegrad.ir import Type, interpret, verify
from tracegrad.loops.lower import lower
from tracegrad.loops.verifier import verify_program
from tracegrad.ops import Builder
from tracegrad.passes.for_gpu import for_gpu

SCATTERS = {
    "scatter": lambda base, *rest: ops.scatter(base, *rest, unique=False),
    "scatter_onto": ops.scatter_onto,
    "scatter_add": lambda base, *rest: ops.scatter_add(*rest, shape=base.shape),
}


def all_names(graph):
    return [name for node in graph.nodes for name in (node.op.name, *(n for g in node.graphs for n in all_names(g)))]


def rewritten(graph, arrays, deterministic=True):
    result = for_gpu(graph, deterministic)
    verify(result)
    verify_program(lower(result))
    assert_agree(interpret(result, arrays), interpret(graph, arrays), 1e-14)
    return result


def scatter_operands(whole, turns, indexed, dtype=np.float64):
    rng = np.random.default_rng(0)
    base, updates = (10 * normal(*shape) for shape in (whole, turns + whole[indexed:]))
    return [base.astype(dtype), updates.astype(dtype), *(rng.integers(0, n, turns) for n in whole[:indexed])]


@pytest.mark.parametrize("op", [ops.cumsum, ops.cumprod, ops.recurrence], ids=lambda op: op.name)
@pytest.mark.parametrize(
    ("shape", "axis", "parallel"),
    [
        ((33,), 0, True),
        ((32,), 0, False),
        ((9000, 33), 1, True),
        ((40, 100), 0, True),
        ((33, 8192), 0, False),
        ((4096, 33, 2), 1, True),
        ((0, 100), 1, False),
    ],
)
def test_scans_are_parallel_unless_a_thread_for_each_lane_will_do(op, shape, axis, parallel):
    arrays = [normal(*shape, seed=i) for i in range(1 + (op is ops.recurrence))]
    graph = built(lambda *xs: op(*xs, axis=axis, reverse=True), *arrays)
    assert all_names(rewritten(graph, arrays)) == ["parallel_scan" if parallel else op.name]


def test_half_floats_are_carried_in_float32():
    x = np.ones(5000, np.float16)
    graph = for_gpu(built(lambda x: ops.cumsum(x, axis=0, reverse=False), x), False)
    assert_agree(interpret(graph, [x]), [np.arange(1, 5001).astype(np.float16)])


@pytest.mark.parametrize("name", SCATTERS)
@pytest.mark.parametrize(
    ("whole", "turns", "indexed"), [((7,), (50,), 1), ((4, 5), (6, 10), 2), ((3, 4, 9), (20,), 2), ((2, 40), (3,), 1)]
)
def test_updates_that_collide_become_equal(name, whole, turns, indexed):
    arrays = scatter_operands(whole, turns, indexed)
    graph = rewritten(built(SCATTERS[name], *arrays), arrays)
    last = graph.nodes[-1]
    assert last.op is ops.scatter
    assert {"scatter_add", "scatter_onto"}.isdisjoint(all_names(graph))
    result, updates, *indices = interpret(
        type(graph)(graph.inputs, graph.nodes, [*last.outputs, *last.inputs[1:]]), arrays
    )
    np.testing.assert_array_equal(result[tuple(indices)], updates)


@pytest.mark.parametrize("name", SCATTERS)
@pytest.mark.parametrize("turns", [0, 1, 50])
def test_scatters_of_run_time_sizes(name, turns):
    builder = Builder()
    sizes = [builder.input(Type(np.dtype(np.int64))).value for _ in range(3)]
    arrays = scatter_operands((4, 3), (turns,), 2)
    shapes = [tuple(sizes[:2]), *[(sizes[2],)] * 3]
    operands = [builder.input(Type(array.dtype, shape)) for array, shape in zip(arrays, shapes, strict=True)]
    graph = builder.finish([SCATTERS[name](*operands)])
    assert rewritten(graph, [*map(np.array, (4, 3, turns)), *arrays]) is not graph


@pytest.mark.parametrize(
    ("name", "whole", "turns", "dtype", "deterministic"),
    [
        *((name, (5,), (32,), np.float64, True) for name in SCATTERS),
        *((name, (5, 100), (), np.float64, True) for name in SCATTERS),
        ("scatter_add", (5,), (100,), np.float64, False),
        ("scatter_onto", (5,), (100,), np.int32, True),
    ],
)
def test_what_is_tiny_or_needs_no_order_is_left_alone(name, whole, turns, dtype, deterministic):
    graph = built(SCATTERS[name], *scatter_operands(whole, turns, 1, dtype))
    assert for_gpu(graph, deterministic) is graph


@pytest.mark.parametrize("name", SCATTERS)
def test_indices_that_are_known_to_differ_are_left_alone(name):
    def graph(index):
        return built(lambda base, updates: SCATTERS[name](base, updates, index(base.builder)), normal(60), normal(50))

    for distinct in (graph(lambda b: b.iota(50)), graph(lambda b: b.constant(np.arange(55, 5, -1)))):
        assert for_gpu(distinct, True) is distinct
    for repeated in (graph(lambda b: b.constant(np.arange(50) % 49)), graph(lambda b: b.full((50,), 3, np.dtype(int)))):
        assert rewritten(repeated, [normal(60), normal(50)]) is not repeated


def test_nested_graphs_are_rewritten():
    def step(total, row):
        return tg.cond(row[0] > 0, lambda: np.cumsum(total + row), lambda: total), None

    x = normal(4, 50)
    graph = tg.jit(lambda x: tg.scan(step, x[0], x)[0]).lower(x).optimized
    assert "cumsum" in all_names(graph)
    assert "cumsum" not in all_names(rewritten(graph, [x]))
