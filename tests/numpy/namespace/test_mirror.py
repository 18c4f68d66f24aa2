"""Outside a trace, `tracegrad.numpy` is NumPy."""

import copy
import importlib
import inspect
import pickle
import subprocess
import sys

import numpy as np
import pytest

import tracegrad as tg
import tracegrad.numpy as tnp
from tests.numpy.compare import assert_same
from tracegrad.transforms.jit.watch import Walk


@pytest.mark.parametrize("name", ["numpy", "numpy.linalg", "numpy.fft", "numpy.random"])
def test_every_public_name_is_there(name):
    theirs, ours, starred = importlib.import_module(name), importlib.import_module(f"tracegrad.{name}"), {}
    exec(f"from tracegrad.{name} import *", starred)
    assert starred.keys() - {"__builtins__"} == set(theirs.__all__) == set(dir(ours))
    rebuilt = {"linalg", "fft", "random", "mgrid", "ogrid", "r_", "c_", "vectorize", "__array_namespace_info__"}
    for each in set(theirs.__all__) - rebuilt:
        assert starred[each] is getattr(theirs, each) or starred[each] == getattr(theirs, each), each


def test_missing_names_raise_as_in_numpy():
    with pytest.raises(AttributeError, match="float64"):
        _ = tnp.float_
    assert not hasattr(tnp, "nonsense") and not hasattr(tnp.linalg, "__path__")


@pytest.mark.parametrize(
    "program",
    [
        lambda np: (np.zeros(2), np.arange(3), np.array([[1, 2.5]]), np.eye(2, dtype=np.float32), np.sqrt(2)),
        lambda np: (np.mgrid[:2, :3], np.ogrid[:1:3j], np.r_[1, 2:5], np.c_[[1, 2], [3, 4]]),
        lambda np: (np.add.reduce([1, 2]), np.multiply.outer([1, 2], [3]), np.float32("1.5"), np.int8([1]), np.bool()),
        lambda np: (np.linalg.inv([[2.0]]), np.fft.fftfreq(4), np.random.default_rng(1).normal(size=2)),
        lambda np: (np.vectorize(lambda x: x if x > 0 else 0)([-1, 2]), np.ndarray((0, 2), np.int16)),
    ],
)
def test_results_are_numpys(program):
    assert_same(program(tnp), program(np), exact=True)
    assert list(map(type, program(tnp))) == list(map(type, program(np)))


def test_functions_pass_for_numpys():
    assert (tnp.add.nin, tnp.add.identity, tnp.add.__name__, repr(tnp.add)) == (2, 0, "add", repr(np.add))
    assert isinstance(tnp.add, np.ufunc) and not isinstance(tnp.sum, np.ufunc) and tnp.abs is tnp.absolute
    assert tnp.sum.__doc__ == np.sum.__doc__ and inspect.signature(tnp.sum) == inspect.signature(np.sum)
    assert {tnp.sin: 1}[np.sin] == 1 and tnp.sin != np.cos and "reduce" in dir(tnp.add)
    for each in (tnp.sin, tnp.zeros, tnp.linalg.norm, tnp.float32, tnp.ndarray):
        assert pickle.loads(pickle.dumps(each)) is copy.deepcopy(each) is each
    assert tg.grad(tnp.sin)(0.0) == tg.jit(tnp.exp)(0.0) == 1


def test_classes_pass_for_numpys():
    x = np.ones(2, tnp.float32)
    assert x.dtype.type is np.float32 and x.dtype == tnp.float32 and tnp.float32 == x.dtype.type != tnp.float64
    assert isinstance(x, tnp.ndarray) and isinstance(x[0], tnp.floating) and not isinstance(x[0], tnp.float64)
    assert isinstance(x[0], int | tnp.float32) and issubclass(np.matrix, tnp.ndarray) and tnp.double is tnp.float64
    for module in (np, tnp):
        assert module.issubdtype(x.dtype, tnp.floating) and module.issubdtype(tnp.int8, np.integer)
        assert not module.issubdtype(tnp.int8, tnp.floating)
        assert module.finfo(tnp.float32).bits == 32 and module.iinfo(tnp.int8).max == 127
    assert tnp.isdtype(tnp.int8, "signed integer") and tnp.isdtype(x.dtype, ("bool", tnp.float32))
    assert tnp.isdtype(tnp.int8, tnp.int8) and not tnp.isdtype(x.dtype, tnp.float64)
    assert isinstance(np.random.default_rng(0), tnp.random.Generator)

    class Tagged(tnp.ndarray):
        pass

    assert Tagged.__bases__[0] is np.ndarray and isinstance(x.view(Tagged), Tagged) and not isinstance(x, Tagged)


def test_a_trace_loads_none_of_it_and_tg_has_it():
    program = """
import sys, tracegrad as tg
tg.grad(lambda x: x * x)(1.0)
assert "tracegrad.numpy.mirror" not in sys.modules
assert tg.numpy.pi > 3 and "numpy.random" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_it_needs_no_more_watches_than_numpy():
    def program(np):
        return lambda x: np.linalg.norm(np.sin(x) + np.zeros(3, np.float32))

    assert len(Walk([program(tnp)]).watches) == len(Walk([program(np)]).watches)
