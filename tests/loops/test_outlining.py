"""A function does the same after stretches of it have been moved out."""

import ctypes

import numpy as np
import pytest

import tracegrad as tg
from tracegrad.codegen_cpu import machine
from tracegrad.loops.llvm import I32, I64, PTR
from tracegrad.loops.llvm.outlining import Stretch

STEPS, MODULUS, REFUSED = 50, 1_000_003, 7


def scrambled(x):
    for step in range(STEPS):
        x = (x * 3 + step) % MODULUS
    return x


def totals(rounds, refused):
    """Each of three stretches has its own variable and loop, and adds to a total that outlasts it."""
    module = machine.host().module()
    with module.function("main", I32, (I64, I64, PTR), export=True) as fn:
        total, own = fn.variable(I64, 1), [fn.variable(I64) for _ in range(3)]
        with fn.loop(0, fn.args[0]) as round:
            stretch = Stretch(fn)
            for variable in own:
                variable.set(total.get())
                with fn.loop(0, 2) as i:
                    variable.set(scrambled(variable.get() + round + i))
                with fn.when(round == fn.args[1]):
                    fn.ret(REFUSED)
                total.set(total.get() + variable.get())
                stretch.outline_if_long()
        fn.store(total.get(), fn.args[2])
        fn.ret(0)
    assert len(module.definitions) == 4
    library, result = machine.Library(machine.host().object_code(module), ["main"]), ctypes.c_int64(-1)
    main = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)(library["main"])
    return main(rounds, refused, ctypes.byref(result)), result.value


@pytest.mark.parametrize("rounds", [0, 3])
def test_variables_last_from_one_stretch_to_the_next(rounds):
    total = 1
    for round in range(rounds):
        for _ in range(3):
            total += scrambled(scrambled(total + round) + round + 1)
    assert totals(rounds, refused=-1) == (0, total)


def test_a_return_inside_a_stretch_ends_the_whole_function():
    assert totals(3, refused=1) == (REFUSED, -1)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_long_kernel_in_parts_sums_across_rows_and_checks_its_indices(dynamic):
    def f(x, table, picks):
        e = np.exp(x * table[picks])
        y = np.tanh(e / e.sum(1, keepdims=True))
        return e.sum(), np.log1p(y / y.sum(1, keepdims=True)).sum()

    random = np.random.default_rng(0)
    x, table, picks = random.normal(size=(70, 150)), random.normal(size=9), random.integers(9, size=(70, 150))
    jitted = tg.jit(f, dynamic=dynamic)
    assert "@part" in str(jitted.lower(x, table, picks).llvm_ir())
    np.testing.assert_allclose(jitted(x, table, picks), f(x, table, picks), rtol=1e-13)
    picks[69, 149] = 9
    with pytest.raises(IndexError):
        jitted(x, table, picks)
