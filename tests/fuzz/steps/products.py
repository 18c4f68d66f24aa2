"""Steps that sum products: of matrices, and of sliding windows."""

import math

from tests.fuzz.scope import Unfit, takes
from tests.fuzz.steps.reducing import widened


def _side(s, most):
    """The routines have their own code for whole panels."""
    return s.pick(*(n for n in (16, 32, 48, 64, 128) if n <= most)) if most >= 16 and s.chance(0.3) else s.length(most)


def _with_epilogue(s, y):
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
    return _with_epilogue(s, s.let(s.pick(*[f"{x} @ {w}"] * 4, turned, f"(2 * {x}) @ {w}", f"{x} @ ({w} * 3)")))


def contraction(s, x):
    x, letters = widened(s, x), "abcdef"[: x.ndim]
    shared = s.rng.sample(range(x.ndim), min(x.ndim, s.pick(1, 2, 2, 3)))
    shape = [x.shape[i] for i in shared]
    w = s.operand([*shape, _side(s, min(s.room // max(math.prod(shape), 1), 40))], x.dtype)
    kept = [letter for i, letter in enumerate(letters) if s.chance(0.25 if i in shared else 0.9)] + ["z"]
    s.rng.shuffle(kept)
    if math.prod(x.shape[letters.index(letter)] for letter in kept if letter != "z") * w.shape[-1] <= 4 * s.room:
        return f"np.einsum('{letters},{''.join(letters[i] for i in shared)}z->{''.join(kept)}', {x}, {w})"


def _images(s, x):
    """`x` itself, if it can be."""
    if 3 <= x.ndim <= 5 and x.size and x.shape[1] <= 80 and s.chance(0.8):
        return widened(s, x)
    rank, count = s.pick(1, 2, 2, 2, 2, 3), s.pick(1, 1, 2, 3, 5)
    channels = s.pick(*(n for n in (1, 2, 3, 4, 6, 8, 16, 16, 17, 24, 32, 40, 64) if n <= s.room // 8))
    side = (s.room / 2 / count / channels) ** (1 / rank)
    space = [s.length(min(1.5 * side + 2, 300)) for _ in range(rank)]
    if s.chance(0.25):
        return widened(s, s.let(f"np.moveaxis({s.argument([count, *space, channels], x.dtype)}, -1, 1)"))
    return widened(s, s.argument([count, channels, *space], x.dtype))


@takes("fi")
def convolution(s, x):
    x = _images(s, x)
    channels, rank = x.shape[1], x.ndim - 2

    def each(*options):
        return (s.pick(*options),) * rank if s.chance(0.7) else tuple(s.pick(*options) for _ in range(rank))

    is_plain = s.chance(0.6 if channels >= 16 else 0.2)
    window = (3,) * rank if is_plain else each(1, 2, 3, 3, 3, 4, 5, *[7] * (rank < 3))
    stride, dilation = each(1) if is_plain else each(1, 1, 2, 2, 2, 3, 4), each(1, 1, 1, 1, 1, 2, 3)
    groups = 1 if is_plain else s.pick(1, 1, channels, channels, *(n for n in (2, 3) if channels % n == 0))
    filters = s.pick(1, 1, 1, 2) if groups == channels > 1 else s.pick(1, 2, 3, 5, 8, 9, 16, 16, 17, 24, 32, 33, 70)
    padding = [(p, s.pick(p, p, p, 0, 2)) for p in each(0, 1, 1, 2, 3)]
    if x.size // channels * filters * groups > 4 * s.room * math.prod(stride):
        raise Unfit
    w = s.argument((filters * groups, channels // groups, *window), x.dtype)
    # The other algorithms are not exact for whole numbers, and spread the errors of large values.
    is_tame = "special" not in s.draft.flavour.contents and "normal" in s.draft.flavour.contents
    algo = s.pick(None, None, "direct", *["winograd"] * 4 * is_plain, *["fft"] * s.chance(0.3)) if is_tame else "direct"
    if x.kind == "f" and not abs(w.example).max() < math.inf:
        return None  # an infinite weight may or may not meet the padding's zeros
    options = f"{stride=}, {padding=}, {dilation=}, {groups=}, {algo=}"
    return _with_epilogue(s, s.let(f"tg.nn.conv({x}, {w}, {options})"))


@takes("f")
def pooling(s, x):
    x = _images(s, x)
    window = tuple(s.pick(1, 2, 2, 3, 3, 4) for _ in x.shape[2:])
    stride = s.pick(window, tuple(s.pick(1, 2, 2, 3) for _ in window))
    padding = [(s.pick(0, size // 2),) * 2 for size in window]
    mode = s.pick("max", "max", "sum", "average_inc_pad" if "normal" in s.draft.flavour.contents else "sum")
    return f"tg.nn.pool({x}, {window}, {stride}, {padding=}, {mode=})"
