"""Integer expressions for addresses and extents: polynomials over loop variables and run-time sizes.

A constant is a plain `int`, so fixed shapes cost next to nothing. `//` and `%` use the ranges of the variables to
cancel, which is what lets a reshape fold into its consumer's addressing.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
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
_ONLY_VARIABLES = frozenset({Var})


class Index:
    """A sum of monomials with integer coefficients, at least one of which is not constant."""

    __slots__ = ("_hash", "others", "terms", "variables")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))
        self.variables: frozenset[Any] = frozenset().union(*terms)
        # The atoms that are not variables, those inside quotients and remainders too. Most indices have none.
        self.others: tuple[Atom, ...] = ()
        if not _ONLY_VARIABLES.issuperset(map(type, self.variables)):
            self.others = tuple(_other_atoms(terms))
            self.variables = frozenset().union(*map(atom_variables, self.variables))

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
            return self if other == 1 else other and Index({m: c * other for m, c in self.terms.items()})
        pairs = ((m + n, c * d) for m, c in self.terms.items() for n, d in other.terms.items())
        return _collect((tuple(sorted(monomial, key=_rank)), c) for monomial, c in pairs)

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


# Making indices, and reading their terms


def _rank(atom: Atom) -> tuple[bool, int]:
    """Sizes go by age. Their hashes are addresses, by which each process would write different code."""
    return (True, atom.buffer.serial) if isinstance(atom, Size) else (False, hash(atom))


def of(atom: Atom) -> Index:
    return Index({(atom,): 1})


def terms(x: Integer) -> dict[Monomial, int]:
    return x.terms if isinstance(x, Index) else {(): x}


def _collect(pairs: Iterable[tuple[Monomial, int]]) -> Integer:
    total: dict[Monomial, int] = {}
    for monomial, coefficient in pairs:
        total[monomial] = total.get(monomial, 0) + coefficient
    if 0 in total.values():
        total = {monomial: coefficient for monomial, coefficient in total.items() if coefficient}
    return Index(total) if any(total) else total.get((), 0)


def product(factors: Iterable[Integer]) -> Integer:
    return math.prod(factors)


def atom_variables(atom: Atom) -> frozenset[Var]:
    if isinstance(atom, Var):
        return frozenset((atom,))
    if isinstance(atom, Size):
        return frozenset()
    return atom.scalar.variables if isinstance(atom, Data) else variables(atom.dividend)


def variables(x: Integer) -> frozenset[Var]:
    return x.variables if isinstance(x, Index) else frozenset()


def _other_atoms(monomials: Iterable[Monomial]) -> Iterator[Atom]:
    for atom in chain.from_iterable(monomials):
        if not isinstance(atom, Var):
            yield atom
        if isinstance(atom, Quotient | Remainder):
            yield from (*other_atoms(atom.dividend), *other_atoms(atom.divisor))


def other_atoms(x: Integer) -> tuple[Atom, ...]:
    return x.others if isinstance(x, Index) else ()


def is_affine(x: Integer) -> bool:
    """Whether it has no quotient, remainder or computed index."""
    return not (others := other_atoms(x)) or all(isinstance(atom, Size) for atom in others)


def coefficient(x: Integer, var: Var) -> Integer:
    """What multiplies `var`, leaving aside where it is hidden inside another atom."""
    if not other_atoms(x):
        return terms(x).get((var,), 0)
    return _collect((tuple(a for a in m if a != var), c) for m, c in terms(x).items() if var in m)


def stride(x: Integer, var: Var) -> Integer | None:
    """How far `x` moves with each step of `var`, or None if that varies."""
    if not isinstance(x, Index) or var not in x.variables:
        return 0
    return None if x.others and any(var in atom_variables(atom) for atom in x.others) else coefficient(x, var)


# Ranges


def _atom_range(atom: Atom) -> tuple[Integer, Integer] | None:
    if isinstance(atom, Var):
        return 0, atom.extent - 1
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
    return ends is not None and min(terms(ends[0]).values()) >= 0


def within(x: Integer, extent: Integer) -> bool:
    """Whether `x` is known to lie in `range(extent)`."""
    if isinstance(extent, Index):  # whose atoms may cancel those of `x`
        return never_negative(x) and never_negative(extent - 1 - x)
    ends = bounds(x)
    return ends is not None and min(*terms(ends[0]).values(), *terms(extent - 1 - ends[1]).values()) >= 0


def narrowed(x: Integer, edges: Sequence[Integer]) -> Integer:
    """An index that takes the values of `x` where none of the `edges` is negative, and perhaps more.

    Each variable that an edge bounds by a fixed number gives way to one of a smaller extent.
    """
    for var in variables(x):
        lows = [-rest for edge in edges if isinstance(rest := edge - of(var), int)]
        highs = [rest for edge in edges if variables(edge) == {var} and not variables(rest := edge + of(var))]
        low, high = max([0, *lows]), min(highs, key=estimate, default=var.extent - 1)
        x = x + coefficient(x, var) * (low + of(Var(var.depth, high - low + 1)) - of(var))
    return x


# Division


def _split_multiples(x: Integer, divisor: Integer) -> tuple[Integer, Integer]:
    """`(q, r)` with `x == q * divisor + r`, where `q` takes the terms that the monomial `divisor` goes into."""
    if isinstance(x, int) and isinstance(divisor, int):
        return divmod(x, divisor)
    ((factors, scale),) = terms(divisor).items()
    multiples: list[tuple[Monomial, int]] = []
    rest: list[tuple[Monomial, int]] = []
    for monomial, c in terms(x).items():
        if c % scale == 0 and (left := _without_factors(monomial, factors)) is not None:
            multiples.append((left, c // scale))
        elif not monomial and not factors:
            multiples.append(((), c // scale))
            rest.append(((), c % scale))
        else:
            rest.append((monomial, c))
    return _collect(multiples), _collect(rest)


def _without_factors(monomial: Monomial, factors: Monomial) -> Monomial | None:
    left = list(monomial)
    for factor in factors:
        if factor not in left:
            return None
        left.remove(factor)
    return tuple(left)


def divide(x: Integer, divisor: Integer) -> tuple[Integer, Integer]:
    """Floor division and remainder. The divisor is a product of extents."""
    if divisor == 1:
        return x, 0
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


# Positions in arrays


def ravel(position: Sequence[Integer], shape: Sequence[Integer]) -> Integer:
    """The offset of an element in a contiguous array."""
    if len(position) < 2:
        return _recombine(position[0]) if position else 0
    if not any(map(other_atoms, (*position, *shape))):
        steps = [*accumulate(reversed(shape), operator.mul, initial=1)][-2::-1]
        return _collect([(m, c * step) for x, step in zip(position, steps, strict=True) for m, c in terms(x).items()])
    offset: Integer = 0
    for index, extent in zip(position, shape, strict=True):
        offset = _recombine(offset * extent + index)
    return offset


def _recombine(x: Integer) -> Integer:
    """Turns `d * (y // d) + y % d` back into `y`."""
    for monomial, c in terms(x).items() if other_atoms(x) else ():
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
