"""A graph as a list of NumPy calls, prepared once. It computes what the interpreter does, with less work a node.

Operands of ufuncs stay unbroadcast, and an array that nothing will read again takes the next result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from operator import itemgetter, methodcaller
from typing import Any, NamedTuple

import numpy as np

from tracegrad import ops
from tracegrad.ir import Constant, Graph, Node, Op, Value
from tracegrad.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType
from tracegrad.ir.interpreter import Arrays
from tracegrad.ops.elementwise import unchanged
from tracegrad.ops.index_maps import Ints, as_slices
from tracegrad.ops.reduction import identity
from tracegrad.ops.updates import scatter_in_place, scatter_onto_in_place

Function = Callable[..., Any]

_PLAIN = frozenset({BOOL, INT64, FLOAT32, FLOAT64})  # NumPy's own functions need no conversions around these
_LARGE = 4096  # elements, from which allocating them takes longer than a call
_SMALL_SHARE = 8


class _Step(NamedTuple):
    function: Function
    operands: Sequence[int]
    result: int
    is_new: bool  # the result is certain to share memory with nothing
    # The same function, given first an array to overwrite; and the operands that would do for that.
    in_place: Function | None = None
    targets: Sequence[int] = ()


class Plan:
    """Holds no array between calls, so threads may share it."""

    def __init__(self, graph: Graph) -> None:
        self.graph, planner = graph, _Planner(graph.inputs)
        for node in graph.nodes:
            planner.add(node)
        self._outputs = [planner.whole(value) for value in graph.outputs]
        self._constants = planner.contents[len(graph.inputs) :]
        self._calls = _calls(planner.steps, self._outputs)

    def __len__(self) -> int:
        return len(self._calls)

    def __call__(self, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The graph's outputs. They may be views of the arguments, of constants or of each other."""
        slots: list[Any] = [*arguments, *self._constants]
        with np.errstate(all="ignore"):
            for function, operands, result, dead in self._calls:
                slots[result] = function(*operands(slots))
                for slot in dead:
                    slots[slot] = None
        return [np.asarray(slots[slot]) for slot in self._outputs]


def _calls(steps: Sequence[_Step], outputs: Sequence[int]) -> list[tuple[Function, Function, int, Ints]]:
    """For each step: what to call, what fetches its operands, where the result goes, and what is dropped after it."""
    read_until = dict.fromkeys(outputs, len(steps))  # the last step that reads a slot's memory, through any view
    dropped = []
    for position, step in reversed([*enumerate(steps)]):
        dropped.append(tuple([slot for slot in step.operands if slot not in read_until]))
        until = position if step.is_new else read_until.get(step.result, position)
        for slot in step.operands:
            if read_until.get(slot, -1) < until:
                read_until[slot] = until
    calls, new = [], {step.result for step in steps if step.is_new}
    for position, (function, operands, result, _, in_place, targets) in enumerate(steps):
        for slot in targets:
            if in_place and slot in new and read_until[slot] == position:
                function, operands = in_place, [slot, *operands]
                break
        calls.append((function, _fetching(operands), result, dropped.pop()))
    return calls


def _fetching(slots: Sequence[int]) -> Function:
    if len(slots) > 1:
        return itemgetter(*slots)
    return itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


class _Planner:
    """Gives each value a slot. What that holds may have a smaller shape, which broadcasts to the value's."""

    def __init__(self, inputs: Sequence[Value]) -> None:
        self.steps: list[_Step] = []
        self.contents: list[np.ndarray | None] = []  # at the start of a call
        self._shapes: list[Any] = []
        self._slots = {value: self._new_slot(value.shape) for value in inputs}
        self._expanded: dict[Value, int] = {}

    def _new_slot(self, shape: Any, contents: np.ndarray | None = None) -> int:
        self._shapes.append(shape)
        self.contents.append(contents)
        return len(self.contents) - 1

    def _step(self, function: Function, operands: Sequence[int], shape: Any, is_new: bool, *in_place: Any) -> int:
        result = self._new_slot(shape)
        self.steps.append(_Step(function, operands, result, is_new, *in_place))
        return result

    def _compact(self, value: Value) -> int:
        if value not in self._slots:
            assert isinstance(value, Constant)
            self._slots[value] = self._new_slot(value.data.shape, value.data)
        return self._slots[value]

    def whole(self, value: Value) -> int:
        slot, shape = self._compact(value), value.type.shape
        if self._shapes[slot] == shape:
            return slot
        if value not in self._expanded:
            is_small = _count(shape) < _LARGE and value.dtype in _PLAIN
            function = partial(_filled, shape) if is_small else partial(np.broadcast_to, shape=shape)
            self._expanded[value] = self._step(function, [slot], shape, is_small)
        return self._expanded[value]

    def add(self, node: Node) -> None:
        slot = self._direct(node) if _is_plain(node) else None
        if slot is not None:
            self._slots[node.outputs[0]] = slot
            return
        operands = [self.whole(value) for value in node.uses]
        if not (node.sizes or isinstance(node.op, ops.ManyResults) or node.effect):
            self._slots[node.outputs[0]] = self._step(_evaluating(node), operands, node.outputs[0].shape, False)
            return
        results = self._step(_interpreting(node), operands, None, False)
        for position, value in enumerate(node.outputs):
            self._slots[value] = self._step(itemgetter(position), [results], value.shape, False)

    def _direct(self, node: Node) -> int | None:
        """The slot of the result, for a node that needs none of the interpreter's generality."""
        op, shape = node.op, node.outputs[0].type.shape
        if isinstance(op, ops.Elementwise):
            return self._elementwise(op, node)
        if op is ops.broadcast:
            return self._broadcast(node.inputs[0], **node.params)
        if op not in _PREPARED and op not in _WRITES:
            return None
        operands = [self.whole(value) for value in node.inputs]
        if op in _WRITES:
            write = _WRITES[op](*node.inputs, **node.params)
            return self._step(partial(_to_copy, write), operands, shape, True, partial(_over, write), operands[:1])
        function, is_new = _PREPARED[op](*node.inputs, **node.params)
        return self._step(function, operands, shape, is_new)

    def _elementwise(self, op: ops.Elementwise, node: Node) -> int | None:
        dtype, shape = node.outputs[0].type
        if op.decompose is unchanged:
            return self._compact(node.inputs[0])
        ufunc = _ufunc(op, node.inputs[0].type.dtype)
        if ufunc is None and op is not ops.select and len(node.inputs) > 1:
            return None
        operands = [self._compact(value) for value in node.inputs]
        shapes = [self._shapes[slot] for slot in operands]
        shape = shape if shape in shapes else ops.Builder().broadcast_shapes(*shapes)  # NumPy's stops at 32 axes
        if op is ops.select:
            return self._step(np.where, operands, shape, True)
        if ufunc is None:
            return self._step(_evaluating(node), operands, shape, False)
        if _count(shape) < _LARGE or dtype != node.inputs[0].dtype:
            return self._step(ufunc, operands, shape, True)
        targets = [slot for slot in operands if self._shapes[slot] == shape]
        return self._step(ufunc, operands, shape, True, lambda out, *arrays: ufunc(*arrays, out=out), targets)

    def _broadcast(self, x: Value, shape: Ints, axes: Ints) -> int:
        slot = self._compact(x)
        held = self._shapes[slot]
        if not held or axes == tuple(range(len(axes))):  # NumPy adds leading axes by itself
            return slot
        sizes = iter((1,) * (len(x.shape) - len(held)) + held)
        aligned = tuple([1 if axis in axes else next(sizes) for axis in range(len(shape))])
        return self._step(methodcaller("reshape", aligned), [slot], aligned, False)


def _count(shape: Any) -> int:
    return math.prod(shape)


def _is_plain(node: Node) -> bool:
    """One result, no effect, and no size that is 0 or known only at run time."""
    if node.sizes or isinstance(node.op, ops.ManyResults) or node.effect:
        return False
    for value in node.inputs + node.outputs:
        dtype, shape = value.type
        if dtype not in _PLAIN or 0 in shape or Value in map(type, shape):
            return False
    return True


@cache
def _ufunc(op: ops.Elementwise, dtype: DType) -> np.ufunc | None:
    """The one that is the operation, if it has a loop for this very dtype."""
    has_loop = op.ufunc and any(loop.startswith(dtype.char * op.ufunc.nin + "-") for loop in op.ufunc.types)
    return op.ufunc if has_loop else None


def _interpreting(node: Node) -> Function:
    def run(*operands: np.ndarray) -> list[np.ndarray]:
        arrays = Arrays(zip(node.uses, map(np.asarray, operands), strict=True))
        arrays.run(node)
        return [arrays[value] for value in node.outputs]

    return run


def _evaluating(node: Node) -> Function:
    assert isinstance(node.op, ops.Primitive)
    evaluate = partial(node.op.evaluate, **node.params)
    return lambda *operands: np.asarray(evaluate(*map(np.asarray, operands)))


def _filled(shape: Any, x: np.ndarray) -> np.ndarray:
    whole = np.empty(shape, x.dtype)
    whole[...] = x
    return whole


def _to_copy(write: Function, base: np.ndarray, *operands: np.ndarray) -> np.ndarray:
    return write(np.array(base), *operands)


def _over(write: Function, target: np.ndarray, base: np.ndarray, *operands: np.ndarray) -> np.ndarray:
    return write(np.asarray(target), *operands)


# By operation: from a node's operands and parameters to a function on arrays, and whether its result is new.


def _slice(x: Value, starts: Ints, steps: Ints, shape: Ints) -> tuple[Function, bool]:
    """A small part is copied, so that it does not stop the whole from being overwritten."""
    window = as_slices(starts, steps, shape)
    if _count(shape) * _SMALL_SHARE <= _count(x.shape):
        return lambda array: array[window].copy(), True
    return itemgetter(window), False


def _pad(x: Value, starts: Ints, steps: Ints, shape: Ints) -> tuple[Function, bool]:
    write, dtype = _update(x, x, starts, steps), x.dtype
    return lambda array: write(np.zeros(shape, dtype), array), True


def _reduction(op: ops.Reduction, x: Value, axes: Ints) -> tuple[Function, bool]:
    options = {"axis": axes, "dtype": x.dtype, "initial": identity(op.combine, x.dtype)}
    return partial(getattr(np, op.combine).reduce, **options), True


def _gather(x: np.ndarray, *indices: np.ndarray) -> np.ndarray:
    return x[tuple(map(np.asarray, indices))]  # NumPy's scalars would give a view


_PREPARED: dict[Op, Function] = {
    ops.reshape: lambda x, shape: (methodcaller("reshape", shape), False),
    ops.transpose: lambda x, order: (methodcaller("transpose", order), False),
    ops.slice: _slice,
    ops.pad: _pad,
    ops.dot: lambda a, b: (np.matmul, True),
    ops.gather: lambda *_: (_gather, True),
    **{op: partial(_reduction, op) for op in (ops.reduce_sum, ops.reduce_prod, ops.reduce_max, ops.reduce_min)},
}


# By operation: from a node's operands and parameters to a function that writes to its first array, and returns it.


def _update(base: Value, new: Value, starts: Ints, steps: Ints) -> Function:
    window = as_slices(starts, steps, new.shape)  # type: ignore[arg-type]

    def write(target: np.ndarray, part: np.ndarray) -> np.ndarray:
        target[window] = part
        return target

    return write


_WRITES: dict[Op, Function] = {
    ops.update: _update,
    ops.scatter: lambda *_, unique: scatter_in_place,
    ops.scatter_onto: lambda *_: scatter_onto_in_place,
}
