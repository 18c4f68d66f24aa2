"""What all distributions of one variable share: invalid parameters, the support and the tails.

An entry's formulas see only valid parameters and points of the support. Other elements are replaced beforehand by
harmless ones, so that they add exactly zero to every derivative.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from tracegrad.stats.distribution import REQUIRED, Distribution, Formula, as_floats, where
from tracegrad.stats.edges import exp_at_edges, flat_exp, log_at_edges
from tracegrad.trace import Tracer
from tracegrad.transforms.markers import stop_gradient

LINE = (-np.inf, np.inf)


class Domain(NamedTuple):
    """The values that a parameter may have, and one of them."""

    holds: Formula
    example: float


REAL = Domain(lambda x: x == x, 0)
POSITIVE = Domain(lambda x: x > 0, 1)
NONNEGATIVE = Domain(lambda x: x >= 0, 1)
COUNT = Domain(lambda n: (n >= 0) & (n == np.floor(n)), 1)
CHANCE = Domain(lambda p: (p >= 0) & (p <= 1), 0.5)
POSITIVE_CHANCE = Domain(lambda p: (p > 0) & (p <= 1), 0.5)


def log_tail(own: Any, other: Any) -> Any:
    near_one = own > 0.5
    small = np.log(where(near_one | (own == 0), 1, own))
    return where(near_one, np.log1p(-where(near_one, other, 0)), where(own == 0, -np.inf, small))


def _all_tails(given: dict[str, Formula]) -> dict[str, Formula]:
    """Fills in `cdf`, `sf` and their logarithms, from a logarithm or from both of the first two."""
    tails = dict(given)
    pairs = (("cdf", "sf"), ("sf", "cdf")) if given else ()
    for own, other in pairs:
        if f"log{own}" in given:
            tails.setdefault(own, lambda *args, log=given[f"log{own}"]: flat_exp(log(*args)))
        else:
            tails.setdefault(own, lambda *args, other=other: -np.expm1(given[f"log{other}"](*args)))
        tails.setdefault(f"log{own}", lambda *args, f=own, g=other: log_tail(tails[f](*args), tails[g](*args)))
    return tails


class Law(NamedTuple):
    """An entry's formulas. Each takes a point, less `loc` and over `scale`, and then the shape parameters."""

    shapes: dict[str, Domain]
    log_density: Formula
    is_discrete: bool
    support: Formula  # from the shape parameters alone: the least and the greatest point
    powers: Formula  # the density's factors `(base, exponent)` whose base can be 0; `log_density` leaves them out there
    is_open: bool  # whether the density is 0 at the least point
    agree: Formula | None  # whether the shape parameters are valid together; their examples are

    def standardized(self, values: Sequence[Any]) -> tuple[Any, list[Any], Any, Any]:
        """The point, valid shape parameters and scale, and where the result is a number."""
        x, *shapes, loc = values if self.is_discrete else values[:-1]
        domains = self.shapes.values()
        oks = [domain.holds(shape) for domain, shape in zip(domains, shapes, strict=True)]
        if self.agree:
            oks = [reduce(operator.and_, oks) & self.agree(*shapes)] * len(oks)
        shapes = [where(ok, shape, domain.example) for ok, shape, domain in zip(oks, shapes, domains, strict=True)]
        z, scale = x - loc, None
        if not self.is_discrete:
            oks.append(values[-1] > 0)
            scale = where(oks[-1], values[-1], 1)
            z = z / scale
        return z, shapes, scale, reduce(operator.and_, oks) & (z == z)

    def kept_inside(self, z: Any, inside: Any, low: Any, high: Any) -> Any:
        if self.is_discrete or self.agree:
            return where(inside, z, stop_gradient(np.minimum(np.maximum(z.dtype.type(0), low), high)))
        return where(inside, z, max(low, 0) + 0.5)

    def density(self, is_log: bool, *args: Any) -> Tracer:
        dtype, values = as_floats(*args)
        z, shapes, scale, valid = self.standardized(values)
        low, high = self.support(*shapes)
        inside = np.isfinite(z)
        if low is not LINE[0]:
            inside = inside & (z > low if self.is_open else z >= low)
        if high is not LINE[1]:
            inside = inside & (z <= high)
        if self.is_discrete:
            inside = inside & (z == np.floor(z))
        z = self.kept_inside(z, inside, low, high)
        log = self.log_density(z, *shapes)
        log = log if self.is_discrete else log - np.log(scale)
        result = (log_at_edges if is_log else exp_at_edges)(log, self.powers(z, *shapes))
        return where(valid, where(inside, result, -np.inf if is_log else 0), np.nan).astype(dtype)

    def tail(self, name: str, formula: Formula, *args: Any) -> Tracer:
        dtype, values = as_floats(*args)
        z, shapes, _, valid = self.standardized(values)
        low, high = self.support(*shapes)
        z = np.floor(z) if self.is_discrete else z
        below, above = z < low if self.is_discrete else z <= low, z >= high
        result = formula(self.kept_inside(z, ~below & ~above & valid, low, high), *shapes)
        limits = (-np.inf, 0) if name.startswith("log") else (0, 1)
        first, last = limits if name.endswith("cdf") else limits[::-1]
        return where(valid, where(below, first, where(above, last, result)), np.nan).astype(dtype)


def univariate(
    name: str,
    shapes: dict[str, Domain],
    log_density: Formula,
    *,
    is_discrete: bool = False,
    support: tuple[float, float] | Formula = LINE,
    powers: Formula = lambda *_: (),
    is_open: bool = False,
    agree: Formula | None = None,
    **tails: Formula,
) -> Distribution:
    """One entry of a table. See `Law`, and `_all_tails`."""
    law = Law(
        shapes, log_density, is_discrete, support if callable(support) else lambda *_: support, powers, is_open, agree
    )
    density = "pmf" if is_discrete else "pdf"
    methods: dict[str, Formula] = {f"log{density}": partial(law.density, True), density: partial(law.density, False)}
    methods |= {key: partial(law.tail, key, formula) for key, formula in sorted(_all_tails(tails).items())}
    parameters = dict.fromkeys(shapes, REQUIRED) | ({"loc": 0} if is_discrete else {"loc": 0, "scale": 1})
    return Distribution(name, parameters, methods, "k" if is_discrete else "x")
