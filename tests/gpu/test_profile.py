"""Profiles on a GPU. On the simulated one each piece of work takes a millisecond, so there times are counts."""

import numpy as np
import pytest

import tracegrad as tg
from tests.gpu.comparing import normal, on_gpu
from tracegrad import profiling

pytestmark = on_gpu


@pytest.fixture(autouse=True)
def one_run(monkeypatch):
    monkeypatch.setattr(profiling, "_MOST_RUNS", 1)


def in_order(profile):
    return sorted(profile.kernels, key=lambda row: row.number)


def test_launches_and_library_calls_have_rows_of_their_own():
    def f(a, b):
        product = a @ b
        return np.tanh(product)

    profile = tg.profile(f, *tg.device_put((normal(32, 16), normal(16, 24))))
    product, epilogue = in_order(profile)
    assert (list(product.launches), product.flops, product.lines[0].text) == (
        ["cuBLAS"],
        2 * 32 * 16 * 24,
        "product = a @ b",
    )
    assert (len(epilogue.launches), epilogue.description, epilogue.bytes) == (1, "f32[32,24] tanh", 8 * 32 * 24)
    assert (profile.device, profile.transfer_share, profile.memory.results) == ("cuda:0", 0, 4 * 32 * 24)


@pytest.mark.filterwarnings("ignore:this runs on the host")
def test_transfers_and_effects(capsys):
    def f(x):
        tg.debug.print("{}", x.size)
        return np.fft.rfft(x * 2)

    profile = tg.profile(tg.jit(f, device="cuda"), normal(64))
    moved = [(row.description, row.bytes) for row in in_order(profile) if row.kind == "transfer"]
    assert moved[0] == ("of the arguments to the GPU", 256)
    assert moved[-2:] == [("to the host", 256 + 8), ("to the GPU", 33 * 8)]
    assert 0 < profile.transfer_share < 1
    assert capsys.readouterr().out == "64\n"


@pytest.mark.simulated
def test_a_long_loop_is_sampled_and_its_state_restored():
    h = tg.shared(normal(16, 16), device="cuda")
    profile = tg.profile(
        lambda w: h.set_value(tg.fori_loop(0, 50, lambda i, x: x @ w, h.get_value())), normal(16, 16) / 9
    )
    (product,) = (row for row in profile.kernels if row.kind == "matmul")
    assert (product.calls, product.depth, len(product.spans), product.seconds) == (50, 1, 32, pytest.approx(0.05))
    np.testing.assert_array_equal(np.asarray(h.get_value()), normal(16, 16))


def test_run_time_sizes():
    profile = tg.profile(tg.jit(lambda x: np.exp(x), dynamic=True), tg.device_put(normal(70)))
    assert (in_order(profile)[-1].bytes, profile.memory.allocated >= 280) == (560, True)


@pytest.mark.parametrize(("cudnn", "kind"), [("off", "convolution"), ("auto", "cudnn")])
def test_a_convolution_and_its_gradients_count_alike(cudnn, kind):
    f = tg.value_and_grad(lambda x, w: np.square(tg.nn.conv(x, w)).sum(), (0, 1))
    with tg.config(cudnn=cudnn):
        profile = tg.profile(f, *tg.device_put((normal(2, 8, 4, 4), normal(16, 8, 1, 2))))
    counts = [row.flops for row in profile.kernels if row.kind == kind]
    direct = 2 * (2 * 16 * 4 * 3) * (8 * 2)
    assert len(counts) == 3
    assert all(direct <= count <= (direct if kind == "cudnn" else 1.5 * direct) for count in counts)
