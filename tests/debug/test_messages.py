import collections
import dataclasses
import inspect
import sys

import numpy as np
import pytest
import scipy.sparse

import tracegrad as tg
from tracegrad import ops
from tracegrad.ops import Builder, Copy
from tracegrad.passes.stabilize import stabilize

say, check = tg.debug.print, tg.debug.check
Point = collections.namedtuple("Point", "x y")
WAYS = {"compiled": tg.jit, "interpreted": tg.jit(mode="interpret"), "plain": lambda f: f}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


@pytest.fixture
def lines(capsys):
    return lambda: capsys.readouterr().out.splitlines()


def next_line():
    return inspect.currentframe().f_back.f_lineno + 1


@dataclasses.dataclass
class Hidden:
    w: object = dataclasses.field(repr=False)


@each_way
def test_formats(way, lines):
    def f(x, n, z):
        say("{} {!r} {:.2f} {:+.{}e}|{n:>3}|{n:x} {{}} {}", x, x, x, x[0], 1, "{text}", n=n)
        say("{0[w][1]} {0} {1:.1f} {2.shape}", {"w": x, "name": "a{", "none": None}, Point(x[0], [n]), x)
        say("{} {:.1f} {} {} {}", z, z[0], x > 1, x[:0], Hidden(n))
        say("no values, so {braces} stay")

    way(f)(np.array([0.5, 2]), np.int32(26), np.array([1 + 2j, complex(0, np.inf)], np.complex64))
    assert lines() == [
        "[0.5 2. ] array([0.5, 2. ]) [0.50 2.00] +5.0e-01| 26|1a {} {text}",
        "2.0 {'w': [0.5 2. ], 'name': 'a{', 'none': None} Point(x=0.5, y=[26.0]) (2,)",
        "[1. +2.j 0.+infj] 1.0+2.0j [False  True] [] Hidden(w=26)",
        "no values, so {braces} stay",
    ]


def test_every_kind_of_value(lines):
    count = tg.shared(np.int64(3))

    def f(half, matrix):
        count.set_value(count + 1)
        say("{:.1f} {} {}", half, count, matrix)

    tg.jit(f)(np.ones(2, "bfloat16"), scipy.sparse.csr_array(np.eye(2)))
    assert lines() == ["[1.0 1.0] 4 sparse(data=[1. 1.], indices=[0 1], indptr=[0 1 2])"]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: check(x > 0, x), TypeError, "format string"),
        (lambda x: say("x is", x), ValueError, "no field for value 0"),
        (lambda x: say("{} {}", x), IndexError, "at least 2 values, but has 1"),
        (lambda x: say("{y}", x=x), ValueError, "no value of that name"),
        (lambda x: say("{:d}", x), ValueError, "format code 'd'"),
        (lambda x: say("{!z}", x), ValueError, "conversion"),
        (lambda x: say("{}", tg.List([x])), tg.UnsupportedError, "tg.List"),
        (lambda x: check(x, "no"), TypeError, "not float64"),
        (lambda x: check("no", x), TypeError, "not str"),
    ],
)
def test_mistakes_show_while_tracing(call, error, words):
    with pytest.raises(error, match=f"{words}.*test_messages.py"):
        tg.jit(call).lower(np.ones(2))


@each_way
def test_order_in_loops_and_branches(way, lines):
    def step(total, i):
        say("before {}", i)
        total = total + np.arange(5.0).take(0) + tg.cond(i % 2 == 0, lambda: (say("even"), 1.0)[1], lambda: 0.0)
        check(i != 3, "{} is refused, at a total of {total:.1f}", i, total=total)
        say("after")
        return total, None

    f = way(lambda xs: tg.scan(step, 0.0, xs)[0])
    assert f(np.array([2, 1, 4])) == 2
    assert lines() == ["before 2", "even", "after", "before 1", "after", "before 4", "even", "after"]
    with pytest.raises(AssertionError, match=r"^3 is refused, at a total of 1.0 \(at .*test_messages.py"):
        f(np.array([2, 3, 4]))
    assert lines() == ["before 2", "even", "after", "before 3"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_order_around_checks_that_could_move(dynamic, lines):
    @tg.jit(dynamic=dynamic)
    def f(x, i, n):
        def step(_, total):
            say("first")
            total = total + x[i]
            say("second")
            check(n > 0, "n must be positive, not {}")
            say("third")
            return total

        say("start")
        return tg.fori_loop(0, 2, step, 0.0)

    with pytest.raises(IndexError):
        f(np.ones(3), 3, 1)
    assert lines() == ["start", "first"]
    with pytest.raises(AssertionError, match=r"positive, not \{\}"):
        f(np.ones(3), 0, 0)
    assert lines() == ["start", "first", "second"]


@each_way
def test_check_names_its_line(way):
    line = next_line()
    f = way(lambda x: check(x > 0, "negative"))
    f(np.ones(3)), f(np.ones(0))
    with pytest.raises(AssertionError, match=rf"^negative \(at .*test_messages.py:{line}\)$"):
        f(np.array([1.0, -1, 1]))


@pytest.mark.parametrize("values", [0, 1])
def test_a_failed_call_changes_nothing(values):
    w = tg.shared(np.ones(5000))

    @tg.jit
    def step(x, out):
        w.set_value(w + x)
        out += 1
        check(w.sum() < 20_000, "too large" + " {}" * values, *[x] * values)

    out = np.zeros(2)
    step(1.0, out), step(1.0, out)
    with pytest.raises(AssertionError):
        step(1.0, out)
    assert (w.get_value() == 3).all() and (out == 2).all()


def test_a_check_that_holds_calls_no_python():
    def step(total, x):
        check(x > 0, "{} at {}", x, total)
        return total + x, None

    f, xs, calls = tg.jit(lambda xs: tg.vmap(lambda row: tg.scan(step, 0.0, row)[0])(xs)), np.ones((2, 3)), []
    f(xs)
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code) if event == "call" else None)
    try:
        f(xs)
    finally:
        sys.setprofile(None)
    assert not calls


@each_way
def test_vmap(way, lines):
    def one(x):
        tg.cond(x > 1, lambda: say("large {}", x), lambda: check(x == 1, "never"))
        return tg.while_loop(lambda y: y < 4, lambda y: (say("{} has {}", x, y), y * 2)[1], x)

    assert way(tg.vmap(one))(np.array([1, 3, 5])).tolist() == [4, 6, 5]
    assert lines() == ["large 3", "large 5", "1 has 1", "1 has 2", "3 has 3"]


@each_way
def test_vmap_reports_the_instance_that_fails(way):
    def one(x, row, shared):
        check(x < row, "{} {} {}", x, row, shared)

    f = way(tg.vmap(tg.vmap(one, (0, None, None)), (None, 0, None)))
    with pytest.raises(AssertionError, match=r"^5 \[9 4\] \[0 1 2\] "):
        f(np.array([1, 5, 6]), np.array([[9, 9], [9, 4]]), np.arange(3))


def test_vmap_keeps_the_order_among_ragged_arrays(lines):
    def one(x):
        chosen = x[x > 0]
        say("{}", chosen)
        check(x[0] > 0, "first")
        return chosen.sum()

    with pytest.raises(AssertionError):
        tg.jit(tg.vmap(one))(np.array([[-1, 2], [3, 4]]))
    assert lines() == ["[2]"]


def _noisy(x):
    say("{}", x.sum())
    check(x > 0, "{}", x)
    return np.sin(x) * x


def _looped(x):
    return tg.fori_loop(0, 1, lambda _, y: _noisy(y), x)


def _branched(x):
    return tg.cond(x[0] > 0, _noisy, lambda y: y, x)


def _by_values(f):
    def gradient(x):
        return tg.gradients(f(x).sum(), x)

    return tg.jit(gradient)


DERIVATIVES = {
    "grad": lambda f: tg.grad(lambda x: f(x).sum()),
    "jit": lambda f: tg.jit(tg.grad(lambda x: f(x).sum())),
    "vjp": lambda f: lambda x: (lambda pull: (pull(x), pull(x * 0 + 1))[1][0])(tg.vjp(f, x)[1]),
    "jacfwd": lambda f: lambda x: tg.jacfwd(f)(x).sum(0),
    "jacrev": lambda f: lambda x: tg.jacrev(f)(x).sum(0),
    "gradients": _by_values,
}


@pytest.mark.parametrize("derivative", DERIVATIVES.values(), ids=DERIVATIVES)
@pytest.mark.parametrize("f", [_noisy, _looped, _branched, tg.checkpoint(_looped)])
def test_derivatives_print_once(derivative, f, lines):
    gradient = derivative(f)
    for x in np.arange(1.0, 5).reshape(2, 2):  # the second finds the first's plan
        np.testing.assert_allclose(gradient(x), np.cos(x) * x + np.sin(x))
        assert lines() == [str(x.sum())]
    with pytest.raises(AssertionError):
        gradient(np.array([1.0, -1]))


def test_second_order_prints_once(lines):
    x = np.array([1.0, 2])
    hessian = tg.hessian(lambda x: tg.checkpoint(_looped)(x).sum())(x)
    np.testing.assert_allclose(hessian, np.diag(2 * np.cos(x) - x * np.sin(x)))
    assert lines() == ["3.0"]


@each_way
def test_custom_rules(way, lines):
    @tg.custom_vjp
    def f(x):
        say("plain")
        return x * 2

    f.defvjp(lambda x: (say("forward {}", x) or x * 2, x), lambda x, g: (say("backward {}", g) or g * 2,))

    @tg.custom_jvp
    def g(x):
        return x * 3

    g.defjvp(lambda xs, ts: (say("rule {}", xs[0]) or xs[0] * 3, ts[0] * 3))
    assert way(tg.grad(lambda x: g(f(x))))(1.0) == 6
    assert lines() == ["forward 1.0", "rule 2.0", "backward 3.0"]
    way(f)(1.0)
    assert lines() == ["plain"]


def test_dynamic_sizes(lines):
    @tg.jit(dynamic=True)
    def f(x):
        say("{} of {}", x[x > 0], x.shape)
        check(x < 5, "{}", x[x >= 5])

    f(np.array([1, -1])), f(np.array([-1, -1, -1]))
    with pytest.raises(AssertionError, match=r"\[5 6\]"):
        f(np.array([5, 6, 0, 0]))
    assert lines() == ["[1] of (2,)", "[] of (3,)", "[5 6] of (4,)"]
    assert f.cache_info().compiles == 1


def _printing_everything(graph):
    copy = Copy(Builder())
    copy.inputs(graph.inputs)
    for node in graph.nodes:
        copy.node(node)
        copy.builder.apply(ops.print_line, [*map(copy.expr, node.outputs)], {"template": ""})
    return copy.builder.finish(map(copy.expr, graph.outputs))


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: np.log(1 + np.exp(x)),
        lambda x: np.log(np.exp(x).sum()),
        lambda x: np.log(np.exp(x) / np.exp(x).sum()),
        lambda x: np.log(1 - 1 / (1 + np.exp(-x))),
        lambda x: np.exp(x) - 1,
    ],
)
def test_printed_intermediates_do_not_stop_stabilisation(formula):
    graph = tg.jit(formula).lower(np.ones(3)).graph
    stable, printed = (stabilize(g).pruned(keep_effects=False) for g in (graph, _printing_everything(graph)))
    assert str(printed) == str(stable) != str(graph)


def test_a_message_is_no_compensation(lines):
    def f(x):
        u = 1 + x
        say("{}", u - 1)
        check(u - 1 >= 0, "negative")
        return np.log(u)

    assert tg.jit(f)(1e-20) == 1e-20


def test_printing_keeps_gradients_right_at_repeated_eigenvalues_and_in_masked_lanes(lines):
    def trace_of_exp(a):
        w, v = np.linalg.eigh(a)
        say("{} {}", w, v * 2)
        return ((v * np.exp(w)) @ v.T)[0, 1]

    def masked(x):
        y = np.sqrt(x)
        say("{}", y)
        return np.where(x > 0, y, 0).sum()

    np.testing.assert_allclose(tg.grad(trace_of_exp)(np.eye(2)).sum(), np.e)
    assert tg.grad(masked)(np.array([-1.0, 4])).tolist() == [0, 0.25]


@each_way
def test_other_spellings(way, capsys):
    def f(x):
        say(x)
        say(x[0], "of", {"x": x})
        say("{x}", x=x[1], ordered=True)
        say("{ordered}", ordered=False)
        check(ok=x > 0, message="not positive")
        check(x > 1)

    with pytest.raises(AssertionError, match="a check failed"):
        way(f)(np.array([1, 2]))
    assert capsys.readouterr().out.splitlines() == ["[1 2]", "1 of {'x': [1 2]}", "2", "False"]


@pytest.mark.parametrize("call", [lambda x: say(f"x = {x}"), lambda x: check(x > 0, f"{x} is negative")])
def test_an_f_string_has_no_values(call):
    with pytest.warns(RuntimeWarning, match="formatted while tracing") as caught:
        tg.jit(call).lower(np.ones(2))
    assert caught[0].filename == __file__
