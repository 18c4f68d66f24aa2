"""`DeviceArray` outside `jit`, against NumPy."""

import copy
import pickle
from collections import deque

import numpy as np
import pytest

import tracegrad as tg
from tests.gpu.comparing import assert_on_gpu, normal, on_gpu, spent

pytestmark = on_gpu
X = normal(4, 6)

EXPRESSIONS = [
    "2 - x / 3 + X",
    "X * x ** 2",
    "(x > 0) & ~(x >= x.T.T)",
    "divmod(abs(x), 0.5)",
    "x @ x.T",
    "x.sum(), x.mean(axis=0, keepdims=True), np.argmax(x, 1)",
    "np.add.reduce(x, 1), np.modf(x)",
    "x.astype(np.int8) + 1, x.round(1)",
    "np.concatenate(deque([x, X]), 1), np.split(x, 2)",
    "np.where(x > 0, x, 0.5), x.clip(0, 1), np.full_like(x, 3)",
    "x.reshape(-1, 3), np.ravel(x), x.reshape(6, 4, order='F'), np.expand_dims(x, 0).squeeze()",
    "x[1], x[-1, 2], x[1:3], x[3:1], x[2, 1:], x[1, 2, ...], x[np.int8(1)]",
    "x[:, 1], x[::-2, None], x[[3, 0]], x[x > 0], x[np.argmax(x[:, 0])]",
    "np.zeros(3, like=x), list(x)[2], copy.deepcopy(x)",
    "tg.nn.softmax(x)",
]


@pytest.mark.parametrize("source", EXPRESSIONS)
def test_expressions(source):
    names = {"np": np, "tg": tg, "X": X, "deque": deque, "copy": copy}
    assert_on_gpu(eval(source, {**names, "x": tg.device_put(X)}), eval(source, {**names, "x": X}))


STATEMENTS = [
    "y = x; y += 1; y *= y",
    "x[1] = 5; x[2, 3] = 6; x[2:] = x[:2]; x[0] = X[3].astype(float)",
    "x[:, 1] = 5; x[x < 0] = 0; x[[0, 1], [2, 2]] = [7, 8]",
    "x[1:3] += 1; x[:, ::2] *= 2; x[0, 0] -= 1; x[x > 1] /= 4",
    "x[1][2:][0] = 9",
    "for row in x: row -= row.max()",
    "x.reshape(-1)[7] = 9; x.reshape(2, 12)[1] += 1",
    "assert np.exp(x, out=x) is x; np.add.at(x, [0, 0], 1); x.sort(axis=0)",
    "element = x[0, 0]; element += 1; total = same = x.sum(); total += 1; x[0, 1] = same",
    "y = (x + 1).T; y += 1; x[...] = y.T",
    "tg.jit(lambda row: row.fill(3))(x[2])",
]


@pytest.mark.parametrize("source", STATEMENTS)
def test_writes(source):
    x, expected = tg.device_put(X), X.copy()
    for array in (x, expected):
        exec(source, {"np": np, "tg": tg, "X": X, "x": array})
    assert_on_gpu(x, expected)


@pytest.mark.parametrize(
    "source",
    [
        "x.T[0] = 1",
        "x.view(np.int32)[0] = 1",
        "y = np.flip(x); y += 1",
        "np.split(x, 2)[0][0] = 1",
        "x.T[0][1:] += 1",
        "y = x[0]; x += 0; y += 1",
    ],
)
def test_a_write_that_could_not_reach_its_base_raises(source):
    x = tg.device_put(X)
    with pytest.raises(ValueError, match="a copy, where NumPy has a view"):
        exec(source, {"np": np, "x": x})
    assert_on_gpu(x, X)


def test_a_failed_write_changes_nothing_and_names_its_own_line():
    x = tg.device_put(X)
    for line in (1, 2):
        with pytest.raises(IndexError, match=rf"index 6 is out of bounds.*\(at <string>:{line}\)"):
            exec("\n" * (line - 1) + "x[:, 6] = 1", {"x": x})
    with pytest.raises(ValueError, match="could not broadcast"):
        x[0] = x[0, 1:]
    with pytest.raises(TypeError, match="scalar"):
        x.sum()[...] = 1
    assert_on_gpu(x, X)


def test_what_python_asks_of_it():
    x, three = tg.device_put((X, np.int32(3)))
    assert (x.ndim, x.size, x.nbytes, len(x), np.shape(x), np.result_type(x, 1.0)) == (2, 24, 96, 4, (4, 6), X.dtype)
    assert (int(three), float(three), bool(three), three.item(), "abcd"[three], f"{three:03d}") == (
        3,
        3,
        1,
        3,
        "d",
        "003",
    )
    assert type(round(three / 2)) is int
    assert x.tolist() == X.tolist() and X[1, 1] in x and 99 not in x
    assert repr(tg.device_put(np.float32([1, 2]))) == "DeviceArray([1., 2.], dtype=float32, device='cuda:0')"
    assert np.shares_memory(x, x.reshape(-1)) and not np.shares_memory(x, x + 0) and not np.shares_memory(X, x)
    with pytest.raises(ValueError, match="ambiguous"):
        bool(x)
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(x, copy=False)
    with pytest.raises(AttributeError, match="no attribute 'nonsense'"):
        _ = x.nonsense
    assert_on_gpu(pickle.loads(pickle.dumps((x, three))), (X, np.int32(3)))


def test_nothing_falls_back_to_numpy():
    with pytest.raises(tg.UnsupportedError, match="min_scalar_type"):
        np.min_scalar_type(tg.device_put(X))
    with pytest.raises(tg.UnsupportedError, match="reshape"):
        _ = tg.device_put(X).flat


def test_a_host_array_can_take_a_result():
    total = np.ones_like(X)
    total += tg.device_put(X)
    np.testing.assert_array_equal(total, X + 1)


@pytest.mark.simulated
def test_numbers_and_rows_need_no_new_compilation(gpu):
    x = tg.device_put(X)

    def work(i):
        x[i] = x[i : i + 1][0] * (i + 0.5) + i
        x[:, i] = x[:, i - 1]

    work(1)
    assert spent(gpu, work, 2)["module_loads"] == 0
    assert spent(gpu, lambda: (x[3:], x[2, 1], x.reshape(-1)))["launches"] == 0


def test_device_put_moves_the_arrays_of_a_tree():
    w = tg.shared(X)
    values = tg.device_put({"x": X.astype(">f4").T, "n": 3, "name": "a", "w": w, "flag": np.True_, "none": X[:0]})
    assert (values["n"], values["name"], values["w"] is w) == (3, "a", True)
    assert_on_gpu([values["x"], values["flag"], values["none"]], [X.T, True, X[:0]])
    assert tg.device_put(values)["x"] is values["x"]
    back = tg.device_put(values, "cpu")
    assert (type(back["x"]), back["flag"] is np.True_) == (np.ndarray, True)
    with pytest.raises(tg.UnsupportedError, match="complex"):
        tg.device_put(X.astype(np.clongdouble))
    with pytest.raises(tg.TracerError, match="one device"):
        tg.jit(tg.device_put)(X)


@pytest.mark.simulated
def test_two_gpus():
    assert tg.devices() == ["cpu", "cuda:0", "cuda:1"]
    tg.cuda.reg_context("second", "cuda:1")
    first = tg.device_put(X) + 1
    second = tg.device_put(first, "second")
    assert_on_gpu(second * 2, (X + 1) * 2, "cuda:1")
    with pytest.raises(ValueError, match=r"both cuda:0 and cuda:1.*tg.device_put"):
        first + second
    with pytest.raises(ValueError, match=r"runs on cuda:1, but has an array on cuda:0.*tg.device_put"):
        tg.jit(np.exp, device="second")(first)
    assert_on_gpu(first + second.to_device("cuda:0"), (X + 1) * 2)


def test_arrays_pass_between_streams():
    one, other = tg.cuda.new_stream(), tg.cuda.new_stream()
    with one:
        x = tg.device_put(X) * 2
    with other:
        y = x + 1
    with one:
        x += 5  # not before `y` has read it
    assert_on_gpu(x, X * 2 + 5)
    del x
    assert_on_gpu(y.block_until_ready(), X * 2 + 1)


def test_memory_returns_to_the_pool_and_then_to_the_driver():
    before = tg.cuda.memory_stats().in_use
    x = tg.device_put(np.ones(1000))
    assert tg.cuda.memory_stats().in_use >= before + 8000
    del x
    assert tg.cuda.memory_stats().in_use == before
    tg.cuda.empty_cache()
    assert tg.cuda.memory_stats().cached == 0


def test_prefetching_runs_ahead_and_reads_each_batch_at_once():
    taken, reused = [], np.zeros(3, np.float32)

    def batches():
        for number in range(5):
            taken.append(number)
            reused[:] = number
            yield {"x": reused}
        raise OSError("the disk is gone")

    found = []
    with pytest.raises(OSError, match="disk"):
        for batch in tg.prefetch(batches(), size=2):
            found.append((len(taken), batch["x"] + 1))
    assert [ahead for ahead, _ in found] == [3, 4, 5, 5, 5]
    assert_on_gpu([x for _, x in found], [np.full(3, number + 1, np.float32) for number in range(5)])
    assert list(tg.prefetch([])) == []
    with pytest.raises(ValueError, match="at least 1"):
        tg.prefetch([], size=0)
