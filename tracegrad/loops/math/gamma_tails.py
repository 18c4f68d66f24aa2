"""The tails of the gamma density: by Gauss's rule, or by a series or a continued fraction where those are short."""

from __future__ import annotations

from functools import partial

from tracegrad.loops.llvm import Reg
from tracegrad.loops.math import exponential
from tracegrad.loops.math.coefficients import EXPM1
from tracegrad.loops.math.floats import absolute, format_of, mad, polynomial, power_of_two, select
from tracegrad.loops.math.gamma import whole_power
from tracegrad.loops.math.rare import replace_where
from tracegrad.ops.special.incomplete_gamma import GAMMA_NODES, gauss_rule

_QUICK_SHAPES = 200  # the iterations take about 10 sqrt(a) steps


def _exp_beyond_tangent(s: Reg) -> Reg:
    """exp(s) - 1 - s, for |s| < 80."""
    n, r = exponential.reduce(s)
    curve, power = r * r * polynomial(r, EXPM1[s.ty.bits]), power_of_two(n)
    return mad(power, curve, select(n == 0, 0, mad(power, r, power - 1 - s)))


def _by_quadrature(a: Reg, x: Reg, end: Reg, offset: Reg, order: Reg) -> Reg:
    fn, element = x.fn, x.ty.scalar
    nodes, weights = gauss_rule(GAMMA_NODES[element.bits])
    name = f"math.gauss{element.bits}"
    fn.module.table(name, element, [*nodes, *weights])
    total, gap = fn.variable(x.ty, 0), a - x
    with fn.loop(0, len(nodes)) as i:
        node, weight = (fn.load(element, fn.symbol(name).offset(at, element)) for at in (i, i + len(nodes)))
        s = end * node
        height = exponential.exp(mad(-x, _exp_beyond_tangent(s), gap * s))
        height = replace_where(order > 0, partial(_times_power, height, offset + s, order), height)
        total.set(mad(height, weight, total.get()))
    return total.get() * end


def _times_power(height: Reg, base: Reg, order: Reg) -> Reg:
    return replace_where(order > 1, lambda: whole_power(base, order), base) * height


def _negligible(x: Reg) -> float:
    return 2.0 ** -(format_of(x).fraction_bits + 3)


def _by_series(a: Reg, x: Reg, wanted: Reg) -> Reg:
    """The sum over k of x**k / (a (a + 1) ... (a + k)), for x < a."""
    fn = x.fn
    term, total, k = fn.variable(x.ty, 1), fn.variable(x.ty, 0), fn.variable(x.ty.scalar, 0)
    with fn.forever() as loop:
        first, second = a + (k.get() + 1), a + (k.get() + 2)
        shared = term.get() * (x / (first * second))  # one division serves two terms
        total.set(mad(shared, second + x, total.get()))
        going = wanted & (shared * x > total.get() * _negligible(x))
        term.set(select(going, shared * x, 0))
        k.set(k.get() + 2)
        loop.leave_if(~going.any())
    return (1 + total.get()) / a


def _by_fraction(a: Reg, x: Reg, wanted: Reg) -> Reg:
    """Legendre's continued fraction, for x >= max(a, 1), as the sum of the differences of its convergents."""
    fn, gap = x.fn, x - a
    first = 1 / (gap + 1)
    # `ratio` is that of the last two denominators, and `change` the last difference.
    ratio, change, rest = fn.variable(x.ty, first), fn.variable(x.ty, first), fn.variable(x.ty, 0)
    step = fn.variable(x.ty.scalar, 1)
    with fn.forever() as loop:
        k = step.get()
        lead, following = k * (k - a) * ratio.get(), (k + 1) * ((k + 1) - a)
        denominator = (gap + (2 * k + 1)) - lead
        second = mad(gap + (2 * k + 3), denominator, -following)
        inverse = 1 / (denominator * second)  # one division serves two steps
        earlier = change.get() * lead * (inverse * second)
        later = earlier * following * (inverse * denominator)
        rest.set(rest.get() + (earlier + later))
        going = wanted & (absolute(later) > first * _negligible(x))
        ratio.set(denominator * (inverse * denominator))
        change.set(select(going, later, 0))
        step.set(k + 2)
        loop.leave_if(~going.any())
    return first + rest.get()


def gamma_integral(a: Reg, x: Reg, end: Reg, offset: Reg, order: Reg) -> Reg:
    """The integral of (offset + s) ** order * exp(a s - x expm1(s)), from 0 to an `end` where it has died away."""
    is_quick = (order == 0) & (a > 0) & (a < _QUICK_SHAPES) & (x >= 1) & (x < 100 * _QUICK_SHAPES)
    is_lower, is_upper = is_quick & (x < a), is_quick & (x >= a)
    value = replace_where(is_lower, lambda: -_by_series(a, x, is_lower), x)
    value = replace_where(is_upper, lambda: _by_fraction(a, x, is_upper), value)
    return replace_where(~is_quick, lambda: _by_quadrature(a, x, end, offset, order), value)
