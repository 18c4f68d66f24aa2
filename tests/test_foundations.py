"""Effects, nested graphs, run-time sizes and the calling convention: each compiled and differentiated."""

import numpy as np
import pytest

import tracegrad as tg
from tests.graphs import assert_agree, assert_compiles, built, normal, op_names, traced
from tracegrad import ops
from tracegrad.codegen_cpu import machine
from tracegrad.codegen_cpu.generate import generate
from tracegrad.ir import Effect, Type, interpret, verify
from tracegrad.ir.dtypes import FLOAT32, FLOAT64, INT64
from tracegrad.ops import Builder
from tracegrad.passes.differentiate.linearize import linearize
from tracegrad.passes.differentiate.transpose import transpose
from tracegrad.runtime.executable import compile_graph
from tracegrad.runtime.pipeline import optimize
from tracegrad.trace import lift, wrap


def with_gradient(graph, active):
    """The graph of a scalar and of its gradients by the `active` inputs."""
    primal, linear, residuals = linearize(graph, active)
    backward = transpose(linear, [False] * residuals + [True] * sum(active))
    builder = Builder()
    value, *saved = builder.inline(primal, builder.inputs_like(primal.inputs))
    result = builder.finish([value, *builder.inline(backward, [*saved, value.full_like(1)])])
    verify(result)
    return result


def call_host(function, *operands, results=()):
    builder = operands[0].builder
    return builder.apply(ops.host_call, operands, {"function": function, "results": tuple(results)})


def cond(index, operands, *bodies):
    graphs = []
    for body in bodies:
        inner = Builder()
        graphs.append(inner.finish([body(*inner.inputs_like(x.value for x in operands))]))
    return index.builder.apply(ops.cond, [index, *operands], {"graphs": tuple(graphs)})[0]


def checked(i, limit):
    return ops.check(i, (i >= 0) & (i < limit), error=IndexError, message="{} is no index")


class TestEffects:
    @pytest.mark.parametrize("mode", ["compile", "interpret"])
    def test_ordered_calls_run_once_each_in_order_under_second_derivatives(self, mode):
        seen = []

        def note(x):
            seen.append(x.tolist())

        def f(x):
            for value in (x * 2, x, x):  # unused, and two of them equal
                call_host(note, lift(value))
            return (x**3).sum()

        x = np.array([1.0, 2.0])
        hessian_times_x = tg.jit(lambda x: tg.Rop(tg.grad(f), x, x), mode=mode)(x)
        assert seen == [[2, 4], [1, 2], [1, 2]]
        assert hessian_times_x.tolist() == [6, 24]

    def test_gradients_between_values_do_not_replay_a_call(self):
        calls = []

        def three(_):
            calls.append(None)
            return [np.float64(3)]

        def f(x):
            (factor,) = call_host(three, lift(tg.stop_gradient(x)), results=[Type(FLOAT64)])
            return tg.gradients(wrap(factor) * x * x, x)

        assert (tg.jit(f)(2.0), len(calls)) == (12, 1)

    def test_a_call_has_no_derivative(self):
        def f(x):
            return wrap(call_host(lambda x: [x], lift(x), results=[Type(FLOAT64)])[0])

        with pytest.raises(tg.UnsupportedError, match=r"no derivative.*test_foundations"):
            tg.grad(f)(1.0)

    def test_an_unused_check_still_fails_and_stops_what_follows(self):
        seen = []

        def f(x, i):
            call_host(lambda _: seen.append("before"), x)
            checked(i, 3)
            call_host(lambda _: seen.append("after"), x)
            return (x * x).sum([0])

        arrays = [normal(3), np.array(7)]
        program = compile_graph(with_gradient(built(f, *arrays), [True, False]))
        with pytest.raises(IndexError, match="7 is no index"):
            program(arrays)
        assert seen == ["before"]
        assert_agree(program([arrays[0], np.array(1)])[1:], [2 * arrays[0]])

    def test_equal_checks_merge(self):
        graph = built(lambda i: checked(i, 3) + checked(i, 3), np.array(1))
        assert op_names(optimize(graph)).count("check") == 1


class TestNestedGraphs:
    @staticmethod
    def piecewise(k, x):
        return cond(k, [x], lambda x: ops.sin(x) * x, lambda x: x.full_like(2), lambda x: ops.exp(x * x))

    @pytest.mark.parametrize("k", [-5, 0, 1, 2, 9])
    def test_values_and_two_derivatives(self, k):
        def derivatives(k, x):
            def f(x):
                return wrap(self.piecewise(lift(k), lift(x))).sum()

            return f(x), tg.grad(f)(x), tg.grad(lambda x: tg.grad(f)(x).sum())(x)

        x, e = normal(50), np.exp(normal(50) ** 2)
        want = [
            ((np.sin(x) * x).sum(), np.cos(x) * x + np.sin(x), 2 * np.cos(x) - np.sin(x) * x),
            (np.float64(100), 0 * x, 0 * x),
            (e.sum(), 2 * x * e, (2 + 4 * x * x) * e),
        ][np.clip(k, 0, 2)]
        assert_agree(tg.jit(derivatives)(k, x), want, 1e-13)

    def test_a_branch_inherits_effects_and_keeps_them_to_itself(self):
        seen = []

        def pick(x, i):
            call_host(seen.append, i)
            return ops.gather(x, checked(i, 3))

        def f(x, i):
            return cond((i < 3).astype(INT64), [x, i], lambda x, i: x.sum([0]), pick)

        x = normal(3)
        graph = with_gradient(built(f, x, np.array(0)), [True, False])
        assert graph.effect is Effect.ORDERED
        program = compile_graph(graph)
        assert_agree(program([x, np.array(99)]), [x.sum(), np.ones(3)], 1e-15)
        assert_agree(program([x, np.array(2)]), [x[2], np.array([0.0, 0, 1])])
        assert seen == [2]

    def test_branches_nest(self):
        def f(k, x):
            return cond(k, [k, x], lambda k, x: x, lambda k, x: self.piecewise(k + 1, x) * x).sum([0])

        for k in (0, 1):
            arrays = [np.array(k), normal(20_000)]
            assert_compiles(with_gradient(built(f, *arrays), [False, True]), arrays, 1e-12)


class TestRunTimeSizes:
    @staticmethod
    def sized(body, dtype=FLOAT64):
        """The graph of `body(x, w)`, for `x` of shape (n, 40) and `w` of shape (40, 24)."""
        builder = Builder()
        n = builder.input(Type(INT64)).value
        graph = builder.finish([body(builder.input(Type(dtype, (n, 40))), builder.input(Type(dtype, (40, 24))))])
        verify(graph)
        return graph

    @staticmethod
    def arguments(n, dtype=FLOAT64):
        return [np.array(n), normal(n, 40, dtype=dtype), normal(40, 24, dtype=dtype)]

    def test_one_program_differentiates_at_every_size(self):
        program = compile_graph(with_gradient(self.sized(lambda x, w: ops.tanh(ops.dot(x, w)).sum([0, 1])), [0, 1, 1]))
        for n in (17, 0, 1, 3001):
            _, x, w = arguments = self.arguments(n)
            slope = 1 / np.cosh(x @ w) ** 2
            assert_agree(program(arguments), [np.tanh(x @ w).sum(), slope @ w.T, x.T @ slope], 1e-12)

    @pytest.mark.parametrize(
        "body",
        [
            lambda x, w: ops.log_softmax(x, axes=(1,)) * x,
            lambda x, w: ops.softmax(x, axes=(0,)) * x,
            lambda x, w: ops.join([x, w.transpose([1, 0]), x * x], 0),
            lambda x, w: ops.cumprod(ops.cos(x), axis=0, reverse=True),
            lambda x, w: x.transpose([1, 0]).reshape([ops.element_count(x.builder, x.shape)]),
            lambda x, w: ops.slice_axis(x, 0, 0, x.builder.dim(lambda n: ops.floor_divide(n, 2), x.shape[0]), step=2),
            lambda x, w: ops.gather(w, ops.remainder(x.builder.iota(x.shape[0]), 40)),
            lambda x, w: cond(
                x.builder.size(x.shape[0]), [x.builder.size(x.shape[0]), x], *[lambda n, x: x * x * x] * 2
            ),
        ],
    )
    def test_kinds_of_operation(self, body):
        def cost(x, w):
            y = ops.sin(body(x, w))
            return y.sum(range(y.ndim))

        for graph in (self.sized(body), with_gradient(self.sized(cost), [False, True, True])):
            program = compile_graph(graph)
            for n in (0, 1, 5, 2500):
                assert_agree(program(self.arguments(n)), interpret(graph, self.arguments(n)), 1e-10)

    def test_a_size_that_depends_on_data(self):
        def leading_rows(x, w):
            count = (ops.slice_axis(x, 1, 0, 1) > 0).astype(INT64).sum([0, 1])
            return ops.slice_axis(x, 0, 0, count.value)

        _, x, _ = arguments = self.arguments(700, FLOAT32)
        count = (x[:, 0] > 0).sum()
        assert_agree(assert_compiles(self.sized(leading_rows, FLOAT32), arguments), [x[:count]])
        graph = with_gradient(self.sized(lambda x, w: leading_rows(x, w).sum([0, 1]), FLOAT32), [False, True, False])
        assert_agree(compile_graph(graph)(arguments)[1:], [(np.arange(700) < count)[:, None] * np.ones_like(x)])

    def test_an_impossible_size_is_a_memory_error(self):
        graph = built(lambda n: n.builder.full((n.value, n.value), 1, FLOAT64), np.array(0))
        program = compile_graph(graph)
        for n in (-1, 2**31, 2**40):
            with pytest.raises(MemoryError):
                program([np.array(n)])
        assert program([np.array(2)])[0].tolist() == [[1, 1], [1, 1]]


class TestCallingConvention:
    @staticmethod
    def program():
        def f(x, i):
            call_host(print, lift(i))
            return (x[i] @ x).sum()

        return optimize(traced(tg.grad(f), normal(300, 300), np.arange(200)))

    def test_object_code_holds_no_process_address(self):
        first, second = (generate(self.program(), machine.host()).module for _ in range(2))
        assert machine.host().object_code(first) == machine.host().object_code(second)
        assert "inttoptr" not in str(first)
        assert all(name.startswith("tg_") for name in first.imports)

    def test_a_failure_in_any_task_reaches_the_caller(self):
        gradient, x = tg.jit(tg.grad(lambda x, i: x[i].sum())), normal(10)
        for position in (0, 250_001, 499_999):
            i = np.zeros(500_000, int)
            i[position] = -11
            with pytest.raises(IndexError, match=r"-11 .*test_foundations"):
                gradient(x, i)
        assert gradient(x, np.zeros(500_000, int))[0] == 500_000
