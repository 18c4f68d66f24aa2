import numpy as np
import pytest

import tracegrad as tg
from tests.graphs import assert_agree, normal


@pytest.fixture(params=["eager", "jit"])
def run(request):
    return tg.jit if request.param == "jit" else lambda f: f


def test_any_order(run):
    f = np.sin
    for want in (np.cos(0.3), -np.sin(0.3), -np.cos(0.3), np.sin(0.3), np.cos(0.3)):
        f = tg.grad(f)
        assert run(f)(0.3) == pytest.approx(want, rel=1e-14)


def test_forward_and_reverse_nest_in_every_combination(run):
    def forward(f):
        return lambda x: tg.jvp(f, (x,), (1.0,))[1]

    def reverse(f):
        return lambda x: tg.vjp(f, x)[1](1.0)[0]

    for outer in (forward, reverse):
        for middle in (forward, reverse):
            assert run(outer(middle(forward(lambda x: x**5))))(2.0) == 240


def test_perturbations_are_not_confused(run):
    assert run(tg.grad(lambda x: x * tg.grad(lambda y: x + y)(x)))(3.0) == 1
    assert run(tg.grad(lambda x: x * tg.grad(lambda y: x * y)(x)))(3.0) == 6


def test_argnums_keywords_and_trees(run):
    def f(a, tree, *, scale):
        return scale * a * (tree["w"] ** 2).sum()

    value, (by_tree, by_a) = run(tg.value_and_grad(f, (-1, 0)))(2.0, {"w": np.ones(2, "float32"), "id": "x"}, scale=3)
    assert (value, by_a, by_tree["w"].tolist(), by_tree["id"]) == (12, 6, [12, 12], "x")
    assert (type(by_a), by_tree["w"].dtype) == (np.float64, np.float32)


def test_aux_takes_no_part_in_the_gradient_but_can_be_differentiated_later(run):
    def f(x):
        return x * 3, {"root": np.sqrt(x), "count": 7}

    assert run(tg.grad(f, has_aux=True))(0.0) == (3, {"root": 0, "count": 7})
    assert run(tg.grad(lambda x: tg.grad(f, has_aux=True)(x)[1]["root"]))(4.0) == 0.25


def test_aux_does_not_select_a_branch(run):
    def f(x):
        y = np.log(x)
        return np.where(x > 0, y, 0).sum(), y

    assert run(tg.grad(f, has_aux=True))(np.array([0.0, 1]))[0].tolist() == [0, 1]


@pytest.mark.parametrize("f", [lambda x: 2.0, lambda x: (x > 0).sum(), lambda x: np.floor(x).sum()])
def test_a_cost_that_does_not_move_has_zero_gradient(run, f):
    assert run(tg.grad(f))(np.ones(2)).tolist() == [0, 0]


def test_results_alias_nothing():
    x, v = np.ones(3), np.ones(3)
    results = [*tg.jvp(lambda x: x, (x,), (v,)), tg.grad(np.sum)(x)]
    assert all(result.flags.writeable and result.flags.owndata for result in results)


def test_a_pullback_remembers_its_point_and_can_be_reused():
    x = np.array([1.0, 2.0])
    (square, positive), pull = tg.vjp(lambda x: (x * x, x > 0), x)
    x[:] = 0
    assert (square.tolist(), positive.all()) == ([1, 4], True)
    assert [pull((np.full(2, c), None))[0].tolist() for c in (1, 10)] == [[2, 4], [20, 40]]


def test_rop_and_lop_of_several_arguments(run):
    a, b, u, v = (normal(3, 3, seed=seed) for seed in range(4))
    assert_agree([run(lambda *x: tg.Rop(np.dot, x[:2], x[2:]))(a, b, u, v)], [u @ b + a @ v], 1e-14)
    assert_agree(run(lambda *x: tg.Lop(np.dot, x[:2], x[2]))(a, b, u), [u @ b.T, a.T @ u], 1e-14)


def test_stop_gradient(run):
    assert run(tg.value_and_grad(lambda x: x * tg.stop_gradient({"x": x})["x"]))(3.0) == (9, 3)
    assert run(tg.grad(tg.grad(lambda x: x * tg.stop_gradient(x))))(3.0) == 0


def test_grad_clip_acts_on_the_summed_gradient_and_backwards_only(run):
    def f(x):
        y = tg.grad_clip(x, -1, 2.5)
        return (y * y + y).sum()

    x = np.array([-3.0, 0.5, 3])
    assert run(tg.grad(f))(x).tolist() == [-1, 2, 2.5]
    assert run(lambda x: tg.Rop(f, x, np.ones(3)))(x) == 4


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tg.grad(lambda x: x)(np.ones(2)), TypeError, r"scalar.*\(2,\)"),
        (lambda: tg.grad(lambda x: (x, x))(1.0), TypeError, "has_aux=True"),
        (lambda: tg.grad(lambda x: None)(1.0), TypeError, "scalar"),
        (lambda: tg.grad(lambda x: x, has_aux=True)(1.0), TypeError, "pair"),
        (lambda: tg.grad(np.sin)(2), TypeError, r"int64; write 2\.0"),
        (lambda: tg.grad(np.sum)(np.arange(2)), TypeError, "astype"),
        (lambda: tg.grad(lambda x: 1.0)("text"), TypeError, "str"),
        (lambda: tg.grad(np.sin, 1)(1.0), TypeError, "argnums"),
        (lambda: tg.grad(np.add, (0, -2))(1.0, 1.0), ValueError, "twice"),
        (lambda: tg.jvp(np.sin, (np.ones(2),), (np.ones(3),)), ValueError, r"\(3,\).*\(2,\)"),
        (lambda: tg.jvp(np.sin, np.ones(2), np.ones(2)), TypeError, "tuples"),
        (lambda: tg.Lop(np.sin, np.ones(2), 1.0), ValueError, "cotangent"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message + r".*test_differentiate\.py"):
        call()
