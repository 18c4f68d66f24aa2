"""A rough model of time, for deciding what to store, fuse and thread. Its unit is one simple vector instruction."""

from __future__ import annotations

LIBRARY_WEIGHT = 20
# Weight times bytes of data that one core gets through in a nanosecond.
WORK_PER_NANOSECOND = 128

_SIMPLE = (
    "add subtract negative multiply multiply_add absolute sign signbit copysign floor ceil trunc rint maximum minimum "
    "equal not_equal less less_equal bitwise_and bitwise_or bitwise_xor invert left_shift right_shift select convert"
)
_WEIGHTS = {**dict.fromkeys(_SIMPLE.split(), 1), "check": 1, "reinterpret": 1, "count_ones": 4, "divide": 8, "sqrt": 8}
_WEIGHTS |= dict.fromkeys(("erfcx", "ndtr", "ndtri", "erfinv", "erfcinv", "i0", "i1", "i0e", "i1e"), 50)
_WEIGHTS |= {"log_ndtr": 80, "gammaln": 80, "digamma": 80, "gamma": 100, "rgamma": 100, "polygamma": 200}
_WEIGHTS |= {"gamma_integral": 1000, "sigmoid_from_decay": 8}


def weight(name: str) -> int:
    """Of an elementwise primitive. All but the simple ones are routines of the math library."""
    return _WEIGHTS.get(name, LIBRARY_WEIGHT)
