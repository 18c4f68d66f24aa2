"""Sweeps over dtypes and awkward values: results and errors must be NumPy's. Interpreted, for speed."""

import itertools
import operator
from functools import cache

import numpy as np
import pytest

import tracegrad as tg
from tests.numpy.compare import BFLOAT16, DTYPES, assert_like_numpy, interpreted
from tracegrad.numpy.rules.ufuncs import LOOPS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

UNARY = [ufunc for ufunc in LOOPS if ufunc.nin == 1]
BINARY = [ufunc for ufunc in LOOPS if ufunc.nin == 2]
# Formulas whose last bit may differ from NumPy's, and functions that leave the sign of a tie of zeros open.
INEXACT = {np.float_power, np.logaddexp2, np.rad2deg, np.degrees, np.fmax, np.fmin}
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
ARITHMETIC = [getattr(operator, name) for name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]]
BITWISE = [operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift]


def name_of(function):
    return function.__name__


@cache
def awkward(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        least, greatest = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array([0, 1, 2, 6, 63, greatest, *([-1, -9, least] if least else [])], dtype)
    largest, smallest = np.nextafter(np.array([np.inf, 0], dtype), np.array(1, dtype))
    return np.array([0, -0.0, 1, -1, 0.5, -2.5, 7.3, 4, smallest, largest, np.inf, -np.inf, np.nan], dtype)


def plain(dtype):
    return np.array([[3, 0, 1], [2, 5, 1]]).astype(dtype)


@pytest.mark.parametrize("ufunc", UNARY, ids=name_of)
def test_unary_ufuncs(ufunc):
    for dtype in DTYPES:
        x = awkward(dtype)
        if ufunc is np.reciprocal and dtype.kind in "biu":
            x = x[1:]  # the integer reciprocal of 0 is undefined in C
        if ufunc is np.spacing and dtype == BFLOAT16:
            x = x[2:]  # ml_dtypes gives -0.0 a negative spacing, unlike NumPy
        assert_like_numpy(ufunc, x, exact=ufunc not in INEXACT)


@pytest.mark.parametrize("ufunc", BINARY, ids=name_of)
def test_binary_ufuncs_on_awkward_values(ufunc):
    for dtype in DTYPES:
        x = awkward(dtype)
        assert_like_numpy(ufunc, x[:, None], x, exact=ufunc not in INEXACT)


@pytest.mark.parametrize(
    "function", [np.add, np.divide, np.power, np.less, np.arctan2, np.left_shift, np.logical_and], ids=name_of
)
def test_ufuncs_on_mixed_dtypes(function):
    for left, right in itertools.product(DTYPES, repeat=2):
        assert_like_numpy(function, awkward(left)[:, None], awkward(right))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: np.where(a > 1, a, b),
        lambda a, b: np.concatenate([a, b]),
        lambda a, b: np.add([a, b], a > 1),
        lambda a, b: np.clip(a, b, 2),
        lambda a, b: np.dot(a, b.T),
        lambda a, b: a @ b.T,
        lambda a, b: operator.iadd(a.copy(), b),
    ],
    ids=["where", "concatenate", "list", "clip", "dot", "matmul", "+="],
)
def test_functions_on_mixed_dtypes(function):
    for left, right in itertools.product(DTYPES, repeat=2):
        if BFLOAT16 not in (left, right) or left == right or np.float32 in (left, right):
            assert_like_numpy(function, plain(left), plain(right))


@pytest.mark.parametrize("function", [*ARITHMETIC, operator.lt, operator.eq, operator.and_, np.maximum], ids=name_of)
def test_python_numbers_are_weak(function):
    for dtype, number in itertools.product(DTYPES, [True, 2, -1, 300, 0.5]):
        x = plain(dtype)
        assert_like_numpy(lambda x, n=number: (function(x, n), function(n, x)), x, context=number)
        if not (function is operator.pow and dtype.kind == "b"):  # ndarray's shortcut for `** 2` depends on the value
            assert_like_numpy(lambda x, n: (function(x, n), function(n, x)), x, number)


@pytest.mark.parametrize("compare", COMPARISONS, ids=name_of)
def test_integer_comparisons_are_exact(compare):
    signed, unsigned = np.array([-1, 0, 2**63 - 1, -(2**63)]), np.array([0, 2**63 - 1, 2**63, 2**64 - 1], np.uint64)
    assert_like_numpy(lambda a, b: (compare(a, b), compare(b, a)), signed[:, None], unsigned)
    for x, n in itertools.product([signed, unsigned, np.uint8([0, 255])], [-1, 256, 2**63, 2**64 - 1, -(2**70)]):
        assert_like_numpy(lambda x, n=n: (compare(x, n), compare(n, x)), x, context=n)
    assert_like_numpy(compare, unsigned, -1)
    assert_like_numpy(compare, unsigned, 2**63 - 1)


@pytest.mark.parametrize(
    "function",
    [
        *(np.sum, np.prod, np.mean, np.var, np.std, np.max, np.min, np.ptp, np.all, np.any, np.argmax, np.argmin),
        *(np.count_nonzero, np.cumsum, np.cumprod, np.average, np.trace),
    ],
    ids=name_of,
)
def test_reductions(function):
    for dtype in DTYPES:
        assert_like_numpy(lambda x: (function(x), function(x, 1)), plain(dtype))


@pytest.mark.parametrize(
    "function",
    [np.round, np.fix, np.nan_to_num, np.diff, np.tril, np.linalg.norm, np.zeros_like, np.isposinf],
    ids=name_of,
)
def test_functions_of_one_array(function):
    for dtype in DTYPES:
        assert_like_numpy(function, plain(dtype))


@pytest.mark.parametrize("ufunc", [np.fmax, np.fmin, np.maximum, np.hypot, np.logaddexp, np.bitwise_and], ids=name_of)
def test_reduce_and_accumulate(ufunc):
    for dtype in DTYPES[:-1]:
        x = awkward(dtype)
        assert_like_numpy(lambda x: (ufunc.reduce(x), ufunc.accumulate(x[::-1]), ufunc.reduce(x[:3], None)), x)
        assert_like_numpy(ufunc.reduce, x[:0])


@pytest.mark.parametrize("jit", [interpreted, tg.jit])  # both rely on exp2 being exact at integers
def test_ldexp_and_frexp_over_the_whole_range(jit):
    rng = np.random.default_rng(0)
    x = rng.integers(2**63, size=4000).view(np.float64)
    for exponents in (rng.integers(-2200, 2200, 4000), rng.integers(-1076, -1020, 4000) - np.frexp(x)[1]):
        assert_like_numpy(np.ldexp, x, exponents, exact=True, jit=jit)
    powers = np.ldexp(1.0, np.arange(-1074, 1024))
    around_powers = np.stack([powers, np.nextafter(powers, 0), np.nextafter(powers, np.inf)])
    assert_like_numpy(np.frexp, around_powers, exact=True, jit=jit)


def test_gcd_of_the_worst_case():
    a, b = 1, 1
    while a + b < 2**64:
        a, b = b, a + b
    assert_like_numpy(np.gcd, np.uint64([a, b]), np.uint64([b, a]))


def test_dtype_and_casting_keywords():
    x = np.float64([1.5, 2.5])
    assert_like_numpy(lambda x: np.add(x, 1, dtype=np.float32), x)
    assert_like_numpy(lambda x: np.add(x, x, dtype=int), x)
    assert_like_numpy(lambda x: np.add(x, x, dtype=int, casting="unsafe"), x)
    assert_like_numpy(lambda x: np.hypot.reduce(x, dtype=int), x)
    assert_like_numpy(lambda x: x.astype(np.float32, casting="safe"), x)
    assert_like_numpy(lambda x: np.concatenate([x, x], dtype=int), x)
    assert_like_numpy(lambda x: np.einsum("i,i", x, x, dtype=np.float32), x)


def test_half_precision_statistics_do_not_overflow():
    x = np.tile(np.float16([900, 1100]), 500)
    assert interpreted(lambda x: (x.mean(), x.std()))(x) == (1000, 100)


@pytest.mark.parametrize("function", [*ARITHMETIC, *BITWISE, operator.lt, divmod], ids=name_of)
def test_arithmetic_on_python_numbers(function):
    for a, b in [(7, 2), (-7, 2), (7, -2.0), (1.5, 2)]:
        assert_like_numpy(function, a, b)
        if function is not divmod:
            assert_like_numpy(lambda x, a, b: x * function(a, b), np.float32([1]), a, b)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x * np.add(n, 1),
        lambda x, n: x * (-n + abs(n) ** 2),
        lambda x, n: x * n**-1,
        lambda x, n: x * ((n > 1) + (n > 2)),
        lambda x, n: x * round(n / 2),
        lambda x, n: x * (n // (n - 3)),
        lambda x, n: x * (n << -n),
        lambda x, n: x * np.result_type(x, n).itemsize,
        lambda x, n: np.clip(x.astype(np.uint8), -n, 100 * n),
        lambda x, n: np.isclose(x, n / 3),
    ],
)
def test_what_stays_weak(function):
    assert_like_numpy(function, np.float32([1, 2]), 3)


@pytest.mark.parametrize(
    ("function", "fits", "overflows"),
    [
        (operator.add, (2**63 - 2, 1), (2**63 - 1, 1)),
        (operator.add, (-(2**63), 0), (-(2**63), -(2**63))),
        (operator.sub, (-1, -(2**63)), (0, -(2**63))),
        (operator.sub, (-1, 2**63 - 1), (-2, 2**63 - 1)),
        (operator.mul, (-(2**31), 2**32), (2**31, 2**32)),
        (operator.mul, (3037000499, 3037000499), (2**32, 2**32)),
        (operator.pow, (-2, 63), (2, 63)),
        (operator.pow, (-1, 2**62 + 1), (3, 5000)),
        (operator.lshift, (0, 5000), (1, 64)),
        (operator.floordiv, (-(2**63), 1), (-(2**63), -1)),
        (operator.neg, (2**63 - 1,), (-(2**63),)),
        (operator.abs, (1 - 2**63,), (-(2**63),)),
        (round, (-(2.0**63),), (2.0**63,)),
    ],
)
def test_python_integers_never_wrap(function, fits, overflows):
    assert interpreted(function)(*fits) == function(*fits)
    with pytest.raises(OverflowError, match="int64"):
        interpreted(function)(*overflows)
