import copy
import pickle
import threading
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tracegrad as tg

MATRIX = np.arange(1.0, 7.0).reshape(2, 3) / 7


@pytest.fixture(params=["compile", "interpret"])
def jit(request):
    return tg.jit(mode=request.param)


READS = {
    "operators": lambda w, x: (w + x, 2 - w, w * w, x / w, w**2, 2**w, -w, abs(w), w // 0.3, w % 0.3, w > x, w == x),
    "products": lambda w, x: (w @ x.T, x.T @ w, MATRIX.T @ w, x.dot(w.T), np.einsum("ij,ij", w, x)),
    "functions": lambda w, x: (np.tanh(w), np.sum(w, axis=0), np.where(x > 1, w, 0), np.clip(x, a_min=w, a_max=9)),
    "sequences": lambda w, x: (np.concatenate([w, x]), np.stack((w, w)), np.add.reduce(w)),
    "methods": lambda w, x: (w.sum(), w.reshape(3, 2), w.astype(np.float32), w.max(axis=1), w.T, w.clip(0.3, w)),
    "indexing": lambda w, x: (w[0], w[:, 1:], w[1, 2], w[[1, 0]], w[None, ..., 0], *w),
    "facts": lambda w, x: (x * len(w) * w.size * w.ndim * w.shape[1], np.zeros_like(w), x.astype(w.dtype)),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_reads_as_its_current_array(read):
    w, x = tg.shared(MATRIX), MATRIX + 0.5
    compiled = tg.jit(lambda x: read(w, x))
    for value in (MATRIX, MATRIX * 3):
        w.set_value(value)
        for results in (read(w, x), compiled(x)):
            for got, expected in zip(results, read(value, x), strict=True):
                assert_allclose(got, expected, rtol=1e-14, strict=True)
    assert compiled.cache_info().traces == 1


def test_an_integer_variable_is_an_index_and_a_bound(jit):
    i = tg.shared(1)
    f = jit(lambda x: (x[i], x[:, i], tg.fori_loop(0, i, lambda _, y: 2 * y, 1.0)))
    i.set_value(0)
    assert_array_equal(f(MATRIX)[0], MATRIX[0])
    i += 1
    row, column, power = f(MATRIX)
    assert (row.tolist(), column.tolist(), power) == (MATRIX[1].tolist(), MATRIX[:, 1].tolist(), 2)
    assert (int(i), float(i), f"{i:03d}", [5, 6][i], bool(i)) == (1, 1.0, "001", 6, True)


def test_unstable_formulas_are_seen_through_separate_reads():
    w = tg.shared(np.array([1000.0, 1000.0]))
    assert_allclose(tg.jit(lambda: np.exp(w) / np.exp(w).sum())(), [0.5, 0.5])
    assert_allclose(tg.nn.softmax(w), [0.5, 0.5])


def test_nothing_aliases_the_state():
    start = np.zeros(2000)
    w = tg.shared(start)
    step = tg.jit(lambda: (w.set_value(w + 1), w)[1])
    start[:] = 9
    results, snapshots, views = [], [], []
    for _ in range(4):
        results.append(step())
        snapshots.append(w.get_value())
        views.append(np.asarray(w))
    assert [x[0] for x in results] == [x[0] for x in snapshots] == [x[0] for x in views] == [1, 2, 3, 4]
    results[-1][:] = snapshots[-1][:] = w[:][:] = -1
    assert (w == 4).all()
    with pytest.raises(ValueError, match="read-only"):
        w.fill(0)
    with pytest.raises(TypeError, match="set_value"):
        np.add.at(w, [0], 1)


def test_borrowing():
    mine = np.zeros(2000)
    w = tg.shared(mine, borrow=True)
    assert w.get_value(borrow=True) is mine
    total = tg.jit(lambda: w.sum())
    assert total() == 0
    mine[0] = 5
    assert total() == 5


def test_item_assignment_outside_a_trace():
    w = tg.shared(np.zeros(3))
    before = np.asarray(w)
    w[1] = 2
    w[1:] += 1
    assert (w.tolist(), before.tolist()) == ([0, 3, 1], [0, 0, 0])


def test_updates_through_closures_attributes_and_arguments(jit):
    class Model:
        w = tg.shared(np.zeros(2))

        @jit
        def step(self, other, g):
            nonlocal count
            self.w -= g
            other *= 2
            count += 1
            return self.w + other

    model, count, a, b = Model(), tg.shared(0), tg.shared(1.0), tg.shared(10.0)
    assert [model.step(other, np.ones(2))[0] for other in (a, a, b, a)] == [1, 2, 17, 4]
    assert (count.get_value(), a.get_value(), b.get_value(), model.w.tolist()) == (4, 8, 20, [-4, -4])
    assert model.step.cache_info().traces == 2


def test_updates_in_loops_and_branches(jit):
    total, odd = tg.shared(np.zeros(2)), tg.shared(0)

    def body(carry, i):
        nonlocal total
        total += i
        tg.cond(i % 2 == 1, lambda: odd.set_value(odd + 1), lambda: None)
        return carry, total[0]

    run = jit(lambda xs: tg.scan(body, None, xs)[1])
    assert run(np.arange(4)).tolist() == [0, 1, 3, 6]
    assert run(np.arange(4)).tolist() == [6, 7, 9, 12]
    assert tg.scan(body, None, np.arange(2))[1].tolist() == [12, 13]
    assert odd.get_value() == 5


def test_update_uses_the_old_values(jit):
    a, b = tg.shared(np.zeros(2000)), tg.shared(np.ones(2000))

    def fibonacci():
        tg.update({a: b, b: a + b})

    compiled = jit(fibonacci)
    for step in [fibonacci, compiled, compiled, compiled, fibonacci, compiled]:
        step()
    assert (a == 8).all() and (b == 13).all()
    with pytest.raises(ValueError, match="two values"):
        tg.update([(a, b), (a, b)])
    with pytest.raises(TypeError, match="shared variables as keys"):
        tg.update({"a": 1})
    with pytest.raises(tg.UnsupportedError):
        tg.update({a: b, b: np.array(["text"])})
    assert (a == 8).all()


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    ("dtype", "new", "error"),
    [
        ("f4", 0.1, None),
        ("f4", np.int8(3), None),
        ("f8", np.float32(0.5), None),
        ("i1", 100, None),
        ("f4", np.float64(0.5), TypeError),
        ("f4", np.int64(1), TypeError),
        ("i8", 0.5, TypeError),
        ("i1", 300, (TypeError, OverflowError)),
        ("u1", -1, (TypeError, OverflowError)),
        ("?", 2, TypeError),
    ],
)
def test_casts(dtype, new, error, traced):
    w = tg.shared(np.zeros((), dtype))
    store = tg.jit(lambda x: w.set_value(x), mode="interpret") if traced else w.set_value
    if error:
        with pytest.raises(error):
            store(new)
    else:
        store(new)
    assert_array_equal(w.get_value(), np.array(0 if error else new, dtype), strict=True)


def test_strict_and_augmented_casts():
    w = tg.shared(np.zeros(2), "w", strict=True)
    for new in ([1.0, 2.0], np.ones(2, np.float32)):
        with pytest.raises(TypeError, match=r"'w'.*strict"):
            w.set_value(new)
    w += 1
    single = tg.shared(np.zeros(2, np.float32))
    with pytest.raises(TypeError, match=r"astype\(np.float32\)"):
        single -= w
    with pytest.raises(ValueError, match="shape"):
        w += np.ones((2, 2))


def test_the_shape_changes_only_outside_a_trace(jit):
    w = tg.shared(np.ones(2))
    total = jit(lambda: w.sum() * len(w))
    for n in (2, 2, 3, 3, 2):
        w.set_value(np.ones(n))
        assert total() == n * n
    assert total.cache_info().traces == 2
    with pytest.raises(TypeError, match="cannot change to shape"):
        jit(lambda: w.set_value(np.ones(5)))()


def test_a_value_with_run_time_sizes_is_stored_if_it_fits():
    w = tg.shared(np.zeros(2))
    means, positives = (
        tg.jit(f, dynamic=True) for f in (lambda x: w.set_value(x.mean(0)), lambda x: w.set_value(x[x > 0]))
    )
    for rows in (3, 5):
        means(np.full((rows, 2), float(rows)))
        assert w.get_value().tolist() == [rows, rows]
    positives(np.array([1.0, -1, 2]))
    for columns in (1, 4):
        with pytest.raises(TypeError, match=rf"cannot change to shape \({columns},\)"):
            means(np.ones((3, columns)))
    with pytest.raises(ValueError, match="differ on axis 0"):
        positives(np.ones(3))
    assert w.get_value().tolist() == [1, 2]


def test_givens_reaches_compiled_functions(jit):
    w = tg.shared(np.ones(2))
    total, bump = jit(lambda: w.sum()), jit(lambda: w.set_value(w + 1))
    assert (total(), total(), bump(), bump()) == (2, 2, None, None)
    seen = []
    with tg.givens({w: np.full(2, 5.0)}):
        bump()
        with tg.givens({w: np.ones(7)}):
            assert total() == 7
        thread = threading.Thread(target=lambda: seen.append(total()))
        thread.start()
        thread.join()
        assert total() == w.sum() == 12
    assert seen == [6] and total() == 6


def test_givens_inside_a_trace(jit):
    w = tg.shared(np.ones(2))

    def f(other):
        w.set_value(w + 1)
        with tg.givens({w: other}):
            w.set_value(w * 2)
            inside = tg.fori_loop(0, 2, lambda _, total: total + w.sum(), 0.0)
        return inside + w.sum()

    assert jit(f)(np.ones(3)) == 12 + 4
    assert jit(tg.grad(f))(np.ones(3)).tolist() == [4, 4, 4]
    assert w.tolist() == [3, 3]


def test_gradient_by_shared_variables(jit):
    w, b, unused = tg.shared(MATRIX), tg.shared(np.float32(2)), tg.shared(np.ones(2))

    def loss(x):
        return tg.scan(lambda total, row: (total + (w @ row).sum() * b, None), 0.0, x)[0]

    slope = tg.value_and_grad(loss, wrt={"w": w, "rest": [b, unused, b]})
    for f in (slope, jit(slope)):
        value, gradient = f(np.ones((2, 3)))
        assert_allclose(value, 4 * MATRIX.sum())
        assert_allclose(gradient["w"], np.full((2, 3), 4.0))
        assert_allclose(gradient["rest"][0], np.float32(2 * MATRIX.sum()), strict=True)
        assert gradient["rest"][1].tolist() == [0, 0] and gradient["rest"][2] == gradient["rest"][0]
    with pytest.raises(TypeError, match="tree of shared variables"):
        tg.grad(loss, wrt=[MATRIX])
    with pytest.raises(TypeError, match="int64"):
        tg.grad(loss, wrt=tg.shared(1))(MATRIX)


def test_the_gradient_is_by_the_value_at_entry(jit):
    w = tg.shared(2.0)

    def square_then_triple(variable):
        assert variable is w
        variable *= variable
        return 3 * w

    assert jit(tg.grad(square_then_triple, wrt=w))(w) == 12
    assert jit(tg.grad(square_then_triple))(w) == 24
    assert w.get_value() == 16
    assert tg.grad(tg.grad(lambda: w**3, wrt=w), wrt=w)() == 96
    assert tg.jvp(lambda v: v * w, (w,), (1.0,)) == (256, 32)


def test_gradients_between_values(jit):
    w = tg.shared(3.0)

    def two_steps():
        for _ in range(2):
            w.set_value(w - 0.25 * tg.gradients(w * w, w))

    def from_a_branch(go):
        outer = w**2
        return tg.cond(go, lambda: tg.gradients(outer + 10 * w, w), lambda: 0.0)

    def in_a_loop():
        tg.fori_loop(0, 2, lambda _, __: w.set_value(w - 0.25 * tg.gradients(w * w, w)), None)

    jit(two_steps)()
    assert w.get_value() == 0.75
    assert jit(from_a_branch)(np.True_) == 11.5
    jit(in_a_loop)()
    assert w.get_value() == 0.1875


def test_shared_variables_finds_each_once():
    @dataclass
    class Layer:
        w: object

    class Slotted:
        __slots__ = ("missing", "w")

    class Model:
        pass

    a, b, c, d = (tg.shared(float(i)) for i in range(4))
    model, slotted = Model(), Slotted()
    slotted.w = d
    model.layers, model.table, model.more, model.me = [Layer(a), Layer(b)], {"z": a, "y": (c, 1)}, slotted, model
    assert [float(x) for x in tg.shared_variables(model)] == [0, 1, 2, 3]
    assert tg.shared_variables([MATRIX, "text"]) == []


def test_copies_are_separate_variables():
    w = tg.shared(np.zeros(2000), "w")
    for other in (copy.copy(w), copy.deepcopy(w), pickle.loads(pickle.dumps(w))):
        step = tg.jit(lambda v: v.set_value(v + 1))
        step(other), step(other)
        assert (other.name, other[0], w[0]) == ("w", 2, 0)


def test_variables_made_while_tracing():
    def local(x):
        total = tg.shared(1.0)
        total += x
        return total

    assert [tg.jit(local)(1.0), *map(tg.jit(local), [1.0, 1.0, 1.0])] == [2, 2, 2, 2]
    with pytest.raises(tg.TracerError, match="traced value"):
        tg.jit(lambda x: tg.shared(x))(1.0)
    with pytest.raises(tg.TracerError, match="loop"):
        tg.scan(lambda carry, x: (carry, local(x)), None, np.ones(2))


def test_markers_take_shared_variables(jit):
    v = tg.shared(np.array([1.0, 2.0]))
    assert_array_equal(jit(tg.grad(lambda: (tg.stop_gradient({"v": v})["v"] * v).sum(), wrt=v))(), [1, 2])
    assert_array_equal(jit(tg.grad(lambda: (tg.grad_clip(v, -3, 3) ** 2).sum(), wrt=v))(), [2, 3])


@pytest.mark.parametrize("outer", [lambda f: f, tg.jit], ids=["eager", "compile"])
@pytest.mark.parametrize("start", [1, 1.0])
def test_a_marked_variable_is_a_snapshot(outer, start):
    v = tg.shared(start)

    def change():
        before = tg.stop_gradient(v)
        v.set_value(v + 1)
        return v - before

    assert outer(change)() == 1


def test_a_variable_as_a_list_index_and_as_a_fixed_argument(jit):
    i, w = tg.shared(1), tg.shared(3.0)
    assert jit(lambda: tg.List([5.0, 7.0])[i])() == 7
    scaled = tg.custom_jvp(lambda a, x: a * x, nondiff_argnums=(0,))
    scaled.defjvp(lambda a, primals, tangents: (a * primals[0], a * tangents[0]))
    assert jit(tg.grad(lambda: scaled(w, w), wrt=w))() == 3


def test_an_integer_variable_in_wrt_is_named():
    with pytest.raises(TypeError, match="leave out shared\\('steps'"):
        tg.grad(lambda: 1.0, wrt=[tg.shared(1.0), tg.shared(0, "steps")])()


@pytest.mark.parametrize("name", ["shape", "flat", "real", "imag"])
def test_an_attribute_that_would_write_to_an_array_cannot_be_set(name):
    with pytest.raises(AttributeError, match="use set_value"):
        setattr(tg.shared(np.zeros(4, complex)), name, 4)
