from collections import Counter

import pytest

import tracegrad as tg
from tracegrad.cuda.devices import get_device
from tracegrad.cudnn import api


@pytest.fixture
def calls(gpu, monkeypatch):
    """Requires cuDNN, on the stand-in or a real GPU, and counts the calls of each of its functions."""
    monkeypatch.setattr(tg.config, "cudnn", "require")
    monkeypatch.setattr(tg.config, "warn_float64", False)
    if not gpu.simulated and (handle := get_device().libraries.get("cudnn")):
        handle._recent.clear()  # the plans of earlier tests
    counts, functions = Counter(), api.library().functions

    def counting(name, function):
        return lambda *arguments: counts.update([name]) or function(*arguments)

    for name, function in list(functions.items()):
        monkeypatch.setitem(functions, name, counting(name, function))
    return counts
