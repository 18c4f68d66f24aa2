"""The oracle is the same program as a Python loop: run by NumPy, and differentiated unrolled."""

import numpy as np
import pytest

import tracegrad as tg
from tests.graphs import assert_agree, normal


@pytest.fixture(params=["eager", "jit"])
def run(request):
    return tg.jit if request.param == "jit" else lambda f: f


def arrays(tree):
    return [np.asarray(leaf) for leaf in tg.tree.leaves(tree)]


def python_scan(f, carry, xs, reverse=False, until=None):
    ys = []
    for x in xs[::-1] if reverse else xs:
        carry, y = f(carry, x)
        ys.append(y)
        if until and until(carry):
            break
    return carry, np.stack(ys[::-1] if reverse else ys)


def python_while(cond, body, state):
    while cond(state):
        state = body(state)
    return state


def derivatives(f):
    """The value, a gradient, a tangent, and second derivatives both ways round."""

    def all_of(*args):
        ones = tg.tree.map(np.cos, args)

        def cost(args):
            return sum(np.sin(leaf).sum() for leaf in tg.tree.leaves(f(*args)))

        def slope(args):
            return tg.Rop(cost, (args,), (ones,))

        return f(*args), tg.grad(cost)(args), slope(args), tg.Rop(tg.grad(cost), (args,), (ones,)), tg.grad(slope)(args)

    return all_of


@pytest.mark.parametrize("width", [2, 40])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("until", [None, lambda carry: carry["steps"] == 4])
def test_scan(run, width, reverse, until):
    def network(scan):
        def f(w, h, xs):
            def step(carry, x):
                h = np.tanh(carry["h"] @ w / width + x)
                return {"steps": carry["steps"] + 1, "h": h}, h * carry["h"]

            carry, ys = scan(step, {"h": h, "steps": 0}, xs, reverse=reverse, until=until)
            return carry["h"], ys

        return derivatives(f)

    args = normal(width, width), normal(width), normal(7, width)
    assert_agree(arrays(run(network(tg.scan))(*args)), arrays(network(python_scan)(*args)), 1e-12)


@pytest.mark.parametrize("shape", [(), (30,)])
def test_nested_while_loops(run, shape):
    def grow(while_loop):
        def f(x):
            def outer(state):
                y, k = state
                z = while_loop(lambda z: z.mean() < 3 * (k + 1), lambda z: z * x + np.sin(z), y)
                return np.sqrt(z), k + 1

            return while_loop(lambda state: state[1] < 3, outer, (x, 0))[0]

        return derivatives(f)

    x = 1.7 + normal(*shape) / 20
    assert_agree(arrays(run(grow(tg.while_loop))(x)), arrays(grow(python_while)(x)), 1e-11)


def test_third_derivative_through_a_loop_in_a_branch_in_a_loop():
    def f(x):
        def step(y, k):
            return tg.cond(k % 2 == 0, lambda: tg.while_loop(lambda z: z < 20, lambda z: z * x, y), lambda: y / x**3)

        return tg.foldl(step, x, np.arange(3))

    assert tg.jit(tg.grad(tg.grad(tg.grad(f))))(2.0) == 5 * 4 * 3 * 2**2  # of x**5


def test_a_long_tape():
    def f(x):
        return tg.while_loop(lambda y: y < 1e5, lambda y: y + np.sqrt(x * x + 0 * y), 0.0)

    assert tg.jit(tg.value_and_grad(f))(0.25) == (1e5, 400_000)


def test_run_time_lengths_compile_once():
    @tg.jit
    def f(xs, n):
        def total(xs):
            return tg.scan(lambda c, x: (c * x, c), 1.0, xs, length=n)

        return total(xs), tg.grad(lambda xs: total(xs)[0])(xs)

    for n, want in [(2, [6, [1, 2], [3, 2, 0]]), (0, [1, [], [0, 0, 0]]), (3, [24, [1, 2, 6], [12, 8, 6]])]:
        assert [x.tolist() for x in arrays(f(np.array([2.0, 3, 4]), n))] == want
    assert f.cache_info().compiles == 1
    for n, message in [(4, "more than the rows"), (-1, "negative")]:
        with pytest.raises(ValueError, match=message):
            f(np.ones(3), n)


def test_zero_steps(run):
    carry, ys = run(lambda xs: tg.scan(lambda c, x: (c + x, c * x), np.ones(3), xs))(np.ones((0, 3)))
    assert (carry.tolist(), ys.shape) == ([1, 1, 1], (0, 3))
    assert run(tg.grad(lambda x: tg.while_loop(lambda y: y < 0, np.sqrt, x)))(0.0) == 1
    assert run(lambda n: tg.fori_loop(5, n, lambda i, s: s + np.ones(2)[0] * i, 0.0))(2) == 0


def test_a_step_that_never_runs_never_fails():
    f = tg.jit(lambda x, i, n: tg.fori_loop(0, n, lambda _, total: total + x[i], 0.0))
    assert f(np.ones(3), 99, 0) == 0
    with pytest.raises(IndexError, match=r"99.*test_loops"):
        f(np.ones(3), 99, 1)


@pytest.mark.parametrize(
    ("options", "reached"),
    [
        ({"truncate_gradient": 2}, [0, 0, 0, 0, 1, 1]),
        ({"truncate_gradient": 2, "reverse": True}, [0, 1, 1, 0, 0, 0]),
        ({"truncate_gradient": 2, "until": lambda h: h >= 4}, [0, 0, 1, 1, 0, 0]),
        ({"truncate_gradient": 5}, [1, 1, 1, 1, 1, 1]),
        ({"truncate_gradient": 0}, [0, 0, 0, 0, 0, 0]),
    ],
)
def test_truncation(run, options, reached):
    def f(x):
        return tg.scan(lambda h, x: (h + x, None), x[0], x[1:], **options)[0]

    assert run(tg.grad(f))(np.ones(6)).tolist() == reached


def test_the_gradient_of_indexing_in_a_loop(run):
    def f(x, table):
        return tg.fori_loop(1, len(x), lambda i, total: total + x[i] * x[i - 1] + table[i % 3].sum() ** 2, 0.0)

    def unrolled(x, table):
        return (x[1:] * x[:-1]).sum() + (table[np.arange(1, len(x)) % 3].sum(1) ** 2).sum()

    args = normal(50), normal(3, 20)
    assert_agree(run(tg.grad(f, (0, 1)))(*args), tg.grad(unrolled, (0, 1))(*args), 1e-13)


@pytest.mark.parametrize("shape", [(3, 3), (20, 20), (300, 300)])
@pytest.mark.parametrize(
    "step",
    [
        lambda a, b: (b, a),
        lambda a, b: (a + b, a),
        lambda a, b: (np.concatenate([b[:, :1] * 2, a[:, 1:]], 1) * 3, b + a),
        lambda a, b: (np.concatenate([a[:, :2], b[:, 2:]], 1) * 3, b + a),
        lambda a, b: (a.T + 1, b[::-1]),
        lambda a, b: (np.roll(a, 1, 0) - a, b + np.roll(b, 1, 1)),
        lambda a, b: (a - a.mean(1, keepdims=True) + 1, b - b.mean(0) + a),
        lambda a, b: (a + b @ b / 900, np.tanh(b @ a / 300)),
        lambda a, b: (np.cumsum(a, 0) / 300, tg.cond(a[0, 0] > 0, lambda: b.T, lambda: b + a)),
        lambda a, b: (tg.fori_loop(0, 2, lambda _, c: c * 0.5 + a.T, a), b),
    ],
)
def test_carries_are_updated_from_their_old_values(shape, step):
    def f(*state):
        return tg.fori_loop(0, 3, lambda _, state: step(*state), state)

    want = args = normal(*shape), normal(*shape, seed=1)
    for _ in range(3):
        want = step(*want)
    assert_agree(tg.jit(f)(*args), want, 1e-12)


def test_python_numbers_in_a_carry_take_the_bodys_dtype(run):
    def step(carry, x):
        total, count, seen = carry
        return (total + x, count + 1, seen | (x > 1)), 7

    (total, count, seen), sevens = run(lambda xs: tg.scan(step, (0, 0, False), xs))(np.arange(3, dtype="float32"))
    assert (type(total), total, count, seen, sevens.tolist()) == (np.float32, 3, 3, True, [7, 7, 7])


def test_map_and_folds(run):
    xs = np.array([1.0, 2, 3])
    assert run(lambda xs: tg.map(lambda pair: pair[0] * pair[1], (xs, xs)))(xs).tolist() == [1, 4, 9]
    assert run(lambda xs: [fold(lambda n, x: 10 * n + x, 0, xs) for fold in (tg.foldl, tg.foldr)])(xs) == [123, 321]


def test_taps(run):
    def fibonacci(start, **options):
        return tg.taps(lambda y, _: y[0] + y[1], start, length=6, y_taps=(-2, -1), **options)

    assert run(fibonacci)(np.array([0, 1])).tolist() == [1, 2, 3, 5, 8, 13]
    assert run(lambda start: fibonacci(start, until=lambda y: y > 4))(np.array([0, 1])).tolist() == [1, 2, 3, 5]
    assert run(tg.grad(lambda start: fibonacci(start)[-1]))(np.ones(2)).tolist() == [8, 13]

    def filtered(xs):
        return tg.taps(
            lambda y, x: y[0] + 10 * x[0] + x[1], np.array([100, 200, 300]), xs, y_taps=(-3,), x_taps=(-1, 2)
        )

    assert run(filtered)(np.arange(7)).tolist() == [103, 214, 325, 139]


def test_code_does_not_grow_with_the_number_of_steps():
    def lines(steps):
        f = tg.grad(lambda xs: tg.scan(lambda h, x: (np.sin(h * x), None), np.ones(2), xs)[0].sum())
        return tg.jit(f).lower(np.ones((steps, 2))).llvm_ir().count("\n")

    assert lines(1_000_000) == lines(1000)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: tg.scan(lambda c, x: ({"h": c["h"] + x}, None), {"h": np.ones(2, "f4")}, np.ones((3, 2))),
            TypeError,
            r"carry\['h'\] enters a step as f32\[2\] but leaves it as f64\[2\]",
        ),
        (lambda: tg.fori_loop(0, 3, lambda i, s: (s[0] + np.ones(2),), (0.0,)), TypeError, r"carry\[0\].*f64\[2\]"),
        (
            lambda: tg.while_loop(lambda s: s[0] < 1, lambda s: s[:1], (0, 0)),
            TypeError,
            r"tuple\(\*, \*\).*tuple\(\*\)",
        ),
        (lambda: tg.foldl(lambda s, x: (s[0], "b"), (0, "a"), np.ones(2)), TypeError, r"\[1\] is 'a'.*'b'"),
        (lambda: tg.scan(lambda c, x: c, 0.0, np.ones(3)), TypeError, "pair"),
        (lambda: tg.map(sum, [np.ones(3), np.ones(4)]), ValueError, r"xs\[0\] has 3 rows, but xs\[1\] is f64\[4\]"),
        (lambda: tg.scan(None, 0), ValueError, "xs or a length"),
        (lambda: tg.fori_loop(0, 2.5, None, 0), TypeError, "high must be an integer"),
        (lambda: tg.while_loop(lambda x: x < 1, abs, np.ones(2)), TypeError, "must be a scalar"),
        (lambda: tg.foldl(lambda s, x: s if x > 0 else -s, 0.0, np.ones(2)), tg.TracerError, r"tg\.cond"),
        (lambda: tg.taps(None, np.ones(1), length=3, y_taps=(-2,)), ValueError, "reach back 2"),
        (lambda: tg.taps(None, np.ones(1), 1.0), ValueError, "axis to loop over"),
        (
            lambda: tg.map(lambda n: tg.scan(lambda c, _: (c, c), 0, length=n)[1], np.arange(3)),
            tg.UnsupportedError,
            "cannot leave",
        ),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message + r".*test_loops\.py"):
        call()


@pytest.mark.parametrize(
    "f",
    [
        lambda n: tg.fori_loop(0, 3, lambda i, total: total + np.uint8(0), n),
        lambda n: tg.fori_loop(0, 3, lambda i, total: n, np.uint8(0)),
        lambda n: tg.cond(n > 0, lambda: n, lambda: np.uint8(0)),
    ],
)
def test_a_python_integer_must_fit_the_dtype_that_it_takes(f):
    jitted = tg.jit(f)
    assert jitted(255) == 255
    with pytest.raises(OverflowError, match="256 out of bounds for uint8"):
        jitted(256)


@pytest.mark.parametrize("transform", [lambda f: f, tg.jit])
@pytest.mark.parametrize("steps", [range(3), range(7, -2, -3), range(0)])
def test_a_range_is_looped_over(transform, steps):
    def f(x):
        weighted = tg.foldl(lambda total, row: total + row[0] * row[1], 0, (steps, x))
        differences = tg.taps(lambda past, near: near[0] - past[0], np.zeros(1, int), steps)
        return tg.scan(lambda c, i: (c + i, i), 0, steps), weighted, differences[:1], tg.vmap(abs)(steps)

    (total, ys), weighted, first, sizes = transform(f)(np.full(len(steps), 0.5))
    assert (total, ys.tolist(), weighted) == (sum(steps), [*steps], sum(steps) / 2)
    assert (first.tolist(), sizes.tolist()) == ([*steps[:1]], [*map(abs, steps)])
