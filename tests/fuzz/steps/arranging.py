"""Steps that move elements: views, pads, joins, gathers and writes."""

from tests.fuzz.scope import SHORT, Unfit, takes
from tests.fuzz.steps.elementwise import cast

any_dtype = takes("biufc")


@any_dtype
def transposed(s, x):
    if x.ndim > 1:
        return s.pick(f"{x}.swapaxes(-1, -2)", f"{x}.T", f"{x}.transpose{tuple(s.rng.sample(range(x.ndim), x.ndim))}")


@any_dtype
def reshaped(s, x):
    left, shape = x.size, []
    for _ in range(s.pick(0, 1, 1, 2) if left else 0):
        shape.append(s.pick(*(n for n in (*SHORT, *x.shape) if left % n == 0)))
        left //= shape[-1]
    shape.insert(s.pick(0, 0, len(shape)), -1 if x.size else 0)
    return f"{x}.reshape({tuple(shape)})"


def _slices(s, x):
    def along(n):
        if s.chance(0.4) or n == 0:
            return ":"
        if s.chance(0.15):
            return f"{s.pick(*s.counters)} % {n}" if s.counters and s.chance(0.7) else str(s.rng.randrange(-n, n))
        start, stop = s.pick("", "", 1, 2, s.rng.randrange(n)), s.pick("", "", "", -1, -3)
        return s.pick(*[f"{start}:{stop}"] * 4, "::-1", f"{start}::2", f"{start}:{stop}:3", "::-2")

    return ", ".join(map(along, x.shape)) or "..."


@any_dtype
def sliced(s, x):
    return f"{x}[{_slices(s, x)}]"


def stencil(s, x):
    before, reach = ":, " * s.axis(x), s.pick(1, 2, 2, 5)
    return f"{x}[{before}{reach}:] {s.pick('+', '-', '*')} {x}[{before}:-{reach}]"


def sliding(s, x):
    axis = s.axis(x)
    width = s.length(min(x.shape[axis], 4 * s.room // max(x.size, 1)))
    return f"np.lib.stride_tricks.sliding_window_view({x}, {width}, {axis})"


def repeated(s, x):
    times = s.length(2 * s.room // max(x.size, 1))
    return s.pick(
        f"np.broadcast_to({x}, {(times, *x.shape)})",
        f"{x}[..., None] * {s.argument([times], x.dtype)}",
        f"np.repeat({x}, {times}, {s.axis(x)})",
        f"np.tile({x}, {times})",
    )


def triangle(s, x):
    k = s.pick(-2, 0, 0, 1)
    return s.pick(f"np.tril({x}, {k})", f"np.triu({x}, {k})", f"np.diagonal({x}, {k})") if x.ndim > 1 else None


@any_dtype
def padded(s, x):
    widths = [(0, 0) if s.chance(0.35) else (s.pick(0, 1, 1, 2, 7), s.pick(0, 1, 1, 3, 9)) for _ in x.shape]
    mode = s.pick(*[""] * 5, ", constant_values=1", ", 'edge'", ", 'wrap'", ", 'reflect'")
    return f"np.pad({x}, {widths}{mode})" if x.ndim else None


@any_dtype
def rolled(s, x):
    return f"np.roll({x}, {s.pick(-3, -1, 1, 2, 17, *s.counters)}, {s.pick(None, *[s.axis(x)] * 5)})"


@any_dtype
def joined(s, x):
    def like_x():
        return s.value(lambda y: y.shape == x.shape and y.dtype == x.dtype)

    parts = [x, *(like_x() for _ in range(s.pick(1, 1, 2, 5)))]
    if s.chance(0.3) or not x.ndim:
        return f"np.stack([{', '.join(map(str, parts))}], {s.pick(-1, *range(x.ndim + 1))})"
    axis = s.axis(x)
    if s.chance(0.6):
        shape = [s.length(n + 3) if i == axis else n for i, n in enumerate(x.shape)]
        parts[-1] = s.operand(shape, x.dtype)
    s.rng.shuffle(parts)
    return f"np.concatenate([{', '.join(map(str, parts))}], {axis})"


def _indices(s, shape, length):
    if not length:
        raise Unfit
    return s.argument(shape, s.pick("int64", "int64", "int32", "uint8" if length < 256 else "int64"), length)


def _picking(s, x):
    """An index with arrays in it. Some of them merely count."""
    axis = s.axis(x)
    before, (n, *rest) = ":, " * axis, x.shape[axis:]
    if rest and s.chance(0.5):
        m = s.pick(n, n, n, n // 2)
        return before + s.pick(
            *[f"np.arange({m}), {_indices(s, [m], rest[0])}"] * 2,
            f"{_indices(s, [rest[0]], n)}, np.arange({rest[0]})",
            f"np.arange({m})[:, None], {_indices(s, [m, s.pick(1, 1, 2, 5)], rest[0])}",
            f"np.arange({m})[::-1], {_indices(s, [m], rest[0])}",
            f"np.arange({m}), np.arange({m}) % {rest[0]}",
        )
    count = s.length(s.room * n // max(x.size, 1))
    shape = s.pick([count], [count], [count], [count // 3, 3], [])
    arrays = [_indices(s, shape, length) for length in x.shape[axis : axis + s.pick(1, 1, 2)]]
    return before + ", ".join(map(str, arrays))


@any_dtype
def gathered(s, x):
    return f"{x}[{_picking(s, x)}]"


def gathered_along(s, x):
    axis = s.axis(x)
    shape = [s.pick(1, 1, 3, n) if i == axis else n for i, n in enumerate(x.shape)]
    return f"np.take_along_axis({x}, {_indices(s, shape, x.shape[axis])}, {axis})"


def gathered_by_itself(s, x):
    return f"np.take_along_axis({x}, {cast(x, 'int64')} % {x.shape[-1]}, -1)" if x.ndim and x.size else None


def _target(s, x):
    """An array of this scope's own, which earlier steps may have read."""
    if not x.ndim:
        raise Unfit
    if s.writable and s.chance(0.3):
        return s.pick(*s.writable)
    s.writable.append(s.let(s.pick(f"{x}.copy()", f"{x}.copy()", f"np.zeros_like({x}).copy()")))
    return s.writable[-1]


def _update(s, target, index):
    place = s.named("place", f"{target}[{index}]")
    return cast(s.partner(target, place.shape), target.dtype)


def written(s, x):
    target = _target(s, x)
    index, operator = s.pick(_slices, _slices, _picking)(s, target), s.pick("=", "=", "+=", "*=")
    s.do(f"{target}[{index}] {operator} {_update(s, target, index)}")
    return [target]


def written_through_a_view(s, x):
    target = _target(s, x)
    view = s.let(f"{target}[{_slices(s, target)}, ...]{s.pick('', '.T')}")
    mirrored = f"np.flip({view}, {s.axis(view)})"
    s.do(f"{view}[...] {s.pick('=', '+=', '-=')} {s.pick(mirrored, _update(s, view, '...'))}")
    return [target]


def written_under_a_mask(s, x):
    target = _target(s, x)
    s.do(f"{target}[{target} > {s.partner(target)}] = 1")
    return [target]


def scattered(s, x):
    target = _target(s, x)
    if target.kind == "f" and target.itemsize == 2:
        return None
    index = _picking(s, target)
    ufunc = s.pick(*["add"] * 4, "maximum" if s.room <= 1500 else "add")  # that is interpreted an element at a time
    update, shape = _update(s, target, index), s.shape_of(f"{target}[{index}]")
    if target.ndim == 1 < len(shape):  # NumPy 2.4 would read past a vector of updates, and not broadcast it
        update = f"np.broadcast_to({update}, {shape})"
    s.do(f"np.{ufunc}.at({target}, np.s_[{index}], {update})")
    return [target]


def counted(s, x):
    bins = s.length(min(x.size, 3000))
    if x.kind == "f" and x.size:
        return f"np.bincount(abs({_indices(s, [x.size], bins)} % {bins}), {x}.ravel(), {bins}).reshape({bins})"


def selected(s, x):
    """The size of what a mask selects, or of a slice up to a counter, is known only at run time."""
    if x.kind == "f" and x.itemsize == 2:
        return None
    mask = f"{s.argument(x.shape[: s.axis(x) + 1], 'bool')}"
    chosen = s.pick(f"{x}[{mask}]", f"{x}[{mask}]", *(f"{x}[{i} % 3 : {i} + 2]" for i in s.counters))
    return s.pick(f"{chosen}.sum(0)", f"({chosen} * 2)[1:].sum(0)", f"np.cumsum({chosen}, 0)[-3:].sum(0)")


def filtered(s, x):
    return None if s.is_nested else f"{x}[{s.argument(x.shape[: s.axis(x) + 1], 'bool')}]"
