"""Makes graphs for tests, and runs them both ways."""

import numpy as np

from tracegrad.codegen_cpu import machine
from tracegrad.ir import Type, interpret, verify
from tracegrad.loops.lower import lower
from tracegrad.loops.verifier import verify_program
from tracegrad.ops import Builder
from tracegrad.runtime.executable import compile_graph
from tracegrad.runtime.pipeline import optimize
from tracegrad.trace import Path, record

RUNNABLE_MACHINES = [
    machine.host(),
    *(m for m in (machine.AVX2, machine.SSE4) if m.features <= machine.host().features),
]


def normal(*shape, dtype=np.float64, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def traced(f, *arrays):
    """The graph of a NumPy function that captures no live array."""
    graph, captures, *_ = record(f, arrays, Path())
    assert not captures
    verify(graph)
    return graph


def built(f, *arrays):
    """The graph of a function on `Expr`s, with inputs like `arrays`."""
    builder = Builder()
    results = f(*(builder.input(Type(array.dtype, array.shape)) for array in arrays))
    graph = builder.finish(results if isinstance(results, list | tuple) else [results])
    verify(graph)
    return graph


def op_names(graph):
    return [node.op.name for node in graph.nodes]


def lowered(graph):
    optimized = optimize(graph)
    verify(optimized)
    program = lower(optimized)
    verify_program(program)
    return program


def assert_agree(got, want, tolerance=0.0):
    """Lists of arrays. The tolerance is relative to each array's largest finite element."""
    assert [(x.dtype, x.shape) for x in got] == [(x.dtype, x.shape) for x in want]
    for x, y in zip(got, want, strict=True):
        if tolerance and y.dtype.kind == "f":
            np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * np.abs(y[np.isfinite(y)]).max(initial=1))
        else:
            np.testing.assert_array_equal(x, y)


def assert_compiles(graph, arrays, tolerance=0.0, target=None):
    """Compiled, the graph gives what the interpreter gives. Returns the results."""
    lowered(graph)
    got = compile_graph(graph, machine=target)(arrays)
    assert_agree(got, interpret(graph, arrays), tolerance)
    return got
