"""What plain NumPy cannot dispatch is refused at the user's line, with the fix. And the fix works."""

import numpy as np
import pytest

import tracegrad as tg
import tracegrad.numpy as tnp
from tests.numpy.compare import assert_same

X = np.array([0.5, -1.5])
STATEMENTS = [
    "out = np.zeros(2); out[0] = x[0]",
    "out = np.zeros(2); out[:] = x",
    "out = np.zeros(2); out[0] += x[0]",
    "out = np.zeros(2); out += x",
    "out = np.zeros(2); out.fill(x[0])",
    "out = np.array([x[0], x[1]])",
    "out = np.asarray(x)",
    "out = np.float64(x[0])",
    "out = np.full(2, x[0])",
    "out = np.fromiter(x, float)",
    "out = np.sum([x[0], x[1]])",
]
# Under `jit` and `grad` these can be answered for each value of the index; under `vmap` there is no one value.
INDEXING = [
    "out = np.arange(2.0)[x.argmax()]",
    "out = np.zeros(2); out[x > 0] = 1",
    "out = np.zeros(2, bool); out[0] = x[0] > 0",
]


def program(statement, module):
    scope = {"np": module}
    exec(compile(f"def f(x):\n    {statement}\n    return out.sum()", "theirs.py", "exec"), scope)
    return scope["f"]


def over_rows(f):
    return lambda x: tg.vmap(f)(np.stack([x, -x]))


CASES = [(each, how) for each in STATEMENTS for how in (tg.jit, tg.grad)] + [(each, over_rows) for each in INDEXING]


@pytest.mark.parametrize(("statement", "transform"), CASES)
def test_the_error_names_the_fix(statement, transform):
    with pytest.raises(tg.TracerError, match=r"import tracegrad\.numpy as np.*\(at theirs\.py:2\)") as raised:
        transform(program(statement, np))(X)
    assert str(raised.traceback[-1].path) == "theirs.py"


@pytest.mark.parametrize("statement", STATEMENTS + INDEXING)
def test_the_fix_works(statement):
    plain = program(statement, np)
    assert_same(over_rows(program(statement, tnp))(X), np.array([plain(X), plain(-X)]))


def test_a_users_own_error_is_left_alone():
    def f(x):
        try:
            return float(x)
        except TypeError as error:
            raise ValueError("mine") from error

    with pytest.raises(ValueError, match=r"^mine$"):
        tg.jit(f)(1.0)


def test_constructors_are_traced_when_they_are_like_a_traced_array():
    def made(x):
        n, pair = x.shape[0], [x[0], 2.0]
        out = np.zeros(2, like=x)
        out[0] = x[1]
        sized = [make(n, like=x) for make in (np.arange, np.eye, np.identity, np.ones)] + [np.tri(3, n, like=x)]
        makers = np.array, np.asarray, np.asanyarray, np.ascontiguousarray, np.asfortranarray, np.require
        others = np.full(n, x[0], like=x), np.fromfunction(np.add, (n, 2), like=x), np.fromiter(pair, float, like=x)
        return [out, *sized, *(make(pair, like=x) for make in makers), *others, np.empty(0, like=x)]

    compiled = tg.jit(made, dynamic=True)
    for x in X, np.arange(5.0):
        assert_same(compiled(x), made(x))
    assert compiled.cache_info().traces == 1
