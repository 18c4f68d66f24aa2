"""Random NumPy programs.

An exact program keeps to small whole numbers, so that any order of summation gives the same bits. A smooth one is in
float64, with bounded slopes, and can be differentiated.
"""

import math

import numpy as np

LENGTHS = [1, 2, 3, 3, 4, 5, 8, 9, 16, 17, 33, 64, 130, 257, 1100]
LARGEST = 150_000
EXACT_DTYPES = ["float32", "float64", "float32", "int64", "int32", "int16", "uint8"]


class Program:
    """Called with arrays like `.arguments`, it makes the same choices every time."""

    def __init__(self, rng, smooth):
        self.smooth = smooth
        data = np.random.default_rng(rng.randrange(2**32))
        lengths = [rng.choice(LENGTHS) for _ in range(3)] + [0] * (rng.random() < 0.05)
        dtype = "float64" if smooth else rng.choice(EXACT_DTYPES)
        self.arguments = []
        for _ in range(rng.randint(1, 3)):
            shape = [rng.choice(lengths) for _ in range(rng.choice([0, 1, 2, 2, 2, 3, 3, 4]))]
            while math.prod(shape) > LARGEST:
                shape.pop()
            values = data.normal(size=shape) if smooth else data.integers(-3, 4, size=shape)
            self.arguments.append(np.asarray(values).astype(dtype))
        steps = STEPS + (SMOOTH_STEPS if smooth else EXACT_STEPS)
        self.steps = [(rng.choice(steps), rng.randrange(2**32)) for _ in range(rng.randint(1, 12))]
        self.kept = [rng.random() < 0.2 for _ in self.steps[1:]] + [True]

    def __repr__(self):
        arguments = ", ".join(f"{x.dtype}{list(x.shape)}" for x in self.arguments)
        return f"Program({arguments}: {[(step.__name__, seed) for step, seed in self.steps]})"

    def __call__(self, *arguments):
        values, results = list(arguments), []
        for (step, seed), keep in zip(self.steps, self.kept, strict=True):
            rng = np.random.default_rng(seed)
            x = values[-1] if rng.random() < 0.6 else pick(rng, values)
            y = step(rng, x, values)
            if y is None or math.prod(y.shape) > 4 * LARGEST:
                y = -x
            elif step in GROWING:
                y = np.sin(y / math.sqrt(1 + math.prod(x.shape))) if self.smooth else (y % 7).astype(x.dtype)
            values.append(y)
            results += [y] * keep
        return results


def pick(rng, options):
    return options[rng.integers(len(options))]


def some_axes(rng, x):
    return tuple(axis for axis in range(x.ndim) if rng.random() < 0.5)


def partner(rng, x, values):
    """Another value that broadcasts with `x` to a modest size."""

    def fits(y):
        pairs = zip(x.shape[::-1], y.shape[::-1], strict=False)
        if not all(m == n or 1 in (m, n) for m, n in pairs):
            return False
        return math.prod(np.broadcast_shapes(x.shape, y.shape)) <= LARGEST

    return pick(rng, [x, *filter(fits, values), *filter(fits, values)])


def arithmetic(rng, x, values):
    return pick(rng, [np.add, np.subtract, np.multiply])(x, partner(rng, x, values))


def choose(rng, x, values):
    y = partner(rng, x, values)
    return np.where(x > 0.5, y, -x) if rng.random() < 0.5 else np.maximum(x, y + 1)


def total(rng, x, values):
    return x.sum(some_axes(rng, x), keepdims=rng.random() < 0.5)


def extremum(rng, x, values):
    return pick(rng, [np.max, np.min])(x, some_axes(rng, x), keepdims=rng.random() < 0.5) if x.size else None


def centre(rng, x, values):
    return x - x.sum(some_axes(rng, x), keepdims=True)


def running_total(rng, x, values):
    return np.cumsum(x, rng.integers(x.ndim)) if x.ndim else None


def transpose(rng, x, values):
    return x.transpose(rng.permutation(x.ndim).tolist())


def reshape(rng, x, values):
    left, shape = x.size, []
    for _ in range(rng.integers(3) if left else 0):
        shape.append(pick(rng, [n for n in (*LENGTHS, *x.shape) if left % n == 0]))
        left //= shape[-1]
    return x.reshape(rng.permutation([*shape, left]).tolist())


def window(rng, x, values):
    def along(n):
        if rng.random() < 0.4 or n == 0:
            return slice(None)
        if rng.random() < 0.2:
            return int(rng.integers(n))
        start = pick(rng, [None, int(rng.integers(n))])
        return slice(start, pick(rng, [None, None, None, -1]), pick(rng, [1, 1, -1, 2, 3, -2]))

    return x[tuple(map(along, x.shape))]


def outer(rng, x, values):
    if x.ndim == 0 or x.size * x.shape[0] > LARGEST:
        return None
    return x[:, None] - x[None, :]


def pad(rng, x, values):
    mode = pick(rng, ["constant", "constant", "edge", "wrap", "reflect"]) if x.size else "constant"
    return np.pad(x, rng.choice([0, 1, 2, 7], (x.ndim, 2)).tolist(), mode) if x.ndim else None


def roll(rng, x, values):
    return np.roll(x, int(rng.integers(-3, 4)), int(rng.integers(x.ndim))) if x.ndim else None


def join(rng, x, values):
    parts = [pick(rng, [y for y in values if y.shape == x.shape]) for _ in range(pick(rng, [2, 3, 6]))]
    if x.ndim and rng.random() < 0.6:
        return np.concatenate(parts, int(rng.integers(x.ndim)))
    return np.stack(parts, int(rng.integers(x.ndim + 1))) if x.ndim < 4 else None


def gather(rng, x, values):
    if x.size == 0 or x.ndim == 0:
        return None
    axis, count = int(rng.integers(x.ndim)), pick(rng, LENGTHS)
    if x.size // x.shape[axis] * count > LARGEST:
        return None
    sizes = x.shape[axis : axis + rng.integers(1, 3)]
    indices = [np.resize(rng.integers(-n, n, pick(rng, [1, count, count])), count) for n in sizes]
    return x[(slice(None),) * axis + tuple(indices)]


def product(rng, x, values):
    if x.ndim == 0:
        return None
    options = [y for y in values if y.shape[-2:][:1] == x.shape[-1:] and y.shape[:-2] in ((), x.shape[:-2])]
    y = pick(rng, [*options, x.swapaxes(-1, -2) if x.ndim > 1 else x])
    return x @ y if math.prod(x.shape[:-1]) * y.shape[-1] <= LARGEST else None


def transcendental(rng, x, values):
    return pick(rng, [np.tanh, np.sin, np.arctan, lambda x: np.exp(-x * x), lambda x: np.sqrt(x * x + 1)])(x)


def normalise(rng, x, values):
    weights = np.exp(np.tanh(x))
    return weights / weights.sum(some_axes(rng, x), keepdims=True)


def running_product(rng, x, values):
    return np.cumprod(np.cos(x), rng.integers(x.ndim)) if x.ndim else None


def position(rng, x, values):
    return np.argmax(x, rng.integers(x.ndim)) if x.ndim and x.size else None


def computed_gather(rng, x, values):
    if x.ndim == 0 or x.size == 0:
        return None
    return np.take_along_axis(x, x.astype(int) % x.shape[-1], axis=-1)


def vote(rng, x, values):
    return pick(rng, [np.any, np.all])(x > 0, some_axes(rng, x)).astype(x.dtype)


def through_half(rng, x, values):
    return (np.abs(x).astype(np.float16) + 1).astype(x.dtype)


STEPS = [arithmetic] * 3 + [total, total, centre, product, product, choose, extremum, running_total]
STEPS += [transpose, reshape, window, outer, pad, roll, join, gather]
SMOOTH_STEPS = [transcendental, transcendental, normalise, running_product]
EXACT_STEPS = [position, computed_gather, vote, through_half]
GROWING = {arithmetic, total, centre, running_total, product, position, outer}
