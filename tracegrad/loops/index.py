"""Integer expressions for addresses and extents: polynomials over loop variables and run-time sizes.

A constant is a plain `int`, so fixed shapes cost next to nothing. `//` and `%` use the ranges of the variables to
cancel, which is what lets a reshape fold into its consumer's addressing.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

Integer: TypeAlias = "int | Index"
# A product of atoms, in an order that depends only on which they are.
Monomial: TypeAlias = tuple["Atom", ...]
# What a run-time size is taken to be where a heuristic needs a number.
_TYPICAL_SIZE = 1 << 16


class Var(NamedTuple):
    """The variable of the loop at `depth`. Loops of equal depth and extent share one, and so their expressions."""

    depth: int
    extent: Integer


@dataclass(frozen=True)
class Size:
    """A run-time size, held in a buffer of one int64."""

    buffer: Any


@dataclass(frozen=True)
class Data:
    """An index that the program computes: an int64 scalar expression, below `extent`."""

    scalar: Any
    extent: Integer


@dataclass(frozen=True)
class Quotient:
    dividend: Integer
    divisor: Integer


@dataclass(frozen=True)
class Remainder:
    dividend: Integer
    divisor: Integer


Atom: TypeAlias = Var | Size | Data | Quotient | Remainder


class Index:
    """A sum of monomials with integer coefficients, at least one of which is not constant."""

    __slots__ = ("_hash", "terms", "variables")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))
        self.variables: frozenset[Var] = frozenset().union(*(atom_variables(a) for m in terms for a in m))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self._hash == other._hash and self.terms == other.terms

    def __add__(self, other: Integer) -> Integer:
        if isinstance(other, int) and other == 0:
            return self
        return _collect([*self.terms.items(), *terms(other).items()])

    def __mul__(self, other: Integer) -> Integer:
        if isinstance(other, int):
            return self if other == 1 else _collect((m, c * other) for m, c in self.terms.items())
        pairs = ((m + n, c * d) for m, c in self.terms.items() for n, d in other.terms.items())
        return _collect((tuple(sorted(monomial, key=hash)), c) for monomial, c in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Integer:
        return self * -1

    def __sub__(self, other: Integer) -> Integer:
        return self + -other

    def __rsub__(self, other: Integer) -> Integer:
        return -self + other

    def __floordiv__(self, divisor: Integer) -> Integer:
        return divide(self, divisor)[0]

    def __mod__(self, divisor: Integer) -> Integer:
        return divide(self, divisor)[1]

    def __rfloordiv__(self, dividend: int) -> Integer:
        return divide(dividend, self)[0]

    def __rmod__(self, dividend: int) -> Integer:
        return divide(dividend, self)[1]


def of(atom: Atom) -> Index:
    return Index({(atom,): 1})


def terms(x: Integer) -> dict[Monomial, int]:
    return x.terms if isinstance(x, Index) else {(): x}


def _collect(pairs: Iterable[tuple[Monomial, int]]) -> Integer:
    total: dict[Monomial, int] = {}
    for monomial, coefficient in pairs:
        total[monomial] = total.get(monomial, 0) + coefficient
    total = {monomial: coefficient for monomial, coefficient in total.items() if coefficient}
    return Index(total) if any(total) else total.get((), 0)


def product(factors: Iterable[Integer]) -> Integer:
    result: Integer = 1
    for factor in factors:
        result = result * factor
    return result


def atom_variables(atom: Atom) -> frozenset[Var]:
    if isinstance(atom, Var):
        return frozenset((atom,))
    if isinstance(atom, Size):
        return frozenset()
    return atom.scalar.variables if isinstance(atom, Data) else variables(atom.dividend)


def variables(x: Integer) -> frozenset[Var]:
    return x.variables if isinstance(x, Index) else frozenset()


def atoms(x: Integer) -> Iterator[Atom]:
    """Every atom, those inside quotients and remainders too."""
    for monomial in terms(x):
        for atom in monomial:
            yield atom
            if isinstance(atom, Quotient | Remainder):
                yield from atoms(atom.dividend)
                yield from atoms(atom.divisor)


def is_affine(x: Integer) -> bool:
    return all(isinstance(atom, Var | Size) for atom in atoms(x))


def coefficient(x: Integer, var: Var) -> Integer:
    """What multiplies `var`, leaving aside where it is hidden inside another atom."""
    return _collect((tuple(a for a in m if a != var), c) for m, c in terms(x).items() if var in m)


def stride(x: Integer, var: Var) -> Integer | None:
    """How far `x` moves with each step of `var`, or None if that varies."""
    if var not in variables(x):
        return 0
    hidden = any(not isinstance(a, Var) and var in atom_variables(a) for monomial in terms(x) for a in monomial)
    return None if hidden else coefficient(x, var)


def _atom_range(atom: Atom) -> tuple[Integer, Integer] | None:
    if isinstance(atom, Size):
        return of(atom), of(atom)
    if isinstance(atom, Quotient):
        ends = bounds(atom.dividend)
        if ends and isinstance(ends[0], int) and isinstance(ends[1], int) and isinstance(atom.divisor, int):
            return ends[0] // atom.divisor, ends[1] // atom.divisor
        return None
    return 0, (atom.divisor if isinstance(atom, Remainder) else atom.extent) - 1


def bounds(x: Integer) -> tuple[Integer, Integer] | None:
    """The least and the greatest value in terms of sizes alone, if they can be told."""
    least: Integer = 0
    greatest: Integer = 0
    for monomial, factor in terms(x).items():
        low: Integer = factor
        high: Integer = factor
        for atom in monomial:  # all but one are sizes, which are not negative
            ends = _atom_range(atom)
            if ends is None:
                return None
            low, high = low * ends[factor < 0], high * ends[factor > 0]
        least, greatest = least + low, greatest + high
    return least, greatest


def never_negative(x: Integer) -> bool:
    ends = bounds(x)
    return ends is not None and all(c >= 0 for c in terms(ends[0]).values())


def within(x: Integer, extent: Integer) -> bool:
    return never_negative(x) and never_negative(extent - 1 - x)


def _split_multiples(x: Integer, divisor: Integer) -> tuple[Integer, Integer]:
    """`(q, r)` with `x == q * divisor + r`, where `q` takes the terms that the monomial `divisor` goes into."""
    if isinstance(x, int) and isinstance(divisor, int):
        return divmod(x, divisor)
    ((factors, scale),) = terms(divisor).items()
    multiples: list[tuple[Monomial, int]] = []
    rest: list[tuple[Monomial, int]] = []
    for monomial, c in terms(x).items():
        left = Counter(monomial)
        left.subtract(factors)
        if c % scale == 0 and min(left.values(), default=0) >= 0:
            multiples.append((tuple(left.elements()), c // scale))
        elif not monomial and not factors:
            multiples.append(((), c // scale))
            rest.append(((), c % scale))
        else:
            rest.append((monomial, c))
    return _collect(multiples), _collect(rest)


def divide(x: Integer, divisor: Integer) -> tuple[Integer, Integer]:
    """Floor division and remainder. The divisor is a product of extents."""
    whole, rest = _split_multiples(x, divisor)
    if rest == 0 or within(rest, divisor):
        return whole, rest
    return whole + of(Quotient(rest, divisor)), of(Remainder(rest, divisor))


def exact_quotient(x: Integer, divisor: Integer) -> Integer | None:
    if divisor == 0:
        return None
    whole, rest = _split_multiples(x, divisor)
    return whole if rest == 0 else None


def divides(divisor: Integer, x: Integer) -> bool:
    return exact_quotient(x, divisor) is not None


def gcd(a: Integer, b: Integer) -> Integer:
    """Of two products of extents."""
    if isinstance(a, int) and isinstance(b, int):
        return math.gcd(a, b)
    ((m, c),), ((n, d),) = terms(a).items(), terms(b).items()
    return _collect([(tuple((Counter(m) & Counter(n)).elements()), math.gcd(c, d))])


def estimate(x: Integer) -> int:
    """A number for heuristics."""
    return x if isinstance(x, int) else sum(c * _TYPICAL_SIZE ** len(m) for m, c in x.terms.items())


def ravel(position: Sequence[Integer], shape: Sequence[Integer]) -> Integer:
    """The offset of an element in a contiguous array."""
    offset: Integer = 0
    for index, extent in zip(position, shape, strict=True):
        offset = _recombine(offset * extent + index)
    return offset


def _recombine(x: Integer) -> Integer:
    """Turns `d * (y // d) + y % d` back into `y`."""
    for monomial, c in terms(x).items():
        if len(monomial) == 1 and isinstance(monomial[0], Remainder):
            y, d = monomial[0].dividend, monomial[0].divisor
            quotient = of(Quotient(y, d)) * d * c
            if terms(quotient).items() <= terms(x).items():
                return _recombine(x - quotient + (y - of(monomial[0])) * c)
    return x


def unravel(offset: Integer, shape: Sequence[Integer]) -> tuple[Integer, ...]:
    """The position of the element at `offset`, in an array that is not empty."""
    position: list[Integer] = [0] * len(shape)
    axes = [axis for axis, extent in enumerate(shape) if extent != 1]
    for axis in reversed(axes[1:]):
        offset, position[axis] = divide(offset, shape[axis])
    if axes:
        position[axes[0]] = offset
    return tuple(position)
