"""The LLVM text writer, judged by running what it writes."""

import ctypes
import operator

import numpy as np
import pytest

from tests.loops.kernels import BOOLEAN, Kernels, assert_identical, on_each_machine
from tracegrad.codegen_cpu import machine
from tracegrad.loops.llvm import BOOL, F32, F64, I8, I32, I64, PTR, U8, U32, U64, VOID, Function, Module, ty

COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
ARITHMETIC = [operator.add, operator.sub, operator.mul]
BITWISE = [operator.and_, operator.or_, operator.xor]


def run(write, *arguments, target=None, imports=None):
    """Calls a function whose body is `write(fn, *registers)`. Arrays pass as pointers, and the result is an int64."""
    target = target or machine.host()
    module = target.module()
    with module.function("main", I64, [I64 if isinstance(a, int) else PTR for a in arguments], export=True) as fn:
        result = write(fn, *fn.args)
        fn.ret(0 if result is None else result)
    library = machine.Library(target.object_code(module), ["main"], imports)
    main = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(arguments))(library["main"])
    return main(*(a if isinstance(a, int) else a.ctypes.data for a in arguments))


def scratch_function(*parameters):
    return Function(Module(), VOID, parameters)


def test_types_are_interned_and_named():
    assert F32.vector(8) is ty("float", 32, 8)
    assert F32.vector(8).scalar is F32
    assert F32.vector(8).of_kind("uint") is U32.vector(8)
    assert (F64.vector(4).text, F64.vector(4).suffix, F64.vector(4).bytes) == ("<4 x double>", "v4f64", 8)


@pytest.mark.parametrize(
    ("dtype", "values", "operators"),
    [
        ("float32", [-1.5, 0.25, 3, np.inf, np.nan], [*ARITHMETIC, operator.truediv]),
        ("int32", [-7, 0, 3, 2**31 - 1], ARITHMETIC + BITWISE),
        ("uint8", [0, 3, 128, 255], ARITHMETIC + BITWISE),
    ],
)
def test_operators_match_numpy(dtype, values, operators):
    dtype = np.dtype(dtype)
    a, b = (grid.ravel() for grid in np.meshgrid(*[np.array(values, dtype)] * 2))
    for op in operators + COMPARISONS:
        kernels, result = Kernels(machine.host()), BOOLEAN if op in COMPARISONS else dtype
        direct = kernels.add(lambda fn, x, y, op=op: op(x, y), [dtype] * 2, result)
        reflected = kernels.add(lambda fn, x, op=op: op(3, x), [dtype], result)
        with np.errstate(all="ignore"):
            assert_identical(direct(a, b), op(a, b), [a, b], op)
            assert_identical(reflected(a), op(3, a), [a], op)


@pytest.mark.parametrize(
    ("write", "expected"),
    [
        (lambda x: x // 2, -3),
        (lambda x: x % 2, -1),
        (lambda x: x >> 1, -4),
        (lambda x: x << 2, -28),
        (lambda x: -x, 7),
        (lambda x: ~x, 6),
        (lambda x: x.to(U64) >> 60, 15),
        (lambda x: x.to(U64) % 10, (2**64 - 7) % 10),
        (lambda x: x.to(I8).to(I64), -7),
        (lambda x: x.to(U8).to(I64), 249),
        (lambda x: (x < 0).to(I64), 1),
        (lambda x: (x.to(F32).to(F64) / 2).to(I64), -3),
        (lambda x: x.to(U8).to(F32).to(U64), 249),
        (lambda x: x.to(F64).view(I64), int(np.float64(-7).view(np.int64))),
        (lambda x: x.view(I32).lane(1).to(I64), -1),
        (lambda x: x.fn.minimum(x, 2) * x.fn.maximum(x, 2), -14),
        (lambda x: x.fn.intrinsic("ctpop", x), 62),
        (lambda x: x & (2**64 - 2), -8),
    ],
)
def test_signedness_and_conversions(write, expected):
    assert run(lambda fn, x: write(x), -7) == expected


def test_lanes_are_picked_replaced_and_spread():
    def write(fn, out, x):
        first = fn.constants(I64, [10, 11, 12, 13]).with_lane(2, x)
        mixed = first.shuffle([2, 4, 0, 7], x.splat(4) * 2)
        fn.store(fn.select(mixed > 9, mixed, -1), out)
        return first.shuffle([3]) + 100 * (first == x).any().to(I64) + 1000 * (first < 0).any().to(I64)

    out = np.zeros(4, np.int64)
    assert run(write, out, 6) == 113
    assert out.tolist() == [-1, 12, 10, 12]


@on_each_machine
@pytest.mark.parametrize("lanes", [1, 8])
@pytest.mark.parametrize("count", [0, 5])
@pytest.mark.parametrize("stride", [1, 2])
def test_masked_lanes_read_zero_and_write_nothing(target, lanes, count, stride):
    def write(fn, source, loaded, stored, count):
        index = fn.constants(I64, range(lanes))
        step = 0 if stride == 1 else index * stride
        values = fn.load(F32.vector(lanes), source.offset(step, F32), index < count)
        fn.store(values, loaded)
        fn.store(values, stored.offset(step, F32), index < count)

    source, loaded, stored = np.arange(1, 17, dtype=np.float32), np.ones(lanes, np.float32), np.full(16, -1, np.float32)
    run(write, source, loaded, stored, count, target=target)
    active = np.arange(min(count, lanes)) * stride
    assert loaded.tolist() == source[active].tolist() + [0] * (lanes - len(active))
    assert stored.tolist() == np.where(np.isin(np.arange(16), active), source, -1).tolist()


@pytest.mark.parametrize("bounds", [(0, 10, 1), (3, 20, 4), (5, 5, 1), (9, 2, 1), (-4, 3, 2)])
def test_loops_count_as_range_does(bounds):
    def write(fn, *registers):
        total = fn.variable(I64, 0)
        with fn.loop(*registers or bounds) as i:
            with fn.loop(0, i) as j:
                with fn.when(j % 2 == 1):
                    total.set(total.get() + j)
            total.set(total.get() + 1000)
        return total.get()

    expected = sum(1000 + sum(range(1, i, 2)) for i in range(*bounds))
    assert run(write, *bounds) == run(write) == expected


def test_forever_and_choose_count_collatz_steps():
    def write(fn, start):
        n, steps = fn.variable(I64, start), fn.variable(I64, 0)
        with fn.forever() as loop:
            fn.choose(n.get() % 2 == 0, lambda: n.set(n.get() // 2), lambda: n.set(3 * n.get() + 1))
            steps.set(steps.get() + 1)
            loop.repeat_if(n.get() > 1)
            loop.leave_if(fn.const(BOOL, True))
        return steps.get()

    assert run(write, 27) == 111


def test_a_function_may_call_itself_and_return_early():
    def write(fn, n):
        with fn.module.function("factorial", I64, [I64]) as inner:
            with inner.when(inner.args[0] == 0, unlikely=True):
                inner.ret(1)
            inner.ret(inner.args[0] * inner.call("factorial", I64, inner.args[0] - 1))
        assert fn.module.defines("factorial")
        assert fn.module.imports == []
        return fn.call("factorial", I64, n)

    assert run(write, 10) == 3628800


def test_calls_reach_imports_and_pointers():
    triple = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(lambda x: 3 * x)
    address = ctypes.cast(triple, ctypes.c_void_p).value

    def write(fn, pointer):
        by_name = fn.call("triple", I64, fn.const(I64, 5))
        assert fn.module.imports == ["triple"]
        return fn.call(pointer.to(PTR), I64, by_name)

    assert run(write, address, imports={"triple": address}) == 45


def test_tables_globals_and_the_stack_hold_values():
    def write(fn, i):
        fn.module.table("squares", I64, [n * n for n in range(8)])
        fn.module.zeroed_data("zeros", 64)
        slots = fn.stack(I64, 8)
        fn.prefetch(slots)
        fn.store(fn.load(I64.vector(8), fn.symbol("squares")) + fn.load(I64.vector(8), fn.symbol("zeros")), slots)
        return fn.load(I64, slots.offset(i, I64))

    assert run(write, 6) == 36


def test_atomics():
    def write(fn, cell):
        fn.atomic_store(fn.const(I64, 5), cell)
        old = fn.atomic_update("add", cell, fn.const(I64, 2))
        missed, swapped = fn.compare_exchange(cell, old, 8), fn.compare_exchange(cell, old + 2, 9)
        return old * 1000 + missed.to(I64) * 100 + swapped.to(I64) * 10 + fn.atomic_load(I64, cell)

    assert run(write, np.zeros(1, np.int64)) == 5019


@pytest.mark.parametrize("value", [0.1, -0.0, 1e-45, 5e-324, 3.4e38, -np.inf, np.nan])
def test_float_literals_keep_their_bits(value):
    def write(fn, single, double):
        fn.store(fn.const(F32.vector(2), value), single)
        fn.store(fn.const(F64, value), double)

    single, double = np.ones(2, np.float32), np.ones(1)
    run(write, single, double)
    assert_identical(single, np.float32([value, value]), [], value)
    assert_identical(double, np.float64([value]), [], value)


def test_identical_functions_are_added_once():
    module = Module()

    def add(result):
        fn = Function(module, I64, [])
        fn.ret(result)
        return module.add_unique("kernel", fn)

    assert add(1) == add(1) != add(2)
    assert str(module).count("define") == 2


def test_constants_are_told_from_registers():
    fn = scratch_function(I64)
    assert fn.const(I64.vector(4), 3).is_constant
    assert not fn.args[0].splat(4).is_constant


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda x, n: x + n, TypeError, "expected"),
        (lambda x, n: n / n, TypeError, "not defined"),
        (lambda x, n: x & x, TypeError, "not defined"),
        (lambda x, n: x.splat(8), TypeError, "cannot spread"),
        (lambda x, n: bool(n), TypeError, "no value"),
        (lambda x, n: n.fn.const(PTR, 4096), ValueError, "process address"),
        (lambda x, n: n.fn.call("f.<lambda>", VOID), ValueError, "plain symbol"),
    ],
)
def test_misuse_raises_before_llvm_sees_it(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(*scratch_function(F32.vector(4), I32).args)
