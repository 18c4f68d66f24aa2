"""Steps that work on each element by itself."""

from tests.fuzz.scope import takes

REAL_DTYPES = ["bool", "float16", "bfloat16", "float32", "float64"]
REAL_DTYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]

_BOUNDED = [
    *(f"np.{name}(X)" for name in ("tanh", "tanh", "sin", "cos", "arctan", "arcsinh")),
    "np.exp(-X * X)",
    "np.exp(-abs(X))",
    "np.exp(-0.5 * X**2)",
    "np.exp(np.sin(X))",
    "np.sqrt(X * X + 1)",
    "np.log(X * X + 2)",
    "np.log1p(np.exp(X))",
    "np.logaddexp(X, 0.5)",
    "1 / (1 + np.exp(-X))",
    "X / (1 + np.exp(X))",
    "np.log(1 + np.exp(-X))",
    "np.where(X > 0, np.log(abs(X) + 0.5) * X, np.expm1(X))",
    "X / (X * X + 1)",
    "np.expm1(np.cos(X))",
    "(X * X + 1) ** -0.75",
]
_EXACT = "sqrt floor ceil rint trunc sign signbit isnan isinf isfinite reciprocal square"
_ROUNDED = "exp exp exp2 expm1 log log2 log10 log1p tanh tanh sinh cosh sin cos tan arcsin arccos arctanh cbrt"
_BINARY = "divide divide floor_divide remainder fmod copysign fmax fmin hypot arctan2 nextafter heaviside"


@takes("biufc")
def arithmetic(s, x):
    y = s.pick(x, 2, 3, *[s.partner(x)] * 7)
    return s.pick(f"{x} + {y}", f"{x} - {y}", f"{y} - {x}", f"{x} * {y}", f"{x} * {y}", f"-{x}")


def choice(s, x):
    y = s.partner(x)
    return s.pick(
        f"np.where({x} > 0.5, {y}, {x})",
        f"np.where({y} {s.pick('<', '<=', '!=')} {x}, {x}, 0)",
        f"np.maximum({x}, {s.pick(0, y)})",
        f"np.minimum({x}, {y})",
        f"np.clip({x}, 0, 2)",
        f"abs({x})",
    )


@takes("f")
def bounded_function(s, x):
    if x.itemsize >= 4 and abs(x.example).max(initial=0) < 64:
        return s.pick(*_BOUNDED).replace("X", x.name)


def any_function(s, x):
    return s.pick(f"np.{s.pick(*_EXACT.split())}({x})", f"np.{s.pick(*_ROUNDED.split())}({x})")


def any_pair(s, x):
    return f"np.{s.pick(*_BINARY.split())}({x}, {s.pick(3, *[s.partner(x)] * 3)})"


def comparison(s, x):
    return f"{x} {s.pick('<', '<=', '==', '!=', '>')} {s.pick(0, 1, s.partner(x))}"


@takes("biu")
def bits(s, x):
    y = s.pick(3, *[s.partner(x)] * 3)
    return s.pick(f"~{x}", f"{x} ** 3", *(f"{x} {operator} {y}" for operator in ("&", "|", "^", "<<", ">>", "//", "%")))


def conversion(s, x):
    """What a float becomes in an integer that cannot hold it is up to the processor."""
    dtype = s.pick(*s.draft.flavour.dtypes).replace("complex128", "float64").replace("complex64", "float32")
    return cast(x, dtype)


def cast(x, dtype):
    if x.dtype == dtype:
        return x.name
    if x.kind == "f" and "int" in str(dtype):
        return f"np.where(abs({x}) < 100, abs({x}), 1).astype('{dtype}')"
    return f"{x}.astype('{dtype}')"


def through_half(s, x):
    return f"(abs({x}).astype('float16') + 1).astype('{x.dtype}')"


@takes("c")
def real_part(s, x):
    return s.pick(f"{x}.real", f"{x}.imag", f"({x} * {x}.conj()).real", f"abs({x})", f"({x} * (1 + 2j)).imag")
