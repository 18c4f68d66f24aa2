"""`convert` against NumPy's and ml_dtypes' `astype`."""

import numpy as np
import pytest

from tests.loops.kernels import (
    DTYPES,
    FLOATS,
    HALVES,
    INTEGERS,
    Kernels,
    assert_identical,
    on_each_machine,
    random_values,
    special_values,
)
from tracegrad.codegen_cpu import machine
from tracegrad.loops.conversions import convert


def add_conversion(kernels, source, result, lanes=None):
    return kernels.add(lambda fn, x: convert(fn, x, source, result), [source], result, lanes)


def samples(dtype):
    if dtype in HALVES:
        return np.arange(2**16, dtype=np.uint16).view(dtype)
    rng = np.random.default_rng(0)
    # Just beside the ties of each narrower format, where rounding twice goes wrong.
    ties = [2**top + 2 ** (top - bits) + nudge for top in (30, 62) for bits in (8, 24) for nudge in (-1, 0, 1)]
    every_size = rng.integers(-(2**63), 2**63, 4000) >> rng.integers(0, 64, 4000)
    integers = np.concatenate([ties, every_size]).astype(dtype)
    return np.concatenate([special_values(dtype), random_values(dtype, 4000, rng), integers, integers + integers])


def in_range(x, result):
    wide, info = np.trunc(x.astype(np.float64)), np.iinfo(result)
    return x[(wide >= info.min) & (wide < float(info.max + 1))]


@on_each_machine
@pytest.mark.parametrize("lanes", [1, 8])
def test_every_pair_matches_numpy(target, lanes):
    kernels = Kernels(target)
    pairs = {(source, result): add_conversion(kernels, source, result, lanes) for source in DTYPES for result in DTYPES}
    for (source, result), kernel in pairs.items():
        with np.errstate(all="ignore"):
            x = samples(source)
            if source in HALVES + FLOATS and result in INTEGERS:
                x = in_range(x, result)
            assert_identical(kernel(x), x.astype(result), [x], f"{source} to {result}")
    assert kernels.external_calls() == set()


@on_each_machine
@pytest.mark.parametrize("source", FLOATS, ids=str)
@pytest.mark.parametrize("half", HALVES, ids=str)
def test_rounding_beside_every_tie(target, source, half):
    with np.errstate(all="ignore"):
        values = samples(half).astype(np.float64)
        ties = np.append(values[:-1] / 2 + values[1:] / 2, 65520).astype(source)
        x = np.concatenate([np.nextafter(ties, -np.inf), ties, np.nextafter(ties, np.inf)])
        assert_identical(add_conversion(Kernels(target), source, half)(x), x.astype(half), [x], "rounding")


@on_each_machine
@pytest.mark.parametrize("source", FLOATS, ids=str)
@pytest.mark.parametrize("lanes", [1, 8])
def test_floats_out_of_range_follow_x86(target, source, lanes):
    x = np.array([-1.5, -300, 70000, 2**33, -1e30, np.nan], source)
    expected = {
        "uint8": [255, 212, 112, 0, 0, 0],
        "int16": [-1, -300, 4464, 0, 0, 0],
        "int32": [-1, -300, 70000] + [-(2**31)] * 3,
        "uint32": [2**32 - 1, 2**32 - 300, 70000, 0, 0, 0],
        "int64": [-1, -300, 70000, 2**33] + [-(2**63)] * 2,
        "uint64": [2**64 - 1, 2**64 - 300, 70000, 2**33] + [2**63] * 2,
    }
    kernels = Kernels(target)
    conversions = {name: add_conversion(kernels, source, np.dtype(name), lanes) for name in expected}
    assert {name: kernel(x).tolist() for name, kernel in conversions.items()} == expected


@pytest.mark.parametrize("lanes", [1, 8])
def test_neon_code_calls_no_library(lanes):
    kernels = Kernels(machine.NEON)
    for source in DTYPES:
        for result in DTYPES:
            add_conversion(kernels, source, result, lanes)
    assert kernels.external_calls() == set()
