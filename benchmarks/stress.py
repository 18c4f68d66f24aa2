"""The checks behind docs/robustness.md that are timed or heavy: python stress.py [part or case ...]

The parts are interrupts, compiling, memory, large and chaos. Linux only; `large` needs 10 GB of memory.
"""

from __future__ import annotations

import argparse
import ctypes
import gc
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import scipy.sparse

import tracegrad as tg
import tracegrad.numpy as np

FOR_EVER = 10**13
DELAYS = (0.02, 0.1, 0.25)  # seconds into a call
rng = np.random.default_rng(0)
native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))

Case = tuple[str, Callable[[], str]]  # a name, and what gives its figures


# Ctrl-C


@contextmanager
def ctrl_c(delay: float, once_listening: bool) -> Iterator[list[float]]:
    """Sends it into the block. The list then has the seconds that it took to arrive, unless the block ended first."""
    usual, is_over, sent, latency = native_handler(signal.SIGINT), threading.Event(), [], []

    def send() -> None:
        while once_listening and native_handler(signal.SIGINT) == usual and not is_over.wait(0.001):
            pass
        if not is_over.wait(delay):
            sent.append(time.perf_counter())
            os.kill(os.getpid(), signal.SIGINT)

    sender = threading.Thread(target=send)
    sender.start()
    try:
        yield latency
        is_over.set()
        sender.join()
    except KeyboardInterrupt:
        latency.append(time.perf_counter() - sent[0])
    assert len(latency) == len(sent), "Ctrl-C was lost"


def stopping(function: Callable[..., object], make_arguments: Callable[[], tuple], **options: object) -> str:
    calls, arguments, latencies = tg.shared(np.zeros(1000)), make_arguments(), []

    @tg.jit(**options)
    def counted(*args: object) -> object:
        calls.set_value(calls + 1)
        return function(*args)

    for delay in DELAYS:
        with ctrl_c(delay, once_listening=True) as latency:
            counted(*arguments)
        latencies += latency
    assert latencies and (calls == len(DELAYS) - len(latencies)).all()
    return f"{1e3 * max(latencies):6.1f} ms at worst, of {len(latencies)}"


def interrupts() -> Iterator[Case]:
    def spin(x, steps=FOR_EVER):
        return tg.fori_loop(0, steps, lambda i, x: np.sin(x) + 1, x)

    def never_ends(x):
        return tg.while_loop(lambda x: x < 9, lambda x: np.sin(x) + 1, x)

    def pairs(x):
        return np.abs(x[:, None] - x).sum()

    def number():
        return (np.float64(1),)

    def normal(*shapes, dtype=np.float32):
        return lambda: tuple(np.resize(rng.standard_normal(1_000_003, dtype), shape) for shape in shapes)

    def uniform(count):
        return lambda: (rng.random(count),)

    def banded():
        matrix = scipy.sparse.diags_array([1.0] * 100, offsets=range(100), shape=(200_000,) * 2, format="csr")
        return matrix.astype(np.float32), *normal((200_000, 512))()

    cases = {
        "fori_loop": (spin, number),
        "while_loop": (never_ends, number),
        "scan": (lambda x: tg.scan(lambda x, _: (np.sin(x) + 1, None), x, length=FOR_EVER)[0], number),
        "nested loops": (lambda x: tg.fori_loop(0, 3, lambda i, x: never_ends(x), x), number),
        "gradient of a while_loop": (tg.grad(never_ends), number),
        "gradient of nested loops": (
            tg.grad(lambda x: tg.fori_loop(0, 10**6, lambda i, x: tg.checkpoint(spin)(x, 10**5), x)),
            number,
        ),
        "while_loop under vmap": (tg.vmap(never_ends), normal(1000)),
        "steps that threads share": (lambda x: tg.map(never_ends, x), normal(1000)),
        "gamma sampler": (lambda a: tg.random.gamma(tg.random.key(0), a).sum(), uniform(30_000_000)),
        "Poisson sampler": (lambda a: tg.random.poisson(tg.random.key(0), 50 * a).sum(), uniform(30_000_000)),
        "sum of a broadcast": (pairs, normal(3_000_000)),
        "the same, of run-time size": (pairs, normal(3_000_000), {"dynamic": True}),
        "the same, under a mask": (lambda x: pairs(x[x > 0]), normal(3_000_000)),
        "a few endless rows": (lambda x: np.sin(x[:, None] * np.arange(FOR_EVER)).max(1), normal(5)),
        "scatter on one thread": (
            lambda x, at: np.bincount(at, x, len(x)),
            lambda: (np.ones(50_000_000), rng.integers(50_000_000, size=50_000_000)),
        ),
        "cumsum": (lambda x: np.cumsum(np.sin(x)), lambda: (np.zeros(200_000_000, np.float32),)),
        "square matmul": (np.matmul, normal((8000, 8000), (8000, 8000))),
        "deep matmul": (np.matmul, lambda: (np.zeros((700, 400_000)), np.zeros((400_000, 700)))),
        "integer matmul": (np.matmul, lambda: (np.ones((4000, 4000), int),) * 2),
        "direct convolution": (
            lambda x, w: tg.nn.conv(x, w, algo="direct"),
            normal((8, 512, 64, 64), (512, 512, 7, 7)),
        ),
        "Winograd convolution": (
            lambda x, w: tg.nn.conv(x, w, algo="winograd"),
            normal((32, 512, 64, 64), (1024, 512, 3, 3)),
        ),
        "sort": (np.sort, uniform(100_000_000)),
        "argsort": (np.argsort, uniform(50_000_000)),
        "sparse product": (lambda a, x: a.T @ x, banded),
        "Cholesky factorisation": (np.linalg.cholesky, lambda: (np.eye(7000),)),
    }
    for name, (function, arguments, *options) in cases.items():
        yield name, lambda case=(function, arguments), options=dict(*options): stopping(*case, **options)


def compiling() -> Iterator[Case]:
    def deep(x, depth):
        for layer in range(depth):
            x = np.tanh(x * (layer + 1.5)) - x.mean(layer % 2, keepdims=True)
        return (x * x).sum()

    def at_many_moments(depth: int, moments: int) -> str:
        x, latencies, interval = rng.normal(size=(200, 200)), [], sys.getswitchinterval()
        tg.jit(tg.grad(deep), static_argnums=1)(x, 1)  # so that the imports are over
        start = time.perf_counter()
        want = tg.jit(tg.grad(deep), static_argnums=1)(x, depth)
        seconds = time.perf_counter() - start
        for moment in range(moments):
            f = tg.jit(tg.grad(deep), static_argnums=1)
            with ctrl_c(seconds * moment / moments + 0.001, once_listening=False) as latency:
                f(x, depth)
            latencies += latency
        with ThreadPoolExecutor(1) as other:
            assert np.array_equal(other.submit(f, x, depth).result(), want)
        for worker in (thread for thread in threading.enumerate() if thread.name == "tracegrad compiler"):
            worker.join()
        assert sys.getswitchinterval() == interval
        return f"{1e3 * max(latencies):6.1f} ms at worst, of {len(latencies)} within {seconds:.2f} s"

    yield "compiling 4 layers", lambda: at_many_moments(4, 40)
    yield "compiling 60 layers", lambda: at_many_moments(60, 8)


# Memory


def footprint() -> np.ndarray:
    gc.collect()
    with open("/proc/self/statm") as statm, open("/proc/self/maps") as maps:
        resident = int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return np.array([resident >> 10, len(maps.readlines()), sys.getallocatedblocks()])


def growth(call: Callable[[int], object], count: int, warm_up: int) -> str:
    for number in range(warm_up):
        call(number)
    before = footprint()
    for number in range(warm_up, warm_up + count):
        call(number)
    return "{:,} times: {:+,} KiB, {:+,} mappings, {:+,} Python blocks".format(count, *footprint() - before)


def memory() -> Iterator[Case]:
    x, w = np.arange(64.0), tg.shared(np.zeros(1000))
    on_tree = tg.jit(lambda p: {"sum": p["a"] + p["b"][0], "rest": [p["a"].max(), None]})
    update = tg.jit(lambda step: w.set_value(w + step))
    selected = tg.jit(lambda x: (x * 2, x[x > 3]), dynamic=True)
    element = tg.jit(lambda x, i: x[i])
    guarded = tg.jit(lambda x, i: x + 1 if i % 2 else x - 1)
    taped = tg.jit(tg.grad(lambda x: tg.while_loop(lambda x: x < 99, lambda x: x * x + 1, x)))

    def fail(number: int) -> None:
        with suppress(IndexError):
            element(x, 64 + number)

    def new_graph(number: int) -> Callable[..., object]:
        def f(x):
            for bit in f"{number:015b}":
                x = np.sin(x) if bit == "1" else x * 0.5
            return x.sum()

        return f

    calls = {
        "calls with trees": lambda _: on_tree({"a": x, "b": (x, "text")}),
        "calls that update": lambda number: update(number),
        "calls of run-time size": lambda number: selected(x[: number % 64]),
        "calls that fail": fail,
        "calls with guards": lambda number: guarded(x, number),
        "calls with a tape": lambda _: taped(1.0),
    }
    for name, call in calls.items():
        yield name, lambda call=call: growth(call, 1_000_000, 1000)
    yield "functions compiled and dropped", lambda: growth(lambda _: tg.jit(lambda x: x[:2] + 1)(x), 5000, 300)
    yield "grad of ever new graphs", lambda: growth(lambda n: tg.grad(new_graph(n))(x), 8000, 8000)


# Arrays whose offsets need more than 32 bits. Pages that nothing writes take no memory.


def large() -> Iterator[Case]:
    side = 2**16 + 8
    count, places = side**2, np.array([7, 2**31 - 1, 2**31 + 5, 2**32 - 1, 2**32 + 11])
    values = np.array([1, 2, 3, 4, 5], np.int8)

    def marked(shape=count, dtype=np.int8, marks=5):
        x = np.zeros(shape, dtype)
        x.reshape(-1)[places[:marks]] = values[:marks]
        return x

    def entries(x):
        at = np.flatnonzero(x.view(bool) if x.itemsize == 1 else x)
        return at.tolist(), x.reshape(-1)[at].tolist()

    def by_place(at, what):
        return sorted(at.tolist()), what[np.argsort(at)].tolist()

    def reductions(dynamic):
        f = tg.jit(lambda x: (x.sum(), x.max(), x.argmax(), (x == 0).sum()), dynamic=dynamic)
        return f(marked()), (15, 5, places[-1], count - 5)

    def along_axes():
        rows, columns = divmod(places, side)
        got = tg.jit(lambda x: (x.sum(0), x.sum(1)))(marked((side, side)))
        return [*map(list, got)], [list(np.bincount(at, values, side)) for at in (columns, rows)]

    def cumsum():
        got = tg.jit(lambda x: np.cumsum(x, dtype=np.int8))(marked())
        return [*got[places - 1], *got[places], got[-1]], [0, 1, 3, 6, 10, 1, 3, 6, 10, 15, 15]

    def scatter(x, at):
        x = x.copy()
        x[at] = 9
        return x

    def transpose():
        rows, columns = divmod(places, side)
        return entries(tg.jit(np.transpose)(marked((side, side)))), by_place(columns * side + rows, values)

    def matmul():
        a, b = marked((side, side // 2), np.float32, 3), rng.integers(1, 9, (side, 8)).astype(np.float32)
        rows, columns = divmod(places[:3], side // 2)
        want = np.zeros((side, 8)), np.zeros((side // 2, 8))
        np.add.at(want[0], rows, values[:3, None] * b[columns])
        np.add.at(want[1], columns, values[:3, None] * b[rows])
        got = tg.jit(lambda a, b: (a @ b[: side // 2], a.T @ b))(a, b)
        return [x.tolist() for x in got], [x.tolist() for x in want]

    def large_product():
        a, b = (rng.integers(9, size=shape).astype(np.float32) for shape in ((side, 16), (16, side // 2)))
        rows = [0, side // 2, -2, -1]
        return tg.jit(np.matmul)(a, b)[rows].tolist(), (a[rows] @ b).tolist()

    def convolution():
        x, w = marked((side // 2, 16, 64, 65), np.float32, 3), np.ones((16, 16, 64, 65), np.float32)
        got = tg.jit(lambda x, w: tg.nn.conv(x, w, algo="direct"))(x, w)[:, 3, 0, 0]
        return list(got), list(np.bincount(places[:3] // x[0].size, values[:3], len(x)))

    def refused(function, side):
        try:
            tg.jit(function)(np.zeros((side, side), np.float32))
        except ValueError as error:
            return "too large for LAPACK" in str(error), True
        return False, True

    checks = {
        "elementwise": lambda: (entries(tg.jit(lambda x: x * 3)(marked())), by_place(places, 3 * values)),
        "reductions and argmax": lambda: reductions(dynamic=False),
        "the same, for any size": lambda: reductions(dynamic=True),
        "sums along axes": along_axes,
        "long cumsum": cumsum,
        "gather": lambda: (list(tg.jit(lambda x, at: x[at])(marked(), places - count)), list(values)),
        "scatter": lambda: (entries(tg.jit(scatter)(marked(), places[-1:]))[1], [1, 2, 3, 4, 9]),
        "transpose": transpose,
        "reversed slice": lambda: (
            entries(tg.jit(lambda x: x[:7:-1], dynamic=True)(marked())),
            by_place(count - 1 - places[1:], values[1:]),
        ),
        "nonzero": lambda: (list(tg.jit(np.flatnonzero)(marked())), list(places)),
        "matmul of a large operand": matmul,
        "matmul with a large result": large_product,
        "convolution": convolution,
        "eigh is refused": lambda: refused(np.linalg.eigh, 2**15),
        "svd is refused": lambda: refused(np.linalg.svd, 23_200),
    }

    def compared(check: Callable[[], tuple[object, object]]) -> str:
        got, want = check()
        assert got == want, (got, want)
        return "right"

    for name, check in checks.items():
        yield name, lambda check=check: compared(check)


# Threads, forks and exits, at moments that chance picks

_EXIT_AT_ANY_MOMENT = """
import itertools, sys, threading, time, numpy as np, tracegrad as tg
x, w = np.ones((200, 200)), tg.shared(np.zeros(10**5))
update = tg.jit(lambda: w.set_value(np.sin(w) + 1))
def for_ever(work):
    threading.Thread(target=lambda: all(work(n) is not work for n in itertools.count()), daemon=True).start()
update()
for_ever(lambda n: tg.jit(lambda x: np.tanh(x @ x + n).std(0))(x))
for_ever(lambda n: update())
time.sleep(float(sys.argv[1]))
"""


def chaos() -> Iterator[Case]:
    x, total = rng.normal(size=(60, 60)), tg.shared(np.zeros(5000))
    common, count = tg.jit(lambda x: np.tanh(x @ x.T).sum(0)), tg.jit(lambda: total.set_value(total + 1))

    def some_work(number: int) -> None:
        part = x[: 57 + number % 4]
        np.testing.assert_allclose(common(part), np.tanh(part @ part.T).sum(0), atol=1e-9)
        count()
        if number % 50 == 0:
            assert tg.jit(lambda: np.ptp(total) + number)() == number
            np.testing.assert_allclose(tg.grad(lambda x: (np.sin(x) * number).sum())(x), number * np.cos(x))
        if number % 500 == 0:
            common.clear_cache()
            count.clear_cache()

    def threads(jobs: int = 10_000) -> str:
        total.set_value(np.zeros(5000))
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(some_work, range(jobs)))
        assert (total == jobs).all()
        return f"{jobs:,} jobs on 8 threads: all right, and no update lost"

    def forks(children: int = 60) -> str:
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        is_over = threading.Event()

        def until_over(numbers: Iterator[int]) -> None:
            while not is_over.is_set():
                some_work(next(numbers))

        with ThreadPoolExecutor(2) as pool:
            busy = [pool.submit(until_over, itertools.count(0, step)) for step in (1, 50)]
            failed = sum(in_child(lambda: (total.set_value(np.zeros(5000)), some_work(50))) for _ in range(children))
            is_over.set()
        assert not failed and not any(job.result() for job in busy), failed
        return f"{children} children of a process that runs and compiles: all right"

    def exits(runs: int = 20) -> str:
        for run in range(runs):
            command = [sys.executable, "-c", _EXIT_AT_ANY_MOMENT, str(0.4 * run / runs)]
            done = subprocess.run(command, capture_output=True, text=True, timeout=60)
            assert (done.returncode, done.stderr) == (0, ""), done
        return f"{runs} exits while daemon threads run and compile: all silent"

    yield from {"threads": threads, "forks": forks, "exits": exits}.items()


def in_child(work: Callable[[], object]) -> bool:
    """Whether it fails or hangs."""
    if (child := os.fork()) == 0:
        try:
            signal.alarm(30)
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] != 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chosen", nargs="*", metavar="part or case")
    chosen = parser.parse_args().chosen
    tg.config.cache, tg.config.progress = "off", False
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background starts out ignoring it
    for part in (interrupts, compiling, memory, large, chaos):
        for name, measure in part():
            if not chosen or name in chosen or part.__name__ in chosen:
                print(f"{part.__name__:11}{name:32}{measure()}", flush=True)


if __name__ == "__main__":
    main()
