"""Reads from a function's bytecode which variables, attributes and constant items it can read.

A pattern that is not recognised ends a path early, which only makes more things watched.
"""

from __future__ import annotations

import dis
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

_GLOBAL_LOADS = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"})
_CELL_LOADS = frozenset({"LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"})
_ATTRIBUTE_LOADS = frozenset({"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"})
_SIMPLE_LOADS = _GLOBAL_LOADS | _CELL_LOADS | {"LOAD_FAST", "LOAD_CONST"}
_STORES = frozenset(f"{verb}_{place}" for verb in ("STORE", "DELETE") for place in ("GLOBAL", "DEREF", "ATTR"))
_ITEM_STORES = frozenset({"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"})
_ITEM_MUTATORS = frozenset({"clear", "insert", "pop", "popitem", "remove", "reverse", "sort", "update"})
_NOISE = frozenset({"EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL"})
# Python 3.14 and later have several spellings of these.
_SYNONYMS = {"LOAD_SMALL_INT": "LOAD_CONST", "LOAD_COMMON_CONSTANT": "LOAD_CONST", "LOAD_FAST_BORROW": "LOAD_FAST"}
_PROBES = frozenset({"getattr", "hasattr"})
_REFLECTION = _PROBES | {"vars", "__dict__", "__getattribute__", "attrgetter", "methodcaller", "getmembers"}


class Item(NamedTuple):
    key: Any


# Attribute names and constant items, in the order they are read. What happens to the object at the end is unknown.
Path: TypeAlias = tuple["str | Item", ...]
# Ends a path to an object that is only assigned into, as in `counts[name] += 1`.
ASSIGNED_INTO = "<assigned into>"


@dataclass
class Reads:
    """What a code object, with those nested in it, reads. Dicts stand for sets, to keep the order fixed."""

    globals: dict[tuple[str, Path], None] = field(default_factory=dict)
    cells: dict[tuple[str, Path], None] = field(default_factory=dict)
    paths: dict[Path, None] = field(default_factory=dict)  # from locals and expressions: objects that are not known
    probes: dict[str, None] = field(default_factory=dict)  # attributes that may be missing: `hasattr(x, "name")`
    imports: dict[tuple[str, int], None] = field(default_factory=dict)  # names and levels
    stores: set[str] = field(default_factory=set)  # the variables and attributes that it assigns to
    stores_items: bool = False  # whether it replaces or removes the items of any container
    reflects: bool = False  # whether it reads attributes by computed names


class _Instruction(NamedTuple):
    name: str
    argument: Any
    is_target: bool  # of a jump, so that its operand may come from elsewhere than the instruction before


_END = _Instruction("", None, True)
# By identity: code objects compare equal in spite of differences that matter here.
_known: dict[int, Reads] = {}


def reads_of(code: CodeType) -> Reads:
    if id(code) not in _known:
        reads = Reads()
        _collect(code, frozenset(code.co_freevars), reads)
        _known[id(code)] = reads
        weakref.finalize(code, _known.pop, id(code), None)
    return _known[id(code)]


def _instructions(code: CodeType) -> Iterator[_Instruction]:
    is_target = False
    for instruction in dis.get_instructions(code):
        is_target |= instruction.is_jump_target
        if instruction.opname not in _NOISE:
            yield _Instruction(*_as_in_python_3_11(instruction), is_target)
            is_target = False


def _as_in_python_3_11(instruction: dis.Instruction) -> tuple[str, Any]:
    if instruction.opname == "BINARY_OP" and instruction.argrepr == "[]":
        return "BINARY_SUBSCR", None
    if type(instruction.argval) is slice:
        return "BUILD_SLICE", None
    return _SYNONYMS.get(instruction.opname, instruction.opname), instruction.argval


def _collect(code: CodeType, outer_cells: frozenset[str], reads: Reads) -> None:
    instructions = [*_instructions(code), _END, _END]
    reads.stores_items |= not _ITEM_MUTATORS.isdisjoint(code.co_names)
    position = 0
    while position < len(instructions):
        name, argument, _ = instructions[position]
        start, position = position, position + 1
        is_global, is_cell = name in _GLOBAL_LOADS, name in _CELL_LOADS and argument in outer_cells
        if is_global or is_cell or name in _ATTRIBUTE_LOADS:
            path, position = _path(instructions, position)
            if _is_assigned_into(instructions, position):
                path += (ASSIGNED_INTO,)
            if is_global or is_cell:
                (reads.globals if is_global else reads.cells)[argument, path] = None
            else:
                reads.paths[(argument, *path)] = None
            if argument in _PROBES and (probed := _probed_name(instructions, start + 1)):
                reads.probes[probed] = reads.paths[(probed,)] = None
            elif not _REFLECTION.isdisjoint(step for step in (argument, *path) if isinstance(step, str)):
                reads.reflects = True
        elif name in _STORES:
            reads.stores.add(argument)
        elif name in _ITEM_STORES:
            reads.stores_items = True
        elif name == "IMPORT_NAME":
            reads.imports[argument, instructions[start - 2].argument] = None
        elif name == "MATCH_CLASS":
            reads.reflects = True
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _collect(constant, outer_cells.intersection(constant.co_freevars), reads)
        elif isinstance(constant, str) and "setattr" in code.co_names:
            reads.stores.add(constant)


def _path(instructions: Sequence[_Instruction], position: int) -> tuple[Path, int]:
    """The attributes and constant items that are read from `position` on, and the position after them."""
    path: list[str | Item] = []
    while not instructions[position].is_target:
        (name, argument, _), following = instructions[position : position + 2]
        if name in ("LOAD_ATTR", "LOAD_METHOD"):
            path.append(argument)
            position += 1
        elif name == "LOAD_CONST" and following.name == "BINARY_SUBSCR" and not following.is_target:
            path.append(Item(argument))
            position += 2
        else:
            break
    return tuple(path), position


def _is_assigned_into(instructions: Sequence[_Instruction], position: int) -> bool:
    """Whether `.name = ...`, `[key] = ...` or `[key] += ...` follows, with a simple key."""
    if instructions[position].name not in _SIMPLE_LOADS:
        return instructions[position].name == "STORE_ATTR"
    _, position = _path(instructions, position + 1)
    following = [instruction[:2] for instruction in instructions[position : position + 3]]
    return following[0][0] == "STORE_SUBSCR" or following == [("COPY", 2), ("COPY", 2), ("BINARY_SUBSCR", None)]


def _probed_name(instructions: Sequence[_Instruction], position: int) -> str | None:
    """The name in the arguments `(x.y, "name")` or `(x.y, "name", default)` that start at `position`."""
    if instructions[position].name not in _SIMPLE_LOADS:
        return None
    _, position = _path(instructions, position + 1)
    (load, name, _), second, third = [*instructions[position : position + 3], _END][:3]
    is_called = second[:2] == ("CALL", 2) or (second.name in _SIMPLE_LOADS and third[:2] == ("CALL", 3))
    return name if load == "LOAD_CONST" and isinstance(name, str) and is_called else None
