"""Arithmetic, reductions, shapes, indexing, products and the primitives that only transforms make."""

import operator

import numpy as np
import scipy.special

import tracegrad as tg
from tests.ops.table.entries import between, each, entry, functions, ints, mask, positive, real, reseed, together
from tracegrad import nn, ops
from tracegrad.trace import lift, wrap

reseed()

# Ufuncs

each("exp exp2 expm1 sin cos sinh cosh tanh arctan arcsinh cbrt square absolute modf frexp sinc", real(2, 3))
each("log log2 log10 log1p sqrt reciprocal", positive())
each("arcsin arccos arctanh tan", between(-0.9, 0.9))
each("arccosh", between(1.2, 3))
together("linear ufuncs", functions("negative positive conjugate deg2rad radians rad2deg degrees"), real(2, 3))
together("rounding", functions("floor ceil trunc rint fix round around sign signbit fabs"), 3 * real(2, 3))
entry("spacing", lambda x: np.spacing(x) * 2.0**52, between(-9, 9))
special = np.array([0, -0.0, 1.5, -2, np.inf, -np.inf, np.nan], np.float32)
together("classes", functions("isnan isinf isfinite isposinf isneginf logical_not nan_to_num"), special)
together("unary on integers", functions("invert bitwise_count absolute sign negative square"), ints(2, 3))

BINARY_FAMILIES = {
    "add subtract multiply divide": (real(2, 3), positive(3)),
    "floor_divide remainder fmod divmod": (5 * real(2, 3), positive(3) * [1, -1, 1]),
    "maximum minimum fmax fmin": (real(2, 3), real(3)),
    "power float_power": (positive(2, 3), real(3)),
    "hypot arctan2": (real(2, 3), real(3)),
    "logaddexp logaddexp2": (real(2, 3), real(3)),
    "copysign nextafter heaviside": (real(2, 3), real(3)),
    "ldexp": (real(2, 3), ints(3, low=-3, high=3)),
    "equal not_equal less less_equal greater greater_equal": (ints(2, 3, low=0, high=3), ints(3, low=0, high=3)),
    "logical_and logical_or logical_xor": (ints(2, 3, low=0, high=2), mask(3)),
    "bitwise_and bitwise_or bitwise_xor left_shift right_shift": (ints(2, 3), ints(3, low=0)),
    "gcd lcm": (ints(2, 3, low=-40, high=40).astype(np.int8), np.array([12, 0, -9], np.int8)),
}
for names, (x, y) in BINARY_FAMILIES.items():
    together(names, functions(names), x, y)
    together(f"outer {names}", [ufunc.outer for ufunc in functions(names)], x[0], y)

for names, x in {
    "add multiply": real(3, 5),
    "maximum minimum": real(3, 5),
    "fmax fmin": real(2, 3),
    "hypot": real(2, 3),
    "logaddexp": real(3, 2),
    "logaddexp2": real(3, 2),
    "logical_and logical_or logical_xor": mask(3, 5),
    "bitwise_and bitwise_or bitwise_xor": ints(3, 5),
}.items():
    methods = [method for ufunc in functions(names) for method in (ufunc.reduce, ufunc.accumulate)]
    together(f"reduce and accumulate {names}", methods, x)

# Operators

ARITHMETIC, BITWISE = "add sub mul truediv floordiv mod pow", "and_ or_ xor lshift rshift"
together("arithmetic operators", [*functions(ARITHMETIC, operator), divmod], positive(2, 3), positive(3))
together("integer operators", functions(f"{ARITHMETIC} {BITWISE}", operator), ints(2, 3), ints(3, low=1, high=5))
together("comparison operators", functions("lt le gt ge eq ne", operator), ints(2, 3), real(3))
together("unary operators", functions("neg pos abs invert", operator), ints(2, 3))
entry("reflected operators", lambda x: (2 - x, 2 / x, 2**x, 7 % x, np.float32(2) * x, [1, 2, 3] - x), positive())
entry("literal powers", lambda x: [x**n for n in (0, 1, 2, 3.0, 7, -1, -2, 0.5, 1.5)], positive())
entry("round builtin", lambda x: (round(x[0]) * x, round(x[1], 1)), 5 * real(2))


def updated_in_place(names):
    def function(x, y):
        copies = [x.copy() for _ in names.split()]
        for name, copy in zip(names.split(), copies, strict=True):
            getattr(operator, f"i{name.rstrip('_')}")(copy, y)
        return copies

    return function


entry("in-place arithmetic", updated_in_place(f"{ARITHMETIC} matmul"), positive(3, 3), positive(3, 3))
entry("in-place bitwise", updated_in_place(BITWISE), ints(2, 3), ints(3, low=0))

# Other elementwise functions

entry(
    "where",
    lambda c, x, y: (np.where(c, x, y), np.where(x > 0, x, 0), np.where(c, 1, 2.5)),
    mask(2, 3),
    real(3),
    real(2, 1),
)
entry("select", lambda x: np.select([x < -0.5, x < 0.5], [-x, x * x], 3), real(7))
entry(
    "clip", lambda x, y: (np.clip(x, -0.5, y), x.clip(0), x.clip(max=y), np.clip(x, None, 0.3)), real(4, 3), positive(3)
)
entry("round to decimals", lambda x, i: (x.round(2), np.round(100 * x, -1), np.round(i, -1)), real(5), ints(5, high=99))
entry("nan_to_num", lambda x: np.nan_to_num(x + special, nan=1, posinf=2, neginf=x), real(7))
together("closeness", functions("isclose allclose array_equal"), np.int32([1, 2, 3]), np.float32([1, 2.00001, 3.1]))
entry("sinc near zero", np.sinc, np.array([0, 1e-9, -0.01, 0.07, 0.09]))
entry("polyval", lambda p, x: (np.polyval(p, x), np.polyval([1, 0, 2], x)), real(4), real(2, 3))

# Reductions

for name in ["sum", "prod", "mean", "var", "std", "max", "min", "all", "any", "argmax", "argmin"]:
    entry(
        name,
        lambda x, name=name: (getattr(np, name)(x), getattr(x, name)(1), getattr(np, name)(x, axis=-1, keepdims=True)),
        real(2, 3, 4),
    )
together("other reductions", functions("amax amin ptp count_nonzero"), real(2, 3))
entry(
    "several axes", lambda x: (x.sum((0, 2)), x.prod((2, 0)), x.max((-1, 0), keepdims=True), x.sum(())), real(2, 3, 2)
)
entry("initial", lambda x, s: (x.sum(0, initial=s), x.max(1, initial=0.5), x[:0].min(0, initial=s)), real(2, 3), real())
entry(
    "reduce where",
    lambda x, m: (
        x.sum(1, where=m),
        x.prod(where=m),
        x.max(1, where=m, initial=-9),
        x.mean(1, where=m),
        x.var(where=m),
    ),
    real(2, 6),
    mask(6),
)
entry("ddof", lambda x: (x.var(ddof=1), np.std(x, 1, correction=1.5), np.var(x, 0, mean=x[:1])), real(3, 4))
entry(
    "reduce dtype", lambda i: (i.sum(), i.sum(dtype=np.int8), i.mean(dtype=np.float32), i.var(0)), np.int8([99, 90, 7])
)
entry("empty reductions", lambda x: (x.sum(), x.prod(0), x.all(0), x.any(), x.max(1), x.cumsum(0)), real(0, 3))
entry("first extremum", lambda i, x: (i.argmax(), i.argmin(), x.argmax(), x.argmin()), np.array([1, 3, 3, 1]), special)
entry("cumsum", lambda x: (np.cumsum(x), x.cumsum(0), x.cumsum(-1)), real(3, 4))
entry("cumprod", lambda x: (np.cumprod(x), x.cumprod(0), x.cumprod(-1)), real(2, 3))
entry("products with zeros", lambda x: (x.prod(1), x.cumprod(1)), np.array([[2.0, 0, 3, 4], [0, 5, 0, 1]]))
entry(
    "average",
    lambda x, w: (
        np.average(x, 0, returned=True),
        np.average(x, (1, 0), w, True),
        np.average(x, 0, w[0], keepdims=True),
    ),
    real(2, 3, 2),
    positive(3, 2),
)
entry("vector norms", lambda x: [np.linalg.norm(x, n, 1) for n in (None, 0, 1, 2, np.inf, -np.inf)], real(2, 3))
entry("general norms", lambda x: [np.linalg.vector_norm(x, ord=n) for n in (3, 0.5, -1.5)], real(2, 3))
entry("matrix norms", lambda x: [np.linalg.norm(x, n, (2, 0)) for n in ("fro", 1, -1, np.inf, -np.inf)], real(2, 3, 4))
entry("whole norms", lambda x: (np.linalg.norm(x, keepdims=True), np.linalg.matrix_norm(x)), real(2, 3, 4))

# Types and shapes

entry(
    "astype",
    lambda x, i: (np.astype(x, np.int8), x.astype(bool), i.astype(float), i.astype("u1")),
    9 * real(4),
    ints(4),
)
entry(
    "copies", lambda x: (np.copy(x), x.copy(), x.conj(), x.conjugate(), x.real, x.imag, np.real(x), np.imag(x)), real(3)
)
entry(
    "questions",
    lambda x: x * np.array([*np.shape(x), np.ndim(x), np.size(x), np.size(x, 1), x.size, x.nbytes // x.itemsize]),
    real(2, 1),
)
entry(
    "dtype questions",
    lambda x: (x.astype(np.result_type(x, 1.0)), x + np.can_cast(x, "i1"), x + np.iscomplexobj(x), x + np.isrealobj(x)),
    ints(3),
)
entry(
    "like",
    lambda x: (
        np.zeros_like(x),
        np.ones_like(x, int),
        np.empty_like(x).shape[0] * x,
        np.full_like(x, x[0], shape=(4, 3)),
    ),
    real(2, 3),
)
entry("reshape", lambda x: (x.reshape(4, -1), np.reshape(x, (3, 8), order="F"), x.reshape([24, 1])), real(2, 3, 4))
entry("ravel", lambda x: (x.ravel(), np.ravel(x, "F"), x.flatten()), real(2, 3))
entry(
    "transpose", lambda x: (x.T, x.mT, x.transpose(1, 2, 0), np.transpose(x, (-1, 0, 1)), x.transpose()), real(2, 3, 4)
)
together("matrix_transpose", [np.matrix_transpose, np.linalg.matrix_transpose], real(2, 3, 4))
entry("move axes", lambda x: (x.swapaxes(0, -1), np.swapaxes(x, 1, 1), np.moveaxis(x, (0, 1), (-1, 0))), real(2, 3, 4))
entry("unit axes", lambda x: (x.squeeze(), np.squeeze(x, -1), np.expand_dims(x, (0, -2))), real(1, 3, 1))
entry("broadcast", lambda x, y: (np.broadcast_to(x, (2, 3, 4)), np.broadcast_arrays(x, y, 2)), real(3, 1), real(4))
together("atleast", functions("atleast_1d atleast_2d atleast_3d"), real(), real(2), real(2, 3))
together("flips", [*functions("flip flipud fliplr rot90"), lambda x: np.rot90(x, -1, (2, 0))], real(2, 3, 4))
entry("tile", lambda x: (np.tile(x, 2), np.tile(x, (2, 1, 3)), np.tile(x, (0, 2))), real(2, 3))
entry("repeat", lambda x: (np.repeat(x, 2), x.repeat(3, 0), np.repeat(x, [2, 0, 1], -1)), real(2, 3))
entry(
    "meshgrid", lambda *xs: (np.meshgrid(*xs), np.meshgrid(*xs, indexing="ij", sparse=True)), real(2), real(3), real(4)
)
entry("roll", lambda x: (np.roll(x, 5), np.roll(x, -1, 1), np.roll(x, (1, 2), (0, 1)), np.roll(x, 3, 0)), real(3, 4))
entry("roll by a traced shift", lambda x, n: (np.roll(x, n[0]), np.roll(x, n, (0, 1))), real(3, 4), np.array([-7, 2]))
entry(
    "pad with constants",
    lambda x, c: (
        np.pad(x, 1),
        np.pad(x, ((0, 2), (1, 0)), constant_values=c),
        np.pad(x, 1, constant_values=((1, 2), (3, c))),
    ),
    real(2, 3),
    real(),
)
for mode in ("edge", "reflect", "symmetric", "wrap"):
    entry(f"pad {mode}", lambda x, mode=mode: np.pad(x, ((1, 0), (2, 7)), mode), real(2, 3))
entry(
    "concatenate",
    lambda x, y: (
        np.concatenate([x, y, x[:0]]),
        np.concatenate((x, np.ones((2, 1))), -1),
        np.concatenate([x, y], None),
    ),
    real(2, 3),
    real(1, 3),
)
entry("stack", lambda x, y: (np.stack([x, y]), np.stack([x, y, x], -1), np.stack([x[0], 2.0])), real(3), real(3))
entry("stacks", lambda x, y: [f((x, y)) for f in functions("hstack vstack dstack column_stack")], real(3), real(3))
entry("append and block", lambda x: (np.append(x, 1), np.block([[x, 2 * x], [x[0], 1, 2, 3]])), real(2, 3))
entry("lists as operands", lambda x: (x[:2] * [x[2], 1], np.dot(x[:2], [[x[0], 0], (np.float32(1), x[1])])), real(3))
entry("split", lambda x: (np.split(x, 2), np.split(x, [3, 1, 9], 1), np.array_split(x, 3, -1)), real(2, 4))
entry("splits", lambda x: [f(x, 2) for f in functions("hsplit vsplit dsplit")], real(2, 2, 4))
each("unstack", real(3, 2))
entry("diff", lambda x: (np.diff(x), np.diff(x, 2, 0), np.diff(x, prepend=0, append=x), np.diff(x > 0)), real(3, 4))
entry("diagonal", lambda x: (x.diagonal(), np.diagonal(x, -1, 2, 0), np.linalg.diagonal(x, offset=5)), real(2, 3, 4))
entry("trace", lambda x: (np.trace(x), x.trace(1, -1, 1), np.linalg.trace(x)), real(2, 3, 4))
entry("diag", lambda x: (np.diag(x, 1), np.diag(x[0]), np.diag(x[1], -2), np.diagflat(x, 1)), real(2, 3))
entry("triangles", lambda x: (np.tril(x), np.triu(x, 1), np.tril(x[0, 0], -1)), real(2, 3, 4))

# Indexing

entry(
    "basic indices",
    lambda x: (x[1], x[-1, 2, 0], x[:, ::-2, None], x[..., 1:3], x[1, 5:], x[0, 0, 0, ...]),
    real(2, 3, 4),
)
entry("traced scalar index", lambda x, i: (x[i], x[:, i, 1:], x[i, i, i]), real(2, 3, 4), np.array(-1))
entry(
    "index arrays",
    lambda x, i: (x[i], x[:, i, i[0]], x[i, :, 1], x[[0, 0, 1], None, [2]]),
    real(2, 3, 4),
    ints(2, 3, low=-2, high=2),
)
entry("known masks", lambda x: (x[np.array([True, False])], x[:, np.eye(3, 4, dtype=bool)], x[True]), real(2, 3, 4))
entry(
    "take",
    lambda x, i: (np.take(x, i), x.take(i, 1, mode="wrap"), np.take(x, i, 0, mode="clip"), x.take(2, -1)),
    real(3, 4),
    ints(2, 3),
)
entry(
    "take_along_axis",
    lambda x, i: (np.take_along_axis(x, i, 1), np.take_along_axis(x[:1], i, -1), np.take_along_axis(x, i[0], None)),
    real(2, 4),
    ints(2, 3, low=-4, high=4),
)

# Products

entry(
    "matmul",
    lambda a, b: (a @ b, np.matmul(a[0], b), np.linalg.matmul(a, b[:, 0]), a[0] @ a[1]),
    real(2, 3),
    real(3, 4),
)
entry("stacked matmul", lambda a, b: (a @ b, a @ b[0], a[0, 0] @ b, a[0, 0, 0] @ b), real(2, 1, 2, 3), real(4, 3, 2))
entry("integer matmul", lambda a, b: (a @ b, (a > 0) @ (b > 0)), ints(2, 3), ints(3, 4))
entry("dot", lambda a, b: (np.dot(a, b), a.dot(b[0, :, 0]), np.dot(2, a)), real(2, 2, 3), real(4, 3, 2))
together("vector products", [*functions("inner vdot outer vecdot kron"), np.linalg.vecdot], real(2, 3), real(2, 3))
entry(
    "matvec",
    lambda a, v: [f(*xs) for f, xs in zip(functions("matvec vecmat"), [(a, v), (v, a)], strict=False)] or a,
    real(2, 3, 3),
    real(3),
)
together("cross", [np.cross, np.linalg.cross], real(2, 3), real(3))
entry(
    "tensordot",
    lambda a, b: (np.tensordot(a, b), np.tensordot(a, b, ([2, 1], [1, 0])), np.linalg.tensordot(a[0], b[0], axes=0)),
    real(2, 3, 4),
    real(3, 4, 2),
)
entry(
    "einsum of one",
    lambda x: [np.einsum(s, x) for s in ("iij", "iij->ji", "ijk->", "...k->k...", "kji")],
    real(3, 3, 2),
)
entry(
    "einsum of two",
    lambda a, b: [np.einsum(s, a, b) for s in ("bij,bjk->bik", "...ij,...jk", "bij,cjk->kb", "bij,bjk->jb")],
    real(2, 3, 4),
    real(2, 4, 5),
)
entry(
    "einsum of many", lambda a, b, v: np.einsum("ij,jk,k,i,->i", a, b, v, a[:, 0], 2.0), real(2, 3), real(3, 4), real(4)
)
entry("einsum by sublists", lambda a, b: np.einsum(a, [..., 1], b, [1, 0], [0, ...]), real(2, 3), real(1, 4))

# tg.nn

expit = scipy.special.expit
for function, reference in {
    nn.relu: lambda x: np.maximum(x, 0),
    nn.leaky_relu: lambda x: np.maximum(x, 0.01 * x),
    nn.elu: lambda x: np.where(x > 0, x, np.expm1(x)),
    nn.sigmoid: expit,
    nn.log_sigmoid: scipy.special.log_expit,
    nn.hard_sigmoid: lambda x: np.clip(0.2 * x + 0.5, 0, 1),
    nn.softplus: lambda x: np.logaddexp(x, 0),
    nn.silu: lambda x: x * expit(x),
    nn.gelu: lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    nn.softmax: lambda x: scipy.special.softmax(x, -1),
    nn.log_softmax: lambda x: scipy.special.log_softmax(x, -1),
    nn.logsumexp: scipy.special.logsumexp,
}.items():
    entry(f"nn.{function.__name__}", function, 2 * real(3, 4), reference=reference)
entry("nn.gelu exact", lambda x: nn.gelu(x, False), real(5), reference=lambda x: x * scipy.special.ndtr(x))
entry("nn.one_hot", lambda i: nn.one_hot(i, 4), ints(2, 3, low=0, high=4), reference=lambda i: np.eye(4)[i])
entry(
    "nn.layer_norm",
    nn.layer_norm,
    *(real(2, 5), real(5), real(5)),
    reference=lambda x, g, b: (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * g + b,
)
entry(
    "nn.binary_crossentropy",
    lambda z, t: [nn.binary_crossentropy(z, t, from_logits=logits) for logits in (True, False)],
    *(between(0.1, 0.9), between(0, 1)),
    reference=lambda z, t: [-t * np.log(p) - (1 - t) * np.log(1 - p) for p in (expit(z), z)],
)
entry(
    "nn.categorical_crossentropy",
    lambda z, t, i: [nn.categorical_crossentropy(z, y, from_logits=logits) for logits in (True, False) for y in (t, i)],
    *(between(0.1, 0.9), between(0, 1), np.array([2, 0])),
    reference=lambda z, t, i: [
        -(y * np.log(p)).sum(-1) for p in (scipy.special.softmax(z, -1), z) for y in (t, np.eye(3)[i])
    ],
)

entry(
    "lists",
    lambda x, y: (tg.List([x, y]).reverse().concatenate(), tg.List([x, y])[1]),
    real(2),
    real(3),
    reference=lambda x, y: (np.concatenate([y, x]), y),
)

# Primitives that no NumPy function comes down to

entry("log1mexp", lambda x: wrap(ops.log1mexp(lift(x))), -positive(5), reference=lambda x: np.log(1 - np.exp(x)))
entry("grad_clip within its bounds", lambda x: tg.grad_clip(np.sin(x), -1e9, 1e9), real(3), reference=np.sin)


def gradient_by_an_intermediate(x):
    y = np.sin(x)
    return tg.gradients(np.sum(y**3), y)


def cond(x, sign):
    x, branches = lift(x), []
    for primitive in (ops.sin, ops.exp):
        builder = ops.Builder()
        branches.append(builder.finish([primitive(builder.input(x.value.type))]))
    return wrap(
        x.builder.apply(ops.cond, [(lift(sign) > 0).astype(np.dtype(np.int64)), x], {"graphs": tuple(branches)})[0]
    )


entry("gradients", gradient_by_an_intermediate, real(3), reference=lambda x: 3 * np.sin(x) ** 2)
entry("cond", cond, real(3), np.array(1), reference=lambda x, sign: np.exp(x) if sign > 0 else np.sin(x))
entry("checkpoint", tg.checkpoint(np.sin), real(3), reference=np.sin)
entry("custom_root", lambda a: tg.custom_root(lambda x: np.sinh(x) - a, a, lambda _, x: np.arcsinh(x)), real(3))
