import subprocess

import pytest
from numpy.testing import assert_array_equal

from tests.cuda.helpers import NUMBERS, get, put, run_script
from tracegrad.cuda.devices import devices, get_device
from tracegrad.cuda.driver import CudaError, Unavailable, cu

pytestmark = pytest.mark.simulated

ASK = """
        from tracegrad.cuda.devices import devices, get_device
        assert devices() == []
        try:
            get_device()
        except RuntimeError as error:
            print(error)
        import numpy as np, tracegrad as tg
        assert tg.jit(np.sum)(np.ones(3)) == 3
"""
SIMULATED = """
        import gc, os, sys
        from tests.cuda.helpers import *
        from tests.gpu.driver import simulate
        from tracegrad.cuda.devices import devices, get_device
        from tracegrad.cuda.graphs import capture
        from tracegrad.cuda.streams import Stream

        simulation = simulate()
        machine = simulation.__enter__()

        def everything():
            stream = Stream(get_device())
            add, x = adder(stream.device), put(stream)
            with capture(stream) as graph:
                add(stream, x, x, 1)
            return stream, add, x, graph, stream.record()
"""


def test_without_the_packages():
    said = run_script('\n        import sys; sys.modules["cuda"] = None' + ASK)
    assert "CUDA" in said and 'pip install "tracegrad[cuda13]"' in said


def test_a_child_process_does_not_get_the_stand_in(gpu):
    assert devices()
    said = run_script(ASK, CUDA_VISIBLE_DEVICES="")
    assert "No CUDA driver was found" in said or "No GPU is visible" in said


def test_a_driver_from_before_cuda_12_and_the_stand_in_ahead_of_it(tmp_path):
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input="int cuGetProcAddress(void) { return 1; }", text=True, check=True)
    said = run_script(ASK, LD_LIBRARY_PATH=str(tmp_path))
    assert "older than CUDA 12" in said and "Update" in said
    assert run_script(SIMULATED + "        print(len(devices()))", LD_LIBRARY_PATH=str(tmp_path)) == "2\n"


def test_an_old_driver_and_then_a_new_one(gpu):
    gpu.version = 11070
    with pytest.raises(Unavailable, match=r"only CUDA 11\.7\. Update"):
        get_device()
    gpu.version = 13000
    assert get_device()


def test_packages_that_are_newer_than_the_driver(gpu, monkeypatch):
    monkeypatch.setattr("cuda.bindings.driver.CUDA_VERSION", 13000)
    gpu.version = 12080
    with pytest.raises(Unavailable, match=r"only CUDA 12\.8.*tracegrad\[cuda12\]"):
        get_device()


def test_no_gpu(gpu):
    gpu.gpus.clear()
    with pytest.raises(Unavailable, match="CUDA_VISIBLE_DEVICES"):
        get_device()
    assert devices() == []


@pytest.mark.parametrize(
    ("status", "remedy"),
    [("STUB_LIBRARY", "LD_LIBRARY_PATH"), ("SYSTEM_DRIVER_MISMATCH", "reboot"), ("UNKNOWN", "nvidia-smi")],
)
def test_a_driver_that_cannot_start(gpu, status, remedy):
    gpu.fail("cuInit", status)
    with pytest.raises(Unavailable, match=f"CUDA.*{remedy}"):
        get_device()


def test_a_failed_call_names_itself_and_leaves_the_device_usable(stream):
    with pytest.raises(CudaError, match="cuMemFree failed with CUDA_ERROR_INVALID_VALUE") as caught:
        cu.cuMemFree(8)
    assert caught.value.status == "CUDA_ERROR_INVALID_VALUE"
    assert_array_equal(get(stream, put(stream)), NUMBERS)


def test_a_forked_child_is_told_and_no_destructor_calls_the_driver():
    source = """
        if (child := os.fork()) == 0:  # before CUDA has started, a fork is harmless
            os._exit(everything()[0].device.index)
        assert os.waitpid(child, 0)[1] == 0

        stream, add, x, graph, event = everything()
        if (child := os.fork()) == 0:
            machine.lock = None  # any call would now complain
            uses = [get_device, lambda: put(stream), lambda: add(stream, x, x, 1), graph.launch, event.synchronize]
            for use in uses:
                try:
                    use()
                except RuntimeError as error:
                    print("CUDA" in str(error) and "spawn" in str(error))
            print(devices())
            del stream, add, x, graph, event, uses, use
            gc.collect()
            sys.stdout.flush()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        graph.launch()
        print(get(stream, x)[0])

        # At shutdown the parent's destructors call nothing either.
        machine.lock = None
    """
    assert run_script(SIMULATED + source).split() == [*["True"] * 5, "[]", "1"]
