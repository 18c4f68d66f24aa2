"""Pooling, softmax, batch norm, local response normalisation and the spatial transformer."""

import ctypes
import itertools
import math

import numpy as np

from tests.gpu.driver.calls import require
from tests.gpu.driver.cudnn import descriptors
from tests.gpu.driver.cudnn.descriptors import Tensor, named, tensor
from tests.gpu.driver.cudnn.handles import Work, factors


def _alike(*described):
    first, *others = map(tensor, described)
    require(all(other == first for other in others), "BAD_PARAM")
    require(first.dtype.name != "bfloat16", "NOT_SUPPORTED")
    return first


def _map(machine, handle, function, alpha, beta, result, *operands):
    """The result and each operand are a tensor and an address."""
    work, blend = Work(machine, handle), factors(result[0].dtype, alpha, beta)
    work.queue(lambda: work.write(*result, function(*(work.read(*operand) for operand in operands)), *blend))


def _windows(pooling, x_described, y_described):
    """The mode, the two tensors, and for each window its index in y, its index in x and its divisor."""
    (mode, keeps_nans, *steps), x, y = descriptors.pooling(pooling), _alike(x_described), _alike(y_described)
    shape = descriptors.output_shape("cudnnGetPoolingNdForwardOutputDim", len(x.shape), pooling, x_described)
    require((x.dtype, shape) == (y.dtype, y.shape), "BAD_PARAM")
    require(all(map(np.less, steps[1], steps[0])) and x.shape[0] <= 65535, "NOT_SUPPORTED")
    found = []
    for place in itertools.product(*map(range, shape[2:])):
        axes = zip(place, *steps, x.shape[2:], strict=True)
        spans = [slice(max(i * s - p, 0), min(i * s - p + w, n)) for i, w, p, s, n in axes]
        count = math.prod(steps[0] if "INCLUDE" in mode else (span.stop - span.start for span in spans))
        found.append(((..., *(slice(i, i + 1) for i in place)), (..., *spans), count))
    return (np.maximum if keeps_nans else np.fmax) if mode == "MAX" else None, x, y, found


def cudnnPoolingForward(machine, handle, pooling, alpha, x_described, at_x, beta, y_described, at_y):
    larger, x, y, windows = _windows(pooling, x_described, y_described)

    def pooled(values):
        out, axes = np.empty(y.shape), tuple(range(2, values.ndim))
        for place, window, count in windows:
            out[place] = (larger or np.add).reduce(values[window], axes, keepdims=True) / (1 if larger else count)
        return out

    _map(machine, handle, pooled, alpha, beta, (y, at_y), (x, at_x))


def cudnnPoolingBackward(machine, handle, pooling, alpha, y_described, at_y, dy_described, at_dy, *rest):
    x_described, _, beta, dx_described, at_dx = rest
    _alike(y_described, dy_described), _alike(x_described, dx_described)
    larger, x, y, windows = _windows(pooling, x_described, y_described)
    assert not larger, "cuDNN would give a maximum's gradient to one of the tied elements"

    def spread(dy):
        dx = np.zeros(x.shape)
        for place, window, count in windows:
            dx[window] += dy[place] / count
        return dx

    _map(machine, handle, spread, alpha, beta, (x, at_dx), (y, at_dy))


def _is_log(algorithm, mode):
    named(mode, "SOFTMAX_MODE_", "CHANNEL")
    return named(algorithm, "SOFTMAX_", "ACCURATE", "LOG") == "LOG"


def cudnnSoftmaxForward(machine, handle, algorithm, mode, alpha, x_described, at_x, beta, y_described, at_y):
    each, is_log = _alike(x_described, y_described), _is_log(algorithm, mode)

    def normalised(x):
        shifted = x - x.max(1, keepdims=True)
        logs = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
        return logs if is_log else np.exp(logs)

    _map(machine, handle, normalised, alpha, beta, (each, at_y), (each, at_x))


def cudnnSoftmaxBackward(machine, handle, algorithm, mode, alpha, y_described, at_y, dy_described, at_dy, *rest):
    beta, dx_described, at_dx = rest
    each, is_log = _alike(y_described, dy_described, dx_described), _is_log(algorithm, mode)

    def gradient(y, dy):
        return dy - np.exp(y) * dy.sum(1, keepdims=True) if is_log else y * (dy - (y * dy).sum(1, keepdims=True))

    _map(machine, handle, gradient, alpha, beta, (each, at_dx), (each, at_y), (each, at_dy))


def _normalising(mode, small_described, eps, *described, most_batch=880801):
    """The tensors, and the axes that are averaged over."""
    each, small = _alike(*described), tensor(small_described)
    is_spatial = named(mode, "BATCHNORM_", "SPATIAL", "PER_ACTIVATION") == "SPATIAL"
    axes = (0, *range(2, len(each.shape))) if is_spatial else (0,)
    require(small.shape == tuple(1 if axis in axes else n for axis, n in enumerate(each.shape)), "BAD_PARAM")
    require(small.dtype == np.promote_types(each.dtype, np.float32) and eps >= 0, "BAD_PARAM")
    require(each.shape[0] <= most_batch, "NOT_SUPPORTED")
    return each, small, axes


def cudnnBatchNormalizationForwardInference(machine, handle, mode, alpha, beta, x_described, at_x, *rest):
    y_described, at_y, small_described, *given, eps = rest
    each, small, _ = _normalising(mode, small_described, eps, x_described, y_described, most_batch=65535)

    def normalised(x, scale, bias, mean, variance):
        return bias + scale * (x - mean) / np.sqrt(eps + variance)

    _map(machine, handle, normalised, alpha, beta, (each, at_y), (each, at_x), *((small, at) for at in given))


def cudnnBatchNormalizationForwardTraining(machine, handle, mode, alpha, beta, x_described, at_x, *rest):
    y_described, at_y, small_described, at_scale, at_bias, share, *running, eps, at_mean, at_inverse = rest
    each, small, axes = _normalising(mode, small_described, eps, x_described, y_described)
    require(all(running) == any(running) and bool(at_mean) == bool(at_inverse), "BAD_PARAM")
    work, blend = Work(machine, handle), factors(each.dtype, alpha, beta)

    @work.queue
    def _():
        x = work.read(each, at_x)
        mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
        inverse, count = 1 / np.sqrt(variance + eps), x.size // mean.size
        work.write(each, at_y, work.read(small, at_bias) + work.read(small, at_scale) * (x - mean) * inverse, *blend)
        for at, new in zip(running, (mean, variance * count / (count - 1)), strict=True):
            work.write(small, at, work.read(small, at) * (1 - share) + new * share)  # the old is read even so
        work.write(small, at_mean, mean), work.write(small, at_inverse, inverse)


def cudnnBatchNormalizationBackward(machine, handle, mode, alpha, beta, small_alpha, small_beta, *rest):
    x_described, at_x, dy_described, at_dy, dx_described, at_dx, small_described, at_scale, *rest = rest
    at_dscale, at_dbias, eps, at_mean, at_inverse = rest
    each, small, axes = _normalising(mode, small_described, eps, x_described, dy_described, dx_described)
    work, blends = Work(machine, handle), factors(each.dtype, alpha, beta, small_alpha, small_beta)

    @work.queue
    def _():
        dy, inverse = work.read(each, at_dy), work.read(small, at_inverse)
        unit = (work.read(each, at_x) - work.read(small, at_mean)) * inverse
        dbias, dscale = dy.sum(axes, keepdims=True), (dy * unit).sum(axes, keepdims=True)
        dx = work.read(small, at_scale) * inverse * (dy - (dbias + unit * dscale) * dbias.size / dy.size)
        work.write(each, at_dx, dx, *blends[:2])
        work.write(small, at_dscale, dscale, *blends[2:]), work.write(small, at_dbias, dbias, *blends[2:])


def _response(described, mode, each):
    """A matrix whose rows pick each channel's neighbours, times alpha over the size; the base; and beta."""
    named(mode, "LRN_", "CROSS_CHANNEL_DIM1")
    size, *numbers = descriptors.response(described)
    alpha, beta, k = np.array(numbers).astype(each.dtype).astype(float)
    ahead = np.arange(each.shape[1]) - np.arange(each.shape[1])[:, None]
    near = ((-((size - 1) // 2) <= ahead) & (ahead <= size // 2)) * alpha / size
    return near, lambda x: k + np.einsum("cd,nd...->nc...", near, x * x), beta


def cudnnLRNCrossChannelForward(machine, handle, described, mode, alpha, x_described, at_x, beta, y_described, at_y):
    each = _alike(x_described, y_described)
    _, base, power = _response(described, mode, each)
    _map(machine, handle, lambda x: x / base(x) ** power, alpha, beta, (each, at_y), (each, at_x))


def cudnnLRNCrossChannelBackward(machine, handle, described, mode, alpha, y_described, at_y, *rest):
    dy_described, at_dy, x_described, at_x, beta, dx_described, at_dx = rest
    each = _alike(y_described, dy_described, x_described, dx_described)
    near, base, power = _response(described, mode, each)

    def gradient(y, dy, x):
        return dy / base(x) ** power - 2 * power * x * np.einsum("cd,nc...->nd...", near, dy * y / base(x))

    _map(machine, handle, gradient, alpha, beta, (each, at_dx), (each, at_y), (each, at_dy), (each, at_x))


def cudnnSetSpatialTransformerNdDescriptor(machine, described, sampler, kind, rank, shape):
    """The real one checks it, but has no call that reads it back."""
    descriptors.call_real("cudnnSetSpatialTransformerNdDescriptor", described, sampler, kind, rank, shape)
    sizes = (ctypes.c_int * rank).from_address(shape)[:]
    machine.objects["transformer", described] = Tensor.packed(descriptors.dtype_of(kind), sizes)


def _grid(machine, described):
    """The tensors of theta and of the grid, and the points (x, y, 1) that theta moves."""
    dtype, (batch, _, height, width), _ = machine.objects["transformer", described]
    points = [[(2 * j / (width - 1) - 1, 2 * i / (height - 1) - 1, 1) for j in range(width)] for i in range(height)]
    return Tensor.packed(dtype, (batch, 2, 3)), Tensor.packed(dtype, (batch, height, width, 2)), np.array(points)


def cudnnSpatialTfGridGeneratorForward(machine, handle, described, at_theta, at_grid):
    (theta, grid, points), work = _grid(machine, described), Work(machine, handle)
    work.queue(lambda: work.write(grid, at_grid, np.einsum("nab,hwb->nhwa", work.read(theta, at_theta), points)))


def cudnnSpatialTfGridGeneratorBackward(machine, handle, described, at_grid, at_theta):
    (theta, grid, points), work = _grid(machine, described), Work(machine, handle)
    work.queue(lambda: work.write(theta, at_theta, np.einsum("nhwa,hwb->nab", work.read(grid, at_grid), points)))


def _sampling(machine, described, x, y):
    require(y == machine.objects["transformer", described] and x.shape[:2] == y.shape[:2], "BAD_PARAM")
    require(x.dtype == y.dtype, "BAD_PARAM")
    require(x.shape[1] <= 1024, "NOT_SUPPORTED")
    return _grid(machine, described)[1]


def _tents(grid, shape):
    """For x and then y: each pixel's weight at each point, and its slope by the coordinate."""
    for coordinate, size in zip(np.moveaxis(grid, 3, 0), shape[:1:-1], strict=True):
        gap = (coordinate[..., None] + 1) * (size - 1) / 2 - np.arange(size)
        slope = 1.0 * ((gap >= -1) & (gap < 0)) - ((gap >= 0) & (gap < 1))
        yield np.maximum(1 - abs(gap), 0), slope * (size - 1) / 2


def cudnnSpatialTfSamplerForward(machine, handle, described, alpha, x_described, at_x, at_grid, beta, *rest):
    x, y = _alike(x_described), _alike(rest[0])

    def sampled(images, grid):
        (across, _), (down, _) = _tents(grid, x.shape)
        return np.einsum("ncij,nhwi,nhwj->nchw", images, down, across)

    _map(machine, handle, sampled, alpha, beta, (y, rest[1]), (x, at_x), (_sampling(machine, described, x, y), at_grid))


def cudnnSpatialTfSamplerBackward(machine, handle, described, alpha, x_described, at_x, beta, dx_described, *rest):
    at_dx, grid_alpha, dy_described, at_dy, at_grid, grid_beta, at_dgrid = rest
    x, y = _alike(x_described, dx_described), _alike(dy_described)
    grid = _sampling(machine, described, x, y)

    def by_images(dy, points):
        (across, _), (down, _) = _tents(points, x.shape)
        return np.einsum("nchw,nhwi,nhwj->ncij", dy, down, across)

    def by_grid(dy, points, images):
        (across, dacross), (down, ddown) = _tents(points, x.shape)
        pairs = (down, dacross), (ddown, across)
        return np.stack([np.einsum("nchw,ncij,nhwi,nhwj->nhw", dy, images, *pair) for pair in pairs], 3)

    _map(machine, handle, by_images, alpha, beta, (x, at_dx), (y, at_dy), (grid, at_grid))
    _map(machine, handle, by_grid, grid_alpha, grid_beta, (grid, at_dgrid), (y, at_dy), (grid, at_grid), (x, at_x))
