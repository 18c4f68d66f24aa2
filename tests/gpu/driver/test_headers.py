"""What tracegrad spells out of NVIDIA's C interfaces is what their headers say."""

import ctypes
import re
from pathlib import Path

import pytest

from tests.gpu.driver import headers
from tests.gpu.driver.library import FUNCTIONS
from tracegrad.cuda import cublas, driver, memory, streams


def test_the_reader_of_headers():
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    assert headers.parameters("cuMemsetD8Async") == [ctypes.c_uint64, ctypes.c_ubyte, size, pointer]
    assert headers.parameters("cuCtxSynchronize") == []
    assert headers.constants()["CUDA_ERROR_NOT_READY"] == 600


@pytest.mark.parametrize("name", cublas.PROTOTYPES)
def test_cublas_prototypes(name):
    assert cublas.PROTOTYPES[name] == (ctypes.c_int, headers.parameters(f"cublas{name}"))


def test_constants():
    ours = {name: int(value) for name, value in cublas.Constant.__members__.items()}
    ours |= {name: value for value, name in cublas.STATUSES.items()}
    ours |= {
        "CU_STREAM_NON_BLOCKING": streams._NON_BLOCKING,
        "CU_EVENT_DISABLE_TIMING": streams._UNTIMED,
        "CU_MEMHOSTALLOC_PORTABLE": memory._PORTABLE,
    }
    assert ours == {name: headers.constants()[name] for name in ours}


def test_every_driver_name_exists_and_every_call_is_simulated():
    source = "".join(path.read_text() for path in Path(driver.__file__).parent.glob("*.py"))
    statuses = {*re.findall(r'"(CUDA_ERROR_\w+)"', source), *(f"CUDA_ERROR_{name}" for name in driver._REMEDIES)}
    assert statuses - set(headers.constants()) == set()
    calls = set(re.findall(r'(?:\bcu\.|\(\(")(cu[A-Z]\w+)', source))
    assert calls - set(FUNCTIONS) == {"cuGraphInstantiate"}  # a macro for cuGraphInstantiateWithFlags
