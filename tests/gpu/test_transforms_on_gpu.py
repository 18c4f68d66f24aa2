"""Where `jit` and the other transforms run, and state that lives on a GPU."""

import pickle
import subprocess
import sys
import weakref

import numpy as np
import pytest

import tracegrad as tg
import tracegrad.numpy as tnp
from tests.gpu.comparing import assert_on_gpu, normal, on_gpu, spent
from tracegrad.codegen_cpu import support
from tracegrad.ops.loop_batching import for_threads

pytestmark = on_gpu
X = normal(4, 6)


def test_one_function_follows_its_arguments_and_the_setting():
    f, x = tg.jit(lambda x, s: (x * s).sum(0)), tg.device_put(X)
    for s in (2.0, 3.0, 4.0):
        assert type(f(X, s)) is np.ndarray
        assert_on_gpu(f(x, s), (X * s).sum(0))
        assert_on_gpu(f(x[1:], s), (X[1:] * s).sum(0))
        assert_on_gpu(f(x > 0, s), ((X > 0) * s).sum(0))
        with tg.config(device="cuda"):
            assert_on_gpu(f(X, s), (X * s).sum(0))
    assert f.cache_info().traces == 5


def test_the_cpu_can_be_insisted_on():
    x, w = tg.device_put(X), tg.shared(X, device="cuda")
    f = tg.jit(lambda y: (w.set_value(w + y), x * w)[1], device="cpu")
    for times in (2, 3):
        np.testing.assert_allclose(found := f(x), X * X * times, rtol=1e-6)
        assert type(found) is np.ndarray
    assert_on_gpu(w.get_value(), X * 3)


def test_a_captured_array_is_followed_and_not_kept():
    held = {"w": tg.device_put(X)}
    f = tg.jit(lambda i: np.tanh(held["w"].T)[i] + tnp.asarray(held["w"])[:, i])
    for _ in range(2):
        assert_on_gpu(f(1), np.tanh(X.T)[1] + X[:, 1])
    held["w"] *= 2
    assert_on_gpu(f(1), np.tanh(2 * X.T)[1] + 2 * X[:, 1])
    weak, held["w"] = weakref.ref(held["w"]), tg.device_put(-X)
    assert_on_gpu(f(1), np.tanh(-X.T)[1] - X[:, 1])
    assert f.cache_info().compiles == 1
    assert weak() is None
    with pytest.raises(ValueError, match="device array from outside"):
        tg.jit(lambda: held["w"].fill(0))()


def test_host_values_are_never_stale():
    captured = X.copy()
    f = tg.jit(lambda x, s: (x + captured * s).sum(0).cumsum(), device="cuda")
    for s in range(5):
        captured += 1
        assert_on_gpu(f(X, s), (X + captured * s).sum(0).cumsum())


def test_guards():
    def f(x):
        return x * 2 if x.sum() > 0 else -x

    jitted = tg.jit(f)
    for x in [abs(X), -abs(X)] * 2:
        assert_on_gpu(jitted(tg.device_put(x)), f(x))
    assert jitted.cache_info().traces == 2


def test_written_and_donated_arguments():
    def f(x, y):
        x[0] += y[1]
        return y + 1

    jitted, x, host = tg.jit(f, donate_argnums=1), tg.device_put(X), X.copy()
    for _ in range(2):
        assert_on_gpu(jitted(x, tg.device_put(X)), X + 1)
        jitted(host, tg.device_put(X))
    assert_on_gpu(x, host)
    np.testing.assert_allclose(host[0], X[0] + X[1] + X[1])
    with pytest.raises(ValueError, match="shares memory"):
        jitted(x, x.reshape(4, 6))


def test_interpreting_gives_device_arrays_too():
    assert_on_gpu(tg.jit(lambda x: (x + 1, x.sum()), mode="interpret")(tg.device_put(X)), (X + 1, X.sum()))


@pytest.mark.simulated
def test_determinism_is_followed(gpu):
    f, args = tg.jit(lambda i, x: np.bincount(i, x, minlength=9)[:9]), tg.device_put((np.arange(24) % 5, X.ravel()))
    f(*args)
    with tg.config(deterministic=True):
        assert spent(gpu, f, *args)["module_loads"] == 1
        assert_on_gpu(f(*args), np.bincount(np.arange(24) % 5, X.ravel(), minlength=9))


def cost(x):
    return np.sum(np.tanh(x) ** 2)


@tg.custom_vjp
def halved(x):
    return x


halved.defvjp(lambda x: (x, None), lambda _, g: (g / 2,))

TRANSFORMS = {
    "grad": tg.value_and_grad(cost),
    "captured": lambda x: tg.grad(lambda s: cost(x * s))(np.float32(2)),
    "jvp": lambda x: tg.jvp(cost, (x,), (x,)),
    "vjp": lambda x: tg.vjp(np.tanh, x)[1](x),
    "hessian": lambda x: tg.hessian(cost)(x[0]),
    "custom": tg.grad(lambda x: cost(halved(tg.checkpoint(np.sin)(x)))),
    "vmap": lambda x: tg.vmap(lambda s: (x * s).sum())(X[0]),
    "scan": lambda x: tg.scan(lambda c, row: (c + row * x[0], c.sum()), X[0], x),
    "while": lambda x: tg.while_loop(lambda c: c.max() < 9, lambda c: c * 2, x),
    "random": lambda x: tg.random.normal(tg.random.key(0), None, np.float32, x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_without_jit_run_on_the_device(gpu, name):
    f, x = TRANSFORMS[name], tg.device_put(X)
    assert_on_gpu(f(x), f(X))
    if gpu.simulated:
        counts = spent(gpu, f, x)
        assert counts["launches"] and not counts["module_loads"] and counts["downloads"] <= (name == "while")


def test_loops_are_batched_for_threads_only_on_a_gpu():
    seen, x, w = [], tg.device_put(X), tg.shared(X, device="cuda")

    def f(y):
        y = y * 2
        seen.append(for_threads.get())
        return y.sum()

    tg.jit(f)(X), tg.jit(f)(x), tg.jit(f, device="cuda")(X), tg.jit(lambda: f(w))(), tg.grad(f)(x), tg.grad(f)(X)
    tg.jit(f).lower(X).ptx()
    assert seen == [False, True, True, True, True, False, False, True]


def test_a_shared_variable_stays_where_it_was_made():
    w, count = tg.shared(X, device="cuda"), tg.shared(0)
    snapshot = w.get_value()

    @tg.jit
    def step(x):
        tg.update({w: w + x, count: count + 1})

    for _ in range(3):
        step(X)
    w -= X
    w[0] = 1.0
    assert (w.device, count.device, type(count.get_value()), int(count)) == ("cuda:0", "cpu", np.ndarray, 3)
    assert_on_gpu([snapshot, w[1:] + 0, w[0]], [X, 3 * X[1:], np.ones(6, np.float32)])
    w.set_value(X[0].astype(np.float16))
    count.set_value(tg.device_put(np.int8(9)))
    assert_on_gpu(pickle.loads(pickle.dumps(w)).get_value(), X[0].astype(np.float16).astype(np.float32))
    assert type(count.get_value()) is np.ndarray
    with tg.givens({w: X[1]}):
        assert_on_gpu(tg.jit(lambda: w * 2)(), X[1] * 2)
    with pytest.raises(ValueError, match="read-only"):
        w.fill(0)


def test_a_shared_variable_owns_its_value_unless_it_borrows():
    x = tg.device_put(X)
    own, borrowed = tg.shared(x), tg.shared(x, borrow=True)
    x += 1
    assert_on_gpu([own.get_value(), borrowed.get_value()], [X, X + 1])
    with tg.config(device="cuda"):
        assert (tg.shared(1.0).device, tg.shared(x, device="cpu").device) == ("cuda:0", "cpu")


def test_a_failed_call_changes_no_variable():
    w = tg.shared(X, device="cuda")
    with pytest.raises(IndexError):
        tg.jit(lambda i: (w.set_value(w + 1), w[i]))(9)
    assert_on_gpu(w.get_value(), X)


@pytest.mark.parametrize("is_jitted", [True, False])
def test_training_with_an_optimiser_and_a_random_stream(gpu, is_jitted):
    def trained(device):
        w, rng, optimiser = tg.shared(X, device=device), tg.random.RandomStreams(1), tg.optim.adam(0.1)
        state = optimiser.init(w)

        def step():
            gradient = tg.grad(lambda: cost(w * rng.normal(size=w.shape, dtype=np.float32)), wrt=w)()
            optimiser.update(tg.optim.clip_by_global_norm(gradient, 1.0), state, w)

        step = tg.jit(step) if is_jitted else step
        step(), step()
        if gpu.simulated and is_jitted:
            assert not spent(gpu, step).keys() & {"downloads", "synchronizations"}
        return w.get_value(), tg.jit(lambda: rng.integers(100, size=3))(), rng.get_state()

    found, expected = trained("cuda"), trained("cpu")
    assert_on_gpu(found[0], expected[0])
    assert type(found[1]) is np.ndarray  # the stream draws nothing to the GPU
    np.testing.assert_equal(found[1:], expected[1:])


def test_the_cpu_loads_no_part_of_the_back_end():
    source = (
        "import sys, numpy, tracegrad as tg; tg.jit(tg.grad(numpy.sum))(numpy.ones(3));"
        "print([name for name in sys.modules if name.startswith(('cuda', 'tracegrad.codegen_ptx'))])"
    )
    assert subprocess.run([sys.executable, "-c", source], capture_output=True, text=True).stdout == "[]\n"


@pytest.mark.parametrize("reason", ["argument", "captured", "shared", "option"])
def test_a_product_on_the_gpu_begins_no_routine_for_the_cpu(reason, monkeypatch):
    monkeypatch.setattr(support, "begin_product", lambda name, machine: pytest.fail(f"{name} was begun"))
    a = normal(32, 32)
    x = tg.device_put(a) if reason == "argument" else a
    w = tg.device_put(a) if reason == "captured" else tg.shared(tg.device_put(a)) if reason == "shared" else a
    assert_on_gpu(tg.jit(lambda x: x @ w, device="cuda" if reason == "option" else None)(x), a @ a)
