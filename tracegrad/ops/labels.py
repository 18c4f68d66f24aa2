"""What a `library` node may be labelled with. Each says all that its function computes; operands share one dtype."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Pooling:
    """x -> y, over the last axes. Padding is never a maximum, and tied maxima share the gradient."""

    mode: str  # "max", "sum", "l2", "average_inc_pad" or "average_exc_pad"
    window: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]  # before and after each axis
    ceil_mode: bool  # whether a last window may hang over the padding's end. Sizes are in the node's types.


@dataclass(frozen=True)
class BatchNorm:
    """In training, (x, scale, bias) -> (y, mean, biased variance). Otherwise (x, scale, bias, mean, variance) -> y.

    All but `x` and `y` have the shape of `x` without `axes`.
    """

    axes: tuple[int, ...]
    eps: float
    training: bool


@dataclass(frozen=True)
class LocalResponse:
    """x -> x * (k + alpha / size * s) ** -beta, with s the sum of squares of `size` neighbours along axis 1.

    `size // 2` of them come before the element's own.
    """

    size: int
    alpha: float
    beta: float
    k: float


@dataclass(frozen=True)
class SpatialTransform:
    """(images (N, C, H, W), theta (N, 2, 3)) -> (N, C, *size). Bilinear, corners aligned, and zero outside."""

    size: tuple[int, int]


@dataclass(frozen=True)
class Recurrent:
    """(weights, x, h, [c], [lengths]) -> (y, h, [c]), with time first and states (layers * directions, batch, hidden).

    Each layer has, for each direction, four operands: the input's matrix (gates * hidden, inputs), the state's matrix
    (gates * hidden, hidden), and a bias (gates * hidden) for each. With `skip_input`, the first layer lacks the first.
    Gates are r, z, n in a GRU and i, f, g, o in an LSTM. `lengths` are int64, from 0 to the number of steps; past its
    length a sequence's `y` is zero and its state stays.
    """

    cell: str  # "rnn_relu", "rnn_tanh", "gru" or "lstm"
    layers: int
    bidirectional: bool
    skip_input: bool
    has_lengths: bool
