"""Instructions on floats, and comparisons. An approximate instruction gives the nearest float, which PTX allows."""

import ml_dtypes
import numpy as np

from tests.gpu.simulator.fma import fma, narrow
from tests.gpu.simulator.integers import LOGIC
from tests.gpu.simulator.rules import TYPES, Operation, operation, pack, rule, unpack

_EXACT = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "rcp": np.reciprocal},
    **{"sqrt": np.sqrt, "neg": np.negative, "abs": np.abs},
}
_APPROXIMATE = {"ex2": np.exp2, "lg2": np.log2, "sin": np.sin, "cos": np.cos, "tanh": np.tanh}
_APPROXIMATE["rsqrt"] = lambda x: 1 / np.sqrt(x)
_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_RELATIONS = {
    **{"eq": np.equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal},
    **{"ne": lambda a, b: (a < b) | (a > b), "num": lambda a, b: (a == a) & (b == b)},
}
_OPPOSITES = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt", "nan": "num"}


def flush(x):
    return np.where(np.abs(x) < ml_dtypes.finfo(x.dtype).smallest_normal, np.copysign(np.zeros_like(x), x), x)


def _flushing(function, ftz):
    return (lambda *operands: flush(function(*map(flush, operands)))) if ftz else function


def _canonical(x):
    """PTX's own NaN, in place of any other, has every bit set but the sign."""
    bits = np.dtype(f"i{x.itemsize}")
    return np.where(x != x, np.iinfo(bits).max, x.view(bits)).view(x.dtype)


@rule("add sub mul", r"(?:rn\.)?(ftz\.)?FLOAT")
@rule("div rcp sqrt", r"(?:rn|approx|full)\.(ftz\.)?FLOAT")
@rule("neg abs", r"(ftz\.)?FLOAT")
def _arithmetic(stem, ftz, t):
    return Operation(_flushing(_EXACT[stem], ftz), [t], [t] * _EXACT[stem].nin)


@rule("fma mad", r"rn\.(ftz\.)?FLOAT")
def _fused(_, ftz, t):
    return Operation(_flushing(fma, ftz), [t], [t] * 3)


@rule(" ".join(_APPROXIMATE), r"approx\.(ftz\.)?FLOAT")
def _approximate(stem, ftz, t):
    return Operation(_flushing(lambda x: narrow(_APPROXIMATE[stem](x.astype(np.float64)), x.dtype), ftz), [t], [t])


@rule("copysign", "(f32|f64)")
def _copy_sign(_, t):
    return Operation(lambda sign, magnitude: np.copysign(magnitude, sign), [t], [t, t])


@rule("min max", r"(ftz\.)?(NaN\.)?FLOAT")
def _extreme(stem, ftz, keeps_nan, t):
    def function(a, b):
        tie = (a == b) & (np.signbit(a) == (stem == "min"))  # -0 counts as less than +0
        first = (a < b if stem == "min" else a > b) | tie | (a != a if keeps_nan else b != b)
        return _canonical(np.where(first, a, b))

    return Operation(_flushing(function, ftz), [t], [t, t])


@rule("add sub mul fma neg abs min max", r"(.*?)(b?f16|f32)x2")
def _paired(stem, modifiers, t):
    single = operation(f"{stem}.{modifiers}{t}")

    def function(*pairs):
        return pack(*map(single.function, *(unpack(pair, TYPES[t]) for pair in pairs)))

    return Operation(function, [f"{t}x2"], [f"{t}x2"] * len(single.sources))


@rule("setp", rf"({'|'.join(_RELATIONS | _OPPOSITES)})\.(?:(and|or|xor)\.)?(ftz\.)?([busf]\d\d|bf16)")
def _compare(_, relation, logic, ftz, t):
    ordered = _RELATIONS[_OPPOSITES.get(relation, relation)]

    def function(a, b, other=None):
        holds = ordered(flush(a), flush(b)) if ftz else ordered(a, b)
        holds = ~holds if relation in _OPPOSITES else holds
        return LOGIC[logic](holds, other) if logic else holds

    return Operation(function, ["pred"], [t, t] + ["pred"] * bool(logic))


@rule("setp", r"(.*?)(b?f16)x2")
def _compare_pairs(_, modifiers, t):
    single = operation(f"setp.{modifiers}{t}").function
    return Operation(
        lambda a, b: tuple(map(single, unpack(a, TYPES[t]), unpack(b, TYPES[t]))), ["pred"] * 2, [f"{t}x2"] * 2
    )


@rule("testp", r"(finite|infinite|number|notanumber)\.(f32|f64)")
def _classify(_, kind, t):
    tests = {"finite": np.isfinite, "infinite": np.isinf, "number": lambda x: x == x, "notanumber": np.isnan}
    return Operation(tests[kind], ["pred"], [t])


@rule("cvt", r"(r[nzmp]i)\.(ftz\.)?(?:sat\.)?([us]\d+)\.FLOAT")
def _to_integer(_, rounding, ftz, to, t):
    info = np.iinfo(TYPES[to])
    for_nan = 1 << (info.bits - 1) if t == "f64" or info.bits == 64 else 0
    for_nan = np.array([for_nan], f"u{info.bits // 8}").view(info.dtype)

    def function(x):
        whole = _TO_WHOLE[rounding]((flush(x) if ftz else x).astype(np.float64))
        clamped = np.where(whole >= info.max + 1.0, info.max, np.maximum(whole, info.min).astype(info.dtype))
        return np.where(whole != whole, for_nan, clamped)

    return Operation(function, [to], [t])


@rule("cvt", r"rn\.(f16|f32|f64)\.([us]\d+)")
def _from_integer(_, to, t):
    return Operation(lambda x: x.astype(TYPES[to]), [to], [t])


@rule("cvt", r"(?:(r[nzmp]i?)\.)?(ftz\.)?(sat\.)?FLOAT\.FLOAT")
def _between_floats(_, rounding, ftz, saturates, to, t):
    def function(x):
        x = flush(x) if ftz and t == "f32" else x
        y = _TO_WHOLE[rounding](x) if rounding in _TO_WHOLE else narrow(x, TYPES[to])
        if rounding in ("rz", "rm", "rp"):
            too_far = {"rz": np.abs(y) > np.abs(x), "rm": y > x, "rp": y < x}[rounding]
            toward = np.array({"rz": 0, "rm": -np.inf, "rp": np.inf}[rounding], y.dtype)
            y = np.where(too_far, np.nextafter(y, toward), y)
        y = flush(y) if ftz and to == "f32" else y
        if saturates:
            return np.where(y > 0, np.minimum(y, np.ones_like(y)), np.zeros_like(y))
        return y if "f64" in (to, t) else _canonical(y)

    return Operation(function, [to], [t])


@rule("cvt", r"(rn|rz)\.(b?f16)x2\.f32")
def _to_pair(_, rounding, to):
    single = operation(f"cvt.{rounding}.{to}.f32").function
    return Operation(lambda high, low: pack(single(low), single(high)), [f"{to}x2"], ["f32", "f32"])
