"""Ctrl-C while compiling, forks, exits, memory that runs out or must not grow, and offsets beyond 32 bits.

benchmarks/stress.py has the versions that are timed, heavy or left to chance.
"""

import gc
import itertools
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from textwrap import dedent

import numpy as np
import pytest
from llvmlite.binding import ffi
from numpy.testing import assert_array_equal

import tracegrad as tg
from tests.cuda.helpers import run_script
from tests.interrupts import heeding_ctrl_c, native_handler
from tracegrad.loops.llvm import backend
from tracegrad.trace.stack import innermost

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def output_of(source):
    return run_script("import os, sys, threading, numpy as np, tracegrad as tg\n" + dedent(source)).split()


# Ctrl-C in Python's part of a call


@contextmanager
def ctrl_c_at(moment, is_counted):
    """Python handles signals as functions start and as calls into C return. This sends one at such a moment."""
    moments = itertools.count()

    def on_event(frame, event, argument):
        if event in ("call", "c_return") and is_counted(frame.f_code) and next(moments) == moment:
            signal.raise_signal(signal.SIGINT)

    gc.collect()
    with heeding_ctrl_c():
        sys.setprofile(on_event)
        try:
            yield
        finally:
            sys.setprofile(None)


def is_free(lock):
    with ThreadPoolExecutor(1) as other:
        return other.submit(lambda: lock.acquire(blocking=False) and not lock.release()).result()


def test_ctrl_c_inside_llvmlite_is_neither_lost_nor_leaves_a_lock_held():
    def takes_the_lock(code):
        return code.co_filename == ffi.__file__ and code.co_name in ("__enter__", "__exit__", "__del__")

    def f(x):
        return np.sin(x) * 2

    tg.jit(f)(1.0)
    for moment in range(0, 40, 3):
        jitted = tg.jit(f)
        with tg.config(threads=1), pytest.raises(KeyboardInterrupt), ctrl_c_at(moment, takes_the_lock):
            jitted(1.0)
        assert is_free(backend.lock) and is_free(ffi.lib._lock._lock)
    assert jitted(0.0) == 0


def test_compiling_gives_back_a_handler_that_a_library_has_put_in_front_of_pythons():
    import faulthandler

    with heeding_ctrl_c():
        faulthandler.register(signal.SIGINT, file=sys.__stderr__, chain=True)
        try:
            theirs = native_handler()
            tg.jit(lambda n: tg.fori_loop(0, n, lambda i, x: np.sin(x), 1.0))(10**6)
            assert (native_handler(), signal.getsignal(signal.SIGINT)) == (theirs, signal.default_int_handler)
        finally:
            faulthandler.unregister(signal.SIGINT)


def test_ctrl_c_leaves_no_trace_open_even_while_its_traceback_is_kept():
    def opens_traces(code):
        return code.co_name in ("within", "record", "__enter__", "__exit__")

    gradient = tg.grad(lambda x: np.sin(x))
    gradient(0.0)
    for moment in itertools.count():
        try:
            with ctrl_c_at(moment, opens_traces):
                gradient(0.0)
            break
        except KeyboardInterrupt:
            assert innermost not in copy_context()  # even None would keep calls off the native path
    assert moment > 10 and gradient(0.0) == 1


def test_ctrl_c_during_an_update_stores_all_or_nothing_and_frees_the_locks():
    a, b = tg.shared(0.0), tg.shared(0.0)
    for moment in itertools.count():
        with suppress(KeyboardInterrupt), ctrl_c_at(moment, lambda code: code.co_name in ("locked", "store")):
            tg.update({a: a + 1, b: b + 1})
            break
        assert a == b and is_free(a.lock) and is_free(b.lock)
    assert moment > 5


# Threads that are lost


def test_a_child_forked_while_another_thread_imports_the_compiler_can_compile():
    source = """
        import signal
        importing, forked = threading.Event(), threading.Event()

        def pause(frame, event, argument):
            if event == "return" and frame.f_globals["__name__"] == "tracegrad.loops.llvm.backend":
                importing.set()
                forked.wait()

        def first_call():
            sys.setprofile(pause)
            print(f(2.0), flush=True)

        f = tg.jit(lambda x: x * x)
        thread = threading.Thread(target=first_call)
        thread.start()
        importing.wait()
        if os.fork() == 0:
            signal.alarm(100)
            print(f(3.0), flush=True)
            os._exit(0)
        os.wait()
        forked.set()
    """
    assert output_of(source) == ["9.0", "4.0"]


def test_calls_at_exit_work_while_daemon_threads_compile_and_hold_a_variable():
    source = """
        import atexit, itertools
        w, x = tg.shared(1.0), np.ones((300, 300))
        is_held, has_compiled = threading.Event(), threading.Event()

        def compile_for_ever():
            for n in itertools.count():
                tg.jit(lambda x: np.tanh(x + n).std(0))(x)
                has_compiled.set()

        def hold_for_ever():
            w.lock.acquire()
            is_held.set()
            threading.Event().wait()

        class Last:
            def __init__(self):
                self.parts = tg.jit(lambda w, x: (np.exp(x - x).sum(0) + np.cos(x).max(1) * 0)[0] + w), w, x, os.write
                self.parts[0](tg.shared(0.0), x[:9, :9])

            def __del__(self):
                f, w, x, write = self.parts
                write(1, b"%d " % f(w, x))

        atexit.register(lambda: print(tg.jit(np.sum)(x), flush=True))
        sys.last_value = Last()  # among the first things that Python drops
        for work in (compile_for_ever, hold_for_ever):
            threading.Thread(target=work, daemon=True).start()
        is_held.wait(), has_compiled.wait()
    """
    assert output_of(source) == ["90000.0", "301"]


def test_threads_trace_call_and_clear_one_function_at_once():
    total = tg.shared(np.zeros(1000))
    step = tg.jit(lambda x: (total.set_value(total + 1), x.sum())[1])

    def job(number):
        if number % 100 == 0:
            step.clear_cache()
        return step(np.ones(number % 3))

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(job, range(300))) == [0, 1, 2] * 100
    assert (total == 300).all()


# Memory


@on_linux
def test_running_out_of_memory_raises_changes_nothing_and_leaks_nothing():
    source = """
        import resource

        def mapped():
            return int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()

        def with_room(megabytes, f, *args):
            resource.setrlimit(resource.RLIMIT_AS, (mapped() + (megabytes << 20), hard))
            try:
                return f(*args)
            except MemoryError:
                return "full"
            finally:
                resource.setrlimit(resource.RLIMIT_AS, (soft, hard))

        def counted(f, **options):
            def count_last(*args):
                result = f(*args)
                calls.set_value(calls + (np.sum(result) != -1))
                return result

            return tg.jit(count_last, **options)

        def taped(x, top):
            return tg.while_loop(lambda x: x[0] < top, lambda x: np.sin(x) + 1, x).sum()

        def listed(x, top):
            return tg.while_loop(lambda xs: xs.length < top, lambda xs: xs.append(x), tg.List([x])).length

        soft, hard = resource.getrlimit(resource.RLIMIT_AS)
        tg.config.threads = 1
        calls, few, many = tg.shared(np.zeros(1000)), np.ones(2000), np.ones(2**22)
        cases = {
            "last copy": (counted(lambda x, top: x[x < top]), (many, 0), (many, 2)),  # the third of 32 MiB
            "result": (counted(lambda x: x[:, None] * x, dynamic=True), [few[:9]], [many]),
            "scratch": (counted(lambda x: np.argsort(x)[0], dynamic=True), [few], [many]),
            "tape": (counted(tg.grad(taped)), (few, 0), (few, 9)),
            "list": (counted(listed), (few, 0), (few, 2**60)),
        }
        for name, (f, small, large) in cases.items():
            f(*small), f(*small)
            assert str(with_room(80, f, *large)) == "full" and calls[0] == 2, name
            f(*small)
            calls.set_value(np.zeros(1000))

        before = mapped()  # a list's blocks are too small to be kept for later calls
        assert [with_room(20, f, *large) for _ in range(3)] == ["full"] * 3 and mapped() - before < 30 << 20
        arena = counted(lambda x: np.cumsum(x[:, None] * x)[-1])
        print(with_room(2000, arena, many), calls[0])
        total = tg.jit(np.sum)
        total(many)
        tg.config.threads = 8  # and no room for their stacks
        print(with_room(4, total, many))
    """
    assert output_of(source) == ["full", "0.0", f"{2**22}.0"]


def test_sizes_whose_bytes_overflow_are_refused():
    def table(x):
        return x[:, None, None] * x[:, None] * x

    for dynamic in (False, True):
        for f in (table, lambda x: np.cumsum(table(x), 1)[0, 0]):
            with pytest.raises(MemoryError):
                tg.jit(f, dynamic=dynamic)(np.zeros(2**21))  # 2**66 bytes, which wrap to none


def test_calls_of_every_kind_leave_no_object_behind():
    w, x = tg.shared(np.zeros(1000)), np.arange(8.0)

    @tg.jit(dynamic={"x": 0})
    def f(tree, x, i):
        w.set_value(w + 1)
        return {"picked": [x[x > 2], x[i]], "either": tree["a"] if i % 2 else None}

    def calls():
        for i in range(500):
            with suppress(IndexError):
                f({"a": x}, x[: 3 + i % 5], i % 9)
        gc.collect()
        return sys.getallocatedblocks(), sys.getrefcount(x)

    (blocks, references), later = calls(), calls()
    assert later[0] - blocks < 100 and later[1] == references


# Beyond 32 bits


@pytest.mark.parametrize("dynamic", [False, True])
def test_offsets_beyond_32_bits(dynamic):
    """Pages that nothing touches take no memory."""
    side = 2**16 + 8
    x, rows = np.zeros((side, side), np.int8), np.array([2**15 - 4, 2**16 - 8, -1])
    x[rows, -9:] = np.arange(27).reshape(3, 9)

    def f(x, rows):
        return x[rows, -9:], x.T[-3:, -20:], x[::-4099, -1], x.ravel()[-9:], x[-2:].sum(1), np.diagonal(x)[-2:]

    for got, want in zip(tg.jit(f, dynamic=dynamic)(x, rows), f(x, rows), strict=True):
        assert_array_equal(got, want, strict=True)


def test_random_numbers_do_not_repeat_after_32_bits_of_positions():
    def draws(key):
        return tg.random.uniform(key, (32, 2**31))[:, :4]

    got = tg.jit(draws)(tg.random.key(0))
    assert len(np.unique(got)) == got.size
    assert_array_equal(got[0], tg.random.uniform(tg.random.key(0), (4,)))
