"""`vmap` against Python loops: its arguments, control flow, state and nesting, interpreted and compiled."""

import numpy as np
import pytest

import tracegrad as tg
from tests.graphs import normal
from tests.numpy.compare import assert_same
from tracegrad import ops
from tracegrad.trace import Cell, assign, current_trace, lift, wrap


@pytest.fixture(params=["eager", "compile"])
def run(request):
    return (lambda f, **_: f) if request.param == "eager" else (lambda f, **options: tg.jit(f, **options))


def looped(f, *arrays):
    return tg.tree.map(lambda *ys: np.stack(ys), *(f(*row) for row in zip(*arrays, strict=True)))


# Arguments and results


def test_axes_may_be_negative_none_or_trees(run):
    def f(p, scale, name, *, shift):
        return {"y": p["x"] * p["w"][0] + p["w"][1] + shift, "s": (scale * 2, name), "one": 1.5}

    x, w, shift = normal(3, 4), (normal(3, seed=1), normal(3, seed=2)), normal(4, seed=3)
    mapped = tg.vmap(f, [{"x": -1, "w": None}, None, 0], {"y": -1, "s": None, "one": 0})
    got = run(mapped)({"w": w, "x": x}, np.float32(3), "label", shift=shift)
    assert got["s"] == (6, "label")
    assert_same([got["y"], got["one"]], [x * w[0][:, None] + w[1][:, None] + shift, np.full(4, 1.5)])


def test_a_shared_array_can_be_indexed_and_branched_on():
    table, ids = normal(5, 2), np.array([4, -1, 0])
    assert_same(tg.vmap(lambda t, i: t[i] if t.sum() < 99 else 0 * t[i], (None, 0))(table, ids), table[ids])


def test_nested_maps_make_an_outer_product(run):
    x, y = normal(3, 2), normal(4, 2, seed=1)
    assert_same(run(tg.vmap(tg.vmap(np.dot, (None, 0)), (0, None), 1))(x, y), y @ x.T)
    assert_same(run(tg.vmap(lambda a: tg.vmap(tg.jit(lambda b: a @ b))(wrap(lift(y)))))(x), x @ y.T)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: tg.vmap(np.add)(np.ones(2), np.ones(3)),
            ValueError,
            r"args\[1\] has 3 instances, but args\[0\] has 2",
        ),
        (lambda: tg.vmap(np.add)(np.ones(2), 1.0), ValueError, r"in_axes is 0 for args\[1\], which is f64\[\]"),
        (lambda: tg.vmap(np.sin, -2)(np.ones(2)), ValueError, "in_axes is -2"),
        (lambda: tg.vmap(np.sin, (0, 0))(np.ones(2)), ValueError, "does not match the positional arguments"),
        (lambda: tg.vmap(np.sin, None)(np.ones(2)), ValueError, "at least one array"),
        (lambda: tg.vmap(np.sin, 0, None)(np.ones(2)), ValueError, "out_axes is None for result"),
        (lambda: tg.vmap(np.sin, 0, 1)(np.ones(2)), ValueError, "out_axes is 1"),
        (lambda: tg.vmap(np.sin, "rows"), TypeError, "ints and None"),
        (lambda: tg.vmap(lambda x: x if x > 0 else -x)(np.ones(2)), tg.TracerError, "tg.cond"),
        (lambda: tg.vmap(lambda x, i: x[i])(np.ones((2, 3)), np.array([0, 7])), IndexError, "7"),
        (lambda: tg.vmap(lambda n: powers(2.0, n))(np.array([1, 2])), tg.UnsupportedError, "cannot be stacked"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message) as raised:
        call()
    assert "test_vmap.py" in str(raised.value)


def test_formulas_are_stabilised_inside_and_across_the_map(run):
    x = np.array([-800.0, 800.0])
    assert_same(run(tg.vmap(lambda x: np.log(1 + np.exp(x))))(x), np.array([0, 800.0]))
    assert_same(run(tg.grad(lambda x: np.log(tg.vmap(lambda x: 1 + np.exp(x))(x)).sum()))(x), np.array([0, 1.0]))

    def in_a_ragged_region(x, n):
        return np.log(1 + np.exp(x + 0 * powers(1.0, n).sum()))

    assert_same(run(tg.vmap(in_a_ragged_region))(x, np.array([1, 2])), np.array([0, 800.0]))


# Control flow


def powers(x, n):
    return tg.scan(lambda c, _: (c * x, c), 1.0, length=n)[1]


def grow(x):
    return tg.while_loop(lambda y: y < 10, lambda y: y * x, x)


def nested_whiles(x, while_loop=tg.while_loop):
    def step(y):
        return y + np.log(while_loop(lambda z: z < 3 * y, lambda z: z * x + 0.1, x))

    return while_loop(lambda y: y < 5, step, x)


def python_while(cond, body, state):
    while cond(state):
        state = body(state)
    return state


@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, None), (None, None, 0), (0, 0, 0)])
@pytest.mark.parametrize("reverse", [False, True])
def test_scan_and_its_gradient(run, axes, reverse):
    def cost(h, xs, w):
        h, ys = tg.scan(lambda h, x: (np.tanh(h @ w + x), h * x), h, xs, reverse=reverse)
        return h.sum() + (ys[:3] ** 2).sum()

    f = tg.value_and_grad(cost, (0, 1, 2))
    full = [normal(3, 2), normal(3, 4, 2, seed=1), normal(3, 2, 2, seed=2)]
    args = [x if axis == 0 else x[0] for x, axis in zip(full, axes, strict=True)]
    rows = [x if axis == 0 else [x[0]] * 3 for x, axis in zip(full, axes, strict=True)]
    assert_same(run(tg.vmap(f, axes))(*args), looped(f, *rows))


def test_a_scan_that_all_instances_leave_together_keeps_its_ys(run):
    def f(x):
        return tg.scan(lambda c, _: ((c[0] + 1, c[1] * x), c[1]), (0, x), length=9, until=lambda c: c[0] == 3)[1]

    x = normal(2)
    assert_same(run(tg.vmap(f))(x), x[:, None] ** [1, 2, 3])
    assert_same(run(tg.grad(lambda x: tg.vmap(f)(x).sum()))(x), 1 + 2 * x + 3 * x**2)


def test_each_instance_takes_its_own_number_of_steps(run):
    x, n = np.array([2.0, 3.0, 11.0]), np.array([3, 0, 2])
    assert_same(run(tg.vmap(tg.value_and_grad(grow)))(x), (np.array([16, 27, 11.0]), np.array([32, 27, 1.0])))
    assert_same(
        run(tg.vmap(lambda x, n: tg.fori_loop(0, n, lambda i, y: y * x + i, 1.0)))(x, n), np.array([12, 1, 122.0])
    )
    sums = tg.vmap(lambda x, n: np.log(powers(x, n)).sum())
    assert_same(run(sums)(x, n), np.log([8, 1, 11]))
    assert_same(run(tg.grad(lambda x, n: sums(x, n).sum()))(x, n), np.array([3, 0, 1]) / x)


def test_many_small_loops_run_in_groups(run):
    """More instances than a group, and no multiple of it. Finished ones would make NaN, in every derivative too."""

    def shrink(x, w, while_loop=tg.while_loop):
        return while_loop(lambda y: y > 0.5, lambda y: np.stack([w, w]) @ np.log(np.stack([y, y])) / 2, x)

    def plain(x, w):
        return np.array([shrink(a, w, python_while) for a in x])

    def cost(w, x):
        return tg.vmap(shrink, (0, None))(x, w).sum()

    x, w, step = np.append(np.geomspace(0.6, 900, 43), [0, -1]), 1.1, 1e-5
    value, first, second = run(lambda w, x: (cost(w, x), tg.grad(cost)(w, x), tg.grad(tg.grad(cost))(w, x)))(w, x)
    below, at, above = (plain(x, w + shift).sum() for shift in (-step, 0, step))
    np.testing.assert_allclose([value, first], [at, (above - below) / (2 * step)], rtol=1e-7)
    np.testing.assert_allclose(second, (above - 2 * at + below) / step**2, rtol=1e-4)
    assert_same(
        run(tg.vmap(tg.vmap(shrink, (0, None)), (None, 0)))(x, np.array([1, w])), np.stack([plain(x, 1), plain(x, w)])
    )


def test_groups_keep_each_instance_within_its_own_length(run):
    def f(x, n):
        until = tg.scan(lambda c, _: (c * x, None), np.ones(2), length=n, until=lambda c: c[0] > 9)[0]
        return until, tg.fori_loop(0, n, lambda i, total: total + i, 0)

    x, n = np.linspace(1, 4, 40), np.arange(40) % 7
    assert_same(run(tg.vmap(f))(x, n), looped(f, x, n))


def total(f):
    return lambda x: f(x).sum()


SECOND_DERIVATIVES = {
    "vmap grad grad": tg.vmap(tg.grad(tg.grad(nested_whiles))),
    "grad vmap grad": tg.grad(total(tg.vmap(tg.grad(nested_whiles)))),
    "grad grad vmap": tg.grad(total(tg.grad(total(tg.vmap(nested_whiles))))),
    "jvp vmap grad": lambda x: tg.jvp(tg.vmap(tg.grad(nested_whiles)), (x,), (np.ones(3),))[1],
    "vmap hessian": tg.vmap(tg.hessian(nested_whiles)),
    "hessian vmap": lambda x: np.diag(tg.hessian(total(tg.vmap(nested_whiles)))(x)),
}


@pytest.mark.parametrize("name", SECOND_DERIVATIVES)
def test_nested_whiles_at_second_order(run, name):
    def plain(x):
        return nested_whiles(x, python_while)

    x, step = np.array([1.5, 2.4, 6.0]), 1e-4
    want = [(plain(a + step) - 2 * plain(a) + plain(a - step)) / step**2 for a in x]
    np.testing.assert_allclose(run(SECOND_DERIVATIVES[name])(x), want, rtol=1e-5, atol=1e-6)


def test_a_finished_loop_and_an_unselected_branch_never_raise(run):
    table = np.array([1, 2, -1])

    def walk(table, i):
        return tg.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] + table[s[0]]), (i, 0))[1]

    def look_up(table, i):
        return tg.cond(i < 3, lambda: table[i], lambda: -9)

    starts = np.array([0, 2, 99])
    assert_same(run(tg.vmap(walk, (None, 0)))(table, starts), np.array([2, -1, 0]))
    assert_same(run(tg.vmap(look_up, (None, 0)))(table, starts), np.array([1, -1, -9]))


def test_a_check_counts_only_for_the_instances_that_reach_it(run):
    """Python's integers refuse to divide by zero, which the next step of a finished instance would."""

    def f(low, high):
        return tg.fori_loop(low, high, lambda i, total: total + 100 // (10 - i), 0)

    low, high = np.arange(40) % 10, np.full(40, 10)
    assert "i64[32]" in str(tg.jit(tg.vmap(f)).lower(low, high).graph)
    assert_same(run(tg.vmap(f))(low, high), np.array([sum(100 // (10 - i) for i in range(n, 10)) for n in low]))
    with pytest.raises(ZeroDivisionError):
        run(tg.vmap(f))(low, high + (low == 7))


def test_an_unselected_branch_takes_no_negative_power(run):
    f = tg.vmap(lambda n: tg.cond(n >= 0, lambda: 2**n, lambda: n))
    assert_same(run(f)(np.array([3, -1, 0])), np.array([8, -1, 1]))


@pytest.mark.parametrize("width", [1, 300], ids=["all branches run", "one branch runs"])
def test_an_unselected_branch_adds_nothing_to_any_derivative(run, width):
    def f(x, w):
        return tg.cond(x[0] > 0, lambda: np.sqrt(x * w) @ np.full(width, 1 / width), lambda: (x * w).mean())

    def cost(w, x):
        return tg.vmap(f, (0, None))(x, w).sum()

    x = np.array([[4.0], [0.0], [-3.0]]).repeat(width, 1)
    first, second, by_x = run(lambda w, x: (tg.grad(cost)(w, x), tg.hessian(cost)(w, x), tg.grad(cost, 1)(w, x)))(
        1.0, x
    )
    assert_same([first, second, by_x.sum(1)], [np.float64(-2), np.float64(-0.5), np.array([0.25, 1, 1])])


def test_switch_with_own_and_shared_indices(run):
    def f(i, x, w):
        return tg.switch(i, [lambda: (x, w), lambda: (w, w * 2), lambda: (x * w, -w)])

    i, x, w = np.array([-4, 1, 2, 7]), normal(4), np.float64(3)
    assert_same(run(tg.vmap(f, (0, 0, None)))(i, x, w), looped(lambda i, x: f(i, x, w), i, x))
    assert_same(run(tg.vmap(f, (None, 0, None), (0, None)))(np.array(1), x, w), (np.full(4, w), w * 2))


# Sizes


def recurrent(x, w):
    h, _ = tg.scan(lambda h, _: (tg.cond(w[0, 0] > 0, np.sin, np.cos, h @ w), None), x, length=2)
    return grow(2 + h[np.argmax(x)] ** 2) + tg.cond(x[0] > 0, np.sum, np.max, x)


@pytest.mark.parametrize("count", [0, 3])
def test_a_run_time_number_of_instances(run, count):
    def cost(x, w, n):
        rows = tg.scan(lambda _, row: (None, row), None, x, length=n)[1]
        return tg.vmap(recurrent, (0, None))(rows, w).sum()

    x, w = normal(4, 2), normal(2, 2, seed=1)
    want = tg.value_and_grad(lambda x, w: sum((recurrent(x[i], w) for i in range(count)), 0.0), (0, 1))(x, w)
    assert_same(run(tg.value_and_grad(cost, (0, 1)))(x, w, np.array(count)), want)


def test_run_time_sizes_must_agree(run):
    f = run(lambda m, n: tg.vmap(lambda a, b, c: a + b + c)(powers(2.0, m), powers(3.0, n), np.ones(2)))
    assert_same(f(np.array(2), np.array(2)), np.array([3, 6.0]))
    with pytest.raises(ValueError, match=r"args\[1\] has 3 instances"):
        f(np.array(2), np.array(3))


def test_no_instances(run):
    got = run(tg.vmap(tg.grad(recurrent, (0, 1)), (0, None)))(np.ones((0, 2)), normal(2, 2))
    assert_same(got, (np.ones((0, 2)), np.ones((0, 2, 2))))


# State and effects


class Counter(Cell):
    """Gives each instance its own number."""

    def fork(self, count):
        start = lift(self)
        assign(self, wrap(start + start.builder.size(count)))
        return wrap(start + start.builder.iota(count))


def bump(cell, step):
    assign(cell, wrap(lift(cell)) + step)
    return wrap(lift(cell))


def test_a_write_that_the_instances_share_happens_once():
    cell = Cell(np.array(1.0))
    assert_same(tg.vmap(lambda x: x * bump(cell, 2))(np.arange(3.0)), np.array([0, 3, 6.0]))
    with pytest.raises(tg.UnsupportedError, match="different values to one shared variable"):
        tg.vmap(lambda x: bump(cell, x))(np.arange(3.0))
    assert cell.array == 3


def test_each_instance_has_its_own_fork_of_a_cell():
    cell = Counter(np.array(10))
    assert_same(tg.vmap(lambda x: bump(cell, x))(np.array([100, 200])), np.array([110, 211]))
    assert cell.array == 12


def test_ordered_effects_run_for_each_instance_that_reaches_them(run):
    seen = []

    def report(x):
        current_trace().apply(ops.host_call, [lift(x)], {"function": lambda x: seen.append(int(x)), "results": ()})
        return x

    def f(x):
        return report(tg.cond(x > 1, lambda: report(-x), lambda: x) * 10)

    run(tg.vmap(f))(np.array([1, 2, 3]))
    assert seen == [-2, -3, 10, -20, -30]
