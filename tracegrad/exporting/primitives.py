"""The primitives that a file may hold, with their operands and parameters. This table is part of the format.

Adding to it is safe: older releases name what they do not know. To rename or drop an entry, or to change what one
means, raise `VERSION` in `versions.py` and add a migration there.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tracegrad.errors import PathNotExported, UnsupportedError
from tracegrad.exporting.schema import (
    AXIS,
    BOOL,
    COUNT,
    DTYPE,
    INT,
    NUMBER,
    POSITIVE,
    TEXT,
    Kind,
    integer,
    many,
    one_of,
    optional,
    record,
    union,
)
from tracegrad.ops import labels
from tracegrad.ops.convolution import Sliding
from tracegrad.ops.library import Label, Stage

DIMS = many(Kind(lambda dim, writer: writer.dim(dim), lambda stored, reader: reader.dim(stored)))
GRAPH = Kind(lambda graph, writer: writer.nested(graph), lambda stored, reader: reader.nested(stored))
# A rule is written with its node's graph at hand, by `rules.py`.
RULE = Kind(lambda stored, _: stored, lambda stored, _: stored)
_BODY, _AXES, _INTS, _SIZES = many(GRAPH, 1), many(AXIS), many(INT), many(POSITIVE)
_ORDER = integer(0, 1000)

_BUILT_IN = (AssertionError, FloatingPointError, IndexError, OverflowError, TypeError, ValueError, ZeroDivisionError)
ERRORS: dict[str, type[Exception]] = {error.__name__: error for error in _BUILT_IN}
# Spelt out, so that our own classes can be renamed.
ERRORS |= {
    "LinAlgError": np.linalg.LinAlgError,
    "PathNotExported": PathNotExported,
    "UnsupportedError": UnsupportedError,
}

_SLIDING = record(
    Sliding,
    strides=_SIZES,
    dilations=_SIZES,
    padding=_INTS,
    groups=POSITIVE,
    algos=many(optional(TEXT), 3),
    precision=optional(DTYPE),
)


def _labelled(cls: type, /, **fields: Kind) -> tuple[type, Kind]:
    return cls, record(cls, **fields)


_FUNCTIONS = {
    "pooling": _labelled(
        labels.Pooling,
        mode=one_of("max sum l2 average_inc_pad average_exc_pad"),
        window=_SIZES,
        strides=_SIZES,
        padding=many(many(INT, 2)),
        ceil_mode=BOOL,
    ),
    "batch_norm": _labelled(labels.BatchNorm, axes=_AXES, eps=NUMBER, training=BOOL),
    "local_response": _labelled(labels.LocalResponse, size=POSITIVE, alpha=NUMBER, beta=NUMBER, k=NUMBER),
    "spatial_transform": _labelled(labels.SpatialTransform, size=many(COUNT, 2)),
    "recurrent": _labelled(
        labels.Recurrent,
        cell=one_of("rnn_relu rnn_tanh gru lstm"),
        layers=POSITIVE,
        bidirectional=BOOL,
        skip_input=BOOL,
        has_lengths=BOOL,
    ),
}
_LABEL = record(
    Label,
    function=union(_FUNCTIONS),
    sizes=COUNT,
    operands=COUNT,
    results=COUNT,
    stage=one_of({"forward": Stage.FORWARD, "linear": Stage.LINEAR, "backward": Stage.BACKWARD}),
    active=many(BOOL),
    seeded=many(BOOL),
)


class Entry(NamedTuple):
    operands: range
    params: Mapping[str, Kind]


STORABLE: dict[str, Entry] = {}
# Parameters that a node may leave out, and what is then written.
DEFAULTS: dict[str, Any] = {"unique": False, "coupled": False, "reverse": False, "stops": False, "truncate": None}


def _at_least(count: int) -> range:
    return range(count, 2**31)


def _store(names: str, operands: int | range, /, **params: Kind) -> None:
    counts = range(operands, operands + 1) if isinstance(operands, int) else operands
    STORABLE.update(dict.fromkeys(names.split(), Entry(counts, params)))


# Elementwise
_store("negative absolute sign signbit floor ceil trunc rint invert count_ones real imag conjugate", 1)
_store("sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan arcsin arccos arctan", 1)
_store("sinh cosh tanh arcsinh arccosh arctanh sech_squared sigmoid softplus log1mexp log1p_less_linear logit", 1)
_store("erf erfc erfcx erfinv erfcinv log_erfc ndtr log_ndtr ndtri i0 i1 i0e i1e gamma gammaln rgamma digamma", 1)
_store("add subtract multiply divide floor_divide remainder fmod maximum minimum copysign nextafter power", 2)
_store("equal not_equal less less_equal bitwise_and bitwise_or bitwise_xor left_shift right_shift make_complex", 2)
_store("hypot arctan2 logaddexp log_ratio polygamma betaln gammainc gammaincc gamma_density", 2)
_store("select betainc betaincc beta_log_kernel philox32 philox64", 3)
_store("convert reinterpret", 1, dtype=DTYPE)
_store("integer_power", 1, exponent=INT)
_store("normal_tail_ratio", 1, order=_ORDER)
_store("polygamma_step gamma_tail_moment", 2, order=_ORDER)
_store("check", 2, error=one_of(ERRORS), message=TEXT)

# Shapes and indices
_store("iota", 0, shape=DIMS)
_store("as_pairs from_pairs", 1)
_store("reshape", 1, shape=DIMS)
_store("broadcast", 1, shape=DIMS, axes=_AXES)
_store("transpose", 1, order=_AXES)
_store("slice pad", 1, starts=DIMS, steps=_INTS, shape=DIMS)
_store("update", 2, starts=DIMS, steps=_INTS)
_store("concatenate", _at_least(1), axis=AXIS, shape=DIMS)
_store("windows fold", 1, axis=AXIS, stride=POSITIVE, dilation=POSITIVE, shape=DIMS)
_store("gather", _at_least(2))
_store("scatter_add", _at_least(2), shape=DIMS)
_store("scatter", _at_least(3), unique=BOOL)
_store("scatter_onto", _at_least(3))
_store("swap_each", 3)

# Reductions, sorts and products
_store("sum prod max min softmax log_softmax logsumexp", 1, axes=_AXES)
_store("cumsum cumprod", 1, axis=AXIS, reverse=BOOL)
_store("recurrence", 2, axis=AXIS, reverse=BOOL)
_store("sort argsort", 3, shape=DIMS)
_store("nonzero", 2, shape=DIMS)
_store("dot search_left search_right", 2)
_store("csr_dot csc_dot sampled_dot", 4, shape=DIMS)
_store("conv conv_image conv_filters", 2, sliding=_SLIDING, shape=DIMS)
_store("correlate", 2, starts=DIMS, shape=DIMS)
_store("fft ifft rfft irfft", 2, axis=AXIS, power=NUMBER, shape=DIMS)

# Linear algebra
_METHOD = one_of("lu cholesky")
_store("cholesky", 1)
_store("lu", 1, steps=DIMS)
_store("triangular_solve", 2, lower=BOOL, transposed=BOOL, unit=BOOL)
_store("solve", range(3, 6), method=_METHOD, transposed=BOOL)
_store("inverse", range(2, 5), method=_METHOD)
_store("cholesky_pushforward cholesky_pullback pseudoinverse polynomial_roots characteristic", 2)
_store("det slogdet cofactors least_squares square_root lyapunov", 4)
_store("eig", 1, vectors=BOOL, coupled=BOOL)
_store("eigh", 1, lower=BOOL, vectors=BOOL, coupled=BOOL)
_store("svd", 1, least=DIMS, full=BOOL, vectors=BOOL, coupled=BOOL)
_store("qr", 1, least=DIMS, full=BOOL, vectors=BOOL)
_store("reflectors", 1, least=DIMS)

# Lists
_store("list_length list_elements list_packed_size list_pack list_unpack", 1, dtype=DTYPE, shape=DIMS)
_store("list_flatten list_split", 2, dtype=DTYPE, shape=DIMS)
_store("list_entry list_read list_dims", 3, dtype=DTYPE, shape=DIMS)

# debug.print and debug.check
_store("print", _at_least(0), template=TEXT)
_store("assertion", _at_least(1), template=TEXT, instances=COUNT)

# Nested graphs
_store("cond", _at_least(1), graphs=many(GRAPH))
_store(
    "scan",
    _at_least(0),
    graphs=_BODY,
    carries=COUNT,
    xs=COUNT,
    shape=DIMS,
    reverse=BOOL,
    stops=BOOL,
    truncate=optional(COUNT),
)
_store("checkpoint", _at_least(0), graphs=_BODY, apart=BOOL)
_store("library", _at_least(0), graphs=_BODY, label=_LABEL)
_store("custom", _at_least(0), graphs=_BODY, rule=RULE)

# What only a derivative can see. Lowering these would change the derivatives of a loaded function.
_store("stop_gradient vanish", 1)
_store("perturb", 2)
_store("grad_clip clip_cotangent", 3)
_store("vanishing_dot", 2, first=BOOL, second=BOOL)
_store("any_complement", 2, kept=DIMS)
_store("unresolved", 2, raises=BOOL)
_store("unresolved_together", _at_least(2), split=COUNT, raises=BOOL)
_store("undefined no_derivative", _at_least(1), message=TEXT)
