"""Random programs: NumPy, the interpreter and compiled code must agree."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import tracegrad as tg
from tests.graphs import RUNNABLE_MACHINES, assert_agree, assert_compiles, traced
from tests.programs import Program
from tracegrad.codegen_cpu import machine
from tracegrad.codegen_cpu.generate import generate
from tracegrad.ir import interpret
from tracegrad.runtime.pipeline import optimize


def programs(smooth):
    return st.randoms(use_true_random=True).map(lambda rng: Program(rng, smooth))


def seeded(examples):
    return settings(max_examples=examples)


def check_values(program, target):
    graph, tolerance = traced(program, *program.arguments), 1e-9 if program.smooth else 0
    with np.errstate(all="ignore"):
        expected = [np.asarray(x) for x in program(*program.arguments)]
    assert_agree(interpret(graph, program.arguments), expected, tolerance)
    assert_compiles(graph, program.arguments, tolerance, target)


def check_derivatives(program, target):
    def cost(arguments):
        return sum(np.sin(result).sum() for result in program(*arguments))

    def derivatives(*arguments):
        return tg.jvp(tg.grad(cost), (arguments,), (tuple(np.cos(x) for x in arguments),))

    assert_compiles(traced(derivatives, *program.arguments), program.arguments, 1e-7, target)


@seeded(120)
@given(programs(smooth=False), st.sampled_from(RUNNABLE_MACHINES))
def test_exact_programs(program, target):
    check_values(program, target)


@seeded(50)
@given(programs(smooth=True), st.sampled_from(RUNNABLE_MACHINES))
def test_smooth_programs(program, target):
    check_values(program, target)


@seeded(40)
@given(programs(smooth=True), st.sampled_from(RUNNABLE_MACHINES))
def test_first_and_second_derivatives(program, target):
    check_derivatives(program, target)


@seeded(30)
@given(programs(smooth=False) | programs(smooth=True))
def test_programs_with_dynamic_axes(program):
    with np.errstate(all="ignore"):
        expected = [np.asarray(x) for x in program(*program.arguments)]
    results = tg.jit(program, dynamic=True)(*program.arguments)
    assert_agree([np.asarray(x) for x in results], expected, 1e-9 if program.smooth else 0)


@seeded(20)
@given(programs(smooth=False) | programs(smooth=True), st.sampled_from([machine.NEON, machine.AVX512]))
def test_code_is_emitted_for_other_machines(program, target):
    module = generate(optimize(traced(program, *program.arguments)), target).module
    assert any(b"program" in piece for piece in target.object_code(module))
    assert all(name.startswith("tg_") for name in module.imports)
