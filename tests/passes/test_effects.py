"""An ordered effect happens once a call, whichever of the function's paths the call starts on."""

import contextlib
import io
from functools import partial

import numpy as np
import pytest

import tracegrad as tg
from tests.fuzz.generate import loops
from tracegrad import ops
from tracegrad.errors import GuardFailed
from tracegrad.ir import Effect, Type, interpret, verify
from tracegrad.ops import Builder, Copy
from tracegrad.passes.effects import guards_first, is_guard
from tracegrad.runtime.executable import compile_graph
from tracegrad.trace import current_trace, lift, wrap

say = tg.debug.print


def echo(x):
    """An ordered effect with a result."""

    def function(array):
        print("echo", array)
        return [np.zeros(())]

    params = {"function": function, "results": (Type(np.dtype(float)),)}
    return x + wrap(*current_trace().apply(ops.host_call, [lift(x)], params))


def flat(x, y, echo):
    say("a {}", x)
    z = x * 2 if x.sum() > 0 else -x
    say("b {}", z)
    return echo(z) + (1 if z.max() > y else 2)


def after_a_loop_that_prints(x, y, echo):
    def step(carry, row):
        say("step {}", row)
        return (carry[0] + row, carry[1] * 2), carry[0]

    (total, other), sums = tg.scan(step, (y * 0, y), x)
    return other if total + sums[-1] > 0 else -other


def in_a_loop(x, y, echo):
    def step(carry):
        say("step {}", carry)
        return carry[0] + 1, echo(carry[1]) * (2 if y > 3 else 3)

    return tg.while_loop(lambda carry: carry[0] < 2, step, (0, x))[1]


def in_a_branch(x, y, echo):
    z = echo(x)
    return tg.cond(x[0] > 0, lambda: z + (1 if y > 3 else 2), lambda: (say("other"), z)[1])


def in_a_checkpoint(x, y, echo):
    def inner(x):
        say("inner {}", x)
        return x * x if y > 3 else x

    return tg.grad(lambda x: tg.checkpoint(inner)(x).sum())(x)


def on_a_size(x, y, echo):
    say("a")
    chosen = x[x > 0]
    say("{}", chosen)
    return echo(y) * len(chosen) + (chosen + x[:1]).sum()


CALLS = [([1.0, 2], 1.0), ([-1.0, -2], 5.0), ([1.0, 2], 5.0), ([-1.0, -2], 1.0), ([1.0, -3], 3.5)]


@pytest.mark.parametrize("options", [{}, {"mode": "interpret"}, {"mode": "debug"}, {"dynamic": True}], ids=str)
@pytest.mark.parametrize("f", [flat, after_a_loop_that_prints, in_a_loop, in_a_branch, in_a_checkpoint, on_a_size])
def test_each_effect_happens_once(f, options, capsys):
    def traced(x, y):
        return f(x, y, echo)

    jitted = tg.jit(traced, **options)
    for x, y in CALLS * 2:
        result, printed = jitted(np.array(x), y), capsys.readouterr().out
        # With no `jit` there is no guard, and so no second start.
        expected = tg.jvp(lambda _, x=x, y=y: traced(wrap(lift(np.array(x))), wrap(lift(y))), (0.0,), (0.0,))[0]
        assert printed and printed == capsys.readouterr().out
        np.testing.assert_array_equal(result, expected)
    assert jitted.cache_info().traces > 1
    graph = jitted.lower(np.array(x), y).graph
    verify(graph)
    nodes = [node for node in graph.all_nodes() if not node.graphs]
    first = next(i for i, node in enumerate(nodes) if node.effect is Effect.ORDERED)
    assert any(map(is_guard, nodes[:first])) and not any(map(is_guard, nodes[first:]))


def test_what_a_guard_needs_is_computed_once():
    def f(x):
        say("start")
        y = np.tanh(x)
        return y if y.sum() > 0 else -y

    assert [node.op for node in tg.jit(f).lower(np.ones(2)).graph.nodes].count(ops.tanh) == 1


def test_a_later_check_stays_after_the_print(capsys):
    @tg.jit
    def f(x, i):
        say("start")
        y = x[i]
        return y if x[0] > 0 else -y

    f(np.ones(2), 0)
    with pytest.raises(IndexError):
        f(-np.ones(2), 2)
    assert capsys.readouterr().out.split() == ["start", "start"]


def test_python_cannot_ask_for_the_result_of_an_effect(capsys):
    with pytest.raises(tg.TracerError, match="comes from an operation with an effect"):
        tg.jit(lambda x: 1 if echo(x) > 0 else 2)(1.0)
    assert not capsys.readouterr().out


def test_a_guard_that_an_effect_decides_on_is_refused(capsys):
    def f(x):
        return tg.cond(echo(x) > 0, lambda: x if x > 3 else -x, lambda: x)

    with pytest.raises(tg.UnsupportedError, match=r"would happen twice.*test_effects.py"):
        tg.jit(f)(1.0)
    assert not capsys.readouterr().out


def _with_effects(graph, rng, kind):
    """With prints, and checks of one `kind` that sometimes fail, at random places at every depth."""
    builder = Builder()
    copy = Copy(builder)
    copy.inputs(graph.inputs)
    for node in graph.nodes:
        params = node.params_with(copy)
        if node.graphs:
            params = {**params, "graphs": tuple(_with_effects(inner, rng, kind) for inner in node.graphs)}
        copy.update(zip(node.outputs, builder.emit(node.op, [copy[x] for x in node.inputs], params), strict=True))
        label, draw = str(rng.integers(10**6)), rng.random()
        if draw < 0.1:
            builder.apply(ops.print_line, [], {"template": label})
        elif draw < 0.15 and node.outputs and node.outputs[-1].dtype == float:
            x = copy.expr(node.outputs[-1])
            ok = ops.sin(x.sum(range(x.ndim)) * 100 + 0.5) < 0.9
            if kind == "guard":
                ops.check(builder.size(0), ok, error=GuardFailed, message=label + " {}")
            else:
                builder.apply(ops.assertion, [ok, x][: rng.integers(1, 3)], {"template": label, "instances": 0})
    return builder.finish(map(copy.expr, graph.outputs))


def _events(run, arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            run(arguments)
            failed = None
        except AssertionError as error:
            failed = str(error).split()[0]
        except GuardFailed as error:
            failed = error.guard
    return printed.getvalue().split(), failed


@pytest.mark.parametrize("seed", range(5))
def test_compiled_programs_print_and_fail_in_order(seed):
    graph, arguments = loops(seed).traced()
    graph = _with_effects(graph, np.random.default_rng(seed), "assertion")
    (printed, failed), expected = (
        _events(compile_graph(graph), arguments),
        _events(partial(interpret, graph), arguments),
    )
    # Of two checks that both fail, with no print between them, either may raise.
    assert (printed, failed is None) == (expected[0], expected[1] is None)


@pytest.mark.parametrize("seed", range(5))
def test_a_guard_fails_before_anything_is_printed(seed):
    graph, arguments = loops(seed).traced()
    graph = _with_effects(graph, np.random.default_rng(seed), "guard")
    printed, failed = _events(partial(interpret, graph), arguments)
    verify(ahead := guards_first(graph))
    assert _events(partial(interpret, ahead), arguments) == (printed if failed is None else [], failed)
    assert _events(compile_graph(ahead), arguments)[0] == (printed if failed is None else [])
