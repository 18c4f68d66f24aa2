"""Keeps LLVM from mistaking the mask of a load under AVX.

If it finds only late that a mask is false for a whole register, it may load that register with no mask, or abort.
That happens where a constant mask, as at the end of a row, meets a condition that is known only at run time.
"""

from __future__ import annotations

import re

from tracegrad.loops.llvm.values import BOOL, Reg, Ty, ty

_REGISTER_BYTES = 32
_OPERAND = re.compile(r"%\w+|<i\d+ [^>]*>|splat \([^)]*\)")


def safe_mask(mask: Reg, vector: Ty) -> Reg | None:
    """The same mask, hidden from LLVM if need be. None if no lane can be true."""
    fn, lanes = mask.fn, mask.ty.lanes
    if mask.is_constant or vector.bytes < 4 or "avx" not in fn.module.features or "avx512f" in fn.module.features:
        return mask
    known, step = _known_lanes(mask.text, lanes, fn.lines), _REGISTER_BYTES // vector.bytes
    is_idle = [all(lane is False for lane in known[start : start + step]) for start in range(0, lanes, step)]
    if all(is_idle):
        return None
    if not any(is_idle):
        return mask
    bits, word = ty("uint", lanes, 1), ty("uint", 32, 1)
    return fn.assembly("", word, "=r,0", mask.view(bits).to(word)).to(bits).view(BOOL)


def _known_lanes(operand: str, count: int, lines: list[str]) -> list[bool | None]:
    """None for a lane that depends on something at run time."""
    if not operand.startswith("%"):
        lanes: list[bool | None] = ["true" in lane for lane in operand.split(",")]
        return lanes * (count // len(lanes))
    start = f"{operand} = "
    opcode, _, rest = next((x for x in reversed(lines) if x.startswith(start)), "")[len(start) :].partition(" ")
    parts = _OPERAND.findall(rest)
    if opcode in ("and", "xor"):
        pairs = zip(*(_known_lanes(part, count, lines) for part in parts), strict=True)
        if opcode == "and":
            return [False if False in pair else None if None in pair else True for pair in pairs]
        return [None if a is None or b is None else a != b for a, b in pairs]
    if opcode == "shufflevector" and rest.startswith(f"<{count} x ") and len(parts) == 2 and "poison" in rest:
        source = _known_lanes(parts[0], count, lines)
        return [source[int(pick)] for pick in re.findall(r"i32 (\d+)", parts[1])]
    return [None] * count
