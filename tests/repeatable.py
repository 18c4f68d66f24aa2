"""Makes each test independent of those before it, which differ from run to run when workers share them out."""

import gc

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from tracegrad.trace.memo import forget_all

# Deadlines and health checks read the clock.
settings.register_profile(
    "repeatable", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("repeatable")
# Even so, Hypothesis would mix in the literals of whichever modules of ours happen to have been imported by then.
pytest.MonkeyPatch().setattr(providers, "_get_local_constants", providers.Constants)


@pytest.fixture(autouse=True)
def nothing_left_over():
    """No earlier test's finalizer runs during this one, and no graph that a patched rule made is remembered.

    Freezing what survives keeps every later collection short.
    """
    forget_all()
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def rewound_generators(request):
    """A generator that a file's tests share gives each of them the numbers that it would give if run alone."""
    shared = [x.bit_generator for x in vars(request.module).values() if type(x) is np.random.Generator]
    states = [bits.state for bits in shared]
    yield
    for bits, state in zip(shared, states, strict=True):
        bits.state = state
