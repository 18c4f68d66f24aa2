"""Steps that multiply matrices."""

import math

from tests.fuzz.scope import Unfit, takes
from tests.fuzz.steps.reducing import widened


def _side(s, most):
    """The routines have their own code for whole panels."""
    return s.pick(*(n for n in (16, 32, 48, 64, 128) if n <= most)) if most >= 16 and s.chance(0.3) else s.length(most)


def with_epilogue(s, y):
    if s.chance(0.5):
        return [y]
    y = s.let(s.pick(f"{y} + {s.partner(y)}", f"np.maximum({y} + {s.partner(y)}, 0)", f"{y} * {s.partner(y)}"))
    return [y, s.let(f"{y}.sum({s.axes(y)})")] if s.chance(0.4) and y.itemsize > 2 else [y]


@takes("biufc")
def matrix_product(s, x):
    x = widened(s, x)
    if not x.ndim:
        return None
    depth, rows = x.shape[-1], math.prod(x.shape[:-1])
    batch = x.shape[:-2] if s.chance(0.4) else ()
    columns = _side(s, min(s.room // max(rows, depth * math.prod(batch), 1) * 2, 2000))
    options = [y for y in s.values if y.shape[-2:][:1] == (depth,) and y.ndim < 3 and y.dtype == x.dtype]
    if options and s.chance(0.3):
        w = s.pick(*options)
    elif x.ndim > 1 and rows * x.shape[-2] <= 4 * s.room and s.chance(0.15):
        w = s.let(f"{x}.swapaxes(-1, -2)")
    else:
        w = s.operand([depth] if s.chance(0.15) else [*batch, depth, columns], x.dtype)
    if rows * w.shape[-1] > 4 * s.room and w.ndim > 1:
        raise Unfit
    turned = f"{w}.swapaxes(-1, -2) @ {x}.swapaxes(-1, -2)" if min(x.ndim, w.ndim) > 1 else f"{x} @ {w}"
    return with_epilogue(s, s.let(s.pick(*[f"{x} @ {w}"] * 4, turned, f"(2 * {x}) @ {w}", f"{x} @ ({w} * 3)")))


def contraction(s, x):
    x, letters = widened(s, x), "abcdef"[: x.ndim]
    shared = s.rng.sample(range(x.ndim), min(x.ndim, s.pick(1, 2, 2, 3)))
    shape = [x.shape[i] for i in shared]
    w = s.operand([*shape, _side(s, min(s.room // max(math.prod(shape), 1), 40))], x.dtype)
    kept = [letter for i, letter in enumerate(letters) if s.chance(0.25 if i in shared else 0.9)] + ["z"]
    s.rng.shuffle(kept)
    if math.prod(x.shape[letters.index(letter)] for letter in kept if letter != "z") * w.shape[-1] <= 4 * s.room:
        subscripts = f"{letters},{''.join(letters[i] for i in shared)}z->{''.join(kept)}"
        return f"np.einsum('{subscripts}', {x}, {w}) + 0"  # NumPy starts even a lone product from +0
