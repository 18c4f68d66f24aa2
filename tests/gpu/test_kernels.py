"""Each way of sharing a kernel out among threads, at the sizes that choose it, against the interpreter."""

import ml_dtypes
import numpy as np
import pytest

import tracegrad as tg
import tracegrad.numpy as tnp
from tests.gpu.compare import ARCHITECTURES, assert_assembles, assert_like_cpu, assert_near, on_gpu
from tracegrad import nn
from tracegrad.codegen_ptx.plan import Launch
from tracegrad.passes.running import DEFAULTS
from tracegrad.passes.stabilize import stabilize
from tracegrad.runtime.gpu.executable import plan_for

pytestmark = [pytest.mark.usefixtures("gpu"), pytest.mark.filterwarnings("ignore:this computes float64")]


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def places(high, *shape):
    return np.random.default_rng(shape).integers(0, high, shape)


def steps_of(function, *args):
    return plan_for(stabilize(tg.jit(function, device="cuda").lower(*args).graph), DEFAULTS, False).steps


def ptx_of(function, *args):
    return tg.jit(function).lower(*args).ptx(arch="sm_90")


def normalised(x, scale):
    return (nn.layer_norm(x, scale, scale) ** 3).sum()


def entropy(x, labels):
    return -np.take_along_axis(nn.log_softmax(x), labels[:, None], 1).mean()


def pendulum(u):
    return tg.scan(lambda u, _: (u + 0.1 * np.stack([u[1], -np.sin(u[0])]), u[0]), u, length=5)


def newton(a):
    return tg.while_loop(lambda x: abs(x * x - a) > 1e-3 * a, lambda x: (x + a / x) / 2, a)


def counted(x):
    def step(i, x):
        return tg.cond(i % 2 == 0, lambda: np.tanh(x[::-1]) + i, lambda: x * x.sum())

    return tg.fori_loop(0, 3, lambda j, x: tg.fori_loop(0, j + 1, step, x), x)


def one_by_one(x):
    out = np.zeros_like(x)
    tg.fori_loop(1, len(x), lambda i, _: out.__setitem__(i, out[i - 1] / 2 + x[i]), None)
    return out


def written(x, i):
    x = x.copy()
    x[1:-1, 1:-1] += x[:-2, 2:]
    x[0], x[:, i[0]] = -x[-1], 7
    np.add.at(x, i, x[: len(i)] * 2)
    return x


CASES = {
    "elementwise with a tail": (lambda x: np.tanh(x) * np.exp(-x * x), normal(5003)),
    "broadcast": (lambda x, y: x * y + x[:, :1], normal(70, 132), normal(132)),
    "unaligned": (lambda x: x[1:, 1:] - x[:-1, :-1] + np.pad(x[2:, 2:], (0, 1)), normal(70, 132)),
    "short last axis": (lambda x: (x / np.linalg.norm(x, axis=1, keepdims=True), x.sum(0)), normal(3000, 3)),
    "bytes": (lambda x: (x + 1, x > 3, (x > 3).any(1), x.max(0)), places(9, 100, 256).astype(np.int8)),
    "half": (lambda x: (x * x, (x * x).sum(-1)), normal(300, 64, dtype=np.float16)),
    "bfloat16": (nn.softmax, normal(300, 64, dtype=ml_dtypes.bfloat16)),
    "full sum": (lambda x: (np.sum(x * x), x.max()), normal(70_001)),
    "few long rows": (lambda x: (x.sum(1), x.argmax(1)), normal(3, 20_000)),
    "many short rows": (lambda x: x.sum(1), normal(3001, 7)),
    "columns": (lambda x: np.abs(x).sum(0), normal(1099, 33, dtype=float)),
    "wide columns": (lambda x: x.sum(0), normal(40, 2052)),
    "middle axis": (lambda x: (x.sum(1), x.sum((0, 2))), normal(12, 100, 20)),
    "rows and columns": (lambda x: ((e := np.exp(x)).sum(0), e.sum(1), e.sum()), normal(150, 260)),
    "softmax by warps": (nn.softmax, normal(301, 100)),
    "softmax by blocks": (nn.softmax, normal(41, 1000)),
    "softmax down columns": (lambda x: nn.softmax(x, 0), normal(301, 100)),
    "softmax of one row": (nn.softmax, normal(30_000)),
    "small softmax": (nn.softmax, normal(5, 6)),
    "layer norm gradient": (tg.value_and_grad(normalised, (0, 1)), normal(130, 384), normal(384)),
    "cross entropy gradient": (tg.value_and_grad(entropy), normal(200, 100), places(100, 200)),
    "transpose": (lambda x, y: (x.T + y, (x > 0).T), normal(70, 45), normal(45, 70)),
    "transpose of a stack": (lambda x: x.transpose(2, 1, 0) * 2, normal(33, 3, 40, dtype=float)),
    "gather": (lambda x, i: (x[i], x[:, i % 8].sum(1)), normal(50, 8, dtype=float), places(50, 2000)),
    "scatter": (tg.grad(lambda x, i: (x[i] ** 2).sum()), normal(50, 8), places(50, 2000)),
    "writes": (written, normal(60, 44), places(40, 50)),
    "scans": (lambda x: (x.cumsum(0), x.cumsum(1), x[:, :5].cumprod(1)), normal(20, 300)),
    "products": (lambda x, w: np.tanh(x @ w + 1)[::-1, :, ::2] @ w[:20], normal(3, 50, 40), normal(40, 40)),
    "random": (lambda key: tg.random.normal(key, (2001,), np.float32), tg.random.key(1)),
    "loop in one thread": (tg.grad(lambda u: pendulum(u)[1].sum()), normal(2)),
    "loop by rows": (tg.vmap(tg.grad(lambda u: pendulum(u)[1].sum())), normal(100, 2)),
    "nested loops by rows": (tg.vmap(counted), normal(70, 3) / 4),
    "while by instances": (tg.vmap(newton), np.abs(normal(100)) + 1),
    "writes in a loop": (one_by_one, normal(300)),
    "loop on the host": (lambda x: tg.scan(lambda c, row: (c[::-1] + row, c.sum()), x[0], x), normal(4, 333)),
}


@pytest.mark.parametrize("name", CASES)
def test_values(name):
    assert_like_cpu(*CASES[name])


@pytest.mark.parametrize("name", CASES)
def test_run_time_sizes(name):
    assert_like_cpu(*CASES[name], dynamic=name not in ("random", "writes in a loop"))


@pytest.mark.parametrize("name", CASES)
def test_ptxas_takes_them_with_no_spills(name):
    for arch in ARCHITECTURES:
        assert not any(kernel.spills for kernel in assert_assembles(*CASES[name], arch=arch).values())


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i4", "i8", "f2", "f8"])
def test_colliding_sums_of_every_width(dtype):
    def counts(x, i):
        x = x.copy()
        np.add.at(x, i, x[0] | True if dtype == "?" else x[0])
        return x

    assert_like_cpu(counts, (np.arange(7) % 2 == 0).astype(dtype), places(6, 100), tolerance=0)


@pytest.mark.parametrize("name", ["elementwise with a tail", "softmax by warps", "softmax by blocks", "half"])
def test_one_kernel_with_16_byte_accesses(name):
    assert len(steps_of(*CASES[name])) == 1
    assert "ld.global.v4" in (ptx := ptx_of(*CASES[name])) or "ld.global.v2.b64" in ptx


def test_more_arrays_than_a_kernel_can_take():
    arrays = [normal(3)] * 300
    assert_assembles(lambda xs: [x.copy() for x in xs], arrays)
    assert_assembles(lambda xs: tg.fori_loop(0, 9, lambda i, s: sum((x * s for x in xs), s), xs[0]), arrays * 2)


def test_layer_norm_is_one_kernel():
    assert len(steps_of(nn.layer_norm, normal(4096, 768), normal(768), normal(768))) == 1


@pytest.mark.parametrize("name", ["loop by rows", "nested loops by rows", "while by instances"])
def test_a_small_loop_under_vmap_has_a_thread_for_each_instance(name):
    function, x = CASES[name]
    steps = steps_of(function, x)
    assert all(isinstance(step, Launch) for step in steps)
    assert {step.items for step in steps if step.name.startswith("loop")} == {len(x)}


def test_a_loop_with_many_temporaries_takes_little_local_memory():
    def deep(x):
        for _ in range(6):
            x = np.sin(x) / (x * x).sum() + x[::-1]
        return x.sum()

    kernels = assert_assembles(lambda xs: tg.scan(lambda _, x: ((), tg.grad(deep)(x)), (), xs)[1], normal(100, 256))
    assert max(kernel.stack_bytes for kernel in kernels.values()) < 5000


def test_many_partial_results_are_folded_in_two_rounds():
    def totals(x, y):
        return (x[:, None] ^ y).sum(0, dtype=np.int32)

    x, y = places(99, 1100).astype(np.int32), places(99, 2048).astype(np.int32)
    assert len(steps_of(totals, x, y)) == 3
    assert_like_cpu(totals, x, y)


def test_random_bits_are_the_cpus():
    def draws(key):
        return tg.random.uniform(key, (1001,)), tg.random.integers(key, (64, 5), 0, 1000)

    assert_near(on_gpu(draws)(tg.random.key(3)), tg.jit(draws)(tg.random.key(3)), tolerance=0)


def test_indices_are_64_bit_only_where_needed():
    small, huge = (ptx_of(lambda x: x[:, ::-1] + 1, np.broadcast_to(np.int8(0), (n, 1001))) for n in (1000, 5_000_000))
    assert "setp.lt.s64" not in small and "setp.lt.s64" in huge


def test_small_kernels_reach_far_into_arrays_that_are_never_stored():
    def far(i):
        whole = tnp.arange(2**40)
        return whole[i], whole[2**33 :: 2**39], tnp.arange(i)[np.array([-1, 0])]

    for part, expected in enumerate([2**32 + 5, [2**33, 2**33 + 2**39], [2**32 + 4, 0]]):
        assert on_gpu(lambda i, part=part: far(i)[part])(np.int64(2**32 + 5)).tolist() == expected


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i],
        lambda x, i: x[i].sum(),
        lambda x, i: nn.softmax(x[i]),
        lambda x, i: x[places(50, 50)][i][i % 3] @ x.T,
        lambda x, i: tg.vmap(lambda k: tg.fori_loop(0, 2, lambda j, s: s + x[k, j], x[0, 0]))(i),
    ],
)
def test_a_bad_index_raises_and_reads_nothing(function):
    x, i, jitted = normal(50, 300), places(50, 90), on_gpu(function)
    with pytest.raises(IndexError, match="1000000 is out of bounds"):
        jitted(x, np.where(np.arange(90) == 77, 1_000_000, i))
    assert_near(jitted(x, i), tg.jit(function)(x, i))


def test_a_block_whose_warps_left_on_another_s_failure_stops_at_its_first_meeting():
    def picked(x, i):
        return np.take_along_axis(nn.softmax(x), (x.sum(1).astype(int) + i)[:, None], 1) * x

    first_kernel = ptx_of(picked, normal(50, 3000), places(9, 50)).split(".entry")[1]
    assert first_kernel.count("ld.volatile") == 3  # at the start, there, and after its own check
