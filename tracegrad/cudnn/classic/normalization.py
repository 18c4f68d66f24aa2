"""Batch norm and local response normalisation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tracegrad.cuda import transfers
from tracegrad.cuda.streams import Stream
from tracegrad.cudnn.api import Constant, Needless
from tracegrad.cudnn.classic.layers import one_call
from tracegrad.cudnn.descriptors import Descriptor, factor, tensor
from tracegrad.cudnn.handles import Handle
from tracegrad.cudnn.routines import Plan, Request
from tracegrad.ir.dtypes import accumulator


def batch_norm(handle: Handle, request: Request) -> Plan:
    routine, library, (dtype, (batch, channels, rest)) = request.routine, handle.library, request.arrays[0]
    strides = None
    if routine.channels_last:
        channels, rest = rest, channels
        strides = (rest * channels, 1, channels, channels) if rest > 1 else None
    if batch * rest == 1 and routine.stage != "inference":
        raise Needless("One value has no unbiased variance.")
    mode = Constant.BATCHNORM_PER_ACTIVATION if rest == 1 else Constant.BATCHNORM_SPATIAL
    each = tensor(library, dtype, (batch, channels, rest, 1), strides)
    small = Descriptor(library, "Tensor").set("DeriveBNTensorDescriptor", each, mode)
    one, zero, eps, nbytes = factor(dtype, 1), factor(dtype, 0), routine.eps, channels * accumulator(dtype).itemsize

    def inference(x: int, scale: int, bias: int, mean: int, variance: int, y: int) -> Sequence[Any]:
        return mode, one, zero, each, x, each, y, small, scale, bias, mean, variance, eps

    def backward(x: int, dy: int, scale: int, mean: int, inverse: int, dx: int, *dsmall: int) -> Sequence[Any]:
        return mode, one, zero, one, zero, each, x, each, dy, each, dx, small, scale, *dsmall, eps, mean, inverse

    def training(stream: Stream, addresses: Sequence[int], running_mean: int) -> None:
        # The variance is a running one that forgets all its past. Taken from the inverse, it would be lost beside eps.
        x, scale, bias, y, mean, inverse, variance = addresses
        for running in (running_mean, variance):
            transfers.memset(stream, running, 0, nbytes)
        arguments = mode, one, zero, each, x, each, y, small, scale, bias, 1, running_mean, variance, eps, mean, inverse
        handle.queue(stream, "BatchNormalizationForwardTraining", *arguments)

    if routine.stage == "training":
        return Plan(training, nbytes)
    if routine.stage == "inference":
        return one_call(handle, "BatchNormalizationForwardInference", inference)
    return one_call(handle, "BatchNormalizationBackward", backward)


def local_response(handle: Handle, request: Request) -> Plan:
    label, (dtype, shape) = request.routine.label, request.arrays[0]
    # cuDNN divides alpha by the size, as the label does.
    settings = min(label.size, 2**31), label.alpha, label.beta, label.k
    how = Descriptor(handle.library, "LRN").set("SetLRNDescriptor", *settings), Constant.LRN_CROSS_CHANNEL_DIM1
    each, one, zero = tensor(handle.library, dtype, (*shape, 1)), factor(dtype, 1), factor(dtype, 0)

    def backward(y: int, dy: int, x: int, dx: int) -> Sequence[Any]:
        return *how, one, each, y, each, dy, each, x, zero, each, dx

    if request.routine.backward:
        return one_call(handle, "LRNCrossChannelBackward", backward)
    return one_call(handle, "LRNCrossChannelForward", lambda x, y: (*how, one, each, x, zero, each, y))
