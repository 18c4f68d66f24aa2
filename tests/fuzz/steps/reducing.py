"""Steps that combine elements along axes."""

from tests.fuzz.scope import Unfit, takes


def widened(s, x):
    """NumPy sums half floats in half precision, and we do not."""
    return s.let(f"{x}.astype('float32')") if x.kind == "f" and x.itemsize == 2 else x


def _reduced(s, x, *names):
    return f"{x}.{s.pick(*names)}({s.axes(x)}{s.pick('', ', keepdims=True')})"


@takes("biufc")
def total(s, x):
    return _reduced(s, widened(s, x), "sum")


def extremum(s, x):
    return _reduced(s, x, "max", "min")


def vote(s, x):
    return _reduced(s, s.let(f"{x} > {s.pick(0, 2, -3)}"), "any", "all", "sum")


def position(s, x):
    return f"{x}.{s.pick('argmax', 'argmin')}({s.pick(None, *[s.axis(x)] * 4)})"


def centred(s, x):
    x = widened(s, x)
    return f"{x} - {x}.{s.pick('sum', 'sum', 'max')}({s.axes(x)}, keepdims=True)"


def centred_many_times(s, x):
    """One long kernel, which is compiled in parts."""
    x, axis = widened(s, x), s.axis(x)
    for _ in range(s.pick(3, 5, 8)):
        x = s.tamed(s.let(f"{s.partner(x)} - {x} + {x}.{s.pick('sum', 'max', 'min')}({axis}, keepdims=True)"))
    return [x]


def several_totals(s, x):
    x, axes = widened(s, x), s.axes(x)
    terms = [f"({x} * {s.partner(x)})", f"({x} * {x})", x]
    return [s.let(f"{term}.{s.pick('sum', 'sum', 'max')}({s.pick(axes, axes, s.axes(x))})") for term in terms]


@takes("f")
def moments(s, x):
    x, axes = widened(s, x), s.axes(x)
    if not x.size or not abs(x.example).max() < 64:
        return None
    kept = f"({axes}, keepdims=True)"
    return s.pick(
        f"{x}.mean({axes})",
        f"{x}.var({axes})",
        f"({x} - {x}.mean{kept}) / np.sqrt({x}.var{kept} + 1)",
        f"np.exp({x}) / np.exp({x}).sum{kept}",
        f"{x} - np.log(np.exp({x}).sum{kept})",
        f"np.log(np.exp({x}).sum({axes}))",
    )


def running_total(s, x):
    x, axis = widened(s, x), s.axis(x)
    return s.pick(
        *[f"np.cumsum({x}, {axis})"] * 3,
        f"np.flip(np.cumsum(np.flip({x}, {axis}), {axis}), {axis})",
        f"np.cumsum({x})",
        f"np.diff({x}, axis={axis})",
    )


def running_extremum(s, x):
    return f"np.{s.pick('maximum', 'minimum')}.accumulate({x}, {s.axis(x)})"


def product_of_factors(s, x):
    """Of signs, or of numbers near 1, so that none overflows in any order."""
    x = widened(s, x)
    near_one, signs = f"1 + np.sin({x}) / {max(x.size, 1)}", f"np.where({x} > 1, -1, 1).astype('{x.dtype}')"
    factors = near_one if s.draft.flavour.is_smooth else signs
    return s.pick(f"np.cumprod({factors}, {s.axis(x)})", f"np.prod({factors}, {s.axes(x)})")


def ordering(s, x):
    axis = s.axis(x)
    return s.pick(f"np.sort({x}, {axis})", f"np.argsort({x}, {axis}, kind='stable')")


def table_of_pairs(s, x):
    """Every row of one array against every row of another, as in distances."""
    if x.ndim < 2 or x.size * 16 > 4 * s.room or s.chance(0.3):
        features = s.length(33)
        x = s.operand((s.length(s.room**0.5 / features**0.5 * 2), features), x.dtype)
    x = widened(s, x)
    y = s.pick(x, *[s.operand((s.long(2 * s.room // max(x.size, 1)), x.shape[-1]), x.dtype)] * 3)
    if y.ndim != 2:
        raise Unfit
    a, b = s.pick((f"{x}[..., None, :]", y), (f"{y}[:, None]", f"{x}[..., None, :, :]"))
    table = s.let(s.pick(f"({a} - {b}) ** 2", f"abs({a} - {b})", f"{a} * {b}", f"np.maximum({a}, {b})"))
    if s.chance(0.3):
        table = s.let(f"{table} * {s.pick(f'{table}.sum(-1, keepdims=True)', s.partner(table))}")
    axes = [-1, *(s.axes(table) for _ in range(s.pick(0, 0, 1, 2)))]
    return [s.let(f"{table}.{s.pick('sum', 'sum', 'sum', 'max', 'min')}({axis})") for axis in axes]
