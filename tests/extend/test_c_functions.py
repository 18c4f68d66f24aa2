import ctypes
import ctypes.util
import sys
from ctypes import CFUNCTYPE, POINTER, c_double, c_float, c_int, c_int8, c_int64, c_void_p

import cffi
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal
from scipy import LowLevelCallable
from scipy.special import cython_special

import tracegrad as tg
from tests.gpu.compare import on_gpu
from tests.graphs import normal

LIBM = ctypes.util.find_library("m")
DOUBLES = POINTER(c_double)
X = normal(2, 3)
both_ways = pytest.mark.parametrize("way", [lambda f: f, tg.jit], ids=["plain", "jit"])


def libm(name, restype, *argtypes):
    function = ctypes.CDLL(LIBM)[name]
    function.restype, function.argtypes = restype, argtypes
    return function


def from_cffi():
    ffi = cffi.FFI()
    ffi.cdef("double j0(double);")
    from_cffi.library = ffi.dlopen(LIBM)
    return from_cffi.library.j0


SOURCES = {
    "ctypes": lambda: libm("j0", c_double, c_double),
    "cffi": from_cffi,
    "low level": lambda: LowLevelCallable(libm("j0", c_double, c_double)),
    "cython": lambda: LowLevelCallable.from_cython(cython_special, "j0"),
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_a_scalar_function_is_mapped_with_no_python(source):
    op = tg.as_op(source(), float)
    f, events = tg.jit(lambda x: op(x) + 1), []
    assert_allclose(op(X), scipy.special.j0(X))
    f(X), f(X)
    sys.setprofile(lambda frame, event, _: event == "call" and events.append(frame.f_code.co_name))
    try:
        got = f(X)
    finally:
        sys.setprofile(None)
    assert events == []
    assert_allclose(got, scipy.special.j0(X) + 1)


def test_the_programs_code_is_the_same_for_every_function():
    def code(name):
        return tg.jit(tg.as_op(libm(name, c_double, c_double), float)).lower(X).llvm_ir()

    assert code("j0") == code("j1")


@both_ways
def test_broadcasting_conversion_and_empty_arrays(way):
    jn = way(tg.as_op(libm("jn", c_double, c_int, c_double), lambda n, x: x.dtype))
    x, n = normal(3, dtype="f4"), np.arange(2)[:, None]
    assert_array_equal(jn(n, x), scipy.special.jv(n, x.astype(float)).astype("f4"), strict=True)
    assert_allclose(jn(2, 0.5), scipy.special.jv(2, 0.5))
    assert jn(1, np.ones((0, 2))).shape == (0, 2)
    with pytest.raises(OverflowError, match="int32"):
        jn(2**40, 0.5)
    with pytest.raises(TypeError, match="parameter 0 of jn must be int32"):
        jn(0.5, 0.5)


def test_narrow_types():
    hypot = tg.as_op(libm("hypotf", c_float, c_float, c_float), np.float32)
    assert_array_equal(hypot(np.float32([3, 5]), np.float32([4, 12])), np.float32([5, 13]), strict=True)
    halve = tg.as_op(CFUNCTYPE(c_int8, c_int8)(lambda n: n // 2), np.int8)
    assert_array_equal(tg.jit(halve)(np.int8([-128, 7])), np.int8([-64, 3]), strict=True)


def test_vmap_run_time_sizes_and_derivatives():
    j1 = tg.as_op(libm("j1", c_double, c_double), float)
    j0 = tg.as_op(libm("j0", c_double, c_double), float, jvp=lambda xs, ts: -j1(*xs) * ts[0])
    f = tg.jit(tg.vmap(tg.grad(lambda x: j0(x).sum())), dynamic=True)
    for x in (X, normal(4, 5)):
        assert_allclose(f(x), -scipy.special.j1(x))
    power = tg.as_op(libm("pow", c_double, c_double, c_double), float)
    assert_allclose(tg.vmap(power, (None, 0))(X**2, X[0]), (X**2) ** X[0, :, None, None])
    assert_allclose(tg.vmap(power, (None, 0))(2.0, X[0]), 2 ** X[0])


def test_user_data():
    scale = c_double(3)
    function = CFUNCTYPE(c_double, c_double, c_void_p)(lambda x, data: x * c_double.from_address(data).value)
    op = tg.as_op(LowLevelCallable(function, ctypes.cast(ctypes.pointer(scale), c_void_p)), float)
    assert_array_equal(tg.jit(op)(X), 3 * X)


@CFUNCTYPE(c_int, DOUBLES, c_int, c_double, DOUBLES)
def running_total(x, n, scale, out):
    for i in range(n):
        out[i] += scale * x[i] + (out[i - 1] if i else 0)
        x[i] = np.nan
    return 7 if scale < 0 else 0


@both_ways
def test_arrays_are_copies_results_start_as_zeros_and_a_status_raises(way):
    op, x = tg.as_op(running_total, lambda x: x, name="total"), normal(4)
    implied, explicit, same = way(lambda x: (op(x, 2.0), op(x, 2, 1.0), x + 0))(x)
    assert_allclose(implied, 2 * np.cumsum(normal(4)))
    assert_allclose(explicit, [*np.cumsum(normal(4))[:2], 0, 0])
    assert_array_equal([x, same], [normal(4)] * 2)
    with pytest.raises(RuntimeError, match=r"total returned the status 7.*test_c_functions"):
        way(lambda x: op(x, -1.0))(x)


def test_arrays_of_run_time_sizes_under_vmap():
    f = tg.jit(tg.vmap(tg.as_op(running_total, lambda x: x), (0, None)), dynamic=True)
    for x in (X, normal(3, 5)):
        assert_allclose(f(x, 1.0), np.cumsum(x, 1))
    assert f.cache_info().compiles == 1


@both_ways
def test_a_returned_number_is_the_first_result(way):
    frexp = tg.as_op(libm("frexp", c_double, c_double, POINTER(c_int)), (((), float), ((), np.int32)))
    assert way(frexp)(12.0) == (0.75, 4)
    ffi = cffi.FFI()
    dot = ffi.callback(
        "double(const float *, const float *, size_t)", lambda x, y, n: sum(x[i] * y[i] for i in range(n))
    )
    assert way(tg.as_op(dot, ((), float)))(np.arange(3.0), np.arange(6)[::2]) == 10


def test_ndpointer():
    pointer = np.ctypeslib.ndpointer(np.int16)
    copy = ctypes.CDLL(None)["bcopy"]
    copy.restype, copy.argtypes = None, [pointer, pointer, ctypes.c_size_t]
    op = tg.as_op(copy, lambda x: (x.shape, np.int16))
    assert_array_equal(tg.jit(lambda x: op(x, 2 * x.size))(np.int8([1, -2])), np.int16([1, -2]), strict=True)


ADD = CFUNCTYPE(None, DOUBLES, DOUBLES, DOUBLES, c_int64)(lambda *_: None)


def test_sizes_that_differ_only_at_run_time_are_refused():
    op = tg.as_op(ADD, lambda x: x)
    with pytest.raises(ValueError, match="differ"):
        tg.jit(lambda x: op(x[x > 0], x[x < 9]))(normal(6))


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: tg.as_op(ctypes.CDLL(LIBM).j0, float), TypeError, "j0.argtypes"),
        (lambda: tg.as_op(CFUNCTYPE(c_double)(), float), ValueError, "null"),
        (lambda: tg.as_op(libm("nan", c_double, ctypes.c_char_p), float), tg.UnsupportedError, "c_char_p"),
        (lambda: tg.as_op(ctypes.PYFUNCTYPE(c_double)(float), float), tg.UnsupportedError, "GIL"),
        (lambda: tg.as_op(cffi.FFI().new("int *"), float), tg.UnsupportedError, r"int \*"),
        (lambda: tg.as_op(SOURCES["ctypes"](), float)(X, X), TypeError, "takes 1 arguments"),
        (lambda: tg.as_op(SOURCES["ctypes"](), int)(X), TypeError, "returns float64"),
        (lambda: tg.as_op(SOURCES["ctypes"](), (4, float))(X), ValueError, r"f64\[2, 3\].*f64\[4\]"),
        (lambda: tg.as_op(ADD, np.float32)(X, X), TypeError, "writes float64"),
        (lambda: tg.as_op(ADD, lambda x: x)(X, X[0]), ValueError, "pass its sizes"),
        (lambda: tg.as_op(ADD, float)(X), TypeError, "was given 1"),
        (lambda: tg.as_op(ADD, X)(X, X, np.arange(2)), TypeError, "is one number"),
        (lambda: tg.as_op(ADD, float, vectorized=True), ValueError, "cannot be vectorized"),
        (lambda: tg.as_op(ADD, X)(X, X, np.uint64(2**63)), OverflowError, "cannot hold"),
        (lambda: tg.as_op(ADD, None)(X, X, X), TypeError, "ordered=True"),
        (lambda: tg.as_op(libm("cos", c_int, c_double), float)(X), TypeError, "set the function's restype"),
        (lambda: tg.as_op(3, float), TypeError, "needs a Python"),
    ],
)
def test_mistakes(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


def test_on_a_gpu(gpu):
    op, x = tg.as_op(SOURCES["ctypes"](), np.float32), X.astype("f4")
    with pytest.warns(RuntimeWarning):
        assert_allclose(on_gpu(lambda x: op(x * 2))(x), scipy.special.j0(x * 2), rtol=1e-5)
