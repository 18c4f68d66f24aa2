"""The fixture `gpu`: two simulated GPUs, or the real ones if TRACEGRAD_TEST_GPU=real.

TRACEGRAD_TEST_GPU=none leaves out the tests that ask for it, for environments without NVIDIA's packages.
"""

import os
from types import SimpleNamespace

import pytest

import tracegrad as tg

_CHOICE = os.environ.get("TRACEGRAD_TEST_GPU") or "simulated"
if _CHOICE not in ("simulated", "real", "none"):
    raise pytest.UsageError(f'TRACEGRAD_TEST_GPU must be "simulated", "real" or "none", not {_CHOICE!r}')


@pytest.fixture
def gpu(monkeypatch):
    """A fresh `tests.gpu.driver.Machine`. A test that looks into it, or needs two GPUs, is marked `simulated`.

    cuDNN is off, so that our own kernels are what is tested. The tests of cuDNN switch it on.
    """
    if _CHOICE == "none":
        pytest.skip("TRACEGRAD_TEST_GPU is none")
    monkeypatch.setattr(tg.config, "cudnn", "off")
    if _CHOICE == "simulated":
        from tests.gpu.driver import simulate

        with simulate() as machine:
            yield machine
    else:
        from tracegrad.cuda import devices

        monkeypatch.setattr(devices, "_contexts", {})
        device = devices.get_device()
        yield SimpleNamespace(simulated=False)
        device.synchronize()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if _CHOICE == "real":
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("simulated")])
        items[:] = [item for item in items if not item.get_closest_marker("simulated")]
    elif _CHOICE == "simulated" and any("gpu" in item.fixturenames for item in items):
        from tests.gpu.driver import install

        install()  # before any test can load a real driver
