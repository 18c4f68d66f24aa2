import numpy as np
import pytest
from numpy.testing import assert_allclose

import tracegrad as tg
from tracegrad import optim

GRADIENTS = np.random.default_rng(0).standard_normal((5, 4))
START = np.array([1.0, -2.0, 0.5, 3.0])


def heavy_ball(rates, beta=0.0, nesterov=False):
    p, v = START, 0
    for g, rate in zip(GRADIENTS, rates, strict=True):
        v = beta * v + g
        p = p - rate * (g + beta * v if nesterov else v)
    return p


def reference_adam(rates, b1=0.9, b2=0.999, eps=1e-8, decay=0.0):
    p, m, v = START, 0, 0
    for t, (g, rate) in enumerate(zip(GRADIENTS, rates, strict=True), 1):
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
        p = p * (1 - rate * decay) - rate * (m / (1 - b1**t)) / (np.sqrt(v / (1 - b2**t)) + eps)
    return p


CASES = {
    "sgd": (optim.sgd(0.1), heavy_ball([0.1] * 5)),
    "momentum": (optim.momentum(0.1), heavy_ball([0.1] * 5, 0.9)),
    "nesterov": (optim.momentum(0.1, 0.8, nesterov=True), heavy_ball([0.1] * 5, 0.8, True)),
    "adam": (optim.adam(0.1, eps=1e-3), reference_adam([0.1] * 5, eps=1e-3)),
    "adamw": (
        optim.adamw(lambda step: 1 / (step + 2), 0.8, 0.9, weight_decay=0.1),
        reference_adam(1 / np.arange(2, 7), 0.8, 0.9, decay=0.1),
    ),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_arrays_against_numpy(name, compiled):
    opt, expected = CASES[name]
    params = {"double": START, "single": START.astype(np.float32), "name": "net", "ids": np.arange(2)}
    update, state = tg.jit(opt.update) if compiled else opt.update, opt.init(params)
    for g in GRADIENTS:
        params, state = update({**params, "double": g, "single": g}, state, params)
    assert_allclose(params["double"], expected, rtol=1e-12, strict=True)
    assert_allclose(params["single"], expected.astype(np.float32), rtol=1e-5, strict=True)
    assert (params["name"], params["ids"].tolist(), state["step"]) == ("net", [0, 1], 5)
    assert not compiled or update.cache_info().traces == 1


@pytest.mark.parametrize("way", ["eager", "jit", "scan"])
@pytest.mark.parametrize("name", CASES)
def test_shared_variables_are_updated_in_place(name, way):
    opt, expected = CASES[name]
    w = tg.shared(START)
    state = opt.init([w])

    def step(g):
        params, new_state = opt.update([g], state, [w])
        assert params[0] is w and new_state["step"] is state["step"]

    if way == "scan":
        tg.jit(lambda gs: tg.scan(lambda _, g: (None, step(g)), None, gs))(GRADIENTS)
    else:
        list(map(tg.jit(step) if way == "jit" else step, GRADIENTS))
    assert_allclose(w, expected, rtol=1e-12)


def test_traced_and_shared_rates():
    single = START.astype(np.float32)

    def step(rate):
        opt = optim.sgd(rate)
        return opt.update(single, opt.init(single), single)[0]

    assert_allclose(tg.jit(step)(np.float64(0.25)), 0.75 * single, strict=True)
    assert tg.grad(lambda rate: step(rate).sum())(0.25) == -START.sum()
    rate = tg.shared(0.5)
    compiled = tg.jit(lambda: step(rate))
    assert_allclose(compiled(), 0.5 * single)
    rate.set_value(1.0)
    assert not compiled().any()


def test_half_precision_keeps_its_dtype_and_does_not_underflow():
    opt, p = optim.adam(0.125), np.ones(2, np.float16)
    new, _ = opt.update(np.array([1e-4, 0], np.float16), opt.init(p), p)
    assert_allclose(new, np.array([0.875, 1], np.float16), strict=True)


@pytest.mark.parametrize("wrap", [lambda f: f, tg.jit])
def test_clipping(wrap):
    clip = wrap(optim.clip_by_global_norm)
    grads = [np.float32([3e20]), {"b": np.array([[4e20]])}]
    clipped = clip(grads, 1.0)
    assert_allclose(clipped[0], np.float32([0.6]), rtol=1e-6, strict=True)
    assert_allclose(clipped[1]["b"], [[0.8]], rtol=1e-6)
    assert clip(START, 100.0).tolist() == START.tolist()
    assert clip(np.zeros(2), 1.0).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (optim.linear_schedule(1, 0.5, 2), [1, 0.75, 0.5, 0.5]),
        (optim.cosine_decay(1, 3, 0.2), [1, 0.8, 0.4, 0.2]),
        (optim.exponential_decay(1, 2, 0.25), [1, 0.5, 0.25, 0.125]),
        (optim.piecewise_constant([1, 3], [3.0, 2.0, 1.0]), [3, 2, 2, 1]),
        (optim.warmup(optim.linear_schedule(1, 0, 4), 2), [0.5, 1, 1, 0.75]),
    ],
)
def test_schedules(schedule, expected):
    assert_allclose([schedule(step) for step in range(4)], expected)
    assert_allclose(tg.jit(schedule)(np.arange(4)), expected)


def test_mistakes():
    opt, w = optim.adam(), tg.shared(START)
    with pytest.raises(ValueError, match=r"shape \(\), but its parameter has \(4,\)"):
        opt.update([START, 1.0], opt.init([w, START]), [w, START])
    assert w.tolist() == START.tolist()
    with pytest.raises(ValueError, match="trees differ"):
        opt.update([START], opt.init({"w": w}), {"w": w})
    with pytest.raises(ValueError, match="b2"):
        optim.adam(b2=1)


@pytest.mark.parametrize(
    ("error", "message", "mistake"),
    [
        (TypeError, "parameters go to init", lambda: optim.adam([tg.shared(START)])),
        (ValueError, "negative", lambda: optim.sgd(-0.1)),
        (TypeError, "shared_variables", lambda: optim.adam().init(object())),
        (TypeError, "no float array", lambda: optim.sgd(0.1).update(START, {"step": 0}, np.arange(4))),
        (TypeError, "grads, state, params", lambda: optim.adam().update(START, START, optim.adam().init(START))),
        (TypeError, "this optimiser's", lambda: optim.sgd(0.1).update(START, optim.adam().init(START), START)),
        (ValueError, "a moment", lambda: optim.adam().update(START, optim.adam().init(GRADIENTS), START)),
        (ValueError, "scalar", lambda: optim.sgd(GRADIENTS).update(START, {"step": 0}, START)),
        (ValueError, "twice", lambda: optim.adam().init([tg.shared(START)] * 2)),
        (ValueError, "steps", lambda: optim.exponential_decay(1, 0, 0.5)),
    ],
)
def test_what_would_train_nothing_or_wrongly_raises(error, message, mistake):
    with pytest.raises(error, match=message):
        mistake()


def test_adam_differentiates_at_a_zero_gradient():
    opt = optim.adam(0.1, eps=0.5)
    slopes = tg.grad(lambda g: opt.update(g, opt.init(START), START)[0].sum())(np.arange(4.0))
    assert_allclose(slopes, -0.1 * 0.5 / (np.arange(4) + 0.5) ** 2)


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_rule_of_ones_own(is_shared):
    def adagrad(rate, step, p, g, total):
        return p - rate * g / np.sqrt(total + g**2), total + g**2

    opt, params = optim.Optimizer(adagrad, 0.1, ("total",)), tg.shared(START) if is_shared else START
    state = opt.init(params)
    for g in GRADIENTS:
        params, state = (opt.update if is_shared else tg.jit(opt.update))(g, state, params)
    assert_allclose(params, START - 0.1 * (GRADIENTS / np.sqrt(np.cumsum(GRADIENTS**2, 0))).sum(0))
