"""A value and its slope share one exponential, and keep their bits."""

import re

import numpy as np
import pytest
import scipy.special

import tracegrad as tg
from tests.loops.kernels import FLOATS, Kernels, assert_identical, on_each_machine, random_values, special_values
from tracegrad.codegen_cpu import machine


def arguments(dtype):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    vanishing = np.log(float(info.smallest_subnormal)) + np.linspace(-4, 40, 1000)
    return np.concatenate([special_values(dtype), random_values(dtype, 2000, rng), vanishing.astype(dtype)])


@on_each_machine
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_decay_has_the_bits_of_exp(target, dtype):
    kernels, x = Kernels(target), arguments(dtype)
    decay, exp = kernels.ufunc("decay", dtype, 1), kernels.ufunc("exp", dtype, 1)
    assert_identical(decay(x), exp(-abs(x)), [x], "decay")


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_only_exponents_that_cannot_be_positive_become_decays(dtype):
    def exponents(x):
        decaying = [-abs(x), -2 * abs(0.5 * x), -2 * abs(x), -3 * abs(0.5 * x), -0.5 * x**2]
        return [*decaying, -x, 2 * abs(x), -2 * x, -2 * -abs(x), -(x * (x + 1))]

    x, exp = arguments(dtype), Kernels(machine.host()).ufunc("exp", dtype, 1)
    compiled = tg.jit(lambda x: [np.exp(y) for y in exponents(x)])
    assert "decay(" in compiled.lower(x).loops()
    with np.errstate(all="ignore"):
        for got, y in zip(compiled(x), exponents(x), strict=True):
            assert_identical(got, exp(y), [x], "exp")


def sigmoid_slope(x):
    return scipy.special.expit(x) * scipy.special.expit(-x)


@pytest.mark.parametrize(
    ("function", "slope"),
    [
        (tg.nn.sigmoid, sigmoid_slope),
        (tg.nn.softplus, scipy.special.expit),
        (tg.nn.log_sigmoid, lambda x: scipy.special.expit(-x)),
        (tg.nn.silu, lambda x: scipy.special.expit(x) + x * sigmoid_slope(x)),
        (lambda x: np.logaddexp(1, x), lambda x: scipy.special.expit(x - 1)),
    ],
    ids=["sigmoid", "softplus", "log_sigmoid", "silu", "logaddexp"],
)
def test_a_value_and_its_slope_share_one_exponential(function, slope):
    x = np.linspace(-600, 600, 401)
    both = tg.jit(tg.value_and_grad(lambda x: function(x).sum()))
    loops = both.lower(x).loops()
    assert len({*re.findall(r"decay\((?:v\d+|\w+\[i0\])\)|\bexp\(", loops)}) == 1, loops
    np.testing.assert_allclose(both(x)[1], slope(x), rtol=1e-14)
