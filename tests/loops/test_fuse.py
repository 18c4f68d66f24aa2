"""What plain code fuses into. The random programs check that fused code is right."""

import numpy as np
import pytest

import tracegrad as tg
from tests.graphs import assert_compiles, lowered, normal, traced
from tracegrad.codegen_cpu import machine
from tracegrad.codegen_cpu.generate import generate
from tracegrad.errors import VerificationError
from tracegrad.loops.printer import format_program
from tracegrad.loops.steps import Kernel, Product
from tracegrad.loops.verifier import verify_program
from tracegrad.runtime.pipeline import optimize

X, V = normal(600, 400), normal(400)


def steps(f, *arrays):
    graph = traced(f, *arrays)
    assert_compiles(graph, arrays, 1e-12)
    return lowered(graph).steps


def arena_bytes(f, *arrays):
    return generate(optimize(traced(f, *arrays)), machine.host()).arena_bytes


def test_elementwise_outputs_share_one_loop():
    (kernel,) = steps(lambda x: (e := np.exp(x), e * x, np.sin(e)[::1] + 1), X)
    assert [len(nest.loops()) for nest in kernel.nests] == [1]


@pytest.mark.parametrize(
    "f",
    [
        lambda x, v: tg.nn.softmax(x * v),
        lambda x, v: tg.nn.layer_norm(x, v, v),
        tg.grad(lambda x, v: (tg.nn.log_softmax(x * v) * x).sum()),
        tg.grad(lambda x, v: np.sin(tg.nn.layer_norm(x, v, v)).sum()),
        lambda x, v: np.tanh(x @ v) @ x,
    ],
)
def test_reductions_along_rows_make_one_kernel_with_no_whole_temporary(f):
    assert [step.rows for step in steps(f, X, V)] == [600]
    assert arena_bytes(f, X, V) < X.nbytes / 20


def test_a_pairwise_array_never_exists():
    f = tg.grad(lambda p: (1 / np.sqrt(((p[:, None] - p) ** 2).sum(-1) + 1)).sum())
    assert len(steps(f, normal(500, 3))[0].nests) == 1
    assert arena_bytes(f, normal(500, 3)) < 500 * 500


def test_a_reduction_across_rows_ends_the_kernel():
    assert [type(step) for step in steps(lambda x: x - x.sum(0), X)] == [Kernel, Kernel]


def test_elementwise_work_is_a_products_epilogue_and_runs_in_place():
    def f(x, v):
        return np.tanh(x.T @ x / 600 + v)

    assert [type(step) for step in steps(f, X, V)] == [Product]
    assert arena_bytes(f, X, V) == 0


def test_the_gradient_of_a_transposed_weight_needs_no_transposing_copy():
    f = tg.grad(lambda w, x: np.tanh(x @ w.T / 20).sum())
    assert [type(step) for step in steps(f, normal(50, 400), X)] == [Product, Product]


def test_costly_values_are_not_recomputed_through_a_broadcast():
    nests = [nest for step in steps(lambda x, v: x * np.exp(v), X, V) for nest in step.nests]
    assert [nest.elements for nest in nests if any(getattr(s, "name", "") == "exp" for s in nest.scalars)] == [400]


def test_buffers_are_reused():
    def f(x):
        for _ in range(12):
            x = np.tanh(x @ x)
        return x

    assert arena_bytes(f, normal(100, 100)) < 2.1 * 100 * 100 * 8


def test_printing():
    program = lowered(traced(lambda x: np.exp(x.T[::-1]).sum(0) * 2, normal(20, 30)))
    assert format_program(program).splitlines() == [
        "kernel in 1 rows:",
        "  scratch t2: f64[20]",
        "  for i0 < 20, i1 < 30:",
        "    t2[i0] += exp(in0[30*i0 - 1*i1 + 29])",
        "  for i0 < 20:",
        "    out0[i0] = (t2[i0] * 2.0)",
    ]


def test_the_verifier_finds_a_wrong_order_and_a_wrong_cut():
    program = lowered(traced(lambda x: x - x.sum(0), X))
    first, second = program.steps
    program.steps = [second, first]
    with pytest.raises(VerificationError, match="before it is written"):
        verify_program(program)
    program.steps = [Kernel(first.nests + second.nests, rows=600)]
    with pytest.raises(VerificationError, match="one row reads what another writes"):
        verify_program(program)
