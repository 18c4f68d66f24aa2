"""Ctrl-C inside one long task. Cutting loops into blocks for it must change no bit."""

import ctypes

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tracegrad as tg
import tracegrad.numpy as tnp
from tests.codegen_cpu.test_gemm import run as run_gemm
from tests.interrupts import ctrl_c_in_compiled_code
from tracegrad.codegen_cpu import polling, support
from tracegrad.codegen_cpu.abi import Context, Status
from tracegrad.codegen_cpu.machine import host

FOR_EVER = 10**15


def all_pairs(x):
    return np.abs(x[:, None, None] - x[:, None] * x).max()


@pytest.mark.parametrize(
    ("endless", "length", "dynamic"),
    [
        (lambda x: np.sin(x[:, None] * tnp.arange(FOR_EVER)).sum(1), 5, False),
        (lambda x: np.sin(x[0] * tnp.arange(FOR_EVER)).max(), 5, False),
        (all_pairs, 200_000, False),
        (all_pairs, 200_000, True),
        (lambda x: all_pairs(x[x > 0]), 200_000, False),
    ],
    ids=["rows", "one loop", "pairs", "run-time sizes", "sizes from the data"],
)
def test_a_kernel_that_would_take_days_is_stopped_and_stores_nothing(endless, length, dynamic):
    count = tg.shared(np.zeros(1000))

    @tg.jit(dynamic=dynamic)
    def f(x):
        count.set_value(count + 1)  # in place, this would be the point of no return
        return endless(x)

    for _ in range(2):  # by way of Python, and then natively
        with ctrl_c_in_compiled_code(), pytest.raises(KeyboardInterrupt):
            f(np.ones(length))
    assert not count.get_value().any()


@pytest.mark.parametrize(("length", "is_in_place"), [(1000, True), (2_000_000, False)])
def test_a_small_update_is_not_made_in_place_ahead_of_long_work(length, is_in_place):
    f = tg.jit(lambda w, x: (w + 1, np.cumsum(np.sin(x))), donate_argnums=0)
    for _ in range(2):
        new, _ = f(w := np.zeros(1024), np.zeros(length))
    assert (new is w) == is_in_place


@pytest.mark.parametrize("dynamic", [False, True])
def test_blocks_change_no_bit(monkeypatch, dynamic):
    def f(x, at):
        np.add.at(bins := tnp.zeros(7), at, x.ravel())
        return (x * x).sum(), x.sum(0), np.cumsum(x), np.exp(x) * x[0], bins

    rng = np.random.default_rng(0)
    arguments = rng.normal(size=(37, 1301)), rng.integers(7, size=37 * 1301)
    whole = tg.jit(f, dynamic=dynamic)
    want, polls = whole(*arguments), str(whole.lower(*arguments).llvm_ir()).count("load atomic")
    assert dynamic or not polls
    monkeypatch.setattr(polling, "WORK_BETWEEN_POLLS", 3000)
    cut = tg.jit(f, dynamic=dynamic)
    assert "load atomic" in str(cut.lower(*arguments).llvm_ir())
    for got, expected in zip(cut(*arguments), want, strict=True):
        assert_array_equal(got, expected, strict=True)


# In these, the flag is a word that the routine itself writes, so it is set at a known moment within one task.


def test_a_deep_product_stops_between_blocks_of_its_depth():
    c = np.zeros((6, 16))
    with tg.config(threads=1):
        assert run_gemm(np.ones((6, 2000)), np.ones((2000, 16)), c, interrupt=c) == Status.INTERRUPTED
    assert 0 < c[0, 0] < 2000


def test_a_sort_stops_within_its_first_partition():
    count = 3 * polling.ELEMENTS_BETWEEN_POLLS
    data, spare = np.random.default_rng(0).random(count) + 1, np.zeros(count)
    context = np.zeros(len(Context), np.int64)
    context[Context.INTERRUPT] = spare.ctypes.data
    sort = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 6)(support.address("tg_quicksort_f64", host()))
    assert sort(context.ctypes.data, data.ctypes.data, spare.ctypes.data, count, 0, count) == Status.INTERRUPTED
    assert 0 < np.count_nonzero(spare) < count / 2


@pytest.mark.parametrize("dtype", [np.int32, np.float64])
def test_sorts_and_nonzero_are_right_across_blocks(dtype):
    x = (np.random.default_rng(0).normal(size=2 * polling.ELEMENTS_BETWEEN_POLLS + 77) * 1000).astype(dtype)
    x[::2] = 1 + (np.arange(len(x[::2])) % 5 * 2.0**-50).astype(dtype)  # a long run that needs sorting again
    got = tg.jit(lambda x: (np.sort(x), np.argsort(x), np.flatnonzero(x > 0)))(x)
    for found, want in zip(got, (np.sort(x), np.argsort(x, stable=True), np.flatnonzero(x > 0)), strict=True):
        assert_array_equal(found, want)
