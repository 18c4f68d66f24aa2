"""`fftfreq` and `rfftfreq`, whose size and spacing may be traced. The Array API gives them a `dtype`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir.dtypes import canonical, is_float, is_integer
from tracegrad.numpy.array_api import EXTENDED, require_host
from tracegrad.numpy.calls import REPLACEMENTS, call, float_or
from tracegrad.numpy.rules.operands import is_weak
from tracegrad.numpy.rules.sizes import given_shape
from tracegrad.ops.fourier import bins
from tracegrad.trace import Tracer, current_trace, wrap


def _traced(is_real: bool, n: Any, d: Any = 1.0, device: Any = None) -> Tracer:
    require_host(device)
    if not isinstance(n, int | np.integer) and not (isinstance(n, Tracer) and is_integer(n.dtype) and not n.ndim):
        raise ValueError("n should be an integer")
    (size,), trace = given_shape(n), current_trace()
    if isinstance(size, int) and size < 0:
        raise ValueError("negative dimensions are not allowed")
    k, points = trace.iota(bins(trace, size) if is_real else size), trace.size(size)
    frequencies = wrap(k if is_real else ops.select(2 * k < points, k, k - points)) * (1.0 / (n * d))
    return frequencies.astype(float_or(None)) if is_weak(d) else frequencies


def _frequencies(function: Callable[..., Any], n: Any, d: Any = 1.0, device: Any = None, *, dtype: Any = None) -> Any:
    if dtype is None:
        return call(function, n, d, device=device)
    if not is_float(canonical(dtype)):
        raise TypeError(f"frequencies need a real float dtype, not {canonical(dtype)}")
    return call(function, n, d * np.float64(1), device=device).astype(dtype)


for _function in (np.fft.fftfreq, np.fft.rfftfreq):
    REPLACEMENTS[_function] = partial(_traced, _function is np.fft.rfftfreq)
    EXTENDED[_function] = partial(_frequencies, _function)
