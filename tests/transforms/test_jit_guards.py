"""Python's `if`, `while` and `range` under jit."""

import math
import warnings

import numpy as np
import pytest

import tracegrad as tg
import tracegrad.numpy as tnp
from tests.numpy.compare import assert_same
from tracegrad.trace.guards import MOST_GUARDS
from tracegrad.trace.known import KnownValues
from tracegrad.transforms.jit.paths import MOST_PATHS

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(params=["compile", "interpret"])
def jit(request):
    return tg.jit(mode=request.param)


def halve(x):
    while np.abs(x).max() > 1:
        x = x / 2
    return x


@pytest.mark.parametrize("size", [2, 100_000])
def test_each_path_is_traced_once(jit, size):
    f = jit(halve)
    for top in [0.5, 7, 3, 0.1, 5, 2.5, 100, 7, 0.3]:
        assert_same(f(x := np.linspace(0, top, size)), halve(x))
    assert f.cache_info().traces == 4


@pytest.mark.parametrize(
    ("function", "values", "paths"),
    [
        (lambda x, n: sum(x**k for k in range(n)), [2, 3, 2], 2),
        (lambda x, n: x.reshape(n, -1), [2, 3, 2], 2),
        (lambda x, n: x.reshape(2, 3).sum(n), [0, 1, 0], 2),
        (lambda x, n: [np.sin, np.cos][n](x), [0, 1, 0], 2),
        (lambda x, n: x * {3: 0.5}.get(n, 2.0), [3, 4, 3], 2),
        (lambda x, n: x / math.sqrt(n), [4, 9, 4], 2),
        (lambda x, t: x[: int(t)] * math.floor(-t), [2.25, 2.5, 3.5], 2),
        (lambda x, k: x * sum(k.tolist()), [np.arange(2), np.arange(2), np.ones(2, int)], 2),
        (lambda x, n: x[n : n + 2] + x[:2], [0, 1, 4], 1),
        (lambda x, n: x[n] if n < 6 else x[0], [1, 9, 2, 7], 2),
        (lambda x, t: x[x > t] * x[x > 4], [4.5, 1.5, 2.5, 4.2], 2),
    ],
)
def test_what_python_may_ask(jit, function, values, paths):
    f, x = jit(function), np.arange(6.0)
    for value in values:
        assert_same(f(x, value), function(x, value))
    assert f.cache_info().traces == paths


def test_what_has_no_integer_raises_as_in_python(jit):
    f = jit(lambda t: np.float64(int(t)) + t * 0)
    assert [f(0.5), f(1e30), f(2e30)] == [0, 1e30, 2e30]
    with pytest.raises(ValueError, match="NaN"):
        f(np.nan)


def test_guards_inside_other_transforms(jit):
    def cost(x, flip):
        return tg.scan(lambda c, row: (c + (row**3 if flip > 0 else row), None), 0.0, halve(x))[0]

    f = jit(lambda xs, flip: (tg.grad(cost)(xs[0], flip), tg.vmap(lambda x: x if flip > 0 else -x)(xs)))
    for top, flip, slope in [(0.5, 1.0, 0.75), (2.0, 1.0, 1.5), (2.0, -1.0, 0.5), (0.25, 2.0, 0.1875)]:
        xs = np.full((2, 3), top)
        assert_same(f(xs, flip), (np.full(3, slope), xs * np.sign(flip)))


def test_nothing_runs_on_past_a_failed_guard():
    def collatz(n):
        return tg.while_loop(lambda n: n != 1, lambda n: np.where(n % 2, 3 * n + 1, n // 2), n) if n > 0 else -n

    f = tg.jit(collatz)
    assert [f(np.int64(27)), f(np.int64(0)), f(np.int64(-5))] == [1, 0, 5]


def test_a_failed_guard_leaves_no_effect(jit):
    count, rng = tg.shared(np.zeros(2000)), tg.random.RandomStreams(0)
    expected = tg.random.RandomStreams(0)

    @jit
    def step(x):
        count.set_value(count + 1)
        x += 1
        draw = rng.normal()
        return draw if x.sum() % 2 else -draw

    x = np.zeros(1)
    for calls in range(1, 6):
        assert step(x) == pytest.approx(expected.normal() * (-1) ** (calls + 1), rel=1e-12)
        assert x == calls and (count.get_value() == calls).all()


def test_the_compiled_predicate_decides(jit, monkeypatch):
    evaluate = KnownValues.evaluate
    monkeypatch.setattr(KnownValues, "evaluate", lambda self, value: ~evaluate(self, value))
    f = jit(lambda x: x if x > 0 else x * 0)
    assert [f(2.0), f(-2.0), f(3.0)] == [2, 0, 3]


def test_too_many_paths_run_uncompiled_with_one_warning():
    def scaled(x, n):
        return np.log(1 + x) * len(range(n))

    f = tg.jit(scaled)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for n in [*range(MOST_PATHS + 3), 2, MOST_PATHS]:
            assert f(1e-20, n) == 1e-20 * n
    (warning,) = caught
    assert "tg.cond" in str(warning.message) and "tg.while_loop" in str(warning.message)
    assert (warning.filename, warning.lineno) == (__file__, scaled.__code__.co_firstlineno + 1)
    assert f.cache_info()[:2] == (MOST_PATHS + 4, MOST_PATHS)


def test_too_long_a_path_runs_uncompiled():
    def count_down(x):
        while x > 0:
            x = x - 1
        return x

    f = tg.jit(count_down)
    with pytest.warns(RuntimeWarning, match=f"more than {MOST_GUARDS}"):
        assert f(MOST_GUARDS + 0.5) == -0.5
    assert (f(1.25), f.cache_info().compiles) == (-0.75, 1)


def test_a_constant_needs_no_guard():
    f = tg.jit(lambda x: x * math.sqrt(tnp.linspace(0, 8, 3)[1]) + sum(int(k) for k in tnp.arange(2 * MOST_GUARDS)))
    assert f(1.0) == 2 + sum(range(2 * MOST_GUARDS))


def test_why_it_was_traced_again():
    class Model:
        rate = 1.0

        @tg.jit
        def apply(self, x, name="a"):
            return x["w"] * self.rate * settings["scale"] * weight if x["w"].sum() else x["w"]

    def reason(*args, **kwargs):
        model.apply(*args, **kwargs)
        return model.apply.cache_info().last_retrace

    model, settings, weight, x = Model(), {"scale": 1}, tg.shared(np.ones(1)), {"w": np.ones(2)}
    assert reason({"w": np.ones(3)}) is None
    assert reason(x) == "the argument x['w'] was ndarray f64[3], and is ndarray f64[2]"
    model.rate = 2.0
    assert reason(x) == "<Model>.rate changed"
    settings["scale"] = 2
    assert reason(x) == "settings['scale'] changed"
    weight.set_value(np.ones(2))
    assert reason(x) == "a shared variable changed its shape"
    assert "a condition at " + __file__ in reason({"w": np.zeros(2)})
    assert reason(x, name="a") == "the arguments have a new structure"
    assert reason(x, name="b") == "the static argument name has a new value"


@pytest.mark.parametrize("has_any", [lambda x: x[x > 0].size > 0, lambda x: x[x > 0].shape[0], lambda x: (x > 0).any()])
def test_whether_a_selection_is_empty_has_two_paths(has_any):
    f = tg.jit(lambda x: x[x > 0].mean() if has_any(x) else x.sum())
    assert [f(np.arange(4.0) - k) for k in range(5)] == [2, 1.5, 1, -6, -10]
    assert f.cache_info().compiles == 2


def test_the_length_of_a_selection_is_advised_against():
    f = tg.jit(lambda x: len(x[x > 0]) > 0, mode="interpret")
    with pytest.warns(RuntimeWarning, match=r"x\[mask\].size.*mask.any\(\)"):
        assert all(f(np.arange(50.0) - k) for k in range(MOST_PATHS + 1))
