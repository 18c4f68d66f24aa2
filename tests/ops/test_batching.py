"""Each entry of the table gives under `vmap` what a Python loop over its instances gives."""

import numpy as np
import pytest

import tracegrad as tg
from tests.fuzz.generate import EXACT, SMOOTH, generate
from tests.graphs import assert_agree
from tests.numpy.compare import assert_same
from tests.ops.table import TABLE
from tests.ops.test_table import DIFFERENTIABLE, PROBLEMS, assert_close


def instances_of(x):
    """Three values that an entry accepts in place of `x`. Integers may be indices, so they are only rearranged."""
    if np.result_type(x).kind == "f":
        return np.stack([x, x * 0.99, x * 0.98])
    return np.stack([x, np.flip(x), x])


def stacked(results):
    return tg.tree.map(lambda *ys: np.stack(ys), *results)


def summarised(function):
    """Results of run-time size cannot be stacked, so each becomes a number that depends on its elements' order."""
    return lambda *args: tg.tree.map(lambda y: np.cumsum(np.ravel(y)).sum(), function(*args))


def choices(count):
    """Which arguments to map: all of them, and each alone."""
    return {tuple(range(count)), *((position,) for position in range(count))}


@pytest.mark.parametrize("name", [name for name, entry in TABLE.items() if entry.args])
def test_values(name):
    function, args, reference = TABLE[name]
    if any(result.type.sizes for result in tg.jit(lambda *xs: function(*xs)).lower(*args).graph.outputs):
        function, reference = summarised(function), summarised(reference)
    for mapped in choices(len(args)):
        arrays = [instances_of(x) if position in mapped else x for position, x in enumerate(args)]
        axes = [0 if position in mapped else None for position in range(len(args))]
        rows = [[x if axis is None else x[i] for x, axis in zip(arrays, axes, strict=True)] for i in range(3)]
        assert_same(tg.vmap(function, axes)(*arrays), stacked([reference(*row) for row in rows]), f"mapping {mapped}")


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients(name):
    """These reach the primitives that only derivatives use."""
    problem = PROBLEMS[name]
    points = [instances_of(x)[:2] for x in problem.point]
    want = stacked([problem.gradient([x[i, ...] for x in points]) for i in range(2)])
    assert_close(tg.vmap(problem.gradient)(points), want, 1e-11)


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_compile(seed):
    program = generate(seed, SMOOTH if seed % 2 else EXACT)
    first, *shared = program.arguments
    rows = [first, np.flip(first), np.roll(first, 1)]
    with np.errstate(all="ignore"):
        want = stacked([list(program(row, *shared)) for row in rows])
    got = tg.jit(tg.vmap(program, (-1, *[None] * len(shared))))(np.stack(rows, -1), *shared)
    assert_agree(got, want, 1e-9 if seed % 2 else 0)
