"""A loaded function does what the original did, or says why not. The originals, run by NumPy, are the oracle."""

import copy
import dataclasses
import functools
import pickle
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
import scipy.sparse

import tracegrad as tg
from tests.fuzz.generate import SMOOTH, generate
from tests.ops.test_table import DIFFERENTIABLE, PROBLEMS, TABLE, Problem

X = np.array([0.5, -1.0, 2.0])


@pytest.fixture
def loaded(tmp_path):
    def through_a_file(function, *args, run_as="interpret", **kwargs):
        tg.export(function, *args, **kwargs).save(tmp_path / "f.tg")
        return tg.load_function(tmp_path / "f.tg", mode=run_as)

    return through_a_file


def assert_same(got, want):
    for ours, theirs in zip(tg.tree.leaves(got), tg.tree.leaves(want), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-11, strict=True)


def at_line(function, offset):
    return rf"test_functions\.py:{function.__code__.co_firstlineno + offset}\b"


@pytest.mark.parametrize("name", sorted(TABLE)[::12])
def test_a_slice_of_the_table(name, loaded):
    function, args, _ = entry = TABLE[name]
    again = loaded(function, *args)
    assert_same(again(*args), tg.jit(function, mode="interpret")(*args))
    if name in DIFFERENTIABLE:
        point = PROBLEMS[name].point
        assert_same(Problem(entry._replace(function=again)).gradient(point), PROBLEMS[name].gradient(point))


@pytest.mark.parametrize("seed", range(10))
def test_random_programs(seed, loaded):
    program = generate(seed, SMOOTH)
    expected = program.in_numpy()
    assert_same(loaded(tg.jit(program, dynamic=bool(seed % 2)), *program.arguments)(*program.arguments), expected)


def test_it_is_compiled_once_and_called_natively(loaded):
    weights = np.arange(3.0)
    f = loaded(lambda x, rate: np.log(1 + np.exp(x * rate)) @ weights, X, 2.0, run_as="compile")
    weights[:] = 0
    assert_same(f(X, 1000.0), np.float64(4000))
    with ThreadPoolExecutor(2) as pool:
        assert_same(list(pool.map(f, [X] * 4, [0.0] * 4)), [3 * np.log(2)] * 4)
    assert f.cache_info()[:2] == (1, 1)
    assert type(f.__call__) is type(len)
    assert_same(f(X, 0), 3 * np.log(2))


def test_options_of_jit_stay(loaded):
    assert loaded(tg.jit(lambda x: np.log(1 + x), stabilize=False), 1e-20)(1e-20) == 0
    assert np.isnan(loaded(tg.jit(np.linalg.cholesky, linalg_errors="nan"), np.eye(1))(-np.eye(1)))


def test_arguments_are_checked(loaded):
    def f(params, x, power=1, *, how):
        return params["w"] * x**power if params["on"] and how == "scale" else x

    params = {"w": X, "on": True}
    g = loaded(tg.jit(f, static_argnames="power"), params, how="scale", power=2, x=X)
    assert_same(g({"on": True, "w": 2 * X}, X, 2, how="scale"), 2 * X**3)
    for change, error, message in [
        ({"x": X[:2]}, ValueError, r"x was exported as float64\[3\], but is float64\[2\]; .*dynamic"),
        ({"x": X.astype("f")}, TypeError, r"but is float32\[3\]; convert"),
        ({"x": "X"}, TypeError, "but is a str"),
        ({"params": [X]}, TypeError, r"params was exported with the structure dict\('on': \*, 'w': \*\), but has list"),
        ({"params": {"w": X, "on": False}}, ValueError, r"params\['on'\] is static, and was exported as True"),
        ({"power": 2.0}, ValueError, r"exported as 2, but is 2\.0"),
        ({"how": "shift"}, ValueError, "exported as 'scale', but is 'shift'"),
        ({"other": 1}, TypeError, r"exported as f\(params, x, power, \*, how\): .*'other'"),
    ]:
        with pytest.raises(error, match=message):
            g(**{"params": params, "x": X, "power": 2, "how": "scale", **change})


class Pair(NamedTuple):
    left: np.ndarray
    right: float


@dataclasses.dataclass
class Layer:
    pair: Pair
    act: object = tg.tree.static(default=np.tanh)


def test_results_of_users_classes_can_be_passed_back(loaded):
    layer = Layer(Pair(X, 1.0))
    f = loaded(lambda layer: Layer(Pair(layer.act(layer.pair.left), layer.pair.right + 1)), layer)
    twice = f(f(layer))
    assert_same([twice.pair.left, twice.pair.right], [np.tanh(np.tanh(X)), 3.0])
    with pytest.raises(TypeError, match="other static fields"):
        f(Layer(Pair(X, 1.0), np.sin))


class Model:
    def __init__(self):
        self.w, self.stream = tg.shared(X, "w"), tg.random.RandomStreams(3)

    @tg.jit(static_argnums=2, dynamic={"x": 0}, mode="interpret")
    def step(self, x, rate):
        self.w -= rate * x.sum(0) + self.stream.normal(size=3)
        return self.w * 1


def test_it_has_state_of_its_own(loaded, tmp_path):
    model, x = Model(), np.ones((2, 3))
    f = loaded(model.step, x, 0.5)
    assert_same(model.w.get_value(), X)
    assert sorted(f.state) == ["random", "w"]
    assert [id(variable) for variable in tg.shared_variables(f)] == [id(f.state["w"])]
    assert_same([f(x, 0.5), f(x[:1], 0.5)], [model.step(x, 0.5), model.step(x[:1], 0.5)])
    f.save(tmp_path / "later.tg")
    unpickled, w = pickle.loads(pickle.dumps((f, f.state["w"])))
    copies = [tg.load_function(tmp_path / "later.tg", mode="interpret"), unpickled, copy.deepcopy(f), f]
    expected = model.step(x, 0.5)
    assert_same([each(x, 0.5) for each in copies], [expected] * 4)
    assert_same(w.get_value(), expected)
    assert_same(tg.grad(lambda: f(x, 0.5).sum(), wrt=f.state["w"])(), np.ones(3))
    f.state["w"].set_value(np.ones(4))
    for use in (lambda: f(x, 0.5), lambda: f.save(tmp_path / "later.tg")):
        with pytest.raises(ValueError, match=r"exported for the shape \(3,\)"):
            use()


@pytest.mark.parametrize("mode", ["interpret", "compile"])
def test_dynamic_axes(loaded, mode):
    def differences(x, y):
        return (x + y)[1:] - x[:-1]

    f = loaded(tg.jit(differences, dynamic=True), X, X, run_as=mode)
    for x in (np.arange(5.0), X[:0]):
        assert_same(f(x, x), differences(x, x))
    assert f.cache_info().traces == 1
    assert tg.jit(lambda x: f(x, x).shape, mode=mode)(X) == (2,)
    rows = np.arange(8.0).reshape(2, 4)
    assert_same(tg.vmap(f)(rows, rows), np.stack([*map(differences, rows, rows)]))
    in_loop = tg.jit(lambda n, x, y: tg.fori_loop(0, n, lambda _, s: s + f(x, y).sum(), 0.0), dynamic=True, mode=mode)
    assert_same(in_loop(2, X, X), 2 * differences(X, X).sum())
    for call in (f, tg.jit(lambda x, y: f(x, y), mode=mode), functools.partial(in_loop, 1)):
        with pytest.raises(ValueError, match=f"dynamic axes do not suit.*{at_line(differences, 1)}"):
            call(np.ones(3_000_000), X)


def test_nothing_that_relies_on_its_sizes_leaves_a_loop_before_they_are_checked(loaded):
    f = loaded(tg.jit(lambda x, y: (x * y).sum(), dynamic=True), X, X)
    in_loop = tg.jit(lambda n, x, y: tg.fori_loop(0, n, lambda _, total: np.sin(total) + f(x, y), 0.0), dynamic=True)
    graph = in_loop.lower(2, X, X).optimized
    order = [node.op.name for node in graph.all_nodes() if node.op.name == "sum" or "error" in node.params]
    assert order[-2:] == ["check", "sum"]


@pytest.mark.parametrize("mode", ["interpret", "compile"])
def test_errors_name_the_original_line(loaded, mode):
    def pick(x, i):
        if x[0] > 0:
            return x[i]
        return x[0]

    f = loaded(pick, X, 1, run_as=mode)
    assert f(X, 2) == 2
    with pytest.raises(IndexError, match=f"7.*{at_line(pick, 2)}"):
        f(X, 7)
    for call in (f, tg.jit(lambda x, i: f(x, i), mode=mode), tg.grad(f), loaded(f, X, 1)):
        with pytest.raises(ValueError, match=rf"leaves the path that was exported.*tg\.cond.*{at_line(pick, 1)}"):
            call(-X, 7)


def test_markers_keep_their_derivatives(loaded):
    f = loaded(lambda x: (tg.stop_gradient(x) * x + 10 * tg.grad_clip(x, -1, 1)).sum(), X)
    assert_same(tg.grad(f)(X), X + 1)

    with pytest.raises(tg.UnsupportedError, match="it jumps"):
        tg.grad(loaded(tg.extend.grad_undefined(np.sum, "it jumps"), X))(X)

    def exponential(a):
        w, v = np.linalg.eigh(a)
        return (v * np.exp(w) @ v.T).sum()

    assert_same(tg.hessian(loaded(exponential, np.eye(2)))(np.eye(2)), tg.hessian(exponential)(np.eye(2)))


def test_custom_rules_keep_their_first_derivative(loaded):
    table = np.arange(3.0)
    forward = tg.custom_jvp(lambda x, n: (np.round(x) + table, n + 1))
    forward.defjvp(lambda xs, ts: (forward(*xs), (5 * xs[0] * ts[0], ts[1])))
    f = loaded(lambda x: (forward(x, 1)[0] ** 2).sum(), X)
    expected = 10 * X * (np.round(X) + table)
    assert_same([tg.grad(f)(X), tg.jacfwd(f)(X), tg.vmap(tg.grad(f))(X[None])[0]], [expected] * 3)
    assert_same(tg.grad(lambda x: tg.vmap(f)(x).sum())(X[None])[0], expected)
    with pytest.raises(tg.UnsupportedError, match="only its first derivative was exported"):
        tg.hessian(f)(X)

    reverse = tg.custom_vjp(np.sum)
    reverse.defvjp(lambda x: (np.sum(x), x), lambda x, cotangent: (7 * x * cotangent,))
    g = loaded(loaded(reverse, X), X)
    assert_same([tg.grad(g)(X), tg.jit(tg.grad(g))(X)], [7 * X] * 2)
    with pytest.raises(tg.UnsupportedError, match="no forward derivative"):
        tg.jvp(g, (X,), (X,))

    without_rule = loaded(tg.custom_jvp(np.sum), X)
    assert without_rule(X) == 1.5
    with pytest.raises(tg.UnsupportedError, match="has no derivative yet"):
        tg.grad(without_rule)(X)


def test_a_rule_says_nothing_of_what_it_closes_over(loaded):
    def scaled(x, y):
        f = tg.custom_jvp(lambda x: x * y)
        f.defjvps(lambda tangent, result, x: 3 * tangent)
        return f(x)

    f = loaded(scaled, 1.0, 2.0)
    assert tg.grad(f)(1.0, 2.0) == 3
    with pytest.raises(tg.UnsupportedError, match="closes over"):
        tg.grad(f, 1)(1.0, 2.0)


def test_writes_to_arguments(loaded):
    def shift(x, y):
        x[1:] = y[:-1]

    f, x = loaded(shift, X.copy(), X), np.zeros(3)
    assert f(x, X) is None
    assert x.tolist() == [0, 0.5, -1]
    for call in (f, tg.jit(lambda x, _: f(x, x))):
        with pytest.raises(ValueError, match=r"shares? memory"):
            call(x, x)


def test_sparse_arguments_and_results(loaded):
    a, b = scipy.sparse.csr_array(np.eye(3)), scipy.sparse.csr_array(np.tri(3))
    f = loaded(lambda a, x: (a @ x, 2 * a), a, X)
    product, doubled = f(b, X)
    assert_same([product, doubled.toarray()], [b @ X, 2 * np.tri(3)])
    assert_same(tg.grad(lambda x: f(b, x)[0].sum())(X), np.array([3.0, 2, 1]))
    with pytest.raises(TypeError, match=r"structure csr_array\[3, 3\], but has csc_array"):
        f(b.tocsc(), X)


def test_messages_survive(loaded, capsys):
    def checked(x):
        tg.debug.print("x is {:.1f}", x[0])
        tg.debug.check(x[0] > 0, "{} is negative", x[0])

    f = loaded(checked, X, run_as="compile")
    with pytest.raises(AssertionError, match=rf"-0\.5 is negative.*{at_line(checked, 2)}"):
        f(-X)
    assert capsys.readouterr().out == "x is -0.5\n"


def test_what_cannot_be_stored_is_refused():
    def calls_python(x):
        return tg.as_op(np.cumsum, lambda x: x)(x)

    def asks_often(x):
        return sum(1 for i in range(1001) if x[0] > i)

    for function, args, message in [
        (calls_python, (X,), f"cumsum cannot be exported.*{at_line(calls_python, 1)}"),
        (asks_often, (X,), "more than 1000 traced values"),
        (lambda xs: xs[0], (tg.List([X]),), r"argument xs holds a tg\.List"),
        (lambda x: tg.List([x]), (X,), r"result holds a tg\.List"),
        (lambda model, x: model.w * x, (Model(), X), r"argument model cannot be exported.*functools\.partial"),
        (lambda x: (x, object()), (X,), r"result\[1\] cannot be exported"),
    ]:
        with pytest.raises(tg.UnsupportedError, match=message):
            tg.export(function, *args)
    assert_same(tg.export(functools.partial(lambda model, x: model.w * x, Model()), X)(X), X * X)


@pytest.mark.filterwarnings("ignore:this computes float64")
def test_on_a_gpu(gpu, tmp_path):
    w, table = tg.shared(X, "w", device="cuda"), tg.device_put(2 * X)

    def step(x):
        w.set_value(w + x * table)
        return w.sum()

    tg.export(step, tg.device_put(X)).save(tmp_path / "f.tg")
    for device in ("cpu", "cuda:0"):
        f = tg.load_function(tmp_path / "f.tg", device=device)
        result = f(X)
        assert (type(result) is tg.DeviceArray, f.state["w"].device) == (device != "cpu", device)
        assert float(result) == (X + 2 * X * X).sum()
