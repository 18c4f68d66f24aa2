import math
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tracegrad as tg
from tracegrad.ir import UNKNOWN
from tracegrad.trace import Path, active_trace, record


class TestCapturedArrays:
    def test_a_temporary_becomes_a_constant(self):
        assert record(lambda x: x * np.arange(6.0).reshape(2, 3).T[1], [np.ones(2)], Path()).captures == []

    @pytest.mark.parametrize("view", [lambda w: w, lambda w: w.T, lambda w: w[::-1], lambda w: w[0]])
    def test_what_others_can_write_stays_an_input(self, view):
        w = np.arange(4.0).reshape(2, 2)
        (live,) = record(lambda x: x * view(w), [np.ones(2)], Path()).captures
        assert np.shares_memory(live, w)

    @pytest.mark.parametrize("transform", [tg.grad, lambda f: tg.jit(tg.grad(f))])
    def test_a_buffer_rewritten_between_uses(self, transform):
        buffer = np.zeros(2)

        def f(x):
            total = 0
            for value in (1, 10, 100):
                buffer[:] = value
                total = total + (x * buffer).sum()
            return total

        assert transform(f)(np.ones(2)).tolist() == [111, 111]


class TestPythonControlFlow:
    def test_branches_and_ranges_follow_the_arguments(self):
        def f(x, n):
            for _ in range((x > 0).sum() * n):
                x = x * x if x.sum() < 20 else x + 1
            return x.sum()

        assert tg.grad(f)(np.array([2.0, -1.0]), 4).tolist() == [1024, -8]

    def test_through_nested_transforms(self):
        assert tg.grad(tg.grad(lambda x: x**3 if x > 0 else x))(2.0) == 12

    def test_conditions_are_stabilised_too(self):
        def f(x):
            e = np.exp(x)
            return x * (2 if e > 1 and np.log(1 + e) < 2000 else 3)

        assert tg.grad(f)(1000.0) == 2

    def test_a_long_loop(self):
        def f(x):
            while x < 3000:
                x = x + 1
            return 2 * x

        assert tg.grad(f)(0.0) == 2

    def test_under_vmap_the_error_names_the_way_out(self):
        with pytest.raises(tg.TracerError, match=r"tg\.cond.*np\.where.*test_tracing"):
            tg.vmap(tg.grad(lambda x: x if x > 0 else -x))(np.ones(2))

    @pytest.mark.parametrize("convert", [float, math.exp, np.asarray, lambda x: np.array([x, x]).sum()])
    def test_a_float_never_leaves_the_trace(self, convert):
        with pytest.raises(TypeError, match=r"tracegrad\.numpy"):
            tg.grad(convert)(1.0)


class TestEscapes:
    @pytest.fixture
    def escaped(self):
        kept = []
        tg.grad(lambda x: kept.append(x) or x)(1.0)
        return kept[0]

    @pytest.mark.parametrize(
        "use",
        [
            lambda x: x + 1,
            np.sin,
            bool,
            np.asarray,
            tg.nn.relu,
            tg.stop_gradient,
            tg.jit(np.sin),
            tg.grad(np.sin),
            lambda x: tg.grad(lambda y: x * y)(1.0),
            lambda x: tg.jit(lambda y: x)(1.0),
        ],
    )
    def test_an_escaped_tracer_raises(self, escaped, use):
        with pytest.raises(tg.TracerError, match="escaped"):
            use(escaped)

    def test_another_thread_has_its_own_stack(self):
        def f(x):
            with ThreadPoolExecutor(1) as pool:
                return x * pool.submit(tg.grad(lambda y: y * y), 3.0).result()

        assert tg.grad(f)(1.0) == 6

    def test_an_error_closes_the_trace(self):
        with pytest.raises(ZeroDivisionError):
            tg.grad(lambda x: 1 / 0)(1.0)
        assert active_trace() is None

    def test_tracers_hidden_in_an_object_are_refused(self):
        class Box:
            def __init__(self, content):
                self.content = content

        with pytest.raises(tg.UnsupportedError, match="Box"):
            tg.jit(Box)(1.0)


class TestErrors:
    def test_they_point_at_the_users_line_and_hide_our_frames(self):
        def f(x):
            return np.dot(x, np.ones(4))

        with pytest.raises(ValueError, match=rf"test_tracing\.py:{f.__code__.co_firstlineno + 1}\)") as caught:
            tg.jit(tg.grad(f))(np.ones(3))
        frames = traceback.extract_tb(caught.tb)
        assert frames[-1].name == "f"
        assert len(frames) <= 5

    def test_the_users_own_errors_are_left_alone(self):
        def f(x):
            raise ValueError("mine")

        with pytest.raises(ValueError, match=r"^mine$"):
            tg.jit(tg.grad(f))(1.0)

    @pytest.mark.parametrize("argument", [np.ones(2, np.clongdouble), np.array(["a"]), np.ma.ones(2)])
    def test_unsupported_arguments(self, argument):
        with pytest.raises(tg.UnsupportedError):
            tg.jit(lambda x: x)(argument)


def test_every_node_has_a_source_line_in_every_derivative():
    def f(x):
        return np.log(1 + np.exp(x @ x)).sum()

    lowered = tg.jit(lambda x: tg.Rop(tg.grad(f), x, x)).lower(np.ones((20, 20)))
    for graph in (lowered.graph, lowered.optimized):
        assert all(node.origin != UNKNOWN and node.origin.file == __file__ for node in graph.nodes)
