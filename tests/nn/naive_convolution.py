"""Convolution by its definition: a list of every term's three positions."""

import numpy as np


def _terms(x_shape, w_shape, y_shape, stride, padding, dilation, groups, flip):
    """For each output position and tap that meet inside the image, the indices of x, w and y, group by group."""
    per_group, filters = w_shape[1], w_shape[0] // groups
    for at in np.ndindex(y_shape[2:]):
        for tap in np.ndindex(w_shape[2:]):
            source = [i * s + j * d - p for i, j, s, d, (p, _) in zip(at, tap, stride, dilation, padding, strict=True)]
            if all(0 <= i < size for i, size in zip(source, x_shape[2:], strict=True)):
                used = [size - 1 - j for j, size in zip(tap, w_shape[2:], strict=True)] if flip else tap
                for g in range(groups):
                    ins, outs = slice(g * per_group, (g + 1) * per_group), slice(g * filters, (g + 1) * filters)
                    yield np.s_[:, ins, *source], np.s_[outs, :, *used], np.s_[:, outs, *at]


def output_shape(x_shape, w_shape, stride, padding, dilation, **_):
    axes = zip(x_shape[2:], w_shape[2:], stride, padding, dilation, strict=True)
    return (x_shape[0], w_shape[0], *(len(range(0, n + sum(p) - (k - 1) * d, s)) for n, k, s, p, d in axes))


def conv_and_gradients(x, w, cotangent, stride, padding, dilation, groups=1, flip=False):
    """`padding` has a pair for each axis."""
    y, by_x, by_w = (np.zeros(array.shape, np.result_type(array, np.int64)) for array in (cotangent, x, w))
    x, w, cotangent = (array.astype(y.dtype) for array in (x, w, cotangent))
    for in_x, in_w, in_y in _terms(x.shape, w.shape, y.shape, stride, padding, dilation, groups, flip):
        y[in_y] += x[in_x] @ w[in_w].T
        by_x[in_x] += cotangent[in_y] @ w[in_w]
        by_w[in_w] += cotangent[in_y].T @ x[in_x]
    return y, by_x, by_w


def conv(x, w, **options):
    return conv_and_gradients(x, w, np.zeros(output_shape(x.shape, w.shape, **options), x.dtype), **options)[0]


def plain(rank, padding=0, **options):
    """All options, spelled out."""
    return {"stride": (1,) * rank, "padding": ((padding, padding),) * rank, "dilation": (1,) * rank, **options}
