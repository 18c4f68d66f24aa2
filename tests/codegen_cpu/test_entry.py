"""The native entry, driven by tables and programs that are written by hand."""

import gc
import resource
import signal
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.interrupts import ctrl_c_in_compiled_code, native_handler
from tracegrad.codegen_cpu.abi import PROGRAM_PARAMETERS, Context, Status
from tracegrad.codegen_cpu.entry import TableWriter, dispatch, make_entry, results, steps
from tracegrad.codegen_cpu.machine import host
from tracegrad.codegen_cpu.program import ENTRY_SYMBOL, Program
from tracegrad.ir import Type
from tracegrad.ir.dtypes import INT64
from tracegrad.loops.llvm import I32, I64, PTR
from tracegrad.runtime.executable import Executable


def executable(write, outputs, arena_bytes=0, nanoseconds=0):
    """A program with no inputs, whose body is `write(fn, *the outputs' addresses)`."""
    module = host().module()
    with module.function(ENTRY_SYMBOL, I32, PROGRAM_PARAMETERS, export=True) as fn:
        write(fn, *(fn.load(PTR, fn.args[1].offset(slot, PTR)) for slot in range(len(outputs))))
        fn.ret(Status.OK)
    return Executable(Program(module, [], [], outputs, arena_bytes, nanoseconds, [], []))


def filling(count, arena_bytes=0):
    """Gives `arange(count)`, and writes to its whole arena."""

    def write(fn, out):
        fn.call("memset", PTR, fn.args[2], fn.const(I32, 1), fn.const(I64, arena_bytes))
        with fn.loop(0, count) as i:
            fn.store(i, out.offset(i, I64))

    return executable(write, [Type(INT64, (count,))], arena_bytes)


def answering(answer, require, positional=1, keywords=()):
    table = TableWriter(positional, keywords)
    require(table, *table.arguments)
    return table.finish(table.constant(answer))


def test_the_first_table_that_fits_answers():
    tables = [
        answering("int", lambda table, x: table.require_type(x, int)),
        answering("same", lambda table, a, b: table.require_same(a, b), 2),
        answering("keyword", lambda table, a, b: None, 1, ("b",)),
    ]
    entry = make_entry(tables, lambda *args, **kwargs: (args, kwargs))
    assert [entry(1), entry(tables, tables), entry(1, b=2)] == ["int", "same", "keyword"]
    assert [entry(1.0), entry(1, 2), entry(1, c=2), entry()] == [((1.0,), {}), ((1, 2), {}), ((1,), {"c": 2}), ((), {})]
    tables.insert(0, answering("new", lambda table, x: None))
    assert entry(1) == "new"


def test_a_step_may_drop_the_table_that_it_runs_in():
    def drop(_):
        tables.clear()
        gc.collect()

    tables = [answering(["kept"], lambda table, x: table.apply(drop, x))]
    entry = make_entry(tables, lambda x: "gone")
    assert [entry(1), entry(1)] == [["kept"], "gone"]


def test_failed_reads_are_absent_but_interrupts_get_through():
    class Touchy:
        def __getattr__(self, name):
            raise KeyboardInterrupt

    table = TableWriter(1)
    entry = make_entry([table.finish(table.attribute(table.arguments[0], "real"))], print)
    assert [entry(2), entry("text")] == [2, NotImplemented]
    with pytest.raises(KeyboardInterrupt):
        entry(Touchy())


def test_the_arena_is_aligned_and_reused():
    run = executable(lambda fn, out: fn.store(fn.args[2], out), [Type(INT64)], arena_bytes=1000)
    (address,) = {int(run([])[0]) for _ in range(3)}
    assert address % 64 == 0


@pytest.mark.parametrize("size", [2**50, 2**70])
def test_an_impossible_arena(size):
    with pytest.raises(MemoryError):
        executable(lambda fn: None, [], arena_bytes=size)([])


def test_a_large_arena_goes_with_its_program():
    run = filling(1, arena_bytes=4 << 20)
    run([])
    assert dispatch.spare_arenas
    del run
    gc.collect()
    assert not dispatch.spare_arenas


def test_no_page_faults_in_the_steady_state():
    run = filling(5 << 20, arena_bytes=40 << 20)  # too large for malloc to keep
    run([])
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(5):
        run([])
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 20


def test_large_results_are_ordinary_aligned_arrays():
    count = steps.SMALLEST_POOLED // 8
    run = filling(count)
    for _ in range(2):
        kept = [run([])[0] for _ in range(results.MOST_BLOCKS + 10)]
        assert len({x.ctypes.data for x in kept}) == len(kept)
        assert all(x.ctypes.data % 64 == 0 and x.flags.owndata and x.base is None for x in kept)
    (x,) = run([])
    x.resize(3 * count, refcheck=False)
    assert_array_equal(x, np.r_[np.arange(count), np.zeros(2 * count)])
    assert np._core.multiarray.get_handler_name() == "default_allocator"


def test_the_largest_results_start_in_mid_page():
    count = 1 << 17
    run = filling(count)
    for (result,) in [run([]), run([])]:
        assert result.ctypes.data % 4096 == 2048
        assert_array_equal(result, np.arange(count))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_pool_of_results_is_bounded():
    def mapped_bytes():
        with open("/proc/self/statm") as statm:
            return int(statm.read().split()[0]) * resource.getpagesize()

    run = executable(lambda fn, out: None, [Type(INT64, (results.MOST_BYTES // 8 // 4,))])
    before = mapped_bytes()
    kept = [run([]) for _ in range(12)]
    del kept
    assert mapped_bytes() - before < 1.25 * results.MOST_BYTES


def test_long_programs_release_the_gil_and_heed_ctrl_c():
    def spin(fn):
        flag = fn.load(PTR, Context.INTERRUPT.address(fn.args[0]))
        with fn.loop(0, 10_000):
            with fn.when(fn.atomic_load(I64, flag) != 0):
                fn.ret(Status.INTERRUPTED)
            fn.call("usleep", I32, fn.const(I32, 1000))

    run = executable(spin, [], nanoseconds=10**10)
    for _ in range(2):
        with ctrl_c_in_compiled_code():
            usual = native_handler()
            with pytest.raises(KeyboardInterrupt):
                run([])
                pytest.fail("the program ran to its end")
            assert native_handler() == usual
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
