"""The bytes that a step must move and the operations that it must do, from its loops and its sizes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tracegrad import ops
from tracegrad.ir import Node
from tracegrad.ir.dtypes import is_complex
from tracegrad.loops import index as ix
from tracegrad.loops.costs import weight
from tracegrad.loops.index import Integer, Var
from tracegrad.loops.nest import Nest
from tracegrad.loops.scalars import Apply, Buffer
from tracegrad.loops.steps import HostCall, Kernel, Product, Step, nests_of, sizes_of

_NOT_ARITHMETIC = frozenset({"select", "convert", "reinterpret"})
# The usual counts for one real matrix, from the shapes of the operands.
_LAPACK: dict[str, Callable[..., float]] = {
    "cholesky": lambda a: a[-1] ** 3 / 3,
    "lu": lambda a: (n := min(a[-2:])) ** 2 * (max(a[-2:]) - n / 3),
    "triangular_solve": lambda a, b: a[-1] * b[-2] * b[-1],
}


class Sizes:
    """The run-time sizes of one call of a step, as a function. Those of a step that never ran are 0."""

    def __init__(self, step: Step, values: Sequence[int] | None) -> None:
        buffers = sizes_of(step)
        self._values = dict(zip(buffers, values or [0] * len(buffers), strict=True))

    def __call__(self, x: Integer) -> int:
        if isinstance(x, int):
            return x
        return sum(factor * math.prod(map(self._size, monomial)) for monomial, factor in x.terms.items())

    def _size(self, atom: ix.Atom) -> int:
        assert isinstance(atom, ix.Size)
        return self._values[atom.buffer]

    def shape(self, dims: Iterable[Integer]) -> tuple[int, ...]:
        return tuple(map(self, dims))

    def iterations(self, variables: Iterable[Var]) -> int:
        return math.prod(self(var.extent) for var in variables)


class Counts(NamedTuple):
    read: int
    written: int
    flops: int | None  # None where there is no formula


def count(step: Kernel | Product | HostCall, sizes: Sizes) -> Counts:
    """Each array counts once, however often it is read, and what a step makes and uses up does not count."""
    if isinstance(step, HostCall):
        shapes = zip((*step.node.inputs, *step.node.outputs), (*step.shapes, *step.result_shapes), strict=True)
        # A lone number is a setting, such as a transform's length.
        each = [value.dtype.itemsize * math.prod(sizes.shape(shape)) if shape else 0 for value, shape in shapes]
        return Counts(sum(each[: len(step.shapes)]), sum(each[len(step.shapes) :]), _flops_of_call(step, sizes))
    read: Counter[Buffer] = Counter()
    written: Counter[Buffer] = Counter()
    flops = 0
    if isinstance(step, Product):
        private = step.epilogue.private.union(*(kernel.private for kernel, _ in step.followers))
        private |= {step.result} if step.is_consumed else set()
        *batch, columns = sizes.shape(step.shape)
        depth, written[step.result] = sizes(step.depth), sizes(step.result.size)
        read[step.a.buffer] += math.prod(batch) * depth
        read[step.b.buffer] += math.prod(batch[:-1]) * depth * columns
        flops = 2 * written[step.result] * depth
    else:
        private = step.private
    for nest in nests_of(step):
        if not sizes(nest.elements):
            continue
        made = {store.buffer for store in nest.stores if store.fresh}
        for load in nest.loads:
            if load.buffer not in written and load.buffer not in made:
                read[load.buffer] += sizes.iterations(ix.variables(load.index))
        for buffer, offset, _, combine, fresh in nest.stores:
            elements = sizes.iterations(ix.variables(offset))
            if combine and not fresh and buffer not in written:
                read[buffer] += elements
            written[buffer] += sizes(buffer.size) if combine and fresh else elements
        flops += _flops_of_nest(nest, sizes)

    def in_bytes(elements: Counter[Buffer]) -> int:
        return sum(min(n, sizes(x.size)) * x.dtype.itemsize for x, n in elements.items() if x not in private)

    return Counts(in_bytes(read), in_bytes(written), flops)


def _flops_of_nest(nest: Nest, sizes: Sizes) -> int:
    """A function such as `exp` is one operation."""
    applied = (x for x in nest.scalars if isinstance(x, Apply) and x.dtype.kind == "f")
    arithmetic = (x for x in applied if x.name not in _NOT_ARITHMETIC)
    folds = sum(bool(store.combine) and store.buffer.dtype.kind == "f" for store in nest.stores)
    each = ((1 + (x.name == "multiply_add")) * sizes.iterations(x.variables) for x in arithmetic)
    return sum(each) + folds * sizes(nest.elements)


def _flops_of_call(call: HostCall, sizes: Sizes) -> int | None:
    node, shapes = call.node, [sizes.shape(shape) for shape in call.shapes]
    if isinstance(node.op, ops.Fourier):
        # The side in time has the transform's length.
        signal = shapes[0] if node.op.name == "rfft" else sizes.shape(call.result_shapes[0])
        is_real = not (is_complex(node.inputs[0].dtype) and is_complex(node.outputs[0].dtype))
        return round((2.5 if is_real else 5) * math.prod(signal) * math.log2(max(signal[node.params["axis"]], 1)))
    if isinstance(node.op, ops.Delegated) and (role := getattr(node.params.get("routine"), "role", None)) is not None:
        shapes.insert(role, sizes.shape(call.result_shapes[0]))
        _, filters, convolved = shapes
        return 2 * math.prod(convolved) * math.prod(filters[1:])
    if isinstance(node.op, ops.SparseProduct):
        return 2 * shapes[0][0] * shapes[3][1]
    if isinstance(node.op, ops.OnMatrices) and node.op.name in _LAPACK:
        each = _LAPACK[node.op.name](*shapes) * (4 if is_complex(node.inputs[0].dtype) else 1)
        return round(math.prod(shapes[0][:-2]) * each)
    return None


def is_free(node: Node) -> bool:
    """Whether it leaves no trace but in addresses."""
    return node.op in ops.VIEWS or node.op in ops.RESHAPES


def work_by_node(step: Step, sizes: Sizes) -> dict[Node, float]:
    """The compiler's estimate of what each operation adds to a step's time. Their order is that of the step."""
    work: dict[Node, float] = {}
    if not isinstance(step, Kernel) and step.node:
        work[step.node] = max(sizes(step.result.bytes * step.depth), 1) if isinstance(step, Product) else 1
    for nest in nests_of(step):
        nodes = [node for node in nest.nodes if not is_free(node)] or nest.nodes[-1:]
        weights = [_weight(node) for node in nodes]
        unit = max(sizes(nest.work), 1) / (sum(weights) or 1)
        for node, each in zip(nodes, weights, strict=True):
            work[node] = work.get(node, 0) + unit * each
    return work


def _weight(node: Node) -> int:
    return weight(node.op.name) if isinstance(node.op, ops.Elementwise) else 1
