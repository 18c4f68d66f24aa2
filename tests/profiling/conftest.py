import pytest

from tracegrad import profiling


@pytest.fixture(autouse=True)
def few_runs(monkeypatch):
    monkeypatch.setattr(profiling, "_MOST_RUNS", 2)
