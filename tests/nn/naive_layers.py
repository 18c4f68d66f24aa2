"""The layers of `tg.nn` as plain loops, and the comparison of a layer with one."""

import itertools
import math

import numpy as np

import tracegrad as tg
from tests.numpy.compare import assert_same


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def assert_like(function, reference, *args, compiled=False):
    """In value, and in the slope of a weighted sum along a random direction of each argument."""
    want = reference(*args)
    weights = normal(*want.shape, seed=7)

    def both(*xs):
        y, pullback = tg.vjp(function, *xs)
        return y, pullback(weights)

    got, gradients = (tg.jit(both) if compiled else both)(*args)
    np.testing.assert_allclose(got, want, 1e-10, 1e-11, strict=True)
    for i, (x, gradient) in enumerate(zip(args, gradients, strict=True)):
        direction = normal(*x.shape, seed=8)
        above, below = (reference(*args[:i], x + step * direction, *args[i + 1 :]) for step in (1e-7, -1e-7))
        slope = np.sum((above - below) * weights) / 2e-7
        np.testing.assert_allclose(np.sum(gradient * direction), slope, 1e-6, 1e-6)


def assert_half_precision_works(function, dtype, *args):
    """The result and the gradient are those of single precision, rounded."""
    halves = [x.astype(dtype) for x in args]

    def both(*xs):
        y, pullback = tg.vjp(function, *xs)
        return y, pullback(np.ones_like(y))

    want = tg.tree.map(lambda x: x.astype(dtype), both(*(x.astype(np.float32) for x in halves)))
    assert_same(both(*halves), want)
    assert_same(tg.jit(both)(*halves), want)


def pool_starts(size, window, stride, before, after, ceil_mode):
    starts = list(range(-before, size + after - window + 1, stride))
    following = starts[-1] + stride if starts else -before
    is_covered = starts and starts[-1] + window == size + after
    return [*starts, following] if ceil_mode and not is_covered and following < size else starts


def pool(x, window, stride, padding, mode="max", ceil_mode=False):
    """`padding` has a pair for each axis. The mode "argmax" is `pool_argmax`."""
    lead, sizes = x.shape[: -len(window)], x.shape[-len(window) :]
    starts = [pool_starts(*axis, *ends, ceil_mode) for *axis, ends in zip(sizes, window, stride, padding, strict=True)]
    y = np.zeros((*lead, *map(len, starts)), np.int64 if mode == "argmax" else x.dtype)
    for at in np.ndindex(y.shape[len(lead) :]):
        spans = [
            range(first[i], min(first[i] + length, size + after))
            for i, first, length, size, (_, after) in zip(at, starts, window, sizes, padding, strict=True)
        ]
        places = [p for p in itertools.product(*spans) if all(0 <= i < n for i, n in zip(p, sizes, strict=True))]
        flat = np.array([np.ravel_multi_index(p, sizes) for p in places], int)
        values = x.reshape(*lead, math.prod(sizes))[..., flat]
        if mode in ("max", "argmax"):
            y[..., *at] = values.max(-1) if mode == "max" else flat[values.argmax(-1)]
        elif mode == "l2":
            y[..., *at] = np.sqrt((values**2).sum(-1))
        else:
            divisors = {"sum": 1, "average_inc_pad": math.prod(map(len, spans)), "average_exc_pad": len(places)}
            y[..., *at] = values.sum(-1) / divisors[mode]
    return y


def patches(x, window, stride, padding, dilation):
    rank = len(window)
    padded = np.pad(x, [(0, 0)] * (x.ndim - rank) + list(padding))
    counts = (np.array(padded.shape[-rank:]) - (np.array(window) - 1) * dilation - 1) // stride + 1
    y = np.zeros((*x.shape[:-rank], *counts, *window), x.dtype)
    for at, tap in itertools.product(np.ndindex(*counts), np.ndindex(*window)):
        y[..., *at, *tap] = padded[..., *(np.multiply(at, stride) + np.multiply(tap, dilation))]
    return y


def batch_norm(x, scale, bias, axes, eps, known=None):
    mean, variance = known or (x.mean(axes), x.var(axes))
    mean, variance, scale, bias = (np.expand_dims(each, axes) for each in (mean, variance, scale, bias))
    return (x - mean) / np.sqrt(variance + eps) * scale + bias


def local_response_norm(x, size, alpha, beta, k):
    y = np.zeros_like(x)
    for c in range(x.shape[1]):
        near = x[:, max(c - size // 2, 0) : c - size // 2 + size]
        y[:, c] = x[:, c] / (k + alpha / size * (near**2).sum(1)) ** beta
    return y


def affine_grid(theta, size, align_corners=True):
    def spaced(n):
        if align_corners and n > 1:
            return np.linspace(-1, 1, n)
        return np.linspace(-1, 1, 2 * n + 1)[1::2]

    grid = np.zeros((len(theta), *size, 2))
    for i, j in np.ndindex(*size):
        grid[:, i, j] = theta @ [spaced(size[1])[j], spaced(size[0])[i], 1]
    return grid


def grid_sample(images, grid, align_corners=True):
    """Every pixel counts by a tent around its centre."""

    def tents(coordinate, n):
        place = (coordinate + 1) / 2 * (n - 1) if align_corners else (coordinate + 1) / 2 * n - 0.5
        return np.maximum(1 - abs(place - np.arange(n)), 0)

    y = np.zeros((*images.shape[:2], *grid.shape[1:3]))
    for n, i, j in np.ndindex(grid.shape[:3]):
        y[n, :, i, j] = images[n] @ tents(grid[n, i, j, 0], images.shape[3]) @ tents(grid[n, i, j, 1], images.shape[2])
    return y


def attention(q, k, v, bias=0.0, causal=False, scale=None):
    """For arrays of four axes, and a `bias` that is -inf where a key is hidden."""
    bias = np.broadcast_to(bias, (*q.shape[:3], k.shape[2]))
    y = np.zeros((*q.shape[:3], v.shape[3]))
    for n, head, i in np.ndindex(q.shape[:3]):
        group = head // (q.shape[1] // k.shape[1])
        seen = [j for j in range(k.shape[2]) if bias[n, head, i, j] > -np.inf and not (causal and j > i)]
        scores = k[n, group, seen] @ q[n, head, i] * (scale or q.shape[3] ** -0.5) + bias[n, head, i, seen]
        y[n, head, i] = np.exp(scores) / np.exp(scores).sum() @ v[n, group, seen]
    return y
