"""`mode="debug"` names planted faults, and raises no alarm on programs that are right."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import scipy.special

import tracegrad as tg
from tests.fuzz.generate import EXACT, SMOOTH, generate, loops
from tests.graphs import normal
from tests.ops.table import TABLE
from tracegrad import ops
from tracegrad.ir import Graph
from tracegrad.loops import emitter
from tracegrad.loops.scalars import Scalars
from tracegrad.passes import orient_products
from tracegrad.passes.control import driver
from tracegrad.passes.stabilize import RULES as STABILISING
from tracegrad.runtime import pipeline
from tracegrad.runtime.executable import Executable

X, W = normal(6, 40, dtype="f"), normal(40, 40, dtype="f") / 6


@pytest.fixture(params=["cpu", "cuda"])
def device(request, gpu):
    return request.param


def debugged(f, **options):
    return tg.jit(f, mode="debug", **options)


def layers(x, w):
    hidden = np.tanh(x @ w)
    spread = np.sin(hidden @ w)
    return (spread @ w) / 3


def recurrence(x, w):
    def step(h, row):
        mixed = np.sin(h @ w + row)
        return mixed * np.cos(w[0]), None

    return tg.scan(step, x[0], x)[0]


def raises(pattern):
    return pytest.raises(tg.VerificationError, match=f"(?s){pattern}")


def swap_in_kernels(monkeypatch, old, new):
    apply = Scalars.apply
    monkeypatch.setattr(Scalars, "apply", lambda s, name, *rest: apply(s, new if name == old else name, *rest))


class TestFaults:
    def test_a_rule_that_is_slightly_wrong(self, monkeypatch, device):
        def by_rounded_third(x, y):
            return x * 0.333

        monkeypatch.setitem(pipeline._EXACT, ops.divide, [*pipeline._EXACT[ops.divide], by_rounded_third])
        with raises(r"rule 'by_rounded_third' for divide, in the pass 'simplify'.*it is -?\d.*\(spread @ w\) / 3"):
            debugged(lambda x, w: layers(x.astype(float), w), device=device)(X, W)

    def test_every_call_is_checked_on_its_own_arguments(self):
        with tg.extend.rewrite(lambda x: np.sqrt(x * x), name="root_of_square")(lambda x: x):
            f = debugged(lambda x: np.sqrt(x * x) + 1)
            for _ in range(2):
                np.testing.assert_array_equal(f(np.array([1.0, 2.0])), [2, 3])
            with raises(r"'root_of_square'.*1 of 2 elements: at \[1\] it is -1.0, where the interpreter has 3.0"):
                f(np.array([1.0, -2.0]))

    def test_a_stabilising_rule(self, monkeypatch):
        def forgets_the_one(x):
            return ops.log1p(x)

        monkeypatch.setitem(STABILISING, ops.log, [forgets_the_one])
        with raises("'forgets_the_one' for log, in the pass 'stabilize'"):
            debugged(lambda x: np.log(1 + x * x))(X)

    def test_a_pass_inside_another(self, monkeypatch):
        def swapped(graph):
            is_done = graph.outputs[0].node.op is ops.scan
            return graph if is_done else Graph(graph.inputs, graph.nodes, graph.outputs[::-1])

        monkeypatch.setitem(driver.PASSES, "hoist", driver.Pass(swapped, ""))
        with raises("the pass 'hoist' is at fault"):
            debugged(lambda x, w: (np.exp(x[0]), recurrence(x, w)))(X, W)

    def test_a_malformed_graph(self, monkeypatch):
        def careless(graph):
            return Graph(graph.inputs, graph.nodes[1:], graph.outputs)

        monkeypatch.setattr(orient_products, "orient_products", careless)
        with pytest.raises(KeyError, match="in the pass 'orient_products'"):
            debugged(layers)(X, W)
        monkeypatch.setitem(driver.PASSES, "hoist", driver.Pass(careless, ""))
        with raises("'hoist' leaves a malformed graph: .* not defined"):
            debugged(recurrence)(X, W)

    def test_rewriting_that_does_not_repeat(self, monkeypatch):
        turns = itertools.cycle([True, False])
        monkeypatch.setitem(pipeline._EXACT, ops.add, [lambda x, y: x * 2 if next(turns) else None])
        with raises("'simplify' gives different graphs"):
            debugged(lambda x: x + x)(X)

    def test_a_dropped_bounds_check(self, monkeypatch):
        def trusting(x, ok, **_):
            return x.full_like(0)

        monkeypatch.setitem(pipeline._EXACT, ops.check, [trusting])
        with raises("'trusting' for check.*where the interpreter raises IndexError"):
            debugged(lambda x, i: x[i])(X, np.array([0, 9]))

    def test_a_kernel(self, monkeypatch, device):
        swap_in_kernels(monkeypatch, "sin", "tanh")
        with raises(r"2 of 3 \(dot, sin\) is at fault.*test_checked.py:\d+: spread = np.sin\(hidden @ w\)$"):
            debugged(layers, device=device)(X, W)

    def test_a_kernel_inside_a_loop(self, monkeypatch):
        swap_in_kernels(monkeypatch, "sin", "tanh")
        with raises(r"^kernel .*sin.* in loop .*mixed = np.sin"):
            debugged(recurrence, dynamic={"x": 0})(X, W)

    @pytest.mark.parametrize(("dtype", "poison"), [("float32", "nan"), ("int32", "91")])
    def test_elements_that_are_never_written(self, monkeypatch, device, dtype, poison):
        make_nest = emitter.make_nest
        monkeypatch.setattr(emitter, "make_nest", lambda s, shape, *rest: make_nest(s, (shape[0] - 1,), *rest))
        with raises(rf"1 of 50 elements: at \[49\] it is {poison}, where the interpreter has 0"):
            debugged(lambda x: x * x, device=device)(np.zeros(50, dtype))

    def test_an_overwritten_input(self, monkeypatch):
        call, x = Executable.__call__, X.copy()
        monkeypatch.setattr(Executable, "__call__", lambda self, arrays: (call(self, arrays), arrays[0].fill(0))[0])
        with raises("overwrites its input 0"):
            debugged(np.exp)(x)
        np.testing.assert_array_equal(x, X)


def logistic_map(x):
    return tg.fori_loop(0, 150, lambda _, x: 3.9 * np.sin(x) * (1 - np.sin(x)), np.abs(np.tanh(x)))


def newton(x):
    state = tg.while_loop(
        lambda s: np.abs(s[0] ** 2 - x) > 4e-16 * x, lambda s: ((s[0] + x / s[0]) / 2, s[1] + 1), (x, 0)
    )
    return state[0] + state[1]


def ties(x):
    sums = np.stack([x.sum(1), x[:, ::-1].sum(1), np.roll(x, 7, 1).sum(1)])
    return sums.argmax(0), np.where(sums[0] == sums[1], 1.0, 2.0), 1 / (sums[0] - sums[1]), x[sums[0] < sums[2]]


def unstable(x):
    exponentials = np.exp(x)
    softmax = exponentials / exponentials.sum(-1, keepdims=True)
    return np.log(1 + exponentials), softmax, np.log(softmax), exponentials - 1, np.log(1 / (1 + np.exp(-x)))


EXTREMES = np.array([[-800, -700, -745.5], [709, 709.7, 708], [1e-20, -40, 40], [1000, 0, -1000]])
SKEWED = normal(1, 32, 16, 16, dtype="f") * np.logspace(-4, 4, 16, dtype="f")
DELICATE = {
    "cancelling sum": (lambda x: (x - x.mean(0)).sum(0), normal(5000, 3, dtype="f") + 1000),
    "long sum of like terms": (lambda x: (x.sum(0), np.cumsum(x[:, 0])), np.full((200_000, 2), 0.1, "f")),
    "long product": (lambda x: x.prod(), 1 + normal(20_000, dtype="f") / 1000),
    "chaos": (logistic_map, normal(8)),
    "convergence": (newton, np.float64(7)),
    "ties": (ties, normal(300, 50, dtype="f")),
    "stabilised": (unstable, EXTREMES),
    "stabilised float32": (unstable, EXTREMES.astype("f") / 8),
    "winograd": (lambda x: tg.nn.conv(x, normal(32, 32, 3, 3, dtype="f"), algo="winograd"), SKEWED),
    "fft": (lambda x: tg.nn.conv(x, normal(2, 32, 5, 5, dtype="f"), algo="fft"), SKEWED),
    "ill-conditioned": (np.linalg.inv, 1 / (np.arange(1.0, 5) + np.arange(4)[:, None]).astype("f")),
    "near a root": (scipy.special.digamma, 1.4616321449683623 + np.linspace(-1e-9, 1e-9, 9)),
    "far tail": (lambda x: scipy.special.gammaincc(x, 2 * x + 4e-4), np.geomspace(1e-9, 400, 60)),
    "half": (lambda x: np.tanh(x @ x.T).sum(0), X.astype(np.float16)),
    "bfloat16": (lambda x: np.exp(x).sum(0), X.astype(ml_dtypes.bfloat16)),
    "complex": (lambda z: np.fft.fft(np.exp(z) / z), np.array([1e-9 + 1j, 3 - 1e-12j, 2j, 1])),
    "not finite": (lambda x: (np.log(x), x.sum(), np.tanh(x) * x), np.array([0, -1, np.inf, np.nan])),
    "factors of infinities": (np.linalg.cholesky, np.stack([np.eye(3), np.full((3, 3), np.inf)])),
    "empty": (lambda x: (x * 2, x.sum(0)), np.zeros((0, 3))),
}


class TestNoFalseAlarm:
    @pytest.mark.parametrize("name", DELICATE)
    def test_delicate_programs(self, name):
        f, x = DELICATE[name]
        np.testing.assert_equal(debugged(f, linalg_errors="nan")(x), tg.jit(f, linalg_errors="nan")(x))

    @pytest.mark.parametrize("name", list(TABLE)[::40])
    def test_operations(self, name):
        debugged(TABLE[name].function)(*TABLE[name].args)

    @pytest.mark.parametrize("seed", range(3))
    def test_random_programs(self, seed):
        program = generate(seed, SMOOTH if seed else EXACT)
        debugged(program, dynamic=seed % 3 == 0)(*program.arguments)

    def test_the_gradient_of_random_loops(self):
        program = loops(5, derivatives=1)
        debugged(program)(*program.arguments)

    def test_passes_that_change_results_on_request(self):
        def f(x, y):
            tg.debug.check(x > 1, "x is {}", x)
            return x * y / x + scipy.special.expit(y)

        options = {"include": "remove_checks, fast_sigmoid, fastmath"}
        assert debugged(f, **options)(0.0, 5.0) == tg.jit(f, **options)(0.0, 5.0) != 5 + scipy.special.expit(5.0)


def test_effects_happen_once(device, capsys):
    count, stream = tg.shared(np.float32(0)), tg.random.RandomStreams(0)

    def f(xs):
        tg.update({count: count + 1})
        total = tg.scan(lambda total, x: (total + x, tg.debug.print("{}", total + x)), np.float32(0), xs)[0]
        return (total if total > 0 else -total), stream.uniform(size=2, dtype=np.float32)

    results = [debugged(f, device=device)(sign * np.arange(1, 4, dtype="f")) for sign in (1, -1)]
    assert capsys.readouterr().out.split() == ["1.0", "3.0", "6.0", "-1.0", "-3.0", "-6.0"]
    assert [float(total) for total, _ in results] == [6, 6] and float(count.get_value()) == 2


def test_the_programs_own_errors_come_through():
    with pytest.raises(IndexError, match="9"):
        debugged(lambda x, i: x[i])(X, np.array([0, 9]))
    with pytest.raises(AssertionError, match="found -1"):
        debugged(lambda x: tg.debug.check(x > 0, "found {}", x))(-1.0)


def test_lists():
    def f(x):
        return tg.fori_loop(0, 3, lambda i, xs: xs.append(np.sin(xs[-1])), tg.List([x]))

    with tg.config(mode="debug"):
        np.testing.assert_allclose(tg.jit(f)(X[0])[2], np.sin(np.sin(X[0])), rtol=1e-6)


def test_the_setting_reaches_compiled_functions_and_bypasses_the_disk(monkeypatch, tmp_path, device):
    f = tg.jit(np.sin, device=device)
    f(X), f(X)
    swap_in_kernels(monkeypatch, "sin", "cos")
    with tg.config(mode="debug", cache=tmp_path), raises("kernel 1 of 1"):
        f(X)
    assert not any(b"sin" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
