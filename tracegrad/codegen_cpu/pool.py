"""Writes `tg_parallel`, the process's one thread pool.

The caller deals a job's tasks into contiguous shares, one a thread, and is thread 0 itself. A thread claims from the
front of its own share and then from the back of the others. The job is over when its tasks are, so nobody waits for a
worker that has claimed nothing. Whoever claims a task reads the job's description only afterwards: a worker that is
late for one job simply joins the next.
"""

from __future__ import annotations

import signal
import time

from tracegrad.codegen_cpu.abi import Context, Status, Words
from tracegrad.configuration.values import MAX_THREADS
from tracegrad.loops.llvm import BOOL, I32, I64, PTR, VOID, Function, Module, Reg

# Times are in nanoseconds.
SMALLEST_SHARE = 1_500  # less work than this is not worth handing to a spinning worker
# Nor is less than this many times what it takes to reach the worker's cache. That depends on where the system has
# put the two threads, and between chiplets or sockets is several times as long.
SHARE_PER_DISTANCE = 24
FARTHEST = 300  # a longer time means that the caller was interrupted
REMEMBERED = 16
WORTH_WAKING = 100_000  # the demand at which sleeping workers are woken, or started
DEMAND_DECAY = 4  # demand drains this many times slower than idle time passes
SPIN_TIME = 250_000

PAUSES_PER_LOOK = 256  # between looks at the clock
CHUNKS_PER_SHARE = 64  # many small tasks are claimed in chunks
WAKE_FAN_OUT = 4  # waking costs a system call, so threads wake each other in a tree
STACK_BYTES = 8 << 20
OPAQUE_WORDS = 16  # room for any system's mutex, condition, signal set or thread attributes


class Pool(Words):
    """The pool's state, valid when zeroed. Words that different threads write lie 128 bytes apart."""

    THREADS = 0  # written from Python
    BUSY = 1
    WORKERS = 2
    JOBS = 3
    DEMAND = 4  # recent work, less what has drained away since
    IDLE_SINCE = 5
    DISTANCE = 6  # the time that dealing out a job takes, summed over about the last `REMEMBERED` jobs
    UNFINISHED = 16  # chunks
    STATUS = 32
    SHARES = 48


class Share(Words):
    """One thread's part of the state. It repeats the job's description, so that one cache line starts a worker."""

    UNCLAIMED = 0  # a range of chunks: the first in the low half, the end in the high half
    JOB = 1  # changes when there is a new job
    CONTEXT = 2
    KERNEL = 3
    ARGUMENTS = 4
    TASKS = 5
    CHUNK_TASKS = 6
    TEAM = 7  # the number of shares, negated if sleepers should be left alone
    ASLEEP = 16
    MUTEX = 32
    CONDITION = MUTEX + OPAQUE_WORDS
    SIZE = CONDITION + OPAQUE_WORDS


STATE = "tg_pool"
STATE_BYTES = 8 * (Pool.SHARES + MAX_THREADS * Share.SIZE)


def define(module: Module) -> None:
    module.zeroed_data(STATE, STATE_BYTES)
    _define_clock(module)
    _define_run_tasks(module)
    _define_take_part(module)
    _define_wake_children(module)
    _define_worker(module)
    _define_start_workers(module)
    _define_parallel(module)


def _share(thread: Reg) -> Reg:
    return Pool.SHARES.address(thread.fn.symbol(STATE)).offset(thread * Share.SIZE, I64)


def _pause(fn: Function) -> None:
    if "neon" in fn.module.features:
        fn.call("llvm.aarch64.isb", VOID, fn.const(I32, 15))
    else:
        fn.call("llvm.x86.sse2.pause", VOID)


def _define_clock(module: Module) -> None:
    with module.function("now", I64, ()) as fn:
        moment = fn.stack(I64, 2, align=None)
        fn.call("clock_gettime", I32, fn.const(I32, time.CLOCK_MONOTONIC), moment)
        fn.ret(fn.load(I64, moment) * 1_000_000_000 + fn.load(I64, moment.offset(1, I64)))


def _define_run_tasks(module: Module) -> None:
    """Runs a range of tasks, until one fails or `status`, which keeps the first failure, shows that another has."""
    with module.function("run_tasks", VOID, (PTR, PTR, PTR, I64, I64, PTR)) as fn:
        context, kernel, arguments, start, stop, status = fn.args
        interrupt = fn.load(PTR, Context.INTERRUPT.address(context))
        with fn.loop(start, stop) as task:
            with fn.when(fn.atomic_load(I32, status, "monotonic") != Status.OK):
                fn.ret()
            result = fn.variable(I32, Status.OK)
            with fn.when(interrupt != 0):
                with fn.when(fn.atomic_load(I64, interrupt, "monotonic") != 0):
                    result.set(Status.INTERRUPTED)
            with fn.when(result.get() == Status.OK):
                result.set(fn.call(kernel, I32, context, arguments, task))
            with fn.when(result.get() != Status.OK, unlikely=True):
                fn.compare_exchange(status, Status.OK, result.get())


def _define_take_part(module: Module) -> None:
    """Runs chunks until no share has any left."""
    with module.function("take_part", VOID, (I64, I64)) as fn:
        thread, team = fn.args
        pool = fn.symbol(STATE)
        with fn.loop(thread, thread + team, runs=True) as turn:
            share = _share(fn.select(turn < team, turn, turn - team))
            is_own = turn == thread
            finished = fn.variable(I64, 0)
            with fn.forever() as claiming:
                unclaimed = fn.atomic_load(I64, Share.UNCLAIMED.address(share))
                first, end = unclaimed & 0xFFFF_FFFF, unclaimed >> 32
                claiming.leave_if(first >= end)
                rest = fn.select(is_own, unclaimed + 1, unclaimed - (1 << 32))
                claiming.repeat_if(~fn.compare_exchange(Share.UNCLAIMED.address(share), unclaimed, rest))
                size = Share.CHUNK_TASKS.load(share)
                start = fn.select(is_own, first, end - 1) * size
                stop = fn.minimum(start + size, Share.TASKS.load(share))
                job = (word.load(share, PTR) for word in (Share.CONTEXT, Share.KERNEL, Share.ARGUMENTS))
                fn.call("run_tasks", VOID, *job, start, stop, Pool.STATUS.address(pool))
                finished.set(finished.get() + 1)
            with fn.when(finished.get() > 0):
                fn.atomic_update("sub", Pool.UNFINISHED.address(pool), finished.get())


def _define_wake_children(module: Module) -> None:
    with module.function("wake_children", VOID, (I64, I64)) as fn:
        thread, team = fn.args
        first = thread * WAKE_FAN_OUT + 1
        with fn.loop(first, fn.minimum(first + WAKE_FAN_OUT, team)) as child:
            share = _share(child)
            with fn.when(fn.atomic_load(I64, Share.ASLEEP.address(share), "seq_cst") != 0):
                # Passing through the mutex proves that the child is waiting. One that is descheduled while it holds
                # the mutex must not hold us up, so after some tries it may miss this job.
                tries = fn.variable(I64, PAUSES_PER_LOOK)
                with fn.forever() as trying:
                    locked = fn.call("pthread_mutex_trylock", I32, Share.MUTEX.address(share)) == 0
                    with fn.when(locked):
                        fn.call("pthread_mutex_unlock", I32, Share.MUTEX.address(share))
                    tries.set(tries.get() - 1)
                    trying.leave_if(locked | (tries.get() == 0))
                    _pause(fn)
                fn.call("pthread_cond_signal", I32, Share.CONDITION.address(share))


def _define_worker(module: Module) -> None:
    with module.function("spin_while_equal", BOOL, (PTR, I64)) as fn:  # says whether the word changed in time
        word, value = fn.args
        deadline = fn.call("now", I64) + SPIN_TIME
        with fn.forever() as spinning:
            with fn.loop(0, PAUSES_PER_LOOK):
                with fn.when(fn.atomic_load(I64, word) != value):
                    fn.ret(True)
                _pause(fn)
            spinning.leave_if(fn.call("now", I64) > deadline)
            fn.call("sched_yield", I32)  # the caller may be waiting for this very core
        fn.ret(False)

    with module.function("worker", PTR, (PTR,)) as fn:
        thread = fn.args[0].to(I64)
        share = _share(thread)
        job, asleep, mutex = (word.address(share) for word in (Share.JOB, Share.ASLEEP, Share.MUTEX))
        seen = fn.variable(I64, 0)
        with fn.forever():
            with fn.when(~fn.call("spin_while_equal", BOOL, job, seen.get())):
                fn.call("pthread_mutex_lock", I32, mutex)
                fn.atomic_store(fn.const(I64, 1), asleep, "seq_cst")
                with fn.when(fn.atomic_load(I64, job, "seq_cst") == seen.get()):
                    fn.call("pthread_cond_wait", I32, Share.CONDITION.address(share), mutex)
                fn.atomic_store(fn.const(I64, 0), asleep)
                fn.call("pthread_mutex_unlock", I32, mutex)
            seen.set(fn.atomic_load(I64, job))
            team = fn.atomic_load(I64, Share.TEAM.address(share))
            fn.call("wake_children", VOID, thread, team)
            fn.call("take_part", VOID, thread, fn.maximum(team, -team))


def _define_start_workers(module: Module) -> None:
    """Starts workers until there are `wanted`, or until the system refuses."""
    with module.function("start_workers", VOID, (I64,)) as fn:
        (wanted,) = fn.args
        pool, null = fn.symbol(STATE), fn.const(PTR, 0)
        attributes, every_signal, old_signals, handle = (fn.stack(I64, OPAQUE_WORDS, align=16) for _ in range(4))
        set_mask = fn.const(I32, signal.SIG_SETMASK)
        fn.call("pthread_attr_init", I32, attributes)
        fn.call("pthread_attr_setstacksize", I32, attributes, fn.const(I64, STACK_BYTES))
        fn.call("sigfillset", I32, every_signal)
        fn.call("pthread_sigmask", I32, set_mask, every_signal, old_signals)  # new threads inherit the mask
        with fn.forever() as starting:
            thread = Pool.WORKERS.load(pool) + 1
            starting.leave_if(thread > wanted)
            share = _share(thread)
            fn.call("pthread_mutex_init", I32, Share.MUTEX.address(share), null)
            fn.call("pthread_cond_init", I32, Share.CONDITION.address(share), null)
            error = fn.call("pthread_create", I32, handle, attributes, fn.symbol("worker"), thread.to(PTR))
            starting.leave_if(error != 0)
            Pool.WORKERS.store(pool, thread)
        fn.call("pthread_sigmask", I32, set_mask, old_signals, null)
        fn.call("pthread_attr_destroy", I32, attributes)


def _define_parallel(module: Module) -> None:
    with module.function("tg_parallel", I32, (PTR, PTR, PTR, I64, I64), export=True) as fn:
        context, kernel, arguments, tasks, nanoseconds = fn.args
        pool = fn.symbol(STATE)
        status = fn.variable(I32, Status.OK)

        def run_alone() -> None:
            fn.call("run_tasks", VOID, context, kernel, arguments, fn.const(I64, 0), tasks, status.address)

        most = fn.minimum(fn.minimum(tasks, nanoseconds // SMALLEST_SHARE), Pool.THREADS.load(pool))
        with fn.when(most > 1):
            with fn.when(fn.compare_exchange(Pool.BUSY.address(pool), 0, fn.const(I64, 1))):
                wanted = fn.minimum(most, _shares_worth_the_distance(fn, nanoseconds))
                wakes = _add_demand(fn, nanoseconds) >= WORTH_WAKING
                with fn.when(wakes & (Pool.WORKERS.load(pool) < wanted - 1), unlikely=True):
                    fn.call("start_workers", VOID, wanted - 1)
                team = fn.minimum(wanted, Pool.WORKERS.load(pool) + 1)
                first_is_awake = fn.atomic_load(I64, Share.ASLEEP.address(_share(fn.const(I64, 1)))) == 0
                has_help = (team > 1) & (wakes | first_is_awake)
                fn.choose(has_help, lambda: status.set(_run_job(fn, team, wakes)), run_alone)
                Pool.IDLE_SINCE.store(pool, fn.call("now", I64))
                fn.atomic_store(fn.const(I64, 0), Pool.BUSY.address(pool))
                fn.ret(status.get())
        run_alone()
        fn.ret(status.get())


def _shares_worth_the_distance(fn: Function, nanoseconds: Reg) -> Reg:
    """The distance is slowly forgotten, so that it is measured again even if no job seems worth it."""
    pool = fn.symbol(STATE)
    distance = fn.maximum(Pool.DISTANCE.load(pool) - 1, 1)
    Pool.DISTANCE.store(pool, distance)
    return nanoseconds // (distance * SHARE_PER_DISTANCE // REMEMBERED + 1)


def _add_demand(fn: Function, nanoseconds: Reg) -> Reg:
    """One long job is worth waking the workers for, and so are short ones in quick succession."""
    pool = fn.symbol(STATE)
    drained = (fn.call("now", I64) - Pool.IDLE_SINCE.load(pool)) // DEMAND_DECAY
    demand = fn.maximum(Pool.DEMAND.load(pool) - drained, 0) + fn.minimum(nanoseconds, WORTH_WAKING)
    Pool.DEMAND.store(pool, fn.minimum(demand, WORTH_WAKING))
    return demand


def _run_job(fn: Function, team: Reg, wakes: Reg) -> Reg:
    """Deals out the tasks of `tg_parallel`, takes part, waits for the rest and gives the status."""
    context, kernel, arguments, tasks, _ = fn.args
    pool, caller = fn.symbol(STATE), fn.const(I64, 0)
    chunk_tasks = (tasks - 1) // (team * CHUNKS_PER_SHARE) + 1
    chunks = (tasks - 1) // chunk_tasks + 1
    job = Pool.JOBS.load(pool) + 1
    signed_team = fn.select(wakes, team, -team)
    start = fn.call("now", I64)
    Pool.JOBS.store(pool, job)
    Pool.UNFINISHED.store(pool, chunks)
    with fn.loop(0, team, runs=True) as thread:
        share = _share(thread)
        first, end = chunks * thread // team, chunks * (thread + 1) // team
        Share.CONTEXT.store(share, context)
        Share.KERNEL.store(share, kernel)
        Share.ARGUMENTS.store(share, arguments)
        Share.TASKS.store(share, tasks)
        Share.CHUNK_TASKS.store(share, chunk_tasks)
        fn.atomic_store(signed_team, Share.TEAM.address(share), "monotonic")
        fn.atomic_store(first | (end << 32), Share.UNCLAIMED.address(share))
        fn.atomic_store(job, Share.JOB.address(share))
    fn.fence()  # a worker that is falling asleep either sees the job or is seen asleep
    latest, distance = fn.minimum(fn.call("now", I64) - start, FARTHEST), Pool.DISTANCE.load(pool)
    Pool.DISTANCE.store(pool, distance + latest - distance // REMEMBERED)
    fn.call("wake_children", VOID, caller, signed_team)
    fn.call("take_part", VOID, caller, team)

    pauses = fn.variable(I64, 0)
    with fn.forever() as waiting:
        waiting.leave_if(fn.atomic_load(I64, Pool.UNFINISHED.address(pool)) <= 0)
        pauses.set(pauses.get() + 1)
        _pause(fn)
        with fn.when(pauses.get() > 16 * PAUSES_PER_LOOK, unlikely=True):
            fn.call("sched_yield", I32)  # a worker with a task may be waiting for this very core
    status = Pool.STATUS.load(pool, I32)
    with fn.when(status != Status.OK, unlikely=True):
        Pool.STATUS.store(pool, Status.OK)
    return status
