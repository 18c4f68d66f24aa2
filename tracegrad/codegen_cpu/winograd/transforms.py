"""The linear maps between tiles and their 36 factors, a vector of channels at a time.

A tile and a filter are polynomials. Both are evaluated at six points, multiplied there, and interpolated (Toom-Cook).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tracegrad.codegen_cpu.gemm.geometry import Geometry
from tracegrad.loops.llvm import BOOL, I64, PTR, Module, Reg

SIDE, TILE, WINDOW = 6, 4, 3
FACTORS, TAPS = SIDE * SIDE, WINDOW * WINDOW
# The sixth is infinity. Opposite points share their arithmetic, and these round several times less than 1 and 2.
_POINTS = np.array([0, 0.625, -0.625, 1.5, -1.5])
_PAIRS = (1, 3)
_OTHERS = [np.delete(_POINTS, i) for i in range(len(_POINTS))]


def _evaluation(terms: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_OF_IMAGE = np.array([*([*np.poly(roots)[::-1], 0] for roots in _OTHERS), np.poly(_POINTS)[::-1]])
_OF_OUTPUT = _evaluation(TILE)
_OF_FILTER = _evaluation(WINDOW) / np.array([*np.prod(_POINTS[:, None] - _OTHERS, axis=1), 1])[:, None]


def _weighted(weights: np.ndarray, vectors: Sequence[Reg]) -> Reg:
    terms = sorted(((float(w), x) for w, x in zip(weights, vectors, strict=True) if w), key=lambda term: term[0] != 1)
    (weight, total), *rest = terms
    total = total if weight == 1 else total * weight
    for weight, x in rest:
        total = total + x if weight == 1 else x.fn.intrinsic("fmuladd", x, weight, total)
    return total


def _to_factors(matrix: np.ndarray, x: Sequence[Reg]) -> list[Reg]:
    factors = [_weighted(matrix[0], x)]
    for row in _PAIRS:
        even, odd = (_weighted(matrix[row, parity::2], x[parity::2]) for parity in (0, 1))
        factors += [even + odd, even - odd]
    return [*factors, _weighted(matrix[-1], x)]


def _from_factors(matrix: np.ndarray, x: Sequence[Reg]) -> list[Reg]:
    """By the transpose of `matrix`."""
    pairs = [[x[row] + x[row + 1] for row in _PAIRS], [x[row] - x[row + 1] for row in _PAIRS]]
    return [_weighted(column[[0, *_PAIRS, -1]], [x[0], *pairs[i % 2], x[-1]]) for i, column in enumerate(matrix.T)]


class Transform(NamedTuple):
    """`i1 name(ptr sources, i64 source_shift, ptr targets, i64 target_shift, i64 channels)`

    The two tables have the address of each element of a square, row by row, less a shift in elements. A transform from
    factors says whether any result is not finite.
    """

    name: str
    matrix: np.ndarray
    apply: Callable[[np.ndarray, Sequence[Reg]], list[Reg]]

    def __call__(self, sources: Reg, source_shift: Reg | int, targets: Reg, target_shift: Reg | int, count: Reg) -> Reg:
        fn = sources.fn
        return fn.call(
            self.name, BOOL, sources, fn.coerce(source_shift, I64), targets, fn.coerce(target_shift, I64), count
        )

    def define(self, module: Module, geometry: Geometry) -> None:
        vector, lanes, is_checked = geometry.vector, geometry.lanes, self.apply is _from_factors
        old, new = self.matrix.shape if is_checked else self.matrix.shape[::-1]
        with module.function(self.name, BOOL, (PTR, I64, PTR, I64, I64), export=True) as fn:
            sources, source_shift, targets, target_shift, count = fn.args
            halfway, zeros = fn.stack(vector, new * old), fn.variable(vector, 0)

            def element(table: Reg, number: int, shift: Reg) -> Reg:
                return fn.load(PTR, table.offset(number, PTR)).offset(shift, geometry.element)

            with fn.loop(0, count, lanes, runs=True, opaque=True) as start:
                first = fn.minimum(start, count - lanes)  # the last vector overlaps the one before
                read_at, write_at = source_shift + first, target_shift + first
                with fn.loop(0, old, opaque=True) as column:
                    table, between = sources.offset(column, PTR), halfway.offset(column * lanes, vector)
                    given = [fn.load(vector, element(table, i * old, read_at)) for i in range(old)]
                    for i, x in enumerate(self.apply(self.matrix, given)):
                        fn.store(x, between.offset(i * old * lanes, vector))
                with fn.loop(0, new, opaque=True) as row:
                    table, between = targets.offset(row * new, PTR), halfway.offset(row * (old * lanes), vector)
                    given = [fn.load(vector, between.offset(j * lanes, vector)) for j in range(old)]
                    results = self.apply(self.matrix, given)
                    for j, x in enumerate(results):
                        fn.store(x, element(table, j, write_at))
                    if is_checked:
                        zeros.set(fn.intrinsic("fmuladd", sum(results[1:], results[0]), 0, zeros.get()))
            fn.ret((zeros.get() != 0).any())


IMAGE_TO_FACTORS = Transform("image_to_factors", _OF_IMAGE, _to_factors)
FILTER_TO_FACTORS = Transform("filter_to_factors", _OF_FILTER, _to_factors)
OUTPUT_TO_FACTORS = Transform("output_to_factors", _OF_OUTPUT, _to_factors)
FACTORS_TO_OUTPUT = Transform("factors_to_output", _OF_OUTPUT, _from_factors)
FACTORS_TO_FILTER = Transform("factors_to_filter", _OF_FILTER, _from_factors)
