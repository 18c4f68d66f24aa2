"""Users' rewrite rules. Most of those here are wrong on purpose, so that results show where they applied."""

import numpy as np
import pytest

import tracegrad as tg
from tests.graphs import normal
from tracegrad.extend import rewrite

X, W = normal(3, 4), normal(4, 4)


def assert_close(got, want):
    assert np.asarray(got).dtype == np.asarray(want).dtype
    np.testing.assert_allclose(got, want, rtol=1e-5)


def marked(x):
    return x + 100


def test_a_rule_reaches_compiled_functions_and_is_removed_and_excluded():
    f = tg.jit(lambda x: np.sin(np.cos(x)) * 2)
    for _ in range(2):
        assert_close(f(X), np.sin(np.cos(X)) * 2)
    with rewrite(lambda x: np.sin(np.cos(x)))(marked):
        assert_close(f(X), (X + 100) * 2)
        assert "sin" not in str(f.lower(X).optimized).replace(__file__, "")
        with tg.config(mode="interpret"):
            assert_close(f(X), (X + 100) * 2)
        with tg.config(exclude_passes="marked"):
            assert_close(f(X), np.sin(np.cos(X)) * 2)
    assert_close(f(X), np.sin(np.cos(X)) * 2)


def test_a_rule_replaces_one_of_its_name():
    f, first = tg.jit(np.sin), rewrite(np.sin, name="shift")(marked)
    assert_close(f(X), X + 100)
    with rewrite(np.sin, name="shift")(lambda x: x + 200):
        first.remove()
        assert_close(f(X), X + 200)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtypes", ["ff", "dd", "fd", "ld", "DD"])
def test_operands_broadcast_promote_and_commute(dtypes, dynamic):
    x, b = (X * 3).astype(dtypes[0]), W[0].astype(dtypes[1])
    with rewrite(lambda x, b: np.tanh(x * 2 + b), name="layer")(lambda x, b: x - b):
        assert_close(tg.jit(lambda x, b: np.tanh(b + 2 * x), dynamic=dynamic)(x, b), x - b)
        assert_close(tg.jit(lambda x, b: np.tanh(b + 3 * x), dynamic=dynamic)(x, b), np.tanh(b + 3 * x))


@pytest.mark.parametrize("dynamic", [False, True])
def test_products_and_reductions(dynamic):
    with rewrite(lambda a, b: (a @ b).sum(axis=0), name="sum_first")(lambda a, b: a.sum(axis=0) @ b + 100):
        f = tg.jit(lambda x, w: [(x @ w).sum(0), (x @ w).sum(1)], dynamic=dynamic)
        assert_close(f(X, W)[0], (X @ W).sum(0) + 100)
        assert_close(f(X, W)[1], (X @ W).sum(1))


def test_run_time_sizes_still_broadcast():
    with rewrite(lambda x, y: np.sin(x + y), name="difference")(lambda x, y: x - y):
        f = tg.jit(lambda x, y: np.sin(x + y), dynamic=True)
        for x, y in ((X, W[:3]), (X[:2], W[:2]), (X, W[:1])):
            assert_close(f(x, y), x - y)


def test_a_repeated_operand_must_be_the_same_array():
    with rewrite(lambda x: np.sin(x) * np.cos(x))(marked):
        assert_close(tg.jit(lambda x: np.sin(x + 1) * np.cos(x + 1))(X), X + 101)
        assert_close(tg.jit(lambda x: np.sin(x + 1) * np.cos(x + 2))(X), np.sin(X + 1) * np.cos(X + 2))


def test_a_condition_sees_shapes_and_dtypes():
    with rewrite(np.sin, when=lambda x: x.dtype == np.float32 and x.ndim == 2 and x.shape[0] in (3, None))(marked):
        for x, applies in ((X.astype("f"), True), (X, False), (W.astype("f"), False)):
            assert_close(tg.jit(np.sin)(x), x + 100 if applies else np.sin(x))
        assert_close(tg.jit(np.sin, dynamic=True)(W.astype("f")), W.astype("f") + 100)


def test_in_loops_batches_and_derivatives():
    with rewrite(np.cos)(marked):
        assert_close(tg.jit(lambda x: tg.fori_loop(0, 3, lambda _, y: np.cos(y), x))(X), X + 300)
        assert_close(tg.jit(tg.vmap(tg.grad(np.sin)))(X[0]), X[0] + 100)
    with rewrite(lambda x: np.log(1 + np.exp(x)))(marked):
        assert_close(tg.jit(tg.value_and_grad(lambda x: np.log(1 + np.exp(x))))(0.0), (100.0, 0.5))


def test_on_a_gpu(gpu):
    with rewrite(np.cos)(marked):
        assert_close(np.asarray(tg.jit(np.cos, device="cuda")(X.astype("f"))), X.astype("f") + 100)


def test_rules_that_feed_themselves_or_each_other_end():
    with rewrite(np.sin, name="twice")(lambda x: np.sin(np.sin(x))):
        assert_close(tg.jit(np.sin)(X), np.sin(np.sin(X)))
    with rewrite(np.sin, name="there")(lambda x: np.cos(x)), rewrite(np.cos, name="back")(lambda x: np.sin(x) + 1):
        assert_close(tg.jit(np.sin)(X), np.sin(X) + 1)


def test_constants_as_replacements_and_in_patterns():
    weights = np.arange(4.0)
    with rewrite(lambda x: x - x, name="nothing")(lambda x: 7):
        assert_close(tg.jit(lambda x: x - x, dynamic=True)(X), np.full(X.shape, 7.0))
    with rewrite(lambda x: x.reshape(2, 6), example=(X,), name="rows")(lambda x: (x * weights).reshape(2, 6)):
        assert_close(tg.jit(lambda x: x.reshape(2, 6))(X), (X * weights).reshape(2, 6))


def test_bad_rules_are_refused():
    with pytest.raises(TypeError, match="pattern must be a function"):
        rewrite("tanh")
    with pytest.raises(ValueError, match="must be an identifier, not '<lambda>'"):
        rewrite(np.sin)(lambda x: x)
    with pytest.raises(ValueError, match="'fusion' is the name of a built-in pass"):
        rewrite(np.sin, name="fusion")(marked)
    with pytest.raises(TypeError, match=r"cannot be traced with 1 operand.*example="):
        rewrite(lambda x, y: x + y)(marked)
    for pattern in (lambda x, y: x, lambda x, y: np.sin(x)):
        with pytest.raises(ValueError, match="must compute something from every operand"):
            rewrite(pattern, name="idle")(lambda x, y: x)
    for wrong in (lambda x: x.T, lambda x: x[None], lambda x: x * 1j):
        with rewrite(np.sin, name="unfit")(wrong), pytest.raises(TypeError, match=r"unfit gives .* \(3, 4\) at .*py"):
            tg.jit(lambda x: np.sin(x))(X)
    cell = tg.shared(X)
    with rewrite(np.sin, name="stateful")(lambda x: x + cell), pytest.raises(TypeError, match="shared variables"):
        tg.jit(np.sin)(X)


def test_the_disk_cache_tells_rules_and_passes_apart(tmp_path):
    def result(**options):
        return tg.jit(lambda x, y: np.cos(x) * y / y, **options)(0.0, np.float64(0))

    with tg.config(cache=tmp_path):
        assert np.isnan(result()) and result(include="cancel_factor") == 1
        for shift in (5, 6):
            with rewrite(np.cos, name="shifted")(lambda x, shift=shift: x + shift):
                assert result(include="cancel_factor") == shift
