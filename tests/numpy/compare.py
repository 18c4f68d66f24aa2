"""Compares traced code with what NumPy itself does."""

import ml_dtypes
import numpy as np
import pytest

import tracegrad as tg

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
DTYPES = [*map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]), BFLOAT16]
_TOLERANCES = {"float64": 1e-12, "float32": 2e-6, "float16": 2e-3, "bfloat16": 2e-2}


def interpreted(function):
    return tg.jit(function, mode="interpret", stabilize=False)


def assert_same(got, want, context="", exact=False):
    """In structure, Python type, dtype, shape and value."""
    got, want = tg.tree.flatten(got), tg.tree.flatten(want)
    assert got[1] == want[1], context
    for position, (ours, theirs) in enumerate(zip(got[0], want[0], strict=True)):
        where = f"result {position} {context}"
        assert isinstance(ours, np.ndarray) == isinstance(theirs, np.ndarray), where
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), where
        if ours.dtype.kind == "c" and not exact:  # the error is measured against the modulus
            tolerance = _TOLERANCES[ours.real.dtype.name]
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance / 10, err_msg=where)
            continue
        tolerance = _TOLERANCES.get(ours.dtype.name)
        if tolerance is None:
            np.testing.assert_array_equal(ours, theirs, where)
            continue
        ours, theirs = ours.astype(float), theirs.astype(float)
        if exact:
            np.testing.assert_array_equal(ours, theirs, where)
            assert (np.signbit(ours) == np.signbit(theirs))[theirs == 0].all(), where
        else:
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance / 10, err_msg=where)


def assert_like_numpy(function, *args, context="", exact=False, jit=interpreted):
    """Gives what NumPy gives, or raises the built-in type that NumPy raises."""
    context = f"{context} {args!r}"
    with np.errstate(all="ignore"):
        try:
            want = function(*args)
        except Exception as error:
            builtin = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
            with pytest.raises(builtin) as raised:
                jit(function)(*args)
                pytest.fail(f"NumPy raises {error!r} for {context}")
            assert not isinstance(raised.value, tg.TracerError), context
        else:
            assert_same(jit(function)(*args), want, context, exact)
