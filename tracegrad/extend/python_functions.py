"""Calls a Python function on copies of an op's operands, and holds it to the declared types."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from tracegrad import tree
from tracegrad.errors import TracerError
from tracegrad.extend import result_types
from tracegrad.extend.result_types import Results
from tracegrad.extend.rules import Signature
from tracegrad.ir import Type
from tracegrad.ops.foreign import call_foreign
from tracegrad.runtime.values import value_key
from tracegrad.trace import Form, Skeleton, Tracer, current_trace, lift, wrap
from tracegrad.trace.stack import innermost
from tracegrad.transforms.bodies import adopts
from tracegrad.transforms.closures import traced


def untraced(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """When Python asks for a value, users' functions run while a trace is open. They must not add to it."""
    token = innermost.set(None)
    try:
        return function(*args, **kwargs)
    except TracerError as error:
        error.add_note(
            "an op's function runs on real arrays, and cannot close over traced ones; pass them as arguments"
        )
        raise
    finally:
        innermost.reset(token)


class PythonCall:
    """The `function` of a `foreign` node: `fn`, and the trees of its arguments and results."""

    def __init__(self, op: PythonOp, arguments: Skeleton, forms: Sequence[Form], results: tree.Structure) -> None:
        self.op, self.arguments, self._forms, self._results = op, arguments, forms, results

    def __repr__(self) -> str:
        return self.op.name

    def __call__(self, arrays: Sequence[np.ndarray], types: Sequence[Type]) -> list[np.ndarray]:
        args, kwargs = self.arguments.fill(map(_as_given, arrays, self._forms))
        returned = untraced(self.op.function, *args, **kwargs)
        if returned is None and not types:
            return []
        try:
            parts = list(_parts(self._results, returned))
        except ValueError:
            found = tree.flatten(returned)[1] if tree.flatten(returned)[1].kind else type(returned).__name__
            raise TypeError(f"{self} returned a {found}, but its result_type is a {self._results}") from None
        return [*map(self._checked, parts, types, tree.paths(self._results))]

    def _checked(self, part: Any, type: Type, path: str) -> np.ndarray:
        if isinstance(part, np.ma.MaskedArray):
            raise TypeError(f"{self} returned a masked array, whose mask would be lost; return its .filled(value)")
        if hasattr(part, "toarray"):
            raise TypeError(f"{self} returned a sparse array; return its .toarray(), or its data and indices")
        array = np.array(part, order="C")
        if part.__class__ in (int, float, complex) and adopts(array.dtype, type.dtype):
            array = np.array(part, type.dtype)
        if array.dtype.newbyteorder("=") != type.dtype or array.shape != type.shape:
            found = "None" if part is None else f"{array.dtype} of shape {array.shape}"
            error = TypeError if array.shape == type.shape or part is None else ValueError
            fix = f"; for a single number, declare ((), np.{type.dtype})" if found.endswith("()") and type.shape else ""
            raise error(
                f"{self} returned {found}{path and f' as its result{path}'}, but its result_type is {type.dtype} of "
                f"shape {type.shape}{fix}"
            )
        return array.astype(type.dtype, copy=False)


def _as_given(array: np.ndarray, form: Form) -> Any:
    if array.ndim or form is Form.ARRAY:
        return array.copy()
    return array.item() if form is Form.WEAK else array[()]


def _parts(structure: tree.Structure, returned: Any) -> Iterator[Any]:
    """As `tree.flatten_like`, but any tuple or list will do for another: SciPy returns many kinds."""
    if structure.kind in (tuple, list) and isinstance(returned, tuple | list):
        for child, part in zip(structure.children, returned, strict=True):
            yield from _parts(child, part)
    else:
        yield from tree.flatten_like(structure, returned)


class PythonOp:
    """Applies a Python function in a trace. `jit` does not look into this, since `function` runs on every call."""

    language, call_type = "python", PythonCall

    def __init__(self, name: str, function: Any, vectorized: bool, ordered: bool) -> None:
        self.name, self.function, self.signature = name, function, Signature(function)
        self._vectorized, self._ordered = vectorized, ordered
        # Equal calls share an object, so that their nodes merge.
        self._calls: weakref.WeakValueDictionary[Hashable, PythonCall] = weakref.WeakValueDictionary()

    def __call__(self, result_type: Any, /, *args: Any, **kwargs: Any) -> Any:
        leaves, arguments = traced((args, kwargs), "whole")
        results = result_types.read(result_type, *self.signature.by_position(*arguments.fill(leaves)), leaves)
        result_types.require_purpose(self.name, results, self._ordered)
        outputs = call_foreign(
            current_trace(),
            [lift(x) for x in leaves],
            results.types,
            name=self.name,
            function=self._call(arguments, leaves, results),
            language=self.language,
            batching="loop" if not self._vectorized else "broadcast" if results.is_elementwise else "stack",
            ordered=self._ordered,
        )
        return tree.unflatten(results.structure, map(wrap, outputs)) if outputs else None

    def _call(self, arguments: Skeleton, leaves: Sequence[Tracer], results: Results) -> PythonCall:
        forms = tuple(x.form for x in leaves)
        call = self.call_type(self, arguments, forms, results.structure)
        statics = tuple(value_key(leaf) or id(leaf) for leaf in arguments.leaves)
        try:
            return self._calls.setdefault((arguments.structure, statics, forms, results.structure), call)
        except TypeError:  # a tree's static part that cannot be hashed
            return call
