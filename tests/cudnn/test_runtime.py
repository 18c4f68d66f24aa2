"""`config.cudnn`, refusals, CUDA graphs, loops, caches and threads."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np
import pytest

import tracegrad as tg
from tests.cudnn.checks import CONVOLUTIONS, assert_same, counted, with_gradients
from tests.gpu.compare import assert_assembles, assert_near, on_gpu
from tests.gpu.comparing import normal
from tracegrad import ops
from tracegrad.cuda.devices import get_device
from tracegrad.cudnn import api, handles, plans, routines
from tracegrad.ir import Type
from tracegrad.ops.convolution import OUTPUT, Sliding
from tracegrad.runtime.gpu.journal import Journal
from tracegrad.trace import current_trace, lift, wrap

X, W = normal(2, 3, 5, 5), normal(3, 3, 3, 3) / 5
OPEN_LIBRARY = api._open_library


def layer(x, w):
    return np.tanh(tg.nn.conv(x, w, padding=1))


def test_a_change_of_the_setting_takes_effect_on_the_next_call(calls):
    jitted = on_gpu(layer)
    for mode, total in [("off", 0), ("auto", 1), ("off", 1), ("require", 2)]:
        with tg.config(cudnn=mode):
            assert_same(layer, X, W, jitted=jitted)
        assert calls["ConvolutionForward"] == total
    with pytest.raises(ValueError, match="cudnn must be one of 'auto', 'require', 'off', not True"):
        tg.config.cudnn = True


def test_arrays_on_a_gpu_need_no_jit(calls):
    found = tg.grad(lambda x, w: layer(x, w).sum(), 1)(*tg.device_put((X, W)))
    assert_near(found, tg.grad(lambda x, w: layer(x, w).sum(), 1)(X, W), 2e-5)
    assert counted(calls, *CONVOLUTIONS) == [1, 0, 1]


def test_without_the_library(gpu, monkeypatch):
    monkeypatch.setattr(api, "_open_library", OPEN_LIBRARY)
    monkeypatch.setattr(api, "_loaded", cache(api._loaded.__wrapped__))
    get_device()  # the driver's bindings need the package that finds libraries
    monkeypatch.setitem(sys.modules, "cuda.pathfinder", None)
    with tg.config(cudnn="auto"):
        assert_same(layer, X, W)
        assert tg.dnn.version(raises=False) == -1
    with tg.config(cudnn="require"):
        assert_same(np.tanh, X)
        with pytest.raises(tg.cuda.CudaError, match=r'"require". cuDNN was not found: pip install'):
            on_gpu(layer)(X, W)


def test_off_and_ptx_never_load_it(gpu, monkeypatch):
    monkeypatch.setattr(api, "_loaded", lambda: pytest.fail("cuDNN was loaded"))
    assert_same(layer, X, W)
    params = tg.nn.init_recurrent(tg.random.key(0), "gru", 5, 2, dtype=np.float32)
    kernels = {}
    for mode in ("off", "auto", "require"):
        with tg.config(cudnn=mode):
            f = tg.grad(lambda x, w: tg.nn.gru(params, layer(x, w)[0])[0].sum())
            kernels[mode] = len(assert_assembles(f, X, W))
    assert kernels["off"] == kernels["auto"] > kernels["require"]


@pytest.mark.simulated
def test_a_library_that_cannot_start(calls, gpu):
    gpu.fail("cudnnCreate", "NOT_INITIALIZED", times=4)
    with pytest.raises(tg.cuda.CudaError, match=r"could not start on cuda:0.*CUDNN_STATUS_NOT_INITIALIZED"):
        on_gpu(layer)(X, W)
    with tg.config(cudnn="auto"):
        assert_same(layer, X, W)
    assert not calls["ConvolutionForward"]


def test_a_refusal_when_planning(calls):
    def f(x, w):
        return tg.nn.local_response_norm(layer(x, w), 17, alpha=1.0)

    message = r"refuses the local response normalisation at .*test_runtime.py:\d+\. cudnnSetLRN.*n > 16"
    with pytest.raises(tg.cuda.CudaError, match=message):
        on_gpu(f)(X, W)
    calls.clear()
    with tg.config(cudnn="auto"):
        jitted = on_gpu(with_gradients(f))
        for _ in range(2):
            assert_same(with_gradients(f), X, W, jitted=jitted)
    assert counted(calls, *CONVOLUTIONS) == [2, 2, 2] and calls["SetLRNDescriptor"] == 2  # once in each direction


def test_a_refusal_of_some_run_time_sizes(calls):
    def f(x):
        return tg.nn.spatial_transform(x, np.array([[[0.7, 0.1, 0], [0, 0.6, 0.2]]], np.float32), (2, 2))

    with tg.config(cudnn="auto"):
        jitted = on_gpu(f, dynamic={"x": 1})
        for channels, total in [(3, 1), (1025, 1), (4, 2)]:
            assert_same(f, normal(1, channels, 2, 2), jitted=jitted)
            assert calls["SpatialTfSamplerForward"] == total


def test_oversized_arrays_are_refused(calls):
    routine = routines.Convolve(OUTPUT, Sliding((1,), (1,), (0,)), False)
    arrays = (routines.Array(X.dtype, shape) for shape in [(1, 1, 2**32 + 5), (1, 1, 1), (1, 1, 2**32 + 5)])
    with pytest.raises(api.Refused, match=r"fewer than 2\*\*31 elements"):
        plans.plan(handles.handle_for(get_device()), routines.Request(routine, tuple(arrays), False), 2)


@pytest.mark.simulated
@pytest.mark.filterwarnings("ignore:this runs on the host")
def test_a_refusal_when_running_repeats_no_effect(calls, gpu):
    seen, total = [], tg.shared(np.float32(0), device="cuda")

    def note(x):
        seen.append(x)
        return [x * len(seen)]

    def f(x, w):
        params = {"function": note, "results": (Type(x.dtype, x.shape),)}
        total.set_value(total + 1)
        return layer(wrap(current_trace().apply(ops.host_call, [lift(x)], params)[0]), w)

    gpu.fail("cudnnConvolutionForward", "NOT_SUPPORTED")
    with tg.config(cudnn="auto"):
        assert_near(on_gpu(f)(X, W), layer(X, W))
    assert (len(seen), float(total.get_value()), calls["ConvolutionForward"]) == (1, 1, 1)


@pytest.mark.simulated
@pytest.mark.parametrize("call", ["cudnnGetRNNWeightSpaceSize", "cudnnRNNBackwardWeights_v8"])
def test_a_refused_recurrent_layer(calls, gpu, call):
    args = tg.nn.init_recurrent(tg.random.key(0), "rnn", 5, 2, dtype=np.float32), X[0]
    gpu.fail(call, "NOT_SUPPORTED", times=9)
    with pytest.raises(tg.cuda.CudaError, match=f"refuses the recurrent layer .* {call} failed"):
        on_gpu(with_gradients(tg.nn.rnn))(*args)
    with tg.config(cudnn="auto"):
        assert_same(with_gradients(tg.nn.rnn), *args)


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("status", "error"),
    [("EXECUTION_FAILED", tg.cuda.CudaError), ("INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", MemoryError)],
)
def test_a_failure_is_no_refusal(calls, gpu, status, error):
    gpu.fail("cudnnConvolutionForward", status)
    with tg.config(cudnn="auto"), pytest.raises(error, match="cudnnConvolutionForward"):
        on_gpu(layer)(X, W)


def test_a_training_step_is_replayed_as_one_graph(calls):
    def loss(weights, x):
        x, _ = tg.nn.batch_norm(tg.nn.conv(x, weights[0], algo="time_on_shape_change"), None, None)
        return np.sum(tg.nn.lstm(weights[1], tg.nn.pool(x, (1, 3), mode="sum")[..., 0])[0] ** 2)

    def step(weights, x):
        return tg.tree.map(lambda w, dw: w - 0.01 * dw, weights, tg.grad(loss)(weights, x))

    expected = W, tg.nn.init_recurrent(tg.random.key(0), "lstm", 3, 2, dtype=np.float32)
    jitted, on_cpu, (weights, x) = tg.jit(step), tg.jit(step, mode="interpret"), tg.device_put((expected, X))
    for turn in range(12):
        if turn == 9:
            calls.clear()
        weights, expected = jitted(weights, x), on_cpu(expected, X)
    assert_near(weights, expected, 1e-4)
    assert not calls


def test_the_rows_of_a_loop_need_not_be_aligned(calls):
    def f(xs, w):
        return tg.scan(lambda w, x: (w * 0.9, tg.nn.conv(x, w)), w, xs)[1]

    assert_same(with_gradients(f), normal(3, 1, 3, 5, 5), W)
    assert min(counted(calls, *CONVOLUTIONS)) >= 3


def test_in_branches_and_checkpoints(calls):
    def f(x, w):
        return tg.cond(x.sum() > -1e9, tg.checkpoint(layer), lambda x, w: x, x, w)

    assert_same(with_gradients(f), X, W)
    assert min(counted(calls, *CONVOLUTIONS)) >= 1


def test_plans_are_bounded(calls, monkeypatch):
    monkeypatch.setattr(handles, "MOST_REMEMBERED", 3)
    monkeypatch.setattr(get_device(), "libraries", {})
    pooled = on_gpu(lambda x: tg.nn.pool(x, (2,), mode="sum"), dynamic=True)
    for length in (2, 3, 4, 2, 5, 2, 3):
        pooled(normal(length))
    assert (calls["CreatePoolingDescriptor"], calls["DestroyPoolingDescriptor"]) == (5, 2)


def test_threads_with_streams_of_their_own(calls):
    jitted = on_gpu(partial(tg.nn.conv, algo="time_on_shape_change"))

    def work(scale):
        with tg.cuda.new_stream():
            return [jitted(X * scale, W) for _ in range(5)]

    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(work, (1, 2, 3)))
    assert_near(found, [[tg.nn.conv(X * scale, W)] * 5 for scale in (1, 2, 3)], 2e-5)


@pytest.mark.simulated
def test_each_device_has_one_handle(calls, gpu):
    for device in ("cuda:0", "cuda:1", "cuda:0"):
        assert_near(tg.jit(layer, device=device)(X, W), layer(X, W))
    assert gpu.live("Context") == 2


def test_sizes_that_the_data_decides(calls):
    def f(x, w):
        return tg.nn.batch_norm(tg.nn.conv(x[x[:, 0, 0, 0] > 0], w), None, None)[0].max(0, initial=0)

    jitted = on_gpu(f)
    for x, total in [(abs(X), 1), (-abs(X), 1), (abs(X), 2)]:
        assert_same(f, x, W, jitted=jitted)
        assert calls["ConvolutionForward"] == total


@pytest.mark.simulated
@pytest.mark.filterwarnings("ignore:this runs on the host")
def test_prints_and_pure_ops_around_a_refusal(calls, gpu, capsys):
    double = tg.as_op(lambda x: x * 2, lambda x: x)

    def f(x, w):
        tg.debug.print("before {}", double(w).size)
        y = layer(double(x), w)
        tg.debug.print("after")
        return double(y)

    gpu.fail("cudnnConvolutionForward", "NOT_SUPPORTED")
    with tg.config(cudnn="auto"):
        assert_near(on_gpu(f)(X, W), 2 * layer(2 * X, W))
    assert capsys.readouterr().out.splitlines() == ["before 81", "after"]


def test_a_journal_replays_only_ordered_effects(capsys):
    def f(x, y):
        double = tg.as_op(lambda x: x * 2, float)
        tg.debug.print("once")
        return double(x), double(y)

    say, first, second = (node for node in tg.jit(f).lower(1.0, 2.0).graph.nodes if isinstance(node.op, ops.InPython))
    journal = Journal()
    for order in [(first, say, second), (second, first, say)]:
        found = {node: journal.run(node, [np.array(1.0 + (node is second))] * len(node.inputs)) for node in order}
        assert (found[first], found[second]) == ([2], [4])
        journal.rewind()
    assert capsys.readouterr().out == "once\n"
