"""On random programs, probes change no result, and the rows add up."""

import random

import numpy as np
import pytest

import tracegrad as tg
from tests.loop_programs import LoopProgram
from tests.passes.test_control_programs import graph_of
from tests.programs import Program
from tracegrad.passes.running import DEFAULTS
from tracegrad.profiling.cpu import CpuBuilds
from tracegrad.profiling.effects import Effects


def check_sums(profile):
    assert all(0 <= row.own_seconds <= row.seconds * (1 + 1e-9) for row in profile.kernels)
    for view in (profile.lines, profile.classes, profile.operations):
        assert sum(total.seconds for total in view) == pytest.approx(profile.kernel_seconds)
    assert all(row.live_bytes <= profile.memory.peak for row in profile.kernels)


@pytest.mark.parametrize("seed", range(3))
def test_probes_change_no_bit(seed):
    graph, arguments = graph_of(LoopProgram(seed), order=0)
    builds = CpuBuilds(graph, None, DEFAULTS, Effects())
    for found, expected in zip(builds.instrumented().program(arguments), builds.ordinary()(arguments), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("seed", range(3, 6))
def test_loops_add_up(seed):
    program = LoopProgram(seed)
    check_sums(tg.profile(program, program.count, *program.floats))


@pytest.mark.parametrize("seed", range(3))
def test_dynamic_programs_add_up(seed):
    program = Program(random.Random(seed), smooth=True)
    check_sums(tg.profile(tg.jit(program, dynamic=True), *program.arguments))
