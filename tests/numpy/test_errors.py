"""Mistakes raise NumPy's type of error, with the shapes and the user's line. Nothing is ignored in silence."""

import numpy as np
import pytest

import tracegrad as tg
from tests.numpy.compare import assert_like_numpy, interpreted

X = np.arange(6.0).reshape(2, 3)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x + np.ones(4), r"\(2, 3\) \(4,\)"),
        (lambda x: x @ x, r"\(2, 3\) and \(2, 3\)"),
        (lambda x: x @ 2, r"\(2, 3\) and \(\)"),
        (lambda x: np.dot(x, x), r"\(2, 3\) and \(2, 3\)"),
        (lambda x: np.einsum("ij,jk", x, x), r"\(2, 3\) \(2, 3\)"),
        (lambda x: np.einsum("ijk", x), r"\(2, 3\)"),
        (lambda x: np.einsum("i$", x), "letters"),
        (lambda x: np.einsum("ij->ii", x), "once"),
        (lambda x: np.einsum("ij,jk", x), "2 operands"),
        (lambda x: x.reshape(4, -1), r"\(2, 3\) into shape \(4, -1\)"),
        (lambda x: x.reshape(-1, -1), "reshape"),
        (lambda x: x.transpose(0), r"\(2, 3\)"),
        (lambda x: x.sum(2), "axis 2"),
        (lambda x: x.sum((0, 0)), "repeated"),
        (lambda x: x.sum(0.5), "integer"),
        (lambda x: x[:0].max(), r"\(0, 3\)"),
        (lambda x: x.max(where=x > 0), "initial"),
        (lambda x: x.sum(where=x), "boolean"),
        (lambda x: np.average(x, weights=x - x), "sum to zero"),
        (lambda x: np.average(x, 0, x[0]), r"\(3,\).*\(2, 3\)"),
        (lambda x: np.concatenate([x, x.T]), r"\(2, 3\) \(3, 2\)"),
        (lambda x: np.stack([x, x.T]), r"\(2, 3\) \(3, 2\)"),
        (lambda x: x + [x[0], x[0, 0]], r"\(3,\) \(\)"),  # noqa: RUF005
        (lambda x: np.split(x, 2, 1), "equal"),
        (lambda x: np.broadcast_to(x, (3, 3)), r"\(2, 3\) to \(3, 3\)"),
        (lambda x: np.pad(x, -1), "negative"),
        (lambda x: np.pad(x, 1, "edge", constant_values=1), "edge"),
        (lambda x: np.repeat(x, -1), "negative"),
        (lambda x: np.linalg.norm(x[0], "fro"), "order"),
        (lambda x: x[2], "index 2 is out of bounds for axis 0 with size 2"),
        (lambda x: x[0, 0, 0], "too many"),
        (lambda x: x[..., ...], "single ellipsis"),
        (lambda x: x[0.5], "valid indices"),
        (lambda x: x[x], "float64"),
        (lambda x: x[::0], "zero"),
        (lambda x: x[[0, 1], [0, 1, 2]], r"\(2,\) \(3,\)"),
        (lambda x: x[np.ones(3, bool)], r"\(3,\).*\(2,\)"),
        (lambda x: x & x, "bitwise_and"),
        (lambda x: -(x > 0), "boolean negative"),
        (lambda x: x.astype(np.uint8) + 256, "256"),
        (lambda x: x.astype(int) ** -1, "negative integer powers"),
    ],
)
def test_mistakes(function, message):
    assert_like_numpy(function, X)
    with pytest.raises(Exception, match=message) as raised:
        interpreted(function)(X)
    assert f"test_errors.py:{function.__code__.co_firstlineno}" in raised.exconly()


@pytest.mark.parametrize("mode", ["interpret", "compile"])
@pytest.mark.parametrize(
    ("function", "good", "bad", "error", "message"),
    [
        (lambda x, i: x[:, i], np.array([2, -3]), np.array([2, -4]), IndexError, "-4 .* axis 1 with size 3"),
        (lambda x, i: x[i], 1, 2, IndexError, "2 .* axis 0 with size 2"),
        (lambda x, i: np.take(x, i), np.uint8(5), np.uint8(255), IndexError, "255"),
        (lambda x, n: x.astype(np.int8) + n, -128, -129, OverflowError, "-129 out of bounds for int8"),
        (lambda x, n: x * (n * n), 2**31, 2**32, OverflowError, "int64"),
        (lambda x, n: x * (1 // n), 1, 0, ZeroDivisionError, "by zero"),
        (lambda x, n: x.astype(int) ** n, 2, -2, ValueError, "negative integer powers"),
    ],
)
def test_errors_at_run_time(function, good, bad, error, message, mode):
    jitted = tg.jit(function, mode=mode)
    np.testing.assert_array_equal(jitted(X, good), function(X, good))
    with pytest.raises(error, match=message):
        jitted(X, bad)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: np.matmul(x, x, axes=[(0, 1), (1, 0), (0, 1)]), "'axes'"),
        (lambda x: x.ravel("K"), "order='K'"),
        (lambda x: x.astype(str), "not supported"),
    ],
)
def test_what_is_not_supported(function, message):
    with pytest.raises(tg.UnsupportedError, match=message):
        interpreted(function)(X)
