"""NumPy's loops, called from compiled code."""

import subprocess
import sys

import numpy as np
import pytest

import tracegrad as tg
from tracegrad.codegen_cpu import fourier


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_way_of_cutting_gives_the_same_bits_at_any_thread_count(dtype):
    function = tg.jit(lambda x: np.fft.irfft(np.fft.fft(np.fft.rfft(x, axis=1), axis=1), axis=1), dynamic=True)
    for shape in [(1, 40_001, 1), (3, 33_000, 1), (701, 64, 1), (301, 50, 3), (3, 97, 203), (2, 3000, 5)]:
        x = np.random.default_rng(0).normal(size=shape).astype(dtype)
        with tg.config(threads=1):
            alone = function(x)
        with tg.config(threads=3):
            np.testing.assert_array_equal(function(x), alone)
        np.testing.assert_allclose(alone, function.__wrapped__(x), rtol=0, atol=50 * np.finfo(dtype).eps * alone.max())


OUT_OF_MEMORY = """
import resource, numpy as np, tracegrad as tg
tg.config.threads = 3
function = tg.jit(np.fft.fft, dynamic=True)
function(np.ones((64, 4096), complex))
x = np.ones((4, 2_000_003), complex)  # a prime, which needs several times its size in scratch
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + x.nbytes + (48 << 20), -1))
try:
    function(x)
except MemoryError as error:
    print(error, function(np.ones((5, 5), complex))[0, 0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_a_loop_that_runs_out_of_memory_raises():
    done = subprocess.run([sys.executable, "-c", OUT_OF_MEMORY], capture_output=True, text=True, timeout=120)
    assert done.stdout == "compiled code could not allocate an array (5+0j)\n", done.stderr


def test_an_unknown_ufunc_is_refused():
    with pytest.raises(tg.UnsupportedError, match="interpret"):
        fourier._loop(np.matmul, "dd->d")
