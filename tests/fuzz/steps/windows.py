"""Steps that slide windows over images. Each kind of layer has algorithms of its own."""

import math

from tests.fuzz.scope import takes
from tests.fuzz.steps.products import with_epilogue
from tests.fuzz.steps.reducing import widened

_FEW, _MANY = (1, 2, 3, 4, 6, 8), (16, 16, 17, 24, 32, 40, 64)


def _images(s, x, channels, longest=300):
    """`x` itself, if it can be."""
    if 3 <= x.ndim <= 5 and x.size and min(channels) <= x.shape[1] <= max(channels) and s.chance(0.7):
        return widened(s, x)
    rank, count, channels = s.pick(1, 2, 2, 2, 2, 3, 3), s.pick(1, 1, 2, 3, 5), s.pick(*channels)
    side = min((s.room / 2 / count / channels) ** (1 / rank) + 2, longest)
    space = [s.pick(s.length, s.long, s.long)(int(side)) for _ in range(rank)]
    if s.chance(0.25):
        return widened(s, s.let(f"np.moveaxis({s.argument([count, *space, channels], x.dtype)}, -1, 1)"))
    return widened(s, s.argument([count, channels, *space], x.dtype))


def _each(s, x, *options):
    """One for each axis of the images, and mostly the same."""
    return tuple(s.pick(*options) for _ in x.shape[2:]) if s.chance(0.3) else (s.pick(*options),) * (x.ndim - 2)


def _convolved(s, x, filters, window, stride, groups=1, algos=(None, "direct")):
    dilation, padding = (
        _each(s, x, 1, 1, 1, 1, 2, 2, 3),
        [(p, s.pick(p, p, p, 0, 2)) for p in _each(s, x, 0, 1, 1, 2, 3)],
    )
    if x.size // x.shape[1] * filters * groups > 4 * s.room * math.prod(stride):
        return None
    w = s.argument((filters * groups, x.shape[1] // groups, *window), x.dtype)
    if x.kind == "f" and not abs(w.example).max() < math.inf:
        return None  # an infinite weight may or may not meet the padding's zeros
    # The other algorithms are not exact for whole numbers, and spread the errors of large values.
    algo = s.pick(*algos) if s.draft.flavour.is_smooth else "direct"
    return with_epilogue(s, s.let(f"tg.nn.conv({x}, {w}, {stride=}, {padding=}, {dilation=}, {groups=}, {algo=})"))


@takes("fi")
def convolution(s, x):
    x = _images(s, x, _FEW + _MANY)
    groups = s.pick(1, 1, *(n for n in (2, 3) if x.shape[1] % n == 0))
    window, stride = _each(s, x, 1, 2, 3, 3, 3, 4, 5, 7), _each(s, x, 1, 1, 1, 2, 2, 3)
    return _convolved(s, x, s.pick(*_FEW, *_MANY, 9, 33), window, stride, groups, [None, None, "direct", "fft"])


@takes("fi")
def depthwise_convolution(s, x):
    x = _images(s, x, _FEW + _MANY)
    return _convolved(s, x, s.pick(1, 1, 1, 2), _each(s, x, 1, 2, 3, 3, 4, 5), _each(s, x, 1, 2, 2, 3, 4), x.shape[1])


@takes("f")
def wide_convolution(s, x):
    """On images so small, perhaps, that the filters outnumber their pixels."""
    x = _images(s, x, _MANY, longest=s.pick(3, 300, 300))
    return _convolved(s, x, s.pick(*_MANY, 70), _each(s, x, 3), _each(s, x, 1), algos=[None, *["winograd"] * 3])


@takes("f")
def pooling(s, x):
    x = _images(s, x, _FEW + _MANY)
    window = _each(s, x, 1, 2, 2, 3, 3, 4)
    stride, padding = s.pick(window, _each(s, x, 1, 2, 2, 3)), [(s.pick(0, size // 2),) * 2 for size in window]
    mode = s.pick("max", "max", "sum", "average_inc_pad" if s.draft.flavour.is_smooth else "sum")
    return f"tg.nn.pool({x}, {window}, {stride}, {padding=}, {mode=})"
