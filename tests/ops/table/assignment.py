"""Writes to arrays."""

import numpy as np

from tests.ops.table.entries import entry, mask, positive, real, reseed
from tracegrad.numpy.rules.ufuncs import LOOPS

reseed()


def writing(name, write, *args):
    """`write(y, *rest)` changes a copy of the first argument."""

    def written(x, *rest):
        y = x.copy()
        write(y, *rest)
        return y * y

    entry(name, written, *args)


def assigning(name, index, *args):
    writing(f"assign {name}", lambda y, value, *rest: y.__setitem__(index(*rest), value), *args)


assigning("window", lambda: np.s_[1:, ::-2], real(3, 4), real(2, 2))
assigning("element", lambda: (2, -1), real(5, 4), real())
assigning("traced column", lambda j: np.s_[1:, j[()]], real(5, 4), real(4), np.array(2))
assigning("repeated rows", lambda i: i, real(3, 2), real(4, 2), np.array([2, 0, 2, 2]))
assigning("columns", lambda i: np.s_[:, i], real(2, 4), real(2), np.array([3, 1]))
assigning("mask", lambda chosen: chosen, real(2, 3), real(), mask(2, 3))
writing("scale by mask", lambda y, chosen: y.__setitem__(chosen, y[chosen] * 3), real(2, 3), mask(2, 3))
writing("flat", lambda y, v: y.flat.__setitem__(np.s_[::2], v), real(2, 3), real(2))
writing("all of flat", lambda y, v: setattr(y, "flat", v), real(2, 3), real(4))
writing("sum into out", lambda y, v: np.sum(v, axis=0, out=y[0]), real(2, 3), real(2, 3))
writing("ufunc where", lambda y, v, chosen: np.multiply(y, v, out=y, where=chosen), real(2, 3), real(3), mask(2, 3))
writing("put", lambda y, v, i: (np.put(y, i, v), y.put(7, v[0], mode="wrap")), real(2, 3), real(2), np.array([4, 0, 4]))
writing("put_along_axis", lambda y, v, i: np.put_along_axis(y, i, v, 1), real(2, 3), real(2, 1), np.array([[2], [0]]))
writing("putmask", lambda y, v, chosen: np.putmask(y, chosen, v), real(2, 3), real(4), mask(2, 3))
writing("place", lambda y, v, chosen: np.place(y, chosen, v), real(2, 3), real(3), mask(2, 3))
writing("copyto", lambda y, v, chosen: np.copyto(y, v, where=chosen), real(2, 3), real(3), mask(2, 3))
writing("fill", lambda y, v: y[1].fill(v), real(2, 3), real())
writing("fill_diagonal", lambda y, v: np.fill_diagonal(y, v, wrap=True), real(5, 2), real(3))
PLACES = np.array([1, 0, 1])
for ufunc in (np.add, np.subtract, np.multiply, np.maximum):
    writing(f"{ufunc.__name__}.at", lambda y, v, i, at=ufunc.at: at(y, i, v), real(2, 2), positive(3, 2), PLACES)
writing("add.at columns", lambda y, v, i: np.add.at(y, np.s_[:, i], v), real(2, 2), real(3), PLACES)


def at_of_every_ufunc(floats, integers, i):
    results = []
    for ufunc in (ufunc for ufunc in LOOPS if ufunc.nout == 1):
        y = (floats if any(types.startswith("f") for types in ufunc.types) else integers).copy()
        with np.errstate(invalid="ignore"):
            ufunc.at(y, i, *[integers[1]] * (ufunc.nin - 1))
        results.append(y)
    return results


entry("at", at_of_every_ufunc, np.array([0.5, 0.75], np.float32), np.array([3, 2], np.int8), PLACES[:2])
