"""The thread pool, driven with small native kernels."""

import ctypes
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from tracegrad.codegen_cpu import allocator, machine, pool, support
from tracegrad.codegen_cpu.abi import KERNEL_PARAMETERS, Context, Status
from tracegrad.configuration import config
from tracegrad.loops.llvm import I32, I64, PTR

LONG = 10**9
INNER_TASKS = 7
PATIENCE = 50_000  # naps of 0.1 ms
needs_proc = pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="reads threads from /proc")


@cache
def kernels():
    host = machine.host()
    module = host.module()
    with module.function("count", I32, KERNEL_PARAMETERS, export=True) as fn:
        _, words, task = fn.args
        # Counts its runs, and returns whatever was in its word: zero, unless a status was planted.
        fn.ret(fn.atomic_update("add", words.offset(task, I64), fn.const(I64, 1)).to(I32))
    with module.function("nest", I32, KERNEL_PARAMETERS, export=True) as fn:
        context, words, task = fn.args
        inner = fn.symbol("count"), words.offset(task * INNER_TASKS, I64), fn.const(I64, INNER_TASKS)
        fn.ret(fn.call("tg_parallel", I32, context, *inner, fn.const(I64, LONG)))
    with module.function("identify", I32, KERNEL_PARAMETERS, export=True) as fn:
        _, words, task = fn.args
        fn.store(fn.call("pthread_self", I64), words.offset(task, I64))
        fn.call("usleep", I32, fn.const(I32, 100))
        fn.ret(Status.OK)
    with module.function("meet", I32, KERNEL_PARAMETERS, export=True) as fn:
        # Notes its thread and its place in the order of starts, then waits until `words[0]` tasks have started.
        _, words, task = fn.args
        arrivals = words.offset(1, I64)
        fn.store(fn.atomic_update("add", arrivals, fn.const(I64, 1)), words.offset(2 * task + 2, I64))
        fn.store(fn.call("pthread_self", I64), words.offset(2 * task + 3, I64))
        with fn.loop(0, PATIENCE):
            with fn.when(fn.atomic_load(I64, arrivals) >= fn.load(I64, words)):
                fn.ret(Status.OK)
            fn.call("usleep", I32, fn.const(I32, 100))
        fn.ret(Status.CHECK_FAILED)
    with module.function("interrupt", I32, KERNEL_PARAMETERS, export=True) as fn:
        context, words, task = fn.args
        fn.store(fn.const(I64, 1), words.offset(task, I64))
        fn.atomic_store(fn.const(I64, 1), fn.load(PTR, Context.INTERRUPT.address(context)), "seq_cst")
        fn.ret(Status.OK)
    names = ["count", "nest", "identify", "meet", "interrupt"]
    return machine.Library(host.object_code(module), names, support.imports(module, host))


def run(kernel, words, tasks, nanoseconds=LONG, interrupt=None):
    signature = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 5)
    parallel = signature(support.address("tg_parallel", machine.host()))
    context = np.zeros(len(Context), np.int64)
    context[Context.INTERRUPT] = 0 if interrupt is None else interrupt.ctypes.data
    return parallel(context.ctypes.data, kernels()[kernel], words.ctypes.data, tasks, nanoseconds)


def check_each_task_runs_once(tasks, nanoseconds=LONG):
    counts = np.zeros(tasks + 1, np.int64)
    assert run("count", counts, tasks, nanoseconds) == Status.OK
    assert (counts[:-1] == 1).all() and counts[-1] == 0


def meet(threads, tasks):
    """Succeeds only if `threads` tasks run at once. Gives each task's place in the order of starts, and its thread."""
    words = np.zeros(2 * tasks + 2, np.int64)
    words[0] = threads
    assert run("meet", words, tasks) == Status.OK
    return words[2::2], words[3::2]


def threads_used(tasks, nanoseconds):
    threads = np.zeros(tasks, np.int64)
    assert run("identify", threads, tasks, nanoseconds) == Status.OK
    return len(set(threads))


def status_of(thread):
    return dict(line.split(":", 1) for line in Path(f"/proc/self/task/{thread}/status").read_text().splitlines())


def is_running(thread):
    with suppress(OSError):  # it has ended
        return int(thread) != threading.get_native_id() and "running" in status_of(thread)["State"]


def let_workers_fall_asleep():
    """One that is late for a job joins the next, whatever its size. One may wake another during a look, so take two."""
    threads = [path.name for path in Path("/proc/self/task").glob("*")]
    deadline = time.monotonic() + 120
    while any(map(is_running, threads * 2)):
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.fixture(autouse=True)
def no_late_workers():
    let_workers_fall_asleep()


def run_script(text):
    source = "from tests.codegen_cpu.test_pool import *\n" + text
    root = Path(__file__).parents[2]
    result = subprocess.run([sys.executable, "-c", source], cwd=root, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("threads", [1, 2, 3, 8])
@pytest.mark.parametrize("nanoseconds", [-1, 0, 5_000, LONG, 2**63 - 1])
def test_each_task_runs_once(threads, nanoseconds):
    with config(threads=threads):
        for tasks in [0, 1, 2, 3, 7, 64, 129, 1000, 100_003]:
            check_each_task_runs_once(tasks, nanoseconds)


def test_many_jobs_of_changing_size():
    rng = np.random.default_rng(0)
    with config(threads=4):
        for tasks in rng.integers(1, 12, 5000):
            check_each_task_runs_once(int(tasks))


def test_size_follows_the_setting():
    for threads in [7, 2, 1, 3]:  # seven threads need a second level of waking
        let_workers_fall_asleep()
        with config(threads=threads):
            meet(threads, threads)
            assert threads_used(40, LONG) <= threads


def test_each_thread_starts_on_its_own_share():
    with config(threads=3):
        order, threads = meet(3, 30)
    assert sorted(order[[0, 10, 20]]) == [0, 1, 2]
    assert len(set(threads[[0, 10, 20]])) == 3


def test_tiny_jobs_stay_on_the_caller():
    with config(threads=2):
        meet(2, 2)
        assert threads_used(20, 2_000) == 1


def test_short_jobs_stay_on_the_caller_while_workers_are_far_and_are_tried_again():
    state = (ctypes.c_int64 * pool.Pool.SHARES).from_address(support.address(pool.STATE, machine.host()))
    farthest = pool.FARTHEST * pool.REMEMBERED
    with config(threads=2):
        meet(2, 2)
        state[pool.Pool.DISTANCE], jobs = farthest, state[pool.Pool.JOBS]
        for _ in range(100):
            check_each_task_runs_once(4, nanoseconds=6_000)
        assert state[pool.Pool.JOBS] == jobs
        for _ in range(farthest):
            state[pool.Pool.IDLE_SINCE] = time.monotonic_ns() + 100 * LONG  # so that the demand is always enough
            check_each_task_runs_once(4, nanoseconds=6_000)
        assert state[pool.Pool.JOBS] > jobs


def test_medium_jobs_in_succession_wake_the_workers():
    with config(threads=2):
        assert any(threads_used(4, 50_000) == 2 for _ in range(2000))


@pytest.mark.parametrize("threads", [1, 3])
def test_a_failure_is_returned_and_forgotten(threads):
    with config(threads=threads):
        for failing in [0, 50, 99]:
            counts = np.zeros(100, np.int64)
            counts[failing] = Status.HOST_ERROR
            assert run("count", counts, 100) == Status.HOST_ERROR
            check_each_task_runs_once(100)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_failure_skips_the_remaining_tasks(threads):
    counts = np.full(1000, Status.CHECK_FAILED, np.int64)
    with config(threads=threads):
        assert run("count", counts, 1000) == Status.CHECK_FAILED
    assert 1 <= (counts != Status.CHECK_FAILED).sum() <= threads


@pytest.mark.parametrize("threads", [1, 3])
def test_an_interrupt_skips_the_remaining_tasks(threads):
    ran = np.zeros(1000, np.int64)
    with config(threads=threads):
        assert run("interrupt", ran, 1000, interrupt=np.zeros(1, np.int64)) == Status.INTERRUPTED
    assert 1 <= ran.sum() <= threads


def test_nested_jobs():
    counts = np.zeros(50 * INNER_TASKS, np.int64)
    with config(threads=3):
        assert run("nest", counts, 50) == Status.OK
    assert (counts == 1).all()


def test_concurrent_callers():
    with config(threads=3), ThreadPoolExecutor(4) as callers:
        list(callers.map(check_each_task_runs_once, [5000, 3, 20_000, 17] * 100))


def test_fork_and_exit_while_workers_spin():
    run_script("""
config.threads = 3
meet(3, 3)
child = os.fork()
meet(3, 3)
if child:
    assert os.waitpid(child, 0)[1] == 0
check_each_task_runs_once(1000)
""")


@needs_proc
def test_workers_start_late_block_signals_and_fall_asleep():
    run_script("""
import signal
config.threads = 3
kernels()
support.address("tg_parallel", machine.host())
before = set(os.listdir("/proc/self/task"))  # a thread that compiled may yet end
check_each_task_runs_once(100, nanoseconds=20_000)
assert set(os.listdir("/proc/self/task")) <= before
meet(3, 3)
workers = set(os.listdir("/proc/self/task")) - before
assert len(workers) == 2
let_workers_fall_asleep()
for status in map(status_of, workers):
    assert "sleeping" in status["State"]
    assert int(status["SigBlk"], 16) >> (signal.SIGINT - 1) & 1
assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
""")


def test_emits_for_arm():
    module = machine.NEON.module()
    pool.define(module)
    allocator.define(module)
    assert "isb" in machine.NEON.assembly(module)
