"""The math functions: accuracy, special values, and independence from the other lanes."""

from functools import cache

import numpy as np
import pytest

from tests.loops.accuracy import ORACLES, approximate_errors, arguments, exact_errors, worst_error
from tests.loops.kernels import (
    FLOATS,
    HALVES,
    MACHINES,
    Kernels,
    assert_identical,
    on_each_machine,
    random_values,
    special_operands,
)
from tracegrad.codegen_cpu import machine

for_each_function = pytest.mark.parametrize("name", ORACLES)
for_each_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)


@cache
def functions(target, dtype, lanes=None):
    kernels = Kernels(target)
    return {name: kernels.ufunc(name, dtype, oracle.arity, lanes=lanes) for name, oracle in ORACLES.items()}


@on_each_machine
@for_each_float
@for_each_function
def test_error_is_within_four_ulp(target, dtype, name):
    operands = arguments(name, dtype, 20_000, np.random.default_rng(1))
    assert worst_error(name, operands, functions(target, dtype)[name](*operands)) <= 4


@on_each_machine
@for_each_float
def test_special_values(target, dtype):
    for name, oracle in ORACLES.items():
        operands = special_operands(dtype, oracle.arity)
        got = functions(target, dtype)[name](*operands)
        with np.errstate(all="ignore"):
            expected = oracle.numpy(*(x.astype(np.float64) for x in operands)).astype(dtype)
        at_limit = np.any([(x == 0) | np.isinf(x) for x in operands], axis=0)
        exact = at_limit | ~np.isfinite(expected) | np.isin(expected, [0, 1, -1])
        assert_identical(got[exact], expected[exact], [x[exact] for x in operands], name)
        assert worst_error(name, operands, got) <= 4, name


@on_each_machine
@for_each_float
def test_exact_results_are_exact(target, dtype):
    run, info = functions(target, dtype), np.finfo(dtype)
    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    powers_of_two, exponents = np.ldexp(dtype.type(1), exponents), exponents.astype(dtype)
    np.testing.assert_array_equal(run["exp2"](exponents), powers_of_two)
    np.testing.assert_array_equal(run["log2"](powers_of_two), exponents)
    np.testing.assert_array_equal(run["power"](np.full_like(exponents, 2), exponents), powers_of_two)

    decades = np.arange(-30, 31)
    np.testing.assert_array_equal(run["log10"](np.array([f"1e{n}" for n in decades]).astype(dtype)), decades)

    integers = np.arange(-250, 251).astype(dtype)
    np.testing.assert_array_equal(run["cbrt"](integers * integers * integers), integers)
    np.testing.assert_array_equal(run["hypot"](3 * integers, 4 * integers), 5 * abs(integers))
    np.testing.assert_array_equal(run["power"](integers, np.full_like(integers, 3)), integers * integers * integers)
    np.testing.assert_array_equal(run["power"](integers * integers, np.full_like(integers, 0.5)), abs(integers))
    values = random_values(dtype, 2000, np.random.default_rng(2))
    np.testing.assert_array_equal(run["power"](values, np.ones_like(values)), values)


@on_each_machine
@for_each_float
def test_bounded_functions_stay_in_bounds(target, dtype):
    x = np.linspace(-50, 50, 200_001).astype(dtype)
    for name in ("tanh", "sigmoid", "erf", "sin", "cos"):
        assert abs(functions(target, dtype)[name](x)).max() <= 1, name


@on_each_machine
@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_arguments_closest_to_a_multiple_of_half_pi(target, name):
    for x in (np.float32([16367173 * 2.0**72, 252.898208]), np.float64([6381956970095103 * 2.0**797, 45.553093477052])):
        assert exact_errors(name, [x], functions(target, x.dtype)[name](x)).max() <= 4


@for_each_float
@pytest.mark.parametrize(("label", "lanes"), [("host", 1), ("host", 2), ("host", 32), ("sse4", 1)])
def test_results_depend_on_neither_neighbours_nor_lane_count(dtype, label, lanes):
    target = MACHINES[label] if MACHINES[label].features <= machine.host().features else machine.host()
    rng = np.random.default_rng(3)
    for name in ORACLES:
        operands = arguments(name, dtype, 2000, rng)
        order = rng.permutation(2000)
        shuffled = [x[order] for x in operands]
        expected = functions(target, dtype)[name](*operands)[order]
        assert_identical(functions(target, dtype, lanes)[name](*shuffled), expected, shuffled, name)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_halves_round_the_float32_result(dtype):
    for name, oracle in ORACLES.items():
        operands = [random_values(dtype, 2000, np.random.default_rng(seed)) for seed in range(oracle.arity)]
        with np.errstate(all="ignore"):
            expected = functions(machine.host(), FLOATS[0])[name](*(x.astype(np.float32) for x in operands))
            expected = expected.astype(dtype)
        assert_identical(functions(machine.host(), dtype)[name](*operands), expected, operands, name)


@for_each_float
def test_neon_code_calls_no_library(dtype):
    kernels = Kernels(machine.NEON)
    for name, oracle in ORACLES.items():
        kernels.ufunc(name, dtype, oracle.arity)
    assert kernels.external_calls() == set()


def test_the_measure_sees_errors():
    x = np.float32([1, 100, -1])
    with np.errstate(over="ignore"):
        off = np.exp(x.astype(np.float64)).astype(np.float32)
    off[0] += 6 * np.spacing(off[0])
    off[1:] = 3e38, np.nan
    errors = approximate_errors("exp", [x], off, np.float64)
    assert 5.5 <= errors[0] <= 6.5
    assert np.isinf(errors[1:]).all()
    assert 5.5 <= exact_errors("exp", [np.ones(1)], np.array([np.e + 6 * np.spacing(np.e)]))[0] <= 6.5
