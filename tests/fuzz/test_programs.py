"""A slice of the fuzzer's seeds. Those for the GPU are in tests/gpu."""

import pytest

from tests.fuzz.compare import Case, case_for, check
from tests.fuzz.generate import loops
from tests.fuzz.program import Program
from tracegrad.codegen_cpu import machine
from tracegrad.codegen_cpu.generate import generate
from tracegrad.runtime.pipeline import optimize

_TARGETS = ["host", "sse4", "host", "avx512", "host", "neon", "avx2"]


@pytest.mark.parametrize("seed", range(100, 230))
def test_programs(seed):
    check(case_for(seed, _TARGETS[seed % len(_TARGETS)]))


@pytest.mark.parametrize("seed", range(24))
def test_loops_and_their_derivatives(seed):
    check(Case(loops(seed, derivatives=[0, 1, 0, 1, 2][seed % 5]).source, "host", has_slope=seed % 5 < 4))


@pytest.mark.parametrize("seed", range(12))
def test_code_is_emitted_for_other_machines(seed):
    target, (graph, _) = [machine.NEON, machine.AVX512][seed % 2], Program(case_for(seed).source).traced()
    module = generate(optimize(graph), target).module
    assert "program:" in target.assembly(module)
    assert all(name.startswith("tg_") for name in module.imports)
