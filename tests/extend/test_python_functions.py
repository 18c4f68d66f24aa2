import dataclasses
import pickle
import threading
from collections import namedtuple
from functools import partial
from types import SimpleNamespace

import cloudpickle
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import tracegrad as tg
import tracegrad.numpy as tnp
from tests.gpu.compare import on_gpu
from tests.graphs import normal

X = normal(2, 3)
WAYS = {"plain": lambda f: f, "jit": tg.jit, "interpret": partial(tg.jit, mode="interpret")}
every_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def opaque(function, calls=None):
    """Fails on traced values."""

    def call(*args):
        assert all(isinstance(x, np.ndarray | np.generic | float | int) for x in args)
        if calls is not None:
            calls.append(args)
        return function(*args)

    return call


def line_of(function, offset=0):
    return rf"test_python_functions.py:{function.__code__.co_firstlineno + offset}\b"


@pytest.mark.parametrize(
    "result_type",
    [
        X,
        SimpleNamespace(shape=(2, 3), dtype="f8"),
        ((2, 3), np.float64),
        ([2, 3], "float64"),
        (float, (2, 3)),
        np.float64,
        np.dtype(float),
        "float64",
        float,
        lambda x: x,
        lambda x: (x.shape, x.dtype),
        lambda x: x.dtype,
        lambda x: np.empty(x.shape, x.dtype),
        np.empty_like,
        lambda x: {"shape": x.shape, "dtype": x.dtype},
    ],
)
def test_spellings_of_a_result_type(result_type):
    op = tg.as_op(opaque(np.sin), result_type)
    assert_array_equal(op(X), np.sin(X), strict=True)
    assert_array_equal(tg.jit(lambda x: op(x + 0) * 2, mode="interpret")(X), np.sin(X) * 2, strict=True)


@pytest.mark.parametrize(
    ("result_type", "message"),
    [
        ((2, 3), "no dtype"),
        (object(), "none of them"),
        ("same", "'same' is none of them"),
        (np.ndarray, "none of them"),
        (((None,), float), "must be known"),
    ],
)
def test_bad_result_types(result_type, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tg.as_op(np.sin, result_type)(X)


Pair = namedtuple("Pair", "low high")


@dataclasses.dataclass
class Summary:
    total: object
    count: object


@every_way
def test_trees_keywords_and_static_arguments(way):
    def fn(data, axis, *, label, scale=1):
        assert (type(axis), type(scale), label) == (int, float, "sum")
        x = data["x"] * scale
        return {"range": Pair(x.min(axis), x.max(axis)), "summary": Summary(x.sum(), x.size)}

    def result_type(data, axis):
        rest = (data["x"].shape[1 - axis], float)
        return {"range": Pair(rest, rest), "summary": Summary(((), float), ((), int))}

    op = tg.as_op(fn, result_type)
    got = way(lambda x, scale: op({"x": x}, axis=1, label="sum", scale=scale))(X, 2.0)
    assert_array_equal(got["range"].high, 2 * X.max(1))
    assert (got["summary"].total, got["summary"].count) == ((2 * X).sum(), 6)


@every_way
def test_a_library_function_with_several_results(way):
    eigh = tg.as_op(np.linalg.eigh, lambda a: ((a.shape[0], a.dtype), a))
    w, v = way(eigh)(X @ X.T)
    assert_allclose(v * w @ v.T, X @ X.T)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "float16", "float32", "complex64", "complex128"])
@pytest.mark.parametrize("shape", [(0, 2), (3, 2)])
def test_dtypes_and_empty_arrays(dtype, shape):
    x = (normal(*shape) ** 2 * 4).astype(dtype)
    op = tg.as_op(opaque(lambda x: x[::-1]), lambda x: x)
    assert_array_equal(tg.jit(lambda x: op(x * x))(x), (x * x)[::-1], strict=True)


def test_run_time_sizes_compile_once():
    op = tg.as_op(opaque(lambda x: np.append(x, x.sum())), lambda x: (x.shape[0] + 1, x.dtype))
    f = tg.jit(lambda x: op(x[x > 0]) * 2, dynamic=True)
    for n in (5, 9, 2):
        x = normal(n)
        assert_allclose(f(x), 2 * np.append(x[x > 0], x[x > 0].sum()))
    assert f.cache_info().compiles == 1


def test_pure_calls_merge_and_dead_ones_are_dropped():
    calls = []
    op = tg.as_op(opaque(np.sin, calls), float)
    assert_allclose(tg.jit(lambda x: (op(x + 1), op(x) + op(x))[1])(X), 2 * np.sin(X))
    assert len(calls) == 1


def test_ordered_calls_all_happen_in_order():
    seen = []
    log = tg.as_op(lambda x: seen.append(float(x)), None, ordered=True)

    def f(xs):
        log(xs[0]), log(xs[0])
        tg.scan(lambda c, x: (c + x, log(c)), 0.0, xs)
        tg.vmap(log)(xs)
        return tg.checkpoint(lambda x: (log(x), np.sin(x))[1])(xs[2])

    tg.jit(tg.grad(f))(np.array([1.0, 2.0, 3.0]))
    assert seen == [1, 1, 0, 1, 3, 1, 2, 3, 3]


def test_a_function_is_not_called_where_the_program_would_not_call_it():
    op = tg.as_op(np.linalg.cholesky, lambda a: a)
    loop = tg.jit(lambda a, n: tg.fori_loop(0, n, lambda i, c: c + op(a).sum(), 0.0))
    branch = tg.jit(tg.vmap(lambda a: tg.cond(a[0, 0] > 0, op, lambda a: a, a)))
    assert loop(-np.eye(2), np.int64(0)) == 0
    assert_array_equal(branch(np.stack([4 * np.eye(2), -np.eye(2)])), [2 * np.eye(2), -np.eye(2)])


def test_it_is_not_called_past_a_failed_guard_or_for_a_finished_instance():
    calls = []
    op = tg.as_op(opaque(lambda x: x - 1, calls), float)
    f = tg.jit(lambda x: op(x) if x.sum() > 0 else x)
    f(np.ones(2)), calls.clear()
    assert_array_equal(f(-np.ones(2)), [-1, -1])
    assert calls == []
    down = tg.jit(tg.vmap(lambda x: tg.while_loop(lambda x: x > 0, op, x)))
    assert_array_equal(down(np.array([1.0, 3.0, -1.0])), [0, 0, -1])
    assert sorted(x for (x,) in calls) == [1, 1, 2, 3]


def test_an_op_with_no_results_must_be_ordered():
    with pytest.raises(TypeError, match="ordered=True"):
        tg.as_op(print, None)(1.0)


def test_python_may_branch_on_a_result():
    state = {"sign": 1}
    op = tg.as_op(lambda: tnp.ones(()) * state["sign"], float)
    f = tg.jit(lambda x: x + 1 if op() > 0 else x - 1)
    assert f(0.0) == 1
    state["sign"] = -1
    assert f(0.0) == -1


def test_what_the_function_changes_causes_no_new_trace():
    count = [0]

    def fn(x):
        count[0] += 1
        return x

    op = tg.as_op(fn, float)
    for f in (tg.jit(op), tg.jit(lambda x: op(x))):
        f(X), f(X), f(X)
        assert f.cache_info().traces == 1


@every_way
def test_the_function_can_neither_change_nor_keep_our_memory(way):
    kept = np.zeros(3)

    def fn(x):
        kept[:] = x
        x[:] = np.nan
        return kept

    op, x = tg.as_op(fn, float), normal(3)
    first, second, same = way(lambda x: (op(x), op(x + 1), x * 1))(x)
    assert_array_equal([first, second, same, x], [normal(3), normal(3) + 1, normal(3), normal(3)])


@every_way
@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (lambda x: x[0], ValueError, r"float64 of shape \(3,\).*float64 of shape \(2, 3\)"),
        (lambda x: x.astype("f4"), TypeError, "float32.*float64"),
        (lambda x: None, TypeError, "returned None"),
        (lambda x: 1 // 0, ZeroDivisionError, "by zero"),
    ],
)
def test_failures_name_the_line_and_change_no_state(way, fn, error, message):
    op, w = tg.as_op(fn, lambda x: x), tg.shared(0.0)

    def f(x):
        w.set_value(op(x).sum())

    with pytest.raises(error, match=f"{message}.*{line_of(f, 1)}"):
        way(f)(X)
    assert w.get_value() == 0


def test_a_wrong_number_of_results():
    with pytest.raises(TypeError, match="returned a ndarray, but its result_type is"):
        tg.as_op(np.sin, (float, float))(X)


def test_vmap_loops_unless_the_function_is_vectorized():
    xs, y = normal(3, 3), normal(3, seed=1)
    for vectorized, result_type, shapes in [
        (False, float, [[(), (3,)]] * 3),
        (True, float, [[(3, 3), (3, 3)]]),
    ]:
        calls = []
        op = tg.as_op(opaque(np.multiply, calls), result_type, vectorized=vectorized)
        assert_array_equal(tg.jit(tg.vmap(op, (0, None)))(xs[0], y), np.outer(xs[0], y))
        assert [[np.shape(x) for x in call] for call in calls] == shapes
    calls = []
    dot = tg.as_op(opaque(lambda x, y, k: k * (x * y).sum(-1), calls), ((), float), vectorized=True)
    f = tg.jit(tg.vmap(tg.vmap(lambda x, y: dot(x, y, 2), (0, None)), (None, 0)), dynamic=True)
    assert_allclose(f(xs, normal(4, 3)), 2 * normal(4, 3) @ xs.T)
    assert len(calls) == 1


def test_shared_variables_and_sparse_matrices_as_arguments():
    w, a = tg.shared(normal(3)), scipy.sparse.csr_array(X)
    op = tg.as_op(lambda a, w: a @ w, lambda a: (a.shape[0], float))
    for f in (lambda a: op(a, w), tg.jit(lambda a: op(a, w))):
        assert_allclose(f(a), X @ normal(3))


def test_threads():
    op, found = tg.as_op(opaque(np.sin), float), {}
    f = tg.jit(lambda x: op(x) + 1)
    threads = [threading.Thread(target=lambda i=i: found.update({i: f(X + i)})) for i in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert_array_equal([found[i] for i in range(4)], [np.sin(X + i) + 1 for i in range(4)])


def test_on_a_gpu_it_is_a_declared_trip_to_the_host(gpu):
    op, x = tg.as_op(opaque(np.sort), lambda x: x), normal(7, dtype="f4")
    with pytest.warns(RuntimeWarning, match="runs on the host"):
        assert_array_equal(on_gpu(lambda x: op(x[x > 0] * 2) + 1)(x), np.sort(x[x > 0] * 2) + 1)
    failing = tg.as_op(lambda x: x[0], lambda x: x)

    def f(x):
        return failing(x)

    with pytest.warns(RuntimeWarning), pytest.raises(ValueError, match=line_of(f, 1)):
        on_gpu(f)(x)


# Derivatives


def sine(**rules):
    op = tg.as_op(opaque(np.sin), lambda x: x, **{name: rule(lambda x: op(x)) for name, rule in rules.items()})
    return op


RULES = {
    "jvp": {"jvp": lambda op: lambda xs, ts: (op(*xs), np.cos(xs[0]) * ts[0])},
    "tangent alone": {"jvp": lambda op: lambda xs, ts: op(xs[0] + np.pi / 2) * ts[0]},
    "vjp": {"vjp": lambda op: lambda xs, g: (op(xs[0] + np.pi / 2) * g,)},
    "bare cotangent": {"vjp": lambda op: lambda xs, g: np.cos(xs[0]) * g},
    "fwd and bwd": {"vjp": lambda op: (lambda x: (op(x), np.cos(x)), lambda slope, g: (slope * g,))},
}
RULES["both"] = RULES["jvp"] | RULES["vjp"]


@pytest.mark.parametrize("rules", RULES.values(), ids=RULES)
def test_derivatives_to_third_order(rules):
    op, x = sine(**rules), X[0]
    assert_allclose(tg.grad(tg.grad(tg.grad(op)))(0.3), -np.cos(0.3))
    assert_allclose(tg.jit(tg.hessian(lambda x: op(x).sum()))(x), np.diag(-np.sin(x)))
    assert_allclose(tg.vmap(tg.grad(op))(x), np.cos(x))
    if "jvp" in rules:
        assert_allclose(tg.Rop(op, x, 2 * x), 2 * x * np.cos(x))
    else:
        with pytest.raises(tg.UnsupportedError, match="has a vjp and no jvp"):
            tg.Rop(op, x, x)


@pytest.mark.parametrize("name", ["jvp", "vjp", "both"])
def test_derivatives_in_loops_and_checkpoints_with_run_time_sizes(name):
    def total(op, x):
        return tg.scan(lambda c, _: (tg.checkpoint(op)(c), None), x, length=3)[0].sum()

    f = tg.jit(tg.grad(partial(total, sine(**RULES[name]))), dynamic=True)
    for x in (normal(3), normal(5)):
        assert_allclose(f(x), tg.grad(partial(total, np.sin))(x))


def test_each_mode_uses_its_own_rule_and_rules_may_be_ops():
    double, triple = (tg.as_op(opaque(partial(np.multiply, k)), float) for k in (2, 3))
    op = tg.as_op(lambda x: x, float, jvp=lambda xs, ts: double(*ts), vjp=lambda xs, g: (triple(g),))
    assert (tg.jit(lambda x: tg.Rop(op, x, x))(1.0), tg.jit(tg.grad(op))(1.0)) == (2, 3)
    forward = tg.as_op(lambda x: x, float, jvp=lambda xs, ts: double(*ts))
    assert tg.Rop(forward, 1.0, 1.0) == 2
    with pytest.raises(tg.UnsupportedError, match="linear in its tangents"):
        tg.grad(forward)(1.0)


def test_rules_get_defaults_by_position_and_keyword_only_arguments_by_name():
    def fn(x, power=2, *, sign="+"):
        return x**power if sign == "+" else -(x**power)

    def vjp(primals, g, *, sign="+"):
        x, power = primals
        return (1 if sign == "+" else -1) * g * power * x ** (power - 1), None

    op = tg.as_op(fn, lambda x: x, vjp=vjp)
    assert tg.grad(op)(3.0) == 6
    assert tg.grad(lambda x: op(power=3, x=x, sign="-"))(3.0) == -27


def test_a_solver_from_scipy():
    def vjp(primals, g):
        a, b = primals
        pulled = solve(a.T, g)
        return -np.outer(pulled, solve(a, b)), pulled

    solve = tg.as_op(scipy.linalg.solve, lambda a, b: b, vjp=vjp)
    args = normal(3, 3), normal(3)
    got, want = (tg.grad(lambda a, b, f=f: (f(a, b) ** 2).sum(), (0, 1))(*args) for f in (solve, np.linalg.solve))
    tg.tree.map(assert_allclose, got, want)


def test_complex_values_and_integer_results():
    op = tg.as_op(
        opaque(lambda z: (np.exp(z), np.argmax(abs(z)))),
        lambda z: (z, ((), int)),
        jvp=lambda zs, ts: (np.exp(*zs) * ts[0], 0),
    )
    z = X[0] + 1j * X[1]
    got = tg.jit(tg.grad(lambda z: op(z)[0][op(z)[1]].imag))(z)
    assert_allclose(got, tg.grad(lambda z: np.exp(z)[np.argmax(abs(z))].imag)(z))


def test_a_change_to_what_a_rule_reads_is_seen():
    settings = {"slope": 2.0}
    op = tg.as_op(lambda x: x, float, jvp=lambda xs, ts: settings["slope"] * ts[0])
    f = tg.jit(tg.grad(op))
    assert f(1.0) == 2
    settings["slope"] = 3.0
    assert f(1.0) == 3


def test_rules_in_other_conventions_are_told_this_one():
    with pytest.raises(TypeError, match=r"takes \(x, y, g\), but vjp\(primals, cotangent\)"):
        tg.as_op(np.sin, float, vjp=lambda x, y, g: g)
    with pytest.raises(TypeError, match=r"takes \(x\), but jvp\(primals, tangents\)"):
        tg.as_op(np.sin, float, jvp=lambda x: x)
    with pytest.raises(TypeError, match=r"jvp\(primals, tangents\) takes two tuples"):
        tg.grad(tg.as_op(np.sin, float, jvp=lambda x, t: np.cos(x) * t))(1.0)


def test_ops_are_pickled_with_rules_that_lead_back_to_them():
    exp = tg.as_op(np.exp, float, jvp=lambda xs, ts: exp(*xs) * ts[0])
    cube = tg.extend.elementwise("cube", lambda x: x**3, derivative=lambda x: 3 * cube(x) / x)
    fixed = tg.extend.grad_undefined(np.multiply, "why", arguments=1)
    f = pickle.loads(cloudpickle.dumps(tg.jit(lambda x: fixed(exp(x) + cube(x), 2.0))))
    assert_allclose(tg.grad(f)(1.0), 2 * (np.e + 3))
    assert pickle.loads(pickle.dumps(tg.as_op(np.sin, float)))(1.0) == np.sin(1)


def test_as_a_decorator():
    @tg.as_op(result_type=float, jvp=lambda primals, tangents: (np.cos(primals[0]) * tangents[0],))
    def sine(x):
        return np.sin(np.asarray(x))

    assert tg.value_and_grad(sine)(1.0) == (np.sin(1.0), np.cos(1.0))
    for args in [(float,), (np.float64, np.sin)]:
        with pytest.raises(TypeError, match="a function and then its result_type"):
            tg.as_op(*args)


@pytest.mark.parametrize(
    "vjp", [lambda x, g: g / x, lambda x, g: np.cos(x) * g, lambda g, primals: primals[0], lambda ans, x: lambda g: g]
)
def test_a_vjp_of_another_convention_is_shown_an_example(vjp):
    with pytest.raises((TypeError, IndexError), match="lambda primals, g"):
        tg.grad(tg.as_op(np.log, float, vjp=vjp))(2.0)


@pytest.mark.parametrize(
    ("function", "fix"),
    [(np.ma.log, "filled"), (scipy.sparse.coo_array, "toarray"), (np.sum, r"declare \(\(\), np.float64\)")],
)
def test_results_that_are_not_the_declared_array(function, fix):
    with pytest.raises((TypeError, ValueError), match=fix):
        tg.as_op(function, float)(np.eye(2))


@pytest.mark.parametrize("rule", [{"jvp": lambda p, t: 2 * t[0]}, {"vjp": lambda p, g: (2 * g,)}], ids=["jvp", "vjp"])
def test_an_ordered_op_with_a_rule_runs_once(rule):
    seen = []
    double = tg.as_op(lambda x: seen.append(float(x)) or 2 * x, float, ordered=True, **rule)

    def square(x):
        return double(x) ** 2

    def looped(x):
        return tg.scan(lambda c, _: (square(c), None), x, length=2)[0]

    for derivative, expected, calls in [
        (tg.grad(square), 24, [3]),
        (tg.jit(tg.grad(tg.grad(square))), 8, [3]),
        (tg.jit(tg.grad(looped)), 6912, [3, 36]),
    ]:
        seen.clear()
        assert (derivative(3.0), seen) == (expected, calls)
