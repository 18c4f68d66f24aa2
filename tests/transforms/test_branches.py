import numpy as np
import pytest

import tracegrad as tg


def test_only_the_chosen_branch_runs_and_has_a_gradient():
    f = tg.jit(tg.value_and_grad(lambda x, i: tg.cond(i < 3, lambda x: np.sqrt(x[i]), lambda x: x.sum(), x)))
    x = np.array([0.0, -1, 4])
    assert [(value, slope.tolist()) for value, slope in (f(x, 2), f(x, 99))] == [(2, [0, 0, 0.25]), (3, [1, 1, 1])]
    assert f.cache_info().traces == 1


@pytest.mark.parametrize("index", [-3, 0, 1, 2, 7, np.uint64(2**63 + 1), np.True_])
def test_switch_clamps_its_index(index):
    def f(index, x):
        return tg.switch(index, [lambda x: x, lambda x: x * x, lambda x: 10 * x], x)

    want = [3, 9, 30][min(max(int(index), 0), 2)]
    assert (tg.jit(f)(index, 3.0), f(index, 3.0)) == (want, want)


def test_a_python_bool_traces_one_branch():
    assert tg.jit(lambda x, flag: tg.cond(flag, lambda: x, lambda: 1 / 0))(2.0, True) == 2


def test_python_numbers_take_the_other_branchs_dtype_and_dicts_match_by_key():
    f = tg.jit(lambda x: tg.cond(x, lambda: {"a": 1, "b": x, "c": True}, lambda: {"c": x > 0, "b": 0.5, "a": x}))
    results = [f(np.float32(value)) for value in (0, 3)]
    assert results == [{"a": 0, "b": 0.5, "c": False}, {"a": 1, "b": 3, "c": True}]
    assert {type(result[key]) for result in results for key in "ab"} == {np.float32}


@pytest.mark.parametrize(
    ("if_true", "if_false", "message"),
    [
        (lambda x: [x, x], lambda x: [x, x[:1]], r"if_false\(\)\[1\] is f64\[1\], but if_true\(\)\[1\] is f64\[2\]"),
        (lambda x: x, lambda x: x > 0, r"is bool\[2\]"),
        (lambda x: (x,), lambda x: (x, x), r"tuple\(\*, \*\), but if_true\(\) is a tuple\(\*\)"),
        (lambda x: x, lambda x: None, "None"),
        (lambda x: None, lambda x: x, "None"),
        (lambda x: x, lambda x: "x", "an array"),
    ],
)
def test_branches_that_disagree(if_true, if_false, message):
    with pytest.raises(TypeError, match=message + r".*test_branches\.py"):
        tg.jit(lambda x: tg.cond(x[0] > 0, if_true, if_false, x))(np.ones(2))


def test_a_predicate_must_be_a_scalar():
    with pytest.raises(TypeError, match=r"bool\[2\].*np\.where"):
        tg.jit(lambda x: tg.cond(x > 0, abs, abs, x))(np.ones(2))
