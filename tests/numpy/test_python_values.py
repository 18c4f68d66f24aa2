"""Where traced values meet Python's own objects."""

import numpy as np
import pandas as pd
import pytest

import tracegrad as tg
import tracegrad.numpy as tnp
from tests.numpy.compare import assert_like_numpy


def test_integers_are_known_outside_jit():
    def f(x):
        best = x.argmax()
        return x[: best.item()].sum() * sum((x > 1).tolist()) * (3 in x) * (4 not in x) * len([0] * best)

    np.testing.assert_array_equal(tg.grad(f)(np.array([1.0, 2, 3])), [4, 4, 0])


@pytest.mark.parametrize("leak", [lambda x: x.item(), lambda x: x.tolist()])
def test_floats_never_leave_the_trace(leak):
    with pytest.raises(tg.TracerError, match="derivative"):
        tg.grad(leak)(np.array(1.0))


def test_operators_defer_to_other_types():
    class Doubler:
        __array_ufunc__ = None

        def __rmul__(self, x):
            return 2 * x

    assert_like_numpy(lambda x: x * Doubler(), np.ones(2))
    assert_like_numpy(lambda x: x + None, np.ones(2))
    assert_like_numpy(lambda n: n + [1], 2)  # noqa: RUF005


def test_text_shows_a_value_where_no_guard_is_needed():
    texts = []

    def f(x):
        grid = tnp.linspace(0, 1, 4)
        texts.append((f"{grid[1] - grid[0]:.2f}", str(tnp.arange(2)), f"{x:.1f}", str(x * np.float32(0.1))))
        return x

    tg.grad(f)(1.0)
    tg.jit(f)(1.0)
    tg.vmap(f)(np.ones(2))
    assert texts[0] == ("0.33", "[0 1]", "1.0", "0.1")
    assert texts[1][:3] == texts[2][:3] == ("0.33", "[0 1]", "Tracer(f64[])")


def test_an_escaped_value_can_be_printed():
    kept = []
    tg.grad(lambda x: kept.append(x) or x)(1.0)
    assert f"{kept[0]:.1f}" == str(kept[0]) == "Tracer(f64[])"


def test_a_series_on_the_left_of_an_operator():
    series = pd.Series([1.0, 2])
    assert tg.grad(lambda x: (series - series * x).sum())(np.ones(2)).tolist() == [-1, -2]


def test_a_shape_cannot_be_set():
    with pytest.raises(tg.UnsupportedError, match="reshape"):
        tg.jit(lambda x: setattr(x, "shape", (2, 1)))(np.ones(2))


def test_a_constant_float_is_a_key_by_its_value():
    def f(x):
        return x * {0.0: 1, 0.5: 3}.get(tnp.linspace(0, 1, 3)[1], 0) * len(set(tnp.zeros(4)))

    assert_like_numpy(f, np.ones(2))
