"""`jit(dynamic=...)`: one trace and one compilation for every size, and NumPy's rules where sizes meet."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest

import tracegrad as tg
import tracegrad.numpy as tnp
from tests.numpy.compare import assert_same


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def assert_close(got, want):
    for ours, theirs in zip(tg.tree.leaves(got), tg.tree.leaves(want), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-10, atol=1e-11, strict=True)


def assert_once(jitted):
    assert jitted.cache_info()[:2] == (1, 1), jitted.cache_info().last_retrace


def cost(x, y):
    return np.sum(np.sin(x) * y) + np.sum((x[1:] - y[:-1]) ** 2)


@tg.custom_jvp
def steps(x):
    return x[1:] - x[:-1]


steps.defjvp(lambda xs, ts: (steps(*xs), 2 * steps(*ts)))


@tg.custom_vjp
def scaled(x, y):
    return x * y


scaled.defvjp(lambda x, y: (scaled(x, y), (x, y)), lambda saved, g: (3 * g * saved[1], g * saved[0]))


@tg.custom_vjp
def wave(x):
    return np.sin(x)


wave.defvjp(lambda x: (wave(x), x[1:]), lambda saved, g: (np.concatenate([g[:1], wave(saved) * g[1:]]),))


def square_roots(a):
    return tg.custom_root(lambda root: root * root - a, a, lambda f, start: np.sqrt(start))


def smoothed(u, y):
    u = u.copy()
    u[1:-1] = (u[2:] + u[:-2]) / 2 + y[1:-1]
    return u


def assigned(x, y):
    z = tnp.zeros((x.shape[0] + 1, x.shape[1]))
    z[1:] = x
    z[:-1] += y
    z[z < 0] = 0
    z[::2, :1] *= 2
    return z


def trained(x, y):
    optimiser = tg.optim.adam(0.1)
    return optimiser.update(tg.grad(cost)(x, y), optimiser.init(x), x)[0]


# Each takes two matrices of one shape.
FUNCTIONS = {
    "elementwise": lambda x, y: (x + y, np.where(x > y, x, 0), x.sum(0) * y, x.sum(1, keepdims=True) - y),
    "shapes": lambda x, y: (x.reshape(-1) * y.ravel(), (x.T.ravel() * 2).reshape(y.shape), np.vstack([x, y[::-2]])),
    "products": lambda x, y: (np.tanh(x @ y.T + 1), x.T @ y, x @ y.sum(0), np.einsum("ij,ij->j", x, y)),
    "pairs": lambda x, y: tg.value_and_grad(lambda x: np.exp(-((x[:, None] - y) ** 2).sum(-1)).sum())(x),
    "grad": tg.value_and_grad(cost, (0, 1)),
    "jvp": lambda x, y: tg.jvp(lambda x: np.sin(x[1:]), (x,), (y,)),
    "vjp": lambda x, y: tg.vjp(lambda x: np.sin(x[1:]), x)[1](y[:-1]),
    "hessian": lambda x, y: tg.hessian(cost)(x.sum(1), y.sum(1)),
    "jacobian": lambda x, y: [jac(lambda v: np.tanh(y @ v))(x.sum(0)) for jac in (tg.jacfwd, tg.jacrev)],
    "vmap": lambda x, y: (tg.vmap(tg.grad(cost))(x, y), tg.vmap(lambda a, b: a[1:] * b[:-1], 1)(x, y)),
    "scan": lambda x, y: tg.scan(lambda c, xy: (c * xy[0] + xy[1], np.diff(c)), y.sum(0), (x, y)),
    "scan_grad": tg.grad(lambda x, y: np.sum(tg.fori_loop(0, 3, lambda _, u: smoothed(u, y), x) ** 2), (0, 1)),
    "while": tg.grad(lambda x, y: tg.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, y * s[1]), (0, x))[1].sum()),
    "cond": tg.value_and_grad(lambda x, y: (tg.cond(x.sum() > 0, lambda: x[1:], lambda: y[:-1] * 2) * x[1:]).sum()),
    "checkpoint": tg.grad(lambda x, y: tg.checkpoint(lambda x: np.sin(x * y)[1:])(x).sum()),
    "segments": tg.grad(
        lambda x, y: tg.scan(lambda c, r: (np.sin(c + r), None), y.sum(0), x, checkpoint=True)[0].sum()
    ),
    "custom_jvp": tg.grad(lambda x, y: tg.grad(lambda x: (steps(x) ** 2 * y[1:]).sum())(x).sum(0) @ y.sum(0)),
    "custom_vjp": tg.grad(lambda x, y: np.sin(scaled(x, y)).sum(), (0, 1)),
    "custom_twice": tg.grad(lambda x, y: (tg.grad(lambda x: (wave(x) ** 2).sum())(x) * y).sum()),
    "sizes_in_a_body": lambda x, y: tg.map(lambda row: tnp.ones(2 * y.shape[0] + 1) * row.sum(), x),
    "custom_root": tg.grad(lambda x, y: square_roots((x * x + y * y).sum(0) + 1).sum()),
    "random": lambda x, y: (
        tg.random.normal(tg.random.key(0), x.shape) + y,
        tg.random.uniform(tg.random.key(1), x.shape, minval=x, maxval=np.exp(y) + x),
        tg.random.permutation(tg.random.key(2), x),
    ),
    "nn": tg.grad(lambda x, y: (tg.nn.log_softmax(tg.nn.layer_norm(x, y.sum(0), x.sum(0))) * y).sum(), (0, 1)),
    "optim": trained,
    "assignment": assigned,
    "masks": tg.value_and_grad(lambda x, y: (x[y > 0] * y[y > 0]).sum() + np.sum(x[x.sum(1) > 0] ** 2), (0, 1)),
}
SHAPES = [(1, 1), (0, 3), (5, 2), (3, 1), (1, 4), (2, 2), (70, 37)]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_compilation_serves_every_size(name):
    function, first = FUNCTIONS[name], list(FUNCTIONS).index(name) % 3
    jitted = tg.jit(function, dynamic=True)
    for shape in SHAPES[first:] + SHAPES[:first] + [(4, 0)] * (name != "nn"):
        x, y = normal(*shape), normal(*shape, seed=1)
        assert_close(jitted(x, y), function(x, y))
    assert_once(jitted)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_any_size_may_come_first(name):
    counts = set()
    for first in (1, 1), (0, 1), (2, 2):
        jitted = tg.jit(FUNCTIONS[name], dynamic=True, mode="interpret")
        for shape in first, (4, 3):
            jitted(normal(*shape), normal(*shape, seed=1))
        counts.add(jitted.cache_info().traces)
    assert counts == {1}


def test_only_the_named_axes_vary():
    jitted = tg.jit(lambda w, x: np.tanh(x @ w).sum(0), dynamic={"x": 0})
    for rows in (3, 0, 1, 900):
        assert_close(jitted(normal(4, 5), x=normal(rows, 4)), np.tanh(normal(rows, 4) @ normal(4, 5)).sum(0))
    assert_once(jitted)
    jitted(normal(4, 6), x=normal(3, 4))
    assert jitted.cache_info().compiles == 2


def test_trees_methods_and_pandas_values():
    class Model:
        @tg.jit(dynamic={"batch": (0,)})
        def loss(self, batch):
            return (batch["x"].sum(1) * batch["rest"][0]).sum() * batch["rest"][1]

    model = Model()
    for rows in (4, 0, 1, 9):
        x, y = normal(rows, 2), normal(rows)
        assert_close(model.loss({"x": pd.DataFrame(x), "rest": (pd.Series(y), 2.0)}), x.sum(1) @ y * 2)
    assert_once(model.loss)


def test_a_key_is_an_argument_like_any_other():
    jitted, key = tg.jit(lambda key, x: tg.random.normal(key, x.shape), dynamic=True), tg.random.key(3)
    for size in (2, 0, 7):
        assert_same(jitted(key, np.ones(size)), tg.random.normal(key, (size,)))
    assert_once(jitted)


def test_written_arguments():
    def update(x, y):
        x[1:] += y[:-1]

    jitted = tg.jit(update, dynamic=True)
    for size in (3, 0, 1, 50):
        ours, theirs = normal(size), normal(size)
        jitted(ours, normal(size, seed=1))
        update(theirs, normal(size, seed=1))
        assert_same(ours, theirs)
    assert_once(jitted)


def test_shared_variables_take_sizes_that_fit():
    total = tg.shared(np.zeros(3))
    add = tg.jit(lambda x: total.set_value(total + x.sum(0)), dynamic=True)
    for rows in (2, 0, 5):
        add(np.ones((rows, 3)))
    assert_once(add)
    with pytest.raises(ValueError, match=r"\(3,\) \(4,\)"):
        add(np.ones((2, 4)))
    assert_same(total.get_value(), np.full(3, 7.0))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x * y,
        lambda x, y: np.broadcast_arrays(x, y),
        lambda x, y: np.linspace(x, y, 3),
        lambda x, y: x[..., None, None] @ y[..., None, None],
        lambda x, y: np.einsum("...,...", x, y),
        lambda x, y: tg.grad(lambda x: np.sin(x * y).sum())(x),
        lambda x, y: tg.fori_loop(0, 2, lambda _, total: total + (x * y).sum(), 0.0),
    ],
)
def test_a_size_of_one_broadcasts(function):
    jitted = tg.jit(function, dynamic=True)
    for first, second in [(3, 3), (1, 4), (5, 1), (1, 1), (1, 0), (2, 2), (1, 2)]:
        assert_close(jitted(normal(first), normal(second, seed=1)), function(normal(first), normal(second, seed=1)))
    assert jitted.cache_info().traces == 3


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, y: x + y, r"broadcast together with shapes \(2, 2\) \(3, 3\)"),
        (lambda x, y: x @ y, r"\(2, 2\) and \(3, 3\)"),
        (lambda x, y: np.concatenate([x, y]), r"\(2, 2\).*\(3, 3\)"),
        (lambda x, y: x.reshape(y.shape), r"\(2, 2\) into shape \(3, 3\)"),
        (tg.vmap(lambda a, b: a.sum() + b.sum()), "has 3 instances, but args.0. has 2"),
        (lambda x, y: tg.scan(lambda c, _: (c, None), 0, (x, y)), r"has 2 rows, but xs\[1\] is f64\[3, 3\]"),
    ],
)
def test_sizes_that_differ_raise_with_the_real_shapes(function, message, warm):
    jitted = tg.jit(function, dynamic=True)
    if warm:
        jitted(normal(4, 4), normal(4, 4))
    with pytest.raises(ValueError, match=message + ".*test_jit_dynamic.py"):
        jitted(normal(2, 2), normal(3, 3))


def test_sizes_need_not_agree_in_a_branch_that_does_not_run():
    jitted = tg.jit(lambda x, y, add: tg.cond(add, lambda: (x + y).sum(), x.sum), dynamic=True)
    assert jitted(np.ones(2), np.ones(3), np.False_) == 2
    assert jitted(np.ones(1), np.ones(3), np.True_) == 6
    assert jitted(np.ones(4), np.ones(4), np.True_) == 8
    with pytest.raises(ValueError, match="differ on axis 0"):
        jitted(np.ones(2), np.ones(3), np.True_)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (np.cov, [[(3, 4)], [(1, 4)]]),
        (lambda p, k: np.polyint(p, 2, k), [[(3,), (2,)], [(3,), (1,)]]),
        (lambda x, at, new: np.insert(x, (at > 0).astype(int), new), [[(3,), (2,), (2,)], [(3,), (1,), (2,)]]),
        (lambda x, new: (np.putmask(y := x.copy(), x > 0, new), y)[1], [[(9,), (2,)], [(9,), (0,)]]),
        (lambda x: tg.cond(x > 0, x.sum, x.min), [[(1,)]]),
    ],
)
def test_numpys_special_cases(function, shapes):
    jitted = tg.jit(function, dynamic=True)
    for args in ([normal(*shape) for shape in call] for call in shapes):
        assert_close(jitted(*args), function(*args))


_RESIZING = {
    "convolve": lambda x, k: np.convolve(x, k),
    "correlate": lambda x, k: np.correlate(x, k, "same"),
    "sliding windows": lambda x, k: np.lib.stride_tricks.sliding_window_view(x, 3),
    "split": lambda x, k: np.split(x, 2)[1],
    "array_split": lambda x, k: np.array_split(x, 3)[1],
    "padded transform": lambda x, k: np.fft.irfft(np.fft.rfft(x, 2 * x.shape[0])).round(6) + 0,
    "polydiv": lambda x, k: np.polydiv(x, k)[0],
    "packbits": lambda x, k: np.packbits(x > 2),
    "wider view": lambda x, k: x.astype(np.uint8).view(np.uint16),
    "half": lambda x, k: x[: x.shape[0] // 2],
}


@pytest.mark.parametrize("name", _RESIZING)
def test_a_size_that_follows_from_outer_ones_leaves_a_body(name):
    def both(rows, k):
        f = partial(_RESIZING[name], k=k)
        return tg.map(f, rows), tg.cond(k[0] > 0, lambda: f(rows[0]), lambda: f(rows[1]))

    jitted, k = tg.jit(both, dynamic=True), np.array([1.0, 2, -1])
    for length in (8, 4):
        rows = np.arange(2.0 * length).reshape(2, -1) + 1
        want = np.stack([_RESIZING[name](row, k) for row in rows])
        assert_same(jitted(rows, k), (want, want[0]))
    assert jitted.cache_info().traces == 1


@pytest.mark.parametrize(
    ("name", "length"),
    [("convolve", 0), ("sliding windows", 2), ("split", 3), ("padded transform", 0), ("wider view", 3)],
)
def test_such_a_size_is_checked_only_if_its_branch_runs(name, length):
    def f(x, k, runs):
        return tg.cond(runs, lambda: _RESIZING[name](x, k).sum().astype(float), lambda: k.sum())

    jitted = tg.jit(f, dynamic=True)
    jitted(np.ones(8), np.ones(3), np.True_)
    assert jitted(np.ones(length), np.ones(3), np.False_) == 3
    with pytest.raises(ValueError):
        jitted(np.ones(length), np.ones(3), np.True_)


def test_a_size_that_follows_from_outer_ones_broadcasts_in_a_branch():
    def f(x, k):
        return tg.cond(k[0] > 0, lambda: (np.correlate(x, k, "full") * k).sum(), x.sum)

    assert tg.jit(f, dynamic=True)(np.arange(4.0), np.array([2.0])) == 24


def test_an_error_does_not_overtake_the_branch_that_avoids_it():
    def f(x):
        return tnp.zeros(x.shape[0] - 3) if x.sum() > 0 else x

    jitted = tg.jit(f, dynamic=True)
    assert_same(jitted(np.ones(5)), np.zeros(2))
    assert_same(jitted(-np.ones(2)), -np.ones(2))
    with pytest.raises(ValueError, match="negative dimensions"):
        jitted(np.ones(2))


def test_a_result_too_large_to_exist_raises_only_on_its_own_path():
    def f(x, stop):
        return x[:1] if stop else x[:, None, None] * x[:, None] * x

    jitted, long = tg.jit(f, dynamic=True), np.ones(1 << 21)
    assert jitted(np.ones(2), 0).shape == (2, 2, 2)
    with pytest.raises(MemoryError):
        jitted(long, 0)
    assert_same(jitted(long, 1), np.ones(1))


def test_len_compiles_for_each_size_and_warns_once():
    jitted = tg.jit(lambda x: x.sum() / len(x), dynamic=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [jitted(np.full(size, 3.0)) for size in (2, 3, 4, 2)] == [3] * 4
    assert ["x.shape[0]" in str(warning.message) for warning in caught] == [True]
    assert jitted.cache_info().compiles == 3


@pytest.mark.parametrize(
    ("dynamic", "error", "message"),
    [
        ("x", TypeError, "must be True, False or a dict"),
        (1, TypeError, "must be True, False or a dict"),
        ({"y": 0}, ValueError, "no such parameter"),
        ({0: 0}, TypeError, "names of parameters"),
        ({"x": 0.5}, TypeError, "axes of 'x'"),
        ({"x": True}, TypeError, "axes of 'x'"),
        ({"x": (0, 2)}, ValueError, "axis 2 of 'x', which has 2 axes"),
    ],
)
def test_bad_options(dynamic, error, message):
    with pytest.raises(error, match=message):
        tg.jit(lambda x: x, dynamic=dynamic)(np.ones((2, 2)))


def test_an_empty_array_takes_a_shape_of_run_time_size():
    f = tg.jit(lambda x, y: (x * 2).reshape(y.shape) + y, dynamic={"y": 0})
    assert f(np.ones((3, 0)), np.ones((0, 2))).shape == (0, 2)
