"""Padding, inserting, repeating, choosing, grids and bits."""

import numpy as np

from tests.ops.table.entries import entry, functions, ints, mask, positive, real, reseed

reseed()

WIDTHS = ((1, 0), (2, 7))
entry("pad odd", lambda x: [np.pad(x, WIDTHS, m, reflect_type="odd") for m in ("reflect", "symmetric")], real(2, 3))
entry("pad linear_ramp", lambda x, e: np.pad(x, WIDTHS, "linear_ramp", end_values=(e, 2)), real(2, 3), real())
entry(
    "pad with statistics",
    lambda x: [np.pad(x, 1, mode, stat_length=(2, 9)) for mode in ("maximum", "minimum", "mean", "median")],
    real(3, 4),
)


def ends_from_the_sum(vector, widths, axis, options):
    vector[: widths[0]] = options["scale"] * vector.sum() + axis


entry("pad by a function", lambda x: np.pad(x, (2, 1), ends_from_the_sum, scale=0.5), real(2, 3))
entry("pad to a length", lambda x: np.pad(x, (0, 7 - x.shape[0]), "reflect"), real(3))

entry("repeat by traced counts", lambda x, n: np.repeat(x, n, 0), real(4, 2), np.array([2, 0, 1, 3]))
entry("resize", lambda x: (np.resize(x, (3, 5)), np.resize(x, 2)), real(2, 3))
entry("insert", lambda x, v, i: (np.insert(x, 1, v, 0), np.insert(x, i, v)), real(2, 3), real(3), np.array(-2))
entry("insert at several places", lambda x, i, v: np.insert(x, i, v), real(4), np.array([3, 0, -1]), real(3))
entry("rollaxis", lambda x: (np.rollaxis(x, 2), np.rollaxis(x, 0, 3), np.rollaxis(x, 0, -1)), real(2, 3, 2))
entry("delete", lambda x: (np.delete(x, 1, 0), np.delete(x, [0, -1, 0], 1), np.delete(x, np.s_[::2])), real(3, 4))
entry("delete at traced indices", lambda x, i: (np.delete(x, i), np.delete(x, i[0])), real(6), np.array([4, 1, -2]))

entry(
    "choose",
    lambda i, x: (
        np.choose(i, [x[0], 2.0, x[1]]),
        x.argmax(0).choose(x),
        np.choose(i + 1, x.reshape(3, 4), mode="wrap"),
    ),
    *(ints(2, 4, low=0, high=3), real(3, 4)),
)
entry("piecewise", lambda x: np.piecewise(x, [x < -0.5, x > 0.5], [np.exp, np.log, 3]), 2 * real(2, 4))
entry(
    "apply along and over axes",
    lambda x: (
        np.apply_along_axis(lambda v, n: np.outer(v, v) ** n, 1, x, n=2),
        np.apply_over_axes(np.prod, x, [0, 2]),
    ),
    real(2, 3, 2),
)

entry(
    "linspace",
    lambda a, b: (np.linspace(a, b, 4), np.linspace(a[0], 2, 3, False, True), np.linspace(a, b, a.shape[0], axis=1)),
    *(real(2), real()),
)
entry("logspace", lambda a, base: (np.logspace(a, 1, 3), np.logspace(0, a, 3, base=base)), real(2) / 2, positive(2))
entry("geomspace", lambda a, b: (np.geomspace(a, b, 4), np.geomspace(-a, -9, 3, False)), positive(2), positive(1))
entry("ix_", lambda x, i: x[np.ix_(i, [2, 0])], real(3, 4), np.array([1, 1, 0]))
entry(
    "flat and nested indices",
    lambda i: (np.unravel_index(i, (2, 3, 4)), np.ravel_multi_index((i, i - 9), (5, 7), ("clip", "wrap"), "F")),
    ints(5, low=0, high=24),
)
entry("diag_indices_from", lambda x: x[np.diag_indices_from(x)], real(3, 3))
entry("triangle indices", lambda x: [x.T[f(x.T)] for f in functions("tril_indices_from triu_indices_from")], real(3, 3))
entry("packbits", lambda m: (np.packbits(m), np.packbits(m, 0, bitorder="little")), mask(11, 3))
entry("unpackbits", lambda b: (np.unpackbits(b), np.unpackbits(b, 0, -3, "little")), np.uint8([[7, 200], [1, 128]]))
entry("array_equiv", lambda i: [np.array_equiv(i, j) for j in (i[0], i[:, 0], [1, 2, 3])], np.array([[1, 2], [1, 2]]))
entry(
    "view",
    lambda x, i: (x.view(), x.view(np.int32), x.view(np.uint8), (i + 2**30).view("f4"), i.view(np.int64)),
    *(real(2, 3).astype(np.float32), ints(2, 4).astype(np.int32)),
)
entry("device", lambda x: x.to_device(x.device), real(2))
