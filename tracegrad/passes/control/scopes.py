"""Builds a loop or a branch anew. An outer value becomes an operand by being asked for, and only if it is then used."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from tracegrad import ops
from tracegrad.ir import Constant, Dim, Graph, Node, Shape, Type, Value
from tracegrad.ops import Builder, Copy, Expr
from tracegrad.ops.loop import Layout
from tracegrad.passes.sweep import Patch


def made_by(value: Value, *options: Any) -> Node | None:
    """The node that made `value`, if its operation is one of `options`."""
    return value.node if value.node and value.node.op in options else None


def is_free_inside(value: Value) -> bool:
    """Whether a nested graph had better make this value itself: as an operand it would need memory of its own."""
    return isinstance(value, Constant) or bool(made_by(value, ops.broadcast, ops.transpose))


def has_free_rows(value: Value) -> bool:
    """The same, for the rows of an array that a loop runs over."""
    if node := made_by(value, ops.transpose):
        return bool(node.params["order"][0] == 0)
    return value.data.ndim == 0 if isinstance(value, Constant) else bool(made_by(value, ops.broadcast))


def used_values(graph: Graph) -> set[Value]:
    return {*graph.outputs, *(value for node in graph.nodes for value in node.uses)}


def _with_sizes(values: set[Value]) -> set[Value]:
    return values.union(*(value.type.sizes for value in values))


class Scope(Builder):
    """A nested graph under construction. `inside` maps the values of the graph that it replaces to its own."""

    def __init__(self, outer: Builder) -> None:
        super().__init__(outer.origin)
        self.outer, self.inside = outer, Copy(self)
        self.consts: dict[Value, Value] = {}  # the input for each outer value

    def fixed(self, value: Value) -> Expr:
        """An outer value, as it is seen inside."""
        if not is_free_inside(value):
            return Expr(self, self.const(value))
        if value.node is None:
            return Expr(self, value)
        params = value.node.params_with({size: self.const(size) for size in value.node.sizes})
        return self.apply(value.node.op, [self.fixed(value.node.inputs[0])], params)[0]

    def const(self, value: Value) -> Value:
        if value not in self.consts:
            self.consts[value] = Value(Type(value.dtype, self.inner_shape(value.shape)))
        return self.consts[value]

    def inner_shape(self, shape: Shape) -> Shape:
        return tuple(self.const(dim) if isinstance(dim, Value) else dim for dim in shape)

    def copy(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.inside.node(node)

    def body(self, outputs: Iterable[Value]) -> Graph:
        """Without inputs, as yet."""
        return Graph((), self.nodes, outputs).pruned()


def open_branch(outer: Builder, graph: Graph, operands: Sequence[Value]) -> Scope:
    """A scope with the nodes of a branch, which reads these outer values."""
    scope = Scope(outer)
    scope.inside.update((old, scope.fixed(x).value) for old, x in zip(graph.inputs, operands, strict=True))
    scope.copy(graph.nodes)
    return scope


def close_branches(index: Expr, scopes: Sequence[Scope], outputs: Sequence[Sequence[Value]]) -> list[Expr]:
    """Emits a `cond` of the scopes, whose operands are the outer values that any of them uses."""
    bodies = [scope.body(values) for scope, values in zip(scopes, outputs, strict=True)]
    used = _with_sizes(set().union(*map(used_values, bodies)))
    operands = dict.fromkeys(x for scope in scopes for x, inner in scope.consts.items() if inner in used)
    graphs = tuple(
        Graph([scope.const(x) for x in operands], body.nodes, body.outputs)
        for scope, body in zip(scopes, bodies, strict=True)
    )
    return index.builder.apply(ops.cond, [index, *(Expr(index.builder, x) for x in operands)], {"graphs": graphs})


class Scan:
    """The parts of a scan node, with its body's values as their names."""

    def __init__(self, node: Node) -> None:
        self.node, self.layout = node, Layout(**node.params)
        self.body = self.layout.body
        self.operand = dict(zip(self.body.inputs, node.inputs, strict=True))
        self.carries, self.xs, self.consts = self.layout.inputs(self.body.inputs)
        nexts, ys, self.stop = self.layout.outputs(self.body.outputs)
        self.count, finals, stacks = self.layout.results(node.outputs)
        self.next = dict(zip(self.carries, nexts, strict=True))
        self.final = dict(zip(self.carries, finals, strict=True))
        self.ys = dict(zip(stacks, ys, strict=True))  # by result, since two may stack the same value

    @property
    def surely_runs(self) -> bool:
        return isinstance(self.layout.length, int) and self.layout.length > 0

    def can_stack(self, value: Value) -> bool:
        return all(size in self.consts for size in value.type.sizes)

    def outside(self, patch: Patch) -> Copy:
        """Maps the body's consts to the values that they stand for."""
        return Copy(patch.builder, [(const, patch[self.operand[const]]) for const in self.consts])


class Loop(Scope):
    """A scan that takes the place of `old`. It starts with the same inputs, less the `frozen` carries, and no nodes.

    A frozen carry keeps its first value. Add the nodes, then `close`; `after` and `stacked` give further results.
    """

    def __init__(self, old: Scan, patch: Patch, frozen: Iterable[Value] = ()) -> None:
        super().__init__(patch.builder)
        self.old, self.patch, self.frozen = old, patch, set(frozen)
        self.length: Dim = old.node.params_with(patch)["shape"][0]
        self.starts: dict[Value, Value] = {}  # of each carry
        self.next: dict[Value, Value] = {}  # of each new carry, and of the old ones that change
        self.xs: dict[Value, Value] = {}  # the input for each outer array
        for value, operand in old.operand.items():
            is_carried = value in old.next and value not in self.frozen
            bind = self.carry if is_carried else self.row if value in old.xs else self.fixed
            self.inside[value] = bind(patch[operand]).value

    def carry(self, start: Value) -> Expr:
        current = Value(Type(start.dtype, self.inner_shape(start.shape)))
        self.starts[current] = start
        return Expr(self, current)

    def row(self, array: Value) -> Expr:
        """This step's row of an outer array."""
        shape = self.inner_shape(array.shape[1:])
        if not has_free_rows(array):
            return Expr(self, self.xs.setdefault(array, Value(Type(array.dtype, shape))))
        if isinstance(array, Constant):
            return self.full(shape, array.data, array.dtype)
        assert array.node
        (source,), params = array.node.inputs, array.node.params
        if array.node.op is ops.transpose:
            return self.row(source).transpose(axis - 1 for axis in params["order"][1:])
        part = self.fixed(source) if 0 in params["axes"] else self.row(source)
        return part.expand(shape, (axis - 1 for axis in params["axes"] if axis))

    def close(self, stack: Iterable[Value] = (), without: Iterable[Value] = ()) -> None:
        """Emits the loop and maps the old results. It also stacks these new values, and omits these old results."""
        old, inside, skipped = self.old, self.inside, set(without)
        carried = {value: inside[value] for value in old.carries if value not in self.frozen}
        self.next = {new: inside[old.next[value]] for value, new in carried.items() if new not in self.next} | self.next
        ys = {result: inside[y] for result, y in old.ys.items() if self.patch.is_used(result) and result not in skipped}
        self._emit([*ys.values(), *stack])
        self.patch.replace(old.count, [self.outer.size(self.steps)] * len(old.count))
        for value, result in old.final.items():
            self.patch[result] = self._finals[carried[value]] if value in carried else self.patch[old.operand[value]]
        self.patch.replace(ys, map(self.stacked, ys.values()))

    def _emit(self, ys: Sequence[Value]) -> None:
        self._outer_value = {inner: outer for outer, inner in (*self.consts.items(), *self.xs.items())}
        sources = (stored_form(y) for y in ys)
        stored = list(dict.fromkeys(y for y in sources if y not in self._outer_value and not isinstance(y, Constant)))
        stop = [self.inside[flag] for flag in self.old.stop]
        body = self.body([*(self.next[current] for current in self.starts), *stored, *stop])
        used = _with_sizes(used_values(body) | self.starts.keys())
        xs, consts = ([inner for inner in group.values() if inner in used] for group in (self.xs, self.consts))
        body = Graph([*self.starts, *xs, *consts], body.nodes, body.outputs)
        layout = Layout((body,), len(self.starts), len(xs), (self.length,), self.old.layout.reverse, bool(stop))
        operands = [*self.starts.values(), *(self._outer_value[inner] for inner in (*xs, *consts))]
        count, finals, stacks = layout.results(self.outer.emit(ops.scan, operands, layout._asdict()))
        self.steps: Dim = count[0] if count else self.length
        self._finals = dict(zip(self.starts, finals, strict=True))
        self._stacks = dict(zip(stored, stacks, strict=True))

    def after(self, carry: Expr) -> Expr:
        """The last value of a carry, once the loop is closed."""
        return Expr(self.outer, self._finals[carry.value])

    def stacked(self, value: Value) -> Expr:
        """A value at every step that ran, once the loop is closed."""
        if value in self._stacks:
            return Expr(self.outer, self._stacks[value])
        shape = (self.steps, *(self._outer_value[dim] if isinstance(dim, Value) else dim for dim in value.shape))
        if node := value.node:
            source = self.stacked(node.inputs[0])
            if node.op is ops.reshape:
                return source.reshape(shape)
            return source.expand(shape, (axis + 1 for axis in node.params["axes"]))
        outer = Expr(self.outer, self._outer_value.get(value, value))
        if outer.ndim < len(shape):
            return outer.expand(shape, [0])
        return outer if outer.shape == shape else ops.slice_axis(outer, 0, 0, self.steps)


def stored_form(value: Value) -> Value:
    """What must be stacked for this value to be known at every step."""
    while (node := made_by(value, ops.reshape, ops.broadcast)) and not node.inputs[0].type.sizes:
        value = node.inputs[0]
    return value


def is_worth_stacking(y: Value, scan: Scan) -> bool:
    """Whether `Loop` would store this y as it is."""
    return stored_form(y) is y and (y.node is not None or y in scan.next)
