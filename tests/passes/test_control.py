"""Each pass over loops and branches fires where it should, holds back where it must, and keeps the results."""

import numpy as np
import pytest

import tracegrad as tg
from tests.graphs import assert_agree, assert_compiles, built, normal, op_names, traced
from tracegrad import ops
from tracegrad.ir import interpret, verify
from tracegrad.ir.dtypes import INT64
from tracegrad.ops.loop import Layout, run_scan
from tracegrad.passes.control import driver
from tracegrad.passes.rewrite import Rules
from tracegrad.passes.simplify import RULES, decompose, simplify
from tracegrad.runtime.pipeline import optimize

A = np.array
ALL_BUT_PRODUCTS = Rules({**(RULES + decompose.RULES), ops.dot: []})


def restructured(f, *arrays, tolerance=0.0, make=traced):
    """The graph after these passes alone. It, and the compiled code, must give what the original gives."""
    graph = make(f, *arrays)
    result = driver.restructure(simplify(graph, ALL_BUT_PRODUCTS))
    verify(result)
    for name, skipped in driver.PASSES.items():
        assert any(map(skipped.concerns, result.all_nodes())) or skipped.run(result) is result, name
    assert_agree(interpret(result, arrays), interpret(graph, arrays), tolerance)
    assert_compiles(graph, arrays, tolerance or 1e-13)
    return result


def loops(graph):
    return [Layout(**node.params) for node in graph.nodes if node.op is ops.scan]


def ys_of(loop):
    return [y.shape for y in loop.outputs(loop.body.outputs)[1]]


def all_nodes(graph):
    return [found for node in graph.nodes for found in (node, *(x for g in node.graphs for x in all_nodes(g)))]


def all_names(graph):
    return [node.op.name for node in all_nodes(graph)]


def test_a_graph_without_control_flow_is_not_copied():
    graph = traced(lambda x: np.tanh(x @ x), normal(3, 3))
    assert driver.restructure(graph) is graph


def test_the_result_does_not_depend_on_the_number_of_steps():
    def names(steps):
        slope = tg.grad(lambda w, h: tg.scan(lambda h, _: (np.tanh(h * w), h), h, length=steps)[1][-1].sum())
        return all_names(optimize(traced(slope, normal(4), normal(4))))

    assert names(100) == names(10**12)


# Pruning


def test_unused_carries_go_even_if_they_feed_each_other_through_inner_control_flow():
    def f(x, xs, w):
        def step(state, row):
            kept, a, b = state
            a = tg.fori_loop(0, 3, lambda _, a: tg.cond(kept > 0, lambda: np.exp(a * w), lambda: b), a)
            return (np.sin(kept), b + row, a), a

        return tg.scan(step, (x, x, x), xs)[0][0]

    (loop,) = loops(restructured(f, A(0.5), normal(5), A(0.1)))
    assert len(loop.body.inputs) == 1 and op_names(loop.body) == ["sin"]


def test_duplicates_merge_and_known_ys_are_not_stored():
    def f(xs, w):
        def step(state, rows):
            h, same = state
            h = h * rows[0] + rows[1] * same
            return (h, same), (h, h, h.reshape(1, 3), np.broadcast_to(h, (2, 3)), rows[0], w)

        return tg.scan(step, (w, w), (xs, xs))

    (loop,) = loops(restructured(f, normal(5, 3), normal(3)))
    assert (loop.carries, loop.xs, len(loop.body.inputs), ys_of(loop)) == (1, 1, 3, [(3,)])


def test_a_y_that_is_an_x_is_cut_to_the_steps_that_ran():
    graph = restructured(lambda xs: tg.scan(lambda s, x: (s + x, x), 0.0, xs, until=lambda s: s > 2)[1], np.ones(9))
    assert ys_of(loops(graph)[0]) == []


def test_uniform_and_broadcast_xs_are_not_read_by_rows():
    def f(h, w):
        xs = np.ones((6, 3)), np.broadcast_to(w, (6, 3))
        return tg.scan(lambda h, x: (h * x[0] + x[1], None), h, xs)[0]

    (loop,) = loops(restructured(f, normal(3), normal(3, seed=1)))
    assert loop.xs == 0 and op_names(loop.body) == ["add"]


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("until", [None, lambda h: h.sum() > 0])
def test_short_loops_are_inlined(steps, until):
    def f(h, xs):
        return tg.scan(lambda h, x: (h * x, h + x), h, xs, until=until)

    assert not loops(restructured(f, normal(3), normal(steps, 3)))


@pytest.mark.parametrize("index", [-3, 1, 7])
def test_a_branch_with_a_constant_index_is_inlined(index):
    def f(x):
        graphs = tuple(built(op, A(0.0)) for op in (ops.sin, ops.cos, ops.exp))
        return x.builder.apply(ops.cond, [x.builder.size(index), x], {"graphs": graphs})

    assert op_names(restructured(f, A(0.5), make=built)) == [{-3: "sin", 1: "cos", 7: "exp"}[index]]


def test_a_single_branch_with_a_run_time_index_stays():
    def f(i, x):
        return x.builder.apply(ops.cond, [i, x], {"graphs": (built(lambda x: [ops.sin(x), x], A(0.0)),)})

    (node,) = restructured(f, A(0), A(0.5), make=built).nodes
    assert node.op is ops.cond and len(node.outputs) == 2


def test_branches_lose_unused_and_common_results():
    def f(x, y, z):
        first, _, same, again = tg.cond(x > 0, lambda: (x + 1, np.exp(y), z, x + 1), lambda: (-x, y, z, -x))
        return first, same, again

    (node,) = (node for node in restructured(f, A(1.0), A(2.0), A(3.0)).nodes if node.op is ops.cond)
    assert (len(node.inputs), len(node.outputs)) == (2, 1)


def test_an_ordered_effect_keeps_its_loop_and_what_it_reads():
    calls = []

    def step(builder, carries, xs, consts):
        for value in (carries[0], consts[0]):
            builder.apply(ops.host_call, [value], {"function": lambda x: calls.append(int(x)), "results": ()})
        return [carries[0] + 1]

    def f(x):
        run_scan(x.builder, step, [x], [], [x], 3)
        return x

    interpret(optimize(built(f, A(5))), [A(5)])
    assert calls == [5, 5, 6, 5, 7, 5]


# Hoisting


def test_invariants_leave_several_levels_and_views_stay():
    def f(h, w, n):
        def inner(_, h):
            return np.sin(h * np.exp(w[::-1]).T + w.T)

        return tg.fori_loop(0, n, lambda _, h: tg.fori_loop(0, 3, inner, h), h)

    graph = restructured(f, normal(3, 3), normal(3, 3, seed=1), A(2))
    (inner,) = loops(loops(graph)[0].body)
    assert "exp" in op_names(graph) and "transpose" not in op_names(graph)
    assert sorted(op_names(inner.body)) == ["add", "multiply", "sin", "transpose", "transpose"]


def test_outer_views_move_inside():
    def f(h, w):
        wide, turned = np.broadcast_to(w[0], (3, 3)), w.T
        return tg.cond(h[0, 0] > 0, lambda: h + wide, lambda: tg.fori_loop(0, 3, lambda _, h: h * turned, h))

    graph = restructured(f, -np.ones((3, 3)), normal(3, 3))
    assert not {"broadcast", "transpose"} & set(op_names(graph))


def test_a_check_is_hoisted_only_if_it_is_certain_to_run():
    def f(x, i, n):
        return tg.fori_loop(0, n, lambda _, s: s * x[i], 1.0)

    assert "gather" in op_names(restructured(lambda x, i: f(x, i, 4), normal(3), A(1)))
    assert "gather" not in op_names(restructured(f, normal(3), A(99), A(0)))
    restructured(
        lambda x, i: tg.fori_loop(0, 4, lambda _, s: tg.cond(s > 1, lambda: x[i], lambda: s), 1.0), A([1.0]), A(9)
    )


def test_a_loop_that_may_not_end_is_not_hoisted_past_zero_steps():
    def f(x, n):
        return tg.fori_loop(0, n, lambda _, s: s * tg.while_loop(lambda y: y < 9, lambda y: y * x, x), 1.0)

    assert len(loops(restructured(f, A(2.0), A(2)))) == 1


# Ends


READS = [
    lambda y: y[-1],
    lambda y: y[0],
    lambda y: y[-3:],
    lambda y: y[:2],
    lambda y: (y[-2, 1], y[1], y[-1]),
]


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("options", [{}, {"reverse": True}, {"until": lambda h: h[0] > 9}, {"length": True}])
def test_only_the_rows_that_are_read_are_kept(read, options):
    def f(h, xs, n):
        chosen = {"length": n} if "length" in options else options
        return [read(y) for y in tg.scan(lambda h, x: (h + x, (h + x, np.sin(h).reshape(3, 1))), h, xs, **chosen)[1]]

    graph = restructured(f, np.zeros(3), 1 + normal(20, 3) ** 2, A(2))
    assert ys_of(loops(graph)[0]) == []


def test_rows_that_are_read_backwards_are_kept():
    graph = restructured(lambda h: tg.scan(lambda h, _: (h + 1, h), h, length=20)[1][:-4:-2], normal(3))
    assert ys_of(loops(graph)[0]) == []


def test_the_last_row_of_no_steps_is_an_error():
    last = tg.jit(lambda h, n: tg.scan(lambda h, _: (h + 1, h), h, length=n)[1][-1])
    assert last(1.0, A(3)) == 3
    with pytest.raises(IndexError):
        last(1.0, A(0))


def test_a_row_that_is_chosen_at_run_time_needs_all():
    graph = restructured(lambda h, i: tg.scan(lambda h, _: (h + 1, h), h, length=20)[1][i], normal(3), A(4))
    assert ys_of(loops(graph)[0]) == [(3,)]


# Products


def lstm_loss(weights, xs, zero):
    wx, wh, b = weights

    def step(state, x):
        i, f, g, o = np.split(x @ wx.T + state[0] @ wh.T + b, 4, axis=1)
        c = tg.nn.sigmoid(f) * state[1] + tg.nn.sigmoid(i) * np.tanh(g)
        h = tg.nn.sigmoid(o) * np.tanh(c)
        return (h, c), h

    return (tg.scan(step, (zero, zero), xs)[1] ** 2).mean()


def test_an_lstm_has_one_product_a_step_and_copies_no_transpose():
    def f(wx, wh, b, xs, zero):
        return tg.grad(lstm_loss)((wx, wh, b), xs, zero)

    arrays = normal(64, 12), normal(64, 16), normal(64), normal(9, 4, 12), np.zeros((4, 16))
    restructured(f, *arrays, tolerance=1e-12)
    graph = optimize(traced(f, *arrays))
    assert [name for name in op_names(graph) if name in ("dot", "scan")] == ["dot", "scan", "scan", "dot", "dot"]
    assert [op_names(loop.body).count("dot") for loop in loops(graph)] == [1, 1]
    assert ys_of(loops(graph)[1]) == [(4, 64)]
    users = graph.users()
    for node in (node for node in graph.nodes if node.op is ops.transpose):
        assert {user.op for user in users[node.outputs[0]]} == {ops.dot} and node.outputs[0] not in graph.outputs


@pytest.mark.parametrize(
    "of_x", [lambda x, w: x @ w, lambda x, w: w.T @ np.tanh(x[::-1]), lambda x, w: np.tanh((2 * x) @ w) @ w]
)
@pytest.mark.parametrize("steps", [0, 5])
def test_products_of_xs_go_before_the_loop(of_x, steps):
    def f(h, xs, w, n):
        return tg.scan(lambda h, x: (np.sin(h + of_x(x, w)), None), h, xs, n, reverse=True)[0]

    (loop,) = loops(restructured(f, normal(6), normal(9, 6), normal(6, 6), A(steps), tolerance=1e-12))
    assert set(op_names(loop.body)) <= {"reshape", "add", "sin"}


def test_products_of_looked_up_rows_go_before_a_loop_unless_it_may_stop():
    def f(h, ids, table, w, until=None):
        return tg.scan(lambda h, i: (np.sin(h + table[i] @ w), None), h, ids, until=until)[0]

    h, table, w = normal(6), normal(4, 6), normal(6, 6)
    assert "dot" in op_names(restructured(f, h, A([1, 3, -1]), table, w, tolerance=1e-12))
    stopping = restructured(lambda *xs: f(*xs, lambda h: h[0] < 9), h, A([1, 99, 99]), table, w, tolerance=1e-12)
    assert "dot" not in op_names(stopping)


@pytest.mark.parametrize("until", [None, lambda h: h.sum() > 3])
def test_products_for_ys_go_after_the_loop(until):
    def f(h, xs, w, b):
        return tg.scan(lambda h, x: (h + x, (np.tanh(h @ w + b) * x[0]).sum()), h, xs, until=until)[1]

    (loop,) = loops(restructured(f, normal(6), normal(9, 6) ** 2, normal(6, 8), normal(8), tolerance=1e-12))
    assert "dot" not in op_names(loop.body)


@pytest.mark.parametrize("until", [None, lambda state: state[0].sum() > 30])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_summed_products_become_deep_ones(until, batch):
    def f(h, total, xs):
        def step(state, x):
            h, total = state
            return (h + x, total - (h.mT @ x + x.mT @ np.sin(h)).mT + 1), h

        return tg.scan(step, (h, total), xs, until=until)

    arrays = normal(*batch, 2, 6), normal(*batch, 6, 6), normal(9, *batch, 2, 6) ** 2
    (loop,) = loops(restructured(f, *arrays, tolerance=1e-12))
    assert "dot" not in op_names(loop.body) and len(ys_of(loop)) == 2


def test_a_total_that_the_loop_reads_keeps_its_product():
    def f(total, xs):
        return tg.scan(lambda total, x: (total + x.T @ x, total.sum()), total, xs)

    assert "dot" not in op_names(restructured(f, normal(6, 6), normal(9, 2, 6), tolerance=1e-12))


def test_a_long_loop_that_stores_nothing_is_not_made_to():
    def f(h, total, w):
        def step(state, _):
            h, total = state
            return (np.sin(h), total + h.T @ h), (h @ w).sum()

        return tg.scan(step, (h, total), length=10**6)

    arrays = normal(2, 64), normal(64, 64), normal(64, 64)
    graph = driver.restructure(simplify(traced(f, *arrays), ALL_BUT_PRODUCTS))
    assert "dot" not in op_names(graph) and ys_of(loops(graph)[0]) == [()]


def test_products_are_oriented_inside_loops():
    def f(h, w):
        return tg.fori_loop(0, 3, lambda _, h: np.tanh((h @ w).T), h)

    arrays = normal(16, 16), normal(16, 16, seed=1)
    restructured(f, *arrays, tolerance=1e-12)
    assert op_names(loops(optimize(traced(f, *arrays)))[0].body)[-2:] == ["dot", "tanh"]


# Accumulators


@pytest.mark.parametrize(
    "read",
    [
        lambda x, i, s: x[i, 0] * x[0, i] - x[i + 1, i],
        lambda x, i, s: x[:, i].sum() + x[2, 3],
        lambda x, i, s: x[i : i + 2, 1:].sum(),
        lambda x, i, s: tg.cond(s > 0, lambda: x[i, i] ** 2, lambda: s) + x[i, 1],
        lambda x, i, s: tg.fori_loop(0, 3, lambda j, s: tg.cond(j < i, lambda: s * x[i, j], lambda: s), s),
    ],
)
def test_the_gradient_of_reading_a_few_elements_touches_only_those(read):
    slope = tg.grad(lambda x: tg.fori_loop(0, 8, lambda i, s: np.sin(s + read(x, i, s)), 0.5))
    graph = restructured(slope, normal(11, 13), tolerance=1e-12)
    inside = all_nodes(loops(graph)[-1].body)
    whole = {node.op for node in inside if any(sorted(map(str, x.shape)) == ["11", "13"] for x in node.outputs)}
    assert ops.scatter_onto in whole and whole <= {ops.scatter_onto, ops.cond, ops.scan}


def test_half_floats_are_not_scattered_in_place():
    def step(builder, carries, xs, consts):
        return [carries[0] + ops.scatter_add(*xs, shape=(4,))]

    def f(total, updates, indices):
        return run_scan(total.builder, step, [total], [updates, indices], [], 3).carries

    arrays = np.full(4, 2048, np.float16), np.ones((3, 2), np.float16), np.zeros((3, 2), INT64)
    assert "scatter_onto" not in all_names(restructured(f, *arrays, make=built))


@pytest.mark.parametrize(
    "term, carried",
    [
        (lambda x: np.pad(x, (1, 7)) - np.pad(x, (5, 3)), [(2,), (2,)]),
        (lambda x: np.broadcast_to(x, (5, 2)).reshape(10), [(2,)]),
        (lambda x: np.pad(x, (1, 7)) + np.pad(x, (2, 6)), [(10,)]),  # splitting these would change the rounding
    ],
)
def test_the_value_behind_a_view_is_added_up_where_no_bit_changes(term, carried):
    graph = restructured(lambda xs: tg.scan(lambda s, x: (s + term(x), None), np.zeros(10), xs)[0], normal(30, 2))
    (loop,) = loops(graph)
    assert [x.shape for x in loop.inputs(loop.body.inputs)[0]] == carried
