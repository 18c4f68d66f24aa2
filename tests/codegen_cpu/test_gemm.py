"""Matrix products against NumPy. Operands hold small integers, so that every result is exact."""

import ctypes
import itertools
import resource
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tracegrad as tg
from tests.guard_pages import between_guard_pages
from tracegrad.codegen_cpu import gemm, machine, support
from tracegrad.codegen_cpu.abi import GEMM_HELPERS, SET_UP, Context, Status
from tracegrad.codegen_cpu.gemm.helpers import Helper
from tracegrad.codegen_cpu.gemm.problem import Problem
from tracegrad.configuration import config

HOST = machine.host()
MACHINES = [HOST, *(other for other in (machine.AVX2, machine.SSE4) if other.features <= HOST.features)]
EPILOGUE = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 6)
EPILOGUE_ARGUMENTS = 0x1234
LAYOUTS = [
    "rows",
    "columns",
    "padded rows",
    "padded columns",
    "spread",
    "reversed",
    "rows upward",
    "one row",
    "one column",
]
BLOCKED_SHAPES = [  # (M, K, N)
    (131, 70, 203),  # several blocks of rows, which share a packed B
    (50, 1100, 77),  # several blocks of depth
    (13, 500, 1300),  # B is streamed
    (801, 520, 33),  # several bands that each pack B
    (3, 9, 20_011),  # several blocks of columns
    (1201, 600, 3),  # transposed
    (7, 6200, 19),  # K is split
    (45, 4100, 2),  # K is split, and the parts are transposed
]

every_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])
every_machine = pytest.mark.parametrize("target", MACHINES, ids=lambda target: target.cpu)


def run(a, b, c, target=HOST, epilogue=None, interrupt=None, packed=None, address=None):
    batch = c.shape[:-2]
    a, b = (np.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    a_strides, b_strides = ([stride // x.itemsize for stride in x.strides] for x in (a, b))
    callback = EPILOGUE(epilogue) if epilogue else None
    words = [*c.shape[-2:], a.shape[-1], a.ctypes.data, *a_strides[-2:], b.ctypes.data, *b_strides[-2:], c.ctypes.data]
    words += [ctypes.cast(callback, ctypes.c_void_p).value or 0, EPILOGUE_ARGUMENTS]
    words += [0 if packed is None else packed.ctypes.data, 0, 0, len(batch)]
    assert len(words) == Problem.BATCHES
    problem = np.array([*words, *itertools.chain(*zip(batch, a_strides, b_strides, strict=False))], np.int64)
    context = np.zeros(len(Context), np.int64)
    context[Context.INTERRUPT] = 0 if interrupt is None else interrupt.ctypes.data
    address = address or support.address(f"tg_gemm_f{8 * c.itemsize}", target)
    return ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64, ctypes.c_int64)(address)(
        context.ctypes.data, problem.ctypes.data
    )


def multiply(a, b, target=HOST, packed=None):
    c = np.full((*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), np.nan, a.dtype)
    assert run(a, b, c, target, packed=packed) == Status.OK
    return c


def guarded(shape, dtype, at_end):
    return between_guard_pages(np.full(shape, np.nan, dtype), at_end)


def operand(rng, rows, columns, dtype, layout="rows", at_end=True):
    shape, view = {
        "rows": ((rows, columns), lambda x: x),
        "columns": ((columns, rows), lambda x: x.T),
        "padded rows": ((rows, columns + 300), lambda x: x[:, 300:]),
        "padded columns": ((columns, rows + 300), lambda x: x[:, 300:].T),
        "spread": ((2 * rows, 3 * columns), lambda x: x[1::2, 2::3]),
        "reversed": ((rows, columns), lambda x: x[::-1, ::-1]),
        "rows upward": ((rows, columns), lambda x: x[::-1]),
        "one row": ((1, columns), lambda x: x),
        "one column": ((rows, 1), lambda x: x),
    }[layout]
    values = view(guarded(shape, dtype, at_end))
    values[...] = rng.integers(-4, 5, values.shape)
    return np.broadcast_to(values, (rows, columns))


def check(rng, shape, dtype, target=HOST, layouts=("rows", "rows")):
    (m, k, n), at_end = shape, rng.random() < 0.7
    a, b = operand(rng, m, k, dtype, layouts[0], at_end), operand(rng, k, n, dtype, layouts[1], at_end)
    c = guarded((m, n), dtype, at_end)
    assert run(a, b, c, target) == Status.OK
    assert np.array_equal(c, a.copy() @ b.copy()), (shape, layouts)


@every_machine
@every_dtype
def test_every_edge_of_a_tile(dtype, target):
    rng = np.random.default_rng(0)
    for m, n in itertools.product(range(15), range(67)):
        check(rng, (m, int(rng.integers(20)), n), dtype, target, rng.choice(LAYOUTS[:2], 2))


@every_machine
@every_dtype
def test_every_pair_of_layouts(dtype, target):
    rng = np.random.default_rng(1)
    for layouts in itertools.product(LAYOUTS, repeat=2):
        for limit in (3, 40, 200):
            check(rng, tuple(map(int, rng.integers(0, limit, 3))), dtype, target, layouts)


@every_machine
@every_dtype
@pytest.mark.parametrize("threads", [1, 3])
def test_many_blocks(dtype, target, threads):
    rng = np.random.default_rng(2)
    with config(threads=threads):
        for shape in BLOCKED_SHAPES:
            for layouts in [*itertools.product(LAYOUTS[:2], repeat=2), ("reversed", "one column")]:
                check(rng, shape, dtype, target, layouts)


@every_machine
@every_dtype
def test_random_shapes_and_thread_counts(dtype, target):
    rng = np.random.default_rng(8)
    shapes = np.exp(rng.uniform(0, 8.7, (1000, 3))).astype(int)
    for shape in shapes[shapes.prod(axis=1) < 3e6][:150].tolist():
        with config(threads=rng.choice([1, 2, 5, 24])):
            check(rng, shape, dtype, target, rng.choice(LAYOUTS[:4], 2))


@every_dtype
@pytest.mark.parametrize("shape", [(5, 3, 7), (70, 90, 130), (4, 5000, 6), (150, 40, 3), (5, 0, 7)])
def test_batches(dtype, shape):
    rng = np.random.default_rng(3)
    m, k, n = shape
    for a_batch, b_batch in [
        ((3,), (3,)),
        ((4,), ()),
        ((), (4,)),
        ((2, 1, 3), (1, 4, 3)),
        ((2, 0), (2, 1)),
        ((1,), ()),
    ]:
        a = rng.integers(-4, 5, (*a_batch, m, k)).astype(dtype)
        b = rng.integers(-4, 5, (*b_batch, n, k)).astype(dtype).swapaxes(-1, -2)
        with config(threads=3):
            assert np.array_equal(multiply(a, b), a @ b)
            assert np.array_equal(multiply(a[::-1], b[::-1]), a[::-1] @ b[::-1])


def test_an_operand_written_in_place_is_packed_again():
    a, b = np.ones((100, 40), np.float32), np.ones((50, 40), np.float32).T
    for value in (1, 2):
        b[...] = value
        assert (multiply(a, b) == 40 * value).all()


@every_machine
def test_infinities_and_nans_stay_in_their_rows_and_columns(target):
    a, b = np.ones((9, 20), np.float32), np.ones((20, 21), np.float32)
    a[8, 19], b[19, 20] = np.inf, np.nan
    expected = np.full((9, 21), 20.0)
    expected[8], expected[:, 20] = np.inf, np.nan
    for order in "CF":
        assert np.array_equal(multiply(a.copy(order), b.copy(order), target), expected, equal_nan=True)


@every_machine
@every_dtype
@pytest.mark.parametrize("threads", [1, 3])
def test_the_epilogue_sees_each_finished_element_once(dtype, target, threads):
    rng = np.random.default_rng(4)
    for m, k, n in [*BLOCKED_SHAPES, (60, 0, 70), (1, 1, 1), (0, 4, 4), (7, 5, 8), (3, 4, 64)]:
        a, b = rng.integers(-4, 5, (2, m, k)).astype(dtype), rng.integers(-4, 5, (k, n)).astype(dtype)
        c = np.full((2, m, n), np.nan, dtype)

        def epilogue(context, arguments, top, bottom, left, right, rows=c.reshape(2 * m, n)):  # noqa: B008
            rows[top:bottom, left:right] = 2 * rows[top:bottom, left:right] + 1
            is_inside = 0 <= top < bottom <= rows.shape[0] and 0 <= left < right <= rows.shape[1]
            is_right = is_inside and arguments == EPILOGUE_ARGUMENTS and left * rows.itemsize % 64 == 0
            return Status.OK if is_right else Status.CHECK_FAILED

        with config(threads=threads):
            assert run(a, b, c, target, epilogue) == Status.OK
        assert np.array_equal(c, 2 * (a @ b) + 1)


@pytest.mark.parametrize("shape", BLOCKED_SHAPES)
def test_failures_and_interrupts_are_returned(shape):
    m, k, n = shape
    a, b, c = np.ones((m, k)), np.ones((k, n)), np.empty((m, n))
    assert run(a, b, c, epilogue=lambda *_: Status.HOST_ERROR) == Status.HOST_ERROR
    assert run(a, b, c, interrupt=np.ones(1, np.int64)) == Status.INTERRUPTED
    assert (multiply(a, b) == k).all()


def test_an_epilogue_may_multiply():
    rng = np.random.default_rng(5)
    a, b, c = operand(rng, 200, 600, float), operand(rng, 600, 90, float, "columns"), np.empty((200, 90))
    other = np.ones((80, 80))

    def epilogue(*_):
        return Status.OK if (multiply(other, other.T) == 80).all() else Status.CHECK_FAILED

    assert run(a, b, c, epilogue=epilogue) == Status.OK
    assert np.array_equal(c, a @ b)


@every_dtype
def test_the_same_bits_at_every_thread_count(dtype):
    rng = np.random.default_rng(6)
    for m, k, n in [*BLOCKED_SHAPES, (300, 700, 300)]:
        a, b = rng.standard_normal((m, k), dtype), rng.standard_normal((k, n), dtype)
        results = set()
        for threads in (1, 2, 3, 7, 16):
            with config(threads=threads):
                results.add(multiply(a, b).tobytes())
        assert len(results) == 1


def memory_for_packing(shape, dtype, target=HOST):
    size = gemm.packed_bytes(target, np.dtype(dtype), *shape)
    if size == 0:
        return None
    packed = guarded((size // 8,), np.float64, at_end=True).view(np.int64)
    packed[...] = -1  # NaN in both types
    packed[0] = 0
    return packed


@every_machine
@every_dtype
def test_a_kept_b_gives_the_same_bits_while_the_threads_change(dtype, target):
    rng = np.random.default_rng(9)
    random_shapes = np.exp(rng.uniform(0, [5.5, 7, 7], (40, 3))).astype(int).tolist()
    for m, k, n in [*BLOCKED_SHAPES, (32, 256, 1024), (32, 1024, 256), (300, 90, 160), (20, 700, 900), *random_shapes]:
        packed = memory_for_packing((m, k, n), dtype, target)
        b = operand(rng, k, n, dtype, rng.choice(LAYOUTS))
        for threads, order in zip(np.repeat(rng.choice([1, 2, 3, 16], 2), 3), "CCFFFC", strict=True):
            a = np.asarray(rng.standard_normal((m, k), dtype), order=order)
            with config(threads=threads):
                assert multiply(a, b, target, packed).tobytes() == multiply(a, b, target).tobytes(), (m, k, n)


@pytest.mark.parametrize("shape", [(2, 5, 16), (7, 9, 64), (32, 600, 200), (300, 90, 40), (7, 6200, 19)])
@pytest.mark.parametrize("order", "CF")
def test_a_kept_b_is_read_until_its_first_word_is_zeroed(shape, order):
    m, k, n = shape
    a, b = np.ones((m, k), np.float32), np.ones((k, n), np.float32, order)
    packed = memory_for_packing(shape, np.float32)
    with config(threads=3):
        assert (multiply(a, b, packed=packed) == k).all()
        b[...] = 2
        assert (multiply(a, b, packed=packed) == k).all()
        packed[0] = 0
        assert (multiply(a, b, packed=packed) == 2 * k).all()


def test_a_failed_call_keeps_nothing_half_packed():
    a, b, c = np.ones((32, 300)), np.ones((300, 2500)), np.empty((32, 2500))
    packed = memory_for_packing((32, 300, 2500), float)
    assert run(a, b, c, epilogue=lambda *_: Status.HOST_ERROR, packed=packed) == Status.HOST_ERROR
    assert (multiply(a, b, packed=packed) == 300).all()


@pytest.mark.parametrize("shape", [(0, 8, 8), (8, 0, 8), (8, 8, 0), (5000, 64, 64), (100, 64, 1), (8, 10**5, 10**5)])
def test_keeping_b_does_not_always_pay(shape):
    assert gemm.packed_bytes(HOST, np.dtype(np.float32), *shape) == 0


@every_dtype
def test_plain_products_call_no_helper(dtype):
    target = next(target for target in MACHINES if not target.has_cheap_masks)
    name, calls = f"tg_gemm_plain_f{8 * np.dtype(dtype).itemsize}", []
    code = target.compiled(gemm.generate(name, target))
    core = machine.Library(code.pieces, [name, SET_UP, GEMM_HELPERS], support.imports(code, target))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(core))  # threads call it when they end
    ctypes.CFUNCTYPE(ctypes.c_int32)(core[SET_UP])()
    spy = ctypes.CFUNCTYPE(None)(lambda: calls.append(1))
    table = (ctypes.c_void_p * len(Helper)).from_address(core[GEMM_HELPERS])
    table[:] = [ctypes.cast(spy, ctypes.c_void_p).value] * len(Helper)
    rng = np.random.default_rng(10)
    for (m, k, n), threads in itertools.product([*BLOCKED_SHAPES, (1, 1, 1), (40, 600, 48)], [1, 3]):
        n += -n % 16
        a, b, c = operand(rng, m, k, dtype, "padded rows"), operand(rng, k, n, dtype), np.empty((m, n), dtype)
        with config(threads=threads):
            assert run(a, b, c, packed=memory_for_packing((m, k, n), dtype, target), address=core[name]) == Status.OK
        assert not calls and np.array_equal(c, a @ b)


@pytest.mark.parametrize(
    ("product", "is_plain"),
    [
        (lambda a, b: a @ b, True),
        (lambda a, b: a[:37, :50] @ b[3:53, 16:], True),
        (lambda a, b: a @ b[:, :40], False),
        (lambda a, b: a.T @ b, False),
        (lambda a, b: a @ b.T, False),
        (lambda a, b: (3 * a) @ b, False),
        (lambda a, b: a @ b[:, ::2], False),
    ],
)
def test_only_plain_products_go_without_helpers(product, is_plain):
    a = np.ones((64, 64), np.float32)
    text = tg.jit(product).lower(a, a).llvm_ir()
    assert "tg_gemm_" in text and ("tg_gemm_plain" in text) == (is_plain and not HOST.has_cheap_masks)


@pytest.mark.parametrize(
    ("mode", "size", "begun"), [("compile", 64, True), ("compile", 3, False), ("interpret", 64, False)]
)
def test_the_routine_is_begun_while_the_function_is_traced(mode, size, begun, monkeypatch):
    names, seen = [], []
    monkeypatch.setattr(support, "begin_product", lambda name, target: names.append(name))

    def square(a):
        result = a @ a
        seen[:] = names
        return result

    assert (tg.jit(square, mode=mode)(np.ones((size, size))) == size).all()
    assert seen == ["tg_gemm_plain_f64"] * begun


def test_a_long_sum_stays_accurate():
    rng = np.random.default_rng(7)
    a, b = rng.random((3, 10**6), np.float32), rng.random((10**6, 5), np.float32)
    np.testing.assert_allclose(multiply(a, b), a.astype(float) @ b.astype(float), rtol=1e-6)


def test_concurrent_callers_with_small_stacks():
    def work(seed):
        rng = np.random.default_rng(seed)
        for m, k, n in BLOCKED_SHAPES:
            a, b = operand(rng, m, k, np.float32, "columns"), operand(rng, k, n, np.float32)
            assert np.array_equal(multiply(a, b), np.einsum("ik,kj", a, b))

    support.address("tg_gemm_f32", HOST)
    before = threading.stack_size(128 << 10)
    try:
        with config(threads=3), ThreadPoolExecutor(4) as callers:
            list(callers.map(work, range(8)))
    finally:
        threading.stack_size(before)


@pytest.mark.parametrize("shape", [(300, 600, 300), (64, 8200, 64)])
def test_repeated_calls_touch_no_fresh_memory(shape):
    m, k, n = shape
    a, b, c = np.ones((k, m), np.float32).T, np.ones((k, n), np.float32), np.empty((m, n), np.float32)
    with config(threads=1):
        run(a, b, c)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(50):
            run(a, b, c)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 25


@pytest.mark.parametrize("name", ["tg_gemm_f32", "tg_gemm_plain_f32", "tg_gemm_f64", "tg_gemm_plain_f64"])
def test_emits_for_arm(name):
    assert "fmla" in machine.NEON.assembly(gemm.generate(name, machine.NEON))
