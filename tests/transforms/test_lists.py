"""`tg.List`, against Python's lists of arrays."""

import pickle

import numpy as np
import pytest

import tracegrad as tg
from tests.numpy.compare import DTYPES, assert_same

rng = np.random.default_rng(0)
ARRAYS = [rng.normal(size=(rows, 2)) for rows in (3, 0, 1, 4, 2)]
NEW = rng.normal(size=(1, 2))
WAYS = {"eager": lambda f: f, "interpreted": tg.jit(mode="interpret"), "compiled": tg.jit(mode="compile")}


@pytest.fixture(params=WAYS)
def run(request):
    return WAYS[request.param]


def plain(values):
    return [list(value) if isinstance(value, tg.List) else value for value in values]


def test_editing(run):
    @run
    def edits(xs, x, i):
        doubled = xs.extend(xs)
        return xs.append(x), doubled, xs.insert(i, x), doubled.remove(xs[2]), xs.reverse(), xs

    for i in (-9, -1, 0, 2, 9):
        inserted = [*ARRAYS[:i], NEW, *ARRAYS[i:]]
        want = [[*ARRAYS, NEW], ARRAYS * 2, inserted, ARRAYS[:2] + ARRAYS[3:] + ARRAYS, ARRAYS[::-1], ARRAYS]
        assert_same(plain(edits(tg.List(ARRAYS), NEW, i)), want, exact=True)


def test_reading(run):
    @run
    def reads(xs, i):
        return xs[i], xs.concatenate(), xs.concatenate(None), xs.length + 0 * i, xs.count(xs[i]), xs.index(xs[i])

    arrays = [*ARRAYS, ARRAYS[2]]
    whole = np.concatenate(arrays)
    for i, count, index in ((0, 1, 0), (1, 1, 1), (-1, 2, 2)):
        *found, length, how_many, where = reads(tg.List(arrays), i)
        assert_same(found, [arrays[i], whole, whole.ravel()], exact=True)
        assert (length, how_many, where) == (6, count, index)


def test_equal_elements_in_another_shape_do_not_match():
    xs = tg.List([np.zeros((2, 3)), np.zeros((1, 1))])
    assert np.zeros((2, 3)) in xs and np.zeros((3, 2)) not in xs and np.zeros((5, 5)) not in xs


def test_every_dtype_is_kept_exactly(run):
    arrays = [np.array([0, 1, -1, 2**63 - 1]).astype(dtype) for dtype in DTYPES if dtype.name != "float16"]
    arrays += [np.array([-0.0, np.nan, 6e-8], np.float16), np.float32(0.1)]
    got = run(lambda arrays: [tg.List([x]).append(x)[1] for x in arrays])(arrays)
    assert_same(got, arrays, exact=True)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda xs: xs[5], IndexError, "index 5"),
        (lambda xs: xs[-6], IndexError, "index -6"),
        (lambda xs: xs[1:], TypeError, "integer"),
        (lambda xs: xs.remove(NEW), ValueError, "not in the list"),
        (lambda xs: xs.append(np.ones(2)), TypeError, "rank 2 cannot hold"),
        (lambda xs: xs.append(np.ones((2, 3))).concatenate(), ValueError, "array 5"),
        (lambda xs: tg.List(dtype=np.float32, ndim=2).extend(xs), TypeError, "cannot be extended"),
        (lambda xs: tg.List([300], dtype=np.int8), OverflowError, "300"),
        (lambda xs: tg.List(), TypeError, "dtype and ndim"),
        (lambda xs: tg.jvp(lambda xs: xs[0], (xs,), (xs.reverse(),)), ValueError, "must have the shapes"),
        (lambda xs: tg.vjp(lambda xs: xs, xs)[1](xs.append(NEW)), ValueError, "must have the shapes"),
    ],
)
def test_errors(run, function, error, message):
    with pytest.raises(error, match=message):
        run(function)(tg.List(ARRAYS))


def test_one_compilation_serves_all_lists():
    last = tg.jit(lambda xs: xs.append(NEW)[-1] * xs.length)
    for count in (0, 1, 5):
        assert_same(last(tg.List(ARRAYS[:count], dtype=float, ndim=2)), NEW * count)
    assert last.cache_info().compiles == 1
    assert tg.jit(lambda xs: len(xs))(tg.List(ARRAYS)) == len(ARRAYS)
    with pytest.raises(tg.TracerError, match="run-time length"):
        tg.fori_loop(0, 2, lambda i, xs: xs.append(NEW * len(xs)), tg.List(ARRAYS))


def test_a_captured_list_is_read_afresh_when_it_is_rebound():
    xs = tg.List(np.arange(600.0))
    total = tg.jit(lambda n: tg.fori_loop(0, n, lambda i, total: total + xs[i], 0.0))
    assert total(500) == sum(range(500))
    xs = pickle.loads(pickle.dumps(xs)).reverse()
    assert total(2) == 599 + 598


def grow(x, n):
    """Ragged arrays, each made from the one before it, and some only in one branch."""

    def step(i, xs):
        longer = np.sin(np.concatenate([xs[-1], x[:1] * xs[0].sum()]))
        return tg.cond(i % 3 == 2, lambda: xs.insert(1, x * x), lambda: xs.append(longer))

    return tg.fori_loop(0, n, step, tg.List([x]))


def grow_in_python(x, n):
    xs = [x]
    for i in range(n):
        longer = np.sin(np.concatenate([xs[-1], x[:1] * xs[0].sum()]))
        xs.insert(*((1, x * x) if i % 3 == 2 else (len(xs), longer)))
    return xs


def derivatives(cost, x):
    def along(f):
        return lambda x: tg.jvp(f, (x,), (np.array([1.0, -2.0]),))[1]

    def back(f):
        return tg.grad(lambda x: np.sum(np.sin(f(x))))

    return cost(x), along(cost)(x), back(cost)(x), along(back(cost))(x), back(along(cost))(x), back(back(cost))(x)


def test_loops_and_branches_differentiate_in_every_order_of_modes(run):
    x = np.array([0.3, -0.8])
    assert_same(list(run(grow)(x, 5)), grow_in_python(x, 5))
    got = run(lambda x, n: derivatives(lambda x: np.sum(grow(x, n).concatenate() ** 3), x))(x, 5)
    assert_same(got, derivatives(lambda x: np.sum(np.concatenate(grow_in_python(x, 5)) ** 3), x))


def test_third_derivative_through_a_while_loop():
    def cost(x):
        xs = tg.while_loop(lambda xs: xs.length < 4, lambda xs: xs.append(np.tile(xs[-1] * x, 2)), tg.List([x[None]]))
        return xs[-1].sum()  # 8 * x**4

    np.testing.assert_allclose(tg.jit(tg.grad(tg.grad(tg.grad(cost))))(np.array(0.5)), 8 * 24 * 0.5, rtol=1e-14)


def test_derivatives_by_a_list_are_lists_of_its_shapes(run):
    def cost(xs):
        return np.sum(xs[0] ** 3) + np.sum(xs.append(xs[3] * 2)[-1])

    xs, zeros = tg.List(ARRAYS), [0 * x for x in ARRAYS]
    assert_same(list(run(tg.grad(cost))(xs)), [3 * ARRAYS[0] ** 2, *zeros[1:3], zeros[3] + 2, zeros[4]])
    curvature = run(lambda xs: tg.jvp(tg.grad(cost), (xs,), (xs,))[1])(xs)
    assert_same(list(curvature), [6 * ARRAYS[0] ** 2, *zeros[1:]])
    pulled = run(lambda xs: tg.vjp(lambda xs: xs.reverse(), xs)[1](xs.reverse())[0])(xs)
    assert_same(list(pulled), ARRAYS)
    symbolic = run(tg.grad(lambda xs: cost(xs) + tg.gradients(cost(xs), xs).concatenate().sum()))(xs)
    assert_same(symbolic[0], 3 * ARRAYS[0] ** 2 + 6 * ARRAYS[0])


def test_the_contents_are_no_number():
    with pytest.raises(TypeError, match="ListContents"):
        tg.tree.map(lambda leaf: leaf + leaf, tg.List([-1, 2]))


def test_instances_that_grow_one_shared_list(run):
    def last(xs, x):
        return tg.fori_loop(0, 2, lambda i, xs: xs.append(xs[-1] * x), xs)[-1].sum()

    gradient = run(tg.grad(lambda xs: tg.vmap(lambda x: last(xs, x))(np.array([2.0, 3.0])).sum()))
    assert_same(list(gradient(tg.List([np.ones(1), np.ones(2)]))), [np.zeros(1), np.full(2, 13.0)])


def test_many_appends_and_reads_and_their_gradient():
    """With a copy of the list at each step, this would need 10 GB."""
    n = 50_000

    def cost(x):
        xs = tg.fori_loop(0, n, lambda i, xs: xs.append(x * i), tg.List(dtype=float, ndim=1))
        return tg.fori_loop(0, n, lambda i, total: total + (xs[i] * xs[-1 - i]).sum(), 0.0)

    steps = np.arange(n, dtype=float)
    np.testing.assert_allclose(tg.jit(tg.grad(cost))(np.array([0.5])), [steps @ steps[::-1]], rtol=1e-10)


def test_under_vmap_and_jacobians(run):
    points = rng.normal(size=(3, 2))

    def joined(x):
        return tg.List([x, np.sin(x[:1])]).reverse().concatenate().reshape(3)

    assert_same(run(tg.vmap(joined))(points), np.column_stack([np.sin(points[:, 0]), points]))
    for jacobian in (tg.jacfwd, tg.jacrev):
        assert_same(run(jacobian(joined))(points[0]), np.vstack([[np.cos(points[0, 0]), 0], np.eye(2)]))


@pytest.mark.parametrize(
    "use",
    [
        lambda xs: tg.jacfwd(lambda xs: xs[0])(xs),
        lambda xs: tg.jacrev(xs.append)(NEW),
        lambda xs: tg.verify_grad(lambda xs: xs[0], [xs]),
        lambda xs: tg.verify_grad(xs.append, [NEW]),
        lambda xs: tg.grad_clip(xs, -1, 1),
        lambda xs: tg.optim.sgd(0.1).init([NEW, xs]),
        lambda xs: tg.optim.clip_by_global_norm([NEW, xs], 1),
    ],
)
def test_what_needs_arrays_says_so(use):
    with pytest.raises(TypeError, match=r"cannot take a tg\.List"):
        use(tg.List(ARRAYS))


def test_lists_beside_a_logarithm():
    def f(x):
        return tg.List([np.log(x)])[0]

    np.testing.assert_array_equal(tg.jit(f, mode="interpret")(np.ones(2)), [0, 0])
