from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest

import tracegrad as tg

Point = namedtuple("Point", "x y")


@dataclass(frozen=True)
class Layer:
    weight: np.ndarray
    name: str = tg.tree.static(default="dense")

    def __post_init__(self):
        assert isinstance(self.weight, np.ndarray)

    def __call__(self, x):
        return x @ self.weight


class Pair:
    def __init__(self, first, second):
        self.first, self.second = first, second


tg.tree.register(Pair, lambda pair: ((pair.first, pair.second), None), lambda _, children: Pair(*children))


@pytest.mark.parametrize(
    "tree",
    [3, None, (), [1, (2, None)], {"b": 1, "a": [2, "x"]}, {1: 0, "one": 1}, Point(1, {}), OrderedDict(z=1, a=2)],
)
def test_round_trip(tree):
    leaves, structure = tg.tree.flatten(tree)
    assert repr(tg.tree.unflatten(structure, leaves)) == repr(tree)


def test_equal_dicts_give_their_leaves_in_one_order():
    assert tg.tree.leaves({"b": 1, "a": 2}) == tg.tree.leaves({"a": 2, "b": 1}) == [2, 1]
    difference = tg.tree.map(lambda x, y: x - y, {"b": 10, "a": 20}, {"a": 2, "b": 1})
    assert list(difference.items()) == [("b", 9), ("a", 18)]


def test_a_defaultdict_keeps_its_factory():
    assert tg.tree.map(abs, defaultdict(list, a=-1))["missing"] == []


@pytest.mark.parametrize("other", [(1,), [1, 2], (1, 2, 3), 5, {"a": 1, "b": 2}])
def test_different_structures_are_refused(other):
    with pytest.raises(ValueError, match=r"trees differ: expected tuple\(\*, \*\)"):
        tg.tree.map(max, (1, 2), other)


@pytest.mark.parametrize(("leaves", "complaint"), [([1], "too few"), ([1, 2, 3], "too many")])
def test_the_number_of_leaves_must_fit(leaves, complaint):
    with pytest.raises(ValueError, match=complaint):
        tg.tree.unflatten(tg.tree.flatten((0, 0))[1], leaves)


def test_a_callable_dataclass_is_differentiated_by_its_fields():
    gradient = tg.jit(tg.grad(lambda layer, x: layer(x).sum()))(Layer(np.ones((2, 1)), "first"), np.array([3.0, 4]))
    assert (type(gradient), gradient.name, gradient.weight.tolist()) == (Layer, "first", [[3], [4]])


def test_registered_classes():
    gradient = tg.grad(lambda pair: pair.first * pair.second)(Pair(2.0, 5.0))
    assert (gradient.first, gradient.second) == (5, 2)
    with pytest.raises(ValueError, match="already"):
        tg.tree.register(Pair, None, None)


def test_ravel():
    tree = {"w": np.arange(6, dtype="float32").reshape(2, 3), "b": 7.0}
    vector, unravel = tg.tree.ravel(tree)
    assert vector.tolist() == [7, 0, 1, 2, 3, 4, 5]
    np.testing.assert_array_equal(unravel(vector * 2)["w"], tree["w"] * 2, strict=True)
    assert tg.grad(lambda v: unravel(v)["w"][1, 0] * unravel(v)["b"])(vector).tolist() == [3, 0, 0, 0, 7, 0, 0]
    with pytest.raises(ValueError, match=r"\(7,\)"):
        unravel(vector[1:])
