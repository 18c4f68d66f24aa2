import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tracegrad as tg
from tests.graphs import normal
from tracegrad.extend import load_npy

X = normal(4, 3)


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "x.npy", X)
    return tmp_path / "x.npy"


@pytest.mark.parametrize("mmap", [False, True])
def test_the_file_is_read_on_each_call(path, mmap):
    f = tg.jit(lambda w: (load_npy(path, X, mmap=mmap) * w).sum(0))
    assert_array_equal(tg.grad(lambda w: f(w).sum())(np.ones(3)), X.sum(0))
    for contents in (X, np.asfortranarray(X + 1), (X + 2).astype(">f8")):
        np.save(path, contents)
        assert_array_equal(f(1.0), contents.sum(0))
        assert_array_equal(load_npy(path, X, mmap=mmap), contents)
    assert f.cache_info().traces == 1


def test_sizes_that_the_file_decides(path):
    f = tg.jit(lambda: load_npy(path, ((None, 3), float)) * 2)
    for n in (2, 7, 0):
        np.save(path, normal(n, 3))
        assert_array_equal(f(), normal(n, 3) * 2)
    assert f.cache_info().compiles == 1


def test_python_may_branch_on_the_contents(path):
    f = tg.jit(lambda: 1 if load_npy(path, ((), int)) > 0 else 2)
    for number, answer in ((5, 1), (-5, 2)):
        np.save(path, number)
        assert f() == answer


def test_rows_and_paths_from_traced_values(path):
    np.save(path.with_name("0.npy"), X), np.save(path.with_name("1.npy"), -X[:3])

    def step(_, i):
        return None, load_npy(lambda i: path.with_name(f"{i}.npy"), ((None, 3), float), i, rows=[i, 2], mmap=True)

    assert_array_equal(tg.jit(lambda: tg.scan(step, None, np.arange(2))[1])(), [X[[0, 2]], -X[[1, 2]]])
    with pytest.raises(IndexError, match="4"):
        tg.jit(lambda i: load_npy(path, X, rows=i))(4)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda path: np.save(path, X.astype("f4")), TypeError, "holds float32, but float64"),
        (lambda path: np.save(path, X.T), ValueError, r"shape \(3, 4\), but \(4, 3\)"),
        (lambda path: np.save(path, np.array([Trap()])), ValueError, "not a whole .npy file"),
        (lambda path: path.write_bytes(path.read_bytes()[:-8]), ValueError, "not a whole .npy file"),
        (lambda path: path.write_bytes(b""), ValueError, "not a whole .npy file"),
        (lambda path: path.unlink(), FileNotFoundError, "x.npy"),
    ],
)
def test_a_file_that_does_not_fit(path, spoil, error, message):
    spoil(path)
    with pytest.raises(error, match=f"(?s){message}.*test_files.py"):
        tg.jit(lambda: load_npy(path, X))()
