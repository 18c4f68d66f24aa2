import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tracegrad as tg
from tests.gpu.compare import on_gpu
from tests.gpu.ptxas import assemble
from tests.graphs import normal
from tracegrad.extend import ptx_kernel
from tracegrad.extend.ptx_text import read_entry

pytestmark = pytest.mark.filterwarnings("error")
PTX = """
.version 7.0
.target sm_75
.address_size 64
// .entry commented(.param .u64 x) {
.visible .entry take(.param .u64 x, .param .u64 .ptr .global .align 4 at, /* ) */ .param .u64 out, .param .u32 n)
{
    .reg .pred %p; .reg .b32 %i, %t, %n; .reg .b64 %a, %b; .reg .f32 %v;
    mov.u32 %i, %ctaid.x; mov.u32 %n, %ntid.x; mov.u32 %t, %tid.x; mad.lo.u32 %i, %i, %n, %t;
    ld.param.u32 %n, [n]; setp.ge.u32 %p, %i, %n; @%p ret;
    ld.param.u64 %a, [at]; mad.wide.u32 %a, %i, 4, %a; ld.global.u32 %t, [%a];
    ld.param.u64 %a, [x]; mad.wide.u32 %a, %t, 4, %a; ld.global.f32 %v, [%a];
    ld.param.u64 %b, [out]; mad.wide.u32 %b, %i, 4, %b; st.global.f32 [%b], %v;
    ret;
}
.visible .entry turn(.param .u64 x, .param .u64 out, .param .u32 rows, .param .f32 scale, .param .u32 columns)
{
    .reg .pred %p; .reg .b32 %i, %j, %t, %m, %n; .reg .b64 %a; .reg .f32 %v, %s;
    mov.u32 %i, %ctaid.y; mov.u32 %n, %ntid.y; mov.u32 %t, %tid.y; mad.lo.u32 %i, %i, %n, %t;
    mov.u32 %j, %ctaid.x; mov.u32 %n, %ntid.x; mov.u32 %t, %tid.x; mad.lo.u32 %j, %j, %n, %t;
    ld.param.u32 %m, [rows]; ld.param.u32 %n, [columns]; ld.param.f32 %s, [scale];
    setp.ge.u32 %p, %i, %m; @%p ret; setp.ge.u32 %p, %j, %n; @%p ret;
    mad.lo.u32 %t, %i, %n, %j; ld.param.u64 %a, [x]; mad.wide.u32 %a, %t, 4, %a; ld.global.f32 %v, [%a];
    mul.f32 %v, %v, %s;
    mad.lo.u32 %t, %j, %m, %i; ld.param.u64 %a, [out]; mad.wide.u32 %a, %t, 4, %a; st.global.f32 [%a], %v;
    ret;
}
"""
X = normal(5, 9, dtype="f4")
take = ptx_kernel(PTX, "take", lambda x, at: (at.shape, x.dtype), dtypes=["f4", "i4"])


def turning(**options):
    """Twice the transpose."""
    defaults = {
        "launch": lambda x: ((-(-x.shape[1] // 4), -(-x.shape[0] // 2)), (4, 2)),
        "scalars": lambda x: (x.shape[0], 2.0, x.shape[1]),
        "jvp": lambda xs, ts: op(*ts),
        "vjp": lambda xs, g: (op(g),),
    }
    op = ptx_kernel(PTX, "turn", lambda x: (x.shape[::-1], x.dtype), dtypes=np.float32, **defaults | options)
    return op


turn = turning()


def test_the_text_that_is_loaded_assembles_and_keeps_its_lines():
    for name in ("take", "turn"):
        text = read_entry(PTX, name).ptx
        assert set(assemble(text, "sm_90")) == {"take", "turn"}
        assert text.count("\n") == PTX.count("\n")


def test_in_jit_and_outside(gpu):
    assert_array_equal(on_gpu(lambda x: turn(x + 1) - 1)(X), 2 * (X + 1).T - 1)
    assert_array_equal(np.asarray(turn(tg.device_put(X))), 2 * X.T)
    at = np.arange(300, dtype="i4") % 9
    assert_array_equal(on_gpu(take)(X[0], at), X[0][at])
    assert on_gpu(take)(X[0], at[:0]).shape == (0,)


def test_derivatives_loops_and_vmap(gpu):
    assert_allclose(on_gpu(tg.grad(lambda x: (turn(x) ** 2).sum()))(X), 8 * X)
    assert_allclose(on_gpu(lambda x: tg.Rop(turn, x, x + 1))(X), 2 * (X + 1).T)
    assert_array_equal(on_gpu(tg.vmap(turn))(np.stack([X, -X])), [2 * X.T, -2 * X.T])
    with pytest.raises(tg.UnsupportedError, match="take has no derivative"):
        on_gpu(tg.grad(lambda x: take(x, np.int32([0])).sum()))(X[0])


def test_run_time_sizes(gpu):
    f = tg.jit(lambda x: turn(x[x[:, 0] > 0]), device="cuda", dynamic=True)
    for x in (X, normal(7, 3, dtype="f4")):
        assert_array_equal(np.asarray(f(x)), 2 * x[x[:, 0] > 0].T)
    assert f.cache_info().compiles == 1


def test_it_is_replayed_in_a_cuda_graph(gpu):
    f, x = tg.jit(lambda x: turn(np.abs(x)) + 1), tg.device_put(X)
    for _ in range(6):
        before = gpu.counts.copy() if gpu.simulated else None
        result = f(x)
        last = gpu.counts - before if gpu.simulated else None
        assert_array_equal(np.asarray(result), 2 * abs(X).T + 1)
    if gpu.simulated:
        assert (last["graph_launches"], last["launches"], last["synchronizations"]) == (1, 0, 0)


def test_it_does_not_run_on_what_a_failed_check_left_unwritten(gpu):
    f = on_gpu(lambda x, at, picks: take(x, at[picks]))
    with pytest.raises(IndexError):
        f(X[0], np.int32([3, 4]), np.array([0, 5]))
    assert_array_equal(f(X[0], np.int32([3, 4]), np.array([1, 0])), X[0, [4, 3]])


def test_on_the_cpu():
    op = turning(cpu=lambda x: 2 * x.T)
    assert_array_equal([op(X), tg.jit(op)(X)], [2 * X.T] * 2)
    for f in (turn, tg.jit(lambda x: turn(x))):
        with pytest.raises(tg.UnsupportedError, match=r"turn is a GPU kernel.*cpu=.*test_kernels.py"):
            f(X)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"scalars": None}, TypeError, r"declares turn\(uint64 x, uint64 out, uint32 rows"),
        ({"scalars": lambda x: (1, 2)}, TypeError, "gives 2 numbers.*rows, scale, columns"),
        ({"scalars": lambda x: (1.5, 2, 3)}, TypeError, "rows of turn is uint32"),
        ({"scalars": lambda x: (2**32, 2, 3)}, OverflowError, "cannot hold"),
        ({"launch": lambda x: 4}, TypeError, r"\(blocks, threads\)"),
        ({"launch": lambda x: (1, (64, 64))}, ValueError, "1024"),
        ({"launch": lambda x: (-1, 1)}, ValueError, "-1 blocks"),
        ({"launch": lambda x: (0, 1)}, ValueError, "has results to write"),
    ],
)
def test_launches_that_do_not_fit_the_kernel(gpu, options, error, message):
    op = turning(**options)
    with pytest.raises(error, match=f"{message}.*test_kernels.py"):
        on_gpu(lambda x: op(x))(X)


def test_mistakes_that_need_no_gpu():
    with pytest.raises(ValueError, match="it has take, turn"):
        ptx_kernel(PTX, "commented", float, dtypes=float)
    with pytest.raises(tg.UnsupportedError, match=r"b8 s\[16\]"):
        ptx_kernel(".entry k(.param .align 8 .b8 s[16]) { ret; }", "k", float, dtypes=float)
    with pytest.raises(TypeError, match="given 3 addresses"):
        turn(X, X)
    with pytest.raises(TypeError, match="argument 1 of take must be int32"):
        take(X, X)
