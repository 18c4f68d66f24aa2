"""What the host does to run a program on a GPU: the loop IR's steps, with launches in place of kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tracegrad.ir import Node
from tracegrad.ir.dtypes import DType
from tracegrad.loops.index import Integer
from tracegrad.loops.llvm import Module
from tracegrad.loops.scalars import Buffer, Scalar
from tracegrad.loops.steps import LibraryCall

ALIGNMENT = 16  # of every buffer but the rows of a `Repeat`, which lie where they fall
MOST_BLOCKS = 2**31 - 1
MOST_LOOPING_BLOCKS = 1 << 20  # where each loops over its items; so threads and their lanes can be counted in 32 bits
MOST_BUFFERS = 480  # a kernel's arguments may take 4 KiB


@dataclass(eq=False)
class Launch:
    """A kernel takes the address of the error record, then that of each buffer, then the `integers` as int64.

    The record is two int64, which start as zero: the number of the first check to fail, counted from 1, and the value
    that it refused. Once it is set, kernels do nothing, and what they would have written is undefined.
    """

    name: str
    buffers: list[Buffer]
    threads: int  # in a block, along x; there is no dynamic shared memory
    items: Integer
    items_per_block: int
    most_blocks: int = MOST_BLOCKS
    integers: list[Integer] = field(default_factory=list)

    def blocks(self, items: int) -> int:
        """Along x, given the value of `self.items`."""
        return min(max(-(-items // self.items_per_block), 1), self.most_blocks)


@dataclass(eq=False)
class Routine:
    """Launches whose number may depend on run-time sizes. `launches` is given the function that evaluates those."""

    buffers: list[Buffer]  # all that they use
    launches: Callable[[Callable[[Integer], int]], Iterable[Launch]]


@dataclass(eq=False)
class UserLaunch(LibraryCall):
    """Of a user's own kernel; see `ops.foreign`. Like ours, it does nothing once the error record is set."""

    @property
    def reads(self) -> bool:
        return False


@dataclass(eq=False)
class MessageCall(LibraryCall):
    """Of `nccl.claims`. The host greets the other ranks each time, so no graph can record it."""

    checks_before: int | None = 0  # how many may have run; None in a loop that runs some again and again

    @property
    def reads(self) -> bool:
        return True


class Plan(NamedTuple):
    """A step is a `Launch`, a `Routine`, or the loop IR's `Branch`, `Repeat`, `HostCall`, `LibraryCall` or `Product`.

    A product has no epilogue. In each of its operands, one of the last two strides is 1, the other is at least the
    length of that first axis, and no batch stride is negative; the stride of an axis of length 1 means nothing. All
    buffers are in device memory, run-time sizes too, and one of no elements may have any address.
    """

    module: Module
    inputs: list[Buffer]
    constants: list[Buffer]
    outputs: list[Buffer]
    output_shapes: list[tuple[Integer, ...]]
    steps: list[Any]
    checks: list[Node]
    foreseen: Mapping[Buffer, Scalar] = {}  # the sizes that are formulas of the inputs
    complex_dtypes: Mapping[Buffer, DType] = {}  # of the inputs and outputs whose buffers hold pairs
