"""Pooling over regions and non-maximum suppression, against plain loops."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tracegrad as tg
from tests.gpu.compare import assert_like_cpu

QUICK = settings(max_examples=60)
SEEDS = st.integers(0, 2**32)


def naive_roi_pool(x, rois, bins, scale):
    out = np.zeros((len(rois), x.shape[1], *bins), x.dtype)
    argmax = np.full(out.shape, -1)
    for r, c, i, j in np.ndindex(out.shape):
        x1, y1, x2, y2 = (int(math.copysign(math.floor(abs(v * scale) + 0.5), v)) for v in rois[r, 1:])
        spans = []
        for first, last, number, count, limit in ((y1, y2, i, bins[0], x.shape[2]), (x1, x2, j, bins[1], x.shape[3])):
            size = Fraction(max(last - first + 1, 1), count)
            places = range(first + math.floor(number * size), first + math.ceil((number + 1) * size))
            spans.append([place for place in places if 0 <= place < limit])
        for row, column in ((row, column) for row in spans[0] for column in spans[1]):
            value = x[int(rois[r, 0]), c, row, column]
            if argmax[r, c, i, j] < 0 or value > out[r, c, i, j]:
                out[r, c, i, j], argmax[r, c, i, j] = value, row * x.shape[3] + column
    return out, argmax


def regions(seed, count, height=7, width=6):
    """With ties, halves to round, corners outside the image, and corners in the wrong order."""
    rng = np.random.default_rng(seed)
    rois = np.c_[rng.integers(0, 2, count), rng.integers(-6, 24, (count, 4)) / 2]
    return rng.integers(-9, 3, (2, 3, height, width)).astype(float), rois


def assert_equal(got, want):
    for ours, theirs in zip(tg.tree.leaves(got), tg.tree.leaves(want), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def pooled(x, rois, scale=1.0):
    return tg.nn.roi_pool(x, rois, (3, 2), scale, return_argmax=True)


POOLED = tg.jit(pooled, dynamic={"x": (2, 3), "rois": (0,)})


@QUICK
@given(SEEDS, st.integers(0, 5), st.integers(0, 9), st.integers(0, 9), st.tuples(*[st.integers(1, 4)] * 2), st.data())
def test_roi_pool(seed, count, height, width, bins, data):
    (x, rois), scale = regions(seed, count, height, width), data.draw(st.sampled_from([1.0, 0.5, 0.25, 2.0]))
    assert_equal(tg.nn.roi_pool(x, rois, bins, scale, return_argmax=True), naive_roi_pool(x, rois, bins, scale))
    if min(count, height, width) > 1 or seed % 8 == 0:
        assert_equal(POOLED(x, rois, scale), naive_roi_pool(x, rois, (3, 2), scale))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.int8])
def test_roi_pool_keeps_the_dtype(dtype):
    x, rois = regions(0, 9)
    assert_equal(tg.jit(pooled)(x.astype(dtype), rois), naive_roi_pool(x.astype(dtype), rois, (3, 2), 1))


def test_each_instance_of_a_batch_has_regions_of_its_own():
    x, rois = regions(4, 6)
    want = [part.reshape(3, 2, 3, 3, 2) for part in naive_roi_pool(x, rois, (3, 2), 1)]
    assert_equal(tg.jit(tg.vmap(pooled, (None, 0)))(x, rois.reshape(3, 2, 5)), want)


def test_roi_pool_of_nan_and_minus_infinity():
    x = np.array([-np.inf, -np.inf, 1, np.nan, 2, np.nan]).reshape(1, 1, 1, 6)
    out, argmax = tg.nn.roi_pool(x, [[0, 0, 0, 1, 0], [0, 0, 0, 5, 0]], 1, return_argmax=True)
    assert_equal([out.ravel(), argmax.ravel()], [np.array([-np.inf, np.nan]), np.array([0, 3])])


@pytest.mark.parametrize("transform", [tg.jit, lambda f: f])
def test_the_gradient_adds_at_the_argmax(transform):
    x, rois = regions(1, 12)
    out, argmax = naive_roi_pool(x, rois, (3, 2), 1)
    want = np.zeros(x.shape)
    for index in np.argwhere(argmax >= 0):
        want[int(rois[index[0], 0]), index[1]].flat[argmax[*index]] += 2 * out[*index]
    gradient = tg.grad(lambda x, rois: (pooled(x, rois)[0] ** 2).sum(), (0, 1))
    assert_equal(transform(gradient)(x, rois), (want, np.zeros(rois.shape)))


def test_bad_regions():
    x, _ = regions(0, 1)
    for image in (2, -1, 0.5, np.nan):
        with pytest.raises(IndexError, match=r"not a whole number in range for shape \(2, 3, 7, 6\)"):
            pooled(x, [[image, 0, 0, 1, 1]])
    with pytest.raises(ValueError, match="must be finite"):
        pooled(x, [[0, 0, 0, np.inf, 1]])
    with pytest.raises(ValueError, match=r"shape \(n, 5\).*not \(1, 4\)"):
        pooled(x, [[0, 0, 1, 1]])
    with pytest.raises(ValueError, match=r"\(N, C, H, W\), not \(3, 7, 6\)"):
        pooled(x[0], [[0, 0, 0, 1, 1]])


def naive_nms(rows, threshold, normalized):
    def area(x1, y1, x2, y2):
        return max(x2 - x1 + (not normalized), 0) * max(y2 - y1 + (not normalized), 0)

    def overlap(a, b):
        shared = area(*np.maximum(a, b)[:2], *np.minimum(a, b)[2:])
        return shared and shared / (area(*a) + area(*b) - shared)

    kept = []
    for i in sorted(range(len(rows)), key=lambda i: -rows[i, 4]):
        if rows[i, 4] != 0 and all(overlap(rows[i, :4], rows[j, :4]) <= threshold for j in kept):
            kept.append(i)
    return np.array(kept, np.int64)


def boxes(seed, count):
    rng = np.random.default_rng(seed)
    corner = rng.integers(0, 8, (count, 2))
    return np.c_[corner, corner + rng.integers(0, 6, (count, 2)), rng.integers(-1, 8, count)].astype(float)


NMS = tg.jit(tg.nn.nms, static_argnames=["normalized", "size"], dynamic={"detections": (0,)})


@QUICK
@given(SEEDS, st.integers(0, 40), st.sampled_from([0.0, 0.25, 0.5, 1.0]), st.booleans())
def test_nms(seed, count, threshold, normalized):
    rows = boxes(seed, count)
    want = naive_nms(rows, threshold, normalized)
    assert_equal(NMS(rows, threshold, normalized=normalized), want)
    assert_equal(tg.nn.nms(rows, threshold, normalized=normalized), want)
    assert_equal(tg.nn.nms(rows, threshold, normalized=normalized, size=6), np.r_[want, [-1] * 6][:6])


def test_nms_of_more_boxes_than_their_pairs_have_room_for():
    rows = boxes(0, 20)
    assert_equal(NMS(np.tile(rows, (15000, 1)), 0.3), naive_nms(rows, 0.3, False))


def test_nms_of_a_batch_in_half_precision():
    batch = np.stack([boxes(seed, 12) for seed in range(3)]) * [64, 64, 64, 64, 1]  # areas beyond float16
    want = np.stack([np.r_[naive_nms(rows, 0.2, False), [-1] * 12][:12] for rows in batch])
    assert_equal(tg.jit(tg.vmap(lambda rows: tg.nn.nms(rows, 0.2, size=12)))(batch.astype(np.float16)), want)


def test_gradients_reach_the_boxes_that_are_kept():
    rows = boxes(3, 15)
    gradient = tg.jit(tg.grad(lambda rows: rows[tg.nn.nms(rows, 0.2), 4].sum()))(rows)
    assert_equal(np.flatnonzero(gradient[:, 4]), np.sort(naive_nms(rows, 0.2, False)))


def test_on_the_gpu(gpu):
    assert_like_cpu(lambda rows: tg.nn.nms(rows, 0.3), boxes(0, 14).astype(np.float32))
    assert_like_cpu(pooled, *(x.astype(np.float32) for x in regions(2, 3)))
