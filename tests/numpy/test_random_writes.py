"""A state machine makes views and writes at random on real arrays, and then the traced program must do the same."""

import operator

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import tracegrad as tg

# Small arrays are updated by formulas, and larger ones in place.
SHAPES = [(5,), (40,), (3, 4), (6, 7), (2, 3, 4), (4, 1, 9)]
VIEWS = [
    np.transpose,
    np.ravel,
    np.flip,
    lambda a: a.reshape(-1),
    lambda a: a.reshape(a.shape[::-1]),
    lambda a: a.reshape(-1, order="F"),
    lambda a: np.moveaxis(a, 0, -1) if a.ndim else a,
    lambda a: np.squeeze(a),
    lambda a: np.einsum("ii->i", a[: min(a.shape), : min(a.shape)]) if a.ndim == 2 else a,
    lambda a: a.copy(),
    lambda a: (a * 0.5).copy(),
]
UPDATES = [operator.iadd, operator.isub, lambda a, b: np.maximum(a, b, out=a), lambda a, b: np.copyto(a, b)]
choices = st.integers(0, 1000)


def pick(pool, choice):
    return pool[-1 - choice % len(pool)]


def fitting(source, shape):
    """Part of another array, maybe of the same memory, that broadcasts to `shape`."""
    if source.ndim == len(shape) and all(have >= need for have, need in zip(source.shape, shape, strict=True)):
        return source[(*(slice(have - need, None) for have, need in zip(source.shape, shape, strict=True)), ...)]
    return source.sum() / 8 + np.arange(float(np.prod(shape))).reshape(shape)


class Writes(RuleBasedStateMachine):
    """Each step is a function of the arrays so far, and of integers and index arrays that are traced."""

    def __init__(self):
        super().__init__()
        self.steps, self.inputs, self.pool = [], [], []

    @initialize(shape=st.sampled_from(SHAPES))
    def start(self, shape):
        self.x = np.random.default_rng(0).normal(size=shape)
        self.pool = [self.x.copy()]

    def do(self, step, *inputs):
        self.steps.append(step)
        self.inputs.append(inputs)
        step(self.pool, *inputs)

    def index_for(self, data, array):
        """A function from the traced inputs to an index, and those inputs."""
        kind = data.draw(st.sampled_from(["basic", "number", "rows", "columns", "mask"]))
        if kind == "basic" or not array.size or not array.ndim:
            index = data.draw(arrays.basic_indices(array.shape, allow_newaxis=True))
            return (lambda: index), ()
        if kind == "mask":
            rank = data.draw(st.integers(1, array.ndim))
            return (lambda chosen: chosen), (
                np.random.default_rng(data.draw(choices)).random(array.shape[:rank]) < 0.4,
            )
        size = array.shape[0 if kind == "rows" else -1]
        numbers = st.integers(-size, size - 1)
        if kind == "number":
            return (lambda i: (..., i)), (data.draw(numbers),)
        places = np.array(data.draw(st.lists(numbers, min_size=1, max_size=6)))
        return ((lambda i: i) if kind == "rows" else (lambda i: (..., i))), (places,)

    @rule(source=choices, derive=st.sampled_from(VIEWS))
    def derive(self, source, derive):
        if isinstance(derive(pick(self.pool, source)), np.ndarray):
            self.do(lambda pool: pool.append(derive(pick(pool, source))))

    @rule(source=choices, data=st.data())
    def subscript(self, source, data):
        index, inputs = self.index_for(data, array := pick(self.pool, source))
        if isinstance(part := array[index(*inputs)], np.ndarray):
            # A selection's layout is NumPy's own affair, and its size must be fixed for later steps.
            keep = (lambda a: a) if np.may_share_memory(part, array) else (lambda a: a.reshape(part.shape).copy())
            self.do(lambda pool, *traced: pool.append(keep(pick(pool, source)[index(*traced)])), *inputs)

    @rule(source=choices, into=choices, how=st.sampled_from(["=", "+=", "at", "scalar"]), data=st.data())
    def assign(self, source, into, how, data):
        index, inputs = self.index_for(data, array := pick(self.pool, into))
        shape = np.shape(array[index(*inputs)])

        def step(pool, *traced):
            a, at, value = pick(pool, into), index(*traced), fitting(pick(pool, source), shape).copy()
            if how == "+=":
                a[at] += value
            elif how == "at" and inputs and a.ndim:
                np.add.at(a, at, value)
            else:
                a[at] = pick(pool, source).sum() / 8 if how == "scalar" else value

        self.do(step, *inputs)

    @rule(source=choices, into=choices, update=st.sampled_from(UPDATES))
    def update(self, source, into, update):
        self.do(lambda pool: update(pick(pool, into), fitting(pick(pool, source), pick(pool, into).shape)))

    def program(self, x, inputs):
        pool = [x]
        for step, traced in zip(self.steps, inputs, strict=True):
            step(pool, *traced)
        return pool

    def assert_agrees(self, function):
        argument = self.x.copy()
        for got, want in zip([*function(argument, self.inputs), argument], [*self.pool, self.pool[0]], strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-9, strict=True)

    @invariant()
    def interpreted(self):
        if self.pool:
            self.assert_agrees(tg.jit(lambda *args: self.program(*args), mode="interpret"))

    def teardown(self):
        if not self.pool:
            return
        self.assert_agrees(tg.jit(lambda *args: self.program(*args)))

        def cost(x, inputs):
            return sum((array * array).sum() for array in self.program(x.copy(), inputs))

        direction = np.random.default_rng(1).normal(size=self.x.shape)
        slope = (tg.jit(tg.grad(cost))(self.x, self.inputs) * direction).sum()
        scale = 1 + cost(self.x, self.inputs)
        ahead, behind = (cost(self.x + step * direction, self.inputs) for step in (1e-7, -1e-7))
        np.testing.assert_allclose(slope, (ahead - behind) / 2e-7, rtol=1e-4, atol=1e-6 * scale)


TestWrites = Writes.TestCase
TestWrites.settings = settings(max_examples=40, stateful_step_count=12)
