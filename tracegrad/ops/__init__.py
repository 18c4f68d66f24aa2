"""The primitives, by family, and the builder that their rules are written in."""

# ruff: noqa: F401
from tracegrad.ops import communication, linalg, lists, loop_batching, special, spectral
from tracegrad.ops.branch import cond
from tracegrad.ops.builder import Builder, Copy
from tracegrad.ops.checkpoint import checkpoint
from tracegrad.ops.complex import RESHAPES, as_pairs, conjugate, from_pairs, imag, make_complex, real
from tracegrad.ops.convolution import CONVOLUTIONS, conv, conv_filters, conv_image
from tracegrad.ops.correlation import correlate
from tracegrad.ops.custom import CustomRule, custom, undefined
from tracegrad.ops.effects import Delegated, External, InPython, ManyResults, check, host_call
from tracegrad.ops.elementwise import (
    Elementwise,
    absolute,
    add,
    bitwise_and,
    bitwise_or,
    bitwise_xor,
    ceil,
    convert,
    copysign,
    count_ones,
    divide,
    equal,
    floor,
    floor_divide,
    fmod,
    invert,
    isnan,
    left_shift,
    less,
    less_equal,
    maximum,
    minimum,
    multiply,
    multiply_add,
    negative,
    nextafter,
    not_equal,
    reinterpret,
    remainder,
    right_shift,
    rint,
    select,
    sign,
    signbit,
    subtract,
    trunc,
)
from tracegrad.ops.expr import Expr, common_shape
from tracegrad.ops.foreign import foreign
from tracegrad.ops.fourier import Fourier
from tracegrad.ops.index_maps import (
    broadcast,
    concatenate,
    element_count,
    iota,
    join,
    pad,
    pad_axis,
    reshape,
    slice,
    slice_axis,
    span,
    transpose,
)
from tracegrad.ops.indexing import gather, scatter_add
from tracegrad.ops.library import library
from tracegrad.ops.linalg.matrices import OnMatrices
from tracegrad.ops.loop import scan
from tracegrad.ops.markers import clip_cotangent, copy, grad_clip, perturb, stop_gradient
from tracegrad.ops.messages import assertion, print_line
from tracegrad.ops.nested import Batched, Control, Linearized, size_operands
from tracegrad.ops.no_derivative import missing_tangent, no_derivative
from tracegrad.ops.primitive import PRIMITIVES, Instances, Linear, Primitive, batch_first
from tracegrad.ops.products import contract, dot, swap_last
from tracegrad.ops.random import philox32, philox64, swap_each
from tracegrad.ops.reduction import (
    Reduction,
    Running,
    cumprod,
    cumsum,
    recurrence,
    reduce_max,
    reduce_min,
    reduce_prod,
    reduce_sum,
)
from tracegrad.ops.sorting import OnRows, argsort, nonzero, ranked, search_left, search_right, sort, take_in_rows
from tracegrad.ops.sparse import SparseProduct, csc_dot, csr_dot, sampled_dot
from tracegrad.ops.stable import log1mexp, log_softmax, logaddexp, logsumexp, sigmoid, softmax, softplus
from tracegrad.ops.transcendental import (
    arccos,
    arccosh,
    arcsin,
    arcsinh,
    arctan,
    arctan2,
    arctanh,
    cbrt,
    cos,
    cosh,
    exp,
    exp2,
    expm1,
    hypot,
    integer_power,
    log,
    log1p,
    log2,
    log10,
    power,
    sech_squared,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
)
from tracegrad.ops.updates import UPDATES, scatter, scatter_onto, update
from tracegrad.ops.windows import VIEWS, add_patches, fold, patches, stretch, windows
