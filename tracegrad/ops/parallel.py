"""Forms of scans and scatters that many threads can share. Only `passes.for_gpu` makes them, after all transforms."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from tracegrad.ir import Shape, Type, Value
from tracegrad.ir.dtypes import INT64, accumulator, is_float
from tracegrad.ops.effects import External
from tracegrad.ops.primitive import PRIMITIVES, require


def _infer_scan(*operands: Value, of: str, axis: int, reverse: bool) -> list[Type]:
    return [PRIMITIVES[of].infer(*operands, axis=axis, reverse=reverse)]


def _evaluate_scan(*arrays: np.ndarray, of: str, axis: int, reverse: bool) -> list[np.ndarray]:
    wide = (array.astype(accumulator(array.dtype), copy=False) for array in arrays)
    return [PRIMITIVES[of].evaluate(*wide, axis=axis, reverse=reverse).astype(arrays[0].dtype, copy=False)]


# The `Running` primitive named `of`, in any grouping of neighbours. Half floats are carried in float32.
parallel_scan = External("parallel_scan", _infer_scan, _evaluate_scan)


def _infer_run_sums(rows: Value, labels: Value) -> list[Type]:
    require(is_float(rows.dtype) and bool(rows.shape), "run_sums needs rows of floats")
    require(labels.type == Type(INT64, rows.shape[:1]), "run_sums needs an int64 label for each row")
    return [Type(accumulator(rows.dtype), rows.shape)]


def _evaluate_run_sums(rows: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    sums = rows.astype(accumulator(rows.dtype))
    for start, stop in pairwise([0, *np.flatnonzero(np.diff(labels)) + 1, len(labels)]):
        sums[start:stop] = np.cumsum(sums[start:stop], 0)
    return [sums]


# (rows, labels): running sums along the first axis, which start again wherever the ascending `labels` change.
run_sums = External("run_sums", _infer_run_sums, _evaluate_run_sums)


def _infer_last_turns(places: Value, shape: Shape) -> list[Type]:
    require(places.dtype == INT64 and len(places.shape) == len(shape) == 1, "last_turns needs a vector of places")
    return [Type(INT64, shape)]


def _evaluate_last_turns(places: np.ndarray, shape: tuple[int]) -> list[np.ndarray]:
    turns = np.zeros(shape, INT64)
    np.maximum.at(turns, places, np.arange(len(places)))
    return [turns]


# (places): a table of `shape` with, at each of `places`, the last position where that occurs. The rest is undefined.
last_turns = External("last_turns", _infer_last_turns, _evaluate_last_turns)
