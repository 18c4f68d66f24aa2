"""On random programs, probes change no result, and the rows add up."""

import numpy as np
import pytest

import tracegrad as tg
from tests.fuzz.generate import SMOOTH, generate, loops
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
    graph, arguments = loops(seed).traced()
    builds = CpuBuilds(graph, None, DEFAULTS, Effects())
    for found, expected in zip(builds.instrumented().program(arguments), builds.ordinary()(arguments), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("seed", range(3, 6))
def test_loops_add_up(seed):
    program = loops(seed)
    check_sums(tg.profile(program, *program.arguments))


@pytest.mark.parametrize("seed", range(3))
def test_dynamic_programs_add_up(seed):
    program = generate(seed, SMOOTH)
    check_sums(tg.profile(tg.jit(program, dynamic=True), *program.arguments))
