"""What a profile counts, against counts made by hand. No test depends on how long anything takes."""

import inspect

import numpy as np
import pytest
import scipy.sparse

import tracegrad as tg


def normal(*shape, dtype="float64"):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def only(profile, kind):
    (row,) = (row for row in profile.kernels if row.kind == kind)
    return row


def texts(row):
    return {line.text for line in row.lines}


def test_a_fused_kernel_has_each_of_its_lines_and_counts_each_array_once():
    def f(x, y):
        scaled = x * y
        return np.exp(scaled) + x

    profile = tg.profile(f, normal(30, 50, dtype="f4"), normal(50, dtype="f4"))
    (row,) = profile.kernels
    first = inspect.getsourcelines(f)[1] + 1
    assert (row.kind, row.description, row.calls) == ("elementwise", "f32[30,50] multiply, exp, add", 1)
    assert row.lines == [(__file__, first + 1, "return np.exp(scaled) + x"), (__file__, first, "scaled = x * y")]
    assert (row.bytes, row.written_bytes, row.flops, row.share) == (4 * (1500 + 50 + 1500), 6000, 3 * 1500, 1)
    assert row.gb_per_second == row.bytes / row.seconds / 1e9
    assert row.gflop_per_second == row.flops / row.seconds / 1e9
    assert [total.name for total in profile.lines] == row.lines
    assert {total.name for total in profile.operations} == {"multiply", "exp", "add"}
    assert profile.memory == (0, 0, 6000)


def test_a_product_includes_its_epilogue_and_its_follower():
    def f(a, b):
        product = a @ b
        squashed = np.tanh(product)
        return squashed, squashed.max(axis=1)

    row = only(tg.profile(f, normal(300, 40), normal(40, 200)), "matmul")
    assert row.description == "f64[300,40] @ [40,200] with tanh then max"
    assert len(row.lines) == 3
    assert row.flops == 2 * 300 * 40 * 200 + 2 * 300 * 200
    assert row.bytes == 8 * (300 * 40 + 40 * 200 + 300 * 200 + 300)


def test_a_convolution_counts_its_direct_operations():
    row = only(tg.profile(tg.nn.conv, normal(2, 16, 9, 9), normal(16, 16, 2, 2)), "convolution")
    assert row.flops == 2 * (2 * 16 * 8 * 8) * (16 * 2 * 2)


SPARSE = scipy.sparse.random(50, 40, 0.1, format="csr", random_state=0)


@pytest.mark.parametrize(
    ("f", "args", "kind", "nbytes", "flops"),
    [
        (np.linalg.cholesky, [np.stack([np.eye(30)] * 2)], "lapack", None, 2 * 30**3 // 3),
        (np.fft.rfft, [normal(4, 64)], "fft", 4 * 64 * 8 + 4 * 33 * 16, 2.5 * 4 * 64 * 6),
        (np.fft.fft, [normal(4, 64, dtype="c8")], "fft", 2 * 4 * 64 * 8, 5 * 4 * 64 * 6),
        (np.sort, [normal(3, 100)], "sort", 2 * 2400, None),
        (lambda s, x: s @ x, [SPARSE, normal(40, 8)], "sparse", 200 * 12 + 51 * 4 + 90 * 64, 2 * 200 * 8),
        (lambda x: x.T + 0, [np.ones((40, 30), np.int16)], "copy", 2 * 2400, 0),
        (lambda x: x[:10].sum(), [normal(1000, 20)], "reduction", 8 * 201, 200),
    ],
)
def test_each_class_of_kernel(f, args, kind, nbytes, flops):
    row = only(tg.profile(lambda *xs: f(*xs), *args), kind)
    assert row.flops == flops
    assert nbytes in (None, row.bytes)


def test_a_loop_has_its_steps_and_their_calls():
    def f(w, xs):
        def step(h, x):
            return np.tanh(h @ w + x), None

        return tg.scan(step, xs[0], xs)[0]

    profile = tg.profile(f, normal(32, 32), normal(500, 16, 32))
    loop, product = only(profile, "loop"), only(profile, "matmul")
    assert (loop.description, loop.calls, loop.depth, product.depth) == ("scan, 500 steps", 1, 0, 1)
    assert profile.kernels[list(profile.kernels).index(loop) + 1] is product
    assert (product.calls, product.flops) == (500, 500 * 16 * 32 * (2 * 32 + 2))
    assert texts(loop) == {"return tg.scan(step, xs[0], xs)[0]"}
    assert loop.seconds == pytest.approx(loop.own_seconds + product.seconds)
    for view in (profile.lines, profile.classes, profile.operations):
        assert sum(total.seconds for total in view) == pytest.approx(profile.kernel_seconds)


def test_tiny_steps_and_branches_are_counted_but_not_timed():
    def halve(n):
        return n >> 1

    def triple(n):
        return 3 * n + 1

    def collatz(n):
        return tg.while_loop(lambda n: n != 1, lambda n: tg.cond(n & 1 == 0, halve, triple, n), n)

    profile = tg.profile(collatz, np.int64(27))
    loop, branch = only(profile, "loop"), only(profile, "branch")
    arms = {line.text: row for row in profile.kernels if row.depth == 2 for line in row.lines}
    assert (loop.description, branch.calls) == ("while, 111 steps", 111)
    assert {text: row.calls for text, row in arms.items()} == {"return n >> 1": 70, "return 3 * n + 1": 41}
    assert all(row.is_estimated and not row.spans for row in arms.values())
    assert sum(row.seconds for row in profile.kernels if row.depth == 1) == pytest.approx(loop.seconds)


def test_a_branch_that_is_not_taken_has_no_calls():
    f = tg.jit(lambda x: tg.cond(x[0] > 0, np.exp, np.sin, x), dynamic=True)
    profile = tg.profile(f, np.ones(100))
    found = {row.description: (row.calls, row.bytes) for row in profile.kernels if row.depth}
    assert found == {"f64[100] exp": (1, 1600), "f64[0] sin": (0, 0)}
    assert "sin" not in [total.name for total in profile.operations]


@pytest.mark.parametrize("length", [0, 7, 3000])
def test_run_time_sizes_are_the_real_ones(length):
    profile = tg.profile(tg.jit(lambda x: np.exp(x), dynamic=True), normal(length))
    (row,) = profile.kernels
    assert (row.description, row.bytes, row.flops) == (f"f64[{length}] exp", 16 * length, length)
    assert profile.memory.results == 8 * length


def test_sizes_that_vary_in_a_loop_are_added_up():
    def f(rows):
        return tg.map(lambda row: np.sort(row[row > 0]).sum(), rows)

    rows = normal(100, 4096)
    profile, counts = tg.profile(f, rows), (rows > 0).sum(axis=1)
    row = only(profile, "sort")
    assert (row.calls, row.bytes, row.written_bytes) == (100, 16 * counts.sum(), 8 * counts.max())
    assert row.description.endswith("(sizes vary)")
    # The positions, the chosen numbers and the sorted ones, not all alive at once, in blocks up to an eighth larger.
    assert 16 * counts.max() <= profile.memory.allocated <= 24 * counts.max() * 9 / 8


def test_memory_by_kernel():
    profile = tg.profile(lambda x, w: np.sort(x @ w).sum(), normal(100, 30), normal(30, 100))
    assert 160_000 <= profile.memory.arena < 165_000
    assert profile.memory.peak == profile.memory.arena + 8
    top = profile.memory_by_kernel[0]
    assert (top.kind, top.written_bytes, top.live_bytes // 10_000) == ("sort", 80_000, 16)
    assert only(profile, "matmul").live_bytes // 10_000 == 8


def test_an_update_in_place_costs_only_its_rows():
    table = tg.shared(np.zeros((1000, 64)))

    def f(row):
        new = table.get_value().copy()
        new[3] = row
        table.set_value(new)

    profile = tg.profile(f, normal(64))
    assert sum(row.bytes for row in profile.kernels) == 2 * 64 * 8
    assert profile.memory.results == 0


def test_equal_kernels_on_different_lines_are_emitted_once_but_reported_apart():
    @tg.jit
    def f(x):
        y = np.sort(np.exp(x))
        return np.sort(np.exp(y))

    assert f.lower(normal(100)).llvm_ir().count("define internal i32 @kernel") == 1
    assert "probe" not in f.lower(normal(100)).llvm_ir()
    rows = [row for row in tg.profile(f, normal(100)).kernels if row.description == "f64[100] exp"]
    assert sorted(text for row in rows for text in texts(row)) == [
        "return np.sort(np.exp(y))",
        "y = np.sort(np.exp(x))",
    ]
