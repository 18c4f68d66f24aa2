"""Instructions on integers, bits and predicates."""

import numpy as np

from tests.gpu.simulator.memory import poison
from tests.gpu.simulator.rules import TYPES, Operation, pack, rule, unpack, unsigned

_BINARY = {"add": np.add, "sub": np.subtract, "min": np.minimum, "max": np.maximum}
LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


@rule("add sub min max", "INT")
@rule("and or xor", "(b16|b32|b64|pred)")
def _binary(stem, t):
    return Operation((_BINARY | LOGIC)[stem], [t], [t, t])


@rule("neg abs", "(s16|s32|s64)")
@rule("not", "(b16|b32|b64|pred)")
@rule("mov", "ANY")
def _unary(stem, t):
    return Operation({"neg": np.negative, "abs": np.abs, "not": np.invert, "mov": lambda x: x}[stem], [t], [t])


@rule("selp", "ANY")
def _select(_, t):
    return Operation(lambda a, b, condition: np.where(condition, a, b), [t], [t, t, "pred"])


def _wide_product(a, b):
    wide = f"{a.dtype.kind}{2 * a.itemsize}"
    return a.astype(wide) * b.astype(wide)


def _high_product(a, b):
    if a.itemsize < 8:
        return (_wide_product(a, b) >> 8 * a.itemsize).astype(a.dtype)
    x, y, low = unsigned(a), unsigned(b), 2**32 - 1
    middle = (x >> 32) * (y & low) + ((x & low) * (y & low) >> 32)
    high = (x >> 32) * (y >> 32) + (middle >> 32) + ((x & low) * (y >> 32) + (middle & low) >> 32)
    return (high - y * (a < 0) - x * (b < 0)).view(a.dtype)


_PRODUCTS = {"lo": np.multiply, "hi": _high_product, "wide": _wide_product}


@rule("mul mad", r"(lo|hi|wide)\.INT")
def _multiply(stem, part, t):
    product, result = _PRODUCTS[part], f"{t[0]}{2 * int(t[1:])}" if part == "wide" else t
    if stem == "mul":
        return Operation(product, [result], [t, t])
    return Operation(lambda a, b, c: product(a, b) + c, [result], [t, t, result])


@rule("add sub", r"()(cc\.)INT")
@rule("addc subc", r"()(cc\.)?INT")
@rule("mad", r"(lo|hi)\.(cc\.)INT")
@rule("madc", r"(lo|hi)\.(cc\.)?INT")
def _with_carry(stem, part, sets_carry, t):
    takes_carry = stem.endswith("c")

    def function(*operands):
        *terms, carry = operands if takes_carry else (*operands, np.zeros(1, bool))
        a, b = map(unsigned, (_PRODUCTS[part](*terms[:2]), terms[2]) if part else terms)
        if stem.startswith("sub"):
            total, carry = a - b - carry, (a < b) | ((a == b) & carry)
        else:
            total = a + b + carry
            carry = (total < a) | ((total == a) & carry)
        return (total, carry) if sets_carry else total

    return Operation(function, [t] + ["carry"] * bool(sets_carry), [t] * (3 if part else 2) + ["carry"] * takes_carry)


@rule("div rem", "INT")
def _divide(stem, t):
    def function(a, b):
        remainder = np.fmod(a, b)
        return np.where(b == 0, poison(a.dtype), remainder if stem == "rem" else (a - remainder) // b)

    return Operation(function, [t], [t, t])


@rule("shl", "BITS")
@rule("shr", "([bus](?:16|32|64))")
def _shift(stem, t):
    shift = np.left_shift if stem == "shl" else np.right_shift  # like PTX, NumPy lets a count shift every bit out
    return Operation(lambda x, count: shift(x, np.minimum(count, 64).astype(x.dtype)), [t], [t, "u32"])


@rule("shf", r"([lr])\.(wrap|clamp)\.b32")
def _funnel_shift(_, direction, mode):
    def function(low, high, count):
        count = count & 31 if mode == "wrap" else np.minimum(count, 32)
        return (pack(low, high) >> (32 - count if direction == "l" else count)).astype(np.uint32)

    return Operation(function, ["b32"], ["b32"] * 3)


def _ones(count, dtype):
    return ~(~np.zeros(1, dtype) << np.minimum(count, 64).astype(dtype))


@rule("bfe", "([us](?:32|64))")
def _extract_field(_, t):
    def function(x, start, length):
        start, length = (np.minimum(n & 255, 64).astype(x.dtype) for n in (start, length))
        spare = np.maximum(8 * x.itemsize, length) - length
        return ((x >> start) << spare) >> spare

    return Operation(function, [t], [t, "u32", "u32"])


@rule("bfi", "(b32|b64)")
def _insert_field(_, t):
    def function(field, x, start, length):
        mask = _ones(length & 255, x.dtype) << (start & 255)
        return (x & ~mask) | ((field << (start & 255)) & mask)

    return Operation(function, [t], [t, t, "u32", "u32"])


@rule("prmt", "b32")
def _permute(_):
    def function(low, high, selectors):
        source, picked = pack(low, high), []
        for selector in (selectors >> shift for shift in (0, 4, 8, 12)):
            byte = (source >> 8 * (selector & 7)).astype(np.int8)
            picked.append(byte >> (7 * (selector >> 3 & 1)).astype(np.int8))
        return pack(*picked)

    return Operation(function, ["b32"], ["b32"] * 3)


@rule("lop3", "b32")
def _truth_table(_):
    def function(a, b, c, table):
        rows = ((a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) * (table >> i & 1) for i in range(8))
        return sum(rows)

    return Operation(function, ["b32"], ["b32"] * 4)


def _bit_length(x):
    for shift in (1, 2, 4, 8, 16, 32):
        x = x | (x >> shift)
    return np.bitwise_count(x).astype(np.uint32)


@rule("popc clz", "(b32|b64)")
def _count(stem, t):
    if stem == "popc":
        return Operation(lambda x: np.bitwise_count(x).astype(np.uint32), ["u32"], [t])
    return Operation(lambda x: 8 * x.itemsize - _bit_length(x), ["u32"], [t])


@rule("bfind", r"(shiftamt\.)?([us](?:32|64))")
def _find_top_bit(_, as_shift, t):
    def function(x):
        length = _bit_length(unsigned(np.where(x < 0, ~x, x)))
        return np.where((length > 0) & bool(as_shift), 8 * x.itemsize - length, length - 1)

    return Operation(function, ["u32"], [t])


@rule("brev", "(b32|b64)")
def _reverse(_, t):
    mirrored = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)
    return Operation(lambda x: pack(*(mirrored[byte] for byte in unpack(x, np.uint8)[::-1])), [t], [t])


@rule("cvt", r"(sat\.)?([us]\d+)\.([us]\d+)")
def _resize(_, saturates, to, t):
    low, high = max(np.iinfo(TYPES[x]).min for x in (to, t)), min(np.iinfo(TYPES[x]).max for x in (to, t))
    return Operation(lambda x: (x.clip(low, high) if saturates else x).astype(TYPES[to]), [to], [t])
