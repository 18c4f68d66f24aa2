"""Gauss's rule for a tail of the gamma density. Its time does not depend on the arguments."""

from __future__ import annotations

from tracegrad.loops.llvm import Reg
from tracegrad.loops.math import exponential
from tracegrad.loops.math.coefficients import EXPM1
from tracegrad.loops.math.floats import mad, polynomial, power_of_two, select
from tracegrad.loops.math.gamma import whole_power
from tracegrad.loops.math.rare import replace_where
from tracegrad.ops.special.incomplete import gauss_rule


def _exp_beyond_tangent(s: Reg) -> Reg:
    """exp(s) - 1 - s, for |s| < 80."""
    n, r = exponential.reduce(s)
    curve, power = r * r * polynomial(r, EXPM1[s.ty.bits]), power_of_two(n)
    return mad(power, curve, select(n == 0, 0, mad(power, r, power - 1 - s)))


def gamma_integral(a: Reg, x: Reg, end: Reg, offset: Reg, order: Reg) -> Reg:
    """The integral of (offset + s) ** order * exp(a s - x expm1(s)), from 0 to `end`."""
    fn, element = x.fn, x.ty.scalar
    nodes, weights = gauss_rule(element.bits)
    name = f"math.gauss{element.bits}"
    fn.module.table(name, element, [*nodes, *weights])
    total, gap = fn.variable(x.ty, 0), a - x
    with fn.loop(0, len(nodes)) as i:
        node, weight = (fn.load(element, fn.symbol(name).offset(at, element)) for at in (i, i + len(nodes)))
        s = end * node
        height = exponential.exp(mad(-x, _exp_beyond_tangent(s), gap * s))
        height = replace_where(order > 0, lambda: height * whole_power(offset + s, order), height)
        total.set(mad(height, weight, total.get()))
    return total.get() * end
