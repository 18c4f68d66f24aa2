"""AVX-512's instructions for taking floats apart and scaling them, which replace a dozen portable ones."""

from __future__ import annotations

from tracegrad.loops.llvm import I32, Reg, ty

_CURRENT_ROUNDING = 4
_FROM_THREE_QUARTERS, _NAN_IF_NEGATIVE = 0b0011, 0b1100


def is_present(x: Reg) -> bool:
    return "avx512vl" in x.fn.module.features


def scale(x: Reg, n: Reg) -> Reg:
    return _instruction("scalef", [x, n])


def decompose(x: Reg) -> tuple[Reg, Reg]:
    m = _instruction("getmant", [x], _FROM_THREE_QUARTERS | _NAN_IF_NEGATIVE)
    return m, _instruction("getexp", [x]) - _instruction("getexp", [m])


def _instruction(name: str, operands: list[Reg], *immediates: int) -> Reg:
    """Applies an instruction to any number of lanes; the intrinsics exist only for 128, 256 and 512 bits."""
    fn, shape = operands[0].fn, operands[0].ty
    lanes, width = shape.lanes, shape.lanes * shape.bits
    if width > 512:
        low, high = (
            _instruction(name, [x.shuffle(half) for x in operands], *immediates)
            for half in (range(lanes // 2), range(lanes // 2, lanes))
        )
        return low.shuffle(range(lanes), high)
    if width < 128:
        padded = [x.splat(128 // shape.bits) if lanes == 1 else x.shuffle([0, 1, 0, 1]) for x in operands]
        return _instruction(name, padded, *immediates).shuffle(range(lanes))

    arguments = [*operands, *(fn.const(I32, value) for value in immediates)]
    arguments += [fn.const(shape, 0), fn.const(ty("uint", max(lanes, 8), 1), -1)]  # no lane is masked off
    if width == 512:
        arguments.append(fn.const(I32, _CURRENT_ROUNDING))
    precision = "ps" if shape.bits == 32 else "pd"
    return fn.call(f"llvm.x86.avx512.mask.{name}.{precision}.{width}", shape, *arguments)
