"""Pads that are large enough for their rows of filling to have code of their own."""

import numpy as np
import pytest

import tracegrad as tg
from tests.graphs import assert_agree, lowered, normal, traced
from tracegrad.codegen_cpu.kernels.margins import margin


def padded(x):
    return np.pad(x, ((1, 0), (2, 3), (3, 9)))


def test_only_conditions_that_hold_along_a_row_are_taken_out():
    def conditions(f):
        (kernel,) = lowered(traced(f, normal(4, 5, 6))).steps
        found = margin(kernel.nests[0], kernel.nests[0].variables[-1:])
        return found and len(found.conditions)

    assert conditions(padded) == 3
    assert conditions(lambda x: np.pad(x, ((0, 0), (0, 0), (1, 1)))) is None
    assert conditions(lambda x: np.tanh(padded(x))) is None


@pytest.mark.parametrize("dynamic", [False, True])
def test_results(dynamic):
    def f(x, keep):
        return [padded(x), padded(x.swapaxes(1, 2)), np.where(keep[:, :, None] & (x > 0), x, 7)]

    x, keep = normal(30, 31, 43, dtype=np.float32), normal(30, 31) > 0
    assert_agree(tg.jit(f, dynamic=dynamic)(x, keep), f(x, keep))
