import gc
import os
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tracegrad as tg
from tests.interrupts import ctrl_c_in_compiled_code, heeding_ctrl_c, native_handler

SIZE = 5000


def address(variable):
    return variable.get_value(borrow=True).ctypes.data


def python_calls(f, *args):
    events = []
    sys.setprofile(lambda frame, event, _: events.append(frame.f_code.co_name) if event == "call" else None)
    try:
        f(*args)
    finally:
        sys.setprofile(None)
    return events


def test_a_steady_call_runs_no_python_and_updates_in_place():
    w, rate, count = tg.shared(np.zeros(SIZE)), tg.shared(1.0), tg.shared(0)
    step = tg.jit(lambda g: tg.update({w: w - rate * g, count: count + 1}))
    g = np.ones(SIZE)
    step(g)
    before = address(w)
    rate.set_value(2.0)
    assert python_calls(step, g) == []
    assert address(w) == before
    assert (w == -3).all() and count == 2 and step.cache_info().traces == 1


def test_state_that_overlaps_an_argument_is_not_overwritten():
    w = tg.shared(np.arange(float(SIZE)))
    step, expected = tg.jit(lambda x: w.set_value(w + x[::-1])), np.arange(float(SIZE))
    for _ in range(3):
        step(np.asarray(w))
        expected = expected + expected[::-1]
    assert_array_equal(w, expected)


@pytest.mark.parametrize("mode", ["compile", "interpret"])
def test_a_failed_call_changes_nothing_and_frees_the_locks(mode):
    w, count = tg.shared(np.zeros(SIZE)), tg.shared(0)

    @tg.jit(mode=mode)
    def step(i):
        tg.update({w: w + 1, count: count + 1})
        return np.cumsum(w)[i]

    for _ in range(3):
        step(0)
        with pytest.raises(IndexError):
            step(SIZE)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(count.lock.acquire, blocking=False).result()
        pool.submit(count.lock.release).result()
    assert (w == 3).all() and count == 3


def test_an_interrupted_call_changes_nothing():
    w = tg.shared(np.zeros(SIZE))
    run = tg.jit(lambda n: tg.fori_loop(0, n, lambda _, __: w.set_value(w + 1), None))
    run(1), run(1)
    with ctrl_c_in_compiled_code(), pytest.raises(KeyboardInterrupt):
        run(10**8)
    assert (w == 2).all()


def test_ctrl_c_has_its_handler_back_after_an_update_in_place():
    w = tg.shared(np.zeros(4_000_000))
    step = tg.jit(lambda: w.set_value(np.tanh(w) + 1))
    with heeding_ctrl_c():
        usual = native_handler()
        step(), step()
        assert native_handler() == usual


def test_concurrent_calls_neither_tear_nor_lose_updates():
    a, b = tg.shared(np.zeros(50_000)), tg.shared(np.zeros(50_000))
    writers = [tg.jit(lambda: tg.update({a: a + 1, b: b + 1})), tg.jit(lambda: tg.update({b: b + 1, a: a + 1}))]
    spread = tg.jit(lambda: np.maximum(a.max(), b.max()) - np.minimum(a.min(), b.min()))
    jobs = [*writers, spread, lambda: np.ptp(a.get_value())] * 200
    with ThreadPoolExecutor(4) as pool:
        assert not any(pool.map(lambda job: job(), jobs))
    assert (a == 400).all() and (b == 400).all()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_a_lost_thread():
    w = tg.shared(1.0)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(w.lock.acquire).result()
        if (child := os.fork()) == 0:
            os._exit(0 if w.lock.acquire(blocking=False) else 1)
        pool.submit(w.lock.release).result()
    assert os.waitpid(child, 0)[1] == 0


def test_reshaping_while_others_call():
    w = tg.shared(np.ones(2))
    mean = tg.jit(lambda: w.sum() / len(w))
    jobs = [mean, lambda: w.set_value(np.ones(3)), mean, lambda: w.set_value(np.ones(2))] * 200
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda job: job(), jobs)) == {1.0, None}


def test_the_cache_keeps_no_variable_alive():
    step, w = tg.jit(lambda v: v.set_value(v + 1)), tg.shared(np.zeros(3))
    step(w), step(w)
    weak = weakref.ref(w)
    del w
    gc.collect()
    assert weak() is None


def test_a_rebound_variable_is_seen():
    w = tg.shared(1.0)
    f = tg.jit(lambda: w + 0)
    assert (f(), f()) == (1, 1)
    old, w = w, tg.shared(2.0)
    assert (f(), old, f.cache_info().compiles) == (2, 1, 1)


def test_a_variable_made_on_first_use_persists():
    class Counter:
        total = None

        @tg.jit
        def __call__(self):
            if self.total is None:
                self.total = tg.shared(0)
            self.total += 1
            return self.total

    counter = Counter()
    assert [counter() for _ in range(4)] == [1, 2, 3, 4]


# Donation


def warmed(f, *args, donate=0):
    compiled = tg.jit(f, donate_argnums=donate)
    compiled(*tg.tree.map(np.copy, args))
    return compiled


def test_a_donated_array_is_reused():
    params, g = {"a": np.zeros(SIZE), "b": np.ones(SIZE)}, np.ones(SIZE)
    step = warmed(lambda params, g: {name: p - g for name, p in params.items()}, params, g)
    new = step(params, g)
    assert new["a"] is params["a"] and new["b"] is params["b"]
    assert (new["a"] == -1).all() and (new["b"] == 0).all() and (g == 1).all()


def test_donation_is_refused_where_it_would_show():
    def f(x, y):
        return x + y[::-1]

    memory = np.arange(2.0 * SIZE)
    frozen = memory[:SIZE].copy()
    frozen.flags.writeable = False
    step, other = warmed(f, frozen, frozen), np.ones(SIZE)
    same = memory[:SIZE]
    for x, y in [(same, same), (same, memory[SIZE - 1 : -1]), (frozen, other), (memory[::2], other)]:
        expected, result = f(x, y), step(x, y)
        assert_array_equal(result, expected)
        assert not np.shares_memory(result, x)
    assert step(same, memory[SIZE:]) is same


def test_a_donated_array_that_is_also_captured():
    table = np.arange(float(SIZE))
    step = warmed(lambda x: (x + 1, (x + 1).sum() * table), table)
    assert_array_equal(step(table)[1], np.arange(1.0, SIZE + 1).sum() * np.arange(SIZE))


@pytest.mark.parametrize(
    "f",
    [lambda x: x[::-1] + 1, lambda x: (x + 1, x * 2), lambda x: (x + 1, x), lambda x: x - x.max(), lambda x: x + x[0]],
)
def test_donation_keeps_answers(f):
    x = np.arange(1.0, SIZE)
    assert_array_equal(warmed(f, x)(x.copy()), f(x))


def test_a_failed_call_leaves_a_donated_array_alone():
    x = np.zeros(SIZE)
    step = warmed(lambda x, i: (x + 1, np.cumsum(x + 1)[i]), x, np.array(0))
    with pytest.raises(IndexError):
        step(x, np.array(SIZE))
    assert not x.any()


def test_state_never_takes_a_donated_array():
    w, x = tg.shared(np.zeros(SIZE)), np.ones(SIZE)
    warmed(lambda x: w.set_value(x * 2), x)(x)
    x[:] = 7
    assert (w == 2).all()


def test_bad_donations():
    with pytest.raises(ValueError, match="donate_argnums"):
        tg.jit(lambda x: x, donate_argnums=1)
    with pytest.raises(ValueError, match="both static and donated"):
        tg.jit(lambda x: x, static_argnames="x", donate_argnums=0)
