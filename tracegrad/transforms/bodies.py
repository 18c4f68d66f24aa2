"""Traces the Python functions that control flow runs: loop bodies and branches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tracegrad import ops, tree
from tracegrad.ir import Type
from tracegrad.ir.dtypes import BOOL, HANDLE, INT64, DType, bounds, is_complex, is_float, is_integer, kind, short_name
from tracegrad.ops import Expr
from tracegrad.trace import (
    Form,
    Recording,
    Skeleton,
    Storage,
    Tracer,
    Varying,
    current_trace,
    describe,
    is_value,
    lift,
    record,
    split,
    wrap,
)
from tracegrad.trace.recording import HOLE


def values_of(values: Any) -> tuple[list[Any], Skeleton]:
    """As `split`, but a Python bool is a value too, since a loop or a branch may change it."""
    leaves, skeleton = split(values, lambda leaf: is_value(leaf) or type(leaf) is bool, "whole")
    return [np.bool_(leaf) if type(leaf) is bool else leaf for leaf in leaves], skeleton


def as_rows(leaf: Any) -> Any:
    """What is looped over. Elsewhere a range is a static leaf, which every step would be given whole."""
    if not isinstance(leaf, range):
        return leaf
    return wrap(current_trace().constant(np.arange(leaf.start, leaf.stop, leaf.step)))


def require_no_lists(values: Any, caller: str) -> None:
    if any(is_value(leaf) and describe(leaf)[0].dtype == HANDLE for leaf in tree.leaves(values)):
        raise TypeError(f"{caller} cannot take a tg.List; use its arrays, or xs.concatenate()")


def record_body(
    function: Callable[..., Any], arguments: Sequence[Varying] = (), carried: Sequence[Storage] = ()
) -> Recording:
    """Unlike other traces, this one treats the Python numbers that `function` returns as values.

    The `carried` storages change from step to step, so all that it reads of them must go through its own state.
    """

    def with_numbers_traced(*tracers: Tracer) -> Any:
        trace = current_trace()
        trace.is_lazy, trace.carried = True, set(carried)
        for storage in carried:
            trace.read(storage)
        leaves, skeleton = values_of(function(*tracers))
        return skeleton.fill(wrap(lift(x), Form.WEAK) if type(x) in (int, float, complex) else x for x in leaves)

    return record(with_numbers_traced, arguments)


def adopts(weak: DType, other: DType) -> bool:
    """Whether a Python number of this dtype can become an element of the `other`, as in NumPy's promotion."""
    return (
        is_complex(other)
        or (is_float(other) and not is_complex(weak))
        or (kind(weak) == "int" and kind(other) in ("int", "uint"))
    )


def adopted(number: Expr, dtype: DType) -> Expr:
    """A Python number in a dtype that it `adopts`. An integer must fit."""
    if is_integer(dtype) and number.dtype == INT64 and dtype != INT64:
        least, greatest = bounds(dtype)
        fits = (number >= least) & (number <= min(greatest, bounds(INT64)[1]))
        number = ops.check(number, fits, error=OverflowError, message=f"Python integer {{}} out of bounds for {dtype}")
    return number.astype(dtype)


def type_name(type: Type) -> str:
    return f"{short_name(type.dtype)}[{', '.join(str(dim) if isinstance(dim, int) else '?' for dim in type.shape)}]"


def hole_paths(skeleton: Skeleton) -> list[str]:
    return [path for path, leaf in zip(tree.paths(skeleton.structure), skeleton.leaves, strict=True) if leaf is HOLE]


def reordered(wanted: Skeleton, found: Skeleton, names: tuple[str, str]) -> list[int]:
    """For each hole of `wanted`, the number of the matching hole of `found`. The two must be the same tree."""
    numbers = [np.int64(number) for number, _ in enumerate(hole_paths(found))]
    try:
        parts = tree.flatten_like(wanted.structure, found.fill(numbers))
    except ValueError:
        parts = []
    if (
        len(parts) != len(found.leaves)
        or any(tree.flatten(part)[1].kind for part in parts)
        or not (parts or wanted.structure == found.structure)
    ):
        raise TypeError(f"{names[0]} is a {wanted.structure}, but {names[1]} is a {found.structure}")
    for path, leaf, part in zip(tree.paths(wanted.structure), wanted.leaves, parts, strict=True):
        if isinstance(part, np.int64) != (leaf is HOLE) or (leaf is not HOLE and leaf is not part and leaf != part):
            first, second = ("an array" if x is HOLE or isinstance(x, np.int64) else repr(x) for x in (leaf, part))
            raise TypeError(f"{names[0]}{path} is {first}, but {names[1]}{path} is {second}")
    return [int(part) for part in parts if isinstance(part, np.int64)]


def truth(predicate: Any, role: str) -> Expr:
    """A scalar as a bool, as Python's `if` would take it."""
    value = lift(predicate)
    if ops.common_shape(value.shape, units := (1,) * value.ndim) is None:
        raise TypeError(f"{role} must be a scalar, not {type_name(value.value.type)}; use .any(), .all() or np.where")
    scalar = value.fitted(units).reshape(())
    return scalar if scalar.dtype == BOOL else ops.not_equal(scalar, 0)


def need_boxes(skeleton: Skeleton, *alternatives: Iterable[Type | None]) -> bool:
    """Whether the types for its holes may differ in a sparse value's pattern. None is a type with a size of its own."""
    parts = [part for part, x in zip(tree.sparse_parts(skeleton.structure), skeleton.leaves, strict=True) if x is HOLE]
    for part, *types in zip(parts, *alternatives, strict=False) if any(parts) else ():
        shown = {type and (type.shape if part == "data" else type) for type in types}
        if part and (None in shown or len(shown) > 1):
            return True
    return False
