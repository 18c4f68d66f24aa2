"""Graphs share a fingerprint only if they are the same program."""

import numpy as np
import pytest

from tracegrad.runtime.fingerprint import fingerprint
from tracegrad.trace import Path, record

X = np.ones((2, 2))


def f(x, y, zero=0.0, axis=0, op=np.add, last=3.0, swap=False, returned=0):
    a, b = (y, x) if swap else (x, y)
    results = [op(a, zero) - b.sum(axis), a * np.array([[1.0, 2.0], [3.0, last]])]
    return results[returned], results[1 - returned]


def fingerprint_of(x=X, **options):
    return fingerprint(record(lambda x, y: f(x, y, **options), [x, X], Path()).graph)


def test_tracing_again_gives_the_same():
    assert len({fingerprint_of(), fingerprint_of(X + 1)}) == 1


@pytest.mark.parametrize(
    "change",
    [{"zero": -0.0}, {"axis": 1}, {"op": np.subtract}, {"last": 4.0}, {"swap": True}, {"returned": 1}, {"x": X[:1]}],
)
def test_any_difference_shows(change):
    assert fingerprint_of(**change) != fingerprint_of()
