import pytest

from tracegrad.cuda.devices import get_device
from tracegrad.cuda.streams import Stream


@pytest.fixture
def stream(gpu):
    device = get_device()
    device.empty_cache()
    return Stream(device)
