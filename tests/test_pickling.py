"""What the transforms return can be pickled, deep-copied, and sent to other processes."""

import copy
import inspect
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import scipy.sparse

import tracegrad as tg

X = np.array([0.5, 2.0])
SCALE = 1.0
PACKAGES = ["debug", "distributed", "dnn", "extend", "linalg", "nn", "optim", "random", "sparse", "special"]
WEIGHT = tg.shared(np.array([1.0, 2.0]))


def cubes(x, power=3):
    return SCALE * (x**power).sum()


def with_aux(y, x):
    return cubes(x), y


def reads_global(x):
    return (WEIGHT * x).sum()


@tg.jit(mode="interpret")
@tg.grad
def decorated(x):
    return cubes(x)


def doubled_jvp(primals, tangents):
    return cubes(*primals), 2 * tangents[0].sum()


def forward(x):
    return np.sum(x), x


def backward(x, cotangent):
    return (7 * x * cotangent,)


def with_rule(maker, setter, *rules, function=np.sum):
    custom = maker(function)
    getattr(custom, setter)(*rules)
    return custom


def total(x):
    return x.sum()


def tripled(tangent, result, x):
    return 3 * tangent.sum()


def pulled(primals, cotangent):
    return (4 * cotangent + 0 * primals[0],)


class Model:
    def __init__(self):
        self.w = tg.shared(np.array([1.0, 2.0]), "w", strict=True)
        self.gradient = tg.jit(tg.grad(self.loss, wrt=self.w), mode="interpret")

    def loss(self, x):
        return (self.w**2 * x).sum()

    @tg.jit(mode="interpret")
    def scaled(self, x):
        return self.w * x

    slope = tg.grad(loss, argnums=1)


def by_pickle(x):
    return pickle.loads(pickle.dumps(x))


def by_cloudpickle(x):
    return pickle.loads(cloudpickle.dumps(x))


copiers = pytest.mark.parametrize("copied", [by_pickle, by_cloudpickle, copy.deepcopy])
FUNCTIONS = {
    "grad": (tg.grad(cubes), 3 * X**2),
    "value_and_grad": (tg.value_and_grad(cubes), (8.125, 3 * X**2)),
    "vmap": (tg.vmap(cubes, out_axes=-1), X**3),
    "jacobian": (tg.jacobian(np.sin), np.diag(np.cos(X))),
    "jacfwd": (tg.jacfwd(np.sin), np.diag(np.cos(X))),
    "hessian": (tg.hessian(cubes), np.diag(6 * X)),
    "checkpoint": (tg.grad(tg.checkpoint(cubes)), 3 * X**2),
    "nested": (tg.jit(tg.vmap(tg.grad(tg.grad(np.sin))), mode="interpret"), -np.sin(X)),
    "decorated": (decorated, 3 * X**2),
    "defjvp": (tg.grad(with_rule(tg.custom_jvp, "defjvp", doubled_jvp, function=total)), [2, 2]),
    "defjvps": (tg.grad(with_rule(tg.custom_jvp, "defjvps", tripled)), [3, 3]),
    "defvjp": (tg.grad(with_rule(tg.custom_vjp, "defvjp", forward, backward)), 7 * X),
    "as_op": (tg.jit(tg.grad(tg.as_op(total, ((), float), vjp=pulled)), mode="interpret"), [4, 4]),
    "method": (Model().scaled, [0.5, 4]),
    "method of grad": (Model().gradient, [1, 8]),
}
OPTIMISERS = [
    tg.optim.sgd(tg.optim.warmup(tg.optim.cosine_decay(0.1, 9), 2)),
    tg.optim.momentum(tg.optim.linear_schedule(0.1, 0.3, 4), 0.5, nesterov=True),
    tg.optim.adam(tg.optim.exponential_decay(0.1, 2, 0.5), b1=0.3),
    tg.optim.adamw(tg.optim.piecewise_constant([1], [0.1, 0.2]), eps=0.1, weight_decay=0.4),
]


def assert_gives(function, expected):
    np.testing.assert_allclose(np.hstack(tg.tree.leaves(function(X))), np.hstack(tg.tree.leaves(expected)))


@copiers
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name, copied):
    function, expected = FUNCTIONS[name]
    assert_gives(copied(function), expected)


@copiers
def test_options_survive(copied):
    gradient, aux = copied(tg.grad(with_aux, argnums=(1,), has_aux=True))(4, X)
    assert (gradient[0].tolist(), aux) == ([0.75, 12], 4)
    options = {"static_argnames": "power", "donate_argnums": 0, "dynamic": {"x": -1}, "fastmath": True}
    jitted = tg.jit(cubes, **options, stabilize=False, linalg_errors="nan", mode="interpret", device="cpu")
    assert set(tg.jit.__kwdefaults__) >= set(jitted._jit_cache.options._fields) - {"static", "donated"}
    assert copied(jitted)._jit_cache.options == jitted._jit_cache.options
    sparse = scipy.sparse.csr_array(np.eye(2))
    np.testing.assert_array_equal(copied(tg.sparse.regular_grad(total))(sparse), np.ones((2, 2)))


@copiers
@pytest.mark.parametrize("optimiser", OPTIMISERS)
def test_optimisers(optimiser, copied):
    def trained(optimiser):
        params, state = X, optimiser.init(X)
        for _ in range(3):
            params, state = optimiser.update(params**2, state, params)
        return params

    np.testing.assert_array_equal(trained(copied(optimiser)), trained(optimiser))


@copiers
def test_an_object_and_its_functions_keep_one_set_of_variables(copied):
    original = Model()
    model = copied(original)
    model.w.set_value(np.array([3.0, 4.0]))
    assert (model.w.name, model.w.strict) == ("w", True)
    assert_gives(model.gradient, [3, 16])
    assert_gives(copied(model.slope), [9, 16])
    assert_gives(original.gradient, [1, 8])


def test_a_gradient_is_never_parted_from_its_global_variables():
    gradient = tg.jit(tg.grad(reads_global, wrt=WEIGHT), mode="interpret")
    for dumps in (pickle.dumps, cloudpickle.dumps):
        with pytest.raises(TypeError, match=r"reads_global cannot be pickled.*wrt"):
            dumps(gradient)
    assert_gives(copy.deepcopy(gradient), X)


def test_closures_by_cloudpickle():
    w = tg.shared(X)
    square = tg.custom_jvp(lambda x: x * x)
    square.defjvp(lambda primals, tangents: (square(*primals), 5 * primals[0] * tangents[0]))
    assert_gives(by_cloudpickle(tg.grad(lambda x: (square(w) * x).sum(), wrt=w)), 5 * X * X)


def test_wrappers_look_like_their_functions_and_jit_sees_through_them(monkeypatch):
    gradient = tg.vmap(tg.grad(tg.checkpoint(cubes)))
    assert (gradient.__name__, inspect.signature(gradient)) == ("cubes", inspect.signature(cubes))
    jitted = tg.jit(gradient)
    assert_gives(jitted, 3 * X**2)
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    assert_gives(jitted, 6 * X**2)


def test_pickles_name_only_what_is_public():
    things = [*(function for function, _ in FUNCTIONS.values()), *OPTIMISERS, WEIGHT, tg.random.RandomStreams(0)]
    things += [tg.List([X]), tg.stats.norm(1.0), tg.dnn.RNNBlock("float32", 2, 1, "gru")]
    words = {word for _, word, _ in pickletools.genops(pickle.dumps(things)) if isinstance(word, str)}
    assert {word for word in words if word.startswith("tracegrad.")} == {"tracegrad.optim"}


@pytest.mark.parametrize("package", ["", *PACKAGES])
def test_public_functions_are_pickled_by_their_public_names(package):
    module = getattr(tg, package) if package else tg
    functions = [x for name in module.__all__ if inspect.isfunction(x := getattr(module, name))]
    assert pickle.loads(pickle.dumps(functions)) == functions
    assert {x.__module__ for x in functions} <= {"tracegrad", *(f"tracegrad.{name}" for name in PACKAGES)}


def test_more_pickles_of_the_first_release_open():
    stored = Path(__file__).with_name("release_0_1_more.pickle").read_bytes()
    exported, variable, arrays, frozen, logpdf, block, relu = pickle.loads(stored)
    assert exported.state["w"] is variable and exported(X).tolist() == [0.5, 4]
    assert [x.tolist() for x in arrays] == [[0.5, 2], [2]] and arrays.dtype == np.float32
    assert frozen.logpdf(1.0) == logpdf(1.0, 1.0, 2.0) == pytest.approx(-np.log(2 * np.sqrt(2 * np.pi)))
    assert block == tg.dnn.RNNBlock("float32", 2, 1, "gru") and relu is tg.nn.relu


def test_a_pickle_of_the_first_release_opens():
    stored = Path(__file__).with_name("release_0_1.pickle").read_bytes()
    gradient, variable, stream, optimiser = pickle.loads(stored)
    assert_gives(gradient, np.cos(X))
    assert (variable.name, variable.get_value().tolist()) == ("w", [1, 2])
    assert stream.random() == tg.random.RandomStreams(7).random()
    np.testing.assert_allclose(optimiser.update(X, optimiser.init(X), X)[0], X - 0.1)


SCRIPT = """
import multiprocessing
import joblib, numpy as np, tracegrad as tg

@tg.jit
def factorial(x, n=3):
    return x * factorial(x - 1, n - 1) if n else 1.0

if __name__ == "__main__":
    slope = tg.jit(tg.grad(factorial))
    assert slope(4.0) == 26
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(*pool.map(slope, [3.0, 4.0]))
    print(*joblib.Parallel(2)(joblib.delayed(f)(4.0) for f in (factorial, slope, tg.export(slope, 1.0))))
"""


def test_process_pools(tmp_path):
    (script := tmp_path / "pools.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=200)
    assert done.stdout.split() == ["11.0", "26.0", "11.0", "26.0", "24.0", "26.0", "26.0"], done.stderr
