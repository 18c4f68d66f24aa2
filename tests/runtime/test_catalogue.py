"""Passes are included and excluded by name."""

import numpy as np
import pytest
import scipy.special

import tracegrad as tg
from tests.fuzz.generate import EXACT, SMOOTH, generate
from tests.graphs import assert_agree, normal, op_names
from tracegrad.configuration import Config
from tracegrad.runtime.catalogue import built_in
from tracegrad.stages import observed_by

OPTIONAL = [name for name, entry in built_in().items() if entry.status == "on"]


def recurrence(w, xs):
    return tg.scan(lambda h, x: (np.tanh(w @ h + x), h), np.zeros(len(w)), xs)[1][-1].sum()


def recurrence_gradient(w, xs):
    states, gradient, cotangent = [np.zeros(len(w))], np.zeros_like(w), np.ones(len(w))
    for x in xs[:-1]:
        states.append(np.tanh(w @ states[-1] + x))
    for before, after in zip(states[-2::-1], states[:0:-1], strict=True):
        gradient += np.outer(cotangent * (1 - after**2), before)
        cotangent = w.T @ (cotangent * (1 - after**2))
    return gradient


@pytest.mark.parametrize("names", [*OPTIONAL, ",".join(OPTIONAL)], ids=[*OPTIONAL, "all"])
def test_results_do_not_depend_on_an_optional_pass(names):
    flavour, tolerance = (SMOOTH, 1e-9) if len(names) % 2 else (EXACT, 0)
    program = generate(names, flavour)
    w, xs = normal(20, 20) / 5, normal(6, 20)
    both = tg.jit(lambda args, w, xs: [*program(*args), tg.grad(recurrence)(w, xs)], exclude=names)
    *values, gradient = map(np.asarray, both(program.arguments, w, xs))
    assert_agree(values, program.in_numpy(), tolerance)
    assert_agree([gradient], [recurrence_gradient(w, xs)], 1e-12)


def stages_of(f, *args, **options):
    seen = []
    with observed_by(lambda name: seen.append(name) or np.errstate()):
        tg.jit(f, **options).lower(*args).optimized  # noqa: B018
    return seen


def test_passes_are_stages_and_run_only_if_needed():
    args = normal(4, 4), normal(3, 4)
    assert {"linearize", "transpose", "stabilize", "hoist", "simplify"} <= {*stages_of(tg.grad(recurrence), *args)}
    assert "hoist" not in stages_of(recurrence, *args, exclude="hoist")
    assert stages_of(np.tanh, args[0]) == ["trace", "stabilize", "simplify"]


def test_a_rule_is_excluded():
    assert op_names(tg.jit(lambda x: -(-x)).lower(normal(3)).optimized) == []  # noqa: B002
    assert op_names(tg.jit(lambda x: -(-x), exclude="double_negation").lower(normal(3)).optimized) == ["negative"] * 2  # noqa: B002


def test_optimisations_of_loops_are_excluded():
    def write(x):
        y = np.exp(x)
        y[3] = np.tanh(x).sum()
        return y

    def count(word, **options):
        return tg.jit(write, **options).lower(normal(100)).loops().count(word)

    assert count("kernel in", exclude="fusion") == 4 > count("kernel in")
    assert count("for ", exclude=("fusion", "in_place")) == count("for ", exclude="fusion") + 1


@pytest.mark.parametrize(("name", "sign", "size"), [("winograd", "winograd", 3), ("fft_convolution", "cond(", 31)])
def test_algorithms_of_convolution_are_excluded(name, sign, size):
    x, w = np.zeros((8, 64, 64, 64), np.float32), np.zeros((64, 64, size, size), np.float32)
    assert sign in str(tg.jit(tg.nn.conv).lower(x, w).optimized).replace("winograd.py", "")
    assert sign not in str(tg.jit(tg.nn.conv, exclude=name).lower(x, w).optimized)


def test_settings_take_effect_on_the_next_call():
    cancelling, unstable = tg.jit(lambda x, y: x * y / x), tg.jit(lambda x: np.log(1 + x))
    for _ in range(2):
        assert np.isnan(cancelling(0.0, 2.0)) and unstable(1e-20) == 1e-20
        for name in ("fastmath", "cancel_factor"):
            with tg.config(include_passes=name, exclude_passes=["stabilize"]):
                assert (cancelling(0.0, 2.0), unstable(1e-20)) == (2, 0)
        with tg.config(include_passes="fastmath", exclude_passes="cancel_factor"):
            assert np.isnan(cancelling(0.0, 2.0))
    assert unstable.cache_info().traces == 3


def test_a_function_overrides_the_settings():
    with tg.config(include_passes="fastmath", exclude_passes="stabilize"):
        assert tg.jit(lambda x: np.log(1 + x), include="stabilize")(1e-20) == 1e-20
        assert np.isnan(tg.jit(lambda x, y: x * y / x, exclude="fastmath")(0.0, 2.0))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fast_sigmoid_comes_after_stabilising(dtype):
    x = np.array([*np.linspace(-12, 12, 2001), -np.inf, np.inf, np.nan], dtype)
    got = tg.jit(lambda x: 1 / (1 + np.exp(-x)), include="fast_sigmoid")(x)
    assert got.dtype == dtype and 1e-4 < np.abs(got - scipy.special.expit(x))[:-1].max() < 1e-3
    np.testing.assert_array_equal(got[-3:], [0, 1, np.nan])


def test_bad_names_are_refused():
    with pytest.raises(ValueError, match="'fusoin', but there is no such pass; did you mean 'fusion'"):
        tg.config.exclude_passes = "fusoin"
    with pytest.raises(ValueError, match="exclude names 'simplify', which is required"):
        tg.jit(np.sin, exclude=["hoist", "simplify"])
    with pytest.raises(ValueError, match="'hoist' cannot be both included and excluded"):
        tg.jit(np.sin, include="hoist", exclude="hoist")
    with pytest.raises(ValueError, match="include must be names of passes"):
        tg.jit(np.sin, include=[np.sin])
    assert tg.config.exclude_passes == ()


def test_names_from_the_environment_are_checked_at_the_first_call(monkeypatch):
    monkeypatch.setenv("TRACEGRAD_EXCLUDE_PASSES", "hoist, fusoin")
    monkeypatch.setitem(vars(tg.config), "exclude_passes", Config().exclude_passes)
    assert tg.config.exclude_passes == ("fusoin", "hoist")
    with pytest.raises(ValueError, match=r"config\.exclude_passes names 'fusoin'"):
        tg.jit(np.sin)(1.0)
    monkeypatch.undo()
    tg.config.threads = tg.config.threads  # so that the listeners see the real settings again


def test_only_the_users_checks_are_removed():
    def f(x, i):
        tg.fori_loop(0, 2, lambda _, c: tg.debug.check(x > 0, "x is {}", x) or c, 0)
        return x[i] if x[0] < 0 else -x[i]

    unchecked = tg.jit(f, include="remove_checks")
    assert [unchecked(np.array([first, -2.0]), 1) for first in (-1, 1)] == [-2, 2]
    with pytest.raises(IndexError):
        unchecked(np.array([1, -2.0]), 2)
    with pytest.raises(AssertionError, match="x is"):
        tg.jit(f)(np.array([1, -2.0]), 1)


def test_the_list_shows_what_is_in_force():
    def statuses(*args):
        return {each.name: each.status for each in tg.debug.passes(*args)}

    assert statuses() == {name: entry.status for name, entry in built_in().items()}
    with tg.extend.rewrite(np.sin, name="own")(lambda x: x), tg.config(exclude_passes="hoist"):
        chosen = statuses(tg.jit(np.sin, fastmath=True, stabilize=False, exclude="cancel_term, own"))
        assert statuses()["own"] == "on" and "<table" in tg.debug.passes()._repr_html_()
        assert ["hoist", "off"] in [line.split()[:2] for line in str(tg.debug.passes()).splitlines()]
    assert [chosen[name] for name in ("own", "hoist", "stabilize", "cancel_term")] == ["off"] * 4
    assert [chosen[name] for name in ("cancel_factor", "multiply_add", "simplify")] == ["on", "on", "required"]
