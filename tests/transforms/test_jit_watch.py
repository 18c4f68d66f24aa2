"""A jitted function is never stale, and is not traced again without reason. The oracle is the plain function."""

import builtins
import collections
import dataclasses
import functools
import gc
import sys
import threading
import types
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tracegrad as tg
from tracegrad.transforms.jit import watch as jit_watch

X = np.array([1.0, 2.0, 3.0])
CASES = []


def case(make):
    """`make()` gives a function of an array, and then functions that each change its result."""
    CASES.append(make)
    return make


def module_of(source, **variables):
    module = types.ModuleType("made_up")
    vars(module).update(variables)
    exec(source, vars(module))
    return module


def assign(target, name, value):
    return lambda: setattr(target, name, value)


def put(target, key, value):
    return lambda: target.__setitem__(key, value)


class Thing:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@case
def global_of_a_helper():
    m = module_of("def helper(x): return x * RATE\ndef f(x): return helper(x)", RATE=2.0)
    return m.f, assign(m, "RATE", 3.0), assign(m, "RATE", X), assign(m, "helper", np.sin)


@case
def shadowed_builtin():
    m = module_of("def f(x): return abs(x)")
    return m.f, assign(m, "abs", np.negative)


@case
def closure_in_nested_code():
    rate = 2.0

    def change():
        nonlocal rate
        rate += 1

    return lambda x: sum([(lambda: x * rate)() for _ in range(2)]), change, change


@case
def module_constant():
    m = module_of("", inner=module_of("", RATE=2.0))
    return lambda x: x * m.inner.RATE, assign(m.inner, "RATE", 3.0), assign(m, "inner", module_of("", RATE=4.0))


@case
def constant_items():
    cfg = {"lr": 2.0, "sizes": [1, 2], "deep": {"k": (1.0, [2.0])}}

    def f(x):
        return x * cfg["lr"] + cfg["sizes"][-1] + cfg["deep"]["k"][1][0]

    return f, put(cfg, "lr", 3.0), lambda: cfg["sizes"].append(9), put(cfg["deep"]["k"][1], 0, 5.0)


@case
def dict_handed_on():
    cfg = {"a": 1.0, "b": 2.0}

    def helper(x, options):
        return x * options.get("c", 1.0) + sum(i * v for i, v in enumerate(options.values()))

    return lambda x: helper(x, cfg), put(cfg, "b", 3.0), put(cfg, "c", 4.0), lambda: cfg.update(a=cfg.pop("a"))


@case
def layers_in_a_loop():
    layers = [Thing(w=X + i) for i in range(3)]

    def f(x):
        for i in range(len(layers)):
            x = x * layers[i].w + 1
        return x

    return f, assign(layers[1], "w", X * 5), lambda: layers.append(Thing(w=2.0)), layers.reverse, layers.pop


@case
def either_of_two_objects():
    a, b, first = Thing(lr=2.0), Thing(lr=3.0), True
    return lambda x: x * (a if first else b).lr + (b if not first else a).lr, assign(a, "lr", 4.0)


@case
def methods_and_properties():
    class Base:
        shift = 1.0

        def scale(self):
            return self.cfg["lr"]

    class Model(Base):
        def scale(self):
            return super().scale() + self.extra

        @property
        def extra(self):
            return self._extra

        @classmethod
        def offset(cls):
            return cls.shift

        def forward(self, x):
            return x * self.scale() + self.offset()

    m = Model()
    m.cfg, m._extra = {"lr": 2.0}, 1.0
    changes = [put(m.cfg, "lr", 3.0), assign(m, "_extra", 5.0), assign(Base, "shift", 7.0)]
    return m.forward, *changes, assign(Base, "scale", lambda self: 0.5), assign(m, "scale", lambda: -1.0)


@case
def callable_object_with_slots():
    class Scale:
        __slots__ = ("factor",)

        def __call__(self, x):
            return x * self.factor

    scale = Scale()
    scale.factor = 2.0
    return scale, assign(scale, "factor", 3.0), assign(Scale, "__call__", lambda self, x: -x)


@case
def class_made_inside():
    m = module_of("class Scale:\n def __init__(self): self.k = RATE\ndef f(x): return x * Scale().k", RATE=2.0)
    return m.f, assign(m, "RATE", 3.0)


@case
def wrappers():
    state, options = Thing(k=2.0), Thing(shift=1.0)

    def decorate(f):
        return lambda *args, **kwargs: f(*args, **kwargs)

    @decorate
    def cost(x, options):
        return np.sum(state.k * (x + options.shift) ** 2)

    f = tg.jit(tg.grad(tg.jit(functools.partial(cost, options=options))))
    return f, assign(state, "k", 3.0), assign(options, "shift", 4.0)


@case
def defaults_and_code():
    weights = [2.0]

    def f(x, w=weights, *, b=1.0):
        return x * w[0] + b

    def g(x, w=None, *, b=None):
        return x

    changes = [put(weights, 0, 3.0), put(f.__kwdefaults__, "b", 5.0), assign(f, "__defaults__", ([7.0],))]
    return f, *changes, assign(f, "__code__", g.__code__)


@case
def attributes_by_name():
    a, b, name = Thing(), Thing(p=1.0), "p"

    def probing(x):
        return x * getattr(a, "lr", 2.0)

    def f(x):
        return probing(x) + getattr(b, name)

    return f, assign(a, "lr", 3.0), assign(b, "p", 4.0)


@case
def optional_attribute():
    a = Thing()
    return lambda x: x * getattr(a, "lr", 2.0), assign(a, "lr", 3.0), assign(a, "lr", 4.0), lambda: delattr(a, "lr")


@case
def attribute_dict():
    class Options(dict):
        def __getattr__(self, name):
            return self[name]

    options = Options(lr=2.0)
    return lambda x: x * options.lr, put(options, "lr", 3.0)


@case
def library_containers():
    flags, recent, chain = {"a"}, collections.deque([1.0]), collections.ChainMap({}, {"lr": 2.0})
    space, counts = types.SimpleNamespace(k=1.0), collections.defaultdict(float, a=1.0)

    def f(x):
        return x * chain["lr"] * space.k + ("b" in flags) + sum(recent) + counts["a"]

    changes = [lambda: flags.add("b"), lambda: recent.append(2.0), put(chain, "lr", 3.0)]
    return f, *changes, assign(space, "k", 2.0), put(counts, "a", 5.0)


@case
def captured_tree():
    params = dataclasses.make_dataclass("Params", ["a", "b"])(X, 2.0)
    return lambda x: x * sum(tg.tree.leaves(params)), assign(params, "a", X + 1), assign(params, "b", 5.0)


@case
def one_list_by_two_names():
    state = Thing(a=[1.0])
    state.b = original = state.a

    def part():
        state.a = [1.0]
        original[0] = 2.0

    return lambda x: x * state.a[0] + state.b[0], part


@case
def containers_that_hold_themselves():
    node = Thing(k=2.0, links=[])
    node.links += [node, node.links]

    def f(x):
        first, _ = node.links
        return x * first.k

    return f, assign(node, "k", 3.0)


@case
def sign_of_zero():
    state = Thing(zero=0.0)
    return lambda x: np.copysign(x, state.zero), assign(state, "zero", -0.0)


@case
def array_reshaped_or_retyped():
    w = np.arange(3.0)
    return lambda x: x + w, assign(w, "shape", (3, 1)), assign(w, "dtype", np.int64)


@case
def array_element():
    w = np.arange(3.0)
    return lambda x: x * w[1], put(w, 1, 5.0)


@case
def initialised_by_the_first_call():
    state = Thing(w=None)

    def f(x):
        if state.w is None:
            state.w = X * 2
        return x * state.w

    return f, assign(state, "w", X * 3), assign(state, "w", None), assign(state, "w", X * 4)


@pytest.mark.filterwarnings("ignore:Setting the (shape|dtype):DeprecationWarning")
@pytest.mark.parametrize("mode", ["compile", "interpret"])
@pytest.mark.parametrize("make", CASES)
def test_changes_are_seen(make, mode):
    f, *changes = make()
    jitted, previous = tg.jit(f, mode=mode), None
    for traces, change in enumerate([lambda: None, *changes], 1):
        change()
        results = [jitted(X) for _ in range(3)]
        want = uncached(f)(X)
        assert not np.array_equal(want, previous)
        for got in results:
            assert_allclose(got, want, rtol=1e-14, strict=True)
        assert jitted.cache_info().traces <= traces
        previous = want


def uncached(f):
    """`f` without its own cache."""
    return f.__wrapped__ if hasattr(f, "cache_info") else f


def test_import_inside_the_function(monkeypatch):
    settings = module_of("", RATE=2.0)
    monkeypatch.setitem(sys.modules, "made_up", settings)

    @tg.jit
    def f(x):
        from made_up import RATE

        return x * RATE

    assert [f(1.0), f(1.0)] == [2, 2]
    settings.RATE = 3.0
    assert f(1.0) == 3


def test_objects_and_functions_as_arguments():
    class Model:
        def forward(self, x):
            return x * self.lr

    model, apply = Model(), tg.jit(lambda g, x: g(x))
    for g in (lambda: model.forward, lambda g=lambda x: model.forward(x): g):
        for model.lr in (2.0, 3.0):
            assert [apply(g(), 1.0), apply(g(), 1.0)] == [model.lr] * 2
    assert apply.cache_info().traces == 4


def test_methods_of_a_tree_argument():
    state = Thing(k=2.0)

    @dataclasses.dataclass
    class Layer:
        w: float

        def __call__(self, x):
            return x * self.w * state.k

    f = tg.jit(lambda layer, x: layer(x))
    assert [f(Layer(2.0), 1.0), f(Layer(3.0), 1.0)] == [4, 6]
    state.k = 5.0
    assert f(Layer(3.0), 1.0) == 15


@pytest.mark.parametrize("mode", ["compile", "interpret"])
@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.T, lambda w: w[1], lambda w: w[::-1, ::2]])
@pytest.mark.parametrize("dtype", ["<f8", ">f8"])
def test_arrays_written_in_place_need_no_trace(view, dtype, mode):
    w = np.arange(12).reshape(3, 4).astype(dtype)
    f = tg.jit(lambda x: x * view(w), mode=mode)
    for _ in range(3):
        assert_allclose(f(2.0), 2 * view(w))
        w *= 3
    assert f.cache_info().traces == 1


def test_a_value_seen_before_reuses_its_specialisation():
    state = Thing()
    f = tg.jit(lambda x: state.act(x) * state.lr)
    for text, state.act in [("2.0", np.sin), ("3.0", np.sin), ("2.0", np.cos)] * 3:
        state.lr = float(text)
        assert f(1.0) == pytest.approx(state.act(1.0) * state.lr)
    assert f.cache_info().traces == 3


def test_a_rebound_array_is_traced_but_not_compiled_again():
    w = X.copy()
    f = tg.jit(lambda x: x * w)
    for _ in range(4):
        w = w + 1
        assert_allclose([f(X), f(X)], [X * w] * 2)
    assert f.cache_info()[:2] == (4, 1)


def test_what_is_not_read_may_change():
    class Trainer:
        def __init__(self):
            self.cfg, self.steps, self.history = {"lr": 2.0, "epoch": 0}, 0, []

        def __repr__(self):
            return f"Trainer({self.steps})"

        @tg.jit
        def step(self, x):
            return x * self.cfg["lr"] * hasattr(x, "shape")

    trainer = Trainer()
    for step in range(3):
        trainer.steps = trainer.cfg["epoch"] = step
        trainer.history.append(trainer.step(1.0))
    assert trainer.step.cache_info().traces == 1


def test_functions_that_count_their_traces():
    count, calls, tally, state = 0, [], {"n": 0, "lr": 2.0}, Thing(n=0, log=[], seen=set())

    def f(x):
        nonlocal count
        count += 1
        calls.append(len(calls))
        tally["n"] += 1
        tally[x.shape] = state.n = state.n + 1
        state.log = [*state.log, x.shape]
        state.seen |= {count}
        return x * tally["lr"]

    first, second = tg.jit(f), tg.jit(f)
    settled = []
    for _ in range(5):
        for jitted in (first, second):
            jitted(X), jitted(X[:2])
        settled.append(count)
    assert settled[-1] == settled[-2] <= 8
    tally["lr"] = 3.0
    assert_allclose(first(X), X * 3)


def test_a_simple_counter_costs_no_trace():
    count, calls = 0, []

    @tg.jit
    def f(x):
        nonlocal count
        count += 1
        calls.append(1)
        return x + 1

    for x in [X, X[:2]] * 3:
        f(x)
    assert (count, len(calls)) == (2, 2)


@pytest.mark.parametrize("kind", ["attribute", "item"])
def test_a_change_by_another_thread_during_the_trace(kind):
    state, cfg = Thing(lr=2.0), {"lr": 2.0}
    reached, changed = threading.Event(), threading.Event()

    @tg.jit
    def f(x):
        y = x * state.lr * cfg["lr"]
        reached.set()
        changed.wait()
        return y

    thread = threading.Thread(target=f, args=(1.0,))
    thread.start()
    reached.wait()
    (vars(state) if kind == "attribute" else cfg)["lr"] = 3.0
    changed.set()
    thread.join()
    assert f(1.0) == 6


def test_self_and_its_arrays_are_not_kept_alive():
    class Model:
        def __init__(self):
            self.layers = [Thing(w=np.arange(6.0).reshape(2, 3), owner=self)]

        @tg.jit
        def forward(self, x):
            return [x * layer.w[1] + layer.w + len(layer.owner.layers) for layer in self.layers]

    model = Model()
    model.forward(X), model.forward(X)
    old = weakref.ref(model.layers[0].w)
    model.layers[0].w = model.layers[0].w + 1
    gc.collect()
    assert old() is None
    model.forward(X), model.forward(X)
    remains = [weakref.ref(model), weakref.ref(model.layers[0].w)]
    del model
    gc.collect()
    assert [ref() for ref in remains] == [None, None]
    assert not Model.forward._jit_cache._specialisations


def test_a_long_list_is_watched_by_identity_and_length():
    data = [1.0] * (jit_watch.LONGEST_CONTAINER + 1)
    f = tg.jit(lambda x: x * sum(data))
    assert f(1.0) == f(1.0) == sum(data)
    data.append(1.0)
    assert f(1.0) == f(1.0) == sum(data)
    data = [2.0] * len(data)
    assert f(1.0) == sum(data)


def test_too_much_to_watch_is_reported(monkeypatch):
    monkeypatch.setattr(jit_watch, "MOST_WATCHES", 20)
    rows = [[1.0] * 10 for _ in range(10)]
    with pytest.warns(RuntimeWarning, match="unseen"):
        tg.jit(lambda x: x * np.sum(rows))(1.0)


@pytest.mark.skipif(sys.version_info < (3, 15), reason="there is no frozendict yet")
def test_what_a_frozen_dict_holds_may_change():
    table = builtins.frozendict(scales=[1.0])
    scaled = tg.jit(lambda x: x * table["scales"][0])
    assert scaled(1.0) == 1
    table["scales"][0] = 3.0
    assert scaled(1.0) == 3


def test_installed_packages_are_read_as_far_as_the_limit(monkeypatch):
    monkeypatch.setattr(jit_watch, "MOST_FOREIGN_FUNCTIONS", 1)
    source = "def near(x): return far(x) * NEAR\ndef far(x): return x * FAR"
    package = module_of(compile(source, "/lib/site-packages/models/layers.py", "exec"), NEAR=1.0, FAR=1.0)
    from_inside, from_outside = tg.jit(package.near), tg.jit(lambda x: package.near(x))
    assert (from_inside(1.0), from_outside(1.0)) == (1, 1)
    package.NEAR = 2.0
    assert (from_inside(1.0), from_outside(1.0)) == (2, 2)
    package.FAR = 3.0
    assert (from_inside(1.0), from_outside(1.0)) == (6, 2)
