"""Traced arrays and their namespace follow the Array API standard, for which `array_api_strict` speaks."""

import inspect
import os
import subprocess
import sys

import array_api_compat
import array_api_strict as strict
import numpy as np
import pytest

import tracegrad as tg
import tracegrad.numpy as tnp
from tests.numpy.compare import interpreted

VERSION = "2024.12"
ARRAYS = {
    "x": np.array([[0.5, -0.25, 0.5], [0.75, 0.0, -0.5]]),
    "s": np.array([2.5, -1.5, 0.25], np.float32),
    "k": np.array([[3, 1, 3], [2, 1, 5]], np.int16),
    "u": np.array([2, 0, 1], np.uint8),
    "i": np.array([2, 0, -1]),
    "b": np.array([[True, False, True], [False, False, True]]),
    "odd": np.array([np.nan, -np.inf, -0.0, np.nan, 1.5]),
}
_UNARY = """
abs acos acosh asin asinh atan atanh bitwise_invert ceil conj cos cosh exp expm1 floor isfinite isinf isnan log log10
log1p log2 logical_not negative positive real reciprocal round sign signbit sin sinh sqrt square tan tanh trunc
all any argmax argmin count_nonzero max mean min prod std sum var nonzero sort argsort flip unstack
unique_all unique_counts unique_inverse unique_values zeros_like ones_like asarray from_dlpack
"""
_BINARY = """
add atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor copysign divide equal floor_divide
greater greater_equal hypot less less_equal logaddexp logical_and logical_or logical_xor maximum minimum multiply
nextafter not_equal pow remainder subtract
"""
UNARY, BINARY = _UNARY.split(), _BINARY.split()
PAIRS = ["x, s", "s, x", "k, u", "b, b", "s, 2.0", "2, k", "True, b", "odd, odd"]
CALLS = (
    """
xp.arange(1, stop=7, step=2, dtype=xp.int8, device=x.device); xp.arange(0.5, 2); xp.empty((0, 2), dtype=xp.int8)
xp.asarray(x, dtype=xp.float32, device=x.device, copy=True); xp.asarray([[1, 2]]); xp.asarray(True); xp.eye(2, 3, k=1)
xp.empty_like(x[:0, :], dtype=xp.int8, device=x.device); xp.full((2,), fill_value=1.5, device=x.device)
xp.full_like(k, fill_value=2, dtype=xp.float32, device=k.device); xp.linspace(0, 1, num=4, endpoint=False)
xp.linspace(0, 1, 3, dtype=xp.float32, device=x.device); xp.meshgrid(s, s[:2], indexing="ij"); xp.ones(shape=2)
xp.zeros((2, 1), dtype=xp.bool, device=x.device); xp.tril(x, k=1); xp.triu(k, k=-1); xp.from_dlpack(x, copy=True)
xp.astype(x, xp.int8, copy=False, device=x.device); xp.broadcast_arrays(x, s); xp.broadcast_to(s, shape=(2, 3))
xp.can_cast(s, xp.float64); xp.can_cast(k, xp.int8); xp.isdtype(k.dtype, kind=("bool", "integral"))
xp.result_type(k, u, xp.int8, 1) == xp.int16; xp.result_type(s, 1.0) == xp.float32; xp.finfo(s).dtype == xp.float32
xp.finfo(s).eps; xp.finfo(x).smallest_normal; xp.finfo(xp.float32).bits; xp.iinfo(k).min; xp.iinfo(xp.uint8).max
xp.clip(x, min=0.0, max=0.6); xp.clip(k, max=2); xp.clip(x, x[0, :]); xp.clip(u); xp.clip(s, 0, 1); xp.clip(u, -1, 300)
xp.take(x, i, axis=1); xp.take(s, i); xp.take_along_axis(x, xp.argsort(x)); xp.take_along_axis(k, i[None, 1:2], axis=1)
xp.imag(xp.astype(s, xp.complex64) * 2j); xp.conj(xp.asarray([1j, 2])); xp.real(xp.exp(xp.full((2,), 1j)))
xp.matmul(x, s); xp.matrix_transpose(x); xp.tensordot(x, x, axes=([0], [0])); xp.vecdot(x, x, axis=-2); x @ x.mT; x.T
xp.concat([x, x], axis=None); xp.concat((k, u[None, :])); xp.expand_dims(x, axis=-1); xp.flip(x, axis=(0,))
xp.moveaxis(x, 0, -1); xp.permute_dims(x, axes=(1, 0)); xp.repeat(x, 2, axis=0); xp.repeat(s, u); xp.tile(s, (2, 1))
xp.reshape(x, shape=(-1, 2), copy=True); xp.roll(x, shift=(1, 1), axis=(0, 1)); xp.squeeze(x[:1, :], axis=0)
xp.stack([x, x], axis=-1); xp.unstack(x, axis=1); xp.argmax(x, axis=1, keepdims=True); xp.argmin(k, keepdims=True)
xp.count_nonzero(x, axis=(0,), keepdims=True); xp.where(b, x, 1.0); xp.where(b, 0, k); xp.where(b, s, x)
xp.searchsorted(xp.sort(s), x, side="right"); xp.searchsorted(s, s, sorter=xp.argsort(s)); xp.diff(k, axis=0, n=1)
xp.sort(x, descending=True); xp.sort(k, axis=0, descending=True, stable=False); xp.argsort(k, axis=0, stable=True)
xp.argsort(k, descending=True); xp.argsort(k, axis=0, descending=True, stable=True); xp.argsort(u, descending=True)
xp.cumulative_sum(u); xp.cumulative_sum(x, axis=1, include_initial=True); xp.cumulative_prod(k, axis=0, dtype=xp.int32)
xp.cumulative_prod(s, include_initial=True); xp.max(x, axis=(0, 1), keepdims=True); xp.min(k, axis=-1)
xp.mean(x, axis=0, keepdims=True); xp.prod(u, dtype=xp.uint8); xp.sum(s, axis=0, dtype=xp.float64, keepdims=True)
xp.std(x, axis=1, correction=1); xp.var(s, correction=0.5, keepdims=True); xp.all(k, axis=0, keepdims=True)
xp.any(b, axis=(1,)); xp.diff(x, n=2, prepend=x, append=x); xp.e; xp.inf; xp.pi; xp.nan; x[:, xp.newaxis, 1]
x.ndim; x.size; x.shape; x.to_device(x.device); x[..., ::-1]; x[i[1:], i[:2]]; x[b]; x[xp.any(b, axis=1)]; s[i[0]]
""".replace("\n", ";")
    .strip(";")
    .split(";")
)


@pytest.fixture(autouse=True)
def standard_version():
    with strict.ArrayAPIStrictFlags(api_version=VERSION), np.errstate(all="ignore"):
        yield


def flat(result):
    return [leaf for part in result for leaf in flat(part)] if isinstance(result, list | tuple) else [result]


def by_standard(expression):
    return eval(expression, {"xp": strict, **{name: strict.asarray(x) for name, x in ARRAYS.items()}})


def assert_conforms(expression, want):
    got = interpreted(lambda arrays: eval(expression, {"xp": arrays["x"].__array_namespace__(), **arrays}))(ARRAYS)
    assert getattr(got, "_fields", None) == getattr(want, "_fields", None)
    for ours, theirs in zip(flat(got), flat(want), strict=True):
        if hasattr(theirs, "__dlpack__"):
            theirs = np.from_dlpack(theirs)
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), expression
        if expression.startswith("xp.unique_values"):  # their order is open
            ours, theirs = np.sort(ours), np.sort(theirs)
        np.testing.assert_allclose(ours, theirs, 1e-6, err_msg=expression)


@pytest.mark.parametrize("name", UNARY + BINARY)
def test_functions_on_every_kind_of_array_that_the_standard_allows(name):
    allowed = 0
    for operands in ARRAYS if name in UNARY else PAIRS:
        expression = f"xp.{name}({operands})"
        try:
            want = by_standard(expression)
        except (TypeError, ValueError):
            continue
        assert_conforms(expression, want)
        allowed += 1
    assert allowed


@pytest.mark.parametrize("expression", [call.strip() for call in CALLS])
def test_the_standards_signatures(expression):
    assert_conforms(expression, by_standard(expression))


def test_no_function_is_left_out():
    later_versions = {"broadcast_shapes", "isin"}
    functions = {name for name in strict.__all__ if inspect.isfunction(getattr(strict, name)) and "_flags" not in name}
    tested = {name for name in functions if name in UNARY + BINARY or any(f"xp.{name}(" in call for call in CALLS)}
    assert functions - tested - later_versions == {"__array_namespace_info__"}


def test_the_namespace_describes_itself():
    def inspect_it(x):
        xp = x.__array_namespace__(api_version=VERSION)
        assert xp is tnp is array_api_compat.array_namespace(x, 1.0) and xp.__array_api_version__ == VERSION
        info, theirs = xp.__array_namespace_info__(), strict.__array_namespace_info__()
        assert info.capabilities() == theirs.capabilities()
        assert info.devices() == [info.default_device()] == [array_api_compat.device(x)]
        assert info.default_dtypes(device=x.device).keys() == theirs.default_dtypes().keys()
        assert info.default_dtypes()["real floating"] == xp.zeros(1).dtype == xp.float32
        assert info.dtypes(kind="integral").keys() == theirs.dtypes(kind="integral").keys()
        assert theirs.dtypes().keys() == info.dtypes().keys()
        return x

    with tg.config(default_float="float32"):
        tg.jit(inspect_it)(np.ones(2))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x.__array_namespace__(api_version="2019.12"), ValueError, "2024.12"),
        (lambda x: x.to_device("cuda"), ValueError, "cpu"),
        (lambda x: x.to_device("cpu", stream=1), ValueError, "stream"),
        (lambda x: tnp.ones_like(x, device="cuda"), ValueError, "cpu"),
    ],
)
def test_what_is_missing_raises(function, error, message):
    with pytest.raises(error, match=message):
        tg.jit(function)(np.eye(2))


def test_descending_order_outside_a_trace():
    assert tnp.sort([[1, 3], [2, 0]], axis=None, descending=True).tolist() == [3, 2, 1, 0]
    assert tnp.argsort([[1, 3], [1, 3]], axis=None, descending=True).tolist() == [1, 3, 0, 2]


def test_scipy_runs_and_differentiates_on_traced_arrays():
    """In a process of its own, since SciPy reads its switch on import."""
    program = """
import numpy as np, scipy.integrate, scipy.special, scipy.stats, tracegrad as tg
x = np.random.default_rng(0).uniform(0.5, 2, 7)
for f in (
    scipy.special.softmax, scipy.special.log_softmax, scipy.special.logsumexp, scipy.integrate.trapezoid,
    scipy.stats.gmean, scipy.stats.zscore, scipy.stats.skew, scipy.stats.sem, scipy.stats.variation,
    scipy.special.gammaln, lambda x: scipy.special.polygamma(1, x), lambda x: scipy.special.gammainc(2.0, x),
):
    np.testing.assert_allclose(tg.jit(f)(x), f(x), 1e-12, err_msg=f.__name__)
    tg.verify_grad(f, (x,))
"""
    subprocess.run([sys.executable, "-c", program], check=True, env={**os.environ, "SCIPY_ARRAY_API": "1"})
