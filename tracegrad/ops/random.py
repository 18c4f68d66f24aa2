"""What random numbers are made from: the Philox4x32-10 generator and the normal quantile."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from tracegrad.ops.elementwise import FLOATS, elementwise
from tracegrad.ops.transcendental import _from_scipy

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

# For 0 < p <= 1/2. It is only ever applied to random bits, so it has no derivative.
normal_quantile = elementwise("normal_quantile", FLOATS, evaluate=_from_scipy("ndtri"))
