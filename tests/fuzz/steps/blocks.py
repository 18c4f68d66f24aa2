"""Steps with functions of their own: loops, branches, `vmap` and derivatives."""

from tests.fuzz.scope import takes
from tests.fuzz.steps.elementwise import cast
from tests.fuzz.steps.reducing import widened

_MOST_RUNS = 600  # of a body, since Python runs it too
_MOST_TRACES = 130


def _listed(values):
    return f"[{', '.join(map(str, values))}]"


def _grown(inner, parameters=()):
    inner.own += parameters
    inner.grow(inner.pick(1, 2, 2, 3, 4))
    return inner


def _is_real(x):
    return x.kind != "c"


def _results(inner, count):
    return [*inner.own[-1:], *(inner.value() for _ in range(count))][:count]


def _fitted(s, like):
    """A recent value, brought to the type of another."""
    y = s.value(_is_real)
    if y.shape != like.shape and s.chance(0.5):
        y = s.value(lambda y: y.shape == like.shape and _is_real(y))
    if y.shape != like.shape:
        y = widened(s, y)
        y = s.let(
            f"np.resize({y}, {like.shape})" if y.size and s.chance(0.6) else f"np.broadcast_to({y}.sum(), {like.shape})"
        )
    return s.let(cast(y, like.dtype)) if y.dtype != like.dtype else y


def _next_state(s, state):
    """Some carries stay as they are, some only add up, and some are replaced. None grows fast."""

    def moved(x):
        y = _fitted(s, x)
        if x.kind == "b":
            return f"{x} ^ {y}"
        stays_whole = x.kind in "iu" or (x.is_whole and not s.draft.flavour.is_smooth)
        small = f"({x} + {y}) % 7" if stays_whole else f"np.sin({x} + {y})"
        added = f"{x} + {y} % 2" if "%" in small else f"{x} - np.tanh({y})"
        other = s.pick(*(z for z in state if (z.shape, z.dtype) == (x.shape, x.dtype)))
        replaced = s.pick(other, other, small.replace(f"{x} + ", ""), f"np.ones_like({x})")
        return s.pick(*[small] * 4, x, added, replaced)

    return _listed([moved(x) for x in state])


def _first_state(s, x):
    return [x, *(s.value(_is_real) for _ in range(s.pick(0, 0, 1, 2)))]


def _carries(inner, state):
    carries = [inner.named("c", x) for x in state]
    inner.lines.append(f"{_listed(carries)} = state")
    return carries


def _count(s, most):
    """An integer that is known only at run time."""
    return s.let(
        f"{s.argument([], 'int64', 1000)} % {most + 1}" if not s.counters else f"{s.counters[-1]} % {most + 1}"
    )


def _rows(s, x, count, axis=None):
    """An array with so many rows like `x`, if it is not `x` that is cut into rows."""
    shape = list(x.shape)
    shape.insert(axis or 0, count)
    return s.argument(shape, x.dtype, x.contents)


def _with_rows(s, x):
    """`x`, or a new array, and the number of its rows."""
    most = _MOST_RUNS // s.runs
    if x.ndim and x.shape[0] <= most and s.chance(0.6):
        return x, x.shape[0]
    count = s.pick(0, *[s.length(most)] * 20)
    return s.argument([count, *s.nested(count).shape(s.pick(0, 1, 1, 2))], x.dtype), count


def _first_row(inner, x, axis=0):
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    return inner.named("x", f"{x}.take(0, {axis})" if x.shape[axis] else f"np.zeros({shape}, '{x.dtype}')[()]")


def _stacked_arguments(s, inner, count):
    """Some arguments that the body reads get a value for each run of it, under the same name."""
    read = [x for x in inner.reads(s.draft.arguments) if x.size * count <= s.room and s.chance(0.3)]
    return read, [_rows(s, x, count) for x in read]


def scan(s, x):
    rows, count = _with_rows(s, x)
    inner = s.nested(count)
    state = [s.argument(inner.shape(s.pick(0, 1, 2)), x.dtype) for _ in range(s.pick(0, 1, 1))]
    state += [s.let(f"np.zeros_like({rows}, shape={rows.shape[1:]})")] * s.pick(0, 1, 1)
    state += [y for y in [s.value(_is_real)] if y.size <= inner.room and s.chance(0.5)]
    carries, row, counter = _carries(inner, state), _first_row(inner, rows), inner.named("i", "np.int64(0)")
    inner.counters.append(counter)
    _grown(inner, [*carries, row])
    ys = _results(inner, s.pick(0, 1, 1, 2) if state else s.pick(1, 2))
    result = f"{_next_state(inner, carries)}, {_listed(ys)}"
    shadowed, stacked = _stacked_arguments(s, inner, count)
    inner.lines.insert(0, f"{_listed([counter, row, *shadowed])} = rows")
    body = s.define(inner, ["state", "rows"], result)

    length, options = s.pick(*[count] * 3, _count(s, count)), s.pick("", "", "", ", reverse=True", ", checkpoint=True")
    if state and "checkpoint" not in options and s.chance(0.2):
        options += ", until=lambda state: (state[0] > 0).sum() % 5 == 1"
    call = f"tg.scan({body}, {_listed(state)}, [np.arange({count}), {_listed([rows, *stacked])[1:]}, {length}{options})"
    pair = s.name("pair")
    s.do(f"{pair} = {call}")
    state, ys = s.unpack(f"{pair}[0]", len(state)), s.unpack(f"{pair}[1]", len(ys))
    if length is count and "until" not in options:
        return [*state, *(s.let(f"{y}[{s.pick(-1, 0, '-2:')}]") if count and s.chance(0.3) else y for y in ys)]
    parts = ":", "-1:", "-3:", ":2", "-3:-1", ":-3:-1"
    return [*state, *(s.let(f"{widened(s, y)}[{s.pick(*parts)}].sum(0)") for y in ys)]


def counted_loop(s, x):
    """Its body may write to an array outside it."""
    state, inner = _first_state(s, x), s.nested()
    inner.runs *= 5
    carries, counter = _carries(inner, state), inner.named("i", "np.int64(0)")
    inner.counters.append(counter)
    inner.lines.append(f"{counter} = np.int64(0) + step")
    outside = [s.let(f"{x}.copy()")] if x.ndim and x.size and s.chance(0.4) else []
    _grown(inner, carries)
    for target in outside:
        place = f"{target}[{':, ' * (axis := s.axis(x))}{counter} % {x.shape[axis]}]"
        inner.lines.append(f"{place} {s.pick('=', '+=')} {_fitted(inner, inner.named('place', place))}")
    body = s.define(inner, ["step", "state"], _next_state(inner, carries))
    return s.unpack(f"tg.fori_loop(0, {s.pick(3, _count(s, 5))}, {body}, {_listed(state)})", len(state)) + outside


def open_loop(s, x):
    state, inner = _first_state(s, x), s.nested()
    inner.runs *= 4
    inner.lines.append("steps, state = pair")
    carries, limit = _carries(inner, state), s.pick(2, _count(s, 4), s.let(f"({x} > 0).sum() % 5"))
    body = s.define(_grown(inner, carries), ["pair"], f"steps + 1, {_next_state(inner, carries)}")
    return s.unpack(f"tg.while_loop(lambda pair: pair[0] < {limit}, {body}, (0, {_listed(state)}))[1]", len(state))


def branch(s, x):
    state = _first_state(s, x)

    def side():
        inner = _grown(s.nested())
        return s.define(inner, [], _listed([_fitted(inner, y) for y in state]))

    index = s.pick(f"({x} > 0).sum() % 3", f"{_count(s, 4)} - 1")
    if s.chance(0.5):
        return s.unpack(f"tg.cond({index} == 1, {side()}, {side()})", len(state))
    return s.unpack(f"tg.switch({index}, {_listed(side() for _ in range(s.pick(1, 2, 3)))})", len(state))


def guarded_power(s, x):
    """The side that is not taken would raise."""
    n = s.let(f"({x} > 0).sum() % 5 - 2")
    return f"{x} + tg.cond({n} >= 0, lambda: 2**{n}, lambda: 2 ** -{n}).astype('{x.dtype}')"


def mapped(s, x):
    rows, count = _with_rows(s, x)
    axis = s.pick(*(axis for axis, length in enumerate(rows.shape) if length <= max(count, 33)))
    inner = s.nested(count := rows.shape[axis])
    row = _first_row(inner, rows, axis)
    results = _results(_grown(inner, [row]), s.pick(1, 1, 2))
    shadowed, stacked = _stacked_arguments(s, inner, count)
    body, axes = s.define(inner, [row, *shadowed], _listed(results)), (axis, *[0] * len(stacked))
    return s.unpack(f"tg.vmap({body}, {axes}, {s.pick(0, 0, -1)})(*{_listed([rows, *stacked])})", len(results))


@takes("f")
def derivative(s, x):
    """By some of the values that the body reads, which become its parameters."""
    if s.runs > _MOST_TRACES or "special" in s.draft.flavour.contents:
        return None
    inner, is_forward = s.nested(), s.chance(0.25)
    inner.runs *= 5  # which is about what a derivative costs the interpreter
    _grown(inner)
    results = [y for y in dict.fromkeys([*inner.unread(), *inner.own[-1:]]) if y.kind == "f"]
    read = inner.reads(dict.fromkeys([*s.values, *s.draft.arguments]))
    by = [y for y in read if y.kind == "f" and y.size <= 4 * s.room and s.chance(0.9)]
    if not (by and results):
        return None
    weights = [s.pick(y, y, 1, inner.argument(y.shape, y.dtype)) for y in results]
    cost = " + ".join(f"({y} * {weight}).sum()" for y, weight in zip(results, weights, strict=True))
    inner.named("cost", cost)  # which NumPy may refuse
    body = s.define(inner, by, _listed(results) if is_forward else cost)
    body = s.pick(*[body] * 7, f"tg.checkpoint({body})")
    if is_forward:
        tangents = [s.argument(y.shape, y.dtype) for y in by]
        return s.unpack(f"tg.Rop({body}, (*{_listed(by)},), (*{_listed(tangents)},))", len(results))
    return s.unpack(f"tg.grad({body}, {tuple(range(len(by)))})(*{_listed(by)})", len(by))
