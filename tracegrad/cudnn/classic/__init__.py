"""Plans by cuDNN's classic calls, most of which cuDNN 9 deprecates. Nothing but `PLANNERS` is used from outside."""

from __future__ import annotations

from collections.abc import Callable

from tracegrad.cudnn import routines
from tracegrad.cudnn.classic import convolution, layers, normalization
from tracegrad.cudnn.handles import Handle

PLANNERS: dict[type, Callable[[Handle, routines.Request], routines.Plan]] = {
    routines.Convolve: convolution.plan,
    routines.Pool: layers.pool,
    routines.Softmax: layers.softmax,
    routines.Grid: layers.grid,
    routines.Sample: layers.sample,
    routines.Normalize: normalization.batch_norm,
    routines.Respond: normalization.local_response,
}
