"""Compiled complex arithmetic: its accuracy, its special values, and what the split leaves in a graph."""

import itertools

import mpmath
import numpy as np
import pytest

import tracegrad as tg
from tests.numpy.compare import assert_same
from tracegrad import ops
from tracegrad.ir import Type
from tracegrad.ir.dtypes import COMPLEX128
from tracegrad.passes.complex import split_complex
from tracegrad.runtime.executable import compile_graph

NAMES = "sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh"
NAMES += " arcsin arccos arctan arcsinh arccosh arctanh reciprocal sign absolute"
FUNCTIONS = [getattr(np, name) for name in NAMES.split()]
ALL = tg.jit(lambda z: [function(z) for function in FUNCTIONS], dynamic=True)
# NumPy's own formulas for these lose digits near 0.
EXACT = {np.log1p: mpmath.log1p, np.expm1: mpmath.expm1}
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.normal(size=shape) + 1j * rng.normal(size=shape)


def grid(parts, dtype):
    return np.array([complex(x, y) for x, y in itertools.product(parts, repeat=2)], dtype)


def oracle(function, z):
    if function in EXACT:
        with mpmath.workprec(200):
            return np.array([complex(EXACT[function](mpmath.mpc(x))) for x in z.tolist()])
    return function(z.astype(np.clongdouble))


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_accuracy_over_the_whole_range(dtype):
    limits = np.finfo(dtype)
    edge = np.log(limits.max) + 0.2  # exp overflows here, and its product with a sine need not
    sizes = [
        limits.tiny * 8,
        1e-20,
        1e-9,
        1e-3,
        0.7,
        1 - limits.eps,
        1,
        1 + 1e-4,
        2.4,
        25,
        edge,
        1e18,
        limits.max / 1.5,
    ]
    near_circle = np.exp(1j * rng.uniform(-4, 4, 100)) * (1 + 1e-5 * rng.normal(size=100))
    z = np.concatenate([grid([*sizes, *np.negative(sizes)], dtype), 2 * normal(200), near_circle]).astype(dtype)
    with np.errstate(all="ignore"):
        for function, got in zip(FUNCTIONS, ALL(z), strict=True):
            want = oracle(function, z)
            in_range = (np.maximum(abs(want.real), abs(want.imag)) < limits.max) & (abs(want) > limits.tiny * 8)
            in_range &= abs(z.imag) < 3 if function is np.exp2 else True  # the angle is a rounded product
            errors = np.where(in_range, abs(got - want) / abs(want) / limits.eps, 0)
            assert errors.max() < 5, (function.__name__, z[np.argmax(errors)], errors.max())


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_branch_cuts_and_the_signs_of_zeros(dtype):
    z = grid([0.0, -0.0, 0.5, -0.5, 1, -1, 2, -2], dtype)
    z = z[(z.real == 0) | (z.imag == 0)]
    with np.errstate(all="ignore"):
        for function, got in zip(FUNCTIONS, ALL(z), strict=True):
            want = function(z)
            for ours, theirs in ((got.real, want.real), (got.imag, want.imag)):
                kept = z != 0 if function in (np.reciprocal, np.sign) else slice(None)
                np.testing.assert_allclose(ours[kept], theirs[kept], 2e-6, 1e-7, err_msg=function.__name__)
                if function not in (np.reciprocal, np.sign, np.log1p):
                    assert (np.signbit(ours) == np.signbit(theirs))[theirs == 0].all(), function.__name__


def test_one_infinite_part():
    z = grid([0.0, -0.0, 1.5, -1.5, np.inf, -np.inf], complex)
    z = z[np.isinf(z.real) != np.isinf(z.imag)]
    with np.errstate(all="ignore"):
        for function, got in zip(FUNCTIONS, ALL(z), strict=True):
            want = function(z)
            kept = ~np.isnan(want) & (np.isfinite(z.imag) if function.__name__[:3] in ("exp", "tan") else True)
            kept &= np.isfinite(z.real) if function is np.tan else True
            for ours, theirs in ((got.real, want.real), (got.imag, want.imag)):
                np.testing.assert_allclose(ours[kept], theirs[kept], 1e-14, 1e-300, err_msg=function.__name__)


def test_arithmetic_and_order_of_special_values():
    def results(a, b):
        ordered = a < b, a <= b, a == b, a != b, np.maximum(a, b), np.minimum(a, b), np.isnan(a), np.isinf(a)
        return a * b, a / b, a + b.real, a * b.real, a / b.real, *ordered, np.sort(a), np.argsort(a, stable=True)

    values = grid([0.0, -0.0, 1, -2, np.inf, np.nan], complex)
    a, b = (x.ravel() for x in np.meshgrid(values, values))
    with np.errstate(all="ignore"):
        for got, want in zip(tg.jit(results)(a, b), results(a, b), strict=True):
            np.testing.assert_allclose(got.real, want.real, 1e-15)
            np.testing.assert_allclose(got.imag, want.imag, 1e-15)


def test_a_real_factor_keeps_the_side_of_a_cut():
    z = np.array([4 + 0j, complex(4, -0.0), complex(-4, 0), complex(-4, -0.0)])
    assert_same(tg.jit(lambda z, x: np.sqrt(z * x))(z, -np.ones(4)), np.sqrt(z * -np.ones(4)))


def test_quotients_do_not_overflow_and_powers_of_zero():
    a = normal(6) * np.array([1e300, 1e-300, 1e200, 1, 1, 1])
    assert_same(tg.jit(np.divide)(a, a * (2 - 1j)), a / (a * (2 - 1j)))
    base, exponent = np.array([0, 0, 0, 2 + 1j, -3 + 0j]), np.array([0, 2.5, -1, 1j, 0.5])
    with np.errstate(all="ignore"):
        assert_same(tg.jit(np.power)(base, exponent), base**exponent)


def _many_kinds(a, b):
    c = a.copy()
    c[1, ::2] = b[0, 0]
    c[[0, 0, 2], [1, 1, 0]] += 2j
    np.add.at(c, [0, 0], b[:2])
    moved = np.concatenate([a, b.real]).T, np.pad(a, 1), a[a.real > 0], np.where(a.imag > 0, a, 1j), a[::-1]
    reduced = a.sum(), a.prod(0), a.cumsum(1), a.cumprod(1), a.max(1), a.argmin(), a.var(), np.median(a, 0)
    searched = np.searchsorted(np.sort(a.ravel()), b), np.searchsorted(np.sort(a.ravel()), a, "right")
    products = a @ b.conj().T, a.real @ b.T, np.convolve(a.ravel(), b.ravel()), a**-3, np.round(a, 1)
    return c, moved, reduced, searched, products, a, np.zeros_like(a), a.astype(np.complex64), a * np.array([1j, 2, 3])


@pytest.mark.parametrize("dynamic", [False, True])
def test_every_kind_of_operation(dynamic):
    a, b = normal(4, 3), normal(4, 3)
    assert_same(tg.jit(_many_kinds, dynamic=dynamic)(a, b), _many_kinds(a, b))


def test_empty_arrays():
    def function(z):
        return z * 2j, z.sum(0), z.prod(0), z.cumprod(0), z.T @ z, z

    assert_same(tg.jit(function)(normal(0, 3)), function(normal(0, 3)))


def test_loops_and_branches():
    def function(z, xs, c):
        final, ys = tg.scan(lambda state, x: (np.tanh(state * c) + x, state.conj()), z, xs)
        escaped = tg.while_loop(lambda s: abs(s[0]) < 50, lambda s: (s[0] * s[0] + c, s[1] + 1), (0j, 0))
        return final, ys, escaped, tg.cond(c.real > 0, lambda: z.sum(), lambda: 1j)

    args = normal(3), normal(5, 3), 0.5 + 0.5j
    assert_same(tg.jit(function)(*args), tg.jit(function, mode="interpret")(*args))


def test_calls_in_a_loop():
    def function(a, shifts):
        def step(total, shift):
            fixed, moving = (np.linalg.cholesky(x) for x in (a, a + shift * np.eye(5)))
            return total @ fixed + moving, moving

        return tg.scan(step, a, shifts)

    a = normal(5, 5)
    args = a @ a.conj().T + np.eye(5), np.arange(3.0)
    assert_same(tg.jit(function)(*args), tg.jit(function, mode="interpret")(*args))


def names_in(function, *args):
    return [node.op.name for node in tg.jit(function).lower(*args).optimized.all_nodes()]


def test_a_real_matrix_takes_two_products():
    a = normal(40, 40)
    assert names_in(np.matmul, a.real, a).count("dot") <= 2


def test_nothing_is_interleaved_between_two_calls():
    def call(z):
        return z.builder.apply(ops.host_call, [z], {"function": lambda z: [z * 1j], "results": (z.value.type,)})[0]

    builder = ops.Builder()
    graph = builder.finish([call(call(call(builder.input(Type(COMPLEX128, (3, 3))))).transpose([1, 0]))])
    names = [node.op.name for node in split_complex(graph).nodes]
    assert names == ["host_call", "host_call", "as_pairs", "transpose", "from_pairs", "host_call"]
    z = normal(3, 3)
    assert_same(compile_graph(graph)([z]), [-1j * z.T])


def test_a_real_graph_is_left_alone():
    graph = tg.jit(np.sin).lower(np.ones(2)).graph
    assert split_complex(graph) is graph


def test_only_storage_is_complex():
    graph = tg.jit(_many_kinds).lower(normal(4, 3), normal(4, 3)).optimized
    nodes = [node for node in graph.all_nodes() if any(x.dtype.kind == "c" for x in (*node.inputs, *node.outputs))]
    assert {node.op for node in nodes} == {ops.as_pairs, ops.from_pairs}
