"""`jit` as a function: arguments, results, static values, the cache and errors."""

import collections
import copy
import dataclasses
import gc
import inspect
import pickle
import subprocess
import sys
import textwrap
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tracegrad as tg
from tracegrad.transforms.jit import cache as jit_cache

X = np.random.default_rng(0).normal(size=(4, 3))
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Layer:
    w: np.ndarray
    scale: object = tg.tree.static(default=1.0)


@tg.jit
def doubled(x, by=2):
    """Doubles."""
    return x * by


@pytest.fixture(params=["compile", "interpret"])
def mode(request):
    return request.param


def twice(f, *args, **kwargs):
    """The first call goes through Python and the second through the native entry."""
    return [f(*args, **kwargs), f(*args, **kwargs)]


def python_calls(f, *args, **kwargs):
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        f(*args, **kwargs)
    finally:
        sys.setprofile(None)
    return names


def run_script(source):
    code = "import numpy as np, tracegrad as tg\n" + textwrap.dedent(source)
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def assert_same_tree(got, want):
    (got_leaves, got_structure), (want_leaves, want_structure) = tg.tree.flatten(got), tg.tree.flatten(want)
    assert got_structure == want_structure
    for a, b in zip(got_leaves, want_leaves, strict=True):
        assert type(a) is type(b)
        assert_array_equal(a, b, strict=True)


# Arguments and results


@pytest.mark.parametrize(
    "tree",
    [
        (X, [X[0], (X[1],)]),
        {"b": X, "a": {2: X[0], 1: None}},
        Pair(X, [X[0]]),
        Layer(X, 3.0),
        collections.OrderedDict(z=X, a=X[0]),
        [np.float32(2), np.array(3.0), np.int8(-4), (), {}],
    ],
)
def test_trees_go_in_and_come_out(tree, mode):
    def f(tree):
        return tg.tree.map(lambda leaf: leaf + leaf if leaf.ndim else leaf, tree), "text", None, 7

    jitted = tg.jit(f, mode=mode)
    for got in twice(jitted, tree):
        assert_same_tree(got, f(tree))
    assert jitted.cache_info().traces == 1


def test_trees_that_look_alike_are_told_apart():
    f = tg.jit(lambda tree: (tree, tg.tree.leaves(tree)[0] + 0))
    a, b = X[0], X[1]
    trees = [(a, b), [a, b], Pair(a, b), (a, b, a), {"p": a, "q": b}, {"q": a, "p": b}, {"p": a, "r": b}, (a, None)]
    trees += [{1: a}, {True: a}, {1.0: a}, Layer(a, 1), Layer(a, 2), (a, b.astype("f4")), (a, b[:2]), (a, b[None])]
    for tree in trees * 2:
        assert repr(f(tree)) == repr((tree, tg.tree.leaves(tree)[0]))
    assert f.cache_info().traces == len(trees)


def test_numbers_are_weak_run_time_values(mode):
    f, x = tg.jit(lambda x, c: x * c, mode=mode), X.astype("f4")
    for c in (2.0, 3.5, 2, -7, np.float64(2), np.float64(0.25), np.array(5.0), np.array(6.0), np.True_, np.False_):
        assert_array_equal(f(x, c), x * c, strict=True)
    assert f.cache_info().traces == 5
    with pytest.raises(OverflowError):
        f(x, 2**63)


def test_usual_calls_run_no_python():
    class Model:
        rate = 2.0

    def f(model, tree, count, *, flag):
        return {"y": [model.rate * tree["x"][0] * count + X[0]], "z": (tree["x"][1] * 2, None)}

    jitted, args = tg.jit(f), (Model(), {"x": (X.T.copy().T, np.float32(1))}, 3)
    jitted(*args, flag=True)
    assert python_calls(jitted, *args, flag=True) == []
    assert_same_tree(jitted(*args, flag=True), f(*args, flag=True))


def test_keywords_in_any_order():
    f = tg.jit(lambda a, b, c=1.0: a - b * c)
    for _ in range(2):
        assert [f(5.0, 1.0), f(b=5.0, a=1.0), f(a=5.0, b=1.0), f(5.0, c=2.0, b=3.0)] == [4, -4, 4, -1]
    assert tg.jit(lambda self, function: self + function)(self=1.0, function=2.0) == 3


def test_any_memory_layout(tmp_path, mode):
    mapped = np.memmap(tmp_path / "x", float, "w+", shape=X.shape)
    mapped[:] = X
    unaligned = np.frombuffer(b"\0" + X.tobytes(), offset=1).reshape(X.shape)
    forms = [X, X.astype(">f8"), unaligned, np.asfortranarray(X), X[::-1], np.broadcast_to(X[0], X.shape), mapped]
    f = tg.jit(lambda x: x * 2, mode=mode)
    for form in [*forms, pickle.loads(pickle.dumps(X))] * 2:
        assert_array_equal(f(form), np.asarray(form) * 2, strict=True)
    assert f.cache_info().traces == 1


def test_results_alias_nothing(mode):
    x, w = X.copy(), X + 1
    for results in twice(tg.jit(lambda x: (x, x, w, x.T, np.ones(3)), mode=mode), x):
        for i, result in enumerate(results):
            assert result.flags.writeable and result.flags.owndata
            assert not any(np.shares_memory(result, other) for other in (x, w, *results[:i]))


def test_no_arguments_and_no_results():
    assert twice(tg.jit(lambda: None)) == [None, None]
    assert [x.shape for x in twice(tg.jit(lambda x: x + 1), np.ones((0, 3)))] == [(0, 3)] * 2


# Static arguments


def test_static_values_are_keyed_by_type_and_bits(mode):
    values = [
        0.0,
        -0.0,
        1,
        1.0,
        True,
        np.float32(1),
        np.float64(1),
        float("nan"),
        "1",
        b"1",
        None,
        1j,
        slice(1),
        10**30,
    ]
    values += [(value,) for value in values] + [[1], [1.0], {1}, {"a": 0.0}, {"a": -0.0}, np.dtype("f4"), np.float32]
    f = tg.jit(lambda value: repr(value), static_argnums=0, mode=mode)
    for value in values:
        assert f(value) == f(copy.deepcopy(value)) == repr(value)
    assert [f(value) for value in values] == list(map(repr, values))
    assert f.cache_info().traces == len(values)


def test_mutable_static_values_are_never_stale(mode):
    f = tg.jit(lambda x, value: x * float(sum(value)), static_argnames="value", mode=mode)
    for value in ([1, 2], np.array([1, 2]), bytearray([1, 2]), collections.deque([1, 2])):
        assert twice(f, 1.0, value) == [3, 3]
        value[0] = 5
        assert twice(f, 1.0, value) == [7, 7]


def test_equal_static_arrays_do_not_share_memory():
    f, first, second = tg.jit(lambda x, w: x * w, static_argnums=1), np.arange(3.0), np.arange(3.0)
    f(1.0, first)
    first += 1
    assert_array_equal(f(1.0, second), second)


def test_a_static_field_that_is_changed_in_place():
    f, layer = tg.jit(lambda layer: layer.w * layer.scale[0]), Layer(X, [2.0])
    twice(f, layer)
    layer.scale[0] = 3.0
    assert_array_equal(f(layer), X * 3)


@pytest.mark.parametrize("options", [{"static_argnums": 1}, {"static_argnums": [-1]}, {"static_argnames": ["n"]}])
def test_static_by_position_or_by_name(options):
    f = tg.jit(**options)(lambda x, n: sum(x for _ in range(n)))
    assert [f(2.0, 3), f(2.0, n=4), f(n=5, x=2.0), f(2.0, 3)] == [6, 8, 10, 6]


def test_bad_options():
    with pytest.raises(ValueError, match="no such parameter"):
        tg.jit(lambda x: x, static_argnames="y")
    with pytest.raises(ValueError, match="1 positional"):
        tg.jit(lambda x: x, static_argnums=1)
    with pytest.raises(ValueError, match="mode must be"):
        tg.jit(lambda x: x, mode="fast")
    with pytest.raises(TypeError, match="takes a function"):
        tg.jit(3)


# The wrapper


def test_metadata_and_pickling():
    assert (doubled.__name__, doubled.__doc__, str(inspect.signature(doubled))) == ("doubled", "Doubles.", "(x, by=2)")
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    assert pickle.loads(pickle.dumps(tg.jit(np.sum)))(np.ones(3)) == 3


def test_methods():
    class Model:
        def __init__(self, rate):
            self.rate = rate

        @tg.jit
        def step(self, x):
            return self.rate * x

    a, b = Model(2.0), Model(3.0)
    assert [a.step(1.0), b.step(1.0), a.step(2.0), Model.step(b, 2.0)] == [2, 3, 4, 6]
    assert a.step.cache_info().traces == 2
    assert (a.step.__name__, str(inspect.signature(a.step))) == ("step", "(x)")
    assert "multiply" in str(a.step.lower(1.0).graph)


def test_inside_a_trace_it_is_inlined():
    w, inner = np.arange(3.0), tg.jit(lambda x: x * x)
    twice(inner, w)
    assert tg.grad(inner)(3.0) == 6
    assert inner.cache_info().traces == 1
    # Run natively on the concrete array, `inner` would freeze the outer function's result.
    seen = []
    tg.jit(lambda x: seen.append(python_calls(inner, w)) or x)(1.0)
    assert "<lambda>" in seen[0]


def test_mode_follows_the_configuration():
    f = tg.jit(lambda x: x + 1)
    twice(f, X)
    with tg.config(mode="interpret"):
        assert "interpret" in python_calls(f, X)
    assert python_calls(f, X) == []
    assert f.cache_info()[:3] == (2, 1, 0)


def test_stabilize_and_fastmath(mode):
    assert tg.jit(lambda x: np.log(1 + x), mode=mode)(1e-20) == 1e-20
    assert tg.jit(lambda x: np.log(1 + x), stabilize=False, mode=mode)(1e-20) == 0
    assert np.isnan(tg.jit(lambda x, y: x * y / x)(0.0, 2.0))
    assert tg.jit(lambda x, y: x * y / x, fastmath=True)(0.0, 2.0) == 2


def test_lower():
    f = tg.jit(lambda x: (np.exp(x), np.exp(x)))
    lowered = f.lower(np.ones(64, "f4"))
    assert (str(lowered.graph).count("exp"), str(lowered.optimized).count("exp")) == (2, 1)
    assert " x float>" in lowered.llvm_ir()
    assert "program:" in lowered.assembly()
    assert f.cache_info()[:3] == (0, 0, 0)


# The cache


def test_clear_cache_unfreezes_what_numpy_computed():
    w = np.ones(3)
    f = tg.jit(lambda x: x * w.sum())
    twice(f, 1.0)
    w *= 2
    f.clear_cache()
    assert f.cache_info()[:3] == (0, 0, 0)
    assert f(1.0) == 6


def test_the_cache_is_bounded_and_keeps_what_is_used(monkeypatch):
    monkeypatch.setattr(jit_cache, "MOST_SPECIALISATIONS", 4)
    f = tg.jit(lambda x, n: x * n, static_argnums=1, mode="interpret")
    for n in range(1, 9):
        assert (f(1.0, 0), f(1.0, n)) == (0, n)
    assert f.cache_info().traces == 9
    f(1.0, 1)
    assert f.cache_info().traces == 10


def test_more_specialisations_than_the_native_entry_tries(monkeypatch):
    monkeypatch.setattr(jit_cache, "MOST_TABLES", 2)
    f = tg.jit(np.sum)
    assert [f(np.ones(n)) for n in [1, 2, 3, 4] * 3] == [1, 2, 3, 4] * 3
    assert f.cache_info()[:3] == (4, 4, 0)


def test_dropping_a_function_frees_its_code():
    f = tg.jit(lambda x: x + 1)
    twice(f, X)
    (executable,) = f._jit_cache._executables.values()
    library = weakref.ref(executable._resources[0])
    del executable, f
    gc.collect()
    assert library() is None


def test_calls_leak_nothing():
    w, label = X + 1, object()
    f = tg.jit(lambda tree, i, label: ({"y": tree["x"][i] * w[0]}, Pair(tree["layer"].w.sum(), label)))
    x, index = X.copy(), np.int64(1)
    tree = {"x": x, "layer": Layer(x[::-1])}

    def exercise(count):
        for _ in range(count):
            f(tree, index, label)
            f(tree, 1, label=label)
            with pytest.raises(IndexError):
                f(tree, 9, label)
        gc.collect()
        return [sys.getrefcount(thing) for thing in (x, w, tree, index, label, x.dtype)], sys.getallocatedblocks()

    counts, blocks = exercise(20)
    counts_after, blocks_after = exercise(500)
    assert counts_after == counts
    assert blocks_after - blocks < 100


# Errors, threads and processes


def test_a_failure_in_compiled_code_names_the_line():
    def pick(x, i):
        return x[i]

    f = tg.jit(pick)
    for _ in range(2):
        with pytest.raises(IndexError, match=rf"index 9 .*test_jit.py:{pick.__code__.co_firstlineno + 1}\)") as caught:
            f(X, 9)
        assert {frame.filename for frame in traceback.extract_tb(caught.tb)} == {__file__}
    assert_array_equal(f(X, -1), X[-1])


def test_bad_arguments():
    f = tg.jit(lambda x: x * 2)
    twice(f, X)
    for bad in (np.ma.masked_less(X, 0), X.astype(np.clongdouble), X.astype(object)):
        with pytest.raises(tg.UnsupportedError, match=r"test_jit\.py"):
            f(bad)
    with pytest.raises(TypeError, match="positional"):
        f(X, X)
    assert f.cache_info().traces == 1


def test_impossible_sizes():
    x = np.ones(100_000)
    for f in (
        lambda x: x[:, None, None] * x[:, None] * x,
        lambda x: x[:, None, None, None] * x[:, None, None] * x[:, None] * x,
    ):
        jitted = tg.jit(f)
        for _ in range(2):
            with pytest.raises(MemoryError):
                jitted(x)


def test_threads_share_one_trace():
    f = tg.jit(lambda x: np.tanh(x @ x).sum(0))
    inputs = [np.random.default_rng(seed).normal(size=(70, 70)) for seed in range(8)] * 20
    with ThreadPoolExecutor(8) as pool:
        for x, got in zip(inputs, pool.map(f, inputs), strict=True):
            assert_allclose(got, np.tanh(x @ x).sum(0), atol=1e-10)
    assert f.cache_info()[:3] == (1, 1, 0)


def test_fork_while_another_thread_traces_and_exit_while_one_runs():
    source = """
        import os, sys, threading, warnings
        warnings.simplefilter("ignore")
        print("llvmlite" in sys.modules, end=" ", flush=True)
        tracing, release = threading.Event(), threading.Event()
        @tg.jit
        def f(x):
            if x.ndim:
                tracing.set()
                release.wait()
            return np.exp(x).sum()
        def forever(x):
            while True:
                f(x)
        threading.Thread(target=forever, args=(np.ones(50_000),), daemon=True).start()
        tracing.wait()
        if os.fork() == 0:
            print(f(0.0), end=" ", flush=True)
            os._exit(0)
        os.wait()
        release.set()
        print(f(np.zeros(50_000)))
    """
    assert run_script(source) == "False 1.0 50000.0"
