"""`Executable`: checked inputs, run-time sizes, host calls, and failures as exceptions."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tracegrad import ops
from tracegrad.ir import Origin, Type
from tracegrad.ir.dtypes import FLOAT64, INT64
from tracegrad.ops import Builder
from tracegrad.ops.effects import check, host_call
from tracegrad.runtime.executable import compile_graph

VECTOR = Type(FLOAT64, (3,))
X = np.array([1.0, 2.0, 4.0])


def calling(*functions):
    """x -> functions[-1](...functions[0](x + 1)) * 2, with the functions on the host."""
    builder = Builder()
    x = builder.input(VECTOR) + 1.0
    for function in functions:
        (x,) = builder.apply(host_call, [x], {"function": function, "results": (VECTOR,)})
    return compile_graph(builder.finish([x * 2.0]))


def test_inputs_are_checked_and_conformed():
    builder = Builder()
    x = builder.input(VECTOR)
    run = compile_graph(builder.finish([x * x, x.sum([0])]))
    for form in (X, X.astype(">f8"), np.repeat(X, 2)[::2], X.tolist()):
        squares, total = run([form])
        assert_array_equal(squares, X * X)
        assert type(total) is np.ndarray and total == 7
    with pytest.raises(ValueError, match=r"\(2,\).*\(3,\)"):
        run([X[:2]])
    with pytest.raises(TypeError, match="float32"):
        run([X.astype("f4")])
    with pytest.raises(TypeError, match="takes 1 arrays"):
        run([X, X])


def test_run_time_sizes():
    builder = Builder()
    size = builder.input(Type(INT64))
    x = builder.input(Type(FLOAT64, (size.value, 3)))
    run = compile_graph(builder.finish([x + x, x.sum([0])]))
    for rows in (5, 0, 1000):
        x = np.arange(rows * 3.0).reshape(3, rows).T
        doubled, sums = run([np.array(rows), x])
        assert_array_equal(doubled, x + x, strict=True)
        assert_array_equal(sums, x.sum(0))
        assert doubled.flags.owndata
    with pytest.raises(ValueError, match=r"\(1000, 3\).*\(1001, 3\)"):
        run([np.array(1001), x])


def test_a_run_time_size_too_large_to_allocate():
    builder = Builder()
    size, x = builder.input(Type(INT64)), builder.input(Type(FLOAT64))
    run = compile_graph(builder.finish([ops.broadcast(x, shape=(size.value,), axes=(0,))]))
    with pytest.raises(MemoryError):
        run([np.array(2**50), np.array(1.0)])
    assert_array_equal(run([np.array(2), np.array(1.0)])[0], [1, 1])


def test_the_check_that_failed_is_the_one_reported():
    builder = Builder(Origin("model.py", 1))
    i = builder.input(Type(INT64))
    i = check(i, i >= 0, error=ValueError, message="{} is negative")
    builder.origin = Origin("model.py", 2)
    run = compile_graph(builder.finish([check(i, i < 5, error=IndexError, message="{} is large")]))
    with pytest.raises(ValueError, match=r"^-3 is negative \(at model.py:1\)"):
        run([np.array(-3)])
    with pytest.raises(IndexError, match=r"^7 is large \(at model.py:2\)"):
        run([np.array(7)])
    assert run([np.array(4)]) == [4]


def test_host_functions_run_in_order_on_copies():
    seen = []
    functions = [lambda x, k=k: seen.append(x) or [x * 2 + k] for k in range(10)]
    (got,), want = calling(*functions)([X]), X + 1
    for k in range(10):
        assert_array_equal(seen[k], want)
        want = want * 2 + k
    assert_array_equal(got, want * 2)


@pytest.mark.parametrize("error", [ZeroDivisionError("mine"), KeyboardInterrupt()])
def test_a_host_function_raises_its_own_exception(error):
    def fail(x):
        raise error

    later = []
    with pytest.raises(type(error)) as caught:
        calling(fail, lambda x: later.append(x) or [x])([X])
    assert caught.value is error and not later


def test_a_host_function_of_the_wrong_type():
    with pytest.raises(TypeError, match="declared"):
        calling(lambda x: [x[:2]])([X])


def test_a_host_function_may_call_the_same_program():
    def recurse(x):
        return run([x]) if x[0] < 4 else [x]

    run = calling(recurse)
    assert_array_equal(run([X])[0], (X + 3) * 8)
