"""What neon had compound calls for is one step, when it is written as plain code."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tracegrad as tg
from tests.gpu.compare import assert_like_cpu
from tests.graphs import RUNNABLE_MACHINES, assert_agree, assert_compiles, lowered, normal, traced
from tracegrad.errors import VerificationError
from tracegrad.loops.lower import lower
from tracegrad.loops.steps import Contraction, Kernel, Product
from tracegrad.loops.verifier import verify_program

ENDINGS = {
    "relu": lambda y, bias, c: np.maximum(y + bias, 0) + 0.3 * c,
    "leaky": lambda y, bias, c: np.maximum(y + bias, 0) + 0.1 * np.minimum(y + bias, 0),
    "nn": lambda y, bias, c: tg.nn.leaky_relu(tg.nn.relu(y) + bias) + 0.3 * c,
    "mask": lambda y, bias, c: y * ((c > 0) + 0.1 * (c < 0)),
}
SUMS = {
    "none": lambda y, others: y,
    "batch": lambda y, others: (y, y.sum(others), (y * y).sum(others)),
    "each example": lambda y, others: (y, y.sum(tuple(range(1, y.ndim)))),
    "alone": lambda y, others: y.sum(others),
    "total": lambda y, others: (y * y).sum(),
}


def steps(f, *args, reference=None, **options):
    jitted = tg.jit(f, **options)
    assert_agree(tg.tree.leaves(jitted(*args)), tg.tree.leaves((reference or f)(*args)), 1e-12)
    program = lower(jitted.lower(*args).optimized)
    verify_program(program)
    return program.steps


def kinds(*args, **options):
    return [type(step) for step in steps(*args, **options)]


@pytest.mark.parametrize("sums", SUMS)
@pytest.mark.parametrize(("ending", "transposed"), [*zip(ENDINGS, ["", "a", "b", "ab"], strict=True)])
def test_a_compound_product(ending, transposed, sums):
    def f(a, b, bias, c, alpha):
        y = alpha * (a.T if "a" in transposed else a) @ (b.T if "b" in transposed else b)
        return SUMS[sums](ENDINGS[ending](y, bias, c), 0)

    a, b = normal(*(700, 50)[:: -1 if "a" in transposed else 1]), normal(*(50, 90)[:: -1 if "b" in transposed else 1])
    assert kinds(f, a, b, normal(90), normal(700, 90), 0.7) == [Product]


def correlated(x, w, padding):
    x = np.pad(x, [(0, 0), (0, 0), (padding,) * 2, (padding,) * 2])
    return np.einsum("nchwij,ocij->nohw", sliding_window_view(x, w.shape[2:], (2, 3)), w, optimize=True)


@pytest.mark.parametrize("sums", ["none", "batch", "alone"])
@pytest.mark.parametrize(
    ("ending", "padding", "algo"), [*zip(ENDINGS, [0, 1, 1, 0], [None, None, "winograd", None], strict=True)]
)
def test_a_compound_convolution(ending, padding, algo, sums):
    def f(x, w, bias, c, alpha, conv=lambda x, w, padding: tg.nn.conv(x, w, padding=padding, algo=algo)):
        return SUMS[sums](ENDINGS[ending](alpha * conv(x, w, padding), bias[:, None, None], c), (0, 2, 3))

    side, channels = 23 - 2 * padding, 16 if algo else 5
    args = normal(6, channels, side, side), normal(20, channels, 3, 3), normal(20), normal(6, 20, 21, 21), 0.7
    assert kinds(f, *args, reference=lambda *args: f(*args, correlated)) == [Kernel] * padding + [Contraction]


def test_the_backward_calls_of_a_convolution():
    def bprop(e, w, x):
        y = ENDINGS["mask"](tg.nn.conv_transpose(e, w), None, x)
        return y, y.sum((0, 2, 3))

    def update(x, e, old):
        return 0.5 * tg.grad(lambda w: (tg.nn.conv(x, w) * e).sum())(old) + 0.9 * old

    x, w, e = normal(6, 7, 20, 20), normal(9, 7, 3, 3), normal(6, 9, 18, 18)
    assert kinds(bprop, e, w, x) == [Kernel, Contraction]  # the errors are padded
    assert kinds(update, x, e, w) == [Contraction, Kernel]  # the second also puts the filters in order


def test_two_products_are_summed_by_the_second():
    a, b = normal(100, 50), normal(50, 60)
    assert kinds(lambda a, b, c, d: 2 * a @ b + c @ (d * 3), a, b, a + 1, b + 1) == [Product, Product]


def test_kernels_that_work_row_by_row_stay_whole():
    a, b = normal(600, 50), normal(50, 90)
    for rowwise in (tg.nn.softmax, lambda y: tg.nn.layer_norm(y, None, None)):
        product, kernel = steps(lambda a, b, rowwise=rowwise: (y := rowwise(a @ b), y.sum(0)), a, b)
        assert not product.followers and kernel.rows == 600


def test_a_bias_gradient_moves_up_past_other_products():
    def loss(params, x):
        return (np.tanh(np.tanh(x @ params[0] + params[1]) @ params[2]) @ params[2]).sum()

    found = steps(tg.grad(loss), (normal(40, 50) / 7, normal(50), normal(50, 50) / 7), normal(700, 40))
    assert sum(len(step.followers) for step in found if isinstance(step, Product)) == 1


def statistics(a, b):
    y = np.maximum(a @ b, 0)
    return y.sum(-2), (y * y).sum(), y.max(-1), y.reshape(-1, y.shape[-1]).sum(0)


# Tall; so thin that it is transposed; wide; deep, and so made in parts; and batches that tasks straddle.
SHAPES = [(5003, 20, 70), (30001, 20, 6), (67, 30, 3000), (300, 4100, 100), (7, 331, 20, 50)]


@pytest.mark.parametrize("dynamic", [False, True])
def test_sums_are_those_of_a_separate_kernel_at_every_thread_count(dynamic):
    fused = tg.jit(statistics, dynamic=dynamic)
    for *rows, k, n in SHAPES:
        a, b = normal(*rows, k, dtype="f4"), normal(*rows[:-1], k, n, dtype="f4")
        results = []
        for threads in (1, 2, 3, 7, 2):
            with tg.config(threads=threads):
                results.append(fused(a, b))
            assert_agree(results[-1], results[0])
        assert_agree(results[0], [x.astype("f4") for x in statistics(a.astype(float), b.astype(float))], 3e-6)


def test_a_convolutions_sums_at_every_thread_count():
    f = tg.jit(lambda x, w: SUMS["batch"](tg.nn.relu(tg.nn.conv(x, w)), (0, 2, 3)))
    x, w = normal(5, 16, 40, 37, dtype="f4"), normal(24, 16, 3, 3, dtype="f4")
    with tg.config(threads=1):
        want = f(x, w)
    for threads in (2, 5):
        with tg.config(threads=threads):
            assert_agree(f(x, w), want)


@pytest.mark.parametrize("sizes", [(0, 5, 6), (5, 0, 6), (5, 6, 0), (1, 40, 40)])
def test_run_time_sizes_may_be_empty(sizes):
    def f(a, b):
        return SUMS["batch"](2 * a @ b + 1, 0)

    (m, k, n), jitted = sizes, tg.jit(f, dynamic=True)
    assert kinds(f, normal(50, 60), normal(60, 70), dynamic=True) == [Kernel, Product]  # it checks the sizes
    jitted(normal(50, 60), normal(60, 70))
    assert_agree(jitted(normal(m, k), normal(k, n)), f(normal(m, k), normal(k, n)), 1e-12)


def test_in_a_loop_that_carries_the_sums_and_the_scale():
    def f(a, b, h):
        def step(_, state):
            h, alpha = state
            y = np.tanh(h * (a @ (alpha * b)))
            return y.sum(0) / 500 + 1, alpha * 0.5

        return tg.fori_loop(0, 3, step, (h, a[0, 0]))

    steps(f, normal(500, 30), normal(30, 80), normal(80))


@pytest.mark.parametrize("target", RUNNABLE_MACHINES, ids=lambda target: target.cpu)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_scaled_operand_is_rounded_as_numpy_rounds_it(target, dtype):
    """The other operand picks elements, so the sums are exact. Scaled afterwards, they would have overflowed."""
    huge = dtype(2) ** (np.finfo(dtype).maxexp * 3 // 4)
    for m, k, n in [(130, 700, 75), (3, 41, 200), (400, 37, 5), (9, 13, 11)]:
        x, picks = normal(m, k, dtype=dtype) * huge, np.eye(k, dtype=dtype)[:, np.arange(n) * 7 % k] * huge
        args = x, picks, x.T.copy(), dtype(0.3) / huge

        def f(x, picks, xt, alpha):
            return alpha * x @ picks, picks.T @ (x.T * alpha), (alpha * xt).T @ picks, picks.T @ (xt * (alpha * 2))

        graph = traced(f, *args)
        assert all(step.a.scale or step.b.scale for step in lowered(graph).steps)
        assert np.isfinite(assert_compiles(graph, args, target=target)[0]).all()


def test_the_verifier_finds_a_follower_that_starts_too_early():
    program = lowered(traced(lambda a, b: (a @ b).sum(0), normal(900, 50), normal(50, 90)))
    (followers,) = (step.followers for step in program.steps)
    followers[0] = followers[0]._replace(parts=1800)
    with pytest.raises(VerificationError, match="not yet made"):
        verify_program(program)


def test_on_the_gpu(gpu):
    def product(a, b, c, alpha):
        return SUMS["batch"](ENDINGS["relu"](alpha * a.T @ (2 * b), c[0], c), 0)

    def convolution(x, w):
        return SUMS["batch"](tg.nn.relu(tg.nn.conv(x, w)), (0, 2, 3))

    assert_like_cpu(product, *(normal(*shape, dtype="f4") for shape in [(12, 20), (12, 17), (20, 17)]), 0.7)
    with tg.config(cudnn="off"):
        assert_like_cpu(convolution, normal(2, 2, 6, 6, dtype="f4"), normal(16, 2, 3, 3, dtype="f4"))
