"""Writes the runtime functions of `ops.lists`. A map is the address of a tree like that of `ir.maps`, or null.

Nothing is changed once it is made, and all memory comes from `tg_allocate`, so it lasts until the call ends.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tracegrad.codegen_cpu.abi import Status, Words
from tracegrad.ir.maps import HEADER
from tracegrad.loops.llvm import BOOL, F64, I32, I64, PTR, Function, Module, Reg, Variable


class Node(Words):
    LEFT = 0
    RIGHT = 1
    ENTRY = 2
    ENTRIES = 3  # here and below


class Entry(Words):
    WORDS = 0
    RANK = 1


class Vector(NamedTuple):
    address: Reg
    length: Reg


class Call:
    """Reads a function's arguments in order: the operands, and then the result."""

    def __init__(self, fn: Function) -> None:
        self.fn, self._position = fn, 0

    def address(self) -> Reg:
        self._position += 1
        return self.fn.load(PTR, self.fn.args[1].offset(self._position - 1, I64))

    def handle(self) -> Reg:
        return self.fn.load(PTR, self.address())

    def integer(self) -> Reg:
        return self.fn.load(I64, self.address())

    def vector(self) -> Vector:
        return Vector(self.address(), self.address().to(I64))

    def give(self, scalar: Reg) -> None:
        self.fn.store(scalar, self.address())

    def allocate(self, words: Reg) -> Variable:
        """A cursor at the start of new memory; see `_take`."""
        memory = self.fn.call("tg_allocate", PTR, self.fn.args[0], words * 8)
        with self.fn.when(memory == 0):
            self.fn.ret(Status.OUT_OF_MEMORY)
        return self.fn.variable(PTR, memory)


# Memory


def _take(cursor: Reg, words: Reg | int) -> Reg:
    """The next words of a block, by the address of a pointer into it."""
    start = cursor.fn.load(PTR, cursor)
    cursor.fn.store(start.offset(words, I64), cursor)
    return start


def _copy(target: Reg, source: Reg, words: Reg) -> None:
    target.fn.call("memcpy", PTR, target, source, words * 8)


# Entries


def _dims(entry: Reg) -> Vector:
    return Vector(entry.offset(HEADER, I64), Entry.RANK.load(entry))


def _elements(entry: Reg) -> Vector:
    start = Entry.RANK.load(entry) + HEADER
    return Vector(entry.offset(start, I64), Entry.WORDS.load(entry) - start)


def _new_entry(cursor: Reg, dims: Vector, elements: Vector) -> Reg:
    words = dims.length + elements.length + HEADER
    entry = _take(cursor, words)
    Entry.WORDS.store(entry, words)
    Entry.RANK.store(entry, dims.length)
    _copy(_dims(entry).address, *dims)
    _copy(_elements(entry).address, *elements)
    return entry


def _read_into(target: Reg, entry: Reg, count: Reg) -> None:
    fn, elements = target.fn, _elements(entry)
    fn.choose(
        elements.length == count,
        lambda: _copy(target, *elements),
        lambda: fn.call("memset", PTR, target, fn.const(I32, 0), count * 8),
    )


# Trees


def _length(node: Reg) -> Reg:
    return node.fn.load(I64, Node.ENTRIES.address(node), mask=node != 0)


def _fill_node(node: Reg, left: Reg, right: Reg, entry: Reg) -> Reg:
    Node.LEFT.store(node, left)
    Node.RIGHT.store(node, right)
    Node.ENTRY.store(node, entry)
    Node.ENTRIES.store(node, (entry != 0).to(I64) + _length(left) + _length(right))
    return node


def _find(root: Reg, key: Reg) -> Reg:
    """The entry at `key`, or one of no elements."""
    fn = root.fn
    node = fn.call("descend", PTR, root, key + 1)
    entry = fn.load(PTR, Node.ENTRY.address(node), mask=node != 0)
    return fn.select(entry == 0, fn.symbol("absent"), entry)


@contextmanager
def _each_entry(root: Reg) -> Iterator[tuple[Reg, Reg]]:
    with root.fn.loop(0, _length(root)) as key:
        yield key, _find(root, key)


def _total(root: Reg, measure: Callable[[Reg], Reg]) -> Reg:
    total = root.fn.variable(I64, 0)
    with _each_entry(root) as (_, entry):
        total.set(total.get() + measure(entry))
    return total.get()


def _dense_tree(cursor: Reg, length: Reg, entries: Reg) -> Reg:
    """Over entries that lie end to end, with the keys 0, 1, 2..."""
    fn = cursor.fn
    nodes, entry = _take(cursor, length * len(Node)), fn.variable(PTR, entries)

    def node(key: Reg) -> Reg:
        return fn.select(key < length, nodes.offset(key * len(Node), I64), 0)

    with fn.loop(0, length) as key:
        Node.ENTRY.store(node(key), _take(entry.address, Entry.WORDS.load(entry.get())))
    with fn.loop(0, length) as step:
        key = length - 1 - step  # children first, for their counts
        _fill_node(node(key), node(2 * key + 1), node(2 * key + 2), Node.ENTRY.load(node(key), PTR))
    return node(fn.const(I64, 0))


def _define_recursions(module: Module) -> None:
    with module.function("descend", PTR, (PTR, I64)) as fn:
        root, number = fn.args
        with fn.when(number <= 1):
            fn.ret(root)
        parent = fn.call("descend", PTR, root, number >> 1)
        fn.ret(fn.load(PTR, parent.offset(number & 1, PTR), mask=parent != 0))

    # The words that `merged` takes, so that one allocation serves it.
    with module.function("overlap", I64, (PTR, PTR)) as fn:
        a, b = fn.args
        with fn.when((a == 0) | (b == 0)):
            fn.ret(0)
        first, second = Node.ENTRY.load(a, PTR), Node.ENTRY.load(b, PTR)
        summed = fn.load(I64, Entry.WORDS.address(first), mask=(first != 0) & (second != 0))
        left, right = (fn.call("overlap", I64, side.load(a, PTR), side.load(b, PTR)) for side in _SIDES)
        fn.ret(summed + left + right + len(Node))

    with module.function("merged", PTR, (PTR, PTR, PTR)) as fn:
        a, b, cursor = fn.args
        with fn.when((a == 0) | (b == 0)):
            fn.ret(fn.select(a == 0, b, a))
        first, second = Node.ENTRY.load(a, PTR), Node.ENTRY.load(b, PTR)
        entry = fn.variable(PTR, fn.select(first == 0, second, first))
        with fn.when((first != 0) & (second != 0)):
            entry.set(_new_entry(cursor, _dims(first), _elements(first)))
            sums, terms = _elements(entry.get()), _elements(second)
            with fn.loop(0, fn.minimum(sums.length, terms.length)) as i:
                place = sums.address.offset(i, F64)
                fn.store(fn.load(F64, place) + fn.load(F64, terms.address.offset(i, F64)), place)
        left, right = (fn.call("merged", PTR, side.load(a, PTR), side.load(b, PTR), cursor) for side in _SIDES)
        fn.ret(_fill_node(_take(cursor, len(Node)), left, right, entry.get()))


_SIDES = (Node.LEFT, Node.RIGHT)

# The primitives


def _entry(call: Call) -> None:
    fn, elements, key, dims = call.fn, call.vector(), call.integer(), call.vector()
    levels = 64 - fn.call("llvm.ctlz.i64", I64, key + 1, fn.const(BOOL, False))
    cursor = call.allocate(levels * len(Node) + dims.length + elements.length + HEADER).address
    null, entry = fn.const(PTR, 0), _new_entry(cursor, dims, elements)
    node = fn.variable(PTR, _fill_node(_take(cursor, len(Node)), null, null, entry))
    with fn.loop(0, levels - 1) as level:
        is_right = (((key + 1) >> level) & 1) != 0
        left, right = fn.select(is_right, null, node.get()), fn.select(is_right, node.get(), null)
        node.set(_fill_node(_take(cursor, len(Node)), left, right, null))
    call.give(node.get())


def _read(call: Call) -> None:
    fn, entry, dims = call.fn, _find(call.handle(), call.integer()), call.vector()
    count = fn.variable(I64, 1)
    with fn.loop(0, dims.length) as axis:
        count.set(count.get() * fn.load(I64, dims.address.offset(axis, I64)))
    _read_into(call.address(), entry, count.get())


def _flatten(call: Call) -> None:
    root, like, cursor = call.handle(), call.handle(), call.fn.variable(PTR, call.address())
    with _each_entry(like) as (key, model):
        count = _elements(model).length
        _read_into(_take(cursor.address, count), _find(root, key), count)


def _split(call: Call) -> None:
    source, like = call.fn.variable(PTR, call.vector().address), call.handle()
    cursor = call.allocate(_total(like, Entry.WORDS.load) + _length(like) * len(Node))
    entries = cursor.get()
    with _each_entry(like) as (_, model):
        count = _elements(model).length
        _new_entry(cursor.address, _dims(model), Vector(_take(source.address, count), count))
    call.give(_dense_tree(cursor.address, _length(like), entries))


def _dims_at(call: Call) -> None:
    found, default = _dims(_find(call.handle(), call.integer())), call.vector()
    source = call.fn.select(found.length == default.length, found.address, default.address)
    _copy(call.address(), source, default.length)


def _pack(call: Call) -> None:
    root, cursor = call.handle(), call.fn.variable(PTR, call.address())
    call.fn.store(_length(root), _take(cursor.address, 1))
    with _each_entry(root) as (_, entry):
        _new_entry(cursor.address, _dims(entry), _elements(entry))


def _unpack(call: Call) -> None:
    words = call.vector()
    length = call.fn.load(I64, words.address)
    cursor = call.allocate(words.length + length * len(Node)).address
    own = _take(cursor, words.length)
    _copy(own, *words)
    call.give(_dense_tree(cursor, length, own.offset(1, I64)))


def _merge(call: Call) -> None:
    fn, firsts, seconds, results = call.fn, call.vector(), call.vector(), call.address()
    with fn.loop(0, firsts.length) as i:
        a, b = (fn.load(PTR, maps.address.offset(i, PTR)) for maps in (firsts, seconds))
        cursor = call.allocate(fn.call("overlap", I64, a, b))
        fn.store(fn.call("merged", PTR, a, b, cursor.address), results.offset(i, PTR))


WRITERS: dict[str, Callable[[Call], None]] = {
    "tg_list_entry": _entry,
    "tg_list_read": _read,
    "tg_list_flatten": _flatten,
    "tg_list_split": _split,
    "tg_list_dims": _dims_at,
    "tg_list_length": lambda call: call.give(_length(call.handle())),
    "tg_list_elements": lambda call: call.give(_total(call.handle(), lambda entry: _elements(entry).length)),
    "tg_list_packed_size": lambda call: call.give(_total(call.handle(), Entry.WORDS.load) + 1),
    "tg_list_pack": _pack,
    "tg_list_unpack": _unpack,
    "tg_list_merge": _merge,
}


def define(module: Module) -> None:
    module.table("absent", I64, [HEADER, 0])
    _define_recursions(module)
    for name, write in WRITERS.items():
        with module.function(name, I32, (PTR, PTR), export=True) as fn:
            write(Call(fn))
            fn.ret(Status.OK)
