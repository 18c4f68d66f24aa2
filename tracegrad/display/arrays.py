"""A preview of an array: the corners of its first matrix, and nothing else is read."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from tracegrad.display.style import Html, card, note, table
from tracegrad.units import byte_size

EDGE = 4  # rows or columns at each end
_GAP = "…"

# `read(start, count)` gives that many elements, in C order.
Reader: TypeAlias = Callable[[int, int], np.ndarray]


def array_card(title: str, dtype: np.dtype, shape: tuple[int, ...], device: str, read: Reader) -> Html:
    subtitle = f"{dtype}{list(shape)} on {device}, {byte_size(math.prod(shape) * dtype.itemsize)}"
    if 0 in shape:
        return card(title, subtitle)
    if not shape:
        return card(title, subtitle, table([("", _number(read(0, 1)[0]))]))
    height, width = (1, *shape)[-2:]
    rows = []
    for run in _ends(height):
        for row in run:
            runs = (read(row * width + columns.start, len(columns)) for columns in _ends(width))
            rows.append([str(row) if len(shape) > 1 else "", *_with_gap([[*map(_number, x)] for x in runs])])
    header = ["", *_with_gap([[*map(str, columns)] for columns in _ends(width)])]
    if height > len(rows):
        rows.insert(EDGE, ["⋮"] * len(header))
    which = [note(f"The matrix at [{'0, ' * (len(shape) - 2)}:, :].")] if len(shape) > 2 else []
    return card(title, subtitle, table(rows, header, of_numbers=True), *which)


def _ends(length: int) -> list[range]:
    return [range(length)] if length <= 2 * EDGE else [range(EDGE), range(length - EDGE, length)]


def _with_gap(runs: list[list[str]]) -> list[str]:
    return runs[0] if len(runs) == 1 else [*runs[0], _GAP, *runs[1]]


def _number(x: np.generic) -> str:
    return str(x) if x.dtype.kind in "biu" else f"{x.item():.5g}"
