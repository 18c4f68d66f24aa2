import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

import tracegrad as tg
from tests.gpu.compare import on_gpu
from tests.graphs import normal
from tracegrad.errors import VerificationError
from tracegrad.loops.lower import lower

X = normal(4, 6)
softsign = tg.extend.elementwise(
    "softsign",
    lambda x: x / (1 + abs(x)),
    reference=lambda x: np.asarray(x) / (1 + np.fabs(x)),
    derivative=lambda x: (1 - abs(softsign(x))) ** 2,
)


def layer(x):
    return np.tanh(softsign(x * 2) + 1)


def test_it_has_its_name_in_graphs_and_fuses_into_one_kernel():
    for f in (layer, tg.grad(lambda x: layer(x).sum()), tg.vmap(layer)):
        lowered = tg.jit(f).lower(X)
        assert "softsign" in str(lowered.graph)
        (kernel,) = lower(lowered.optimized).steps
        assert len(kernel.nests) == 1
    assert_allclose(tg.jit(layer)(X), np.tanh(2 * X / (1 + abs(2 * X)) + 1))


def test_it_is_one_kernel_on_a_gpu(gpu):
    x = X.astype("f4")
    assert tg.jit(layer).lower(x).ptx().count(".entry") == 1
    assert_allclose(on_gpu(layer)(x), layer(x), rtol=1e-5)


def test_the_reference_runs_wherever_nothing_is_compiled():
    op = tg.extend.elementwise("odd", lambda x, y: x * y, reference=lambda x, y: x * y + 100)
    nested = tg.vmap(tg.vmap(op, (0, None)), (None, 0))
    for f, product in ((op, X[0] * X[1]), (nested, np.outer(X[1], X[0]))):
        assert_allclose(f(X[0], X[1]), product + 100)
        assert_allclose(tg.jit(f, mode="interpret")(X[0], X[1]), product + 100)
        assert_allclose(tg.jit(f)(X[0], X[1]), product)


def test_its_own_derivative_is_used_at_every_order():
    op = tg.extend.elementwise("rounded", np.rint, derivative=lambda x: x**2)
    assert (tg.grad(op)(3.2), tg.jit(tg.grad(tg.grad(op)))(3.2)) == pytest.approx((3.2**2, 6.4))
    tg.verify_grad(softsign, [X], order=2)


@pytest.mark.parametrize("derivative", [None, lambda x, y, n: (n * np.log(y), n * x / y, None)])
def test_broadcast_arguments_and_run_time_sizes(derivative):
    def reference(x, y, n):
        return n * scipy.special.xlogy(x, y)

    op = tg.extend.elementwise("nxlogy", lambda x, y, n: n * x * np.log(y), reference=reference, derivative=derivative)
    tg.verify_grad(lambda x, y: op(x, y, np.arange(6)), [X, X[0] ** 2 + 1], order=2)
    f = tg.jit(tg.vmap(tg.grad(lambda x, y: op(x, y, 2).sum(), 1), (0, None)), dynamic=True)
    for x in (X, normal(3, 5)):
        assert_allclose(f(x, 4.0), x.sum(1) / 2)
    assert op(np.float32([1]), 2.0, 3).dtype == np.float32


def test_complex_arguments_and_loops():
    square = tg.extend.elementwise("square", lambda z: z * z, derivative=lambda z: 2 * z)

    def f(op, z):
        return tg.scan(lambda c, _: (op(c), None), z, length=2)[0].imag.sum()

    z = X[0] + 1j * X[1]
    assert_allclose(tg.jit(tg.grad(lambda z: f(square, z)))(z), tg.grad(lambda z: f(np.square, z))(z))


def test_it_can_be_either_side_of_a_rewrite():
    with tg.extend.rewrite(lambda x: softsign(np.exp(x)), name="mark")(lambda x: softsign(x) + 100):
        assert_allclose(tg.jit(lambda x: softsign(np.exp(x)))(X), softsign(X) + 100)
        other = tg.extend.elementwise("other", lambda x: x / (1 + abs(x)))
        assert_allclose(tg.jit(lambda x: other(np.exp(x)))(X), scipy.special.expit(X))


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        (np.sum, {}, "not elementwise"),
        (lambda x: (x, x), {}, "one array"),
        (np.sin, {"reference": np.sum}, "reference of op is not elementwise"),
        (np.sin, {"derivative": lambda x: (x, x)}, "1 partial derivatives"),
        (np.sin, {"derivative": 3}, "must be a function"),
    ],
)
def test_mistakes(formula, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tg.value_and_grad(lambda x: np.sum(tg.extend.elementwise("op", formula, **options)(x)))(X)


def test_an_unselected_branch_adds_nothing_to_a_gradient():
    root = tg.extend.elementwise("root", np.sqrt, derivative=lambda x: 0.5 / root(x))
    x = np.array([-1.0, 0.0, 4.0])

    def f(x):
        return np.where(x > 0, root(np.log(x + 1) * 0 + x), 0).sum()

    for wrap in (lambda f: f, tg.jit, lambda f: tg.jit(f, dynamic=True)):
        assert_allclose(wrap(tg.grad(f))(x), [0, 0, 0.25])
    assert_allclose(tg.hessian(f)(x), np.diag([0, 0, -1 / 32]))


def test_debugging_tools_know_ops_by_name():
    log = tg.as_op(lambda x: x * np.nan, float, name="spoil")
    assert tg.pp(lambda x: log(softsign(x)), X) == "t1 = softsign(x)\nreturn spoil(t1)"
    with tg.debug.nans(), pytest.raises(FloatingPointError, match="spoil made a NaN"):
        tg.jit(log)(X)
    wrong = tg.extend.elementwise("wrong", np.square, reference=np.sin)
    with pytest.raises(VerificationError, match=r"test_formulas\.py"):
        tg.jit(lambda x: wrong(x), mode="debug")(X)
