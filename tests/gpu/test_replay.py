"""A static program as one CUDA graph, whatever happens to the addresses of its arrays."""

import numpy as np
import pytest

import tracegrad as tg
from tests.gpu.comparing import assert_on_gpu, normal, on_gpu, spent
from tracegrad.cuda import memory
from tracegrad.runtime.gpu import program

pytestmark = on_gpu


def layers(x, ws):
    for w in ws:
        x = np.tanh(x @ w)
    return x


def descend(ws, x, rate):
    loss, gradients = tg.value_and_grad(lambda ws: (layers(x, ws) ** 2).sum())(ws)
    return [w - rate * gradient for w, gradient in zip(ws, gradients, strict=True)], loss


def weights():
    return [normal(18, 18, seed=seed) / 4 for seed in range(3)]


def test_training_with_new_batches_and_kept_losses(gpu):
    batches = [normal(20, 18, seed=seed) for seed in range(14)]
    step, ws, expected, losses = tg.jit(descend), tg.device_put(weights()), weights(), []
    for number, (host, batch) in enumerate(zip(batches, tg.device_put(batches), strict=True)):
        before = gpu.counts.copy() if gpu.simulated else None
        ws, loss = step(ws, batch, 1e-4 * number)
        expected, expected_loss = descend(expected, host, 1e-4 * number)
        losses.append((loss, expected_loss))
    if gpu.simulated:
        last = gpu.counts - before
        assert (last["graph_launches"], last["launches"], last["products"], last["synchronizations"]) == (1, 0, 0, 0)
        assert last["device_copies"] == 2  # the batch and the loss
    assert_on_gpu(ws, expected)
    assert_on_gpu(*zip(*losses, strict=True))


@pytest.mark.simulated
def test_a_kept_scalar_does_not_unsettle_results_of_its_size_class(gpu, monkeypatch):
    monkeypatch.setattr(memory, "size_class", lambda nbytes: -(-max(nbytes, 1) // 256) * 256)
    f = tg.jit(lambda xs: (xs[0].sum(), [np.cumsum(x) / 9 for x in xs]))
    xs, totals = tg.device_put([normal(40, seed=seed) for seed in range(4)]), []
    for _ in range(14):
        before = gpu.counts.copy()
        total, xs = f(xs)
        totals.append(total)
    assert gpu.counts - before == {"graph_launches": 1, "allocations": 1, "copies": 1, "device_copies": 1}


@pytest.mark.simulated
def test_a_repeated_call_is_one_launch_and_copies_nothing(gpu):
    f, args = tg.jit(layers), tg.device_put((normal(20, 18), weights()))
    for _ in range(4):
        f(*args)
    assert spent(gpu, f, *args) == {"graph_launches": 1}


@pytest.mark.simulated
def test_no_graph_outlives_memory_that_went_back_to_the_driver(gpu):
    f, args = tg.jit(layers), tg.device_put((normal(20, 18), weights()))
    for _ in range(4):
        f(*args)
    pool = args[0].contents.device.pool
    taken = [pool.allocate(capacity) for capacity, shelf in [*pool._cache.items()] for _ in [*shelf]]
    pool.allocate(12345)
    pool.empty_cache()
    del taken  # so the same addresses come back, as they may from a driver
    assert [spent(gpu, f, *args)["graph_launches"] for _ in range(4)][::3] == [0, 1]


def test_results_stay_fresh_and_arguments_are_read_anew():
    f, x, ws = tg.jit(layers), tg.device_put(normal(20, 18)), tg.device_put(weights())
    for _ in range(4):
        f(x, ws)
    first = f(x, ws)
    x *= 2
    assert_on_gpu([f(x, ws), first], [layers(normal(20, 18) * 2, weights()), layers(normal(20, 18), weights())])


@pytest.mark.simulated
@pytest.mark.parametrize("most", [100, 4])
def test_a_loop_of_fixed_length_is_replayed_unless_it_is_long(gpu, monkeypatch, most):
    monkeypatch.setattr(program, "MOST_LAUNCHES", most)
    f = tg.jit(lambda x, ws: tg.foldl(lambda x, w: np.tanh(x @ w), x, ws))
    args = tg.device_put((normal(20, 18), np.stack(weights())))
    for _ in range(4):
        assert_on_gpu(f(*args), layers(normal(20, 18), weights()))
    assert spent(gpu, f, *args)["graph_launches"] == (most == 100)


def test_each_stream_has_its_own_graph():
    f, args, results = tg.jit(layers), tg.device_put((normal(20, 18), weights())), []
    for stream in [tg.cuda.new_stream(), tg.cuda.new_stream()] * 3:
        with stream:
            results.append(np.asarray(f(*args)))
    np.testing.assert_allclose(results, [layers(normal(20, 18), weights())] * 6, atol=1e-5)
