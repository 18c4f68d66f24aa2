"""The operations that NumPy defines exactly must give its bits, for every dtype."""

import numpy as np
import pytest

from tests.loops.kernels import (
    BFLOAT16,
    BOOLEAN,
    DTYPES,
    FLOATS,
    HALVES,
    INTEGERS,
    Kernels,
    assert_identical,
    on_each_machine,
    random_values,
    special_operands,
    special_values,
)
from tracegrad.codegen_cpu import machine
from tracegrad.loops import elementwise

COMPARISONS = ["equal", "not_equal", "less", "less_equal"]
EVERYWHERE = [*COMPARISONS, "add", "multiply", "absolute", "maximum", "minimum"]
NUMERIC = [*EVERYWHERE, "subtract", "negative", "sign", "floor_divide", "remainder", "fmod"]
BITWISE = ["bitwise_and", "bitwise_or", "bitwise_xor", "invert"]
FLOAT_ONLY = ["divide", "sqrt", "floor", "ceil", "trunc", "rint", "signbit", "copysign", "nextafter"]

for_each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def exact_ufuncs(dtype):
    if dtype == BOOLEAN:
        return EVERYWHERE + BITWISE
    if dtype in INTEGERS:
        return [*NUMERIC, *BITWISE, "power", "left_shift", "right_shift"]
    return NUMERIC + FLOAT_ONLY


def add_ufunc(kernels, name, dtype, lanes=None):
    result = BOOLEAN if name in (*COMPARISONS, "signbit") else dtype
    return kernels.ufunc(name, dtype, getattr(np, name).nin, result, lanes)


def check_against_numpy(target, dtype, lanes=None):
    kernels, rng = Kernels(target), np.random.default_rng(0)
    for name, kernel in {name: add_ufunc(kernels, name, dtype, lanes) for name in exact_ufuncs(dtype)}.items():
        ufunc = getattr(np, name)
        operands = [np.concatenate([x, random_values(dtype, 4000, rng)]) for x in special_operands(dtype, ufunc.nin)]
        with np.errstate(all="ignore"):
            if name == "power":
                kernel(*operands)  # NumPy refuses negative exponents; the loop must still end
                operands[1] &= np.iinfo(dtype).max
            elif name in ("maximum", "minimum") and dtype in HALVES + FLOATS:
                # Which of two zeros NumPy picks depends on the processor.
                operands = [x[(operands[0] != 0) | (operands[1] != 0)] for x in operands]
            assert_identical(kernel(*operands), ufunc(*operands), operands, name)


@on_each_machine
@for_each_dtype
def test_vectors_match_numpy(target, dtype):
    check_against_numpy(target, dtype)


@for_each_dtype
@pytest.mark.parametrize("lanes", [1, 2])
def test_scalars_and_short_vectors_match_numpy(dtype, lanes):
    check_against_numpy(machine.host(), dtype, lanes)


@pytest.mark.parametrize("dtype", [BOOLEAN, np.dtype(np.int32), BFLOAT16, np.dtype(np.float32)], ids=str)
def test_long_vectors_match_numpy(dtype):
    check_against_numpy(machine.host(), dtype, 64)


@on_each_machine
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_fmod_is_exact_beside_multiples_of_the_divisor(target, dtype):
    rng = np.random.default_rng(1)
    divisors = random_values(dtype, 30_000, rng)
    with np.errstate(all="ignore"):
        multiples = divisors * np.rint(2 ** rng.uniform(0, np.finfo(dtype).nmant + 3, 30_000)).astype(dtype)
        x = np.nextafter(multiples, multiples * rng.integers(0, 3, 30_000).astype(dtype))
        assert_identical(Kernels(target).ufunc("fmod", dtype, 2)(x, divisors), np.fmod(x, divisors), [x], "fmod")


@for_each_dtype
def test_constants_spread_beside_vectors(dtype):
    name = "add" if dtype == BOOLEAN else "floor_divide"
    kernels, x = Kernels(machine.host()), special_values(dtype)

    def by_constant(value):
        def emit(fn, vector):
            return elementwise.apply(fn, name, dtype, [vector, elementwise.constant(fn, dtype, value)])

        return kernels.add(emit, [dtype], dtype, lanes=4)

    for value, kernel in [(value, by_constant(value)) for value in x[::2]]:
        with np.errstate(all="ignore"):
            assert_identical(kernel(x), getattr(np, name)(x, value), [x], f"{name} by {value}")


@pytest.mark.parametrize("dtype", HALVES + FLOATS, ids=str)
@pytest.mark.parametrize("value", [0.1, -0.0, 1e300, 3, 2**70, True, float("nan")])
def test_python_numbers_round_as_in_numpy(dtype, value):
    kernel = Kernels(machine.host()).add(lambda fn, _: elementwise.constant(fn, dtype, value), [dtype], dtype, lanes=1)
    with np.errstate(over="ignore"):
        assert_identical(kernel(np.zeros(1, dtype)), np.array([float(value)]).astype(dtype), [], value)


@on_each_machine
def test_products_are_not_fused_into_sums(target):
    dtype = np.dtype(np.float32)

    def emit(fn, a, b, c):
        return elementwise.apply(fn, "add", dtype, [elementwise.apply(fn, "multiply", dtype, [a, b]), c])

    a, b, c = np.random.default_rng(2).normal(size=(3, 1000)).astype(dtype)
    assert_identical(Kernels(target).add(emit, [dtype] * 3, dtype)(a, b, c), a * b + c, [a, b, c], "a * b + c")


@pytest.mark.parametrize("dtype", [BOOLEAN, np.dtype(np.int16), np.dtype(np.uint64), *HALVES, *FLOATS], ids=str)
def test_neon_code_calls_no_library(dtype):
    kernels = Kernels(machine.NEON)
    for name in exact_ufuncs(dtype):
        add_ufunc(kernels, name, dtype)
    assert kernels.external_calls() == set()


def test_missing_loops_and_dtypes_raise():
    with pytest.raises(TypeError, match="exp is not defined for int32"):
        Kernels(machine.host()).ufunc("exp", np.dtype(np.int32), 1)
    with pytest.raises(TypeError, match="complex64"):
        elementwise.register_type(np.dtype(np.complex64))
