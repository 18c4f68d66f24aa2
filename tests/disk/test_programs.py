"""Code from the disk does what freshly compiled code does."""

import itertools
import os
import signal
import subprocess
import sys
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse

import tracegrad as tg
from tracegrad.codegen_cpu import machine
from tracegrad.disk import store
from tracegrad.runtime import stored

X = np.linspace(0.1, 2, 12).reshape(3, 4)


FUNCTIONS = {
    "gradient": (tg.grad(lambda x: np.log(1 + np.exp(x @ x.T)).sum()), X),
    "constants": (lambda x: (x * np.arange(4.0), x.astype("bfloat16") + np.arange(4).astype(ml_dtypes.bfloat16)), X),
    "complex": (lambda x: np.fft.fft(x * np.array([1j, 2, 3, 4j])), X),
    "sizes": (lambda x: (x[x > 1], np.sort(x.ravel())[::-1], x[:0]), X),
    "loop": (lambda x: tg.while_loop(lambda c: c.sum() < 99, lambda c: c * 2, x), X),
    "guard": (lambda x: x + 1 if x.sum() > 0 else x, X),
    "layer": (lambda x: tg.nn.pool(x, (2, 2)), X),
    "custom rule": (tg.grad(lambda x: tg.grad_clip(x, -1, 1).sum() + tg.random.gamma(tg.random.key(0), x).sum()), X),
    "sparse": (lambda a: a @ X.T, scipy.sparse.csr_array(X)),
    "nothing in": (lambda: np.float32(3),),
}


def counts(jitted):
    return jitted.cache_info().compiles, jitted.cache_info().disk_hits


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_hit_gives_the_same_bits_and_runs_no_pass(cache, monkeypatch, name):
    function, *arguments = FUNCTIONS[name]
    first, second = tg.jit(function), tg.jit(function)
    want = first(*arguments)
    monkeypatch.setattr(stored, "program_for", None)
    for _ in range(2):  # through Python, and through the native entry
        for got, wanted in zip(tg.tree.leaves(second(*arguments)), tg.tree.leaves(want), strict=True):
            assert (type(got), got.dtype, got.shape) == (type(wanted), wanted.dtype, wanted.shape)
            assert got.tobytes() == wanted.tobytes()
    assert (counts(first), counts(second)) == ((1, 0), (0, 1))


def test_dynamic_sizes_state_and_lists(cache):
    for expected in [(1, 0), (0, 1)]:
        total = tg.shared(np.zeros(4))

        @tg.jit(dynamic={"x": 0})
        def step(x, items, total=total):
            total += x.sum(0)
            return x * 2, items

        for rows in (X, X[:2]):
            doubled, items = step(rows, tg.List([X[0], X[1, :2]]))
            np.testing.assert_equal([doubled, list(items)], [rows * 2, [X[0], X[1, :2]]])
        np.testing.assert_allclose(total.get_value(), X.sum(0) + X[:2].sum(0))
        assert counts(step) == expected


def test_whatever_changes_the_code_changes_the_key(cache):
    def unstable(x):
        return np.log(1 + x) * x / x

    variants = [
        (tg.jit(unstable), X),
        (tg.jit(unstable), X[:2]),
        (tg.jit(unstable), X.astype("float32")),
        (tg.jit(unstable, stabilize=False), X),
        (tg.jit(unstable, fastmath=True), X),
        (tg.jit(unstable, dynamic=True), X),
        *((tg.jit(lambda x, c=c: x * c), X) for c in (0.0, -0.0)),
        *((tg.jit(lambda x, mode=mode: tg.nn.pool(x, (2, 2), mode=mode)), X) for mode in ("max", "sum")),
    ]
    for jitted, x in variants:
        jitted(x)
        assert counts(jitted) == (1, 0)


def test_another_processor_has_other_entries(cache, monkeypatch):
    tg.jit(np.tanh)(X)
    host, again = machine.host(), tg.jit(np.tanh)
    monkeypatch.setattr(stored, "host", lambda: replace(host, features=host.features - {"popcnt", "crc"}))
    again(X)
    assert counts(again) == (1, 0)


def test_code_that_moved_is_found_and_its_errors_name_the_new_line(cache):
    for blank, expected in [(0, (1, 0)), (5, (0, 1))]:
        names = {}
        exec(compile("\n" * blank + "def f(x, i):\n    return x[i]", f"moved{blank}.py", "exec"), names)
        jitted = tg.jit(names["f"])
        jitted(X, 0)
        with pytest.raises(IndexError, match=rf"(?s)index 7.*moved{blank}\.py:{blank + 2}"):
            jitted(X, 7)
        assert counts(jitted) == expected


def test_programs_that_call_python_share_code_but_not_functions(cache, capsys):
    def shown(label):
        return tg.jit(lambda x: (tg.debug.print(label + " {}", x.sum()), x)[1])

    first, second = shown("first"), shown("second")
    first(np.ones(2)), second(np.ones(2))
    assert capsys.readouterr().out == "first 2.0\nsecond 2.0\n"
    assert (counts(first), counts(second)) == ((1, 0), (0, 1))


def test_gpu_kernels(cache, gpu):
    x = X.astype("float32")
    for expected in [(1, 0), (0, 1)]:
        jitted = tg.jit(lambda x: np.tanh(x).sum(0), device="cuda")
        np.testing.assert_allclose(np.asarray(jitted(x)), np.tanh(x).sum(0), rtol=1e-6)
        assert counts(jitted) == expected


def test_a_cache_that_cannot_be_made_costs_no_result(cache):
    cache.write_text("a file is in the way")
    np.testing.assert_equal(tg.jit(lambda x: x + 1)(X), X + 1)


SCRIPT = """
import numpy as np, tracegrad as tg
@tg.jit
def f(x):
    parts = tg.List([np.sort(np.linalg.solve(x @ x.T, x), 0)])  # it starts from a constant that is an object
    return parts[x.argmax()].sum() + abs(np.fft.fft(x)).sum()
x = np.eye(40) * 2
assert np.isclose(f(x), 20 + 3200)
print(f.cache_info().disk_hits)
"""
# Compiles afresh, and dies with half of an entry written over the old one.
KILLED = """
import contextlib, os, signal
from tracegrad.disk import store
replacing = store.replacing
class Dying:
    def __init__(self, file): self.file = file
    def write(self, data):
        self.file.write(data[: len(data) // 2]); self.file.flush(); os.kill(os.getpid(), signal.SIGKILL)
@contextlib.contextmanager
def dying(*args, **kwargs):
    with replacing(*args, **kwargs) as file:
        yield Dying(file)
store.replacing, store.read = dying, lambda key: None
"""
NO_LLVM = "import tracegrad.codegen_cpu.machine as m; m.Machine._start = None\n"


def test_eight_processes_at_once_then_a_killed_one_then_one_that_cannot_compile(cache):
    seeds = itertools.count()

    def start(source):
        environment = {**os.environ, "TRACEGRAD_CACHE": str(cache), "PYTHONHASHSEED": str(next(seeds))}
        return subprocess.Popen([sys.executable, "-c", source], env=environment, stdout=subprocess.PIPE, text=True)

    def ended(process):
        return process.communicate(timeout=300)[0].strip(), process.returncode

    assert {*map(ended, [start(SCRIPT) for _ in range(8)])} <= {("0", 0), ("1", 0)}
    assert not any(file.is_unfinished for file in store.files())
    assert ended(start(KILLED + SCRIPT)) == ("", -signal.SIGKILL)
    assert [file.is_unfinished for file in store.files()].count(True) == 1
    assert ended(start(NO_LLVM + SCRIPT)) == ("1", 0)


def test_a_routine_that_was_begun_on_a_wrong_guess_is_stored_too(cache, monkeypatch):
    def write():
        module = machine.host().module()
        module.zeroed_data("unused", 8)
        return module

    monkeypatch.setattr(machine, "_begun", {})
    with tg.config(threads=2):
        machine.host().begin_routine("guess", write)
    tg.jit(lambda x: x + 1)(X)
    machine._begun.clear()  # as in a new process
    assert machine.host().routine("guess", write).is_from_disk
