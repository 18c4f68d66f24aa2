"""Compares two functions in value and in every kind of derivative."""

import numpy as np

import tracegrad as tg
from tests.graphs import assert_agree
from tracegrad import ops
from tracegrad.trace import current_trace, lift


def arrays(tree):
    return [np.asarray(leaf) for leaf in tg.tree.leaves(tree)]


def total(tree):
    return sum(np.sum(np.sin(x)) for x in tg.tree.leaves(tree))


def derivatives(f, forward=True):
    """The value, a gradient, second derivatives both ways round and, with `forward`, a tangent."""

    def all_of(*args):
        direction = tg.tree.map(np.cos, args)
        slope = tg.grad(lambda args: total(f(*args)))
        found = [f(*args), slope(args), tg.grad(lambda args: total(slope(args)))(args)]
        found.append(tg.jvp(slope, (args,), (direction,))[1])
        return [*found, tg.jvp(f, args, direction)[1]] if forward else found

    return all_of


def assert_same_derivatives(f, oracle, *args, forward=True, tolerance=1e-11):
    """`f`, interpreted and compiled, agrees with `oracle`."""
    want = arrays(derivatives(oracle, forward)(*args))
    assert_agree(arrays(derivatives(f, forward)(*args)), want, tolerance)
    assert_agree(arrays(tg.jit(derivatives(f, forward))(*args)), want, tolerance)


def report(log, x):
    """An ordered effect, which adds the value of `x` to the list `log`."""
    params = {"function": lambda value: log.append(value.tolist()), "results": ()}
    current_trace().apply(ops.host_call, [lift(x)], params)
