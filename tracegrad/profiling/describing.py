"""A step in words: its class, its operations and its shapes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from tracegrad import ops
from tracegrad.ir import Node
from tracegrad.ir.dtypes import DType, short_name
from tracegrad.loops import index as ix
from tracegrad.loops.nest import Nest
from tracegrad.loops.scalars import Apply, index_operands
from tracegrad.loops.steps import Branch, Contraction, HostCall, Kernel, LibraryCall, Product, Repeat, Step, nests_of
from tracegrad.profiling.counting import Sizes, is_free

_CLASSES = {ops.OnMatrices: "lapack", ops.Fourier: "fft", ops.SparseProduct: "sparse", ops.OnRows: "sort"}
_NAMES = {"dot": "matmul", "contract": "convolution"}


def kind_of(step: Step) -> str:
    if isinstance(step, Product):
        return "convolution" if isinstance(step, Contraction) else "matmul"
    if isinstance(step, Branch | Repeat):
        return "loop" if isinstance(step, Repeat) else "branch"
    if isinstance(step, LibraryCall):
        return "cudnn" if "routine" in step.node.params else "routine"
    if isinstance(step, HostCall):
        if step.node.op is ops.nonzero:
            return "indexing"
        is_routine = isinstance(step.node.op, ops.External) or step.node.params.get("language") == "ptx"
        other = "routine" if is_routine else "host"
        return next((name for kind, name in _CLASSES.items() if isinstance(step.node.op, kind)), other)
    nest = max(step.nests, key=lambda nest: ix.estimate(nest.elements), default=None)
    if nest is None:
        return "copy"
    peers = [other for other in step.nests if other.elements == nest.elements]
    if any(map(_picks, peers)):
        return "indexing"
    if any(other.combining_stores() or other.carried() for other in peers):
        return "reduction"
    return "elementwise" if any(map(_computes, step.nests)) else "copy"


def name_of(node: Node) -> str:
    if node.op is ops.foreign:
        return node.params["name"]
    if node.op is ops.host_call:
        function = node.params["function"]
        return getattr(function, "__name__", type(function).__name__)
    if isinstance(node.op, ops.Delegated) and "routine" in node.params:
        routine = node.params["routine"]
        is_backward = getattr(routine, "backward", False) or getattr(routine, "role", 2) != 2
        return type(routine).__name__.lower() + " backward" * is_backward
    return _NAMES.get(node.op.name, node.op.name)


def describe(step: Step, sizes: Sizes) -> str:
    if isinstance(step, Repeat):
        return f"{'while' if step.stop else 'scan'}{', backwards' if step.reverse else ''}"
    if isinstance(step, Branch):
        return "cond" if len(step.blocks) > 1 else "checkpoint"
    if isinstance(step, HostCall):
        typed = zip(step.node.inputs, map(sizes.shape, step.shapes), strict=True)
        arrays = [_type(value.dtype, shape) for value, shape in typed if shape]
        return " ".join([name_of(step.node), *arrays])
    if isinstance(step, Kernel):
        return f"{_largest(step.nests, sizes)} {_operations(step.nests)}" if step.nests else "nothing"
    text = _product(step, sizes)
    text += f" with {_operations(step.epilogue.nests)}" if step.epilogue.nests else ""
    following = nests_of(step)[len(step.epilogue.nests) :]
    return f"{text} then {_operations(following)}" if following else text


def _product(step: Product, sizes: Sizes) -> str:
    dtype, depth, (*rows, columns) = step.result.dtype, sizes(step.depth), sizes.shape(step.shape)
    if isinstance(step, Contraction):
        shape = rows[1:] if rows[0] == 1 else rows
        return f"{_type(dtype, [*shape, columns])} over {depth}{' by Winograd' if step.winograd else ''}"
    return f"{_type(dtype, [*rows, depth])} @ [{depth},{columns}]"


def _type(dtype: DType, shape: Iterable[int]) -> str:
    return f"{short_name(dtype)}[{','.join(map(str, shape))}]"


def _largest(nests: Sequence[Nest], sizes: Sizes) -> str:
    """The type of what the largest nest runs over: an array of that size if it has one, or else its loops."""
    nest = max(nests, key=lambda nest: sizes(nest.elements) if nest.variables else len(nest.stores))
    buffers = [*(store.buffer for store in nest.stores), *(load.buffer for load in nest.loads)]
    if not buffers:
        return "[]"
    if not nest.variables:
        return _type(buffers[0].dtype, sizes.shape(buffers[0].shape))
    if whole := next((x for x in buffers if sizes(x.size) == sizes(nest.elements)), None):
        return _type(whole.dtype, sizes.shape(whole.shape))
    return _type(buffers[0].dtype, sizes.shape(var.extent for var in nest.variables))


def _operations(nests: Sequence[Nest]) -> str:
    """A plain copy has the node that made its array or that needs it, but does not compute that node."""
    nodes = dict.fromkeys(node for nest in nests if _computes(nest) for node in nest.nodes)
    names = Counter(name_of(node) for node in nodes if not (is_free(node) or _is_a_step(node)))
    return ", ".join(name if n == 1 else f"{n} {name}" for name, n in names.items()) or "copy"


def _computes(nest: Nest) -> bool:
    return any(isinstance(x, Apply) for x in nest.scalars) or bool(nest.combining_stores()) or _picks(nest)


def _picks(nest: Nest) -> bool:
    return any(map(index_operands, nest.indices()))


def _is_a_step(node: Node) -> bool:
    return node.op in (ops.dot, ops.contract) or isinstance(node.op, ops.ManyResults)
