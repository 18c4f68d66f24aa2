"""Swaps without a loop over them give what the loop gives."""

import numpy as np
import pytest

from tests.graphs import assert_compiles
from tracegrad.ir import Type, verify
from tracegrad.ir.dtypes import INT64
from tracegrad.ops import Builder
from tracegrad.passes.parallel_swaps import swaps_in_parallel

RNG = np.random.default_rng(0)
SWAPS = {
    "shuffle": (np.arange(100), RNG.integers(np.arange(100), 100)),
    "any pairs, some of one place": RNG.integers(0, 5, (2, 200)),
    "longest chain": (np.arange(63), np.arange(1, 64)),
    "longer chain": (np.arange(64), np.arange(1, 65)),
}


@pytest.mark.parametrize(("name", "fixed"), [*((name, fixed) for name in SWAPS for fixed in (0, 1)), ("none", 0)])
def test_the_result_is_that_of_swapping_in_turn(name, fixed):
    here, there = SWAPS.get(name, np.zeros((2, 0), int))
    items, builder = RNG.permutation(100), Builder()
    sizes = [np.array(len(x)) for x in (items, here)]
    length, swaps = (int(size) if fixed else builder.input(Type(INT64)).value for size in sizes)
    graph = builder.finish([swaps_in_parallel(*(builder.input(Type(INT64, (n,))) for n in (length, swaps, swaps)))])
    verify(graph)
    (got,) = assert_compiles(graph, [*([] if fixed else sizes), items, here, there])
    for i, j in zip(here, there, strict=True):
        items[[i, j]] = items[[j, i]]
    np.testing.assert_array_equal(got, items)
