"""Words of the Philox generator. Neighbouring lanes share a block where they can, so that no output is wasted."""

from __future__ import annotations

from tracegrad.loops.llvm import U64, Reg, ty
from tracegrad.loops.math.floats import select
from tracegrad.ops.random import philox_block


def words(key: Reg, stream: Reg, position: Reg, *, bits: int) -> Reg:
    """Any of the three may be a scalar."""
    fn, lanes, per_block = position.fn, position.ty.lanes, 128 // bits
    if lanes < per_block or key.ty.lanes > 1 or stream.ty.lanes > 1:
        return _block_a_lane(key, stream, position, bits)
    word = ty("uint", bits, lanes)
    first_block = position.lane(0) // per_block
    low, high = philox_block(key, stream, first_block + fn.constants(U64, range(lanes // per_block)))
    result = fn.variable(word, _in_order(low, high).view(word))
    with fn.when((position != first_block * per_block + fn.constants(U64, range(lanes))).any(), unlikely=True):
        result.set(_out_of_line(key, stream, position, bits).to(word))
    return result.get().to(U64)


def _in_order(low: Reg, high: Reg) -> Reg:
    blocks = low.ty.lanes
    if blocks == 1:
        return low.splat(2).with_lane(1, high)
    return low.shuffle([block + half * blocks for block in range(blocks) for half in (0, 1)], high)


def _block_a_lane(key: Reg, stream: Reg, position: Reg, bits: int) -> Reg:
    offset = position * bits & 127
    low, high = philox_block(key, stream, position // (128 // bits))
    half = select(offset < 64, low, high)
    return half if bits == 64 else (half >> (offset & 63)) & (2**bits - 1)


def _out_of_line(key: Reg, stream: Reg, position: Reg, bits: int) -> Reg:
    fn, symbol = position.fn, f"math.philox{bits}x{position.ty.lanes}"
    if not fn.module.defines(symbol):
        with fn.module.function(symbol, position.ty, [U64, U64, position.ty]) as routine:
            routine.ret(_block_a_lane(routine.args[0], routine.args[1], routine.args[2], bits))
    return fn.call(symbol, position.ty, key, stream, position)
