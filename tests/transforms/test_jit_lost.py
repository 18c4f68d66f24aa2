"""Assignments that a compiled function would not repeat."""

import dataclasses

import numpy as np
import pytest

import tracegrad as tg

pytestmark = pytest.mark.filterwarnings("error")


@dataclasses.dataclass
class Particles:
    x: np.ndarray
    t: float


def advance(particles):
    particles.x += 1
    particles.t += 0.5


def test_an_assignment_to_an_argument_container_warns():
    with pytest.warns(RuntimeWarning, match=r"args\[0\]\.t, but is given a copy") as caught:
        tg.jit(advance)(Particles(np.zeros(2), 0.0))
    assert caught[0].filename == __file__
    with pytest.warns(RuntimeWarning, match=r"kwargs\['log'\]\[0\]"):
        tg.jit(lambda x, log: log.append(2 * x))(1.0, log=[])


def test_what_is_returned_or_written_in_place_is_not_lost():
    def scale(state):
        state["x"] *= 2

    assert tg.jit(lambda particles: advance(particles) or particles)(Particles(np.zeros(2), 0.0)).t == 0.5
    state = {"x": np.ones(2)}
    tg.jit(scale)(state)
    assert state["x"].tolist() == [2, 2]


class Simulation:
    def __init__(self):
        self.x, self.last = np.zeros(2), None

    @tg.jit
    def step(self, v):
        self.x = self.x + v
        return self.x

    @tg.jit
    def double(self, v):
        self.last = 2 * v
        return self.last


def test_traced_state_in_an_attribute_warns():
    assert Simulation().double(1.0) == 2
    with pytest.warns(RuntimeWarning, match=r"<Simulation>\.x.*tg.shared"):
        Simulation().step(1.0)


def halve(w):
    w *= 0.5
    return w


def test_rebinding_a_variable_to_its_returned_value_warns():
    w, step = tg.shared(np.ones(2), "w"), tg.jit(halve)
    rebound = step(w)
    with pytest.warns(RuntimeWarning, match="'w'.* is updated no more") as caught:
        step(rebound)
    assert caught[0].filename == __file__


def test_returning_a_variable_is_harmless_otherwise():
    w, step = tg.shared(np.ones(2)), tg.jit(halve)
    assert [step(w)[0], step(w)[0], step(np.ones(2))[0]] == [0.5, 0.25, 0.5]
    step, only_name = tg.jit(halve), tg.shared(np.ones(2))
    for _ in range(2):
        only_name = step(only_name)
    assert only_name[0] == 0.25
