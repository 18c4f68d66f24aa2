"""Reductions that skip NaN, the methods of ufuncs, and covariances."""

import numpy as np

from tests.ops.table.entries import between, entry, functions, ints, mask, positive, real, reseed, together

reseed()

HOLES = np.array([[0, np.nan, 0, 0], [np.nan, 0, 0, 0], [0, 0, 0, np.nan]], np.float32)
for names in ("nansum nanprod", "nancumsum nancumprod", "nanmax nanmin nanargmax nanargmin", "nanmean nanvar nanstd"):
    entry(
        names,
        lambda x, holes, names=names: [f(x + holes, axis) for f in functions(names) for axis in (None, 1)],
        real(3, 4),
        HOLES,
    )
entry("nan_to_num in place", lambda x, holes: [np.nan_to_num(y := x + holes, copy=False), y], real(3, 4), HOLES)
entry(
    "cumulative",
    lambda x: [f(x, axis=0, include_initial=True) for f in functions("cumulative_sum cumulative_prod")] or x,
    real(3, 2),
)


def folds(names):
    return [method for ufunc in functions(names) for method in (ufunc.reduce, ufunc.accumulate)]


def by_segments(names):
    return [lambda x, ufunc=ufunc: ufunc.reduceat(x, [0, 2, 1]) for ufunc in functions(names)]


together("folds in order", folds("subtract divide power"), positive(3, 2))
entry("fold with a mask", lambda x, m: np.divide.reduce(x, 1, initial=2, where=m), positive(2, 3), mask(3))
together("reduceat", by_segments("add multiply maximum subtract"), real(4, 2))
entry("reduceat at traced indices", lambda x, i: np.add.reduceat(x, i, 1), real(2, 5), np.array([0, 3, 1]))

# One mechanism serves all ufuncs, and the entries above check its derivatives. These arguments have none.
for kind, (folded, others, x) in {
    "floats": (
        "arctan2 copysign float_power floor_divide fmod heaviside nextafter remainder",
        "divide fmax fmin hypot logaddexp logaddexp2 minimum power",
        between(1, 2, 3).astype(np.float32),
    ),
    "integers": ("gcd lcm left_shift right_shift", "bitwise_and bitwise_or bitwise_xor", np.int8([6, 4, 2])),
    "booleans": (
        "equal not_equal less less_equal greater greater_equal",
        "logical_and logical_or logical_xor",
        mask(4),
    ),
}.items():
    together(f"other folds of {kind}", folds(folded) + by_segments(f"{folded} {others}"), x)

entry(
    "cov",
    lambda x, y: (np.cov(x, rowvar=False), np.cov(y, bias=True), np.cov(x, y, False, ddof=2)),
    real(5, 2),
    real(5),
)
entry(
    "weighted cov",
    lambda x, f, a: (np.cov(x.T, fweights=f), np.cov(x.T, fweights=f, aweights=a)),
    *(real(4, 2), ints(4, low=1, high=4), positive(4)),
)
entry("corrcoef", lambda x, y: (np.corrcoef(x.T), np.corrcoef(x[:, 0], y)), real(5, 2), real(5))
