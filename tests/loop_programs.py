"""Random programs of nested loops and branches, in float64 and with bounded slopes."""

import numpy as np

import tracegrad as tg
from tests.programs import pick

WIDTH, ROWS = 5, 7
SHAPES = [(), (WIDTH,), (WIDTH,), (2, WIDTH), (WIDTH, WIDTH), (WIDTH, WIDTH)]


class LoopProgram:
    """Called with arrays like `.floats` and the integer `.count`, it makes the same choices every time."""

    def __init__(self, seed, depth=2):
        self.seed, self.depth = seed, depth
        rng = np.random.default_rng(seed)
        self.floats = [rng.normal(size=shape) for shape in dict.fromkeys(SHAPES)]
        self.floats += [rng.normal(size=(ROWS, *pick(rng, SHAPES))) for _ in range(2)]
        self.count = np.array(pick(rng, [0, 1, 2, 4, ROWS]))

    def __call__(self, count, *floats):
        block = Block(self.seed, self.depth, floats[:-2], floats[-2:], [count % WIDTH], count)
        block.values += loop(block)
        block.grow()
        return [x for x in block.values[len(floats) - 2 :] if block.chance(0.6)] + block.values[-1:]


class Block:
    """A function's body, with what it can read: values, arrays to loop over, indices, and a run-time count."""

    def __init__(self, seed, depth, values, sequences, indices, count):
        self.rng, self.depth, self.count = np.random.default_rng(seed), depth, count
        self.values, self.sequences, self.indices = list(values), list(sequences), list(indices)

    def nested(self, seed, values=(), indices=()):
        block = Block(
            seed, self.depth - 1, [*self.values, *values], self.sequences, [*self.indices, *indices], self.count
        )
        block.grow()
        return block

    def grow(self):
        for _ in range(self.rng.integers(1, 5)):
            is_control = self.depth > 0 and self.chance(0.25)
            self.values += self.pick(CONTROL)(self) if is_control else [self.pick(FORMULAS)(self)]

    def seed(self):
        return self.rng.integers(2**32)

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, options):
        return pick(self.rng, options)

    def value(self, *shapes):
        """Recent ones are likelier."""
        options = [x for x in self.values if not shapes or x.shape in shapes]
        return self.pick(options[-2:] if self.chance(0.6) else options)

    def like(self, x):
        return np.full(x.shape, 0.5) if self.chance(0.1) else self.value(x.shape)


def arithmetic(block):
    x = block.value()
    return np.sin(block.pick([np.add, np.subtract, np.multiply])(x, block.value(x.shape, ())))


def product(block):
    x, w = block.value((WIDTH,), (2, WIDTH), (WIDTH, WIDTH)), block.value((WIDTH, WIDTH))
    w = w.T if block.chance(0.5) else w
    return np.tanh(x @ w if block.chance(0.6) else (w @ x.T).T)


def outer_product(block):
    x = block.value((WIDTH,), (2, WIDTH)).reshape(-1, WIDTH)
    return x.T @ np.cos(block.value((WIDTH,), (2, WIDTH)).reshape(-1, WIDTH)[:1].repeat(len(x), 0)) / 2


def element(block):
    x, i = block.value((WIDTH,), (WIDTH, WIDTH)), block.pick([*block.indices, block.indices[-1], 0, 3])
    return x[..., i] if block.chance(0.3) else x[i]


def window(block):
    x, i = block.value((WIDTH,), (WIDTH, WIDTH)), block.pick([*block.indices, 1])
    return np.sin(x[..., i : i + 2].sum(-1))


def view(block):
    x = block.value()
    return (
        x.T
        if x.shape == (WIDTH, WIDTH)
        else np.broadcast_to(x, block.pick([s for s in SHAPES if len(s) > x.ndim] or [x.shape]))
    )


def total(block):
    x = block.value()
    return np.sin(x.sum(0 if x.ndim and block.chance(0.5) else None))


def next_state(block, state):
    """Some carries stay as they are, and some only add up."""
    moves = [lambda x, y: np.tanh(x + y)] * 3 + [lambda x, y: x, lambda x, y: y, lambda x, y: x + y, lambda x, y: x - y]
    return [block.pick(moves)(x, block.like(x)) for x in state]


def first_state(block):
    values = [block.value() for _ in range(block.rng.integers(1, 4))]
    return [np.zeros(x.shape) if block.chance(0.3) else x for x in values]


def loop(block):
    seed, length = block.seed(), block.pick([ROWS] * 6 + [block.count] * 3 + [0, 1, 3])
    xs = [block.pick(block.sequences) for _ in range(block.rng.integers(3))]
    xs += [np.broadcast_to(x, (ROWS, *x.shape)) for x in [block.value()] if block.chance(0.2)]
    until = (lambda state: np.sin(9 * state[0].sum()) > 0.6) if block.chance(0.2) else None

    def step(state, rows):
        inner = block.nested(seed, [*state, *rows[1:]], rows[:1])
        return next_state(inner, state), [inner.value() for _ in range(inner.rng.integers(3))]

    rows = [np.arange(ROWS) * 3 % WIDTH - 1, *xs]
    state, ys = tg.scan(step, first_state(block), rows, length, reverse=block.chance(0.3), until=until)
    if until or not isinstance(length, int) or length < ROWS:
        parts = [slice(None), slice(-1, None), slice(-3, None), slice(2), slice(-3, -1), slice(None, -3, -1)]
        return [*state, *(np.sin(y[block.pick(parts)].sum(0)) for y in ys)]
    reads = [lambda y: y[-1], lambda y: y[0], lambda y: y[-2:].sum(0), lambda y: y[1] - y[-1], lambda y: y.mean(0)]
    block.sequences += [y for y in ys if block.chance(0.3)]
    return [*state, *(block.pick(reads)(y) for y in ys)]


def counted_loop(block):
    seed = block.seed()

    def body(i, state):
        return next_state(block.nested(seed, state, [i]), state)

    return tg.fori_loop(0, block.pick([3, block.count % WIDTH]), body, first_state(block))


def open_loop(block):
    seed, limit = block.seed(), block.pick([2, block.count % 4])

    def body(pair):
        return pair[0] + 1, next_state(block.nested(seed, pair[1], pair[:1]), pair[1])

    return tg.while_loop(lambda pair: pair[0] < limit, body, (np.int64(0), first_state(block)))[1]


def branch(block):
    state = first_state(block)

    def side(seed):
        return lambda: next_state(block.nested(seed), state)

    index = block.pick([block.indices[-1] % 3, (block.value().sum() > 0.1).astype(int), block.count * 0 + 1])
    return tg.switch(index, [side(block.seed()) for _ in range(block.rng.integers(1, 4))])


FORMULAS = [arithmetic, arithmetic, product, product, product, outer_product, element, element, window, view, total]
CONTROL = [loop, loop, counted_loop, open_loop, branch, branch]
