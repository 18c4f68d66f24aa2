"""Oracles, arguments and the ULP measure for the math functions. As a script, it prints docs/accuracy.md's table."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass

import mpmath as mp
import numpy as np

from tests.loops.kernels import FLOATS, RUNNABLE, Kernels


def _log1mexp(x):
    return np.where(x > -0.5, np.log(-np.expm1(x)), np.log1p(-np.exp(x)))


def _softplus(x):
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


def _sigmoid(x):
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x)))


@dataclass(frozen=True)
class Oracle:
    numpy: Callable
    exact: Callable
    low: float = -10  # with `high`, where the function is most interesting
    high: float = 10
    arity: int = 1


ORACLES = {
    "exp": Oracle(np.exp, mp.exp),
    "exp2": Oracle(np.exp2, lambda x: 2**x),
    "expm1": Oracle(np.expm1, mp.expm1, -2, 2),
    "log": Oracle(np.log, mp.log, 0, 4),
    "log2": Oracle(np.log2, lambda x: mp.log(x, 2), 0, 4),
    "log10": Oracle(np.log10, mp.log10, 0, 4),
    "log1p": Oracle(np.log1p, mp.log1p, -1, 2),
    "sigmoid": Oracle(_sigmoid, lambda x: 1 / (1 + mp.exp(-x))),
    "softplus": Oracle(_softplus, lambda x: mp.log1p(mp.exp(x))),
    "log1mexp": Oracle(_log1mexp, lambda x: mp.log(-mp.expm1(x)) if x > -1 else mp.log1p(-mp.exp(x)), -4, 0),
    "sin": Oracle(np.sin, mp.sin),
    "cos": Oracle(np.cos, mp.cos),
    "tan": Oracle(np.tan, mp.tan),
    "arcsin": Oracle(np.arcsin, mp.asin, -1, 1),
    "arccos": Oracle(np.arccos, mp.acos, -1, 1),
    "arctan": Oracle(np.arctan, mp.atan, -3, 3),
    "arctan2": Oracle(np.arctan2, mp.atan2, arity=2),
    "sinh": Oracle(np.sinh, mp.sinh, -3, 3),
    "cosh": Oracle(np.cosh, mp.cosh, -3, 3),
    "tanh": Oracle(np.tanh, mp.tanh, -2, 2),
    "arcsinh": Oracle(np.arcsinh, mp.asinh, -2, 2),
    "arccosh": Oracle(np.arccosh, mp.acosh, 1, 2),
    "arctanh": Oracle(np.arctanh, mp.atanh, -1, 1),
    "cbrt": Oracle(np.cbrt, lambda x: mp.sign(x) * mp.cbrt(abs(x))),
    "hypot": Oracle(np.hypot, mp.hypot, arity=2),
    "power": Oracle(np.power, mp.power, 0, 10, arity=2),
    "erf": Oracle(np.vectorize(math.erf), mp.erf, -6, 6),
    "erfc": Oracle(np.vectorize(math.erfc), mp.erfc, -2, 28),
}


def arguments(name, dtype, count, rng):
    """Equal shares of the interesting range, of any bit pattern, of moderate magnitudes, and of hard cases."""
    oracle, info, share = ORACLES[name], np.finfo(dtype), count // 5
    log_range = np.log(float(info.smallest_subnormal)) - 2, np.log(float(info.max)) + 2

    def signs():
        return rng.choice([-1, 1], share)

    def operand():
        if name in ("sin", "cos", "tan"):
            hard = np.round(2 ** rng.uniform(0, 24, share)) * (np.pi / 2)
        elif oracle.high <= 4 and "exp" not in name:
            hard = signs() + signs() * 2 ** rng.uniform(-info.nmant, 0, share)
        else:
            hard = rng.uniform(*log_range, share) / (np.log(2) if name == "exp2" else 1)
        parts = [
            rng.uniform(oracle.low, oracle.high, 2 * share),
            np.frombuffer(rng.bytes(share * dtype.itemsize), dtype),
            signs() * 2 ** rng.uniform(-12, 6, share),
            hard,
        ]
        return np.concatenate([part.astype(dtype) for part in parts])

    operands = [operand() for _ in range(oracle.arity)]
    if name == "power":
        # Every other exponent is chosen to spread the results from underflow to overflow.
        with np.errstate(all="ignore"):
            x, y = operands
            y[::2] = rng.uniform(*log_range, len(x[::2])) / np.log(abs(x[::2]))
            y[::3] = np.rint(y[::3])
    return operands


def approximate_errors(name, operands, got, wide):
    """Errors in ULP against NumPy in a wider type. A wrong infinity or NaN counts as infinite."""
    info = np.finfo(got.dtype)
    with np.errstate(all="ignore"):
        expected = ORACLES[name].numpy(*(x.astype(wide) for x in operands))
        rounded = expected.astype(got.dtype)
        exponent = np.where(expected == 0, info.minexp, np.frexp(expected)[1] - 1)
        unit = np.ldexp(wide(1), np.clip(exponent, info.minexp, info.maxexp - 1) - info.nmant)
        errors = np.nan_to_num(abs(got - expected) / unit, nan=np.inf, posinf=np.inf)
        same = (got == rounded) | (np.isnan(got) & np.isnan(rounded))
    return np.where(np.isfinite(rounded), errors, np.where(same, 0, np.inf))


def exact_errors(name, operands, got):
    """Errors in ULP against mpmath, wherever the arguments and the result are finite."""
    oracle, info = ORACLES[name], np.finfo(got.dtype)
    with np.errstate(all="ignore"):
        rough = oracle.numpy(*operands)
    # Results that vanish are slow to confirm, so they count as exactly zero.
    vanishes = rough == 0
    errors = np.where(vanishes, abs(got), 0) / info.smallest_subnormal
    with mp.workprec(100):
        for i in np.flatnonzero(np.isfinite([rough, *operands]).all(axis=0) & ~vanishes):
            value = oracle.exact(*(mp.mpf(float(x[i])) for x in operands))
            exponent = max(mp.frexp(value)[1] - 1, info.minexp)
            errors[i] = mp.ldexp(abs(value - float(got[i])), int(info.nmant - exponent))
    return errors


def worst_error(name, operands, got):
    """Wider NumPy types screen every result. They suffice for float32; for float64, mpmath judges the worst."""
    if got.dtype == np.float32:
        return approximate_errors(name, operands, got, np.float64).max()
    # Python has no long double erf, so there the screen is blunt and mpmath judges a larger share.
    blunt = name.startswith("erf") or np.finfo(np.longdouble).nmant == 52
    screened = approximate_errors(name, operands, got, np.float64 if blunt else np.longdouble)
    if np.isinf(screened).any():
        return np.inf
    chosen = np.union1d(np.argsort(screened)[-40:], np.arange(0, len(got), 50 if blunt else 2000))
    return exact_errors(name, [x[chosen] for x in operands], got[chosen]).max()


def main(count):
    columns = [(dtype, label) for dtype in FLOATS for label in RUNNABLE]
    print("| Function | " + " | ".join(f"{dtype} {label}" for dtype, label in columns) + " |")
    print("|---" * (1 + len(columns)) + "|")
    for name in ORACLES:
        errors = []
        for dtype, label in columns:
            operands = arguments(name, dtype, count, np.random.default_rng(0))
            kernel = Kernels(RUNNABLE[label]).ufunc(name, dtype, len(operands))
            errors.append(worst_error(name, operands, kernel(*operands)))
        print(f"| `{name}` | " + " | ".join(f"{error:.2f}" for error in errors) + " |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
