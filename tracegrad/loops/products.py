"""Lowers products and contractions to steps that read their operands by strides."""

from __future__ import annotations

from dataclasses import replace

from tracegrad import ops
from tracegrad.ir import Node, Value
from tracegrad.loops import index as ix
from tracegrad.loops.contractions import in_memory_order
from tracegrad.loops.emitter import Emitter
from tracegrad.loops.nesting import loops_over
from tracegrad.loops.scalars import Apply, Buffer, Load, Position, Scalar, walk
from tracegrad.loops.steps import Contraction, Product, View

# The axis of the windows that must be adjacent in memory. A lone window may be read from an image where it is not.
_WINOGRAD_CHANNELS = {"output": 4, "filters": 3}


def emit_product(out: Emitter, node: Node, buffer: Buffer) -> None:
    a, b = node.inputs
    (depth,), shape = out.elements.extents(a.shape[-1:]), out.elements.extents(node.outputs[0].shape)
    views = _view(out, a, scalable=True), _view(out, b, scalable=True)
    out.unfused.append(Product(*views, depth, shape, buffer, node=node))


def emit_contraction(out: Emitter, node: Node, buffer: Buffer) -> None:
    (a, b), extents = node.inputs, out.elements.extents
    shape, (groups, *depths, _) = extents(node.outputs[0].shape), extents(b.shape)
    winograd = node.params.get("winograd")
    views = _view(out, a, adjacent=bool(winograd)), _view(out, b, adjacent=winograd == "filters")
    step = Contraction(*views, ix.product(depths), shape, buffer, groups=ix.estimate(groups), depths=tuple(depths))
    step.node = node
    is_fit = winograd and step.a.strides[_WINOGRAD_CHANNELS[winograd]] == 1
    out.unfused.append(replace(step, winograd=winograd) if is_fit else in_memory_order(step))


def _view(out: Emitter, value: Value, adjacent: bool = False, scalable: bool = False) -> View:
    """The value as strides into a buffer; that of a copy, if it has none of its own.

    With `adjacent`, the last axis has a stride of 1: the value's own, or that of the array which it is windows of.
    """
    if source := _under_windows(out, value):  # a copy is made before the windows multiply its size
        _view(out, source, adjacent)
        adjacent = False
    shape = out.elements.extents(value.shape)
    variables, at = loops_over(shape, range(len(shape)))
    element = out.elements.element(value, at)
    element, scale = _without_scale(element) if scalable else (element, None)
    is_strided = isinstance(element, Load) and element.guard is None and ix.is_affine(element.index)
    if isinstance(element, Load) and is_strided and not (adjacent and ix.stride(element.index, variables[-1]) != 1):
        buffer, offset = element.buffer, element.index
    else:
        buffer, offset, scale = out.copy(value), ix.ravel(at, shape), None
        out.elements.buffers[value] = buffer
    steps = iter([ix.coefficient(offset, var) for var in variables])
    strides = tuple(0 if extent == 1 else next(steps) for extent in shape)
    for index, step in zip(at, strides, strict=True):
        offset = offset - index * step
    return View(buffer, offset, strides, scale)


def _under_windows(out: Emitter, value: Value) -> Value | None:
    while value.node and value.node.op in ops.VIEWS and value not in out.elements.buffers:
        if value.node.op is ops.windows:
            return value.node.inputs[0]
        value = value.node.inputs[0]
    return None


def _without_scale(element: Scalar) -> tuple[Scalar, Scalar | None]:
    """Takes off a factor that is the same everywhere, and is a plain formula of numbers at fixed places."""
    if isinstance(element, Apply) and element.name == "multiply":
        for scale, rest in (element.operands, element.operands[::-1]):
            indices = (scalar.index for scalar in walk([scale]) if isinstance(scalar, Load | Position))
            if all(isinstance(index, int) for index in indices):
                return rest, scale
    return element, None
