"""What random numbers are made from: the Philox4x32-10 generator, and a shuffle's swaps."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from tracegrad.ir import Type, Value
from tracegrad.ir.dtypes import INT64
from tracegrad.ops.builder import Builder
from tracegrad.ops.elementwise import elementwise
from tracegrad.ops.expr import Expr
from tracegrad.ops.index_maps import element_count
from tracegrad.ops.indexing import gather
from tracegrad.ops.loop import run_scan
from tracegrad.ops.primitive import Instances, Primitive, require
from tracegrad.ops.updates import scatter_onto

# Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3" (2011).
ROUNDS = 10
MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
LOW_HALF = 0xFFFFFFFF
_CHUNK = 8192  # elements whose temporaries stay in cache


def philox_block(key: Any, stream: Any, block: Any) -> tuple[Any, Any]:
    """The 128 bits for the counter `(block, stream)`, low half first. All are uint64: arrays, or registers."""
    k0, k1 = key, key >> 32
    c0, c1, c2, c3 = block, block >> 32, stream, stream >> 32
    # Each word is the low half of a uint64. What gathers above it is masked off only where it would matter.
    for _ in range(ROUNDS):
        first, second = (c0 & LOW_HALF) * MULTIPLIERS[0], (c2 & LOW_HALF) * MULTIPLIERS[1]
        c0, c1, c2, c3 = (second >> 32) ^ c1 ^ k0, second, (first >> 32) ^ c3 ^ k1, first
        k0, k1 = k0 + KEY_STEPS[0], k1 + KEY_STEPS[1]
    return (c0 & LOW_HALF) | (c1 << 32), (c2 & LOW_HALF) | (c3 << 32)


def _evaluate_words(key: np.ndarray, stream: np.ndarray, position: np.ndarray, *, bits: int) -> np.ndarray:
    words = np.empty(position.shape, np.uint64)
    keys, streams, positions, flat = (x.reshape(-1) for x in (key, stream, position, words))
    for start in range(0, flat.size, _CHUNK):
        chunk = slice(start, start + _CHUNK)
        block, offset = positions[chunk] // (128 // bits), positions[chunk] * bits & 127
        low, high = philox_block(keys[chunk], streams[chunk], block)
        flat[chunk] = (np.where(offset < 64, low, high) >> (offset & 63)) & (2**bits - 1)
    return words


# (key, stream, position), all uint64: the word at `position`, when the blocks of a stream are read as one long
# sequence of 32-bit or of 64-bit words.
philox32, philox64 = (
    elementwise(f"philox{bits}", ("uint",), evaluate=partial(_evaluate_words, bits=bits)) for bits in (32, 64)
)


def _infer_swaps(items: Value, here: Value, there: Value) -> Type:
    is_vector = (x.dtype == INT64 and len(x.shape) == 1 for x in (items, here))
    require(all(is_vector) and here.type == there.type, "swap_each needs int64 vectors, and positions in pairs")
    return items.type


def _evaluate_swaps(items: np.ndarray, here: np.ndarray, there: np.ndarray) -> np.ndarray:
    moved = items.tolist()
    for i, j in zip(here.tolist(), there.tolist(), strict=True):
        moved[i], moved[j] = moved[j], moved[i]
    return np.array(moved, INT64)


def _swaps_as_loop(items: Expr, here: Expr, there: Expr) -> Expr:
    def swap(builder: Builder, carries: list[Expr], pair: list[Expr], _: list[Expr]) -> list[Expr]:
        (current,), (i, j) = carries, pair
        change = gather(current, j) - gather(current, i)
        return [scatter_onto(scatter_onto(current, change, i), -change, j)]

    return run_scan(items.builder, swap, [items], [here, there], [], here.shape[0])[1][0]


def _batch_swaps(instances: Instances, *operands: Expr) -> Expr:
    items, *pairs = instances.stacked(operands)
    builder = items.builder
    starts = (builder.iota(instances.size) * builder.size(items.shape[1])).expand(pairs[0].shape, [1])
    count = element_count(builder, starts.shape)  # once, or a run-time size would be two
    here, there = ((starts + position).reshape([count]) for position in pairs)
    return swap_each(items.reshape([element_count(builder, items.shape)]), here, there).reshape(items.shape)


# (items, here, there): `items`, after exchanging those at `here[i]` and `there[i]` for each i in turn. The positions
# are in range. Written as a loop from the start, it would have the interpreter copy all items at every step.
swap_each: Primitive = Primitive(
    "swap_each", _infer_swaps, _evaluate_swaps, decompose=_swaps_as_loop, batch=_batch_swaps
)
