"""A product over any number of batch axes, as calls of cuBLAS, which takes one."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from tracegrad.cuda.cublas import Matrix, matmul
from tracegrad.loops.steps import Product
from tracegrad.runtime.gpu.memory import Memory


class _Axis(NamedTuple):
    """A batch axis, with its stride in each array."""

    size: int
    a: int
    b: int
    out: int


def multiply(memory: Memory, product: Product, allow_tf32: bool) -> None:
    *batches, m, n = shape = memory.shape(product.shape)
    if 0 in shape:
        return
    k, dtype = memory.integer(product.depth), product.result.dtype
    (*a_steps, a_row, a_column), (*b_steps, b_row, b_column) = (memory.shape(x.strides) for x in (product.a, product.b))
    a, b = (memory.addresses[x.buffer] + memory.integer(x.offset) * dtype.itemsize for x in (product.a, product.b))
    out = memory.addresses[product.lodged_in or product.result]

    axes = _merged(batches, a_steps, b_steps, m * n)
    if axes and axes[-1].b == 0 and a_column == 1:  # matrices that share a right operand may be the rows of a tall one
        step = axes[-1].a if m == 1 else a_row
        if step >= k and axes[-1].a == m * step:
            m, a_row = m * axes.pop().size, step
    *others, batch = sorted(axes) or [_Axis(1, 0, 0, 0)]
    for position in itertools.product(*(range(axis.size) for axis in others)):
        moves = [(i * axis.a, i * axis.b, i * axis.out) for i, axis in zip(position, others, strict=True)]
        to_a, to_b, to_out = (sum(parts) * dtype.itemsize for parts in zip((0, 0, 0), *moves, strict=True))
        operands = Matrix(a + to_a, a_row, a_column, batch.a), Matrix(b + to_b, b_row, b_column, batch.b)
        matmul(memory.stream, dtype, Matrix(out + to_out, n, 1, batch.out), *operands, m, n, k, batch.size, allow_tf32)


def _merged(sizes: list[int], a_steps: list[int], b_steps: list[int], out_step: int) -> list[_Axis]:
    """Without those of size 1. Neighbours that walk both operands as one axis would are joined."""
    axes: list[_Axis] = []
    for size, a, b in reversed([*zip(sizes, a_steps, b_steps, strict=True)]):
        if axes and (a, b) == (axes[0].a * axes[0].size, axes[0].b * axes[0].size):
            axes[0] = axes[0]._replace(size=axes[0].size * size)
        elif size > 1:
            axes.insert(0, _Axis(size, a, b, out_step))
        out_step *= size
    return axes
