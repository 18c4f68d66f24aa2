import itertools
import random

import pytest

from tracegrad.ir.dtypes import INT64
from tracegrad.loops import index as ix
from tracegrad.loops.scalars import Buffer

I, J, K = (ix.Var(depth, extent) for depth, extent in enumerate((3, 4, 6)))  # noqa: E741
i, j, k = map(ix.of, (I, J, K))
n = ix.of(ix.Size(Buffer(INT64, ())))


def value(x, env):
    def atom(a):
        if isinstance(a, ix.Quotient | ix.Remainder):
            return divmod(value(a.dividend, env), value(a.divisor, env))[isinstance(a, ix.Remainder)]
        return env[a]

    return sum(c * ix.product(map(atom, monomial)) for monomial, c in ix.terms(x).items())


def formula(rng, depth):
    """A function that does the same arithmetic on indices and on ints."""
    if depth == 0:
        position = rng.randrange(3)
        return lambda *variables: variables[position]
    f, g, c, d = formula(rng, depth - 1), formula(rng, depth - 1), rng.randint(-12, 12), rng.choice([1, 2, 3, 4, 6, 24])
    return rng.choice(
        [
            lambda *v: f(*v) * c + g(*v),
            lambda *v: c - f(*v),
            lambda *v: (f(*v) * d + g(*v) + c) // d,
            lambda *v: f(*v) % d,
            lambda *v: ix.ravel([f(*v) // d, f(*v) % d], [100, d]),
        ]
    )


@pytest.mark.parametrize("seed", range(60))
def test_simplification_keeps_values_and_bounds_hold(seed):
    f = formula(random.Random(seed), depth=3)
    symbolic = f(i, j, k)
    low, high = ix.bounds(symbolic)
    for point in itertools.product(range(3), range(4), range(6)):
        assert low <= value(symbolic, dict(zip((I, J, K), point, strict=True))) == f(*point) <= high


@pytest.mark.parametrize("shape", [(72,), (12, 6), (8, 9), (2, 1, 4, 9), (3, 2, 2, 2, 3)])
def test_reshapes_cancel(shape):
    offset = ix.ravel([i, j, k], [3, 4, 6])
    assert ix.ravel(ix.unravel(offset, shape), shape) == offset


def test_splitting_an_axis_needs_no_division():
    assert ix.unravel(ix.ravel([i, j, k], [3, 4, 6]), [12, 6]) == (4 * i + j, k)


def test_run_time_sizes():
    column = ix.of(ix.Var(1, n))
    assert ix.divide(i * n + column, n) == (i, column)
    assert ix.within(n - 1 - column, n)
    assert not ix.within(column + 1, n)
    assert (ix.gcd(6 * n * n, 4 * n), ix.gcd(n, 4), ix.exact_quotient(6 * n, 4)) == (2 * n, 1, None)


def test_factors_are_in_an_order_that_no_address_decides():
    sizes = [ix.Size(Buffer(INT64, ())) for _ in range(12)]
    (monomial,) = ix.product(map(ix.of, reversed(sizes))).terms
    assert list(monomial) == sizes


@pytest.mark.parametrize("x", [i + j, 5 - k, 2 * k - i, (i + k) // 2, (j + k) % 4 + 1])
def test_within_agrees_with_trying_every_point(x):
    points = itertools.product(range(3), range(4), range(6))
    values = [value(x, dict(zip((I, J, K), point, strict=True))) for point in points]
    assert [ix.within(x, extent) for extent in range(12)] == [0 <= min(values) <= max(values) < m for m in range(12)]
