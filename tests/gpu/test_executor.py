"""Running a plan: loops, branches, run-time sizes, products, failures and trips to the host."""

import threading
import warnings

import ml_dtypes
import numpy as np
import pytest

import tracegrad as tg
from tests.gpu.comparing import agree, assert_on_gpu, normal, on_gpu, spent
from tracegrad import ops
from tracegrad.cuda.modules import Kernel
from tracegrad.ir import Type
from tracegrad.passes.running import DEFAULTS
from tracegrad.runtime.gpu.executable import plan_for
from tracegrad.runtime.gpu.layout import Layout
from tracegrad.trace import current_trace, lift, wrap

pytestmark = on_gpu
W = normal(24, 24) / 5  # a product in a loop's body keeps the loop on the host


def step(h, x):
    h = np.tanh(h @ W + x)
    return h, h.sum(0)


@pytest.mark.parametrize(("length", "reverse"), [(0, False), (1, False), (2, True), (3, True)])
def test_a_loop_takes_rows_and_carries_by_turns(length, reverse):
    agree(lambda h, xs: tg.scan(step, h, xs, reverse=reverse), normal(20, 24), normal(length, 20, 24))


def test_a_carry_that_changes_in_place():
    def f(table, h):
        def body(i, state):
            state[0][i] = state[1].sum(0)
            return state[0], state[1] @ W

        return tg.fori_loop(0, 3, body, (table, h))

    agree(f, normal(5, 24), normal(20, 24))


def shrink(h):
    return tg.while_loop(lambda h: np.abs(h).max() > 0.2, lambda h: np.tanh(h @ W) / 2, h)


@pytest.mark.parametrize("scale", [0.01, 1])
def test_the_tape_of_a_while_loop_grows(scale):
    agree(tg.value_and_grad(lambda h: (shrink(h) ** 2).sum()), normal(20, 24) * np.float32(scale))


def test_a_scan_that_stops_gives_the_steps_that_ran():
    def f(h):
        return tg.scan(lambda h, _: step(h, 0), h, length=9, until=lambda h: np.abs(h).max() < 0.9)

    assert 1 < len(f(normal(20, 24))[1]) < 9
    agree(f, normal(20, 24))


@pytest.mark.simulated
def test_a_loop_reads_only_its_flag(gpu):
    h = tg.device_put(normal(20, 24))
    f = tg.jit(lambda h: tg.while_loop(lambda s: s[1].sum() < 5, lambda s: (s[0] @ W, s[1] * 2), (h, np.ones(1))))
    f(h)
    assert spent(gpu, f, h)["downloads"] == 3


@pytest.mark.parametrize("index", [-4, 1, 7])
def test_a_branch_is_clamped(index):
    branches = [lambda x: x @ W, np.exp, lambda x: x - x.sum()]
    agree(lambda i, x: tg.switch(i, branches, x), np.int64(index), normal(20, 24))


def test_a_branch_in_a_loop_is_chosen_anew_at_each_step():
    def f(h, flags):
        return tg.scan(lambda h, flag: (tg.cond(flag, lambda: h @ W, lambda: h + 1), None), h, flags)[0]

    agree(f, normal(20, 24), np.array([True, False, False, True]))


def test_a_size_in_a_loop_is_read_anew_at_each_step():
    agree(lambda xs: tg.map(lambda x: np.sort(x[x > 0])[0], xs), normal(3, 9))


@pytest.mark.parametrize("least", [0, 9])
def test_a_result_of_run_time_size(least):
    agree(lambda x, least: (x[x > least] * 2, np.nonzero(x > least)), normal(7, 9), np.float32(least))


@pytest.mark.simulated
def test_the_host_knows_dynamic_sizes_and_what_follows_from_them(gpu):
    f = tg.jit(lambda x: np.concatenate([x[1:], x]) * 2, dynamic=True)
    for n in (5, 9, 1, 0):
        x = tg.device_put(host := normal(n))
        assert spent(gpu, f, x)["downloads"] == 0
        assert_on_gpu(f(x), np.concatenate([host[1:], host]) * 2)
    assert f.cache_info().compiles == 1


def test_cublas_is_not_given_sizes_that_a_check_refused():
    f = tg.jit(lambda a, b: a @ b, dynamic=True)
    assert_on_gpu(f(*tg.device_put((normal(20, 30), normal(30, 25)))), normal(20, 30) @ normal(30, 25))
    with pytest.raises(ValueError, match=r"300.*30|30.*300"):
        f(*tg.device_put((normal(20, 300), normal(30, 25))))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((20, 24), (24, 18)),
        ((2, 3, 20, 24), (2, 3, 24, 18)),
        ((2, 3, 20, 24), (24, 18)),
        ((20, 24), (3, 24, 18)),
        ((2, 1, 20, 24), (3, 24, 18)),
        ((2, 1, 2, 20, 24), (3, 1, 24, 18)),
        ((20, 0), (0, 18)),
        ((0, 20, 24), (24, 18)),
    ],
)
def test_products(a, b):
    agree(np.matmul, normal(*a), normal(*b))


def test_products_of_views():
    agree(lambda a, b: a.transpose(1, 0, 2)[:, 1:, 2:26] @ b.mT, normal(21, 3, 27), normal(3, 18, 24))


def test_a_product_whose_depth_is_zero_at_run_time():
    agree(np.matmul, normal(20, 0), normal(0, 18), dynamic={"x1": 1, "x2": 0})


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_products_in_each_float_type(dtype):
    a = np.random.default_rng(0).integers(-2, 3, (20, 24)).astype(dtype)
    agree(lambda a: a @ a.T, a)


def test_tf32_is_used_only_while_it_is_allowed():
    a = normal(128, 128)
    f, x, exact = tg.jit(lambda a: -(a @ a)), tg.device_put(a), -(a.astype(float) @ a)

    def error():
        return max(np.abs(np.asarray(f(x)) - exact).max() for _ in range(3))

    before = error()
    with tg.config(allow_tf32=True):
        rounded = error()
    assert error() == before < 1e-4
    assert rounded > 1e-3 or tg.cuda.current_stream().device.capability < (8, 0)


def test_a_bad_index_is_raised_at_the_users_line_and_the_next_call_is_sound():
    f = tg.jit(lambda x, i: x[i].sum() * x)
    x, line = tg.device_put(normal(5)), f.__wrapped__.__code__.co_firstlineno
    for _ in range(3):
        with pytest.raises(IndexError, match=rf"index 7 is out of bounds.*test_executor.py:{line}"):
            f(x, np.array([1, 7]))
        assert_on_gpu(f(x, np.array([1, 2])), normal(5)[1:3].sum() * normal(5))


def test_a_failure_ends_a_loop_whose_flag_is_then_garbage():
    def f(h, table):
        return tg.while_loop(lambda s: s[1] < 10**9, lambda s: (s[0] @ W + table[s[1]], s[1] + 1), (h, 0))

    with pytest.raises(IndexError, match="index 2"):
        tg.jit(f, device="cuda")(normal(20, 24), normal(2))


@pytest.mark.simulated
def test_only_a_program_with_checks_waits(gpu):
    x, plain, checked = tg.device_put(normal(9)), tg.jit(lambda x, i: x * i), tg.jit(lambda x, i: x[i])
    plain(x, 1), checked(x, 1)
    assert spent(gpu, plain, x, 2)["synchronizations"] == 0
    assert spent(gpu, checked, x, 2)["synchronizations"] == 1


@pytest.mark.simulated
def test_small_host_values_travel_together(gpu):
    captured = normal(3)
    f = tg.jit(lambda a, b, c: a * b + c + captured, device="cuda")
    f(normal(3), 2.0, 3)
    assert spent(gpu, f, normal(3), 2.0, 3)["uploads"] == 1


def test_host_arrays_of_any_layout_and_size():
    large = normal(130, 130).astype(">f4").T
    assert_on_gpu(tg.jit(lambda x, y: x[3] + y, device="cuda")(large, large[0, ::-1]), large[3] + large[0, ::-1])


def test_temporaries_share_memory():
    def f(h):
        for _ in range(12):
            h = h @ W
        return h

    h = normal(200, 24)
    agree(f, h)
    graph = tg.jit(f).lower(h).graph
    assert 2 * h.nbytes <= Layout(plan_for(graph, DEFAULTS, False)).arena_bytes < 3 * h.nbytes


def test_a_size_that_is_refused_or_too_large_leaves_the_function_usable():
    f = tg.jit(lambda n: tg.numpy.ones(n, np.float32), dynamic=True, device="cuda")
    assert_on_gpu(f(2), np.ones(2, np.float32))
    with pytest.raises(ValueError, match="negative dimensions"):
        f(-1)
    with pytest.raises(MemoryError, match="out of memory"):
        f(2**50)
    assert_on_gpu(f(3), np.ones(3, np.float32))


def test_an_interrupted_loop_changes_nothing(monkeypatch):
    w = tg.shared(normal(20, 24), device="cuda")
    f = tg.jit(lambda n: w.set_value(tg.fori_loop(0, n, lambda _, h: np.tanh(h @ W), w.get_value())))
    launch, left = Kernel.launch, iter(range(5))

    def interrupted(*args):
        if next(left, None) is None:
            raise KeyboardInterrupt
        launch(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Kernel, "launch", interrupted)
        f(10**12)
    f(1)
    assert_on_gpu(w.get_value(), np.tanh(normal(20, 24) @ W))


def test_threads_share_a_function():
    f, results = tg.jit(lambda h, s: np.tanh(h @ W) @ W * s, device="cuda"), {}

    def work(number):
        results[number] = [f(normal(20, 24), float(number)) for _ in range(2)]
        results[number] += [np.asarray(f(normal(20, 24), float(number))) for _ in range(4)]

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    for number in range(4):
        np.testing.assert_allclose(results[number], [np.tanh(normal(20, 24) @ W) @ W * number] * 6, atol=1e-5)


def test_a_host_call_makes_its_trip_and_warns_once():
    def f(x):
        params = {"function": lambda x: [x[::-1]], "results": (Type(x.dtype, x.shape),)}
        return wrap(current_trace().apply(ops.host_call, [lift(x + 1)], params)[0]) * 2

    jitted = tg.jit(f, device="cuda")
    with pytest.warns(RuntimeWarning, match="runs on the host") as caught:
        for seed in range(3):
            assert_on_gpu(jitted(normal(5, seed=seed)), (normal(5, seed=seed) + 1)[::-1] * 2)
    assert [warning.filename for warning in caught] == [__file__]


def test_lists_run_on_the_cpu_and_warn_once():
    jitted = tg.jit(lambda x, i: tg.List([x, x[:2] * 2]).append(x[:1])[i].sum())
    with pytest.warns(RuntimeWarning, match="tg.List runs on the CPU") as caught:
        for _ in range(2):
            assert_on_gpu(jitted(tg.device_put(normal(5)), 1), (normal(5)[:2] * 2).sum())
    assert len(caught) == 1


def test_float64_arrays_are_warned_of():
    with pytest.warns(RuntimeWarning, match="float64 arrays on the GPU") as caught:
        tg.jit(lambda x: x * np.float64(2), device="cuda")(normal(3))
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        tg.jit(lambda x, rate: x * (1 - rate), device="cuda")(normal(3), 0.5)
        with tg.config(warn_float64=False):
            tg.jit(lambda x: x * np.float64(2), device="cuda")(normal(3))
