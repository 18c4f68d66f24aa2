"""The normal quantile function and the inverse error functions, by Wichura's algorithm AS 241 (1988)."""

from __future__ import annotations

import math

from tracegrad.loops.llvm import Reg
from tracegrad.loops.math import logarithm
from tracegrad.loops.math.floats import absolute, copysign, mad, polynomial, select, sqrt

# Numerators and denominators, from degree 0.
_CENTRE = {
    32: ((3.3871327179, 50.434271938, 159.29113202, 59.109374720), (1.0, 17.895169469, 78.757757664, 67.187563600)),
    64: (
        (
            3.3871328727963665,
            133.14166789178438,
            1971.5909503065513,
            13731.69376550946,
            45921.95393154987,
            67265.7709270087,
            33430.57558358813,
            2509.0809287301227,
        ),
        (
            1.0,
            42.31333070160091,
            687.1870074920579,
            5394.196021424751,
            21213.794301586597,
            39307.89580009271,
            28729.085735721943,
            5226.495278852854,
        ),
    ),
}
_TAIL = {
    32: ((1.4234372777, 2.7568153900, 1.3067284816, 0.17023821103), (1.0, 0.73700164250, 0.12021132975)),
    64: (
        (
            1.4234371107496835,
            4.630337846156546,
            5.769497221460691,
            3.6478483247632045,
            1.2704582524523684,
            0.2417807251774506,
            0.022723844989269184,
            0.0007745450142783414,
        ),
        (
            1.0,
            2.053191626637759,
            1.6763848301838038,
            0.6897673349851,
            0.14810397642748008,
            0.015198666563616457,
            0.0005475938084995345,
            1.0507500716444169e-09,
        ),
    ),
}
_FAR_TAIL = {
    32: ((6.6579051150, 3.0812263860, 0.42868294337, 0.017337203997), (1.0, 0.24197894225, 0.012258202635)),
    64: (
        (
            6.657904643501103,
            5.463784911164114,
            1.7848265399172913,
            0.29656057182850487,
            0.026532189526576124,
            0.0012426609473880784,
            2.7115555687434876e-05,
            2.0103343992922881e-07,
        ),
        (
            1.0,
            0.599832206555888,
            0.1369298809227358,
            0.014875361290850615,
            0.0007868691311456133,
            1.8463183175100548e-05,
            1.421511758316446e-07,
            2.0442631033899397e-15,
        ),
    ),
}


def _distance(central: Reg, log_tail: Reg, unit: float) -> Reg:
    """How far from 0 a normal tail starts, times `unit`. `central` is `unit` times the mass between the two."""
    fn, bits = central.fn, central.ty.bits
    q, r = central if unit == 1 else central * (1 / unit), sqrt(-log_tail)
    centre = [polynomial(mad(q, -q, 0.425**2), part) for part in _CENTRE[bits]]
    tail = [
        polynomial(r - 1.6, [c * factor for c in part]) for part, factor in zip(_TAIL[bits], (unit, 1), strict=True)
    ]
    is_central = q <= 0.425
    ratio = select(is_central, central * centre[0], tail[0]) / select(is_central, centre[1], tail[1])
    distance = fn.variable(q.ty, ratio)
    with fn.when((r > 5).any(), unlikely=True):
        numerator, denominator = (polynomial(r - 5, part) for part in _FAR_TAIL[bits])
        distance.set(select(r == math.inf, r, select(r > 5, numerator / denominator * unit, distance.get())))
    return distance.get()


def ndtri(p: Reg) -> Reg:
    tail = p.fn.minimum(1 - p, p)
    return copysign(_distance(0.5 - tail, logarithm.log(tail), 1), p - 0.5)


def _inverse_error(central: Reg, tails: Reg) -> Reg:
    """Both masses count two sides. Halving them would round subnormals."""
    return _distance(central, logarithm.log(tails) - math.log(2), 2) * math.sqrt(1 / 8)


def erfinv(y: Reg) -> Reg:
    return copysign(_inverse_error(absolute(y), 1 - absolute(y)), y)


def erfcinv(y: Reg) -> Reg:
    return copysign(_inverse_error(absolute(1 - y), y.fn.minimum(2 - y, y)), 1 - y)
