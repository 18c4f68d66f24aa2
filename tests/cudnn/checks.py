"""Compares cuDNN with the CPU."""

import numpy as np

import tracegrad as tg
from tests.gpu.compare import assert_near, on_gpu

# A real cuDNN may choose Winograd's or Fourier's transform, which lose a few more bits than plain sums.
_TOLERANCES = {"float64": 1e-11, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
CONVOLUTIONS = ("ConvolutionForward", "ConvolutionBackwardData", "ConvolutionBackwardFilter")


def with_gradients(f):
    """Gives the results of `f`, and its pullback of cotangents that differ from element to element."""

    def both(*args):
        results, pull_back = tg.vjp(f, *args)
        return results, pull_back(tg.tree.map(lambda y: np.cos(3 * y), results))

    return both


def assert_same(f, *args, jitted=None, **options):
    dtype = tg.tree.leaves(args)[0].dtype.name
    found = (jitted or on_gpu(f, **options))(*args)
    assert_near(found, tg.jit(f, mode="interpret")(*args), _TOLERANCES[dtype])


def counted(calls, *names):
    return [calls[name] for name in names]
