"""A module that is compiled in pieces, on several threads, does what it does whole."""

import ctypes
import gc
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import pytest

import tracegrad as tg
from tracegrad.codegen_cpu import machine
from tracegrad.loops.llvm import I64, UNOPTIMIZED, backend, emission
from tracegrad.loops.llvm.pieces import MOST_LINES, pieces

FUNCTIONS, STEPS, MODULUS = 6, 100, 1_000_003


def relay(seed=0, unoptimized=(), eager=False):
    """Each function reads a table, counts in shared data, and goes on to the one before, by name or by address."""
    module = machine.host().module(eager)
    module.table("factors", I64, range(seed + 2, seed + 2 + FUNCTIONS))
    module.zeroed_data("calls", 8)
    for number in range(FUNCTIONS):
        with module.function(f"f{number}", I64, (I64,), export=number == FUNCTIONS - 1) as fn:
            fn.attributes = UNOPTIMIZED if number in unoptimized else ""
            x, calls = fn.args[0], fn.symbol("calls")
            fn.store(fn.load(I64, calls) + 1, calls)
            for step in range(STEPS):
                x = (x * fn.load(I64, fn.symbol("factors").offset(number, I64)) + step) % MODULUS
            callee = f"f{number - 1}" if number % 2 else fn.symbol(f"f{number - 1}")
            fn.ret(fn.call(callee, I64, x) if number else x + fn.load(I64, calls))
    return module


def expected(x, seed=0):
    for number in reversed(range(FUNCTIONS)):
        for step in range(STEPS):
            x = (x * (seed + 2 + number) + step) % MODULUS
    return x + FUNCTIONS


def run(code, x):
    library = machine.Library(code, [f"f{FUNCTIONS - 1}"])
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(library[f"f{FUNCTIONS - 1}"])(x)


def join_workers():
    for thread in threading.enumerate():
        if thread.name == "tracegrad compiler":
            thread.join()


@pytest.mark.parametrize(("threads", "count"), [(1, 1), (2, 4), (8, FUNCTIONS)])
def test_pieces_share_functions_tables_and_data(threads, count):
    with tg.config(threads=threads):
        code = machine.host().object_code(relay())
    assert (len(code), run(code, 7)) == (count, expected(7))


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("unoptimized", [(1, 4), range(FUNCTIONS)])
def test_unoptimised_functions_make_a_piece_of_their_own(threads, unoptimized):
    module = relay(unoptimized=unoptimized)
    (piece,) = (piece for piece in pieces(module, threads) if not piece.is_optimized)
    assert piece.text.count("define ") == len(unoptimized)
    with tg.config(threads=threads):
        assert run(machine.host().object_code(module), 7) == expected(7)


def test_a_small_module_stays_whole():
    module = machine.host().module()
    for name in "ab":
        with module.function(name, I64, (I64,)) as fn:
            fn.ret(fn.args[0])
    assert [piece.text.count("define ") for piece in pieces(module, 8)] == [2]


@pytest.mark.parametrize(("threads", "backlog", "early"), [(1, 0, 0), (2, 0, FUNCTIONS - 1), (2, 2, 1)])
def test_functions_are_begun_as_they_are_written_in_larger_pieces_if_no_thread_is_free(
    monkeypatch, threads, backlog, early
):
    parsed = []
    monkeypatch.setitem(globals(), "STEPS", 32)  # one function is worth a piece, but only three are worth a large one
    monkeypatch.setattr(emission, "backlog", lambda: backlog)
    monkeypatch.setattr(emission, "parse", lambda text, *rest: parsed.append(text) or backend.parse(text, *rest))
    with tg.config(threads=threads):
        module = relay(unoptimized=[3], eager=True)
        assert len(parsed) == early
        assert run(machine.host().object_code(module), 7) == expected(7)
        assert "".join(parsed).count("define ") == FUNCTIONS
        assert run(machine.host().object_code(module), 8) == expected(8)


def test_many_functions_make_ever_smaller_pieces():
    module = machine.host().module()
    for number in range(60):
        with module.function(f"f{number}", I64, (I64,)) as fn:
            fn.ret(sum(range(1, 40), fn.args[0]))
    counts = [piece.text.count("define ") for piece in pieces(module, 2)]
    assert sum(counts) == 60 and len(counts) < 10
    assert counts[0] >= 5 * counts[-1]


@pytest.mark.parametrize("threads", [1, 2])
def test_a_long_module_is_cut_up_even_for_one_thread(threads):
    module = machine.host().module()
    for number in range(150):
        with module.function(f"f{number}", I64, (I64,)) as fn:
            fn.ret(sum(range(1, 100), fn.args[0]))
    counts = [piece.text.count("define ") for piece in pieces(module, threads)]
    assert sum(counts) == 150 and 100 * (max(counts) - 1) <= MOST_LINES


def test_other_work_is_done_once_between_starting_and_waiting():
    module, done = relay(eager=True), []
    module.compilation.meanwhile.append(lambda: done.append(run(machine.host().object_code(relay(1)), 5)))
    assert [run(machine.host().object_code(module), x) for x in (5, 6)] == [expected(5), expected(6)]
    assert done == [expected(5, 1)]


def test_several_threads_compile_at_once():
    with tg.config(threads=3), ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda seed: run(machine.host().object_code(relay(seed)), 5), range(8))
        assert list(results) == [expected(5, seed) for seed in range(8)]


def test_with_no_room_for_a_thread_the_caller_does_it_all(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with tg.config(threads=4):
        assert run(machine.host().object_code(relay()), 3) == expected(3)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_parent_and_child_both_finish_what_was_begun_before_a_fork():
    with tg.config(threads=2):
        machine.host().begin_routine("relay", relay)
    if (child := os.fork()) == 0:
        try:
            os._exit(run(machine.host().routine("relay", None).pieces, 2) != expected(2))
        finally:
            os._exit(2)
    assert run(machine.host().routine("relay", None).pieces, 2) == expected(2)
    assert os.waitpid(child, 0)[1] == 0


def test_a_module_that_a_traceback_held_may_be_left_to_the_collector():
    backend.initialize()
    target = llvm.Target.from_default_triple().create_target_machine()
    for _ in range(20):
        with backend.lock:
            cycle = [backend.parse("define void @f() { ret void }", target)]
        cycle.append(cycle)
        context = weakref.ref(cycle[0]._context)
        del cycle
        gc.collect()
        assert context() is None


def test_an_interrupted_compilation_harms_no_later_one(monkeypatch):
    def interrupted(piece):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, tg.config(threads=1), pytest.raises(KeyboardInterrupt):
        patch.setattr(emission._Job, "emit", interrupted)
        machine.host().object_code(relay())
    assert run(machine.host().object_code(relay()), 1) == expected(1)


def test_a_piece_is_compiled_again_if_whoever_took_it_was_interrupted(monkeypatch):
    def interrupted(piece):
        raise KeyboardInterrupt

    join_workers()
    emitter = machine._emitter(machine.host())
    machine.host().object_code(relay())  # leaves nothing waiting
    earlier, later = (emitter.start(*pieces(relay(seed), 1), threads=1) for seed in (1, 2))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(emission._Job, "emit", interrupted)
        later()
    assert (run([earlier()], 3), run([later()], 3)) == (expected(3, 1), expected(3, 2))


def test_one_thread_begins_no_routine_before_it_is_needed():
    with tg.config(threads=1):
        machine.host().begin_routine("never needed", lambda: pytest.fail("it was written"))


def test_an_abandoned_piece_is_freed_by_the_next_caller_and_not_by_a_worker():
    join_workers()
    job = weakref.ref(machine._emitter(machine.host()).start(*pieces(relay(), 1), threads=2).__self__)
    join_workers()
    assert job() is not None
    with tg.config(threads=1):
        machine.host().object_code(relay())
    assert job() is None
