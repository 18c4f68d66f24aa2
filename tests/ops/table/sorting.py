"""Sorting, searching, quantiles, selections, sets, histograms and interpolation."""

import numpy as np

from tests.ops.table.entries import between, each, entry, functions, ints, mask, positive, real, reseed, together
from tracegrad import nn

reseed()

entry("sort", lambda x: (np.sort(x), np.sort(x, 0, kind="stable"), np.sort(x, None)), real(3, 4))
entry("argsort", lambda x: (np.argsort(x, 0, stable=True), x.argsort(kind="stable")), ints(3, 7, low=0, high=3))
entry("lexsort", lambda x, y: (np.lexsort((y, x[0])), np.lexsort(x)), ints(3, 7, low=0, high=2), real(7))
entry(
    "partitions",
    lambda x: (np.partition(x, 2)[:, 2], np.argpartition(x, [0, -1], 0)[-1], x.argpartition(1)[:, 1]),
    real(3, 5),
)


def sort_in_place(x):
    y, z = x.copy(), x.copy()
    y[1:].T.sort()
    z.partition(2)
    return y, z[:, 2]


entry("sort in place", sort_in_place, real(4, 5))


def search_unsorted(table, wanted):
    return np.searchsorted(table, wanted, sorter=np.argsort(table)), np.sort(table).searchsorted(wanted, "right")


entry("searchsorted", search_unsorted, ints(6), ints(2, 3))
entry("digitize", lambda x, y: (np.digitize(x, np.sort(y)), np.digitize(x, -np.sort(y), True)), ints(2, 3), ints(4))


def top_two(x):
    order = np.argsort(-x, 0, stable=True)[:2]
    return np.take_along_axis(x, order, 0), order


entry("top_k", lambda x: nn.top_k(x, 2, 0), real(5, 3), reference=top_two)

# Quantiles

HOLES = np.where(mask(3, 6), 0, np.nan).astype(np.float32)
entry("median", lambda x: (np.median(x), np.median(x, 0), np.median(x, (0, 2), keepdims=True)), real(3, 2, 4))
entry("nanmedian", lambda x: (np.nanmedian(x + HOLES), np.nanmedian(x + HOLES, 1)), real(3, 6))
entry("quantile", lambda x, q: (np.quantile(x, q, 1), np.quantile(x, q[0])), real(3, 6), between(0.1, 0.9, 2))
entry("percentile", lambda x: (np.percentile(x, 30, 0), np.percentile(x, [5, 60], method="nearest")), real(5, 2))
entry("nanquantile", lambda x, q: np.nanquantile(x + HOLES, q, 1, method="hazen"), real(3, 6), between(0.3, 0.7, 2))
entry("nanpercentile", lambda x: np.nanpercentile(x + HOLES, 40, keepdims=True), real(3, 6))
entry(
    "weighted quantile",
    lambda x, weights: np.quantile(x, [0.3, 0.8], 1, method="inverted_cdf", weights=weights),
    real(3, 6),
    positive(6),
)

# Selections

each("nonzero flatnonzero argwhere", mask(2, 3, 2))
entry("positions by where and by method", lambda x: (np.where(x > 0), x.nonzero()), ints(3, 4))
entry("compress", lambda keep, x: (np.compress(keep, x, 1), x.compress(keep)), mask(4), real(2, 4))
entry("extract", np.extract, mask(2, 3), real(2, 3))
entry("trim_zeros", lambda x, keep: np.trim_zeros(x * keep), real(6), np.array([0, 0, 1, 0, 1, 0]))

# Sets

entry("unique", lambda x: np.unique(x, True, True, True), ints(3, 4, low=0, high=5))
entry("unique floats", lambda x: (np.unique(x), np.sort(np.unique_values(x)), np.unique(x, axis=0)), real(3, 2))
entry("unique columns", lambda x: np.unique(x, True, False, True, axis=1), ints(2, 7, low=0, high=2))
together("unique by name", functions("unique_all unique_counts unique_inverse"), ints(7, low=0, high=4))
entry("isin", lambda x, y: (np.isin(x, y), np.isin(y, x, invert=True)), ints(2, 3), ints(20))
together("sets", functions("intersect1d union1d setdiff1d setxor1d"), ints(7, low=0), ints(2, 3, low=0))
together("sets of floats", functions("union1d setdiff1d setxor1d"), real(4), real(3))
entry("intersect1d with indices", lambda x, y: np.intersect1d(x, y, return_indices=True), ints(9, low=0), ints(8))

# Histograms

entry("bincount", lambda x, w: (np.bincount(x), np.bincount(x, w, minlength=12)), ints(7, low=0), real(7))
entry("histogram", lambda x, w: (np.histogram(x, 3), np.histogram(x, 4, None, True, w)), real(2, 5), positive(2, 5))
entry("histogram with edges", lambda x, edges: np.histogram(x, np.sort(edges), density=True), real(20), real(4))
entry("histogram_bin_edges", lambda x: np.histogram_bin_edges(x, "sturges"), real(9))
entry("histogram2d", lambda x, y, w: np.histogram2d(x, y, (2, 3), weights=w), real(8), real(8), real(8))
entry("histogramdd", lambda x: np.histogramdd(x, 2, [(-2, 2), None, (-3, 1)], density=True), real(9, 3))

# Interpolation

entry("interp", lambda x, xp, fp: np.interp(x, np.sort(xp), fp), 2 * real(2, 4), real(5), real(5))
entry(
    "interp with ends", lambda x, fp, end: np.interp(x, [-1, 0, 1], fp, end[0], end[1]), 2 * real(9), real(3), real(2)
)
entry("periodic interp", lambda x, xp, fp, p: np.interp(x, xp, fp, period=p[0]), real(6), real(4), real(4), positive(2))
