"""Pooling, softmax and the spatial transformer. None needs a workspace."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tracegrad.cudnn.api import Constant, Needless, Refused
from tracegrad.cudnn.descriptors import DATA_TYPES, Descriptor, factor, ints, planar, require_indexable, tensor
from tracegrad.cudnn.handles import Handle
from tracegrad.cudnn.routines import Plan, Request
from tracegrad.ir.dtypes import DType

_POOLING = {
    "max": Constant.POOLING_MAX,
    "sum": Constant.POOLING_AVERAGE_COUNT_INCLUDE_PADDING,
    "average_inc_pad": Constant.POOLING_AVERAGE_COUNT_INCLUDE_PADDING,
    "average_exc_pad": Constant.POOLING_AVERAGE_COUNT_EXCLUDE_PADDING,
}
_MOST_SAMPLED_CHANNELS = 1024
_LONGEST_WINDOW = 256  # some four times as long are reported to crash, or to give wrong results


def one_call(handle: Handle, name: str, arguments: Callable[..., Sequence[Any]]) -> Plan:
    """`arguments` is given the address of each array."""
    return Plan(lambda stream, addresses, workspace: handle.queue(stream, name, *arguments(*addresses)))


def pool(handle: Handle, request: Request) -> Plan:
    routine, library, dtype = request.routine, handle.library, request.arrays[0].dtype
    rank = len(routine.window)
    if max(routine.window) > _LONGEST_WINDOW:
        raise Needless("cuDNN is not trusted with so long a window.")
    steps = planar(routine.window, rank), planar(routine.padding, rank, 0), planar(routine.strides, rank)
    pooling = Descriptor(library, "Pooling").set(
        "SetPoolingNdDescriptor", _POOLING[routine.mode], Constant.PROPAGATE_NAN, max(rank, 2), *map(ints, steps)
    )
    given, wanted = (tensor(library, dtype, planar(array.shape, rank)) for array in request.arrays)
    scale, zero = factor(dtype, math.prod(routine.window) if routine.mode == "sum" else 1), factor(dtype, 0)
    if not routine.backward:
        return one_call(handle, "PoolingForward", lambda x, y: (pooling, scale, given, x, zero, wanted, y))
    # An average's gradient reads neither x nor y, so any arrays of their shapes will do.
    return one_call(
        handle, "PoolingBackward", lambda dy, dx: (pooling, scale, given, dy, given, dy, wanted, dx, zero, wanted, dx)
    )


def softmax(handle: Handle, request: Request) -> Plan:
    dtype, shape = request.arrays[0]
    each, one, zero = tensor(handle.library, dtype, (*shape, 1)), factor(dtype, 1), factor(dtype, 0)
    how = Constant.SOFTMAX_LOG if request.routine.log else Constant.SOFTMAX_ACCURATE, Constant.SOFTMAX_MODE_CHANNEL
    if request.routine.backward:
        return one_call(handle, "SoftmaxBackward", lambda y, dy, dx: (*how, one, each, y, each, dy, zero, each, dx))
    return one_call(handle, "SoftmaxForward", lambda x, y: (*how, one, each, x, zero, each, y))


def _transformer(handle: Handle, dtype: DType, shape: Sequence[int]) -> Descriptor:
    """`shape` is that of the sampled images."""
    require_indexable((shape[0], *shape[2:], 2))
    return Descriptor(handle.library, "SpatialTransformer").set(
        "SetSpatialTransformerNdDescriptor", Constant.SAMPLER_BILINEAR, DATA_TYPES[dtype.name], 4, ints(shape)
    )


def grid(handle: Handle, request: Request) -> Plan:
    is_backward = request.routine.backward
    dtype, (batch, height, width, _) = request.arrays[0 if is_backward else 1]
    transformer = _transformer(handle, dtype, (batch, 1, height, width))
    name = "SpatialTfGridGeneratorBackward" if is_backward else "SpatialTfGridGeneratorForward"
    return one_call(handle, name, lambda given, wanted: (transformer, given, wanted))


def sample(handle: Handle, request: Request) -> Plan:
    (dtype, whole), _, (_, sampled) = request.arrays[:3]
    if whole[1] > _MOST_SAMPLED_CHANNELS:
        raise Refused(f"cuDNN samples at most {_MOST_SAMPLED_CHANNELS} channels, not {whole[1]}.")
    transformer, one, zero = _transformer(handle, dtype, sampled), factor(dtype, 1), factor(dtype, 0)
    images, samples = tensor(handle.library, dtype, whole), tensor(handle.library, dtype, sampled)

    def forward(x: int, grid: int, y: int) -> Sequence[Any]:
        return transformer, one, images, x, grid, zero, samples, y

    def backward(x: int, grid: int, dy: int, dx: int, dgrid: int) -> Sequence[Any]:
        return transformer, one, images, x, zero, images, dx, one, samples, dy, grid, zero, dgrid

    if request.routine.backward:
        return one_call(handle, "SpatialTfSamplerBackward", backward)
    return one_call(handle, "SpatialTfSamplerForward", forward)
