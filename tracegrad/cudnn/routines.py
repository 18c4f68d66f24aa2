"""What cuDNN can be asked to do, with no word of how: the interface between the claims and the library's calls.

All arrays are in C order. Each routine's docstring lists its operands, and then its results.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar, NamedTuple

from tracegrad import ops
from tracegrad.cuda.streams import Stream
from tracegrad.ir import Shape, Type, Value
from tracegrad.ir.dtypes import DType
from tracegrad.ops import labels
from tracegrad.ops.convolution import Sliding


class Routine:
    zero_if_empty: ClassVar[bool] = True  # whether the results are zeros when any of the arrays is empty

    @property
    def reads_lengths(self) -> bool:
        """Whether the host needs the first operand's elements, for which it has to wait."""
        return False


@dataclass(frozen=True)
class Convolve(Routine):
    """As `ops.CONVOLUTIONS[role]`, but each axis has the same padding at both ends, and as many windows as fit."""

    role: int
    sliding: Sliding
    deterministic: bool


@dataclass(frozen=True)
class Pool(Routine):
    """x (N, C, *space) -> y, or backward dy -> dx. Padding is as for `Convolve`. A maximum has no backward form."""

    mode: str
    window: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[int, ...]
    backward: bool = False


@dataclass(frozen=True)
class Softmax(Routine):
    """Over the middle one of three axes: x -> y, or backward (y, dy) -> dx."""

    log: bool
    backward: bool = False


@dataclass(frozen=True)
class Normalize(Routine):
    """Batch norm of x (N, C, rest), or (N, rest, C). Arrays of shape (C,) are float32 at least. By `stage`:

    "training"   (x, scale, bias) -> (y, mean, 1 / sqrt(biased variance + eps), unbiased variance)
    "inference"  (x, scale, bias, mean, variance) -> y
    "backward"   (x, dy, scale, and the second and third results of training) -> (dx, dscale, dbias)
    """

    zero_if_empty = False
    stage: str
    eps: float
    channels_last: bool


@dataclass(frozen=True)
class Respond(Routine):
    """Local response normalisation of x (N, C, rest), by an odd size: x -> y, or backward (y, dy, x) -> dx."""

    label: labels.LocalResponse
    backward: bool = False


@dataclass(frozen=True)
class Grid(Routine):
    """theta (N, 2, 3) -> grid (N, H, W, 2), or backward dgrid -> dtheta."""

    backward: bool = False


@dataclass(frozen=True)
class Sample(Routine):
    """(x, grid) -> y, or backward (x, grid, dy) -> (dx, dgrid)."""

    backward: bool = False


@dataclass(frozen=True)
class Recur(Routine):
    """Layers as `labels.Recurrent` has them, but with all their matrices, and no length of 0. By `stage`:

    "inference"  ([lengths], x, states, weights) -> (y, states)
    "training"   the same, and then the reserve: bytes that only "data" and "weights" can read
    "measure"    (x,) -> the size of that reserve
    "data"       ([lengths], x, states, weights, y, reserve, dy, dstates) -> (dx, dstates)
    "weights"    the same, and then the gradient of each weight
    """

    zero_if_empty = False
    stage: str
    cell: str
    layers: int
    directions: int
    hidden: int
    has_lengths: bool

    @property
    def reads_lengths(self) -> bool:
        return self.has_lengths and self.stage != "measure"


class Array(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]


class Request(NamedTuple):
    routine: Any
    arrays: tuple[Array, ...]  # the operands and then the results, less any `lengths`
    allow_tf32: bool
    lengths: tuple[int, ...] | None = None


class Plan(NamedTuple):
    """`run(stream, addresses, workspace)` queues the work, on the request's arrays and `workspace_bytes` of scratch.

    It neither allocates nor waits, so a CUDA graph can record it. It may still raise `Refused`.
    """

    run: Callable[[Stream, Sequence[int], int], None]
    workspace_bytes: int = 0


def _infer(*operands: Value, dtypes: Sequence[DType], ranks: Sequence[int], dims: Shape, **_: Any) -> list[Type]:
    remaining = iter(dims)
    return [Type(dtype, tuple(islice(remaining, rank))) for dtype, rank in zip(dtypes, ranks, strict=True)]


def _evaluate(*arrays: Any, **params: Any) -> Any:
    raise NotImplementedError("only a GPU runs a call of cuDNN")


call = ops.Delegated("cudnn", _infer, _evaluate)


def emit(routine: Routine, claim: Hashable, operands: Sequence[ops.Expr], results: Sequence[Type]) -> list[ops.Expr]:
    """`claim` stands for the operation that this is part of, which is compiled otherwise if cuDNN refuses."""
    params = {
        "routine": routine,
        "claim": claim,
        "dtypes": tuple(result.dtype for result in results),
        "ranks": tuple(len(result.shape) for result in results),
        "dims": tuple(dim for result in results for dim in result.shape),
    }
    return operands[0].builder.apply(call, operands, params)
