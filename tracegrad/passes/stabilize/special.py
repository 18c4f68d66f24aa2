"""Rules for special functions whose logarithm or complement has a function of its own."""

from __future__ import annotations

import math

from tracegrad import ops
from tracegrad.ops import Expr, special
from tracegrad.passes.stabilize.differences import DIFFERENCES, SUMS
from tracegrad.passes.stabilize.logarithms import OF_SUM
from tracegrad.passes.stabilize.reading import Part, Seen, negated

_PAIRS = [(special.erf, special.erfc), (special.gammainc, special.gammaincc), (special.betainc, special.betaincc)]
_COMPLEMENTS: dict[object, ops.Primitive] = {one: other for pair in _PAIRS for one, other in (pair, pair[::-1])}

# A sum with one of these may be rewritten, in a graph that has no logarithm.
SUBJECTS = frozenset({special.ndtr, *_COMPLEMENTS.values()})


@OF_SUM.add
def log_of_special(parts: list[Part]) -> Expr | None:
    """log(ndtr(x)) -> log_ndtr(x), and likewise for erfc, gamma and abs(gamma)"""
    if len(parts) != 1 or parts[0].inverse:
        return None
    seen = parts[0].seen
    if seen.op is special.ndtr or seen.op is special.erfc:
        return (special.log_ndtr if seen.op is special.ndtr else special.log_erfc)(seen.operands[0].build()) + 0
    inner = seen.operands[0] if seen.op is ops.absolute else seen
    if inner.op is not special.gamma:
        return None
    x = inner.operands[0].build()
    sign = special.gammasgn(x)
    return special.gammaln(x) + ops.select((sign if inner is seen else abs(sign)) > 0, 0, x.full_like(math.nan))


@DIFFERENCES.add
def one_minus_special(x: Seen, y: Seen) -> Expr | None:
    """1 - erf(x) -> erfc(x), 1 - ndtr(x) -> ndtr(-x), and likewise for the incomplete gamma and beta functions"""
    if x.number != 1 or y.op not in SUBJECTS:
        return None
    operands = [operand.build() for operand in y.operands]
    return special.ndtr(negated(*operands)) if y.op is special.ndtr else _COMPLEMENTS[y.op](*operands) + 0


@SUMS.add
def one_plus_erf(x: Seen, y: Part) -> Expr | None:
    """1 + erf(x) -> erfc(-x)"""
    is_match = x.op is special.erf and y.seen.number == 1 and not y.inverse
    return special.erfc(negated(x.operands[0].build())) if is_match else None
